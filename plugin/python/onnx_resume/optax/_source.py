"""A user's JAX functions as the proof asks them."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx_resume._interpreter.library import NUMPY
from onnx_resume._jaxpr.draws import with_draws
from onnx_resume._jaxpr.program import Program
from onnx_resume._jaxpr.settings import is_float
from onnx_resume._links import Links
from onnx_resume._native import Array
from onnx_resume._proof.patches import with_attributes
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

# Each pass has another, so that no compiled function of the user's keeps the proof's random numbers.
_PASS = jax.make_user_context(0)
_PASS_NUMBERS = itertools.count(1)


class FunctionSource:
    name = "JAX"

    def __init__(
        self,
        run: Run,
        params: Any,
        links: Links,
        compute: Callable[..., Any],
        objects: list[Any],
        keys: Sequence[Any] = (),
        program: Program | None = None,
    ) -> None:
        """`compute(params, keys, batch, objective)` gives the loss or the outputs, and the moved leaves by their index.

        `program` is what the run was traced as, if it was.
        """
        self._leaves, self._structure = jax.tree.flatten(params)
        self._links, self._compute, self._state, self._scale = links, compute, run.state(), 1.0
        self._trained = sorted({target for name in run._trained for target in links.targets_of[name]})
        self._keys, self._program, self.objects = keys, program, objects
        self._compiled: dict[str, Callable[..., Any]] = {}
        types = [jnp.result_type(leaf) for leaf in self._leaves if jnp.issubdtype(jnp.result_type(leaf), jnp.floating)]
        types += program.graphs["precision"].split(", ") if program else []
        self.rounding = max(FLOAT32_ROUNDING, *(float(jnp.finfo(each).eps) / 2 for each in types))

    def _run(self, function: Callable[..., Any], arguments: Sequence[Any], draws: Draws) -> Any:
        """It is traced each time, so that Python's state shows, and compiled only when the trace is new."""
        program = self._program
        if program is None:  # It need not be a function that JAX can trace.
            with jax.disable_jit(), jax.default_matmul_precision("float32"), with_draws(draws, spares_fixed_keys=False):
                return function(*arguments)
        is_mixed = program.has_draws and program.has_fixed_draws

        def traced(*given: Any) -> Any:
            with jax.ensure_compile_time_eval() if is_mixed else contextlib.nullcontext():
                return function(*given)

        with jax.default_matmul_precision("float32"):
            with (
                _PASS(next(_PASS_NUMBERS)),
                with_draws(draws, spares_fixed_keys=is_mixed) if program.has_draws else contextlib.nullcontext(),
            ):
                closed, like = jax.make_jaxpr(traced, return_shape=True)(*arguments)
            # An inner function holds its constants itself, and the text does not show them.
            text = f"{closed}{hash(draws.table.tobytes()) if draws.sizes else ''}"
            compiled = self._compiled.setdefault(text, jax.jit(partial(jax.core.eval_jaxpr, closed.jaxpr)))
            return jax.tree.unflatten(jax.tree.structure(like), compiled(closed.consts, *jax.tree.leaves(arguments)))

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

        def scaled(trained: Mapping[int, Any], others: Sequence[Any], keys: Any, arrays: Batch) -> tuple[Any, Any]:
            params = jax.tree.unflatten(self._structure, [trained.get(at, leaf) for at, leaf in enumerate(others)])
            result, changed = self._compute(params, keys, arrays, objective)
            total = result if objective == "loss" else sum((each * output_factors(each.shape)).sum() for each in result)
            return total * self._scale, (result, changed)

        arguments = {at: leaves[at] for at in self._trained}, leaves, list(self._keys), dict(batch)
        found, (result, changed) = self._run(jax.grad(scaled, has_aux=True), arguments, draws)
        gradients = self._links.back(
            NUMPY, {at: np.asarray(each, "float32") / self._scale for at, each in found.items()}
        )
        if objective != "loss":
            return Pass(None, gradients, {}, [np.asarray(each, "float32") for each in result])
        widened = {at: np.asarray(each, "float32" if is_float(each) else None) for at, each in (changed or {}).items()}
        return Pass(float(result), gradients, None if changed is None else self._links.back(NUMPY, widened))

    def layer_outputs(self, batch: Batch, weights: Mapping[str, Array], draws: Draws) -> Sequence[LayerOutput]:
        return []

    def layer_of(self, weight: str) -> str:
        return f"'{weight.rpartition('/')[0] or weight.rpartition('.')[0] or weight}'"

    def is_layer(self, value: Any) -> bool:
        return False

    def disturbances(self) -> Iterator[Disturbance]:
        # A traced graph holds any custom gradient.
        scale = 1.0 if self._program else 2.0**20 if self.rounding != 2.0**-11 else 4.0
        yield Disturbance(
            partial(with_attributes, self, {"_scale": scale}),
            "a custom gradient changes large gradients, as clipping does, and this graph does not. Remove it, and "
            "clip in the optimizer",
        )
