"""JAX as an array library."""

import jax

from onnx_resume._program import Library, require_now

LIBRARY = Library(
    jax.numpy,
    lambda x, dtype: jax.numpy.asarray(x).astype(dtype),
    jax.ops.segment_sum,
    wide_types=lambda: jax.enable_x64(True),
    require=lambda holds, message: jax.debug.callback(lambda known: require_now(known, message), holds),
)
