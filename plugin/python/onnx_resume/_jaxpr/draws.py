"""The functions that all of jax.random is made of, and stand-ins that give them the proof's numbers."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx_resume._proof.patches import in_this_thread
from onnx_resume._proof.source import Draws

DRAWS = ("_uniform", "_normal", "_bernoulli", "_randint", "_shuffle")


def _drawn(key: Any, shape: Sequence[int], draw: Callable[[Sequence[int]], Any]) -> Any:
    """Under vmap, a run draws once for all the keys."""
    function = jax.custom_batching.custom_vmap(lambda _: jnp.asarray(draw(shape)))
    function.def_vmap(lambda count, _, keys: (_drawn(keys[0], (count, *shape), draw), True))
    return function(key)


def with_draws(draws: Draws, *, spares_fixed_keys: bool) -> contextlib.AbstractContextManager[None]:
    def uniform(key: Any, minval: Any, maxval: Any, shape: Any, dtype: Any, *_: Any, **__: Any) -> Any:
        return (_drawn(key, shape, draws.uniform) * (maxval - minval) + minval).astype(dtype)

    def normal(key: Any, shape: Any, dtype: Any, *_: Any, **__: Any) -> Any:
        return _drawn(key, shape, draws.normal).astype(dtype)

    def bernoulli(key: Any, p: Any, shape: Any, *_: Any, **__: Any) -> Any:
        # Dropout is made of this, and a run drops the low numbers.
        return _drawn(key, np.shape(p) if shape is None else shape, draws.uniform) >= 1 - p

    def randint(key: Any, minval: Any, maxval: Any, shape: Any, dtype: Any, *_: Any, **__: Any) -> Any:
        whole = jnp.floor(uniform(key, minval, maxval, shape, "float32"))
        return jnp.maximum(jnp.minimum(whole, maxval - 1), minval).astype(dtype)

    def shuffle(key: Any, x: Any, axis: int, *_: Any, **__: Any) -> Any:
        return jnp.take_along_axis(x, jnp.argsort(_drawn(key, x.shape, draws.uniform), axis), axis)

    module = sys.modules[jax.random.uniform.__globals__["__name__"]]

    def unless_fixed(real: Callable[..., Any], other: Callable[..., Any]) -> Callable[..., Any]:
        return lambda key, *args, **kwargs: (
            other if isinstance(key, jax.core.Tracer) or not spares_fixed_keys else real
        )(key, *args, **kwargs)

    functions: list[Callable[..., Any]] = [uniform, normal, bernoulli, randint, shuffle]
    others = zip(DRAWS, functions)
    return in_this_thread(module, {name: unless_fixed(getattr(module, name), other) for name, other in others})
