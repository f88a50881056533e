"""Random layers cannot repeat Keras's draws. They must have its distribution, and depend only on seed and step."""

import numpy as np
import onnx
import onnx_resume
import pytest
import torch
from scenarios import BATCH
from scenarios.layers import NOISE
from support.command import initializers, lowered_loop, train

STREAM = "onnx_resume.dropout_stream"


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


def mix(x, a, b):
    return (x + a) * (x + b) % (2**31 - 1)


def scramble(x):
    return mix(mix(x % (2**31 - 1), 506952121, 97842683), 830584367, 362437001)


def uniform(seed, step, stream, count):
    """The element stream of docs/file-format.md."""
    key, values = scramble(scramble(scramble(seed) + step) + stream), np.arange(count)
    for _ in range(3):
        first = scramble(key + 1)
        key = scramble(first + 1)
        values = mix(values, first % 2**30, key % 2**30)
    return (values // 256 + 0.5) / 2**23


def kept_in_grid(key, rows, columns, rate):
    """Its grid stream."""
    u = uniform(*key, 2 * columns + rows)
    high, even = np.floor(2048 * u), 2 * np.floor(1024 * (2048 * u % 1))
    level = (high[2 * columns :, None] + high[:columns]) * (even[2 * columns :, None] + 1 + even[:columns]) % 2048
    return level / 2048 >= np.float32(rate) - np.float32(u[columns : 2 * columns] / 2048)


def test_masks_are_the_documented_hash_and_look_independent(record, tmp_path):
    recording = record("keras3", "noise_dropout")
    path = recording.export(tmp_path / "run.onnx")
    served = recording.expected["prediction/y"][:BATCH]
    kept = kept_in_grid((0, 7, 1), BATCH, served[0].size, 0.3).reshape(served.shape)
    assert train(path, recording.data, BATCH)[0][0] == pytest.approx(np.mean((served * kept / 0.7) ** 2), rel=1e-5)

    draws = [uniform(*key, 100_001) for key in [(0, 7, 1), (0, 8, 1), (0, 7, 2), (1, 7, 1)]]
    correlations = np.corrcoef([draw[1:] for draw in draws] + [draws[0][:-1]])
    assert np.abs(correlations - np.eye(5)).max() < 0.015
    assert np.abs(np.histogram(draws[0], 10, (0, 1))[0] - 10_000).max() < 400


class Dropping(torch.nn.Module):
    """The gradient of its weight is minus the mask."""

    def __init__(self, shape, rate):
        super().__init__()
        self.weight, self.dropout = torch.nn.Parameter(torch.zeros(shape)), torch.nn.Dropout(rate)

    def forward(self, x):
        return -self.dropout(self.weight * x).sum()


def dropping_run(shape, rate):
    model = Dropping(shape, rate)
    optimizer = torch.optim.SGD(model.parameters(), 1)
    return onnx_resume.export(model, optimizer=optimizer, example=torch.ones(shape), plain_loop=True)


@pytest.mark.parametrize(("shape", "columns"), [((70, 100), 100), ((3, 20, 9, 8), 72)])
def test_a_large_mask_is_the_documented_grid(tmp_path, shape, columns):
    run, x = dropping_run(shape, 0.3), np.ones(shape, "float32")
    assert any("gradient" in sentence for sentence in run.proved)
    run = run.updated({"dropout/seed": 5, "step": 9})
    run.save(tmp_path / "run.onnx")
    assert {each.key: each.value for each in onnx.load(tmp_path / "run.onnx").metadata_props}[STREAM] == "grid"
    expected = kept_in_grid((5, 9, 1), x.size // columns, columns, 0.3).reshape(shape) / 0.7

    trainer, resumed = run.trainer(), run.to_torch()
    trainer.step({"x": x})
    resumed.model(torch.tensor(x)).backward()
    resumed.optimizer.step()
    lowered = lowered_loop(tmp_path / "run.onnx", {"x": x}, shape[0])[1]
    for state in trainer.to_run().state(), resumed.to_run().state(), lowered:
        np.testing.assert_allclose(state["weight"], expected, rtol=1e-6)


def test_the_proof_compares_the_rate_of_a_grid():
    run = dropping_run((70, 100), 0.3)
    run.to_torch(Dropping((70, 100), 0.3))
    with pytest.raises(onnx_resume.Error, match="does not train as the run does"):
        run.to_torch(Dropping((70, 100), 0.31))


@pytest.mark.parametrize(("shape", "rate"), [((60, 64), 0.3), ((70, 100), 0.01)])
def test_a_small_mask_or_a_rare_drop_has_the_element_stream(shape, rate):
    trainer = dropping_run(shape, rate).trainer()
    trainer.step({"x": np.ones(shape, "float32")})
    kept = uniform(0, 0, 1, np.prod(shape)).reshape(shape) >= rate
    np.testing.assert_array_equal(trainer.to_run().state()["weight"] > 0, kept)


@pytest.mark.parametrize("rate", [1 / 64, 0.1, 0.5])
def test_a_grid_cannot_be_told_from_independent_draws(rate):
    """Each statistic is scaled to have the deviation 1 if all elements are independent."""
    masks = [kept_in_grid(key, 1000, 1000, rate) for key in [(0, 7, 1), (0, 8, 1), (0, 7, 2), (1, 7, 1)]]
    first, *others = ((1 - rate - mask) / np.sqrt(rate * (1 - rate)) for mask in masks)
    rectangles = first[::2, ::2] * first[1::2, ::2] * first[::2, 1::2] * first[1::2, 1::2]
    for terms in first, rectangles, *(first * other for other in others):
        assert abs(terms.sum()) / np.sqrt(terms.size) < 4
    for lines in first, first.T:
        assert lines.sum(1).std() / np.sqrt(1000) == pytest.approx(1, abs=0.08)
        assert (lines @ lines.T)[np.triu_indices(1000, 1)].std() / np.sqrt(1000) == pytest.approx(1, abs=0.03)
