"""The run's side of the proof."""

from __future__ import annotations

import ctypes
import json
from collections.abc import Mapping

from onnx_resume import _native
from onnx_resume._native import Array, Handle, InvalidError
from onnx_resume._proof.source import Batch, Objective, Pass
from onnx_resume._run import Run


class FailedCheckError(InvalidError):
    """One of the run's checks does not hold for the batch."""


class Probe:
    """The step that `train` takes, up to its gradients."""

    def __init__(self, run: Run, objective: Objective, *, summaries: bool = False) -> None:
        self._objective = objective
        options = json.dumps({"objective": objective, "summaries": summaries})
        self._handle = Handle("probe", "probe_create", run._handle, options, ctypes.c_int(0), borrows=run)

    def results(self, batch: Batch, weights: Mapping[str, Array], table: Array) -> dict[str, Array]:
        """Views that last until the next call."""
        lent = _native.lend({**batch, **weights, "draws": table})
        answer, tensors = _native.read(Handle("answer", "probe_step", self._handle, *lent, borrows=self._handle))
        if "failed" in answer:
            raise FailedCheckError(answer["failed"])
        return dict(tensors)

    def take(self, batch: Batch, weights: Mapping[str, Array], table: Array) -> Pass:
        """The gradients come in the order of the backward pass."""
        results = self.results(batch, weights, table)

        def named(prefix: str) -> dict[str, Array]:
            return {name.removeprefix(prefix): value for name, value in results.items() if name.startswith(prefix)}

        return Pass(
            None if self._objective == "outputs" else float(results["loss"]),
            named("gradient/"),
            named("next/"),
            list(named("prediction/").values()),
            [int(size) for size in named("drawn/").values()],
        )
