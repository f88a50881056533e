"""How a module was called when it was exported, so that `to_torch(module)` can call another in the same way."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from onnx_resume._run import Run, with_infinities
from onnx_resume.torch._example import Example, split_off_loss
from onnx_resume.torch._restore import distinct_tensors

# From a module and the run's inputs and targets, to what the loss takes, and the loss if the module returns it.
Call = Callable[[nn.Module, Mapping[str, Tensor]], tuple[Any, "Tensor | None"]]

_CONTAINERS = {"tuple": tuple, "list": list}


def layers_digest(module: nn.Module) -> str:
    """Equal for modules with the same classes, weights' names and shapes, and numbers among their layers' settings."""
    parts: list[Any] = [(name, tuple(tensor.shape)) for name, tensor in distinct_tensors(module).items()]
    for name, layer in module.named_modules():
        public = {key: value for key, value in vars(layer).items() if not key.startswith("_") and key != "training"}
        parts.append(
            (name, type(layer).__name__, sorted(each for each in public.items() if isinstance(each[1], (int, float))))
        )
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _outline(item: Any, names: Mapping[int, str]) -> Any:
    """Text may be the user's data, and is never written."""
    if isinstance(item, Tensor):
        return {"tensor": names[id(item)]}
    if isinstance(item, Mapping) and all(isinstance(key, str) for key in item):
        return {"dict": {key: _outline(value, names) for key, value in item.items()}}
    if type(item) in _CONTAINERS.values():
        return {type(item).__name__: [_outline(value, names) for value in item]}
    if isinstance(item, (int, float, type(None))):
        return item
    raise TypeError(type(item))


def _filled(outline: Any, tensors: Mapping[str, Tensor]) -> Any:
    if not isinstance(outline, Mapping):
        return outline
    ((kind, content),) = outline.items()
    if kind == "dict":
        return {key: _filled(value, tensors) for key, value in content.items()}
    return tensors[content] if kind == "tensor" else _CONTAINERS[kind](_filled(each, tensors) for each in content)


def described_call(module: nn.Module, example: Example) -> dict[str, Any]:
    described = {
        "layers": layers_digest(module),
        "shapes": {name: list(tensor.shape) for name, tensor in example.tensors.items()},
        "returns_loss": example.loss is None,
        "has_forward": example.forward is not None,
    }
    arguments = example.arguments if example.by_keyword else tuple(example.arguments.values())
    try:
        return described | {"arguments": _outline(arguments, {id(each): name for name, each in example.inputs.items()})}
    except TypeError:
        return described


def recorded_call(run: Run, forward: Callable[..., Any] | None) -> Call | None:
    """None if the run does not say, or if it went through a `forward` that is not at hand."""
    described = run.description["source"].get("call", {})
    if "arguments" not in described or (described["has_forward"] and forward is None):
        return None

    def call(module: nn.Module, tensors: Mapping[str, Tensor]) -> tuple[Any, Tensor | None]:
        given = _filled(with_infinities(described["arguments"]), tensors)
        args, kwargs = ((), given) if isinstance(given, Mapping) else (given, {})
        output = forward(module, *args, **kwargs) if forward else module(*args, **kwargs)
        return split_off_loss(output) if described["returns_loss"] else (output, None)

    return call


def call_in_order(run: Run, forward: Callable[..., Any] | None) -> Call:
    def call(module: nn.Module, tensors: Mapping[str, Tensor]) -> tuple[Any, None]:
        inputs = [tensors[name] for name in run.inputs]
        return forward(module, *inputs) if forward else module(*inputs), None

    return call
