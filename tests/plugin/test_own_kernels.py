"""Whole steps on the trainer's own kernels, against the lowered step on stock ONNX Runtime."""

import numpy as np
import onnx_resume
import pytest
import torch
from support.command import batches, lowered_loop
from torch import nn


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.table, self.head = nn.Embedding(50, 12), nn.Linear(40, 3)
        self.cells = kind(12, 20, 2, batch_first=True, bidirectional=True, dropout=0.25)

    def forward(self, x):
        return self.head(self.cells(self.table(x))[0].mean(1))


def images():
    first = nn.Conv2d(3, 24, 3, padding=1), nn.BatchNorm2d(24), nn.SiLU(), nn.MaxPool2d(3, 2, 1), nn.Dropout2d(0.2)
    second = nn.Conv2d(24, 24, 3, 2, groups=24), nn.GroupNorm(4, 24), nn.Hardswish(), nn.Conv2d(24, 8, 1), nn.ReLU6()
    return nn.Sequential(*first, *second, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3))


def upsampling():
    down = nn.Conv2d(3, 8, 3, padding=1), nn.Tanh(), nn.AvgPool2d(3, 2, 1, count_include_pad=False), nn.AvgPool2d(2)
    up = nn.ConvTranspose2d(8, 6, 4, 2, 1), nn.GELU(), nn.ConvTranspose2d(6, 3, 3, 2, output_padding=1, groups=3)
    return nn.Sequential(*down, *up, nn.AdaptiveAvgPool2d(1), nn.Flatten())


def attention():
    layer = nn.TransformerEncoderLayer(128, 4, 160, activation="gelu", batch_first=True)
    return nn.Sequential(nn.Embedding(50, 128), layer, nn.Flatten(), nn.Linear(128 * 20, 3))


MODELS = {
    "images": images,
    "upsampling": upsampling,
    "attention": attention,
    "lstm": lambda: Recurrent(nn.LSTM),
    "gru": lambda: Recurrent(nn.GRU),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_step_equals_the_lowered_one(tmp_path, monkeypatch, name):
    torch.manual_seed(0)
    module, path = MODELS[name](), tmp_path / "run.onnx"
    x = torch.randn(31, 3, 20, 18) if name in ("images", "upsampling") else torch.randint(50, (31, 20))
    y = torch.randint(3, (31,))
    options = {"optimizer": torch.optim.SGD(module.parameters(), 0.02, momentum=0.9), "example": (x[:4], y[:4])}
    onnx_resume.export(module, path, loss=nn.functional.cross_entropy, prove=False, **options)
    run = onnx_resume.load(path)
    data = dict(zip(run.inputs + run.targets, (x.numpy(), y.numpy()), strict=True))
    losses, state = lowered_loop(path, data, 11)

    def trained(threads):
        trainer = run.trainer(threads=threads)
        np.testing.assert_allclose([trainer.step(batch) for batch in batches(data, 11)], losses, rtol=1e-5)
        own = trainer.to_run().state()
        for key, expected in state.items():
            np.testing.assert_allclose(own[key], expected, rtol=1e-4, atol=1e-5, err_msg=key)
        return b"".join(each.tobytes() for each in own.values())

    fused = [trained(threads) for threads in (1, 3, 3)]
    assert fused[1] == fused[2]
    monkeypatch.setenv("ONNX_RESUME_FUSION", "0")
    assert trained(1) != fused[0]


def test_a_graph_that_is_cut_into_segments_follows_pytorch():
    """Tied weights, a Scan's outer values and a residual all cross the cuts."""

    class Long(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.last = nn.GRUCell(4, 4), nn.GRU(4, 4, batch_first=True)

        def forward(self, x):
            h = x[:, 0]
            for step in range(150):
                h = self.cell(x[:, step % 3], h)
            return self.last(x + h[:, None])[0].mean(1)

    torch.manual_seed(0)
    module, data = Long(), [(torch.randn(rows, 3, 4), torch.randn(rows, 4)) for rows in (5, 7, 2, 5, 5)]
    optimizer = torch.optim.Adam(module.parameters(), 0.05)
    nn.functional.mse_loss(module(data[0][0]), data[0][1]).backward()
    optimizer.step()
    check = onnx_resume.verify(module, data, optimizer=optimizer, loss=nn.functional.mse_loss)
    assert check and check.cold_gap > 1e-3, str(check)
