"""Proves that a run updates weights as a live optimizer and its hooks do."""

from __future__ import annotations

import collections
import copy
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim import optimizer as registry

from onnx_resume._backends.torch import to_array, to_numbers
from onnx_resume._failures import REFUSALS
from onnx_resume._native import Array, UnsupportedError
from onnx_resume._proof.record import Record
from onnx_resume._proof.update import LATER, PROOF_RATE, prove_update
from onnx_resume.torch._live_state import run_from_state, stock_name
from onnx_resume.torch._modes import weight_states
from onnx_resume.torch._restore import restored_afterwards
from onnx_resume.torch._traced.contents import Place, copied
from onnx_resume.torch._traced.layout import place_of
from onnx_resume.torch._traced.optimizer import TracedOptimizer, full_name
from onnx_resume.torch._user_code import code_run_by, has_branch

_ALONE = {"no_graph": True, "schedule": "hold", "plain_loop": True}
# Elements of all the weights.
_MOST_IN_FULL = 500_000


def _first_elements(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return copy.deepcopy(value)
    value = value.full_tensor() if hasattr(value, "full_tensor") else value.to_dense()
    return value.detach()[(slice(3),) * value.ndim].to("cpu", torch.float32, copy=True)


def small_copy(optimizer: Optimizer) -> Optimizer:
    """The same optimizer on the first elements of a few weights of each group, without hooks."""
    small = object.__new__(type(optimizer))
    own = {key: value for key, value in vars(optimizer).items() if key != "step"}
    vars(small).update({key: type(value)() if key.endswith("_hooks") else value for key, value in own.items()})
    small.state, small.param_groups = collections.defaultdict(dict), []
    for group in optimizer.param_groups:
        options = {key: copy.deepcopy(value) for key, value in group.items() if key not in ("params", "param_names")}
        options |= {key: False for key in ("fused", "capturable") if key in group}
        small.param_groups.append(options | {"params": []})
        for weight in {weight.ndim: weight for weight in group["params"] if weight.requires_grad}.values():
            tiny = nn.Parameter(_first_elements(weight))
            small.param_groups[-1]["params"].append(tiny)
            small.state[tiny] = {key: _first_elements(value) for key, value in optimizer.state.get(weight, {}).items()}
    return small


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
            self.run = run_from_state(self.names, [self._start], [[]], {}, _ALONE)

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


class _TracedUpdater:
    """On the whole weights, since the step was traced for their shapes."""

    def __init__(self, traced: TracedOptimizer, shares: Sequence[float]) -> None:
        self._traced, self._weights, self._shares = traced, list(traced.weights), shares
        self._copy = self._copied(0)
        start = copy.copy(traced)
        start.optimizer = self._copy
        self._names = [f"weight {index} {list(each.shape)}" for index, each in enumerate(traced.weights)]
        self.run = run_from_state(dict(zip(self._names, traced.weights)), [start], [[]], {}, _ALONE)

    def _copied(self, later: int) -> Optimizer:
        stages = self._traced.layout.stages
        variables = {place_of(entry) for stage in stages for entry in stage if "name" in entry}

        def changed(place: Place, value: Any) -> Any:
            if place.path[0] == "param_groups" and place.path[2:] == ("lr",) and place not in variables:
                return value if value is None else PROOF_RATE * self._shares[place.path[1]]
            if place in variables and (type(value) is int or place.path[-1] == "step"):
                return value + later
            return value.to("cpu", copy=True) if isinstance(value, Tensor) else value

        return copied(self._traced.optimizer, self._traced.weights, self._weights, changed)  # type: ignore[no-any-return]

    def restart(self, weights: Sequence[Array], later: int) -> Mapping[str, Any]:
        self._weights = [nn.Parameter(torch.tensor(new).to(old.dtype)) for new, old in zip(weights, self._weights)]
        self._copy = self._copied(later)
        slots = {each["name"]: each["slots"] for each in self.run.description["parameters"]}
        values = self._traced.layout.read(self._copy, self._weights) or {}
        return {
            f"optimizer/state/{name}" if owner is None else slots[self._names[owner]][name]: to_numbers(each).copy()
            for (owner, name), each in values.items()
            if each.ndim == 0
        }

    def step(self, gradients: Sequence[Array]) -> Sequence[Array]:
        for weight, gradient in zip(self._weights, gradients):
            weight.grad = torch.tensor(gradient).to(weight.dtype)
        self._copy.step()
        return [to_numbers(weight) for weight in self._weights]


def _shares_to_try(traced: TracedOptimizer, rates: Array) -> set[tuple[float, ...]]:
    """The trace gives a group without trained weights the first weight's learning rate. Whether that matters shows
    where the two are furthest apart."""
    trained = set(map(id, traced.weights))
    is_busy = np.array([bool(trained & set(map(id, group["params"]))) for group in traced.optimizer.param_groups])
    first = rates[is_busy.argmax()]
    shares = np.where(is_busy[:, None] | (rates == first), 1, rates / np.maximum(first, 1e-12)).clip(0, 1e3).round(6)
    return {tuple(shares.min(1).tolist()), tuple(shares.max(1).tolist())}


def prove_traced(traced: TracedOptimizer, rates: Array) -> Record:
    """`rates` has a row for each group: its learning rate now and at the next steps."""
    rounding, is_brief = traced.step.rounding, sum(map(torch.numel, traced.weights)) > _MOST_IN_FULL
    is_narrow = any(weight.element_size() == 2 for weight in traced.weights)
    # In 16 bits, the order of a sum shows.
    tolerance = 1e-3 if rounding < 1e-6 else 0.1
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        updaters = (_TracedUpdater(traced, shares) for shares in sorted(_shares_to_try(traced, rates)))
        found = (
            prove_update(each, LATER, tolerance, rounding if is_narrow else 4e-7, is_brief=is_brief)
            for each in updaters
        )
        difference = next(filter(None, found), None)
    if difference:
        raise UnsupportedError(
            f"the trace of {traced.name} does not update weights as that does: {difference}. Its step may depend on "
            "something outside the optimizer object, such as a global. Keep that in its state, and remove any "
            "group without a trained weight."
        )
    return Record([f"The update is {traced.name}'s own, traced along each of its branches."])


def rule_difference(optimizer: Optimizer) -> tuple[str | None, Record]:
    """How it differs from the stock class that it has or is derived from, if it does."""
    name = type(optimizer).__name__
    # Its rule needs a graph that looks rows up.
    if type(optimizer) is torch.optim.SparseAdam or not (updater := _Updater(optimizer)).names:
        return None, Record()
    later = LATER if updater.counts() else ()
    with torch.random.fork_rng([]):
        # Muon rounds to bfloat16, where the order of a sum shows.
        difference = prove_update(updater, later, 0.1 if str(stock_name(optimizer)).endswith("Muon") else 1e-3)
    proved = f"The update is {name}'s, with small and large gradients{', and at later counts' * bool(later)}."
    return difference, Record([proved])


def _adds_branches(optimizer: Optimizer) -> bool:
    """A subclass may differ from its parent only at counts that no proof tries."""
    own, parents = small_copy(optimizer), small_copy(optimizer)
    parents.__class__ = next(
        kind for kind in type(optimizer).__mro__ if f"{kind.__module__}.{kind.__name__}" == stock_name(optimizer)
    )
    if type(own).step is type(parents).step:
        return False

    def choices(each: Optimizer) -> int:
        weights = [weight for group in each.param_groups for weight in group["params"]]
        return TracedOptimizer(each, weights, [], 0).step.choices

    try:
        return choices(own) != choices(parents)
    except REFUSALS:  # As when it keeps a history.
        for weight in (each for group in own.param_groups for each in group["params"]):
            weight.grad = torch.ones_like(weight)
        return any(map(has_branch, code_run_by(own.step)))


def has_known_rule(optimizer: Optimizer) -> bool:
    """A subclass keeps its parent's rule if it only adds something like logging. We have only some forms of
    transformers' Adafactor."""
    name = stock_name(optimizer)
    if name is None or (name == full_name(optimizer) and name.startswith("torch.")):
        return name is not None
    try:
        return rule_difference(optimizer)[0] is None and not _adds_branches(optimizer)
    except REFUSALS:
        return False


def prove_rule(optimizer: Optimizer) -> Record:
    difference, record = rule_difference(optimizer)
    if difference:
        raise UnsupportedError(
            f"{type(optimizer).__name__} updates weights differently from the exported optimizer of that name: "
            f"{difference}. If nothing has patched the class, please report it."
        )
    return record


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
            slots = [
                value for state in weight_states([optimizer]) for value in state.values() if torch.is_tensor(value)
            ]
            tensors = [*module.state_dict().values(), *slots]
            return [settings, [float(each.double().abs().sum()) for each in tensors if torch.is_tensor(each)]]

    if stepped(with_them=True) != stepped(with_them=False):
        names = ", ".join(getattr(each, "__qualname__", type(each).__name__) for each in additions)
        raise UnsupportedError(
            f"a hook on the optimizer's step ({names}) changes weights, gradients or settings, and a run cannot hold "
            "that. Remove it; for clipping by norm, pass `clip_global_norm`."
        )
