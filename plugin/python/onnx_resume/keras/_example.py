"""A user's batches as the run's named arrays, and back as the model takes them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from onnx_resume._batches import as_arrays
from onnx_resume._failures import REFUSALS, reporting
from onnx_resume._native import Array, InvalidError
from onnx_resume._proof.made_up import made_up
from onnx_resume._proof.source import Batch
from onnx_resume._run import Run
from onnx_resume.keras._version import Keras

# The name of the target that weighs each sample, or how those of several outputs begin.
WEIGHTS = "sample_weight"


class Example(NamedTuple):
    x: Any
    y: Any = None
    sample_weight: Any = None


def input_structure(model: Any) -> Any:
    """None for a subclassed model."""
    model = getattr(model, "_functional", None) or model
    return getattr(model, "_inputs_struct", getattr(model, "_nested_inputs", None))


def examples_in(keras: Keras, model: Any, example: Any) -> list[Example]:
    """It is `x`, `(x, y)`, `(x, y, sample_weight)`, or a list of those."""

    def array(value: Any) -> Array:
        values = np.asarray(as_arrays(value))
        return values.astype("float32") if values.dtype == "float64" else values

    def is_input(value: Any) -> bool:
        if not isinstance(value, (list, tuple)):
            return True
        if (structure := input_structure(model)) is not None:
            return len(keras.tree.flatten(structure)) == len(value) == len(keras.tree.flatten(value)) > 1
        try:
            with reporting("the model rejects the example", calls_model=True):
                model(keras.tree.map_structure(keras.ops.convert_to_tensor, value))
        except REFUSALS:
            return False
        return True

    def outline(value: Any) -> Any:
        return type(value), [(each.shape[1:], each.dtype) for each in keras.tree.flatten(value)]

    def one(batch: Any) -> Example:
        if is_input(batch):
            return Example(batch)
        if len(batch) not in (1, 2, 3):
            raise InvalidError("`example` must be x, (x, y), (x, y, sample_weight), or a list of those.")
        return Example(*batch)

    if example is None:
        return []
    example = keras.tree.map_structure(array, example)
    if isinstance(example, list) and not is_input(example):
        are_nested = all(isinstance(each, (list, tuple, Mapping)) for each in example)
        if are_nested or all(outline(each) == outline(example[0]) for each in example):
            return list(map(one, example))
    return [one(example)]


def weights_of_classes(keras: Keras, y: Any, class_weight: Mapping[Any, float]) -> Any:
    """As `fit` makes them."""
    ops = keras.ops
    if keras.tree.is_nested(y):
        raise InvalidError("`class_weight` goes with a model of one output, as in Keras.")
    classes = ops.cast(y if len(y.shape) == 1 else y[..., 0] if y.shape[-1] == 1 else ops.argmax(y, -1), "float32")
    hits = (
        ops.cast(ops.equal(ops.round(classes), int(key)), "float32") * (each - 1) for key, each in class_weight.items()
    )
    return sum(hits, 1.0)


class Feed:
    """Between the nested tensors of a model and the named arrays of its run."""

    def __init__(self, keras: Keras, model: Any, run: Run, example: Example | None = None) -> None:
        self._keras, self._tree, self._run, self.input_names = keras, keras.tree, run, run.inputs
        self._targets = [name for name in run.targets if not name.startswith(WEIGHTS)]
        self._x = example.x if example else input_structure(model)
        if self._x is None:
            self._x = run.inputs if len(run.inputs) > 1 else 0
        self._y = getattr(model, "_outputs_struct", getattr(model, "_nested_outputs", None))
        self._y = example.y if example and example.y is not None else self._y

    def _names(self, nested: Any, names: Sequence[str]) -> list[str]:
        """For each leaf. They go by a dict's keys where they can, and else by their order."""
        leaves = self._tree.flatten(nested)
        if isinstance(nested, Mapping) and len(nested) == len(leaves) and set(nested) <= set(names):
            return list(self._tree.flatten({key: key for key in nested}))
        if len(leaves) != len(names):
            raise InvalidError(
                f"the run has {list(names)}, and Keras has {len(leaves)} tensors for those. Check `example`."
            )
        return list(names)

    def _target_names(self, nested: Any) -> list[str]:
        outputs, targets = self._run.outputs, self._targets
        if len(targets) == len(outputs):
            of_output = dict(zip(outputs, targets))
        else:
            of_output = {name: f"y_{name}" for name in outputs}
        with_loss = [name for name in outputs if of_output[name] in targets]
        names = with_loss if len(self._tree.flatten(nested)) == len(with_loss) else outputs
        return [of_output[name] for name in self._names(nested, names)]

    def batch(self, example: Example | None) -> Batch:
        """What it lacks is made up."""
        if example is None:
            return made_up(self._run)
        inputs = dict(zip(self._names(example.x, self._run.inputs), self._tree.flatten(example.x)))
        if example.y is None or not self._run.targets:
            return made_up(self._run, [inputs[name] for name in self._run.inputs])
        targets = zip(self._target_names(example.y), self._tree.flatten(example.y))
        given = inputs | {name: array for name, array in targets if name in self._targets}
        if WEIGHTS in self._run.targets:
            own = example.sample_weight
            given[WEIGHTS] = made_up(self._run, list(inputs.values()))[WEIGHTS] if own is None else own
        return given

    def x(self, batch: Mapping[str, Any]) -> Any:
        return self._tree.pack_sequence_as(self._x, [batch[name] for name in self._names(self._x, self._run.inputs)])

    def y(self, batch: Mapping[str, Any], output: Any = None) -> Any:
        """Nested like the model's `output`. One that has no loss is its own target."""
        if not self._targets:
            return None
        like = output if output is not None else self._y if self._y is not None else self._run.outputs
        leaves = self._tree.flatten(like)
        if len(leaves) == 1 and output is None and not isinstance(like, Mapping):
            return batch[self._run.targets[0]]
        return self._tree.pack_sequence_as(like, list(map(batch.get, self._target_names(like), leaves)))

    def sample_weight(self, batch: Mapping[str, Any]) -> Any:
        class_weight = self._run.description["source"].get("weighting", {}).get("class_weight")
        return weights_of_classes(self._keras, self.y(batch), class_weight) if class_weight else batch.get(WEIGHTS)

    def outputs(self, output: Any) -> list[Any]:
        """In the run's order."""
        found = dict(zip(self._names(output, self._run.outputs), self._tree.flatten(output)))
        return [found[name] for name in self._run.outputs]
