"""ONNX's operators. Each takes an array library, the node's attributes and its inputs, with None for an absent one.

Where a function has a corner, the gradient is the one that the library's own rule gives.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnx_resume._interpreter import windows
from onnx_resume._interpreter.library import TYPE_NAMES, Library, Settings, type_name
from onnx_resume._interpreter.resize import resize

_FAR = 2**31 - 1
# The inputs that an operator gets as Python's numbers.
LISTED_INPUTS: dict[str, Sequence[int]] = {
    **dict.fromkeys(("CumSum", "Expand", "OneHot", "Reshape", "Split", "Squeeze", "Tile", "TopK", "Unsqueeze"), (1,)),
    **{"ConstantOfShape": (0,), "Pad": (1, 3), "Range": (0, 1, 2), "Resize": (1, 2, 3), "Slice": (1, 2, 3, 4)},
}


def _folded(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda xp, _, *inputs: functools.reduce(functools.partial(function, xp), inputs)


def _like(xp: Library, number: Any, x: Any) -> Any:
    return xp.cast(xp.asarray(np.asarray(number)), type_name(x))


def _or_else(xp: Library, condition: Any, x: Any, number: float) -> Any:
    return xp.where(condition, x, _like(xp, np.float32(number), x))


def _without(xp: Library, x: Any, axes: Sequence[int]) -> Any:
    gone = {axis % x.ndim for axis in axes}
    return xp.reshape(x, [size for axis, size in enumerate(xp.shape(x)) if axis not in gone])


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` keeps the axes."""

    def reduce(xp: Library, a: Settings, x: Any, axes: Any = None) -> Any:
        axes = a.get("axes", []) if axes is None else axes
        if x.ndim == 0 or (not axes and a.get("noop_with_empty_axes")):
            x, axes, a = x[None], [0], {"keepdims": 0}  # Nothing is summed, but a square is still taken.
        axes = tuple(axes or range(x.ndim))
        result = xp.cast(function(xp, x, axes), type_name(x))
        return result if a.get("keepdims", 1) else _without(xp, result, axes)

    return reduce


def _sum(xp: Library, x: Any, axes: Sequence[int]) -> Any:
    return xp.sum(x, axis=axes, keepdims=True)


def _mean(xp: Library, x: Any, axes: Sequence[int]) -> Any:
    return xp.mean(x, axis=tuple(axes), keepdims=True)


def _length(xp: Library, x: Any, axes: Sequence[int]) -> Any:
    squares = _sum(xp, x * x, axes)
    return _or_else(xp, squares != 0, xp.sqrt(_or_else(xp, squares != 0, squares, 1)), 0)


def _log_sum_exp(xp: Library, x: Any, axes: Sequence[int]) -> Any:
    largest = xp.stop_gradient(xp.amax(x, axis=axes, keepdims=True))
    shift = _or_else(xp, xp.isfinite(largest), largest, 0)
    return xp.log(_sum(xp, xp.exp(x - shift), axes)) + shift


def _pad(xp: Library, a: Settings, x: Any, pads: Any, fill: Any = None, axes: Any = None) -> Any:
    mode, half = a.get("mode", "constant"), len(pads) // 2
    amounts = {axis % x.ndim: pair for axis, *pair in zip(axes or range(x.ndim), pads[:half], pads[half:])}
    x = windows.padded(xp, x, amounts, 0 if fill is None else xp.reshape(fill, []), crops_only=mode != "constant")
    for axis, (before, after) in amounts.items() if mode != "constant" else ():
        if before > 0 or after > 0:
            last = xp.shape(x)[axis] - 1
            at = xp.arange(-max(before, 0), last + 1 + max(after, 0), 1, "int64")
            inside = xp.where(at < 0, 0 * at, xp.where(at > last, 0 * at + last, at))
            x = xp.take(x, {"edge": inside, "wrap": at % (last + 1), "reflect": last - abs(last - abs(at))}[mode], axis)
    return x


def _slice(xp: Library, _: Settings, x: Any, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Any:
    def near(bound: Any) -> Any:
        return max(min(bound, _FAR), -_FAR) if isinstance(bound, int) else bound

    for axis, start, end, step in zip(axes or range(len(starts)), starts, ends, steps or [1] * len(starts)):
        axis, start, end = axis % x.ndim, near(start), near(end)
        if step < 0:
            x, start, end, step = xp.flip(x, (axis,)), -1 - start, -1 - end, -step
        x = windows.part(x, axis, start, end, step)
    return x


def _reshape(xp: Library, a: Settings, x: Any, shape: Any) -> Any:
    copies = [isinstance(size, int) and size == 0 and not a.get("allowzero") for size in shape]
    return xp.reshape(x, [xp.shape(x)[axis] if copies[axis] else size for axis, size in enumerate(shape)])


def _unsqueeze(xp: Library, _: Settings, x: Any, axes: Sequence[int]) -> Any:
    shape = list(xp.shape(x))
    for axis in sorted(axis % (x.ndim + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return xp.reshape(x, shape)


def _expand(xp: Library, _: Settings, x: Any, shape: Sequence[Any]) -> Any:
    own = [*[1] * (len(shape) - x.ndim), *xp.shape(x)]
    asked = [*[1] * (x.ndim - len(shape)), *shape]
    return xp.broadcast_to(x, [old if isinstance(new, int) and new == 1 else new for old, new in zip(own, asked)])


def _from_front(xp: Library, x: Any, indices: Any, axis: int) -> Any:
    indices = xp.cast(indices, "int64")
    return xp.where(indices < 0, indices + xp.shape(x)[axis], indices)


def _gather(xp: Library, a: Settings, x: Any, indices: Any) -> Any:
    return xp.take(x, _from_front(xp, x, indices, a.get("axis", 0)), a.get("axis", 0) % x.ndim)


def _gather_elements(xp: Library, a: Settings, x: Any, indices: Any) -> Any:
    axis = a.get("axis", 0) % x.ndim
    for other, (own, size) in enumerate(zip(x.shape, indices.shape)):
        x = windows.part(x, other, 0, size) if other != axis and None not in (own, size) and own != size else x
    return xp.take_along_axis(x, _from_front(xp, x, indices, axis), axis)


def _scatter(xp: Library, a: Settings, x: Any, indices: Any, updates: Any) -> Any:
    axis = a.get("axis", 0) % x.ndim
    return xp.scatter(x, _from_front(xp, x, indices, axis), updates, axis, a.get("reduction", "none"))


def _cumulative_sum(xp: Library, a: Settings, x: Any, axis: Any) -> Any:
    axis = int(np.reshape(axis, ())) % x.ndim
    total = xp.flip(xp.cumsum(xp.flip(x, (axis,)), axis), (axis,)) if a.get("reverse") else xp.cumsum(x, axis)
    total = xp.cast(total, type_name(x))
    return total - x if a.get("exclusive") else total


def _gemm(xp: Library, a: Settings, x: Any, y: Any, bias: Any = None) -> Any:
    x, y = (xp.transpose(each, [1, 0]) if a.get(key) else each for key, each in (("transA", x), ("transB", y)))
    product = x @ y if a.get("alpha", 1) == 1 else a["alpha"] * (x @ y)
    return product if bias is None else product + (bias if a.get("beta", 1) == 1 else a["beta"] * bias)


def _layer_norm(xp: Library, a: Settings, x: Any, scale: Any, bias: Any = None) -> Any:
    """The library has written any other than that over the last axis in plain operators."""
    centered = x - _mean(xp, x, [-1])
    scaled = centered / xp.sqrt(_mean(xp, centered * centered, [-1]) + a.get("epsilon", 1e-5)) * scale
    return scaled if bias is None else scaled + bias


def _depth_to_space(xp: Library, a: Settings, x: Any) -> Any:
    block, (rows, depth, height, width) = a["blocksize"], xp.shape(x)
    channels, is_by_channel = depth // block**2, a.get("mode") == "CRD"
    split = xp.reshape(
        x, [rows, *([channels, block, block] if is_by_channel else [block, block, channels]), height, width]
    )
    moved = xp.transpose(split, [0, 1, 4, 2, 5, 3] if is_by_channel else [0, 3, 4, 1, 5, 2])
    return xp.reshape(moved, [rows, channels, height * block, width * block])


def _one_hot(xp: Library, a: Settings, indices: Any, depth: Any, values: Any) -> Any:
    depth, indices = int(np.reshape(depth, ())), xp.cast(indices, "int64")
    hits = xp.where(indices < 0, indices + depth, indices)[..., None] == xp.arange(0, depth, 1, "int64")
    order = list(range(indices.ndim))
    order.insert(a.get("axis", -1) % hits.ndim, indices.ndim)
    return xp.transpose(xp.where(hits, values[1], values[0]), order)


def _argument(name: str) -> Callable[..., Any]:
    def find(xp: Library, a: Settings, x: Any) -> Any:
        axis, is_last = a.get("axis", 0) % x.ndim, a.get("select_last_index")
        found = xp.cast(getattr(xp, name)(xp.flip(x, (axis,)) if is_last else x, axis), "int64")
        found = xp.shape(x)[axis] - 1 - found if is_last else found
        return _unsqueeze(xp, {}, found, [axis]) if a.get("keepdims", 1) else found

    return find


def _top(xp: Library, a: Settings, x: Any, count: Any) -> list[Any]:
    """Of equal elements, ONNX takes the first."""
    axis = a.get("axis", -1) % x.ndim
    order = windows.part(xp.sorting_order(xp.stop_gradient(x), axis, bool(a.get("largest", 1))), axis, 0, count[0])
    return [xp.take_along_axis(x, order, axis), xp.cast(order, "int64")]


def _split(xp: Library, a: Settings, x: Any, sizes: Any = None) -> list[Any]:
    axis, parts, end = a.get("axis", 0) % x.ndim, [], 0
    for size in [-(-xp.shape(x)[axis] // a["outputs"])] * a["outputs"] if sizes is None else sizes:
        parts.append(windows.part(x, axis, end, end + size))
        end = end + size
    return parts


def _divide(xp: Library, _: Settings, x: Any, y: Any) -> Any:
    """ONNX rounds integers toward zero."""
    return x / y if "float" in type_name(x) else xp.sign(x) * xp.sign(y) * (abs(x) // abs(y))


def _clip(xp: Library, _: Settings, x: Any, low: Any = None, high: Any = None) -> Any:
    x = x if low is None else xp.where(x < low, low, x)
    return x if high is None else xp.where(x > high, high, x)


def _elu(xp: Library, x: Any, alpha: float) -> Any:
    return xp.where(x > 0, x, alpha * xp.expm1(_or_else(xp, ~(x > 0), x, 0)))


def _gelu(xp: Library, a: Settings, x: Any) -> Any:
    if a.get("approximate") == "tanh":
        return 0.5 * x * (1 + xp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + xp.erf(x * math.sqrt(0.5)))


def _hard_sigmoid(xp: Library, a: Settings, x: Any) -> Any:
    line = a.get("alpha", 0.2) * x + a.get("beta", 0.5)
    return _or_else(xp, ~(line >= 1), _or_else(xp, ~(line <= 0), line, 0), 1)


def _triangle(xp: Library, a: Settings, x: Any, offset: Any = 0) -> Any:
    rows, columns = (xp.arange(0, size, 1, "int64") for size in xp.shape(x)[-2:])
    above = columns - rows[:, None]
    return _or_else(xp, above >= offset if a.get("upper", 1) else above <= offset, x, 0)


def _flatten(xp: Library, a: Settings, x: Any) -> Any:
    shape, axis = xp.shape(x), a.get("axis", 1)
    return xp.reshape(x, [math.prod(shape[:axis]), math.prod(shape[axis:])])


def _of_name(name: str) -> Callable[..., Any]:
    return lambda xp, _, *inputs: getattr(xp, name)(*inputs)


def _of_python(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda _xp, _, *inputs: function(*inputs)


_SAME_NAME = """Abs Ceil Cos Cosh Equal Erf Exp Floor IsNaN Log MatMul Relu Round Sigmoid Sign Sin Sinh Softplus Sqrt
    Tan Tanh Where"""
_NAMES = {name: name.lower() for name in _SAME_NAME.split()} | {"StopGradient": "stop_gradient"}
_NAMES |= {f"A{name}": f"arc{name}" for name in ("cos", "cosh", "sin", "sinh", "tan", "tanh")}
_PYTHONS = {"Add": "add", "Sub": "sub", "Mul": "mul", "Neg": "neg", "Less": "lt", "LessOrEqual": "le", "Greater": "gt"}
_PYTHONS |= {"GreaterOrEqual": "ge", "And": "and_", "Or": "or_", "Xor": "xor", "Not": "invert"}
_PYTHONS |= {f"Bitwise{name}": _PYTHONS[name] for name in ("And", "Or", "Xor", "Not")}
_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "ReduceL1": lambda xp, x, axes: _sum(xp, xp.abs(x), axes),
    "ReduceL2": _length,
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": lambda xp, x, axes: xp.amax(x, axis=axes, keepdims=True),
    "ReduceMean": _mean,
    "ReduceMin": lambda xp, x, axes: xp.amin(x, axis=axes, keepdims=True),
    "ReduceProd": lambda xp, x, axes: xp.prod(x, axis=axes, keepdims=True),
    "ReduceSum": _sum,
    "ReduceSumSquare": lambda xp, x, axes: _sum(xp, x * x, axes),
}
LISTED_INPUTS |= dict.fromkeys(_REDUCTIONS, (1,))

OPERATORS: dict[str, Callable[..., Any]] = {
    **{op: _of_name(name) for op, name in _NAMES.items()},
    **{op: _of_python(getattr(operator, name)) for op, name in _PYTHONS.items()},
    **{op: _reduction(function) for op, function in _REDUCTIONS.items()},
    "ArgMax": _argument("argmax"),
    "ArgMin": _argument("argmin"),
    "AveragePool": windows.average_pool,
    "Cast": lambda xp, a, x: xp.cast(x, TYPE_NAMES[a["to"]]),
    "Clip": _clip,
    "Concat": lambda xp, a, *parts: xp.concatenate(parts, a["axis"]),
    "ConstantOfShape": lambda xp, a, shape: xp.broadcast_to(
        xp.reshape(xp.asarray(a.get("value", np.zeros(1, "float32"))), []), shape
    ),
    "Conv": windows.conv,
    "ConvTranspose": windows.conv_transpose,
    "CumSum": _cumulative_sum,
    "DepthToSpace": _depth_to_space,
    "Div": _divide,
    "Einsum": lambda xp, a, *inputs: xp.einsum(a["equation"].replace(" ", ""), *inputs),
    "Elu": lambda xp, a, x: _elu(xp, x, a.get("alpha", 1.0)),
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "Gelu": _gelu,
    "Gemm": _gemm,
    "GlobalAveragePool": lambda xp, _, x: _mean(xp, x, range(2, x.ndim)),
    "GlobalMaxPool": lambda xp, _, x: xp.amax(x, axis=tuple(range(2, x.ndim)), keepdims=True),
    "HardSigmoid": _hard_sigmoid,
    "Identity": lambda xp, _, x: xp.identity_of(x),
    "IsInf": lambda _, a, x: (
        ((x == math.inf) & bool(a.get("detect_positive", 1))) | ((x == -math.inf) & bool(a.get("detect_negative", 1)))
    ),
    "LayerNormalization": _layer_norm,
    "LeakyRelu": lambda xp, a, x: xp.where(x > 0, x, x * a.get("alpha", 0.01)),
    "LogSoftmax": lambda xp, a, x: xp.log_softmax(x, a.get("axis", -1)),
    # A NaN on either side is passed on.
    "Max": _folded(lambda xp, x, y: xp.where((x < y) | (y != y), y, x)),
    "MaxPool": windows.max_pool,
    "Mean": lambda _xp, _, *inputs: functools.reduce(operator.add, inputs) / len(inputs),
    "Min": _folded(lambda xp, x, y: xp.where((x > y) | (y != y), y, x)),
    "Mod": lambda xp, a, x, y: xp.fmod(x, y) if a.get("fmod") else x % y,
    "NonZero": lambda xp, _, x: xp.cast(xp.transpose(xp.argwhere(x), [1, 0]), "int64"),
    "OneHot": _one_hot,
    "Pad": _pad,
    "Pow": lambda xp, _, x, y: xp.power(x, xp.cast(y, type_name(x))),
    "PRelu": lambda xp, _, x, slope: xp.where(x > 0, x, x * slope),
    # Only in a model for inference. A step draws from the run's own stream.
    "RandomNormalLike": lambda xp, a, x: (
        x * 0
        + xp.asarray(
            np.random.default_rng().normal(a.get("mean", 0), a.get("scale", 1), tuple(x.shape)).astype("float32")
        )
    ),
    "RandomUniformLike": lambda xp, a, x: (
        x * 0
        + xp.asarray(
            np.random.default_rng().uniform(a.get("low", 0), a.get("high", 1), tuple(x.shape)).astype("float32")
        )
    ),
    "Range": lambda xp, a, start, end, step: xp.arange(start, end, step, a["dtype"]),
    "Reciprocal": lambda _xp, _, x: 1 / x,
    "Reshape": _reshape,
    "Resize": resize,
    "ScatterElements": _scatter,
    "Selu": lambda xp, a, x: a.get("gamma", 1.05070102) * _elu(xp, x, a.get("alpha", 1.67326319)),
    "Slice": _slice,
    "Softmax": lambda xp, a, x: xp.softmax(x, a.get("axis", -1)),
    "Softsign": lambda xp, _, x: x / (1 + xp.abs(x)),
    "Split": _split,
    "Squeeze": lambda xp, _, x, axes=None: _without(
        xp, x, [at for at, size in enumerate(x.shape) if size == 1] if axes is None else axes
    ),
    "Sum": _folded(lambda _, x, y: x + y),
    "SumRows": lambda xp, a, rows, ids: xp.sum_rows(rows, ids, a["rows"]),
    "Tile": lambda xp, _, x, repeats: xp.tile(x, repeats),
    "TopK": _top,
    "Transpose": lambda xp, a, x: xp.transpose(x, a.get("perm", list(reversed(range(x.ndim))))),
    "Trilu": _triangle,
    "Unsqueeze": _unsqueeze,
}
