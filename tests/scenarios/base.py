from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

BATCH, STEPS_BEFORE, STEPS_AFTER = 6, 7, 10
STEPS_AFTER_LIVE = 20
SCENARIOS = {}

# keras2 and legacy are the two optimizer generations of TensorFlow 2.13; jax and torch are Keras 3's backends.
BOTH = ("keras3", "keras2")
ALL = ("keras3", "keras2", "legacy")


def values(random, shape):
    return random.normal(size=shape).astype("float32")


def classes(random, shape):
    return random.integers(0, shape[-1], shape[:-1])


def one_hot(random, shape):
    return np.eye(shape[-1], dtype="float32")[classes(random, shape)]


def bits(random, shape):
    return random.integers(0, 2, shape).astype("float32")


def chain(k, shape, *layers, dtype="float32"):
    return k.keras.Sequential([k.keras.Input(shape, name="x", dtype=dtype), *layers])


def mlp(k, activation=None):
    """Two layers have the same shapes, so slots in the wrong order would still fit."""
    dense = k.layers.Dense
    return chain(k, (4,), dense(4, "tanh", name="a"), dense(4, "tanh", name="b"), dense(3, activation, name="c"))


def embedded(k):
    layers = k.layers
    return chain(k, (4,), layers.Embedding(12, 3), layers.Flatten(), layers.Dense(2), dtype="int32")


@dataclass
class Scenario:
    frameworks: tuple = BOTH
    model: Callable = mlp
    # A large epsilon keeps rounding noise in a near-zero gradient from becoming a whole step.
    optimizer: Callable = lambda k: k.optimizers.Adam(0.02, epsilon=1e-3)
    loss: object = "mse"
    loss_weights: object = None
    targets: Callable = values
    format: str = ""
    args: tuple = ()
    edit_inputs: Callable | None = None
    edit_data: Callable | None = None
    # With no state to lose, a cold optimizer stays on the curve.
    stateless: bool = False


def add(name, **settings):
    assert name not in SCENARIOS
    SCENARIOS[name] = Scenario(**settings)
