"""Proves that a run's step is that of a user's JAX functions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from onnx_resume._batches import arrays_for, with_arrays
from onnx_resume._jaxpr.program import Program, Step
from onnx_resume._links import Fit, Links
from onnx_resume._native import UnsupportedError
from onnx_resume._proof.record import Record
from onnx_resume._proof.source import Batch, Objective
from onnx_resume._proof.step import Wording, prove_penalties, prove_resume, prove_step
from onnx_resume._run import Run
from onnx_resume.optax._loop import Loop
from onnx_resume.optax._source import FunctionSource

_EXPORT = Wording("the graph and its loss do not train as `objective` does", "Give the graph of that very function.")
_TRACED = Wording(
    "the traced graph does not train as `objective` does", "Write that part in another way.", UnsupportedError
)
_RESUME = Wording(
    "your function does not train as the run does",
    "Where training differs from `apply`, as with dropout, batch normalization or a penalty, also give the loss as "
    "`objective`, with the run's settings. To resume anyway, pass prove=False.",
)


def prove_graph(run: Run, loop: Loop, examples: Sequence[Any]) -> Record:
    """For a run that was just exported with an ONNX graph."""

    def compute(weights: Any, keys: Any, batch: Batch, _: Objective) -> Any:
        return loop.training(weights, keys, with_arrays(run, examples[0], batch))[0], None

    source = FunctionSource(
        run, list(loop.weights.values()), _same_names(run, loop), compute, [loop.objective], loop.keys
    )
    return prove_step(run, source, [arrays_for(run, each) for each in examples], "loss", _EXPORT)


def prove_traced(run: Run, loop: Loop, step: Step, program: Program, examples: Sequence[Sequence[Any]]) -> Record:
    names = run.inputs + run.targets

    def compute(weights: Any, keys: Any, batch: Batch, _: Objective) -> Any:
        loss, following, *_others = step.training(weights, keys, [batch[name] for name in names])
        return loss, {at: following[at] for at in program.graphs["statistics"]}

    source = FunctionSource(
        run, list(step.weights), _same_names(run, loop), compute, [loop.objective], step.keys, program
    )
    return prove_step(run, source, [dict(zip(names, each)) for each in examples], "loss", _TRACED)


def _same_names(run: Run, loop: Loop) -> Links:
    return Links.identity([parameter["name"] for parameter in run.description["parameters"]][: len(loop.weights)])


def prove_resumed_functions(
    run: Run, params: Any, found: Fit, apply: Callable[..., Any], objective: Callable[..., Any] | None, which: str
) -> None:
    """For functions of the user's that take the run over."""
    assert found.batch is not None

    def compute(params: Any, _keys: Any, batch: Batch, asked: Objective) -> Any:
        inputs = [found.inputs.there(batch[name]) for name in run.inputs]
        if asked == "loss" and objective:
            return objective(params, *inputs, *(batch[name] for name in run.targets)), None
        pairs = zip(jax.tree.leaves(apply(params, *inputs)), found.outputs)
        return [each if axis is None else jnp.moveaxis(each, axis, -axis) for each, (axis, _) in pairs], None

    source = FunctionSource(run, params, found.links, compute, [apply, objective])
    prove_resume(run, source, found.batch, which, ["loss" if objective else "outputs"], _RESUME)
    if not objective and run.targets:
        prove_penalties(run, source, found.batch, _RESUME, is_resume=True)
