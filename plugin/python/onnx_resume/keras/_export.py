"""Gathers a live model of Keras 3 or Keras 2."""

from __future__ import annotations

import json
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from onnx_resume._gather import TABLE_STEPS, Tensors, plain, prove, tabulated
from onnx_resume._native import Array, Error, PathLike
from onnx_resume._run import ORIGIN, Run
from onnx_resume.keras import _live_optimizer as live
from onnx_resume.keras._resume import built_in_layers


class _Keras:
    """The Keras that a model comes from."""

    def __init__(self, model: Any) -> None:
        package = next(
            kind.__module__.split(".")[0]
            for kind in type(model).__mro__
            if kind.__module__.startswith(("keras.", "tf_keras."))
        )
        self.module: Any = import_module(package)
        self.third = hasattr(self.module, "ops")
        self.backend = self.module.backend.backend()

    def variable(self, value: Array, name: str) -> Any:
        return (
            self.module.Variable(value, name=name)
            if self.third
            else import_module("tensorflow").Variable(value, name=name)
        )

    def add(self, tensors: Tensors, variable: Any) -> int:
        value = variable.value if self.third and hasattr(variable, "path") else variable
        if self.backend == "torch" and hasattr(value, "detach"):
            array = import_module("onnx_resume.torch._tensors").to_array(value)
        elif self.backend == "tensorflow" and hasattr(value, "numpy"):
            tensor = import_module("tensorflow").convert_to_tensor(value)
            array = (
                np.asarray(memoryview(tensor))
                if "CPU" in tensor.device and tensor.dtype.name != "bfloat16"
                else tensor.numpy()
            )
        else:
            array = np.asarray(value)
        return tensors.add(array, is_copy="cpu" not in str(getattr(value, "device", "cpu")).lower())

    def loss(self, loss: Any) -> Any:
        if isinstance(loss, (list, tuple, Mapping)):
            return (
                {key: self.loss(each) for key, each in loss.items()}
                if isinstance(loss, Mapping)
                else [self.loss(each) for each in loss]
            )
        if loss is None or isinstance(loss, str):
            return loss
        if hasattr(loss, "__name__"):
            return {"class_name": "function", "config": loss.__name__, "module": loss.__module__}
        return {"class_name": type(loss).__name__, "config": plain(loss.get_config()), "module": type(loss).__module__}


def _gather(
    keras: _Keras,
    layers: Sequence[tuple[str, Sequence[Any]]],
    trained: Sequence[Any],
    optimizer: Any,
    steps: int,
    extras: Mapping[str, Any],
    options: Mapping[str, Any],
) -> Run:
    tensors = Tensors()
    names: dict[int, str] = {}
    taken: set[str] = set()
    indexed, listed, core = [], [], live.innermost(optimizer)
    trained_ids = set(map(id, trained))
    decays = (
        core[0]._use_weight_decay
        if len(core) == 1
        and hasattr(core[0], "_use_weight_decay")
        and getattr(core[0], "weight_decay", None)
        and hasattr(core[0], "ema_momentum")
        else None
    )
    for layer, weights in layers:
        entries = []
        for weight in (weight for weight in weights if id(weight) not in names):
            name = weight.path if keras.third else weight.name
            while name in taken or len(name) < 3:
                name += "_"
            taken.add(name)
            names[id(weight)] = name
            indexed.append((keras.add(tensors, weight), weight))
            entries.append(
                {
                    "name": name,
                    "tensor": indexed[-1][0],
                    "decays": not decays or id(weight) not in trained_ids or bool(decays(weight)),
                }
            )
        listed.append({"name": layer, "weights": entries})
    state = {
        "framework": "keras",
        "version": keras.module.__version__,
        "backend": keras.backend,
        "layers": listed,
        "optimizer_config": live.config_of(optimizer, keras.module, steps),
        "optimizers": live.state_of(optimizer, indexed, lambda variable: keras.add(tensors, variable), keras.third),
    }
    settings = {
        "param_names": [names[id(weight)].removesuffix(":0") for weight in trained],
        "fresh_optimizer": not live.has_stepped(optimizer),
    }
    return tensors.run(state | dict(extras), settings | dict(options))


def _prove(keras: _Keras, optimizer: Any) -> None:
    if type(optimizer).__module__.startswith("onnx_resume."):
        return
    twin, random = live.twin_of(optimizer, keras.module), np.random.default_rng(0)
    weights = [
        keras.variable(random.normal(size=shape).astype("float32"), f"trial_{i}")
        for i, shape in enumerate([(3, 3), (3,)])
    ]
    as_tensor = keras.module.ops.convert_to_tensor if keras.third else import_module("tensorflow").constant

    def step(gradients: list[Array]) -> list[Array]:
        twin.apply_gradients(list(zip(map(as_tensor, gradients), weights)))
        return [np.array(weight.numpy()) for weight in weights]

    step([np.full(tuple(weight.shape), 1e-7, "float32") for weight in weights])
    run = _gather(
        keras, [("trial", weights)], weights, twin, 0, {}, {"no_graph": True, "fresh_optimizer": False}
    ).updated({})
    prove(type(optimizer).__name__, run, [parameter["name"] for parameter in run.description["parameters"]], step)


def _trained(keras: _Keras, model: Any) -> list[Any]:
    """In the optimizer's order."""
    optimizer, weights = model.optimizer, list(model.trainable_weights)
    core = live.innermost(optimizer)[0]
    if keras.third and optimizer.built:
        known = list(optimizer._trainable_variables)
    elif getattr(core, "_index_dict", None):
        by_key = {core._var_key(weight): weight for weight in model.weights}
        known = [by_key.get(key) for key in sorted(core._index_dict, key=core._index_dict.get)]
    else:
        return weights
    if not set(map(id, known)) <= set(map(id, weights)):
        raise Error(
            "the optimizer has weights that are frozen now, or that the model lacks. Compile the model again, as "
            "Keras itself needs."
        )
    return known


def _layers(model: Any) -> list[tuple[str, list[Any]]]:
    of_metrics = {id(variable) for metric in model.metrics for variable in metric.variables}
    listed = [(layer.name, [*layer.trainable_weights, *layer.non_trainable_weights]) for layer in model.layers] + [
        ("model", model.weights)
    ]
    return [(name, [weight for weight in weights if id(weight) not in of_metrics]) for name, weights in listed]


def _write_graph(keras: _Keras, model: Any, example: Any, path: Path) -> None:
    if example is None:
        raise Error("its exporter needs a batch of inputs, as `example`.")
    model(keras.module.tree.map_structure(keras.module.ops.convert_to_tensor, example) if keras.third else example)
    if model.losses:
        raise Error("the model adds to its loss, and an exporter leaves that out.")
    if keras.third:
        signature = keras.module.tree.map_structure(
            lambda x: keras.module.InputSpec(shape=(None, *x.shape[1:]), dtype=np.asarray(x).dtype.name), example
        )
        model.export(str(path), format="onnx", input_signature=[signature], verbose=False)
    else:
        tf = import_module("tensorflow")

        def spec(x: Any, name: str | None = None) -> Any:
            # With a known length of tokens, the exporter would fold their position embeddings away.
            are_tokens = len(x.shape) == 2 and tf.as_dtype(x.dtype).is_integer
            return tf.TensorSpec((None, None) if are_tokens else (None, *x.shape[1:]), x.dtype, name)

        signature = (
            {name: spec(x, name) for name, x in example.items()}
            if isinstance(example, Mapping)
            else tf.nest.map_structure(spec, example)
        )
        import_module("tf2onnx").convert.from_function(
            tf.function(model),
            [signature],
            17,
            output_path=str(path),
        )


def gather(
    model: Any,
    *,
    example: Any = None,
    loss: Any = None,
    graph: bool | PathLike = True,
    history: Mapping[str, Any] | None = None,
    schedule_steps: int = TABLE_STEPS,
    **options: Any,
) -> Run:
    keras, optimizer = _Keras(model), getattr(model, "optimizer", None)
    if optimizer is None:
        raise Error("the model has no optimizer. Compile it first.")
    if keras.backend == "jax":
        model.jax_state_sync()
    if hasattr(optimizer, ORIGIN):
        return getattr(optimizer, ORIGIN)()  # type: ignore[no-any-return]
    for each in live.innermost(optimizer):
        _prove(keras, each)
    compiled = model._compile_loss if keras.third else model.compiled_loss
    history = getattr(getattr(model, "history", None), "history", None) if history is None else history
    extras = {
        "loss": keras.loss(model.loss if loss is None else loss),
        "loss_weights": plain(getattr(compiled, "_user_loss_weights", None)),
        "source": {"history": json.dumps(plain(history))} if history else {},
        "assumptions": [tabulated(schedule_steps)]
        if any(map(live.has_custom_schedule, live.innermost(optimizer)))
        else [],
    }

    def attempt(config: Any, **how: Any) -> Run:
        return _gather(
            keras,
            _layers(model),
            _trained(keras, model),
            optimizer,
            schedule_steps,
            extras | {"model_config": config},
            options | how,
        )

    if graph is not True:
        return attempt(built_in_layers(model), graph=graph) if graph else attempt(None, no_graph=True)
    own_step = any(
        not getattr(type(model), name).__module__.startswith(("keras.", "tf_keras."))
        for name in ("train_step", "compute_loss")
        if hasattr(model, name)
    )
    causes = (
        ["its train_step or compute_loss is its own. If it only computes a stock loss, pass that as `loss`."]
        if own_step and loss is None
        else []
    )
    if not causes:
        try:
            return attempt(json.loads(model.to_json()))
        except (ValueError, TypeError, NotImplementedError) as error:
            causes.append(f"From its config: {error}")
        try:
            with tempfile.TemporaryDirectory() as folder:
                _write_graph(keras, model, example, path := Path(folder, "graph.onnx"))
                return attempt(built_in_layers(model), graph=path)
        except Exception as error:  # An exporter fails in any way it likes.
            causes.append(f"From an ONNX exporter: {error}")
    run = attempt(None, no_graph=True)
    warnings.warn(
        "The run has the weights and the optimizer, but no graph; pass graph=False to say that this will do. "
        f"{' '.join(causes)}",
        stacklevel=3,
    )
    return run
