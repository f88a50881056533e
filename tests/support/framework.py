"""Runs inside a framework's environment: one JSON request a line on standard input, one reply on standard output."""

import gc
import importlib
import json
import pickle
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from scenarios import BATCH, SCENARIOS, STEPS_AFTER, STEPS_BEFORE
from scenarios.base import STEPS_AFTER_LIVE

FRAMEWORK = sys.argv[1]
if FRAMEWORK == "keras2":
    import tensorflow as tf
    import tensorflow_addons as tfa

    keras = tf.keras
else:
    keras = importlib.import_module("tf_keras" if FRAMEWORK == "tf_keras" else "keras")
KERAS3 = FRAMEWORK in ("keras3", "jax", "torch")


def toolbox(legacy):
    """What a scenario builds from."""
    return SimpleNamespace(
        keras=keras,
        layers=keras.layers,
        losses=keras.losses,
        optimizers=keras.optimizers.legacy if legacy else keras.optimizers,
        schedules=keras.optimizers.schedules,
        addons=tfa.optimizers if FRAMEWORK == "keras2" else None,
        ops=keras.ops if KERAS3 else importlib.import_module("tensorflow"),
        keras3=KERAS3,
    )


def make_data(model, scenario, rows):
    random = np.random.default_rng(0)
    inputs = {}
    for tensor in model.inputs:
        shape = [rows, *(extent or 5 for extent in tuple(tensor.shape)[1:])]
        values = random.integers(0, 7, shape) if "int" in str(tensor.dtype) else random.normal(size=shape)
        inputs[tensor.name] = values.astype(getattr(tensor.dtype, "name", tensor.dtype))
    if scenario.edit_inputs:
        scenario.edit_inputs(inputs)
    return inputs, random


def nested_inputs(model, batch):
    if isinstance(getattr(model, "_inputs_struct", None) if KERAS3 else model.input, dict):
        return {tensor.name: batch[tensor.name] for tensor in model.inputs}
    values = [batch[tensor.name] for tensor in model.inputs]
    return values[0] if len(values) == 1 else values


def named_outputs(model, outputs):
    if isinstance(outputs, dict):
        return {f"y_{key}": outputs[key] for key in sorted(outputs)}
    if isinstance(outputs, (list, tuple)):
        return {f"y_{name}": output for name, output in zip(model.output_names, outputs, strict=True)}
    return {"y": outputs}


def nested_targets(outputs, names, batch):
    if isinstance(outputs, dict):
        return {key: batch[f"y_{key}"] for key in outputs}
    return [batch[name] for name in names] if len(names) > 1 else batch["y"]


def save(model, kind, folder, loss):
    """Returns the checkpoint's name, and the arguments that supply what its format lacks."""
    args = ["--keras-backend", FRAMEWORK] if FRAMEWORK in ("jax", "torch") else []
    if kind in ("h5", "keras", "savedmodel"):
        name = "checkpoint" if kind == "savedmodel" else f"checkpoint.{kind}"
        model.save(str(folder / name))
        return name, args
    if kind == "folder":
        model.save(folder / "checkpoint", zipped=False)
        return "checkpoint", args
    if kind.startswith("pickle"):
        (folder / "checkpoint.pkl").write_bytes(pickle.dumps(model, protocol=int(kind[-1])))
        return "checkpoint.pkl", args
    name = {"weights": "checkpoint.weights.h5", "prefix": "ckpt", "checkpoint": "."}[kind]
    if kind == "checkpoint":
        inner = [spec["optimizer"] for spec in getattr(model.optimizer, "optimizer_specs", [])]
        listed = {f"inner_{len(inner) - i}": optimizer for i, optimizer in enumerate(inner)}
        tf.train.Checkpoint(net=model, opt=model.optimizer, **listed).save(str(folder / "ckpt"))
    else:
        model.save_weights(str(folder / name))
    (folder / "model.json").write_text(model.to_json())
    (folder / "optimizer.json").write_text(json.dumps(keras.optimizers.serialize(model.optimizer), default=plain))
    return name, [
        *args,
        "--model-config",
        folder / "model.json",
        "--optimizer",
        folder / "optimizer.json",
        "--loss",
        loss,
    ]


def plain(value):
    return value.item() if isinstance(value, np.generic) else keras.optimizers.serialize(value)


def export_live(model, folder):
    import onnx_resume

    onnx_resume.export(model, folder / "cold.onnx", fresh_optimizer=True, prove=False)
    onnx_resume.export(model, folder / "run.onnx")
    return "run.onnx", []


def record(scenario, folder, legacy, live):
    steps_after = STEPS_AFTER_LIVE if live else STEPS_AFTER
    keras.backend.clear_session()
    keras.utils.set_random_seed(1)
    k = toolbox(legacy)
    model = scenario.model(k)
    loss = scenario.loss(k) if callable(scenario.loss) else scenario.loss
    optimizer = scenario.optimizer(k, model) if scenario.optimizer.__code__.co_argcount == 2 else scenario.optimizer(k)
    model.compile(optimizer, loss, loss_weights=scenario.loss_weights, jit_compile=FRAMEWORK == "jax")

    data, random = make_data(model, scenario, BATCH * (STEPS_BEFORE + steps_after))
    outputs = model(nested_inputs(model, data), training=False)
    named = named_outputs(model, outputs)
    data |= {name: scenario.targets(random, tuple(output.shape)) for name, output in named.items()}
    if scenario.edit_data:
        scenario.edit_data(data)

    def step(index):
        batch = {name: array[index * BATCH : (index + 1) * BATCH] for name, array in data.items()}
        model.reset_metrics()
        targets = nested_targets(outputs, named, batch)
        return model.train_on_batch(nested_inputs(model, batch), targets, return_dict=True)["loss"]

    for index in range(STEPS_BEFORE):
        step(index)
    kind = scenario.format or ("keras" if KERAS3 else "h5")
    checkpoint, args = export_live(model, folder) if live else save(model, kind, folder, loss)
    rest = {name: array[BATCH * STEPS_BEFORE :] for name, array in data.items()}
    predictions = named_outputs(model, model(nested_inputs(model, rest), training=False))
    as_array = keras.ops.convert_to_numpy if KERAS3 else np.asarray
    expected = {f"prediction/{name}": as_array(value) for name, value in predictions.items()}
    expected |= snapshot(model, "saved")
    expected["losses"] = [step(STEPS_BEFORE + index) for index in range(steps_after)]
    expected |= snapshot(model, "final")
    np.savez(folder / "data.npz", **rest)
    np.savez(folder / "expected.npz", **{name: np.asarray(value, "float64") for name, value in expected.items()})
    return {"checkpoint": checkpoint, "args": [*map(str, args), *scenario.args]}


def snapshot(model, moment):
    lists = {"weight": model.get_weights(), "state": [value.numpy() for value in hidden_state(model.optimizer)]}
    return {f"{moment}/{kind}/{i}": np.array(value) for kind in lists for i, value in enumerate(lists[kind])}


def hidden_state(optimizer):
    """Averages and loss scales, which never show in the loss."""
    found = [getattr(optimizer, name) for name in ("dynamic_scale", "loss_scale") if hasattr(optimizer, name)]
    for each in (optimizer, getattr(optimizer, "inner_optimizer", None)):
        found += getattr(each, "_model_variables_moving_average", []) or getattr(each, "_average_weights", [])
    return found


def trajectory(config, start, gradients):
    """Where the optimizer of a config takes a weight under the given gradients."""
    tensor = keras.ops.convert_to_tensor if KERAS3 else tf.constant
    optimizer = keras.optimizers.deserialize(config)
    if isinstance(optimizer, str):  # Its table lacks some of Keras's own classes.
        optimizer = keras.utils.deserialize_keras_object(config)
    weight = keras.Variable(np.float32(start)) if KERAS3 else tf.Variable(np.float32(start))
    for gradient in gradients:
        scaled = optimizer.scale_loss(tensor(gradient)) if KERAS3 else tensor(gradient)
        optimizer.apply_gradients([(scaled, weight)])
    return {"weight": weight.numpy().tolist()}


def serve():
    replies, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        request = json.loads(line)
        keras.mixed_precision.set_global_policy("float32")
        try:
            if "scenario" in request:
                reply = record(
                    SCENARIOS[request["scenario"]], Path(request["folder"]), request["legacy"], request["live"]
                )
            elif "call" in request:
                module, name = request["call"].rsplit(".", 1)
                function = getattr(importlib.import_module(f"support.{module}"), name)
                reply = {"result": function(toolbox(request["legacy"]), **request["arguments"])}
            else:
                reply = trajectory(**request)
        except Exception:
            reply = {"error": traceback.format_exc()[-1500:]}
        print(json.dumps(reply), file=replies, flush=True)
        gc.freeze()  # Or each clear_session() searches all that the framework has ever kept.


serve()
