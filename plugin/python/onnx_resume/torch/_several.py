"""Several optimizers as one object, for a loop that steps them together."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim import Optimizer


class Several(Optimizer):
    """It has no state or group of its own: each is one of the `optimizers`'."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self.__setstate__({"optimizers": list(optimizers), "defaults": {}})

    def __getstate__(self) -> dict[str, Any]:
        return {"optimizers": self.optimizers, "defaults": {}}

    optimizers: list[Optimizer]

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for each in self.optimizers for group in each.param_groups]

    @property
    def state(self) -> Any:  # type: ignore[override]
        return collections.defaultdict(dict, {key: own for each in self.optimizers for key, own in each.state.items()})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for each in self.optimizers:
            each.step()
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        groups = iter(state_dict["param_groups"])
        for each in self.optimizers:
            own = [next(groups) for _ in each.param_groups]
            state = {
                at: state_dict["state"][at] for group in own for at in group["params"] if at in state_dict["state"]
            }
            each.load_state_dict({"state": state, "param_groups": own})
