"""Moves tensors between a run's layout and that of a user's own model, and checks that model against the graph."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from onnx_resume._interpreter.library import NUMPY, Library
from onnx_resume._native import Array, InvalidError
from onnx_resume._proof.made_up import completed, made_up
from onnx_resume._run import Run


def _move(library: Library, x: Any, steps: Sequence[Sequence[Any]]) -> Any:
    for kind, first, *rest in steps:
        if kind == "row":
            x = x[first]
        elif kind == "place":
            x = library.stack([x if row == first else library.zeros_like(x) for row in range(rest[0])])
        elif kind == "take":
            x = library.take(x, library.asarray(np.array(rest[0], "int32")), first)
        else:
            x = getattr(library, kind)(x, tuple(first))
    return x


class Links:
    """Each weight of the model, by its index, is a sum of terms: weights of the run, each moved by some steps."""

    def __init__(self, links: Sequence[Mapping[str, Any]]) -> None:
        self.as_json = list(links)
        self.terms: dict[int, list[Mapping[str, Any]]] = {link["target"]: list(link["terms"]) for link in links}
        self.targets_of: dict[str, list[int]] = {}
        for target, terms in self.terms.items():
            for name in {term["parameter"] for term in terms}:
                self.targets_of.setdefault(name, []).append(target)
        everyone = [term for terms in self.terms.values() for term in terms]
        # These cannot be read back from the model, so the optimizer keeps them.
        self.shadows = [term["parameter"] for term in everyone if term["shadow"]]
        self.moves = any(term["there"] for term in everyone)
        self.one_to_one = max([*map(len, self.terms.values()), *map(len, self.targets_of.values())], default=0) <= 1

    @classmethod
    def identity(cls, names: Sequence[str]) -> Links:
        return cls(
            [
                {"target": i, "terms": [{"parameter": name, "there": [], "back": [], "shadow": False}]}
                for i, name in enumerate(names)
            ]
        )

    def there(self, library: Library, values: Mapping[str, Any]) -> dict[int, Any]:
        """The model's tensors that `values` has the terms of."""
        moved = {}
        for target in {target for name in values for target in self.targets_of.get(name, ())}:
            if all(term["parameter"] in values for term in self.terms[target]):
                first, *rest = (_move(library, values[term["parameter"]], term["there"]) for term in self.terms[target])
                moved[target] = sum(rest, first)
        return moved

    def back(self, library: Library, tensors: Mapping[int, Any]) -> dict[str, Any]:
        """The run's gradients from the model's; and so also its slots, where nothing is summed."""
        values: dict[str, Any] = {}
        for target, tensor in tensors.items():
            for term in self.terms.get(target, ()):
                name, part = term["parameter"], _move(library, tensor, term["back"])
                values[name] = values[name] + part if name in values else part
        return values

    def weights(self, library: Library, tensors: Mapping[int, Any], shadows: Mapping[str, Any]) -> dict[str, Any]:
        """The run's weights from the model's."""
        rest = dict(tensors)
        for target, terms in self.terms.items():
            for term in (term for term in terms if term["shadow"]):
                rest[target] = rest[target] - _move(library, shadows[term["parameter"]], term["there"])
        return self.back(library, rest) | {name: shadows[name] for name in self.shadows}

    def slot_there(self, parameter: str, slot: Array, weight_shape: Sequence[int]) -> dict[int, Array]:
        """A slot follows its weight, unless it has another shape. The other parts of a packed target are zeros."""
        targets = self.targets_of[parameter]
        if slot.shape != tuple(weight_shape):
            return dict.fromkeys(targets, slot)
        own = {at: [term for term in self.terms[at] if term["parameter"] == parameter] for at in targets}
        return {at: np.asarray(sum(_move(NUMPY, slot, term["there"]) for term in own[at])) for at in targets}

    def packs_alike(self, kinds: Mapping[str, Any]) -> bool:
        """Whether the weights that share a target are of one kind."""
        return all(len({kinds.get(term["parameter"]) for term in terms}) <= 1 for terms in self.terms.values())

    def slot_back(self, parameter: str, slots: Mapping[int, Array], is_like_weight: bool) -> Array:
        return self.back(NUMPY, slots)[parameter] if is_like_weight else next(iter(slots.values()))


def _softmax(x: Array) -> Array:
    raised = np.exp(x - x.max(-1, keepdims=True))
    return np.asarray(raised / raised.sum(-1, keepdims=True))


# A model often leaves the graph's last activation to its loss.
_ENDINGS: dict[str, Callable[[Array], Array]] = {
    "": lambda x: x,
    "Softmax": _softmax,
    "Sigmoid": lambda x: 0.5 + 0.5 * np.tanh(x / 2),
}


class Adaptation(NamedTuple):
    """From an input of the graph to one of the model, and back."""

    there: Callable[[Array], Array] = np.asarray
    back: Callable[[Array], Array] = np.asarray


@dataclass(frozen=True)
class Fit:
    """How a model computes what the graph does."""

    links: Links
    # For each output: where the model has the channels that the graph has at the other end, and what it leaves out.
    outputs: tuple[tuple[int | None, str], ...] = ()
    inputs: Adaptation = field(default_factory=Adaptation)
    # The inputs on which the two agree, with made-up targets. None if they could not be compared.
    batch: Mapping[str, Array] | None = None


def _as_graph_has_it(
    output: Array, expected: Array, channels: Sequence[int], may_leave_out: bool
) -> tuple[int | None, str] | None:
    for axis, ending in itertools.product(
        (None, *channels) if output.ndim > 2 else (None,), _ENDINGS if may_leave_out else ("",)
    ):
        ours = _ENDINGS[ending](output if axis is None else np.moveaxis(output, axis, -axis))
        if (
            ours.shape == expected.shape
            and np.abs(ours - expected).max() <= 1e-3 * np.ptp(expected) + 1e-5 * np.abs(expected).max()
        ):
            return axis, ending
    return None


def _moved(channels: int, array: Array) -> Array:
    return np.moveaxis(array, -channels, channels) if array.ndim > 2 and array.dtype.kind == "f" else array


def fit(
    run: Run,
    layout: str,
    weights: Sequence[Mapping[str, Any]],
    mapping: Mapping[str, str] | None,
    example: Any,
    predict: Callable[[dict[int, Array], list[Array]], Sequence[Array]] | None,
    *,
    channels: Sequence[int] = (-1,),
    may_leave_out: bool = False,
) -> Fit:
    """Finds the way to fill a model. `predict` gives outputs from weights and inputs.

    `channels` are the axes where the model may have those. It `may_leave_out` the graph's last activation.
    """
    if not run.outputs:
        predict = None
    ways = [
        Links(links)
        for links in run._ask(
            "match", layout=layout, weights=weights, mapping=dict(mapping or {}), checked=predict is not None
        )
    ]
    if predict is None:
        return Fit(ways[0])
    batch = made_up(run) if example is None else completed(run, example)
    inputs = [batch[name] for name in run.inputs]
    expected = run.predict(*inputs)
    adaptations = [
        Adaptation(),
        *(Adaptation(partial(_moved, axis), partial(_moved, -axis)) for axis in channels),
        Adaptation(lambda x: x.astype("int64")),
    ]
    state, failure = run.state(), "its output differs"
    for links, adaptation in itertools.product(ways, adaptations):
        values = links.there(NUMPY, state)
        values |= {
            target: np.zeros(weights[target]["shape"], "float32") for target, terms in links.terms.items() if not terms
        }
        try:
            outputs = predict(values, [np.array(adaptation.there(each), order="C") for each in inputs])
        except Exception as error:  # A model rejects an input of the other layout in any way it likes.
            failure = f"calling it raised {error!r}" if adaptation is adaptations[0] else failure
            continue
        found = [
            _as_graph_has_it(np.asarray(ours, "float32"), theirs, channels, may_leave_out)
            for ours, theirs in zip(outputs, expected)
        ]
        if len(outputs) == len(expected) and all(found):
            return Fit(links, tuple(each for each in found if each), adaptation, batch)
        failure = "its output differs"
    raise InvalidError(
        f"with the run's weights, the model does not compute what the run's graph does: {failure}. Check its "
        "activations, padding and epsilons; "
        "if its layers are in another order, give `mapping`; if it needs real inputs, give `example`."
    )
