"""A run's graph and loss as a Keras model."""

from __future__ import annotations

import base64
import functools
import re
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from onnx_resume._frameworks import backend
from onnx_resume._interpreter.forward import Evaluation, Forward
from onnx_resume._interpreter.library import Library
from onnx_resume._links import Links
from onnx_resume._native import Array, InvalidError, bfloat16
from onnx_resume._run import RESUMED_RUN, Run, from_parts
from onnx_resume.keras._example import WEIGHTS
from onnx_resume.keras._resumed_run import ResumedRun


def _as_text(array: Array) -> str:
    return base64.b64encode(zlib.compress(array.tobytes())).decode()


def _outline_of(run: Run) -> list[dict[str, Any]]:
    """The run's parts. Its weights and optimizer state are variables, so here they are zeros and take no room."""
    names = [name for each in run.description["parameters"] for name in (each["name"], *each["slots"].values())]
    state = run.state()
    parts = run.updated({name: np.zeros_like(state[name]) for name in names})._ask_with_tensors("parts")[1]
    return [
        {"dtype": "bfloat16" if array.dtype == bfloat16() else array.dtype.name, "shape": list(array.shape)}
        | ({} if name in set(names) else {"bytes": _as_text(array)})
        for name, array in parts
    ]


def _run_of(outline: Sequence[Mapping[str, Any]]) -> Run:
    def array(part: Mapping[str, Any]) -> Array:
        dtype = bfloat16() if part["dtype"] == "bfloat16" else np.dtype(part["dtype"])
        if "bytes" not in part:
            return np.zeros(part["shape"], dtype)
        size = int(np.prod(part["shape"])) * dtype.itemsize
        return np.frombuffer(zlib.decompressobj().decompress(base64.b64decode(part["bytes"]), size), dtype).reshape(
            part["shape"]
        )

    return from_parts(list(map(array, outline)))


class _Graph:
    """Keras does not look into this for variables to track."""

    def __init__(self, run: Run) -> None:
        self.run, self.forward = run, Forward(run)
        self.variables: dict[str, Any] = {}
        # The run's names of the optimizer's variables.
        self.optimizer_names: list[str] = []
        # What the last call in training has left for its loss.
        self.last: dict[str, Any] | None = None

    @functools.cached_property
    def evaluation(self) -> Evaluation:
        return Evaluation(self.run)


@keras.saving.register_keras_serializable("onnx_resume")
class GraphModel(keras.Model):  # type: ignore[misc]
    """Computes a run's graph, and has its loss as `compute_loss`. Its variables have the run's names."""

    def __init__(self, run: Run, name: str = "resumed") -> None:
        super().__init__(name=name, dtype="float32", autocast=False)
        self._graph = graph = _Graph(run)
        graph.forward.require_operators("Keras", "Pass your own model to to_keras.")
        state, trained = run.state(), set(run._trained)
        # Dropout's masks follow from the step.
        step = [{"name": "step", "dtype": "int64"}] if "step" in graph.forward.read else []
        for entry in (*run.description["parameters"], *step):
            name, dtype = entry["name"], entry["dtype"]
            dtype = dtype.replace("64", "32") if keras.backend.backend() == "jax" else dtype
            variable = self.add_weight(
                state[name].shape,
                "zeros",
                dtype=dtype,
                trainable=name in trained,
                autocast=False,
                name=re.sub("[/.]", "-", name),  # Keras forbids the one, and PyTorch the other.
            )
            variable.assign(np.array(state[name]))
            graph.variables[name] = variable
        # XLA would drop TensorFlow's assertions, and PyTorch's compiler cannot follow the interpreter.
        self.supports_jit = keras.backend.backend() == "jax"
        self.built = True

    @property
    def links(self) -> Links:
        names = {id(variable): name for name, variable in self._graph.variables.items()}
        return Links(
            [
                link
                for link in Links.identity([names[id(each)] for each in self.weights]).as_json
                if link["terms"][0]["parameter"] != "step"
            ]
        )

    def continue_with(self, optimizer_names: Sequence[str]) -> None:
        self._graph.optimizer_names = list(optimizer_names)
        setattr(self.optimizer, RESUMED_RUN, ResumedRun(self._graph.run, self, self.links, optimizer_names))

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, "run": _outline_of(self._graph.run)}

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> GraphModel:
        return cls(_run_of(config["run"]), config["name"])

    def get_compile_config(self) -> Any:
        config = super().get_compile_config()
        resumed = getattr(self.optimizer, RESUMED_RUN, None) if config else None
        return config | {"run_names": self._graph.optimizer_names} if resumed and resumed.is_unchanged(self) else config

    def compile_from_config(self, config: Mapping[str, Any]) -> None:
        super().compile_from_config({key: value for key, value in config.items() if key != "run_names"})
        if "run_names" in config:
            self.continue_with(config["run_names"])

    @property
    def _library(self) -> Library:
        module, weight = backend(keras.backend.backend()), next(iter(self._graph.variables.values())).value
        return module.library_on(weight.device) if keras.backend.backend() == "torch" else module.LIBRARY  # type: ignore[no-any-return]

    def _arrays(self, names: Sequence[str], given: Any, prefix: str = "") -> dict[str, Any]:
        if isinstance(given, Mapping) and all(name in given or name.removeprefix(prefix) in given for name in names):
            given = [given[name if name in given else name.removeprefix(prefix)] for name in names]
        return self._graph.forward.as_inputs(self._library, names, [] if given is None else keras.tree.flatten(given))

    def _known(self, x: Any) -> dict[str, Any]:
        graph, xp = self._graph, self._library
        types = {each["name"]: each["dtype"] for each in graph.run.description["parameters"]} | {"step": "int64"}
        with xp.wide_types():
            own = {
                name: xp.cast(keras.ops.convert_to_tensor(each), types[name]) for name, each in graph.variables.items()
            }
            # PyTorch's autograd may have saved the old values, which are about to be overwritten.
            own |= {name: own[name] * 1 for name in (*graph.forward.statistics, "step") if name in own}
        return graph.forward.settings | own | self._arrays(graph.forward.inputs, x)

    def call(self, x: Any, training: bool = False) -> Any:
        graph, forward, known = self._graph, self._graph.forward, self._known(x)
        results, checks = (
            (forward.predictions, forward.model_checks) if training else (forward.outputs, forward.inference_checks)
        )
        more = [*forward.statistics.values(), *forward.kept_for_loss] if training else []
        values = forward.compute(self._library, known, [*checks, *results, *more])
        forward.require(self._library, values, checks)
        graph.last = known | {name: values[name] for name in forward.kept_for_loss} if training else None
        for name, following in forward.statistics.items() if training else ():
            graph.variables[name].assign(keras.ops.stop_gradient(values[following]))
        if training and "step" in graph.variables:
            graph.variables["step"].assign_add(1)
        outputs = [values[name] for name in results]
        return outputs[0] if len(outputs) == 1 else outputs

    def compute_loss(
        self, x: Any = None, y: Any = None, y_pred: Any = None, sample_weight: Any = None, training: bool = True
    ) -> Any:
        """The run's own, unless the model has been compiled with another."""
        graph, forward = self._graph, self._graph.forward
        known, graph.last = graph.last, None
        if self._compile_loss is not None:
            return super().compute_loss(x, y, y_pred, sample_weight, training)
        weights = [name for name in forward.targets if name.startswith(WEIGHTS)]
        if sample_weight is not None and not weights:
            raise InvalidError(
                "the run's loss takes no sample weights. Leave them out, or compile the model with a loss."
            )
        given = self._arrays([name for name in forward.targets if name not in weights], y, "y_")
        given |= self._arrays(weights, sample_weight, f"{WEIGHTS}_")
        if not training or known is None:
            return graph.evaluation.loss(self._library, self._known(x) | given)
        values = forward.compute(self._library, known | given, [*forward.loss_checks, forward.loss])
        forward.require(self._library, values, forward.loss_checks)
        return values[forward.loss]
