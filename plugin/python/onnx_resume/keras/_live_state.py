"""Hands the variables of a live model and its optimizer to the library."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from onnx_resume._live_state import Tensors, to_json
from onnx_resume._native import InvalidError
from onnx_resume._run import Run
from onnx_resume.keras import _live_optimizer as live
from onnx_resume.keras._trace import Traced
from onnx_resume.keras._version import Keras, has_own

Layers = Sequence[tuple[str, Sequence[Any]]]


def run_from_state(
    keras: Keras,
    layers: Layers,
    trained: Sequence[Any],
    optimizer: Any,
    schedule_steps: int,
    extras: Mapping[str, Any],
    options: Mapping[str, Any],
    values: Sequence[Any] | None = None,
    traced: Traced | None = None,
) -> Run:
    """`values` stand in for the `distinct_weights`."""
    tensors = Tensors()
    names: dict[int, str] = {}
    taken: set[str] = set()
    indexed: list[tuple[int, Any]] = []
    listed, trained_ids = [], set(map(id, trained))
    for layer, weights in layers:
        entries = []
        for weight in (weight for weight in weights if id(weight) not in names):
            name = weight.path if keras.is_keras3 else weight.name
            while name in taken or len(name) < 3:
                name += "_"
            taken.add(name)
            names[id(weight)] = name
            indexed.append((tensors.add(values[len(indexed)]) if values else keras.add(tensors, weight), weight))
            decays = id(weight) not in trained_ids or live.decays(optimizer, weight)
            entries.append({"name": name, "tensor": indexed[-1][0], "decays": decays})
            if traced and id(weight) in trained_ids and weight.constraint is not None:
                entries[-1]["constraint"] = to_json(keras.module.constraints.serialize(weight.constraint))
        listed.append({"name": layer, "weights": entries})
    state = {
        "framework": "keras",
        "version": keras.module.__version__,
        "backend": keras.backend,
        "layers": listed,
        "optimizer_config": live.config_of(optimizer, keras.module, schedule_steps),
        "optimizers": live.state_of(optimizer, indexed, lambda variable: keras.add(tensors, variable), keras.is_keras3),
    }
    settings = {
        "param_names": [names[id(weight)].removesuffix(":0") for weight in trained],
        "fresh_optimizer": not live.has_stepped(optimizer),
    }
    if traced:
        state |= traced(tensors, [index for index, _ in indexed])
    return tensors.run(state | dict(extras), settings | dict(options))


def trained_weights(keras: Keras, model: Any) -> list[Any]:
    """In the optimizer's order."""
    optimizer, weights = model.optimizer, list(model.trainable_weights)
    core = live.innermost(optimizer)[0]
    if keras.is_keras3 and optimizer.built:
        known = list(optimizer._trainable_variables)
    elif getattr(core, "_index_dict", None):
        by_key = {core._var_key(weight): weight for weight in model.weights}
        known = [by_key.get(key) for key in sorted(core._index_dict, key=core._index_dict.get)]
    else:
        known = weights
    if not set(map(id, known)) <= set(map(id, weights)):
        raise InvalidError(
            "the optimizer has weights that are frozen now, or that the model lacks. Compile the model again, as "
            "Keras itself needs."
        )
    if getattr(model, "train_function", None) is not None:
        compiled = getattr(model, "_compiled_trainable_state", {})
        has_more = keras.is_keras3 and len(known) < len(weights) and not has_own(model, "train_step")
        if has_more or any(layer.trainable != was for layer, was in compiled.items() if hasattr(layer, "trainable")):
            raise InvalidError(
                "a layer was frozen or unfrozen after the model was compiled, and Keras keeps using the compiled "
                "step. Compile the model again."
            )
    return known


def weights_by_layer(model: Any) -> Layers:
    of_metrics = {id(variable) for metric in getattr(model, "metrics", ()) for variable in metric.variables}
    listed = [(layer.name, [*layer.trainable_weights, *layer.non_trainable_weights]) for layer in model.layers]
    listed.append(("model", model.weights))
    return [(name, [weight for weight in weights if id(weight) not in of_metrics]) for name, weights in listed]


def distinct_weights(layers: Layers) -> list[Any]:
    return list({id(weight): weight for _, weights in layers for weight in weights}.values())


def built_in_layers(model: Any) -> dict[str, Any]:
    """What shows of training in a model that has no config of its own."""
    layers = [each for each in model._flatten_layers() if live.is_stock(type(each)) and not hasattr(each, "layers")]
    return {
        "class_name": type(model).__name__,
        "layers": [{"class_name": type(layer).__name__, "config": to_json(layer.get_config())} for layer in layers],
    }
