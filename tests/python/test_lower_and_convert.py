"""`run.lower()` and `convert()` give what the commands of those names do."""

import json

import numpy as np
import onnx_resume
import onnxruntime
import pytest
import torch
from support.command import ROOT, batches, run
from support.plain_runs import chain

CONFIGS = ROOT / "tests/data/configs"


def test_a_lowered_step_trains_as_the_trainer_does(tmp_path):
    loaded = onnx_resume.load(chain(tmp_path))
    (model, state), trainer = loaded.lower(), loaded.trainer()
    session = onnxruntime.InferenceSession(model)
    for batch in batches(dict(np.load(tmp_path / "data.npz")), 8):
        loss, *following = session.run(["loss", *(f"next/{name}" for name in state)], batch | state)
        state = dict(zip(state, following, strict=True))
        assert loss == pytest.approx(trainer.step(batch), rel=1e-5)
    assert loaded.updated(state).step == 5


def test_lowering_to_a_path_writes_the_commands_files(tmp_path):
    path = chain(tmp_path)
    run("lower", path, "-o", tmp_path / "a.onnx")
    onnx_resume.load(path).lower(tmp_path / "b.onnx")
    for suffix in ".onnx", ".state.safetensors":
        assert (tmp_path / f"a{suffix}").read_bytes() == (tmp_path / f"b{suffix}").read_bytes()
    with pytest.raises(onnx_resume.InvalidError, match="force=True"):
        onnx_resume.load(path).lower(tmp_path / "model.onnx")
    onnx_resume.load(path).lower(tmp_path / "model.onnx", force=True)


@pytest.mark.parametrize("name", ["keras2-legacy/sgd_nesterov_piecewise", "keras2/adamw", "keras2/ftrl"])
def test_convert_gives_the_commands_config(name):
    path = CONFIGS / f"{name}.json"
    expected = json.loads(run("convert", path, "--to", "keras3").stdout)
    assert onnx_resume.convert(json.loads(path.read_text()), "keras3") == expected
    assert onnx_resume.convert(path.read_text(), to="keras3") == expected
    assert onnx_resume.convert(path, to="keras3") == expected


def test_convert_refuses_a_difference_or_warns_of_it():
    config = {"class_name": "Adam", "config": {"learning_rate": np.float32(0.5)}}
    with pytest.raises(onnx_resume.UnsupportedError, match=r"epsilon.*approximate=True"):
        onnx_resume.convert(config, "torch")
    with pytest.warns(UserWarning, match="epsilon"):
        (call,) = onnx_resume.convert(config, "torch", approximate=True)["chain"]
    assert torch.optim.Adam([torch.zeros(1)], **call["kwargs"]).defaults["lr"] == 0.5
