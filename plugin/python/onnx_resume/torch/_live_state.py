"""Hands a module's tensors and its optimizers' state to the library."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from onnx_resume._backends.torch import to_array
from onnx_resume._live_state import Tensors, to_json
from onnx_resume._native import InvalidError, PathLike, UnsupportedError
from onnx_resume._run import Run


def as_list(given: Any) -> list[Any]:
    return list(given) if isinstance(given, (list, tuple)) else [] if given is None else [given]


def unwrapped(wrapped: Any, key: str) -> Any:
    """Looks through the wrappers of Accelerate and Lightning."""
    is_wrapper = type(wrapped).__module__.startswith(("accelerate", "lightning", "pytorch_lightning"))
    return unwrapped(getattr(wrapped, key), key) if is_wrapper and hasattr(wrapped, key) else wrapped


def stock_name(optimizer: Optimizer) -> str:
    for kind in type(optimizer).__mro__:
        if kind is not Optimizer and kind.__module__.startswith(("torch.optim", "transformers.optimization")):
            return f"{kind.__module__}.{kind.__name__}"
    raise UnsupportedError(
        f"{type(optimizer).__name__} is none of torch's optimizers. Register its rule through the C interface."
    )


def _added(tensors: Tensors, value: Any) -> int:
    if not isinstance(value, Tensor):
        return tensors.add(value)
    return tensors.add(to_array(value), is_copy=value.device.type != "cpu")


def _gathered(
    tensors: Tensors, state: Mapping[str, Any], weights: Mapping[str, int], options: Mapping[str, Any]
) -> Run:
    """A captured graph is among the `options`, and goes with the state."""
    options = dict(options)
    state = {**state, "call": options.pop("call", None)}
    if program := options.pop("program", None):
        indices = {key: weights[each["name"]] for key, each in program.graph["state"].items()}
        indices |= {key: _added(tensors, each) for key, each in program.constants.items()}
        state["program"] = program.graph | {"tensors": indices}
    return tensors.run(state, options)


def run_from_state(
    weights: Mapping[str, Tensor],
    optimizers: Sequence[Optimizer],
    schedulers: Sequence[Any],
    extras: Mapping[str, Any],
    options: Mapping[str, Any],
) -> Run:
    tensors = Tensors()

    add = functools.partial(_added, tensors)
    entries: dict[int, dict[str, Any]] = {}
    for name, tensor in weights.items():
        if id(tensor) not in entries:
            entries[id(tensor)] = {"names": [], "tensor": add(tensor)}
        entries[id(tensor)]["names"].append(name)
    described = []
    for optimizer, states in zip(optimizers, schedulers):
        groups: list[Any] = []
        slots: list[dict[str, int]] = []
        for group in optimizer.param_groups:
            if any(id(weight) not in entries for weight in group["params"]):
                raise InvalidError(
                    "the optimizer has a parameter that the module lacks. Export a module that holds them all."
                )
            numbers = list(range(len(slots), len(slots) + len(group["params"])))
            names = [entries[id(weight)]["names"][0] for weight in group["params"]]
            groups.append(to_json({**group, "params": numbers, "param_names": names}))
            slots += [
                {key: add(value) for key, value in optimizer.state.get(weight, {}).items() if value is not None}
                for weight in group["params"]
            ]
        described.append({"class": stock_name(optimizer), "groups": groups, "state": slots, "schedulers": states})
    state: dict[str, Any] = {"framework": "torch", "version": str(torch.__version__), "weights": list(entries.values())}
    return _gathered(
        tensors,
        state | {"optimizers": described, **extras},
        {name: entries[id(each)]["tensor"] for name, each in weights.items()},
        options,
    )


def run_from_checkpoint(path: PathLike, weights: Mapping[str, Tensor], options: Mapping[str, Any]) -> Run:
    """The module's `weights` serve the graph in `options`, wherever the checkpoint lacks them."""
    tensors = Tensors()
    indices = {name: _added(tensors, each) for name, each in weights.items()}
    return _gathered(tensors, {"framework": "torch", "checkpoint": os.fspath(path)}, indices, options)
