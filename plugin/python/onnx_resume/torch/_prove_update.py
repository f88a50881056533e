"""Proves that a run updates weights as a live optimizer and its hooks do."""

from __future__ import annotations

import collections
import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim import optimizer as registry

from onnx_resume._backends.torch import to_array
from onnx_resume._native import Array, UnsupportedError
from onnx_resume._proof.record import Record
from onnx_resume._proof.update import LATER, PROOF_RATE, prove_update
from onnx_resume.torch._live_state import run_from_state, stock_name
from onnx_resume.torch._restore import restored_afterwards


def _first_elements(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return copy.deepcopy(value)
    value = value.full_tensor() if hasattr(value, "full_tensor") else value.to_dense()
    return value.detach()[(slice(3),) * value.ndim].to("cpu", torch.float32, copy=True)


def small_copy(optimizer: Optimizer) -> Optimizer:
    """The same optimizer on the first elements of a few weights of each group, without hooks."""
    copied = object.__new__(type(optimizer))
    own = {key: value for key, value in vars(optimizer).items() if key != "step"}
    vars(copied).update({key: type(value)() if key.endswith("_hooks") else value for key, value in own.items()})
    copied.state, copied.param_groups = collections.defaultdict(dict), []
    for group in optimizer.param_groups:
        options = {key: copy.deepcopy(value) for key, value in group.items() if key not in ("params", "param_names")}
        options |= {key: False for key in ("fused", "capturable") if key in group}
        copied.param_groups.append(options | {"params": []})
        for weight in {weight.ndim: weight for weight in group["params"] if weight.requires_grad}.values():
            tiny = nn.Parameter(_first_elements(weight))
            copied.param_groups[-1]["params"].append(tiny)
            copied.state[tiny] = {key: _first_elements(value) for key, value in optimizer.state.get(weight, {}).items()}
    return copied


class _Updater:
    def __init__(self, optimizer: Optimizer) -> None:
        self._start = small_copy(optimizer)
        for group in self._start.param_groups:
            group["lr"] = PROOF_RATE
        self._copy = self._start
        self.names = {
            f"a weight with {weight.ndim} axes in group {index}": weight
            for index, group in enumerate(self._start.param_groups)
            for weight in group["params"]
        }
        if self.names:
            self.run = run_from_state(
                self.names, [self._start], [[]], {}, {"no_graph": True, "schedule": "hold", "plain_loop": True}
            )

    def _weights(self) -> list[Tensor]:
        return [weight for group in self._copy.param_groups for weight in group["params"]]

    def restart(self, weights: Sequence[Array], later: int) -> Mapping[str, Any]:
        self._copy = small_copy(self._start)
        for weight, value in zip(self._weights(), weights):
            weight.data = torch.tensor(value)
            if "step" in (state := self._copy.state[weight]):
                state["step"] += later
        return {}

    def step(self, gradients: Sequence[Array]) -> Sequence[Array]:
        for weight, gradient in zip(self._weights(), gradients):
            weight.grad = torch.tensor(gradient)
        self._copy.step()
        return [to_array(weight) for weight in self._weights()]

    def counts(self) -> bool:
        """Whether it can be moved to a later count."""
        return all("step" in state for state in self._start.state.values())


def prove_rule(optimizer: Optimizer) -> Record:
    name = type(optimizer).__name__
    # Its rule needs a graph that looks rows up.
    if type(optimizer) is torch.optim.SparseAdam or not (updater := _Updater(optimizer)).names:
        return Record()
    later = LATER if updater.counts() else ()
    with torch.random.fork_rng([]):
        # Muon rounds to bfloat16, where the order of a sum shows.
        difference = prove_update(updater, later, 0.1 if stock_name(optimizer).endswith("Muon") else 1e-3)
    if difference:
        raise UnsupportedError(
            f"{name} does not update weights as {stock_name(optimizer).rpartition('.')[2]} does with its settings: "
            f"{difference}. It probably overrides the update. Use the stock class, or register the rule through the C "
            "interface."
        )
    return Record([f"The update is {name}'s, with small and large gradients{', and at later counts' * bool(later)}."])


def _hook_tables(optimizer: Optimizer) -> list[dict[int, Any]]:
    own: list[Any] = [optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks]
    return [*own, registry._global_optimizer_pre_hooks, registry._global_optimizer_post_hooks]


def additions_to_step(optimizer: Optimizer) -> list[Any]:
    """The user's hooks on `step`, and any function that replaces it, other than a scheduler's wrapper."""
    step = vars(optimizer).get("step")
    replaced = [step] if step and getattr(step, "__wrapped__", None) is not type(optimizer).step else []
    hooks = [hook for table in _hook_tables(optimizer) for hook in table.values()]
    return [each for each in (*hooks, *replaced) if not getattr(each, "__module__", "").startswith("onnx_resume.")]


def require_idle_hooks(module: nn.Module, optimizer: Optimizer) -> None:
    """Takes one real step with them and one without. Weights and gradients are large, so that any limit is met."""
    if not (additions := additions_to_step(optimizer)):
        return

    def stepped(*, with_them: bool) -> list[Any]:
        tables = _hook_tables(optimizer)
        with restored_afterwards(module, [optimizer, *tables, *additions], through_code=True), torch.no_grad():
            if not with_them:
                vars(optimizer).pop("step", None)
                for table in tables:
                    for key in [key for key, hook in table.items() if hook in additions]:
                        del table[key]
            weights = [weight for group in optimizer.param_groups for weight in group["params"] if weight.requires_grad]
            optimizer.state = collections.defaultdict(dict, {w: copy.deepcopy(s) for w, s in optimizer.state.items()})
            torch.manual_seed(0)
            for weight in weights:
                weight.data, weight.grad = 100 * torch.randn_like(weight), 100 * torch.randn_like(weight)
            optimizer.step()
            settings = [
                {key: str(value) for key, value in group.items() if key != "params"} for group in optimizer.param_groups
            ]
            slots = [value for state in optimizer.state.values() for value in state.values() if torch.is_tensor(value)]
            tensors = [*module.state_dict().values(), *slots]
            return [settings, [float(each.double().abs().sum()) for each in tensors if torch.is_tensor(each)]]

    if stepped(with_them=True) != stepped(with_them=False):
        names = ", ".join(getattr(each, "__qualname__", type(each).__name__) for each in additions)
        raise UnsupportedError(
            f"a hook on the optimizer's step ({names}) changes weights, gradients or settings, and a run cannot hold "
            "that. Remove it; for clipping by norm, pass `clip_global_norm`."
        )
