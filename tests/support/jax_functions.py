"""Functions of a [batch, 4, 6] array that hold JAX's primitives between them. Each runs in a JAX process."""

import jax
import jax.numpy as jnp
import numpy as np
import onnx_resume
import optax
from jax import lax
from jax.scipy import special


@jax.custom_vjp
def _sign_of_gradient(a, b):
    return a * b


_sign_of_gradient.defvjp(
    lambda a, b: (a * b, (a, b)), lambda kept, upstream: (jnp.sign(upstream) * kept[1], jnp.tanh(upstream * kept[0]))
)


@jax.custom_jvp
def _straight_through(x):
    return jnp.round(x)


_straight_through.defjvp(lambda given, tangents: (jnp.round(given[0]), 0.5 * tangents[0]))


def _scanned(x, **options):
    last, all_ = lax.scan(lambda h, item: (jnp.tanh(h + item), h * item), x[:, 0], x.swapaxes(0, 1), **options)
    return all_.swapaxes(0, 1) + last[:, None]


def _kernel(x):
    return x.mean(0).reshape(2, 3, 4)


FUNCTIONS = {
    "exponentials": lambda x: (
        jnp.exp2(x) + jnp.expm1(x) + jnp.log1p(x * x) + jnp.log2(2 + jnp.sin(x)) + jnp.cbrt(x + 9)
    ),
    "angles": lambda x: jnp.arctan2(x, 1 + x * x) + jnp.arcsinh(x) + jnp.cosh(x / 3) + jnp.arccos(jnp.tanh(x) / 2),
    "special": lambda x: special.erfc(x) + special.erfinv(jnp.tanh(x) / 2) + special.gammaln(1 + x * x),
    "activations": lambda x: jax.nn.gelu(x) + jax.nn.softplus(x) + jax.nn.elu(x) + jax.nn.relu6(4 * x),
    "corners": lambda x: jnp.maximum(x, x) + jnp.abs(x - lax.stop_gradient(x)) + jnp.clip(x, -0.5, 0.5),
    "remainders": lambda x: x % 0.7 + jnp.fmod(x, 0.6) + (jnp.floor(3 * x).astype(int) // 2 % 3) * x,
    "reductions": lambda x: x.max(1) + x.min(1) + x.prod(1) + x.std(1) + special.logsumexp(x, 1) + x.argmax(1),
    "cumulative": lambda x: jnp.cumsum(x, 1) + lax.cumsum(x, 2, reverse=True),
    "sorting": lambda x: jnp.sort(x, -1)[..., :2] + lax.top_k(x, 2)[0] * jnp.argsort(x, -1)[..., :2],
    "layout": lambda x: jnp.tile(jnp.roll(x, 2, 2)[:, ::-1, 1::2], (1, 1, 2)) + jnp.tril(x),
    "padding": lambda x: (
        lax.pad(x, 0.5, [(0, 0, 0), (1, -1, 1), (2, 0, 0)]) + jnp.pad(x, [(0, 0), (1, 2), (2, 1)], "reflect").mean()
    ),
    "gathers": lambda x: jnp.take_along_axis(x, x.argmin(2)[..., None], 2) + x[:, jnp.array([3, 0, 0, -1])],
    "scatters": lambda x: x.at[:, jnp.array([1, 1, 2])].add(x[:, :3] ** 2).at[:, 0, 2].set(x[:, 1, 1]),
    "dynamic slices": lambda x: lax.dynamic_update_slice_in_dim(x, 2 * x[:, :2], x[0, 0].argmax(), 1),
    "products": lambda x: jnp.einsum("bij,bkj,kl->bil", x, x, x[0]),
    "convolution": lambda x: lax.conv_general_dilated(
        x, _kernel(x), (2,), [(2, 1)], rhs_dilation=(2,), dimension_numbers=("NWC", "WIO", "NWC"), feature_group_count=2
    ),
    "transposed convolution": lambda x: lax.conv_transpose(x[..., :3], _kernel(x), (2,), "SAME"),
    "pooling": lambda x: sum(
        lax.reduce_window(x, first, kind, (1, 3, 1), (1, 2, 1), "SAME")
        for first, kind in ((-jnp.inf, lax.max), (0.0, lax.add))
    ),
    "resizing": lambda x: jax.image.resize(x, (x.shape[0], 7, 4), "linear"),
    "scan": lambda x: _scanned(x) + _scanned(x, reverse=True),
    "counted loop": lambda x: lax.fori_loop(0, 3, lambda i, h: jnp.sin(h) * (i + 1), x),
    "cond": lambda x: lax.cond(x.sum() > 0, jnp.sin, jnp.square, x),
    "cond that guards a logarithm": lambda x: lax.cond(x.min() > 0, jnp.log, jnp.tanh, x),
    "switch": lambda x: lax.switch(x[0, 0].argmax(), [jnp.sin, jnp.cos, jnp.tanh], x),
    "remat": lambda x: jax.checkpoint(lambda h: jnp.sin(h) * lax.stop_gradient(h))(x),
    "custom_vjp": lambda x: _sign_of_gradient(x, jnp.cos(x)),
    "custom_jvp": _straight_through,
    "inner gradient": lambda x: jax.grad(lambda h: jnp.tanh(h * h).sum())(x),
}


def step_of(_, name):
    """The loss and the gradient in JAX itself, in ONNX Runtime and after to_jax, at another batch size."""

    def objective(params, x):
        y = FUNCTIONS[name](x * params["gain"])
        return jnp.mean(jnp.sin(y) + 0.1 * y)

    random = np.random.default_rng(0)
    params = {"gain": np.float32(random.uniform(0.5, 1.5, (4, 6)))}
    example, x = (np.float32(random.normal(size=(rows, 4, 6))) for rows in (3, 5))
    tx = optax.sgd(1.0)
    run = onnx_resume.export(
        params, optimizer=tx, state=tx.init(params), objective=objective, example=(example,), prove=False
    )
    loss, gradient = jax.value_and_grad(objective)(params, x)
    trainer, resumed = run.trainer(threads=1), run.to_jax()
    in_runtime = trainer.step({"x": x})
    state, in_jax = jax.jit(resumed.step)(resumed.state, x)
    return [
        [float(each), *np.ravel(moved).tolist()]
        for each, moved in (
            (loss, gradient["gain"]),
            (in_runtime, params["gain"] - trainer.to_run().state()["gain"]),
            (in_jax, params["gain"] - state.weights["gain"]),
        )
    ]
