"""Python's numbers in a trace, such as a count or the learning rate. Each is a scalar tensor in double precision."""

from __future__ import annotations

import builtins
import contextlib
import functools
import math
import operator
import sys
from collections.abc import Callable, Collection, Iterator
from types import ModuleType
from typing import Any, NoReturn

import torch
from torch import Tensor

from onnx_resume._native import UnsupportedError
from onnx_resume._proof.patches import with_attributes
from onnx_resume.torch._capture.places import caller, described


def refuse_to_read(*_: Any) -> NoReturn:
    raise UnsupportedError(
        f"the optimizer needs the value of a number that changes, at {described(caller())}, as an index or for a "
        "function that cannot be traced. Compute that with arithmetic, `math` or torch."
    )


def as_tensor(value: Any) -> Any:
    if isinstance(value, (Number, Tensor)):
        return value.tensor if isinstance(value, Number) else number_in(value).tensor
    return torch.scalar_tensor(value, dtype=torch.float64 if isinstance(value, float) else torch.int64)


def number_in(tensor: Tensor) -> Number:
    return Number(tensor.reshape(()).to(torch.float64 if tensor.is_floating_point() else torch.int64, copy=True))


def _computed(function: Callable[..., Tensor], *operands: Any, in_floats: bool = False) -> Number:
    tensors = [as_tensor(each) for each in operands]
    in_floats |= any(each.is_floating_point() for each in tensors)
    return Number(function(*(each.double() if in_floats else each for each in tensors)))


def _arithmetic(function: Any, *, is_reflected: bool = False) -> Any:
    def method(self: Number, other: Any) -> Any:
        a, b = (other, self) if is_reflected else (self, other)
        if isinstance(other, Tensor):
            return function(*(each.tensor.float() if each is self else each for each in (a, b)))
        if not isinstance(other, (int, float)):
            return NotImplemented
        # Code that catches it has a path on which the divisor is 0.
        is_caught = "ZeroDivisionError" in sys._getframe(1).f_code.co_names
        if function is operator.truediv and is_caught and type(b) is Number and not b:
            raise ZeroDivisionError
        is_whole_power = function is operator.pow and type(b) is int and b >= 0
        in_floats = function is operator.truediv or (function is operator.pow and not is_whole_power)
        return _computed(function, a, b, in_floats=in_floats)

    return method


def _comparison(function: Any) -> Any:
    def method(self: Number, other: Any) -> Any:
        if isinstance(other, Tensor):
            return function(self.tensor.float(), other)
        return bool(_computed(function, self, other).tensor) if isinstance(other, (int, float)) else NotImplemented

    return method


class Number:
    """To compare one is to branch."""

    __slots__ = ("tensor",)
    __float__ = __int__ = __index__ = __hash__ = refuse_to_read

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For the optimizer's own `isinstance`."""
        return float if self.tensor.is_floating_point() else int

    @classmethod
    def __torch_function__(cls, *_: Any) -> NoReturn:
        """With this, PyTorch's functions accept it, and hand it to the recorder."""
        refuse_to_read()

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any) -> Any:
        plain = [each if type(each) is Number else each.item() if hasattr(each, "item") else each for each in operands]
        function = _MATH.get(ufunc.__name__) or _UFUNCS.get(ufunc.__name__, refuse_to_read)
        return function(*plain)

    def __format__(self, _: str) -> str:
        """For a step that prints it."""
        return "?"

    def __bool__(self) -> bool:
        return bool(self.tensor != 0)

    def __neg__(self) -> Number:
        return Number(-self.tensor)

    def __abs__(self) -> Number:
        return Number(self.tensor.abs())

    def __round__(self) -> Number:
        return Number(self.tensor.double().round().long())


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(Number, f"__{_name}__", _arithmetic(getattr(operator, _name)))
    setattr(Number, f"__r{_name}__", _arithmetic(getattr(operator, _name), is_reflected=True))
for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Number, f"__{_name}__", _comparison(getattr(operator, _name)))

_MATH: dict[str, Callable[..., Any]] = {
    name: functools.partial(_computed, getattr(torch, name), in_floats=True)
    for name in ("sqrt", "exp", "log2", "log10", "log1p", "expm1", "cos", "sin", "tanh", "pow")
}
_MATH |= {
    "log": lambda x, base=math.e: _computed(lambda each: each.log() / math.log(base), x, in_floats=True),
    "fabs": functools.partial(_computed, torch.abs, in_floats=True),
    "floor": functools.partial(_computed, lambda x: x.floor().long(), in_floats=True),
    "ceil": functools.partial(_computed, lambda x: x.ceil().long(), in_floats=True),
    "isnan": lambda x: bool(as_tensor(x).isnan()),
    "isinf": lambda x: bool(as_tensor(x).isinf()),
    "isfinite": lambda x: bool(as_tensor(x).isfinite()),
}
_UFUNCS: dict[str, Callable[..., Any]] = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul}
_UFUNCS |= {"divide": operator.truediv, "power": operator.pow}


def _either(real: Any, traced: Callable[..., Any]) -> Callable[..., Any]:
    """Other threads have neither numbers nor tensors of a trace."""

    def is_traced(value: Any) -> bool:
        return type(value) is Number or type(value).__name__ == "FakeTensor"

    return lambda *args, **kwargs: traced(*args) if any(map(is_traced, args)) and not kwargs else real(*args, **kwargs)


def _like_type(real: type, traced: Callable[..., Any]) -> type:
    call = _either(real, traced)
    methods = {"__call__": lambda _, *args: call(*args), "__instancecheck__": lambda _, item: isinstance(item, real)}
    return type("Like", (type,), methods)(real.__name__, (), {})  # type: ignore[no-any-return]


def _extreme(real: Any, function: Any) -> Callable[..., Any]:
    def traced(*items: Any) -> Any:
        if len(items) == 1 or any(isinstance(each, Tensor) for each in items):
            return real(*items)
        return functools.reduce(functools.partial(_computed, function), items)

    return _either(real, traced)


@contextlib.contextmanager
def taking_numbers(modules: Collection[ModuleType]) -> Iterator[None]:
    """Lets `math` take them, and in those modules `float`, `int`, `max` and `min` too."""
    functions = {name: _either(getattr(math, name), traced) for name, traced in _MATH.items()}
    stand_ins = {
        "float": _like_type(float, functools.partial(_computed, torch.clone, in_floats=True)),
        "int": _like_type(int, functools.partial(_computed, lambda x: x.trunc().long())),
        "max": _extreme(builtins.max, torch.maximum),
        "min": _extreme(builtins.min, torch.minimum),
    }
    with contextlib.ExitStack() as patches:
        for module in modules:
            imported = {key: each for key, each in functions.items() if vars(module).get(key) is getattr(math, key)}
            builtin = {key: each for key, each in stand_ins.items() if key not in vars(module)}
            patches.enter_context(with_attributes(module, imported | builtin))
        patches.enter_context(with_attributes(math, functions))
        yield
