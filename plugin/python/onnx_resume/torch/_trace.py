"""A module's graph, traced and proved once for many saves."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch import nn
from torch.nn import functional

from onnx_resume._failures import reporting
from onnx_resume._live_state import to_json
from onnx_resume._native import InvalidError
from onnx_resume._proof.record import Record
from onnx_resume._proof.source import Objective
from onnx_resume._run import Run
from onnx_resume.torch._call import described_call
from onnx_resume.torch._capture.program import Program, capture
from onnx_resume.torch._example import Example, batches_in
from onnx_resume.torch._modes import Modes, loop_modes
from onnx_resume.torch._prove_step import prove_examples

# Other frameworks have these too, so the run keeps their names.
NAMED_LOSSES: list[tuple[str, Any, Any]] = [
    ("mse", functional.mse_loss, nn.MSELoss),
    ("mae", functional.l1_loss, nn.L1Loss),
    ("huber", functional.huber_loss, nn.HuberLoss),
    ("binary_cross_entropy_with_logits", functional.binary_cross_entropy_with_logits, nn.BCEWithLogitsLoss),
    ("cross_entropy", functional.cross_entropy, nn.CrossEntropyLoss),
]


def _name_of(loss: Any, example: Example) -> Any:
    if not callable(loss) or len(example.targets) != 1:
        return loss
    (target,) = example.targets.values()
    for name, function, kind in NAMED_LOSSES:
        is_default = type(loss) is kind and settings_of(loss, with_state=True) == settings_of(kind(), with_state=True)
        has_classes_last = name != "cross_entropy" or (target.ndim == 1 and not target.is_floating_point())
        if (loss is function or is_default) and has_classes_last:
            return name
    return loss


def inner_module(module: nn.Module) -> nn.Module:
    if isinstance(module, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        return inner_module(module.module)
    return inner_module(module._modules["_orig_mod"]) if "_orig_mod" in module._modules else module  # type: ignore[arg-type]


def settings_of(module: Any, *, with_state: bool) -> list[Any]:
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
    return id(value) if callable(value) else repr(to_json(value))


class Trace:
    """What `trace` returns. Pass it to `export` as `graph`."""

    def __init__(
        self,
        module: nn.Module,
        example: Any,
        loss: Any,
        forward: Callable[..., Any] | None,
        dynamic_shapes: Mapping[str, Any] | None = None,
    ) -> None:
        if example is None:
            raise InvalidError("tracing the model needs a batch. Pass example=(x, y) and `loss`; or graph=False.")
        if not (loss is None or isinstance(loss, str) or callable(loss)):
            raise InvalidError(
                f"`loss` is a {type(loss).__name__}. Give a function of the output and the targets, or a name."
            )
        self._module, self._batches, self._loss, self._forward = module, batches_in(example), loss, forward
        self._examples = [Example(batch, loss, forward) for batch in self._batches]
        self._dynamic_shapes = dynamic_shapes
        self._traced: list[Any] = []
        self._options: dict[str, Any] = {}
        # A module that was traced in training mode has been validated if it is in eval mode later.
        self.training = module.training or None
        # Each proof under a description of what it holds for.
        self.proofs: dict[Any, Record] = {}

    def options_for(self, module: nn.Module, modes: Modes) -> dict[str, Any]:
        """The graph and the loss. It traces again if a layer or one of its settings has changed."""
        if module is not self._module:
            raise InvalidError("the graph was traced from another module. Trace this one.")
        with modes.applied(module):
            settings = [settings_of(module, with_state=False), settings_of(self._loss, with_state=True)]
            if settings != self._traced:
                self._traced, self.proofs = [], {}
                loss = _name_of(self._loss, self._examples[0])
                self._options = {"program": self._captured(loss), "loss": loss if isinstance(loss, str) else "loss"}
                self._options["call"] = described_call(module, self._examples[0])
                self._traced = settings
        return self._options

    def _captured(self, loss: Any) -> Program:
        examples = [Example(batch, loss, self._forward) for batch in self._batches]
        fullest = min(examples, key=lambda each: sum(tensor.shape.count(1) for tensor in each.tensors.values()))
        fullest.demand(examples, self._dynamic_shapes)
        return capture(self._module, fullest, [self._loss, self._forward])

    def prove(self, run: Run, modes: Modes, trained: Collection[int]) -> Record:
        """`run` has the graph from the last `options_for`."""
        if (key := ("step", frozenset(trained))) not in self.proofs:
            # A loss that goes by its name calls the target what it likes.
            names = dict(zip(self._examples[0].targets, run.targets)) if self._options["loss"] != "loss" else {}
            objective: Objective = "outputs" if isinstance(self._loss, str) else "loss"
            others = [self._loss, self._forward]
            self.proofs[key] = prove_examples(
                run,
                self._module,
                modes,
                self._examples,
                names,
                trained,
                objective,
                others,
                self._options["program"].reads,
            )
        return self.proofs[key]


def trace(
    module: nn.Module,
    *,
    example: Any,
    loss: Any = None,
    forward: Callable[..., Any] | None = None,
    dynamic_shapes: Mapping[str, Any] | None = None,
) -> Trace:
    """Traces the module once, so that each `export(module, path, optimizer=..., graph=trace)` only writes tensors.

    The first of those exports proves it.
    """
    with reporting("cannot trace the model"):
        traced = Trace(module := inner_module(module), example, loss, forward, dynamic_shapes)
        traced.options_for(module, loop_modes(module, None))
        return traced
