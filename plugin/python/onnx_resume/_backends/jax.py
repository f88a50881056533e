"""JAX as an array library."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from onnx_resume._interpreter.library import Library, mirrored, require_now
from onnx_resume._native import UnsupportedError


def _listed(x: Any) -> Any:
    if isinstance(x, jax.core.Tracer):
        raise UnsupportedError(
            "a shape in the run's graph depends on the batch's values, as after a mask, and JAX cannot compile "
            "that. Resume with to_torch() or run.trainer()."
        )
    return x.tolist()


def _argwhere(x: Any) -> Any:
    _listed(x)
    return jnp.argwhere(x)


def _scatter(x: Any, indices: Any, updates: Any, axis: int, reduction: str) -> Any:
    places = list(jnp.indices(indices.shape, sparse=True))
    places[axis] = indices
    return getattr(x.at[tuple(places)], {"none": "set", "mul": "multiply"}.get(reduction, reduction))(updates)


def _conv(x: Any, kernel: Any, strides: Any, pads: Any, dilations: Any, groups: int, spacing: Any = None) -> Any:
    return lax.conv_general_dilated(x, kernel, strides, list(zip(pads, pads)), spacing, dilations, None, groups)


def _conv_transpose(x: Any, kernel: Any, strides: Any, dilations: Any, groups: int) -> Any:
    pads = [(size - 1) * dilation for size, dilation in zip(kernel.shape[2:], dilations)]
    return _conv(x, mirrored(LIBRARY, kernel, groups), [1] * len(pads), pads, dilations, groups, strides)


def _pool(x: Any, kind: str, size: Sequence[int], strides: Sequence[int]) -> Any:
    window = (1, 1, *size), (1, 1, *strides), "VALID"
    if kind == "max":
        return lax.reduce_window(x, -jnp.inf, lax.max, *window)
    return lax.reduce_window(x, 0.0, lax.add, *window) / jnp.prod(jnp.array(size, x.dtype))


def _custom_gradient(y: Any, x: Any, saved: Sequence[Any], backward: Callable[..., Any]) -> Any:
    function = jax.custom_vjp(lambda result, _x, _saved: result)
    function.defvjp(
        lambda result, _, kept: (result, kept), lambda kept, gradient: (gradient, backward(gradient, kept), None)
    )
    return function(y, x, list(saved))


def _require(holds: Any, message: str) -> None:
    """Only a step that fails calls the host."""
    if isinstance(holds, jax.core.Tracer):
        lax.cond(holds, lambda: None, lambda: jax.debug.callback(lambda: require_now(False, message)))
    else:
        require_now(holds, message)


_RENAMED: dict[str, Callable[..., Any]] = {
    **{name: getattr(jax.nn, name) for name in ("sigmoid", "softplus", "relu", "softmax", "log_softmax")},
    "abs": lambda x: x * lax.stop_gradient(jnp.sign(x)),  # JAX's own has the slope 1 at 0.
    # A user's jit compiles after wide types are off again, and can then find only 32-bit positions.
    "argmax": lambda x, axis: lax.argmax(x, axis, "int32"),
    "argmin": lambda x, axis: lax.argmin(x, axis, "int32"),
    "argwhere": _argwhere,
    "cast": lambda x, dtype: jnp.asarray(x).astype(dtype),
    "conv": _conv,
    "conv_transpose": _conv_transpose,
    "custom_gradient": _custom_gradient,
    "erf": lax.erf,
    "identity_of": lambda x: x,
    "listed": _listed,
    "pad": lambda x, pairs, fill: lax.pad(x, jnp.asarray(fill, x.dtype), [(*pair, 0) for pair in pairs]),
    "pool": _pool,
    "scan": lambda body, states, sequences, is_reversed: lax.scan(body, states, sequences, reverse=is_reversed),
    "scatter": _scatter,
    "sorting_order": lambda x, axis, is_descending: jnp.argsort(x, axis, descending=is_descending),
    "stop_gradient": lax.stop_gradient,
    "sum_rows": jax.ops.segment_sum,
}
LIBRARY = Library("JAX", jnp, _RENAMED, wide_types=lambda: jax.enable_x64(True), require=_require)
