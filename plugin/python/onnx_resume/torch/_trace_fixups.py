"""While a module is traced, keeps what the exporter would lose."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from onnx_resume._backends.torch import flattened
from onnx_resume._native import UnsupportedError


class _StopGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        result = x.clone()
        context.mark_non_differentiable(result)
        return result

    @staticmethod
    def symbolic(graph: Any, x: Any) -> Any:
        return graph.op("onnx_resume::StopGradient", x).setType(x.type())


def _stop(x: Tensor) -> Tensor:
    return _StopGradient.apply(x) if x.is_floating_point() else x


def _embedding(ids: Tensor, table: Tensor, padding_idx: int | None = None, **settings: Any) -> Tensor:
    if settings.get("max_norm") is not None or settings.get("scale_grad_by_freq"):
        raise UnsupportedError(
            "an embedding has max_norm or scale_grad_by_freq, which a graph cannot hold. Export with graph=False."
        )
    rows = functional.embedding(ids, table)
    if padding_idx is None:
        return rows
    return torch.where((ids == padding_idx % len(table)).unsqueeze(-1), _stop(rows), rows)


def _diff(x: Tensor, n: int = 1, dim: int = -1, prepend: Tensor | None = None, append: Tensor | None = None) -> Tensor:
    x = torch.cat([part for part in (prepend, x, append) if part is not None], dim)
    before = (slice(None),) * (dim % x.ndim)
    for _ in range(n):
        x = x[(*before, slice(1, None))] - x[(*before, slice(-1))]
    return x


def _cumsum(x: Tensor, *args: Any, **settings: Any) -> Tensor:
    return torch.cumsum(x.long() if x.dtype == torch.bool else x, *args, **settings)


def _rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    squares = (x * x).mean(tuple(range(-len(shape), 0)), keepdim=True)
    normalized = x * torch.rsqrt(squares + (torch.finfo(x.dtype).eps if eps is None else eps))
    return normalized if weight is None else normalized * weight


def _reduced(losses: Tensor, reduction: str = "mean", weight: Tensor | None = None, **_: Any) -> Tensor:
    losses = losses if weight is None else losses * weight
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.mean()


def _huber(error: Tensor, delta: float) -> Tensor:
    return torch.where(error.abs() < delta, 0.5 * error * error, delta * (error.abs() - 0.5 * delta))


def _cross_entropy(
    scores: Tensor, y: Tensor, weight: Tensor | None = None, label_smoothing: float = 0.0, **settings: Any
) -> Tensor:
    if not label_smoothing and not y.is_floating_point():
        return functional.cross_entropy(scores, y, weight, **settings)
    logs = scores.movedim(1, -1).log_softmax(-1)
    weighted = logs if weight is None else logs * weight
    spread = -weighted.mean(-1) * label_smoothing
    if y.is_floating_point():
        return _reduced(spread - (weighted * y.movedim(1, -1)).sum(-1) * (1 - label_smoothing), **settings)
    kept: Tensor = y != settings["ignore_index"]
    losses: Tensor = (spread - weighted.gather(-1, (y * kept).unsqueeze(-1)).squeeze(-1) * (1 - label_smoothing)) * kept
    if settings["reduction"] != "mean":
        return _reduced(losses, **settings)
    return losses.sum() / (kept if weight is None else weight[y * kept] * kept).sum()


# What the exporter would lose or reject, in operations that it keeps.
_REWRITES: dict[Any, Callable[..., Tensor]] = {
    torch.detach: _stop,
    Tensor.detach: _stop,
    Tensor.data.__get__: _stop,  # type: ignore[attr-defined]
    torch.cumsum: _cumsum,
    Tensor.cumsum: _cumsum,
    torch.diff: _diff,
    Tensor.diff: _diff,
    functional.embedding: _embedding,
    functional.rms_norm: _rms_norm,
    functional.soft_margin_loss: lambda x, y, **settings: _reduced(functional.softplus(-y * x), **settings),
    functional.cross_entropy: _cross_entropy,
    functional.l1_loss: lambda x, y, **settings: _reduced((x - y).abs(), **settings),
    functional.huber_loss: lambda x, y, delta=1.0, **settings: _reduced(_huber(x - y, delta), **settings),
    functional.smooth_l1_loss: lambda x, y, beta=1.0, **settings: _reduced(
        _huber(x - y, beta) / beta if beta else (x - y).abs(), **settings
    ),
    functional.binary_cross_entropy: lambda x, y, **settings: _reduced(
        -y * x.clamp_min(4e-44).log() - (1 - y) * (1 - x).clamp_min(4e-44).log(), **settings
    ),
}


class TraceFixups(torch.overrides.TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = _REWRITES.get(func, func)(*args, **kwargs or {})
        if torch.is_grad_enabled() or not any(each.requires_grad for each in flattened([args, kwargs])):
            return result
        if isinstance(result, tuple):
            return type(result)([_stop(each) if isinstance(each, Tensor) else each for each in result])
        return _stop(result) if isinstance(result, Tensor) else result
