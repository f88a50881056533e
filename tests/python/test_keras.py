"""Leaving a live Keras model, and entering Keras 3."""

import pickle

import numpy as np
import onnx_resume
import pytest
from scenarios import BATCH
from support.command import CURVE, refusal, run, train
from support.resuming import assert_only_warm_continues, in_runtime, in_torch, leave_torch
from support.sampling import sampled
from support.torch_runs import Setup
from torch import nn


def pickled(recorder, framework, folder, **settings):
    reply = recorder.call(framework, "keras_loops.fit_and_pickle", folder=folder, **settings)
    assert "refusal" not in reply, reply
    return (
        reply,
        [pickle.loads((folder / f"{name}.pickle").read_bytes()) for name in ("run", "cold")],
        dict(np.load(folder / "data.npz")),
    )


@pytest.mark.parametrize(
    ("framework", "model", "optimizer"),
    sampled(
        [
            *((framework, "mlp", "adam") for framework in ("legacy", "keras2", "tf_keras", "keras3", "jax", "torch")),
            *(("legacy", "mlp", name) for name in ("multi", "v1_adam", "v1_momentum", "v1_rmsprop")),
            *(
                (framework, "mlp", name)
                for framework in ("legacy", "keras3")
                for name in ("own_schedule", "scaled_own_schedule")
            ),
            ("keras2", "mlp", "nadam"),
            *((framework, "subclassed", "adam") for framework in ("tf_keras", "keras3")),
        ],
        covering=list,
        spreading=lambda case: case[0],
    ),
)
def test_a_pickled_run_continues_in_another_process(recorder, tmp_path, framework, model, optimizer):
    reply, runs, data = pickled(recorder, framework, tmp_path, model=model, optimizer=optimizer)
    assert_only_warm_continues(*(in_runtime(each, data) for each in runs), reply["losses"])
    assert runs[0].history == reply["history"] and len(runs[0].history["loss"]) == 2


def test_mnist_goes_into_a_hand_written_module(recorder, tmp_path):
    def module():
        convolutions = (
            nn.Conv2d(1, 4, 3),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Conv2d(4, 6, 3),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Conv2d(6, 6, 3),
            nn.ReLU(),
        )
        return nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(54, 8), nn.ReLU(), nn.Linear(8, 10))

    reply, runs, data = pickled(recorder, "legacy", tmp_path, model="mnist")
    curves = (in_torch(each, each.to_torch(module()), data, lambda x: x.movedim(-1, 1)) for each in runs)
    assert_only_warm_continues(*curves, reply["losses"])


@pytest.mark.parametrize("framework", ["keras2", "keras3"])
def test_an_overridden_update_is_refused(recorder, tmp_path, framework):
    reply = recorder.call(framework, "keras_loops.fit_and_pickle", folder=tmp_path, optimizer="overriding")
    assert "Signed does not update weights as Adam does" in reply["refusal"]


@pytest.mark.parametrize("framework", ["legacy", "keras3", "jax"])
def test_the_callback_saves_each_epoch(recorder, tmp_path, framework):
    expected = recorder.call(framework, "keras_loops.fit_with_callback", folder=tmp_path)
    first, second = (onnx_resume.load(tmp_path / f"epoch_{epoch}.onnx") for epoch in (1, 2))
    assert (first.step, second.step, len(second.history["loss"])) == (7, 14, 2)
    np.testing.assert_allclose(in_runtime(second, dict(np.load(tmp_path / "data.npz"))), expected, **CURVE)


@pytest.mark.parametrize("backend", ["keras3", "jax", "torch"])
@pytest.mark.parametrize(("name", "optimizer"), [("adam", "Adam"), ("lookahead", "ExactOptimizer")])
def test_the_optimizer_survives_save_and_load(recorder, tmp_path, backend, name, optimizer):
    recording = recorder.record("legacy", name)
    paths = recording.export(tmp_path / "run.onnx"), recording.export(tmp_path / "cold.onnx", "--fresh-optimizer")
    warm, cold = (
        recorder.call(backend, "keras_loops.resume", path=path, data=recording.folder / "data.npz", reload=True)
        for path in paths
    )
    assert_only_warm_continues(warm["losses"], cold["losses"], recording.expected["losses"])
    assert warm["optimizer"] == optimizer


@pytest.mark.parametrize(
    ("source", "name"),
    [
        *(
            ("keras3", name)
            for name in (
                "adamw",
                "muon",
                "accumulate",
                "multi",
                "multi_by_name",
                "format_h5",
                "constraints",
                "adam_embedding",
            )
        ),
        *(("legacy", name) for name in ("rmsprop_centered", "nadam", "radam", "multi_addons", "adagrad_embedding")),
        *(("keras2", name) for name in ("adafactor", "ema_overwrite")),
        ("jax", "adam_embedding_dense"),
    ],
)
def test_import_continues_after_train(recorder, tmp_path, source, name):
    recording = recorder.record(source, name)
    np.savez(rest := tmp_path / "rest.npz", **{key: array[3 * BATCH :] for key, array in recording.data.items()})

    def curve(*flags):
        losses, _, path = train(recording.export(tmp_path / "run.onnx", *flags), recording.data, BATCH, "--steps", 3)
        run("import", path, "--to", "keras", "-o", tmp_path / "model.keras")
        return (
            losses
            + recorder.call("keras3", "keras_loops.load_imported", path=tmp_path / "model.keras", data=rest)["losses"]
        )

    assert_only_warm_continues(curve(), curve("--fresh-optimizer"), recording.expected["losses"])


@pytest.mark.parametrize(
    ("name", "exact", "other"), [("training_argument", "3.16", "3.15"), ("mask_on", "3.15", "3.16")]
)
def test_a_model_that_one_keras_3_computes_differently(recorder, tmp_path, name, exact, other):
    recording, output = recorder.record("keras2", name), tmp_path / "model.keras"
    importing = ("import", recording.export(tmp_path / "run.onnx"), "--to", "keras")
    message = refusal(*importing, output=output)
    assert f"Keras {other} computes this model differently" in message and f"--keras-version {exact}" in message
    assert f"Keras {other} computes" in refusal(*importing, "--keras-version", other, output=output)
    assert "not a version of Keras 3" in refusal(*importing, "--keras-version", "newest", output=output)

    run(*importing, "--keras-version", exact, "-o", output)
    run("export", output, "-o", tmp_path / "again.onnx")
    expected = recording.expected["losses"]
    np.testing.assert_allclose(train(tmp_path / "again.onnx", recording.data, BATCH)[0], expected, **CURVE)
    # The installed Keras is the later one. If its layers compute another loss, the model executes the run's graph.
    paths = {"path": tmp_path / "run.onnx", "data": recording.folder / "data.npz"}
    np.testing.assert_allclose(recorder.call("keras3", "keras_loops.rebuild", **paths), expected, **CURVE)


@pytest.mark.parametrize("framework", ["tf_keras", "keras3"])
def test_a_checkpoint_binds_to_an_exported_graph(recorder, tmp_path, framework):
    reply = recorder.call(framework, "keras_loops.save_with_graph", folder=tmp_path)

    def curve(*flags):
        run("export", reply["checkpoint"], "--graph", tmp_path / "graph.onnx", *flags, "-o", tmp_path / "run.onnx")
        return train(tmp_path / "run.onnx", dict(np.load(tmp_path / "data.npz")), BATCH)[0]

    assert_only_warm_continues(curve(), curve("--fresh-optimizer"), reply["losses"])


def test_a_model_must_have_the_same_regularizers(recorder, tmp_path):
    recording = recorder.record("legacy", "penalized")
    paths = {"path": recording.export(tmp_path / "run.onnx"), "data": recording.folder / "data.npz"}
    with pytest.raises(AssertionError, match=r"In the penalties alone"):
        recorder.call("keras3", "keras_loops.resume", **paths)
    losses = recorder.call("keras3", "keras_loops.resume", scenario="penalized", **paths)["losses"]
    np.testing.assert_allclose(losses, recording.expected["losses"], **CURVE)


def test_the_models_own_loss_stands_in_only_if_it_is_proved(recorder, tmp_path):
    run, _, _, _ = leave_torch(Setup(criterion=lambda output, y: (output - y).pow(4).mean()), steps=1)
    run.save(tmp_path / "run.onnx")
    for prove, cause in ((True, "does not train as the run does"), (False, "Pass one as `loss`")):
        assert cause in recorder.call(
            "keras3", "keras_loops.refusal_of_compiled", path=tmp_path / "run.onnx", prove=prove
        )
