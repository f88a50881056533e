"""Proves that a run updates as a live transformation does."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from onnx_resume._failures import REFUSALS
from onnx_resume._live_state import to_json
from onnx_resume._native import Array, InvalidError, UnsupportedError
from onnx_resume._proof.record import Record
from onnx_resume._proof.update import LATER, counts_to_compare, prove_update
from onnx_resume.optax._live_state import Chain, fields_of, map_fields, run_from_state
from onnx_resume.optax._loop import names_in
from onnx_resume.optax._traced import TracedOptimizer

# Beyond so many elements, a traced update is tried only twice.
_MOST_FOR_ALL_TRIALS = 200_000


def _first_elements(leaf: Any) -> Any:
    return jnp.asarray(leaf)[(slice(3),) * jnp.ndim(leaf)]


class _Updater:
    def __init__(self, chain: Chain, no_decay: Sequence[str]) -> None:
        params, optimizer, state = chain.params, chain.optimizer, chain.state
        self._params = jax.tree.map(lambda leaf: _first_elements(leaf).astype("float32"), params)
        self._start = self._state = jax.tree.map(_first_elements, state)
        self.count, fields = fields_of(state, params)
        if "v_row" in fields:  # Adafactor's slots for part of a weight are not part of its slots.
            self._start = map_fields(
                optimizer.init(self._params),
                self._params,
                lambda name, value: value + self.count if name == "count" else jax.tree.map(jnp.ones_like, value),
            )

        def step(params: Any, state: Any, gradients: Any) -> tuple[Any, Any]:
            updates, state = optimizer.update(gradients, state, params)
            return optax.apply_updates(params, updates), state

        try:
            jax.eval_shape(step, self._params, self._start, self._params)
            self._step = jax.jit(step)
        except jax.errors.JAXTypeError:  # Its schedule branches in Python.
            self._step = step
        small = dataclasses.replace(chain, params=self._params, state=self._start)
        weights = dict(zip(names_in(self._params), jax.tree.leaves(self._params)))
        self.run = run_from_state(weights, [small], self.count or 0, {"no_decay": no_decay}).updated({})

    def _tree(self, leaves: Sequence[Array]) -> Any:
        return jax.tree.unflatten(jax.tree.structure(self._params), leaves)

    def restart(self, weights: Sequence[Array], later: int) -> Mapping[str, Any]:
        self._params = self._tree(weights)
        self._state = map_fields(
            self._start, self._params, lambda name, value: value + later if name == "count" else value
        )
        # Optax's Nadam has a constant momentum, whose product it does not store.
        beta = self.run.description["optimizers"][0]["groups"][0]["rule"].get("beta1")
        return {
            name: each * beta**later for name, each in self.run.state().items() if name.endswith("/momentum_product")
        }

    def step(self, gradients: Sequence[Array]) -> Sequence[Array]:
        self._params, self._state = self._step(self._params, self._state, self._tree(gradients))
        return [np.asarray(leaf) for leaf in jax.tree.leaves(self._params)]


def prove_recipe(chain: Chain, no_decay: Sequence[str] = ()) -> Record:
    updater = _Updater(chain, no_decay)
    later = [] if updater.count is None else counts_to_compare(to_json(chain.recipe), updater.count)
    if difference := prove_update(updater, later):
        raise InvalidError(
            f"the recipe does not describe the transformation: {difference}. Give the same calls and settings, and "
            "`no_decay` in place of a mask."
        )
    return Record(
        [f"The update is the transformation's, with small and large gradients{', and at later counts' * bool(later)}."]
    )


def is_proved(chain: Chain) -> bool:
    try:
        return bool(prove_recipe(chain))
    except REFUSALS:
        return False


class _TracedUpdater:
    """On the whole weights, since a traced update holds their shapes."""

    def __init__(self, traced: TracedOptimizer) -> None:
        self._traced, self._params, self._state = traced, traced.params, traced.state
        self.run = run_from_state(dict(zip(names_in(traced.params), jax.tree.leaves(traced.params))), traced, 0, {})

    def _tree(self, leaves: Sequence[Array]) -> Any:
        given = jax.tree.unflatten(jax.tree.structure(self._params), leaves)
        return jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), given, self._params)

    def restart(self, weights: Sequence[Array], later: int) -> Mapping[str, Any]:
        leaves, structure = jax.tree.flatten(self._traced.state)
        counts = {
            at: f"optimizer/state/{name}"
            for at, (owner, name) in enumerate(self._traced.places)
            if owner is None and name.endswith(("count", "gradient_step")) and "notfinite" not in name
        }
        leaves = [leaf + later if at in counts else leaf for at, leaf in enumerate(leaves)]
        self._params, self._state = self._tree(weights), jax.tree.unflatten(structure, leaves)
        return {name: np.asarray(leaves[at]) for at, name in counts.items()}

    def step(self, gradients: Sequence[Array]) -> Sequence[Array]:
        with jax.default_matmul_precision("float32"):
            self._params, self._state = self._traced.compiled(self._params, self._tree(gradients), self._state)
        return [np.asarray(leaf) for leaf in jax.tree.leaves(self._params)]


def prove_traced_optimizer(traced: TracedOptimizer) -> Record:
    is_brief = sum(leaf.size for leaf in jax.tree.leaves(traced.params)) > _MOST_FOR_ALL_TRIALS
    weights, state = (
        max(
            [
                2.0**-23,
                *(
                    float(jnp.finfo(each.dtype).eps)
                    for each in jax.tree.leaves(tree)
                    if jnp.issubdtype(each.dtype, jnp.floating)
                ),
            ]
        )
        for tree in (traced.params, (traced.params, traced.state))
    )
    if difference := prove_update(_TracedUpdater(traced), LATER, max(1e-3, 8 * state), 4 * weights, is_brief=is_brief):
        raise UnsupportedError(
            f"the traced update is not the transformation's: {difference}. Name a known one with `recipe`; or pass "
            "prove=False if that is only rounding."
        )
    more = "" if is_brief else ", with small and large gradients, and at later counts"
    return Record([f"The update is the transformation's{more}."])
