"""Operators that stand in a captured graph for what `torch.export` would lose."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import SymInt, Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

_library = torch.library.Library("onnx_resume", "FRAGMENT")
ops = torch.ops.onnx_resume
# How the names of PyTorch's random functions begin, apart from dropout.
RANDOM = ("rand", "bernoulli", "normal", "uniform", "exponential")


def _define(schema: str, real: Callable[..., Any], fake: Callable[..., Any] | None = None) -> None:
    name = schema.partition("(")[0]
    _library.define(schema)
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"onnx_resume::{name}", fake or real, lib=_library)


# The nodes between these two are a backward function. It takes the `cotangents` to the `gradients` of the `inputs`.
_define("cotangents(Tensor[] values) -> Tensor[]", lambda values: [torch.ones_like(each) for each in values])
_define(
    "with_gradients(Tensor[] values, Tensor[] cotangents, Tensor[] inputs, Tensor[] gradients) -> Tensor[]",
    lambda values, *_: [each.clone() for each in values],
)


def _new_size() -> Any:
    return torch.library.get_ctx().new_dynamic_size()


def _recurrent(x: Tensor, states: Any, *settings: Any, direction_at: int = -2) -> tuple[Tensor, ...]:
    states = [states] if isinstance(states, Tensor) else states
    output = x.new_empty(*x.shape[:-1], states[0].shape[-1] * (2 if settings[direction_at] else 1))
    return output, *map(torch.empty_like, states)


def _packed_recurrent(rows: Tensor, _batch_sizes: Tensor, *others: Any) -> tuple[Tensor, ...]:
    return _recurrent(rows, *others, direction_at=-1)


def _pack(x: Tensor, lengths: Tensor, _batch_first: bool) -> tuple[Tensor, Tensor]:
    return x.new_empty(_new_size(), *x.shape[2:]), lengths.new_empty(_new_size())


def _unpack(rows: Tensor, batch_sizes: Tensor, batch_first: bool, _fill: Any, length: int) -> tuple[Tensor, Tensor]:
    count = _new_size()
    shape = (count, length) if batch_first else (length, count)
    return rows.new_empty(*shape, *rows.shape[1:]), batch_sizes.new_empty(count)


def _ctc_loss(
    scores: Tensor, _targets: Any, _frames: Any, _letters: Any, _blank: int = 0, reduction: int = 1, *_: Any
) -> Tensor:
    return scores.new_empty(scores.shape[1:-1] if reduction == 0 else ())


# PyTorch finds the shapes of these by running a loop or by reading lengths, and would keep the example's.
_SHAPES: dict[str, Callable[..., Any]] = {
    **{f"{kind}.input": _recurrent for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu")},
    **{f"{kind}.data": _packed_recurrent for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu")},
    "_pack_padded_sequence": _pack,
    "_pad_packed_sequence": _unpack,
    "ctc_loss.Tensor": _ctc_loss,
}
# From a function of PyTorch's to an operator that means the same.
STAND_INS: dict[Any, Callable[..., Any]] = {}
for _name, _shapes in _SHAPES.items():
    _packet, _, _overload = _name.partition(".")
    _real = getattr(getattr(torch.ops.aten, _packet), _overload or "default")
    _define(
        str(_real._schema).removeprefix("aten::").replace("int total_length", "SymInt total_length"), _real, _shapes
    )
    STAND_INS[getattr(torch, _packet)] = getattr(ops, _packet)


def _with_tensor_lengths(scores: Tensor, targets: Tensor, *others: Any) -> Any:
    lengths: Sequence[Any] = [each if isinstance(each, Tensor) else torch.tensor(each) for each in others[:2]]
    return ops.ctc_loss(scores, targets, *lengths, *others[2:])


def _convolution(function: Any, *args: Any, **kwargs: Any) -> Any:
    """PyTorch would keep a guard for each test by which it picks a kernel, and so refuse a batch of one row."""
    given = dict(zip(("input", "weight"), args)) | kwargs
    x, weight = given["input"], given["weight"]
    if not isinstance(x, FakeTensor):
        return function(*args, **kwargs)
    if isinstance(weight.shape[1], int):
        int(x.shape[1 - weight.ndim])
    with x.fake_mode.shape_env.suppress_guards():  # type: ignore[union-attr]
        return function(*args, **kwargs)


def _pool(function: Any, adaptive: Any, axes: int, *args: Any, **kwargs: Any) -> Any:
    """A window's size must be a number. But in `max_pool1d(x, x.size(2))` it stands for the whole input."""
    given = dict(zip(("input", "kernel_size", "stride", "padding"), args)) | kwargs
    x, size = given["input"], given["kernel_size"]
    sizes = list(size) if isinstance(size, Sequence) else [size] * axes
    is_whole = not given.get("padding") and all(map(statically_known_true, map(operator.eq, sizes, x.shape[-axes:])))
    if is_whole and any(isinstance(each, SymInt) for each in sizes):
        return adaptive(x, 1)
    return function(*args, **kwargs)


for _axes in (1, 2, 3):
    for _kind, _home in (("max", torch), ("avg", functional)):
        _real, _adaptive = (
            getattr(_home, f"{_kind}_pool{_axes}d"),
            getattr(functional, f"adaptive_{_kind}_pool{_axes}d"),
        )
        STAND_INS[_real] = functools.partial(_pool, _real, _adaptive, _axes)
STAND_INS[torch.ctc_loss] = _with_tensor_lengths
for _name in (f"conv{kind}{axes}d" for kind in ("", "_transpose") for axes in (1, 2, 3)):
    STAND_INS[getattr(torch, _name)] = functools.partial(_convolution, getattr(torch, _name))
