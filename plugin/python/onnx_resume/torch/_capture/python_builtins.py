"""Python's `len` and `range` would make a number of a size, and so fix it at the example's."""

from __future__ import annotations

import builtins
import contextlib
from typing import Any

import torch
from torch import SymInt
from torch._subclasses.fake_tensor import FakeTensor

from onnx_resume._proof.patches import with_attributes

_LEN, _RANGE = len, range


def _len(sized: Any) -> Any:
    return sized.shape[0] if type(sized) is FakeTensor and sized.ndim else _LEN(sized)


class _RangeType(type):
    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, _RANGE)

    def __call__(cls, *bounds: Any) -> Any:
        """A loop over chunks holds for every size that has as many of them."""
        if _LEN(bounds) != 3 or tuple(map(type, bounds)) != (int, SymInt, int) or bounds[2] < 2:
            return _RANGE(*bounds)
        start, stop, step = bounds
        starts = _RANGE(start, stop if stop.node.hint is None else stop.node.hint, step)
        end = start + _LEN(starts) * step
        torch._check(stop <= end)
        torch._check(stop > end - step if starts else True)
        return starts


def with_symbolic_builtins() -> contextlib.AbstractContextManager[None]:
    """Other threads have no symbols, and see no difference."""
    return with_attributes(builtins, {"len": _len, "range": _RangeType("range", (), {})})
