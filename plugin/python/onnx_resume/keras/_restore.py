"""Lets the user's own model be called, and then leaves it as it was."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from onnx_resume._proof.python_state import Reachable, restored
from onnx_resume.keras._version import Keras


@contextlib.contextmanager
def variables_restored(keras: Keras, variables: list[Any]) -> Iterator[None]:
    before = [(each, keras.numbers(each)) for each in {id(each): each for each in variables}.values()]
    try:
        yield
    finally:
        for variable, value in before:
            if keras.numbers(variable).tobytes() != value.tobytes():
                variable.assign(keras.ops.cast(value, variable.dtype))


@contextlib.contextmanager
def _tensorflow_eagerly() -> Iterator[None]:
    """A tf.function would keep the proof's random numbers."""
    config = import_module("tensorflow").config
    before = config.functions_run_eagerly()
    config.run_functions_eagerly(True)
    try:
        yield
    finally:
        config.run_functions_eagerly(before)


@contextlib.contextmanager
def _torch_restored(variables: list[Any]) -> Iterator[None]:
    gradients = [(each.value, each.value.grad) for each in variables]
    with import_module("torch").random.fork_rng():
        try:
            for tensor, _ in gradients:
                tensor.grad = None
            yield
        finally:
            for tensor, gradient in gradients:
                tensor.grad = gradient


@contextlib.contextmanager
def restored_afterwards(keras: Keras, model: Any, *, eagerly: bool = True) -> Iterator[list[Any]]:
    """Puts back its attributes, metrics and random generators, but not its weights. Yields the optimizers it has."""
    reachable = Reachable([model], keras.holds_state, through_code=False)
    held = [place.get() for place in reachable.places]
    optimizers = list({id(each): each for each in held if hasattr(type(each), "apply_gradients")}.values())
    weights = {id(each) for each in model.weights if each.trainable}
    variables = [
        each for each in held if hasattr(type(each), "assign") and hasattr(each, "shape") and id(each) not in weights
    ]
    small = [each for each in variables if sum(each.shape) <= 10_000 and "string" not in str(each.dtype)]
    if keras.is_keras3:
        small.append(import_module("keras.src.random.seed_generator").global_seed_generator().state)
    with contextlib.ExitStack() as stack:
        stack.enter_context(restored(reachable))
        stack.enter_context(variables_restored(keras, small))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        if keras.backend == "tensorflow" and eagerly:
            stack.enter_context(_tensorflow_eagerly())
        elif keras.backend == "torch":
            stack.enter_context(_torch_restored(model.weights))
        yield optimizers
