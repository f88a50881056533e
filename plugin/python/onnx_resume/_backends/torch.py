"""PyTorch as an array library, and between its tensors and NumPy's."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from onnx_resume._native import Array, Error, bfloat16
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
    if tensor.is_complex() or tensor.is_meta:
        raise Error(
            f"a tensor is {'complex' if tensor.is_complex() else 'on the meta device'}, which a run cannot hold."
        )
    tensor = (tensor.to_dense() if tensor.is_sparse else tensor).detach().cpu()
    return tensor.view(torch.int16).numpy().view(bfloat16()) if tensor.dtype == torch.bfloat16 else tensor.numpy()


def to_numbers(tensor: torch.Tensor) -> Array:
    """An array that NumPy can compute with."""
    return to_array(tensor.float() if tensor.dtype == torch.bfloat16 else tensor)


def to_tensor(array: Array, like: torch.Tensor | None = None) -> torch.Tensor:
    """A copy."""
    tensor = torch.from_numpy(np.array(array, order="C"))
    return tensor if like is None else tensor.to(like.device, like.dtype)


def flattened(outputs: object) -> list[torch.Tensor]:
    """The tensors in any nesting of tuples, lists and dicts."""
    if isinstance(outputs, torch.Tensor):
        return [outputs]
    parts = outputs.values() if isinstance(outputs, Mapping) else outputs if isinstance(outputs, (list, tuple)) else ()
    return [tensor for part in parts for tensor in flattened(part)]
