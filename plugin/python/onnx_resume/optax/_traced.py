"""Any transformation, as the jaxpr of its update."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from onnx_resume._failures import reporting
from onnx_resume._jaxpr.program import trace_function, with_tensor_indices
from onnx_resume._jaxpr.settings import is_float, is_key
from onnx_resume._live_state import Tensors
from onnx_resume._native import UnsupportedError
from onnx_resume.optax._live_state import add_array
from onnx_resume.optax._loop import names_in, parts_of

_REMEDY = (
    "It must work under jax.jit as optimizer.update(gradients, state, params), with no other argument such as the "
    "loss. Otherwise name a known one with `recipe`."
)


def _places(params: Any, state: Any) -> list[tuple[int | None, str]]:
    """For each leaf of the state: the weight whose path ends its own, and a name from the rest of that path."""
    weights = {parts_of(path): at for at, (path, _) in enumerate(jax.tree.leaves_with_path(params)) if path}
    places: dict[tuple[int | None, str], None] = {}
    for path, _ in jax.tree.leaves_with_path(state):
        parts = parts_of(path)
        cut = next((at for at in range(len(parts)) if parts[at:] in weights), len(parts))
        words = [each for each in parts[:cut] if not each.isdigit() and not each.startswith("inner_")]
        owner, name = weights.get(parts[cut:]), re.sub(r"[^A-Za-z0-9_]", "_", "_".join(words)) or "state"
        while (owner, name) in places or name.startswith("next_"):
            name = f"own_{name}"
        places[owner, name] = None
    return list(places)


class TracedOptimizer:
    def __init__(self, params: Any, optimizer: Any, state: Any) -> None:
        self.params, self.state, self._optimizer = params, jax.tree.map(jnp.asarray, state), optimizer
        if any(is_key(leaf) or leaf.dtype == "uint32" for leaf in jax.tree.leaves(self.state)):
            raise UnsupportedError(
                "the optimizer's state holds a random key, and a run's update draws no random numbers. Leave out the "
                "transformation that adds noise."
            )
        self.places = _places(params, state)
        with reporting("cannot trace the optimizer", UnsupportedError, _REMEDY, calls_model=True):
            self._graph, self._constants = trace_function(self.update, params, params, self.state)
            again, _ = trace_function(self.update, params, params, self.state)
            after = jax.eval_shape(self.update, params, params, self.state)[1]
        if repr(again) != repr(self._graph):
            raise UnsupportedError(
                "the optimizer does something else each time that it is called. Keep what changes in its state."
            )
        if [each.shape for each in jax.tree.leaves(after)] != [each.shape for each in jax.tree.leaves(self.state)]:
            raise UnsupportedError(
                "an update changes the shapes in the optimizer's state. Export after its first step."
            )
        self.compiled = jax.jit(self.update)
        self._takes_nan = "'is_finite'" in repr(self._graph) or "'ne'" in repr(self._graph)
        if self._takes_nan:
            results = self.compiled(params, jax.tree.map(lambda each: jnp.full_like(each, jnp.nan), params), self.state)
            self._takes_nan = all(jnp.isfinite(each).all() for each in jax.tree.leaves(results) if is_float(each))

    def update(self, params: Any, gradients: Any, state: Any) -> tuple[Any, Any]:
        updates, state = self._optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    def described(self, tensors: Tensors, names: Sequence[str]) -> dict[str, Any]:
        """`names` are those of the run's weights."""
        index_of = {name: at for at, name in enumerate(names)}
        state = [
            {"name": name, "tensor": add_array(tensors, leaf)} | ({} if owner is None else {"weight": owner})
            for (owner, name), leaf in zip(self.places, jax.tree.leaves(self.state))
        ]
        return {
            "name": "the Optax transformation",
            "graph": with_tensor_indices(self._graph, [tensors.add(each) for each in self._constants]),
            "weights": [index_of[name] for name in names_in(self.params)],
            "state": state,
            "takes_nan": self._takes_nan,
        }


def steps_taken(optimizer: Any, state: Any) -> int:
    """As far as the state shows it."""
    if hasattr(state, "mini_step") and callable(every := getattr(optimizer, "_every_k_schedule", None)):
        return int(
            jnp.broadcast_to(every(jnp.arange(state.gradient_step)), int(state.gradient_step)).sum() + state.mini_step
        )
    leaves = [(parts_of(path)[-1:], leaf) for path, leaf in jax.tree.leaves_with_path(state)]
    counts = [int(leaf) for name, leaf in leaves if name == ("count",) and jnp.ndim(leaf) == 0]
    return max(counts, default=0) + sum(int(leaf) for name, leaf in leaves if name == ("total_notfinite",))
