"""A case is a folder as in tests/data/recorded: case.json, the checkpoint, its next batches and their losses."""

import copy
import json
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

BATCH, DONE, STEPS, EPOCH = 6, 6, 21, 3
_random = np.random.default_rng(0)
X = torch.tensor(_random.normal(size=(STEPS, BATCH, 5)), dtype=torch.float32)
Y = (X @ torch.tensor(_random.normal(size=(5, 3)), dtype=torch.float32)).argmax(-1)


def perceptron():
    """Two layers have one shape, and no size divides by the numbers of ranks."""
    torch.manual_seed(0)
    layers = [nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 7), nn.Tanh(), nn.Linear(7, 7), nn.Tanh(), nn.Linear(7, 3)]
    return nn.Sequential(*layers)


def folder_of(name):
    folder = Path(sys.argv[1], name).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def write_graph(model, folder):
    torch.onnx.export(
        copy.deepcopy(model).train(),
        (X[0],),
        folder / "graph.onnx",
        input_names=["x"],
        dynamic_axes={"x": {0: "batch"}},
        training=torch.onnx.TrainingMode.TRAINING,
        do_constant_folding=False,
        dynamo=False,
    )


def finish(folder, checkpoint, losses=(), args=(), *, data=None, final=None, **case):
    """`losses` are those after the save. `shows` lists options that export must not ask for.

    `refused` has words of the refusal, without `args` if there are any. `final` has tensors that the run must end on.
    """
    rows = slice(STEPS - len(losses), STEPS)
    arrays = data or {"x": X, "y": Y}
    np.savez(folder / "data.npz", **{name: each[rows].flatten(0, 1).numpy() for name, each in arrays.items()})
    np.savez(folder / "expected.npz", losses=np.float32(losses), **(final or {}))
    case |= {"checkpoint": checkpoint, "args": list(map(str, args)), "batch_size": BATCH}
    (folder / "case.json").write_text(json.dumps(case))
