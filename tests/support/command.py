"""Runs the built command as a user would."""

import csv
import json
import subprocess
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import safetensors.numpy

ROOT = Path(__file__).resolve().parents[2]
CURVE = {"rtol": 1e-4, "atol": 1e-6}
TENSORS = {"rtol": 1e-3, "atol": 1e-4}
onnxruntime.set_default_logger_severity(3)


def run(*args, status=0, plain_loop=True):
    """The tests' loops are plain ones, apart from what their options say."""
    args += ("--plain-loop",) * (plain_loop and args[:1] == ("export",))
    done = subprocess.run(["onnx-resume", *map(str, args)], capture_output=True, text=True, timeout=120)
    assert status in (None, done.returncode), f"exit status {done.returncode}: {done.stderr}"
    return done


def refusal(*args, output):
    """The message of a command that must fail and write nothing."""
    before = set(output.parent.iterdir())
    message = run(*args, "-o", output, status=1).stderr
    assert set(output.parent.iterdir()) == before
    return message


def measured(folder, *arguments):
    """The finished command, and its peak memory in MB."""
    command = ["time", "-f", "%M", "-o", folder / "peak", "onnx-resume", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    return done, int((folder / "peak").read_text().split()[-1]) * 1024 / 1e6


def inspect(path, *args):
    return json.loads(run("inspect", path, "--json", *args).stdout)


def train(path, data, batch_size, *args, output=None):
    """Trains through `data` in order. Returns the losses, the rates and the new run file."""
    output = output or path.with_name(path.stem + "_next.onnx")
    arrays, log = output.with_suffix(".npz"), output.with_suffix(".csv")
    np.savez(arrays, **data)
    run("train", path, "--data", arrays, "--batch-size", batch_size, "--no-shuffle", "--log", log, "-o", output, *args)
    rows = list(csv.DictReader(log.read_text().splitlines()))
    return [float(row["loss"]) for row in rows], [float(row["learning_rate"] or "nan") for row in rows], output


def batches(data, size):
    rows = len(next(iter(data.values())))
    return [{name: array[first : first + size] for name, array in data.items()} for first in range(0, rows, size)]


def feed(session, batch, skip=()):
    types = {i.name: i.type[len("tensor(") : -1].replace("float", "float32") for i in session.get_inputs()}
    return {name: batch[name if name in batch else "x"].astype(types[name]) for name in types if name not in skip}


def lowered_loop(path, data, batch_size, *args):
    """The loop that anyone can write around a lowered step. Returns the losses and the last state."""
    step = path.with_name("step.onnx")
    run("lower", path, "-o", step, *args)
    onnx.checker.check_model(step, full_check=True)
    model = onnx.load(step)
    assert {opset.domain for opset in model.opset_import} == {""} and not model.functions
    session = onnxruntime.InferenceSession(step)
    names = [output.name for output in session.get_outputs()]
    state, losses = safetensors.numpy.load_file(step.with_suffix(".state.safetensors")), []
    for batch in batches(data, batch_size):
        results = dict(zip(names, session.run(None, feed(session, batch, state) | state), strict=True))
        losses.append(float(results["loss"]))
        state = {name: results[f"next/{name}"] for name in state}
    return losses, state


def initializers(path):
    """Of the inference graph and then of the algorithm, in order."""
    model = onnx.load(path)
    tensors = [*model.graph.initializer, *(t for info in model.training_info for t in info.algorithm.initializer)]
    return {tensor.name: onnx.numpy_helper.to_array(tensor, str(path.parent)) for tensor in tensors}
