"""The run that an optimizer from `to_keras` continues."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnx_resume._interpreter.library import NUMPY
from onnx_resume._links import Links
from onnx_resume._run import Run
from onnx_resume.keras import _live_optimizer as live
from onnx_resume.keras._version import Keras, settings_of


def slot_owners(run: Run, optimizer: Any) -> dict[str, Any]:
    """The weight that each slot follows into the model's layout. Our own optimizer keeps the run's layout."""
    parameters = [] if hasattr(optimizer, "_program") else run.description["parameters"]
    return {slot: each for each in parameters for slot in each["slots"].values()}


class ResumedRun:
    def __init__(self, run: Run, model: Any, links: Links, names: Sequence[str]) -> None:
        """`names` are the run's for the optimizer's variables."""
        self._run, self._model, self._links, self._names = run, model, links, names
        self._settings = self._present_settings()

    def _present_settings(self) -> list[Any]:
        keras, model = Keras(self._model), self._model
        optimizers = [model.optimizer, *live.innermost(model.optimizer)]
        own = [
            {key: value for key, value in vars(each).items() if isinstance(value, (int, float)) and key[0] != "_"}
            for each in optimizers
        ]
        schedules = [
            (id(schedule), repr(vars(schedule))) for each in optimizers if (schedule := live.schedule_of(each))
        ]
        return [
            settings_of(model),
            own,
            schedules,
            repr(getattr(keras.compiled_loss(model), "_user_loss_weights", None)),
        ]

    def is_unchanged(self, model: Any) -> bool:
        """Whether only weights, slots, counts and the learning rate have moved."""
        return model is self._model and self._present_settings() == self._settings

    def _rates(self) -> dict[str, float]:
        """Our own optimizer scales all groups with one variable."""
        groups = [group for each in self._run.description["optimizers"] for group in each["groups"]]
        bases, rate = [group["learning_rate"]["base"] for group in groups], float(self._model.optimizer.learning_rate)
        if np.float32(bases[0]) == np.float32(rate):
            return {}
        rates = [rate * base / bases[0] if bases[0] else rate + base for base in bases]
        return {f"{group['name']}/learning_rate": each for group, each in zip(groups, rates)}

    def run(self) -> Run:
        run, model, links, numbers = self._run, self._model, self._links, Keras(self._model).numbers
        owners = slot_owners(run, model.optimizer)
        state: dict[str, Any] = {
            name: numbers(each) for each, name in zip(model.optimizer.variables, self._names) if name
        }
        for name in set(owners) & set(state):
            weight = owners[name]["name"]
            state[name] = links.slot_back(weight, {links.targets_of[weight][0]: state[name]}, state[name].ndim > 0)
        # A stock Nadam has one product for all weights, and a stock optimizer counts nothing but its own updates.
        products = [name for name in owners if name.endswith("/momentum_product")]
        state |= dict.fromkeys(products, next((state[name] for name in products if name in state), np.ones(())))
        first = run.description["optimizers"][0]
        state.setdefault("step", run.step + state[f"{first['name']}/count"] - first["count"])
        state |= self._rates() if hasattr(model.optimizer, "_program") else {}
        weights = {target: numbers(model.weights[target]) for target in links.terms}
        return run.updated(state | links.weights(NUMPY, weights, state))
