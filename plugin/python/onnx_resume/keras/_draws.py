"""Gives Keras's random layers the proof's numbers."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import numpy as np

from onnx_resume._proof.patches import in_this_thread
from onnx_resume.keras._version import Keras


class _Generator:
    """It draws as `Draws` does, but with Keras's operations, so that a compiled pass can take the table as an input."""

    def __init__(self, keras: Keras, table: Any, sizes: list[int]) -> None:
        self._ops, self._table, self._sizes = keras.ops, table, sizes
        self._math = keras.ops if keras.is_keras3 else keras.ops.math
        self._take = keras.ops.take if keras.is_keras3 else keras.ops.gather

    def _next(self, shape: Any) -> Any:
        extents = [int(extent) for extent in shape]
        self._sizes.append(math.prod(extents))
        indices = np.arange(self._sizes[-1], dtype="int32") % int(self._table.shape[0])
        return self._ops.reshape(self._take(self._table, indices), extents)

    def uniform(self, shape: Any, minval: Any = 0.0, maxval: Any = None, dtype: Any = None, *_: Any, **__: Any) -> Any:
        span = self._ops.cast((1.0 if maxval is None else maxval) - minval, "float32")
        return self._ops.cast(self._next(shape) * span + self._ops.cast(minval, "float32"), dtype or "float32")

    def normal(self, shape: Any, mean: Any = 0.0, stddev: Any = 1.0, dtype: Any = None, *_: Any, **__: Any) -> Any:
        u = self._next(shape)
        standard = self._math.sqrt(-2 * self._math.log(u)) * self._math.cos(2 * math.pi * u)
        return self._ops.cast(standard, dtype or "float32") * stddev + mean

    def randint(self, shape: Any, minval: Any, maxval: Any, dtype: Any = "int32", *_: Any, **__: Any) -> Any:
        return self._ops.cast(self._ops.floor(self.uniform(shape, minval, maxval)), dtype)

    def dropout(self, inputs: Any, rate: Any, noise_shape: Any = None, *_: Any, **__: Any) -> Any:
        if isinstance(rate, (int, float)) and rate in (0, 1):
            return inputs * (1 - rate)
        shape = tuple(inputs.shape)
        if noise_shape is not None:
            own = shape[len(shape) - len(noise_shape) :]
            shape = tuple(extent if given is None else given for given, extent in zip(noise_shape, own))
        return inputs * self._ops.cast(self._ops.cast(self._next(shape) >= rate, "float32") / (1 - rate), inputs.dtype)


@contextlib.contextmanager
def with_draws(keras: Keras, table: Any, sizes: list[int]) -> Iterator[None]:
    """`sizes` gets the size of each draw."""
    generator = _Generator(keras, keras.ops.convert_to_tensor(table), sizes)
    backend = import_module(f"{keras.module.__name__}.src.backend")
    if keras.is_keras3:
        patch = in_this_thread(
            backend.random, {name: getattr(generator, name) for name in ("uniform", "normal", "randint", "dropout")}
        )
    else:
        methods = {
            "random_uniform": lambda _, *args, **kwargs: generator.uniform(*args, **kwargs),
            "random_normal": lambda _, *args, **kwargs: generator.normal(*args, **kwargs),
            "dropout": lambda _, *args, **kwargs: generator.dropout(*args, **kwargs),
        }
        patch = in_this_thread(backend.RandomGenerator, methods)
    with patch:
        yield
