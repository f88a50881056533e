"""Export from JAX and resume in it."""

from __future__ import annotations

from typing import Any

from onnx_resume._run import OptaxResumed as Resumed
from onnx_resume.optax._step import JaxResumed, State

__all__ = ["JaxResumed", "Resumed", "State", "call"]


def call(name: str, **kwargs: Any) -> dict[str, Any]:
    """A transformation or a schedule of Optax for a recipe, as in `call("adamw", learning_rate=1e-3)`."""
    return {"name": f"optax.{name}", "kwargs": kwargs}
