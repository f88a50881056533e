"""Notices where a forward pass takes a size or a tensor's value into Python, which no graph can follow."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import SymBool, SymInt, Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, free_unbacked_symbols
from torch.overrides import TorchFunctionMode

from onnx_resume._backends.torch import flattened
from onnx_resume._proof.patches import in_this_thread
from onnx_resume.torch._capture.places import Site, caller, described
from onnx_resume.torch._capture.replay import Replay, outside_capture

_TO_NUMBERS = {"item", "tolist", "numpy", "__array__", "__float__", "__int__", "__index__", "__format__", "__repr__"}
# Each returns what this tensor would be as a bool.
_CONDITIONS: dict[str, Callable[..., Tensor]] = {
    "__bool__": lambda x: x,
    "is_nonzero": lambda x: x,
    "__contains__": lambda x, element: (x == element).any(),
    "equal": lambda x, y: (x == y).all() if x.shape == y.shape else x.new_zeros(()),
    "allclose": lambda x, y, rtol=1e-5, atol=1e-8, **_: ((x - y).abs() <= atol + rtol * y.abs()).all(),
}
_TORCH = str(Path(torch.__file__).parent)
_active: contextvars.ContextVar[Guards | None] = contextvars.ContextVar("guards", default=None)


def function_name(func: Any) -> str:
    """Of what a TorchFunctionMode is given. That of a property's getter is the property's."""
    return str(func.__self__.__name__ if func.__name__ == "__get__" else func.__name__)


def require(condition: Any, message: str) -> None:
    """In a capture, makes it a check of the step."""
    if not (guards := _active.get()):
        return
    if isinstance(condition, SymBool):
        guards.on_sizes.setdefault(condition.node.expr, message)
    else:
        guards.checks.append((torch.as_tensor(condition).reshape(()), message))


def _is_of_data(expression: Any) -> bool:
    """Floats are left out: a branch on one is mostly about logging, and should not become a check."""
    unknown = free_unbacked_symbols(expression)
    return bool(unknown) and all(each.is_integer for each in unknown)


class Guards:
    """A branch becomes a check. A number that comes from the batch or from a trained weight is noted in `reads`."""

    def __init__(self, replay: Replay, *, keeps_floats: bool) -> None:
        """With `keeps_floats`, `item()` gives a symbol. That is exact, but Python cannot print it or branch on it."""
        self._replay, self._keeps_floats = replay, keeps_floats
        self.checks: list[tuple[Tensor, str]] = []
        # Each is a SymPy condition, with its message.
        self.on_sizes: dict[Any, str] = {}
        self.reads: set[Site] = set()
        # The tensors are kept so that their ids stay theirs.
        self._varying: dict[int, Tensor] = {}

    def _decided(self, decide: Callable[[SymBool], bool], condition: SymBool) -> bool:
        expression, is_the_models = condition.node.expr, not sys._getframe(2).f_code.co_filename.startswith(_TORCH)
        try:
            taken = decide(condition)
        except GuardOnDataDependentSymNode:
            if not _is_of_data(expression):
                raise
            taken, is_the_models = self._replay.value_of(condition), True
            torch._check(condition if taken else torch.sym_not(condition))
        # PyTorch's own guards do not tell where they are from, and include those of its shortcuts.
        if expression.free_symbols and is_the_models:
            self.on_sizes.setdefault(expression if taken else ~expression, _other_branch())
        return taken

    def _number(self, convert: Callable[[SymInt], int], size: SymInt) -> int:
        if not _is_of_data(size.node.expr):
            return convert(size)
        number: int = self._replay.value_of(size)
        torch._check(size == number)
        return number

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        token = _active.set(self)
        try:
            with (
                in_this_thread(SymBool, {"__bool__": functools.partial(self._decided, SymBool.__bool__)}),
                in_this_thread(
                    SymInt, dict.fromkeys(("__int__", "__index__"), functools.partial(self._number, SymInt.__int__))
                ),
            ):
                yield
        finally:
            _active.reset(token)

    def follow(self, tensors: Iterable[Tensor]) -> None:
        """Their values change from step to step."""
        self._varying.update({id(tensor): tensor for tensor in tensors})

    def varies(self, arguments: Any) -> bool:
        return any(id(tensor) in self._varying for tensor in flattened(arguments))

    def takes_value(self, name: str, tensor: Any) -> bool:
        """Integers from `item()` and `tolist()` stay symbols."""
        if name in ("item", "tolist") and isinstance(tensor, FakeTensor):
            return tensor.dtype == torch.bool or (tensor.is_floating_point() and not self._keeps_floats)
        return name in _CONDITIONS or name in _TO_NUMBERS

    def value(self, func: Any, args: Any, kwargs: Any) -> Any:
        """What `func` gives on the example."""
        name, tensor = function_name(func), args[0]
        if name in _CONDITIONS or (name == "item" and tensor.dtype == torch.bool):
            holds = _CONDITIONS.get(name, _CONDITIONS["__bool__"])(*args, **kwargs).reshape(()).bool()
            known = self._replay.value_of(holds)
            with outside_capture():
                taken = bool(known)
            self.checks.append((holds if taken else ~holds, _other_branch()))
            return taken
        real = self._replay.value_of(tensor)
        with outside_capture():
            real = real.detach().clone()
            result = func(real, *args[1:], **kwargs)
        if self.varies(tensor):
            self.reads.add(caller())
        elif isinstance(tensor, FakeTensor):
            message = f"a number is no longer what it was in the example, at {described(caller())}. Leave it a tensor."
            self.checks.append(((tensor == real).all(), message))
        return result


def _other_branch() -> str:
    return (
        f"the batch takes a different branch than the example did, at {described(caller())}. Write that branch with "
        "torch.where, or resume in your own module."
    )


class AlteredReads(TorchFunctionMode):
    """Gives the code at `sites` other numbers than it asks for."""

    def __init__(self, sites: Collection[Site], alter: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._sites, self._alter = sites, alter

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function_name(func) in _TO_NUMBERS and caller() in self._sites:
            tensor = args[0].detach()
            args = (~tensor if tensor.dtype == torch.bool else self._alter(tensor).to(tensor.dtype), *args[1:])
        return func(*args, **kwargs or {})
