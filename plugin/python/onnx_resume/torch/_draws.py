"""Gives a module the proof's random numbers, and notes what else its operations show."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from onnx_resume._backends.torch import flattened
from onnx_resume._native import UnsupportedError
from onnx_resume._proof.patches import in_this_thread
from onnx_resume._proof.source import Draws
from onnx_resume.torch._capture.backward import without_reentrant_checkpoints
from onnx_resume.torch._capture.cond import both_branches

_COARSE = (torch.float16, torch.bfloat16)


@contextlib.contextmanager
def _bernoulli_from(draws: Draws) -> Iterator[None]:
    """Dropout is made of this too, but a run drops the low numbers, and here takes the low ones for a 1.

    A TorchFunctionMode would not leave the source as it is: under one, some functions lose arguments.
    """

    def bernoulli(like: Tensor, p: Any = None, **_: Any) -> Tensor:
        return (torch.from_numpy(draws.uniform(like.shape)).to(like.device) < (like if p is None else p)).to(like.dtype)

    def in_place(like: Tensor, p: Any = 0.5, **_: Any) -> Tensor:
        return like.copy_(bernoulli(like, p))

    with (
        in_this_thread(torch, {"bernoulli": bernoulli}),
        in_this_thread(Tensor, {"bernoulli": bernoulli, "bernoulli_": in_place}),
    ):
        yield


def _settings(func: Any, args: Any, kwargs: Any) -> Any:
    defaults = {each.name: each.default_value for each in func._schema.arguments}
    return defaults | dict(zip(defaults, args)) | kwargs


def _normal(draws: Draws, shape: Any, given: dict[str, Any], device: torch.device) -> Any:
    return torch.from_numpy(draws.normal(shape)).to(device) * given.get("std", 1) + given.get("mean", 0)


def _uniform(draws: Draws, shape: Any, given: dict[str, Any], device: torch.device) -> Any:
    low, high = given.get("from", given.get("low", 0)), given.get("to", given.get("high", 1))
    return torch.from_numpy(draws.uniform(shape)).to(device) * (high - low) + low


def _kept(draws: Draws, shape: Any, given: dict[str, Any], device: torch.device) -> Any:
    return torch.from_numpy(draws.uniform(shape)).to(device) >= 1 - given["p"]


_DISTRIBUTIONS: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(("rand", "rand_like", "uniform_"), _uniform),
    **dict.fromkeys(
        ("randint", "randint_like"), lambda *given: _uniform(*given).floor().clamp(max=given[2]["high"] - 1)
    ),
    **dict.fromkeys(("randn", "randn_like", "normal", "normal_"), _normal),
    "bernoulli_": _kept,
    "exponential_": lambda *given: -torch.log(1 - _uniform(*given)) / given[2]["lambd"],
    "randperm": lambda *given: _uniform(*given).argsort(stable=True),
}


class Operations(TorchDispatchMode):
    def __init__(self, draws: Draws) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._draws = draws
        self.coarse_types: set[torch.dtype] = set()
        # The addresses of the storages that were changed in place.
        self.written: set[int] = set()

    def _random(self, func: Any, args: Any, kwargs: Any) -> Any:
        name, given = func.overloadpacket.__name__, _settings(func, args, kwargs)
        if name == "native_dropout" and given["train"] is not False:
            mask = _kept(self._draws, args[0].shape, {"p": 1 - given["p"]}, args[0].device)
            return args[0] * mask / (1 - given["p"]), mask
        before = torch.get_rng_state()
        result = func(*args, **kwargs)
        if name in _DISTRIBUTIONS:
            return result.copy_(_DISTRIBUTIONS[name](self._draws, result.shape, given, result.device))
        if given.get("generator") is not None or not torch.equal(before, torch.get_rng_state()):
            raise UnsupportedError(
                f"the model draws random numbers with {name}, which a run cannot repeat. Draw them with the data, and "
                "make them an input; or export with graph=False."
            )
        return result

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_random = torch.Tag.nondeterministic_seeded in getattr(func, "tags", ())
        result = self._random(func, args, kwargs or {}) if is_random else func(*args, **kwargs or {})
        if isinstance(result, Tensor) and result.dtype in _COARSE:
            self.coarse_types.add(result.dtype)
        if func._schema.is_mutable:
            for declared, value in zip(func._schema.arguments, args):
                if declared.alias_info and declared.alias_info.is_write:
                    self.written.update(
                        each.untyped_storage().data_ptr() for each in flattened(value) if not each.is_sparse
                    )
        return result


@contextlib.contextmanager
def _unfused_kernels() -> Iterator[None]:
    """Fused attention hides its dropout, and TF32 rounds to 10 bits."""
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        with sdpa_kernel(SDPBackend.MATH), torch.backends.cudnn.flags(enabled=False):
            yield
    finally:
        torch.set_float32_matmul_precision(precision)


@contextlib.contextmanager
def with_draws(draws: Draws, device: torch.device) -> Iterator[Operations]:
    kernels = contextlib.nullcontext() if device.type == "cpu" else _unfused_kernels()
    with (
        kernels,
        torch.enable_grad(),
        without_reentrant_checkpoints(),
        # The real one compiles its branches, and gives the weights of the other a gradient of 0 too.
        in_this_thread(torch, {"cond": both_branches}),
        _bernoulli_from(draws),
        Operations(draws) as operations,
    ):
        yield operations
