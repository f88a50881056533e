"""Every scenario, recorded by the real framework, continues on that framework's curve."""

import numpy as np
import onnx
import onnxruntime
import pytest
from scenarios import BATCH, SCENARIOS
from support.command import CURVE, feed, initializers, lowered_loop, train
from support.keras_cases import KERAS_CASES


@pytest.mark.parametrize(("framework", "name"), KERAS_CASES)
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
    saved, final = initializers(path), initializers(trained)
    weights = {tensor.name: saved[tensor.name] for tensor in onnx.load(trained).graph.initializer}
    recording.assert_ends_on("weight", weights, final)
    hidden = {key: value for key, value in saved.items() if key.endswith(("/average", "loss_scale/scale"))}
    recording.assert_ends_on("state", hidden, final)

    cold, _, _ = train(recording.export(tmp_path / "cold.onnx", "--fresh-optimizer"), recording.data, BATCH)
    assert np.allclose(cold, expected, **CURVE) == SCENARIOS[name].stateless
