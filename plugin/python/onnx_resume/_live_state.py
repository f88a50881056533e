"""What the exporters of all frameworks share: lending tensors and options to the library."""

from __future__ import annotations

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnx_resume import _native
from onnx_resume._native import Array, Error, Handle
from onnx_resume._run import Run

# A schedule that is code is tabulated this far ahead, unless `schedule_steps` says otherwise.
TABLE_STEPS = 20_000


def to_json(value: Any) -> Any:
    """As JSON can hold it. What is neither a container nor a number becomes None."""
    if isinstance(value, Mapping):
        return {str(key): to_json(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [to_json(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    return value if isinstance(value, (str, int, float)) else None


def options_text(options: Mapping[str, Any]) -> str:
    """As JSON. An object that JSON cannot hold is refused, since its option would be lost."""

    def readable(name: str, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {str(key): readable(name, item) for key, item in value.items()}
        if isinstance(value, (list, tuple, set, frozenset)):
            return [readable(name, item) for item in (value if isinstance(value, (list, tuple)) else sorted(value))]
        if (converted := to_json(value)) is None and value is not None:
            raise Error(
                f"`{name}` cannot be a {type(value).__name__} here. Check the keyword's spelling, and what "
                "docs/python.md says that it takes."
            )
        return converted

    return json.dumps({name: readable(name, value) for name, value in options.items()})


@contextlib.contextmanager
def refusing(task: str) -> Iterator[None]:
    """Frameworks and models fail in any way they like, and a caller expects our Error."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise Error(f"cannot {task}: {type(error).__name__}: {error}") from error


class Tensors:
    """The tensors of a live state. Its JSON refers to each by the index that `add` returns."""

    def __init__(self) -> None:
        self._arrays: dict[str, Array] = {}
        self._spill_file: Any = None

    def add(self, array: Any, *, is_copy: bool = False) -> int:
        """`is_copy` says that it was fetched from an accelerator. It then waits in a file, and not in memory."""
        array = np.asarray(array)
        if is_copy and array.size > 1:
            self._spill_file = self._spill_file or tempfile.TemporaryFile()  # noqa: SIM115 (it must outlive this call)
            offset = self._spill_file.tell()
            array.tofile(self._spill_file)
            self._spill_file.flush()
            array = _Spilled(array.dtype, array.shape, offset)
        self._arrays[str(len(self._arrays))] = array
        return len(self._arrays) - 1

    def run(self, state: Mapping[str, Any], options: Mapping[str, Any]) -> Run:
        """It borrows the tensors, so it is right only until training goes on."""
        memory = np.memmap(self._spill_file, mode="r") if self._spill_file else None
        arrays = {
            name: array.within(memory) if isinstance(array, _Spilled) else array for name, array in self._arrays.items()
        }
        lent = _native.lend(arrays)
        return Run(Handle("run", "run_gather", json.dumps(state), *lent, options_text(options), borrows=lent))


@dataclass(frozen=True)
class _Spilled:
    dtype: Any
    shape: tuple[int, ...]
    offset: int

    def within(self, memory: Any) -> Array:
        return np.ndarray(self.shape, self.dtype, memory, self.offset)


def without_repeated_end(values: list[float]) -> list[float]:
    while len(values) > 1 and values[-1] == values[-2]:
        values.pop()
    return values
