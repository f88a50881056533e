"""ONNX's Resize in PyTorch: `interpolate` where the two agree, and else a weighted sum along each axis."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from onnx_resume._native import UnsupportedError
from onnx_resume.torch._windows import Settings


def _sources(coordinates: str, extent: int, size: int, scale: float) -> Tensor:
    """Where in the input each element of the output lies."""
    at = torch.arange(size, dtype=torch.float32)
    if coordinates == "asymmetric":
        return at / scale
    if coordinates == "align_corners":
        return at * (extent - 1) / max(size - 1, 1)
    if coordinates == "pytorch_half_pixel" and size == 1:
        return at
    shift = (extent - size / scale) / 2 if coordinates == "half_pixel_symmetric" else 0
    return (at + 0.5) / scale - 0.5 + shift


def _taps(a: Settings, sources: Tensor, extent: int, scale: float) -> tuple[Tensor, Tensor]:
    """For each element of the output, the indices that it reads and their weights."""
    sharpness = min(scale, 1) if a.get("antialias") else 1
    reach = math.ceil((2 if a["mode"] == "cubic" else 1) / sharpness)
    indices = sources.floor()[:, None] + torch.arange(1 - reach, reach + 1)
    d, c = (indices - sources[:, None]).abs() * sharpness, a.get("cubic_coeff_a", -0.75)
    weights = (1 - d).clamp(min=0)
    if a["mode"] == "cubic":
        weights = torch.where(d <= 1, ((c + 2) * d - c - 3) * d * d + 1, (((d - 5) * d + 8) * d - 4) * c * (d < 2))
    if a.get("exclude_outside"):
        weights = weights * (indices >= 0) * (indices < extent)
    return indices, weights / weights.sum(1, keepdim=True)


def _along(a: Settings, x: Tensor, axis: int, size: int, scale: float) -> Tensor:
    extent = x.shape[axis]
    sources = _sources(a["coordinate_transformation_mode"], extent, size, scale)

    def picked(indices: Tensor) -> Tensor:
        return x.movedim(axis, -1)[..., indices.clamp(0, extent - 1).long().to(x.device)]

    if a["mode"] == "nearest":
        rounding = a.get("nearest_mode", "round_prefer_floor")
        nearest = {"floor": sources.floor(), "ceil": sources.ceil(), "round_prefer_ceil": (sources + 0.5).floor()}
        return picked(nearest.get(rounding, (sources - 0.5).ceil())).movedim(-1, axis)
    indices, weights = _taps(a, sources, extent, scale)
    return (picked(indices) * weights.to(x)).sum(-1).movedim(-1, axis)


def _is_like_interpolate(a: Settings, x: Tensor, scales: list[float]) -> bool:
    coordinates = a["coordinate_transformation_mode"]
    if a["mode"] == "nearest":
        is_usual = (coordinates, a.get("nearest_mode")) == ("asymmetric", "floor")
    else:
        is_usual = coordinates in ("half_pixel", "pytorch_half_pixel", "align_corners") and not a.get("antialias")
        is_usual &= a.get("cubic_coeff_a", -0.75) == -0.75 and not a.get("exclude_outside")
    ranks = (4,) if a["mode"] == "cubic" else (3, 4, 5)
    return is_usual and x.ndim in ranks and scales[:2] == [1, 1] and all(scale % 1 == 0 for scale in scales)


def resize(a: Settings, x: Tensor, _: Any = None, scales: Tensor | None = None, sizes: Tensor | None = None) -> Any:
    a = {"mode": "nearest", "coordinate_transformation_mode": "half_pixel", **a}
    coordinates = a["coordinate_transformation_mode"]
    if coordinates.startswith("tf_") or a.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise UnsupportedError("a Resize that crops or keeps the aspect ratio needs your own module in to_torch.")
    shape, factors = list(x.shape), [1.0] * x.ndim
    for i, axis in enumerate(a.get("axes", range(x.ndim))):
        if sizes is not None and sizes.numel():
            shape[axis], factors[axis] = int(sizes[i]), int(sizes[i]) / x.shape[axis]
        elif scales is not None:
            shape[axis], factors[axis] = int(scales[i] * x.shape[axis]), float(scales[i])
    if shape == list(x.shape):
        return x
    if _is_like_interpolate(a, x, factors):
        if a["mode"] == "nearest":
            return functional.interpolate(x, shape[2:])
        name = ["", "bi", "tri"][x.ndim - 3] + a["mode"]
        return functional.interpolate(x, shape[2:], mode=name, align_corners=coordinates == "align_corners")
    for axis, (size, scale) in enumerate(zip(shape, factors)):
        if scale != 1:
            x = _along(a, x, axis, size, scale)
    return x
