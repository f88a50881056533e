"""Whatever stops a command, the previous run or the new one is there, whole."""

import hashlib
import os
import shutil
import signal
import subprocess
import time

import numpy as np
import onnx
import onnx_resume
import pytest
import torch
from scenarios import BATCH
from support.command import ROOT, initializers, inspect, refusal, run, train
from support.torch_runs import CLASSIFY, Setup, Stopped


def wide():
    """With Adam's slots, just past the size from which tensors go to a data file."""
    return torch.nn.Sequential(torch.nn.Linear(4, 2400), torch.nn.Linear(2400, 2400), torch.nn.Linear(2400, 3))


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    setup = Setup(model=wide, optimizer=lambda model: torch.optim.Adam(model.parameters(), 1e-5))
    stopped = Stopped(setup, tmp_path_factory.mktemp("large"))
    np.savez(stopped.folder / "data.npz", **stopped.data)
    stopped.export()
    return stopped


def copy_run(path, folder):
    for file in path.parent.glob(f"{path.name}*"):
        shutil.copy(file, folder)
    return folder / path.name


def content(path):
    """Of the file, and of any data file that it names."""
    if not path.exists():
        return None
    own = path.read_bytes()
    named = [data for data in sorted(path.parent.glob("*.data")) if data.name.encode() in own]
    return [hashlib.sha1(each).digest() for each in (own, *(data.read_bytes() for data in named))]


def with_fault(arguments, **settings):
    environment = os.environ | {"LD_PRELOAD": str(ROOT / "build/tests/libfaults.so")} | settings
    return subprocess.run(["onnx-resume", *map(str, arguments)], env=environment, capture_output=True, text=True)


def survives_each_fault(arguments, outputs, kills, allowed=lambda old, new: (old, new)):
    folder = outputs[0].parent
    start, trace = shutil.copytree(folder, folder.with_name("start")), folder.with_name("trace")
    old = [content(output) for output in outputs]
    assert with_fault(arguments, FAULT_TRACE=str(trace)).returncode == 0
    new, files = [content(output) for output in outputs], sorted(folder.iterdir())
    calls = [line.split(" ", 1) for line in trace.read_text().splitlines()]
    assert old != new and {"write", "sync", "rename"} <= {kind for kind, _ in calls}

    # A power cut loses what was not synced.
    for position, (kind, path) in enumerate(calls):
        if kind == "rename":
            assert [earlier for earlier, same in calls[:position] if same == path][-1] == "sync"
            assert calls[position + 1] == ["sync", str(folder)]

    def restore():
        for file in folder.iterdir():
            if not file.name.endswith((".partial", ".data")):
                file.unlink()
        for file in start.iterdir():
            if not (folder / file.name).exists():
                os.link(file, folder / file.name)

    for number, (kind, _) in enumerate(calls, 1):
        restore()
        done = with_fault(arguments, FAULT_AT=str(number), **{"FAULT_KILLS": "1"} if kills else {})
        assert [content(output) for output in outputs] in allowed(old, new), calls[number - 1]
        if kills:
            assert done.returncode == -signal.SIGKILL
        elif kind != "remove":
            assert done.returncode == 1 and "No space left" in done.stderr and not list(folder.glob(".*"))
        # What it left behind changes the calls of the next, so a success clears it.
        if kind != "write" or number == 1:
            restore()
            run(*arguments)
            assert [content(output) for output in outputs] == new and sorted(folder.iterdir()) == files


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


@pytest.mark.parametrize("kills", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_run_with_a_data_file_that_overwrites_its_input(large, folder, kills):
    path, log = copy_run(large.folder / "run.onnx", folder), folder / "log.csv"
    data = ("--data", large.folder / "data.npz", "--batch-size", BATCH, "--steps", 1, "--threads", 1)
    survives_each_fault(
        ("train", path, *data, "--log", log, "-o", path),
        [path, log],
        kills,
        lambda old, new: (old, [new[0], None], new),
    )


@pytest.mark.parametrize("kills", [True, False])
@pytest.mark.parametrize("command", ["export", "torch", "keras", "reseal", "lower", "update", "merge", "html"])
def test_each_other_command(record, large, folder, command, kills):
    recording, path = record("keras3", "momentum"), folder / "out.onnx"
    source = recording.export(folder.with_name("source.onnx"))
    if command == "export":
        path = copy_run(large.folder / "run.onnx", folder)
        survives_each_fault(("export", recording.checkpoint, "-o", path), [path], kills)
    elif command == "reseal":
        model = onnx.load(source)
        model.graph.initializer[0].raw_data = bytes(len(model.graph.initializer[0].raw_data))
        onnx.save(model, path)
        survives_each_fault(("check", path, "--reseal"), [path], kills)
    elif command == "lower":
        run("lower", record("keras3", "adam").export(folder.with_name("other.onnx")), "-o", path)
        pair = [path, folder / "out.state.safetensors"]
        # Never the step of one run with the state of another.
        survives_each_fault(
            ("lower", source, "-o", path), pair, kills, lambda old, new: (old, [None, old[1]], [None, new[1]], new)
        )
    elif command in ("update", "merge"):
        later = train(copy_run(source, folder), recording.data, BATCH, output=folder.with_name("later.onnx"))[2]
        np.savez(state := folder.with_name("state.npz"), **initializers(later))
        path, other = folder / source.name, ("--state", state) if command == "update" else (later,)
        survives_each_fault((command, path, *other, "-o", path), [path], kills)
    elif command == "html":
        survives_each_fault(("inspect", source, "--html", path), [path], kills)
    else:
        (path := folder / "out.keras").write_text("earlier")
        survives_each_fault(("import", source, "--to", command, "-o", path, "--force"), [path], kills)


def test_a_renamed_run_keeps_its_data(large, folder):
    path = copy_run(large.folder / "run.onnx", folder)
    shutil.copy(path, folder / "best.onnx")
    (folder / "latest.onnx").symlink_to(path)
    for _ in range(2):
        train(path, large.data, BATCH, "--steps", 1, output=path)
    assert "at step 7" in run("check", folder / "best.onnx").stdout and len(list(folder.glob("*.data"))) == 2
    assert "at step 9" in run("check", (folder / "latest.onnx").rename(folder.with_name("latest.onnx"))).stdout


def test_writers_at_the_same_time_leave_one_whole_run(large, folder):
    options = [("--clip-global-norm", "1", "--plain-loop"), ("--fresh-optimizer",)] * 2
    commands = [["onnx-resume", *map(str, large.arguments(*each)), "-o", folder / "run.onnx"] for each in options]
    writers = [subprocess.Popen(command, stdout=subprocess.DEVNULL) for command in commands]
    assert [writer.wait() for writer in writers] == [0] * 4
    run("check", folder / "run.onnx")
    assert len(list(folder.iterdir())) == 2


def flip(path, position):
    with path.open("r+b") as file:
        file.seek(position)
        byte = file.read(1)[0]
        file.seek(position)
        file.write(bytes([byte ^ 1]))


@pytest.mark.parametrize("damage", ["a flipped bit", "another save"])
def test_every_reader_names_a_damaged_tensor(large, folder, damage):
    path = copy_run(large.folder / "run.onnx", folder)
    (data,) = folder.glob("*.data")
    if damage == "a flipped bit":
        flip(data, data.stat().st_size // 2)
    else:
        later = train(path, large.data, BATCH, "--steps", 1, output=folder.with_name("later.onnx"))[2]
        shutil.copy(next(later.parent.glob("later.onnx.*.data")), data)
    name = "1.weight/m" if damage == "a flipped bit" else "0.weight"
    assert name in run("check", path, status=1).stderr
    for command in [("lower",), ("import", "--to", "torch"), ("train", "--data", "data.npz", "--batch-size", 1)]:
        assert name in refusal(*command, path, output=folder / "out")
    with pytest.raises(onnx_resume.Error, match=name):
        onnx_resume.load(path)


def test_a_flipped_bit_in_a_checkpoint_names_the_tensor(large, folder):
    checkpoint = folder / "checkpoint.pt"
    weight = large.loop.model[1].weight
    for name, tensor in [("1.weight", weight), ("1.weight/v", large.loop.optimizer.state[weight]["exp_avg_sq"])]:
        shutil.copy(large.checkpoint, checkpoint)
        flip(checkpoint, checkpoint.read_bytes().index(tensor.detach().numpy()[1200].tobytes()))
        message = refusal("export", checkpoint, *large.arguments()[2:], output=folder / "run.onnx")
        assert f"'{name}'" in message and "checksum" in message
        with pytest.raises(onnx_resume.Error, match=name):
            onnx_resume.export(checkpoint, graph=large.graph, loss="mse", plain_loop=True)


def test_a_flipped_bit_in_a_large_keras_file(record, folder):
    checkpoint = folder / "model.keras"
    shutil.copy(record("keras3", "large").checkpoint, checkpoint)
    flip(checkpoint, checkpoint.stat().st_size // 2)
    assert "checksum" in refusal("export", checkpoint, output=folder / "run.onnx")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_stopped_train_goes_on_bit_for_bit(record, tmp_path, stop):
    recording = record("keras3", "dropout_mlp")
    start, parts, whole = recording.export(tmp_path / "run.onnx"), tmp_path / "parts.onnx", tmp_path / "whole.onnx"
    data = ("--data", recording.folder / "data.npz", "--batch-size", "16", "--seed", "3")
    endless = ("--epochs", "100000000", "--save-every", "50", "--log", tmp_path / "log.csv")
    # If the tests run under nohup, the command would inherit it and rightly ignore SIGHUP.
    command = ["env", "--default-signal=HUP", "onnx-resume", "train", start, *data, *endless, "-o", parts]
    with subprocess.Popen(command) as process:
        while not (tmp_path / "log.csv").exists() and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(stop)
    done = inspect(parts)["step"] - 7
    logged = len((tmp_path / "log.csv").read_text().splitlines()) - 1
    assert (process.returncode, logged) == (128 + stop, done) or (
        stop == signal.SIGKILL and logged in (done, done - 50)
    )

    run("train", parts, *data, "--steps", 9, "-o", parts)
    run("train", start, *data, "--steps", done + 9, "-o", whole)
    assert parts.read_bytes() == whole.read_bytes() and not list(tmp_path.glob(".*"))


def test_a_gradient_that_is_not_finite_keeps_the_last_good_state(tmp_path):
    torch.manual_seed(0)
    model, x = torch.nn.Linear(4, 3, bias=False), torch.randn(5 * BATCH, 4)
    x[3 * BATCH] = 0  # Its loss is finite, and the root's gradient is not.
    data, path = {"x": x.numpy(), "y": np.zeros((5 * BATCH, 3), "float32")}, tmp_path / "run.onnx"
    onnx_resume.export(
        model,
        path,
        optimizer=torch.optim.Adam(model.parameters()),
        loss=lambda output, y: (output - y).square().sum(1).sqrt().mean(),
        example=(x, torch.zeros(5 * BATCH, 3)),
    )
    good = initializers(train(path, data, BATCH, "--steps", 3)[2])
    arguments = ("--data", tmp_path / "run_next.npz", "--batch-size", BATCH, "--no-shuffle")
    assert "at step 4 the update would put NaN" in run("train", path, *arguments, "-o", path, status=1).stderr
    np.testing.assert_equal(initializers(path), good)


def test_a_batch_that_fails_keeps_the_steps_before_it(tmp_path):
    stopped = Stopped(Setup(**CLASSIFY), tmp_path)
    path = stopped.export()
    good = initializers(train(path, stopped.data, BATCH, "--steps", 3)[2])
    stopped.data["y"][3 * BATCH] = 99
    np.savez(tmp_path / "bad.npz", **stopped.data)
    arguments = ("--data", tmp_path / "bad.npz", "--batch-size", BATCH, "--no-shuffle")
    assert (
        "at step 11 the array 'y' holds a class outside" in run("train", path, *arguments, "-o", path, status=1).stderr
    )
    np.testing.assert_equal(initializers(path), good)
