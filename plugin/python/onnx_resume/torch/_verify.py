"""PyTorch's part of `verify`."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from onnx_resume._backends.torch import flattened, to_input
from onnx_resume._batches import arrays_for, map_leaves
from onnx_resume._native import InvalidError, UnsupportedError
from onnx_resume._run import RESUMED_RUN, Run
from onnx_resume._verify import Target
from onnx_resume.torch._live_state import as_list, unwrapped
from onnx_resume.torch._modes import Modes, loop_modes, update_counts
from onnx_resume.torch._trace import NAMED_LOSSES, Trace, inner_module

# Where each function takes its probability.
_DROPOUTS: dict[Any, tuple[int, str]] = {
    **{getattr(functional, f"dropout{axes}"): (1, "p") for axes in ("", "1d", "2d", "3d")},
    functional.alpha_dropout: (1, "p"),
    functional.feature_alpha_dropout: (1, "p"),
    torch.dropout: (1, "p"),
    functional.scaled_dot_product_attention: (4, "dropout_p"),
    functional.multi_head_attention_forward: (10, "dropout_p"),
}


class _WithoutDropout(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = list(args), dict(kwargs or {})
        if function in _DROPOUTS:
            position, key = _DROPOUTS[function]
            if position < len(args):
                args[position] = 0.0
            else:
                kwargs[key] = 0.0
        return function(*args, **kwargs)


def _as_inputs(batch: Any, like: Tensor) -> Any:
    return map_leaves(lambda each: to_input(each, like), batch)


def _loss_of(model: nn.Module, batch: Any, loss: Any, forward: Callable[..., Any] | None = None) -> Tensor:
    x, targets = (batch, ()) if loss is None else (batch[0], flattened(batch[1:]))
    args, kwargs = ((), x) if isinstance(x, Mapping) else (x if isinstance(x, tuple) else (x,), {})
    output = forward(model, *args, **kwargs) if forward else model(*args, **kwargs)
    if loss is None:
        return output["loss"] if isinstance(output, Mapping) and "loss" in output else flattened(output)[0]
    return loss(output, *targets)  # type: ignore[no-any-return]


def _train(
    model: nn.Module, modes: Modes, batches: Sequence[Any], loss: Any, forward: Any, update: Callable[[Tensor], None]
) -> list[float]:
    for layer in model.modules():
        if isinstance(layer, nn.RNNBase):
            layer.dropout = 0.0
    like, losses = next(model.parameters()), []
    with (
        modes.applied(model),
        torch.random.fork_rng([like.device] if like.device.type != "cpu" else [], device_type=like.device.type),
        torch.enable_grad(),
    ):
        random = torch.get_rng_state()
        for batch in batches:
            model.zero_grad()
            with _WithoutDropout():
                value = _loss_of(model, _as_inputs(batch, like), loss, forward)
            update(value)
            losses.append(value.item())
        if not torch.equal(random, torch.get_rng_state()):
            raise UnsupportedError(
                "the model draws random numbers other than dropout's, so no two runs agree. Turn that off."
            )
    return losses


def _function_of(loss: Any) -> Any:
    if not isinstance(loss, str):
        return loss
    if loss == "cross_entropy":
        return lambda logits, y: functional.cross_entropy(logits.flatten(0, -2), y.flatten())
    for name, function, _ in NAMED_LOSSES:
        if name == loss:
            return function
    raise InvalidError(
        f"to train the source, verify needs the loss as your loop computes it, and not the name '{loss}'."
    )


def _copied(module: nn.Module, optimizers: Sequence[Any], others: Any) -> Any:
    """deepcopy alone would drop an optimizer's hooks, and the attributes of a subclass."""
    memo: dict[int, Any] = {id(optimizer): object.__new__(type(optimizer)) for optimizer in optimizers}
    for optimizer in optimizers:
        # A scheduler wraps `step` in a function that calls the original.
        own = {key: value for key, value in vars(optimizer).items() if key not in ("step", RESUMED_RUN)}
        vars(memo[id(optimizer)]).update(copy.deepcopy(own, memo))
    return copy.deepcopy((module, optimizers, others), memo)


def export_options(module: nn.Module, batch: Any, options: Mapping[str, Any]) -> tuple[Any, Any]:
    if hasattr(options.get("optimizer"), RESUMED_RUN):
        return {key: value for key, value in options.items() if key not in ("loss", "forward")}, None
    if isinstance(options.get("graph"), Trace):
        raise InvalidError("verify traces the module itself. Pass `loss`, and no traced graph.")
    # The loop that it is compared with is a plain one.
    warm = {"plain_loop": True, **options}
    if warm.get("graph", True) is True:
        example = warm.pop("example", _as_inputs(batch, next(module.parameters())))
        warm["graph"] = Trace(
            inner_module(module),
            example,
            warm.pop("loss", None),
            warm.pop("forward", None),
            warm.pop("dynamic_shapes", None),
        )
    return warm, warm | {"fresh_optimizer": True, "prove": False}


def train_source(module: nn.Module, batches: Sequence[Any], options: Mapping[str, Any]) -> list[float]:
    given = [unwrapped(each, "optimizer") for each in as_list(options["optimizer"])]
    others = [[unwrapped(each, "scheduler") for each in as_list(options.get("scheduler"))]]
    others += [options.get(key) for key in ("scaler", "loss")]  # type: ignore[misc]
    modes = loop_modes(inner_module(module), options.get("training"), given, options.get("freeze") or ())
    model, optimizers, (schedulers, scaler, loss) = _copied(inner_module(module), given, others)
    scaler = scaler or torch.amp.grad_scaler.GradScaler("cpu", enabled=False)
    step = options.get("step") or max(update_counts(optimizers), default=0)

    def update(value: Tensor) -> None:
        nonlocal step
        scaler.scale(value).backward()
        for optimizer in optimizers:
            scaler.unscale_(optimizer)
        if options.get("clip_global_norm"):
            nn.utils.clip_grad_norm_(model.parameters(), options["clip_global_norm"])
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
        step += 1
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*optimizer.step")
            for scheduler in schedulers if step % (options.get("steps_per_epoch") or 1) == 0 else ():
                if not isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
                    scheduler.step()

    return _train(model, modes, batches, _function_of(loss), options.get("forward"), update)


def train_target(run: Run, batches: Sequence[Any], target: Target) -> list[float]:
    with torch.random.fork_rng([]):
        own = target.build() if target.build else None
    if own is None and not run.outputs:
        raise InvalidError(
            "the run has no forward graph. Give your module with `build`, and its loss as `target_loss`."
        )
    resumed = run.to_torch(own, mapping=target.mapping)
    loss = target.loss or resumed.loss
    if own is None:
        named = [arrays_for(run, batch) for batch in batches]
        batches = [[[each[name] for name in names] for names in (run.inputs, run.targets)] for each in named]
    elif run.outputs and not run.targets and not target.loss:
        loss = None

    def update(value: Tensor) -> None:
        value.backward()
        resumed.optimizer.step()
        resumed.scheduler.step()

    return _train(resumed.model, loop_modes(resumed.model, None), batches, loss, None, update)
