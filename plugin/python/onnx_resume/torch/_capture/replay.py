"""What a tensor or a size of the capture is on the example. `torch.export` by itself knows only shapes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.utils._python_dispatch import _disable_current_modes

from onnx_resume._native import UnsupportedError
from onnx_resume.torch._capture.places import caller, described

# They switch what the capture under way relies on.
_SKIPPED = ("_set_grad_enabled", "_enter_autocast", "_exit_autocast", "_record_function")


@contextlib.contextmanager
def outside_capture() -> Iterator[None]:
    with torch._C.DisableTorchFunction(), _disable_current_modes(), torch.no_grad():
        yield


class Replay:
    """Executes the graph as far as it has been captured, and only once the model asks for a value."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self._inputs = iter(inputs)
        self._values: dict[fx.Node, Any] = {}

    def value_of(self, symbolic: Any) -> Any:
        if isinstance(symbolic, Tensor) and not isinstance(symbolic, FakeTensor):
            return symbolic
        if (mode := get_proxy_mode()) is None:  # An operator itself is asking.
            raise UnsupportedError(
                f"at {described(caller())}, the number of results depends on the batch's values, as in a loop over the "
                'experts that a batch uses. In transformers, leave out experts_implementation="eager".'
            )
        tracer: Any = mode.tracer
        slot = get_proxy_slot(symbolic, tracer)
        wanted = (slot.proxy if isinstance(symbolic, Tensor) else slot.force()).node
        interpreter = fx.Interpreter(tracer.root, garbage_collect_values=False, graph=tracer.graph)
        interpreter.env = self._values
        with outside_capture():
            for node in (each for each in tracer.graph.nodes if each not in self._values):
                if node.op == "placeholder":
                    self._values[node] = next(self._inputs)
                elif not any(name in str(node.target) for name in _SKIPPED):
                    self._values[node] = interpreter.run_node(node)
        return self._values[wanted]
