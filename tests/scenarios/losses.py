import numpy as np

from scenarios.base import BOTH, add, bits, chain, classes, mlp, one_hot, values

K3 = ("keras3",)


def loss(name, spec, activation=None, targets=values, frameworks=BOTH):
    add(f"loss_{name}", loss=spec, model=lambda k: mlp(k, activation), targets=targets, frameworks=frameworks)


def positive(random, shape):
    return random.uniform(0.1, 2, shape).astype("float32")


for name in ("mae", "mape", "log_cosh", "cosine_similarity", "huber"):
    loss(name, name)
loss("msle", "msle", "softplus", positive)
loss("poisson", "poisson", "softplus", positive)
loss("kld", "kl_divergence", "softmax", one_hot)
loss("hinge", "hinge", targets=bits)
loss("squared_hinge", "squared_hinge")
loss("categorical_hinge", "categorical_hinge", targets=one_hot)
loss("function", lambda k: k.losses.mean_absolute_error)
loss("sum", lambda k: k.losses.MeanSquaredError(reduction="sum"))
loss("huber_delta", lambda k: k.losses.Huber(0.4), frameworks=("keras2",))
loss("binary", "binary_crossentropy", "sigmoid", bits)
loss("binary_logits", lambda k: k.losses.BinaryCrossentropy(from_logits=True, label_smoothing=0.2), targets=bits)
loss("binary_clipped", "binary_crossentropy", "hard_sigmoid", bits)
loss("binary_focal", lambda k: k.losses.BinaryFocalCrossentropy(True, 0.3, 1.5), "sigmoid", bits)
loss("categorical", lambda k: k.losses.CategoricalCrossentropy(label_smoothing=0.1), "softmax", one_hot)
loss("categorical_unnormalized", "categorical_crossentropy", "softmax", bits, (*BOTH, "jax"))
loss("categorical_of_sigmoid", "categorical_crossentropy", "sigmoid", one_hot, (*BOTH, "jax"))
loss("categorical_probabilities", "categorical_crossentropy", "softplus", one_hot)
loss("categorical_focal", lambda k: k.losses.CategoricalFocalCrossentropy([0.2, 0.3, 0.5]), "softmax", one_hot)
loss("sparse_probabilities", "sparse_categorical_crossentropy", "softplus", classes, (*BOTH, "jax"))
loss("sparse_ignore", lambda k: k.losses.SparseCategoricalCrossentropy(True, ignore_class=1), targets=classes)
loss("dice", lambda k: k.losses.Dice(), "sigmoid", bits, K3)
loss("tversky", lambda k: k.losses.Tversky(0.3, 0.7, axis=1), "sigmoid", bits, K3)
loss("generalized", lambda k: k.losses.CategoricalGeneralizedCrossEntropy(0.7), "softmax", classes, K3)
add(
    "loss_circle",
    frameworks=K3,
    loss=lambda k: k.losses.Circle(gamma=4.0),
    targets=classes,
    model=lambda k: chain(k, (4,), k.layers.Dense(3), k.layers.UnitNormalization()),
)


def padded_labels(random, shape):
    labels = random.integers(1, shape[-1], (shape[0], 3))
    return np.where(np.arange(3) < random.integers(1, 4, (shape[0], 1)), labels, 0)


add(
    "loss_ctc",
    frameworks=K3,
    loss=lambda k: k.losses.CTC(),
    targets=padded_labels,
    model=lambda k: chain(k, (7, 3), k.layers.Dense(4)),
)


def saturate(inputs):
    inputs["x"] *= 40


# Here the logits and the clipped probabilities give very different losses.
add(
    "loss_saturated",
    frameworks=(*BOTH, "jax"),
    loss="sparse_categorical_crossentropy",
    targets=classes,
    edit_inputs=saturate,
    model=lambda k: chain(k, (4,), k.layers.Dense(3), k.layers.Activation("softmax")),
)


def on_the_middle_axis(k):
    return chain(k, (4,), k.layers.Dense(15), k.layers.Reshape((3, 5)), k.layers.Softmax(axis=1))


def over_all_axes(k):
    n = k.layers
    return chain(k, (4,), n.Dense(5), n.Softmax(axis=None), n.Dense(3))


for name, kind in {"smoothed": "CategoricalCrossentropy", "smoothed_focal": "CategoricalFocalCrossentropy"}.items():
    add(
        f"loss_{name}_on_an_axis",
        frameworks=(*BOTH, "tf_keras"),
        model=on_the_middle_axis,
        loss=lambda k, kind=kind: getattr(k.losses, kind)(label_smoothing=0.2, axis=1),
        targets=lambda random, shape: one_hot(random, (shape[0], shape[2], shape[1])).transpose(0, 2, 1),
    )
add("axis_none", frameworks=K3, model=over_all_axes)
