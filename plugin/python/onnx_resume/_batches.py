"""A user's batch, in any nesting and of any framework's tensors, as the arrays that a run takes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from onnx_resume._frameworks import backend
from onnx_resume._native import Array, Error
from onnx_resume._run import Run


def as_arrays(item: Any) -> Any:
    """The same nesting, with NumPy's arrays for any framework's tensors."""
    if isinstance(item, Mapping):
        return {key: as_arrays(value) for key, value in item.items()}
    if isinstance(item, (list, tuple)):
        return tuple(map(as_arrays, item))
    if hasattr(item, "detach"):
        return backend("torch").to_numbers(item)
    return np.asarray(item) if hasattr(item, "shape") else item


def _leaves(item: Any) -> list[Array]:
    if isinstance(item, (Mapping, tuple)):
        return [leaf for part in (item.values() if isinstance(item, Mapping) else item) for leaf in _leaves(part)]
    return [item] if isinstance(item, np.ndarray) else []


def _named(item: Any, names: list[str], prefix: str = "") -> dict[str, Array]:
    if isinstance(item, Mapping) and all(name.removeprefix(prefix) in item for name in names):
        return {name: item[name.removeprefix(prefix)] for name in names}
    if len(leaves := _leaves(item)) != len(names):
        raise Error(f"the run takes {names}, and a batch has {len(leaves)} arrays for those. Give each as (x, y).")
    return dict(zip(names, leaves))


def arrays_for(run: Run, batch: Any) -> dict[str, Array]:
    """The run's inputs and then its targets, by name."""
    batch = as_arrays(batch)
    if not run.targets or isinstance(batch, Mapping):
        return _named(batch, run.inputs + run.targets)
    return _named(batch[0], run.inputs) | _named(batch[1] if len(batch) == 2 else batch[1:], run.targets, "y_")


def with_arrays(run: Run, batch: Any, arrays: Mapping[str, Array]) -> Any:
    """The reverse: a batch that is nested like this one, which holds arrays only."""
    names = {id(array): name for name, array in arrays_for(run, batch).items()}

    def replaced(item: Any) -> Any:
        if isinstance(item, Mapping):
            return {key: replaced(value) for key, value in item.items()}
        return tuple(map(replaced, item)) if isinstance(item, tuple) else arrays.get(names.get(id(item), ""), item)

    return replaced(batch)
