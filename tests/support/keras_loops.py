"""What a user does with the Python package in a Keras process."""

import importlib
import pickle
from pathlib import Path

import numpy as np
import onnx_resume
from scenarios import BATCH, SCENARIOS
from scenarios.base import chain, mlp, values


def losses_of(model, data, first=0, last=None):
    arrays, losses = np.load(data), []
    x, y = arrays[arrays.files[0]], arrays["y"]
    for row in range(0, len(x), BATCH)[first:last]:
        model.reset_metrics()
        losses.append(float(model.train_on_batch(x[row : row + BATCH], y[row : row + BATCH], return_dict=True)["loss"]))
    return losses


def resume(k, path, data, first=0, last=None, scenario=None, reload=False, output=None):
    """In a model of the user's own, and with `reload` through Keras's own save and load half way."""
    k.keras.backend.clear_session()
    model = onnx_resume.load(path).to_keras(SCENARIOS[scenario].model(k) if scenario else mlp(k))
    losses = losses_of(model, data, first, 5 if reload else last)
    if reload:
        model.save(saved := Path(path).with_suffix(".keras"))
        losses += losses_of(k.keras.models.load_model(saved), data, 5)
    if output:
        onnx_resume.export(model, output)
    return {"losses": losses, "optimizer": type(model.optimizer).__name__}


def rebuild(k, path, data):
    return losses_of(onnx_resume.load(path).to_keras(), data)


def load_imported(k, path, data):
    importlib.import_module("onnx_resume.keras")
    model = k.keras.models.load_model(path)
    return {"losses": losses_of(model, data), "optimizer": type(model.optimizer).__name__}


def mnist(k):
    conv, pool = k.layers.Conv2D, k.layers.MaxPooling2D
    convolutions = (
        conv(4, 3, activation="relu"),
        pool(),
        conv(6, 3, activation="relu"),
        pool(),
        conv(6, 3, activation="relu"),
    )
    return chain(
        k, (28, 28, 1), *convolutions, k.layers.Flatten(), k.layers.Dense(8, "relu"), k.layers.Dense(10, "softmax")
    )


def subclassed(k):
    class Residual(k.keras.Model):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.last = k.layers.Dense(4, "tanh"), k.layers.Dense(4, "gelu"), k.layers.Dense(3)

        def call(self, x):
            hidden = self.first(x)
            return self.last(hidden + self.second(hidden))

    return Residual()


def own_schedule(k):
    class Wave(k.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 0.02 + 0.01 * k.ops.sin(k.ops.cast(step, "float32"))

    return k.optimizers.Adam(Wave(), epsilon=1e-3)


def overriding(k):
    class Signed(k.optimizers.Adam):
        def update_step(self, gradient, *others):
            super().update_step(k.ops.sign(gradient), *others)

    return Signed(0.02)


OPTIMIZERS = {
    "adam": lambda k, model: k.optimizers.Adam(0.01, epsilon=1e-3),
    "nadam": lambda k, model: k.optimizers.Nadam(0.01, epsilon=1e-3),
    "own_schedule": lambda k, model: own_schedule(k),
    "scaled_own_schedule": lambda k, model: k.keras.mixed_precision.LossScaleOptimizer(own_schedule(k)),
    "overriding": lambda k, model: overriding(k),
    "multi": SCENARIOS["multi_addons"].optimizer,
    "v1_adam": lambda k, model: k.ops.compat.v1.train.AdamOptimizer(0.02, epsilon=1e-3),
    "v1_momentum": lambda k, model: k.ops.compat.v1.train.MomentumOptimizer(0.05, 0.9, use_nesterov=True),
    "v1_rmsprop": lambda k, model: k.ops.compat.v1.train.RMSPropOptimizer(0.01, momentum=0.5, epsilon=1e-3),
}


def _fitted(k, folder, model, optimizer, callbacks=()):
    k.keras.backend.clear_session()
    k.keras.utils.set_random_seed(1)
    random, images = np.random.default_rng(0), model == "mnist"
    x = random.normal(size=(27 * BATCH, *((28, 28, 1) if images else (4,)))).astype("float32")
    y = random.integers(0, 10, len(x)) if images else random.normal(size=(len(x), 3)).astype("float32")
    np.savez(Path(folder, "data.npz"), x=x[7 * BATCH :], y=y[7 * BATCH :])
    model = {"mlp": mlp, "mnist": mnist, "subclassed": subclassed}[model](k)
    model.compile(OPTIMIZERS[optimizer](k, model), "sparse_categorical_crossentropy" if images else "mse")
    model.fit(x[: 7 * BATCH], y[: 7 * BATCH], BATCH, epochs=2, verbose=0, callbacks=list(callbacks))
    return model, x[:2]


def fit_and_pickle(k, folder, model="mlp", optimizer="adam"):
    """Writes run.pickle, cold.pickle and the data that comes next."""
    model, example = _fitted(k, folder, model, optimizer)
    history = model.history.history
    try:
        for name, fresh in (("run", False), ("cold", True)):
            run = onnx_resume.export(model, example=example, fresh_optimizer=fresh, schedule_steps=30, prove=not fresh)
            Path(folder, f"{name}.pickle").write_bytes(pickle.dumps(run))
    except onnx_resume.Error as error:
        return {"refusal": str(error)}
    return {"history": history, "losses": losses_of(model, Path(folder, "data.npz"))}


def fit_with_callback(k, folder):
    callback = importlib.import_module("onnx_resume.keras").SaveRun(Path(folder, "epoch_{epoch}.onnx"))
    return losses_of(_fitted(k, folder, "mlp", "adam", [callback])[0], Path(folder, "data.npz"))


def save_with_graph(k, folder):
    """A checkpoint, and the graph from the framework's own ONNX exporter."""
    model, example = _fitted(k, folder, "mnist", "adam")
    model.save(checkpoint := str(Path(folder, "model.keras" if k.keras3 else "model.h5")))
    if k.keras3:
        model.export(str(Path(folder, "graph.onnx")), format="onnx", verbose=False)
    else:
        signature = [k.ops.TensorSpec((None, *example.shape[1:]), name="x")]
        convert = importlib.import_module("tf2onnx").convert.from_function
        convert(k.ops.function(model), signature, output_path=str(Path(folder, "graph.onnx")))
    return {"checkpoint": checkpoint, "losses": losses_of(model, Path(folder, "data.npz"))}


def save_small(k, kind, path):
    shape, layers = {
        "conv": ((5, 4, 2), [k.layers.Conv2D(3, 3), k.layers.Flatten()]),
        "gru": ((5, 3), [k.layers.GRU(4)]),
        "lstm": ((5, 3), [k.layers.LSTM(4)]),
    }[kind]
    model = chain(k, shape, *layers, k.layers.Dense(2))
    model.compile(k.optimizers.SGD(0.05, 0.9), "mse")
    random = np.random.default_rng(0)
    model.fit(values(random, (3 * BATCH, *shape)), values(random, (3 * BATCH, 2)), batch_size=BATCH, verbose=0)
    model.save(path)


def verify(k, to):
    def objective(params, x, y):
        hidden = importlib.import_module("jax").numpy.tanh(x @ params["a/kernel"] + params["a/bias"])
        return ((hidden @ params["b/kernel"] + params["b/bias"] - y) ** 2).mean()

    noise = [k.layers.Dropout(0.5), k.layers.GaussianNoise(1.0)]
    model = chain(k, (4,), k.layers.Dense(4, "tanh", name="a"), *noise, k.layers.Dense(3, name="b"))
    model.compile(k.optimizers.Adam(0.02, epsilon=1e-3), "mse")
    random = np.random.default_rng(0)
    steps = [(values(random, (BATCH, 4)), values(random, (BATCH, 3))) for _ in range(12)]
    for batch in steps[:4]:
        model.train_on_batch(*batch)
    before = onnx_resume.export(model).to_bytes()
    result = onnx_resume.verify(model, steps[4:], to=to, target_loss=objective if to == "optax" else None)
    unchanged = onnx_resume.export(model).to_bytes() == before
    model.reset_metrics()
    still_drops = abs(float(model.train_on_batch(*steps[4])) - result.source[0]) > 1e-3
    return {"gap": result.gap, "cold_gap": result.cold_gap, "unchanged": unchanged, "still_drops": still_drops}


def refusal_of_compiled(k, path, prove):
    model = mlp(k)
    model.compile("sgd", "mse")
    try:
        onnx_resume.load(path).to_keras(model, prove=prove)
    except onnx_resume.Error as error:
        return str(error)


def odd_batches(k):
    """For each odd id or label: Keras's next two losses or None if it fails, and ours or else the refusal."""
    random, found = np.random.default_rng(0), {}
    batch = {"x": random.integers(9, size=(BATCH, 4)).astype("int32"), "y": random.integers(3, size=BATCH)}
    for name, value in [("x", 8), ("x", -1), ("x", 9), ("y", -1), ("y", -100), ("y", 3)]:
        inputs = k.keras.Input((4,), dtype="int32", name="x")
        model = k.keras.Model(
            inputs, k.layers.Dense(3, "softmax")(k.layers.Flatten()(k.layers.Embedding(9, 2)(inputs)))
        )
        model.compile(k.keras.optimizers.Adam(0.05), "sparse_categorical_crossentropy")
        model.train_on_batch(batch["x"], batch["y"])
        trainer, odd = onnx_resume.export(model, prove=False).trainer(), batch | {name: batch[name].copy()}
        odd[name].flat[-1] = value
        theirs = []
        try:
            for each in (odd, batch):
                model.reset_metrics()
                theirs.append(float(model.train_on_batch(each["x"], each["y"])))
        except Exception:
            theirs = [np.nan]
        try:
            ours = [trainer.step(each) for each in (odd, batch)]
        except onnx_resume.Error as error:
            ours = str(error)
        found[f"{name} = {value}"] = (theirs if np.isfinite(theirs).all() else None, ours)
    return found


def evaluate(k, model, data, metric):
    loaded, arrays = k.keras.models.load_model(model), np.load(data)
    loaded.compile(loss=loaded.loss, metrics=[metric] if metric else [])
    found = loaded.evaluate(arrays[arrays.files[0]], arrays["y"], batch_size=BATCH, verbose=0)
    return np.atleast_1d(found).tolist()
