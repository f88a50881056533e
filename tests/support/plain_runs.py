"""Runs on a chain of dense layers, for tests in which the model does not matter."""

import csv

import numpy as np
import onnx
import onnx_resume
from onnx import helper, numpy_helper


def chain(folder, width=4, layers=2, optimizer="adam:lr=1e-3", rows=40, frozen=0, activation="Tanh"):
    """Writes run.onnx and data.npz, and returns the run's path. The layers share one matrix.

    `frozen` is the number of elements of a further weight that is not trained.
    """
    random, nodes, flow = np.random.default_rng(0), [], "x"
    weights = {"w": random.normal(size=(width, width)) / width**0.5}
    for layer in range(layers):
        nodes += [
            helper.make_node("MatMul", [flow, "w"], [f"product{layer}"]),
            helper.make_node(activation, [f"product{layer}"], [flow := f"layer{layer}"]),
        ]
    if frozen:
        weights["table"] = np.linspace(0, 1, frozen)
        nodes += [
            helper.make_node("ReduceMean", ["table"], ["mean"]),
            helper.make_node("Add", [flow, "mean"], [flow := "shifted"]),
        ]
    ends = [[helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["rows", width])] for name in ("x", flow)]
    tensors = [numpy_helper.from_array(np.float32(value), name) for name, value in weights.items()]
    graph = helper.make_graph(nodes, "chain", *ends, tensors)
    onnx.save(
        helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), folder / "model.onnx"
    )
    options = {"optimizer": optimizer, "loss": "mse", "freeze": ["table"] if frozen else []}
    onnx_resume.export(folder / "model.onnx", folder / "run.onnx", **options)
    np.savez(folder / "data.npz", **{name: np.float32(random.normal(size=(rows, width))) for name in "xy"})
    return folder / "run.onnx"


def training(path, *options, output=None, data="data.npz", batch_size=8):
    """The arguments that train the run on data beside it, by default in place."""
    files = ("--data", path.with_name(data), "--log", path.with_name("log.csv"), "-o", output or path)
    return ["train", *map(str, (path, *files, "--batch-size", batch_size, "--threads", 1, *options))]


def logged(path):
    """The steps and losses in the log beside the run."""
    rows = csv.DictReader(path.with_name("log.csv").read_text("utf-8-sig").splitlines())
    return [(int(row["step"]), float(row["loss"])) for row in rows]


def step_of(path):
    return onnx_resume.load(path).step
