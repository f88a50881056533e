import numpy as np

from scenarios.base import add, chain


def assorted(k):
    """Nested, frozen and wrapped layers, which each format orders in its own way."""
    layers = k.layers
    trunk = chain(
        k, (3, 4), layers.Dense(4), layers.BatchNormalization(), layers.Dense(4, trainable=False), layers.Dense(4)
    )
    x = k.keras.Input((3,), name="x", dtype="int32")
    h = trunk(layers.Embedding(7, 4)(x))
    h = layers.MultiHeadAttention(2, 2, use_bias=False)(h, h)
    h = layers.Bidirectional(layers.SimpleRNN(2, return_sequences=True))(h)
    return k.keras.Model(x, layers.TimeDistributed(layers.Dense(4))(layers.Dense(4)(h)))


FORMATS = {
    "keras": ("keras3", "keras2", "tf_keras"),
    "h5": ("keras3", "keras2", "legacy", "tf_keras"),
    "folder": ("keras3",),
    "weights": ("keras3",),
    "savedmodel": ("keras2", "legacy"),
    "checkpoint": ("keras2", "legacy"),
    "prefix": ("legacy",),
    "pickle2": ("keras3",),
    "pickle5": ("keras3", "keras2"),
}
for kind, frameworks in FORMATS.items():
    add(f"format_{kind}", frameworks=frameworks, model=assorted, format=kind)


def with_custom_layer(k, *, twins=False):
    class Block(k.layers.Layer):
        def __init__(self, **settings):
            super().__init__(**settings)
            self.widen = k.layers.Dense(4 if twins else 6, "tanh")
            self.narrow = k.layers.Dense(4)

        def get_config(self):
            foreign = {"module": "elsewhere", "class_name": "Settings", "config": {"learning_rate": 5e-5}}
            return {"name": self.name, "settings": foreign}

        def call(self, x):
            return self.narrow(self.widen(x))

    return chain(k, (4,), Block(name="block"), k.layers.Dense(3, name="head"))


def without_custom_layer(k, *, twins=False):
    dense = k.layers.Dense
    return chain(
        k, (4,), dense(4 if twins else 6, "tanh", name="widen"), dense(4, name="narrow"), dense(3, name="head")
    )


# These list no framework, since they need more than `export`. Tests of their own ask for them.
for kind in ("h5", "keras", "savedmodel"):
    add(f"custom_{kind}", frameworks=(), model=with_custom_layer, format=kind)
add("custom_twins", frameworks=(), model=lambda k: with_custom_layer(k, twins=True), format="keras")
add("built_in", frameworks=(), model=without_custom_layer, format="weights")
add("built_in_twins", frameworks=(), model=lambda k: without_custom_layer(k, twins=True), format="weights")
add("lambda", frameworks=(), model=lambda k: chain(k, (4,), k.layers.Dense(3), k.layers.Lambda(lambda x: x * 2)))
add(
    "large",
    frameworks=(),
    model=lambda k: chain(k, (2500,), k.layers.Dense(2500, "tanh"), k.layers.Dense(1)),
    optimizer=lambda k: k.optimizers.Adam(1e-4, epsilon=1e-3),
)
add("legacy_pickle", frameworks=(), format="pickle4")
add(
    "multi_addons_h5", frameworks=(), optimizer=lambda k, model: k.addons.MultiOptimizer([(k.optimizers.Adam(), model)])
)


def under_policy(name):
    def model(k):
        k.keras.mixed_precision.set_global_policy(name)
        return chain(k, (4,), k.layers.Dense(4, "tanh"), k.layers.Dense(3))

    return model


add("mixed_float16", frameworks=(), model=under_policy("mixed_float16"))
add("float64", frameworks=("keras2",), model=under_policy("float64"))


def adapted(k):
    """As a Sequential's first layer, it records an input of unknown width."""
    normalization = k.layers.Normalization()
    normalization.adapt(np.float32(np.random.default_rng(0).normal(1, 3, (20, 5))))
    return k.keras.Sequential([normalization, k.layers.Dense(4, "tanh"), k.layers.Dense(3)])


for kind in ("h5", "savedmodel"):
    add(f"adapted_{kind}", frameworks=("legacy",), model=adapted, format=kind)
