"""Lets the user's own module be called, and then leaves it as it was."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from onnx_resume._proof.python_state import Reachable, restored

# A larger tensor that is no weight is data.
_MOST_COPIED = 1 << 24


def is_module(value: Any) -> bool:
    return isinstance(value, nn.Module)


def distinct_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers in the order of the layers. A tied one comes once, under its first name."""
    first: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor):
            first.setdefault(id(tensor), (name, tensor))
    return dict(first.values())


class WeightCopies:
    """Copies that stand in for a module's `tensors`.

    A parameter keeps its identity, which hooks and closures rely on, and gets other data. A buffer is replaced.
    """

    def __init__(self, module: nn.Module) -> None:
        self.tensors = list(distinct_tensors(module).values())
        self.saved = [tensor.detach() for tensor in self.tensors]
        index_of = {id(tensor): index for index, tensor in enumerate(self.tensors)}
        self._buffers = [
            (index_of[id(buffer)], layer._buffers, key)
            for layer in module.modules()
            for key, buffer in layer._buffers.items()
            if id(buffer) in index_of
        ]

    def load(self, values: Mapping[int, Tensor]) -> list[Tensor]:
        """Fresh copies of the saved tensors, or of the `values` in their place."""
        loaded = []
        for index, (tensor, saved) in enumerate(zip(self.tensors, self.saved)):
            copy = values.get(index, saved).to(saved, copy=True)
            if isinstance(tensor, nn.Parameter):
                tensor.data = copy
            loaded.append(tensor if isinstance(tensor, nn.Parameter) else copy)
        for index, buffers, key in self._buffers:
            buffers[key] = loaded[index]
        return loaded

    def present(self) -> list[Tensor]:
        """The forward pass may have assigned another tensor to a buffer."""
        found = list(self.tensors)
        for index, buffers, key in self._buffers:
            found[index] = buffers[key]  # type: ignore[assignment]
        return found


@contextlib.contextmanager
def restored_afterwards(
    module: nn.Module, others: Sequence[Any] = (), *, through_code: bool = False
) -> Iterator[WeightCopies]:
    """Puts back the weights, gradients, modes, attributes and random generators of the module and the `others`."""
    copies, reachable = WeightCopies(module), Reachable([module, *others], is_module, through_code=through_code)
    values = [(place, place.get()) for place in reachable.places]
    weights = {id(each): each for _, each in values if isinstance(each, nn.Parameter)}
    weights |= {id(each): each for each in copies.tensors if isinstance(each, nn.Parameter)}
    kept = [(weight, weight.data, weight.grad, weight.requires_grad) for weight in weights.values()]
    generators = [(each, each.get_state()) for _, each in values if isinstance(each, torch.Generator)]
    accelerators = {each.device for each in copies.tensors if each.device.type not in ("cpu", "meta")}
    kind = next(iter(accelerators)).type if accelerators else "cpu"
    with restored(reachable), torch.random.fork_rng(list(accelerators), device_type=kind), torch.inference_mode(False):
        try:
            clones: dict[int, Tensor] = {}
            for place, value in values:
                if type(value) is Tensor and not value.requires_grad and value.numel() <= _MOST_COPIED:
                    place.set(clones[id(value)] if id(value) in clones else clones.setdefault(id(value), value.clone()))
            for layer in module.modules():
                vars(layer).pop("_compiled_call_impl", None)
            for weight, data, _, _ in kept:
                weight.grad = None
                weight.data = data.clone() if through_code else data
            yield copies
        finally:
            for weight, data, gradient, requires_grad in kept:
                weight.data = data
                weight.requires_grad_(requires_grad).grad = gradient
            for generator, state in generators:
                generator.set_state(state)
