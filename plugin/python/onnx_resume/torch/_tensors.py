"""Between torch's tensors and NumPy's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from onnx_resume._native import BFLOAT16, Array, Error


def to_array(tensor: torch.Tensor) -> Array:
    """A view, if the tensor is in CPU memory."""
    if hasattr(tensor, "full_tensor"):
        tensor = tensor.full_tensor()
    if tensor.is_complex() or tensor.is_meta:
        raise Error(
            f"a tensor is {'complex' if tensor.is_complex() else 'on the meta device'}, which a run cannot hold."
        )
    tensor = (tensor.to_dense() if tensor.is_sparse else tensor).detach().cpu()
    return np.asarray(
        tensor.view(torch.int16).numpy().view(BFLOAT16) if tensor.dtype == torch.bfloat16 else tensor.numpy()
    )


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


def function_name(func: Any) -> str:
    """Of what a TorchFunctionMode is given. That of a property's getter is the property's."""
    return str(func.__self__.__name__ if func.__name__ == "__get__" else func.__name__)
