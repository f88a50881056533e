"""What the exporters of all frameworks share: lending tensors to the library, and proving a rule."""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnx_resume import _native
from onnx_resume._native import Array, Error, Handle
from onnx_resume._run import Run

# A schedule that is code is tabulated this far ahead, unless `schedule_steps` says otherwise.
TABLE_STEPS = 20_000
# Large enough that a step shows in a float32 weight.
PROOF_RATE = 0.05
_PROOF_STEPS = 8


def plain(value: Any) -> Any:
    """As JSON can hold it. What is neither a container nor a number becomes None."""
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    return value if isinstance(value, (str, int, float)) else None


class Tensors:
    """The tensors of a live state. Its JSON refers to each by the index that `add` returns."""

    def __init__(self) -> None:
        self._arrays: dict[str, Array] = {}
        self._aside: Any = None

    def add(self, array: Any, *, is_copy: bool = False) -> int:
        """`is_copy` says that it was fetched from an accelerator. It then waits in a file, and not in memory."""
        array = np.asarray(array)
        if is_copy and array.size > 1:
            self._aside = self._aside or tempfile.TemporaryFile()  # noqa: SIM115 (it must outlive this call)
            offset = self._aside.tell()
            array.tofile(self._aside)
            self._aside.flush()
            array = _Waiting(array.dtype, array.shape, offset)
        self._arrays[str(len(self._arrays))] = array
        return len(self._arrays) - 1

    def run(self, state: Mapping[str, Any], options: Mapping[str, Any]) -> Run:
        """It borrows the tensors, so it is right only until training goes on."""
        memory = np.memmap(self._aside, mode="r") if self._aside else None
        arrays = {
            name: array.within(memory) if isinstance(array, _Waiting) else array for name, array in self._arrays.items()
        }
        lent = _native.lend(arrays)
        return Run(Handle("run", "run_gather", json.dumps(state), *lent, json.dumps(plain(options)), borrows=lent))


@dataclass(frozen=True)
class _Waiting:
    dtype: Any
    shape: tuple[int, ...]
    offset: int

    def within(self, memory: Any) -> Array:
        return np.ndarray(self.shape, self.dtype, memory, self.offset)


def without_repeated_end(values: list[float]) -> list[float]:
    while len(values) > 1 and values[-1] == values[-2]:
        values.pop()
    return values


def tabulated(steps: int) -> str:
    return (
        f"The schedule is code, so its next {steps} values are a table. After those the rate stays; see schedule_steps."
    )


def prove(
    name: str, run: Run, weights: Sequence[str], step: Callable[[list[Array]], list[Array]], tolerance: float = 1e-3
) -> None:
    """Refuses unless the real optimizer, which `step` gives gradients and asks for weights, follows the run."""
    start = {weight: np.array(run.state()[weight]) for weight in weights}
    trainer, random = run.trainer(threads=1), np.random.default_rng(0)
    for _ in range(_PROOF_STEPS):
        # Tiny gradients show where epsilon goes.
        gradients = [
            np.asarray(
                random.normal(size=value.shape) * 1e-3 ** (np.arange(value.size).reshape(value.shape) % 3), "float32"
            )
            for value in start.values()
        ]
        trainer.step({f"gradient/{weight}": gradient for weight, gradient in zip(weights, gradients)})
        theirs = step(gradients)
    ours = trainer.to_run().state()
    for weight, real in zip(weights, theirs):
        gap, moved = np.abs(ours[weight] - real).max(), np.abs(real - start[weight]).max()
        if not gap <= tolerance * moved + 1e-6:
            rule = run.description["optimizers"][0]["groups"][0]["rule"]["kind"]
            raise Error(
                f"{name} does not update weights as the rule '{rule}' does with its settings: on trial tensors "
                f"they part by {gap:.2g} "
                f"in {_PROOF_STEPS} steps. It probably overrides the update. Use the stock class, or register the "
                "rule through the C interface."
            )
