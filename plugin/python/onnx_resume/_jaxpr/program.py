"""Traces a training step's loss and its model, with the axes that can vary."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from onnx_resume._axes import Shapes
from onnx_resume._jaxpr.settings import like
from onnx_resume._jaxpr.writer import Graph, Traced, Writer
from onnx_resume._live_state import Tensors
from onnx_resume._native import InvalidError


@dataclass(frozen=True)
class Step:
    """Both functions take three lists of arrays: the weights, the random keys and the batch."""

    # To the loss, the next weights, the next keys, and the outputs if those are known.
    training: Callable[..., tuple[Any, Sequence[Any], Sequence[Any], Sequence[Any]]]
    # To the outputs, by name.
    serving: Callable[..., Sequence[tuple[str, Any]]]
    weights: Sequence[Any]
    keys: Sequence[Any]
    # Their names and types. The targets come last.
    batch: Sequence[tuple[str, Any]]
    input_count: int
    # So many of the keys are new at each step, although the function does not change them.
    new_keys: int = 0
    gradients: str = "jax"


@dataclass
class Program:
    graphs: dict[str, Any]
    constants: Sequence[Any] = field(default_factory=list)
    has_draws: bool = False
    has_fixed_draws: bool = False

    def described(self, tensors: Tensors, weights: Sequence[int]) -> dict[str, Any]:
        """`weights` are the indices of theirs among the `tensors`."""
        indices = [tensors.add(each) for each in self.constants]
        return {**with_tensor_indices(self.graphs, indices), "constants": indices, "weights": list(weights)}


def with_tensor_indices(item: Any, indices: Sequence[int]) -> Any:
    """A writer numbers its constants by themselves."""
    if isinstance(item, list):
        return [with_tensor_indices(each, indices) for each in item]
    if not isinstance(item, dict):
        return item
    if item.get("op") == "constant":
        return item | {"params": {"tensor": indices[item["params"]["tensor"]]}}
    return {key: with_tensor_indices(value, indices) for key, value in item.items()}


def trace_function(function: Callable[..., Any], *arguments: Any) -> tuple[Graph, list[Any]]:
    """The graph from the leaves of the arguments to those of the result, and its constants."""
    jaxpr, writer = jax.make_jaxpr(lambda *given: function(*given))(*arguments), Writer()
    inputs = [writer.new_input() for _ in jaxpr.jaxpr.invars]
    return writer.graph(inputs, writer.write(jaxpr, inputs)), writer.constants


def _training_graph(step: Step, jaxpr: Any, writer: Writer) -> tuple[Graph, list[int], list[Any]]:
    """Also the weights that it moves, and the arguments that it was written with."""
    count = len(step.weights) + len(step.keys)
    # A scalar of the batch may be the number of the step.
    batch = [writer.new_input(is_fresh=not each.aval.shape) for each in jaxpr.jaxpr.invars[count:]]
    # What the function changes is new at each step, and only writing it shows that.
    trial = Writer()
    state = [
        *(trial.new_input(is_fresh=True) for _ in step.weights),
        *(trial.new_key(is_fresh=True) for _ in step.keys),
    ]
    moves = [new is not old for old, new in zip(state, trial.write(jaxpr, state + batch)[1:])]
    weights = [writer.new_input(is_fresh=each) for each in moves[: len(step.weights)]]
    keys = [
        writer.new_key(is_fresh=True) if is_moved or at < step.new_keys else key
        for at, (key, is_moved) in enumerate(zip(step.keys, moves[len(weights) :]))
    ]
    loss, *results = writer.write(jaxpr, [*weights, *keys, *batch], keeps_derivatives=True)
    moved = [at for at in range(len(weights)) if moves[at]]
    outputs: list[Traced] = [loss, *(results[at] for at in moved), *results[count:]]
    return writer.graph(weights + batch, outputs), moved, [weights, keys, batch]


def capture(step: Step, shapes: Shapes) -> Program:
    names = sorted({size for shape in shapes for size in shape if isinstance(size, str)})
    symbols: dict[int | str, Any] = dict(zip(names, jax.export.symbolic_shape(",".join(names)))) if names else {}
    types = [jax.dtypes.canonicalize_dtype(dtype) for _, dtype in step.batch]
    arrays = [
        jax.ShapeDtypeStruct([symbols.get(size, size) for size in shape], dtype) for shape, dtype in zip(shapes, types)
    ]
    arguments = [
        [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in step.weights],
        list(map(like, step.keys)),
        arrays,
    ]
    output_names: list[str] = []

    def serve(*given: Any) -> list[Any]:
        named = step.serving(*given)
        output_names[:] = [name for name, _ in named]
        return [value for _, value in named]

    writer, jaxpr = Writer(), jax.make_jaxpr(lambda *given: step.training(*given))(*arguments)
    if (loss := jaxpr.out_avals[0]).shape or not jax.dtypes.issubdtype(loss.dtype, np.floating):
        raise InvalidError(f"the loss is {loss.str_short()}. Return one float, such as the mean.")
    training, moved, (weights, keys, batch) = _training_graph(step, jaxpr, writer)
    has_draws, has_fixed_draws = writer.draws > 0, writer.fixed_draws > 0
    served = writer.write(jax.make_jaxpr(serve)(*arguments), [*weights, *keys, *batch])
    graphs = {
        "batch": [
            {"name": name, "dtype": dtype.name, "shape": list(shape), "is_target": at >= step.input_count}
            for at, ((name, _), dtype, shape) in enumerate(zip(step.batch, types, shapes))
        ],
        "training": training,
        "statistics": moved,
        "serving": writer.graph(weights + batch, served),
        "outputs": output_names,
        "gradients": step.gradients,
        "precision": ", ".join(sorted(writer.float_types - {"float32"})) or "float32",
    }
    return Program(graphs, writer.constants, has_draws, has_fixed_draws)
