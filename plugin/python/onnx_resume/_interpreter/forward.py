"""A run's model, loss, statistics and checks."""

from __future__ import annotations

import functools
from collections.abc import Collection, Container, Mapping, Sequence
from typing import Any

import numpy as np

from onnx_resume._interpreter.library import Library, type_name
from onnx_resume._interpreter.program import KNOWN_OPERATORS, Program, needed, reads
from onnx_resume._native import InvalidError, UnsupportedError
from onnx_resume._run import Run


class Forward(Program):
    def __init__(self, run: Run) -> None:
        described, tensors = run._ask_with_tensors("forward_program", operators=KNOWN_OPERATORS)
        super().__init__(described["nodes"], tensors)
        self.inputs, self.targets = run.inputs, run.targets
        self.types: dict[str, Any] = described["types"]
        # These hold the names of values.
        self.loss: str = described["loss"]
        self.outputs: list[str] = described["outputs"]
        self.predictions: list[str] = described["predictions"]
        self.statistics: dict[str, str] = dict(described["statistics"])
        self.lookups: list[dict[str, str]] = described["lookups"]
        self.checks: dict[str, str] = dict(described["checks"])
        self.read = {name for node in self.nodes for name in reads(node)}
        state = run.state()
        self.settings = {
            name: np.array(state[name]) for name in ("dropout/seed", "dropout/active") if name in self.read
        }
        self.loss_checks = self.checks_reading(self.targets)
        self.model_checks = [check for check in self.checks if check not in self.loss_checks]
        # The checks were traced in training, and say nothing of a model that differs in inference.
        self.inference_checks = self.model_checks if self.outputs == self.predictions else []

    @functools.cached_property
    def tables(self) -> set[str]:
        """The weights that only lookups read, and whose gradient TensorFlow therefore gives row by row."""
        uses = [
            (name, node["op"] == "Gather" and at == 0)
            for node in self.nodes
            for at, name in enumerate(reads(node))
            if node["op"] != "Shape"
        ]
        return {name for name, is_lookup in uses if is_lookup} - {name for name, is_lookup in uses if not is_lookup}

    def require_operators(self, framework: str, remedy: str) -> None:
        if self.unknown_operators:
            raise UnsupportedError(
                f"the graph uses {', '.join(self.unknown_operators)}, which cannot be expressed in {framework}. "
                f"{remedy}"
            )

    def checks_reading(self, names: Collection[str], known: Container[str] = ()) -> list[str]:
        """Those that depend on one of the `names`, not looking behind what is `known`."""
        return [
            check
            for check in self.checks
            if any(name in names for node, _ in needed(self.nodes, [check], known) for name in reads(node))
        ]

    @functools.cached_property
    def kept_for_loss(self) -> list[str]:
        """What the loss reads of the model's training pass."""
        within_model = {name for node, _ in needed(self.nodes, self.predictions) for name in node["outputs"]}
        # A shape or a constant would no longer be known to a compiler.
        on_host: set[str] = set()
        for node in self.nodes:
            if node["op"] in ("Shape", "Size") or on_host.issuperset(reads(node)):
                on_host.update(node["outputs"])
        of_loss = needed(self.nodes, [self.loss, *self.loss_checks], within_model - on_host)
        return sorted({self.loss, *(name for node, _ in of_loss for name in reads(node))} & (within_model - on_host))

    def as_inputs(self, xp: Library, names: Sequence[str], arrays: Sequence[Any]) -> dict[str, Any]:
        """In the types and shapes that the graph takes."""
        if len(arrays) != len(names):
            raise InvalidError(f"the run takes {list(names)} here, and {len(arrays)} arrays were given.")
        with xp.wide_types():
            return {name: self._as_input(xp, name, xp.asarray(array)) for name, array in zip(names, arrays)}

    def _as_input(self, xp: Library, name: str, given: Any) -> Any:
        shape, dtype = (self.types[name][key] for key in ("shape", "dtype"))
        tensor = xp.cast(given, dtype)
        if "float" in type_name(given) and "float" not in dtype:
            message = f"'{name}' holds a fraction or NaN, but the run needs {dtype}. Give class numbers or ids."
            xp.require(xp.all(xp.cast(tensor, type_name(given)) == given), message)
        # As in Keras, a last axis of length 1 may be there or not.
        if tensor.ndim == len(shape) - 1 or (tensor.ndim == len(shape) + 1 and tensor.shape[-1] == 1):
            tensor = tensor[..., None] if tensor.ndim < len(shape) else tensor[..., 0]
        if tensor.ndim != len(shape) or any(
            size is not None and 0 <= fixed != size for fixed, size in zip(shape, tensor.shape)
        ):
            raise InvalidError(
                f"'{name}' has the shape {list(tensor.shape)}, but the run's graph needs {shape}, where -1 may vary. "
                "Give batches of that shape, or resume with your own model and loss."
            )
        return (
            xp.reshape(tensor, [size if fixed < 0 else fixed for fixed, size in zip(shape, xp.shape(tensor))])
            if None in tuple(tensor.shape)
            else tensor
        )

    def require(self, xp: Library, values: Mapping[str, Any], checks: Sequence[str]) -> None:
        for check in checks:
            xp.require(values[check], f"{self.checks[check]} That step was not taken.")


class Evaluation(Program):
    """The loss of the model for inference, as `eval` has it."""

    def __init__(self, run: Run) -> None:
        described, tensors = run._ask_with_tensors("evaluation_program", operators=KNOWN_OPERATORS)
        super().__init__(described["nodes"], tensors)
        self._checks: dict[str, str] = dict(described["checks"])

    def loss(self, xp: Library, values: Mapping[str, Any]) -> Any:
        results = self.compute(xp, values, ["loss", *self._checks])
        for check, message in self._checks.items():
            xp.require(results[check], message)
        return results["loss"]
