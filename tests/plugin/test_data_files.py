"""Each way to give `train` its data has the same result, in bounded memory."""

import numpy as np
import pytest
import safetensors.numpy
from support.command import measured, refusal, run
from support.plain_runs import chain


def as_npy(folder, data):
    np.save(folder / "x.npy", np.asfortranarray(data["x"]))
    np.save(folder / "y.npy", data["y"].astype(">f8"))
    (folder / "._x.npy").write_bytes(b"from a Mac")
    (folder / "README.md").write_text("notes")
    return folder


def as_safetensors(folder, data):
    safetensors.numpy.save_file(data, folder / "data.safetensors")
    return folder / "data.safetensors"


def as_shards(folder, data):
    for number, part in enumerate(np.array_split(np.arange(len(data["x"])), 11)):
        safetensors.numpy.save_file(
            {name: array[part] for name, array in data.items()}, folder / f"train-{number}.safetensors"
        )
    return folder


@pytest.mark.parametrize("save", [as_npy, as_safetensors, as_shards])
def test_an_epoch_goes_on_from_an_npz_file(tmp_path, save):
    path, (whole, parts) = chain(tmp_path), (tmp_path / "whole.onnx", tmp_path / "parts.onnx")
    (folder := tmp_path / "data").mkdir()
    other = save(folder, dict(np.load(tmp_path / "data.npz")))
    run("train", path, "--data", tmp_path / "data.npz", "--batch-size", 7, "--steps", 9, "-o", whole)
    run("train", path, "--data", tmp_path / "data.npz", "--batch-size", 7, "--steps", 2, "-o", parts)
    assert (
        "resuming the data at batch 3"
        in run("train", parts, "--data", other, "--batch-size", 7, "--steps", 7, "-o", parts).stderr
    )
    assert whole.read_bytes() == parts.read_bytes()


ROWS = {name: np.zeros((5, 4), "float32") for name in "xy"}


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({}, "has no .npy, .npz or .safetensors file"),
        ({"train.npz": ROWS, "test.npz": ROWS}, "both test.npz and train.npz have the array 'x'"),
        ({"1.npz": ROWS, "2.npz": {"x": ROWS["x"]}}, "'y' has 5 rows, but 'x' has 10"),
        ({"1.npz": ROWS, "2.npz": ROWS | {"y": np.zeros((5, 4))}}, "Only the number of rows may differ"),
        ({"1.npz": ROWS, "2.npz": {"x": np.zeros((5, 3))}}, "has the shape"),
        ({"1.npz": ROWS, "2.npz": ROWS | {"sample_weight": np.arange(5)}}, "does not read the array 'sample_weight'"),
        ({"1.npz": ROWS | {"y": ROWS["y"][:4]}, "2.npz": ROWS | {"x": ROWS["x"][:4]}}, "in each file"),
    ],
)
def test_a_folder_that_is_ambiguous(tmp_path, files, cause):
    (folder := tmp_path / "data").mkdir()
    for name, arrays in files.items():
        np.savez(folder / name, **arrays)
    assert cause in refusal(
        "train", chain(tmp_path), "--data", folder, "--batch-size", 2, output=tmp_path / "next.onnx"
    )


def as_npz(folder, data):
    np.savez(folder / "data.npz", **data)
    return folder / "data.npz"


@pytest.mark.parametrize(
    "save", [as_npz, *(pytest.param(each, marks=pytest.mark.slow) for each in (as_npy, as_shards))]
)
def test_memory_does_not_grow_with_the_data(tmp_path, save):
    path, rows = chain(tmp_path, width=256, layers=1), np.zeros((300_000, 256), "float32")
    (folder := tmp_path / "data").mkdir()
    data = save(folder, {"x": rows, "y": rows})
    done, peak = measured(tmp_path, "train", path, "--data", data, "--batch-size", 500, "--steps", 60, "-o", path)
    assert done.returncode == 0 and peak < 300 < 2 * rows.nbytes / 2e6, done.stderr
    for file in folder.iterdir():
        file.unlink()
