"""Hands a module's tensors and its optimizers' state to the library."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from onnx_resume._backends.torch import to_array
from onnx_resume._live_state import Tensors, to_json
from onnx_resume._native import PathLike
from onnx_resume._run import Run
from onnx_resume.torch._traced.optimizer import TracedOptimizer


def as_list(given: Any) -> list[Any]:
    return list(given) if isinstance(given, (list, tuple)) else [] if given is None else [given]


def unwrapped(wrapped: Any, key: str) -> Any:
    """Looks through the wrappers of Accelerate and Lightning."""
    is_wrapper = type(wrapped).__module__.startswith(("accelerate", "lightning", "pytorch_lightning"))
    return unwrapped(getattr(wrapped, key), key) if is_wrapper and hasattr(wrapped, key) else wrapped


def stock_name(optimizer: Optimizer) -> str | None:
    """Of the class that we know and that it has or is derived from."""
    for kind in type(optimizer).__mro__:
        if kind is not Optimizer and kind.__module__.startswith(("torch.optim", "transformers.optimization")):
            return f"{kind.__module__}.{kind.__name__}"
    return None


def _added(tensors: Tensors, value: Any) -> int:
    if not isinstance(value, Tensor):
        return tensors.add(value)
    return tensors.add(to_array(value), is_copy=value.device.type != "cpu")


def _gathered(
    tensors: Tensors, state: Mapping[str, Any], weights: Mapping[str, int], options: Mapping[str, Any]
) -> Run:
    """A captured graph is among the `options`, and goes with the state."""
    options = dict(options)
    state = {**state, "call": options.pop("call", None), "loop": options.pop("loop", None)}
    if program := options.pop("program", None):
        indices = {key: weights[each["name"]] for key, each in program.graph["state"].items()}
        indices |= {key: _added(tensors, each) for key, each in program.constants.items()}
        state["program"] = program.graph | {"tensors": indices}
    return tensors.run(state, options)


def _described(
    given: Optimizer | TracedOptimizer, names: Mapping[int, str], add: Callable[[Any], int]
) -> dict[str, Any]:
    optimizer = given.optimizer if isinstance(given, TracedOptimizer) else given
    everyone = [weight for group in optimizer.param_groups for weight in group["params"]]
    listed = set(map(id, given.weights if isinstance(given, TracedOptimizer) else everyone))
    groups, numbers = [], itertools.count()
    for group in optimizer.param_groups:
        own = [names[id(weight)] for weight in group["params"] if id(weight) in listed]
        groups.append(to_json({**group, "params": [next(numbers) for _ in own], "param_names": own}))
    if isinstance(given, TracedOptimizer):
        return given.described(add) | {"groups": groups}
    states = [optimizer.state.get(weight, {}) for weight in everyone]
    slots = [{key: add(value) for key, value in state.items() if value is not None} for state in states]
    return {"class": stock_name(optimizer), "groups": groups, "state": slots}


def run_from_state(
    weights: Mapping[str, Tensor],
    optimizers: Sequence[Optimizer | TracedOptimizer],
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
    names = {key: entry["names"][0] for key, entry in entries.items()}
    described = [_described(each, names, add) | {"schedulers": own} for each, own in zip(optimizers, schedulers)]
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
