"""A live scheduler as its state, as the name of one of transformers' schedules, or as a table."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer, lr_scheduler

from onnx_resume._gather import plain, without_repeated_end

_TRANSFORMERS = {
    "_get_constant_lambda": "constant",
    "_get_constant_schedule_with_warmup_lr_lambda": "constant_with_warmup",
    "_get_linear_schedule_with_warmup_lr_lambda": "linear",
    "_get_cosine_schedule_with_warmup_lr_lambda": "cosine_with_min_lr",
    "_get_cosine_with_hard_restarts_schedule_with_warmup_lr_lambda": "cosine_with_restarts",
    "_get_cosine_with_min_lr_schedule_with_warmup_lr_rate_lambda": "cosine_warmup_with_min_lr",
    "_get_polynomial_decay_schedule_with_warmup_lr_lambda": "polynomial",
    "_get_inverse_sqrt_schedule_lr_lambda": "inverse_sqrt",
    "_get_wsd_scheduler_lambda": "warmup_stable_decay",
}


def _is_stock(scheduler: Any) -> bool:
    return type(scheduler).__module__.startswith("torch.optim") and all(
        map(_is_stock, getattr(scheduler, "_schedulers", ()))
    )


def _is_in_its_state(scheduler: Any) -> bool:
    holds_code = (
        hasattr(scheduler, "lr_lambdas")
        or getattr(scheduler, "_scale_fn_custom", None)
        or isinstance(scheduler, lr_scheduler.ChainedScheduler)
    )
    return _is_stock(scheduler) and not holds_code and all(map(_is_in_its_state, getattr(scheduler, "_schedulers", ())))


def named_schedule(schedulers: Sequence[Any]) -> dict[str, Any] | None:
    if (
        len(schedulers) != 1
        or type(scheduler := schedulers[0]) is not lr_scheduler.LambdaLR
        or len(set(scheduler.lr_lambdas)) != 1
    ):
        return None
    given = scheduler.lr_lambdas[0]
    function, kwargs = getattr(given, "func", given), dict(getattr(given, "keywords", {}))
    if getattr(function, "__module__", "") != "transformers.optimization" or function.__name__ not in _TRANSFORMERS:
        return None
    name = _TRANSFORMERS[function.__name__]
    if name == "cosine_with_min_lr":
        kwargs.setdefault("min_lr_rate", 0.0)
    if "lr_init" in kwargs:
        kwargs["lr_end"] *= scheduler.base_lrs[0] / kwargs.pop("lr_init")
    return {"name": name, "kwargs": kwargs}


def _momentum(group: dict[str, Any]) -> float:
    return float(group["betas"][0] if "betas" in group else group.get("momentum", 0))


def _table(schedulers: Sequence[Any], optimizer: Optimizer, twin: Optimizer, steps: int) -> dict[str, Any]:
    copies = copy.deepcopy(list(schedulers), {id(optimizer): twin})
    rates, momenta = [], []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _ in range(steps + 1):
            rates.append([float(group["lr"]) for group in twin.param_groups])
            momenta.append([_momentum(group) for group in twin.param_groups])
            try:
                for each in copies:
                    each.step()
            except (ValueError, IndexError):  # It has come to its end.
                break
    table = {"_rates": [without_repeated_end(list(column)) for column in zip(*rates)]}
    if any(row != momenta[0] for row in momenta):
        table["_momenta"] = [without_repeated_end(list(column)) for column in zip(*momenta)]
    return table


def states_of(
    schedulers: Sequence[Any], optimizer: Optimizer, twin: Optimizer, steps: int, *, may_be_named: bool
) -> list[dict[str, Any]]:
    """`twin` is a copy of the optimizer that may be changed."""
    states = [plain(scheduler.state_dict()) for scheduler in schedulers]
    waits = any(hasattr(scheduler, "patience") for scheduler in schedulers)
    if (
        waits
        or not schedulers
        or (may_be_named and named_schedule(schedulers))
        or (len(schedulers) == 1 and _is_in_its_state(schedulers[0]))
    ):
        return states
    state = states[0] if len(states) == 1 else {"_schedulers": states}
    counting = schedulers[0]
    while not hasattr(counting, "last_epoch"):
        counting = counting._schedulers[0]
    opaque = {} if len(schedulers) == 1 and _is_stock(schedulers[0]) else {"_opaque": True}
    return [state | {"last_epoch": counting.last_epoch} | opaque | _table(schedulers, optimizer, twin, steps)]
