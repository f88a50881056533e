"""A run's update."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from onnx_resume import _native
from onnx_resume._interpreter.library import Library, type_name
from onnx_resume._interpreter.program import Program
from onnx_resume._native import UnsupportedError


class Update:
    """One update of a run, from the outline that the library gave for it."""

    def __init__(self, outline: str, *, rates_are_given: bool) -> None:
        program, tensors = _native.ask(None, "update_program", {"outline": outline, "rates_are_given": rates_are_given})
        self.state: list[dict[str, Any]] = program["state"]
        self.groups: list[dict[str, Any]] = program["groups"]
        self.counts: list[str] = program["counts"]
        self.scale: str | None = program.get("scale")
        self.parameters = {parameter["name"]: parameter for group in self.groups for parameter in group["parameters"]}
        self.counters: list[str] = program["counters"]
        self._next = dict(program["next"])
        self._check: list[str] = program.get("check", [])
        self._program = Program(program["nodes"], tensors)
        if unknown := self._program.unknown_operators:
            raise UnsupportedError(
                f"the run's optimizer uses {', '.join(unknown)}, which only ONNX Runtime computes. Resume with "
                "run.trainer()."
            )

    def require_narrow_integers(self, target: str) -> None:
        """For a framework that keeps integers in 32 bits."""
        for entry in self.state:
            if entry["dtype"] in ("int64", "uint32", "uint64") and entry["name"] not in self.counters:
                raise UnsupportedError(
                    f"the optimizer state '{entry['name']}' is {entry['dtype']}, which {target} would keep as int32. "
                    "Declare it as int32 in the update rule, or resume with to_torch() or run.trainer()."
                )

    def __call__(
        self, library: Library, state: Mapping[str, Any], gradients: Mapping[str, Any], rates: Sequence[Any]
    ) -> dict[str, Any]:
        """The next weights and state, by name. The gradient of a table with sparse rows is a pair of rows and ids."""
        with library.wide_types():
            values = {
                entry["name"]: library.cast(state[entry["name"]], entry["dtype"])
                for entry in (*self.state, *self.parameters.values())
            }
            values |= {group["rate"]: library.cast(rate, "float32") for group, rate in zip(self.groups, rates)}
            for name, parameter in self.parameters.items():
                gradient = gradients[name]
                if parameter["sparse"]:
                    if not isinstance(gradient, tuple):
                        raise UnsupportedError(
                            f"the run updates {name} row by row, which a dense gradient does not allow. Use Keras "
                            "on TensorFlow, or an embedding in PyTorch."
                        )
                    gradient, values[f"ids/{name}"] = gradient
                values[f"gradient/{name}"] = library.cast(gradient, "float32")
            values = self._program.compute(library, values, [*self._next.values(), *self._check[:1]])
            following = {
                name: library.cast(values[value], type_name(state[name])) for name, value in self._next.items()
            }
            if not self._check:
                return following
            # Under XLA, TensorFlow drops an assertion. The state then at least stays.
            library.require(holds := values[self._check[0]], self._check[1])
            return {name: library.where(holds, value, state[name]) for name, value in following.items()}
