"""Reads a transformation's settings from the closures of Optax's functions. The proof then says if that is all."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax

from onnx_resume._jaxpr.program import trace_function
from onnx_resume._live_state import to_json
from onnx_resume._native import UnsupportedError
from onnx_resume.optax._live_state import Chain
from onnx_resume.optax._loop import names_in

# What a closure holds that is at a value which changes nothing, or follows from the rest.
_NEUTRAL = {"mode": "hard", "smooth_beta": 1, "bias_correction_mu": True, "bias_correction_nu": True}
_NEUTRAL |= {"trust_coefficient": 1, "nesterov": False, "transition_begin": 0}
_DERIVED = ("ro_inf", "_radam_update")


def _opened(function: Any) -> tuple[str, dict[str, Any]]:
    """The name of the Optax function that has made it, and the variables that it has kept of that call."""
    function = getattr(function, "update", function)
    if not (getattr(function, "__module__", "") or "").startswith("optax.") or not hasattr(function, "__closure__"):
        return "", {}
    kept = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # That call has not set it.
            kept[name] = cell.cell_contents
    maker = function.__qualname__.split(".")[0]
    return _opened(kept["tx"]) if maker == "with_extra_args_support" else (maker, kept)


def _call(name: str, kept: dict[str, Any]) -> dict[str, Any]:
    settings = {key: value for key, value in kept.items() if key not in _DERIVED and value is not None}
    if not name or any(callable(each) or np.ndim(each) or isinstance(each, dict) for each in settings.values()):
        raise UnsupportedError("it is code of its own.")
    given = {key: to_json(value) for key, value in settings.items() if _NEUTRAL.get(key) != value}
    return {"name": f"optax.{name}", "kwargs": given}


def _schedule(function: Any) -> dict[str, Any]:
    name, kept = _opened(function)
    parts = list(map(_opened, kept["schedules"])) if name == "join_schedules" else []
    if [each for each, _ in parts] != ["polynomial_schedule", "cosine_decay_schedule"]:
        return _call(name, kept)
    (_, rise), (_, fall) = parts
    warmup, peak = rise["transition_steps"], fall["init_value"]
    if (rise["end_value"], rise["power"], rise["transition_begin"], list(kept["boundaries"])) != (peak, 1, 0, [warmup]):
        raise UnsupportedError("it is not a simple warm-up.")
    settings = {"init_value": rise["init_value"], "peak_value": peak, "end_value": fall["alpha"] * peak}
    settings |= {"warmup_steps": warmup, "decay_steps": warmup + fall["decay_steps"], "exponent": fall["exponent"]}
    return _call("warmup_cosine_decay_schedule", settings)


class _Reader:
    def __init__(self, chain: Chain, *, names_schedule: bool) -> None:
        self.chain, self._names_schedule = chain, names_schedule

    def _rate(self, function: Any) -> Any:
        """Optax scales by minus the learning rate."""
        name, kept = _opened(function)
        is_flipped = name == "scale_by_learning_rate" and kept["m"] == -1
        if self._names_schedule:
            return _schedule(kept["learning_rate"] if is_flipped else None)
        self.chain.schedule, _ = trace_function(lambda count: -function(count), np.int32(0))
        return 1

    def read(self, transformation: Any, state: Any) -> None:
        name, kept = _opened(transformation)
        recipe = self.chain.recipe
        if name in ("chain", "named_chain"):
            links = kept["update_fns"] if name == "chain" else [each for _, each in kept["transforms"]]
            states = [None] * len(links) if state is None else state.values() if isinstance(state, dict) else state
            for link, own in zip(links, states):
                self.read(link, own)
        elif name == "inject_hyperparams" and state is not None:
            present = {key: to_json(value) for key, value in state.hyperparams.items()}
            present |= {key: getattr(each, "schedule_fn", None) for key, each in kept["sched_hps"].items()}
            self.read(kept["inner_factory"](**kept["other_hps"], **present), None)
        elif name == "masked" and _opened(kept["inner"])[0] == "add_decayed_weights":
            params, mask = self.chain.params, kept["mask"]
            mask = mask(params) if callable(mask) and all(map(callable, jax.tree.leaves(mask))) else mask
            decayed = jax.tree.map(lambda decays, part: part if decays else None, mask, params)
            self.chain.undecayed = set(names_in(params)) - set(names_in(decayed))
            self.read(kept["inner"], None)
        elif name in ("scale", "scale_by_schedule"):
            rate = -to_json(kept["step_size"]) if name == "scale" else self._rate(kept["step_size_fn"])
            if any(each["name"] == "optax.scale_by_learning_rate" for each in recipe) or (name == "scale" and rate < 0):
                raise UnsupportedError("it scales twice.")
            recipe.append({"name": "optax.scale_by_learning_rate", "kwargs": {"learning_rate": rate}})
        elif name != "identity":
            recipe.append(
                _call(
                    name, {key: each for key, each in kept.items() if (key, each) != ("eps", 0) or "trust" not in name}
                )
            )


def _parts(params: Any, optimizer: Any, state: Any) -> Iterator[tuple[Any, Any, Any]]:
    """Those of a partition that train any weight."""
    name, kept = _opened(optimizer)
    if name != "partition":
        yield params, optimizer, state
        return
    labels = kept["param_labels"](params) if callable(kept["param_labels"]) else kept["param_labels"]
    for label, inner in kept["transforms"].items():
        own = jax.tree.map(
            lambda each, part, label=label: part if each == label else optax.MaskedNode(), labels, params
        )
        if jax.tree.leaves(own) and _opened(inner)[0] != "set_to_zero":
            yield own, inner, state.inner_states[label].inner_state


def readings(params: Any, optimizer: Any, state: Any) -> Iterator[Iterator[Chain]]:
    """For each part of the transformation, the chains that it may be."""

    def of_part(own: Any, inner: Any, its_state: Any) -> Iterator[Chain]:
        for names_schedule in (True, False):
            reader = _Reader(Chain(own, its_state, [], inner), names_schedule=names_schedule)
            # Another release of Optax may keep other variables, and its transformations are then traced.
            with contextlib.suppress(UnsupportedError, KeyError, TypeError, AttributeError, jax.errors.JAXTypeError):
                reader.read(inner, its_state)
                if names_schedule or reader.chain.schedule:
                    yield reader.chain

    return (of_part(*each) for each in _parts(params, optimizer, state))
