"""What Keras 3 lacks to continue some runs."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import keras

from onnx_resume._frameworks import backend
from onnx_resume._interpreter.library import Library
from onnx_resume._interpreter.update import Update
from onnx_resume._links import Links
from onnx_resume._native import InvalidError


@keras.saving.register_keras_serializable("onnx_resume")  # type: ignore[untyped-decorator]
def old_hard_sigmoid(x: Any) -> Any:
    """Keras 2's, which has another slope."""
    return keras.ops.clip(0.2 * x + 0.5, 0.0, 1.0)


class _Program:
    """Keras does not look into this for variables to track."""

    def __init__(self, outline: str, order: Sequence[int], links: str | None) -> None:
        self.config = {"outline": outline, "order": list(order), "links": links}
        self.update = Update(outline, rates_are_given=False)
        self.update.require_narrow_integers("Keras")
        described = json.loads(outline)
        self.links = (
            Links(json.loads(links))
            if links
            else Links.identity([described["parameters"][index]["name"] for index in order])
        )
        self.entries = self.update.state + [self.update.parameters[name] for name in self.links.shadows]
        self.state: dict[str, Any] = {}


@keras.saving.register_keras_serializable("onnx_resume")
class ExactOptimizer(keras.optimizers.Optimizer):  # type: ignore[misc]
    """Executes a run's own update, where no built-in optimizer is exact. `to_keras` and `import --to keras` create
    it.

    `learning_rate` is the first group's, before any schedule. Changing it scales that of every group.
    """

    def __init__(self, outline: str, order: Sequence[int], links: str | None = None, name: str | None = None) -> None:
        program = _Program(outline, order, links)
        super().__init__(float(program.update.groups[0]["base"]), name=name)
        self._program = program

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, **self._program.config}

    def build(self, variables: Sequence[Any]) -> None:
        if self.built:
            return
        super().build(variables)
        for index, entry in enumerate(self._program.entries):
            dtype = "float32" if "float" in entry["dtype"] else "int32"
            self._program.state[entry["name"]] = self.add_variable(
                tuple(entry["shape"]), dtype=dtype, name=f"state_{index}"
            )

    def scale_loss(self, loss: Any) -> Any:
        scale = self._program.update.scale
        if scale and not self.built:
            raise InvalidError("the optimizer is not built. Get it from to_keras or from load_model.")
        return loss * keras.ops.cast(self._program.state[scale], loss.dtype) if scale else loss

    def _gradients(self, library: Library, given: dict[int, Any], weights: dict[int, Any]) -> dict[str, Any]:
        links, parameters = self._program.links, self._program.update.parameters
        dense, sparse = {}, {}
        for target, terms in links.terms.items():
            gradient = given.get(target)
            if hasattr(gradient, "dense_shape") and parameters.get(terms[0]["parameter"], {}).get("sparse"):
                sparse[terms[0]["parameter"]] = (gradient.values, gradient.indices)  # type: ignore[union-attr]
            elif hasattr(gradient, "dense_shape"):
                dense[target] = library.module.convert_to_tensor(gradient)
            else:
                dense[target] = library.zeros_like(weights[target]) if gradient is None else gradient
        return links.back(library, dense) | sparse

    def apply(self, grads: Sequence[Any], trainable_variables: Sequence[Any] | None = None) -> None:
        if not self.built:
            raise InvalidError("the optimizer is not built. Get it from to_keras or from load_model.")
        library, program, variables = backend(keras.backend.backend()).LIBRARY, self._program, self._trainable_variables
        given = {
            self._get_variable_index(variable): gradient
            for variable, gradient in zip(trainable_variables or variables, grads)
            if gradient is not None
        }
        weights = {target: keras.ops.convert_to_tensor(variable) for target, variable in enumerate(variables)}
        state = {name: keras.ops.convert_to_tensor(variable) for name, variable in program.state.items()}
        bases = [group["base"] for group in program.update.groups]
        first_rate = keras.ops.convert_to_tensor(self.learning_rate)
        rates = [first_rate * (base / bases[0]) if bases[0] else first_rate + base for base in bases]
        present = state | program.links.weights(library, weights, state)
        following = program.update(library, present, self._gradients(library, given, weights), rates)

        for name, variable in program.state.items():
            variable.assign(following.get(name, state[name]))
        for target, value in program.links.there(library, following).items():
            constraint = variables[target].constraint
            variables[target].assign(constraint(value) if constraint else value)
        self._iterations.assign_add(1)
