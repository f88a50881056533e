"""Proves that a run's step is a live model's."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnx_resume._failures import REFUSALS
from onnx_resume._links import Fit, Links
from onnx_resume._native import InvalidError, UnsupportedError
from onnx_resume._proof.patches import with_attributes
from onnx_resume._proof.record import Record
from onnx_resume._proof.source import Objective
from onnx_resume._proof.step import Wording, loss_accepts, prove_penalties, prove_resume, prove_step
from onnx_resume._run import Run
from onnx_resume.keras._example import WEIGHTS, Example, Feed
from onnx_resume.keras._restore import variables_restored
from onnx_resume.keras._source import Setup, source_of
from onnx_resume.keras._traced_feed import TracedFeed
from onnx_resume.keras._version import Keras, has_own

_EXPORT = Wording("the run's step is not the model's", "", UnsupportedError)
_RESUME = Wording(
    "the model does not train as the run does",
    "Give it the run's dropout rates, regularizers, frozen layers and momentum of batch normalization, which in Keras "
    "is 1 minus PyTorch's. If it needs real inputs, give `example`. To resume anyway, pass prove=False.",
)


def names_of_weights(run: Run) -> list[str]:
    """The run's name for each of the weights that it was gathered from."""
    origins = run.description["source"]["origins"]
    return [parameter["name"] for _, parameter in sorted(zip(origins, run.description["parameters"]))]


def _constraint_beyond(run: Run, weights: Sequence[Any], links: Links) -> str | None:
    """A trained weight of the model that has a constraint, where the run has none."""
    free = {each["name"] for each in run.description["parameters"] if "constraint" not in each} & set(run._trained)
    targets = sorted(target for name in free for target in links.targets_of[name])
    found = [weights[at] for at in targets if getattr(weights[at], "constraint", None) is not None]
    return getattr(found[0], "path", found[0].name) if found else None


def require_fresh_step(keras: Keras, model: Any, data: Any) -> None:
    """Keras 3 goes on with the step that it has compiled, whatever has changed in the layers since."""
    if not keras.is_keras3 or keras.backend == "torch" or model.train_function is None or model.run_eagerly:
        return
    variables = [*model.variables, *model.metrics_variables, *model.optimizer.variables]
    losses = []
    # JAX knows a traced function by its identity, so the new one is wrapped.
    for changes in ({}, {"train_function": None, "train_step": functools.partial(model.train_step)}):
        with with_attributes(model, changes), variables_restored(keras, variables):
            model.reset_metrics()
            losses.append(model.train_on_batch(*data, return_dict=True).get("loss", 0))
    if not np.isclose(losses[0], losses[1], rtol=1e-3, atol=1e-6, equal_nan=True):
        raise InvalidError(
            f"the step that Keras has compiled gives the loss {losses[0]:.6g}, and the layers as they are now give "
            f"{losses[1]:.6g}. Something has changed since the model was compiled. Compile it again"
            f"{', after jax.clear_caches()' * (keras.backend == 'jax')}."
        )


def prove_export(
    run: Run,
    keras: Keras,
    model: Any,
    weights: Sequence[Any],
    examples: Sequence[Example],
    loss: Any,
    traced: TracedFeed | None = None,
    *,
    holds_any_gradient: bool = False,
) -> tuple[Record, Any]:
    """`loss` is the argument of `export`. Also returns the first batch, as `train_on_batch` takes it."""
    links = Links.identity(names_of_weights(run))
    if name := _constraint_beyond(run, weights, links):
        raise UnsupportedError(f"{name} has a constraint, which the run lacks.")
    feed = traced or Feed(keras, model, run, examples[0] if examples else None)
    batches = list(map(feed.batch, examples)) or [feed.batch(None)]
    is_stock = not has_own(model, "train_step") and not has_own(model, "compute_loss")
    # With a step of the model's own, `loss` says what that computes. Otherwise it replaces the compiled loss.
    replaces = loss is not None and is_stock
    objective: Objective = "loss"
    if replaces and (isinstance(loss, str) or not keras.is_keras3 or keras.compiled_loss(model) is None):
        objective = "outputs"
    setup = Setup(
        keras,
        model,
        feed,
        weights,
        Fit(links),
        run._trained,
        loss=loss if replaces else None,
        holds_any_gradient=holds_any_gradient,
    )
    with source_of(setup) as source:
        which, has_targets = "the example" if examples else "made-up data", examples and examples[0].y is not None
        try:
            record = prove_step(run, source, batches, objective, _EXPORT, which)
        except REFUSALS:
            if has_targets or not is_stock or objective != "loss" or loss_accepts(run, source, batches[0]):
                raise
            record = prove_step(run, source, batches, "outputs", _EXPORT, which)
        # The terms of a traced loss are the model's own.
        if source.has_penalties and not traced:
            prove_penalties(run, source, batches[0], _EXPORT, is_resume=False)
    if record.shapes and not examples:
        raise InvalidError(
            f"on made-up data, only one shape of {min(record.shapes)} could be proved. Give a batch as `example`."
        )
    return record, (feed.x(batches[0]), feed.y(batches[0]), batches[0].get(WEIGHTS))


def prove_resumed_model(run: Run, model: Any, found: Fit, which: str, *, keeps_loss: bool, has_own_loss: bool) -> None:
    """For a compiled model that takes the run over, and need not have its weights yet."""
    assert found.batch is not None
    keras, batch = Keras(model), found.batch
    if name := _constraint_beyond(run, model.weights, found.links):
        raise InvalidError(
            f"{_RESUME.failed}: {name} has a constraint, and the run has none. Remove it, or pass prove=False."
        )
    is_stock = not has_own(model, "train_step") and not has_own(model, "compute_loss") and not has_own_loss
    is_traced = "traced" in run.description["source"]
    setup = Setup(
        keras,
        model,
        Feed(keras, model, run),
        model.weights,
        found,
        run._trained,
        run.state(),
        holds_any_gradient=is_traced,
    )
    with source_of(setup) as source:
        prove_resume(run, source, batch, which, ["outputs" if is_stock or not keeps_loss else "loss"], _RESUME)
        if keeps_loss and is_stock and run.targets:
            prove_penalties(run, source, batch, _RESUME, is_resume=True)
