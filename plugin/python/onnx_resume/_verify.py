"""Trains the source and the target on the same batches, and compares their losses."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from typing_extensions import Unpack

from onnx_resume._batches import arrays_for
from onnx_resume._export import export
from onnx_resume._failures import REFUSALS
from onnx_resume._frameworks import FRAMEWORKS, framework_of, module_of
from onnx_resume._native import InvalidError
from onnx_resume._options import ExportOptions, require_known
from onnx_resume._run import Run

_RUNTIME = "onnxruntime"
# A loss near 0 is compared as if it were this large.
_LEAST_LOSS = 1e-2


class Target(NamedTuple):
    build: Callable[[], Any] | None
    mapping: Mapping[str, str] | None
    loss: Any


@dataclass(frozen=True)
class Verification:
    """The loss before each update. It is true if the target stays within `tolerance` of the source."""

    source: list[float]
    target: list[float]
    # In the target, with a new optimizer. Empty where the source has been resumed from a run itself.
    cold: list[float]
    tolerance: float
    assumptions: list[str]
    # Why `cold` is empty, if that run was refused, as when it diverges.
    cold_refusal: str = ""

    def _gap_of(self, losses: Sequence[float]) -> float:
        gaps = np.abs(np.subtract(losses, self.source)) / np.maximum(np.abs(self.source), _LEAST_LOSS)
        return float(np.nan_to_num(gaps, nan=np.inf, posinf=np.inf).max())

    @property
    def gap(self) -> float:
        """The largest relative difference."""
        return self._gap_of(self.target)

    @property
    def cold_gap(self) -> float | None:
        """What losing the optimizer's state would have cost. Unless this is larger, the batches show little."""
        return self._gap_of(self.cold) if self.cold else None

    def __bool__(self) -> bool:
        return self.gap <= self.tolerance

    def __str__(self) -> str:
        verdict = "on the same curve" if self else "NOT on the same curve"
        lines = [f"{verdict}: the largest gap in {len(self.source)} losses is {self.gap:.1e}, relative"]
        if self.cold_gap is not None:
            weak = ", so these batches would not show a lost state" if self.cold_gap <= self.tolerance else ""
            lines.append(f"with a new optimizer it is {self.cold_gap:.1e}{weak}")
        elif self.cold_refusal:
            lines.append(f"with a new optimizer it stops: {self.cold_refusal}")
        return "\n".join([*lines, *(f"assumed: {assumption}" for assumption in self.assumptions)])


def _in_runtime(run: Run, batches: Sequence[Any], target: Target) -> list[float]:
    if target.build or target.mapping or target.loss:
        raise InvalidError("`build`, `mapping` and `target_loss` go with to='torch', 'keras' or 'optax'.")
    if not run.outputs:
        raise InvalidError("the run has no forward graph, so it cannot go on in ONNX Runtime. Give `to` and `build`.")
    trainer = run.trainer(hold_rate=True)
    return [trainer.step(arrays_for(run, batch)) for batch in batches]


def verify(
    source: Any,
    batches: Iterable[Any],
    *,
    to: str = _RUNTIME,
    build: Callable[[], Any] | None = None,
    mapping: Mapping[str, str] | None = None,
    adapt: Callable[[Any], Any] | None = None,
    target_loss: Any = None,
    tolerance: float = 1e-4,
    **options: Unpack[ExportOptions],
) -> Verification:
    """Tries a move on a few batches, with dropout off on both sides. The source is left as it was.

    `source` and `options` are those of `export`, and each batch is `(x, y)`, or what a model takes that returns its
    own loss. An Optax source also needs `objective(params, x, y)`.
    `to` is "onnxruntime", "torch", "keras" or "optax". `build()` makes your own model or parameters there, and
    `adapt(batch)` a batch for it. `target_loss` replaces the run's loss; for Optax it is an objective, and is needed.
    """
    require_known(options)
    if to != _RUNTIME and to not in FRAMEWORKS:
        raise InvalidError(f"`to` is '{to}', and must be one of {_RUNTIME}, {', '.join(FRAMEWORKS)}.")
    steps = list(batches)
    if len(steps) < 3:
        raise InvalidError("the optimizer shows only from the second loss on. Give at least 3 batches; 10 are better.")
    framework = module_of(framework_of(source, options), "_verify")
    target = Target(build, mapping, target_loss or (options.get("objective") if to == "optax" else None))
    go_on = _in_runtime if to == _RUNTIME else module_of(to, "_verify").train_target
    adapted = [adapt(batch) for batch in steps] if adapt else steps

    def curve(run: Run) -> list[float]:
        # A model of the user's is first compared with the run, dropout and all, and then has its own switched off.
        drops = "dropout/active" in run.state() and not build
        return go_on(run.updated({"dropout/active": False}) if drops else run, adapted, target)

    warm, cold = framework.export_options(source, steps[0], options)
    run = export(source, **warm)
    losses, cold_losses, refusal = curve(run), [], ""
    try:
        cold_losses = [] if cold is None else curve(export(source, **cold))
    except REFUSALS as error:
        refusal = str(error)
    own_losses = framework.train_source(source, steps, options)
    return Verification(own_losses, losses, cold_losses, tolerance, run.assumptions, refusal)
