"""Traces a model's code and its loss in training mode, with PyTorch or with JAX."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib import import_module
from typing import Any

from onnx_resume._axes import Shapes
from onnx_resume._failures import reporting
from onnx_resume._frameworks import backend, module_of
from onnx_resume._live_state import Tensors
from onnx_resume._native import UnsupportedError
from onnx_resume._proof.patches import in_this_thread
from onnx_resume.keras._example import Example
from onnx_resume.keras._restore import restored_afterwards
from onnx_resume.keras._traced_feed import TracedFeed, output_names
from onnx_resume.keras._version import Keras

# From the tensors of a live state, and the index of each weight there, to what that state gains.
Traced = Callable[[Tensors, Sequence[int]], dict[str, Any]]


class Tracer:
    def __init__(
        self, keras: Keras, model: Any, weights: Sequence[Any], example: Example, feed: TracedFeed, loss: Any
    ) -> None:
        self._keras, self._model, self._weights, self._feed, self._loss = keras, model, weights, feed, loss
        self._batch = feed.batch(example)

    def _call(self, batch: Mapping[str, Any], training: bool) -> Any:
        return self._model(self._feed.x(batch), **{"training": training} if self._model._call_has_training_arg else {})

    def _loss_of(self, batch: Mapping[str, Any], output: Any) -> Any:
        feed = self._feed
        return self._keras.sum(
            self._model._compute_loss(feed.x(batch), feed.y(batch), output, feed.sample_weight(batch))
        )

    def _pass(self, values: Sequence[Any], batch: Mapping[str, Any], training: bool) -> tuple[Any, Any, list[Any]]:
        """The loss if it is `training`, the model's output, and the weights afterwards."""
        with self._keras.module.StatelessScope(list(zip(self._weights, values)), True, False) as scope:
            before = list(map(scope.get_current_value, self._weights))
            output = self._call(batch, training)
            loss = self._loss_of(batch, output) if training else None
        after = map(scope.get_current_value, self._weights)
        return loss, output, [given if new is old else new for given, old, new in zip(values, before, after)]

    @contextlib.contextmanager
    def _prepared(self, tracer: str) -> Iterator[None]:
        """Keras builds the loss at its first call, which a trace must not do."""
        keras, model = self._keras, self._model
        with restored_afterwards(keras, model):
            if self._loss is not None:
                weights = getattr(keras.compiled_loss(model), "_user_loss_weights", None)
                kind = import_module("keras.src.trainers.compile_utils").CompileLoss
                vars(model)["_compile_loss"] = kind(
                    self._loss, weights, output_names=getattr(model, "output_names", None)
                )
            with reporting(
                "Keras cannot compute the loss of the example", remedy="Give `example=(x, y)`.", calls_model=True
            ):
                batch = {name: keras.ops.convert_to_tensor(each) for name, each in self._batch.items()}
                with keras.module.StatelessScope([(each, each) for each in model.variables], True):
                    self._loss_of(batch, self._call(batch, training=False))
            with reporting(f"{tracer} cannot trace it", UnsupportedError, calls_model=True):
                yield

    def with_jax(self, shapes: Shapes) -> Traced:
        try:
            import jax
        except ImportError:
            raise UnsupportedError(
                "JAX traces the code of a model on any backend, and is not installed. Run `pip install jax`"
            ) from None
        from onnx_resume._jaxpr.program import Step, capture
        from onnx_resume.keras._as_on_jax import as_on_jax, drawing_from

        keras, names = self._keras, self._feed.names

        def training(values: Any, keys: Any, arrays: Any) -> Any:
            with drawing_from(keys[0]):
                loss, output, after = self._pass(values, dict(zip(names, arrays)), training=True)
            return loss, after, keys, keras.tree.flatten(output)

        def serving(values: Any, keys: Any, arrays: Any) -> Any:
            with drawing_from(keys[0]):
                output = self._pass(values, dict(zip(names, arrays)), training=False)[1]
            return list(zip(output_names(keras, self._model, output), keras.tree.flatten(output)))

        like = [
            jax.ShapeDtypeStruct(tuple(each.shape), jax.dtypes.canonicalize_dtype(each.dtype)) for each in self._weights
        ]
        listed = [(name, each.dtype) for name, each in self._batch.items()]
        step = Step(training, serving, like, [jax.random.key(0)], listed, len(self._feed.input_names), 1, keras.backend)
        with self._prepared("JAX"), as_on_jax(keras, self._model):
            program = capture(step, shapes)
        return lambda tensors, weights: {"jaxpr": program.described(tensors, weights)}

    def with_torch(self, shapes: Shapes) -> Traced:
        torch, keras, library = import_module("torch"), self._keras, backend("torch")

        def step(values: Sequence[Any], batch: Mapping[str, Any], training: bool) -> list[Any]:
            loss, output, after = self._pass(values, batch, training)
            with torch.no_grad():
                for old, new in (pair for pair in zip(values, after) if pair[0] is not pair[1]):
                    old.copy_(new)
            return [torch.zeros(()) if loss is None else loss, *keras.tree.flatten(output)]

        batch = {name: library.to_tensor(each) for name, each in self._batch.items()}
        with (
            self._prepared("PyTorch"),
            in_this_thread(import_module("keras.src.backend.torch.random"), _without_seeds(torch)),
        ):
            program = module_of("torch", "_capture.program").capture_function(
                step, [each.value for each in self._weights], batch, shapes
            )

        def traced(tensors: Tensors, weights: Sequence[int]) -> dict[str, Any]:
            own = {
                key: (each["name"], weights[int(each["name"].rpartition(".")[2])])
                for key, each in program.graph["state"].items()
            }
            indices = {key: index for key, (_, index) in own.items()}
            indices |= {key: tensors.add(library.to_array(each)) for key, each in program.constants.items()}
            holders = dict(own.values())
            return {"program": program.graph | {"tensors": indices}, "initializers": holders}

        return traced


def _without_seeds(torch: Any) -> dict[str, Callable[..., Any]]:
    """Keras would take the seed's value into Python. A run has its own stream anyway."""

    def typed(drawn: Any, dtype: Any, seed: Any) -> Any:
        if isinstance(seed, int):
            raise UnsupportedError(
                "a seed that is a number gives the same draws at each step. Use a keras.random.SeedGenerator."
            )
        return drawn.to(getattr(torch, dtype or "float32"))

    def uniform(shape: Any, minval: Any = 0.0, maxval: Any = 1.0, dtype: Any = None, seed: Any = None) -> Any:
        return typed(torch.rand(tuple(shape)) * (maxval - minval) + minval, dtype, seed)

    def normal(shape: Any, mean: Any = 0.0, stddev: Any = 1.0, dtype: Any = None, seed: Any = None) -> Any:
        return typed(torch.randn(tuple(shape)) * stddev + mean, dtype, seed)

    def randint(shape: Any, minval: Any, maxval: Any, dtype: Any = "int32", seed: Any = None) -> Any:
        return typed(torch.randint(minval, maxval, tuple(shape)), dtype, seed)

    def dropout(inputs: Any, rate: Any, noise_shape: Any = None, seed: Any = None) -> Any:
        if noise_shape is None:
            return torch.nn.functional.dropout(inputs, rate) * typed(torch.ones(()), None, seed)
        shape = [own if given is None else given for given, own in zip(noise_shape, inputs.shape[-len(noise_shape) :])]
        return inputs * torch.nn.functional.dropout(typed(torch.ones(shape), None, seed), rate)

    return {each.__name__: each for each in (uniform, normal, randint, dropout)}
