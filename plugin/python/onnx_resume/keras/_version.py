"""What differs between Keras 3 on each backend and Keras 2."""

from __future__ import annotations

from collections.abc import Mapping
from importlib import import_module
from typing import Any

import numpy as np

from onnx_resume._frameworks import backend
from onnx_resume._live_state import Tensors, to_json
from onnx_resume._native import Array

_PACKAGES = ("keras.", "tf_keras.")


class Keras:
    """The Keras that a model comes from."""

    def __init__(self, model: Any) -> None:
        stock = next(kind for kind in type(model).__mro__ if kind.__module__.startswith(_PACKAGES))
        self.module: Any = import_module(stock.__module__.split(".")[0])
        self.is_keras3 = hasattr(self.module, "ops")
        self.backend = self.module.backend.backend()
        # Both have convert_to_tensor, cast and reshape; and flatten, map_structure and pack_sequence_as.
        self.ops = self.module.ops if self.is_keras3 else import_module("tensorflow")
        self.tree = self.module.tree if self.is_keras3 else self.ops.nest

    def variable(self, value: Array, name: str) -> Any:
        return (self.module if self.is_keras3 else self.ops).Variable(value, name=name)

    def sum(self, value: Any) -> Any:
        return (self.ops.sum if self.is_keras3 else self.ops.reduce_sum)(self.ops.cast(value, "float32"))

    def numbers(self, value: Any) -> Array:
        """A copy, with 16-bit floats widened."""
        value = self.ops.convert_to_tensor(value)
        array = np.array(self.ops.convert_to_numpy(value) if self.is_keras3 else value)
        return array.astype("float32") if "float16" in array.dtype.name else array

    def add(self, tensors: Tensors, variable: Any) -> int:
        value = variable.value if self.is_keras3 and hasattr(variable, "path") else variable
        if self.backend == "torch" and hasattr(value, "detach"):
            array = backend("torch").to_array(value)
        elif self.backend == "tensorflow" and hasattr(value, "numpy"):
            tensor = import_module("tensorflow").convert_to_tensor(value)
            can_borrow = "CPU" in tensor.device and tensor.dtype.name != "bfloat16"
            array = np.asarray(memoryview(tensor)) if can_borrow else tensor.numpy()
        else:
            array = np.asarray(value)
        return tensors.add(array, is_copy="cpu" not in str(getattr(value, "device", "cpu")).lower())

    def loss(self, loss: Any) -> Any:
        if isinstance(loss, Mapping):
            return {key: self.loss(each) for key, each in loss.items()}
        if isinstance(loss, (list, tuple)):
            return [self.loss(each) for each in loss]
        if not callable(loss):
            return to_json(loss, "loss")
        if hasattr(loss, "__name__"):
            return {"class_name": "function", "config": loss.__name__, "module": loss.__module__}
        kind = type(loss)
        return {"class_name": kind.__name__, "config": to_json(loss.get_config()), "module": kind.__module__}

    def compiled_loss(self, model: Any) -> Any:
        return getattr(model, "_compile_loss" if self.is_keras3 else "compiled_loss", None)

    def holds_state(self, value: Any) -> bool:
        """Whether it is a layer, a metric, a loss or an optimizer."""
        kinds = (self.module.layers.Layer, self.module.metrics.Metric, self.module.losses.Loss)
        return isinstance(value, kinds) or hasattr(type(value), "apply_gradients")


def has_own(model: Any, method: str) -> bool:
    """Whether the user has replaced one of Keras's methods, in a subclass or on the object."""
    found = getattr(model, method, None)
    return found is not None and not (getattr(found, "__module__", None) or "").startswith(_PACKAGES)


def is_compiled(model: Any) -> bool:
    """Whether its step goes through XLA."""
    return bool(getattr(model, "jit_compile", False)) and not model.run_eagerly and Keras(model).backend != "torch"


def settings_of(model: Any) -> list[Any]:
    """What a graph holds as constants, as far as the layers show it."""

    def shown(value: Any) -> Any:
        return value if isinstance(value, (str, int, float, type(None))) else id(value) if callable(value) else None

    settings: list[Any] = [[id(weight) for weight in model.trainable_weights], id(getattr(model, "loss", None))]
    for layer in model._flatten_layers():
        own = {key: shown(value) for key, value in vars(layer).items() if not key.startswith("_")}
        settings.append((id(layer), layer.trainable, None if hasattr(layer, "train_function") else own))
    return settings
