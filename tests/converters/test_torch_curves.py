"""Every PyTorch setup continues on PyTorch's own curve: in `train`, once lowered, and back in PyTorch."""

import copy
import re

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from scenarios import BATCH
from scenarios.torch_setups import SETUPS
from support.command import CURVE, feed, lowered_loop, run, train
from support.sampling import sampled
from support.torch_runs import Loop, Stopped, rows

HALF = 5


def without_exporter(name):
    return [re.sub(r"_(script|dynamo|optimized)$", "", name)]


@pytest.mark.parametrize("name", sampled(SETUPS, without_exporter, spreading=lambda name: str(SETUPS[name].exporter)))
def test_continues_the_curve(tmp_path, name):
    setup = SETUPS[name]
    stopped = Stopped(setup, tmp_path)
    path = stopped.export()

    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    served = copy.deepcopy(stopped.loop.model).eval()(torch.as_tensor(stopped.data["x"])).detach()
    np.testing.assert_allclose(session.run(None, feed(session, stopped.data))[0], served, rtol=1e-4, atol=2e-5)

    expected = stopped.uninterrupted()
    np.testing.assert_allclose(train(path, stopped.data, BATCH)[0], expected, **CURVE)
    if name != "float64":  # The loop below names only float32.
        np.testing.assert_allclose(lowered_loop(path, stopped.data, BATCH)[0], expected, **CURVE)

    _, _, halfway = train(path, rows(stopped.data, 0, HALF), BATCH)
    duties = ("--steps-per-epoch", setup.epoch, *(["--loop-clips"] if setup.clip else []))
    run("import", halfway, "--to", "torch", *duties, "-o", tmp_path / "back.pt")
    resumed = Loop(setup).load(tmp_path / "back.pt")
    np.testing.assert_allclose(resumed.train(rows(stopped.data, HALF)), expected[HALF:], **CURVE)
    # Running statistics and the scale never show in the loss.
    torch.testing.assert_close(resumed.model.state_dict(), stopped.loop.model.state_dict(), rtol=1e-3, atol=1e-4)
    assert resumed.scaler.state_dict() == stopped.loop.scaler.state_dict()

    cold, _, _ = train(stopped.export("--fresh-optimizer", name="cold.onnx"), stopped.data, BATCH)
    assert np.allclose(cold, expected, **CURVE) == setup.stateless
