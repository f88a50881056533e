"""Loops that leave JAX with no recipe. Each function runs in a JAX process."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnx_resume
import optax
from flax.training.train_state import TrainState

from support.layouts import nnx
from support.optax_loops import apply, descend, initial_params

_random = np.random.default_rng(0)
BATCHES = [tuple(np.float32(_random.normal(size=(8, width))) for width in (4, 3)) for _ in range(15)]
BEFORE, AFTER = BATCHES[:5], BATCHES[5:]


def _error(output, y):
    return ((output - y) ** 2).mean()


def _objective(params, x, y):
    return _error(apply(params, x), y)


def _in_runtime(run, batches=AFTER):
    trainer = run.trainer(threads=1)
    return [trainer.step(dict(zip(run.inputs + run.targets, batch, strict=True))) for batch in batches]


def _in_jax(run):
    """Half way, it goes back to a run."""
    losses = []
    for half in (AFTER[:4], AFTER[4:]):
        resumed = run.to_jax()
        state, step = resumed.state, jax.jit(resumed.step)
        for batch in half:
            state, loss = step(state, *batch)
            losses.append(float(loss))
        run = resumed.to_run(state)
    return losses


def _curves(export, expected):
    run, cold = export(), export(fresh_optimizer=True, prove=False)
    rules = [group["rule"]["kind"] for each in run.description["optimizers"] for group in each["groups"]]
    return {"warm": [_in_runtime(run), _in_jax(run)], "cold": _in_runtime(cold), "own": expected(), "rules": rules}


def _plain(tx, params=None, objective=_objective):
    params = initial_params() if params is None else params
    params, state, _ = descend(objective, params, tx, tx.init(params), BEFORE)
    return _curves(
        lambda **more: onnx_resume.export(
            params, optimizer=tx, state=state, objective=objective, example=BATCHES[0], **more
        ),
        lambda: descend(objective, params, tx, state, AFTER)[2],
    )


def _by_hand():
    def update(gradients, state, params):
        size = 0.7 * state + optax.tree.norm(gradients)
        return jax.tree.map(lambda g, p: -0.3 * g / size - 0.01 * p, gradients, params), size

    return optax.GradientTransformation(lambda _: jnp.zeros(()), update)


TRANSFORMATIONS = {
    "adamw": lambda: optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(optax.cosine_decay_schedule(0.03, 12))),
    "lambda schedule": lambda: optax.adam(lambda count: 0.05 / jnp.sqrt(count + 1.0)),
    "multi steps": lambda: optax.MultiSteps(optax.adam(0.03), 3),
    "partition": lambda: optax.partition(
        {"kernel": optax.adam(0.02), "bias": optax.sgd(0.1, 0.9)}, [{"kernel": "kernel", "bias": "bias"}] * 3
    ),
    "injected": lambda: optax.inject_hyperparams(optax.rmsprop)(optax.linear_schedule(0.02, 0.005, 10)),
    "if finite": lambda: optax.apply_if_finite(optax.adam(0.02), 2),
    "contrib": lambda: optax.contrib.ademamix(0.02),
    "by hand": _by_hand,
}


def transformation(_, name):
    return _plain(TRANSFORMATIONS[name]())


def equinox(_):
    params, static = eqx.partition(eqx.nn.MLP(4, 3, 8, 2, jnp.tanh, key=jax.random.key(0)), eqx.is_array)
    return _plain(optax.adam(0.02), params, lambda own, x, y: _error(jax.vmap(eqx.combine(own, static))(x), y))


def train_state(_):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(3)(nn.tanh(nn.BatchNorm(False, momentum=0.8)(nn.Dense(8, use_bias=False)(x))))

    def objective(params, statistics, x, y):
        output, moved = Net().apply({"params": params, "batch_stats": statistics}, x, mutable="batch_stats")
        return _error(output, y) + moved["batch_stats"]["BatchNorm_0"]["var"].mean(), moved["batch_stats"]

    def train(state, statistics, batches):
        losses = []
        for batch in batches:
            (loss, statistics), gradients = jax.value_and_grad(objective, has_aux=True)(
                state.params, statistics, *batch
            )
            state = state.apply_gradients(grads=gradients)
            losses.append(float(loss))
        return state, statistics, losses

    first = Net().init(jax.random.key(0), BATCHES[0][0])
    state = TrainState.create(apply_fn=None, params=first["params"], tx=optax.sgd(0.05, 0.9))
    state, statistics, _ = train(state, first["batch_stats"], BEFORE)
    return _curves(
        lambda **more: onnx_resume.export(
            state, objective=objective, model_state=statistics, example=BATCHES[0], **more
        ),
        lambda: train(state, statistics, AFTER)[2],
    )


def nnx_optimizer(_):
    def objective(model, x, y):
        return _error(model(x), y)

    def train(batches):
        losses = []
        for batch in batches:
            loss, gradients = nnx.value_and_grad(objective)(model, *batch)
            optimizer.update(model, gradients)
            losses.append(float(loss))
        return losses

    rngs = nnx.Rngs(0)
    first, norm = nnx.Linear(4, 8, use_bias=False, rngs=rngs), nnx.BatchNorm(8, rngs=rngs)
    model = nnx.Sequential(first, norm, nnx.tanh, nnx.Linear(8, 3, rngs=rngs))
    optimizer = nnx.Optimizer(model, optax.adam(0.02), wrt=nnx.Param)
    train(BEFORE)
    return _curves(
        lambda **more: onnx_resume.export(model, optimizer=optimizer, objective=objective, example=BATCHES[0], **more),
        lambda: train(AFTER),
    )


def _export(objective, tx=None, **more):
    params, tx = initial_params(), tx or optax.sgd(0.0)
    return onnx_resume.export(
        params, optimizer=tx, state=tx.init(params), objective=objective, example=BATCHES[0], **more
    )


def dropout(_):
    """The share that is kept at each step, and the largest error of a prediction."""

    def objective(params, x, y, *, rng):
        kept = nn.Dropout(0.25, deterministic=False).apply({}, jnp.ones((x.shape[0], 500)), rngs={"dropout": rng})
        return (kept > 0).mean() + 0 * _objective(params, x, y)

    run, x = _export(objective, rng=jax.random.key(1), apply=apply), BATCHES[1][0]
    resumed = run.to_jax()
    predictions = np.array([*run.predict(x), resumed.predict(resumed.state, x)])
    return _in_runtime(run), _in_jax(run), float(np.abs(predictions - apply(initial_params(), x)).max())


def refusal(_, case):
    def endless(params, x, y):
        return _objective(params, jax.lax.while_loop(lambda h: h.max() > 1, lambda h: h / 2, x), y)

    cases = {
        "while_loop": lambda: _export(endless),
        "Python's if": lambda: _export(lambda params, x, y: _objective(params, x if x.sum() > 0 else -x, y)),
        "no scalar": lambda: _export(lambda params, x, y: apply(params, x) - y),
        "noise in the update": lambda: _export(_objective, optax.noisy_sgd(0.1, key=0)),
        "no example": lambda: onnx_resume.export(
            initial_params(), optimizer=optax.identity(), state=(), objective=_objective
        ),
    }
    try:
        cases[case]()
    except onnx_resume.Error as error:
        return str(error)
    return "exported"
