"""Proves that a run's step has the loss, the gradients and the statistics of a live model."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NoReturn

import numpy as np

from onnx_resume._failures import REFUSALS, reporting
from onnx_resume._native import Array, Error, InvalidError, ResourceError, UnsupportedError
from onnx_resume._proof import batches as variants
from onnx_resume._proof.batches import Axes
from onnx_resume._proof.gaps import Gap, Key, Rounding, gaps_between, roundings
from onnx_resume._proof.probe import FailedCheckError, Probe
from onnx_resume._proof.python_state import DRAWS_IN_PYTHON, Reachable, Watch
from onnx_resume._proof.record import Record
from onnx_resume._proof.refusals import explain
from onnx_resume._proof.source import Batch, Draws, LayerOutput, Objective, Pass, Source
from onnx_resume._run import Run

_LEAST_DRAW = 2.0**-24
_SOME_DRAWS = np.random.default_rng(0).uniform(0.001, 0.999, 1007)
# A single draw, as for a whole layer, is the lowest in one table and the highest in the other.
_LOW_FIRST = np.array([_LEAST_DRAW, 1 - _LEAST_DRAW, *_SOME_DRAWS], "float32")
_HIGH_FIRST = 1 - _LOW_FIRST
# Dropout keeps every element and only scales it, which is the same in any layout.
ALL_KEPT = np.array([0.999], "float32")

Verdict = Literal["agrees", "differs", "rejected"]


@dataclass(frozen=True)
class _Trial:
    batch: Batch
    table: Array
    weights: Mapping[str, Array] = field(default_factory=dict)


@dataclass(frozen=True)
class Wording:
    """What a refusal says first and last."""

    failed: str
    remedy: str
    # A graph that we have made is ours to get right, and then a difference is an UnsupportedError.
    kind: type[Error] = InvalidError


class _Comparison:
    def __init__(self, run: Run, source: Source, objective: Objective, wording: Wording, *, is_resume: bool) -> None:
        self.run, self.source, self.objective, self.wording, self.is_resume = run, source, objective, wording, is_resume
        self.probe, self.rounding = Probe(run, objective), Rounding()
        self.agreed = self.differed = 0

    def refuse(self, cause: str, kind: type[Error] | None = None) -> NoReturn:
        raise (kind or self.wording.kind)(f"{cause} {self.wording.remedy}".rstrip())

    def theirs(self, trial: _Trial, which: str = "a batch") -> Pass:
        draws, failure = Draws(trial.table), f"{self.source.name} cannot take a training step on {which}"
        with reporting(failure, remedy=f"Check `example`. {self.wording.remedy}", calls_model=True):
            taken = self.source.take(trial.batch, trial.weights, draws, self.objective)
        return dataclasses.replace(taken, draws=draws.sizes)

    def ours(self, trial: _Trial) -> Pass:
        return self.probe.take(trial.batch, trial.weights, trial.table)

    def _weight(self, trial: _Trial, name: str) -> Array:
        return trial.weights[name] if name in trial.weights else self.source.weight(name)

    def _gaps(self, trial: _Trial, ours: Pass, theirs: Pass) -> dict[Key, Gap]:
        gaps = gaps_between(ours, theirs, lambda name: self._weight(trial, name))
        # Frameworks differ in Bessel's correction and in counting batches, and training reads neither.
        if self.is_resume and ours.statistics and theirs.statistics is not None:
            for name, value in ours.statistics.items():
                is_variance = "var" in name.rpartition("/")[2].rpartition(".")[2] and name in theirs.statistics
                if is_variance or value.dtype.kind != "f":
                    del gaps["statistic", name]
        return gaps

    def differences(self, trial: _Trial, ours: Pass, theirs: Pass) -> dict[Key, Gap]:
        """Those beyond what the source differs from itself by, when its numbers are moved by a few roundings."""
        self.rounding.next_batch()
        gaps = self._gaps(trial, ours, theirs)
        for moved in roundings(self.source.rounding):
            if not (gaps_left := self.rounding.exceeded_by(gaps, self.source.rounding)):
                return {}
            if any(not math.isfinite(gap.apart) for gap in gaps_left.values()):
                break
            # A statistic stays, since its change is compared.
            names = [each["name"] for each in self.run.description["parameters"] if "float" in each["dtype"]]
            weights = {name: moved(self._weight(trial, name)) for name in names if ("statistic", name) not in gaps}
            inputs = {name: moved(trial.batch[name]) for name in self.run.inputs}
            with contextlib.suppress(*REFUSALS):  # The model may insist on exact numbers.
                again = self.theirs(_Trial({**trial.batch, **inputs}, trial.table, {**trial.weights, **weights}))
                self.rounding.add(self._gaps(trial, again, theirs))
        return self.rounding.exceeded_by(gaps, self.source.rounding)

    def _layer_outputs(self, trial: _Trial) -> tuple[Sequence[LayerOutput], Array]:
        """The source's, and summaries of the run's values."""
        with reporting("their outputs cannot be read", calls_model=True):
            layers = self.source.layer_outputs(trial.batch, trial.weights, Draws(trial.table))
        results = Probe(self.run, self.objective, summaries=True).results(trial.batch, trial.weights, trial.table)
        return [] if self.objective == "penalties" else layers, results["summaries"]

    def require_same(self, trial: _Trial, which: str, ours: Pass, theirs: Pass) -> None:
        if gaps := self.differences(trial, ours, theirs):
            try:
                layers, summaries, note = *self._layer_outputs(trial), ""
            except Error as error:  # The refusal stands without the layer.
                layers, summaries, note = [], np.zeros((0, 3)), f" No layer can be named: {error}"
            on = " In the penalties alone:" * (self.objective == "penalties")
            cause = explain(self.source, ours, theirs, gaps, layers, summaries)
            self.refuse(f"{self.wording.failed} on {which}.{on} {cause}{note}")
        if self.is_resume and (missing := set(ours.draws) - set(theirs.draws)):
            self.refuse(
                f"{self.wording.failed}: a dropout layer of the run draws {min(missing)} numbers for this batch, and "
                "none of the model's does. One of them drops whole channels, or is in another place."
            )
        self.agreed += 1

    def both(self, trial: _Trial, which: str) -> tuple[Pass, Pass]:
        """For a batch that must work."""
        theirs = self.theirs(trial, which)
        if theirs.loss is not None and not math.isfinite(theirs.loss):
            self.refuse(
                f"the loss on {which} is {theirs.loss}, which proves nothing. Give a real batch as `example`.",
                InvalidError,
            )
        try:
            return self.ours(trial), theirs
        except FailedCheckError as error:
            self.refuse(f"the run cannot take {which}: {error}")
        except REFUSALS as error:
            self.refuse(f"the run's step fails on {which}: {error}")

    def both_if_valid(self, trial: _Trial) -> tuple[Pass, Pass] | None:
        """For a batch of our own making. The run goes first, since an index out of range would crash a GPU."""
        try:
            ours, theirs = self.ours(trial), self.theirs(trial)
        except (*REFUSALS, ResourceError):  # The example may be the largest batch that fits.
            return None
        return (ours, theirs) if theirs.loss is None or math.isfinite(theirs.loss) else None

    def verdict(self, trial: _Trial) -> Verdict:
        if not (passes := self.both_if_valid(trial)):
            return "rejected"
        if self.differences(trial, *passes):
            self.differed += 1
            return "differs"
        self.agreed += 1
        return "agrees"

    def require_steady(self, trial: _Trial, first: Pass) -> None:
        """A run is a function of its state and its batch, so the source must be one too."""

        def repeats() -> bool:
            try:
                gaps = self._gaps(trial, self.theirs(trial), first)
            except REFUSALS:
                return False
            return not Rounding().exceeded_by(gaps, self.source.rounding, all_may_vanish=True)

        watch = Watch(Reachable(self.source.objects, self.source.is_layer, through_code=True))
        # One pass can show both that it repeats and that the first disturbance does nothing.
        others = list(self.source.disturbances())
        with others[0].applied():
            steady = repeats()
        if steady:
            del others[0]
        else:
            steady = repeats()
        if any(isinstance(each, np.random.Generator) or not steady for each in watch.used_generators()):
            raise UnsupportedError(f"{DRAWS_IN_PYTHON}.")
        if not steady:
            changed = ", ".join(place.label for place, *_ in watch.counters()[:3])
            raise UnsupportedError(
                "the model gives a different result each time that it is called on one batch, and a run cannot follow "
                f"that. It draws random numbers of its own, or keeps state outside its buffers{changed and ': '}"
                f"{changed}. Make that an input of the model."
            )
        for applied, refusal in [*watch.disturbances(), *others]:
            with applied():
                if not repeats():
                    raise UnsupportedError(f"{refusal}.")


def _without_zeros(run: Run, source: Source) -> dict[str, Array]:
    """Trained weights with their zeros moved, since a layer that starts at 0 hides all that lies before it."""
    nonzero = {}
    for name in run._trained:
        weight = source.weight(name)
        if weight.size and 8 * np.count_nonzero(weight) <= 7 * weight.size:
            nonzero[name] = np.where(weight == 0, np.resize(0.1 * _SOME_DRAWS - 0.05, weight.shape), weight)
            nonzero[name] = nonzero[name].astype("float32")
    return nonzero


def _unproved_axes(comparison: _Comparison, example: Batch, open_axes: Sequence[Axes]) -> list[Axes]:
    """Tries batches of other values and sizes."""
    run, nonzero = comparison.run, _without_zeros(comparison.run, comparison.source)
    rows, lengths = ([axes for axes in open_axes if axes.are_rows == kind] for kind in (True, False))

    def trial(extents: Mapping[Axes, int]) -> _Trial:
        return _Trial(variants.with_other_values(variants.resized(run, example, extents)), _HIGH_FIRST, nonzero)

    small = variants.smaller(rows) | variants.smaller(lengths)
    together = comparison.verdict(trial(small))
    if together == "agrees" and not any(
        comparison.verdict(trial(small | variants.larger(kind))) == "differs" for kind in (rows, lengths) if kind
    ):
        return []
    if passes := comparison.both_if_valid(trial({})):
        comparison.require_same(trial({}), "a batch like the example, with other values", *passes)

    def verdict(extents: Mapping[Axes, int]) -> Verdict:
        found = comparison.verdict(trial(extents)) if passes else "rejected"
        own_values = _Trial(variants.resized(run, example, extents), _LOW_FIRST)
        return comparison.verdict(own_values) if found == "rejected" else found

    def vary(together: Sequence[Axes]) -> bool:
        verdicts = {verdict(resize(together)) for resize in (variants.smaller, variants.larger)}
        verdicts = {verdict(variants.doubled(together))} if verdicts == {"rejected"} else verdicts
        return "agrees" in verdicts and "differs" not in verdicts

    fixed = [] if not rows or vary(rows) else list(rows)
    if lengths and not vary(lengths):
        fixed += [axes for axes in lengths if len(lengths) == 1 or not vary([axes])]
    # Neither alone accounts for what went wrong with both.
    return fixed or (list(open_axes) if together == "differs" else [])


def _first_comparison(comparison: _Comparison, trial: _Trial, which: str) -> None:
    ours, theirs = comparison.both(trial, which)
    comparison.require_steady(trial, theirs)
    comparison.require_same(trial, which, ours, theirs)


def loss_accepts(run: Run, source: Source, batch: Batch) -> bool:
    """Whether the loss takes a batch of our own making. An impossible label may give it a huge value."""
    passes = _Comparison(run, source, "loss", Wording("", ""), is_resume=False).both_if_valid(_Trial(batch, _LOW_FIRST))
    return passes is not None and not any(abs(each.loss or 0) > 1e20 for each in passes)


def prove_step(
    run: Run,
    source: Source,
    batches: Sequence[Batch],
    objective: Objective,
    wording: Wording,
    which: str = "the example",
) -> Record:
    """For a run that was just exported from the source. Each of the batches must agree."""
    comparison = _Comparison(run, source, objective, wording, is_resume=False)
    _first_comparison(comparison, _Trial(batches[0], _LOW_FIRST), which)
    if any(not check["name"].startswith("batch/") for check in run.description.get("checks", ())):
        try:
            comparison.ours(_Trial(batches[0], _HIGH_FIRST))
        except FailedCheckError as error:
            comparison.refuse(f"the model branches on a random number, as LayerDrop does: {error} Turn that off.")
    for index, batch in enumerate(batches[1:], 2):
        trial, which = _Trial(batch, _HIGH_FIRST), f"example {index}"
        comparison.require_same(trial, which, *comparison.both(trial, which))

    seen = [variants.varying_axes(run, batch) for batch in batches]
    unproved = _unproved_axes(comparison, batches[0], seen[0])
    fixed = [axes for axes in unproved if all(axes in each for each in seen)]
    if comparison.differed and fixed != unproved:
        comparison.refuse(f"{wording.failed} on batches of some sizes, although it does on the examples.")
    shapes = variants.shapes_with_fixed(run, batches[0], fixed)
    what = "The outputs" if objective == "outputs" else "The loss"
    precision = "" if source.rounding < 1e-6 else ", to the rounding of its 16-bit floats"
    proved = [
        f"{what}, each gradient and each statistic are {source.name}'s on {comparison.agreed} batches{precision}."
    ]
    proved += [f"The shape of {name} is fixed at {shape}, where -1 varies." for name, shape in shapes.items()]
    return Record(proved, shapes)


def prove_resume(
    run: Run, source: Source, batch: Batch, which: str, objectives: Sequence[Objective], wording: Wording
) -> None:
    """For a model of the user's that takes a run over, and may have another layout.

    It takes the first of the `objectives` that both sides can compute.
    """
    for objective in objectives:
        comparison = _Comparison(run, source, objective, wording, is_resume=True)
        if objective == objectives[-1] or comparison.both_if_valid(_Trial(batch, ALL_KEPT)):
            break
    _first_comparison(comparison, _Trial(batch, ALL_KEPT), which)
    if nonzero := _without_zeros(run, source):
        trial = _Trial(batch, ALL_KEPT, nonzero)
        if passes := comparison.both_if_valid(trial):
            comparison.require_same(trial, which, *passes)


def prove_penalties(run: Run, source: Source, batch: Batch, wording: Wording, *, is_resume: bool) -> None:
    """A small penalty would be lost in the loss."""
    comparison = _Comparison(run, source, "penalties", wording, is_resume=False)
    trial = _Trial(batch, ALL_KEPT if is_resume else _LOW_FIRST)
    comparison.require_same(trial, "one batch", *comparison.both(trial, "one batch"))
