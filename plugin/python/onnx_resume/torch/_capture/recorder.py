"""Stands between the model and `torch.export` while that calls it."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from torch.utils.hooks import RemovableHandle

from onnx_resume._backends.torch import flattened
from onnx_resume._proof.patches import in_this_thread
from onnx_resume.torch._capture.backward import hooked, recording_functions, without_reentrant_checkpoints
from onnx_resume.torch._capture.cond import both_branches
from onnx_resume.torch._capture.guards import Guards, function_name
from onnx_resume.torch._capture.own_operators import RANDOM, STAND_INS
from onnx_resume.torch._capture.python_builtins import with_symbolic_builtins
from onnx_resume.torch._capture.sizes import Simplifier

# To the library, this momentum of batch normalization means momentum=None.
_CUMULATIVE = -1.0
_OF_THE_SHAPE = {"size", "shape", "new_empty", "new_zeros", "new_ones", "new_full"}
_TORCH_FUNCTION_TESTS = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")


class Recorder(TorchFunctionMode):
    """The model keeps its own tensors. Each function gets the graph's in their place, even from a closure."""

    def __init__(self, guards: Guards, simplifier: Simplifier, batch_counters: Collection[Tensor]) -> None:
        super().__init__()
        self._guards, self._batch_counters = guards, set(map(id, batch_counters))
        self._simplifier = simplifier
        self._replaced: dict[int, tuple[Tensor, Tensor]] = {}

    def replace(self, tensor: Tensor, other: Tensor) -> None:
        self._replaced[id(tensor)] = (tensor, other)

    def present(self, tensor: Tensor) -> Tensor:
        while id(tensor) in self._replaced:
            tensor = self._replaced[id(tensor)][1]
        return tensor

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with (
            # Some of these functions lose arguments when they hand themselves to a mode.
            in_this_thread(functional, dict.fromkeys(_TORCH_FUNCTION_TESTS, lambda *_: False)),
            # It takes the size of a packed batch as a number.
            in_this_thread(nn.RNNBase, {"check_hidden_size": lambda *_: None}),
            in_this_thread(nn.RNNBase, {"get_expected_hidden_size": lambda *_: None}),
            in_this_thread(nn.LSTM, {"get_expected_cell_size": lambda *_: None}),
            in_this_thread(torch, {"cond": both_branches}),
            without_reentrant_checkpoints(),
            with_symbolic_builtins(),
            recording_functions(),
            self._guards.watching(),
            self,
        ):
            yield

    def _call(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name == "register_hook":
            with self:
                self.replace(args[0], hooked(args[0], [*args[1:], *kwargs.values()]))
            return RemovableHandle(collections.OrderedDict())
        if name == "data":
            return args[0].detach()
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            return args[0].detach().copy_(args[1].detach())
        if name.startswith("squeeze"):
            self._simplifier.before_squeeze(args[0])
        return STAND_INS.get(func, func)(*args, **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, guards = function_name(func), self._guards
        if name == "__float__" and id(args[0]) in self._batch_counters:
            return 1 / _CUMULATIVE
        args, kwargs = tree_map_only(Tensor, self.present, (args, kwargs or {}))
        if args and isinstance(args[0], Tensor) and guards.takes_value(name, args[0]):
            return guards.value(func, args, kwargs)
        result = self._call(func, name, args, kwargs)
        self._simplifier.after(flattened(result))
        is_in_place = name == "__setitem__" or (bool(args) and result is args[0] and name.endswith("_"))
        if is_in_place or name.startswith(RANDOM) or (name not in _OF_THE_SHAPE and guards.varies([args, kwargs])):
            guards.follow(args[:1] if is_in_place else flattened(result))
        return result
