"""Gathers a live model of Keras 3 or Keras 2."""

from __future__ import annotations

import functools
import json
import shutil
import tempfile
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnx_resume._axes import Shapes, with_most_axes
from onnx_resume._failures import REFUSALS, reporting
from onnx_resume._live_state import TABLE_STEPS, to_json
from onnx_resume._native import Array, InvalidError, PathLike, ResourceError, UnsupportedError
from onnx_resume._proof.record import SKIPPED, Record
from onnx_resume._run import RESUMED_RUN, Run
from onnx_resume.keras import _live_optimizer as live
from onnx_resume.keras._example import WEIGHTS, Example, examples_in
from onnx_resume.keras._graph import write_graph
from onnx_resume.keras._live_state import (
    built_in_layers,
    distinct_weights,
    run_from_state,
    trained_weights,
    weights_by_layer,
)
from onnx_resume.keras._prove_step import names_of_weights, prove_export, require_fresh_step
from onnx_resume.keras._prove_update import prove_optimizer
from onnx_resume.keras._restore import restored_afterwards
from onnx_resume.keras._trace import Traced, Tracer
from onnx_resume.keras._traced_feed import TracedFeed, completed_examples
from onnx_resume.keras._version import Keras, is_compiled


@dataclass(frozen=True)
class _GraphSource:
    """Where the graph comes from."""

    config: Any
    options: Mapping[str, Any]
    # An exported graph is bound to the weights by their values, so these are the ones that it was exported with.
    values: Sequence[Array] | None = None
    traced: Traced | None = None


_TRACERS = {"torch": "PyTorch", "jax": "JAX"}
_NO_GRAPH = _GraphSource(None, {"no_graph": True})


class Exporter:
    """Finds and proves a model's graph once, for any number of runs."""

    def __init__(
        self,
        model: Any,
        *,
        example: Any = None,
        loss: Any = None,
        graph: bool | PathLike = True,
        schedule_steps: int = TABLE_STEPS,
        prove: bool = True,
        **options: Any,
    ) -> None:
        self._keras, self._model, self._loss = Keras(model), model, loss
        self._schedule_steps, self._prove, self._options = schedule_steps, prove, options
        if getattr(model, "optimizer", None) is None:
            raise InvalidError("the model has no optimizer. Compile it first.")
        self._synchronize()
        self._resumed = getattr(model.optimizer, RESUMED_RUN, None)
        asks_more = loss is not None or options or not isinstance(graph, bool)
        if self._resumed and not asks_more and self._resumed.is_unchanged(model):
            self._graph = _GraphSource(None, {}) if graph else _NO_GRAPH
            return
        self._resumed = None
        live.require_readable(model.optimizer)
        examples = self._examples(example)
        if examples and (weights := examples[0].sample_weight) is not None:
            self._options[WEIGHTS] = weights.ndim if hasattr(weights, "ndim") else "for each output"
        if examples and not model.built:
            model(self._keras.tree.map_structure(self._keras.ops.convert_to_tensor, examples[0].x))
        self._record = prove_optimizer(self._keras, model) if prove else SKIPPED
        if graph is True:
            self._graph = self._first_that_trains_alike(examples)
        else:
            self._graph = self._proved(self._exported(graph), examples) if graph else _NO_GRAPH

    def _synchronize(self) -> None:
        if self._keras.backend == "jax":
            self._model.jax_state_sync()

    def _examples(self, example: Any) -> list[Example]:
        """Telling a list of inputs from (x, y) may call the model. The first call builds it, and that must stay."""
        if not isinstance(example, (list, tuple)) or not self._model.built:
            return examples_in(self._keras, self._model, example)
        with restored_afterwards(self._keras, self._model):
            return examples_in(self._keras, self._model, example)

    def _weights(self) -> list[Any]:
        return distinct_weights(weights_by_layer(self._model))

    def _exported(self, path: PathLike) -> _GraphSource:
        values = list(map(self._keras.numbers, self._weights()))
        return _GraphSource(built_in_layers(self._model), {"graph": path}, values)

    def _to_run(self, graph: _GraphSource, **extras: Any) -> Run:
        keras, model = self._keras, self._model
        extras |= {
            "model_config": graph.config,
            "loss": None if graph.traced else keras.loss(model.loss if self._loss is None else self._loss),
            "loss_weights": to_json(getattr(keras.compiled_loss(model), "_user_loss_weights", None)),
            "source": {"traced": "The model's code and its loss"} if graph.traced else {},
            "jit_compile": is_compiled(model),
        }
        layers, trained = weights_by_layer(model), trained_weights(keras, model)
        # A trial needs no long table.
        steps = 0 if "asks_origins" in extras else self._schedule_steps
        options = {**self._options, **graph.options}
        return run_from_state(
            keras, layers, trained, model.optimizer, steps, extras, options, graph.values, graph.traced
        )

    def _proved(self, graph: _GraphSource, examples: Sequence[Example], **how: Any) -> _GraphSource:
        run = self._to_run(graph, asks_origins=True)
        self._names = names_of_weights(run)
        if self._prove:
            record, self._data = prove_export(
                run, self._keras, self._model, self._weights(), examples, self._loss, **how
            )
            self._record = record + self._record
        return graph

    def _from_config(self, examples: Sequence[Example]) -> _GraphSource:
        with reporting("Keras fails", calls_model=True):
            return self._proved(_GraphSource(json.loads(self._model.to_json()), {}), examples)

    def _traced(self, tracer: str, examples: Sequence[Example]) -> _GraphSource:
        keras, model, refusals = self._keras, self._model, []
        loss = model.loss if self._loss is None else self._loss
        with restored_afterwards(keras, model), reporting("Keras cannot call the model", calls_model=True):
            choices = list(
                completed_examples(keras, model, loss, examples, is_weighted=bool(self._options.get(WEIGHTS)))
            )
        for completed in choices:
            feed = TracedFeed(keras, model, completed[0], self._options.get("class_weight"))
            trace = getattr(Tracer(keras, model, self._weights(), completed[0], feed, self._loss), f"with_{tracer}")

            def attempt(shapes: Shapes, trace: Any = trace, given: Any = completed, feed: Any = feed) -> _GraphSource:
                graph = _GraphSource(None, {}, traced=trace(shapes))
                return self._proved(graph, given, traced=feed, holds_any_gradient=tracer == "jax")

            try:
                graph, notes = with_most_axes(
                    [list(feed.batch(each).values()) for each in completed], feed.declared, attempt
                )
            except REFUSALS as error:
                refusals.append(error)
                continue
            self._record += Record(notes)
            return graph
        raise refusals[0]

    def _from_exporter(self, examples: Sequence[Example]) -> _GraphSource:
        if not examples:
            raise InvalidError("it needs a batch, as `example`")
        path = Path(tempfile.mkdtemp(), "graph.onnx")
        weakref.finalize(self, shutil.rmtree, path.parent, ignore_errors=True)
        with reporting("it fails", calls_model=True):
            with restored_afterwards(self._keras, self._model, eagerly=False):
                write_graph(self._keras, self._model, examples[0].x, path)
            return self._proved(self._exported(path), examples)

    def _first_that_trains_alike(self, examples: Sequence[Example]) -> _GraphSource:
        ways: dict[str, Callable[[Sequence[Example]], _GraphSource]] = {"its config": self._from_config}
        if self._keras.is_keras3:
            tracers = ["torch", "jax"] if self._keras.backend == "torch" else ["jax"]
            ways |= {f"a trace with {_TRACERS[each]}": functools.partial(self._traced, each) for each in tracers}
        # It alone can follow TensorFlow's own operations.
        if self._keras.backend == "tensorflow":
            ways["an ONNX exporter"] = self._from_exporter
        causes = []
        for name, way in ways.items():
            try:
                return way(examples)
            except (*REFUSALS, ResourceError) as error:
                # No exporter need be installed, so the lack of one is only another cause.
                if isinstance(error, ResourceError) and not isinstance(error.__cause__, ImportError):
                    raise
                causes.append(f"From {name}: {str(error).rstrip('. ')}.")
            if len(causes) == 1:  # What is wrong apart from the graph is refused in its own words.
                self._to_run(_NO_GRAPH, asks_origins=True)
        raise UnsupportedError(
            f"no graph trains as the model does. {' '.join(causes)} Change that part of the model; or export with "
            "graph=False, and resume in your own model."
        )

    def require_fresh_step(self) -> None:
        """Takes real steps, and so not for a model that is being fitted."""
        if hasattr(self, "_data"):
            require_fresh_step(self._keras, self._model, self._data)

    def run(self, history: Mapping[str, Any] | None = None) -> Run:
        self._synchronize()
        if self._resumed:
            run = self._resumed.run()
            return run._revised('{"no_graph": true}') if self._graph is _NO_GRAPH else run  # type: ignore[no-any-return]
        history = getattr(getattr(self._model, "history", None), "history", None) if history is None else history
        run = self._to_run(self._graph, history=to_json(history) or None)
        if self._graph.values:
            run = run.updated(dict(zip(self._names, map(self._keras.numbers, self._weights()))))
        return self._record.applied_to(run)


def export(model: Any, *, history: Mapping[str, Any] | None = None, **options: Any) -> Run:
    exporter = Exporter(model, **options)
    # Only a batch of the usual size finds the step that is compiled.
    if options.get("example") is not None:
        exporter.require_fresh_step()
    return exporter.run(history)
