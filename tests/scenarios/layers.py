from scenarios.base import BOTH, add, chain, classes

K3, K2 = ("keras3",), ("keras2",)


def stack(name, shape, build, frameworks=BOTH, dtype="float32", **settings):
    """The layers follow a Dense, so that their input gradients count too."""

    def model(k):
        first = k.layers.Embedding(7, 3, mask_zero=True) if dtype == "int32" else k.layers.Dense(shape[-1])
        return chain(k, shape, first, *build(k.layers), dtype=dtype)

    add(name, model=model, frameworks=frameworks, **settings)


def wired(name, shapes, build, frameworks=BOTH, dtype="float32", **settings):
    def model(k):
        inputs = [k.keras.Input(shape, name=f"in{i}", dtype=dtype) for i, shape in enumerate(shapes)]
        return k.keras.Model(inputs if len(inputs) > 1 else inputs[0], build(k, *inputs))

    add(name, model=model, frameworks=frameworks, **settings)


stack(
    "conv1d",
    (12, 4),
    lambda n: [
        n.Conv1D(4, 3, padding="causal", dilation_rate=2),
        n.Conv1D(4, 2, 2, "same"),
        n.MaxPooling1D(3, 2, "same"),
        n.AveragePooling1D(2, 1),
    ],
)
stack(
    "conv2d",
    (9, 8, 2),
    lambda n: [
        n.Conv2D(3, (3, 2), (2, 1), "same", activation="relu"),
        n.Conv2D(2, 2, dilation_rate=(1, 2), use_bias=False),
        n.AveragePooling2D(3, 2, "same"),
        n.MaxPooling2D(),
        n.Flatten(),
    ],
    (*BOTH, "torch"),
)
stack(
    "conv3d",
    (5, 4, 4, 2),
    lambda n: [
        n.Conv3D(2, 2, (2, 1, 1), "same"),
        n.MaxPooling3D(2, 1),
        n.AveragePooling3D(2, padding="same"),
        n.GlobalMaxPooling3D(),
    ],
)
stack(
    "conv_groups", (6, 6, 4), lambda n: [n.Conv2D(6, 3, 2, groups=2), n.GlobalAveragePooling2D(keepdims=True)], ("jax",)
)
stack(
    "channels_first",
    (2, 6, 6),
    lambda n: [
        n.Conv2D(3, 3, data_format="channels_first"),
        n.BatchNormalization(axis=1),
        n.MaxPooling2D(data_format="channels_first"),
        n.ZeroPadding2D(data_format="channels_first"),
        n.Flatten("channels_first"),
    ],
    ("jax",),
)
stack(
    "depthwise",
    (7, 7, 2),
    lambda n: [
        n.DepthwiseConv2D(3, 2, "same", depth_multiplier=2),
        n.SeparableConv2D(3, 2, depth_multiplier=2),
        n.Reshape((-1, 3)),
        n.DepthwiseConv1D(2),
        n.SeparableConv1D(2, 3, padding="same"),
        n.GlobalMaxPooling1D(),
    ],
)
stack(
    "transposed",
    (2, 3, 2),
    lambda n: [
        n.Conv2DTranspose(2, 3, 2, "same"),
        n.Conv2DTranspose(2, (2, 4), (3, 1)),
        n.Conv2DTranspose(1, (2, 4), (1, 3), "same"),
    ],
)
stack(
    "transposed_1d",
    (3, 2),
    lambda n: [
        n.Conv1DTranspose(2, 3, 2, "same", output_padding=1),
        n.Conv1DTranspose(2, 4, 2, "same", output_padding=1),
        n.Conv1DTranspose(2, 2, 3, output_padding=2),
    ],
    K2,
)
stack("transposed_3d", (2, 2, 2, 2), lambda n: [n.Conv3DTranspose(1, 2, (1, 2, 2), "same"), n.GlobalAveragePooling3D()])
stack(
    "any_size",
    (None, None, 2),
    lambda n: [
        n.Conv2D(2, 3, 2, "same"),
        n.Conv2DTranspose(2, 3, 2, "same"),
        n.MaxPooling2D(3, 2, "same"),
        n.UpSampling2D(interpolation="bilinear"),
        n.AveragePooling2D(3, 2, "same"),
        n.Cropping2D(((0, 1), (1, 0))),
        n.UpSampling2D(),
        n.GlobalMaxPooling2D(),
    ],
)
stack(
    "borders",
    (3, 3, 2, 2),
    lambda n: [
        n.ZeroPadding3D((1, 0, 2)),
        n.UpSampling3D((1, 2, 1)),
        n.Cropping3D(((1, 2), (0, 1), (1, 1))),
        n.Reshape((10, 4, 2)),
        n.ZeroPadding2D(((1, 0), (0, 2))),
        n.Permute((2, 1, 3)),
        n.Reshape((12, 11)),
        n.Cropping1D((2, 3)),
        n.UpSampling1D(2),
        n.ZeroPadding1D((0, 1)),
        n.Flatten(),
        n.Dense(2),
        n.RepeatVector(2),
    ],
)
stack(
    "interpolation",
    (3, 2, 2),
    lambda n: [
        n.UpSampling2D((3, 1), interpolation="bicubic"),
        n.UpSampling2D((1, 3), interpolation="lanczos3"),
        n.UpSampling2D(2, interpolation="lanczos5"),
    ],
    K2,
)
stack(
    "batch_norm",
    (4, 3, 2),
    lambda n: [
        n.Conv2D(2, 2, activation="tanh"),
        n.BatchNormalization(momentum=0.8),
        n.Reshape((6, 2)),
        n.Dense(2, "tanh"),
        n.BatchNormalization(momentum=0.7, scale=False),
        n.Dense(2, "tanh"),
        n.BatchNormalization(trainable=False),
    ],
)
stack("batch_norm_3d", (2, 2, 2, 2), lambda n: [n.Activation("tanh"), n.BatchNormalization(momentum=0.6, center=False)])
stack(
    "norms",
    (3, 4),
    lambda n: [
        n.LayerNormalization(axis=[1, 2]),
        n.Dense(4, "tanh"),
        n.GroupNormalization(2),
        n.Dense(4),
        n.LayerNormalization(center=False),
        n.UnitNormalization(),
    ],
)
stack("rms_norms", (3, 4), lambda n: [n.RMSNormalization(), n.Dense(4), n.LayerNormalization(rms_scaling=True)], K3)
stack(
    "preprocessing",
    (3,),
    lambda n: [
        n.Rescaling(0.5, -1.0),
        n.Normalization(mean=[0.1, 0.2, 0.3], variance=[1.0, 2.0, 4.0]),
        n.Normalization(axis=None, mean=0.5, variance=2.0, invert=True),
    ],
)
stack(
    "activation_layers",
    (2, 3),
    lambda n: [
        n.PReLU("ones", shared_axes=[1]),
        n.LeakyReLU(0.1),
        n.Dense(3),
        n.ELU(0.7),
        n.Dense(3),
        n.ReLU(0.6, 0.2, 0.1),
        n.Dense(3),
        n.Softmax(axis=1),
    ],
)
stack(
    "einsum",
    (3, 4),
    lambda n: [
        n.EinsumDense("abc,cde->abde", (3, 2, 2), "tanh", "de"),
        n.EinsumDense("abcd,cde->abe", (None, 2), bias_axes="e"),
        n.EinsumDense("...x,xy->...y", 3, bias_axes="y"),
    ],
)
stack(
    "rnn",
    (4, 3),
    lambda n: [
        n.SimpleRNN(3, "relu", return_sequences=True),
        n.LSTM(3, return_sequences=True, go_backwards=True),
        n.GRU(2, reset_after=False, recurrent_activation="hard_sigmoid"),
    ],
)
stack(
    "rnn_any_length",
    (None, 3),
    lambda n: [
        n.Bidirectional(n.GRU(2, return_sequences=True), "ave"),
        n.TimeDistributed(n.Dense(2)),
        n.Conv1D(2, 2, padding="same"),
        n.Bidirectional(n.LSTM(2, use_bias=False)),
    ],
)
stack(
    "time_distributed",
    (2, 3, 3, 2),
    lambda n: [
        n.TimeDistributed(n.Conv2D(2, 2, activation="tanh")),
        n.TimeDistributed(n.BatchNormalization(momentum=0.7)),
        n.TimeDistributed(n.Flatten()),
    ],
)
stack(
    "masked_rnn",
    (5,),
    lambda n: [
        n.LSTM(3, return_sequences=True),
        n.Bidirectional(n.SimpleRNN(2, return_sequences=True)),
        n.Dense(2),
        n.GRU(2, go_backwards=True),
    ],
    dtype="int32",
)
stack(
    "masked_loss",
    (5,),
    lambda n: [
        n.GRU(3, return_sequences=True),
        n.BatchNormalization(momentum=0.8),
        n.TimeDistributed(n.Dense(3, "softmax")),
    ],
    dtype="int32",
    loss="sparse_categorical_crossentropy",
    targets=classes,
)
stack("mask_on", (5,), lambda n: [n.SimpleRNN(3, return_sequences=True), n.SimpleRNN(2)], (), dtype="int32")
stack("masked_pooling", (9,), lambda n: [n.Dense(2), n.LayerNormalization(), n.GlobalAveragePooling1D()], dtype="int32")


def blank_steps(inputs):
    inputs["x"][::2, 1] = inputs["x"][::3, -1] = 0


add("masking", edit_inputs=blank_steps, model=lambda k: chain(k, (4, 3), k.layers.Masking(), k.layers.LSTM(2)))


def adapted(k):
    import numpy as np

    layer = k.layers.Normalization()
    layer.adapt(np.arange(12, dtype="float32").reshape(4, 3) / 5)
    return chain(k, (3,), layer, k.layers.Dense(2))


add("adapted", model=adapted)

KERAS2_ACTIVATIONS = [
    "elu",
    "exponential",
    "gelu",
    "hard_sigmoid",
    "mish",
    "relu",
    "selu",
    "sigmoid",
    "softmax",
    "softplus",
    "softsign",
    "swish",
]
KERAS3_ACTIVATIONS = [
    *KERAS2_ACTIVATIONS,
    "celu",
    "glu",
    "hard_shrink",
    "hard_silu",
    "hard_tanh",
    "leaky_relu",
    "log_sigmoid",
    "log_softmax",
    "relu6",
    "soft_shrink",
    "sparse_plus",
    "sparse_sigmoid",
    "squareplus",
    "tanh_shrink",
]
wired(
    "activations",
    [(3,)],
    lambda k, x: k.layers.Concatenate()(
        [k.layers.Dense(4, name)(x) for name in (KERAS3_ACTIVATIONS if k.keras3 else KERAS2_ACTIVATIONS)]
    ),
)
stack("sparsemax", (4,), lambda n: [n.Dense(4, "sparsemax")], ("jax",))


def merges(k, a, b):
    n = k.layers
    p, q = n.Dense(3)(a), n.Dense(3)(b)
    merged = [merge()([p, q]) for merge in (n.Add, n.Subtract, n.Multiply, n.Average, n.Maximum, n.Minimum)]
    return n.Concatenate()([*merged, n.Dot(2, normalize=True)([p, q]), n.Add()([p, n.Dense(3)(n.Flatten()(b))])])


def masked_merges(k, a, b):
    n = k.layers
    table = n.Embedding(7, 3, mask_zero=True)
    p, q = table(a), table(b)
    merged = [merge()([p, q]) for merge in (n.Add, n.Multiply, n.Maximum, n.Concatenate)]
    return n.Concatenate()([n.SimpleRNN(2)(each) for each in merged])


def attention(k, a, b):
    n = k.layers
    h = n.MultiHeadAttention(2, 3, value_dim=2, output_shape=(4,))(n.Dense(4)(a), b)
    h, scores = n.MultiHeadAttention(2, 2)(h, h, use_causal_mask=True, return_attention_scores=True)
    return n.Concatenate()([n.Flatten()(h), n.Flatten()(scores)])


def masked_attention(k, ids):
    h = k.layers.Embedding(7, 4, mask_zero=True)(ids)
    h = k.layers.MultiHeadAttention(2, 2)(h, h)
    return k.layers.Flatten()(k.layers.MultiHeadAttention(1, 2)(h, h, return_attention_scores=True)[0])


def robust_attention(k, ids):
    h = k.layers.Embedding(7, 4, mask_zero=True)(ids)
    h = k.layers.MultiHeadAttention(2, 2, softmax_robust_masking=True)(h, h)
    return k.layers.Softmax(robust_masking=True)(k.layers.Flatten()(h))


def encoder_decoder(k, a, b):
    _, h, c = k.layers.LSTM(3, return_state=True)(a)
    return k.layers.LSTM(3, return_sequences=True)(b, initial_state=[h, c])


def shared(k, a, b):
    n = k.layers
    common = n.Dense(3, "tanh")
    inner = k.keras.Input((3,))
    tower = k.keras.Model(inner, n.BatchNormalization(momentum=0.5)(common(inner)))
    return n.Dense(2)(n.Concatenate()([tower(a), tower(common(b))]))


def shared_by_models(k, a, b):
    common = k.layers.Dense(3, "tanh")
    left, right = (k.keras.Sequential([common, k.layers.Dense(3)]) for _ in range(2))
    inner = k.keras.Input((3,))
    twice = k.keras.Model(inner, k.layers.Dense(3)(inner))
    return twice(left(a)) + twice(right(b))


def operations(k, a, b):
    ops, h = k.ops, k.layers.Dense(4)(a)
    g = (h + b) * 0.5 - 1 / (2 + ops.square(h)) + ops.maximum(h, 0.1) ** 2 - ops.exp(-abs(h))
    g = g[:, 1:, ::2] + g[:, 0, None, :2] + g[..., -1:][:, :2]
    mean, concat = (ops.mean, ops.concatenate) if k.keras3 else (ops.reduce_mean, ops.concat)
    g = concat([g, mean(g, axis=1, keepdims=True), ops.stop_gradient(ops.tanh(g))], axis=1)
    return ops.reshape(ops.matmul(ops.transpose(g, (0, 2, 1)), g), (-1, 4))


def regularized(k, x):
    n, r = k.layers, k.keras.regularizers
    h = n.Embedding(7, 3, embeddings_regularizer=r.L2(0.05))(x)
    h = n.GRU(3, recurrent_regularizer=r.L1(0.01), bias_regularizer=r.L2(0.1))(h)
    h = n.Dense(3, kernel_regularizer=r.L2(0.1), trainable=False)(h)
    h = n.Dense(3, kernel_regularizer=r.OrthogonalRegularizer(0.1, "columns"), activity_regularizer=r.L1L2(0.01, 0.02))(
        h
    )
    return n.ActivityRegularization(l2=0.03)(h)


def with_added_loss(k):
    x = k.keras.Input((3,), name="x")
    h = k.layers.Dense(3, k.layers.LeakyReLU(0.1))(x)
    model = k.keras.Model(x, k.layers.Dense(2)(h))
    if not k.keras3:
        model.add_loss(0.3 * k.ops.reduce_mean(k.ops.square(h)))
        model.add_metric(h, name="hidden")
    return model


add("added_loss", model=with_added_loss)


def heads(k, x):
    h = k.layers.Dense(3, "tanh")(x)
    return [k.layers.Dense(2, name=name)(h) for name in ("second", "first", "ignored")]


def dicts(k):
    b, a = k.keras.Input((3,), name="b"), k.keras.Input((3,), name="a")
    h = k.layers.Subtract()([k.layers.Dense(3)(b), a])
    return k.keras.Model({"b": b, "a": a}, {"d": k.layers.Dense(2)(h), "c": k.layers.Dense(2)(h)})


def base_in_inference_mode(k, x):
    base = chain(k, (3,), k.layers.Dense(3, "tanh"), k.layers.BatchNormalization(momentum=0.5))
    return k.layers.Dense(2)(base(x, training=False))


wired("merges", [(2, 3), (2, 3)], merges)
wired("masked_merges", [(4,), (4,)], masked_merges, dtype="int32")
wired("attention", [(3, 4), (5, 2)], attention)
wired("attention_axes", [(2, 3, 2, 4)], lambda k, x: k.layers.MultiHeadAttention(2, 2, attention_axes=(2, 3))(x, x))
wired("masked_attention", [(4,)], masked_attention, dtype="int32")
wired("robust_attention", [(4,)], robust_attention, ("tf_keras",), dtype="int32")
wired("encoder_decoder", [(3, 2), (4, 2)], encoder_decoder)
# Keras 2 writes a wrong config for this one, and cannot load it itself.
wired("shared", [(3,), (3,)], shared, K3)
wired("shared_by_models", [(3,), (3,)], shared_by_models)
wired("operations", [(3, 2), (3, 4)], operations)
wired("regularized", [(3,)], regularized, dtype="int32")
wired("heads", [(3,)], heads, ("keras3", "keras2", "legacy"), loss=["mse", "mae", None], loss_weights=[0.3, 2.0, 1.0])
wired("training_argument", [(3,)], base_in_inference_mode)
add("dicts", model=dicts, loss={"d": "mse", "c": "mae"}, loss_weights={"d": 0.5, "c": 2.0})

# Their masks cannot match Keras's, so the tests compare distributions.
NOISE = {
    "dropout": lambda n: n.Dropout(0.3),
    "noise_shape": lambda n: n.Dropout(0.3, noise_shape=(None, 1, 8)),
    "spatial": lambda n: n.SpatialDropout1D(0.3),
    "gaussian_noise": lambda n: n.GaussianNoise(0.7),
    "gaussian_dropout": lambda n: n.GaussianDropout(0.3),
    "alpha": lambda n: n.AlphaDropout(0.3),
    "recurrent": lambda n: n.GRU(8, dropout=0.5, recurrent_dropout=0.5, return_sequences=True),
}
for name, layer in NOISE.items():
    stack(
        f"noise_{name}",
        (40, 8),
        lambda n, layer=layer: [layer(n)],
        (),
        optimizer=lambda k: k.optimizers.SGD(0.0),
        targets=lambda random, shape: random.normal(size=shape) * 0,
    )
stack("dropout_mlp", (4,), lambda n: [n.Dropout(0.4), n.Dense(8, "tanh"), n.Dropout(0.4), n.Dense(2)], ())

for kind in ("LSTM", "GRU"):
    add(
        f"plain_{kind}",
        frameworks=("keras3",),
        model=lambda k, kind=kind: chain(k, (3, 4), getattr(k.layers, kind)(3), k.layers.Dense(2)),
    )


def penalized(k):
    dense = k.layers.Dense
    return chain(k, (4,), dense(4, "tanh", kernel_regularizer="l2"), dense(4, "tanh"), dense(3))


add("penalized", frameworks=("legacy",), model=penalized)
stack(
    "conv_lstm",
    (3, 6, 5, 2),
    lambda n: [
        n.ConvLSTM2D(3, (3, 2), padding="same", return_sequences=True),
        n.ConvLSTM2D(2, 2, strides=2, go_backwards=True),
        n.Reshape((2, 3, 2)),
        n.ConvLSTM1D(2, 2, dilation_rate=2, use_bias=False),
    ],
)
stack(
    "resizing",
    (5, 9, 2),
    lambda n: [n.Resizing(8, 6), n.CenterCrop(5, 3), n.Flatten()],
    (*BOTH, "jax", "torch"),
)
wired(
    "grouped_query_attention",
    [(5, 4), (3, 4)],
    lambda k, x, memory: k.layers.GroupQueryAttention(3, 6, 2)(
        k.layers.GroupQueryAttention(2, 4, 1, use_bias=False)(x, x, use_causal_mask=True), memory
    ),
    K3,
)


def _array_operations(k, x):
    ops = k.ops
    x = ops.cumsum(ops.pad(k.layers.Dense(4)(x), ((0, 0), (1, 0), (0, 1)), constant_values=0.5), axis=1)
    x = ops.normalize(x + ops.roll(x, -2, axis=2) + ops.flip(x, 1))
    x = ops.moveaxis(ops.swapaxes(ops.repeat(x, 2, axis=2), 1, 2), 1, -1)
    x = ops.pad(x, ((0, 0), (2, 1), (0, 0)), "reflect")
    return ops.concatenate([each(x, axis=1) for each in (ops.logsumexp, ops.std, ops.var, ops.prod)], axis=-1)


wired("array_operations", [(3, 4)], _array_operations, K3)


def _fixed_augmentation(k):
    """Each range is one number, so nothing is left to chance."""
    n = k.layers
    warps = [
        n.RandomRotation((0.07, 0.07)),
        n.RandomZoom((0.2, 0.2), (-0.1, -0.1), "constant", fill_value=0.5),
        n.RandomTranslation((0.15, 0.15), (-0.3, -0.3), "nearest"),
    ]
    return chain(k, (5, 7, 2), *warps, n.RandomBrightness((0.1, 0.1), (-1, 1)), n.Flatten(), n.Dense(3))


add("fixed_augmentation", model=_fixed_augmentation)
stack(
    "penalty_between_normalizations",
    (4,),
    lambda n: [
        n.BatchNormalization(),
        n.Dense(4, "tanh", activity_regularizer="l2"),
        n.BatchNormalization(),
        n.Dense(2),
    ],
    K3,
)
