"""Checkpoints that Flax and Orbax write. Each function runs in a JAX process."""

import json
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import onnx_resume
import optax
import orbax.checkpoint as ocp
from flax import serialization
from flax.training.train_state import TrainState
from onnx_resume.optax import call

from support.jax_jobs import AFTER, BATCHES, BEFORE, TRANSFORMATIONS
from support.layouts import nnx
from support.optax_loops import descend

RECIPE = [
    call("clip_by_global_norm", max_norm=0.5),
    call("adamw", learning_rate=call("cosine_decay_schedule", init_value=0.03, decay_steps=12)),
]


def _first_params():
    """Two layers have one shape."""
    random, widths = np.random.default_rng(1), {"a": 4, "b": 4, "c": 3}
    return {name: {"kernel": np.float32(random.normal(size=(4, width)) / 2)} for name, width in widths.items()}


def _objective(params, x, y):
    hidden = jax.numpy.tanh(jax.numpy.tanh(x @ params["a"]["kernel"]) @ params["b"]["kernel"])
    return ((hidden @ params["c"]["kernel"] - y) ** 2).mean()


def _msgpack(state, path):
    path.write_bytes(serialization.to_bytes(state))


def _chunked(state, path):
    with mock.patch.object(serialization, "MAX_CHUNK_SIZE", 20):
        _msgpack(state, path)


def _parts(state, path):
    """As transformers' Flax examples save."""
    path.mkdir()
    _msgpack(state.params, path / "flax_model.msgpack")
    _msgpack(state.opt_state, path / "opt_state.msgpack")


def _orbax(state, path):
    with ocp.StandardCheckpointer() as saver:
        saver.save(path, state)


def _manager(state, path):
    """Its steps sort differently as text, and each has a second item."""
    with ocp.CheckpointManager(path) as manager:
        for step, saved in ((9, jax.tree.map(np.zeros_like, state)), (10, state)):
            items = {"state": ocp.args.StandardSave(saved), "notes": ocp.args.JsonSave({"epoch": 1})}
            manager.save(step, args=ocp.args.Composite(**items))


def _step(state, path):
    _manager(state, path)
    return path / "10"


SAVES = {
    "msgpack": _msgpack,
    "chunked": _chunked,
    "parts": _parts,
    "orbax": _orbax,
    "manager": _manager,
    "step": _step,
}


def _stopped(tx):
    params, slots, _ = descend(_objective, _first_params(), tx, tx.init(_first_params()), BEFORE)
    return TrainState(len(BEFORE), None, params, tx, slots)


def _curves(warm, state):
    cold = descend(_objective, state.params, state.tx, state.tx.init(state.params), AFTER)[2]
    return {"warm": warm, "cold": cold, "own": descend(_objective, state.params, state.tx, state.opt_state, AFTER)[2]}


def save(_, kind, path):
    """Returns the checkpoint's path. optimizer.json lies beside it."""
    Path(path).with_name("optimizer.json").write_text(json.dumps({"dialect": "optax", "chain": RECIPE}))
    return str(SAVES[kind](_stopped(TRANSFORMATIONS["adamw"]()), Path(path)) or path)


def resume(_, path, optimizer=None):
    """From a run file, or from a checkpoint and its optimizer's JSON."""
    run = onnx_resume.export(path, optimizer=optimizer) if optimizer else onnx_resume.load(path)
    params, tx, slots = run.to_optax(_first_params())
    warm = descend(_objective, params, tx, slots, AFTER)[2]
    return _curves(warm, _stopped(TRANSFORMATIONS["adamw"]())) | {"step": run.step}


def by_transformation(_, kind, name, path, given=None):
    state = _stopped(TRANSFORMATIONS[name]())
    path = SAVES[kind](state, Path(path)) or path
    try:
        run = onnx_resume.export(
            path, optimizer=TRANSFORMATIONS[given or name](), objective=_objective, example=BATCHES[0]
        )
    except onnx_resume.Error as error:
        return str(error)
    trainer = run.trainer(threads=1)
    return _curves([trainer.step(dict(zip(run.inputs + run.targets, each, strict=True))) for each in AFTER], state)


def of_nnx(_, path, optimizer):
    """`optimizer` is a description, or None for the transformation."""
    rngs, tx = nnx.Rngs(0), optax.adam(0.02)
    model = nnx.Dict(**{name: nnx.Linear(4, 3 + (name != "c"), use_bias=False, rngs=rngs) for name in "abc"})
    own = nnx.Optimizer(model, tx, wrt=nnx.Param)

    def train(batches):
        losses = []
        for batch in batches:
            step = nnx.value_and_grad(lambda net, x, y: _objective(nnx.to_pure_dict(nnx.state(net)), x, y))
            loss, gradients = step(model, *batch)
            own.update(model, gradients)
            losses.append(float(loss))
        return losses

    train(BEFORE)
    _orbax({"model": nnx.state(model), "optimizer": nnx.state(own)}, Path(path))
    blank = {name: {"kernel": {"value": layer["kernel"]}} for name, layer in _first_params().items()}
    params, resumed, slots = onnx_resume.export(path, optimizer=optimizer or tx).to_optax(blank)

    def unboxed(boxed, x, y):
        return _objective({name: {"kernel": layer["kernel"]["value"]} for name, layer in boxed.items()}, x, y)

    warm, cold = (descend(unboxed, params, resumed, each, AFTER)[2] for each in (slots, resumed.init(params)))
    return {"warm": warm, "cold": cold, "own": train(AFTER)}
