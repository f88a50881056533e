"""TensorFlow as an array library."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from onnx_resume._interpreter.library import Library, mirrored, require_now, scan_in_python
from onnx_resume._native import UnsupportedError


def _shape(x: Any) -> list[Any]:
    return [tf.shape(x, tf.int64)[axis] if size is None else size for axis, size in enumerate(x.shape)]


def _listed(x: Any) -> Any:
    return x.numpy().tolist() if tf.executing_eagerly() else tf.unstack(x) if x.ndim else x


def _sizes(sizes: Any) -> Any:
    return (
        tf.cast(tf.convert_to_tensor(list(sizes), tf.int64), tf.int32) if any(map(tf.is_tensor, sizes)) else list(sizes)
    )


def _reshape(x: Any, shape: Sequence[Any]) -> Any:
    known = [size if isinstance(size, int) and size >= 0 else None for size in shape]
    return (
        tf.ensure_shape(tf.reshape(x, _sizes(shape)), known) if any(map(tf.is_tensor, shape)) else tf.reshape(x, shape)
    )


def _broadcast_to(x: Any, shape: Sequence[Any]) -> Any:
    return _reshape(tf.broadcast_to(x, _sizes(shape) or tf.zeros(0, tf.int32)), shape)


def _matmul(x: Any, y: Any) -> Any:
    product = tf.matmul(x[None] if x.ndim == 1 else x, y[:, None] if y.ndim == 1 else y)
    return tf.squeeze(product, [-2] * (x.ndim == 1) + [-1] * (y.ndim == 1)) if 1 in (x.ndim, y.ndim) else product


def _places(indices: Any, axis: int) -> Any:
    """The whole index of each element that `indices` name along one axis."""
    ranges = [tf.range(size, dtype=tf.int64) for size in _shape(indices)]
    places = [tf.reshape(each, [-1] + [1] * (indices.ndim - 1 - at)) for at, each in enumerate(ranges)]
    places[axis] = tf.cast(indices, tf.int64)
    return tf.stack([_broadcast_to(each, _shape(indices)) for each in places], -1)


def _scatter(x: Any, indices: Any, updates: Any, axis: int, reduction: str) -> Any:
    if reduction == "mul":
        raise UnsupportedError("TensorFlow has no scatter that multiplies. Use another of Keras's backends.")
    return getattr(tf, f"tensor_scatter_nd_{reduction.replace('none', 'update')}")(x, _places(indices, axis), updates)


def _pad(x: Any, pairs: Sequence[Sequence[Any]], fill: Any) -> Any:
    padded = tf.pad(x, tf.convert_to_tensor(pairs, tf.int64), constant_values=tf.cast(fill, x.dtype))
    return _reshape(padded, [size + before + after for size, (before, after) in zip(_shape(x), pairs)])


def _with_channels_last(function: Callable[[Any], Any], x: Any) -> Any:
    y = function(tf.transpose(x, [0, *range(2, x.ndim), 1]))
    return tf.transpose(y, [0, x.ndim - 1, *range(1, x.ndim - 1)])


# On a CPU, only XLA has the gradient of these.
@tf.function(jit_compile=True, reduce_retracing=False)  # type: ignore[untyped-decorator]
def _grouped_convolution(x: Any, kernel: Any, strides: Any, dilations: Any) -> Any:
    return tf.nn.convolution(x, kernel, strides, dilations=dilations)


def _conv(x: Any, kernel: Any, strides: Any, pads: Any, dilations: Any, groups: int) -> Any:
    x = _pad(x, [(0, 0), (0, 0), *zip(pads, pads)], 0) if any(pads) else x
    kernel = tf.transpose(kernel, [*range(2, x.ndim), 1, 0])
    convolve = _grouped_convolution if groups > 1 else lambda *given: tf.nn.convolution(*given[:3], dilations=given[3])
    # TensorFlow takes strides or dilations, and not both.
    own, rest = ([1] * len(strides), strides) if max(dilations) > 1 else (strides, [])
    y = _with_channels_last(lambda images: convolve(images, kernel, own, dilations), x)
    return y[(slice(None), slice(None), *(slice(None, None, each) for each in rest))] if rest else y


def _conv_transpose(x: Any, kernel: Any, strides: Any, dilations: Any, groups: int) -> Any:
    for axis, stride in ((axis, stride) for axis, stride in enumerate(strides, 2) if stride > 1):
        shape = _shape(x)
        shape[axis] = shape[axis] * stride
        spread = _reshape(tf.stack([x, *[tf.zeros_like(x)] * (stride - 1)], axis + 1), shape)
        x = spread[(slice(None),) * axis + (slice(1 - stride),)]
    pads = [(size - 1) * dilation for size, dilation in zip(kernel.shape[2:], dilations)]
    return _conv(x, mirrored(LIBRARY, kernel, groups), [1] * len(pads), pads, dilations, groups)


def _scan(body: Callable[..., Any], states: Any, sequences: Sequence[Any], is_reversed: bool) -> Any:
    if tf.executing_eagerly():
        return scan_in_python(LIBRARY, body, states, sequences, is_reversed)

    def turn(before: Any, items: Any) -> Any:
        after = body(before[0], items)
        return tf.nest.map_structure(lambda new, old: tf.ensure_shape(new, old.shape), after, before)

    # One turn shows the shapes of the outputs, and is then pruned.
    like = [tf.zeros_like(each) for each in body(states, [each[0] for each in sequences])[1]]
    history, stacked = tf.scan(turn, list(sequences), (list(states), like), reverse=is_reversed)
    return [each[0 if is_reversed else -1] for each in history], stacked


def _custom_gradient(y: Any, x: Any, saved: Sequence[Any], backward: Callable[..., Any]) -> Any:
    def function(result: Any, _: Any) -> Any:
        return tf.identity(result), lambda gradient: (gradient, backward(tf.convert_to_tensor(gradient), saved))

    return tf.custom_gradient(function)(y, x)


def _cast(x: Any, dtype: str) -> Any:
    return tf.cast(x, dtype)


def _require(holds: Any, message: str) -> None:
    require_now(holds, message) if tf.executing_eagerly() else tf.Assert(holds, [message])


def _flat(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """With a gradient of 0 in place of none, for which Keras would pass a weight over."""
    return lambda x: tf.where(False, x, function(x))


_RENAMED: dict[str, Callable[..., Any]] = {
    **{name: getattr(tf.math, name) for name in ("erf", "expm1", "log", "softplus", "softmax", "log_softmax")},
    **{name: _flat(getattr(tf.math, name)) for name in ("ceil", "floor", "round")},
    **{f"arc{name}": getattr(tf, f"a{name}") for name in ("cos", "cosh", "sin", "sinh", "tan", "tanh")},
    **{name: getattr(tf, f"reduce_{name}") for name in ("all", "mean", "prod", "sum")},
    **{"amax": tf.reduce_max, "amin": tf.reduce_min, "concatenate": tf.concat, "flip": tf.reverse, "power": tf.pow},
    **{"isnan": tf.math.is_nan, "isfinite": tf.math.is_finite, "relu": tf.nn.relu, "identity_of": tf.identity},
    **{"asarray": tf.convert_to_tensor, "argwhere": tf.where, "sum_rows": tf.math.unsorted_segment_sum},
    **{each.__name__[1:]: each for each in (_broadcast_to, _cast, _conv, _conv_transpose, _custom_gradient, _listed)},
    **{each.__name__[1:]: each for each in (_matmul, _pad, _reshape, _scan, _scatter, _shape)},
    "arange": lambda start, end, step, dtype: tf.range(start, end, step, dtype),
    "fmod": lambda x, y: x - tf.stop_gradient(tf.sign(x) * tf.sign(y) * (abs(x) // abs(y))) * y,
    "pool": lambda x, kind, size, strides: _with_channels_last(
        functools.partial(getattr(tf.nn, f"{kind}_pool"), ksize=size, strides=strides, padding="VALID"), x
    ),
    "sorting_order": lambda x, axis, is_descending: tf.argsort(
        x, axis, "DESCENDING" if is_descending else "ASCENDING", True
    ),
    "take": lambda x, at, axis: tf.gather(x, at, axis=axis),
    "take_along_axis": lambda x, at, axis: tf.gather_nd(x, _places(at, axis)),
    "tile": lambda x, repeats: _reshape(tf.tile(x, _sizes(repeats)), [a * b for a, b in zip(_shape(x), repeats)]),
}
LIBRARY = Library("TensorFlow", tf, _RENAMED, require=_require)
