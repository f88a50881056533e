"""From a run to a model, an optimizer, a scheduler and a loss."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from onnx_resume._backends.torch import LIBRARY, flattened, to_input, to_numbers, to_tensor
from onnx_resume._batches import as_arrays
from onnx_resume._interpreter.library import NUMPY
from onnx_resume._links import Fit, Links, fit
from onnx_resume._live_state import TABLE_STEPS
from onnx_resume._native import Array, InvalidError, UnsupportedError
from onnx_resume._proof.made_up import completed, like_example, made_up
from onnx_resume._proof.python_state import Reachable, restored
from onnx_resume._proof.source import Batch
from onnx_resume._run import RESUMED_RUN, Run, TorchResumed, with_infinities
from onnx_resume.torch._call import Call, call_in_order, layers_digest, recorded_call
from onnx_resume.torch._live_state import as_list, unwrapped
from onnx_resume.torch._module import GraphModule, loss_for
from onnx_resume.torch._optimizers import Exact, Schedule, track_lookup
from onnx_resume.torch._prove_step import prove_resumed_module
from onnx_resume.torch._restore import distinct_tensors, is_module
from onnx_resume.torch._resumed_run import ResumedRun
from onnx_resume.torch._schedulers import Schedulers, catch_up, require_readable, with_counts
from onnx_resume.torch._stock import Stock, is_of_torch


class _Holder(nn.Module):
    def __init__(self, module: nn.Module, call: Call) -> None:
        super().__init__()
        self.held, self.call = module, call

    def forward(self, tensors: Mapping[str, Tensor]) -> Any:
        return self.call(self.held, tensors)[0]


def _fit(run: Run, module: nn.Module, mapping: Mapping[str, str] | None, batch: Batch | None, call: Call) -> Fit:
    named = distinct_tensors(module)
    names, tensors = list(named), list(named.values())

    def predict(values: dict[int, Array], inputs: list[Array]) -> list[Array]:
        holder = _Holder(module, call).eval()
        trial = {name: buffer.clone() for name, buffer in holder.named_buffers()}
        trial |= {f"held.{names[target]}": to_tensor(value, tensors[target]) for target, value in values.items()}
        like = next(tensor for tensor in tensors if tensor.is_floating_point())
        given = {
            name: to_input(each, like) for name, each in {**(batch or {}), **dict(zip(run.inputs, inputs))}.items()
        }
        with torch.no_grad():
            return [to_numbers(output) for output in flattened(torch.func.functional_call(holder, trial, (given,)))]

    classes = {id(each): type(layer).__name__ for layer in module.modules() for each in layer.parameters(False)}
    listed = [
        {"name": name, "shape": tuple(tensor.shape), "trainable": tensor.requires_grad}
        | {"layer_class": classes.get(id(tensor), "")}
        for name, tensor in named.items()
    ]
    with restored(Reachable([module], is_module, through_code=False)), torch.random.fork_rng([]):
        return fit(run, "torch", listed, mapping, batch, predict, channels=[1], may_leave_out=True)


def _entered(
    run: Run, module: nn.Module, mapping: Mapping[str, str] | None, example: Any, forward: Callable[..., Any] | None
) -> tuple[Fit, Call | None]:
    """A module like the exported one needs no matching, and is compared only if it can be called."""
    recorded = recorded_call(run, forward)
    batch = None if example is None or not run.outputs else completed(run, as_arrays(example))
    own = list(distinct_tensors(module))
    names = [each["name"] for each in run.description["parameters"]][: len(own)]
    is_alike = run.description["source"].get("call", {}).get("layers") == layers_digest(module)
    if run.outputs and not mapping and is_alike and names == own:
        batch = (batch or like_example(run)) if recorded else None
        return Fit(Links.identity(names), ((None, ""),) * len(run.outputs), batch=batch), recorded
    batch = batch or (made_up(run) if run.outputs else None)
    refusals = []
    for call in filter(None, (recorded, call_in_order(run, forward))):
        try:
            return _fit(run, module, mapping, batch, call), call
        except InvalidError as error:
            refusals.append(error)
    raise refusals[0]


def _track_lookups(layer: nn.Embedding, inputs: tuple[Tensor], rows: Tensor) -> None:
    track_lookup(layer.weight, inputs[0], rows)


@torch.no_grad()
def _fill(run: Run, module: nn.Module, links: Links, tensors: Sequence[Tensor], trained: set[str]) -> None:
    values = links.there(NUMPY, run.state())
    sparse = {parameter["name"] for parameter in run.description["parameters"] if "sparse_rows" in parameter}
    for target, terms in links.terms.items():
        tensor = tensors[target]
        tensor.copy_(to_tensor(values[target])) if terms else tensor.zero_()
        if isinstance(tensor, nn.Parameter):
            tensor.requires_grad_(any(term["parameter"] in trained for term in terms))
        for layer in module.modules() if any(term["parameter"] in sparse for term in terms) else ():
            if (
                isinstance(layer, nn.Embedding)
                and layer.weight is tensor
                and _track_lookups not in layer._forward_hooks.values()
            ):
                layer.register_forward_hook(_track_lookups)


def _stays_exact(run: Run, plan: Mapping[str, Any] | None, links: Links) -> bool:
    """Whether a built-in optimizer is still exact on weights that were moved, split or packed."""
    if plan is None:
        return False
    missed = {each["name"]: each.get("missed_updates", 0) for each in run.description["parameters"]}
    groups = run.description["optimizers"][0]["groups"]
    treatment = {name: (group["name"], missed[name]) for group in groups for name in group["parameters"]}
    return (plan["elementwise"] or not links.moves) and (
        links.one_to_one
        or (links.packs_alike(treatment) and all(clip["kind"] != "clip_norm" for clip in plan["clips"]))
    )


def _no_loss(*_: Any) -> Tensor:
    raise InvalidError("the run has no forward graph, and so no loss. Use your own.")


def _scaler(run: Run, device: torch.device) -> Any:
    if not (scale := run.description.get("loss_scale")):
        return None
    scaler = torch.amp.grad_scaler.GradScaler(device.type)
    state = {key: scale[key] for key in ("scale", "growth_factor", "backoff_factor")}
    scaler.load_state_dict(state | {"growth_interval": scale["growth_steps"], "_growth_tracker": scale["good_steps"]})
    return scaler


def _plateau(run: Run, parts: Sequence[Optimizer], plan: Mapping[str, Any] | None, own: Sequence[Any]) -> Any:
    if (state := run._ask("plateau")) is None:
        return None
    kept = [part.get("schedulers", ()) for part in plan["optimizers"]] if plan and len(parts) > 1 else []
    optimizer = next((each for each, states in zip(parts, kept) if "patience" in str(states)), parts[0])
    plateau = next((each for each in own if hasattr(each, "patience")), None) or ReduceLROnPlateau(optimizer)
    plateau.load_state_dict(with_infinities(state))
    return plateau


def _adapter(
    run: Run, plan: Mapping[str, Any] | None, links: Links, tensors: Sequence[Tensor], own: Sequence[Optimizer]
) -> Stock | Exact:
    if plan and _stays_exact(run, plan, links) and (own or all(map(is_of_torch, plan["optimizers"]))):
        return Stock(run, plan, links, tensors, own)
    if own:
        raise UnsupportedError(
            "no optimizer of yours can continue this run exactly on this module. Leave `optimizer` out, and use the "
            "one that to_torch returns."
        )
    return Exact(run, links, tensors)


def _filled(run: Run, adapter: Stock, schedulers: Sequence[Any]) -> None:
    """The user's own schedulers must then go on as the run does."""
    counts = [each["count"] for each in run.description["optimizers"]]
    clocks = [group["clock"] for group in run._ask("schedule", step=run.step, counts=counts)]
    firsts = list(itertools.accumulate((len(each.param_groups) for each in adapter.parts), initial=0))
    own = [[each for each in schedulers if unwrapped(each.optimizer, "optimizer") is part] for part in adapter.parts]
    for first, its in zip(firsts, own):
        for scheduler in its:
            catch_up(scheduler, clocks[first]["position"])
    adapter.fill()
    for first, part, its in zip(firsts, adapter.parts, own) if schedulers else ():
        position, period = clocks[first]["position"], clocks[first]["period"]
        counted = with_counts(
            its, position * period, period if any(vars(each).get("t_in_epochs") for each in its) else None
        )
        require_readable(counted, [part])
        described = run.description["optimizers"][0]["groups"][first : first + len(part.param_groups)]
        if not its and any(group["learning_rate"]["schedules"] for group in described):
            raise InvalidError(f"the run has a schedule for {type(part).__name__} too. Pass all schedulers, or none.")
        remedy = "Make the scheduler and the optimizer as the source did; or leave `scheduler` out, to get a new one."
        steps = min(TABLE_STEPS, clocks[first]["known_before"] - position - 1)
        Schedulers(part, counted, steps, may_be_named=False).prove(run, first, remedy)


def resume(
    run: Run,
    own: nn.Module | None,
    mapping: Mapping[str, str] | None,
    example: Any,
    forward: Callable[..., Any] | None,
    prove: bool,
    optimizer: Any = None,
    scheduler: Any = None,
) -> TorchResumed:
    optimizers = [unwrapped(each, "optimizer") for each in as_list(optimizer)]
    schedulers = [unwrapped(each, "scheduler") for each in as_list(scheduler)]
    if (optimizers and own is None) or not all(isinstance(each, Optimizer) for each in optimizers):
        raise InvalidError("`optimizer` is a torch.optim.Optimizer, or a list of them, and goes with its module.")
    if not all(unwrapped(getattr(each, "optimizer", None), "optimizer") in optimizers for each in schedulers):
        raise InvalidError("`scheduler` goes with the `optimizer` that it was made for.")
    if own is not None and any(check["name"] == "order" for check in run.description.get("checks", ())):
        order = [name for name, _ in own.named_parameters(remove_duplicate=False)]
        run = run._revised(json.dumps({"no_graph": True, "parameter_order": order}))
    trained, plan = set(run._trained), run._ask("torch_optimizer")
    module: nn.Module
    loss: Callable[..., Tensor]
    call: Call | None = None
    if own is None:
        if mapping or forward or example is not None:
            raise InvalidError("`mapping`, `example` and `forward` go with your own module.")
        module = built = GraphModule(run, trained)
        named = {name: tensor for name, tensor in built.tensors().items() if name != "step"}
        found = Fit(Links.identity(list(named)), ((None, ""),) * len(run.outputs))
        tensors, links, loss = list(named.values()), found.links, built.loss
    else:
        module, named = own, distinct_tensors(own)
        found, call = _entered(run, own, mapping, example, forward)
        tensors, links = list(named.values()), found.links
        for name in sorted(trained):
            if not all(isinstance(tensors[target], nn.Parameter) for target in links.targets_of[name]):
                raise InvalidError(f"the run trains {name}, which is a buffer in the module. Make it a parameter.")
        loss = (
            loss_for(run, found.outputs, lambda: links.back(LIBRARY, dict(enumerate(tensors))))
            if run.outputs
            else _no_loss
        )
        if prove and call and found.batch:
            prove_resumed_module(
                run, own, found, call, loss, found.batch, "made-up data" if example is None else "the example"
            )

    adapter = _adapter(run, plan, links, tensors, optimizers)
    if isinstance(adapter, Stock):
        _filled(run, adapter, schedulers)
    schedule = Schedule(run, adapter.optimizer, adapter.counters)
    scaler = _scaler(run, tensors[0].device) if isinstance(adapter, Stock) else None
    if own is not None:
        _fill(run, own, links, tensors, trained)
    plateau = _plateau(run, adapter.parts, plan, schedulers)
    if schedulers:
        optimizers[0].register_step_post_hook(schedule.count_update)
    resumed = ResumedRun(run, module, named, found, call, adapter, [schedule, *schedulers], loss, scaler, plateau)
    for each in (adapter.optimizer, *adapter.parts):
        setattr(each, RESUMED_RUN, resumed)
    return TorchResumed(
        module, adapter.optimizer, scheduler if schedulers else schedule, loss, scaler, plateau, list(adapter.parts)
    )
