"""Notices where a forward pass takes a tensor's value into Python, which no trace can follow."""

from __future__ import annotations

import contextvars
import linecache
import sys
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from onnx_resume._backends.torch import flattened
from onnx_resume.torch._batch_checks import RANGES

Site = tuple[str, int]

_TO_NUMBERS = {"item", "tolist", "numpy", "__array__", "__float__", "__int__", "__index__"}
# Under a trace, these give tensors too.
_OF_THE_SHAPE = {"size", "shape", "numel"}
# Each returns what this tensor would be as a bool.
_CONDITIONS: dict[str, Callable[..., Tensor]] = {
    "__bool__": lambda x: x,
    "is_nonzero": lambda x: x,
    "__contains__": lambda x, element: (x == element).any(),
    "equal": lambda x, y: (x == y).all() if x.shape == y.shape else x.new_zeros(()),
    "allclose": lambda x, y, rtol=1e-5, atol=1e-8, **_: ((x - y).abs() <= atol + rtol * y.abs()).all(),
}
_PLUMBING = (str(Path(torch.__file__).parent), str(Path(__file__).parent))
_CONSTANT, _OF_SIZES, _OF_DATA = range(3)
_active: contextvars.ContextVar[Guards | None] = contextvars.ContextVar("guards", default=None)


def _function_name(func: Any) -> str:
    """Of what a TorchFunctionMode is given. That of a property's getter is the property's."""
    return str(func.__self__.__name__ if func.__name__ == "__get__" else func.__name__)


def _caller() -> Site:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_back and frame.f_code.co_filename.startswith(_PLUMBING):
        frame = frame.f_back
    return (frame.f_code.co_filename, frame.f_lineno) if frame else ("", 0)


def described(site: Site) -> str:
    code = linecache.getline(*site).strip()
    return f"{Path(site[0]).name}:{site[1]}" + (f" (`{code[:100]}`)" if code else "")


def require(condition: Any, message: str) -> None:
    """Under a trace, makes it a check of the step."""
    if guards := _active.get():
        guards.checks.append((torch.as_tensor(condition).reshape(()), message))


class Guards(TorchFunctionMode):
    """A branch, and a size that becomes a number, turn into `checks`. Any other number is only noted in `reads`."""

    def __init__(self) -> None:
        super().__init__()
        self.checks: list[tuple[Tensor, str]] = []
        self.batch_checks: list[tuple[Tensor, str]] = []
        self.reads: set[Site] = set()
        # The tensors are kept so that their ids stay theirs.
        self._origins: dict[int, tuple[Tensor, int]] = {}

    def __enter__(self) -> Any:
        self._token = _active.set(self)
        return super().__enter__()  # type: ignore[no-untyped-call]

    def __exit__(self, *details: Any) -> None:
        _active.reset(self._token)
        super().__exit__(*details)  # type: ignore[no-untyped-call]

    def follow(self, tensors: Iterable[Tensor], origin: int = _OF_DATA) -> None:
        self._origins.update({id(tensor): (tensor, origin) for tensor in tensors})

    def named_checks(self) -> dict[str, tuple[Tensor, str]]:
        """Under the names of their outputs."""
        kinds = {"check/": self.checks, "check/batch/": self.batch_checks}
        return {f"{prefix}{index}": check for prefix, checks in kinds.items() for index, check in enumerate(checks)}

    def _origin_of(self, tensor: Tensor) -> int:
        return _OF_DATA if tensor.requires_grad else self._origins.get(id(tensor), (tensor, _CONSTANT))[1]

    def _branch(self, condition: Tensor, taken: bool) -> None:
        holds = condition.reshape(()).bool()
        message = (
            f"the batch takes another branch than the example did, at {described(_caller())}. Write that branch with "
            "torch.where, or go on in your own module."
        )
        self.checks.append((holds if taken else ~holds, message))

    def _size(self, size: Any, value: Any) -> None:
        message = (
            f"a size is not the example's {value}, at {described(_caller())}, where the model takes it as a Python "
            "number. Leave it as x.shape gives it, or go on in your own module."
        )
        self.checks.append((torch.as_tensor(size == value).reshape(()), message))

    def _notice(self, name: str, origin: int, args: Any, kwargs: Any, result: Any) -> None:
        if name in _CONDITIONS:
            self._branch(_CONDITIONS[name](*args, **kwargs), result)
        elif (
            name in ("__len__", "__iter__", "unbind") and origin != _CONSTANT and not isinstance(args[0], nn.Parameter)
        ):
            axis = args[1] if len(args) > 1 else kwargs.get("dim", 0)
            self._size(args[0].size(axis), int(args[0].size(axis)))
        elif name in _TO_NUMBERS and isinstance(result, bool):
            self._branch(args[0], result)
        elif name in _TO_NUMBERS and origin == _OF_SIZES:
            size = args[0] if isinstance(result, int) or args[0].ndim == 0 else args[0].numel()
            self._size(size, torch.as_tensor(size).item())
        elif name in _TO_NUMBERS and origin == _OF_DATA:
            self.reads.add(_caller())

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, _function_name(func)
        origin = max(map(self._origin_of, flattened([args, kwargs])), default=_CONSTANT)
        for each in RANGES[func](*args, **kwargs) if func in RANGES else ():
            if self._origin_of(each.values) == _OF_DATA:
                self.batch_checks.append((each.holds(), each.fault))
        # torch.distributions validates its arguments with the first, which no exporter knows.
        result = (torch.all if name == "_is_all_true" else func)(*args, **kwargs)
        self._notice(name, origin, args, kwargs, result)
        if origin != _CONSTANT:
            changed = args[:1] if name == "__setitem__" else flattened(result)
            self.follow(changed, _OF_SIZES if name in _OF_THE_SHAPE else origin)
        return result


class AlteredReads(TorchFunctionMode):
    """Gives the code at `sites` other numbers than it asks for."""

    def __init__(self, sites: Collection[Site], alter: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._sites, self._alter = sites, alter

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _function_name(func) in _TO_NUMBERS and _caller() in self._sites:
            tensor = args[0].detach()
            args = (~tensor if tensor.dtype == torch.bool else self._alter(tensor).to(tensor.dtype), *args[1:])
        return func(*args, **kwargs or {})
