"""How far two passes are apart, and how much of that is rounding."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from onnx_resume._native import Array
from onnx_resume._proof.source import FLOAT32_ROUNDING, Pass

Kind = Literal["loss", "output", "gradient", "statistic"]
Key = tuple[Kind, str]

# Relative to each tensor's own size. It is also what a loss curve may be off by.
TOLERANCE = 1e-4
# A gradient that should be 0, as of a bias before a normalization, is rounding of this share of the largest one.
_RESIDUE = 1e-5
# Below this share it is rounding even if it never moves.
_NOTHING = FLOAT32_ROUNDING / 8
_BLOCK = 1 << 18


@dataclass(frozen=True)
class Gap:
    """Norms, over `count` elements."""

    apart: float
    size: float
    count: int
    # What storing the result may add, where `size` is only that of a change.
    stored: float = 0

    @property
    def share(self) -> float:
        return self.apart / self.size if self.size else math.inf


def _norms(ours: Array, theirs: Array) -> tuple[float, float]:
    """Of the difference, and of theirs. Equal infinities and NaNs count for nothing."""
    if ours.shape != theirs.shape:
        return math.inf, 1
    ours, theirs, apart, size = ours.reshape(-1), theirs.reshape(-1), 0.0, 0.0
    for start in range(0, ours.size, _BLOCK):
        a, b = (each[start : start + _BLOCK].astype("float64") for each in (ours, theirs))
        squares = np.einsum("i,i", b, b)
        if not math.isfinite(squares):
            differs = ~((a == b) | (np.isnan(a) & np.isnan(b))) | np.isfinite(b)
            a, b = a[differs], b[differs]
            squares = np.einsum("i,i", b, b)
        a -= b
        apart, size = apart + np.einsum("i,i", a, a), size + squares
    return (math.sqrt(apart), math.sqrt(size)) if math.isfinite(apart) else (math.inf, 1)


def _gap(ours: Array | float, theirs: Array | float) -> Gap:
    with np.errstate(invalid="ignore"):
        return Gap(*_norms(np.asarray(ours), np.asarray(theirs)), np.size(theirs))


def gaps_between(ours: Pass, theirs: Pass, before: Callable[[str], Array]) -> dict[Key, Gap]:
    """`before` gives a statistic as it was. Gradients are in the order of ours."""
    gaps: dict[Key, Gap] = {}
    if ours.loss is not None and theirs.loss is not None:
        gaps["loss", ""] = _gap(ours.loss, theirs.loss)
    for index, pair in enumerate(zip(ours.outputs, theirs.outputs)):
        gaps["output", str(index)] = _gap(*pair)
    for name in {**ours.gradients, **theirs.gradients}:
        own, other = ours.gradients.get(name), theirs.gradients.get(name)
        if own is not None and other is not None:
            gaps["gradient", name] = _gap(own, other)
        elif other is not None:
            gaps["gradient", name] = _gap(np.zeros_like(other), other)
        elif own is not None and name in theirs.gradients:
            gaps["gradient", name] = Gap(math.inf, 0, own.size)
    if ours.statistics is None or theirs.statistics is None:
        return gaps
    for name in {**ours.statistics, **theirs.statistics}:
        old = np.asarray(before(name), "float64")
        # A limit that is not met yet changes nothing, but will.
        if name not in ours.statistics or np.shape(theirs.statistics.get(name, old)) != old.shape:
            gaps["statistic", name] = Gap(math.inf, 0, old.size)
            continue
        change = _gap(ours.statistics[name] - old, theirs.statistics.get(name, old) - old)
        stored = _gap(old, old).size * (before(name).dtype.kind == "f")
        gaps["statistic", name] = Gap(change.apart, change.size, change.count, stored)
    return gaps


class Rounding:
    """What the source's results move by when its numbers are rounded another way."""

    def __init__(self) -> None:
        self._residues: set[Key] = set()
        self._measured: dict[Key, float] = {}

    def next_batch(self) -> None:
        self._measured = {}

    def add(self, gaps: Mapping[Key, Gap]) -> None:
        for key, gap in gaps.items():
            if math.isfinite(gap.apart):
                self._measured[key] = max(self._measured.get(key, 0), gap.apart)
            if key[0] == "gradient" and gap.apart >= 0.05 * gap.size:
                self._residues.add(key)

    def exceeded_by(self, gaps: Mapping[Key, Gap], unit: float, *, all_may_vanish: bool = False) -> dict[Key, Gap]:
        gradients = [gap for (kind, _), gap in gaps.items() if kind == "gradient" and gap.count]
        largest = max((gap.size / math.sqrt(gap.count) for gap in gradients if math.isfinite(gap.apart)), default=0)

        def allowed(key: Key, gap: Gap) -> float:
            vanishes = key in self._residues or (all_may_vanish and key[0] == "gradient")
            share = max(_RESIDUE, unit) if vanishes else _NOTHING * (key[0] == "gradient")
            residue = share * largest * math.sqrt(gap.count)
            return (
                max(TOLERANCE, 2 * unit) * gap.size + 2 * unit * gap.stored + residue + 4 * self._measured.get(key, 0)
            )

        return {key: gap for key, gap in gaps.items() if not gap.apart <= allowed(key, gap)}


def roundings(unit: float) -> Iterator[Callable[[Array], Array]]:
    """Ways to move an array by a few roundings.

    They come in opposite pairs, so that one crosses any kink that lies so near. Equal numbers stay equal and whole
    numbers stay whole, since ties and masks are no rounding.
    """
    amount = np.float32(16 * unit if unit == FLOAT32_ROUNDING else 2 * unit)

    def moved(array: Array, bit: int, sign: int) -> Array:
        if array.dtype.kind != "f":
            return array
        values = np.array(array, "float32", order="C", ndmin=1)
        flat = values.reshape(-1)
        for start in range(0, flat.size, _BLOCK):
            part = flat[start : start + _BLOCK]
            ups = (part.view("uint32") * np.uint32(2654435761) >> np.uint32(bit) & np.uint32(1)).astype("float32")
            part *= 1 + (2 * ups - 1) * (sign * amount) * (part != np.rint(part))
        return values.reshape(array.shape)

    for bit in (31, 30):
        for sign in (1, -1):
            yield lambda array, bit=bit, sign=sign: moved(array, bit, sign)  # type: ignore[misc]
