"""Proves that a run's step is that of a user's JAX functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx_resume._batches import arrays_for, as_arrays, with_arrays
from onnx_resume._links import Fit, Links
from onnx_resume._proof.record import Record
from onnx_resume._proof.source import Batch, Objective
from onnx_resume._proof.step import Wording, prove_penalties, prove_resume, prove_step
from onnx_resume._run import Run
from onnx_resume.optax._source import FunctionSource

_EXPORT = Wording("the graph and its loss do not train as `objective` does", "Give the graph of that very function.")
_RESUME = Wording(
    "your function does not train as the run does",
    "Where training differs from `apply`, as with dropout, batch normalization or a penalty, also give the loss as "
    "`objective`, with the run's settings. To go on regardless, pass prove=False.",
)


def prove_graph(run: Run, params: Any, objective: Callable[..., Any], example: Any) -> Record:
    """For a run that was just exported from `params`."""
    is_several = isinstance(example, list) and all(isinstance(each, (tuple, list)) for each in example)
    # Copies, since an array may be both the input and the target.
    examples = [jax.tree.map(np.array, as_arrays(each)) for each in (example if is_several else [example])]

    def compute(params: Any, batch: Batch, _: Objective) -> Any:
        return objective(params, *with_arrays(run, examples[0], batch))

    names = [parameter["name"] for parameter in run.description["parameters"]][: len(jax.tree.leaves(params))]
    source = FunctionSource(run, params, Links.identity(names), compute, [objective])
    return prove_step(run, source, [arrays_for(run, each) for each in examples], "loss", _EXPORT)


def prove_resumed_functions(
    run: Run, params: Any, found: Fit, apply: Callable[..., Any], objective: Callable[..., Any] | None, which: str
) -> None:
    """For functions of the user's that take the run over."""
    assert found.batch is not None

    def compute(params: Any, batch: Batch, asked: Objective) -> Any:
        inputs = [found.inputs.there(batch[name]) for name in run.inputs]
        if asked == "loss" and objective:
            return objective(params, *inputs, *(batch[name] for name in run.targets))
        pairs = zip(jax.tree.leaves(apply(params, *inputs)), found.outputs)
        return [each if axis is None else jnp.moveaxis(each, axis, -axis) for each, (axis, _) in pairs]

    source = FunctionSource(run, params, found.links, compute, [apply, objective])
    prove_resume(run, source, found.batch, which, ["loss" if objective else "outputs"], _RESUME)
    if not objective and run.targets:
        prove_penalties(run, source, found.batch, _RESUME, is_resume=True)
