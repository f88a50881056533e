"""Optax's part of `verify`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import optax

from onnx_resume._batches import arrays_for
from onnx_resume._native import InvalidError
from onnx_resume._run import Run
from onnx_resume._verify import Target
from onnx_resume.optax._loop import Loop, batches_in, loop_of, names_in


def _train(loop: Loop, batches: Sequence[Any]) -> list[float]:
    names, weights, keys, state = list(loop.weights), loop.weights, loop.keys, loop.state
    structure, trained_names, losses = jax.tree.structure(loop.trained), names_in(loop.trained), []

    def objective(trained: Any, batch: Any) -> Any:
        given = weights | dict(zip(trained_names, jax.tree.leaves(trained)))
        loss, *following = loop.training(list(given.values()), keys, batch)
        return loss, following

    for batch in batches_in(list(map(_as_arguments, batches))):
        params = jax.tree.unflatten(structure, [weights[name] for name in trained_names])
        (loss, (moved, keys)), gradients = jax.value_and_grad(objective, has_aux=True)(params, batch)
        updates, state = loop.optimizer.update(gradients, state, params)
        weights = dict(zip(names, moved)) | dict(
            zip(trained_names, jax.tree.leaves(optax.apply_updates(params, updates)))
        )
        losses.append(float(loss))
    return losses


def _as_arguments(batch: Any) -> Any:
    return batch if isinstance(batch, (tuple, list, Mapping)) else (batch,)


def _loop(source: Any, options: Mapping[str, Any]) -> Loop:
    keys = ("optimizer", "state", "step", "objective", "apply", "model_state", "rng")
    return loop_of(Loop(source, *map(options.get, keys)), options.get("model"))


def export_options(source: Any, batch: Any, options: Mapping[str, Any]) -> tuple[Any, Any]:
    loop = _loop(source, options)
    if loop.objective is None or loop.optimizer is None:
        raise InvalidError(
            "to train the source, verify needs `optimizer`, and `objective(params, x, y)`, which is the loss."
        )
    is_resumed = hasattr(loop.optimizer, "to_run") and "recipe" not in options
    if is_resumed or options.get("graph") is False:
        warm = {key: value for key, value in options.items() if key not in ("objective", "apply", "rng")}
    else:
        warm = {"example": batch, **options}
    return warm, None if is_resumed else warm | {"fresh_optimizer": True, "prove": False}


def train_source(source: Any, batches: Sequence[Any], options: Mapping[str, Any]) -> list[float]:
    return _train(_loop(source, options), batches)


def train_target(run: Run, batches: Sequence[Any], target: Target) -> list[float]:
    if target.loss is None and not target.build:
        resumed = run.to_jax(hold_rate=True)
        step, state, losses = jax.jit(resumed.step), resumed.state, []
        for batch in batches:
            state, loss = step(state, arrays_for(run, batch))
            losses.append(float(loss))
        return losses
    if not callable(target.loss):
        raise InvalidError("your own parameters need `target_loss(params, x, y)`, which is the loss.")
    resumed = run.to_optax(target.build() if target.build else None, mapping=target.mapping)
    return _train(Loop(*resumed, objective=target.loss), batches)
