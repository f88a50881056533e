import os
import pty
import signal
import subprocess

import numpy as np
import onnx
import onnxruntime
import pytest
from scenarios import BATCH
from support.command import initializers, inspect, lowered_loop, refusal, run, train


@pytest.fixture
def start(record, tmp_path):
    """The arguments that train a run with dropout on 60 rows."""
    recording = record("keras3", "dropout_mlp")
    return [
        "train",
        recording.export(tmp_path / "run.onnx"),
        "--data",
        recording.folder / "data.npz",
        "--batch-size",
        "16",
    ]


def test_the_log(record, tmp_path):
    recording = record("keras3", "piecewise")
    _, rates, trained = train(recording.export(tmp_path / "run.onnx"), recording.data, BATCH)
    assert rates == pytest.approx([0.05] * 3 + [0.2] * 3 + [0.01] * 4)
    lines = trained.with_suffix(".csv").read_text().splitlines()
    assert lines[0] == "step,loss,learning_rate" and [line.split(",")[0] for line in lines[1:]] == list(
        map(str, range(8, 18))
    )
    assert inspect(trained)["optimizers"][0]["groups"][0]["learning_rate"]["current"] == pytest.approx(0.01)


def test_a_stop_changes_neither_the_order_of_the_data_nor_the_result(start, tmp_path):
    whole, parts, other = (tmp_path / f"{name}.onnx" for name in ("whole", "parts", "other"))
    run(*start, "--epochs", 3, "--seed", 4, "-o", whole)
    run(*start, "--steps", 5, "--seed", 4, "-o", parts)
    assert "batch 2 of 4" in run("train", parts, *start[2:], "--steps", 7, "--save-every", 2, "-o", parts).stderr
    assert inspect(whole)["step"] == 19 and whole.read_bytes() == parts.read_bytes()

    results = []
    for options in (["--seed", 1], ["--seed", 2], ["--no-shuffle"]):
        run(*start, "--no-dropout", *options, "-o", other)
        results.append(initializers(other)["dense/kernel"].tobytes())
    assert len(set(results)) == 3


def test_progress_on_a_terminal_and_saving_on_a_signal(start, tmp_path):
    assert run(*start, "-o", tmp_path / "quiet.onnx").stderr == ""
    terminal, inner = pty.openpty()
    with subprocess.Popen(
        ["onnx-resume", *start, "--epochs", "100000000", "-o", tmp_path / "next.onnx"], stderr=inner
    ) as process:
        os.close(inner)
        shown = b""
        while b"loss" not in shown:
            shown += os.read(terminal, 1000)
        process.send_signal(signal.SIGINT)
    os.close(terminal)
    assert process.returncode == 130 and b"%" in shown and inspect(tmp_path / "next.onnx")["step"] > 7
    run("check", tmp_path / "next.onnx")


def test_a_loss_that_is_not_finite_keeps_the_last_good_state(record, tmp_path):
    recording = record("keras3", "adam")
    path = recording.export(tmp_path / "run.onnx")
    spoiled = recording.data["y"].copy()
    spoiled[3 * BATCH] = np.inf
    np.savez(tmp_path / "spoiled.npz", x=recording.data["x"], y=spoiled)
    done = run(
        "train",
        path,
        "--data",
        tmp_path / "spoiled.npz",
        "--batch-size",
        BATCH,
        "--no-shuffle",
        "-o",
        tmp_path / "kept.onnx",
        status=1,
    )
    assert "step 11" in done.stderr
    np.testing.assert_equal(
        initializers(tmp_path / "kept.onnx"), initializers(train(path, recording.data, BATCH, "--steps", 3)[2])
    )


def test_a_large_run_keeps_its_tensors_beside_it(record, tmp_path):
    recording = record("keras3", "large")
    path = recording.export(tmp_path / "run.onnx")
    onnx.checker.check_model(path, full_check=True)
    (served,) = onnxruntime.InferenceSession(path).run(None, {"x": recording.data["x"]})
    np.testing.assert_allclose(served, recording.expected["prediction/y"], atol=2e-5)
    np.testing.assert_allclose(lowered_loop(path, recording.data, BATCH)[0], recording.expected["losses"], rtol=1e-4)
    np.testing.assert_allclose(
        train(path, recording.data, BATCH, output=path)[0], recording.expected["losses"], rtol=1e-4
    )

    (data,) = tmp_path.glob("run.onnx.*.data")
    assert path.stat().st_size < 100_000
    with data.open("r+b") as file:
        file.write(b"flip")
    assert "dense/kernel" in run("check", path, status=1).stderr
    data.unlink()
    assert "in the model's folder" in run("check", path, status=1).stderr


def test_the_vector_instructions_do_not_change_a_bit(record, tmp_path, monkeypatch):
    recording, results = record("keras3", "dropout_mlp"), set()
    for lanes in (4, 8, 16):
        monkeypatch.setenv("ONNX_RESUME_LANES", str(lanes))
        results.add(train(recording.export(tmp_path / "run.onnx"), recording.data, BATCH)[2].read_bytes())
    assert len(results) == 1


def test_inputs_are_not_overwritten_by_mistake(start, record, tmp_path):
    assert "would replace" in refusal(*start, "--log", start[1], output=tmp_path / "next.onnx")
    assert "cannot write" in run(*start, "-o", tmp_path / "absent/next.onnx", status=1).stderr
    checkpoint = record("keras3", "adam").checkpoint
    assert "would replace" in run("export", checkpoint, "-o", checkpoint, status=1).stderr
