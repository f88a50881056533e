"""Export from PyTorch and resume in it."""

from onnx_resume._run import TorchResumed as Resumed
from onnx_resume.torch._module import GraphModule
from onnx_resume.torch._optimizers import ExactOptimizer, Schedule
from onnx_resume.torch._trace import Trace, trace

__all__ = ["ExactOptimizer", "GraphModule", "Resumed", "Schedule", "Trace", "trace"]
