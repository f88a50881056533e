"""Optax's part of `verify`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import optax

from onnx_resume._batches import as_arrays
from onnx_resume._native import InvalidError
from onnx_resume._run import Run
from onnx_resume._verify import Target


def _train(params: Any, optimizer: Any, state: Any, objective: Any, batches: Sequence[Any]) -> list[float]:
    losses = []
    for batch in batches:
        loss, gradients = jax.value_and_grad(objective)(params, *as_arrays(batch))
        updates, state = optimizer.update(gradients, state, params)
        params = optax.apply_updates(params, updates)
        losses.append(float(loss))
    return losses


def export_options(params: Any, batch: Any, options: Mapping[str, Any]) -> tuple[Any, Any]:
    if "objective" not in options or "optimizer" not in options:
        raise InvalidError(
            "to train the source, verify needs `optimizer`, and `objective(params, x, y)`, which is the loss."
        )
    unproved = {key: value for key, value in options.items() if key != "objective"}
    cold = unproved | {"state": options["optimizer"].init(params), "step": None, "prove": False, "example": None}
    return {"example": batch, **options} if options.get("graph") else unproved, cold if "recipe" in options else None


def train_source(params: Any, batches: Sequence[Any], options: Mapping[str, Any]) -> list[float]:
    return _train(params, options["optimizer"], options["state"], options["objective"], batches)


def train_target(run: Run, batches: Sequence[Any], target: Target) -> list[float]:
    if not callable(target.loss):
        raise InvalidError("JAX does not execute the run's graph. Give `target_loss(params, x, y)`, which is the loss.")
    resumed = run.to_optax(target.build() if target.build else None, mapping=target.mapping)
    return _train(*resumed, target.loss, batches)
