"""A user's batch as named tensors, and the call of the module and the loss on such tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from onnx_resume._backends.torch import flattened
from onnx_resume._native import InvalidError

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
            f"the example holds a {type(item).__name__}, whose values the graph would keep for ever. Give tensors, in "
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


class Example:
    """With a `loss`, it is the module's inputs and then the targets. Without one, it is the inputs alone."""

    def __init__(self, example: Any, loss: Any, forward: Callable[..., Any] | None = None) -> None:
        if loss is not None and not (isinstance(example, (list, tuple)) and example):
            raise InvalidError(f"with `loss`, an example is (x, y), and this {type(example).__name__} is not.")
        x, targets = (example, ()) if loss is None else (example[0], example[1:])
        self._loss, self._forward, self._by_keyword = loss, forward, isinstance(x, Mapping)
        x = x if isinstance(x, (Mapping, list, tuple)) else (x,)
        self._arguments = dict(x) if self._by_keyword else {f"x{i}" if len(x) > 1 else "x": v for i, v in enumerate(x)}
        self.inputs: dict[str, Tensor] = {}
        for name, value in self._arguments.items():
            _mapped(value, name, self.inputs.setdefault)
        listed = flattened(_mapped(targets, "", lambda _, tensor: tensor)) if callable(loss) else []
        is_sole = len(listed) == 1 and "y" not in self.inputs
        self.targets = {"y" if is_sole else f"y_{index}": each for index, each in enumerate(listed)}
        self.tensors = self.inputs | self.targets

    def call(self, module: nn.Module, tensors: Mapping[str, Tensor]) -> tuple[list[Tensor], Tensor | None]:
        """The outputs on other tensors of the same names, and the loss, unless that is only a name."""
        call = functools.partial(self._forward, module) if self._forward else module
        given = {key: _mapped(value, key, lambda name, _: tensors[name]) for key, value in self._arguments.items()}
        output = call(**given) if self._by_keyword else call(*given.values())
        outputs = flattened(output)
        if self._loss is not None:
            return outputs, self._loss(output, *map(tensors.get, self.targets)) if callable(self._loss) else None
        total = output["loss"] if isinstance(output, Mapping) and "loss" in output else next(iter(outputs), None)
        if total is None or total.numel() != 1:
            raise InvalidError("the model does not return a loss. Pass one as `loss`, with example=(x, y).")
        return [each for each in outputs if each is not total] or [total * 1], total
