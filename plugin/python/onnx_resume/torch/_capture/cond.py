"""`torch.cond` in a capture, as both of its branches and a choice between their results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map, tree_map_only

from onnx_resume._backends.torch import flattened


class _Gate(TorchFunctionMode):
    """Detaches what a branch reads from outside unless it is taken, so that not even a NaN gradient gets out."""

    def __init__(self, is_taken: Tensor) -> None:
        super().__init__()
        self._is_taken = is_taken
        self._inside: dict[int, tuple[Tensor, Tensor]] = {}

    def _gated(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._inside and tensor.requires_grad:
            self._inside[id(tensor)] = (tensor, torch.where(self._is_taken, tensor, tensor.detach()))
        return self._inside.get(id(tensor), (None, tensor))[1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Tensor, self._gated, (args, kwargs or {}))
        result = func(*args, **kwargs)
        self._inside |= {id(each): (each, each) for each in flattened(result)}
        return result


def both_branches(
    pred: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], operands: Sequence[Any] = ()
) -> Any:
    if not isinstance(pred, Tensor):
        return (true_fn if pred else false_fn)(*operands)
    holds, results = pred.reshape(()).bool(), []
    for branch, is_taken in ((true_fn, holds), (false_fn, ~holds)):
        with _Gate(is_taken):
            results.append(branch(*operands))
    return tree_map(lambda yes, no: torch.where(holds, yes, no.reshape(yes.shape)), *results)
