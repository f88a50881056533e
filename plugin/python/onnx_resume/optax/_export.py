"""Gathers a live JAX loop."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from onnx_resume._axes import Shapes, with_most_axes
from onnx_resume._failures import reporting
from onnx_resume._jaxpr.program import capture
from onnx_resume._native import InvalidError, PathLike, UnsupportedError
from onnx_resume._proof.record import SKIPPED, Record
from onnx_resume._run import Run
from onnx_resume.optax._live_state import Chain, Optimizers, fields_of, run_from_state
from onnx_resume.optax._loop import STATE_PREFIX, Loop, batches_in, loop_of
from onnx_resume.optax._named import readings
from onnx_resume.optax._prove_step import prove_graph, prove_traced
from onnx_resume.optax._prove_update import is_proved, prove_recipe, prove_traced_optimizer
from onnx_resume.optax._resume import Transformation
from onnx_resume.optax._traced import TracedOptimizer, steps_taken


def _resumed(loop: Loop, graph: Any, others: Mapping[str, Any]) -> Run:
    run = loop.optimizer.to_run(loop.trained, loop.state)
    own = {name.removesuffix("/value"): name for name in run.state() if name.startswith(STATE_PREFIX)}
    moved = {
        own.get(name.removesuffix("/value"), name): each
        for name, each in Loop(None, model_state=loop.model_state).weights.items()
    }
    if own and not moved and graph is not False:
        raise InvalidError(
            "the run has a model state, such as running statistics. Give the present one as `model_state`."
        )
    run = run.updated(moved)
    others = {"graph": graph or None, "objective": loop.objective, "apply": loop.apply, "rng": loop.rng, **others}
    given = [name for name, value in others.items() if value is not None]
    if given or loop.step not in (None, run.step):
        raise InvalidError(
            f"a transformation from to_optax continues its run as that is, so `{[*given, 'step'][0]}` cannot apply. "
            "Leave it out; or use your own transformation."
        )
    return run._revised('{"no_graph": true}') if graph is False else run  # type: ignore[no-any-return]


def _by_recipe(loop: Loop, recipe: Any, no_decay: Sequence[str], prove: bool) -> tuple[Optimizers, Record]:
    recipe = recipe.get("chain", [recipe]) if isinstance(recipe, Mapping) else recipe
    chain = Chain(loop.trained, loop.state, recipe, loop.optimizer)
    if loop.optimizer is None or not prove:
        return [chain], Record(["Not the update: export was given no `optimizer` to compare the recipe with."])
    run_from_state(loop.weights, [chain], 0, {"no_decay": no_decay})  # A wrong recipe is refused in its own words.
    return [chain], prove_recipe(chain, no_decay)


def _by_itself(loop: Loop, prove: bool) -> tuple[Optimizers, Record]:
    chains = [next(filter(is_proved, each), None) for each in readings(loop.trained, loop.optimizer, loop.state)]
    if chains and all(chains):
        proved = "The update is the transformation's, with small and large gradients, and at later counts."
        return list(filter(None, chains)), Record([proved])
    traced = TracedOptimizer(loop.trained, loop.optimizer, loop.state)
    return traced, prove_traced_optimizer(traced) if prove else Record()


def _with_traced_graph(loop: Loop, example: Any, to_run: Callable[..., Run], prove: bool) -> tuple[Run, Record]:
    batches = batches_in(example)
    step, arrays = loop.as_step(batches[0]), list(map(jax.tree.leaves, batches))

    def attempt(shapes: Shapes) -> tuple[Run, Record]:
        remedy = "It must work under jax.jit, with the arguments of `example`."
        with reporting("JAX cannot trace the loss or the model", UnsupportedError, remedy, calls_model=True):
            program = capture(step, shapes)
        run = to_run(program)
        return run, prove_traced(run, loop, step, program, arrays) if prove else Record()

    (run, record), notes = with_most_axes(arrays, [], attempt)
    return run, record + Record(notes)


def export(
    source: Any,
    *,
    state: Any = None,
    optimizer: Any = None,
    recipe: Any = None,
    graph: bool | PathLike | None = None,
    objective: Callable[..., Any] | None = None,
    apply: Callable[..., Any] | None = None,
    model_state: Any = None,
    rng: Any = None,
    model: Any = None,
    example: Any = None,
    step: int | None = None,
    prove: bool = True,
    **options: Any,
) -> Run:
    """`recipe` is a `call` or a list of them. `step` numbers the run if the state has no count."""
    loop = loop_of(Loop(source, optimizer, state, step, objective, apply, model_state, rng), model)
    if loop.state is None:
        raise InvalidError("give the optimizer's `state`, or a TrainState or an nnx.Optimizer that holds it.")
    if isinstance(loop.optimizer, Transformation) and recipe is None:
        return _resumed(loop, graph, {"example": example, **options})
    if options.pop("fresh_optimizer", False) and loop.optimizer is not None:
        loop = dataclasses.replace(loop, state=loop.optimizer.init(loop.trained), step=0)
    if loop.optimizer is None and recipe is None:
        raise InvalidError("Optax's state holds no hyperparameters. Give the transformation as `optimizer`.")
    if loop.optimizer is not None and not hasattr(loop.optimizer, "update"):
        raise InvalidError(f"`optimizer` is a {type(optimizer).__name__}. Give the transformation that made the state.")
    if (objective is None) != (example is None):
        raise InvalidError("`objective` and `example` give the graph together. Give both.")
    is_traced = objective is not None and graph in (None, True)
    if not is_traced and (graph is True or apply or rng is not None or (not graph and options.get("loss") is not None)):
        raise InvalidError(
            "to trace the model, give its loss as `objective(params, *batch)`, and a batch as `example`."
        )
    if is_traced and options.get("loss") is not None:
        raise InvalidError("`objective` is the loss. Leave out `loss`, which goes with an ONNX `graph`.")
    if recipe is None and options.get("no_decay"):
        raise InvalidError("`no_decay` goes with `recipe`. A transformation has its own mask.")
    if not jax.tree.leaves(loop.trained):
        raise InvalidError(f"the {type(source).__name__} holds no array of floats. Give the parameters as the source.")

    if recipe is None:
        optimizers, record = _by_itself(loop, prove)
        count = steps_taken(loop.optimizer, loop.state) if loop.step is None else loop.step
    else:
        optimizers, record = _by_recipe(loop, recipe, options.get("no_decay", ()), prove)
        own_count = fields_of(loop.state, loop.trained)[0]
        count = (loop.step or 0) if own_count is None else own_count

    def to_run(program: Any = None) -> Run:
        return run_from_state(
            loop.weights, optimizers, count, {"graph": None if is_traced else graph or None, **options}, program
        )

    if is_traced:
        run, of_graph = _with_traced_graph(loop, example, to_run, prove)
    else:
        run = to_run()
        of_graph = prove_graph(run, loop, batches_in(example)) if objective and graph and prove else Record()
    return (of_graph + (record if prove else SKIPPED)).applied_to(run)
