"""Gathers a live model of Keras 3 or Keras 2."""

from __future__ import annotations

import json
import shutil
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnx_resume._gather import TABLE_STEPS, plain
from onnx_resume._native import Array, Error, PathLike
from onnx_resume._proof.record import SKIPPED
from onnx_resume._run import ORIGIN, Run
from onnx_resume.keras import _live_optimizer as live
from onnx_resume.keras._example import Example, examples_in
from onnx_resume.keras._flavor import Keras, is_compiled
from onnx_resume.keras._gathering import built_in_layers, distinct_weights, gathered, trained_weights, weights_by_layer
from onnx_resume.keras._graph import write_graph
from onnx_resume.keras._prover import names_of_weights, prove_export, require_fresh_step
from onnx_resume.keras._scratch import scratch
from onnx_resume.keras._updater import prove_optimizer


@dataclass(frozen=True)
class _Way:
    """Where the graph comes from."""

    config: Any
    options: Mapping[str, Any]
    # An exported graph is bound to the weights by their values, so these are the ones that it was exported with.
    values: Sequence[Array] | None = None


_NO_GRAPH = _Way(None, {"no_graph": True})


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
            raise Error("the model has no optimizer. Compile it first.")
        self._synchronize()
        self._origin = getattr(model.optimizer, ORIGIN, None)
        asks_more = loss is not None or options or not isinstance(graph, bool)
        if self._origin and not asks_more and self._origin.is_unchanged(model):
            self._way = _Way(None, {}) if graph else _NO_GRAPH
            return
        self._origin = None
        live.require_readable(model.optimizer)
        # The first call builds a model, and that must stay.
        examples = self._examples(example) if model.built else examples_in(self._keras, model, example)
        if examples and not model.built:
            model(self._keras.tree.map_structure(self._keras.ops.convert_to_tensor, examples[0].x))
        self._record = prove_optimizer(self._keras, model) if prove else SKIPPED
        if graph is True:
            self._way = self._first_that_trains_alike(examples)
        else:
            self._way = self._proved(self._exported(graph), examples) if graph else _NO_GRAPH

    def _synchronize(self) -> None:
        if self._keras.backend == "jax":
            self._model.jax_state_sync()

    def _examples(self, example: Any) -> list[Example]:
        if not isinstance(example, (list, tuple)):
            return examples_in(self._keras, self._model, example)
        with scratch(self._keras, self._model):
            return examples_in(self._keras, self._model, example)

    def _weights(self) -> list[Any]:
        return distinct_weights(weights_by_layer(self._model))

    def _exported(self, path: PathLike) -> _Way:
        return _Way(built_in_layers(self._model), {"graph": path}, list(map(self._keras.numbers, self._weights())))

    def _gathered(self, way: _Way, **extras: Any) -> Run:
        keras, model = self._keras, self._model
        extras |= {
            "model_config": way.config,
            "loss": keras.loss(model.loss if self._loss is None else self._loss),
            "loss_weights": plain(getattr(keras.compiled_loss(model), "_user_loss_weights", None)),
            "jit_compile": is_compiled(model),
        }
        layers, trained = weights_by_layer(model), trained_weights(keras, model)
        # A trial needs no long table.
        steps = 0 if "asks_origins" in extras else self._schedule_steps
        return gathered(
            keras, layers, trained, model.optimizer, steps, extras, {**self._options, **way.options}, way.values
        )

    def _proved(self, way: _Way, examples: Sequence[Example]) -> _Way:
        run = self._gathered(way, asks_origins=True)
        self._names = names_of_weights(run)
        if self._prove:
            record, self._data = prove_export(run, self._keras, self._model, self._weights(), examples, self._loss)
            self._record = record + self._record
        return way

    def _first_that_trains_alike(self, examples: Sequence[Example]) -> _Way:
        causes = []
        try:
            return self._proved(_Way(json.loads(self._model.to_json()), {}), examples)
        except (ValueError, TypeError, NotImplementedError) as error:
            causes.append(f"From its config: {error}".rstrip(". "))
        # What is wrong apart from the graph is refused in its own words.
        self._gathered(_NO_GRAPH, asks_origins=True)
        try:
            if not examples:
                raise Error("it needs a batch, as `example`")
            path = Path(tempfile.mkdtemp(), "graph.onnx")
            weakref.finalize(self, shutil.rmtree, path.parent, ignore_errors=True)
            with scratch(self._keras, self._model, eagerly=False):
                write_graph(self._keras, self._model, examples[0].x, path)
            return self._proved(self._exported(path), examples)
        except Exception as error:  # An exporter fails in any way it likes.
            causes.append(f"From an ONNX exporter: {error}".rstrip(". "))
        raise Error(
            f"no graph trains as the model does. {'. '.join(causes)}. Change that part of the model; or export with "
            "graph=False, and go on in a model of your own."
        )

    def require_fresh_step(self) -> None:
        """Takes real steps, and so not for a model that is being fitted."""
        if hasattr(self, "_data"):
            require_fresh_step(self._keras, self._model, self._data)

    def run(self, history: Mapping[str, Any] | None = None) -> Run:
        self._synchronize()
        if self._origin:
            run = self._origin.run()
            return run._revised('{"no_graph": true}') if self._way is _NO_GRAPH else run  # type: ignore[no-any-return]
        history = getattr(getattr(self._model, "history", None), "history", None) if history is None else history
        run = self._gathered(self._way, source={"history": json.dumps(plain(history))} if history else {})
        if self._way.values:
            run = run.updated(dict(zip(self._names, map(self._keras.numbers, self._weights()))))
        return self._record.applied_to(run)


def gather(model: Any, *, history: Mapping[str, Any] | None = None, **options: Any) -> Run:
    exporter = Exporter(model, **options)
    # Only a batch of the usual size finds the step that is compiled.
    if options.get("example") is not None:
        exporter.require_fresh_step()
    return exporter.run(history)
