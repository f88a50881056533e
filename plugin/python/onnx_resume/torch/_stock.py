"""Fills optimizers of PyTorch's classes or of the user's with a run's state, and reads that back."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from onnx_resume._backends.torch import to_numbers, to_tensor
from onnx_resume._links import Links
from onnx_resume._live_state import to_json
from onnx_resume._native import Array, InvalidError, UnsupportedError
from onnx_resume._run import RESUMED_RUN, Run, with_infinities
from onnx_resume.torch._hook import StepHook
from onnx_resume.torch._live_state import stock_name
from onnx_resume.torch._modes import update_counts
from onnx_resume.torch._optimizers import groups_of
from onnx_resume.torch._prove_update import has_known_rule
from onnx_resume.torch._several import Several
from onnx_resume.torch._traced.layout import Layout
from onnx_resume.torch._traced.optimizer import full_name

_IMPLEMENTATION = {"foreach", "fused", "capturable", "differentiable"}
_ADAMS = {"torch.optim.Adam", "torch.optim.AdamW"}


def is_of_torch(part: Mapping[str, Any]) -> bool:
    """Whether we can make such an optimizer ourselves."""
    return "places" not in part and str(part["class"]).startswith("torch.optim.")


def _require_class(optimizer: Optimizer, part: Mapping[str, Any]) -> None:
    if "places" in part:  # A class in a script has another module when the script is imported.
        fits = full_name(optimizer).rpartition(".")[2] == part["class"].rpartition(".")[2]
    else:
        # Without the module that the package keeps it in.
        own = re.sub(r"^(torch.optim|transformers)\..*\.", r"\1.", str(stock_name(optimizer)))
        decays = any(group["weight_decay"] for group in part["param_groups"] if "weight_decay" in group)
        fits = (own == part["class"] or ({own, part["class"]} == _ADAMS and not decays)) and has_known_rule(optimizer)
    if not fits:
        raise InvalidError(
            f"the run's optimizer is a {part['class']}, and yours a {full_name(optimizer)}. Pass such a one."
        )
    if hasattr(optimizer, RESUMED_RUN):
        raise InvalidError("`optimizer` continues a run already. Pass a new one.")


class Stock:
    """The plan has a part for each optimizer. A hook makes up for any difference between its rule and the run's."""

    def __init__(
        self, run: Run, plan: Mapping[str, Any], links: Links, tensors: Sequence[Tensor], own: Sequence[Optimizer]
    ) -> None:
        """Without `own` optimizers, it makes them."""
        self._run, self._plan, self._links, self._tensors = run, with_infinities(plan), links, tensors
        self._described = run.description["optimizers"][0]
        self._parameters = {parameter["name"]: parameter for parameter in run.description["parameters"]}
        self._members = [group["parameters"] for group in self._described["groups"]]
        planned = self._plan["optimizers"]
        # For each group, the number of its optimizer.
        self._part_of = [number for number, part in enumerate(planned) for _ in part["param_groups"]]
        groups = groups_of(self._members, links, tensors)
        by_part = [[group for group, of in zip(groups, self._part_of) if of == at] for at in range(len(planned))]
        if own:
            self._require_like(own, by_part)
        self.parts = list(own) or [
            getattr(torch.optim, part["class"].rpartition(".")[2])(its, lr=1.0) for part, its in zip(planned, by_part)
        ]
        self.optimizer = self.parts[0] if len(self.parts) == 1 else Several(self.parts)
        self._hook = StepHook(run, self._plan, [weight for group in groups for weight in group["params"]])

    def _require_like(self, own: Sequence[Optimizer], by_part: Sequence[Sequence[Mapping[str, Any]]]) -> None:
        if len(own) != len(by_part):
            raise InvalidError(f"the run has {len(by_part)} optimizers, and {len(own)} were given. Pass a list of all.")
        trained = {id(weight) for groups in by_part for group in groups for weight in group["params"]}
        for optimizer, part, groups in zip(own, self._plan["optimizers"], by_part):
            _require_class(optimizer, part)
            wanted, given = (
                [{*map(id, group["params"])} & trained for group in each] for each in (groups, optimizer.param_groups)
            )
            if wanted != given:
                listed = "; ".join(", ".join(names[:3]) + ", ..." * (len(names) > 3) for names in self._members)
                raise InvalidError(
                    f"your optimizer has different parameter groups than the run, whose groups are: {listed}. Make it "
                    "with those, from this module; or leave `optimizer` out."
                )

    def fill(self) -> None:
        saved = self._run.state()
        self._shapes = {name: value.shape for name, value in saved.items()}
        settings = [options for part in self._plan["optimizers"] for options in part["param_groups"]]
        for optimizer in self.parts:
            optimizer.state.clear()
        for index, (group, options) in enumerate(zip(self.optimizer.param_groups, settings)):
            given = {
                key: each for key, each in options.items() if each is not None or "places" not in self._part(index)
            }
            group.update({key: tuple(value) if isinstance(value, list) else value for key, value in given.items()})
            if self._plan["hooked"]:
                group["previous_lr"] = group["lr"]
            if "places" not in self._part(index):
                self._fill(index, saved)
        for optimizer, layout, weights, names in self._traced():
            layout.write(optimizer, weights, {key: to_tensor(saved[name]) for key, name in names.items()})
        self._settings = [self._fixed_settings(index) for index in range(len(self._members))]
        for optimizer in self.parts if self._plan["hooked"] or self._plan["clips"] else ():
            self._hook.attach(optimizer)

    def _part(self, index: int) -> Any:
        return self._plan["optimizers"][self._part_of[index]]

    def _state(self, index: int) -> Any:
        return self.parts[self._part_of[index]].state

    def _weight(self, name: str) -> Tensor:
        return self._tensors[self._links.targets_of[name][0]]

    def _traced(self) -> list[tuple[Optimizer, Layout, list[Tensor], dict[Any, str]]]:
        """Each traced optimizer with its weights, and the run's name for each of its variables."""
        found = []
        for number, (optimizer, part) in enumerate(zip(self.parts, self._plan["optimizers"])):
            if "places" not in part:
                continue
            layout = Layout(part["places"])
            weights = [name for names, of in zip(self._members, self._part_of) if of == number for name in names]
            names = {
                (owner, name): self._parameters[weights[owner]]["slots"][name]
                if owner is not None
                else f"{self._described['name']}/state/{name}"
                for owner, name in layout.kinds
            }
            found.append((optimizer, layout, list(map(self._weight, weights)), names))
        return found

    def _options(self, index: int) -> dict[str, Any]:
        """A traced optimizer's are among its contents."""
        group, defaults = self.optimizer.param_groups[index], self.parts[self._part_of[index]].defaults
        return (
            {}
            if "places" in self._part(index)
            else {key: to_json(group[key]) for key in defaults.keys() - _IMPLEMENTATION}
        )

    def _fixed_settings(self, index: int) -> dict[str, Any]:
        """Those of the rule that neither the scheduler nor the hook writes."""
        scheduled = self._described["groups"][index].get("scheduled_settings", {})
        written = {"lr", *scheduled, *self._actions(index).get("options", ())}
        settings = {key: value for key, value in self._options(index).items() if key not in written}
        return settings | ({"betas": settings["betas"][1:]} if "beta1" in scheduled and settings else {})

    def edited_groups(self) -> list[dict[str, Any]]:
        """For each group whose settings the user has changed, the class and its present options."""
        edits: list[dict[str, Any]] = []
        for index, before in enumerate(self._settings):
            changed = sorted(key for key, value in self._fixed_settings(index).items() if value != before[key])
            if changed and not self._plan["own_rule"]:
                raise UnsupportedError(
                    f"`{changed[0]}` has changed since to_torch, in an optimizer that stands in for another "
                    "framework's. Only its learning rate can change. Set it back."
                )
            edits.append({"class": self._part(index)["class"], "options": self._options(index)} if changed else {})
        return edits

    def missed_updates(self, batches: int) -> dict[str, int]:
        _, (count,) = self.counters(batches)
        names = [name for members in self._members for name in members] if self._plan["own_rule"] else []
        everyone = self.optimizer.state
        states = {name: everyone.get(self._weight(name), {}) for name in names}
        return {
            name: count - int(state["step"]) - self._parameters[name].get("missed_updates", 0)
            for name, state in states.items()
            if "step" in state
        }

    def _actions(self, index: int) -> Any:
        return self._hook.actions(self.optimizer, index)

    def _fill(self, index: int, saved: Mapping[str, Array]) -> None:
        forms, group = self._actions(index)["forms"], self.optimizer.param_groups[index]
        for name in self._members[index]:
            parameter = self._parameters[name]
            steps = self._described["count"] - parameter.get("missed_updates", 0)
            # SGD does not dampen its first step, which it tells by the absence of a buffer.
            if steps == 0 and group.get("dampening"):
                continue
            for slot, stored in parameter["slots"].items():
                factor, addend = forms.get(slot, (1, 0))
                for target, value in self._links.slot_there(
                    name, saved[stored] * factor + addend, parameter["shape"]
                ).items():
                    weight, key = self._tensors[target], self._part(index)["slots"][slot]
                    tensor = to_tensor(value, weight if value.ndim else None)
                    if value.ndim and key in self._state(index)[weight]:  # Another part of a packed weight.
                        tensor = tensor + self._state(index)[weight][key]
                    self._state(index)[weight][key] = (
                        tensor.unsqueeze(-1 if key == "row_var" else -2) if key.endswith("_var") else tensor
                    )
                    if self._part(index)["counts_steps"]:
                        is_on_device = group.get("fused") or group.get("capturable")
                        count = torch.tensor(float(steps), device=weight.device if is_on_device else None)
                        self._state(index)[weight]["step"] = count

    def counters(self, batches: int) -> tuple[int, list[int]]:
        """Only the scheduler counts `batches`, and only some optimizers count their updates."""
        counts = update_counts(self.parts)
        count = max(counts, default=self._described["count"] + batches - self._run.step)
        return max(batches, self._run.step + count - self._described["count"]), [count]

    def run_state(self, batches: int) -> dict[str, Any]:
        step, (count,) = self.counters(batches)
        state: dict[str, Any] = {"step": step, f"{self._described['name']}/count": count}
        for optimizer, layout, weights, stored_names in self._traced():
            if (values := layout.read(optimizer, weights)) is None:
                raise UnsupportedError(
                    f"a setting of {type(optimizer).__name__} has changed since to_torch, and only its learning rate "
                    "can. Set it back; or load its state_dict into a new optimizer, and export that."
                )
            state |= {stored_names[key]: to_numbers(value) for key, value in values.items()}
        for index, names in enumerate(self._members):
            forms = self._actions(index)["forms"]
            for name in names if "places" not in self._part(index) else ():
                own = {target: self._state(index)[self._tensors[target]] for target in self._links.targets_of[name]}
                for slot, stored in self._parameters[name]["slots"].items() if all(own.values()) else ():
                    parts = {
                        target: to_numbers(slots[self._part(index)["slots"][slot]]) for target, slots in own.items()
                    }
                    value = self._links.slot_back(name, parts, self._shapes[stored] == self._shapes[name])
                    factor, addend = forms.get(slot, (1, 0))
                    state[stored] = (value.reshape(self._shapes[stored]) - addend) / factor
        return state
