"""What the proof asks of a framework."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from onnx_resume._native import Array

Batch = Mapping[str, Array]
# "outputs" stands in where the source has no loss of its own to ask. "penalties" are the terms that read no target.
Objective = Literal["loss", "outputs", "penalties"]
FLOAT32_ROUNDING = 2.0**-24


class Draws:
    """The random numbers of one pass. Every draw on either side takes them from the start of one table."""

    def __init__(self, table: Array) -> None:
        self.table = table
        self.sizes: list[int] = []

    def uniform(self, shape: Sequence[int]) -> Array:
        self.sizes.append(math.prod(shape))
        return np.resize(self.table, self.sizes[-1]).reshape(tuple(shape))

    def normal(self, shape: Sequence[int]) -> Array:
        """As a run makes them."""
        u = self.uniform(shape)
        return np.asarray(np.sqrt(-2 * np.log(u)) * np.cos(np.float32(2 * np.pi) * u))


def output_factors(shape: Sequence[int]) -> Array:
    """The objective "outputs" is the sum of each output times these."""
    return ((np.arange(math.prod(shape)) * 37 % 101 - 50) / 50).astype("float32").reshape(tuple(shape))


@dataclass
class Pass:
    """One forward and backward pass, in the run's names and layout."""

    loss: float | None
    # None for a weight that the optimizer would pass over.
    gradients: Mapping[str, Array | None] = field(default_factory=dict)
    # The new value of each tensor that the forward pass changed. None if the user's loop keeps those itself.
    statistics: Mapping[str, Array] | None = field(default_factory=dict)
    outputs: Sequence[Array] = ()
    draws: Sequence[int] = ()


class LayerOutput(NamedTuple):
    label: str
    values: Array


class Disturbance(NamedTuple):
    """Something that a run cannot follow. While `applied`, the source must give the same result as without."""

    applied: Callable[[], AbstractContextManager[Any]]
    refusal: str


class Source(Protocol):
    """A live model in training. Its weights are as they were before each pass; what it keeps in Python is not."""

    # Such as "PyTorch".
    name: str
    # Of the coarsest float type that it computes in.
    rounding: float
    # Objects whose attributes the forward pass may change.
    objects: list[Any]

    def weight(self, name: str) -> Array: ...

    def take(self, batch: Batch, weights: Mapping[str, Array], draws: Draws, objective: Objective) -> Pass:
        """`weights` replace some of its own for this pass."""

    def layer_outputs(self, batch: Batch, weights: Mapping[str, Array], draws: Draws) -> Sequence[LayerOutput]:
        """In the order in which they are computed."""

    def layer_of(self, weight: str) -> str:
        """A label as in `layer_outputs`."""

    def is_layer(self, value: Any) -> bool: ...

    def disturbances(self) -> Iterator[Disturbance]:
        """At least one."""
