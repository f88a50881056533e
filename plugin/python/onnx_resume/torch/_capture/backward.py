"""Records the derivatives that the user wrote: an `autograd.Function`'s, and a hook's."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import function
from torch.utils.checkpoint import CheckpointFunction

from onnx_resume._proof.patches import in_this_thread, with_attributes
from onnx_resume.torch._capture.own_operators import ops


def _with_gradients(values: Sequence[Tensor], inputs: Sequence[Any], backward: Callable[..., Any]) -> Sequence[Tensor]:
    """`backward` goes from the gradients of the `values` to those of the `inputs`."""
    cotangents = ops.cotangents(values)
    with torch.no_grad():
        gradients = backward(*cotangents)
    pairs = zip(inputs, gradients if isinstance(gradients, (tuple, list)) else [gradients])
    kept = [(x, gradient) for x, gradient in pairs if gradient is not None and getattr(x, "requires_grad", False)]
    return ops.with_gradients(values, cotangents, [x for x, _ in kept], [gradient for _, gradient in kept])  # type: ignore[no-any-return]


def hooked(x: Tensor, hooks: Iterable[Callable[[Tensor], Tensor | None]]) -> Tensor:
    def backward(gradient: Tensor) -> Tensor:
        for hook in hooks:
            gradient = gradient if (changed := hook(gradient)) is None else changed
        return gradient

    return _with_gradients([x.detach()], [x], backward)[0]


class _Context(function.FunctionCtx):
    """PyTorch's own gives the saved tensors back only in a real backward pass."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        self.needs_input_grad = tuple(isinstance(each, Tensor) and each.requires_grad for each in arguments)
        self.to_save = self.non_differentiable = ()

    @property
    def saved_tensors(self) -> Any:
        return self.to_save


def _recording(kind: Any) -> Callable[..., Any]:
    """A `forward` for that class, which also calls its `backward`."""
    forward, takes_context = kind.forward, kind.setup_context == function.Function.setup_context

    def recorded(*given: Any) -> Any:
        arguments = given[1:] if takes_context else given
        context = _Context(arguments)
        # `apply` has switched gradients off and will switch them on again, both unseen by the capture.
        torch.set_grad_enabled(True)
        with torch.no_grad():
            result = forward(context, *arguments) if takes_context else forward(*arguments)
            if not takes_context:
                kind.setup_context(context, arguments, result)
        outputs = list(result) if isinstance(result, tuple) else [result]
        constant = set(map(id, context.non_differentiable))
        floats = [at for at, each in enumerate(outputs) if isinstance(each, Tensor) and each.is_floating_point()]
        varying = [at for at in floats if id(outputs[at]) not in constant]

        def backward(*cotangents: Tensor) -> Any:
            zeros = [torch.zeros_like(each) if isinstance(each, Tensor) else None for each in outputs]
            return kind.backward(context, *(dict(enumerate(zeros)) | dict(zip(varying, cotangents))).values())

        if varying and any(context.needs_input_grad):
            values = _with_gradients([outputs[at].detach() for at in varying], arguments, backward)
            outputs = list((dict(enumerate(outputs)) | dict(zip(varying, values))).values())
        return tuple(outputs) if isinstance(result, tuple) else outputs[0]

    return recorded


def without_reentrant_checkpoints() -> contextlib.AbstractContextManager[None]:
    """They only save memory, and work with nothing but `backward()`."""

    def apply(run: Callable[..., Any], _keeps_random_state: bool, *arguments: Any) -> Any:
        with torch.set_grad_enabled(torch.is_grad_enabled() and any(_Context(arguments).needs_input_grad)):
            return run(*arguments)

    return in_this_thread(CheckpointFunction, {"apply": apply})


@contextlib.contextmanager
def recording_functions() -> Iterator[None]:
    """`apply` may have been bound long before. But each call makes a context, and only then looks `forward` up."""

    def on_apply(context: Any) -> None:
        kind = context._forward_cls
        if kind.__module__.startswith("torch.") or not torch.is_grad_enabled():
            return
        recorded, patch = _recording(kind), contextlib.ExitStack()

        def once(*given: Any) -> Any:
            patch.close()
            return recorded(*given)

        patches.enter_context(patch).enter_context(with_attributes(kind, {"forward": staticmethod(once)}))

    with contextlib.ExitStack() as patches, in_this_thread(function.BackwardCFunction, {"__init__": on_apply}):
        yield
