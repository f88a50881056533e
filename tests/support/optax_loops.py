"""What a user does with the Python package in a JAX process."""

from pathlib import Path

import jax
import numpy as np
import onnx
import onnx_resume
import optax
from onnx_resume.optax import call
from scenarios import BATCH
from scenarios.base import mlp


def initial_params():
    random = np.random.default_rng(1)
    shapes = [{"bias": (width,), "kernel": (4, width)} for width in (4, 4, 3)]
    return [{name: np.float32(random.normal(size=shape) / 2) for name, shape in layer.items()} for layer in shapes]


def apply(params, x):
    for layer in params[:-1]:
        x = jax.numpy.tanh(x @ layer["kernel"] + layer["bias"])
    return x @ params[-1]["kernel"] + params[-1]["bias"]


def _train(params, optimizer, state, x, y, first=0, last=None):
    @jax.jit
    def step(params, state, x, y):
        loss, gradients = jax.value_and_grad(lambda params: ((apply(params, x) - y) ** 2).mean())(params)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, loss

    losses = []
    for row in range(0, len(x), BATCH)[first:last]:
        params, state, loss = step(params, state, x[row : row + BATCH], y[row : row + BATCH])
        losses.append(float(loss))
    return params, state, losses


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
