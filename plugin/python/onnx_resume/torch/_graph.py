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
from torch.nn import functional

from onnx_resume._native import Error
from onnx_resume.torch._tensors import flattened


class _StopGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        result = x.clone()
        context.mark_non_differentiable(result)
        return result

    @staticmethod
    def symbolic(graph: Any, x: Any) -> Any:
        return graph.op("onnx_resume::StopGradient", x).setType(x.type())


def _stop(x: Tensor) -> Tensor:
    return _StopGradient.apply(x) if x.is_floating_point() else x  # type: ignore[no-untyped-call]


def _embedding(ids: Tensor, table: Tensor, padding_idx: int | None = None, **settings: Any) -> Tensor:
    if settings.get("max_norm") is not None or settings.get("scale_grad_by_freq"):
        raise Error(
            "an embedding has max_norm or scale_grad_by_freq, which a graph cannot hold. Export with graph=False."
        )
    rows = functional.embedding(ids, table)
    return (
        rows if padding_idx is None else torch.where((ids == padding_idx % len(table)).unsqueeze(-1), _stop(rows), rows)
    )


def _diff(x: Tensor, n: int = 1, dim: int = -1, prepend: Tensor | None = None, append: Tensor | None = None) -> Tensor:
    x = torch.cat([part for part in (prepend, x, append) if part is not None], dim)
    before = (slice(None),) * (dim % x.ndim)
    for _ in range(n):
        x = x[(*before, slice(1, None))] - x[(*before, slice(-1))]
    return x


def _cumsum(x: Tensor, *args: Any, **settings: Any) -> Tensor:
    return torch.cumsum(x.long() if x.dtype == torch.bool else x, *args, **settings)


def _reduced(losses: Tensor, reduction: str = "mean", weight: Tensor | None = None, **_: Any) -> Tensor:
    losses = losses if weight is None else losses * weight
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.mean()


def _huber(error: Tensor, delta: float) -> Tensor:
    return torch.where(error.abs() < delta, 0.5 * error * error, delta * (error.abs() - 0.5 * delta))


def _cross_entropy(
    scores: Tensor, y: Tensor, weight: Tensor | None = None, label_smoothing: float = 0.0, **settings: Any
) -> Tensor:
    if not label_smoothing and not y.is_floating_point():
        return functional.cross_entropy(scores, y, weight, **settings)
    logs = scores.movedim(1, -1).log_softmax(-1)
    weighted = logs if weight is None else logs * weight
    spread = -weighted.mean(-1) * label_smoothing
    if y.is_floating_point():
        return _reduced(spread - (weighted * y.movedim(1, -1)).sum(-1) * (1 - label_smoothing), **settings)
    kept = y != settings["ignore_index"]
    losses = (spread - weighted.gather(-1, (y * kept).unsqueeze(-1)).squeeze(-1) * (1 - label_smoothing)) * kept
    return (
        losses.sum() / (kept if weight is None else weight[y * kept] * kept).sum()
        if settings["reduction"] == "mean"
        else _reduced(losses, **settings)
    )


# What the exporter would lose or reject, in operations that it keeps.
_REWRITES: dict[Any, Callable[..., Tensor]] = {
    torch.detach: _stop,
    Tensor.detach: _stop,
    Tensor.data.__get__: _stop,  # type: ignore[attr-defined]
    torch.cumsum: _cumsum,
    Tensor.cumsum: _cumsum,
    torch.diff: _diff,
    Tensor.diff: _diff,
    functional.embedding: _embedding,
    functional.soft_margin_loss: lambda x, y, **settings: _reduced(functional.softplus(-y * x), **settings),
    functional.cross_entropy: _cross_entropy,
    functional.l1_loss: lambda x, y, **settings: _reduced((x - y).abs(), **settings),
    functional.huber_loss: lambda x, y, delta=1.0, **settings: _reduced(_huber(x - y, delta), **settings),
    functional.smooth_l1_loss: lambda x, y, beta=1.0, **settings: _reduced(
        _huber(x - y, beta) / beta if beta else (x - y).abs(), **settings
    ),
    functional.binary_cross_entropy: lambda x, y, **settings: _reduced(
        -y * x.clamp_min(4e-44).log() - (1 - y) * (1 - x).clamp_min(4e-44).log(), **settings
    ),
}


class _Mending(torch.overrides.TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = _REWRITES.get(func, func)(*args, **kwargs or {})
        under_no_grad = not torch.is_grad_enabled() and any(each.requires_grad for each in flattened([args, kwargs]))
        if under_no_grad and type(result) is tuple:
            return tuple(_stop(each) if isinstance(each, Tensor) else each for each in result)
        return _stop(result) if under_no_grad and isinstance(result, Tensor) else result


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

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        (x, loss, forward), given = self.parts, iter(tensors)
        call = functools.partial(forward, self.model) if forward else self.model
        values = [
            next(given) if isinstance(each, Tensor) else each for each in (x.values() if isinstance(x, Mapping) else x)
        ]
        with _Mending():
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
) -> None:
    """Unless `loss` is a name, the graph's last output is "loss". Its parameters are inputs, without values."""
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

    twin = _copy_for_training(module)
    with (
        warnings.catch_warnings(),
        torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
        torch.enable_grad(),
    ):
        warnings.simplefilter("ignore")
        try:
            torch.onnx.export(
                _Traced(twin, x, loss, forward),
                tuple(each.to(device) for each in inputs.values()),
                path,
                dynamo=False,
                training=torch.onnx.TrainingMode.PRESERVE,
                do_constant_folding=False,
                export_params=False,
                opset_version=17,
                input_names=list(inputs),
                dynamic_axes=axes,
                custom_opsets={"onnx_resume": 1},
            )
        except RuntimeError as error:
            raise Error(
                f"PyTorch cannot export the model: {str(error)[:400].rstrip('.')}. Pass a graph of your own as `graph`, or "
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
    model.metadata_props.add(key="onnx_resume.mended")
    onnx.save(model, path)
