"""ONNX's operators in PyTorch's. Each takes the node's attributes and then its inputs, with None for an absent one."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from onnx_resume._program import TYPE_NAMES
from onnx_resume.torch import _windows
from onnx_resume.torch._resize import resize
from onnx_resume.torch._windows import Settings


def _without_attributes(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda _, *inputs: function(*inputs)


def _folded(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda _, *inputs: functools.reduce(function, inputs)


def _reduction(function: Callable[[Tensor, list[int]], Tensor]) -> Callable[..., Tensor]:
    """`function` keeps the axes."""

    def reduce(a: Settings, x: Tensor, axes: Tensor | None = None) -> Tensor:
        listed = a.get("axes", []) if axes is None else axes.tolist()
        if x.ndim == 0 or (not listed and a.get("noop_with_empty_axes")):
            return function(x[None], [0])[0]  # Nothing is summed, but a square is still taken.
        listed = listed or list(range(x.ndim))
        result = function(x, listed)
        return result if a.get("keepdims", 1) else result.squeeze(listed)

    return reduce


def _product(x: Tensor, axes: list[int]) -> Tensor:
    return functools.reduce(lambda part, axis: part.prod(axis, keepdim=True), axes, x)


def _pad(a: Settings, x: Tensor, pads: Tensor, fill: Tensor | None = None, axes: Tensor | None = None) -> Tensor:
    listed, mode = range(x.ndim) if axes is None else axes.tolist(), a.get("mode", "constant")
    for axis, (before, after) in zip(listed, pads.view(2, -1).T.tolist()):
        if before == after == 0:
            continue
        if mode == "constant":
            value = 0 if fill is None else fill.item()
            x = functional.pad(x.movedim(axis, -1), (before, after), value=value).movedim(-1, axis)
            continue
        # Negative amounts crop first.
        x = x.narrow(axis, max(-before, 0), x.shape[axis] + min(before, 0) + min(after, 0))
        last = x.shape[axis] - 1
        at = torch.arange(-max(before, 0), last + 1 + max(after, 0), device=x.device)
        sources = {"edge": at.clamp(0, last), "wrap": at % (last + 1), "reflect": last - (last - at.abs()).abs()}
        x = x.index_select(axis, sources[mode])
    return x


def _slice(
    _: Settings, x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None
) -> Tensor:
    for i, (start, end) in enumerate(zip(starts.tolist(), ends.tolist())):
        axis, step = i if axes is None else int(axes[i]) % x.ndim, 1 if steps is None else int(steps[i])
        picked = range(x.shape[axis])[start:end:step]
        if step > 0:
            x = x[(slice(None),) * axis + (slice(picked.start, picked.stop, step),)]
        else:
            x = x.index_select(axis, torch.tensor(picked, dtype=torch.int64, device=x.device))
    return x


def _reshape(a: Settings, x: Tensor, shape: Tensor) -> Tensor:
    copies = not a.get("allowzero")
    return x.reshape([x.shape[axis] if size == 0 and copies else size for axis, size in enumerate(shape.tolist())])


def _unsqueeze(_: Settings, x: Tensor, axes: Tensor) -> Tensor:
    return functools.reduce(torch.unsqueeze, sorted(axis % (x.ndim + len(axes)) for axis in axes.tolist()), x)


def _from_front(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    return torch.where(indices < 0, indices + x.shape[axis], indices).long()


def _gather(a: Settings, x: Tensor, indices: Tensor) -> Tensor:
    axis = a.get("axis", 0) % x.ndim
    picked = x.index_select(axis, _from_front(x, indices, axis).flatten())
    return picked.reshape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])


def _scatter(a: Settings, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    axis = a.get("axis", 0)
    reduction = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}.get(a.get("reduction", ""))
    indices = _from_front(x, indices, axis)
    return x.scatter_reduce(axis, indices, updates, reduction) if reduction else x.scatter(axis, indices, updates)


def _cumulative_sum(a: Settings, x: Tensor, axis: Tensor) -> Tensor:
    along = int(axis)
    total = (
        x.flip(along).cumsum(along, dtype=x.dtype).flip(along) if a.get("reverse") else x.cumsum(along, dtype=x.dtype)
    )
    return total - x if a.get("exclusive") else total


def _gemm(a: Settings, x: Tensor, y: Tensor, bias: Tensor | None = None) -> Any:
    x, y = x.T if a.get("transA") else x, y.T if a.get("transB") else y
    alpha = a.get("alpha", 1)
    return alpha * (x @ y) if bias is None else torch.addmm(bias, x, y, beta=a.get("beta", 1), alpha=alpha)


def _layer_norm(a: Settings, x: Tensor, scale: Tensor, bias: Tensor | None = None) -> Tensor:
    """The library has written any other than that over the last axis in plain operators."""
    shape = x.shape[-1:]
    bias = None if bias is None else bias.expand(shape)
    return functional.layer_norm(x, shape, scale.expand(shape), bias, a.get("epsilon", 1e-5))


def _depth_to_space(a: Settings, x: Tensor) -> Tensor:
    block = a["blocksize"]
    by_channel = x if a.get("mode") == "CRD" else x.unflatten(1, (block * block, -1)).transpose(1, 2).flatten(1, 2)
    return functional.pixel_shuffle(by_channel, block)


def _one_hot(a: Settings, indices: Tensor, depth: Tensor, values: Tensor) -> Tensor:
    classes = torch.arange(int(depth), device=indices.device)
    hits = torch.where(indices < 0, indices + depth, indices).long()[..., None] == classes
    return torch.where(hits, values[1], values[0]).movedim(-1, a.get("axis", -1))


def _argument(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def find(a: Settings, x: Tensor) -> Tensor:
        axis, keep = a.get("axis", 0), bool(a.get("keepdims", 1))
        if a.get("select_last_index"):
            return x.shape[axis] - 1 - function(x.flip(axis), axis, keep)
        return function(x, axis, keep)

    return find


def _top(a: Settings, x: Tensor, count: Tensor) -> list[Tensor]:
    """Of equal elements, ONNX takes the first."""
    axis = a.get("axis", -1)
    return [
        each.narrow(axis, 0, int(count)) for each in x.sort(dim=axis, descending=bool(a.get("largest", 1)), stable=True)
    ]


def _split(a: Settings, x: Tensor, sizes: Tensor | None = None) -> Any:
    return x.chunk(a["outputs"], a.get("axis", 0)) if sizes is None else x.split(sizes.tolist(), a.get("axis", 0))


_SAME_NAME = """Abs Acos Acosh Add Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor IsNaN Log MatMul Mul Neg Reciprocal
    Relu Round Sigmoid Sign Sin Sinh Sqrt Sub Tan Tanh Where"""
_TORCH_NAMES = {name: name.lower() for name in _SAME_NAME.split()}
_TORCH_NAMES |= {name: f"logical_{name.lower()}" for name in ("And", "Or", "Xor", "Not")}
_TORCH_NAMES |= {f"Bitwise{name}": f"bitwise_{name.lower()}" for name in ("And", "Or", "Xor", "Not")}
_TORCH_NAMES |= {"Equal": "eq", "Less": "lt", "LessOrEqual": "le", "Greater": "gt", "GreaterOrEqual": "ge"}

OPERATORS: dict[str, Callable[..., Any]] = {
    **{op: _without_attributes(getattr(torch, name)) for op, name in _TORCH_NAMES.items()},
    "ArgMax": _argument(torch.argmax),
    "ArgMin": _argument(torch.argmin),
    "AveragePool": _windows.average_pool,
    "Cast": lambda a, x: x.to(getattr(torch, TYPE_NAMES[a["to"]])),
    "Clip": lambda _, x, low=None, high=None: x if low is None and high is None else x.clamp(low, high),
    "Concat": lambda a, *parts: torch.cat(parts, a["axis"]),
    "ConstantOfShape": lambda a, shape: (
        a.get("value", torch.zeros(1, device=shape.device)).reshape(()).expand(shape.tolist())
    ),
    "Conv": _windows.conv,
    "ConvTranspose": _windows.conv_transpose,
    "CumSum": _cumulative_sum,
    "DepthToSpace": _depth_to_space,
    "Div": lambda _, x, y: torch.div(x, y, rounding_mode=None if x.is_floating_point() else "trunc"),
    "Einsum": lambda a, *inputs: torch.einsum(a["equation"], *inputs),
    "Elu": lambda a, x: functional.elu(x, a.get("alpha", 1.0)),
    "Expand": lambda _, x, shape: x.expand(torch.broadcast_shapes(x.shape, shape.tolist())),
    "Flatten": lambda a, x: x.reshape(math.prod(x.shape[: a.get("axis", 1)]), -1),
    "Gather": _gather,
    "GatherElements": lambda a, x, indices: x.gather(a.get("axis", 0), _from_front(x, indices, a.get("axis", 0))),
    "Gelu": lambda a, x: functional.gelu(x, approximate=a.get("approximate", "none")),
    "Gemm": _gemm,
    "GlobalAveragePool": lambda _, x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "GlobalMaxPool": lambda _, x: x.amax(list(range(2, x.ndim)), keepdim=True),
    "HardSigmoid": lambda a, x: functional.hardtanh(a.get("alpha", 0.2) * x + a.get("beta", 0.5), 0, 1),
    "Identity": lambda _, x: x.view_as(x),
    "IsInf": lambda a, x: (
        (x.isposinf() & bool(a.get("detect_positive", 1))) | (x.isneginf() & bool(a.get("detect_negative", 1)))
    ),
    "LayerNormalization": _layer_norm,
    "LeakyRelu": lambda a, x: functional.leaky_relu(x, a.get("alpha", 0.01)),
    "LogSoftmax": lambda a, x: x.log_softmax(a.get("axis", -1)),
    # At a tie the first input gets the gradient, as in our own rule.
    "Max": _folded(lambda x, y: torch.where(x < y, y, x)),
    "MaxPool": _windows.max_pool,
    "Mean": lambda _, *inputs: sum(inputs) / len(inputs),
    "Min": _folded(lambda x, y: torch.where(x > y, y, x)),
    "Mod": lambda a, x, y: torch.fmod(x, y) if a.get("fmod") else torch.remainder(x, y),
    "NonZero": lambda _, x: x.nonzero().T,
    "OneHot": _one_hot,
    "Pad": _pad,
    "Pow": lambda _, x, y: torch.pow(x, y).to(x.dtype),
    "PRelu": lambda _, x, slope: torch.where(x > 0, x, x * slope),
    "Range": lambda _, start, end, step: torch.arange(
        start.item(), end.item(), step.item(), dtype=start.dtype, device=start.device
    ),
    "ReduceL1": _reduction(lambda x, axes: x.abs().sum(axes, keepdim=True)),
    "ReduceL2": _reduction(lambda x, axes: torch.linalg.vector_norm(x, dim=axes, keepdim=True)),
    "ReduceLogSumExp": _reduction(lambda x, axes: x.logsumexp(axes, keepdim=True)),
    "ReduceMax": _reduction(lambda x, axes: x.amax(axes, keepdim=True)),
    "ReduceMean": _reduction(lambda x, axes: x.mean(axes, keepdim=True)),
    "ReduceMin": _reduction(lambda x, axes: x.amin(axes, keepdim=True)),
    "ReduceProd": _reduction(_product),
    "ReduceSum": _reduction(lambda x, axes: x.sum(axes, keepdim=True, dtype=x.dtype)),
    "ReduceSumSquare": _reduction(lambda x, axes: x.square().sum(axes, keepdim=True)),
    "Reshape": _reshape,
    "Resize": resize,
    "ScatterElements": _scatter,
    "Selu": lambda a, x: a.get("gamma", 1.05070102) * functional.elu(x, a.get("alpha", 1.67326319)),
    "Shape": lambda a, x: torch.tensor(x.shape[a.get("start") : a.get("end")], dtype=torch.int64, device=x.device),
    "Size": lambda _, x: torch.tensor(x.numel(), device=x.device),
    "Slice": _slice,
    "Softmax": lambda a, x: x.softmax(a.get("axis", -1)),
    "Softplus": _without_attributes(functional.softplus),
    "Softsign": _without_attributes(functional.softsign),
    "Split": _split,
    "Squeeze": lambda _, x, axes=None: x.squeeze() if axes is None else x.squeeze(axes.tolist()),
    "StopGradient": _without_attributes(torch.detach),
    "Sum": _folded(torch.add),
    "Tile": lambda _, x, repeats: x.repeat(repeats.tolist()),
    "TopK": _top,
    "Transpose": lambda a, x: x.permute(a.get("perm", list(reversed(range(x.ndim))))),
    "Trilu": lambda a, x, offset=0: (torch.triu if a.get("upper", 1) else torch.tril)(x, int(offset)),
    "Unsqueeze": _unsqueeze,
}
