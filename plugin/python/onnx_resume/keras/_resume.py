"""From a run to a compiled Keras 3 model."""

from __future__ import annotations

import functools
import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np

from onnx_resume._gather import plain
from onnx_resume._links import Links, fit
from onnx_resume._native import Array, Error, widened
from onnx_resume._program import NUMPY
from onnx_resume._run import ORIGIN, Run
from onnx_resume.keras._live_optimizer import is_stock


def _numbers(variable: Any) -> Array:
    array = np.asarray(keras.ops.convert_to_numpy(variable))
    return array.astype("float32") if array.dtype.kind == "V" else array


def built_in_layers(model: Any) -> dict[str, Any]:
    """What shows of training in a model that has no config of its own."""
    layers = [layer for layer in model._flatten_layers() if is_stock(type(layer)) and not hasattr(layer, "layers")]
    return {
        "class_name": type(model).__name__,
        "layers": [{"class_name": type(layer).__name__, "config": plain(layer.get_config())} for layer in layers],
    }


def _find_links(run: Run, model: Any, mapping: Mapping[str, str] | None, example: Any) -> Links:
    variables, before = model.weights, model.get_weights()
    if not variables:
        raise Error("the model has no weights yet. Build it, or call it once.")

    def predict(values: dict[int, Array], inputs: list[Array], training: bool = False) -> list[Array]:
        model.set_weights([values.get(target, old) for target, old in enumerate(before)])
        structure = getattr(model, "_inputs_struct", inputs if len(inputs) > 1 else inputs[0])
        return [
            _numbers(output)
            for output in keras.tree.flatten(model(keras.tree.pack_sequence_as(structure, inputs), training=training))
        ]

    try:
        return fit(
            run,
            "keras",
            [{"name": each.path, "shape": tuple(each.shape), "trainable": each.trainable} for each in variables],
            mapping,
            example,
            predict,
            functools.partial(predict, training=True),
        ).links
    finally:
        model.set_weights(before)


def _optimizer_for(run: Run, model: Any, links: Links, *, keeps_loss: bool) -> tuple[Any, Any, list[tuple[str, Array]]]:
    """The optimizer, the run's loss, and for each variable its name in the run and its value."""
    rules = {
        name: group["rule"]["kind"]
        for each in run.description["optimizers"]
        for group in each["groups"]
        for name in group["parameters"]
    }
    position = {id(variable): target for target, variable in enumerate(model.weights)}
    terms = [links.terms[position[id(variable)]] for variable in model.trainable_variables]
    if frozen := set(rules) - {term["parameter"] for each in terms for term in each}:
        raise Error(f"the run trains {min(frozen)}, which is frozen in the model. Make it trainable.")
    tables = {id(layer.weights[0]) for layer in model._flatten_layers() if isinstance(layer, keras.layers.Embedding)}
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
        layers=built_in_layers(model)["layers"] if keeps_loss and run.outputs else None,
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


def _fill(run: Run, model: Any, mapping: Mapping[str, str] | None, example: Any, loss: Any) -> None:
    links = _find_links(run, model, mapping, example)
    optimizer, objective, values = _optimizer_for(run, model, links, keeps_loss=loss is None)
    if loss is not None or not objective:
        # The model's own loss stands in only where the run has none that it could differ from.
        objective = {"loss": loss or (None if run.outputs else getattr(model, "loss", None))}
        if objective["loss"] is None:
            raise Error("Keras has nothing like the run's loss, or the run has none. Pass one as `loss`.")
    else:
        objective = keras.saving.deserialize_keras_object(objective)
    optimizer.build(model.trainable_variables)
    # Our optimizer keeps the run's layout. In a stock one, each slot follows its weight.
    owners = (
        {}
        if hasattr(optimizer, "_program")
        else {slot: each for each in run.description["parameters"] for slot in each["slots"].values()}
    )
    for variable, (name, value) in zip(optimizer.variables, values):
        if name in owners:
            (value,) = links.slot_there(owners[name]["name"], value, owners[name]["shape"]).values()
        variable.assign(
            np.array(value) if name or value.shape == tuple(variable.shape) else keras.ops.zeros_like(variable)
        )
    model.compile(optimizer, **objective, auto_scale_loss=False)
    for target, value in links.there(NUMPY, run.state()).items():
        model.weights[target].assign(np.array(value))

    def to_run() -> Run:
        state = {name: _numbers(variable) for variable, (name, _) in zip(optimizer.variables, values) if name}
        for name in set(owners) & set(state):
            weight = owners[name]["name"]
            state[name] = links.slot_back(weight, {links.targets_of[weight][0]: state[name]}, state[name].ndim > 0)
        # A stock Nadam has one product for all weights, and a stock optimizer counts nothing but its own updates.
        products = [name for name in owners if name.endswith("/momentum_product")]
        state |= dict.fromkeys(products, next((state[name] for name in products if name in state), np.ones(())))
        first = run.description["optimizers"][0]
        state.setdefault("step", run.step + state[f"{first['name']}/count"] - first["count"])
        return run.updated(
            state | links.weights(NUMPY, {target: _numbers(model.weights[target]) for target in links.terms}, state)
        )

    setattr(optimizer, ORIGIN, to_run)


def resume(run: Run, model: Any, mapping: Mapping[str, str] | None, example: Any, loss: Any) -> Any:
    if not hasattr(keras, "ops"):
        raise Error(
            f"to_keras needs Keras 3, and this is Keras {keras.__version__}. Upgrade it, or go on with run.trainer()."
        )
    if model is None:
        if mapping or loss is not None:
            raise Error("`mapping` and `loss` go with a model of your own.")
        with tempfile.TemporaryDirectory() as folder:
            path = str(Path(folder, "model.keras"))
            run._ask("import", to="keras", path=path, version=keras.__version__, backend=keras.backend.backend())
            model = keras.models.load_model(path)
    else:
        _fill(run, model, mapping, example, loss)
    if run.history:
        model.history = keras.callbacks.History()
        model.history.history = run.history
        model.history.epoch = list(range(max(map(len, run.history.values()))))
    return model
