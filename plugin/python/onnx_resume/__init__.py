"""Stop training in one framework, and carry on in another on the same loss curve."""

from onnx_resume._export import export
from onnx_resume._native import Error, load_plugin
from onnx_resume._native import version as _version
from onnx_resume._run import Run, Trainer, load

__all__ = ["Error", "Run", "Trainer", "export", "load", "load_plugin"]
__version__ = _version()
