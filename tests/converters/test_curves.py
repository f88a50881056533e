"""Every scenario, recorded by the real framework, continues on that framework's curve."""

import numpy as np
import onnx
import onnxruntime
import pytest
from scenarios import BATCH, SCENARIOS
from support.command import CURVE, feed, initializers, lowered_loop, train

CASES = [(framework, name) for name, scenario in SCENARIOS.items() for framework in scenario.frameworks]
TENSORS = {"rtol": 1e-3, "atol": 1e-4}


@pytest.mark.parametrize(("framework", "name"), CASES)
def test_continues_the_curve(record, tmp_path, framework, name):
    recording = record(framework, name)
    expected = recording.expected["losses"]
    path = recording.export(tmp_path / "run.onnx")

    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    served = session.run(None, feed(session, recording.data))
    for ours, theirs in zip(served, recording.listed("prediction/"), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=2e-5)

    losses, _, trained = train(path, recording.data, BATCH)
    np.testing.assert_allclose(losses, expected, **CURVE)
    np.testing.assert_allclose(lowered_loop(path, recording.data, BATCH)[0], expected, **CURVE)

    # Statistics, averages and loss scales never show in the loss.
    final = initializers(trained)
    weights = [final[tensor.name] for tensor in onnx.load(trained).graph.initializer]
    assert len(weights) == len(recording.listed("weight/"))
    for theirs in recording.listed("weight/"):
        assert any(ours.shape == theirs.shape and np.allclose(ours, theirs, **TENSORS) for ours in weights)
    hidden = [value for key, value in final.items() if key.endswith(("/average", "loss_scale/scale"))]
    for theirs in recording.listed("state/"):
        assert any(ours.shape == theirs.shape and np.allclose(ours, theirs, **TENSORS) for ours in hidden)

    cold, _, _ = train(recording.export(tmp_path / "cold.onnx", "--fresh-optimizer"), recording.data, BATCH)
    assert np.allclose(cold, expected, **CURVE) == SCENARIOS[name].stateless
