"""Where an optimizer object keeps the tensors and numbers that a run keeps by name.

An object may pass through several stages, as before and after its first step, in which it holds other things. The run
has the variables of all of them, and the number of the stage.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from onnx_resume.torch._capture.writer import dtype_name
from onnx_resume.torch._traced.contents import Place, contents, put

# By the number of the weight that it belongs to, if any, and by its name.
Variable = tuple["int | None", str]
# It has an `owner` and a `path`; and the `name` and the `kind` of a variable, or a constant `value`.
Entry = Mapping[str, Any]

NUMBER_TYPES = {"int": torch.int32, "float": torch.float64}
CONSTANT_TYPES = (int, float, str, type(None))


def kind_of(value: Any) -> Any:
    if isinstance(value, Tensor):
        return [dtype_name(value.dtype), *value.shape]
    return "float" if isinstance(value, float) else "int" if type(value) is int else None


def zeros_of(kind: Any) -> Tensor:
    """It takes no memory."""
    if isinstance(kind, str):
        return torch.zeros((), dtype=NUMBER_TYPES[kind])
    return torch.zeros((), dtype=getattr(torch, kind[0])).expand(kind[1:])


def place_of(entry: Entry) -> Place:
    return Place(entry["owner"], tuple(entry["path"]))


class Layout:
    def __init__(self, described: Mapping[str, Any]) -> None:
        """`described` has the entries of each of the `stages`, and the name of the variable that counts those."""
        self.described = described
        self.stages: Sequence[Sequence[Entry]] = described["stages"]
        self.stage: Variable = (None, described["stage"])
        listed = [entry for stage in self.stages for entry in stage if "name" in entry]
        self.kinds: dict[Variable, Any] = {(entry["owner"], entry["name"]): entry["kind"] for entry in listed}
        if len(self.stages) > 1:
            self.kinds[self.stage] = "int"

    def read(self, optimizer: Optimizer, weights: Sequence[Tensor]) -> dict[Variable, Tensor] | None:
        """None if the object is in none of the stages, as when one of its settings has changed."""
        found = contents(optimizer, weights)
        tensors = {place for place, value in found.items() if isinstance(value, Tensor) and place.owner is not None}

        def fits(entry: Entry) -> bool:
            value = found.get(place_of(entry), fits)
            if "name" in entry:
                return bool(kind_of(value) == entry["kind"])
            return isinstance(value, CONSTANT_TYPES) and bool(value == entry["value"])

        fitting = [each for each in self.stages if all(map(fits, each)) and tensors <= set(map(place_of, each))]
        if not fitting:
            return None
        stage = max(fitting, key=len)
        present = {(entry["owner"], entry["name"]): found[place_of(entry)] for entry in stage if "name" in entry}
        present[self.stage] = self.stages.index(stage)
        return {
            key: torch.as_tensor(present[key], dtype=zeros_of(kind).dtype) if key in present else zeros_of(kind)
            for key, kind in self.kinds.items()
        }

    def write(self, optimizer: Optimizer, weights: Sequence[Tensor], values: Mapping[Variable, Tensor]) -> None:
        """The settings too, as `load_state_dict` would."""
        for weight in weights:
            optimizer.state.pop(weight, None)
        for entry in self.stages[int(values.get(self.stage, 0))]:
            weight = weights[entry["owner"] or 0]
            value = values[entry["owner"], entry["name"]] if "name" in entry else entry["value"]
            if isinstance(kind := entry.get("kind"), str):
                value = value.item()
            elif kind:
                value = value.to(weight.device if value.ndim else "cpu", zeros_of(kind).dtype)
            put(optimizer, [weight if key is None else key for key in entry["path"]], value)
