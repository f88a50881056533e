"""Exports a module's graph with nothing lost that training needs."""

from __future__ import annotations

import copy
import functools
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from onnx_resume._native import Error
from onnx_resume.torch._mending import Mending
from onnx_resume.torch._tensors import flattened

_BRANCHES = "The forward pass branches on a tensor's value. The graph always goes the way that the example went."


def _require_stock_gradients(loss: Tensor) -> None:
    pending, seen = [loss.grad_fn], set()
    while pending:
        if (node := pending.pop()) is None or node in seen:
            continue
        seen.add(node)
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            raise Error(
                f"the model has a gradient of its own, {type(node).__name__}, which a graph cannot hold. Switch "
                "off any checkpointing, or export with graph=False."
            )
        pending += [following for following, _ in node.next_functions]


class _Traced(nn.Module):
    """From the inputs and targets as a list, to the outputs and then the loss."""

    def __init__(
        self, model: nn.Module, x: Any, loss: Callable[..., Tensor] | str | None, forward: Callable[..., Any] | None
    ) -> None:
        super().__init__()
        self.model, self.parts = model, (x, loss, forward)
        self.mending = Mending()

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        (x, loss, forward), given = self.parts, iter(tensors)
        call = functools.partial(forward, self.model) if forward else self.model
        values = [
            next(given) if isinstance(each, Tensor) else each for each in (x.values() if isinstance(x, Mapping) else x)
        ]
        self.mending.follow(tensors)
        with self.mending:
            output = call(**dict(zip(x, values))) if isinstance(x, Mapping) else call(*values)
            total = loss(output, *given) if callable(loss) else None
        outputs = flattened(output)
        if loss is None:
            total = output["loss"] if isinstance(output, Mapping) and "loss" in output else outputs[0]
            if total.numel() != 1:
                raise Error("the model does not return a loss. Pass one as `loss`, with example=(x, y).")
            outputs = [each for each in outputs if each is not total] or [total * 1]
        _require_stock_gradients(outputs[0] if total is None else total)
        return (*outputs, *([] if total is None else [total]))


def _copy_for_training(module: nn.Module) -> nn.Module:
    """It shares the parameters, which tracing only reads."""
    twin = copy.deepcopy(module, {id(parameter): parameter for parameter in module.parameters()})
    return twin if module.training else twin.train()


def idle_statistics(module: nn.Module) -> list[str]:
    """The running means of layers that are in eval mode while the module trains."""
    layers = module.named_modules() if module.training else ()
    return [
        f"{name}.running_mean".lstrip(".")
        for name, layer in layers
        if not layer.training and getattr(layer, "running_mean", None) is not None
    ]


def export_graph(
    module: nn.Module,
    example: Any,
    loss: Callable[..., Tensor] | str | None,
    forward: Callable[..., Any] | None,
    path: Path,
) -> list[str]:
    """Returns the assumptions. Unless `loss` is a name, the last output is "loss". Parameters are inputs."""
    import onnx

    x, targets = (example, ()) if loss is None else (example[0], example[1:])
    x = x if isinstance(x, (Mapping, list, tuple)) else (x,)
    targets = tuple(flattened(targets)) if callable(loss) else ()
    named = x.items() if isinstance(x, Mapping) else zip(["x"] if len(x) == 1 else [f"x{i}" for i in range(len(x))], x)
    inputs = {name: each for name, each in named if isinstance(each, Tensor)}
    inputs |= zip(["y"] if len(targets) == 1 else [f"y_{i}" for i in range(len(targets))], targets)
    device = next(module.parameters()).device
    axes = {
        name: {0: "batch"} | ({1: f"{name}_length"} if each.ndim == 2 and not each.is_floating_point() else {})
        for name, each in inputs.items()
        if each.ndim > 0
    }

    for name, parameter in module.named_parameters():
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            raise Error(
                f"{name} has a hook on its gradient, which a graph cannot hold. Remove it, or export with graph=False."
            )
    twin = _copy_for_training(module)
    traced = _Traced(twin, x, loss, forward)
    with (
        warnings.catch_warnings(),
        torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
        torch.enable_grad(),
    ):
        warnings.simplefilter("ignore")
        try:
            torch.onnx.export(
                traced,
                tuple(each.to(device) for each in inputs.values()),
                path,
                dynamo=False,
                training=torch.onnx.TrainingMode.PRESERVE,
                do_constant_folding=False,
                export_params=False,
                opset_version=17,
                input_names=list(inputs),
                dynamic_axes=axes,
            )
        except RuntimeError as error:
            raise Error(
                f"PyTorch cannot export the model: {str(error)[:400].rstrip('.')}. Pass a graph of your own as "
                "`graph`, or "
                "graph=False."
            ) from error
    before = dict(module.named_buffers())
    for name, buffer in twin.named_buffers():
        if (
            name in before
            and not name.endswith(("running_mean", "running_var", "num_batches_tracked"))
            and not torch.equal(buffer, before[name])
        ):
            raise Error(f"the forward pass changes {name}, which a graph cannot follow. Export with graph=False.")

    model = onnx.load(path)
    count = len(model.graph.output) - (not isinstance(loss, str))
    for output, name in zip(
        model.graph.output, [*(["output"] if count == 1 else (f"output_{i}" for i in range(count))), "loss"]
    ):
        model.graph.node.append(onnx.helper.make_node("Identity", [output.name], [name]))
        output.name = name
    for given in model.graph.input if traced.mending.takes_length else ():  # The trace holds len() as a number.
        for axis in axes.get(given.name, ()):
            given.type.tensor_type.shape.dim[axis].dim_value = inputs[given.name].shape[axis]
    model.metadata_props.add(key="onnx_resume.mended")
    onnx.save(model, path)
    return [_BRANCHES] if traced.mending.branches else []
