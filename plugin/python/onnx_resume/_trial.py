"""What the frameworks' parts of `verify` share.

Each has `export_options(source, batch, options)`, which gives those for the run and those for its cold control;
`train_source(source, batches, options)`; and `train_target(run, batches, target)`. The last two return the losses.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from onnx_resume._native import Array, Error
from onnx_resume._run import Run


class Target(NamedTuple):
    build: Callable[[], Any] | None
    mapping: Mapping[str, str] | None
    loss: Any


def _array(value: Any) -> Array:
    if hasattr(value, "detach"):
        return np.asarray(import_module("onnx_resume.torch._tensors").to_numbers(value))
    return np.asarray(value)


def as_arrays(item: Any) -> Any:
    """The same nesting, with NumPy's arrays for any framework's tensors."""
    if isinstance(item, Mapping):
        return {key: as_arrays(value) for key, value in item.items()}
    if isinstance(item, (list, tuple)):
        return tuple(map(as_arrays, item))
    return _array(item) if hasattr(item, "shape") else item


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
