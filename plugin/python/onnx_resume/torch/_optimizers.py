"""Our own optimizer and scheduler, which continue any run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from onnx_resume._backends.torch import LIBRARY, library_on, to_numbers, to_tensor
from onnx_resume._interpreter.update import Update
from onnx_resume._links import Links
from onnx_resume._native import InvalidError, UnsupportedError
from onnx_resume._run import Run

_LOOKUPS = "onnx_resume_lookups"


def track_lookup(table: Tensor, ids: Tensor, rows: Tensor) -> None:
    """Keeps the gradient of each looked-up row for a rule that needs it before repeated ids are added up."""
    if rows.requires_grad:
        rows.register_hook(
            lambda gradient: vars(table).setdefault(_LOOKUPS, []).append((gradient.flatten(0, -2), ids.flatten()))
        )


def groups_of(run_groups: Sequence[Sequence[str]], links: Links, tensors: Sequence[Tensor]) -> list[dict[str, Any]]:
    """A weight that packs several of the run's is listed once."""
    unlisted = dict(enumerate(tensors))
    return [
        {"params": [unlisted.pop(at) for name in names for at in links.targets_of[name] if at in unlisted]}
        for names in run_groups
    ]


class ExactOptimizer(torch.optim.Optimizer):
    """Executes a run's own update, with its clipping, averaging and constraints. `lr` is the current learning rate."""

    def __init__(self, run: Run, links: Links, tensors: Sequence[Tensor]) -> None:
        self._outline, self._links = run._ask("outline"), links
        self._update = update = Update(self._outline, rates_are_given=True)
        groups = groups_of(
            [[parameter["name"] for parameter in group["parameters"]] for group in update.groups], links, tensors
        )
        super().__init__([group | {"lr": own["base"]} for group, own in zip(groups, update.groups)], {})
        self._tensors = {target: tensors[target] for name in update.parameters for target in links.targets_of[name]}
        saved = run.state()
        rest = {entry["name"] for entry in update.state}
        for name, parameter in update.parameters.items():
            owner = self._owner(name)
            self.state[owner].update(
                {slot: to_tensor(saved[slot]).to(owner.device) for slot in parameter["slots"].values()}
            )
            rest -= set(parameter["slots"].values())
        self.param_groups[0]["counters"] = {name: saved[name].item() for name in sorted(rest & {*update.counters})}
        # The state of a whole optimizer belongs to no parameter.
        self.param_groups[0]["shared"] = {name: to_tensor(saved[name]) for name in sorted(rest - {*update.counters})}
        described = [group for each in run.description["optimizers"] for group in each["groups"]]
        self._is_scheduled = any(group["learning_rate"]["schedules"] for group in described)
        self._traced: dict[str, set[str]] = {}
        for group in (each for each in described if each["rule"]["kind"] == "traced"):
            self._traced.setdefault(group["rule"]["name"], set()).update(group["parameters"])
        # In a run from PyTorch, each weight counts only the updates in which it had a gradient.
        if run.description["source"].get("framework") == "torch":
            self.param_groups[0]["missed_updates"] = dict.fromkeys(update.parameters, 0)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {
            key: getattr(self, key) for key in ("_outline", "_links", "_update", "_tensors", "_is_scheduled", "_traced")
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """PyTorch would cast each slot to the type of its weight."""
        super().load_state_dict(state_dict)
        for saved, group in zip(state_dict["param_groups"], self.param_groups):
            for index, weight in zip(saved["params"], group["params"]):
                slots = state_dict["state"].get(index, {})
                self.state[weight].update({name: slot.to(weight.device, copy=True) for name, slot in slots.items()})

    def _owner(self, name: str) -> Tensor:
        return self._tensors[self._links.targets_of[name][0]]

    def counters(self) -> tuple[int, list[int]]:
        """The batches so far, and the count of each of the run's optimizers."""
        counters = self.param_groups[0]["counters"]
        return counters["step"], [counters[name] for name in self._update.counts]

    def run_state(self) -> dict[str, Tensor]:
        """The slots and counters, in the run's names and layout."""
        slots = {name: value for own in self.state.values() for name, value in own.items()}
        device = next(iter(self._tensors.values())).device
        slots |= {name: value.to(device) for name, value in self.param_groups[0].get("shared", {}).items()}
        return slots | {name: torch.tensor(value) for name, value in self.param_groups[0]["counters"].items()}

    def zero_grad(self, set_to_none: bool = True) -> None:
        for tensor in self._tensors.values():
            vars(tensor).pop(_LOOKUPS, None)
        super().zero_grad(set_to_none)

    def _following(self, state: dict[str, Any], gradients: dict[str, Any], stepped: Sequence[str]) -> dict[str, Any]:
        """The next state, in which each of the `stepped` weights has seen its own count."""
        update, rates = self._update, [group["lr"] for group in self.param_groups]
        missed = self.param_groups[0].get("missed_updates", {})
        groups = [{each["name"] for each in group["parameters"]} for group in update.groups]
        if missed and self._is_scheduled and any(group and group.isdisjoint(stepped) for group in groups):
            raise UnsupportedError(
                "a whole parameter group has no gradient, as when two optimizers take turns, and the run's schedule "
                'would count each turn as a batch. Export it with schedule="hold", and set the learning rates yourself.'
            )
        for name in (name for name, weights in self._traced.items() if weights.isdisjoint(stepped)):
            raise UnsupportedError(
                f"no weight of {name} has a gradient, as when optimizers take turns, and this step would count for it "
                "too. Pass your own optimizers to to_torch, as a list."
            )
        following: dict[str, Any] = {}
        for lag in {missed.get(name, 0) for name in stepped}:
            result = update(
                library_on(self._owner(stepped[0]).device),
                state | {name: state[name] - lag for name in update.counts},
                gradients,
                rates,
            )
            own = [name for name in stepped if missed.get(name, 0) == lag]
            own += [slot for name in own for slot in update.parameters[name]["slots"].values()]
            following = result | following | {name: result[name] for name in own}
            following |= {name: result[name] + lag for name in update.counts}
        for name in missed.keys() - stepped:
            missed[name] += int(following[update.counts[0]] - state[update.counts[0]])
        return following

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        update, state = self._update, self.run_state()
        reached = {
            target: tensor.grad.to_dense() for target, tensor in self._tensors.items() if tensor.grad is not None
        }
        if not reached:
            return loss
        scale = state[update.scale] if update.scale else 1
        every = {at: reached[at] if at in reached else torch.zeros_like(each) for at, each in self._tensors.items()}
        dense = self._links.back(LIBRARY, every)
        gradients: dict[str, Any] = {
            name: gradient * scale if update.scale else gradient for name, gradient in dense.items()
        }
        for name in (name for name, parameter in update.parameters.items() if parameter["sparse"]):
            if lookups := vars(self._owner(name)).pop(_LOOKUPS, None):
                rows, ids = (torch.cat(parts) for parts in zip(*lookups))
                gradients[name] = (rows * scale, ids)
        stepped = [name for name in update.parameters if reached.keys() & self._links.targets_of[name]]
        following = self._following(state | self._links.back(LIBRARY, self._tensors), gradients, stepped)

        # As in any torch optimizer, a weight without a gradient is passed over.
        for target, value in self._links.there(LIBRARY, following).items():
            if target in reached:
                self._tensors[target].copy_(value)
                own = self.state[self._tensors[target]]
                own.update({slot: following[slot] for slot in own})
        self.param_groups[0]["shared"] = {name: following[name] for name in self.param_groups[0].get("shared", ())}
        self.param_groups[0]["counters"] = {
            name: following.get(name, state[name]).item() for name in self.param_groups[0]["counters"]
        }
        return loss


class Exact:
    """Gives an ExactOptimizer the interface of `Stock`. It counts the batches itself."""

    def __init__(self, run: Run, links: Links, tensors: Sequence[Tensor]) -> None:
        self.optimizer = ExactOptimizer(run, links, tensors)
        self.parts = [self.optimizer]

    def counters(self, _batches: int) -> tuple[int, list[int]]:
        return self.optimizer.counters()

    def run_state(self, _batches: int) -> dict[str, Any]:
        return {name: to_numbers(value) for name, value in self.optimizer.run_state().items()}

    def missed_updates(self, _batches: int) -> dict[str, int]:
        """For each weight, how many updates it has had no gradient in since the resume."""
        return dict(self.optimizer.param_groups[0].get("missed_updates", {}))

    def edited_groups(self) -> list[dict[str, Any]]:
        """It has no setting but the learning rate."""
        return [{} for _ in self.optimizer.param_groups]


class Schedule(torch.optim.lr_scheduler.LRScheduler):
    """Sets the learning rates, and any scheduled momentum. Step it after every batch, whatever the source did."""

    def __init__(
        self, run: Run, optimizer: torch.optim.Optimizer, counters: Callable[[int], tuple[int, list[int]]]
    ) -> None:
        self.optimizer, self._run, self._counters = optimizer, run, counters
        self.load_state_dict({"last_epoch": run.step})

    def step(self, epoch: int | None = None) -> None:
        self.load_state_dict({"last_epoch": self.last_epoch + 1})
        if self._refusal:
            raise InvalidError(self._refusal)

    def count_update(self, *_: Any) -> None:
        """A hook for an optimizer whose learning rate the user's own scheduler sets."""
        self.last_epoch += 1

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.last_epoch = state_dict["last_epoch"]
        step, counts = self._counters(self.last_epoch)
        settings = self._run._ask("schedule", step=step, counts=counts)
        self._refusal = next((each["refusal"] for each in settings if "refusal" in each), None)
        for group, values in zip(self.optimizer.param_groups, settings):
            del values["clock"]
            if "beta1" in values and "betas" in group:
                values["betas"] = (values.pop("beta1"), group["betas"][1])
            group.update({key: value for key, value in values.items() if value is not None and key in group})
        self._last_lr = [group["lr"] for group in self.optimizer.param_groups]
