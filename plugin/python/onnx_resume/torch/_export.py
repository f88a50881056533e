"""Gathers a live PyTorch loop."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from onnx_resume._backends.torch import to_tensor
from onnx_resume._live_state import TABLE_STEPS, to_json
from onnx_resume._native import InvalidError, PathLike
from onnx_resume._proof.made_up import made_up
from onnx_resume._proof.record import SKIPPED, Record
from onnx_resume._run import RESUMED_RUN, Run
from onnx_resume.torch._example import Example, batches_in
from onnx_resume.torch._hook import StepHook
from onnx_resume.torch._live_state import as_list, run_from_checkpoint, run_from_state, unwrapped
from onnx_resume.torch._modes import Modes, loop_modes, statistics_of
from onnx_resume.torch._prove_step import prove_examples
from onnx_resume.torch._prove_update import additions_to_step, prove_rule, require_idle_hooks
from onnx_resume.torch._restore import distinct_tensors
from onnx_resume.torch._schedulers import Schedulers, require_readable, with_counts
from onnx_resume.torch._trace import Trace, inner_module

# They may move in every step, and are proved with the schedule.
_SCHEDULED = ("params", "param_names", "lr", "betas", "momentum")


class _Forward:
    """The model and the loss, as `export` was given them."""

    def __init__(
        self, module: nn.Module, graph: Any, example: Any, loss: Any, forward: Any, dynamic_shapes: Any
    ) -> None:
        if dynamic_shapes is not None and graph is not True:
            raise InvalidError(
                "`dynamic_shapes` is for a graph that is captured now. Pass it to `trace`, or leave it out."
            )
        if isinstance(graph, Trace) and (loss is not None or example is not None or forward is not None):
            raise InvalidError("a traced graph has its own example, loss and forward. Pass them to `trace` only.")
        self.module, self._example, self._loss, self._forward = module, example, loss, forward
        self.graph = Trace(module, example, loss, forward, dynamic_shapes) if graph is True else graph
        self.trace = self.graph if isinstance(self.graph, Trace) else None

    def options(self, modes: Modes) -> dict[str, Any]:
        if self.trace:
            return self.trace.options_for(self.module, modes)
        return {"graph": self.graph, "loss": self._loss} if self.graph else {"no_graph": True}

    def prove(self, run: Run, modes: Modes, trained: set[int]) -> Record:
        if self.trace:
            return self.trace.prove(run, modes, trained)
        # A shard of a model cannot be called by itself.
        if not self.graph or any(hasattr(weight, "full_tensor") for weight in self.module.parameters()):
            return Record()
        like = next(weight for weight in self.module.parameters() if weight.is_floating_point())
        given = batches_in(self._example)
        if self._example is None:
            inputs = [to_tensor(array) for array in list(made_up(run).values())[: len(run.inputs)]]
            given = [([each.to(like.dtype) if each.is_floating_point() else each for each in inputs],)]
        examples = [Example(batch, self._loss, self._forward) for batch in given]
        keys = list(examples[0].inputs)
        names = {} if set(run.inputs) <= set(keys) else dict(zip(keys, run.inputs))
        return prove_examples(run, self.module, modes, examples, names, trained, "outputs", [self._forward])


def _trained(module: nn.Module, optimizers: Sequence[Optimizer], freeze: Sequence[str]) -> set[int]:
    """The ids of the weights that the loop updates."""
    named = module.named_parameters(remove_duplicate=False)
    held = {id(weight) for name, weight in named if any(name == each or fnmatchcase(name, each) for each in freeze)}
    weights = [weight for each in optimizers for group in each.param_groups for weight in group["params"]]
    return {id(weight) for weight in weights if weight.requires_grad} - held


def _signs_of_loop(optimizers: Sequence[Optimizer]) -> dict[str, bool]:
    """PyTorch counts the changes that are made to a tensor in place."""
    weights = [weight for each in optimizers for group in each.param_groups for weight in group["params"]]
    versions = [weight.grad._version for weight in weights if weight.grad is not None]
    return {
        # Clipping changes every gradient, and the backward pass by itself only a few.
        "unclipped": 2 * versions.count(0) > len(versions),
        # Making a weight and loading it are two such changes.
        "is_new": not versions and all(weight._version <= 2 for weight in weights),
    }


def _run_of(
    forward: _Forward,
    modes: Modes,
    optimizers: Sequence[Optimizer],
    states: Sequence[Any],
    extras: Mapping[str, Any],
    options: Mapping[str, Any],
) -> Run:
    module = forward.module
    weights = {name: tensor for name, tensor in module.state_dict(keep_vars=True).items() if isinstance(tensor, Tensor)}
    with modes.applied(module):
        frozen = statistics_of(module, training=False)
    frozen += [name for name, parameter in module.named_parameters() if not parameter.requires_grad]
    options = {**options, "freeze": [*options.get("freeze", ()), *frozen], **forward.options(modes)}
    return run_from_state(weights, optimizers, states, extras, options)


def _graph_alone(forward: _Forward, modes: Modes, trained: set[int], freeze: Sequence[str]) -> Run:
    stand_in = torch.optim.SGD([weight for weight in forward.module.parameters() if id(weight) in trained], 1)
    return _run_of(forward, modes, [stand_in], [[]], {"is_new": True}, {"freeze": freeze})


def export_checkpoint(
    path: PathLike,
    model: nn.Module,
    *,
    loss: Any = None,
    example: Any = None,
    forward: Callable[..., Any] | None = None,
    dynamic_shapes: Mapping[str, Any] | None = None,
    training: bool | None = None,
    prove: bool = True,
    **options: Any,
) -> Run:
    """The module gives the graph, and says what is frozen. It keeps its own weights, on which the graph is proved."""
    if not isinstance(model, nn.Module) or "graph" in options or options.get("no_graph"):
        raise InvalidError("`model` is a torch module that gives the graph. Pass it or `graph`, and not both.")
    module = inner_module(model)
    freeze = [given] if isinstance(given := options.get("freeze") or (), str) else sorted(given)
    modes = loop_modes(module, training is not False, freeze=freeze)
    captured = _Forward(module, True, example, loss, forward, dynamic_shapes)
    trained = {id(weight) for weight in module.parameters() if weight.requires_grad}
    record = captured.prove(_graph_alone(captured, modes, trained, []), modes, trained) if prove else SKIPPED
    options |= {"freeze": freeze, **captured.options(modes)}
    return record.applied_to(run_from_checkpoint(path, distinct_tensors(module), options))


def _prove_updates(
    module: nn.Module, run: Run, scheduled: Sequence[Schedulers], trace: Trace | None, rates: bool
) -> Record:
    record, first_group = Record(), 0
    for each in scheduled:
        groups = each.optimizer.param_groups
        settings = [{key: value for key, value in group.items() if key not in _SCHEDULED} for group in groups]
        objects = [each.optimizer, *each.schedulers, *additions_to_step(each.optimizer)]
        key = ("update", *map(id, objects), repr(to_json(settings)), rates, bool(each.optimizer.state))
        proofs = trace.proofs if trace else {}
        if key not in proofs:
            require_idle_hooks(module, each.optimizer)
            proofs[key] = prove_rule(each.optimizer) + (each.prove(run, first_group) if rates else Record())
        record, first_group = record + proofs[key], first_group + len(groups)
    return record


def export(
    module: nn.Module,
    *,
    optimizer: Any = None,
    scheduler: Any = None,
    loss: Any = None,
    example: Any = None,
    forward: Callable[..., Any] | None = None,
    dynamic_shapes: Mapping[str, Any] | None = None,
    graph: bool | PathLike | Trace = True,
    scaler: Any = None,
    step: int | None = None,
    schedule_steps: int = TABLE_STEPS,
    training: bool | None = None,
    prove: bool = True,
    **options: Any,
) -> Run:
    module, optimizers = inner_module(module), [unwrapped(each, "optimizer") for each in as_list(optimizer)]
    schedulers = [unwrapped(each, "scheduler") for each in as_list(scheduler)]
    if not optimizers:
        raise InvalidError("a module does not know its optimizer. Pass that as `optimizer`.")
    for each in optimizers:
        if not isinstance(each, Optimizer):
            raise InvalidError(
                f"`optimizer` is a {type(each).__name__}. Give a torch.optim.Optimizer, or a list of them."
            )
    if scaler is not None and not hasattr(scaler, "get_scale"):
        raise InvalidError(f"`scaler` is a {type(scaler).__name__}. Give a torch.amp.GradScaler.")
    schedulers = with_counts(schedulers, step, options.get("steps_per_epoch"))
    require_readable(schedulers, optimizers)
    freeze = options["freeze"] = [given] if isinstance(given := options.get("freeze") or (), str) else sorted(given)
    if training is None and isinstance(graph, Trace) and not module.training:
        training = graph.training
    modes, trained = loop_modes(module, training, optimizers, freeze), _trained(module, optimizers, freeze)
    scaled = scaler.state_dict() or None if scaler else None

    if resumed := [getattr(each, RESUMED_RUN) for each in optimizers if hasattr(each, RESUMED_RUN)]:
        if len(optimizers) > 1:
            raise InvalidError("an optimizer from to_torch continues a whole run. Pass it alone, as `optimizer`.")
        revised, traced = {"scaler": scaled, "step": step, **options}, None
        if graph is not False and resumed[0].needs_trace(module, graph, example, loss, forward):
            given = _Forward(module, graph, example, loss, forward, dynamic_shapes)
            traced = _graph_alone(given, modes, trained, freeze)
            traced = (given.prove(traced, modes, trained) if prove else SKIPPED).applied_to(traced)
        elif graph is not False and prove:
            resumed[0].require_unchanged(module, example, loss, training)
        if prove:
            require_idle_hooks(module, optimizers[0])
        return resumed[0].revised(schedulers, schedule_steps, traced, no_graph=graph is False, **revised)  # type: ignore[no-any-return]

    if any(isinstance(hook, StepHook) for each in optimizers for hook in each._optimizer_step_pre_hooks.values()):
        raise InvalidError(
            "the optimizer is a copy of one from to_torch, and has lost its run. Call to_torch again, load the copy's "
            "state_dict into that optimizer, and export that."
        )
    given = _Forward(module, graph, example, loss, forward, dynamic_shapes)
    scheduled = [Schedulers(each, schedulers, schedule_steps, may_be_named=len(optimizers) == 1) for each in optimizers]
    follows_schedulers = not options.get("schedule") and not options.get("fresh_optimizer")
    if scheduled[0].named and not options.get("schedule"):
        options["schedule"] = scheduled[0].named
    states = [each.states() for each in scheduled]
    extras = {"scaler": scaled, "step": step, **_signs_of_loop(optimizers)}
    run = _run_of(given, modes, optimizers, states, extras, options)
    if not prove:
        return SKIPPED.applied_to(run)
    updates = _prove_updates(module, run, scheduled, given.trace, follows_schedulers)
    return (given.prove(run, modes, trained) + updates).applied_to(run)
