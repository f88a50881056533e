"""From a run to parameters, a transformation and its state."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from onnx_resume._backends.jax import LIBRARY
from onnx_resume._interpreter.library import NUMPY
from onnx_resume._interpreter.update import Update
from onnx_resume._links import Fit, Links, fit
from onnx_resume._native import Array, InvalidError
from onnx_resume._run import OptaxResumed, Run
from onnx_resume.optax._live_state import fields_of, map_fields
from onnx_resume.optax._loop import Loop, is_trained, names_in, only
from onnx_resume.optax._prove_step import prove_resumed_functions


class Transformation(optax.GradientTransformation):  # type: ignore[misc]
    """It remembers the run that it continues."""

    to_run: Callable[[Any, Any], Run]


def _build(item: Any) -> Any:
    if isinstance(item, list):
        return [_build(each) for each in item]
    if not isinstance(item, dict):
        return item
    stock, kwargs = (
        getattr(optax, item["name"].removeprefix("optax.")),
        {key: _build(value) for key, value in item["kwargs"].items()},
    )
    if not item.get("raw_epsilon"):
        return stock(**kwargs)
    epsilon, log_beta = kwargs.pop("eps"), np.log(kwargs["b2"])
    return optax.inject_hyperparams(stock, static_args=kwargs)(
        eps=lambda count: epsilon / jnp.sqrt(-jnp.expm1(log_beta * (count + 1))), **kwargs
    )


def _stock(run: Run, plan: Mapping[str, Any], links: Links, params: Any) -> tuple[Transformation, Any]:
    saved, structure = run.state(), jax.tree.structure(params)
    described = run.description["optimizers"][0]
    chain = optax.chain(*_build(plan["chain"]))
    if fields_of(chain.init(params), params)[0] is None:
        chain = optax.chain(chain, optax.scale_by_schedule(lambda _: 1))  # Only to count the steps.

    def fill(field: str, _: Any) -> Any:
        if field == "count":
            return jnp.asarray(described["count"], "int32")
        slot, sign = plan["fields"][field]
        moved = links.there(NUMPY, {name: saved[f"{name}/{slot}"] * sign for name in links.targets_of})
        return jax.tree.unflatten(structure, [jnp.asarray(moved[i]) for i in range(len(moved))])

    def to_run(params: Any, state: Any) -> Run:
        count, fields = fields_of(state, params)
        values = links.back(NUMPY, dict(enumerate(map(np.asarray, jax.tree.leaves(params)))))
        for field, (slot, sign) in plan["fields"].items():
            values |= {
                f"{name}/{slot}": value * sign
                for name, value in links.back(NUMPY, dict(enumerate(map(np.asarray, fields[field])))).items()
            }
        if count is not None:
            values |= {"step": run.step + count - described["count"], f"{described['name']}/count": count}
            # Optax's Nadam has a constant momentum, whose product it does not store.
            beta = described["groups"][0]["rule"].get("beta1")
            values |= {
                name: saved[name] * beta ** (count - described["count"])
                for name in saved
                if name.endswith("/momentum_product")
            }
        return run.updated(values)

    optimizer = Transformation(chain.init, chain.update)
    optimizer.to_run = to_run
    return optimizer, map_fields(chain.init(params), params, fill)


def _exact(run: Run, links: Links) -> tuple[Transformation, Any]:
    update, saved = Update(run._ask("outline"), rates_are_given=False), run.state()
    update.require_narrow_integers("JAX")
    start = {
        name: jnp.asarray(np.array(saved[name]))
        for name in (*(entry["name"] for entry in update.state), *links.shadows)
    }

    def step(gradients: Any, state: Mapping[str, Any], params: Any) -> tuple[Any, dict[str, Any]]:
        weights, structure = jax.tree.flatten(params)
        scale = state[update.scale] if update.scale else 1
        gradients = {
            name: value * scale
            for name, value in links.back(LIBRARY, dict(enumerate(jax.tree.leaves(gradients)))).items()
        }
        following = update(
            LIBRARY,
            {**state, **links.weights(LIBRARY, dict(enumerate(weights)), state)},
            gradients,
            [group["base"] for group in update.groups],
        )
        moved = links.there(LIBRARY, following)
        updates = [moved[i] - weight if i in moved else jnp.zeros_like(weight) for i, weight in enumerate(weights)]
        return jax.tree.unflatten(structure, updates), {
            name: following.get(name, value) for name, value in state.items()
        }

    def to_run(params: Any, state: Mapping[str, Any]) -> Run:
        values = {name: np.asarray(value) for name, value in state.items()}
        return run.updated(
            values | links.weights(NUMPY, dict(enumerate(map(np.asarray, jax.tree.leaves(params)))), values)
        )

    # `init` gives the state at which the run was resumed, and so the structure that a saved one is restored into.
    optimizer = Transformation(lambda _: dict(start), step)
    optimizer.to_run = to_run
    return optimizer, dict(start)


def resume(
    run: Run,
    params: Any,
    mapping: Mapping[str, str] | None,
    apply: Callable[..., Any] | None,
    objective: Callable[..., Any] | None,
    example: Any,
    model_state: Any,
    prove: bool,
) -> OptaxResumed:
    if model_state is not None and apply:
        raise InvalidError("`model_state` goes with the very parameters that were exported, which need no `apply`.")
    # An Equinox module has other leaves too.
    resumed = _resume(
        run,
        only(params, is_trained) if _has_settings(params) else params,
        mapping,
        apply and _on_all(apply, params),
        objective and _on_all(objective, params),
        example,
        prove,
    )
    if _has_settings(params):
        resumed = OptaxResumed(_with_settings(resumed.params, params), *resumed[1:])
    if model_state is not None:
        resumed.model_state = _filled_state(run, model_state)
    return resumed


def _has_settings(params: Any) -> bool:
    return any(not hasattr(leaf, "shape") and not isinstance(leaf, float) for leaf in jax.tree.leaves(params))


def _with_settings(trained: Any, params: Any) -> Any:
    leaves = iter(jax.tree.leaves(trained))
    return jax.tree.map(lambda leaf: next(leaves) if is_trained(leaf) else leaf, params)


def _on_all(function: Callable[..., Any], params: Any) -> Callable[..., Any]:
    return (lambda own, *batch: function(_with_settings(own, params), *batch)) if _has_settings(params) else function


def _plain_name(name: str) -> str:
    """NNX ends a path so, unless its state is pure."""
    return name.removesuffix("/value")


def _filled_state(run: Run, model_state: Any) -> Any:
    """Its random keys stay."""
    saved, loop = {_plain_name(name): value for name, value in run.state().items()}, Loop(None, model_state=model_state)
    for name, leaf in loop.weights.items():
        if _plain_name(name) not in saved or saved[_plain_name(name)].shape != leaf.shape:
            raise InvalidError(
                f"the run has no '{name}' of the shape {leaf.shape}. Give a `model_state` like the exported one."
            )
    return loop.filled(
        [jnp.array(saved[_plain_name(name)], leaf.dtype) for name, leaf in loop.weights.items()], loop.keys
    )[2]


def _as_exported(run: Run, listed: list[dict[str, Any]]) -> Links | None:
    """The very parameters of a run from JAX need no matching."""
    own = {_plain_name(each["name"]): each for each in run.description["parameters"]}
    found = [own.get(_plain_name(each["name"])) for each in listed]
    names = [each["name"] for each, given in zip(found, listed) if each and tuple(each["shape"]) == given["shape"]]
    is_same = len(names) == len(listed) and set(run._trained) <= set(names)
    return Links.identity(names) if is_same and run.description["source"].get("framework") == "optax" else None


def _resume(
    run: Run,
    params: Any,
    mapping: Mapping[str, str] | None,
    apply: Callable[..., Any] | None,
    objective: Callable[..., Any] | None,
    example: Any,
    prove: bool,
) -> OptaxResumed:
    if mapping and params is None:
        raise InvalidError("`mapping` goes with your own parameters.")
    if not apply and (objective or example is not None):
        raise InvalidError("`objective` and `example` go with `apply`.")
    plan, saved = run._ask("optax_optimizer"), run.state()
    if is_flat := params is None:
        params = {
            parameter["name"]: saved[parameter["name"]]
            for parameter in run.description["parameters"]
            if "float" in parameter["dtype"]
        }
        mapping = {name: name for name in params} if apply else None
    listed = [
        {"name": name, "shape": np.shape(leaf), "trainable": True}
        for name, leaf in zip(names_in(params), jax.tree.leaves(params))
    ]

    def predict(values: dict[int, Array], inputs: list[Array]) -> list[Array]:
        assert apply is not None
        filled = jax.tree.unflatten(jax.tree.structure(params), [jnp.asarray(values[i]) for i in range(len(listed))])
        return [np.asarray(output) for output in jax.tree.leaves(apply(filled, *inputs))]

    found = (
        Fit(Links.identity(sorted(params)))
        if is_flat and not apply
        else Fit(same)
        if not apply and not mapping and (same := _as_exported(run, listed))
        else fit(run, "optax", listed, mapping, example, predict if apply else None, channels=[-1, 1])
    )
    if prove and apply and found.batch:
        prove_resumed_functions(
            run, params, found, apply, objective, "made-up data" if example is None else "the example"
        )
    links = found.links
    leaves, structure = jax.tree.flatten(params)
    moved = links.there(NUMPY, saved)
    params = jax.tree.unflatten(
        structure, [jnp.array(moved[i], jnp.result_type(leaf)) for i, leaf in enumerate(leaves)]
    )
    all_trained = plan and set(run.description["optimizers"][0]["groups"][0]["parameters"]) == set(links.targets_of)
    return OptaxResumed(
        params, *(_stock(run, plan, links, params) if all_trained and links.one_to_one else _exact(run, links))
    )
