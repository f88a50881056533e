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


def attention():
    layer = nn.TransformerEncoderLayer(128, 4, 160, activation="gelu", batch_first=True)
    return nn.Sequential(nn.Embedding(50, 128), layer, nn.Flatten(), nn.Linear(128 * 20, 3))


MODELS = {
    "images": images,
    "attention": attention,
    "lstm": lambda: Recurrent(nn.LSTM),
    "gru": lambda: Recurrent(nn.GRU),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_step_equals_the_lowered_one(tmp_path, monkeypatch, name):
    torch.manual_seed(0)
    module, path = MODELS[name](), tmp_path / "run.onnx"
    x, y = torch.randn(31, 3, 20, 18) if name == "images" else torch.randint(50, (31, 20)), torch.randint(3, (31,))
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
