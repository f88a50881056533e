"""Reads the parameters and the state of a live transformation."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from onnx_resume._live_state import Tensors, to_json
from onnx_resume._native import UnsupportedError
from onnx_resume._run import Run


def names_in(tree: Any) -> list[str]:
    def part(key: Any) -> str:
        return str(next(getattr(key, kind) for kind in ("key", "name", "idx") if hasattr(key, kind)))

    return ["/".join(map(part, path)) or "weight" for path, _ in jax.tree_util.tree_flatten_with_path(tree)[0]]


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
            "the state has several counts or repeats a field, as under MultiSteps or multi_transform. Only a "
            "plain chain can be exported."
        )
    return min(counts, default=None), fields


def run_from_state(params: Any, state: Any, recipe: Sequence[Any], step: int | None, options: Mapping[str, Any]) -> Run:
    tensors = Tensors()

    def add(array: Any) -> int:
        is_copy = isinstance(array, jax.Array) and any(device.platform != "cpu" for device in array.devices())
        return tensors.add(array, is_copy=is_copy)

    count, fields = fields_of(state, params)
    for shape in map(np.shape, jax.tree.leaves(params) if "v_row" in fields else ()):
        if list(np.argsort(shape)[-2:]) != list(np.argsort(shape, kind="stable")[-2:]):
            raise UnsupportedError(
                f"this NumPy orders the equal axes of {shape} in its own way, and Adafactor follows it. Train "
                "with factored=False."
            )
    listed = {
        "framework": "optax",
        "recipe": to_json(recipe),
        "count": (step or 0) if count is None else count,
        "weights": [
            {"name": name, "tensor": add(leaf)} for name, leaf in zip(names_in(params), jax.tree.leaves(params))
        ],
        "fields": {name: [add(leaf) for leaf in leaves] for name, leaves in fields.items()},
    }
    return tensors.run(listed, options)
