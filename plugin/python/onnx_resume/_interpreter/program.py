"""A list of nodes, and their execution. Shapes and small constants stay in NumPy, where a compiler can see them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from onnx_resume._interpreter.library import NUMPY, Library, type_name
from onnx_resume._interpreter.operators import LISTED_INPUTS, OPERATORS
from onnx_resume._native import Array, widened

Node = dict[str, Any]
Plan = list[tuple[Node, set[str]]]
KNOWN_OPERATORS = [*OPERATORS, "Constant", "Cotangent", "Scan", "Shape", "Size", "WithGradient"]
MOST_ON_HOST = 64
# These work in NumPy also on extents that are tensors.
_MOVING = {"Concat", "Gather", "Reshape", "Slice", "Squeeze", "Unsqueeze"}
_ON_HOST = {*_MOVING, "Abs", "Add", "And", "Cast", "Ceil", "Div", "Equal", "Floor", "Greater", "GreaterOrEqual", "Less"}
_ON_HOST |= {"LessOrEqual", "Max", "Min", "Mod", "Mul", "Neg", "NonZero", "Not", "Or", "Pow", "ReduceMax", "ReduceMin"}
_ON_HOST |= {"ReduceProd", "ReduceSum", "Round", "Sign", "Split", "Sqrt", "Sub", "Transpose", "Where"}
_GROWING = {"ConstantOfShape", "Expand", "Range"}


def reads(node: Node) -> list[str]:
    """Its inputs, and the outer values that its body uses."""
    names = [name for name in node["inputs"] if name]
    if body := node["attributes"].get("body"):
        own = {*body["inputs"], *(name for inner in body["nodes"] for name in inner["outputs"])}
        names += [name for inner in body["nodes"] for name in reads(inner) if name not in own]
    return names


def needed(nodes: Sequence[Node], wanted: Iterable[str], known: Container[str] = ()) -> Plan:
    """The nodes between the known values and the wanted ones, each with the values that it is the last to read."""
    open_names, plan = set(wanted), []
    for node in reversed(nodes):
        if any(name in open_names and name not in known for name in node["outputs"]):
            last_read = set(reads(node)) - open_names
            open_names |= last_read
            plan.append((node, last_read))
    return plan[::-1]


def _with_backward_bodies(nodes: list[Node]) -> None:
    """Gives each WithGradient the nodes of its derivative as a body."""
    place: dict[str, int] = {}
    for at, node in enumerate(nodes):
        place |= dict.fromkeys(node["outputs"], at)
        if node["op"] == "Scan":
            _with_backward_bodies(node["attributes"]["body"]["nodes"])
        if node["op"] == "WithGradient":
            result, cotangent, given, gradient = node["inputs"]
            later, own = {cotangent}, []
            for each in nodes[place.get(cotangent, -1) + 1 : at]:
                if each["op"] != "WithGradient" and not later.isdisjoint(reads(each)):
                    later.update(each["outputs"])
                    own.append(each)
            own.append({"op": "Identity", "inputs": [gradient], "outputs": ["(gradient)"], "attributes": {}})
            body = {
                "inputs": [cotangent],
                "nodes": [each for each, _ in needed(own, ["(gradient)"])],
                "outputs": ["(gradient)"],
            }
            node.update(inputs=[result, given], attributes={"body": body})


def _all_nodes(nodes: Iterable[Node]) -> list[Node]:
    return [each for node in nodes for each in (node, *_all_nodes(node["attributes"].get("body", {}).get("nodes", ())))]


def _is_on_host(value: Any) -> bool:
    return isinstance(value, np.ndarray)


def _extents(sizes: Sequence[Any], shape: Sequence[int]) -> Array:
    if all(isinstance(each, (int, np.integer)) for each in sizes):
        return np.array(sizes, "int64").reshape(shape)
    return np.fromiter(sizes, object, len(sizes)).reshape(shape)


class _Execution:
    def __init__(
        self, library: Library, constant: Callable[[int], Any], watch: Callable[[Node, Any], None] | None
    ) -> None:
        self._library, self._constant, self._watch = library, constant, watch

    def run(self, plan: Plan, values: dict[str, Any]) -> dict[str, Any]:
        for node, last_read in plan:
            result = self._apply(node, values)
            if self._watch:
                self._watch(node, result)
            values.update(zip(node["outputs"], result if isinstance(result, (list, tuple)) else [result]))
            for name in last_read:
                del values[name]
        return values

    def tensor(self, value: Any) -> Any:
        xp = self._library
        if not _is_on_host(value):
            return value
        if value.dtype != object:
            return xp.asarray(value)
        return xp.reshape(xp.stack([xp.cast(xp.asarray(each), "int64") for each in value.flat]), value.shape)

    def _apply(self, node: Node, values: Mapping[str, Any]) -> Any:
        op, inputs = node["op"], [values[name] if name else None for name in node["inputs"]]
        settings = node["attributes"] | {"outputs": len(node["outputs"])}
        if "value" in settings:
            settings["value"] = self._constant(settings["value"]["tensor"])
        if op == "Constant":
            return settings["value"]
        if op in ("Identity", "StopGradient", "Cotangent") and _is_on_host(inputs[0]):
            return inputs[0]
        if op in ("Shape", "Size"):
            x: Any = inputs[0]
            shape = list(x.shape if _is_on_host(x) else self._library.shape(x))
            sizes = shape[settings.get("start") : settings.get("end")]
            return _extents(sizes, [len(sizes)]) if op == "Shape" else _extents([math.prod(shape)], [])
        if op in ("Scan", "WithGradient"):
            return (self._scan if op == "Scan" else self._with_gradient)(node, list(map(self.tensor, inputs)), values)
        if op == "Range":
            settings["dtype"] = type_name(inputs[0]).replace("object", "int64")
        return self._operator(op, settings, inputs)

    def _operator(self, op: str, settings: dict[str, Any], inputs: list[Any]) -> Any:
        given = [each for each in inputs if each is not None]
        is_small = all(_is_on_host(each) and each.size <= MOST_ON_HOST for each in given)
        has_tensors = is_small and any(each.dtype == object for each in given)
        listed = LISTED_INPUTS.get(op, ())
        for at in (at for at in listed if at < len(inputs) and inputs[at] is not None):
            inputs[at] = inputs[at].tolist() if _is_on_host(inputs[at]) else self._library.listed(inputs[at])
        if is_small and op in _GROWING and not has_tensors:
            count = abs((inputs[1] - inputs[0]) / inputs[2]) if op == "Range" else math.prod(inputs[-1])
            is_small = count <= MOST_ON_HOST and "int" in type_name(
                settings.get("value", given[0] if op != "ConstantOfShape" else np.float32(0))
            )
        only_moves = op in _MOVING and all(
            each.dtype != object for each in (given[1:] if is_small and op != "Concat" else ())
        )
        if is_small and (only_moves if has_tensors else op in _ON_HOST or op in _GROWING):
            with np.errstate(all="ignore"):
                result = OPERATORS[op](NUMPY, settings, *inputs)
            if has_tensors:
                is_array = _is_on_host(result)
                return _extents(list(result.flat) if is_array else [result], result.shape if is_array else [])
            return list(map(np.asarray, result)) if isinstance(result, list) else np.asarray(result)
        inputs = [each if at in listed else self.tensor(each) for at, each in enumerate(inputs)]
        result = self._library.operators.get(op, OPERATORS[op])(self._library, settings, *inputs)
        # Back among the extents, so that those beside it stay known.
        if (
            has_tensors
            and op in _ON_HOST
            and hasattr(result, "shape")
            and type_name(result) == "int64"
            and list(result.shape) in ([], [1])
        ):
            return _extents([self._library.reshape(result, [])], list(result.shape))
        return result

    def _body(self, body: Mapping[str, Any], values: Mapping[str, Any], inputs: Sequence[Any]) -> list[Any]:
        results = self.run(needed(body["nodes"], body["outputs"]), {**values, **dict(zip(body["inputs"], inputs))})
        return [self.tensor(results[name]) for name in body["outputs"]]

    def _scan(self, node: Node, inputs: list[Any], values: Mapping[str, Any]) -> list[Any]:
        settings, outer = node["attributes"], {name: values[name] for name in reads(node)}
        split = len(inputs) - settings["num_scan_inputs"]

        def turn(states: Sequence[Any], items: Sequence[Any]) -> tuple[list[Any], list[Any]]:
            with self._library.wide_types():
                results = self._body(settings["body"], outer, [*states, *items])
            return results[:split], results[split:]

        states, stacked = self._library.scan(turn, inputs[:split], inputs[split:], "scan_input_directions" in settings)
        return [*states, *stacked]

    def _with_gradient(self, node: Node, inputs: list[Any], values: Mapping[str, Any]) -> Any:
        outer = {name: values[name] for name in reads(node)[2:]}
        saved = [name for name, value in outer.items() if not _is_on_host(value)]
        on_host = {name: value for name, value in outer.items() if _is_on_host(value)}

        def backward(gradient: Any, tensors: Sequence[Any]) -> Any:
            with self._library.wide_types():
                return self._body(node["attributes"]["body"], on_host | dict(zip(saved, tensors)), [gradient])[0]

        return self._library.custom_gradient(*inputs, [outer[name] for name in saved], backward)


class Program:
    def __init__(self, nodes: list[Node], tensors: Sequence[tuple[str, Array]]) -> None:
        _with_backward_bodies(nodes)
        self.nodes, self.constants = nodes, [np.array(widened(array)) for _, array in tensors]
        self._plans: dict[Any, Plan] = {}

    @functools.cached_property
    def unknown_operators(self) -> list[str]:
        return sorted({node["op"] for node in _all_nodes(self.nodes)}.difference(KNOWN_OPERATORS))

    def compute(
        self,
        library: Library,
        values: Mapping[str, Any],
        wanted: Sequence[str],
        constant: Callable[[int], Any] | None = None,
        watch: Callable[[Node, Any], None] | None = None,
    ) -> dict[str, Any]:
        """The `wanted` values as the library's tensors. `constant` stands in for ours, and `watch` sees each result."""
        key = (frozenset(values), tuple(wanted))
        if key not in self._plans:
            self._plans[key] = needed(self.nodes, wanted, values)
        execution = _Execution(library, constant or self.constants.__getitem__, watch)
        with library.wide_types():
            results = execution.run(self._plans[key], dict(values))
            return {name: execution.tensor(results[name]) for name in wanted}
