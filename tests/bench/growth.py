"""How start-up grows: each size beside a tenth of it."""

from functools import partial
from pathlib import Path

from bench.measuring import Cost, command, in_process, in_turns, report, seconds_of


def write_chain(folder, layers, tied):
    import onnx_resume
    import torch

    shared = torch.nn.Linear(4, 4)
    linear = [shared if tied == "True" else torch.nn.Linear(4, 4) for _ in range(int(layers))]
    model = torch.nn.Sequential(*(each for layer in linear for each in (layer, torch.nn.Tanh())))
    options = {"optimizer": torch.optim.Adam(model.parameters()), "example": (torch.ones(2, 4),) * 2, "prove": False}
    onnx_resume.export(model, Path(folder, f"{layers}.onnx"), loss="mse", **options)


def write_unrolled(folder, steps):
    import onnx_resume
    import torch

    class Unrolled(torch.nn.GRUCell):
        def forward(self, x):
            h = x
            for _ in range(int(steps)):
                h = super().forward(x, h)
            return h

    model = Unrolled(4, 4)
    options = {"optimizer": torch.optim.Adam(model.parameters()), "example": (torch.ones(2, 4),) * 2, "prove": False}
    onnx_resume.export(model, Path(folder, f"{steps}.onnx"), loss="mse", **options)


def export_groups(folder, groups):
    import onnx_resume
    import torch

    model = torch.nn.ParameterList(torch.ones(4) for _ in range(int(groups)))
    optimizer = torch.optim.AdamW({"params": [each], "lr": 0.99**depth} for depth, each in enumerate(model))
    work = partial(onnx_resume.export, model, Path(folder, "groups.onnx"), optimizer=optimizer, graph=False)
    return Cost(seconds_of(work))


def start_up(folder):
    import numpy as np

    np.savez(folder / "data.npz", x=np.ones((2, 4)), y=np.ones((2, 4)))
    options = ("--data", folder / "data.npz", "--batch-size", 2, "--steps", 1, "-o", folder / "next.onnx")
    for label, size, writer, *more in [
        ("layers", 3000, "write_chain", False),
        ("tied layers", 3000, "write_chain", True),
        ("unrolled GRU steps", 1000, "write_unrolled"),
    ]:
        sides = []
        for count in (size, size // 10):
            in_process(f"growth:{writer}", folder, count, *more)
            sides.append(partial(command, "onnx-resume", "train", folder / f"{count}.onnx", *options))
        report(f"`train` of one step, {size:,} {label}", *in_turns(*sides), "a tenth as many")
    sides = [partial(in_process, "growth:export_groups", folder, groups) for groups in (500, 50)]
    report("Live export, 500 parameter groups", *in_turns(*sides), "50 groups")
