"""Writes a jaxpr as one flat graph, and follows its random keys."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from onnx_resume._jaxpr.draws import DRAWS
from onnx_resume._jaxpr.settings import as_json, is_float, is_key, like, may_be_random_state, place_of, settings_of
from onnx_resume._native import UnsupportedError, ask

Graph = dict[str, Any]
_WITH_DERIVATIVE = ("custom_jvp_call", "custom_vjp_call")
_CALLS = (
    "jit",
    "pjit",
    "call",
    "closed_call",
    "eval_jaxpr",
    "remat2",
    "composite",
    "custom_vmap_call",
    *_WITH_DERIVATIVE,
)
_OF_KEYS = ("random_seed", "random_wrap", "random_unwrap", "random_split", "random_fold_in")


@dataclasses.dataclass(frozen=True, eq=False)
class Traced:
    """A value of a jaxpr."""

    # None for a random key, and for whatever is computed from one other than by a draw.
    id: int | None
    # Computes it, if it is a constant.
    known: Callable[[], Any] | None = None
    reads_inputs: bool = False
    # It is another at each step, whatever the batch is.
    is_fresh: bool = False
    differs_by_turn: bool = False
    # Equal for equal keys.
    identity: Hashable = None
    # The first equation that has made numbers of a key.
    misuse: str = ""


@functools.cache
def _primitives() -> set[str]:
    return set(ask(None, "jax_primitives")[0])


def _bound(equation: Any, arguments: Sequence[Any]) -> list[Any]:
    result = equation.primitive.bind(*arguments, **equation.primitive.get_bind_params(equation.params))
    return list(result) if equation.primitive.multiple_results else [result]


def _inner(equation: Any) -> Any:
    return next(equation.params[key] for key in ("jaxpr", "call_jaxpr", "call") if key in equation.params)


def _jax_function(equation: Any) -> str:
    """Its name, if the equation calls one of JAX's own."""
    origin = _inner(equation).jaxpr.debug_info.func_src_info if equation.primitive.name in _CALLS else ""
    return str(origin.split()[0]) if "/jax/_src/" in origin else ""


def _first(jaxpr: Any, primitive: str) -> Any:
    for equation in jaxpr.eqns:
        if equation.primitive.name == primitive:
            return equation
        for inner in jaxprs_in_params(equation.params):
            if found := _first(inner, primitive):
                return found
    return None


def _without_unused(graph: Graph) -> set[int]:
    """Returns what it reads of the graphs around it."""
    wanted, kept = set(graph["outputs"]), []
    for node in reversed(graph["nodes"]):
        if any(output["id"] in wanted for output in node["outputs"]):
            inner = [node["params"]["body"]] if node["op"] == "scan" else node["params"].get("branches", ())
            wanted.update(node["inputs"], *map(_without_unused, inner))
            kept.append(node)
    graph["nodes"] = kept[::-1]
    return wanted


class Writer:
    def __init__(self) -> None:
        self.constants: list[Any] = []
        self.float_types: set[str] = set()
        self.draws = self.fixed_draws = 0
        self._index_of: dict[int, int] = {}
        self._streams: dict[Hashable, int] = {}
        self._ids = itertools.count()
        self._nodes: list[Graph] = []
        self._keeps_derivatives = False

    def new_input(self, *, is_fresh: bool = False) -> Traced:
        return Traced(next(self._ids), reads_inputs=True, is_fresh=is_fresh)

    def new_key(self, **facts: Any) -> Traced:
        return Traced(None, identity=object(), **facts)

    def write(self, jaxpr: Any, arguments: Sequence[Any], *, keeps_derivatives: bool = False) -> list[Traced]:
        """Begins a graph. An argument that is no Traced is a constant."""
        self._nodes, self._keeps_derivatives = [], keeps_derivatives
        return self._inline(jaxpr, [each if isinstance(each, Traced) else self._constant(each) for each in arguments])

    def graph(self, inputs: Sequence[Traced], outputs: Sequence[Traced]) -> Graph:
        """Ends it."""
        if culprit := next((each for each in outputs if each.id is None), None):
            raise UnsupportedError(
                f"it computes with a random key in {culprit.misuse or 'a way that a run cannot follow'}. A run draws "
                "with uniform, normal, bernoulli, randint and permutation of jax.random, and with what is made of "
                "those. Draw other numbers with the data, and make them an input."
            )
        graph = {"inputs": [each.id for each in inputs], "nodes": self._nodes, "outputs": [each.id for each in outputs]}
        _without_unused(graph)
        return graph

    def _emit(
        self, op: str, inputs: Sequence[Traced], avals: Sequence[Any], params: Graph, place: str = ""
    ) -> list[int]:
        ids = [next(self._ids) for _ in avals]
        self.float_types.update(each.dtype.name for each in avals if is_float(each))
        outputs = [{"id": id_, "dtype": str(each.dtype), "shape": as_json(each.shape)} for id_, each in zip(ids, avals)]
        node = {"op": op, "inputs": [each.id for each in inputs], "outputs": outputs, "params": params, "place": place}
        self._nodes.append(node)
        return ids

    def _constant(self, value: Any, aval: Any = None) -> Traced:
        aval = aval or jax.typeof(value)
        if is_key(aval):
            return self.new_key(known=lambda: value)
        if not aval.shape:
            op, params = "literal", {"value": np.asarray(value, aval.dtype).item()}
        else:
            if self._index_of.setdefault(id(value), len(self.constants)) == len(self.constants):
                self.constants.append(value)
            op, params = "constant", {"tensor": self._index_of[id(value)]}
        known = (lambda: value) if aval.shape else lambda: np.asarray(value, aval.dtype)
        return Traced(self._emit(op, [], [aval], params)[0], known)

    def _inline(self, closed: Any, arguments: Sequence[Traced], late: Callable[..., Any] | None = None) -> list[Traced]:
        """`late` gives the inputs that follow the `arguments`, once one is needed. It gets a way to read values."""
        jaxpr = getattr(closed, "jaxpr", closed)
        values = dict(zip(jaxpr.constvars, map(self._constant, getattr(closed, "consts", ()))))
        values.update(zip(jaxpr.invars, arguments))

        def read(atom: Any) -> Traced:
            if isinstance(atom, Literal):
                return self._constant(atom.val, atom.aval)
            if late and atom not in values:
                values.update(zip(jaxpr.invars[len(arguments) :], late(read)))
            return values[atom]

        for equation in jaxpr.eqns:
            values.update(zip(equation.outvars, self._equation(equation, list(map(read, equation.invars)))))
        return list(map(read, jaxpr.outvars))

    def _equation(self, equation: Any, inputs: list[Traced]) -> list[Traced]:
        name, function = equation.primitive.name, _jax_function(equation)
        if not equation.outvars:  # Such as jax.debug.print.
            return []
        if function in DRAWS:
            return self._draw(equation, function, inputs)
        if function == "relu" and is_float(equation.outvars[0].aval):
            return self._plain(equation, inputs, "relu", {})
        if function == "log_softmax" and len(inputs) == 1:
            largest = _first(_inner(equation).jaxpr, "reduce_max")
            if largest and len(axes := largest.params["axes"]) == 1:
                return self._plain(equation, inputs, "log_softmax", {"axis": axes[0]})
        if name in _WITH_DERIVATIVE and self._keeps_derivatives:
            return self._with_derivative(equation, inputs)
        if name in _CALLS:
            return self._inline(_inner(equation), inputs)
        if name in ("scan", "cond") and all(each.id is not None for each in inputs[: name == "cond"]):
            return (self._scan if name == "scan" else self._cond)(equation, inputs)
        settings = settings_of(equation)
        if settings.get("mode") == "PROMISE_IN_BOUNDS":
            settings["is_in_range"] = not inputs[1].reads_inputs
        is_scatter_apply = name == "scatter" and equation.params.get("update_jaxpr") is not None
        return self._plain(equation, inputs, "scatter_apply" if is_scatter_apply else name, settings)

    def _plain(self, equation: Any, inputs: list[Traced], op: str, settings: Graph) -> list[Traced]:
        avals, sources = [each.aval for each in equation.outvars], [each.known for each in inputs]
        is_static = op != "dim_as_value" and all(isinstance(size, int) for each in avals for size in each.shape)
        results = functools.cache(lambda: _bound(equation, [each() for each in sources if each]))
        is_known = all(sources) and is_static and "callback" not in op
        has_keys = any(each.id is None for each in inputs)
        if is_known and (has_keys or op not in _primitives()) and not any(map(is_key, avals)):
            return list(map(self._constant, results()))
        facts = [
            {**self._facts(inputs), "known": (lambda at=at: results()[at]) if is_known else None}
            for at in range(len(avals))
        ]
        if not has_keys and not any(map(is_key, avals)):
            ids = self._emit(op, inputs, avals, settings, place_of(equation))
            return [Traced(id_, **each) for id_, each in zip(ids, facts)]
        made_of = (
            op,
            repr(settings),
            *(each.identity or (repr(each.known()) if each.known else each.id) for each in inputs),
        )
        is_misuse = (op not in _OF_KEYS and not all(map(may_be_random_state, avals))) or op == "random_bits"
        misuse = next((each.misuse for each in inputs if each.misuse), f"{op} at {place_of(equation)}" * is_misuse)
        stream = self._streams.setdefault(made_of, len(self._streams))
        return [Traced(None, identity=(stream, at), misuse=misuse, **each) for at, each in enumerate(facts)]

    @staticmethod
    def _facts(inputs: Sequence[Traced]) -> dict[str, Any]:
        return {
            key: any(getattr(each, key) for each in inputs) for key in ("reads_inputs", "is_fresh", "differs_by_turn")
        }

    def _draw(self, equation: Any, function: str, inputs: list[Traced]) -> list[Traced]:
        key, *arguments = inputs
        aval, place = equation.outvars[0].aval, place_of(equation)
        if not key.is_fresh:
            if not all(each.known for each in inputs) or not all(isinstance(size, int) for size in aval.shape):
                raise UnsupportedError(
                    f"the random key at {place} does not change from step to step, or comes with the batch. Pass a "
                    "key as `rng`, or keep one in `model_state` and split it; or draw those numbers with the data."
                )
            self.fixed_draws += 1
            return self._plain(equation, inputs, "fixed_draw", {})
        if any(each.id is None for each in arguments):
            return self._plain(equation, inputs, function, {})
        self.draws += 1
        stream = self._streams.setdefault(key.identity, len(self._streams))
        settings = {"stream": stream, "differs_by_turn": key.differs_by_turn}
        if function == "_shuffle":
            order = _first(_inner(equation).jaxpr, "sort")
            settings["axis"] = order.params["dimension"] if order else 0
        (id_,) = self._emit(function.lstrip("_"), arguments, [aval], settings, place)
        facts: dict[str, Any] = self._facts(inputs) | {"reads_inputs": True}
        return [Traced(id_, **facts)]

    @contextlib.contextmanager
    def _inner_graph(self) -> Iterator[list[Graph]]:
        outer, self._nodes = self._nodes, []
        yield self._nodes
        self._nodes = outer

    def _scan(self, equation: Any, inputs: list[Traced]) -> list[Traced]:
        params, draws = equation.params, self.draws
        if "ft_in" in params:
            constant, carried, _ = (len(list(each)) for each in params["ft_in"].update(inputs).unpack())
        else:
            constant, carried = params["num_consts"], params["num_carry"]
        facts = self._facts(inputs)
        items = [
            self.new_key(is_fresh=given.is_fresh, differs_by_turn=True)
            if given.id is None or (at < carried and may_be_random_state(atom.aval))
            else Traced(next(self._ids), reads_inputs=True, is_fresh=given.is_fresh, differs_by_turn=True)
            for at, (given, atom) in enumerate(zip(inputs[constant:], equation.invars[constant:]))
        ]
        with self._inner_graph() as nodes:
            results = self._inline(params["jaxpr"], inputs[:constant] + items)
        if spoiled := next(
            (new for old, new in zip(items[:carried], results) if old.id is not None and new.id is None), None
        ):
            return [spoiled] * len(results)
        kept = [at for at, each in enumerate(results) if (items[at] if at < carried else each).id is not None]
        given = [(outer, item) for outer, item in zip(inputs[constant:], items) if item.id is not None]
        body = {"inputs": [item.id for _, item in given], "nodes": nodes, "outputs": [results[at].id for at in kept]}
        settings = {"body": body, "carried": sum(at < carried for at in kept), "draws": self.draws > draws}
        settings |= {"length": as_json(params["length"]), "reverse": params["reverse"]}
        return self._with_graphs(equation, [outer for outer, _ in given], settings, kept, facts, results)

    def _cond(self, equation: Any, inputs: list[Traced]) -> list[Traced]:
        given = [each for each in inputs[1:] if each.reads_inputs and each.id is not None]
        written = []
        for branch in equation.params["branches"]:
            own = [dataclasses.replace(each, id=next(self._ids)) for each in given]
            renamed = dict(zip(given, own))
            with self._inner_graph() as nodes:
                written.append((own, nodes, self._inline(branch, [renamed.get(each, each) for each in inputs[1:]])))
        alternatives = list(zip(*(results for *_, results in written)))
        kept = [at for at, each in enumerate(alternatives) if all(one.id is not None for one in each)]
        branches = [
            {"inputs": [each.id for each in own], "nodes": nodes, "outputs": [results[at].id for at in kept]}
            for own, nodes, results in written
        ]
        worst = [max(each, key=lambda one: len(one.misuse)) for each in alternatives]
        return self._with_graphs(
            equation, [inputs[0], *given], {"branches": branches}, kept, self._facts(inputs), worst
        )

    def _with_graphs(
        self, equation: Any, inputs: list[Traced], settings: Graph, kept: list[int], facts: Graph, inner: list[Traced]
    ) -> list[Traced]:
        """The outputs that are not `kept` are keys."""
        avals = [equation.outvars[at].aval for at in kept]
        ids = dict(zip(kept, self._emit(equation.primitive.name, inputs, avals, settings, place_of(equation))))
        return [
            Traced(ids[at], **facts) if at in ids else self.new_key(misuse=each.misuse, **facts)
            for at, each in enumerate(inner)
        ]

    def _with_derivative(self, equation: Any, inputs: list[Traced]) -> list[Traced]:
        """JAX itself makes a backward function of a custom_vjp or a custom_jvp."""
        varied = [
            at
            for at, (each, atom) in enumerate(zip(inputs, equation.invars))
            if each.reads_inputs and each.id is not None and is_float(atom.aval) and at >= equation.params["num_consts"]
        ]
        floats = [at for at, each in enumerate(equation.outvars) if is_float(each.aval)]
        if not varied or not floats:
            return self._inline(_inner(equation), inputs)

        def forward_and_backward(arguments: list[Any], cotangents: list[Any]) -> Any:
            def forward(*own: Any) -> Any:
                results = _bound(equation, list((dict(enumerate(arguments)) | dict(zip(varied, own))).values()))
                return [results[at] for at in floats], results

            _, backward, results = jax.vjp(forward, *(arguments[at] for at in varied), has_aux=True)
            return results, backward(cotangents)

        avals = [equation.outvars[at].aval for at in floats]
        both = jax.make_jaxpr(forward_and_backward)(
            [like(each.aval) for each in equation.invars], list(map(like, avals))
        )

        def cotangents(read: Callable[[Any], Traced]) -> list[Traced]:
            ids = self._emit("cotangents", [read(both.jaxpr.outvars[at]) for at in floats], avals, {})
            return [Traced(id_, reads_inputs=True) for id_ in ids]

        self._keeps_derivatives = False
        values = self._inline(both, inputs, cotangents)
        self._keeps_derivatives = True
        results, gradients = values[: len(equation.outvars)], values[len(equation.outvars) :]
        operands = [*(results[at] for at in floats), *(inputs[at] for at in varied), *gradients]
        if spoiled := next((each for each in operands if each.id is None), None):
            return [spoiled] * len(results)
        ids = dict(zip(floats, self._emit("with_gradients", operands, avals, {}, place_of(equation))))
        return [Traced(ids[at], **self._facts(inputs)) if at in ids else each for at, each in enumerate(results)]
