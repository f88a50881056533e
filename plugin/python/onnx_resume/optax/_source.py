"""A user's JAX functions as the proof asks them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx_resume._links import Links
from onnx_resume._native import Array
from onnx_resume._program import NUMPY
from onnx_resume._proof.patches import in_this_thread, with_attributes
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
from onnx_resume._run import Run


def _random_functions(draws: Draws) -> dict[str, Callable[..., Any]]:
    def bernoulli(key: Any, p: Any = 0.5, shape: Any = None, **_: Any) -> Any:
        # Dropout is made of this, and a run drops the low numbers.
        return jnp.asarray(draws.uniform(np.shape(p) if shape is None else shape)) >= 1 - p

    def uniform(key: Any, shape: Any = (), dtype: Any = None, minval: Any = 0.0, maxval: Any = 1.0, **_: Any) -> Any:
        return jnp.asarray(draws.uniform(shape), dtype) * (maxval - minval) + minval

    def normal(key: Any, shape: Any = (), dtype: Any = None, **_: Any) -> Any:
        return jnp.asarray(draws.normal(shape), dtype)

    return {each.__name__: each for each in (bernoulli, uniform, normal)}


class FunctionSource:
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
            partial(with_attributes, self, {"_scale": 2.0**20 if self.rounding != 2.0**-11 else 4.0}),
            "a custom gradient changes large gradients, as clipping does, and a graph cannot hold that. Remove it, and "
            "clip in the recipe",
        )
