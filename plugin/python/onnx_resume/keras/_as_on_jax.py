"""Lets JAX trace a Keras model of any backend, by giving Keras's operations their JAX forms meanwhile.

Those forms are made to differ from JAX's own where the model's backend does. The proof then asks that backend.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx_resume._proof.patches import in_this_thread, with_attributes
from onnx_resume.keras._version import Keras


def _of_keras(name: str) -> Any:
    return import_module(f"keras.src.{name}")


@contextlib.contextmanager
def drawing_from(key: Any) -> Iterator[None]:
    """Each draw gets a key of its own, whichever generator it names. A seed that is a number stays one."""
    numbers, random = itertools.count(), _of_keras("backend.jax.random")
    real = random.draw_seed

    def fresh(*_: Any, **__: Any) -> Any:
        return jax.random.key_data(jax.random.fold_in(key, next(numbers)))

    with (
        in_this_thread(random, {"draw_seed": lambda seed: real(seed) if isinstance(seed, int) else fresh()}),
        in_this_thread(_of_keras("random.seed_generator").SeedGenerator, {"next": fresh}),
    ):
        yield


def _with_logits(nn: Any) -> dict[str, Callable[..., Any]]:
    """On TensorFlow, a cross-entropy takes the logits behind a softmax or a sigmoid, and so clips nothing."""
    behind: dict[int, tuple[Any, Any]] = {}

    def activation(real: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
        output = real(x, *args, **kwargs)
        behind[id(output)] = output, x
        return output

    def loss(real: Any, target: Any, output: Any, from_logits: bool = False, *args: Any, **kwargs: Any) -> Any:
        known = behind.get(id(output))
        return real(target, known[1] if known else output, from_logits or bool(known), *args, **kwargs)

    losses = ("binary_crossentropy", "categorical_crossentropy", "sparse_categorical_crossentropy")
    wrappers = dict.fromkeys(("softmax", "sigmoid"), activation) | dict.fromkeys(losses, loss)
    return {name: functools.partial(wrapper, getattr(nn, name)) for name, wrapper in wrappers.items()}


def _custom_gradients(backend: str) -> contextlib.AbstractContextManager[None]:
    """The user's function was decorated for its own backend."""

    def applied(function: Any, args: Any, kwargs: Any) -> Any:
        def forward(*given: Any) -> Any:
            result, backward = function(*given, **kwargs)
            return result, (lambda upstream: backward(*given, upstream=upstream)) if backend == "torch" else backward

        return jax.custom_gradient(forward)(*(getattr(each, "value", each) for each in args))

    if backend == "tensorflow":
        return in_this_thread(
            import_module("tensorflow.python.ops.custom_gradient"), {"_eager_mode_decorator": applied}
        )
    kind = _of_keras("backend.torch.ops.core").CustomGradientFunction
    return in_this_thread(kind, {"apply": lambda function, *args, **kwargs: applied(function, args, kwargs)})


@contextlib.contextmanager
def as_on_jax(keras: Keras, model: Any) -> Iterator[None]:
    if keras.backend == "jax":
        yield
        return
    backend, own, variable = _of_keras("backend"), _of_keras("backend.jax"), keras.module.Variable
    ops, to_numpy, is_tensor = own.ops, backend.ops.convert_to_numpy, backend.ops.is_tensor

    def value(self: Any) -> Any:
        scope = _of_keras("backend.common.stateless_scope").get_stateless_scope()
        held = scope.get_current_value(self) if scope else None
        return self._maybe_autocast(jnp.asarray(to_numpy(self._value)) if held is None else held)

    def clip(x: Any, x_min: Any, x_max: Any) -> Any:
        x = ops.convert_to_tensor(x)
        x = x if x_min is None else jnp.where(x < x_min, x_min, x)
        return x if x_max is None else jnp.where(x > x_max, x_max, x)

    def leaky_relu(x: Any, negative_slope: float = 0.2) -> Any:
        return jnp.where((x := ops.convert_to_tensor(x)) > 0, x, x * negative_slope)

    as_variable = {"value": property(value), "__jax_array__": value, "shape": property(lambda self: tuple(self._shape))}
    as_variable |= {"_convert_to_tensor": lambda _, x, dtype=None: ops.convert_to_tensor(x, dtype)}
    as_variable |= {"__eq__": lambda self, other: self.value == other} if keras.backend == "torch" else {}
    patches = [
        (
            backend,
            {name: each for name, each in vars(own).items() if name in ("ops", "random", "rnn") or name.isupper()},
        ),
        (backend.config, {"_BACKEND": "jax"}),
        (variable, as_variable),
        (ops.core, {"Variable": variable}),
        (ops.numpy, {"clip": clip}),
        (ops.nn, {"leaky_relu": leaky_relu} | (_with_logits(ops.nn) if keras.backend == "tensorflow" else {})),
    ]
    for layer in model._flatten_layers():
        tensors = {
            name: each for name, each in vars(layer).items() if is_tensor(each) and not isinstance(each, variable)
        }
        patches.append((layer, {name: np.asarray(to_numpy(each)) for name, each in tensors.items()}))
        if hasattr(vars(layer).get("backend"), "set_backend"):
            patches.append((layer.backend, {"_backend": "jax"}))
    with contextlib.ExitStack() as stack:
        stack.enter_context(_custom_gradients(keras.backend))
        for holder, attributes in patches:
            stack.enter_context(with_attributes(holder, attributes))
        yield
