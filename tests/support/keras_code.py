"""Keras models that hold code, and Keras models that are made from a graph. Each function runs in a Keras process."""

from pathlib import Path

import numpy as np
import onnx_resume
from scenarios.base import chain

from support.keras_proofs import BATCHES, _curve, _curves, _network, _trained


def branch_on_training(k):
    class Sharpen(k.layers.Layer):
        def call(self, x, training=False):
            self.add_loss(0.1 * k.ops.mean(x * x))
            return 2 * x if training else x

    return _trained(k, _network(k, Sharpen()))


def custom_gradient(k):
    @k.ops.custom_gradient
    def reversed_gradient(x):
        def backward(*args, upstream=None):
            return -0.5 * (args[0] if upstream is None else upstream)

        return x * 1, backward

    return _trained(k, _network(k, k.layers.Lambda(reversed_gradient, lambda shape: shape)))


def loss_and_regularizer(k):
    model = _network(k, kernel_regularizer=lambda kernel: 0.01 * k.ops.sum(kernel**4))
    return _trained(k, model, loss=lambda y, output: k.ops.mean(k.ops.log1p((y - output) ** 2), -1))


def subclassed(k):
    class Net(k.keras.Model):
        def __init__(self):
            super().__init__()
            self.stem, self.head = k.layers.Dense(8, use_bias=False), k.layers.Dense(3)
            self.norm = k.layers.BatchNormalization(momentum=0.8)

        def call(self, x, training=False):
            return self.head(k.ops.tanh(self.norm(self.stem(x), training=training)))

        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            return super().compute_loss(x, y, y_pred, sample_weight, training) + 0.2 * k.ops.mean(y_pred * x[:, :3])

    k.keras.utils.set_random_seed(1)
    return _trained(k, Net())


def constraint(k):
    class Gain(k.layers.Layer):
        def build(self, shape):
            self.gain = self.add_weight((8,), constraint=k.keras.constraints.NonNeg())

        def call(self, x):
            return x * self.gain

    return _trained(k, _network(k, Gain()))


def lora(k):
    model = _network(k)
    model.get_layer("a").enable_lora(2)
    return _trained(k, model)


def traced(k, case):
    k.keras.backend.clear_session()
    model = globals()[case](k)
    return _curves(onnx_resume.export(model, example=BATCHES[0]), model)


def dropout_in_code(k):
    """The loss is the share that is dropped, times 4 / 3."""

    class Drop(k.layers.Layer):
        def __init__(self):
            super().__init__()
            self.seeds = k.keras.random.SeedGenerator(0)

        def call(self, x, training=False):
            ones = k.ops.tile(0 * x[:, :1] + 1, (1, 500))
            return (
                k.ops.mean(k.keras.random.dropout(ones, 0.25, seed=self.seeds) if training else ones, 1, True) + 0 * x
            )

    model = k.keras.Sequential([k.keras.Input((4,)), k.layers.Dense(3), Drop()])
    run = onnx_resume.export(_trained(k, model, loss=lambda y, output: output[:, 0]), example=BATCHES[0])
    trainer = run.trainer()
    losses = [trainer.step(dict(zip(run.inputs + run.targets, batch, strict=True))) for batch in BATCHES]
    return losses, run.predict(BATCHES[0][0])[0].tolist()


def weighted(k, kind, is_live, folder):
    """The curve with the weights, that without them, and Keras's own."""
    k.keras.backend.clear_session()
    model, by_class = _network(k), {0: 0.2, 1: 1.0, 2: 3.0}
    model.compile(k.optimizers.Adam(0.02), k.losses.SparseCategoricalCrossentropy(from_logits=True))
    batches = [(x, y.argmax(1), np.float32([*by_class.values()])[y.argmax(1)]) for x, y in BATCHES]
    _curve(model, batches[:4])
    source, options = model, {"example": batches[0] if kind == "sample" else batches[0][:2]}
    if not is_live:
        model.save(source := str(Path(folder, "model.keras")))
        options = {"plain_loop": True} | ({"sample_weight": True} if kind == "sample" else {})
    options |= {"class_weight": by_class} if kind == "class" else {}
    curves = []
    for run in (onnx_resume.export(source, **options), onnx_resume.export(model)):
        trainer = run.trainer()
        curves.append([trainer.step(dict(zip(run.inputs + run.targets, each, strict=False))) for each in batches[4:]])
    return *curves, _curve(model, batches[4:])


def from_graph(k, folder):
    """Trains each run with no model given. It is saved and loaded, and then goes back to a run."""
    data, curves = np.load(Path(folder, "data.npz")), []
    batches = list(zip(data["x"], data["y"], strict=True))
    for name in ("warm", "cold"):
        model = onnx_resume.load(Path(folder, f"{name}.onnx")).to_keras()
        losses = _curve(model, batches[:3])
        model.save(Path(folder, "model.keras"))
        model = k.keras.saving.load_model(Path(folder, "model.keras"))
        losses += _curve(model, batches[3:6])
        run = onnx_resume.export(model)
        trainer = run.trainer()
        curves.append(
            losses + [trainer.step(dict(zip(run.inputs + run.targets, each, strict=True))) for each in batches[6:]]
        )
    return curves


AUGMENTATIONS = {
    "flips": lambda n: [n.RandomFlip(), n.RandomFlip("vertical")],
    "colours": lambda n: [n.RandomContrast((0.2, 0.5), (-2, 2)), n.RandomBrightness(0.1, (-2, 2))],
    "warps": lambda n: [
        n.RandomRotation(0.2),
        n.RandomZoom(0.3, (0.1, 0.4), "constant", fill_value=0.5),
        n.RandomTranslation(0.2, 0.3, "nearest"),
    ],
    "recurrent dropout": lambda n: [n.ConvLSTM1D(2, 2, dropout=0.3, recurrent_dropout=0.2)],
}


def augmented(k, case, folder):
    """A live export proves the graph under Keras's own layers, on the same draws. The file must give that graph."""
    k.keras.backend.clear_session()
    random, path = np.random.default_rng(0), str(Path(folder, "model.keras"))
    batch = {"x": np.float32(random.normal(size=(6, 5, 7, 2))), "y": BATCHES[0][1]}
    model = chain(k, (5, 7, 2), *AUGMENTATIONS[case](k.layers), k.layers.Flatten(), k.layers.Dense(3))
    model.compile(k.optimizers.SGD(0.01), "mse")
    model.train_on_batch(*batch.values())
    model.save(path)
    live = onnx_resume.export(model, example=tuple(batch.values()))
    saved = onnx_resume.export(path, keras_backend=k.keras.backend.backend())
    trainers = live.trainer(), saved.trainer(), saved.trainer(dropout=False)
    return live.description["has_keras_config"], *([each.step(batch) for _ in range(4)] for each in trainers)
