"""Proves that a run updates weights as a live optimizer does, and that its learning rate follows the live schedule."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from onnx_resume import _native
from onnx_resume._native import Array, UnsupportedError
from onnx_resume._run import Run

# Large enough that a step shows in a float32 weight.
PROOF_RATE = 0.05
# How many updates from now a rule is tried at, if its schedule is compared apart.
LATER = (100, 10_000, 1_000_000)


class Updater(Protocol):
    """A copy of a live optimizer on a few elements of its weights."""

    # Of that copy, without a graph.
    run: Run

    def restart(self, weights: Sequence[Array], later: int) -> Mapping[str, Any]:
        """Back to its real state, but that many updates on. Returns what else that changes in the run's state."""

    def step(self, gradients: Sequence[Array]) -> Sequence[Array]:
        """Returns the weights."""


@dataclass(frozen=True)
class _Trial:
    label: str
    later: int
    # None for the real weights.
    weight_size: float | None
    # For each step. None for a mixture, in which the tiny ones show where epsilon goes.
    gradient_sizes: Sequence[float | None]


def _trials(later: Sequence[int]) -> Iterator[_Trial]:
    yield _Trial("in the next 12 updates", 0, None, [None] * 12)
    yield _Trial("with large weights", 0, 100, [None] * 2)
    # Adam ignores the scale of a gradient, so clipping shows only beside one that is not clipped.
    for size in (1e-2, 1, 1e2):
        yield _Trial("after a large gradient", 0, 1e-3, [1e4, size])
    for ahead in later:
        # Small weights show a small rate, and large ones their decay.
        yield from (_Trial(f"{ahead} updates from now", ahead, size, [None]) for size in (1e-3, 10))


def counts_to_compare(settings: Any, now: int) -> list[int]:
    """How many updates from now to try a schedule at: ever further, and around each count that its `settings` name."""

    def counts(item: Any) -> Iterator[int]:
        if isinstance(item, Mapping):
            yield from counts([*item, *item.values()])
        elif isinstance(item, (list, tuple)):
            yield from (count for part in item for count in counts(part))
        elif str(item).removesuffix(".0").isdigit():
            yield int(float(item))

    named = list(dict.fromkeys(counts(settings)))[:16]
    ahead = {4**power for power in range(2, 12)} | {count + side - now for count in named for side in (-1, 0, 1)}
    return sorted(each for each in ahead if 0 < each < 2**24)


def prove_update(
    updater: Updater, later: Sequence[int], tolerance: float = 1e-3, rounding: float = 4e-7, *, is_brief: bool = False
) -> str | None:
    """Returns how the two differ, if they do. `rounding` is that of a weight. Large weights get a brief proof."""
    trials = [_Trial("in the next 2 updates", 0, None, [None] * 2)] if is_brief else list(_trials(later))
    run, random = updater.run, np.random.default_rng(0)
    state, names = run.state(), [parameter["name"] for parameter in run.description["parameters"]]
    counters = ["step", *(f"{optimizer['name']}/count" for optimizer in run.description["optimizers"])]

    def made_up(size: float | None) -> list[Array]:
        arrays = [random.normal(size=state[name].shape) for name in names]
        sizes = [1e-3 ** (np.arange(each.size).reshape(each.shape) % 3) if size is None else size for each in arrays]
        return [np.asarray(each * factor, "float32") for each, factor in zip(arrays, sizes)]

    given: dict[str, list[Any]] = {}
    theirs = []
    for trial in trials:
        weights = [np.array(state[name]) for name in names] if trial.weight_size is None else made_up(trial.weight_size)
        start = dict(zip(names, weights)) | {name: state[name] + trial.later for name in counters}
        for name, value in (start | dict(updater.restart(weights, trial.later))).items():
            given.setdefault(name, []).append(value)
        for gradients in map(made_up, trial.gradient_sizes):
            for name, gradient in zip(names, gradients):
                given.setdefault(f"gradient/{name}", []).append(gradient)
            weights = [np.array(weight, "float64") for weight in updater.step(gradients)]
        theirs.append(weights)
    lengths = {"steps": [len(trial.gradient_sizes) for trial in trials]}
    ours = dict(
        _native.ask(run._handle, "try_updates", lengths, {key: np.stack(rows) for key, rows in given.items()})[1]
    )

    worst: tuple[int, float, str] | None = None
    for index, name in enumerate(names):
        before = np.stack(given[name]).reshape(len(trials), -1)
        real = np.stack([weights[index] for weights in theirs]).reshape(before.shape)
        apart, moved, size = (
            np.abs(each).max(1, initial=0) for each in (ours[name].reshape(before.shape) - real, real - before, real)
        )
        # Where a schedule ends at 0, what is left of it is rounding.
        largest = max(
            (each for each, trial in zip(moved, trials) if trial.later and trial.weight_size == 1e-3), default=0
        )
        allowed = tolerance * moved + 1e-5 * largest + rounding * size * np.sqrt(lengths["steps"])
        for at in np.flatnonzero(~(apart <= allowed))[:1]:
            if worst is None or at < worst[0]:
                worst = (at, apart[at] / max(moved[at], apart[at]), name)
    if worst is None:
        return None
    return f"the change of {worst[2]} differs by {float(f'{100 * worst[1]:.2g}'):g}% {trials[worst[0]].label}"


def _indices_to_compare(values: Array) -> Array:
    """The indices of the first values, of some across the rest, and of those around the sharpest bends."""
    bends = np.argsort(-np.abs(np.diff(values, 2)), kind="stable")[:32]
    picked = np.concatenate([np.arange(64), np.linspace(0, len(values) - 1, 128), bends, bends + 1, bends + 2])
    return np.unique(picked[picked < len(values)].astype("int64"))


def prove_rates(run: Run, positions: Array, expected: Mapping[tuple[int, str], Array], remedy: str) -> None:
    """`expected` has the source's value of a group's setting at each of the schedule's `positions`."""
    picked = np.unique(np.concatenate([_indices_to_compare(values) for values in list(expected.values())[:4]]))
    ours = dict(run._ask_with_tensors("rates", positions=positions[picked].tolist())[1])
    for (group, key), values in expected.items():
        real = values[picked]
        own = ours.get(f"{group}/{key}", np.full_like(real, real[0]))
        if (off := np.flatnonzero(~(np.abs(own - real) <= 1e-3 * np.abs(real) + 1e-4 * np.abs(real).max()))).size:
            what = "the learning rate" if key == "lr" else f"`{key}`"
            raise UnsupportedError(
                f"the run does not follow the schedule: at its step {positions[picked[off[0]]]}, {what} of group "
                f"{group} is {real[off[0]]:.6g}, and the run would have {own[off[0]]:.6g}. {remedy}"
            )
