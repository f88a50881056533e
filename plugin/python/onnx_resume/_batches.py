"""A user's batch, in any nesting and of any framework's tensors, as the arrays that a run takes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from onnx_resume._frameworks import backend
from onnx_resume._native import Array, InvalidError
from onnx_resume._run import Run

_Leaf = TypeVar("_Leaf")


def map_leaves(change: Callable[[Any], Any], item: Any) -> Any:
    """The same nesting, with tuples for lists, and each array or tensor changed."""
    if isinstance(item, Mapping):
        return {key: map_leaves(change, value) for key, value in item.items()}
    if isinstance(item, (list, tuple)):
        return tuple(map_leaves(change, part) for part in item)
    return change(item) if hasattr(item, "shape") else item


def leaves(item: Any, kind: type[_Leaf]) -> list[_Leaf]:
    """Those of that kind in any nesting of tuples, lists and dicts."""
    parts = item.values() if isinstance(item, Mapping) else item if isinstance(item, (list, tuple)) else ()
    return [item] if isinstance(item, kind) else [leaf for part in parts for leaf in leaves(part, kind)]


def as_arrays(item: Any) -> Any:
    return map_leaves(lambda x: backend("torch").to_numbers(x) if hasattr(x, "detach") else np.asarray(x), item)


def _named(item: Any, names: list[str], prefix: str = "") -> dict[str, Array]:
    if isinstance(item, Mapping) and all(name.removeprefix(prefix) in item for name in names):
        return {name: item[name.removeprefix(prefix)] for name in names}
    if len(found := leaves(item, np.ndarray)) != len(names):
        raise InvalidError(
            f"the run takes {names}, and a batch has {len(found)} arrays for those. Give each as (x, y)."
        )
    return dict(zip(names, found))


def arrays_for(run: Run, batch: Any) -> dict[str, Array]:
    """The run's inputs and then its targets, by name."""
    batch = as_arrays(batch)
    if not run.targets or isinstance(batch, Mapping):
        return _named(batch, run.inputs + run.targets)
    return _named(batch[0], run.inputs) | _named(batch[1] if len(batch) == 2 else batch[1:], run.targets, "y_")


def with_arrays(run: Run, batch: Any, arrays: Mapping[str, Array]) -> Any:
    """The reverse: a batch that is nested like this one, which holds arrays only."""
    names = {id(array): name for name, array in arrays_for(run, batch).items()}
    return map_leaves(lambda array: arrays.get(names.get(id(array), ""), array), batch)
