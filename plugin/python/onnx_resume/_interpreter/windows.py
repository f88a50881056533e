"""ONNX's convolutions and pooling."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from onnx_resume._interpreter.library import Library, Settings


def part(x: Any, axis: int, start: Any, end: Any, step: int = 1) -> Any:
    return x[(slice(None),) * axis + (slice(start, end, step),)]


def _at_least_zero(amount: Any) -> Any:
    """Also of a tensor."""
    return (amount + abs(amount)) // 2


def padded(xp: Library, x: Any, amounts: Mapping[int, Sequence[Any]], fill: Any, *, crops_only: bool = False) -> Any:
    """By the amounts before and after each axis. A negative one crops."""
    pairs = [[_at_least_zero(each) for each in amounts.get(axis, (0, 0))] for axis in range(x.ndim)]
    if not crops_only and any(not isinstance(each, int) or each for pair in pairs for each in pair):
        x = xp.pad(x, pairs, fill)
    for axis, (before, after) in amounts.items():
        if not (isinstance(before, int) and isinstance(after, int) and min(before, after) >= 0):
            x = part(x, axis, _at_least_zero(-before), xp.shape(x)[axis] - _at_least_zero(-after))
    return x


class _Window:
    def __init__(self, xp: Library, a: Settings, x: Any, size: Sequence[int]) -> None:
        self.xp, self.size, self.extents, rank = xp, list(size), xp.shape(x)[2:], len(size)
        self.strides, self.dilations = a.get("strides", [1] * rank), a.get("dilations", [1] * rank)
        self.reach = [(extent - 1) * dilation + 1 for extent, dilation in zip(size, self.dilations)]
        pads = a.get("pads", [0] * 2 * rank)
        self.before, self.after = pads[:rank], pads[rank:]
        if (mode := a.get("auto_pad", "")).startswith("SAME"):
            steps = zip(self.extents, self.strides, self.reach)
            totals = [
                _at_least_zero((extent - 1) // stride * stride + reach - extent) for extent, stride, reach in steps
            ]
            halves = [total // 2 for total in totals], [total - total // 2 for total in totals]
            self.before, self.after = halves if mode == "SAME_UPPER" else halves[::-1]
        self.overhang = [self._overhang(axis) if a.get("ceil_mode") else 0 for axis in range(rank)]

    def _overhang(self, axis: int) -> int:
        """Of a last window that is only partly there. It must begin before the padding at the end."""
        end, stride = self.extents[axis] + self.before[axis], self.strides[axis]
        last = -(-(end + self.after[axis] - self.reach[axis]) // stride) * stride
        return int(last + self.reach[axis] - end - self.after[axis]) if last < end else 0

    def padded(self, x: Any, fill: float, beyond: float | None = None) -> Any:
        x = padded(self.xp, x, dict(enumerate(zip(self.before, self.after), 2)), fill)
        return padded(
            self.xp,
            x,
            {axis: (0, each) for axis, each in enumerate(self.overhang, 2)},
            fill if beyond is None else beyond,
        )

    def taps(self, x: Any) -> list[Any]:
        """What each element of the window sees."""

        def seen(tap: Sequence[int]) -> Any:
            view = x
            for axis, (at, dilation, reach, stride) in enumerate(zip(tap, self.dilations, self.reach, self.strides), 2):
                view = part(view, axis, at * dilation, at * dilation + 1 - reach or None, stride)
            return view

        return list(map(seen, itertools.product(*map(range, self.size))))


def _with_bias(xp: Library, y: Any, bias: Any) -> Any:
    return y if bias is None else y + xp.reshape(bias, [-1, *[1] * (y.ndim - 2)])


def conv(xp: Library, a: Settings, x: Any, kernel: Any, bias: Any = None) -> Any:
    window = _Window(xp, a, x, kernel.shape[2:])
    is_even = all(isinstance(each, int) for each in window.before) and window.before == window.after
    x, pads = (x, window.before) if is_even else (window.padded(x, 0), [0] * len(window.size))
    return _with_bias(xp, xp.conv(x, kernel, window.strides, pads, window.dilations, a.get("group", 1)), bias)


def conv_transpose(xp: Library, a: Settings, x: Any, kernel: Any, bias: Any = None) -> Any:
    window = _Window(xp, a, x, kernel.shape[2:])
    extra, before, after = a.get("output_padding", [0] * len(window.size)), window.before, window.after
    whole = xp.conv_transpose(x, kernel, window.strides, window.dilations, a.get("group", 1))
    if "output_shape" in a or a.get("auto_pad", "").startswith("SAME"):
        wanted = a.get("output_shape", [extent * stride for extent, stride in zip(window.extents, window.strides)])
        totals = [size + more - target for size, more, target in zip(xp.shape(whole)[2:], extra, wanted[-len(extra) :])]
        before = [_at_least_zero(total + (a.get("auto_pad") != "SAME_UPPER")) // 2 for total in totals]
        after = [total - pad for total, pad in zip(totals, before)]
    amounts = {axis: (-head, more - tail) for axis, (head, tail, more) in enumerate(zip(before, after, extra), 2)}
    return _with_bias(xp, padded(xp, whole, amounts, 0), bias)


def max_pool(xp: Library, a: Settings, x: Any) -> Any:
    window = _Window(xp, a, x, a["kernel_shape"])
    values = window.padded(x, -math.inf)
    if a["outputs"] == 1 and window.reach == window.size:
        return xp.pool(values, "max", window.size, window.strides)
    order = [0, 1, *range(2, x.ndim)[:: -1 if a.get("storage_order") else 1]]
    shape = [xp.shape(x)[axis] for axis in order]
    places = xp.transpose(xp.reshape(xp.arange(0, math.prod(shape), 1, "int64"), shape), order)

    def larger(first: Sequence[Any], second: Sequence[Any]) -> Sequence[Any]:
        return [xp.where(first[0] < second[0], new, old) for old, new in zip(first, second)]

    pairs: Iterable[Sequence[Any]] = zip(window.taps(values), window.taps(window.padded(places, 0)))
    return functools.reduce(larger, pairs)


def average_pool(xp: Library, a: Settings, x: Any) -> Any:
    window = _Window(xp, a, x, a["kernel_shape"])

    def mean(values: Any) -> Any:
        if window.reach == window.size:
            return xp.pool(values, "avg", window.size, window.strides)
        return sum(window.taps(values)) / math.prod(window.size)

    counts_pads = bool(a.get("count_include_pad"))
    uncounted = window.overhang if counts_pads else [*window.before, *window.after, *window.overhang]
    if all(isinstance(each, int) and not each for each in uncounted):
        return mean(window.padded(x, 0))
    return mean(window.padded(x, 0)) / mean(window.padded(xp.ones_like(x[:1, :1]), int(counts_pads), 0))
