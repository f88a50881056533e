"""Which layers the user's loop trains in training mode. A module in eval mode may just have been validated."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn
from torch.optim import SGD, Optimizer


def weight_states(optimizers: Sequence[Optimizer]) -> list[dict[str, Any]]:
    """Some optimizers keep other things beside those."""
    return [own for each in optimizers for key, own in each.state.items() if isinstance(key, Tensor)]


def update_counts(optimizers: Sequence[Optimizer]) -> list[int]:
    return [int(state["step"]) for state in weight_states(optimizers) if "step" in state]


@dataclass(frozen=True)
class Modes:
    """The `training` of each submodule. `is_guess` says that nothing shows that the loop calls `train()`."""

    flags: tuple[bool, ...]
    is_guess: bool = False

    @classmethod
    def of(cls, module: nn.Module, *, is_guess: bool = False) -> Modes:
        return cls(tuple(layer.training for layer in module.modules()), is_guess)

    @contextlib.contextmanager
    def applied(self, module: nn.Module) -> Iterator[None]:
        before = [(layer, layer.training) for layer in module.modules()]
        try:
            for layer, flag in zip(module.modules(), self.flags):
                layer.training = flag
            yield
        finally:
            for layer, flag in before:
                layer.training = flag


def _has_stepped(optimizers: Sequence[Optimizer]) -> bool | None:
    """None for plain SGD, which keeps nothing."""
    states = weight_states(optimizers)
    groups = [(each, group) for each in optimizers for group in each.param_groups]
    if any(state and state.get("step", 1) != 0 for state in states):
        return True
    return None if any(isinstance(each, SGD) and not group["momentum"] for each, group in groups) else False


def _counted_this_loop(counter: Tensor, updates: int) -> bool:
    # Making it and loading it are two changes in place. A pretrained count has had no others.
    batches = int(counter)
    return batches > 0 and (batches == updates or (batches >= updates and counter._version > min(batches, 2)))


def _find_modes(module: nn.Module, optimizers: Sequence[Optimizer]) -> bool:
    """Sets them, and returns whether they are a guess."""
    stepped = _has_stepped(optimizers)
    if module.training or (stepped and any(layer.training for layer in module.modules())):
        return False
    module.train()
    if stepped is False:
        return False
    updates = max(update_counts(optimizers), default=0)
    counters = {layer: getattr(layer, "num_batches_tracked", None) for layer in module.modules() if layer.training}
    norms = {layer: counter for layer, counter in counters.items() if isinstance(counter, Tensor)}
    trains = any(_counted_this_loop(counter, updates) for counter in norms.values())
    for layer, counter in norms.items():
        if (stepped or trains) and counter == 0 and isinstance(layer, nn.modules.batchnorm._BatchNorm):
            layer.eval()
    return not trains


def loop_modes(
    module: nn.Module, training: bool | None, optimizers: Sequence[Optimizer] = (), freeze: Sequence[str] = ()
) -> Modes:
    """`training` is what the user says of the loop. A layer whose running mean is in `freeze` is in eval mode."""
    with Modes.of(module).applied(module):
        is_guess = training is None and _find_modes(module, optimizers)
        if training is not None and training != module.training:
            module.train(training)
        for name in statistics_of(module, training=True):
            if any(fnmatchcase(name, pattern) for pattern in freeze):
                module.get_submodule(name.rpartition(".")[0]).eval()
        return Modes.of(module, is_guess=is_guess)


def statistics_of(module: nn.Module, *, training: bool) -> list[str]:
    """The running means of the layers that are in that mode."""
    return [
        f"{name}.running_mean".lstrip(".")
        for name, layer in module.named_modules()
        if layer.training == training and getattr(layer, "running_mean", None) is not None
    ]
