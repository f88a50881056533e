"""What a user does with the Python package in a JAX process."""

from pathlib import Path

import jax
import numpy as np
import onnx
import onnx_resume
import optax
from onnx_resume.optax import call
from scenarios import BATCH
from scenarios.base import chain, mlp


def initial_params():
    random = np.random.default_rng(1)
    shapes = [{"bias": (width,), "kernel": (4, width)} for width in (4, 4, 3)]
    return [{name: np.float32(random.normal(size=shape) / 2) for name, shape in layer.items()} for layer in shapes]


def apply(params, x):
    for layer in params[:-1]:
        x = jax.numpy.tanh(x @ layer["kernel"] + layer["bias"])
    return x @ params[-1]["kernel"] + params[-1]["bias"]


def descend(objective, params, optimizer, state, data):
    @jax.jit
    def step(params, state, x, y):
        loss, gradients = jax.value_and_grad(objective)(params, x, y)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, loss

    losses = []
    for batch in data:
        params, state, loss = step(params, state, *batch)
        losses.append(float(loss))
    return params, state, losses


def take_steps(apply, params, optimizer, state, data):
    return descend(lambda own, x, y: ((apply(own, x) - y) ** 2).mean(), params, optimizer, state, data)


def _train(params, optimizer, state, x, y, first=0, last=None):
    data = [(x[row : row + BATCH], y[row : row + BATCH]) for row in range(0, len(x), BATCH)[first:last]]
    return take_steps(apply, params, optimizer, state, data)


def _write_graph(params, path):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        mlp (float[batch, 4] x) => (float[batch, 3] output) {
          a = Gemm(x, kernel0, bias0)  b = Tanh(a)  c = Gemm(b, kernel1, bias1)  d = Tanh(c)
          output = Gemm(d, kernel2, bias2)
        }""")
    for index, layer in enumerate(params):
        model.graph.initializer.extend(
            onnx.numpy_helper.from_array(np.asarray(value), f"{name}{index}") for name, value in layer.items()
        )
    onnx.save(model, path)


def _calls(recipe, function):
    """A recipe is a list of names with their arguments, among which a list is a schedule."""
    return [
        function(
            name,
            **{
                key: _calls([value], function)[0] if isinstance(value, list) else value
                for key, value in arguments.items()
            },
        )
        for name, arguments in recipe
    ]


def record(_, recipe, folder, claimed=None):
    optimizer = optax.chain(*_calls(recipe, lambda name, **arguments: getattr(optax, name)(**arguments)))
    x, y = (np.float32(np.random.default_rng(width).normal(size=(27 * BATCH, width))) for width in (4, 3))
    params, state, _ = _train(initial_params(), optimizer, optimizer.init(initial_params()), x, y, last=7)
    np.savez(Path(folder, "data.npz"), x=x[7 * BATCH :], y=y[7 * BATCH :])
    _write_graph(params, graph := Path(folder, "graph.onnx"))
    try:
        for name, given in (("run", state), ("cold", optimizer.init(params))):
            settings = {
                "recipe": _calls(claimed or recipe, call),
                "graph": graph,
                "loss": "mse",
                "prove": name == "run",
            }
            onnx_resume.export(params, Path(folder, f"{name}.onnx"), optimizer=optimizer, state=given, **settings)
    except onnx_resume.Error as error:
        return {"refusal": str(error)}
    return {"losses": _train(params, optimizer, state, x, y, first=7)[2]}


def resume(_, path, data, first=0, last=None, output=None):
    params, optimizer, state = onnx_resume.load(path).to_optax(initial_params(), apply=apply)
    params, state, losses = _train(params, optimizer, state, np.load(data)["x"], np.load(data)["y"], first, last)
    if output:
        onnx_resume.export(params, output, optimizer=optimizer, state=state)
    return {"losses": losses}


def verify(k, to, folder):
    x, y = np.split(np.float32(np.random.default_rng(0).normal(size=(12 * BATCH, 7))), [4], 1)
    optimizer, params = optax.adam(0.02, eps=1e-3), initial_params()
    params, state, _ = _train(params, optimizer, optimizer.init(params), x, y, last=4)
    _write_graph(params, graph := Path(folder, "graph.onnx"))
    result = onnx_resume.verify(
        params,
        list(zip(np.split(x, 12), np.split(y, 12), strict=True))[4:],
        optimizer=optimizer,
        state=state,
        recipe=call("adam", learning_rate=0.02, eps=1e-3),
        objective=lambda params, x, y: ((apply(params, x) - y) ** 2).mean(),
        graph=graph,
        loss="mse",
        to=to,
        build={"optax": initial_params, "keras": lambda: mlp(k)}.get(to),
    )
    losses = _train(params, optimizer, state, x, y, first=4)[2]
    return {"gap": result.gap, "cold_gap": result.cold_gap, "source": result.source, "losses": losses}


def _refusal(work):
    try:
        work()
    except onnx_resume.Error as error:
        return str(error)
    return "accepted"


def _squares(params, x, y):
    return ((apply(params, x) - y) ** 2).mean()


def proofs(_, folder):
    """What becomes of each export."""
    params, example = initial_params(), tuple(np.float32(np.random.default_rng(n).normal(size=(5, n))) for n in (4, 3))
    _write_graph(params, graph := Path(folder, "graph.onnx"))
    drops = {"init_value": 0.01, "transition_steps": 3000, "decay_rate": 0.1, "staircase": True}
    optimizer = optax.adam(optax.exponential_decay(**drops))
    options = {"optimizer": optimizer, "state": optimizer.init(params), "graph": graph, "loss": "mse"}

    def recipe(**changes):
        return call("adam", learning_rate=call("exponential_decay", **drops | changes))

    def export(**changes):
        return _refusal(lambda: onnx_resume.export(params, **{"recipe": recipe()} | options | changes))

    def reversed_first(params, x, y):
        first = jax.tree.map(lambda each: 2 * jax.lax.stop_gradient(each) - each, params[0])
        return _squares([first, *params[1:]], x, y)

    resumed = onnx_resume.export(params, recipe=recipe(), **options).to_optax(initial_params())
    again = {"optimizer": resumed.optimizer, "state": resumed.state}
    return {
        "right": export(objective=jax.jit(_squares), example=example),
        "a later milestone": export(recipe=recipe(transition_steps=3100)),
        "another gradient": export(objective=reversed_first, example=example),
        "no transformation": export(optimizer="adam"),
        "an unknown keyword": export(freeze=["0/*"]),
        "a second export": _refusal(lambda: onnx_resume.export(resumed.params, loss="mae", **again)),
    }


def ports(k):
    """What becomes of functions that take over a run with dropout, and one with a penalty."""

    def run_of(*noise, **first):
        model = chain(k, (4,), k.layers.Dense(4, "tanh", name="a", **first), *noise, k.layers.Dense(3, name="b"))
        model.compile("adam", "mse")
        return onnx_resume.export(model, prove=False)

    def network(params, x, rate=0.0):
        hidden = jax.numpy.tanh(x @ params["a/kernel"] + params["a/bias"])
        hidden = hidden * jax.random.bernoulli(jax.random.key(0), 1 - rate, hidden.shape) / (1 - rate)
        return hidden @ params["b/kernel"] + params["b/bias"]

    def port(run, rate=None, penalty=0.0):
        def objective(params, x, y):
            return ((network(params, x, rate) - y) ** 2).mean() + penalty * (params["a/kernel"] ** 2).sum()

        return _refusal(lambda: run.to_optax(apply=network, objective=None if rate is None else jax.jit(objective)))

    dropping, penalized = run_of(k.layers.Dropout(0.25)), run_of(kernel_regularizer="l2")
    return {
        "dropout": [port(dropping, rate) for rate in (0.25, 0.1, None)],
        "penalty": [port(penalized, 0.0, 0.01), port(penalized, 0.0, 0.02), port(penalized)],
    }
