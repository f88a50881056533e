"""Custom layers, lost state and reduced precision: where a checkpoint alone is not enough."""

import shutil

import h5py
import numpy as np
import onnxruntime
import pytest
import safetensors.numpy
from scenarios import BATCH
from support.command import initializers, inspect, refusal, run, train


def follows(path, recording, rtol=1e-4):
    return np.allclose(train(path, recording.data, BATCH)[0], recording.expected["losses"], rtol=rtol)


CUSTOM = [("keras3", "keras"), ("keras3", "h5"), ("keras2", "keras"), ("legacy", "h5"), ("legacy", "savedmodel")]


@pytest.mark.parametrize(("framework", "kind"), CUSTOM)
def test_custom_layer(record, tmp_path, framework, kind):
    recording, path = record(framework, f"custom_{kind}"), tmp_path / "run.onnx"
    message = refusal("export", recording.checkpoint, output=path)
    assert all(word in message for word in ("'block' (Block)", "--model-config", "--no-graph"))
    assert inspect(recording.checkpoint)["step"] == 7

    config = record("keras3" if framework == "keras3" else "keras2", "built_in").folder / "model.json"
    assert follows(recording.export(path, "--model-config", config), recording)
    assert not follows(
        recording.export(tmp_path / "cold.onnx", "--model-config", config, "--fresh-optimizer"), recording
    )

    # Without a graph, each weight has the same slots as with one.
    def slots_by_weight(path):
        tensors = initializers(path)
        return {tensors[name[:-2]].tobytes(): value.tobytes() for name, value in tensors.items() if name.endswith("/m")}

    bare = recording.export(tmp_path / "bare.onnx", "--no-graph")
    assert slots_by_weight(bare) == slots_by_weight(path) and len(slots_by_weight(bare)) == 6


@pytest.mark.parametrize(
    ("framework", "kind"), [("keras3", "keras"), ("keras2", "keras"), ("keras2", "h5"), ("legacy", "checkpoint")]
)
def test_frozen_weights_and_statistics_have_no_slots_without_a_graph(record, tmp_path, framework, kind):
    recording = record(framework, f"format_{kind}")

    def trained(*args):
        tensors = initializers(recording.export(tmp_path / "run.onnx", *args))
        return {
            (tensors[name[:-2]].tobytes(), value.tobytes()) for name, value in tensors.items() if name.endswith("/v")
        }

    assert trained("--no-graph") == trained()


def test_a_run_without_a_graph_takes_gradients(record, tmp_path):
    path = record("keras3", "sgd").export(tmp_path / "run.onnx", "--no-graph")
    np.savez(tmp_path / "data.npz", x=[0])
    assert "no forward graph" in refusal(
        "train", path, "--data", tmp_path / "data.npz", "--batch-size", 1, output=tmp_path / "next.onnx"
    )
    run("lower", path, "-o", tmp_path / "step.onnx")
    state = safetensors.numpy.load_file(tmp_path / "step.state.safetensors")
    gradients = {f"gradient/{name}": np.ones_like(value) for name, value in state.items() if value.ndim}
    (after,) = onnxruntime.InferenceSession(tmp_path / "step.onnx").run(["next/a/0"], state | gradients)
    np.testing.assert_allclose(after, state["a/0"] - 0.1, atol=1e-7)


def test_sublayers_of_one_shape_need_their_order(record, tmp_path):
    recording, path = record("keras3", "custom_twins"), tmp_path / "run.onnx"
    config = ["--model-config", record("keras3", "built_in_twins").folder / "model.json"]
    assert "--param-names" in refusal("export", recording.checkpoint, *config, output=path)
    names = [f"{layer}/{role}" for layer in ("widen", "narrow", "head") for role in ("kernel", "bias")]
    (tmp_path / "names.txt").write_bytes(b"\xef\xbb\xbf" + "\r\n".join(names).encode())
    assert follows(recording.export(path, *config, "--param-names", tmp_path / "names.txt"), recording)


def test_lambda_is_never_run(record, tmp_path):
    assert "never run" in refusal("export", record("keras3", "lambda").checkpoint, output=tmp_path / "run.onnx")


@pytest.mark.parametrize(("name", "remedy"), [("legacy_pickle", ".h5"), ("multi_addons_h5", "tf.train.Checkpoint")])
def test_state_that_was_never_saved(record, tmp_path, name, remedy):
    recording = record("legacy", name)
    message = refusal("export", recording.checkpoint, output=tmp_path / "run.onnx")
    assert all(word in message for word in ("no optimizer state", remedy, "--fresh-optimizer"))
    fresh = recording.export(tmp_path / "run.onnx", "--fresh-optimizer")
    losses = train(fresh, recording.data, BATCH)[0]
    assert inspect(fresh)["step"] == 0 and losses[0] == pytest.approx(recording.expected["losses"][0], rel=1e-5)


def test_weights_only_file_names_what_it_lacks(record, tmp_path):
    recording, path = record("keras3", "built_in"), tmp_path / "run.onnx"
    assert "--optimizer" in refusal("export", recording.checkpoint, output=path)
    assert "--model-config" in refusal("export", recording.checkpoint, "--optimizer", "adam", output=path)
    other = record("keras3", "built_in_twins").folder / "model.json"
    assert "should be [4, 4]" in refusal("export", recording.checkpoint, "--model-config", other, output=path)
    assert "do not fit" in refusal(
        "export", recording.checkpoint, *recording.args[:2], "--optimizer", "rmsprop", output=path
    )


@pytest.mark.parametrize("framework", ["keras3", "keras2"])
def test_mixed_precision_is_carried_and_said(record, tmp_path, framework):
    recording = record(framework, "mixed_float16")
    path = recording.export(tmp_path / "run.onnx")
    described = inspect(path)
    assert described["source"]["precision"] == "mixed_float16" and described["loss_scale"]["growth_steps"] == 2000
    assert any("computes in float32" in assumption for assumption in described["assumptions"])
    # The source rounds to 11 bits.
    assert follows(path, recording, rtol=2e-3)
    assert not follows(recording.export(tmp_path / "cold.onnx", "--fresh-optimizer"), recording, rtol=2e-3)


@pytest.mark.parametrize(("name", "ambiguous"), [("loss_categorical_of_sigmoid", True), ("loss_binary", False)])
def test_a_version_number_that_two_releases_share(record, tmp_path, name, ambiguous):
    path = shutil.copy(record("keras2", name).checkpoint, tmp_path / "old.h5")
    with h5py.File(path, "r+") as file:
        file.attrs["keras_version"] = "2.4.0"
    assert any("under one version number" in assumption for assumption in inspect(path)["assumptions"]) == ambiguous


def test_sharing_that_no_config_marks_is_found(record):
    assert any(
        "one shared layer" in each for each in inspect(record("keras2", "shared_by_models").checkpoint)["evidence"]
    )
