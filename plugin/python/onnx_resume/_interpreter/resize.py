"""ONNX's Resize, as a weighted sum along each axis."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from onnx_resume._interpreter.library import Library, Settings, type_name
from onnx_resume._native import Array, UnsupportedError


def _sources(coordinates: str, extent: int, size: int, scale: float) -> Array:
    """Where in the input each element of the output lies."""
    at = np.arange(size, dtype="float32")
    if coordinates == "asymmetric":
        return at / scale
    if coordinates == "align_corners":
        return np.asarray(at * (extent - 1) / max(size - 1, 1))
    if coordinates == "pytorch_half_pixel" and size == 1:
        return at
    shift = (extent - size / scale) / 2 if coordinates == "half_pixel_symmetric" else 0
    return (at + 0.5) / scale - 0.5 + shift


def _taps(a: Settings, sources: Array, extent: int, scale: float) -> tuple[Array, Array]:
    """For each element of the output, the indices that it reads and their weights."""
    sharpness = min(scale, 1) if a.get("antialias") else 1
    reach = math.ceil((2 if a["mode"] == "cubic" else 1) / sharpness)
    indices = np.floor(sources) + np.arange(1 - reach, reach + 1)[:, None]
    d, c = np.abs(indices - sources) * sharpness, a.get("cubic_coeff_a", -0.75)
    weights = np.maximum(1 - d, 0)
    if a["mode"] == "cubic":
        weights = np.where(d <= 1, ((c + 2) * d - c - 3) * d * d + 1, (((d - 5) * d + 8) * d - 4) * c * (d < 2))
    if a.get("exclude_outside"):
        weights = weights * (indices >= 0) * (indices < extent)
    return indices, weights / weights.sum(0)


def _along(xp: Library, a: Settings, x: Any, axis: int, size: int, scale: float) -> Any:
    extent = x.shape[axis]
    sources = _sources(a["coordinate_transformation_mode"], extent, size, scale)

    def picked(indices: Array) -> Any:
        return xp.take(x, xp.asarray(indices.clip(0, extent - 1).astype("int64")), axis)

    if a["mode"] == "nearest":
        rounding = a.get("nearest_mode", "round_prefer_floor")
        nearest = {"floor": np.floor(sources), "ceil": np.ceil(sources), "round_prefer_ceil": np.floor(sources + 0.5)}
        return picked(nearest.get(rounding, np.ceil(sources - 0.5)))
    indices, weights = _taps(a, sources, extent, scale)
    factors = xp.asarray(weights.astype("float32").reshape(*weights.shape, *[1] * (x.ndim - 1 - axis)))
    return xp.sum(picked(indices) * xp.cast(factors, type_name(x)), axis=axis)


def resize(xp: Library, a: Settings, x: Any, _: Any = None, scales: Any = None, sizes: Any = None) -> Any:
    a = {"mode": "nearest", "coordinate_transformation_mode": "half_pixel", **a}
    coordinates = a["coordinate_transformation_mode"]
    if coordinates.startswith("tf_") or a.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise UnsupportedError("a Resize that crops or keeps the aspect ratio needs your own model, or run.trainer().")
    for i, axis in enumerate(a.get("axes", range(x.ndim))):
        extent = x.shape[axis]
        # TensorFlow may not know the number of rows, which stays.
        if extent is None and (scales[i] == 1 if scales else axis == 0):
            continue
        if extent is None:
            raise UnsupportedError("TensorFlow must know the size of what is resized. Compile with run_eagerly=True.")
        size, scale = (
            (int(sizes[i]), int(sizes[i]) / extent) if sizes else (int(np.float32(scales[i]) * extent), scales[i])
        )
        if scale != 1:
            x = _along(xp, a, x, axis % x.ndim, size, scale)
    return x
