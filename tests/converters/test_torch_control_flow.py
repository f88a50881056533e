"""Gradients through If and Loop, in graph files of scripted modules and in a capture."""

import onnx_resume
import pytest
import torch
from support.live import Live, applying, around
from support.resuming import assert_only_warm_continues, in_runtime
from support.torch_runs import export_graph
from torch import nn


@torch.jit.script
def branching(h):
    """The branch that is not taken is NaN."""
    if h[0, 0] > 0:
        return h * h[0, 0].sqrt()
    return h.tanh() * (-h[0, 0]).sqrt()


@torch.jit.script
def over_rows(h):
    total = torch.zeros_like(h[0])
    for row in range(h.size(0)):
        total = (total + h[row]).tanh()
    return h + total


@torch.jit.script
def until_small(h):
    """Some batches take no turn."""
    while h[0].abs().max() > 0.9:
        h = h.tanh() * 0.95 + 0.01 * h
    return h


@pytest.mark.parametrize("function", [branching, over_rows, until_small], ids=lambda each: each.name)
def test_a_graph_file(tmp_path, function):
    live = Live(applying(lambda h: function(h)))
    torch.save(live.loop.state(), tmp_path / "checkpoint.pt")
    graph = export_graph(live.model, live.example[0], tmp_path / "graph.onnx")
    runs = [
        onnx_resume.export(tmp_path / "checkpoint.pt", graph=graph, loss="mse", plain_loop=True, fresh_optimizer=fresh)
        for fresh in (False, True)
    ]
    assert_only_warm_continues(*(in_runtime(run, live.data) for run in runs), live.loop.train(live.data))


class Conditional(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def forward(self, h):
        return torch.cond(h[0, 0] > 0, lambda x: self.layer(x) * x[0, 0].sqrt(), lambda x: x.tanh(), (h,))


def test_torch_cond():
    Live(around(Conditional)).assert_continues()
