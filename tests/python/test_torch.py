"""Leaving a live PyTorch loop, and entering PyTorch."""

import copy
import math

import numpy as np
import onnx_resume
import pytest
import torch
from onnx_resume._live_state import Tensors
from scenarios import SCENARIOS, STEPS_AFTER
from scenarios.torch_setups import SETUPS
from support.command import CURVE
from support.keras_cases import KERAS_CASES
from support.resuming import (
    assert_only_warm_continues,
    assert_same_weights,
    in_runtime,
    in_torch,
    leave_loop,
    leave_torch,
)
from support.torch_runs import Loop, Setup, floats, ids, mlp, rows
from torch import nn
from torch.nn import functional
from torch.optim.lr_scheduler import LambdaLR


class Detaching(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = mlp()

    def forward(self, x):
        output = self.inner(x)
        with torch.no_grad():
            scale = self.inner(x).max(-1, keepdim=True).values
        return output * output.detach().sigmoid() + scale * output


class Attending(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.project, self.dropout = nn.Linear(4, 4), dropout

    def forward(self, x):
        x = self.project(x)[:, None]
        return functional.scaled_dot_product_attention(x, x, x, dropout_p=self.dropout * self.training)[:, 0]


REPAIRS = {
    "detach": Setup(model=Detaching),
    "rms_norm": Setup(model=lambda: nn.Sequential(mlp(), nn.RMSNorm(3))),
    "padding_idx": Setup(
        model=lambda: nn.Sequential(nn.Embedding(4, 3, padding_idx=1), nn.Flatten(), nn.Linear(6, 2)), inputs=ids(4, 2)
    ),
    "lambda": Setup(scheduler=lambda optimizer: LambdaLR(optimizer, lambda step: 1 + math.sin(step) / 2)),
    "named_logits_loss": Setup(criterion=nn.BCEWithLogitsLoss(), targets=torch.rand_like),
    "summed_logits_loss": Setup(criterion=nn.BCEWithLogitsLoss(reduction="sum"), targets=torch.rand_like),
    "own_loss": Setup(criterion=lambda output, y: (output - y).exp().mean() + functional.smooth_l1_loss(output, y)),
}
LIVE = {
    name: setup for name, setup in SETUPS.items() if setup.exporter == Setup().exporter and name != "left_out"
} | REPAIRS


def warm_and_cold(recording, folder):
    paths = recording.export(folder / "run.onnx"), recording.export(folder / "cold.onnx", "--fresh-optimizer")
    return [onnx_resume.load(path) for path in paths]


@pytest.mark.parametrize("name", LIVE)
def test_a_live_loop_continues(name):
    loop = Loop(LIVE[name])
    run, cold, data, expected = leave_loop(loop, STEPS_AFTER)
    trainer, resumed = run.trainer(threads=1), run.to_torch()
    assert_only_warm_continues(in_runtime(run, data, trainer), in_runtime(cold, data), expected, LIVE[name].stateless)
    np.testing.assert_allclose(in_torch(run, resumed, data), expected, **CURVE)
    assert_same_weights(trainer.to_run(), loop.model)
    assert_same_weights(resumed.to_run(), loop.model)


@pytest.mark.parametrize(("framework", "name"), KERAS_CASES)
def test_a_keras_run_continues_in_a_module_built_from_its_graph(record, tmp_path, name, framework):
    recording = record(framework, name)
    run, cold = warm_and_cold(recording, tmp_path)
    resumed = run.to_torch()
    curves = in_torch(run, resumed, recording.data), in_torch(cold, cold.to_torch(), recording.data)
    assert_only_warm_continues(*curves, recording.expected["losses"], SCENARIOS[name].stateless)
    state = run.state()
    saved = {parameter["name"]: state[parameter["name"]] for parameter in run.description["parameters"]}
    recording.assert_ends_on("weight", saved, resumed.to_run().state())


def test_attention_dropout_is_kept():
    run, _, data, _ = leave_torch(Setup(model=lambda: Attending(0.5), inputs=floats(3, 4)))
    with_dropout, without = (in_runtime(run, data, run.trainer(dropout=dropout)) for dropout in (True, False))
    assert not np.allclose(with_dropout, without, rtol=1e-2)


def test_export_leaves_the_model_as_it_was():
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Dropout()).eval()
    example = torch.randn(5, 4), torch.randn(5, 3)
    before, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    onnx_resume.export(model, optimizer=torch.optim.Adam(model.parameters()), loss=nn.MSELoss(), example=example)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not any(part.training for part in model.modules()) and torch.equal(random, torch.get_rng_state())


def test_an_overridden_update_is_traced():
    class Doubled(torch.optim.Adam):
        def step(self, closure=None):
            super().step()
            super().step()

    warm, cold, data, expected = leave_torch(Setup(optimizer=lambda model: Doubled(model.parameters(), 0.01, eps=1e-3)))
    assert_only_warm_continues(in_runtime(warm, data), in_runtime(cold, data), expected)


@pytest.mark.parametrize(
    ("name", "optimizer"), [("adam", "Adam"), ("nesterov", "SGD"), ("lookahead", "ExactOptimizer")]
)
def test_the_optimizer_survives_save_and_load(record, tmp_path, name, optimizer):
    recording = record("legacy", name)
    run = onnx_resume.load(recording.export(tmp_path / "run.onnx"))
    first, second, parts = run.to_torch(mlp()), run.to_torch(mlp()), ("model", "optimizer", "scheduler")
    losses = in_torch(run, first, rows(recording.data, 0, 4))
    torch.save({part: getattr(first, part).state_dict() for part in parts}, tmp_path / "checkpoint.pt")
    for part, state in torch.load(tmp_path / "checkpoint.pt", weights_only=True).items():
        getattr(second, part).load_state_dict(state)
    np.testing.assert_allclose(
        losses + in_torch(run, second, rows(recording.data, 4)), recording.expected["losses"], **CURVE
    )
    assert type(second.optimizer).__name__ == optimizer


def test_a_model_that_computes_something_else_is_left_alone(record, tmp_path):
    run, module = onnx_resume.load(record("keras3", "adam").export(tmp_path / "run.onnx")), mlp()
    module[1] = nn.ReLU()
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(onnx_resume.Error, match="does not compute what the run's graph does"):
        run.to_torch(module)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


def test_a_mapping_settles_the_order(record, tmp_path):
    class Backwards(nn.Module):
        def __init__(self):
            super().__init__()
            self.third, self.second, self.first = nn.Linear(4, 3), nn.Linear(4, 4), nn.Linear(4, 4)

        def forward(self, x):
            return self.third(self.second(self.first(x).tanh()).tanh())

    recording = record("keras3", "adam")
    run = onnx_resume.load(recording.export(tmp_path / "run.onnx"))
    with pytest.raises(onnx_resume.Error, match="mapping"):
        run.to_torch(Backwards())
    resumed = run.to_torch(Backwards(), mapping={"a": "first", "b": "second", "c": "third"})
    np.testing.assert_allclose(in_torch(run, resumed, recording.data), recording.expected["losses"], **CURVE)


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.cells, self.head = getattr(nn, kind)(4, 3, batch_first=True), nn.Linear(3, 2)

    def forward(self, x):
        return self.head(self.cells(x)[0][:, -1])


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_gates_are_reordered(record, tmp_path, kind):
    recording = record("keras3", f"plain_{kind}")
    curves = (
        in_torch(run, run.to_torch(Recurrent(kind)), recording.data) for run in warm_and_cold(recording, tmp_path)
    )
    assert_only_warm_continues(*curves, recording.expected["losses"])


def test_tensors_that_wait_in_a_file_are_the_same(monkeypatch):
    """That is the way of tensors from an accelerator."""
    borrowed = leave_torch(Setup())[0].to_bytes()
    add = Tensors.add
    monkeypatch.setattr(Tensors, "add", lambda self, array, is_copy=False: add(self, array, is_copy=True))
    assert leave_torch(Setup())[0].to_bytes() == borrowed


def test_a_table_of_rates_that_decays_to_nothing_is_not_taken_for_an_edit():
    """Its last entries round to the float32 of the 0 in the Momentum node."""
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
    run = onnx_resume.export(model, optimizer=optimizer, scheduler=scheduler, graph=False, plain_loop=True)
    assert "update_edited" not in run.description and not run.description["source"].get("settings_edited")
    assert type(run.to_torch(nn.Linear(2, 2)).optimizer) is torch.optim.SGD
