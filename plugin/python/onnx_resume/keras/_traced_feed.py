"""The arrays of a model that is traced, which are those of its example."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from onnx_resume._axes import Declared
from onnx_resume._native import Array, InvalidError
from onnx_resume._proof.source import Batch
from onnx_resume.keras._example import WEIGHTS, Example, input_structure, weights_of_classes
from onnx_resume.keras._version import Keras

_FEW_ROWS, _SOME_LENGTH = 4, 32


def _made_up_inputs(keras: Keras, model: Any) -> Any:
    if (structure := input_structure(model)) is None:
        raise InvalidError("it needs a batch, as `example`")
    random = np.random.default_rng(0)

    def array(like: Any) -> Array:
        values = random.uniform(0.05, 0.95, [_FEW_ROWS, *(size or _SOME_LENGTH for size in like.shape[1:])])
        return values.astype("float32") if "float" in like.dtype else (values < 0.75).astype(like.dtype)

    return keras.tree.map_structure(array, structure)


def _made_up_targets(keras: Keras, model: Any, loss: Any, x: Any) -> Iterator[Any]:
    """A loss that is code does not say whether it takes classes."""
    output = model(keras.tree.map_structure(keras.ops.convert_to_tensor, x))
    names, random = output_names(keras, model, output), np.random.default_rng(0)
    losses = [loss.get(name) for name in names] if isinstance(loss, Mapping) else loss
    losses = losses if isinstance(losses, (list, tuple)) else [loss] * len(names)
    if loss is None:
        yield None
    for takes_classes in (False, True):
        targets = []
        for leaf, own in zip(keras.tree.flatten(output), losses):
            values = random.uniform(0.05, 0.95, tuple(leaf.shape)).astype("float32")
            is_sparse = (
                takes_classes
                or "sparse" in f"{own if isinstance(own, str) else getattr(own, '__name__', type(own))}".lower()
            )
            targets.append(values.argmax(-1).astype("int32") if is_sparse else values)
        yield keras.tree.pack_sequence_as(output, targets)


def completed_examples(
    keras: Keras, model: Any, loss: Any, given: Sequence[Example], *, is_weighted: bool
) -> Iterator[list[Example]]:
    """With what they lack made up, in each way that may be right."""
    given = given or [Example(_made_up_inputs(keras, model))]
    targets = [[each.y] if each.y is not None else _made_up_targets(keras, model, loss, each.x) for each in given]
    for ys in zip(*targets):
        rows = [len(keras.tree.flatten(each.x)[0]) for each in given]
        weights = [np.linspace(0.5, 2, count, dtype="float32") if is_weighted else None for count in rows]
        yield [
            Example(each.x, y, w if each.sample_weight is None else each.sample_weight)
            for each, y, w in zip(given, ys, weights)
        ]


def _paths(keras: Keras, nested: Any) -> list[str]:
    return ["_".join(map(str, path)) for path, _ in keras.tree.flatten_with_path(nested)] if nested is not None else []


def output_names(keras: Keras, model: Any, output: Any) -> list[str]:
    paths, own = _paths(keras, output), list(getattr(model, "output_names", None) or ())
    if isinstance(output, Mapping) or len(own) != len(paths):
        return paths if isinstance(output, Mapping) else [f"output_{path}".rstrip("_") for path in paths]
    return own


class TracedFeed:
    """Like `Feed`."""

    def __init__(self, keras: Keras, model: Any, example: Example, class_weight: Any) -> None:
        self._keras, self._like, self._class_weight = keras, example, class_weight
        x, y, weights = (_paths(keras, part) for part in example)
        declared = keras.tree.flatten(structure) if (structure := input_structure(model)) is not None else []
        is_declared = len(declared) == len(x)
        own = [each.name for each in declared] if is_declared else [f"x_{path}".rstrip("_") for path in x]
        self.input_names = x if isinstance(example.x, Mapping) else own
        outputs = getattr(model, "output_names", None) or ()
        y = (
            [""]
            if len(y) == 1
            else list(outputs)
            if len(outputs) == len(y) and not isinstance(example.y, Mapping)
            else y
        )
        self._parts = [
            self.input_names,
            *([f"{kind}_{path}".rstrip("_") for path in paths] for kind, paths in (("y", y), (WEIGHTS, weights))),
        ]
        self.names = [name for part in self._parts for name in part]
        if len(set(self.names)) < len(self.names):
            raise InvalidError(f"two of the arrays {self.names} have one name. Rename the model's input.")
        shapes = [
            each.shape if is_declared and len(each.shape) == given.ndim else None
            for each, given in zip(declared, keras.tree.flatten(example.x))
        ]
        self.declared: Declared = [*shapes, *[None] * (len(self.names) - len(shapes))] if is_declared else []

    def batch(self, example: Example | None) -> Batch:
        return dict(
            zip(
                self.names,
                (leaf for part in example or self._like if part is not None for leaf in self._keras.tree.flatten(part)),
            )
        )

    def _packed(self, which: int, batch: Mapping[str, Any]) -> Any:
        like = self._like[which]
        return (
            None
            if like is None
            else self._keras.tree.pack_sequence_as(like, [batch[name] for name in self._parts[which]])
        )

    def x(self, batch: Mapping[str, Any]) -> Any:
        return self._packed(0, batch)

    def y(self, batch: Mapping[str, Any], _output: Any = None) -> Any:
        return self._packed(1, batch)

    def sample_weight(self, batch: Mapping[str, Any]) -> Any:
        return (
            weights_of_classes(self._keras, self.y(batch), self._class_weight)
            if self._class_weight
            else self._packed(2, batch)
        )

    def outputs(self, output: Any) -> list[Any]:
        return list(self._keras.tree.flatten(output))
