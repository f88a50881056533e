"""The keywords of `export`. The library knows which of them each source takes."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypedDict

from onnx_resume._native import InvalidError


class ExportOptions(TypedDict, total=False):
    """docs/python.md says what each means. `Any` stands for a framework's objects."""

    # Of a live model.
    example: Any
    prove: bool
    schedule_steps: int
    step: int | None
    history: Mapping[str, Any] | None
    scheduler: Any
    scaler: Any
    forward: Callable[..., Any] | None
    dynamic_shapes: Mapping[str, Any] | None
    training: bool | None
    state: Any
    recipe: Any
    objective: Callable[..., Any] | None
    apply: Callable[..., Any] | None
    model_state: Any
    rng: Any
    # Of a PyTorch checkpoint, in place of a graph; or of an nnx.Optimizer.
    model: Any
    # The command's options. With a live model, the first three also take its objects.
    optimizer: Any
    loss: Any
    graph: Any
    model_config: Mapping[str, Any] | None
    param_names: Collection[str]
    schedule: str | Mapping[str, Any] | None
    learning_rate: float | None
    steps_per_epoch: int | None
    clip_global_norm: float | None
    loss_factor: float | None
    average_decay: float | None
    feed: Mapping[str, Any] | None
    plain_loop: bool
    freeze: Collection[str]
    train: Collection[str]
    padding_idx: Collection[str]
    ignore_key: Collection[str]
    no_decay: Collection[str]
    keras_backend: str
    class_weight: Mapping[int, float] | str | None
    sample_weight: bool
    fresh_optimizer: bool
    no_graph: bool


def require_known(options: Mapping[str, Any]) -> None:
    known = ExportOptions.__annotations__
    if unknown := sorted(options.keys() - known):
        hints = [f"Did you mean `{each}`?" for each in difflib.get_close_matches(unknown[0], known, 1)]
        raise InvalidError(f"export has no option `{unknown[0]}`. {hints[0] if hints else 'See docs/python.md.'}")
