"""Real TensorFlow 1 programs, in the keras2 process. Each is recorded as tests/libraries/common.py describes."""

import json
from pathlib import Path
from random import seed

import numpy as np
import tensorflow.compat.v1 as tf

BATCH, DONE, STEPS = 6, 7, 19
train = tf.train


def data(shape, name="x", dtype=tf.float32):
    return tf.placeholder(dtype, [None, *shape], name)


def classified(logits):
    return tf.losses.sparse_softmax_cross_entropy(data([], "y", tf.int32), logits)


def perceptron():
    hidden = tf.layers.dense(tf.layers.dense(data([4]), 5, tf.tanh), 5, tf.nn.elu)
    return classified(tf.layers.dense(hidden, 3))


def embedded():
    rows = tf.nn.embedding_lookup(tf.get_variable("table", [9, 4]), data([3], dtype=tf.int32))
    return classified(tf.layers.dense(tf.tanh(tf.reduce_mean(rows, 1)), 3))


def weight(*shape):
    return tf.Variable(tf.truncated_normal(shape, stddev=0.4))


def tutorial():
    """Bare variables, and a cross-entropy that is written by hand."""
    images = tf.reshape(data([36]), [-1, 6, 6, 1])
    features = tf.nn.relu(tf.nn.conv2d(images, weight(3, 3, 1, 4), [1, 1, 1, 1], "SAME") + weight(4))
    pooled = tf.nn.lrn(tf.nn.max_pool(features, [1, 3, 3, 1], [1, 2, 2, 1], "SAME"), 1, alpha=0.3, beta=0.75)
    probabilities = tf.nn.softmax(tf.matmul(tf.reshape(pooled, [-1, 36]), weight(36, 3)) + weight(3))
    return -tf.reduce_sum(data([3], "soft") * tf.log(tf.clip_by_value(probabilities, 1e-10, 1.0)))


def convolutional():
    training = tf.placeholder_with_default(False, [], "is_training")
    x = tf.layers.conv2d(data([7, 6, 2]), 4, 3, 2, "same", kernel_regularizer=lambda w: 0.01 * tf.nn.l2_loss(w))
    x = tf.nn.relu6(tf.layers.batch_normalization(x, momentum=0.8, training=training))
    x = tf.layers.conv2d_transpose(tf.layers.separable_conv2d(x, 3, 2, depth_multiplier=2), 2, 3, 2, "same")
    x = tf.layers.average_pooling2d(tf.pad(tf.nn.leaky_relu(x), [[0, 0], [1, 0], [0, 1], [0, 0]]), 2, 2, "same")
    x = tf.layers.batch_normalization(tf.layers.dense(tf.layers.flatten(x), 5, tf.tanh), training=training)
    entropy = tf.nn.softmax_cross_entropy_with_logits_v2(data([3], "soft"), tf.layers.dense(x, 3))
    return tf.reduce_mean(entropy) + tf.losses.get_regularization_loss()


def sequence():
    x = tf.layers.max_pooling1d(tf.layers.conv1d(data([8, 3]), 4, 3, activation=tf.nn.softplus), 2, 2)
    left, right = tf.split(tf.layers.dense(x, 6), 2, axis=2)
    scores = tf.nn.softmax(tf.matmul(left, right, transpose_b=True))
    x = tf.concat([tf.matmul(scores, left)[:, -1], tf.stop_gradient(right)[..., 0], tf.reduce_max(x[:, ::2], 1)], 1)
    x = tf.reshape(x, [tf.shape(x)[0], 2, 5])
    logits = tf.add_n(tf.unstack(tf.transpose(x, [1, 0, 2])))[:, 1:4]
    return tf.losses.sigmoid_cross_entropy(data([3], "soft"), logits) + tf.losses.huber_loss(logits * 0, logits)


def autoencoder():
    x = data([4])
    return tf.reduce_mean(tf.square(tf.layers.dense(tf.layers.dense(x, 2, tf.sigmoid), 4) - x))


def shapeless_labels():
    logits = tf.layers.dense(tf.layers.dense(data([4]), 5, tf.nn.relu), 3)
    return tf.reduce_mean(
        tf.nn.softmax_cross_entropy_with_logits(labels=tf.placeholder("float", None, "soft"), logits=logits)
    )


def with_dropout():
    hidden = tf.nn.dropout(tf.layers.dense(data([4]), 50, tf.tanh), tf.placeholder(tf.float32, None, "keep_prob"))
    hidden = tf.layers.dropout(hidden, 0.3, training=tf.placeholder(tf.bool, [], "training"))
    return classified(tf.layers.dense(hidden, 3))


def recurrent():
    return classified(tf.nn.dynamic_rnn(tf.nn.rnn_cell.BasicRNNCell(3), data([4, 2]), dtype=tf.float32)[1])


def clipped(clip, optimizer=None):
    def minimize(loss, step):
        # Without gating, a variable of version 1 may move before the backward pass has read it.
        gradients = tf.gradients(loss, tf.trainable_variables(), gate_gradients=True)
        chosen = optimizer or train.MomentumOptimizer(0.2, 0.9)
        return chosen.apply_gradients(zip(clip(gradients), tf.trainable_variables(), strict=True), step)

    return {"minimize": minimize}


def using(make, **case):
    return {"minimize": lambda loss, step: make(step).minimize(loss, step), **case}


def scheduled(rate, **case):
    return using(lambda step: train.MomentumOptimizer(rate(step), 0.8), **case)


def two_rates(loss, step):
    early, late = tf.trainable_variables()[:2], tf.trainable_variables()[2:]
    gradients = tf.gradients(loss, early + late, gate_gradients=True)
    first = train.AdamOptimizer(0.02).apply_gradients(zip(gradients[:2], early, strict=True))
    return tf.group(first, train.AdagradOptimizer(0.1).apply_gradients(zip(gradients[2:], late, strict=True), step))


def averaged(loss, step):
    with tf.control_dependencies([train.AdamOptimizer(0.02).minimize(loss, step)]):
        return train.ExponentialMovingAverage(0.8).apply(tf.trainable_variables())


def wrapped(loss, step):
    """As TF-Slim's create_train_op."""
    with tf.control_dependencies([train.AdamOptimizer(0.02, epsilon=1e-3).minimize(loss, step)]):
        tf.add_to_collection(tf.GraphKeys.TRAIN_OP, train_op := tf.identity(loss))
    return train_op


def piped(queued):
    def model():
        types, shapes = (tf.float32, tf.int32, tf.string), ([4], [], [])
        if queued:
            x, y, _ = tf.FIFOQueue(99, types, shapes).dequeue_many(BATCH)
        else:
            x, y, _ = tf.data.Iterator.from_structure(types, tuple([None, *each] for each in shapes)).get_next()
        tf.add_to_collection("batch", x)
        tf.add_to_collection("batch", y)
        return tf.losses.sparse_softmax_cross_entropy(y, tf.layers.dense(tf.layers.dense(x, 5, tf.tanh), 3))

    return {"model": model}


def overridden():
    with tf.get_default_graph().gradient_override_map({"Sign": "Identity"}):
        return classified(tf.layers.dense(tf.sign(tf.layers.dense(data([4]), 5)), 3))


def constrained():
    return classified(tf.layers.dense(data([4]), 3, kernel_constraint=tf.nn.relu))


OPTIMIZERS = {
    "sgd": using(lambda _: train.GradientDescentOptimizer(0.3), is_stateless=True),
    "momentum": using(lambda _: train.MomentumOptimizer(0.1, 0.9, use_nesterov=True)),
    "adam": using(lambda _: train.AdamOptimizer(0.02, epsilon=1e-3)),
    "adagrad": using(lambda _: train.AdagradOptimizer(0.3)),
    "adadelta": using(lambda _: train.AdadeltaOptimizer(1.0, epsilon=1e-3)),
    "rmsprop": using(lambda _: train.RMSPropOptimizer(0.05)),
    "centered": using(lambda _: train.RMSPropOptimizer(0.02, momentum=0.5, centered=True)),
    "ftrl": using(lambda _: train.FtrlOptimizer(0.3, -0.6, 0.1, 0.01, 0.1, l2_shrinkage_regularization_strength=0.01)),
    "proximal": using(lambda _: train.ProximalGradientDescentOptimizer(0.3, 0.01, 0.1), is_stateless=True),
    "proximal adagrad": using(lambda _: train.ProximalAdagradOptimizer(0.3, 0.1, 0.01, 0.1)),
    "dual averaging": using(lambda step: train.AdagradDAOptimizer(0.5, step, 0.1, 0.001, 0.01)),
}
CASES = {
    **OPTIMIZERS,
    **{f"embedding, {name}": {**case, "model": embedded} for name, case in OPTIMIZERS.items()},
    "exponential": scheduled(lambda step: train.exponential_decay(0.2, step, 4, 0.6)),
    "piecewise": scheduled(lambda step: train.piecewise_constant(step, [9, 13], [0.2, 0.05, 0.1])),
    "polynomial": scheduled(lambda step: train.polynomial_decay(0.2, step, 5, 0.02, 2, cycle=True)),
    "inverse time": scheduled(lambda step: train.inverse_time_decay(0.2, step, 3, 0.5, staircase=True)),
    "restarts": scheduled(lambda step: train.cosine_decay_restarts(0.2, step, 3, 2, 0.8)),
    "warm-up": scheduled(
        lambda step: tf.cond(step < 10, lambda: tf.to_float(step) / 50, lambda: train.cosine_decay(0.2, step - 10, 6))
    ),
    "ftrl on a schedule": using(lambda step: train.FtrlOptimizer(train.natural_exp_decay(0.3, step, 5, 0.3))),
    "fed rate": scheduled(
        lambda _: tf.placeholder(tf.float32, [], "rate"), args=["--feed", "rate=0.1"], refused="rate=N"
    ),
    "rate in a variable": scheduled(lambda _: tf.Variable(0.1, trainable=False)),
    "no global step": {"minimize": lambda loss, _: train.AdamOptimizer(0.02, epsilon=1e-3).minimize(loss)},
    "global norm": clipped(lambda all_: tf.clip_by_global_norm(all_, 0.2)[0]),
    "norms": clipped(lambda all_: [tf.clip_by_norm(each, 0.1) for each in all_]),
    "values": clipped(lambda all_: [tf.clip_by_value(each, -0.03, 0.03) for each in all_]),
    "clipped rows": clipped(lambda all_: tf.clip_by_global_norm(all_, 0.1)[0]) | {"model": embedded},
    "two rates": {"minimize": two_rates},
    "average": {"minimize": averaged},
    "wrapped train op": {"minimize": wrapped, "shows": ["--ignore-key"]},
    "iterator": piped(queued=False),
    "queue": piped(queued=True),
    "overridden gradient": {"model": overridden, "refused": "overridden"},
    "tutorial": {"model": tutorial},
    "convolutional": {"model": convolutional},
    "sequence": {"model": sequence},
    "autoencoder": {"model": autoencoder},
    "shapeless labels": {"model": shapeless_labels, "args": ["--feed", "soft=[None,3]"], "refused": "soft=N"},
    "dropout": {
        "model": with_dropout,
        "args": ["--feed", "keep_prob=0.5"],
        "refused": "keep_prob=N",
        "is_random": True,
    },
    "loop": {"model": recurrent, "refused": "--graph"},
    "constraint": {"model": constrained, "refused": "also changes"},
    "scaled gradients": clipped(lambda all_: [each * 0.5 for each in all_]) | {"refused": "pass through"},
    "norms of columns": clipped(lambda all_: [tf.clip_by_norm(each, 0.1, [0]) for each in all_])
    | {"refused": "pass through"},
    "early saver": {"saves_all": False, "refused": "Saver was made before"},
}


def arrays_for(placeholders):
    random, arrays = np.random.default_rng(0), {}
    for name, each in placeholders.items():
        shape = (STEPS, BATCH, *(each.shape.as_list()[1:] if each.shape.rank else [3]))
        if each.dtype.is_integer:
            arrays[name] = random.integers(0, 3 if name == "y" else 9, shape, "int32")
        else:
            arrays[name] = np.float32(random.uniform(0, 0.7, shape) if name == "soft" else random.normal(size=shape))
    return arrays


def _record(folder, model=perceptron, minimize=OPTIMIZERS["adam"]["minimize"], saves_all=True, **case):
    tf.set_random_seed(0)
    seed(0)  # The initializers of tf.layers take their seeds from Python.
    loss, step = model(), train.get_or_create_global_step()
    early_saver = train.Saver()
    moves = tf.get_collection(tf.GraphKeys.UPDATE_OPS)
    update, saver = minimize(loss, step), train.Saver() if saves_all else early_saver
    operations = tf.get_default_graph().get_operations()
    every = {op.name: op.outputs[0] for op in operations if "Placeholder" in op.type and "/" not in op.name}
    piped_in = dict(zip("xy", tf.get_collection("batch"), strict=False))
    every.update(piped_in)
    names = {name: each.name.replace(":", "/") for name, each in piped_in.items()}
    numbers = {"rate": 0.1, "keep_prob": 0.5, "training": True, "is_training": True}
    arrays, losses = arrays_for({name: every[name] for name in ("x", "y", "soft") if name in every}), []
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        for index in range(STEPS):
            if index == DONE:
                saver.save(session, str(folder / "checkpoint/model.ckpt"), DONE)
            feed = {each: arrays[name][index] if name in arrays else numbers[name] for name, each in every.items()}
            losses.append(session.run(loss, feed))
            session.run(moves, feed)
            session.run(update, feed)
        kept = [each for each in tf.global_variables() if "moving" in each.name.lower()]
        final = {each.op.name.replace("ExponentialMovingAverage", "average"): session.run(each) for each in kept}
    np.savez(
        folder / "data.npz", **{names.get(name, name): np.concatenate(each[DONE:]) for name, each in arrays.items()}
    )
    np.savez(folder / "expected.npz", losses=losses[DONE:], **final)
    (folder / "case.json").write_text(json.dumps(case | {"checkpoint": "checkpoint", "batch_size": BATCH}))


def record(_, folder, as_version_1):
    """Records every case: with the variables and branches of version 1, or else with those of version 2."""
    switches = (tf.disable_resource_variables, tf.disable_control_flow_v2)
    try:
        for switch in switches * as_version_1:
            switch()
        for name, case in CASES.items():
            Path(folder, name).mkdir()
            with tf.Graph().as_default():
                _record(Path(folder, name), **case)
    finally:
        tf.enable_resource_variables()
        tf.enable_control_flow_v2()
