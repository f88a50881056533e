"""A user's batch as named tensors, and the call of the module and the loss on such tensors."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from onnx_resume._backends.torch import flattened
from onnx_resume._native import InvalidError

# By the name of a tensor, some of its axes.
Axes = Mapping[str, Sequence[int]]
_CONSTANTS = (bool, int, float, str, torch.dtype, torch.device, type(None))


def _mapped(item: Any, name: str, change: Callable[[str, Tensor], Any]) -> Any:
    """The same nesting, with each tensor changed. A tensor's name is that of its place."""
    if isinstance(item, Tensor):
        return change(name, item)
    if isinstance(item, Mapping):
        return {key: _mapped(value, f"{name}_{key}", change) for key, value in item.items()}
    if isinstance(item, (list, tuple)):
        parts = [_mapped(value, f"{name}_{index}", change) for index, value in enumerate(item)]
        return type(item)(*parts) if hasattr(item, "_fields") else type(item)(parts)
    if not isinstance(item, _CONSTANTS):
        raise InvalidError(
            f"the example holds a {type(item).__name__}, whose values the graph would keep forever. Give tensors, in "
            "tuples, lists or dicts, and build anything else in `forward=`."
        )
    return item


def _outline(item: Any) -> Any:
    return _mapped(item, "", lambda _, tensor: (tensor.dtype, tensor.ndim))


def batches_in(example: Any) -> list[Any]:
    """A list of tuples or dicts that are built alike is several batches. Anything else is one."""
    if isinstance(example, list) and example and all(isinstance(each, (Mapping, list, tuple)) for each in example):
        outlines = [_outline(each) for each in example]
        if all(outline == outlines[0] for outline in outlines):
            return example
    return [example]


def split_off_loss(output: Any) -> tuple[list[Tensor], Tensor]:
    """For a model that returns its loss: its other outputs, and that."""
    outputs = flattened(output)
    total = output["loss"] if isinstance(output, Mapping) and "loss" in output else next(iter(outputs), None)
    if total is None or total.numel() != 1:
        raise InvalidError("the model does not return a loss. Pass one as `loss`, with example=(x, y).")
    return [each for each in outputs if each is not total] or [total * 1], total


class Example:
    """With a `loss`, it is the module's inputs and then the targets. Without one, it is the inputs alone."""

    def __init__(self, example: Any, loss: Any, forward: Callable[..., Any] | None = None) -> None:
        if loss is not None and not (isinstance(example, (list, tuple)) and example):
            raise InvalidError(f"with `loss`, an example is (x, y), and this {type(example).__name__} is not.")
        x, targets = (example, ()) if loss is None else (example[0], example[1:])
        self.loss, self.forward, self.by_keyword = loss, forward, isinstance(x, Mapping)
        x = x if isinstance(x, (Mapping, list, tuple)) else (x,)
        self.arguments = dict(x) if self.by_keyword else {f"x{i}" if len(x) > 1 else "x": v for i, v in enumerate(x)}
        self.inputs: dict[str, Tensor] = {}
        for name, value in self.arguments.items():
            _mapped(value, name, self.inputs.setdefault)
        listed = flattened(_mapped(targets, "", lambda _, tensor: tensor)) if callable(loss) else []
        is_sole = len(listed) == 1 and "y" not in self.inputs
        self.targets = {"y" if is_sole else f"y_{index}": each for index, each in enumerate(listed)}
        self.tensors = self.inputs | self.targets
        self.demanded: dict[str, list[int]] = {name: [] for name in self.tensors}
        self._listed: Mapping[str, Any] = {}

    def with_two_rows(self) -> Example:
        """`torch.export` takes an extent of 1 for a constant."""
        doubled = copy.copy(self)
        if all(len(each) == 1 for each in self.tensors.values() if each.ndim):
            doubled.tensors = {
                name: torch.cat([each] * 2) if each.ndim else each for name, each in self.tensors.items()
            }
        return doubled

    def demand(self, others: Sequence[Example], dynamic_shapes: Mapping[str, Any] | None) -> None:
        """An axis must vary if `dynamic_shapes` says so. For a tensor that it lacks, the `others` show that."""
        self._listed = dynamic_shapes or {}
        if not isinstance(self._listed, Mapping) or not set(self._listed) <= set(self.tensors):
            raise InvalidError(f"`dynamic_shapes` must be a dict whose keys are among {list(self.tensors)}.")
        for name, tensor in self.tensors.items():
            extents = zip(*(each.tensors[name].shape for each in others))
            given = self._listed.get(name, [len(set(each)) > 1 for each in extents])
            by_axis = given if isinstance(given, Mapping) else dict(enumerate(given or ()))
            if not set(by_axis) <= set(range(tensor.ndim)):
                raise InvalidError(f"`dynamic_shapes` names an axis that {name} lacks. It has {tensor.ndim}.")
            self.demanded[name] = [at for at, kind in by_axis.items() if kind not in (None, False, Dim.STATIC)]

    def varying(self, name: str) -> list[int]:
        """The axes that may vary."""
        extents = enumerate(self.tensors[name].shape)
        return [at for at, extent in extents if at in self.demanded[name] or (extent > 1 and name not in self._listed)]

    def call(self, module: nn.Module, tensors: Mapping[str, Tensor]) -> tuple[list[Tensor], Tensor | None]:
        """The outputs on other tensors of the same names, and the loss, unless that is only a name."""
        call = functools.partial(self.forward, module) if self.forward else module
        given = {key: _mapped(value, key, lambda name, _: tensors[name]) for key, value in self.arguments.items()}
        output = call(**given) if self.by_keyword else call(*given.values())
        if self.loss is None:
            return split_off_loss(output)
        return flattened(output), self.loss(output, *map(tensors.get, self.targets)) if callable(self.loss) else None
