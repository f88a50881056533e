"""What a proof leaves in the run."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from onnx_resume._native import Handle
from onnx_resume._run import Run


@dataclass(frozen=True)
class Record:
    proved: Sequence[str] = ()
    # Of the inputs and targets that have an axis which was not proved to vary.
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)

    def __add__(self, other: Record) -> Record:
        return Record(list(dict.fromkeys([*self.proved, *other.proved])), {**self.shapes, **other.shapes})

    def applied_to(self, run: Run) -> Run:
        proof = json.dumps({"proved": self.proved, "shapes": self.shapes})
        return Run(Handle("run", "run_record_proof", run._handle, proof, borrows=run))


SKIPPED = Record(["Nothing: it was exported with prove=False."])
