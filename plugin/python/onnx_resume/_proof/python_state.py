"""What a model keeps in Python and not in its weights: attributes, closures and random generators."""

from __future__ import annotations

import collections
import contextlib
import functools
import random
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnx_resume._proof.source import Disturbance

_CONTAINERS = (dict, list, set, collections.deque)
# A larger container is data, and no model's state.
_MOST_ITEMS = 10_000
# How many objects or functions lie between a layer and the last state that is looked at.
_DEPTH = 2
# Other threads use their objects.
_FOREIGN = ("logging", "threading", "queue", "multiprocessing", "concurrent", "asyncio", "tensorboard", "wandb")
# Mersenne Twister tempers these words to 1e-6 and 1 - 1e-6 of its range.
_LOW_AND_HIGH_WORDS = (0x0C099132, 0x1017DB84)
# Most periods divide it, and few warm-ups last longer.
_LATE_COUNT = 40_320_000


@dataclass(frozen=True)
class Place:
    label: str
    get: Callable[[], Any]
    set: Callable[[Any], None]


def _item(label: str, holder: Any, key: Any) -> Place:
    kind = dict if isinstance(holder, dict) else type(holder)
    return Place(label, lambda: kind.__getitem__(holder, key), functools.partial(type(holder).__setitem__, holder, key))


def _attribute(label: str, holder: Any, key: str) -> Place:
    return Place(label, lambda: getattr(holder, key), functools.partial(setattr, holder, key))


def _is_plain_object(value: Any) -> bool:
    kind = type(value)
    return hasattr(value, "__dict__") and not hasattr(kind, "dtype") and not kind.__module__.startswith(_FOREIGN)


class Reachable:
    """All that can be reached from some layers. With `through_code`, also their closures, globals and classes."""

    def __init__(self, roots: Sequence[Any], is_layer: Callable[[Any], bool], *, through_code: bool) -> None:
        self.containers: list[Any] = []
        self.places: list[Place] = []
        self.generators: list[Any] = [random, np.random]
        self._is_layer, self._through_code = is_layer, through_code
        self._seen: dict[int, Any] = {}
        self._pending = collections.deque((root, type(root).__name__, _DEPTH) for root in roots)
        while self._pending:
            self._visit(*self._pending.popleft())

    def _add(self, place: Place, depth: int) -> None:
        with contextlib.suppress(ValueError):  # A closure's variable that is not set.
            self._pending.append((place.get(), place.label, depth))
            self.places.append(place)

    def _visit(self, value: Any, label: str, depth: int) -> None:
        if id(value) in self._seen or isinstance(value, (str, int, float, type, types.ModuleType)) or value is None:
            return
        self._seen[id(value)] = value
        if isinstance(value, dict) and not issubclass(type(value), dict):  # TensorFlow tracks dicts through a proxy.
            value = value.__wrapped__  # type: ignore[attr-defined]
        if isinstance(value, (random.Random, np.random.RandomState, np.random.Generator)):
            self.generators += [value] * (not isinstance(value, random.SystemRandom))
        elif self._is_layer(value):
            self._visit_object(value, _DEPTH)
        elif isinstance(value, (*_CONTAINERS, tuple)):
            if len(value) <= _MOST_ITEMS:
                self._visit_container(value, label, depth)
        elif isinstance(value, types.MethodType):
            self._pending += [(value.__self__, label, depth), (value.__func__, label, depth)]
        elif isinstance(value, functools.partial):
            self._pending += [(value.func, label, depth), (value.args, label, depth)]
        elif depth > 0 and isinstance(value, types.FunctionType):
            self._visit_function(value, depth - 1)
        elif depth > 0 and _is_plain_object(value):
            self._visit_object(value, depth - 1)

    def _visit_container(self, value: Any, label: str, depth: int) -> None:
        self.containers += [value] * isinstance(value, _CONTAINERS)
        if isinstance(value, (tuple, set)):
            self._pending += [(item, label, depth) for item in value]
            return
        for key in list(dict.keys(value)) if isinstance(value, dict) else range(len(value)):
            self._add(_item(f"{label}[{key!r}]", value, key), depth)

    def _visit_object(self, value: Any, depth: int) -> None:
        kind, attributes = type(value), vars(value)
        self.containers += [attributes] * isinstance(attributes, dict)
        for key in list(attributes):
            self._add(_item(f"{kind.__name__}.{key}", attributes, key), depth)
        if self._through_code and id(kind) not in self._seen:
            self._seen[id(kind)] = kind
            for key, held in vars(kind).items():
                if isinstance(held, (int, float, types.FunctionType, *_CONTAINERS)) and not key.startswith("__"):
                    self._add(_attribute(f"{kind.__name__}.{key}", kind, key), depth)

    def _visit_function(self, function: Any, depth: int) -> None:
        if not self._through_code:
            return
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            self._add(_attribute(name, cell, "cell_contents"), depth)
        for name in function.__code__.co_names:
            if name in function.__globals__:
                self._add(_item(name, function.__globals__, name), depth)


def _values(places: Sequence[Place]) -> list[Any]:
    values = []
    for place in places:
        try:
            values.append(place.get())
        except (LookupError, AttributeError, ValueError):
            values.append(None)
    return values


def _generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def _set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if hasattr(generator, "getstate") else generator.set_state)(state)


def _content(container: Any) -> list[Any]:
    return [part for pair in container.items() for part in pair] if isinstance(container, dict) else list(container)


@contextlib.contextmanager
def restored(reachable: Reachable) -> Iterator[None]:
    """Afterwards each place holds the object that it held, and each generator is where it was."""
    contents, values = list(map(_content, reachable.containers)), _values(reachable.places)
    states = list(map(_generator_state, reachable.generators))
    arrays = [(each, each.copy()) for each in values if isinstance(each, np.ndarray) and each.size <= _MOST_ITEMS]
    try:
        yield
    finally:
        for container, old in zip(reachable.containers, contents):
            if list(map(id, _content(container))) != list(map(id, old)):
                # A subclass may track what is added to it.
                kind: Any = next(
                    each for each in (collections.OrderedDict, *_CONTAINERS) if isinstance(container, each)
                )
                kind.clear(container)
                if isinstance(container, dict):
                    for pair in zip(old[::2], old[1::2]):
                        kind.__setitem__(container, *pair)
                else:
                    (set.update if kind is set else kind.extend)(container, old)
        for place, old, new in zip(reachable.places, values, _values(reachable.places)):
            if new is not old and not isinstance(old, types.MethodType):
                place.set(old)
        for array, numbers in arrays:
            if array.tobytes() != numbers.tobytes():
                array[...] = numbers
        for generator, state in zip(reachable.generators, states):
            _set_generator_state(generator, state)


def _number(value: Any) -> Any:
    """A copy of a number or of a small tensor, or else None."""
    if isinstance(value, (int, float, np.number)) and not isinstance(value, bool):
        return value
    is_tensor = isinstance(value, np.ndarray) or (hasattr(type(value), "detach") and not value.requires_grad)
    if is_tensor and "bool" not in str(value.dtype) and np.prod(value.shape) <= _MOST_ITEMS:
        with contextlib.suppress(TypeError, RuntimeError):  # Text, or a kind of tensor without arithmetic.
            return value + 0
    return None


@contextlib.contextmanager
def _holding(place: Place, value: Any) -> Iterator[None]:
    old = place.get()
    place.set(value)
    try:
        yield
    finally:
        place.set(old)


@contextlib.contextmanager
def _drawing(generator: Any, word: int) -> Iterator[None]:
    """Its next 600 words are all the same. The others keep it from repeating them forever."""
    old = _generator_state(generator)
    words = [word] * 600 + np.random.default_rng(0).integers(2**32, size=24).tolist()
    state = (3, (*words, 0), None) if hasattr(generator, "getstate") else ("MT19937", words, 0)
    _set_generator_state(generator, state)
    try:
        yield
    finally:
        _set_generator_state(generator, old)


class Watch:
    """Notices what changes from its making until `disturbances`, and finds out whether that would ever matter."""

    def __init__(self, reachable: Reachable) -> None:
        self._reachable = reachable
        self._numbers = list(map(_number, _values(reachable.places)))
        self._states = [repr(_generator_state(each)) for each in reachable.generators]

    def used_generators(self) -> list[Any]:
        pairs = zip(self._reachable.generators, self._states)
        return [generator for generator, state in pairs if repr(_generator_state(generator)) != state]

    def counters(self) -> list[tuple[Place, Any, Any]]:
        """Each with its value, and what it has moved by."""
        found = []
        for place, old, new in zip(
            self._reachable.places, self._numbers, map(_number, _values(self._reachable.places))
        ):
            if old is None or new is None or np.shape(old) != np.shape(new):
                continue
            moved = (new != old) & (new == new)
            if moved if isinstance(moved, bool) else moved.any():
                found.append((place, new, new - old))
        return found

    def disturbances(self) -> list[Disturbance]:
        found = []
        for generator in self.used_generators():
            if isinstance(generator, np.random.Generator):
                continue
            for word in _LOW_AND_HIGH_WORDS:
                found.append(Disturbance(functools.partial(_drawing, generator, word), DRAWS_IN_PYTHON))
        for place, value, step in self.counters():
            refusal = (
                f"the forward pass changes {place.label} at each call, and its result depends on that. A run cannot "
                "follow it. Make it an input of the model"
            )
            later = [value + 1000 * step]
            if "int" in str(getattr(value, "dtype", type(value))):
                late = value * 0 + _LATE_COUNT * (step // abs(step + (step == 0)))
                later += [late, late - step]
            found += [Disturbance(functools.partial(_holding, place, each), refusal) for each in later]
        return found


DRAWS_IN_PYTHON = (
    "the forward pass depends on Python's or NumPy's random numbers, as LayerDrop and SpecAugment do, and a run cannot "
    "draw those. Turn that off, or move it to the data"
)
