"""A live scheduler as its state, as the name of one of transformers' schedules, or as a formula or a table."""

from __future__ import annotations

import contextlib
import copy
import dis
import functools
import inspect
import re
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.optim import Optimizer, lr_scheduler

from onnx_resume._live_state import to_json, without_repeated_end
from onnx_resume._native import Array, InvalidError, UnsupportedError
from onnx_resume._proof.record import Record
from onnx_resume._proof.update import prove_rates
from onnx_resume._run import Run
from onnx_resume.torch._live_state import unwrapped
from onnx_resume.torch._modes import update_counts
from onnx_resume.torch._prove_update import small_copy
from onnx_resume.torch._traced.schedule import formulas_of
from onnx_resume.torch._user_code import code_run_by, names_only_read

# Stepping a scheduler takes time for each group, so with many groups a formula is followed less far.
_MOST_COMPARED = 40_000

_COUNT_OF_LOOP = re.compile(r"_?(global_|curr?_|current_)?(step|epoch|iter|iteration)|it|(epoch|batch|step)_idx")

_AS_A_LAMBDA = 'Write the learning rate as a LambdaLR; or keep it with schedule="hold".'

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
    has_function = hasattr(scheduler, "lr_lambdas") or getattr(scheduler, "_scale_fn_custom", None)
    holds_code = has_function or isinstance(scheduler, lr_scheduler.ChainedScheduler)
    return _is_stock(scheduler) and not holds_code and all(map(_is_in_its_state, getattr(scheduler, "_schedulers", ())))


def _named_schedule(schedulers: Sequence[Any]) -> dict[str, Any] | None:
    scheduler: Any = schedulers[0] if len(schedulers) == 1 else None
    if type(scheduler) is not lr_scheduler.LambdaLR or len(set(scheduler.lr_lambdas)) != 1:
        return None
    given = scheduler.lr_lambdas[0]
    function, kwargs = getattr(given, "func", given), dict(getattr(given, "keywords", {}))
    if getattr(function, "__module__", "") != "transformers.optimization" or function.__name__ not in _TRANSFORMERS:
        return None
    name = _TRANSFORMERS[function.__name__]
    if name == "cosine_with_min_lr" and not kwargs.get("min_lr_rate"):
        name, kwargs = "cosine", {key: value for key, value in kwargs.items() if key != "min_lr_rate"}
    if "lr_init" in kwargs:
        kwargs["lr_end"] *= scheduler.base_lrs[0] / kwargs.pop("lr_init")
    return {"name": name, "kwargs": kwargs}


def _call_of(scheduler: Any) -> dict[str, Any]:
    """Its class, with those of its arguments that it keeps as plain attributes."""
    scheduler = getattr(scheduler, "told", scheduler)
    kept = {key: getattr(scheduler, key, None) for key in inspect.signature(type(scheduler)).parameters}
    plain = {key: value for key, value in kept.items() if isinstance(value, (int, float, str)) and key != "last_epoch"}
    return {"name": type(scheduler).__name__, "kwargs": to_json(plain)}


def _counting(scheduler: Any) -> Any:
    """The part of it that has a count, if there is one."""
    if hasattr(scheduler, "last_epoch"):
        return scheduler
    return _counting(scheduler._schedulers[0]) if getattr(scheduler, "_schedulers", None) else None


class _Counted:
    """One of timm's schedulers, which are told the count. Its `step` takes epochs, and `step_update` updates."""

    def __init__(self, scheduler: Any, step: int | None, steps_per_epoch: int | None) -> None:
        self.told, self.optimizer = scheduler, scheduler.optimizer
        if scheduler.t_in_epochs != (steps_per_epoch is not None):
            raise InvalidError("pass `steps_per_epoch` if, and only if, the scheduler has t_in_epochs=True.")
        counts = update_counts([self.optimizer])
        self.last_epoch = (max(counts, default=0) if step is None else step) // (steps_per_epoch or 1)
        trial = copy.deepcopy(self, {id(self.optimizer): small_copy(self.optimizer)})
        trial._apply()
        rates = [[float(group["lr"]) for group in each.optimizer.param_groups] for each in (self, trial)]
        if not np.allclose(rates[0], rates[1], rtol=1e-9, atol=0):
            raise InvalidError(
                f"the learning rate is not that of {type(scheduler).__name__} at the count {self.last_epoch}. Export "
                "after the scheduler's step, and pass the number of updates as `step`."
            )

    def _apply(self) -> None:
        (self.told.step if self.told.t_in_epochs else self.told.step_update)(self.last_epoch)

    def step(self) -> None:
        self.last_epoch += 1
        self._apply()

    def state_dict(self) -> dict[str, Any]:
        return {}


def with_counts(schedulers: Sequence[Any], step: int | None, steps_per_epoch: int | None) -> list[Any]:
    def is_told(each: Any) -> bool:
        return hasattr(each, "step_update") and hasattr(each, "t_in_epochs") and "Plateau" not in type(each).__name__

    return [_Counted(each, step, steps_per_epoch) if is_told(each) else each for each in schedulers]


def require_readable(schedulers: Sequence[Any], optimizers: Sequence[Optimizer]) -> None:
    for scheduler in schedulers:
        if not _counting(scheduler) or not all(hasattr(scheduler, key) for key in ("optimizer", "step", "state_dict")):
            raise InvalidError(
                f"`scheduler` is a {type(scheduler).__name__}, which is not a torch.optim.lr_scheduler.LRScheduler. "
                "Give its formula as a LambdaLR; or leave it out, and keep the current learning rate with "
                'schedule="hold".'
            )
        if not any(unwrapped(scheduler.optimizer, "optimizer") is each for each in optimizers):
            raise InvalidError("a scheduler belongs to another optimizer than those that were passed.")


def _ignores_count(function: Any) -> bool:
    """And reads something else, so that it only looks constant."""
    if not inspect.isroutine(function) and not isinstance(function, functools.partial):
        function = function.__call__
    code, at = getattr(function, "__code__", None), int(inspect.ismethod(function))
    if code is None or code.co_argcount <= at or not (code.co_names or code.co_freevars):
        return False
    operands = [each.argval for each in dis.get_instructions(code)]
    return not any(code.co_varnames[at] in (each if isinstance(each, tuple) else (each,)) for each in operands)


def _lambdas(schedulers: Sequence[Any]) -> list[Any]:
    own = [function for each in schedulers if isinstance(each, lr_scheduler.LambdaLR) for function in each.lr_lambdas]
    return own + [function for each in schedulers for function in _lambdas(getattr(each, "_schedulers", ()))]


def _numbers_of(group: dict[str, Any]) -> dict[str, float]:
    """Under the names of a run's scheduled settings."""
    numbers = {key: value for key, value in group.items() if isinstance(value, (int, float))}
    return numbers | {"lr": float(group["lr"])} | dict(zip(("beta1", "beta2"), map(float, group.get("betas", ()))))


class Schedulers:
    """Those of `candidates` that belong to the optimizer. A copy of them shows what the next `steps` would bring."""

    def __init__(self, optimizer: Optimizer, candidates: Sequence[Any], steps: int, *, may_be_named: bool) -> None:
        self.optimizer, self._steps = optimizer, steps
        self.schedulers = own = [each for each in candidates if unwrapped(each.optimizer, "optimizer") is optimizer]
        self.named = _named_schedule(own) if may_be_named else None
        # ReduceLROnPlateau goes by metrics, which nobody has yet.
        self._has_future = bool(own) and not any(hasattr(each, "patience") for each in own)
        self._is_code = self._has_future and not self.named and not (len(own) == 1 and _is_in_its_state(own[0]))

    def _copies(self) -> tuple[Optimizer, list[Any]]:
        small = small_copy(self.optimizer)
        stand_ins = {id(each.optimizer): small for each in self.schedulers} | {id(self.optimizer): small}
        return small, copy.deepcopy(self.schedulers, stand_ins)

    def require_counted(self) -> None:
        """A copy is stepped while the loop stands still, so a count that the loop keeps would look constant."""
        if not self._is_code or any(
            type(each).__module__.startswith("onnx_resume.") and not hasattr(each, "told") for each in self.schedulers
        ):
            return
        remedy = 'Compute the learning rate from its own count; or keep the present one with schedule="hold".'
        if any(map(_ignores_count, _lambdas(self.schedulers))):
            raise UnsupportedError(
                f"the LambdaLR's function ignores its argument, and reads something that a run cannot follow. {remedy}"
            )
        copies = self._copies()[1]

        def take_step() -> None:
            with warnings.catch_warnings(), contextlib.suppress(ValueError, IndexError):
                warnings.simplefilter("ignore")
                for each in copies:
                    each.step()

        if counts := sorted(filter(_COUNT_OF_LOOP.fullmatch, names_only_read(code_run_by(take_step)))):
            raise UnsupportedError(
                f"the scheduler reads `{counts[0]}`, a count that something else advances, and a run cannot follow "
                f"that. {remedy}"
            )

    def rates(self, *, scheduled: bool) -> Array:
        """A row for each group: its learning rate now and, if it is `scheduled`, at the next steps."""
        if scheduled and self._has_future:
            return np.array([own["lr"] for own in self._future])
        return np.array([[float(group.get("lr") or 0)] for group in self.optimizer.param_groups])

    @functools.cached_property
    def _future(self) -> list[dict[str, list[float]]]:
        """For each group, the rate and whichever other setting moves, from now on."""
        copied, copies = self._copies()
        rows = [[group.copy()] for group in copied.param_groups]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for _ in range(self._steps if self._is_code else min(self._steps, _MOST_COMPARED // len(rows))):
                try:
                    for each in copies:
                        each.step()
                except (ValueError, IndexError, OverflowError):
                    # It has come to its end, and no loop gets past an update at its last rate.
                    rows = [own[:-1] or own for own in rows]
                    break
                for own, group in zip(rows, copied.param_groups):
                    own.append(group | {"lr": float(group["lr"])})
        future = []
        for own, group in zip(rows, self.optimizer.param_groups):
            own[0]["lr"] = float(group["lr"])
            moving = {
                key for key, value in own[0].items() if key != "params" and any(row[key] is not value for row in own)
            }
            numbers = [_numbers_of({key: row[key] for key in {"lr", *moving}}) for row in own]
            future.append({key: [row[key] for row in numbers] for key in numbers[0]})
        return future

    def moved_settings(self) -> list[str]:
        """Those that it moves besides the learning rate, and that a run can."""
        moving = {key for own in self._future for key in own if len(set(own[key])) > 1} if self._has_future else ()
        return [key for key in ("beta1", "momentum") if key in moving]

    def _table(self) -> dict[str, Any]:
        table: dict[str, Any] = {"_rates": [without_repeated_end(list(own["lr"])) for own in self._future]}
        if len(self._future[0]["lr"]) > self._steps:  # Otherwise the scheduler has come to its own end.
            table["_known_steps"] = self._steps + 1
            is_plain = len(self.schedulers) == 1 and hasattr(self.schedulers[0], "last_epoch")
            if formulas := is_plain and formulas_of(self._copies()[1][0]):
                table["_formulas"] = formulas
        momenta = []
        for own, group in zip(self._future, self.optimizer.param_groups):
            key = "beta1" if "betas" in group else "momentum"
            momenta.append(without_repeated_end(list(own.get(key, [_numbers_of(group).get(key, 0.0)]))))
        return table | ({"_momenta": momenta} if any(len(each) > 1 for each in momenta) else {})

    def states(self) -> list[dict[str, Any]]:
        schedulers = self.schedulers
        states = [to_json(scheduler.state_dict()) for scheduler in schedulers]
        if not self._is_code:
            return states
        state = states[0] if len(states) == 1 else {"_schedulers": states}
        opaque = {} if len(schedulers) == 1 and _is_stock(schedulers[0]) else {"_opaque": True}
        call = {"_call": _call_of(schedulers[0])} if opaque and len(schedulers) == 1 else {}
        return [state | {"last_epoch": _counting(schedulers[0]).last_epoch} | opaque | call | self._table()]

    def prove(self, run: Run, first_group: int, remedy: str = _AS_A_LAMBDA) -> Record:
        # A loop that steps with fractions of an epoch has no next step that we could take for it.
        if not self._has_future or isinstance(getattr(self.schedulers[0], "T_cur", 0), float):
            return Record()
        count = len(self._future[0]["lr"])
        expected = {
            (first_group + index, key): np.array(values)
            for index, own in enumerate(self._future)
            for key, values in own.items()
        }
        prove_rates(run, _counting(self.schedulers[0]).last_epoch + np.arange(count), expected, remedy)
        return Record([f"The learning rate is the scheduler's for its next {count - 1} steps."])


def catch_up(scheduler: Any, position: int) -> None:
    """Steps a new scheduler to that position, as its loop would have."""
    if not (counting := _counting(scheduler)) or hasattr(scheduler, "patience"):
        return
    if counting.last_epoch > position:
        raise InvalidError(
            f"`scheduler` is at its step {counting.last_epoch}, past the run's {position}. Pass a new one."
        )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _ in range(position - counting.last_epoch):
            scheduler.step()
