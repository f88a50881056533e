"""The run that an optimizer from `to_torch` continues, with what the user has changed since."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from onnx_resume._backends.torch import flattened, to_numbers, to_tensor
from onnx_resume._interpreter.library import NUMPY
from onnx_resume._links import Fit
from onnx_resume._live_state import TABLE_STEPS, options_text, to_json
from onnx_resume._native import Array, InvalidError, UnsupportedError
from onnx_resume._proof.gaps import TOLERANCE
from onnx_resume._proof.made_up import made_up
from onnx_resume._proof.source import Objective
from onnx_resume._proof.step import Wording
from onnx_resume._run import Run
from onnx_resume.torch._call import Call
from onnx_resume.torch._example import batches_in
from onnx_resume.torch._modes import loop_modes
from onnx_resume.torch._module import GraphModule
from onnx_resume.torch._optimizers import Exact
from onnx_resume.torch._prove_step import prove_resumed_module
from onnx_resume.torch._restore import restored_afterwards
from onnx_resume.torch._schedulers import Schedulers
from onnx_resume.torch._stock import Stock
from onnx_resume.torch._trace import inner_module, settings_of

_CHANGED = Wording(
    "the module and its loss no longer train as the run that they resumed",
    "If the module has the run's own names, pass `example` and `loss` to trace it anew. Otherwise undo the change, or "
    "export with graph=False.",
)


def _require_same_loss(module: GraphModule, loss: Any, inputs: Sequence[Array], targets: Sequence[Array]) -> None:
    """A module that was built from the graph is the run's model, so only the loss can differ."""
    with restored_afterwards(module) as copies, torch.enable_grad():
        copies.load({})
        output = module.train()(*map(to_tensor, inputs))
        given = [to_tensor(each).to(flattened(output)[0].device) for each in targets]
        weights = [weight for weight in module.parameters() if weight.requires_grad]
        values = [each(output, *given) for each in (module.loss, loss)]
        results = [
            (each, *torch.autograd.grad(each, weights, retain_graph=True, materialize_grads=True)) for each in values
        ]
    ours, theirs = (torch.cat([part.detach().flatten() for part in each]) for each in results)
    if not (ours - theirs).norm() <= TOLERANCE * theirs.norm():
        raise UnsupportedError(
            "`loss` is not the loss of the run that this module was built from, and such a module cannot be traced "
            "anew. Resume with to_torch(your own module), or export with graph=False."
        )


class ResumedRun:
    def __init__(
        self,
        run: Run,
        module: nn.Module,
        named: Mapping[str, Tensor],
        found: Fit,
        call: Call | None,
        adapter: Stock | Exact,
        schedulers: Sequence[Any],
        loss: Callable[..., Tensor],
        scaler: Any,
        plateau: Any,
    ) -> None:
        """The `schedulers` are ours, and then any of the user's that stand in for it."""
        scheduler, *self._own_schedulers = schedulers
        self._plateau, self._call = plateau, call
        self._run, self._module, self._named, self._found = run, module, named, found
        self._adapter, self._scheduler, self._loss, self._scaler = adapter, scheduler, loss, scaler
        self._rates = [float(group["lr"] or 0) for group in adapter.optimizer.param_groups]
        self._members = self._present_members()
        self._settings = self._present_settings(None)

    def _present_members(self) -> list[list[int]]:
        return [list(map(id, group["params"])) for group in self._adapter.optimizer.param_groups]

    def _present_settings(self, training: bool | None) -> list[Any]:
        if isinstance(self._module, GraphModule):
            return []
        with loop_modes(self._module, training).applied(self._module):
            return settings_of(self._module, with_state=False)

    def optimizers_for(self, given: Sequence[Any]) -> list[Any]:
        """Every object that stands for the run's optimizers, if those that are `given` are all of them."""
        whole, parts = self._adapter.optimizer, self._adapter.parts
        if set(given) not in ({whole}, set(parts)):
            raise InvalidError(
                "what to_torch has returned continues a whole run. Pass its `optimizer` alone, or all its `optimizers`."
            )
        return list(dict.fromkeys([whole, *parts]))

    def needs_trace(self, module: nn.Module, graph: Any, example: Any, loss: Any, forward: Any) -> bool:
        """Whether the arguments of `export` ask for another graph. If none would fit, the run's own must do."""
        if module is not inner_module(self._module):
            raise InvalidError(
                "the optimizer is from to_torch, and belongs to another module. Export the one that it returned."
            )
        names = [[term["parameter"] for term in self._found.links.terms.get(at, ())] for at in range(len(self._named))]
        fits = not isinstance(module, GraphModule) and names == [[name] for name in self._named]
        has_own_loss = self._run.description["source"].get("loss") == "loss" or not self._run.outputs
        gives_loss = loss is not None and loss != self._loss
        returns_loss = loss is None and isinstance(batches_in(example)[0], Mapping) and has_own_loss
        return graph is not True or forward is not None or (fits and (gives_loss or returns_loss))

    def require_unchanged(self, module: nn.Module, example: Any, loss: Any, training: bool | None) -> None:
        """Proves the run's graph against the module and the `loss`, if either may have changed."""
        if training is False and isinstance(module, GraphModule):
            raise InvalidError("a module that to_torch has built trains in training mode. Leave `training` out.")
        gives_loss = loss is not None and loss != self._loss
        if gives_loss and not (self._run.outputs and callable(loss) and example is not None):
            raise InvalidError(
                "another `loss` after to_torch must be a function, and needs `example` and a run with a graph."
            )
        settings = self._present_settings(training)
        if not self._run.outputs or (settings == self._settings and not gives_loss):
            return
        run, found = self.revised(), self._found
        batch = found.batch or made_up(run)
        if gives_loss:
            arrays = [found.inputs.back(to_numbers(each)) for each in flattened(batches_in(example)[0])]
            batch = dict(zip(run.inputs + run.targets, arrays))
        if isinstance(module, GraphModule):
            return _require_same_loss(
                module, loss, [batch[name] for name in run.inputs], [batch[name] for name in run.targets]
            )
        which = "the example" if gives_loss else "made-up data"
        objectives: list[Objective] = ["loss"] if gives_loss else ["loss", "outputs"]
        loss = loss or self._loss
        if self._call is None:
            raise InvalidError(
                "the module has changed, and was exported through a `forward`. Pass that, with `example`."
            )
        prove_resumed_module(run, module, found, self._call, loss, batch, which, _CHANGED, objectives, training)
        self._settings = settings

    def _present_state(self) -> dict[str, Any]:
        state = self._adapter.run_state(self._scheduler.last_epoch)
        if self._scaler:
            state["loss_scale/scale"] = self._scaler.get_scale()
            state["loss_scale/good_steps"] = self._scaler.state_dict()["_growth_tracker"]
        module, links = self._module, self._found.links
        current = module.tensors() if isinstance(module, GraphModule) else module.state_dict()
        tensors = {at: to_numbers(current[name]) for at, name in enumerate(self._named) if at in links.terms}
        return state | links.back(NUMPY, tensors)

    def _left_the_schedule(self) -> list[bool]:
        """For each group. A save may come between the optimizer's step and the scheduler's."""
        step, counts = self._adapter.counters(self._scheduler.last_epoch)
        now, before = (
            self._run._ask("schedule", step=max(step - lag, 0), counts=[max(count - lag, 0) for count in counts])
            for lag in (0, 1)
        )

        def is_at(group: Mapping[str, Any], rate: float) -> bool:
            if not self._own_schedulers:
                return math.isclose(group["lr"], rate, abs_tol=1e-19)
            # The run computes its rate in float32.
            return math.isclose(group["lr"], rate, rel_tol=1e-4, abs_tol=1e-6 * group.get("initial_lr", 0))

        return [
            all(each["lr"] is not None and not is_at(group, each["lr"]) for each in pair)
            for group, *pair in zip(self._adapter.optimizer.param_groups, now, before)
        ]

    def revised(
        self,
        schedulers: Sequence[Any] = (),
        schedule_steps: int = TABLE_STEPS,
        forward: Run | None = None,
        *,
        step: int | None = None,
        schedule: Any = None,
        freeze: Sequence[str] = (),
        **options: Any,
    ) -> Run:
        """The run as it is now. `forward` has a new graph for it, and the rest are the arguments of `export`."""
        optimizer, run, links = self._adapter.optimizer, self._run, self._found.links
        if self._present_members() != self._members:
            raise InvalidError(
                "the optimizer has different parameters than it had from to_torch. Export with a new optimizer."
            )
        if schedule not in (None, "hold"):
            raise InvalidError('after to_torch, `schedule` can only be "hold". Pass a scheduler as `scheduler`.')
        schedulers = [each for each in schedulers if each is not self._plateau]
        schedulers = [self._scheduler if each in self._own_schedulers else each for each in schedulers]
        if any(each.optimizer in self._adapter.parts and each.optimizer is not optimizer for each in schedulers):
            raise InvalidError("the run has several optimizers. Make a new scheduler for to_torch's whole `optimizer`.")
        state, edits = self._present_state(), self._adapter.edited_groups()
        if step not in (None, state["step"]):
            raise InvalidError(f"`step` is {step}, but the resumed run is at step {state['step']}. Leave it out.")
        new = Schedulers(
            optimizer, [each for each in schedulers if each is not self._scheduler], schedule_steps, may_be_named=False
        )
        if new.schedulers and self._scheduler in schedulers:
            raise InvalidError(
                "the scheduler from to_torch sets the learning rate by itself. Pass it or your own, not both."
            )

        described = [group for each in run.description["optimizers"] for group in each["groups"]]
        for index, (group, has_left) in enumerate(zip(optimizer.param_groups, self._left_the_schedule())):
            if has_left and self._scheduler in schedulers and not schedule:
                raise InvalidError(
                    f"the learning rate of group {index} is not the scheduler's, whose next step would set it back. "
                    "Step the scheduler after every batch; or leave `scheduler` out to keep this learning rate."
                )
            if new.schedulers or (described[index]["learning_rate"]["schedules"] and (has_left or schedule)):
                edits[index]["lr"] = float(group["lr"])
            elif not described[index]["learning_rate"]["schedules"] and (group["lr"] or 0) != self._rates[index]:
                state[f"{described[index]['name']}/learning_rate"] = float(group["lr"])

        tensors = list(self._named.values())
        frozen = [name for name in run._trained if not any(tensors[at].requires_grad for at in links.targets_of[name])]
        missed = self._adapter.missed_updates(self._scheduler.last_epoch)
        changes = options | {
            "groups": edits if any(edits) else None,
            "freeze": [*freeze, *frozen],
            "plateau": self._plateau and not schedule and to_json(self._plateau.state_dict()),
            "drop_plateau": self._plateau is not None and bool(schedule or new.schedulers),
            "missed_updates": {name: count for name, count in missed.items() if count},
        }
        if new.schedulers and not schedule:
            groups = [to_json({**group, "params": []}) for group in optimizer.param_groups]
            changes["schedulers"] = {"groups": groups, "states": new.states()}
        changes = {key: value for key, value in changes.items() if value}
        run = run.updated(state)
        run = run._revised(options_text(changes), forward) if changes or forward else run
        if "schedulers" in changes:
            new.prove(run, 0)
        return run
