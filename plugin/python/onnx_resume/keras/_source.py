"""A live Keras model as the proof asks it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

import numpy as np

from onnx_resume._failures import REFUSALS, reporting
from onnx_resume._interpreter.library import NUMPY
from onnx_resume._links import Fit
from onnx_resume._native import Array, UnsupportedError
from onnx_resume._proof.patches import with_attributes
from onnx_resume._proof.source import (
    FLOAT32_ROUNDING,
    Batch,
    Disturbance,
    Draws,
    LayerOutput,
    Objective,
    Pass,
    output_factors,
)
from onnx_resume.keras._draws import with_draws
from onnx_resume.keras._example import Feed
from onnx_resume.keras._passes import Compiled, InPlace
from onnx_resume.keras._restore import restored_afterwards
from onnx_resume.keras._traced_feed import TracedFeed
from onnx_resume.keras._version import Keras

_ROUNDINGS = {"float16": 2.0**-11, "bfloat16": 2.0**-8}


@dataclass
class Setup:
    keras: Keras
    model: Any
    feed: Feed | TracedFeed
    # The links of `fit` go by the indices of these.
    weights: Sequence[Any]
    fit: Fit
    # The run's names of those whose gradients are compared.
    trained: Collection[str]
    # The run's weights, if the model does not have them yet.
    state: Mapping[str, Array] = field(default_factory=dict)
    # In place of the compiled one.
    loss: Any = None
    # The run holds any custom gradient, and not only one that is linear.
    holds_any_gradient: bool = False


class ModelSource:
    name = "Keras"

    def __init__(self, setup: Setup, optimizers: Sequence[Any]) -> None:
        self._setup, self._links = setup, setup.fit.links
        self.keras, self.model, self.optimizers = setup.keras, setup.model, optimizers
        self._layers = list(self.model._flatten_layers())
        self.is_layer, self.objects = self.keras.holds_state, [self.model]
        self.rounding = max(_ROUNDINGS.get(layer.compute_dtype, FLOAT32_ROUNDING) for layer in self._layers)
        # Small gradients would vanish in float16.
        self._scale = 256.0 if self.rounding == _ROUNDINGS["float16"] else 1.0
        seeds = [each.state for layer in self._layers for each in getattr(layer, "_seed_generators", ())]
        self.variables = [*setup.weights, *{id(each): each for each in seeds}.values()]
        self.trained = sorted({target for name in setup.trained for target in self._links.targets_of[name]})
        self._passes = (Compiled if self.keras.backend == "jax" else InPlace)(self)
        self.has_penalties = False

    def weight(self, name: str) -> Array:
        if self._setup.state:
            return self._setup.state[name]
        targets = self._links.targets_of.get(name)
        return self._passes.saved[targets[0]] if targets else np.zeros((), "float32")

    def _call(self, x: Any) -> Any:
        takes_mode = getattr(self.model, "_call_has_training_arg", True)
        return self.model(x, training=True) if takes_mode else self.model(x)

    def _build_loss(self, batch: Batch) -> None:
        """Keras 3 builds it on its first call, which a pure function must not do."""
        keras, model, feed = self.keras, self.model, self._setup.feed
        compiled = keras.compiled_loss(model)
        if self._setup.loss is not None and compiled._user_loss is not self._setup.loss:
            names = getattr(model, "output_names", None)
            compiled = vars(model)["_compile_loss"] = type(compiled)(
                self._setup.loss, compiled._user_loss_weights, output_names=names
            )
        if compiled is not None and not compiled.built:
            symbols = {name: keras.module.KerasTensor(array.shape, array.dtype.name) for name, array in batch.items()}
            output = import_module("keras.src.backend").compute_output_spec(model, feed.x(symbols))
            compiled.build(feed.y(symbols, output), output)

    def forward(self, batch: Mapping[str, Any], objective: Objective) -> tuple[Any, Sequence[Any]]:
        keras, model, feed = self.keras, self.model, self._setup.feed
        output = self._call(x := feed.x(batch))
        self.has_penalties = self.has_penalties or bool(model.losses)
        total = keras.ops.convert_to_tensor(np.float32(0))
        if objective == "loss":
            y = feed.y(batch, output)
            return keras.sum(
                getattr(model, "_compute_loss", model.compute_loss)(x, y, output, feed.sample_weight(batch))
            ), []
        if objective == "penalties":
            return sum(map(keras.sum, model.losses), total), []
        outputs = feed.outputs(output)
        for index, (axis, _) in enumerate(self._setup.fit.outputs):
            outputs[index] = outputs[index] if axis is None else keras.ops.moveaxis(outputs[index], axis, -axis)
        for each in (each for each in outputs if "float" in str(each.dtype)):
            factors = keras.ops.convert_to_tensor(output_factors(tuple(each.shape)))
            total = total + keras.sum(keras.ops.cast(each, "float32") * factors)
        return total, outputs

    def data(self, batch: Mapping[str, Any]) -> Any:
        feed = self._setup.feed
        x, y, weights = feed.x(batch), feed.y(batch), feed.sample_weight(batch)
        return x if y is None else (x, y) if weights is None else (x, y, weights)

    def _given(self, batch: Batch, weights: Mapping[str, Array]) -> tuple[dict[int, Array], Batch]:
        values = self._links.there(NUMPY, {**self._setup.state, **weights})
        values |= {at: np.zeros_like(self._passes.saved[at]) for at, terms in self._links.terms.items() if not terms}
        adapted = {name: self._setup.fit.inputs.there(batch[name]) for name in self._setup.feed.input_names}
        return values, {**batch, **adapted}

    def take(self, batch: Batch, weights: Mapping[str, Array], draws: Draws, objective: Objective) -> Pass:
        values, batch = self._given(batch, weights)
        if objective == "loss" and self.keras.is_keras3:
            self._build_loss(batch)
        result, numbers = self._passes.take(values, batch, draws, objective, self._scale), self.keras.numbers
        if any(index >= len(self._setup.weights) for index in result.changed):
            raise UnsupportedError("the model draws random numbers that a run cannot repeat. Move that to the data.")
        gradients = {at: numbers(each) for at, each in result.gradients.items() if each is not None}
        return Pass(
            None if result.loss is None or objective == "outputs" else float(numbers(result.loss)),
            dict.fromkeys(self._setup.trained if objective == "loss" else ()) | self._links.back(NUMPY, gradients),
            {} if objective == "penalties" else self._links.back(NUMPY, result.changed),
            list(map(numbers, result.outputs)),
        )

    @staticmethod
    def _label(layer: Any) -> str:
        return f"'{layer.name}' ({type(layer).__name__})"

    def layer_of(self, weight: str) -> str:
        variable = self.variables[self._links.targets_of[weight][0]]
        owners = [layer for layer in self._layers if any(each is variable for each in layer.weights)]
        return self._label(min(reversed(owners), key=lambda layer: len(layer.weights)))

    def layer_outputs(self, batch: Batch, weights: Mapping[str, Array], draws: Draws) -> Sequence[LayerOutput]:
        outputs: list[LayerOutput] = []

        def kept(layer: Any, call: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(call)
            def keeping(*args: Any, **kwargs: Any) -> Any:
                output = call(*args, **kwargs)
                with contextlib.suppress(*REFUSALS), reporting("inside a scan it has no value", calls_model=True):
                    values = self.keras.numbers(self.keras.tree.flatten(output)[0])
                    outputs.append(LayerOutput(self._label(layer), values))
                return output

            return keeping

        values, batch = self._given(batch, weights)
        with contextlib.ExitStack() as patches, self._passes.holding(values), with_draws(self.keras, draws.table, []):
            for layer in self._layers[1:]:
                patches.enter_context(with_attributes(layer, {"call": kept(layer, layer.call)}))
            self._call(
                self._setup.feed.x({name: self.keras.ops.convert_to_tensor(each) for name, each in batch.items()})
            )
        return [each for each in outputs if each.values.dtype.kind == "f"]

    def disturbances(self) -> Iterator[Disturbance]:
        larger = self._scale * (2.0**20 if self._scale == 1 else 0.25)  # float16 would overflow.
        yield Disturbance(
            functools.partial(
                with_attributes, self, {"_scale": self._scale if self._setup.holds_any_gradient else larger}
            ),
            "a custom gradient of the model changes large gradients, as clipping does, and this graph does not. "
            "Remove it, and clip with the optimizer's `global_clipnorm`",
        )


@contextlib.contextmanager
def source_of(setup: Setup) -> Iterator[ModelSource]:
    """The model is as it was afterwards."""
    with restored_afterwards(setup.keras, setup.model) as optimizers:
        yield ModelSource(setup, optimizers)
