"""The config and the state of a live optimizer of any Keras."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnx_resume._live_state import to_json, without_repeated_end
from onnx_resume._native import UnsupportedError
from onnx_resume._proof.update import PROOF_RATE

_PACKAGES = ("keras.", "tf_keras.", "tensorflow.", "tensorflow_addons.")
_FIRST_VERSION_SETTINGS = """beta beta1 beta2 centered decay epsilon initial_accumulator_value learning_rate_power
    momentum rho use_nesterov"""


def is_stock(kind: type) -> bool:
    return kind.__module__.startswith(_PACKAGES)


def _is_first_version(optimizer: Any) -> bool:
    return any(kind.__module__ == "tensorflow.python.training.optimizer" for kind in type(optimizer).__mro__)


def inner_optimizers(optimizer: Any) -> list[Any]:
    """Those that a wrapper hands its gradients to."""
    if hasattr(optimizer, "optimizer_specs"):
        return [spec["optimizer"] for spec in optimizer.optimizer_specs]
    found = [vars(optimizer)[key] for key in ("inner_optimizer", "_optimizer", "optimizer") if key in vars(optimizer)]
    return found or list(getattr(optimizer, "optimizers", ()))


def innermost(optimizer: Any) -> list[Any]:
    return [each for inner in inner_optimizers(optimizer) for each in innermost(inner)] or [optimizer]


def _rate_holder(optimizer: Any) -> tuple[dict[str, Any], str]:
    if "_hyper" in vars(optimizer):
        return optimizer._hyper, "learning_rate"
    return vars(optimizer), "_lr" if hasattr(optimizer, "_lr") else "_learning_rate"


def schedule_of(optimizer: Any) -> Any:
    holder, key = _rate_holder(optimizer)
    is_schedule = any(kind.__name__ == "LearningRateSchedule" for kind in type(holder.get(key)).__mro__)
    return holder[key] if is_schedule else None


def has_custom_schedule(optimizer: Any) -> bool:
    return (schedule := schedule_of(optimizer)) is not None and not is_stock(type(schedule))


def decays(optimizer: Any, weight: Any) -> bool:
    core, *others = innermost(optimizer)
    if others or not getattr(core, "weight_decay", None) or not hasattr(core, "ema_momentum"):
        return True
    # From Keras 3.16, the other method answers only once the optimizer is built.
    if not getattr(core, "built", True) and hasattr(core, "_is_excluded_from_weight_decay"):
        return not core._is_excluded_from_weight_decay(weight)
    return bool(core._use_weight_decay(weight))


def require_readable(optimizer: Any) -> None:
    """Refuses what neither a config nor a copy of the optimizer would show."""
    for each in (optimizer, *innermost(optimizer)):
        for key, value in vars(each).items():
            is_own = not str(getattr(value, "__module__", "")).startswith(_PACKAGES)
            if is_own and callable(getattr(type(each), key, None)):
                raise UnsupportedError(
                    f"the optimizer's `{key}` is replaced by a function of your own. Make that a subclass."
                )
    if type(optimizer).__module__.startswith("onnx_resume."):
        if schedule_of(optimizer) is not None:
            raise UnsupportedError("an ExactOptimizer takes no new schedule. Set its learning_rate to a number.")
        if optimizer.get_config()["links"]:
            raise UnsupportedError(
                "the optimizer keeps its state in the layout of the run that it resumed, so only its learning rate "
                "can change. Export the very model that to_keras returned, unchanged and without `loss`."
            )


def _at_fixed_rate(optimizer: Any, get_config: Callable[[Any], Any], keras: Any) -> dict[str, Any]:
    """A schedule of the user's may have no config."""
    holder, key = _rate_holder(optimizer)
    rate = holder[key]
    holder[key] = keras.optimizers.schedules.ExponentialDecay(1.0, 1, 1.0)
    try:
        return dict(get_config(optimizer))
    finally:
        holder[key] = rate


def _first_version_config(optimizer: Any, base: type) -> dict[str, Any]:
    holder, key = _rate_holder(optimizer)
    if callable(holder[key]):
        raise UnsupportedError(
            "the learning rate of a tf.compat.v1 optimizer is a function. Give it a number or a variable."
        )
    config = {
        name[1:]: value
        for name, value in vars(optimizer).items()
        if name[1:] in _FIRST_VERSION_SETTINGS.split() or name.endswith("_regularization_strength")
    }
    return {"class_name": base.__name__, "config": to_json(config | {"learning_rate": np.asarray(holder[key])})}


def config_of(optimizer: Any, keras: Any, schedule_steps: int) -> dict[str, Any]:
    """A subclass goes by the stock class behind it. Whether it really computes the same is proved apart."""
    if type(optimizer).__name__ == "TFOptimizer":
        return config_of(optimizer.optimizer, keras, schedule_steps)
    if hasattr(optimizer, "optimizer_specs"):
        specs = [
            {"optimizer": config_of(spec["optimizer"], keras, schedule_steps), "weights": list(spec["weights"])}
            for spec in optimizer.optimizer_specs
        ]
        return {"class_name": "Addons>MultiOptimizer", "config": {"optimizer_specs": specs}}
    if type(optimizer).__module__.startswith("onnx_resume.") or hasattr(optimizer, "optimizers"):
        return dict(to_json(keras.utils.serialize_keras_object(optimizer)))
    if inner_optimizers(optimizer):
        return _wrapper_config(optimizer, keras, schedule_steps)
    base = next(kind for kind in type(optimizer).__mro__ if is_stock(kind))
    if _is_first_version(optimizer):
        return _first_version_config(optimizer, base)
    if has_custom_schedule(optimizer):
        config = _at_fixed_rate(optimizer, base.get_config, keras)  # type: ignore[attr-defined]
        holder, key = _rate_holder(optimizer)
        start = 0 if optimizer._iterations is None else int(optimizer._iterations.numpy())
        values = [float(holder[key](np.int64(count))) for count in range(start, start + schedule_steps + 1)]
        config["learning_rate"] = {
            "class_name": "onnx_resume>Table",
            "config": {"start": start, "steps": len(values), "values": without_repeated_end(values)},
        }
    else:
        config = base.get_config(optimizer)  # type: ignore[attr-defined]
    return {"module": base.__module__, "class_name": base.__name__, "config": to_json(config)}


def _wrapper_config(optimizer: Any, keras: Any, schedule_steps: int) -> dict[str, Any]:
    core, inner = innermost(optimizer)[0], config_of(inner_optimizers(optimizer)[0], keras, schedule_steps)
    coded = has_custom_schedule(core)
    config = to_json(_at_fixed_rate(core, lambda _: optimizer.get_config(), keras) if coded else optimizer.get_config())
    config["inner_optimizer" if "inner_optimizer" in config else "optimizer"] = inner
    return {"module": type(optimizer).__module__, "class_name": type(optimizer).__name__, "config": config}


def fresh_copy(optimizer: Any, keras: Any) -> Any:
    """A new optimizer of the same class and settings, at a rate that shows in float32."""
    if _is_first_version(optimizer):
        copied = copy.copy(optimizer)
        own = [key for key in vars(copied) if key in ("_slots", "_non_slot_dict") or key.endswith("_dependency_names")]
        vars(copied).update({key: {} for key in own})
        vars(copied).update({"_self_unconditional_checkpoint_dependencies": [], _rate_holder(copied)[1]: PROOF_RATE})
        return copied
    try:
        config = _at_fixed_rate(optimizer, type(optimizer).get_config, keras)
        copied = type(optimizer).from_config(config | {"learning_rate": PROOF_RATE})
    except (TypeError, ValueError) as error:
        raise UnsupportedError(
            f"{type(optimizer).__name__} cannot be copied to be tried out: {error} Give it a get_config that its "
            "constructor takes."
        ) from error
    # A config may leave settings out, and always leaves out the functions that transform gradients.
    for key, value in vars(optimizer).items():
        if key == "gradient_transformers" or (isinstance(value, (int, float)) and key[0] != "_" and key != "built"):
            vars(copied)[key] = value
    return copied


def _slot(optimizer: Any, weight: Any, name: str) -> Any:
    try:
        return optimizer.get_slot(weight, name)
    except KeyError:
        return None


def state_of(
    optimizer: Any, weights: Sequence[tuple[int, Any]], add: Callable[[Any], int], keras3: bool
) -> list[dict[str, Any]]:
    """One entry, or one for each part of an Addons MultiOptimizer. `weights` come with their tensors' indices."""
    if keras3:
        return [{"variables": [add(variable) for variable in optimizer.variables]}]
    if hasattr(optimizer, "optimizer_specs"):
        parts = [state_of(inner, weights, add, keras3)[0] for inner in inner_optimizers(optimizer)]
        # With a count alone, a part would look like the wrapper itself.
        return [
            part | {"scalars": part["scalars"] | {"position": add(position)}} for position, part in enumerate(parts)
        ]
    layers = [optimizer]
    while inner_optimizers(layers[-1]):
        layers += inner_optimizers(layers[-1])
    core, scalars = layers[-1], {"iter": optimizer.iterations} if hasattr(optimizer, "iterations") else {}
    scalars |= {
        key: getattr(core, name)
        for key, name in (("momentum_cache", "_m_cache"), ("_u_product", "_u_product"))
        if getattr(core, name, None) is not None
    }
    if getattr(optimizer, "dynamic", False):
        scalars |= {"current_loss_scale": optimizer.loss_scale, "good_steps": optimizer.dynamic_counter}
    if hasattr(core, "_get_beta_accumulators") and core.get_slot_names():
        scalars["beta2_power"] = core._get_beta_accumulators()[1]
    state: dict[str, Any] = {"scalars": {key: add(value) for key, value in scalars.items()}}
    if not hasattr(core, "get_slot_names"):
        return [state | {"variables": [add(variable) for variable in core._variables]}]
    owners = [each for each in layers if "_slots" in vars(each)]
    slots = [
        (index, name, _slot(owner, weight, name))
        for owner in owners
        for name in owner.get_slot_names()
        for index, weight in weights
    ]
    return [state | {"slots": [[index, name, add(slot)] for index, name, slot in slots if slot is not None]}]


def variables_of(optimizer: Any, weights: Sequence[Any], *, keras3: bool) -> list[Any]:
    found: list[Any] = []

    def keep(variable: Any) -> int:
        found.append(variable)
        return 0

    state_of(optimizer, list(enumerate(weights)), keep, keras3)
    # tf.compat.v1's Adam has a power of each beta, and a run needs only one.
    found += getattr(optimizer, "_non_slot_dict", {}).values()
    return [variable for variable in found if hasattr(variable, "assign")]


def has_stepped(optimizer: Any) -> bool:
    counts = [each.iterations for each in (optimizer, *innermost(optimizer)) if hasattr(each, "iterations")]
    built = any(getattr(each, "built", False) for each in innermost(optimizer))
    return built or any(int(count.numpy() if hasattr(count, "numpy") else count) > 0 for count in counts)
