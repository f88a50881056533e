"""Everything that an optimizer object holds, each thing at a place that another such object has too."""

from __future__ import annotations

import collections
import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Size, Tensor
from torch.optim import Optimizer

from onnx_resume._run import RESUMED_RUN

# What a scheduler or a hook of ours has added to the object.
_ADDED = ("step", "_opt_called", "__getstate__", RESUMED_RUN)


class Place(NamedTuple):
    # The number of the weight that it belongs to.
    owner: int | None
    # Attributes, keys and indices from the optimizer on. None stands for that weight, as a key.
    path: tuple[Any, ...]


def copied(
    optimizer: Optimizer, old: Sequence[Tensor], new: Sequence[Tensor], change: Callable[[Place, Any], Any]
) -> Any:
    """A copy without hooks, with the `new` weights for the `old`, and with each other leaf changed."""
    numbers = {id(weight): number for number, weight in enumerate(old)}
    idle = {id(weight) for group in optimizer.param_groups for weight in group["params"]} - numbers.keys()
    package = type(optimizer).__module__.partition(".")[0]
    seen: dict[int, Any] = {id(each): new[at] for at, each in enumerate(old)}

    def is_holder(item: Any, owner: int | None) -> bool:
        is_own = owner is not None or type(item).__module__.partition(".")[0] == package
        is_plain = hasattr(item, "__dict__") and not callable(item) and not isinstance(item, Tensor)
        return isinstance(item, Optimizer) or (is_own and is_plain and not hasattr(type(item), "__members__"))

    def fill(result: Any, items: Any, owner: int | None, path: tuple[Any, ...]) -> None:
        for key, value in items:
            if id(key) in numbers:
                result[seen[id(key)]] = visit(value, numbers[id(key)], (*path, None))
            else:
                result[key] = copy.copy(value) if id(key) in idle else visit(value, owner, (*path, key))

    def visit(item: Any, owner: int | None, path: tuple[Any, ...]) -> Any:
        if id(item) in seen or id(item) in idle:
            return seen.get(id(item), item)
        result: Any
        if isinstance(item, (dict, list, collections.deque)):
            result = seen[id(item)] = copy.copy(item)
            if isinstance(result, dict):
                result.clear()
            fill(result, item.items() if isinstance(item, dict) else enumerate(item), owner, path)
        elif isinstance(item, tuple) and not isinstance(item, Size):
            parts = [visit(part, owner, (*path, index)) for index, part in enumerate(item)]
            result = type(item)(*parts) if hasattr(item, "_fields") else tuple(parts)
        elif is_holder(item, owner):
            result = seen[id(item)] = object.__new__(type(item))
            # The groups come first, so that they have this path whatever else refers to them.
            own = sorted(vars(item).items(), key=lambda entry: entry[0] != "param_groups")
            if isinstance(item, Optimizer):
                own = [
                    (key, type(each)() if key.endswith("_hooks") else each) for key, each in own if key not in _ADDED
                ]
            fill(vars(result), own, owner, path)
        else:
            result = change(Place(owner, path), item)
            if isinstance(item, Tensor):
                seen[id(item)] = result
        return result

    return visit(optimizer, None, ())


def contents(optimizer: Optimizer, weights: Sequence[Tensor]) -> dict[Place, Any]:
    found: dict[Place, Any] = {}
    copied(optimizer, weights, weights, found.setdefault)
    return found


def put(holder: Any, path: Sequence[Any], value: Any) -> Any:
    """Returns the holder, which is a new one if it was a tuple or None."""
    if not path:
        return value
    key, *rest = path
    if holder is None:
        holder = [] if isinstance(key, int) else {}
    if isinstance(holder, tuple):
        return tuple(put(list(holder), path, value))
    if isinstance(holder, (list, collections.deque)):
        holder.extend([None] * (key + 1 - len(holder)))
        holder[key] = put(holder[key], rest, value)
    else:
        entries = holder if isinstance(holder, dict) else vars(holder)
        entries[key] = put(entries.get(key), rest, value)
    return holder
