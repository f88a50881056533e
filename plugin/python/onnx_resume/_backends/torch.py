"""PyTorch as an array library, and between its tensors and NumPy's."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from onnx_resume._batches import leaves
from onnx_resume._interpreter.library import Library, Settings, scan_in_python
from onnx_resume._native import Array, UnsupportedError, bfloat16


def _sum_rows(rows: Any, ids: Any, count: int) -> Any:
    return rows.new_zeros(count, *rows.shape[1:]).index_add_(0, ids.long(), rows)


def _take(x: Any, indices: Any, axis: int) -> Any:
    picked = x.index_select(axis, indices.flatten().to(x.device))
    return picked.reshape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])


def _scatter(x: Any, indices: Any, updates: Any, axis: int, reduction: str) -> Any:
    own = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}.get(reduction)
    return x.scatter_reduce(axis, indices, updates, own) if own else x.scatter(axis, indices, updates)


def _of_rank(name: str, x: Any) -> Any:
    return getattr(functional, f"{name}{x.ndim - 2}d")


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, y: Any, _: Any, backward: Callable[..., Any], *saved: Any) -> Any:
        context.written = backward
        context.save_for_backward(*saved)
        return y.view_as(y)

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        return gradient, context.written(gradient, context.saved_tensors), None, *[None] * len(context.saved_tensors)


def _layer_norm(_: Library, a: Settings, x: Any, scale: Any, bias: Any = None) -> Any:
    shape = x.shape[-1:]
    return functional.layer_norm(
        x, shape, scale.expand(shape), None if bias is None else bias.expand(shape), a.get("epsilon", 1e-5)
    )


def _pad(x: Any, pairs: Sequence[Sequence[int]], fill: Any) -> Any:
    return functional.pad(x, [each for pair in reversed(pairs) for each in pair], value=torch.as_tensor(fill).item())


_RENAMED: dict[str, Callable[..., Any]] = {
    **{"power": torch.pow, "equal": torch.eq, "transpose": torch.permute, "softplus": functional.softplus},
    **{"stop_gradient": torch.detach, "listed": torch.Tensor.tolist, "shape": torch.Tensor.size},
    **{each.__name__[1:]: each for each in (_pad, _scatter, _sum_rows, _take)},
    "cast": lambda x, dtype: torch.as_tensor(x).to(getattr(torch, dtype)),
    "conv": lambda x, kernel, *settings: _of_rank("conv", x)(x, kernel, None, *settings),
    "conv_transpose": lambda x, kernel, strides, dilations, groups: _of_rank("conv_transpose", x)(
        x, kernel, None, strides, 0, 0, groups, dilations
    ),
    "custom_gradient": lambda y, x, saved, backward: _WithGradient.apply(y, x, backward, *saved),
    "identity_of": lambda x: x.view_as(x),
    "pool": lambda x, kind, size, strides: _of_rank(f"{kind}_pool", x)(x, size, strides),
    "prod": lambda x, axis, keepdims: functools.reduce(lambda part, each: part.prod(each, keepdim=True), axis, x),
    "scan": lambda *given: scan_in_python(LIBRARY, *given),
    "sorting_order": lambda x, axis, is_descending: x.argsort(dim=axis, descending=is_descending, stable=True),
    "take_along_axis": lambda x, indices, axis: x.gather(axis, indices),
}
_FASTER: dict[str, Callable[..., Any]] = {
    "Gelu": lambda _, a, x: functional.gelu(x, approximate=a.get("approximate", "none")),
    "LayerNormalization": _layer_norm,
}


@functools.cache
def library_on(device: torch.device | None) -> Library:
    def asarray(x: Any) -> Any:
        return torch.as_tensor(x if isinstance(x, torch.Tensor) else np.array(x, order="C"), device=device)

    def arange(start: Any, end: Any, step: Any, dtype: str) -> Any:
        return torch.arange(start, end, step, dtype=getattr(torch, dtype), device=device)

    return Library("PyTorch", torch, _RENAMED | {"asarray": asarray, "arange": arange}, _FASTER)


LIBRARY: Library = library_on(None)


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
