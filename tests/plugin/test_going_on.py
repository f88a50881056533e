"""Stopping `train`, and going on as if it had not stopped."""

import os
import shutil
import signal
import subprocess
import time

import numpy as np
import onnx_resume
import pytest
from support.command import ROOT, lowered_loop, run
from support.plain_runs import chain, logged, step_of, training


def wait_for(path, process):
    while not path.exists() and process.poll() is None:
        time.sleep(0.005)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU])
def test_a_signal_that_comes_twice_saves_and_shows_in_the_status(tmp_path, stop):
    path = chain(tmp_path, width=512)
    with subprocess.Popen(["onnx-resume", *training(path, "--epochs", 10**8, "--save-every", 3)]) as process:
        wait_for(tmp_path / "log.csv", process)
        for _ in range(2):
            process.send_signal(stop)
            time.sleep(0.001)
    assert process.returncode == 128 + stop
    assert [step for step, _ in logged(path)] == list(range(1, step_of(path) + 1))


def test_the_log_has_each_step_once(tmp_path):
    path, log = chain(tmp_path), tmp_path / "log.csv"
    start = shutil.copy(path, tmp_path / "start.onnx")
    run(*training(start, "--steps", 20, output=tmp_path / "whole.onnx"))
    whole = logged(path)
    # Going on from an earlier run drops the rows after it.
    run(*training(path, "--steps", 7, "--save-every", 2))
    assert logged(path) == whole[:7]
    log.write_bytes(b"\xef\xbb\xbf" + log.read_bytes().replace(b"\n", b"\r\n").strip())
    run(*training(path, "--steps", 13, "--save-every", 5))
    assert logged(path) == whole and not list(tmp_path.glob("log.csv.*"))
    exported = onnx_resume.load(start).updated({"step": 5})
    exported.save(other := tmp_path / "other.onnx")
    run(*training(other, "--steps", 2))
    assert [step for step, _ in logged(path)] == [6, 7]
    for step, steps in ((7, [6, 7, 8]), (12, [13])):
        onnx_resume.load(start).updated({"step": step}).save(other := tmp_path / f"at{step}.onnx")
        run(*training(other, "--steps", 1))
        assert [step for step, _ in logged(path)] == steps


def test_the_log_loses_no_row_to_a_kill_at_any_moment(tmp_path):
    path = chain(tmp_path)
    run(*training(path, "--steps", 9))
    files = {file: file.read_bytes() for file in (path, tmp_path / "log.csv")}
    run(*training(path, "--steps", 8))
    whole, faults = logged(path), {"LD_PRELOAD": str(ROOT / "build/tests/libfaults.so"), "FAULT_KILLS": "1"}
    for call in range(1, 100):
        for file, content in files.items():
            file.write_bytes(content)
        command = ["onnx-resume", *training(path, "--steps", 4)]
        done = subprocess.run(command, env=os.environ | faults | {"FAULT_AT": str(call)}, capture_output=True)
        run(*training(path, "--steps", 17 - step_of(path)))
        assert logged(path) == whole, call
        if done.returncode == 0:
            break
    assert 8 < call < 99


def test_the_run_remembers_no_dropout(record, tmp_path):
    recording = record("keras3", "dropout_mlp")
    path, batch = recording.export(tmp_path / "run.onnx"), {name: each[:8] for name, each in recording.data.items()}
    np.savez(tmp_path / "data.npz", **recording.data)
    run(*training(path, "--steps", 9, "--no-dropout", output=tmp_path / "whole.onnx"))
    run(*training(path, "--steps", 4, "--no-dropout"))
    assert "dropout stays off" in run(*training(path, "--steps", 5)).stderr
    assert path.read_bytes() == (tmp_path / "whole.onnx").read_bytes()

    loaded = onnx_resume.load(path)
    as_before, off, on = (loaded.trainer(dropout=each).step(batch) for each in (None, False, True))
    assert as_before == off != on
    assert lowered_loop(path, batch, 8)[0] == pytest.approx([off])
    assert lowered_loop(path, batch, 8, "--dropout")[0] == pytest.approx([on])
    run(*training(path, "--steps", 0, "--dropout"))
    assert onnx_resume.load(path).trainer().step(batch) == on


@pytest.fixture
def within_an_epoch(tmp_path):
    path = chain(tmp_path)
    run(*training(path, "--steps", 9, output=tmp_path / "whole.onnx"))
    run(*training(path, "--steps", 2))
    return path


def test_the_same_rows_in_another_type_keep_their_place(within_an_epoch, tmp_path):
    data = np.load(tmp_path / "data.npz")
    np.savez_compressed(tmp_path / "wide.npz", **{name: np.asfortranarray(data[name], ">f8") for name in data})
    assert "batch 3 of 5" in run(*training(within_an_epoch, "--steps", 7, data="wide.npz")).stderr
    assert within_an_epoch.read_bytes() == (tmp_path / "whole.onnx").read_bytes()


def test_a_new_epoch_is_announced_with_its_cause(within_an_epoch, tmp_path):
    def note(*options, **settings):
        return run(*training(within_an_epoch, *options, output=tmp_path / "next.onnx", **settings)).stderr

    np.savez(tmp_path / "other.npz", **{name: array[::-1] for name, array in np.load(tmp_path / "data.npz").items()})
    assert "new epoch starts, since the batch size was 8" in note(batch_size=4)
    assert "new epoch starts, since the last was on other data" in note(data="other.npz")
    assert "new epoch starts, since the last was shuffled" in note("--no-shuffle")
    assert "new epoch starts, since the seed was 0" in note("--seed", 1)


@pytest.mark.parametrize("rows", [40, 300_000])
def test_data_that_is_cut_short_during_training(tmp_path, rows):
    """Small arrays have been copied. Large ones stop the training, with its steps saved."""
    path = chain(tmp_path, width=64, rows=rows)
    command = ["onnx-resume", *training(path, "--steps", 3000 if rows == 40 else 10**9, "--save-every", 500)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        wait_for(tmp_path / "log.csv", process)
        os.truncate(tmp_path / "data.npz", 100)
        message = process.stderr.read()
    assert process.returncode == (0 if rows == 40 else 1) and step_of(path) == len(logged(path)) >= 500
    assert rows == 40 or "data.npz has been written to" in message
    assert min(loss for _, loss in logged(path)) > 0.01  # Zeros would give 0.
