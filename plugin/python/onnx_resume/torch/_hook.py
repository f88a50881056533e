"""The hook with which one of torch's own optimizers follows a run's rule and clipping."""

from __future__ import annotations

import collections
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from onnx_resume import _native
from onnx_resume._run import Run

_CLIPPED = "onnx_resume_clipped"


def _clip(gradients: Sequence[Tensor], clip: Mapping[str, Any]) -> None:
    limit = clip["limit"]
    if clip["kind"] == "clip_value":
        for gradient in gradients:
            gradient.clamp_(-limit, limit)
        return
    for together in [gradients] if clip["kind"] == "clip_global_norm" else [[each] for each in gradients]:
        norm = torch.stack([each.float().square().sum().to(together[0].device) for each in together]).sum().sqrt()
        for gradient in together:
            gradient.mul_((limit / (norm + clip["epsilon"]).clamp_min(limit)).to(gradient.device))


class StepHook:
    def __init__(self, run: Run, plan: Mapping[str, Any], weights: Sequence[Tensor]) -> None:
        """The `weights` are those of all the run's optimizers."""
        self._plan, self._weights = plan, weights
        self._run: Run | None = run
        self._outline: str | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy needs the rule, and not the run's tensors."""
        return vars(self) | {"_run": None, "_outline": self._run._ask("outline") if self._run else self._outline}

    def attach(self, optimizer: Optimizer) -> None:
        optimizer.register_step_pre_hook(self)
        # Optimizer leaves its hooks out of a pickle or a deep copy, and both ask the object before its class.
        vars(optimizer)["__getstate__"] = functools.partial(_state_with_hook, optimizer, self)

    def actions(self, optimizer: Optimizer, index: int) -> Any:
        group = optimizer.param_groups[index]
        if self._plan["own_rule"]:
            return {"forms": {}}
        moment = {
            "group": index,
            "updates": int(
                next((own["step"] for own in map(optimizer.state.get, group["params"]) if own and "step" in own), 0)
            ),
            "lr": float(group["lr"]),
            "previous_lr": float(group.get("previous_lr", group["lr"])),
            "outline": self._outline,
        }
        return _native.ask(self._run._handle if self._run else None, "torch_hook", moment)[0]

    @torch.no_grad()
    def __call__(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
        # A hook runs before the closure that would make the gradients, so it calls that itself.
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        with torch.enable_grad():
            loss = closure() if closure else None
        if self._plan["clips"]:
            self._clip_once(optimizer)
        for index, group in enumerate(optimizer.param_groups if self._plan["hooked"] else ()):
            actions = self.actions(optimizer, index)
            group.update(actions["options"])
            group["previous_lr"] = group["lr"]
            for weight in group["params"]:
                self._edit(weight, optimizer.state[weight], actions)
        return ((args[0], lambda: loss), {}) if closure else None

    def _clip_once(self, optimizer: Optimizer) -> None:
        """Of several optimizers, the first to step clips for all."""
        own = [weight.grad for group in optimizer.param_groups for weight in group["params"] if weight.grad is not None]
        if all(vars(each).pop(_CLIPPED, None) == each._version for each in own):
            return
        gradients = [weight.grad for weight in self._weights if weight.grad is not None]
        for clip in self._plan["clips"]:
            _clip(gradients, clip)
        for each in set(gradients) - set(own):
            vars(each)[_CLIPPED] = each._version

    def _edit(self, weight: Tensor, slots: Mapping[str, Tensor], actions: Mapping[str, Any]) -> None:
        if weight.grad is not None and actions["weight"] != 1:
            weight.mul_(actions["weight"])
        for slot, (factor, addend) in actions["slots"].items():
            stored = slots.get(self._plan["optimizers"][0]["slots"][slot])
            if stored is not None and (factor, addend) != (1, 0):
                stored.mul_(factor).add_(addend if weight.grad is not None else 0)


def _state_with_hook(optimizer: Optimizer, hook: StepHook) -> dict[str, Any]:
    # Hooks that are registered later get keys from 0 on.
    hooks = collections.OrderedDict({-1: hook})
    own = {"_optimizer_step_pre_hooks": hooks, "__getstate__": vars(optimizer)["__getstate__"]}
    return type(optimizer).__getstate__(optimizer) | own
