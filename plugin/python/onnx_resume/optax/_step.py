"""A run's own graph and update as one pure JAX function."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from onnx_resume._backends.jax import LIBRARY
from onnx_resume._interpreter.forward import Evaluation, Forward
from onnx_resume._interpreter.update import Update
from onnx_resume._native import Array, InvalidError, UnsupportedError
from onnx_resume._run import Run


class State(NamedTuple):
    """A pytree. Both dicts have the names of `Run.state()`."""

    weights: dict[str, Any]
    optimizer: dict[str, Any]


def _as_jax(name: str, value: Array, dtype: str) -> Any:
    array = jnp.array(value, jax.dtypes.canonicalize_dtype(jnp.dtype(dtype)))
    if value.dtype.kind in "iu" and not np.array_equal(array, value):
        raise UnsupportedError(f"'{name}' holds numbers that do not fit JAX's int32. Set jax_enable_x64.")
    return array


class JaxResumed:
    """What `Run.to_jax` returns. Its functions are pure, and take a batch's arrays in order or as one dict."""

    def __init__(self, run: Run) -> None:
        self._run, self._forward = run, Forward(run)
        self._forward.require_operators("JAX", "Resume with run.trainer(), or with to_optax and your own model.")
        self._update, saved = Update(run._ask("outline"), rates_are_given=False), run.state()
        self._update.require_narrow_integers("JAX")
        self.inputs, self.targets = run.inputs, run.targets
        self.state = State(
            *(
                {each["name"]: _as_jax(each["name"], saved[each["name"]], each["dtype"]) for each in entries}
                for entries in (run.description["parameters"], self._update.state)
            )
        )

    def _known(self, state: State, names: Sequence[str], batch: Sequence[Any]) -> dict[str, Any]:
        if len(batch) == 1 and isinstance(batch[0], Mapping):
            if missing := [name for name in names if name not in batch[0]]:
                raise InvalidError(f"the batch lacks {missing}. The run takes {list(names)}.")
            batch = [batch[0][name] for name in names]
        types = {each["name"]: each["dtype"] for each in self._run.description["parameters"]} | {"step": "int64"}
        with LIBRARY.wide_types():
            own = {
                name: LIBRARY.cast(each, types[name])
                for name, each in (state.weights | {"step": state.optimizer["step"]}).items()
            }
        return self._forward.settings | own | self._forward.as_inputs(LIBRARY, names, batch)

    def step(self, state: State, *batch: Any) -> tuple[State, Any]:
        """The next state, and the loss before the update. A batch that fails one of the run's checks raises."""
        forward, update = self._forward, self._update
        known = self._known(state, self.inputs + self.targets, batch)
        # A table that is updated row by row needs the gradient of each lookup.
        looked_up = forward.compute(
            LIBRARY, known, [each[part] for each in forward.lookups for part in ("ids", "rows")]
        )
        dense = [name for name, parameter in update.parameters.items() if not parameter["sparse"]]
        varied = {name: known[name] for name in dense} | {
            each["rows"]: looked_up[each["rows"]] for each in forward.lookups
        }

        def objective(own: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            values = forward.compute(
                LIBRARY, known | own, [forward.loss, *forward.statistics.values(), *forward.checks]
            )
            return values[forward.loss] * (state.optimizer[update.scale] if update.scale else 1), values

        with LIBRARY.wide_types():
            gradients, values = jax.grad(objective, has_aux=True)(varied)
            for table in {each["table"] for each in forward.lookups}:
                own = [each for each in forward.lookups if each["table"] == table]
                rows = [gradients[each["rows"]].reshape(-1, known[table].shape[1]) for each in own]
                gradients[table] = (
                    jnp.concatenate(rows),
                    jnp.concatenate([looked_up[each["ids"]].ravel() for each in own]),
                )
            forward.require(LIBRARY, values, list(forward.checks))
            rates = [group["base"] for group in update.groups]
            following = update(LIBRARY, state.weights | state.optimizer, gradients, rates)
            following |= {
                name: values[value].astype(state.weights[name].dtype) for name, value in forward.statistics.items()
            }
            if forward.checks:  # The error may come late, as on an accelerator.
                holds = functools.reduce(jnp.logical_and, (values[check] for check in forward.checks))
                following = {
                    name: jnp.where(holds, new, (state.weights | state.optimizer)[name])
                    for name, new in following.items()
                }
            loss = values[forward.loss].astype("float32")
        return State(*({name: following.get(name, old) for name, old in part.items()} for part in state)), loss

    def predict(self, state: State, *inputs: Any) -> Any:
        """The inference model's output, or a tuple of several."""
        forward = self._forward
        values = forward.compute(
            LIBRARY, self._known(state, self.inputs, inputs), [*forward.outputs, *forward.inference_checks]
        )
        forward.require(LIBRARY, values, forward.inference_checks)
        outputs = [values[name].astype(jax.dtypes.canonicalize_dtype(values[name].dtype)) for name in forward.outputs]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    @functools.cached_property
    def _evaluation(self) -> Evaluation:
        return Evaluation(self._run)

    def evaluate(self, state: State, *batch: Any) -> Any:
        """The loss on one batch, without dropout and with the running statistics."""
        return self._evaluation.loss(LIBRARY, self._known(state, self.inputs + self.targets, batch))

    def to_run(self, state: State) -> Run:
        return self._run.updated({name: np.asarray(value) for part in state for name, value in part.items()})
