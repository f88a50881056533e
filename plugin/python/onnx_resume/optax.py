"""Leaving and entering Optax."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from onnx_resume._gather import Tensors, plain, prove
from onnx_resume._links import Links, fit
from onnx_resume._native import Array, Error, PathLike
from onnx_resume._program import NUMPY, Update, jax_library
from onnx_resume._run import Run

__all__ = ["Resumed", "call"]


class Resumed(NamedTuple):
    params: Any
    optimizer: Any
    state: Any


class _Transformation(optax.GradientTransformation):  # type: ignore[misc]
    """It remembers the run that it continues."""

    to_run: Callable[[Any, Any], Run]


def call(name: str, **kwargs: Any) -> dict[str, Any]:
    """A transformation or a schedule of Optax for a recipe, as in `call("adamw", learning_rate=1e-3)`."""
    return {"name": f"optax.{name}", "kwargs": kwargs}


def _names(tree: Any) -> list[str]:
    def part(key: Any) -> str:
        return str(next(getattr(key, kind) for kind in ("key", "name", "idx") if hasattr(key, kind)))

    return ["/".join(map(part, path)) or "weight" for path, _ in jax.tree_util.tree_flatten_with_path(tree)[0]]


def _map_fields(state: Any, params: Any, change: Callable[[str, Any], Any]) -> Any:
    """Calls `change` on each count, and on each field that mirrors the parameters."""
    if isinstance(state, dict):
        return {key: _map_fields(value, params, change) for key, value in state.items()}
    if not isinstance(state, tuple):
        return state
    if not hasattr(state, "_fields"):
        return tuple(_map_fields(part, params, change) for part in state)
    mirror = jax.tree.structure(params)
    return type(state)(
        *(
            change(name, value)
            if name == "count" or (name != "hyperparams" and jax.tree.structure(value) == mirror)
            else _map_fields(value, params, change)
            for name, value in zip(state._fields, state)
        )
    )


def _fields_of(state: Any, params: Any) -> tuple[int | None, dict[str, list[Any]]]:
    found: list[tuple[str, Any]] = []
    _map_fields(state, params, lambda name, value: found.append((name, value)))
    counts = {int(value) for name, value in found if name == "count"}
    fields = {name: jax.tree.leaves(value) for name, value in found if name != "count"}
    if len(counts) > 1 or len(fields) < sum(name != "count" for name, _ in found):
        raise Error(
            "the state has several counts or repeats a field, as under MultiSteps or multi_transform. Only a "
            "plain chain can be exported."
        )
    return min(counts, default=None), fields


def _gather(params: Any, state: Any, recipe: Sequence[Any], step: int | None, options: Mapping[str, Any]) -> Run:
    tensors = Tensors()

    def add(array: Any) -> int:
        return tensors.add(
            array, is_copy=isinstance(array, jax.Array) and any(device.platform != "cpu" for device in array.devices())
        )

    count, fields = _fields_of(state, params)
    for shape in map(np.shape, jax.tree.leaves(params) if "v_row" in fields else ()):
        if list(np.argsort(shape)[-2:]) != list(np.argsort(shape, kind="stable")[-2:]):
            raise Error(
                f"this NumPy orders the equal axes of {shape} in its own way, and Adafactor follows it. Train "
                "with factored=False."
            )
    gathered = {
        "framework": "optax",
        "recipe": plain(recipe),
        "count": (step or 0) if count is None else count,
        "weights": [{"name": name, "tensor": add(leaf)} for name, leaf in zip(_names(params), jax.tree.leaves(params))],
        "fields": {name: [add(leaf) for leaf in leaves] for name, leaves in fields.items()},
    }
    return tensors.run(gathered, options)


def _prove(params: Any, optimizer: Any, state: Any, recipe: Sequence[Any], no_decay: Sequence[str]) -> None:
    def corner(leaf: Any) -> Any:
        return jnp.asarray(leaf)[(slice(3),) * jnp.ndim(leaf)]

    # The state keeps its count, so the schedule is tried where it is now.
    tiny, tiny_state = jax.tree.map(lambda leaf: corner(leaf).astype("float32"), params), jax.tree.map(corner, state)
    count, fields = _fields_of(state, params)
    if "v_row" in fields:  # Adafactor's slots for a corner are not a corner of its slots.
        tiny_state = _map_fields(
            optimizer.init(tiny),
            tiny,
            lambda name, value: value + count if name == "count" else jax.tree.map(jnp.ones_like, value),
        )
    run = _gather(tiny, tiny_state, recipe, None, {"no_decay": no_decay}).updated({})

    def step(gradients: list[Array]) -> list[Array]:
        nonlocal tiny, tiny_state
        updates, tiny_state = optimizer.update(
            jax.tree.unflatten(jax.tree.structure(tiny), gradients), tiny_state, tiny
        )
        tiny = optax.apply_updates(tiny, updates)
        return [np.asarray(leaf) for leaf in jax.tree.leaves(tiny)]

    try:
        prove("the transformation", run, _names(params), step)
    except Error as error:
        raise Error(
            f"the recipe does not describe the transformation: {str(error).split(' It probably')[0]} Give the "
            "same calls and settings."
        ) from None


def gather(
    params: Any,
    *,
    state: Any,
    optimizer: Any = None,
    recipe: Any = None,
    graph: PathLike | None = None,
    loss: Any = None,
    no_decay: Sequence[str] = (),
    step: int | None = None,
) -> Run:
    """`recipe` is a `call` or a list of them. `step` numbers the run if the state has no count."""
    if isinstance(optimizer, _Transformation) and recipe is None:
        return optimizer.to_run(params, state)
    if recipe is None:
        raise Error(
            'Optax\'s state holds no hyperparameters. Name them with recipe=onnx_resume.optax.call("adamw", '
            "learning_rate=1e-3), or a list of calls."
        )
    recipe = recipe.get("chain", [recipe]) if isinstance(recipe, Mapping) else recipe
    if optimizer is not None:
        _prove(params, optimizer, state, recipe, no_decay)
    return _gather(params, state, recipe, step, {"graph": graph or None, "loss": loss, "no_decay": no_decay})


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


def _stock(run: Run, plan: Mapping[str, Any], links: Links, params: Any) -> tuple[_Transformation, Any]:
    saved, structure = run.state(), jax.tree.structure(params)
    described = run.description["optimizers"][0]
    chain = optax.chain(*_build(plan["chain"]))
    if _fields_of(chain.init(params), params)[0] is None:
        chain = optax.chain(chain, optax.scale_by_schedule(lambda _: 1))  # Only to count the steps.

    def fill(field: str, _: Any) -> Any:
        if field == "count":
            return jnp.asarray(described["count"], "int32")
        slot, sign = plan["fields"][field]
        moved = links.there(NUMPY, {name: saved[f"{name}/{slot}"] * sign for name in links.targets_of})
        return jax.tree.unflatten(structure, [jnp.asarray(moved[i]) for i in range(len(moved))])

    def to_run(params: Any, state: Any) -> Run:
        count, fields = _fields_of(state, params)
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

    optimizer = _Transformation(chain.init, chain.update)
    optimizer.to_run = to_run
    return optimizer, _map_fields(chain.init(params), params, fill)


def _exact(run: Run, links: Links) -> tuple[_Transformation, Any]:
    update, library, saved = Update(run._ask("outline"), rates_are_given=False), jax_library(), run.state()
    start = {
        name: jnp.asarray(np.array(saved[name]))
        for name in (*(entry["name"] for entry in update.state), *links.shadows)
    }

    def step(gradients: Any, state: Mapping[str, Any], params: Any) -> tuple[Any, dict[str, Any]]:
        weights, structure = jax.tree.flatten(params)
        scale = state[update.scale] if update.scale else 1
        gradients = {
            name: value * scale
            for name, value in links.back(library, dict(enumerate(jax.tree.leaves(gradients)))).items()
        }
        following = update(
            library,
            {**state, **links.weights(library, dict(enumerate(weights)), state)},
            gradients,
            [group["base"] for group in update.groups],
        )
        moved = links.there(library, following)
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
    optimizer = _Transformation(lambda _: dict(start), step)
    optimizer.to_run = to_run
    return optimizer, dict(start)


def resume(
    run: Run, params: Any, mapping: Mapping[str, str] | None, apply: Callable[..., Any] | None, example: Any
) -> Resumed:
    plan, saved = run._ask("optax_optimizer"), run.state()
    if params is None:
        params = {
            parameter["name"]: saved[parameter["name"]]
            for parameter in run.description["parameters"]
            if "float" in parameter["dtype"]
        }
        links = Links.identity(sorted(params))
    else:
        listed = [
            {"name": name, "shape": np.shape(leaf), "trainable": True}
            for name, leaf in zip(_names(params), jax.tree.leaves(params))
        ]

        def predict(values: dict[int, Array], inputs: list[Array]) -> list[Array]:
            assert apply is not None
            filled = jax.tree.unflatten(
                jax.tree.structure(params), [jnp.asarray(values[i]) for i in range(len(listed))]
            )
            return [np.asarray(output) for output in jax.tree.leaves(apply(filled, *inputs))]

        links = fit(run, "keras", listed, mapping, example, predict if apply else None).links
    leaves, structure = jax.tree.flatten(params)
    moved = links.there(NUMPY, saved)
    params = jax.tree.unflatten(
        structure, [jnp.array(moved[i], jnp.result_type(leaf)) for i, leaf in enumerate(leaves)]
    )
    all_trained = plan and set(run.description["optimizers"][0]["groups"][0]["parameters"]) == set(links.targets_of)
    return Resumed(
        params, *(_stock(run, plan, links, params) if all_trained and links.one_to_one else _exact(run, links))
    )
