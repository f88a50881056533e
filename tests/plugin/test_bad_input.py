"""Bad input gets exit status 1, the cause and the remedy, and no output file."""

import json
import shutil
import subprocess
import zipfile

import h5py
import numpy as np
import pytest
from scenarios import BATCH
from support.command import inspect, refusal, run, train


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.onnx"


def edited(recording, folder, attribute, edit):
    """A copy of an HDF5 checkpoint with one of its configs changed."""
    path = shutil.copy(recording.checkpoint, folder / "edited.h5")
    with h5py.File(path, "r+") as file:
        config = json.loads(file.attrs[attribute])
        edit(config)
        file.attrs[attribute] = json.dumps(config)
    return path


def test_missing_empty_and_foreign_files(tmp_path, output):
    assert "No such file" in refusal("export", tmp_path / "absent.h5", output=output)
    assert "not a checkpoint" in refusal("export", tmp_path, output=output)
    path = tmp_path / "file"
    for content, cause in [(b"", "empty"), (b"step,loss\n1,2\n", "not a checkpoint")]:
        path.write_bytes(content)
        assert cause in refusal("export", path, output=output)
    assert "not an ONNX file" in refusal("lower", path, output=output)
    with h5py.File(path, "w") as file:
        file["numbers"] = [1, 2]
    assert "no Keras model" in refusal("export", path, output=output)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("notes.txt", "hello")
    assert "not a Keras model" in refusal("export", path, output=output)


@pytest.mark.parametrize(("framework", "name"), [("keras3", "adam"), ("keras2", "adam"), ("keras3", "format_pickle5")])
def test_damaged_checkpoints(record, tmp_path, output, framework, name):
    whole, path = record(framework, name).checkpoint.read_bytes(), tmp_path / "damaged"
    for share in (0.01, 0.5, 0.99):
        path.write_bytes(whole[: int(len(whole) * share)])
        assert "again" in refusal("export", path, output=output)
    random = np.random.default_rng(0)
    for position in random.integers(0, len(whole), 25):
        path.write_bytes(whole[:position] + bytes([whole[position] ^ 1 << position % 8]) + whole[position + 1 :])
        assert subprocess.run(
            ["onnx-resume", "export", path, "-o", output], capture_output=True, timeout=60
        ).returncode in (0, 1)


def test_a_flipped_bit_in_a_bundle_names_the_tensor(record, tmp_path, output):
    folder = shutil.copytree(record("legacy", "format_savedmodel").checkpoint, tmp_path / "model")
    data = folder / "variables/variables.data-00000-of-00001"
    data.write_bytes(bytes([data.read_bytes()[0] ^ 1]) + data.read_bytes()[1:])
    assert "the tensor layer_with_weights" in refusal("export", folder, output=output)


@pytest.mark.parametrize(
    ("attribute", "edit", "words"),
    [
        (
            "model_config",
            lambda c: c["config"]["layers"][1].update(class_name="Mystery"),
            ["Mystery", "--model-config"],
        ),
        (
            "model_config",
            lambda c: c["config"]["layers"][1]["config"].update(sparsity=0.5),
            ["'sparsity'", "--model-config"],
        ),
        (
            "model_config",
            lambda c: c["config"]["layers"][1]["config"].update(activation="mine"),
            ["mine", "--no-graph"],
        ),
        (
            "model_config",
            lambda c: c["config"]["layers"][1]["config"].update(trainable=False),
            ["frozen", "--param-names"],
        ),
        ("model_config", lambda c: c["config"].update(remat="all"), ["'remat'"]),
        ("training_config", lambda c: c["optimizer_config"]["config"].update(warmup=3), ["'warmup'", "--optimizer"]),
        ("training_config", lambda c: c["optimizer_config"].update(class_name="Mine"), ["Mine", "--optimizer"]),
        ("training_config", lambda c: c.update(loss="my_loss"), ["my_loss", "--loss"]),
        ("training_config", lambda c: c.clear(), ["config", "--optimizer"]),
    ],
)
def test_nothing_is_skipped_silently(record, tmp_path, output, attribute, edit, words):
    message = refusal("export", edited(record("keras2", "adam"), tmp_path, attribute, edit), output=output)
    assert all(word in message for word in words), message


def test_slots_are_not_given_to_another_layer_of_the_same_shape(record, tmp_path, output):
    names = [f"{layer}/{role}" for layer in "bac" for role in ("kernel", "bias")]
    (tmp_path / "names.json").write_text(json.dumps(names))
    assert "its name says otherwise" in refusal(
        "export", record("keras2", "adam").checkpoint, "--param-names", tmp_path / "names.json", output=output
    )


def test_no_optimizer_state(record, tmp_path, output):
    path = shutil.copy(record("legacy", "adam").checkpoint, tmp_path / "bare.h5")
    with h5py.File(path, "r+") as file:
        del file["optimizer_weights"], file.attrs["training_config"]
    assert "no optimizer" in refusal("export", path, output=output)
    assert "no optimizer" in inspect(path)["obstacle"] and len(inspect(path)["parameters"]) == 6
    run("export", path, "--fresh-optimizer", "--optimizer", "adamw", "--loss", "cross_entropy", "-o", output)
    assert inspect(output)["optimizers"][0]["groups"][0]["weight_decay"]["amount"]["base"] == 0.004


def test_hdf5_links_are_not_followed(record, tmp_path, output):
    path = shutil.copy(record("keras2", "adam").checkpoint, tmp_path / "linked.h5")
    with h5py.File(path, "r+") as file:
        file["elsewhere"] = h5py.ExternalLink("other.h5", "/")
    assert "link" in refusal("export", path, output=output)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x, y: {"x": x[:, :3], "y": y}, "[60, 3], but the run needs float32[?, 4]"),
        (lambda x, y: {"x": x, "y": np.eye(3)[y]}, "needs int64[?]"),
        (lambda x, y: {"x": x, "labels": y}, "no array 'y'. The file has: labels, x"),
        (lambda x, y: {"x": x, "y": y[1:]}, "59 rows"),
        (lambda x, y: {"x": x[:0], "y": y[:0]}, "no rows"),
        (lambda x, y: {"x": x, "y": y + 0.5}, "class numbers"),
        (lambda x, y: {"x": x, "y": y + 1}, "the array 'y' holds a class outside 0 to 2"),
        (lambda x, y: {"x": x, "y": y - 1}, "the array 'y' holds a class outside 0 to 2"),
        (lambda x, y: {"x": x.astype(str), "y": y}, "not numeric"),
        (lambda x, y: {"x": x * np.nan, "y": y}, "NaN"),
    ],
)
def test_wrong_data(record, tmp_path, output, change, cause):
    recording = record("keras3", "loss_saturated")
    path = recording.export(tmp_path / "run.onnx")
    np.savez(tmp_path / "data.npz", **change(recording.data["x"], recording.data["y"]))
    assert cause in refusal(
        "train",
        path,
        "--data",
        tmp_path / "data.npz",
        "--batch-size",
        BATCH,
        "--log",
        tmp_path / "log.csv",
        output=output,
    )


def test_files_as_people_save_them(record, tmp_path):
    recording = record("keras3", "loss_saturated")
    clean = recording.export(tmp_path / "clean.onnx")
    odd = tmp_path / "модель v2.KERAS"
    with zipfile.ZipFile(recording.checkpoint) as source, zipfile.ZipFile(odd, "w", zipfile.ZIP_DEFLATED) as target:
        for name in source.namelist():
            target.writestr(f"model/{name}", source.read(name))
            target.writestr(f"__MACOSX/model/._{name}", "")
    run("export", odd, "-o", tmp_path / "odd.onnx")
    assert (tmp_path / "odd.onnx").read_bytes() == clean.read_bytes()

    x, y = np.asfortranarray(recording.data["x"].astype(">f8")), recording.data["y"].astype("float16")[:, None]
    np.savez_compressed(tmp_path / "odd.npz", x=x, y=y, notes=np.array(["ignored"]))
    run(
        "train",
        clean,
        "--data",
        tmp_path / "odd.npz",
        "--batch-size",
        BATCH,
        "--no-shuffle",
        "--log",
        tmp_path / "odd.csv",
        "-o",
        tmp_path / "odd.onnx",
    )
    assert (tmp_path / "odd.csv").read_text() == train(clean, recording.data, BATCH)[2].with_suffix(".csv").read_text()


def test_names_stay_text(record, tmp_path):
    name = 'a\x1b[2J"\n'
    path = edited(
        record("keras2", "adam"),
        tmp_path,
        "model_config",
        lambda c: c["config"]["layers"][1]["config"].update(name=name),
    )
    assert 'a\\x1b[2J"\\x0a/kernel' in run("inspect", path).stdout
    assert inspect(path)["parameters"][0]["name"] == name + "/kernel"


def test_wrong_usage():
    for args in [(), ("export",), ("unknown",), ("train", "run.onnx", "--data", "d.npz", "-o", "o", "--batch-size", 0)]:
        assert not run(*args, status=2).stdout
