"""A run that can train is never replaced by one that cannot."""

import numpy as np
import onnx_resume
import pytest
from scenarios import BATCH
from support.command import CURVE, batches, run
from support.plain_runs import chain, logged, step_of, training
from support.torch_runs import Setup, Stopped
from torch import nn


@pytest.fixture
def with_outlier(tmp_path):
    """The third batch blows the weights up, and a few steps later the loss is infinite."""
    path = chain(tmp_path, optimizer="sgd:lr=0.05", rows=160, activation="Identity")
    data = dict(np.load(tmp_path / "data.npz"))
    data["x"][20] *= 300
    np.savez(tmp_path / "outlier.npz", **data)
    return path


@pytest.mark.parametrize(("options", "kept"), [((), 0), (("--steps", 3), 0), (("--save-every", 1), 2)])
def test_train_keeps_the_good_run(with_outlier, tmp_path, options, kept):
    done = run(*training(with_outlier, "--no-shuffle", *options, data="outlier.npz"), status=1)
    assert "has diverged" in done.stderr and "run.diverged.onnx" in done.stdout
    assert step_of(with_outlier) == kept < step_of(tmp_path / "run.diverged.onnx")
    run(*training(with_outlier))
    assert [step for step, _ in logged(with_outlier)] == list(range(1, kept + 21))
    assert max(loss for _, loss in logged(with_outlier)) < 10


def test_a_snapshot_of_a_diverged_trainer_replaces_nothing(with_outlier, tmp_path):
    trainer = onnx_resume.load(with_outlier).trainer()
    with pytest.raises(onnx_resume.Error, match="was not taken"):
        for batch in batches(dict(np.load(tmp_path / "outlier.npz")), 8):
            trainer.step(batch)
    with pytest.raises(onnx_resume.Error, match="has diverged"):
        trainer.to_run().save(with_outlier)
    assert step_of(with_outlier) == 0
    trainer.to_run().save(tmp_path / "elsewhere.onnx")
    trainer.to_run().save(with_outlier, force=True)


def test_a_large_loss_that_does_no_harm_is_no_divergence(tmp_path):
    path = chain(tmp_path)
    data = dict(np.load(tmp_path / "data.npz"))
    data["y"][-1] *= 1e6
    np.savez(tmp_path / "data.npz", **data)
    run(*training(path, "--no-shuffle"))
    trainer = onnx_resume.load(path).trainer()
    assert [trainer.step(batch) for batch in batches(data, 8)][-1] > 1e9
    trainer.to_run().save(path)
    assert step_of(path) == 10


@pytest.fixture
def scaled(tmp_path):
    return Stopped(Setup(scaler={"init_scale": 2.0**16}), tmp_path)


def test_a_few_skipped_steps_are_the_sources(scaled):
    scaled.data["x"][BATCH : 4 * BATCH, 0] = np.nan
    trainer = onnx_resume.load(scaled.export()).trainer()
    losses = [trainer.step(batch) for batch in batches(scaled.data, BATCH)]
    np.testing.assert_allclose(losses, scaled.loop.load(scaled.checkpoint).train(scaled.data), **CURVE)
    assert trainer.to_run().state()["loss_scale/scale"] == scaled.loop.scaler.get_scale() == 2.0**13


@pytest.mark.parametrize(("good", "steps"), [(0, 4), (0, 400), (3, 400)])
def test_skipping_that_leads_nowhere_fails_and_is_undone(scaled, tmp_path, good, steps):
    path, data = scaled.export(), {name: np.concatenate([each] * 20) for name, each in scaled.data.items()}
    start = step_of(path)
    data["x"][good * BATCH :, 0] = np.nan
    np.savez(tmp_path / "data.npz", **data)
    run(*training(path, "--no-shuffle", "--steps", good, batch_size=BATCH, output=tmp_path / "expected.onnx"))
    done = run(*training(path, "--no-shuffle", "--steps", steps, "--save-every", 2, batch_size=BATCH), status=1)
    assert f"at step {start + good + 1} the gradients are not finite" in done.stderr
    run("diff", path, tmp_path / "expected.onnx")
    assert len(logged(path)) == good


def test_scattered_nan_does_not_take_the_scale_to_zero(scaled):
    trainer, good = onnx_resume.load(scaled.export()).trainer(), batches(scaled.data, BATCH)[0]
    with pytest.raises(onnx_resume.Error, match="lowering the loss scale does not help"):
        for _ in range(200):
            trainer.step(good)
            trainer.step(good | {"x": good["x"] * np.nan})
    assert trainer.to_run().state()["loss_scale/scale"] == 2.0**-20


def test_a_skipped_step_does_not_ruin_the_running_statistics(tmp_path):
    stopped = Stopped(
        Setup(model=lambda: nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)), scaler={"init_scale": 8.0}), tmp_path
    )
    loaded, batch = onnx_resume.load(stopped.export()), batches(stopped.data, BATCH)[0]
    trainer = loaded.trainer()
    with pytest.raises(onnx_resume.Error, match=r"NaN or infinity into '1\.running_"):
        trainer.step(batch | {"x": batch["x"] * np.nan})
    np.testing.assert_equal(trainer.to_run().state(), loaded.state())
