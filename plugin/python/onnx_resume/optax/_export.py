"""Gathers a live Optax loop."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from onnx_resume._native import InvalidError, PathLike, UnsupportedError
from onnx_resume._proof.record import SKIPPED, Record
from onnx_resume._run import Run
from onnx_resume.optax._live_state import run_from_state
from onnx_resume.optax._prove_step import prove_graph
from onnx_resume.optax._prove_update import prove_recipe
from onnx_resume.optax._resume import Transformation


def _resumed(run: Run, graph: Any, step: int | None, others: Mapping[str, Any]) -> Run:
    given = [name for name, value in {"graph": graph or None, **others}.items() if value is not None]
    if given or step not in (None, run.step):
        raise InvalidError(
            f"a transformation from to_optax continues its run as that is, so `{[*given, 'step'][0]}` cannot apply. "
            "Leave it out; or go on with a transformation of your own, and give its `recipe`."
        )
    return run._revised('{"no_graph": true}') if graph is False else run


def export(
    params: Any,
    *,
    state: Any,
    optimizer: Any = None,
    recipe: Any = None,
    graph: bool | PathLike | None = None,
    objective: Callable[..., Any] | None = None,
    example: Any = None,
    step: int | None = None,
    prove: bool = True,
    **options: Any,
) -> Run:
    """`recipe` is a `call` or a list of them. `step` numbers the run if the state has no count."""
    if isinstance(optimizer, Transformation) and recipe is None:
        others = {"objective": objective, "example": example, **options}
        return _resumed(optimizer.to_run(params, state), graph, step, others)
    if recipe is None:
        raise InvalidError(
            'Optax\'s state holds no hyperparameters. Name them with recipe=onnx_resume.optax.call("adamw", '
            "learning_rate=1e-3), or a list of calls."
        )
    if graph is True or (not graph and (objective or options.get("loss") is not None)):
        raise UnsupportedError(
            "a JAX function is not traced. Give its ONNX model as `graph`; or leave out `loss` and `objective`."
        )
    if (objective is None) != (example is None):
        raise InvalidError("`objective` and `example` prove the graph together. Give both.")
    if optimizer is not None and not hasattr(optimizer, "update"):
        raise InvalidError(f"`optimizer` is a {type(optimizer).__name__}. Give the transformation that made the state.")
    recipe = recipe.get("chain", [recipe]) if isinstance(recipe, Mapping) else recipe
    run = run_from_state(params, state, recipe, step, {"graph": graph or None, **options})
    if not prove:
        return SKIPPED.applied_to(run)
    record = Record(["Not the update: export was given no `optimizer` to compare the recipe with."])
    if optimizer is not None:
        record = prove_recipe(params, optimizer, state, recipe, options.get("no_decay", ()))
    return (prove_graph(run, params, objective, example) + record if objective else record).applied_to(run)
