"""From a run to a compiled Keras 3 model."""

from __future__ import annotations

import contextlib
import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np

from onnx_resume._interpreter.library import NUMPY
from onnx_resume._links import Fit, Links, fit
from onnx_resume._native import Array, InvalidError, UnsupportedError, widened
from onnx_resume._run import RESUMED_RUN, Run
from onnx_resume.keras._prove_step import prove_resumed_model
from onnx_resume.keras._restore import restored_afterwards
from onnx_resume.keras._resumed_run import ResumedRun, slot_owners
from onnx_resume.keras._version import Keras, has_own


def _fit(run: Run, model: Any, mapping: Mapping[str, str] | None, example: Any) -> Fit:
    variables, before, flavor = model.weights, model.get_weights(), Keras(model)
    if not variables:
        raise InvalidError("the model has no weights yet. Build it, or call it once.")

    def predict(values: dict[int, Array], inputs: list[Array]) -> list[Array]:
        model.set_weights([values.get(target, old) for target, old in enumerate(before)])
        structure = getattr(model, "_inputs_struct", inputs if len(inputs) > 1 else inputs[0])
        output = model(keras.tree.pack_sequence_as(structure, inputs), training=False)
        return list(map(flavor.numbers, keras.tree.flatten(output)))

    listed = [{"name": each.path, "shape": tuple(each.shape), "trainable": each.trainable} for each in variables]
    try:
        return fit(run, "keras", listed, mapping, example, predict)
    finally:
        model.set_weights(before)


def _optimizer_for(run: Run, model: Any, links: Links) -> tuple[Any, Any, list[tuple[str, Array]]]:
    """The optimizer, the run's loss, and for each variable its name in the run and its value."""
    rules = {
        name: group["rule"]["kind"]
        for each in run.description["optimizers"]
        for group in each["groups"]
        for name in group["parameters"]
    }
    position = {id(variable): target for target, variable in enumerate(model.weights)}
    terms = [links.terms[position[id(variable)]] for variable in model.trainable_variables]
    trainable = {position[id(variable)] for variable in model.trainable_variables}
    if frozen := [name for name in rules if not trainable.issuperset(links.targets_of[name])]:
        raise InvalidError(f"the run trains {min(frozen)}, which is frozen in the model. Make it trainable.")
    tables = {id(layer.weights[0]) for layer in model._flatten_layers() if isinstance(layer, keras.layers.Embedding)}
    if hasattr(model, "continue_with"):
        tables = {id(each) for name, each in model._graph.variables.items() if name in model._graph.forward.tables}
    listed = [
        {"parameter": each[0]["parameter"], "path": variable.path, "looked_up": id(variable) in tables}
        for variable, each in zip(model.trainable_variables, terms)
    ]
    stock = links.one_to_one and not (links.moves and {"adafactor", "muon"} & set(rules.values()))
    answer, values = run._ask_with_tensors(
        "keras_optimizer",
        weights=listed,
        backend=keras.backend.backend(),
        stock=stock,
    )
    config = answer["optimizer"]
    if "outline" in config["config"] and (links.moves or not links.one_to_one):
        config["config"]["links"] = json.dumps([{"target": target, "terms": each} for target, each in enumerate(terms)])
        saved = run.state()
        values += [(name, saved[name]) for name in links.shadows]
    return (
        keras.saving.deserialize_keras_object(config),
        answer["objective"],
        [(name, widened(value)) for name, value in values],
    )


def _fill_optimizer(run: Run, model: Any, links: Links, optimizer: Any, values: list[tuple[str, Array]]) -> None:
    optimizer.build(model.trainable_variables)
    owners = slot_owners(run, optimizer)
    for variable, (name, value) in zip(optimizer.variables, values):
        if name in owners:
            (value,) = links.slot_there(owners[name]["name"], value, owners[name]["shape"]).values()
        variable.assign(
            np.array(value) if name or value.shape == tuple(variable.shape) else keras.ops.zeros_like(variable)
        )


def _from_config(run: Run) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "model.keras"))
        run._ask("import", to="keras", path=path, version=keras.__version__, backend=keras.backend.backend())
        return keras.models.load_model(path)


def _from_graph(run: Run) -> Any:
    from onnx_resume.keras._graph_model import GraphModel  # It needs Keras 3.

    model = GraphModel(run)
    optimizer, _, values = _optimizer_for(run, model, model.links)
    _fill_optimizer(run, model, model.links, optimizer, values)
    model.compile(optimizer, auto_scale_loss=False)
    model.continue_with([name for name, _ in values])
    return model


def _fill(run: Run, model: Any, mapping: Mapping[str, str] | None, example: Any, loss: Any, prove: bool) -> None:
    found = _fit(run, model, mapping, example)
    links = found.links
    optimizer, objective, values = _optimizer_for(run, model, links)
    # The model's own loss stands in if the proof compares it with the run's, or if the run has none to differ from.
    may_stand_in = loss is None and not objective and bool(not run.outputs or (prove and found.batch))
    has_own_loss = may_stand_in and (getattr(model, "loss", None) is not None or has_own(model, "compute_loss"))
    if has_own_loss:
        weights = getattr(Keras(model).compiled_loss(model), "_user_loss_weights", None)
        objective = {"loss": getattr(model, "loss", None), "loss_weights": weights}
    elif loss is not None:
        objective = {"loss": loss}
    elif objective:
        objective = keras.saving.deserialize_keras_object(objective)
    else:
        raise UnsupportedError("Keras has nothing like the run's loss, or the run has none. Pass one as `loss`.")
    _fill_optimizer(run, model, links, optimizer, values)
    if prove and found.batch:
        with restored_afterwards(Keras(model), model):
            model.compile(optimizer, **objective, auto_scale_loss=False)
            prove_resumed_model(
                run,
                model,
                found,
                "made-up data" if example is None else "the example",
                keeps_loss=loss is None,
                has_own_loss=has_own_loss,
            )
    model.compile(optimizer, **objective, auto_scale_loss=False)
    for target, value in links.there(NUMPY, run.state()).items():
        model.weights[target].assign(np.array(value))
    setattr(optimizer, RESUMED_RUN, ResumedRun(run, model, links, [name for name, _ in values]))


def resume(run: Run, model: Any, mapping: Mapping[str, str] | None, example: Any, loss: Any, prove: bool) -> Any:
    if not hasattr(keras, "ops"):
        raise UnsupportedError(
            f"to_keras needs Keras 3, and this is Keras {keras.__version__}. Upgrade it, or resume with run.trainer()."
        )
    if model is None:
        if mapping or loss is not None or example is not None:
            raise InvalidError("`mapping`, `example` and `loss` go with your own model.")
        # Keras 3 cannot build every config of Keras 2.
        with contextlib.suppress(UnsupportedError):
            model = _from_config(run) if run.description["has_keras_config"] else None
        model = _from_graph(run) if model is None else model
    else:
        _fill(run, model, mapping, example, loss, prove)
    if run.history:
        model.history = keras.callbacks.History()
        model.history.history = run.history
        model.history.epoch = list(range(max(map(len, run.history.values()))))
    return model
