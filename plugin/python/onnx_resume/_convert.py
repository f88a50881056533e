"""Converts optimizer configs between frameworks."""

from __future__ import annotations

import ctypes
import json
import os
import warnings
from collections.abc import Mapping
from typing import Any

from onnx_resume import _native
from onnx_resume._live_state import to_json
from onnx_resume._native import PathLike
from onnx_resume._run import with_infinities


def convert(config: Mapping[str, Any] | PathLike, to: str, *, approximate: bool = False) -> dict[str, Any]:
    """Converts an optimizer config to another framework.

    Args:
        config: A dict, its JSON, or the path of a JSON file.
        to: "keras3", "keras2", "keras2-legacy", "torch" or "optax".
        approximate: If no config is exact, return the closest one and warn of each difference.

    Raises:
        UnsupportedError: No built-in optimizer of the target trains the same way.
    """
    text = config if isinstance(config, (str, os.PathLike)) else json.dumps(to_json(config, "config"))
    answer = _native.read(_native.Handle("answer", "convert", text, to, ctypes.c_int(approximate)))[0]
    for difference in answer["differences"]:
        warnings.warn(f"the converted optimizer differs in {difference}", stacklevel=2)
    return dict(with_infinities(answer["config"]))
