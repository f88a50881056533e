"""Gathers a live PyTorch loop."""

from __future__ import annotations

import collections
import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from onnx_resume._gather import PROOF_RATE, TABLE_STEPS, Tensors, plain, prove, tabulated
from onnx_resume._native import Array, Error, PathLike
from onnx_resume._run import ORIGIN, Run
from onnx_resume.torch._graph import idle_statistics
from onnx_resume.torch._schedulers import named_schedule, states_of
from onnx_resume.torch._tensors import to_array
from onnx_resume.torch._trace import Trace, bare


def unwrapped(wrapped: Any, *keys: str) -> Any:
    """Looks through the wrappers of Accelerate and Lightning."""
    for key in keys:
        if type(wrapped).__module__.startswith(("accelerate", "lightning", "pytorch_lightning")) and hasattr(
            wrapped, key
        ):
            return unwrapped(getattr(wrapped, key), *keys)
    return wrapped


def _stock_name(optimizer: Optimizer) -> str:
    for kind in type(optimizer).__mro__:
        if kind is not Optimizer and kind.__module__.startswith(("torch.optim", "transformers.optimization")):
            return f"{kind.__module__}.{kind.__name__}"
    raise Error(f"{type(optimizer).__name__} is none of torch's optimizers. Register its rule through the C interface.")


def _twin(optimizer: Optimizer) -> Optimizer:
    """The same optimizer on a corner of a few weights of each group, without hooks."""

    def corner(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return copy.deepcopy(value)
        value = value.full_tensor() if hasattr(value, "full_tensor") else value.to_dense()
        return value.detach()[(slice(3),) * value.ndim].to("cpu", torch.float32, copy=True)

    twin = object.__new__(type(optimizer))
    vars(twin).update(
        {
            key: type(value)() if key.endswith("_hooks") else value
            for key, value in vars(optimizer).items()
            if key != "step"
        }
    )
    twin.state, twin.param_groups = collections.defaultdict(dict), []
    for group in optimizer.param_groups:
        options = {key: copy.deepcopy(value) for key, value in group.items() if key not in ("params", "param_names")}
        twin.param_groups.append(
            options | {key: False for key in ("fused", "capturable") if key in group} | {"params": []}
        )
        for weight in {weight.ndim: weight for weight in group["params"] if weight.requires_grad}.values():
            tiny = nn.Parameter(corner(weight))
            twin.param_groups[-1]["params"].append(tiny)
            twin.state[tiny] = {key: corner(value) for key, value in optimizer.state.get(weight, {}).items()}
    return twin


def _gather(
    weights: Mapping[str, Tensor],
    optimizers: Sequence[Optimizer],
    schedulers: Sequence[Any],
    extras: Mapping[str, Any],
    options: Mapping[str, Any],
) -> Run:
    tensors = Tensors()

    def add(value: Any) -> int:
        return (
            tensors.add(to_array(value), is_copy=value.device.type != "cpu")
            if isinstance(value, Tensor)
            else tensors.add(value)
        )

    entries: dict[int, dict[str, Any]] = {}
    for name, tensor in weights.items():
        if id(tensor) not in entries:
            entries[id(tensor)] = {"names": [], "tensor": add(tensor)}
        entries[id(tensor)]["names"].append(name)
    described = []
    for optimizer, states in zip(optimizers, schedulers):
        groups: list[Any] = []
        slots: list[dict[str, int]] = []
        for group in optimizer.param_groups:
            if any(id(weight) not in entries for weight in group["params"]):
                raise Error("the optimizer has a parameter that the module lacks. Export a module that holds them all.")
            numbers = list(range(len(slots), len(slots) + len(group["params"])))
            groups.append(
                plain(
                    {
                        **group,
                        "params": numbers,
                        "param_names": [entries[id(weight)]["names"][0] for weight in group["params"]],
                    }
                )
            )
            slots += [
                {key: add(value) for key, value in optimizer.state.get(weight, {}).items() if value is not None}
                for weight in group["params"]
            ]
        described.append({"class": _stock_name(optimizer), "groups": groups, "state": slots, "schedulers": states})
    return tensors.run(
        {
            "framework": "torch",
            "version": str(torch.__version__),
            "weights": list(entries.values()),
            "optimizers": described,
            **extras,
        },
        options,
    )


def _prove(optimizer: Optimizer) -> None:
    if type(optimizer) is torch.optim.SparseAdam:  # Its rule needs a graph that looks rows up.
        return
    twin = _twin(optimizer)
    for group in twin.param_groups:
        group["lr"] = PROOF_RATE
    weights = {
        f"weight_{i}": weight
        for i, weight in enumerate(weight for group in twin.param_groups for weight in group["params"])
    }
    if not weights:
        return

    def step(gradients: list[Array]) -> list[Array]:
        for weight, gradient in zip(weights.values(), gradients):
            weight.grad = torch.tensor(gradient)
        twin.step()
        return [to_array(weight) for weight in weights.values()]

    run = _gather(weights, [twin], [[]], {}, {"no_graph": True, "schedule": "hold"}).updated({})
    # Muon rounds to bfloat16, where the order of a sum shows.
    prove(type(optimizer).__name__, run, list(weights), step, 0.1 if _stock_name(optimizer).endswith("Muon") else 1e-3)


def listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, (list, tuple)) else [] if given is None else [given]


def gather(
    module: nn.Module,
    *,
    optimizer: Any = None,
    scheduler: Any = None,
    loss: Any = None,
    example: Any = None,
    forward: Callable[..., Any] | None = None,
    graph: bool | PathLike | Trace = True,
    scaler: Any = None,
    step: int | None = None,
    schedule_steps: int = TABLE_STEPS,
    **options: Any,
) -> Run:
    if hasattr(optimizer, ORIGIN):
        return getattr(optimizer, ORIGIN)()  # type: ignore[no-any-return]
    module, optimizers = bare(module), [unwrapped(each, "optimizer") for each in listed(optimizer)]
    schedulers = [unwrapped(each, "scheduler") for each in listed(scheduler)]
    if not optimizers:
        raise Error("a module does not know its optimizer. Pass that as `optimizer`.")
    states, assumptions = [], []
    for each in optimizers:
        _prove(each)
        own = [scheduler for scheduler in schedulers if unwrapped(scheduler.optimizer, "optimizer") is each]
        schedulers = [scheduler for scheduler in schedulers if scheduler not in own]
        if len(optimizers) == 1 and (named := named_schedule(own)):
            options.setdefault("schedule", named)
        states.append(states_of(own, each, _twin(each), schedule_steps, may_be_named=len(optimizers) == 1))
        if any("_rates" in state for state in states[-1]):
            assumptions.append(tabulated(schedule_steps))
        if each._optimizer_step_pre_hooks or each._optimizer_step_post_hooks:
            assumptions.append("The optimizer's step hooks change nothing.")
    if schedulers:
        raise Error("a scheduler belongs to another optimizer than those that were passed.")

    weights = {name: tensor for name, tensor in module.state_dict(keep_vars=True).items() if isinstance(tensor, Tensor)}
    frozen = [name for name, parameter in module.named_parameters() if not parameter.requires_grad]
    options["freeze"] = [*options.get("freeze", ()), *frozen, *idle_statistics(module)]
    extras = {"scaler": scaler.state_dict() or None if scaler else None, "step": step, "assumptions": assumptions}
    if isinstance(graph, Trace) and (loss is not None or example is not None or forward is not None):
        raise Error("a traced graph has its own example, loss and forward. Pass them to `trace` only.")
    if graph is True:
        graph = Trace(module, example, loss, forward)
    if isinstance(graph, Trace):
        options |= graph.options_for(module)
        assumptions += graph.assumptions
    else:
        options |= {"graph": graph, "loss": loss} if graph else {"no_graph": True}
    return _gather(weights, optimizers, states, extras, options)
