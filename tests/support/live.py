"""Small PyTorch loops that are exported live."""

import onnx_resume
import torch
from scenarios import BATCH, STEPS_BEFORE
from torch import nn

from support.resuming import assert_only_warm_continues, in_runtime
from support.torch_runs import Loop, Setup, make_data, rows


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, h):
        return self.function(h)


def around(make_layer, **settings):
    """A layer between two linear ones."""
    return Setup(model=lambda: nn.Sequential(nn.Linear(4, 8), make_layer(), nn.Linear(8, 3)), **settings)


def applying(function, **settings):
    return around(lambda: Apply(function), **settings)


class Live:
    """A loop that has trained for a while, and the data that comes next."""

    def __init__(self, setup):
        self.loop = Loop(setup)
        self.model, self.optimizer = self.loop.model, self.loop.optimizer
        data = make_data(setup, self.model)
        self.loop.train(rows(data, 0, STEPS_BEFORE))
        self.data = rows(data, STEPS_BEFORE)
        self.example = tuple(torch.tensor(array[:BATCH]) for array in self.data.values())

    def export(self, path=None, **options):
        usual = {"optimizer": self.optimizer, "scheduler": self.loop.scheduler, "loss": self.loop.setup.criterion}
        usual |= {"example": self.example}
        return onnx_resume.export(self.model, path, **usual | options)

    def assert_continues(self, **options):
        runs = [self.export(fresh_optimizer=fresh, prove=not fresh, **options) for fresh in (False, True)]
        self.model.train(options.get("training", True))
        assert_only_warm_continues(*(in_runtime(run, self.data) for run in runs), self.loop.train(self.data))
        return runs[0]
