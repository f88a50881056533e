"""A live optimizer with its traced step, as the export needs it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from onnx_resume._failures import reporting
from onnx_resume._native import UnsupportedError
from onnx_resume.torch._capture.program import quietly
from onnx_resume.torch._traced.contents import copied
from onnx_resume.torch._traced.layout import Layout
from onnx_resume.torch._traced.tracer import TracedStep, trace_step

# A loop that saves often is traced once.
_earlier: weakref.WeakKeyDictionary[Optimizer, tuple[Any, TracedStep]] = weakref.WeakKeyDictionary()


def full_name(optimizer: Optimizer) -> str:
    return f"{type(optimizer).__module__}.{type(optimizer).__qualname__}"


class TracedOptimizer:
    def __init__(self, optimizer: Optimizer, weights: Sequence[Tensor], moved: Sequence[str], number: int) -> None:
        """It trains the `weights`, and is the loop's optimizer of that number. See `trace_step` for `moved`."""
        self.optimizer, self.weights, self._moved, self._number = optimizer, weights, moved, number
        self.name = type(optimizer).__name__ + f" {number + 1}" * bool(number)
        if any(hasattr(weight, "full_tensor") for weight in weights):
            raise UnsupportedError(f"{self.name} has sharded weights, and cannot be traced on one shard. Gather them.")
        key, earlier = ([*map(id, weights)], moved, number), _earlier.get(optimizer)
        if earlier and earlier[0] == key and earlier[1].layout.read(optimizer, weights) is not None:
            self.step = earlier[1]
            return
        with (
            reporting(
                f"cannot trace the step of {self.name}",
                UnsupportedError,
                "It must work on dense gradients, without a closure, and hand no number to a logger.",
                calls_model=True,
            ),
            quietly(),
        ):
            self.step = trace_step(optimizer, weights, moved, f"optimizer_{number + 1}_" * bool(number))
        _earlier[optimizer] = (key, self.step)

    @property
    def layout(self) -> Layout:
        return self.step.layout

    def values(self) -> Mapping[Any, Tensor]:
        return self.layout.read(self.optimizer, self.weights) or {}

    def count(self) -> int | None:
        """Of its updates, if it keeps one for all weights under a usual name."""
        shared = {name: value for (owner, name), value in self.values().items() if owner is None}
        return next((int(each) for name, each in shared.items() if name.endswith(("_step", "_k", "_t"))), None)

    def restarted(self) -> TracedOptimizer:
        """As it was made: without state, and with each number of a group that has changed at its default."""
        new = copied(self.optimizer, self.weights, self.weights, lambda _, value: value)
        new.state.clear()
        for entry in (each for stage in self.layout.stages for each in stage if "name" in each):
            kind, *path = entry["path"]
            if kind == "param_groups" and path[1] in new.defaults:
                new.param_groups[path[0]][path[1]] = new.defaults[path[1]]
            elif kind == "param_groups":
                new.param_groups[path[0]].pop(path[1], None)
            elif kind != "state" and isinstance(entry["kind"], str):
                raise UnsupportedError(f"nothing shows how {self.name} starts. Make a new one, and export that.")
        return TracedOptimizer(new, self.weights, self._moved, self._number)

    def described(self, add: Callable[[Any], int]) -> dict[str, Any]:
        """For the library. `add` lends it a tensor."""
        slots: list[dict[str, int]] = [{} for _ in self.weights]
        shared: dict[str, int] = {}
        for (owner, name), value in self.values().items():
            (shared if owner is None else slots[owner])[name] = add(value)
        program = self.step.graph | {"tensors": {name: add(each) for name, each in self.step.constants.items()}}
        traced = {"name": self.name, "program": program, "shared": shared, "scheduled": self._moved}
        return {
            "class": full_name(self.optimizer),
            "state": slots,
            "traced": traced | {"places": self.layout.described},
        }
