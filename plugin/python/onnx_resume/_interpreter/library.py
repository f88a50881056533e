"""What the interpreter asks of an array library. `_backends` has one for each framework."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnx_resume._native import Array, InvalidError

Settings = Mapping[str, Any]
_FLOAT_NAMES = {1: "float32", 10: "float16", 11: "float64", 16: "bfloat16"}
TYPE_NAMES = _FLOAT_NAMES | {
    2: "uint8",
    3: "int8",
    4: "uint16",
    5: "int16",
    6: "int32",
    7: "int64",
    9: "bool",
    12: "uint32",
}


def require_now(holds: Any, message: str) -> None:
    if not holds:
        raise InvalidError(message)


def type_name(tensor: Any) -> str:
    return str(getattr(tensor.dtype, "name", tensor.dtype)).removeprefix("torch.")


@dataclass(frozen=True)
class Library:
    """Its functions have NumPy's names and arguments, and are the module's unless `renamed` has them.

    Beyond NumPy's there are erf, sigmoid, softplus, relu, softmax(x, axis), log_softmax(x, axis), stop_gradient, and:
        cast(x, type's name)     listed(x), its numbers    shape(x), where an extent may be a tensor
        pad(x, pairs, fill)      sum_rows(rows, ids, count)     scatter(x, indices, updates, axis, ONNX's reduction)
        sorting_order(x, axis, is_descending)                   scan(body, states, sequences, is_reversed)
        conv(x, kernel, strides, pads, dilations, groups)       conv_transpose(x, kernel, strides, dilations, groups)
        pool(x, "max" or "avg", size, strides)                  custom_gradient(y, x, saved, backward(gradient, saved))
    """

    name: str
    module: Any
    renamed: Mapping[str, Callable[..., Any]]
    # Operators for which it has something faster.
    operators: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    wide_types: Callable[[], Any] = contextlib.nullcontext
    require: Callable[[Any, str], Any] = require_now

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self.renamed.get(name) or getattr(self.module, name)


def mirrored(xp: Library, kernel: Any, groups: int) -> Any:
    """The kernel with which a convolution of a spread-out input is the transposed one."""
    inputs, outputs, *taps = kernel.shape
    grouped = xp.reshape(kernel, [groups, inputs // groups, outputs, *taps])
    kernel = xp.reshape(xp.transpose(grouped, [0, 2, 1, *range(3, 3 + len(taps))]), [-1, inputs // groups, *taps])
    return xp.flip(kernel, tuple(range(2, 2 + len(taps))))


def scan_in_python(
    xp: Library, body: Callable[..., Any], states: Any, sequences: Sequence[Any], is_reversed: bool
) -> Any:
    order, stacked = -1 if is_reversed else 1, []
    for items in list(zip(*sequences))[::order]:
        states, outputs = body(states, items)
        stacked.append(outputs)
    return states, [xp.stack(parts) for parts in zip(*stacked[::order])]


def _sum_rows(rows: Array, ids: Array, count: int) -> Array:
    total = np.zeros((count, *rows.shape[1:]), rows.dtype)
    np.add.at(total, ids, rows)
    return total


NUMPY = Library("NumPy", np, {"cast": lambda x, dtype: np.asarray(x).astype(dtype), "sum_rows": _sum_rows})
