"""From a run to a model, an optimizer, a scheduler and a loss."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from onnx_resume._links import Fit, Links, fit
from onnx_resume._native import Array, Error
from onnx_resume._program import NUMPY, torch_library
from onnx_resume._proof.python_state import Reach, restored
from onnx_resume._run import ORIGIN, Run
from onnx_resume.torch._module import GraphModule, loss_for
from onnx_resume.torch._optimizers import Exact, Schedule, Stock, track_lookup
from onnx_resume.torch._origin import Origin
from onnx_resume.torch._port import prove_module
from onnx_resume.torch._scratch import distinct_tensors, is_module
from onnx_resume.torch._tensors import flattened, to_numbers, to_tensor


@dataclass(frozen=True)
class Resumed:
    """Clipping is inside `optimizer.step()`. `scaler` is there if the source had a GradScaler, and need not be used.

    `plateau` is the source's ReduceLROnPlateau, if it had one. Step it with your metric, as before.
    """

    model: nn.Module
    optimizer: torch.optim.Optimizer
    scheduler: Schedule
    loss: Callable[..., Tensor]
    scaler: Any = None
    plateau: Any = None

    def to_run(self) -> Run:
        """The run as it is now, with the graph and the source that it had."""
        return getattr(self.optimizer, ORIGIN).revised()  # type: ignore[no-any-return]


def _fit(
    run: Run, module: nn.Module, named: Mapping[str, Tensor], mapping: Mapping[str, str] | None, example: Any
) -> Fit:
    names, tensors = list(named), list(named.values())

    def predict(values: dict[int, Array], inputs: list[Array]) -> list[Array]:
        module.eval()
        trial = {name: buffer.clone() for name, buffer in module.named_buffers()}
        trial |= {names[target]: to_tensor(value, tensors[target]) for target, value in values.items()}
        like = next(tensor for tensor in tensors if tensor.is_floating_point())
        given = tuple(
            to_tensor(each, like) if each.dtype.kind == "f" else to_tensor(each).to(like.device) for each in inputs
        )
        with torch.no_grad():
            return [to_numbers(output) for output in flattened(torch.func.functional_call(module, trial, given))]

    listed = [
        {"name": name, "shape": tuple(tensor.shape), "trainable": tensor.requires_grad}
        for name, tensor in named.items()
    ]
    with restored(Reach([module], is_module, through_code=False)), torch.random.fork_rng([]):
        return fit(run, "torch", listed, mapping, example, predict)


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


def _suits(plan: Mapping[str, Any] | None, links: Links) -> bool:
    """Whether a stock optimizer is still exact on weights that were moved or split."""
    if plan is None or not hasattr(torch.optim, plan["class"]):
        return False
    return (plan["elementwise"] or not links.moves) and (
        links.one_to_one or all(clip["kind"] != "clip_norm" for clip in plan["clips"])
    )


def _no_loss(*_: Any) -> Tensor:
    raise Error("the run has no forward graph, and so no loss. Use your own.")


def _scaler(run: Run, device: torch.device) -> Any:
    if not (scale := run.description.get("loss_scale")):
        return None
    scaler = torch.amp.grad_scaler.GradScaler(device.type)
    state = {key: scale[key] for key in ("scale", "growth_factor", "backoff_factor")}
    scaler.load_state_dict(state | {"growth_interval": scale["growth_steps"], "_growth_tracker": scale["good_steps"]})
    return scaler


def _plateau(run: Run, optimizer: torch.optim.Optimizer) -> Any:
    if (state := run._ask("plateau")) is None:
        return None
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
    # An infinity comes as text in a dict.
    plateau.load_state_dict(
        {key: float(*each.values()) if isinstance(each, dict) else each for key, each in state.items()}
    )
    return plateau


def resume(run: Run, own: nn.Module | None, mapping: Mapping[str, str] | None, example: Any, prove: bool) -> Resumed:
    trained, plan = set(run._trained), run._ask("torch_optimizer")
    module: nn.Module
    loss: Callable[..., Tensor]
    if own is None:
        if mapping or example is not None:
            raise Error("`mapping` and `example` go with a module of your own.")
        module = built = GraphModule(run, trained)
        named = {name: tensor for name, tensor in built.tensors().items() if name != "step"}
        found = Fit(Links.identity(list(named)), ((None, ""),) * len(run.outputs))
        tensors, links, loss = list(named.values()), found.links, built.loss
    else:
        module, named = own, distinct_tensors(own)
        found = _fit(run, own, named, mapping, example)
        tensors, links = list(named.values()), found.links
        for name in sorted(trained):
            if not all(isinstance(tensors[target], nn.Parameter) for target in links.targets_of[name]):
                raise Error(f"the run trains {name}, which is a buffer in the module. Make it a parameter.")
        loss = (
            loss_for(run, found.outputs, lambda: links.back(torch_library(), dict(enumerate(tensors))))
            if run.outputs
            else _no_loss
        )
        if prove and found.batch:
            prove_module(run, own, found, loss, found.batch, "made-up data" if example is None else "the example")

    keeper = Stock(run, plan, links, tensors) if _suits(plan, links) else Exact(run, links, tensors)
    scheduler = Schedule(run, keeper.optimizer, keeper.counters)
    scaler = _scaler(run, tensors[0].device) if isinstance(keeper, Stock) else None
    if own is not None:
        _fill(run, own, links, tensors, trained)
    plateau = _plateau(run, keeper.optimizer)
    setattr(keeper.optimizer, ORIGIN, Origin(run, module, named, found, keeper, scheduler, loss, scaler, plateau))
    return Resumed(module, keeper.optimizer, scheduler, loss, scaler, plateau)
