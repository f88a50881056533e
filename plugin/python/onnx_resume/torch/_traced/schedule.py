"""A scheduler whose learning rate is a function of its count, as the terms of optimizers/formula.h."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from onnx_resume._live_state import to_json
from onnx_resume.torch._capture.program import quietly
from onnx_resume.torch._traced.numbers import Number, as_tensor, taking_numbers
from onnx_resume.torch._traced.paths import Results, along_all_paths
from onnx_resume.torch._traced.recorder import Recorder

# Every term is a double already.
_COPIES = {"to", "clone", "reshape", "_to_copy", "view", "scalar_tensor"}
_COUNTS = ("last_epoch", "_step_count")


def _terms(result: fx.Node) -> str:
    terms = ["count"]
    numbers: dict[Any, int] = {}

    def number_of(item: Any) -> int:
        if item not in numbers and isinstance(item, fx.Node):
            name = "count" if item.op == "placeholder" else item.target.overloadpacket.__name__  # type: ignore[union-attr]
            if name in ("count", *_COPIES):
                return 0 if name == "count" else number_of(item.args[0])
            terms.append(" ".join([name, *(str(number_of(each)) for each in item.args)]))
        elif item not in numbers:
            terms.append(f"number {float(item)!r}")
        return numbers.setdefault(item, len(terms) - 1)

    return ";".join([*terms, f"copy {last}"] if (last := number_of(result)) != len(terms) - 1 else terms)


def _modules_of(scheduler: Any) -> set[Any]:
    held = [*getattr(scheduler, "lr_lambdas", ()), scheduler, getattr(scheduler, "told", scheduler)]
    kinds = [getattr(each, "func", each) for each in held] + [kind for each in held for kind in type(each).__mro__]
    names = {getattr(each, "__module__", "") for each in kinds} - {"builtins", "functools"}
    return {sys.modules[name] for name in names if name in sys.modules}


def _settings(scheduler: Any) -> Any:
    """What must stay as it is."""
    own = vars(getattr(scheduler, "told", scheduler))
    moving = (*_COUNTS, "_last_lr", "optimizer", "_get_lr_called_within_step", "_is_initial")
    groups = [
        {key: each for key, each in group.items() if key not in ("lr", "params")}
        for group in scheduler.optimizer.param_groups
    ]
    return to_json([{key: each for key, each in own.items() if key not in moving}, groups])


def formulas_of(scheduler: Any) -> Sequence[str] | None:
    """For each group, from a copy that this spoils. None if the rate depends on more than the count."""
    leads = {key: getattr(scheduler, key) - scheduler.last_epoch for key in _COUNTS if key in vars(scheduler)}
    settings = _settings(scheduler)

    def traced(count: Tensor) -> list[Tensor]:
        recorder = Recorder({})
        recorder.declare(count, "count", None)

        def take_step() -> Results:
            for key, lead in leads.items():
                setattr(scheduler, key, Number(count) + (lead - 1))
            for group in scheduler.optimizer.param_groups:
                group["lr"] = None
            scheduler.step()
            if _settings(scheduler) != settings:
                raise ValueError("it has other state")
            rates = [as_tensor(group["lr"]) for group in scheduler.optimizer.param_groups]
            return {None: {str(index): rate for index, rate in enumerate(rates)}}

        return list(along_all_paths(recorder, take_step).values())

    try:
        with quietly(), taking_numbers(_modules_of(scheduler)):
            graph: Any = make_fx(traced, tracing_mode="fake", pre_dispatch=True)(torch.tensor(0)).graph
        return [_terms(each) for each in graph.output_node().args[0]]
    except Exception:  # Whatever its code makes of a symbol, a table will do.
        return None
