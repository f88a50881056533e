"""A user's JAX functions as the proof asks them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx_resume._links import Fit, Links
from onnx_resume._native import Array
from onnx_resume._program import NUMPY
from onnx_resume._proof.patches import attributes, in_this_thread
from onnx_resume._proof.record import Record
from onnx_resume._proof.source import (
    FLOAT32_ROUNDING,
    Batch,
    Disturbance,
    Draws,
    LayerOutput,
    Objective,
    Pass,
    output_factors,
)
from onnx_resume._proof.step import Claim, prove_penalties, prove_port, prove_step
from onnx_resume._run import Run
from onnx_resume._trial import arrays_for, as_arrays, with_arrays

_EXPORT = Claim("the graph and its loss do not train as `objective` does", "Give the graph of that very function.")
_PORT = Claim(
    "your function does not train as the run does",
    "Where training differs from `apply`, as with dropout, batch normalization or a penalty, also give the loss as "
    "`objective`, with the run's settings. To go on regardless, pass prove=False.",
)


def _random_functions(draws: Draws) -> dict[str, Callable[..., Any]]:
    def bernoulli(key: Any, p: Any = 0.5, shape: Any = None, **_: Any) -> Any:
        # Dropout is made of this, and a run drops the low numbers.
        return jnp.asarray(draws.uniform(np.shape(p) if shape is None else shape)) >= 1 - p

    def uniform(key: Any, shape: Any = (), dtype: Any = None, minval: Any = 0.0, maxval: Any = 1.0, **_: Any) -> Any:
        return jnp.asarray(draws.uniform(shape), dtype) * (maxval - minval) + minval

    def normal(key: Any, shape: Any = (), dtype: Any = None, **_: Any) -> Any:
        return jnp.asarray(draws.normal(shape), dtype)

    return {each.__name__: each for each in (bernoulli, uniform, normal)}


class _FunctionSource:
    name = "JAX"

    def __init__(self, run: Run, params: Any, links: Links, compute: Callable[..., Any], objects: list[Any]) -> None:
        """`compute(params, batch, objective)` gives the loss or the outputs."""
        self._leaves, self._structure = jax.tree.flatten(params)
        self._links, self._compute, self._state, self._scale = links, compute, run.state(), 1.0
        self._trained = sorted({target for name in run._trained for target in links.targets_of[name]})
        self.objects = objects
        types = [jnp.result_type(leaf) for leaf in self._leaves if jnp.issubdtype(jnp.result_type(leaf), jnp.floating)]
        self.rounding = max(FLOAT32_ROUNDING, *(float(jnp.finfo(each).eps) / 2 for each in types))

    def weight(self, name: str) -> Array:
        return self._state[name]

    def take(self, batch: Batch, weights: Mapping[str, Array], draws: Draws, objective: Objective) -> Pass:
        if objective == "penalties":  # `apply` has none.
            return Pass(0.0, {name: np.zeros_like(self._state[name]) for name in self._links.targets_of})
        moved = self._links.there(NUMPY, {**self._state, **weights})
        leaves = [
            jnp.asarray(moved.get(at, np.zeros(np.shape(leaf))), jnp.result_type(leaf))
            for at, leaf in enumerate(self._leaves)
        ]

        def scaled(trained: Mapping[int, Any]) -> tuple[Any, Any]:
            params = jax.tree.unflatten(self._structure, [trained.get(at, leaf) for at, leaf in enumerate(leaves)])
            result = self._compute(params, batch, objective)
            if objective == "loss":
                return result * self._scale, result
            return sum((each * output_factors(each.shape)).sum() for each in result) * self._scale, result

        # A compiled function would keep the proof's random numbers.
        with (
            jax.disable_jit(),
            jax.default_matmul_precision("float32"),
            in_this_thread(jax.random, _random_functions(draws)),
        ):
            found, result = jax.grad(scaled, has_aux=True)({at: leaves[at] for at in self._trained})
        gradients = self._links.back(
            NUMPY, {at: np.asarray(each, "float32") / self._scale for at, each in found.items()}
        )
        if objective == "loss":
            return Pass(float(result), gradients, None)
        return Pass(None, gradients, {}, [np.asarray(each, "float32") for each in result])

    def layer_outputs(self, batch: Batch, weights: Mapping[str, Array], draws: Draws) -> Sequence[LayerOutput]:
        return []

    def layer_of(self, weight: str) -> str:
        return f"'{weight.rpartition('/')[0] or weight.rpartition('.')[0] or weight}'"

    def is_layer(self, value: Any) -> bool:
        return False

    def disturbances(self) -> Iterator[Disturbance]:
        yield Disturbance(
            partial(attributes, self, {"_scale": 2.0**20 if self.rounding != 2.0**-11 else 4.0}),
            "a custom gradient changes large gradients, as clipping does, and a graph cannot hold that. Remove it, and "
            "clip in the recipe",
        )


def prove_graph(run: Run, params: Any, objective: Callable[..., Any], example: Any) -> Record:
    """For a run that was just exported from `params`."""
    is_several = isinstance(example, list) and all(isinstance(each, (tuple, list)) for each in example)
    # Copies, since an array may be both the input and the target.
    examples = [jax.tree.map(np.array, as_arrays(each)) for each in (example if is_several else [example])]

    def compute(params: Any, batch: Batch, _: Objective) -> Any:
        return objective(params, *with_arrays(run, examples[0], batch))

    names = [parameter["name"] for parameter in run.description["parameters"]][: len(jax.tree.leaves(params))]
    source = _FunctionSource(run, params, Links.identity(names), compute, [objective])
    return prove_step(run, source, [arrays_for(run, each) for each in examples], "loss", _EXPORT)


def prove_functions(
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

    source = _FunctionSource(run, params, found.links, compute, [apply, objective])
    prove_port(run, source, found.batch, which, ["loss" if objective else "outputs"], _PORT)
    if not objective and run.targets:
        prove_penalties(run, source, found.batch, _PORT, is_port=True)
