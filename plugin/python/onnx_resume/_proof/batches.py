"""Batches like the user's example, with other values and sizes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from onnx_resume._native import Array
from onnx_resume._proof.source import Batch
from onnx_resume._run import Run


class Axes(NamedTuple):
    """Axes of the same extent, which probably must change together."""

    are_rows: bool
    extent: int


def _axes_of(run: Run, name: str, array: Array) -> dict[int, Axes]:
    # The model may still look at an array that the graph does not read.
    declared = run.description["shapes"].get(name) or [-1, -1]
    return {
        axis: Axes(axis == 0, extent)
        for axis, (extent, expected) in enumerate(zip(array.shape, declared))
        if expected < 0
    }


def varying_axes(run: Run, batch: Batch) -> list[Axes]:
    """Those that the graph calls dynamic."""
    known = [name for name in batch if name in run.description["shapes"]]
    return sorted({axes for name in known for axes in _axes_of(run, name, batch[name]).values()})


def shapes_with_fixed(run: Run, batch: Batch, fixed: Collection[Axes]) -> dict[str, list[int]]:
    """The shapes of the run's inputs and targets that have one of those axes."""
    shapes = {}
    for name in run.description["shapes"].keys() & batch.keys():
        extents = {axis: axes.extent for axis, axes in _axes_of(run, name, batch[name]).items() if axes in fixed}
        if extents:
            shapes[name] = [extents.get(axis, max(old, -1)) for axis, old in enumerate(run.description["shapes"][name])]
    return dict(sorted(shapes.items()))


Resize = Callable[[Sequence[Axes]], dict[Axes, int]]


def _room(together: Sequence[Axes]) -> int:
    """How much they can shrink. An extent of 1 would broadcast, and is a case of its own in most models."""
    least = min((axes.extent for axes in together), default=0)
    return max(min(least // 2, least - 2), 0)


def smaller(together: Sequence[Axes]) -> dict[Axes, int]:
    return {axes: axes.extent - (_room(together) or -1) for axes in together}


def larger(together: Sequence[Axes]) -> dict[Axes, int]:
    return {axes: axes.extent + (1 if _room(together) else 3) for axes in together}


def doubled(together: Sequence[Axes]) -> dict[Axes, int]:
    return {axes: 2 * axes.extent for axes in together}


def resized(run: Run, batch: Batch, extents: Mapping[Axes, int]) -> Batch:
    """Picks evenly along each axis, which keeps any order, and padding at either end."""
    result = dict(batch)
    for name, array in batch.items():
        for axis, axes in _axes_of(run, name, array).items():
            if axes in extents:
                picked = np.linspace(0, axes.extent - 1, extents[axes]).round().astype("int64")
                result[name] = result[name].take(picked, axis)
    return result


def with_other_values(batch: Batch) -> Batch:
    """They stay within the example's range. Whole numbers, which may be masks or ids, only change their row."""

    def other(array: Array) -> Array:
        if array.ndim == 0:
            return array
        array = np.roll(array, 1, 0)
        if array.dtype.kind != "f" or np.array_equal(array, np.rint(array)) or not np.isfinite(array).all():
            return array
        share = np.linspace(0.1, 0.4, len(array), dtype=array.dtype).reshape(-1, *[1] * (array.ndim - 1))
        return np.asarray((1 - share) * array + share * np.roll(array, (1, 1), (0, -1)))

    return {name: other(array) for name, array in batch.items()}
