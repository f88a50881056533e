"""The list of frameworks. The rest of the package reaches their folders only through it, and only when they are used.

Each folder has these modules:

    _export        export(source, **options), the live source as a Run
    _resume        resume(run, ...), behind Run.to_<framework>
    _verify        export_options, train_source and train_target, for `verify`
    _live_state    run_from_state, which lends the weights and the optimizer's state to the library
    _source        the live model as the proof's Source
    _prove_step    compares the run's loss and gradients with that Source's
    _prove_update  compares the run's update with a copy of the live optimizer's
"""

from __future__ import annotations

from collections.abc import Callable, Container
from importlib import import_module
from typing import Any, Literal

from onnx_resume._native import InvalidError

# Each folder's name, and whether a source is its own, from the packages of the source's classes and the keywords given.
# The first that fits wins: on its torch backend, a Keras model is also a torch module.
FRAMEWORKS: dict[str, Callable[[set[str], Container[str]], bool]] = {
    "keras": lambda packages, _: bool(packages & {"keras", "tf_keras"}),
    "torch": lambda packages, _: "torch" in packages,
    "optax": lambda packages, keywords: "flax" in packages or "state" in keywords,
}


def framework_of(source: Any, keywords: Container[str]) -> str:
    packages = {kind.__module__.split(".")[0] for kind in type(source).__mro__}
    if name := next((name for name, owns in FRAMEWORKS.items() if owns(packages, keywords)), None):
        return name
    raise InvalidError(
        f"cannot export a {type(source).__name__}. Give a Keras model, a torch module, a checkpoint's path, or "
        "JAX parameters with `state`."
    )


def module_of(
    framework: str, module: Literal["_export", "_resume", "_verify", "_step", "_capture.program", "_checkpoint"]
) -> Any:
    return import_module(f"onnx_resume.{framework}.{module}")


def backend(name: str) -> Any:
    return import_module(f"onnx_resume._backends.{name}")
