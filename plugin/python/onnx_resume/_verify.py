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
    """The losses before each update. It is truthy if the target stays within `tolerance` of the source."""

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
        """The gap with a freshly initialized optimizer. If it is small too, the batches prove little."""
        return self._gap_of(self.cold) if self.cold else None

    def __bool__(self) -> bool:
        return self.gap <= self.tolerance

    def __str__(self) -> str:
        verdict = "on the same curve" if self else "NOT on the same curve"
        lines = [f"{verdict}: the largest gap in {len(self.source)} losses is {self.gap:.1e}, relative"]
        if self.cold_gap is not None:
            weak = ", so these batches would not reveal lost optimizer state" if self.cold_gap <= self.tolerance else ""
            lines.append(f"with a freshly initialized optimizer it is {self.cold_gap:.1e}{weak}")
        elif self.cold_refusal:
            lines.append(f"with a freshly initialized optimizer it stops: {self.cold_refusal}")
        return "\n".join([*lines, *(f"assumed: {assumption}" for assumption in self.assumptions)])


def _in_runtime(run: Run, batches: Sequence[Any], target: Target) -> list[float]:
    if target.build or target.mapping or target.loss:
        raise InvalidError("`build`, `mapping` and `target_loss` go with to='torch', 'keras' or 'optax'.")
    if not run.outputs:
        raise InvalidError("the run has no forward graph, so it cannot train in ONNX Runtime. Give `to` and `build`.")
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
    """Trains the source and its export on the same batches, without dropout, and compares their losses.

    Args:
        source: As for `export`. It is left unchanged.
        batches: At least three. Each is `(x, y)`, or the inputs of a model that returns its loss.
        to: Where to resume: "onnxruntime", "torch", "keras" or "optax".
        build: Returns your own model or parameters in the target.
        mapping: From the names of the run's weights or layers to those of that model.
        adapt: Converts a batch for the target.
        target_loss: Replaces the run's loss. Optax needs it, as `target_loss(params, x, y)`.
        tolerance: The largest relative difference that passes.
        **options: As for `export`. An Optax source needs `objective(params, x, y)`.
    """
    require_known(options)
    if to != _RUNTIME and to not in FRAMEWORKS:
        raise InvalidError(f"`to` is '{to}', and must be one of {_RUNTIME}, {', '.join(FRAMEWORKS)}.")
    steps = list(batches)
    if len(steps) < 3:
        raise InvalidError(
            "the optimizer affects only the second and later losses. Give at least 3 batches; 10 are better."
        )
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
