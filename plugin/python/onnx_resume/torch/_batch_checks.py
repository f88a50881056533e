"""What PyTorch's functions refuse in a batch, where their ONNX nodes do not show which function it was."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class Range(NamedTuple):
    values: Tensor
    greatest: Any  # The least is 0.
    fault: str  # It goes on from "the array 'x'".

    def holds(self) -> Tensor:
        outside: Tensor = ~((self.values >= 0) & (self.values <= self.greatest))
        return outside.float().sum().eq(0)


_MEND = "Mend the data, or leave those rows out."


def _embedding(input: Tensor, weight: Tensor, *_: Any, **__: Any) -> list[Range]:
    last = int(weight.shape[0]) - 1
    fault = f"holds an id outside 0 to {last}. {_MEND}"
    return [Range(input, last if isinstance(weight, torch.nn.Parameter) else weight.shape[0] - 1, fault)]


def _index_select(input: Tensor, dim: int, index: Tensor, **_: Any) -> list[Range]:
    return [Range(index, input.shape[dim] - 1, f"holds an index that is out of range. {_MEND}")]


def _binary_cross_entropy(input: Tensor, target: Tensor, *_: Any, **__: Any) -> list[Range]:
    cause = "outside 0 to 1, which binary cross-entropy does not take."
    return [Range(target, 1, f"holds a target {cause} Scale it."), Range(input, 1, f"leads to a prediction {cause}")]


RANGES: dict[Any, Callable[..., list[Range]]] = {
    functional.embedding: _embedding,
    torch.index_select: _index_select,
    Tensor.index_select: _index_select,
    functional.binary_cross_entropy: _binary_cross_entropy,
}
