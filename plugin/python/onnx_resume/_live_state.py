"""What the exporters of all frameworks share: lending tensors and options to the library."""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Mapping
from typing import Any

import numpy as np

from onnx_resume import _native
from onnx_resume._native import Handle, InvalidError
from onnx_resume._run import Run

# A schedule that is code is tabulated this far ahead, unless `schedule_steps` says otherwise.
TABLE_STEPS = 20_000


def to_json(value: Any, option: str | None = None) -> Any:
    """What is neither a container nor a number becomes None. In an `option` it is refused, since that would be lost."""
    if isinstance(value, Mapping):
        return {str(key): to_json(item, option) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [to_json(item, option) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if option and isinstance(value, (set, frozenset)):
        return to_json(sorted(value), option)
    if option and not isinstance(value, (str, int, float, type(None))):
        raise InvalidError(
            f"`{option}` cannot be a {type(value).__name__} here. See what docs/python.md says that it takes."
        )
    return value if isinstance(value, (str, int, float)) else None


def options_text(options: Mapping[str, Any]) -> str:
    return json.dumps({name: to_json(value, name) for name, value in options.items()})


class Tensors:
    """The tensors of a live state. Its JSON refers to each by the index that `add` returns."""

    def __init__(self) -> None:
        # Each is an array, or the shape, the type and the offset of one that waits in the file.
        self._arrays: list[Any] = []
        self._spill_file: Any = None

    def add(self, array: Any, *, is_copy: bool = False) -> int:
        """`is_copy` says that it was fetched from an accelerator. It then waits in a file, and not in memory."""
        array = np.asarray(array)
        if is_copy and array.size > 1:
            self._spill_file = self._spill_file or tempfile.TemporaryFile()  # noqa: SIM115 (it must outlive this call)
            self._arrays.append((array.shape, array.dtype, self._spill_file.tell()))
            array.tofile(self._spill_file)
            self._spill_file.flush()
        else:
            self._arrays.append(array)
        return len(self._arrays) - 1

    def run(self, state: Mapping[str, Any], options: Mapping[str, Any]) -> Run:
        """It borrows the tensors, so it is right only until training goes on."""
        memory = np.memmap(self._spill_file, mode="r") if self._spill_file else None
        arrays = [np.ndarray(x[0], x[1], memory, x[2]) if isinstance(x, tuple) else x for x in self._arrays]
        lent = _native.lend({str(index): array for index, array in enumerate(arrays)})
        return Run(Handle("run", "run_gather", json.dumps(state), *lent, options_text(options), borrows=lent))


def without_repeated_end(values: list[float]) -> list[float]:
    while len(values) > 1 and values[-1] == values[-2]:
        values.pop()
    return values
