"""Keras's part of `verify`."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from onnx_resume._batches import as_arrays
from onnx_resume._native import InvalidError
from onnx_resume._proof.patches import with_attributes
from onnx_resume._run import RESUMED_RUN, Run
from onnx_resume._verify import Target
from onnx_resume.keras import _live_optimizer as live
from onnx_resume.keras._restore import variables_restored
from onnx_resume.keras._version import Keras

_EAGER = {"_run_eagerly": True, "_jit_compile": False, "train_function": None, "train_tf_function": None}
_NOISE = ("rate", "stddev", "dropout", "_dropout", "recurrent_dropout")


def _is_built_in_layer(kind: type) -> bool:
    return live.is_stock(kind) and kind.__name__ not in ("Layer", "Model") and "call" in vars(kind)


def _train(model: Any, batches: Sequence[Any], class_weight: Any = None) -> list[float]:
    """Nothing is traced meanwhile, so no compiled step without dropout can outlive this."""
    losses = []
    with contextlib.ExitStack() as patches:
        patches.enter_context(with_attributes(model, {key: _EAGER[key] for key in _EAGER.keys() & vars(model)}))
        for layer in model._flatten_layers():
            if any(map(_is_built_in_layer, type(layer).__mro__)):
                quiet = {key: 0.0 for key in _NOISE if isinstance(vars(layer).get(key), float)}
                patches.enter_context(with_attributes(layer, quiet))
        for batch in batches:
            model.reset_metrics()
            losses.append(float(model.train_on_batch(*batch, class_weight=class_weight, return_dict=True)["loss"]))
    return losses


def export_options(model: Any, batch: Any, options: Mapping[str, Any]) -> tuple[Any, Any]:
    optimizer = getattr(model, "optimizer", None)
    if optimizer is not None and not live.has_stepped(optimizer):
        raise InvalidError("the optimizer has no state to move yet. Train the model for a step first.")
    if not isinstance(batch, (tuple, list)) or len(batch) not in (2, 3):
        raise InvalidError("give each batch as (x, y), or as (x, y, sample_weight).")
    warm = {"example": as_arrays(batch), **options}
    return warm, None if hasattr(optimizer, RESUMED_RUN) else warm | {"fresh_optimizer": True, "prove": False}


def train_source(model: Any, batches: Sequence[Any], options: Mapping[str, Any]) -> list[float]:
    """A copy would go through the configs, and lose just what a move can lose. So the model itself is put back."""
    keras = Keras(model)
    variables = [*model.variables, *(variable for metric in model.metrics for variable in metric.variables)]
    with variables_restored(
        keras, variables + live.variables_of(model.optimizer, model.weights, keras3=keras.is_keras3)
    ):
        try:
            return _train(model, as_arrays(batches), options.get("class_weight"))
        finally:
            model.reset_metrics()


def train_target(run: Run, batches: Sequence[Any], target: Target) -> list[float]:
    model = run.to_keras(target.build() if target.build else None, mapping=target.mapping, loss=target.loss)
    # A model that is built from the graph has them in its loss.
    class_weight = (
        None if hasattr(model, "continue_with") else run.description["source"].get("weighting", {}).get("class_weight")
    )
    return _train(model, as_arrays(batches), class_weight and {int(key): each for key, each in class_weight.items()})
