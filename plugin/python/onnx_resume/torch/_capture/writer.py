"""Writes an FX graph as the JSON of converters/torch/aten/program.h."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_map

from onnx_resume._native import UnsupportedError
from onnx_resume.torch._capture.own_operators import RANDOM
from onnx_resume.torch._capture.places import last_in
from onnx_resume.torch._capture.sizes import Sizes, only_excludes

_SCALARS = {torch.SymInt: "int", torch.SymFloat: "float", torch.SymBool: "bool"}
# From SymPy's functions to Python's.
_ARITHMETIC = {
    **{each: each.lower() for each in ("Add", "Mul", "Pow", "Mod", "FloorDiv", "Abs")},
    **{"PowByNatural": "pow", "FloatPow": "pow", "PythonMod": "mod", "CleanDiv": "floordiv", "ToFloat": "sym_float"},
    **{"IntTrueDiv": "truediv", "FloatTrueDiv": "truediv", "Max": "sym_max", "Min": "sym_min", "RoundToInt": "round"},
    **{"CeilToInt": "ceil", "FloorToInt": "floor", "TruncToInt": "trunc", "ceiling": "ceil", "floor": "floor"},
    **{"Equality": "eq", "Unequality": "ne", "StrictLessThan": "lt", "LessThan": "le", "StrictGreaterThan": "gt"},
    **{"GreaterThan": "ge", "And": "and_", "Or": "or_", "Not": "sym_not"},
}


class Scope(NamedTuple):
    """What surrounds a graph."""

    has_gradients: bool = True
    place: str = ""
    # The operators that it is the decomposition of.
    within: tuple[Any, ...] = ()


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _literal(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return {"__float__": str(value)}
    return value if isinstance(value, (int, float, str, dict, type(None))) else str(value)


def _values(arguments: Any) -> Any:
    return fx.node.map_arg(arguments, lambda node: node.meta.get("val"))


@functools.cache
def _decompositions() -> Mapping[Any, Any]:
    return {**torch._decomp.decomposition_table, **torch._decomp.core_aten_decompositions()}


def _decomposed(target: OpOverload, *args: Any, **kwargs: Any) -> Any:
    name = target.overloadpacket.__name__
    if target._can_decompose():
        with torch._C.DisableTorchFunction():  # A mode would be handed the operator itself.
            return target.decompose(*args, **kwargs)
    if name.endswith("_") and hasattr(torch.ops.aten, name[:-1]):
        return args[0].copy_(getattr(torch.ops.aten, name[:-1])(*args, **kwargs))
    return _decompositions()[target](*args, **kwargs) if target in _decompositions() else NotImplemented


class Writer:
    subject, way_out = "the model", "export with graph=False"

    def __init__(self, sizes: Sizes, known: Collection[str], prefix: str) -> None:
        """The library translates the `known` operators. PyTorch decomposes the rest. Names begin with `prefix`."""
        self._sizes, self._known, self._prefix = sizes, known, prefix
        self.draws_noise = False
        self.nodes: list[dict[str, Any]] = []
        self.constants: dict[str, Tensor] = {}

    def constant(self, tensor: Tensor) -> Any:
        self.constants[name := f"{self._prefix}constant_{len(self.constants)}"] = tensor
        return {"value": name}

    def _add(self, op: str, arguments: Mapping[str, Any], types: Sequence[Any], **details: Any) -> list[Any]:
        names = [f"{self._prefix}{len(self.nodes)}.{index}" for index in range(len(types))]
        outputs = [{"name": name, **kind} for name, kind in zip(names, types)]
        self.nodes.append({"op": op, "arguments": tree_map(_literal, arguments), "outputs": outputs, **details})
        return [{"value": name} for name in names]

    def _type(self, value: Any) -> dict[str, Any]:
        if not isinstance(value, Tensor):
            return {"dtype": _SCALARS.get(type(value), type(value).__name__), "shape": []}
        extents = map(self._sizes.of, value.shape)
        return {
            "dtype": dtype_name(value.dtype),
            "shape": [each if isinstance(each, int) else str(each) for each in extents],
        }

    def expression(self, expression: Any) -> Any:
        """Of SymPy, in the sizes of the inputs."""
        kind = (
            "bool" if expression.is_Relational or expression.is_Boolean else "int" if expression.is_integer else "float"
        )
        types, name = [{"dtype": kind, "shape": []}], type(expression).__name__
        if expression.is_Number:
            return int(expression) if expression.is_Integer else float(expression)
        if expression.is_Symbol:
            tensor, axis = self._sizes.axes[expression]
            return self._add("aten.sym_size", {"self": {"value": tensor}, "dim": axis}, types)[0]
        if name not in _ARITHMETIC:
            raise UnsupportedError(f"the model holds only for sizes with {expression}. Fix them with `dynamic_shapes`.")
        return self._arithmetic(_ARITHMETIC[name], [self.expression(each) for each in expression.args], types[0])

    def _arithmetic(self, name: str, operands: Sequence[Any], kind: Any) -> Any:
        result, *others = operands
        if name == "sym_ite":
            return self._add("aten.where", dict(zip(("condition", "self", "other"), operands)), [kind])[0]
        for other in [{"other": each} for each in others] or [{}]:
            result = self._add(f"python.{name}", {"self": result, **other}, [kind])[0]
        return result

    def graph(self, module: fx.GraphModule, inputs: Sequence[Any], scope: Scope) -> Any:
        """Returns its outputs."""
        written: dict[fx.Node, Any] = dict(zip(module.graph.find_nodes(op="placeholder"), inputs))
        for node in module.graph.nodes:
            if node.op == "output":
                return fx.node.map_arg(node.args[0], written.__getitem__)
            if node.op == "get_attr":
                held = operator.attrgetter(node.target)(module)
                written[node] = self.constant(held) if isinstance(held, Tensor) else held
            elif node.target is torch._C._set_grad_enabled:
                scope = scope._replace(has_gradients=node.args[0])
            elif node.op == "call_function":
                place = scope.place or last_in(node.meta.get("stack_trace"))
                written[node] = self._call(node, written, scope._replace(place=place))
        return None

    def _call(self, node: fx.Node, written: Mapping[fx.Node, Any], scope: Scope) -> Any:
        args: Any = fx.node.map_arg(node.args, written.__getitem__)
        target, value = node.target, node.meta.get("val")
        name = getattr(target, "__name__", "")
        if target is operator.getitem:
            return args[0][args[1]]
        if name == "wrap_with_set_grad_enabled":
            return self.graph(args[1], args[2:], Scope(args[0]))
        if name == "wrap_with_autocast":  # A run computes in float32.
            return self.graph(args[4], args[5:], Scope(scope.has_gradients))
        if isinstance(value, (int, float, *_SCALARS)) and isinstance(number := self._sizes.of(value), (int, float)):
            return number
        if isinstance(value, torch.SymInt) and self._sizes.of(value) in self._sizes.axes:
            return self.expression(self._sizes.of(value))
        if name.startswith("_assert_scalar") and not self._is_needed(_values(node.args[0])):
            return None
        if isinstance(target, OpOverload):
            return self._operator(node, target, written, scope)
        if type(value) in _SCALARS:
            return self._arithmetic(*(("add", args[0]) if name == "sym_sum" else (name, args)), self._type(value))
        if name in ("_enter_autocast", "_exit_autocast"):
            return None
        raise self._unknown(name, scope)

    def _is_needed(self, condition: Any) -> bool:
        if not hasattr(condition, "node"):
            return False
        return self._sizes.is_the_models(condition.node.expr) or not only_excludes(condition.node.expr)

    def _operator(self, node: fx.Node, target: OpOverload, written: Mapping[fx.Node, Any], scope: Scope) -> Any:
        name, value = target.overloadpacket.__name__, node.meta.get("val")
        # Ours stand in for ATen's, or are named as if they were.
        op = f"{'aten' if target.namespace == 'onnx_resume' else target.namespace}.{name}"
        if target.namespace == "profiler":
            return None
        if op not in self._known and op.removesuffix("_") not in self._known:
            return self._decompose(node, target, written, scope)
        self.draws_noise |= name.startswith(RANDOM)
        declared = {each.name: each for each in target._schema.arguments}
        given: Any = fx.node.map_arg(dict(zip(declared, node.args)) | node.kwargs, written.__getitem__)
        arguments = {
            key: given[key]
            for key, each in declared.items()
            if given.get(key) is not None and given[key] != each.default_value
        }
        results = list(value) if isinstance(value, (list, tuple)) else [] if value is None else [value]
        details: dict[str, Any] = {"place": scope.place, "has_gradients": scope.has_gradients}
        if (
            isinstance(first := _values(node.args[0]) if node.args else None, Tensor)
            and results
            and isinstance(results[0], Tensor)
        ):
            details["is_view"] = results[0].untyped_storage()._cdata == first.untyped_storage()._cdata
        outputs = self._add(op, arguments, [self._type(each) for each in results], **details)
        return outputs if isinstance(value, (list, tuple)) else next(iter(outputs), None)

    def _decompose(self, node: fx.Node, target: OpOverload, written: Mapping[fx.Node, Any], scope: Scope) -> Any:
        sources = node.all_input_nodes

        def call(*values: Any) -> Any:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), dict(zip(sources, values)).__getitem__)
            if target in scope.within or (result := _decomposed(target, *args, **kwargs)) is NotImplemented:
                raise self._unknown(str(target.overloadpacket), scope)
            return result

        values = _values(sources)
        mode: Any = torch._guards.detect_fake_mode([values, _values(node)])
        with mode or contextlib.nullcontext(), enable_python_dispatcher():
            graph = make_fx(call, pre_dispatch=True)(*values)
        inner = scope._replace(within=(*scope.within, target))
        return self.graph(graph, [written[each] for each in sources], inner)

    def _unknown(self, name: str, scope: Scope) -> UnsupportedError:
        used = f"{scope.within[0].overloadpacket}, and with it {name}" if scope.within else name
        return UnsupportedError(
            f"{self.subject} uses {used}{scope.place and ' at '}{scope.place}, which cannot be expressed in ONNX. "
            f"Write that in other operations, or {self.way_out}."
        )
