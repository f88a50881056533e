"""PyTorch as an array library, and between its tensors and NumPy's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from onnx_resume._batches import leaves
from onnx_resume._native import Array, UnsupportedError, bfloat16
from onnx_resume._program import Library


def _sum_rows(rows: Any, ids: Any, count: int) -> Any:
    return rows.new_zeros(count, *rows.shape[1:]).index_add_(0, ids.long(), rows)


_RENAMED: dict[str, Callable[..., Any]] = {
    "asarray": torch.tensor,
    "power": torch.pow,
    "equal": torch.eq,
    "transpose": torch.permute,
    "take": lambda x, at, axis: x[(slice(None),) * axis + (at,)],
}
LIBRARY = Library(torch, lambda x, dtype: torch.as_tensor(x).to(getattr(torch, dtype)), _sum_rows, _RENAMED)


def to_array(tensor: torch.Tensor) -> Array:
    """A view, if the tensor is in CPU memory."""
    if hasattr(tensor, "full_tensor"):
        tensor = tensor.full_tensor()
    if flaw := "complex" if tensor.is_complex() else "on the meta device" if tensor.is_meta else None:
        raise UnsupportedError(f"a tensor is {flaw}, which a run cannot hold.")
    tensor = (tensor.to_dense() if tensor.is_sparse else tensor).detach().cpu()
    return tensor.view(torch.int16).numpy().view(bfloat16()) if tensor.dtype == torch.bfloat16 else tensor.numpy()


def to_numbers(tensor: torch.Tensor) -> Array:
    """An array that NumPy can compute with."""
    return to_array(tensor.float() if tensor.dtype == torch.bfloat16 else tensor)


def to_tensor(array: Array, like: torch.Tensor | None = None) -> torch.Tensor:
    """A copy."""
    tensor = torch.from_numpy(np.array(array, order="C"))
    return tensor if like is None else tensor.to(like.device, like.dtype)


def to_input(value: Any, like: torch.Tensor) -> torch.Tensor:
    """On the device of the weight `like`, and in its type if it is of floats."""
    tensor = value if isinstance(value, torch.Tensor) else to_tensor(value)
    return tensor.to(like.device, like.dtype if tensor.is_floating_point() else tensor.dtype)


def flattened(outputs: object) -> list[torch.Tensor]:
    return leaves(outputs, torch.Tensor)
