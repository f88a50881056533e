"""Proves that a run updates weights as a live Keras optimizer does."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

import numpy as np

from onnx_resume._native import Array, UnsupportedError
from onnx_resume._proof.record import Record
from onnx_resume._proof.update import LATER, counts_to_compare, prove_rates, prove_update
from onnx_resume._run import Run
from onnx_resume.keras import _live_optimizer as live
from onnx_resume.keras._live_state import run_from_state
from onnx_resume.keras._version import Keras, is_compiled


class _Updater:
    def __init__(self, keras: Keras, optimizer: Any) -> None:
        self._keras, self._copy = keras, live.fresh_copy(optimizer, keras.module)
        shapes = {"trial_matrix": (3, 3), "trial_vector": (3,)}
        self._weights = [keras.variable(np.full(shape, 0.5, "float32"), name) for name, shape in shapes.items()]
        self.step([np.full(shape, 1e-7, "float32") for shape in shapes.values()])
        variables = live.variables_of(self._copy, self._weights, keras3=keras.is_keras3)
        self._start = [(variable, keras.numbers(variable)) for variable in variables]
        # tf.compat.v1 keeps powers of its betas, and no count.
        self.count: Any = getattr(self._copy, "_iterations", None)
        self.run = self.to_run({})

    def to_run(self, options: Mapping[str, Any], **extras: Any) -> Run:
        options = {"no_graph": True, "fresh_optimizer": False, **options}
        layers = [("trial", self._weights)]
        return run_from_state(self._keras, layers, self._weights, self._copy, 0, extras, options).updated({})

    def restart(self, weights: Sequence[Array], later: int) -> Mapping[str, Any]:
        for variable, value in [*self._start, *zip(self._weights, weights)]:
            variable.assign(np.array(value))
        if later:
            self.count.assign_add(later)
        # Keras 2's Nadam also counts in Python, and its product of momenta soon vanishes.
        if hasattr(self._copy, "_u_product_counter"):
            self._copy._u_product_counter = int(self.count.numpy()) + 1
            self._copy._u_product.assign(self._copy._u_product * float(not later))
        return self.to_run({}).state()

    def step(self, gradients: Sequence[Array]) -> Sequence[Array]:
        self._copy.apply_gradients(list(zip(map(self._keras.ops.convert_to_tensor, gradients), self._weights)))
        return list(map(self._keras.numbers, self._weights))


def _prove_schedule(keras: Keras, optimizer: Any, updater: _Updater, *, compiled: bool) -> Record:
    """One of the user's own is a table of its real values already."""
    if (schedule := live.schedule_of(optimizer)) is None or live.has_custom_schedule(optimizer):
        return Record()
    config = live.config_of(optimizer, keras.module, 0)["config"]["learning_rate"]
    with_schedule = {"class_name": "SGD", "config": {"learning_rate": config}}
    run = updater.to_run({"optimizer": with_schedule, "fresh_optimizer": True}, jit_compile=compiled)
    now = int(keras.numbers(optimizer.iterations))
    positions = now + np.array([0, *counts_to_compare(config, now)])
    rate_at = schedule
    if compiled and keras.backend == "jax":
        rate_at = import_module("jax").jit(functools.partial(schedule))
    elif compiled:
        rate_at = import_module("tensorflow").function(functools.partial(schedule.__call__), jit_compile=True)
    rates = [float(rate_at(keras.ops.convert_to_tensor(np.int32(position)))) for position in positions]
    prove_rates(run, positions, {(0, "lr"): np.array(rates)}, "Wrap it in a subclass, which is then tabulated.")
    return Record([f"The learning rate is {type(schedule).__name__}'s, also at later counts."])


def prove_optimizer(keras: Keras, model: Any) -> Record:
    record = Record()
    for each in live.innermost(model.optimizer):
        name = type(each).__name__
        if type(each).__module__.startswith("onnx_resume."):
            continue
        updater = _Updater(keras, each)
        later = () if updater.count is None else LATER
        if difference := prove_update(updater, later):
            stock = next(kind for kind in type(each).__mro__ if live.is_stock(kind)).__name__
            raise UnsupportedError(
                f"{name} does not update weights as {stock} does with its settings: {difference}. It probably "
                "overrides the update. Use the built-in class, or register the update rule through the C interface."
            )
        proved = f"The update is {name}'s, with small and large gradients{', and at later counts' * bool(later)}."
        record += Record([proved]) + _prove_schedule(keras, each, updater, compiled=is_compiled(model))
    return record
