"""Takes a step along each way that its branches can go, and joins the results with `torch.where`."""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from onnx_resume._native import UnsupportedError
from onnx_resume.torch._capture.places import described
from onnx_resume.torch._traced.recorder import Recorder, too_many_paths

# By the number of the weight that they belong to, if any, and by their names.
Results = dict["int | None", dict[str, Tensor]]
# The outcomes of some conditions.
Decisions = Mapping[int, bool]

_MOST_PATHS = 100


class _Path(NamedTuple):
    decisions: Decisions
    results: Mapping[str, Tensor]


def _agree(some: Decisions, others: Decisions) -> bool:
    return all(others.get(key, outcome) == outcome for key, outcome in some.items())


def _compatible(paths: Sequence[_Path], fixed: Decisions) -> list[_Path]:
    return [path for path in paths if _agree(path.decisions, fixed)]


def _next_condition(paths: Sequence[_Path], fixed: Decisions) -> int | None:
    """None if the fixed decisions are all that one of the paths needs."""
    if any(path.decisions.keys() <= fixed.keys() for path in paths):
        return None
    return next(key for key in paths[0].decisions if key not in fixed)


def _missing(paths: Sequence[_Path], fixed: Decisions) -> Decisions | None:
    """Decisions that lead to none of the paths, if there are such."""
    if not (paths := _compatible(paths, fixed)):
        return fixed
    if (key := _next_condition(paths, fixed)) is None:
        return None
    found = (_missing(paths, {**fixed, key: outcome}) for outcome in (False, True))
    return next((each for each in found if each is not None), None)


def _joined(recorder: Recorder, paths: Sequence[_Path], fixed: Decisions) -> Mapping[str, Tensor]:
    paths, digest_of = _compatible(paths, fixed), recorder.digest_of
    if (key := _next_condition(paths, fixed)) is None:
        if len({tuple(map(digest_of, path.results.values())) for path in paths}) == 1:
            return paths[0].results
        site = next((each.site for each in recorder.conditions.values() if each.owner is not None), None)
        raise UnsupportedError(
            f"in the optimizer's step, a branch on one weight changes more than that weight, at {described(site)}. "
            "Write it with torch.where."
            if site
            else "the optimizer's step depends on something outside the optimizer object. Keep that in its state."
        )
    no, yes = (_joined(recorder, paths, {**fixed, key: outcome}) for outcome in (False, True))
    holds = recorder.conditions[key].holds
    return {
        name: value if digest_of(value) == digest_of(no[name]) else torch.where(holds, value, no[name])
        for name, value in yes.items()
    }


def along_all_paths(recorder: Recorder, take_step: Callable[[], Results]) -> dict[str, Tensor]:
    """The weights take their own branches side by side, so the number of steps does not grow with theirs."""
    paths: dict[int | None, list[_Path]] = collections.defaultdict(list, {None: []})
    with recorder:
        for _ in range(_MOST_PATHS):
            wanted = [each for own in paths.values() if (each := _missing(own, {})) is not None]
            if not wanted:
                return {name: each for own in paths.values() for name, each in _joined(recorder, own, {}).items()}
            forced: dict[int, bool] = {}
            for decisions in wanted:
                forced |= decisions if _agree(decisions, forced) else {}
            recorder.begin(forced)
            for owner, results in take_step().items():
                paths[owner].append(_Path(recorder.decisions_of(owner), results))
    raise too_many_paths([*recorder.conditions.values()][-1].site)
