"""Stop training in one framework and resume in another, on the same loss curve."""

from onnx_resume._background import wait_for_saves
from onnx_resume._convert import convert
from onnx_resume._export import export
from onnx_resume._native import (
    CorruptError,
    Error,
    InternalError,
    InvalidError,
    ResourceError,
    UnsupportedError,
    load_plugin,
)
from onnx_resume._native import version as _version
from onnx_resume._options import ExportOptions
from onnx_resume._run import LoweredStep, Run, Trainer, load, merge
from onnx_resume._verify import Verification, verify

__all__ = ["ExportOptions", "LoweredStep", "Run", "Trainer", "Verification"]
__all__ += ["convert", "export", "load", "load_plugin", "merge", "verify", "wait_for_saves"]
__all__ += ["CorruptError", "Error", "InternalError", "InvalidError", "ResourceError", "UnsupportedError"]
__version__ = _version()
