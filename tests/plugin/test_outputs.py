"""What an output may replace, and what it keeps of the file that was there."""

import itertools
import os
import shutil
import signal
import stat

import numpy as np
import onnx_resume
import pytest
from support.command import run
from support.plain_runs import chain, step_of, training

LARGE = 17_000_000  # Elements, which go to a data file.


def test_only_an_output_of_the_same_kind_is_replaced(record, tmp_path):
    recording = record("keras3", "momentum")
    path = recording.export(tmp_path / "run.onnx")
    np.savez(tmp_path / "data.npz", **recording.data)
    train = ("train", path, "--data", tmp_path / "data.npz", "--batch-size", 8, "--steps", 0)
    writers = {
        "run": lambda output: (*train, "-o", output),
        "log": lambda output: (*train, "-o", tmp_path / "next.onnx", "--log", output),
        "step": lambda output: ("lower", path, "-o", output),
        "page": lambda output: ("inspect", path, "--html", output),
        "torch": lambda output: ("import", path, "--to", "torch", "-o", output),
        "keras": lambda output: ("import", path, "--to", "keras", "-o", output),
    }
    output, contents = tmp_path / "out.keras", {"notes": b"notes", "data": (tmp_path / "data.npz").read_bytes()}
    for kind, arguments in writers.items():
        run(*arguments(output), "--force")
        contents[kind] = output.read_bytes()
    for (kind, arguments), (there, content) in itertools.product(writers.items(), contents.items()):
        output.write_bytes(content)
        done = run(*arguments(output), status=int(kind != there))
        assert kind == there or ("--force" in done.stderr and output.read_bytes() == content), (kind, there)


def test_a_model_is_no_run_and_an_empty_or_damaged_file_is_no_loss(tmp_path):
    path = chain(tmp_path)
    for command in (("merge", path, path), ("lower", path)):
        assert "would replace an ONNX model" in run(*command, "-o", tmp_path / "model.onnx", status=1).stderr
    with pytest.raises(onnx_resume.InvalidError, match="force=True"):
        onnx_resume.load(path).save(tmp_path / "model.onnx")
    for content in (b"", path.read_bytes()[:500]):
        (tmp_path / "next.onnx").write_bytes(content)
        run(*training(path, output=tmp_path / "next.onnx"))


@pytest.mark.parametrize("by", ["train", "trainer", "update"])
def test_a_restarted_export_keeps_the_trained_run(tmp_path, by):
    path, options = chain(tmp_path), {"optimizer": "adam", "loss": "mse"}
    export = ("export", tmp_path / "model.onnx", "--optimizer", "adam", "--loss", "mse", "-o", path)
    run(*export)
    trainer = onnx_resume.load(path).trainer()
    trainer.step(dict(np.load(tmp_path / "data.npz")))
    if by == "train":
        run(*training(path, "--steps", 1))
    elif by == "trainer":
        trainer.to_run().save(path)
    else:
        np.savez(tmp_path / "state.npz", **trainer.to_run().state())
        run("update", path, "--state", tmp_path / "state.npz", "-o", path)
    assert "trained to step 1" in run(*export, status=1).stderr
    with pytest.raises(onnx_resume.InvalidError, match="trained to step 1"):
        onnx_resume.export(tmp_path / "model.onnx", path, **options)
    assert step_of(path) == 1
    onnx_resume.export(tmp_path / "model.onnx", path, force=True, **options)
    assert step_of(path) == 0


def test_a_write_protected_file_stays(tmp_path):
    (path := chain(tmp_path)).chmod(0o444)
    assert "write-protected" in run(*training(path, "--force"), status=1).stderr
    with pytest.raises(onnx_resume.Error, match="write-protected"):
        onnx_resume.load(path).save(path)
    assert step_of(path) == 0 and stat.S_IMODE(path.stat().st_mode) == 0o444


def test_a_large_private_run_behind_a_link(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    chain(disk, frozen=LARGE).chmod(0o600)
    shutil.copy(disk / "data.npz", tmp_path)
    for name in ("run.onnx", "log.csv", "step.onnx", "step.state.safetensors"):
        (tmp_path / name).symlink_to(f"disk/{name}")
    said = run(*training(tmp_path / "run.onnx", "--steps", 2, "--save-every", 1)).stdout
    (data,) = disk.glob("*.data")
    assert data.name in said and step_of(disk / "run.onnx") == 2
    assert {stat.S_IMODE(file.stat().st_mode) for file in (data, disk / "run.onnx")} == {0o600}
    run("lower", tmp_path / "run.onnx", "-o", tmp_path / "step.onnx")
    assert all(link.is_symlink() and link.exists() for link in tmp_path.iterdir() if link.stem not in ("disk", "data"))


@pytest.mark.parametrize("size", [100, 4 * LARGE + 4096])
def test_a_data_file_that_is_overwritten_while_the_run_is_open(tmp_path, size):
    path = chain(tmp_path, frozen=LARGE)
    opened, batch = onnx_resume.load(path), dict(np.load(tmp_path / "data.npz"))
    trainer, state, copy = opened.trainer(), opened.state(), opened.updated({})
    expected = copy.trainer().step(batch)
    (data,) = tmp_path.glob("*.data")
    for length in (0, size):
        os.truncate(data, length)
    signal.signal(signal.SIGBUS, signal.SIG_DFL)  # As a library does that takes the signal over.
    for use in (opened.state, opened.trainer, opened.to_bytes, lambda: opened.predict(batch["x"])):
        with pytest.raises(onnx_resume.ResourceError, match="has been written to"):
            use()
    assert state["table"][-1] == 1 and trainer.step(batch) == expected == copy.trainer().step(batch)
    trainer.to_run().save(path)
    assert onnx_resume.load(path).state()["table"][-1] == 1
