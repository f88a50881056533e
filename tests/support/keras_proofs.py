"""Keras models on which the proof has something to find. Each function runs in a Keras process."""

import importlib
from pathlib import Path
from unittest import mock

import numpy as np
import onnx_resume
from scenarios import BATCH
from scenarios.base import chain, values

_random = np.random.default_rng(0)
BATCHES = [(values(_random, (BATCH, 4)), values(_random, (BATCH, 3))) for _ in range(12)]


def _network(k, *middle, **first):
    k.keras.utils.set_random_seed(1)
    return chain(k, (4,), k.layers.Dense(8, "tanh", name="a", **first), *middle, k.layers.Dense(3, name="b"))


def _curve(model, batches=BATCHES[4:]):
    losses = []
    for batch in batches:
        model.reset_metrics()
        losses.append(float(model.train_on_batch(*batch, return_dict=True)["loss"]))
    return losses


def _trained(k, model, optimizer=None, loss="mse"):
    model.compile(optimizer or k.optimizers.Adam(0.02, epsilon=1e-3), loss)
    _curve(model, BATCHES[:4])
    return model


def _curves(run, model):
    cold = run.updated({name: value * 0 for name, value in run.state().items() if name.endswith(("/m", "/v"))})
    trainers = [each.trainer() for each in (run, cold)]
    names = run.inputs + run.targets
    return [
        *([each.step(dict(zip(names, batch, strict=True))) for batch in BATCHES[4:]] for each in trainers),
        _curve(model),
    ]


def _outcome(work):
    try:
        return work()
    except onnx_resume.Error as error:
        return str(error)


def broken_layer(k):
    real = k.layers.LayerNormalization.call
    with mock.patch.object(k.layers.LayerNormalization, "call", lambda self, x: 1.1 * real(self, x)):
        return onnx_resume.export(_trained(k, _network(k, k.layers.LayerNormalization(name="norm"))))


def broken_schedule(k):
    model = _trained(k, _network(k), k.optimizers.Adam(k.schedules.ExponentialDecay(0.02, 5000, 0.5, staircase=True)))
    with mock.patch.object(k.schedules.ExponentialDecay, "__call__", lambda self, step: 0.02):
        return onnx_resume.export(model)


def training_differs(k):
    class Sharpen(k.layers.Layer):
        def call(self, x, training=False):
            return x if training else 2 * x

    return onnx_resume.export(_trained(k, _network(k, Sharpen())), example=BATCHES[0])


def custom_constraint(k):
    class Gain(k.layers.Layer):
        def build(self, shape):
            self.gain = self.add_weight(name="gain", shape=(8,), constraint=k.keras.constraints.NonNeg())

        def call(self, x):
            return x * self.gain

    return onnx_resume.export(_trained(k, _network(k, Gain())), example=BATCHES[0][0])


def _with_own_loss(k, factor):
    class Scaled(k.keras.Model):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
            return factor * super().compute_loss(x, y, y_pred, sample_weight)

    network = _network(k)
    return _trained(k, Scaled(network.inputs[0], network.outputs[0]))


def own_compute_loss(k):
    return onnx_resume.export(_with_own_loss(k, 2), example=BATCHES[0])


def _with_own_step(k, shift):
    class Shifted(k.keras.Sequential):
        def train_step(self, *given):
            return super().train_step(*given[:-1], (given[-1][0], given[-1][1] + shift))

    k.keras.utils.set_random_seed(1)
    return _trained(k, Shifted([k.keras.Input((4,)), k.layers.Dense(8, "tanh"), k.layers.Dense(3)]))


def own_train_step(k):
    return onnx_resume.export(_with_own_step(k, 0.1), example=BATCHES[0], loss="mse")


def changed_after_compile(k):
    model = _trained(k, _network(k, k.layers.Dropout(0.1, name="drop")))
    model.get_layer("drop").rate = 0.5
    return onnx_resume.export(model, example=BATCHES[0])


def unfrozen_after_compile(k):
    model = _trained(k, _network(k, k.layers.BatchNormalization(name="norm", trainable=False)))
    model.get_layer("norm").trainable = True
    return onnx_resume.export(model)


def no_graph(k):
    model = _trained(k, _network(k, k.layers.Lambda(lambda x: 2 * x)))
    assert not onnx_resume.export(model, graph=False).outputs
    return onnx_resume.export(model)


def option_of_pytorch(k):
    return onnx_resume.export(_trained(k, _network(k)), clip_global_norm=1)


def transformed_gradients(k):
    halved = [lambda pairs: [(gradient / 2, weight) for gradient, weight in pairs]]
    return onnx_resume.export(_trained(k, _network(k), k.optimizers.SGD(0.1, gradient_transformers=halved)))


def refusal(k, case):
    k.keras.backend.clear_session()
    outcome = _outcome(lambda: globals()[case](k))
    return outcome if isinstance(outcome, str) else "exported"


def usual_train_step(k):
    model = _with_own_step(k, 0)
    return _curves(onnx_resume.export(model, example=[BATCHES[0], BATCHES[1]]), model)


def before_the_first_step(k):
    model, optimizer = _network(k), k.optimizers.AdamW(0.02, weight_decay=0.5)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    model.compile(optimizer, "mse")
    warm, _, expected = _curves(onnx_resume.export(model), model)
    return warm, expected


def leaves_the_model_alone(k):
    """The losses after an export, and those of a twin that was not exported."""
    curves = []
    for exports in (True, False):
        k.keras.backend.clear_session()
        k.keras.utils.set_random_seed(1)
        model = _network(k, k.layers.BatchNormalization(), k.layers.Dropout(0.3), kernel_regularizer="l2")
        model.compile("adam", "mse", metrics=["mae"])
        _curve(model, BATCHES[:4])
        if exports:
            assert onnx_resume.export(model, example=BATCHES[0]).proved
        curves.append([float(model.metrics[0].result()), *_curve(model)])
    return curves


def callback_on_an_exported_graph(k, folder):
    k.keras.backend.clear_session()
    model = _network(k, k.layers.Lambda(importlib.import_module("tensorflow").tanh))  # JAX cannot trace that.
    model.compile(k.optimizers.Adam(0.02, epsilon=1e-3), "mse")
    export = importlib.import_module("onnx_resume.keras._export")
    save = importlib.import_module("onnx_resume.keras").SaveRun(Path(folder, "{epoch}.onnx"), example=BATCHES[0])
    with mock.patch.object(export, "write_graph", wraps=export.write_graph) as exporter:
        model.fit(*BATCHES[0], epochs=3, verbose=0, callbacks=[save])
    return exporter.call_count, _curves(onnx_resume.load(Path(folder, "3.onnx")), model)


def _ported(k, rate=0.2, momentum=0.9, frozen=False, penalty=1e-6, **first):
    norm = k.layers.BatchNormalization(momentum=momentum, center=False, scale=False, trainable=not frozen)
    return _network(k, norm, k.layers.Dropout(rate), kernel_regularizer=k.keras.regularizers.L2(penalty), **first)


def ports(k, differences):
    k.keras.backend.clear_session()
    run, outcomes = onnx_resume.export(_trained(k, _ported(k)), prove=False), []
    for settings in differences:
        model = _ported(k, **settings)
        before = model.get_weights()
        outcome = _outcome(lambda model=model: run.to_keras(model))
        if isinstance(outcome, str):
            np.testing.assert_equal(model.get_weights(), before)
            assert not model.compiled
            assert run.to_keras(model, prove=False).compiled
        outcomes.append(outcome if isinstance(outcome, str) else "resumed")
    return outcomes


def second_export(k, path, change):
    k.keras.backend.clear_session()
    run = onnx_resume.load(path) if path else onnx_resume.export(_trained(k, _network(k)), prove=False)
    model = run.to_keras(_network(k))
    _curve(model, BATCHES[:2])
    if change == "rate":
        model.optimizer.learning_rate = float(model.optimizer.learning_rate) / 2
    else:
        model.compile(model.optimizer, "mae")
    return _outcome(lambda: _curves(onnx_resume.export(model), model))
