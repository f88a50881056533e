"""Runs between a C++ runtime and the real frameworks, and a host's own rule with state of any kind in each of them."""

import copy
import ctypes
import runpy
import subprocess

import keras
import numpy as np
import onnx
import onnx_resume
import pytest
import torch
from onnx_resume import _native
from support.command import CURVE, ROOT, batches, lowered_loop
from support.plain_runs import chain
from torch import nn

ROWS = np.float32(np.random.default_rng(0).normal(size=(24, 8, 6)))


def in_two_layers(folder, run):
    """The sample's losses up to step 24. Its own graph is needed only for what it saves."""
    np.savetxt(folder / "data.txt", ROWS.reshape(-1, 6))
    demo = runpy.run_path(str(ROOT / "samples/cpp_and_pytorch/demo.py"))
    onnx.save(onnx.parser.parse_model(demo["MODEL"]), folder / "model.onnx")
    run.save(folder / "in.onnx")
    command = [ROOT / "build/bin/two_layers", "data.txt", "model.onnx", "24", "out.onnx", "in.onnx"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    return done.stderr or [float(loss) for loss in done.stdout.split()]


def stopped_in_pytorch(graph=True, warmup=16, **settings):
    """The run at step 10, and PyTorch's own losses after that."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))
    groups = [
        {"params": [model[0].bias, model[2].bias], "lr": 0.02, "weight_decay": 0},
        {"params": [model[0].weight, model[2].weight], "lr": 0.05, "weight_decay": 0.1},
    ]
    optimizer = torch.optim.AdamW(groups, **{"betas": (0.9, 0.99)} | settings)
    scheduler, losses = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=warmup), []
    for step, (x, y) in enumerate(rows.split([4, 2], 1) for rows in torch.from_numpy(ROWS)):
        if step == 10:
            forward = {"loss": nn.MSELoss(), "example": (x, y)} if graph else {"graph": False}
            run = onnx_resume.export(model, optimizer=optimizer, scheduler=scheduler, clip_global_norm=0.5, **forward)
        optimizer.zero_grad()
        (loss := nn.functional.mse_loss(model(x), y)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        scheduler.step()
        losses.append(loss.item())
    return run, losses[10:]


@pytest.mark.parametrize("graph", [True, False])
def test_a_host_takes_over_a_run_that_began_in_pytorch(tmp_path, graph):
    run, expected = stopped_in_pytorch(graph)
    np.testing.assert_allclose(in_two_layers(tmp_path, run), expected, **CURVE)
    cold = run.updated({name: 0 * value for name, value in run.state().items() if name.endswith(("/m", "/v"))})
    assert not np.allclose(in_two_layers(tmp_path, cold), expected, **CURVE)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"eps": 1e-6}, "`epsilon` of adam is 1e-06 in the run and 1e-08"), ({"warmup": 17}, "the learning rate is")],
)
def test_a_host_refuses_a_run_that_it_would_train_differently(tmp_path, settings, cause):
    assert cause in in_two_layers(tmp_path, stopped_in_pytorch(False, **settings)[0])


UPDATE = """<domain: "test", opset_import: ["": 17]>
    Update(weight, gradient, learning_rate, rows, codes, was_large, next_norm)
    => (next_weight, next_rows, next_codes, large) {
      squares = Mul(gradient, gradient)
      means = ReduceMean<axes = [1], keepdims = 0>(squares)
      next_rows = Add(rows, means)
      one = Constant<value_ints = [1]>()
      column = Unsqueeze(next_rows, one)
      root = Sqrt(column)
      before = Cast<to = 1>(codes)
      held = Where(was_large, before, gradient)
      pushed = Sum(gradient, gradient, held)
      scale = Mul(root, next_norm)
      direction = Div(pushed, scale)
      change = Mul(learning_rate, direction)
      next_weight = Sub(weight, change)
      top = ReduceMax(gradient)
      share = Div(gradient, top)
      whole = Round(share)
      next_codes = Cast<to = 3>(whole)
      large = GreaterOrEqual(gradient, top)
    }"""
MEASURE = """<domain: "test", opset_import: ["": 17]>
    Measure(gradient) => (size) { size = ReduceL1<keepdims = 0>(gradient) }"""
ADVANCE = """<domain: "test", opset_import: ["": 17]>
    Advance(norm, seen, size, decay) => (next_norm, next_seen) {
      kept = Mul(decay, norm)
      next_norm = Add(kept, size)
      more = Constant<value = TYPE[2] {1, 16777217}>()
      next_seen = Add(seen, more)
    }"""


class Rule(ctypes.Structure):
    _TEXT, _LIST = ctypes.c_char_p, ctypes.POINTER(ctypes.c_char_p)
    _fields_ = (
        ("name", _TEXT), ("update", _TEXT), ("slots", _LIST), ("slot_count", ctypes.c_size_t),
        ("state", _LIST), ("state_count", ctypes.c_size_t), ("measure", _TEXT), ("advance", _TEXT),
    )  # fmt: skip


def stateful_run(folder, counter="int32"):
    """At step 3, with the batches that follow."""
    slots = (ctypes.c_char_p * 3)(b"rows: float32[w0] = 0.5", b"codes: int8", b"was_large: bool")
    state = (ctypes.c_char_p * 2)(b"norm = 1", f"seen: {counter}[2]".encode())
    functions = (MEASURE.encode(), ADVANCE.replace("TYPE", counter).encode())
    _native.call("define_rule", ctypes.byref(Rule(b"stateful", UPDATE.encode(), slots, 3, state, 2, *functions)))
    trainer = onnx_resume.load(chain(folder, optimizer="stateful:lr=0.3,decay=0.5", rows=80)).trainer(threads=1)
    data = batches(dict(np.load(folder / "data.npz")), 8)
    for batch in data[:3]:
        trainer.step(batch)
    return trainer.to_run(), data[3:]


def by_hand(state, data):
    w, rows, codes, large, norm = (
        np.array(state[name]) for name in ("w", "w/rows", "w/codes", "w/was_large", "optimizer/state/norm")
    )
    for batch in data:
        weight = torch.tensor(w, requires_grad=True)
        output = ((torch.tensor(batch["x"]) @ weight).tanh() @ weight).tanh()
        (loss := nn.functional.mse_loss(output, torch.tensor(batch["y"]))).backward()
        g = weight.grad.numpy()
        norm, rows = 0.5 * norm + np.abs(g).sum(), rows + (g * g).mean(1)
        w = np.float32(w - 0.3 * (2 * g + np.where(large, codes, g)) / (np.sqrt(rows)[:, None] * norm))
        codes, large = np.round(g / g.max()), g >= g.max()
        yield loss.item()


def in_trainer(run, data, _):
    trainer = run.trainer(threads=1)
    return [trainer.step(batch) for batch in data], trainer.to_run()


def in_lowered_step(run, data, folder):
    run.save(folder / "stopped.onnx")
    losses, state = lowered_loop(
        folder / "stopped.onnx", {key: np.concatenate([each[key] for each in data]) for key in "xy"}, 8
    )
    return losses, run.updated(state)


def in_pytorch(run, data, _):
    resumed, losses = run.to_torch(), []
    for batch in data:
        resumed.optimizer.zero_grad()
        (loss := resumed.loss(resumed.model(torch.tensor(batch["x"])), torch.tensor(batch["y"]))).backward()
        resumed.optimizer.step()
        resumed.scheduler.step()
        resumed.optimizer.load_state_dict(copy.deepcopy(resumed.optimizer.state_dict()))
        losses.append(loss.item())
    return losses, resumed.to_run()


def in_keras(run, data, _):
    layer = keras.layers.Dense(4, "tanh", use_bias=False)
    model = run.to_keras(keras.Model(x := keras.Input((4,)), layer(layer(x))), loss="mse")
    losses = [model.reset_metrics() or float(model.train_on_batch(batch["x"], batch["y"])) for batch in data]
    return losses, onnx_resume.export(model)


def in_optax(run, data, _):
    import jax
    import optax

    def loss_of(params, batch):
        return ((jax.numpy.tanh(jax.numpy.tanh(batch["x"] @ params["w"]) @ params["w"]) - batch["y"]) ** 2).mean()

    (params, optimizer, state), losses = run.to_optax(), []
    for batch in data:
        loss, gradients = jax.value_and_grad(loss_of)(params, batch)
        updates, state = jax.jit(optimizer.update)(gradients, state, params)
        params = optax.apply_updates(params, updates)
        losses.append(float(loss))
    return losses, optimizer.to_run(params, state)


@pytest.mark.parametrize("go_on", [in_trainer, in_lowered_step, in_pytorch, in_keras, in_optax])
def test_state_of_any_kind_continues(tmp_path, go_on):
    run, data = stateful_run(tmp_path)
    expected = list(by_hand(run.state(), data))
    losses, later = go_on(run, data, tmp_path)
    np.testing.assert_allclose(losses, expected, **CURVE)
    assert later.state()["optimizer/state/seen"].tolist() == [10, 167772170]
    for name, value in in_trainer(run, data, tmp_path)[1].state().items():
        np.testing.assert_allclose(later.state()[name], value, rtol=1e-3, atol=1e-5, err_msg=name)
    for name in "optimizer/state/norm", "w/rows":
        cold = run.updated({name: np.ones_like(run.state()[name])})
        assert not np.allclose(in_trainer(cold, data, tmp_path)[0], expected, **CURVE)


@pytest.mark.parametrize("go_on", [in_keras, in_optax])
def test_wide_integers_are_refused_where_they_would_be_narrowed(tmp_path, go_on):
    with pytest.raises(onnx_resume.UnsupportedError, match="Declare it as int32"):
        go_on(*stateful_run(tmp_path, "int64"), tmp_path)
