"""Proves that a recipe describes a live transformation."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from onnx_resume._live_state import to_json
from onnx_resume._native import Array, InvalidError
from onnx_resume._proof.record import Record
from onnx_resume._proof.update import counts_to_compare, prove_update
from onnx_resume.optax._live_state import fields_of, map_fields, run_from_state


def _first_elements(leaf: Any) -> Any:
    return jnp.asarray(leaf)[(slice(3),) * jnp.ndim(leaf)]


class _Updater:
    def __init__(self, params: Any, optimizer: Any, state: Any, recipe: Sequence[Any], no_decay: Sequence[str]) -> None:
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
        self.run = run_from_state(self._params, self._start, recipe, None, {"no_decay": no_decay}).updated({})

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


def prove_recipe(params: Any, optimizer: Any, state: Any, recipe: Sequence[Any], no_decay: Sequence[str]) -> Record:
    updater = _Updater(params, optimizer, state, recipe, no_decay)
    later = [] if updater.count is None else counts_to_compare(to_json(recipe), updater.count)
    if difference := prove_update(updater, later):
        raise InvalidError(
            f"the recipe does not describe the transformation: {difference}. Give the same calls and settings, and "
            "`no_decay` in place of a mask."
        )
    return Record(
        [f"The update is the transformation's, with small and large gradients{', and at later counts' * bool(later)}."]
    )
