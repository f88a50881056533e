"""ONNX's convolutions and pooling in PyTorch's."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from onnx_resume._native import UnsupportedError

Settings = Mapping[str, Any]


def _pairs(pads: list[int]) -> list[int]:
    """From all beginnings and then all ends, to torch's pairs from the last axis on."""
    half = len(pads) // 2
    return [amount for axis in reversed(range(half)) for amount in (pads[axis], pads[half + axis])]


class _Window:
    def __init__(self, a: Settings, x: Tensor, size: list[int]) -> None:
        self.rank, self.size = len(size), size
        self.strides, self.dilations = a.get("strides", [1] * self.rank), a.get("dilations", [1] * self.rank)
        self.pads = a.get("pads", [0] * 2 * self.rank)
        self.reach = [(extent - 1) * dilation + 1 for extent, dilation in zip(size, self.dilations)]
        if (mode := a.get("auto_pad", "")).startswith("SAME"):
            totals = [
                max((extent - 1) // stride * stride + reach - extent, 0)
                for extent, stride, reach in zip(x.shape[2:], self.strides, self.reach)
            ]
            halves = [total // 2 for total in totals], [total - total // 2 for total in totals]
            self.pads = halves[0] + halves[1] if mode == "SAME_UPPER" else halves[1] + halves[0]

    def padded(self, x: Tensor, fill: float, *, pools: bool) -> tuple[Tensor, list[int]]:
        """The input, and the padding that torch's own function can still add."""
        before = self.pads[: self.rank]
        is_too_wide = pools and any(2 * pad > size for pad, size in zip(before, self.size))
        if before == self.pads[self.rank :] and not is_too_wide:
            return x, before
        return functional.pad(x, _pairs(self.pads), value=fill), [0] * self.rank

    def function(self, name: str) -> Any:
        return getattr(functional, f"{name}{self.rank}d")


def conv(a: Settings, x: Tensor, kernel: Tensor, bias: Tensor | None = None) -> Any:
    window = _Window(a, x, list(kernel.shape[2:]))
    x, padding = window.padded(x, 0, pools=False)
    return window.function("conv")(x, kernel, bias, window.strides, padding, window.dilations, a.get("group", 1))


def conv_transpose(a: Settings, x: Tensor, kernel: Tensor, bias: Tensor | None = None) -> Any:
    window = _Window(a, x, list(kernel.shape[2:]))
    extra = [0] * window.rank + a.get("output_padding", [0] * window.rank)
    whole = window.function("conv_transpose")(
        x, kernel, None, window.strides, 0, 0, a.get("group", 1), window.dilations
    )
    if "output_shape" in a or a.get("auto_pad", "").startswith("SAME"):
        wanted = a.get("output_shape", [extent * stride for extent, stride in zip(x.shape[2:], window.strides)])
        totals = [
            extent + more - target
            for extent, more, target in zip(whole.shape[2:], extra[window.rank :], wanted[-window.rank :])
        ]
        before = [max(total + (a.get("auto_pad") != "SAME_UPPER"), 0) // 2 for total in totals]
        window.pads = before + [total - pad for total, pad in zip(totals, before)]
    y = functional.pad(whole, _pairs([more - pad for more, pad in zip(extra, window.pads)]))
    return y if bias is None else y + bias.view(-1, *[1] * window.rank)


def max_pool(a: Settings, x: Tensor) -> Any:
    window = _Window(a, x, a["kernel_shape"])
    padded, padding = window.padded(x, -math.inf, pools=True)
    settings = window.size, window.strides, padding, window.dilations, bool(a.get("ceil_mode"))
    if a["outputs"] == 1:
        return window.function("max_pool")(padded, *settings)
    # PyTorch counts within a padded plane, and ONNX through the whole input.
    largest, at = window.function("max_pool")(padded, *settings, return_indices=True)
    spatial = list(range(2, x.ndim))[:: -1 if a.get("storage_order") else 1]
    places = torch.arange(x.numel(), device=x.device).view(*x.shape[:2], *(x.shape[axis] for axis in spatial))
    places = window.padded(places.permute(0, 1, *spatial), 0, pools=True)[0]
    return largest, places.flatten(2).gather(2, at.flatten(2)).view_as(at)


def average_pool(a: Settings, x: Tensor) -> Any:
    window = _Window(a, x, a["kernel_shape"])
    is_ceiled = bool(a.get("ceil_mode"))

    def pool(values: Tensor) -> Any:
        if window.reach == window.size:
            values, padding = window.padded(values, 0, pools=True)
            return window.function("avg_pool")(values, window.size, window.strides, padding, is_ceiled)
        values = functional.pad(values, _pairs(window.pads))
        for axis, (reach, stride, dilation) in enumerate(zip(window.reach, window.strides, window.dilations), 2):
            values = values.unfold(axis, reach, stride)[..., ::dilation].mean(-1)
        return values

    if is_ceiled and window.reach != window.size:
        raise UnsupportedError("a dilated AveragePool with ceil_mode needs an input of a fixed size. Pad it instead.")
    return pool(x) if a.get("count_include_pad") or not any(window.pads) else pool(x) / pool(torch.ones_like(x[:1, :1]))
