"""Reads the parameters and the state of a live transformation."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, Union

import jax
import numpy as np

from onnx_resume._jaxpr.program import Program
from onnx_resume._live_state import Tensors, to_json
from onnx_resume._native import UnsupportedError
from onnx_resume._run import Run
from onnx_resume.optax._loop import names_in


def map_fields(state: Any, params: Any, change: Callable[[str, Any], Any]) -> Any:
    """Calls `change` on each count, and on each field that mirrors the parameters."""
    if isinstance(state, dict):
        return {key: map_fields(value, params, change) for key, value in state.items()}
    if not isinstance(state, tuple):
        return state
    if not hasattr(state, "_fields"):
        return tuple(map_fields(part, params, change) for part in state)
    mirror = jax.tree.structure(params)
    return type(state)(
        *(
            change(name, value)
            if name == "count" or (name != "hyperparams" and jax.tree.structure(value) == mirror)
            else map_fields(value, params, change)
            for name, value in zip(state._fields, state)
        )
    )


def fields_of(state: Any, params: Any) -> tuple[int | None, dict[str, list[Any]]]:
    found: list[tuple[str, Any]] = []
    map_fields(state, params, lambda name, value: found.append((name, value)))
    counts = {int(value) for name, value in found if name == "count"}
    fields = {name: jax.tree.leaves(value) for name, value in found if name != "count"}
    if len(counts) > 1 or len(fields) < sum(name != "count" for name, _ in found):
        raise UnsupportedError(
            "the state has several counts or repeats a field, as under MultiSteps or multi_transform. A recipe "
            "can describe only a single chain. Leave it out, and give the transformation as `optimizer`."
        )
    return min(counts, default=None), fields


def add_array(tensors: Tensors, array: Any) -> int:
    is_copy = isinstance(array, jax.Array) and any(device.platform != "cpu" for device in array.devices())
    return tensors.add(array, is_copy=is_copy)


@dataclass
class Chain:
    """Transformations that the library knows, on some of the weights."""

    params: Any
    state: Any
    recipe: list[Any]
    optimizer: Any = None
    undecayed: set[str] = field(default_factory=set)
    # The jaxpr of the learning rate, in place of the recipe's.
    schedule: Any = None

    def described(self, tensors: Tensors, index_of: Mapping[str, int], step: int) -> dict[str, Any]:
        count, fields = fields_of(self.state, self.params)
        for shape in map(np.shape, jax.tree.leaves(self.params) if "v_row" in fields else ()):
            if list(np.argsort(shape)[-2:]) != list(np.argsort(shape, kind="stable")[-2:]):
                raise UnsupportedError(
                    f"this NumPy orders the equal axes of {shape} in its own way, and Adafactor follows it. Leave out "
                    "`recipe`, so that the transformation is traced."
                )
        return {
            "recipe": to_json(self.recipe),
            "count": step if count is None else count,
            "weights": [index_of[name] for name in names_in(self.params)],
            "undecayed": [index_of[name] for name in self.undecayed],
            "fields": {name: [add_array(tensors, leaf) for leaf in leaves] for name, leaves in fields.items()},
        } | ({"schedule": self.schedule} if self.schedule else {})


class _Traced(Protocol):
    def described(self, tensors: Tensors, names: Sequence[str]) -> dict[str, Any]: ...


Optimizers = Union[list[Chain], _Traced]


def run_from_state(
    weights: Mapping[str, Any],
    optimizers: Optimizers,
    step: int,
    options: Mapping[str, Any],
    program: Program | None = None,
) -> Run:
    tensors, index_of = Tensors(), {name: at for at, name in enumerate(weights)}
    indices = [add_array(tensors, each) for each in weights.values()]
    listed: dict[str, Any] = {"framework": "optax", "step": step}
    listed["weights"] = [{"name": name, "tensor": index} for name, index in zip(weights, indices)]
    if isinstance(optimizers, list):
        listed["chains"] = [each.described(tensors, index_of, step) for each in optimizers]
    else:
        listed["traced"] = optimizers.described(tensors, list(weights))
    if program:
        listed["jaxpr"] = program.described(tensors, indices)
    return tensors.run(listed, options)
