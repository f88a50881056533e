"""A module's graph, traced once for many saves."""

from __future__ import annotations

import shutil
import tempfile
import warnings
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn
from torch.nn import functional

from onnx_resume._gather import plain
from onnx_resume._native import Error
from onnx_resume.torch._graph import export_graph

# Other frameworks have these too, so the run keeps their names.
NAMED_LOSSES: list[tuple[str, Any, Any]] = [
    ("mse", functional.mse_loss, nn.MSELoss),
    ("mae", functional.l1_loss, nn.L1Loss),
    ("huber", functional.huber_loss, nn.HuberLoss),
    ("binary_cross_entropy_with_logits", functional.binary_cross_entropy_with_logits, nn.BCEWithLogitsLoss),
    ("cross_entropy", functional.cross_entropy, nn.CrossEntropyLoss),
]


def _name_of(loss: Any, example: Any) -> Any:
    for name, function, kind in NAMED_LOSSES:
        is_default = type(loss) is kind and _settings(loss, with_state=True) == _settings(kind(), with_state=True)
        has_classes_last = name != "cross_entropy" or (example[1].ndim == 1 and not example[1].is_floating_point())
        if (loss is function or is_default) and has_classes_last:
            return name
    return loss


def bare(module: nn.Module) -> nn.Module:
    if isinstance(module, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        return bare(module.module)
    return bare(module._modules["_orig_mod"]) if "_orig_mod" in module._modules else module  # type: ignore[arg-type]


def _settings(module: Any, *, with_state: bool) -> list[Any]:
    """What a trace holds as constants, as far as the layers show it. A run takes the state dict anew at each save."""
    settings: list[Any] = []
    for name, layer in module.named_modules() if isinstance(module, nn.Module) else ():
        own = {key: value for key, value in vars(layer).items() if not key.startswith("_")}
        tensors = {**layer._parameters, **layer._buffers}
        own |= {
            key: tensors[key] for key in (tensors if with_state else layer._non_persistent_buffers_set & {*tensors})
        }
        values = {key: _comparable(value) for key, value in own.items()}
        shapes = {
            key: (each.shape, each.dtype, each.requires_grad) for key, each in tensors.items() if each is not None
        }
        hooks: list[Any] = [list(layer._forward_hooks), list(layer._forward_pre_hooks), list(layer._backward_hooks)]
        hooks += [bool(each._backward_hooks) for each in layer.parameters(recurse=False)]
        settings.append((name, type(layer), values, shapes, hooks))
    return settings


def _comparable(value: Any) -> Any:
    if getattr(value, "ndim", 0) > 0 and hasattr(value, "detach"):
        return hash(value.detach().cpu().double().numpy().tobytes())
    return id(value) if callable(value) else repr(plain(value))


class Trace:
    """What `trace` returns. Pass it to `export` as `graph`."""

    def __init__(self, module: nn.Module, example: Any, loss: Any, forward: Callable[..., Any] | None) -> None:
        if example is None:
            raise Error("tracing the model needs a batch. Pass example=(x, y) and `loss`; or graph=False.")
        self._module, self._example, self._loss, self._forward = module, example, loss, forward
        self._folder = tempfile.mkdtemp()
        weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
        self._traced: list[Any] = []
        self._options: dict[str, Any] = {}
        self.assumptions: list[str] = []
        self.options_for(module)

    def options_for(self, module: nn.Module) -> dict[str, Any]:
        """The graph and the loss. It traces again if a layer or one of its settings has changed."""
        if module is not self._module:
            raise Error("the graph was traced from another module. Trace this one.")
        settings = [_settings(module, with_state=False), _settings(self._loss, with_state=True)]
        if settings != self._traced:
            loss = _name_of(self._loss, self._example) if callable(self._loss) else self._loss
            # A run may still map the earlier file.
            (path := Path(self._folder, "graph.onnx")).unlink(missing_ok=True)
            self.assumptions = export_graph(module, self._example, loss, self._forward, path)
            for assumption in self.assumptions:
                warnings.warn(assumption, stacklevel=5)
            self._traced = settings
            self._options = {"graph": path, "loss": loss if isinstance(loss, str) else "loss"}
        return self._options


def trace(module: nn.Module, *, example: Any, loss: Any = None, forward: Callable[..., Any] | None = None) -> Trace:
    """Traces the module once, so that each `export(module, path, optimizer=..., graph=trace)` only writes tensors."""
    return Trace(bare(module), example, loss, forward)
