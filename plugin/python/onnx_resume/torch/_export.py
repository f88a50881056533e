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
from onnx_resume._native import InvalidError, PathLike, UnsupportedError
from onnx_resume._proof.made_up import made_up
from onnx_resume._proof.record import SKIPPED, Record
from onnx_resume._run import RESUMED_RUN, Run
from onnx_resume.torch._example import Example, batches_in
from onnx_resume.torch._hook import StepHook
from onnx_resume.torch._live_state import as_list, run_from_checkpoint, run_from_state, unwrapped
from onnx_resume.torch._modes import Modes, loop_modes, statistics_of
from onnx_resume.torch._prove_step import prove_examples
from onnx_resume.torch._prove_update import (
    additions_to_step,
    has_known_rule,
    prove_rule,
    prove_traced,
    require_idle_hooks,
)
from onnx_resume.torch._restore import distinct_tensors
from onnx_resume.torch._schedulers import Schedulers, require_readable, with_counts
from onnx_resume.torch._trace import Trace, inner_module
from onnx_resume.torch._traced.optimizer import TracedOptimizer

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
    optimizers: Sequence[Optimizer | TracedOptimizer],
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


def _with_rules(
    scheduled: Sequence[Schedulers], trained: set[int], used: Callable[[], set[int]], options: Mapping[str, Any]
) -> list[Optimizer | TracedOptimizer]:
    """Each optimizer that we do not know is traced. `used` gives the ids of the weights that the loss depends on."""
    found: list[Optimizer | TracedOptimizer] = []
    for number, each in enumerate(scheduled):
        weights = [own for group in each.optimizer.param_groups for own in group["params"] if id(own) in trained]
        if has_known_rule(each.optimizer):
            found.append(each.optimizer)
            continue
        if not all(each.optimizer.state.get(weight) for weight in weights):
            reached = used()
            weights = [weight for weight in weights if id(weight) in reached or each.optimizer.state.get(weight)]
        if not weights:
            raise InvalidError(f"{type(each.optimizer).__name__} trains no weight. Leave it out.")
        traced = TracedOptimizer(
            each.optimizer, weights, [] if options.get("schedule") else each.moved_settings(), number
        )
        if traced.step.sets_rate and (each.schedulers or options.get("schedule") not in (None, "hold")):
            raise UnsupportedError(
                f"{traced.name} sets its own learning rate, so it takes no schedule. Leave that out."
            )
        found.append(traced.restarted() if options.get("fresh_optimizer") else traced)
    return found


def _used_weights(forward: _Forward, modes: Modes, trained: set[int], freeze: Sequence[str]) -> set[int]:
    if not forward.graph:
        return trained
    tensors = forward.module.state_dict(keep_vars=True)
    return {id(tensors[name]) for name in _graph_alone(forward, modes, trained, freeze)._trained}


def _prove_updates(
    module: nn.Module,
    run: Run,
    scheduled: Sequence[Schedulers],
    rules: Sequence[Optimizer | TracedOptimizer],
    trace: Trace | None,
    rates: bool,
) -> Record:
    record, first_group = Record(), 0
    for each, rule in zip(scheduled, rules):
        groups = each.optimizer.param_groups
        settings = [{key: value for key, value in group.items() if key not in _SCHEDULED} for group in groups]
        objects = [each.optimizer, *each.schedulers, *additions_to_step(each.optimizer)]
        state = rule.step if isinstance(rule, TracedOptimizer) else (repr(to_json(settings)), bool(rule.state))
        proofs, key = trace.proofs if trace else {}, ("update", *map(id, objects), state, rates)
        if key not in proofs:
            require_idle_hooks(module, each.optimizer)
            proved = (
                prove_traced(rule, each.rates(scheduled=rates))
                if isinstance(rule, TracedOptimizer)
                else prove_rule(rule)
            )
            proofs[key] = proved + (each.prove(run, first_group) if rates else Record())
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
    # From a callback: what optimizers/source.h says of a job.
    loop = options.pop("loop", None)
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
    resumed = next((getattr(each, RESUMED_RUN) for each in optimizers if hasattr(each, RESUMED_RUN)), None)
    optimizers = resumed.optimizers_for(optimizers) if resumed else optimizers
    require_readable(schedulers, optimizers)
    for each in () if options.get("schedule") else optimizers:
        Schedulers(each, schedulers, 0, may_be_named=True).require_counted()
    freeze = options["freeze"] = [given] if isinstance(given := options.get("freeze") or (), str) else sorted(given)
    if training is None and isinstance(graph, Trace) and not module.training:
        training = graph.training
    modes, trained = loop_modes(module, training, optimizers, freeze), _trained(module, optimizers, freeze)
    scaled = scaler.state_dict() or None if scaler else None

    if resumed:
        revised, traced = {"scaler": scaled, "step": step, **options}, None
        if graph is not False and resumed.needs_trace(module, graph, example, loss, forward):
            given = _Forward(module, graph, example, loss, forward, dynamic_shapes)
            traced = _graph_alone(given, modes, trained, freeze)
            traced = (given.prove(traced, modes, trained) if prove else SKIPPED).applied_to(traced)
        elif graph is not False and prove:
            resumed.require_unchanged(module, example, loss, training)
        if prove:
            for each in optimizers:
                require_idle_hooks(module, each)
        return resumed.revised(schedulers, schedule_steps, traced, no_graph=graph is False, **revised)  # type: ignore[no-any-return]

    if any(isinstance(hook, StepHook) for each in optimizers for hook in each._optimizer_step_pre_hooks.values()):
        raise InvalidError(
            "the optimizer is a copy of one from to_torch, and has lost its run. Call to_torch again, load the copy's "
            "state_dict into that optimizer, and export that."
        )
    held = set(map(id, distinct_tensors(module).values()))
    if any(id(weight) not in held for each in optimizers for group in each.param_groups for weight in group["params"]):
        raise InvalidError("the optimizer has a parameter that the module lacks. Export a module that holds them all.")
    given = _Forward(module, graph, example, loss, forward, dynamic_shapes)
    scheduled = [Schedulers(each, schedulers, schedule_steps, may_be_named=len(optimizers) == 1) for each in optimizers]
    follows_schedulers = not options.get("schedule") and not options.get("fresh_optimizer")
    if scheduled[0].named and not options.get("schedule"):
        options["schedule"] = scheduled[0].named
    states = [each.states() for each in scheduled]
    rules = _with_rules(scheduled, trained, lambda: _used_weights(given, modes, trained, freeze), options)
    if step is None and isinstance(rules[0], TracedOptimizer):
        step = rules[0].count()
    extras = {"scaler": scaled, "step": step, **_signs_of_loop(optimizers)}
    run = _run_of(given, modes, rules, states, extras, options | {"loop": loop})
    if not prove:
        return SKIPPED.applied_to(run)
    updates = _prove_updates(module, run, scheduled, rules, given.trace, follows_schedulers)
    return (given.prove(run, modes, trained) + updates).applied_to(run)
