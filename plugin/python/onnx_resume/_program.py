"""Executes the lists of nodes that the library writes. The formulas are all in those."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnx_resume import _native
from onnx_resume._native import Array, InvalidError, UnsupportedError

Node = dict[str, Any]
_FLOAT_NAMES = {1: "float32", 10: "float16", 11: "float64", 16: "bfloat16"}
TYPE_NAMES = _FLOAT_NAMES | {2: "uint8", 3: "int8", 5: "int16", 6: "int32", 7: "int64", 9: "bool"}


def reads(node: Node) -> list[str]:
    """Its inputs, and the outer values that its body uses."""
    names = [name for name in node["inputs"] if name]
    if body := node["attributes"].get("body"):
        own = {*body["inputs"], *(name for inner in body["nodes"] for name in inner["outputs"])}
        names += [name for inner in body["nodes"] for name in reads(inner) if name not in own]
    return names


def needed(nodes: Sequence[Node], wanted: Iterable[str], known: Container[str] = ()) -> list[tuple[Node, set[str]]]:
    """The nodes between the known values and the wanted ones, each with the values that it is the last to read."""
    open_names, plan = set(wanted), []
    for node in reversed(nodes):
        if any(name in open_names and name not in known for name in node["outputs"]):
            last_read = set(reads(node)) - open_names
            open_names |= last_read
            plan.append((node, last_read))
    return plan[::-1]


def execute(
    plan: Iterable[tuple[Node, set[str]]], values: dict[str, Any], apply: Callable[[Node, dict[str, Any]], Any]
) -> dict[str, Any]:
    for node, last_read in plan:
        result = apply(node, values)
        values.update(zip(node["outputs"], result if isinstance(result, (list, tuple)) else [result]))
        for name in last_read:
            del values[name]
    return values


def require_now(holds: Any, message: str) -> None:
    if not holds:
        raise InvalidError(message)


@dataclass(frozen=True)
class Library:
    """A tensor library. Its functions are called by NumPy's names, unless `renamed` has another."""

    module: Any
    cast: Callable[[Any, str], Any]
    sum_rows: Callable[[Any, Any, int], Any]
    renamed: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    wide_types: Callable[[], Any] = contextlib.nullcontext
    require: Callable[[Any, str], Any] = require_now

    def __getitem__(self, name: str) -> Any:
        return self.renamed.get(name) or getattr(self.module, name)


def _sum_rows(rows: Array, ids: Array, count: int) -> Array:
    total = np.zeros((count, *rows.shape[1:]), rows.dtype)
    np.add.at(total, ids, rows)
    return total


NUMPY = Library(np, lambda x, dtype: np.asarray(x, dtype), _sum_rows)


_OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Mod": operator.mod,
    "Neg": operator.neg,
    "MatMul": operator.matmul,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "And": operator.and_,
    "Or": operator.or_,
    "Not": operator.invert,
}
_FUNCTIONS = {"Pow": "power", "Max": "maximum", "Min": "minimum"} | {
    op: op.lower()
    for op in ["Abs", "Sign", "Sqrt", "Exp", "Log", "Cos", "Sin", "Tanh", "Floor", "Ceil", "Round", "Equal", "Where"]
}
_REDUCTIONS = {"ReduceSum": "sum", "ReduceMax": "amax", "ReduceMin": "amin"}
_WITH_SETTINGS = {"Constant", "Div", "Cast", "Reshape", "Expand", "Transpose", "Gather", "SumRows", *_REDUCTIONS}
_WITH_SETTINGS |= {"Concat", "Slice", "Squeeze", "Unsqueeze"}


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
        self._plan = needed(program["nodes"], [*self._next.values(), *self._check[:1]])
        self._constants = {
            node["outputs"][0]: np.array(tensors[node["attributes"]["value"]["tensor"]][1])
            for node in program["nodes"]
            if node["op"] == "Constant"
        }
        if unknown := {node["op"] for node in program["nodes"]} - {*_OPERATORS, *_FUNCTIONS, *_WITH_SETTINGS}:
            raise UnsupportedError(
                f"the run's rule uses {', '.join(sorted(unknown))}, which only ONNX Runtime computes. Go on with "
                "run.trainer()."
            )

    def require_narrow_integers(self, target: str) -> None:
        """For a framework that keeps integers in 32 bits."""
        for entry in self.state:
            if entry["dtype"] in ("int64", "uint32", "uint64") and entry["name"] not in self.counters:
                raise UnsupportedError(
                    f"the optimizer state '{entry['name']}' is {entry['dtype']}, which {target} would keep as int32. "
                    "Declare it as int32 in the rule, or go on with to_torch() or run.trainer()."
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
            execute(self._plan, values, functools.partial(self._apply, library))
            following = {
                name: library.cast(values[value], _type_name(state[name])) for name, value in self._next.items()
            }
            if not self._check:
                return following
            # Under XLA, TensorFlow drops an assertion. The state then at least stays.
            library.require(holds := values[self._check[0]], self._check[1])
            return {name: library["where"](holds, value, state[name]) for name, value in following.items()}

    def _apply(self, library: Library, node: Node, known: Mapping[str, Any]) -> Any:
        op, settings, x = node["op"], node["attributes"], [known[name] for name in node["inputs"]]
        if op in _OPERATORS:
            return _OPERATORS[op](*x)
        if op in _FUNCTIONS:
            return library[_FUNCTIONS[op]](*x)
        if op == "Constant":
            return library["asarray"](self._constants[node["outputs"][0]])
        if op == "Div":
            if "int" not in _type_name(x[0]):
                return x[0] / x[1]
            # ONNX rounds toward zero.
            return library["sign"](x[0]) * library["sign"](x[1]) * (library["abs"](x[0]) // library["abs"](x[1]))
        if op == "Cast":
            return library.cast(x[0], TYPE_NAMES[settings["to"]])
        if op == "Transpose":
            return library["transpose"](x[0], settings["perm"])
        if op == "Gather":
            return library["take"](x[0], x[1], 0)
        if op == "Concat":
            return library["concatenate"](x, settings["axis"])
        if op == "SumRows":
            return library.sum_rows(x[0], x[1], settings["rows"])
        if op == "Slice":
            starts, ends, *rest = (self._constants[name].tolist() for name in node["inputs"][1:])
            axes = rest[0] if rest else range(len(starts))
            steps = rest[1] if len(rest) > 1 else [1] * len(starts)
            parts = {axis % len(x[0].shape): slice(*bounds) for axis, *bounds in zip(axes, starts, ends, steps)}
            return x[0][tuple(parts.get(axis, slice(None)) for axis in range(len(x[0].shape)))]
        listed = tuple(self._constants[node["inputs"][1]].tolist()) if len(x) > 1 else tuple(range(len(x[0].shape)))
        if op in _REDUCTIONS:
            return library[_REDUCTIONS[op]](
                x[0], axis=tuple(settings.get("axes", listed)), keepdims=bool(settings.get("keepdims", 1))
            )
        if op in ("Squeeze", "Unsqueeze"):
            like = np.broadcast_to(0, x[0].shape)
            listed = (like.squeeze(listed) if op == "Squeeze" else np.expand_dims(like, listed)).shape
        return library["broadcast_to" if op == "Expand" else "reshape"](x[0], listed)


def _type_name(tensor: Any) -> str:
    return str(getattr(tensor.dtype, "name", tensor.dtype)).removeprefix("torch.")
