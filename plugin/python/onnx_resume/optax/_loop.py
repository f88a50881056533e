"""A JAX training loop as flat lists of arrays, whichever library holds its parameters."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

import jax
import numpy as np

from onnx_resume._batches import as_arrays
from onnx_resume._jaxpr.program import Step
from onnx_resume._jaxpr.settings import is_float, is_key, may_be_random_state
from onnx_resume._native import Array, InvalidError

STATE_PREFIX = "model_state/"
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def parts_of(path: Sequence[Any]) -> tuple[str, ...]:
    return tuple(str(next(getattr(key, kind) for kind in ("key", "name", "idx") if hasattr(key, kind))) for key in path)


def names_in(tree: Any) -> list[str]:
    return ["/".join(parts_of(path)) or "weight" for path, _ in jax.tree.leaves_with_path(tree)]


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, (jax.Array, np.ndarray, np.generic))


def only(tree: Any, is_kept: Callable[[Any], bool]) -> Any:
    return jax.tree.map(lambda leaf: leaf if is_kept(leaf) else None, tree)


def is_trained(leaf: Any) -> bool:
    return is_array(leaf) and is_float(leaf)


def _is_weight(leaf: Any) -> bool:
    return is_array(leaf) and not may_be_random_state(leaf)


def _is_random(leaf: Any) -> bool:
    return is_array(leaf) and may_be_random_state(leaf)


def _required(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if each.kind in _POSITIONAL and each.default is each.empty]


@dataclass(frozen=True)
class Loop:
    params: Any
    optimizer: Any = None
    state: Any = None
    step: int | None = None
    objective: Callable[..., Any] | None = None
    apply: Callable[..., Any] | None = None
    model_state: Any = None
    rng: Any = None
    # Of the functions' parameters after the model's own, where those cannot be read from them.
    signatures: tuple[list[str], list[str]] | None = None

    def __post_init__(self) -> None:
        # Python's numbers are leaves like any other in a state. In an Equinox module they are settings.
        def as_array(leaf: Any) -> Any:
            return np.asarray(leaf, jax.dtypes.result_type(leaf)) if isinstance(leaf, (int, float)) else leaf

        object.__setattr__(self, "model_state", jax.tree.map(as_array, self.model_state))
        if all(is_array(leaf) or isinstance(leaf, float) for leaf in jax.tree.leaves(self.params)):
            object.__setattr__(self, "params", jax.tree.map(as_array, self.params))

    @property
    def trained(self) -> Any:
        """As the optimizer sees them."""
        return only(self.params, is_trained)

    @property
    def weights(self) -> dict[str, Any]:
        """The parameters, and then the model's state apart from its random keys."""
        params, state = only(self.params, _is_weight), only(self.model_state, _is_weight)
        names = [*names_in(params), *(STATE_PREFIX + name for name in names_in(state))]
        if len(set(names)) < len(names):
            raise InvalidError("two parameters have the same path when it is joined with slashes. Rename one.")
        return dict(zip(names, jax.tree.leaves((params, state))))

    @property
    def keys(self) -> list[Any]:
        return list(jax.tree.leaves((self.rng, only((self.params, self.model_state), _is_random))))

    def filled(self, weights: Sequence[Any], keys: Sequence[Any]) -> tuple[Any, Any, Any]:
        weight, key = iter(weights), iter(keys)
        return jax.tree.map(  # type: ignore[no-any-return]
            lambda leaf: next(key) if _is_random(leaf) else next(weight) if _is_weight(leaf) else leaf,
            (self.rng, self.params, self.model_state),
        )

    def _arguments(self, params: Any, model_state: Any) -> tuple[Any, ...]:
        return (params,) if self.model_state is None else (params, model_state)

    def training(self, weights: Sequence[Any], keys: Sequence[Any], batch: Sequence[Any]) -> tuple[Any, Any, Any]:
        """The loss, and the next weights and keys."""
        assert self.objective is not None
        rng, params, model_state = self.filled(weights, keys)
        structure = jax.tree.structure(model_state)
        # It may change a dict of the state in place.
        result = self.objective(
            *self._arguments(params, model_state), *batch, **{"rng": rng} if self.rng is not None else {}
        )
        loss, following = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
        if self.model_state is None:
            following = None
        elif (
            names_in(following) != names_in(self.model_state)
            or jax.tree.structure(following).num_leaves != structure.num_leaves
        ):
            raise InvalidError(
                "with `model_state`, `objective` returns (loss, model_state), and that state has the leaves that it "
                f"was given. It was given {names_in(self.model_state)[:3]}, and returned {names_in(following)[:3]}."
            )
        pairs = list(
            zip(jax.tree.leaves((self.rng, self.params, self.model_state)), jax.tree.leaves((rng, params, following)))
        )
        return loss, *([new for old, new in pairs if is_kind(old)] for is_kind in (_is_weight, _is_random))  # type: ignore[return-value]

    def _names(self, function: Callable[..., Any], which: int) -> list[str]:
        own = self.signatures[which] if self.signatures else _required(function)[len(self._arguments(0, 0)) :]
        return [name for name in own if name != "rng"]

    def array_names(self, batch: Sequence[Any]) -> list[str]:
        """After a dict's keys, or else the objective's parameters."""
        assert self.objective is not None
        parameters = self._names(self.objective, 0)
        if len(parameters) != len(batch):
            parameters = ["x", "y"][: len(batch)] if len(batch) < 3 else [f"x_{at}" for at in range(len(batch))]
        return [
            "_".join(parts if isinstance(argument, Mapping) and len(batch) == 1 else (name, *parts))
            for name, argument in zip(parameters, batch)
            for parts in (parts_of(path) for path, _ in jax.tree.leaves_with_path(argument))
        ]

    def as_step(self, batch: Sequence[Any]) -> Step:
        arrays, structure = jax.tree.flatten(tuple(batch))
        # `apply` takes the first of the batch's parts.
        taken = min(len(self._names(self.apply, 1)) or 1, len(batch)) if self.apply else len(batch)

        def training(weights: Sequence[Any], keys: Sequence[Any], given: Sequence[Any]) -> Any:
            loss, *following = self.training(weights, keys, jax.tree.unflatten(structure, given))
            return loss, *following, [] if self.apply else [loss]

        def serving(weights: Sequence[Any], keys: Sequence[Any], given: Sequence[Any]) -> list[tuple[str, Any]]:
            if not self.apply:
                return [("model_loss", training(weights, keys, given)[0])]
            _, *own = self.filled(weights, keys)
            output = self.apply(*self._arguments(*own), *jax.tree.unflatten(structure, given)[:taken])
            return [("_".join(("output", *parts_of(path))), leaf) for path, leaf in jax.tree.leaves_with_path(output)]

        listed = [(name, each.dtype) for name, each in zip(self.array_names(batch), arrays)]
        input_count, new_keys = len(jax.tree.leaves(batch[:taken])), len(jax.tree.leaves(self.rng))
        return Step(training, serving, list(self.weights.values()), self.keys, listed, input_count, new_keys)


def batches_in(example: Any) -> list[tuple[Any, ...]]:
    """Each as the arguments of the objective. A list of tuples or of dicts is several batches."""

    def array(leaf: Any) -> Array:
        if is_array(leaf) and is_key(leaf):
            raise InvalidError(
                "a batch holds a random key. Pass it as `rng`; `objective` then gets it by that keyword."
            )
        # A copy, since one array may be both the input and the target.
        return np.array(as_arrays(leaf))

    is_several = isinstance(example, list) and all(isinstance(each, (tuple, list, Mapping)) for each in example)
    batches = [
        tuple(each) if type(each) in (tuple, list) else (each,) for each in (example if is_several else [example])
    ]
    if not batches or not jax.tree.leaves(batches[0]):
        raise InvalidError("`example` holds no array. Give the batch that `objective` takes, as in (x, y).")
    return list(jax.tree.map(array, batches))


def _of_nnx(model: Any, holder: Any, given: Loop) -> Loop:
    nnx = import_module("flax.nnx")
    if not isinstance(model, nnx.Module) or not isinstance(holder, nnx.Optimizer) or given.model_state is not None:
        raise InvalidError(
            "give an NNX model with its nnx.Optimizer, as in export(model, path, optimizer=optimizer, "
            "objective=loss_fn, example=(x, y)), and no `model_state`."
        )
    definition, params, rest = nnx.split(model, holder.wrt, ...)
    pure = getattr(nnx, "as_pure", None) or nnx.pure

    def merged(own: Any, state: Any) -> Any:
        parts = (
            jax.tree.unflatten(jax.tree.structure(like), jax.tree.leaves(each))
            for like, each in ((params, own), (rest, state))
        )
        return nnx.merge(definition, *parts)

    def objective(own: Any, state: Any, *batch: Any, **rng: Any) -> tuple[Any, Any]:
        assert given.objective is not None
        result = given.objective(copy := merged(own, state), *batch, **rng)
        after = nnx.state(copy, nnx.All(nnx.Not(holder.wrt), nnx.Not(nnx.Intermediate)))
        return result[0] if isinstance(result, tuple) else result, pure(after)

    def apply(own: Any, state: Any, *inputs: Any) -> Any:
        assert given.apply is not None
        (copy := merged(own, state)).eval()
        return given.apply(copy, *inputs)

    signatures = tuple(_required(each)[1:] if each else [] for each in (given.objective, given.apply))
    step = int(holder.step[...]) if given.step is None else given.step
    functions = given.objective and objective, given.apply and apply
    return Loop(pure(params), holder.tx, pure(holder.opt_state), step, *functions, pure(rest), given.rng, signatures)  # type: ignore[arg-type]


def loop_of(given: Loop, model: Any = None) -> Loop:
    """`given.params` may also be a TrainState, an nnx.Module or an nnx.Optimizer."""
    source = given.params
    holder = next(
        (each for each in (source, given.optimizer) if hasattr(each, "opt_state") and hasattr(each, "tx")), None
    )
    if holder is None:
        if model is not None:
            raise InvalidError("`model` goes with an nnx.Optimizer. Otherwise the parameters are the source itself.")
        return given
    if given.state is not None or (holder is source and given.optimizer is not None):
        raise InvalidError(
            f"a {type(holder).__name__} holds the optimizer and its state. Leave out `optimizer` and `state`."
        )
    if hasattr(holder, "wrt"):
        return _of_nnx(source if holder is not source else getattr(source, "model", model), holder, given)
    step = int(holder.step) if given.step is None else given.step
    return replace(given, params=holder.params, optimizer=holder.tx, state=holder.opt_state, step=step)
