"""Checks in the step: each executor refuses a batch that fails one, and keeps its state."""

import numpy as np
import onnx
import onnx_resume
import onnxruntime
import pytest
import safetensors.numpy
import torch
from scenarios import BATCH
from support.command import CURVE, lowered_loop, run, train
from support.live import Apply, Live, around
from support.resuming import in_runtime, in_torch
from torch import nn

CAUSE = r"takes a different branch than the example did, at test_checks.py:\d+"


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    """The run's file, data that passes with PyTorch's losses on it, and a batch that fails."""
    branch = Apply(lambda h: h.tanh() if h.abs().max() < 50 else h / 50)
    live = Live(around(lambda: nn.Sequential(branch, nn.BatchNorm1d(8))))
    live.export(path := tmp_path_factory.mktemp("checks") / "run.onnx")
    failing = {"x": 1000 * live.data["x"][:BATCH], "y": live.data["y"][:BATCH]}
    return path, live.data, live.loop.train(live.data), failing


def test_the_trainer(case):
    path, data, expected, failing = case
    trainer = (loaded := onnx_resume.load(path)).trainer()
    with pytest.raises(onnx_resume.Error, match=CAUSE):
        trainer.step(failing)
    np.testing.assert_equal(trainer.to_run().state(), loaded.state())
    np.testing.assert_allclose(in_runtime(loaded, data, trainer), expected, **CURVE)


def test_train_saves_the_steps_before(case, tmp_path):
    path, data, _, failing = case
    np.savez(tmp_path / "data.npz", **{name: np.concatenate([data[name][: 2 * BATCH], failing[name]]) for name in data})
    arguments = ("--data", tmp_path / "data.npz", "--batch-size", BATCH, "--no-shuffle", "-o", tmp_path / "next.onnx")
    assert "takes a different branch" in run("train", path, *arguments, status=1).stderr
    run("diff", tmp_path / "next.onnx", train(path, data, BATCH, "--steps", 2, output=tmp_path / "two.onnx")[2])
    assert "refuses if" in run("inspect", tmp_path / "next.onnx").stdout


def test_the_module(case):
    path, data, expected, failing = case
    resumed = (loaded := onnx_resume.load(path)).to_torch()
    with pytest.raises(onnx_resume.Error, match=CAUSE):
        resumed.model(torch.tensor(failing["x"]))
    np.testing.assert_equal(resumed.to_run().state(), loaded.state())
    np.testing.assert_allclose(in_torch(loaded, resumed, data), expected, **CURVE)


def test_the_lowered_step_passes_its_state_through(case):
    path, data, expected, failing = case
    np.testing.assert_allclose(lowered_loop(path, data, BATCH)[0], expected, **CURVE)
    session = onnxruntime.InferenceSession(path.with_name("step.onnx"))
    state = safetensors.numpy.load_file(path.with_name("step.state.safetensors"))
    results = dict(zip((each.name for each in session.get_outputs()), session.run(None, failing | state), strict=True))
    assert not results["check/0"] and "a different branch" in session.get_modelmeta().custom_metadata_map["check/0"]
    np.testing.assert_equal({name: results[f"next/{name}"] for name in state}, state)

    safetensors.numpy.save_file(results, path.with_name("results.safetensors"))
    run("update", path, "--state", path.with_name("results.safetensors"), "-o", path.with_name("updated.onnx"))
    run("diff", path, path.with_name("updated.onnx"))


def test_a_graph_of_the_users_own_brings_its_checks(tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17], metadata_props: ["check/positive": "x must be positive."]>
        scaled (float[batch, 2] x) => (float[batch, 2] output, bool "check/positive") <float[2] w = {0.5, 2}> {
          output = Mul(x, w)
          least = ReduceMin<keepdims = 0>(x)
          zero = Constant<value_float = 0.0>()
          "check/positive" = Greater(least, zero)
        }""")
    onnx.save(model, tmp_path / "model.onnx")
    trainer = onnx_resume.export(tmp_path / "model.onnx", optimizer="sgd", loss="mse", train=["w"]).trainer()
    with pytest.raises(onnx_resume.Error, match="x must be positive"):
        trainer.step({"x": -np.ones((1, 2)), "y": np.zeros((1, 2))})
    assert trainer.step({"x": np.ones((1, 2)), "y": np.zeros((1, 2))}) == pytest.approx(4.25 / 2)
