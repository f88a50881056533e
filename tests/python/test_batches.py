"""A batch that the source would reject is refused, and one that it takes is taken."""

import copy

import numpy as np
import onnx_resume
import onnxruntime
import pytest
import torch
from scenarios import BATCH
from support.command import CURVE, batches, lowered_loop, run
from support.live import Apply, Live
from support.resuming import in_runtime
from support.torch_runs import CLASSIFY, Setup, Stopped, classes, floats, ids
from torch import nn
from torch.nn import functional

WEIGHTS = torch.tensor([1.0, 2.0, 3.0])


def text():
    return nn.Sequential(nn.Embedding(9, 2), nn.Flatten(), nn.Linear(8, 3))


def with_criterion(criterion, loss="cross_entropy"):
    return Setup(criterion=criterion, targets=classes, loss=loss)


def pooling(*layers, **settings):
    return Setup(
        model=lambda: nn.Sequential(*layers, nn.Flatten(), nn.Linear(4, 3)), inputs=floats(1, 4, 4), **settings
    )


class Indexed(nn.Module):
    """Unlike an Embedding, it counts a negative id from the end."""

    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(9, 3))

    def forward(self, x):
        return self.table[x].mean(1)


BINARY = Setup(
    model=lambda: nn.Sequential(nn.Linear(4, 3), nn.Sigmoid()),
    criterion=nn.BCELoss(),
    targets=torch.rand_like,
    loss="binary_cross_entropy",
)
# The loop, the array, the values that PyTorch rejects in it, and those that it takes.
CASES = {
    "embedding": (Setup(model=text, inputs=ids(9, 4), **CLASSIFY), "x", [-1, -9, 9], [8]),
    "indexing": (Setup(model=Indexed, inputs=ids(9, 4)), "x", [], [-1, -9]),
    "labels": (Setup(**CLASSIFY), "y", [-1, 3], [-100]),
    "class weights": (
        with_criterion(nn.CrossEntropyLoss(WEIGHTS), "cross_entropy:weight=[1,2,3]"),
        "y",
        [-1, 3],
        [-100],
    ),
    "smoothing": (
        with_criterion(
            nn.CrossEntropyLoss(label_smoothing=0.1, ignore_index=-1),
            "cross_entropy:label_smoothing=0.1,ignore_index=-1",
        ),
        "y",
        [-2, 3],
        [-1],
    ),
    "binary": (BINARY, "y", [255, -1, np.nan], [1]),
    "binary with logits": (
        Setup(criterion=nn.BCEWithLogitsLoss(), targets=torch.rand_like, loss="binary_cross_entropy_with_logits"),
        "y",
        [],
        [255],
    ),
    "max pooling": (pooling(nn.MaxPool2d(2)), "x", [np.nan], [-np.inf]),
    "a slice's maximum": (pooling(Apply(lambda x: x[:, :, 1:].amax(2))), "x", [np.nan], []),
    "filled NaN": (pooling(Apply(lambda x: torch.where(x.isnan(), 0, x)), nn.MaxPool2d(2)), "x", [], [np.nan]),
}
ONLY_LIVE = {
    "one-hot": (
        with_criterion(lambda output, y: (output - functional.one_hot(y, 3)).square().mean()),
        "y",
        [-1, 3],
        [],
    ),
    "gather": (with_criterion(lambda output, y: -output.log_softmax(1).gather(1, y[:, None]).mean()), "y", [-1], []),
    "index_select": (
        with_criterion(lambda output, y: (output.T * WEIGHTS.index_select(0, y)).square().mean()),
        "y",
        [-1],
        [],
    ),
}


def changed(batch, name, value):
    array = batch[name].copy()
    array.flat[-1] = value
    return batch | {name: array}


def is_rejected(loop, batch):
    try:
        return not np.isfinite(copy.deepcopy(loop).step(batch))
    except (IndexError, RuntimeError):
        return True


@pytest.mark.parametrize(
    ("name", "is_live"), [*((name, True) for name in CASES | ONLY_LIVE), *((name, False) for name in CASES)]
)
def test_as_in_pytorch(tmp_path, name, is_live):
    setup, array, bad, good = (CASES | ONLY_LIVE)[name]
    source = Live(setup) if is_live else Stopped(setup, tmp_path)
    exported = source.export(plain_loop=True) if is_live else onnx_resume.load(source.export())
    loop = source.loop if is_live else source.loop.load(source.checkpoint)
    trainer, batch = exported.trainer(), batches(source.data, BATCH)[0]
    for spoiled in (changed(batch, array, value) for value in bad):
        assert is_rejected(loop, spoiled)
        with pytest.raises(onnx_resume.InvalidError, match=f"the array '{array}' holds"):
            trainer.step(spoiled)
        if array == "x":
            with pytest.raises(onnx_resume.InvalidError, match="the array 'x' holds"):
                exported.predict(spoiled["x"])
    for odd in (batch, *(changed(batch, array, value) for value in good), batch):
        np.testing.assert_allclose(trainer.step(odd), loop.step(odd), **CURVE)
        assert np.isfinite(exported.predict(odd["x"])[0]).all()


def test_the_other_executors(tmp_path):
    live = Live(CASES["embedding"][0])
    live.export(path := tmp_path / "run.onnx", plain_loop=True)
    spoiled = changed(batches(live.data, BATCH)[0], "x", -1)
    with pytest.raises(onnx_resume.Error, match="the array 'x' holds an id outside 0 to 8"):
        onnx_resume.load(path).to_torch().model(spoiled["x"])
    with pytest.raises(onnx_resume.Error, match="holds a fraction"):
        onnx_resume.load(path).to_torch().model(abs(spoiled["x"]) / 2)
    with pytest.raises(Exception, match="the array 'x' holds an id outside 0 to 8"):
        lowered_loop(path, spoiled, BATCH)
    # A loop that feeds back every output but the loss needs no change.
    outputs = onnxruntime.InferenceSession(tmp_path / "step.onnx").get_outputs()
    assert [each.name for each in outputs if not each.name.startswith("next/")] == ["loss"]
    np.testing.assert_allclose(lowered_loop(path, live.data, BATCH)[0], live.loop.train(live.data), **CURVE)


def test_a_loss_scale_skips_a_nan_before_a_pooling_as_pytorch_does():
    live = Live(pooling(nn.Conv2d(1, 1, 1), nn.MaxPool2d(2), scaler={"init_scale": 8.0}))
    exported = live.export(scaler=live.loop.scaler, plain_loop=True)
    live.data["x"][0, 0, -1, -1] = np.nan
    np.testing.assert_allclose(in_runtime(exported, live.data)[1:], live.loop.train(live.data)[1:], **CURVE)


@pytest.mark.parametrize("framework", ["keras3", "jax", "torch", "keras2"])
def test_as_in_keras(recorder, framework):
    found = recorder.call(framework, "keras_loops.odd_batches")
    for what, (theirs, ours) in found.items():
        if theirs is None:
            assert f"the array '{what[0]}' holds" in ours, what
        else:
            np.testing.assert_allclose(ours, theirs, err_msg=what, **CURVE)
    assert {theirs is None for theirs, _ in found.values()} == {True, False}


def test_weights_for_samples_are_not_ignored_and_one_hot_labels_are_named(tmp_path):
    stopped = Stopped(Setup(**CLASSIFY), tmp_path)
    path, data, rows = stopped.export(), stopped.data, len(stopped.data["y"])
    trainer = onnx_resume.load(path).trainer()
    train = ("train", path, "--data", tmp_path / "data.npz", "--batch-size", BATCH, "-o", path)
    for cause, more in {
        "sample_weight": {"sample_weight": np.arange(rows)},
        "argmax": {"y": np.eye(3)[data["y"]]},
    }.items():
        np.savez(tmp_path / "data.npz", **data | more)
        assert cause in run(*train, status=1).stderr
        with pytest.raises(onnx_resume.Error, match=cause):
            trainer.step(data | more)
    assert trainer.step(data | {"sample_weight": np.ones(rows)}) == onnx_resume.load(path).trainer().step(data)
