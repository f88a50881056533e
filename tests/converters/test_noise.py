"""Random layers cannot repeat Keras's draws. They must have its distribution, and depend only on seed and step."""

import numpy as np
import onnx
import pytest
from scenarios import BATCH
from scenarios.layers import NOISE
from support.command import initializers, lowered_loop, train


@pytest.mark.parametrize("name", NOISE)
def test_the_mean_loss_is_kerass(record, tmp_path, name):
    """The rate is 0 and the targets are 0, so the loss is the second moment of the layer's output."""
    recording = record("keras3", f"noise_{name}")
    path = recording.export(tmp_path / "run.onnx")
    theirs = recording.expected["losses"]
    ours = np.reshape(train(path, recording.data, BATCH, "--epochs", 200)[0], (200, -1))
    quiet = train(path, recording.data, BATCH, "--no-dropout")[0]
    # Keras's mean is one more draw from the distribution of an epoch's mean.
    error = 4 * ours.mean(axis=1).std()
    assert abs(ours.mean() - theirs.mean()) < error
    assert error > 0 and not np.allclose(ours[0], quiet, rtol=1e-3)


def test_masks_follow_seed_and_step(record, tmp_path):
    recording = record("keras3", "dropout_mlp")
    path, data = recording.export(tmp_path / "run.onnx"), recording.data
    whole, _, at_once = train(path, data, BATCH, output=tmp_path / "whole.onnx")
    first, _, half = train(path, data, BATCH, "--steps", 4, output=tmp_path / "half.onnx")
    second, _, in_two = train(half, data, BATCH, "--steps", 6, "--threads", 1)
    assert first + second == whole and at_once.read_bytes() == in_two.read_bytes()
    np.testing.assert_allclose(lowered_loop(path, data, BATCH)[0], whole, rtol=1e-5)

    other, _, seeded = train(path, data, BATCH, "--seed", 5)
    assert not np.allclose(other, whole) and initializers(seeded)["dropout/seed"] == 5
    quiet = train(path, data, BATCH, "--no-dropout")[0]
    np.testing.assert_allclose(lowered_loop(path, data, BATCH, "--no-dropout")[0], quiet, rtol=1e-5)
    assert "Mod" not in {node.op_type for node in onnx.load(tmp_path / "step.onnx").graph.node}


def test_masks_are_the_documented_hash_and_look_independent(record, tmp_path):
    def mix(x, a, b):
        return (x + a) * (x + b) % (2**31 - 1)

    def scramble(x):
        return mix(mix(x % (2**31 - 1), 506952121, 97842683), 830584367, 362437001)

    def uniform(seed, step, stream, count):
        key, values = scramble(scramble(scramble(seed) + step) + stream), np.arange(count)
        for _ in range(3):
            first = scramble(key + 1)
            key = scramble(first + 1)
            values = mix(values, first % 2**30, key % 2**30)
        return (values // 256 + 0.5) / 2**23

    recording = record("keras3", "noise_dropout")
    path = recording.export(tmp_path / "run.onnx")
    served = recording.expected["prediction/y"][:BATCH]
    kept = uniform(0, 7, 1, served.size).reshape(served.shape) >= 0.3
    assert train(path, recording.data, BATCH)[0][0] == pytest.approx(np.mean((served * kept / 0.7) ** 2), rel=1e-5)

    draws = [uniform(*key, 100_001) for key in [(0, 7, 1), (0, 8, 1), (0, 7, 2), (1, 7, 1)]]
    correlations = np.corrcoef([draw[1:] for draw in draws] + [draws[0][:-1]])
    assert np.abs(correlations - np.eye(5)).max() < 0.015
    assert np.abs(np.histogram(draws[0], 10, (0, 1))[0] - 10_000).max() < 400
