"""TensorFlow as an array library."""

import tensorflow as tf

from onnx_resume._program import Library

_RENAMED = {
    "asarray": tf.constant,
    "concatenate": tf.concat,
    "power": tf.pow,
    "log": tf.math.log,
    "ceil": tf.math.ceil,
    "sum": tf.reduce_sum,
    "amax": tf.reduce_max,
    "amin": tf.reduce_min,
    "take": lambda x, at, axis: tf.gather(x, at, axis=axis),
}
LIBRARY = Library(tf, tf.cast, tf.math.unsorted_segment_sum, _RENAMED, require=lambda ok, text: tf.Assert(ok, [text]))
