"""A graph that is traced once for many saves."""

import onnx_resume
import onnx_resume.torch
import pytest
import torch
from support.torch_runs import Loop, Setup, make_data, rows
from torch import nn


class Counted(nn.Sequential):
    calls = 0

    def __init__(self):
        super().__init__(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Linear(4, 3))

    def forward(self, x):
        Counted.calls += 1
        return super().forward(x)


CHANGES = {
    "nothing": lambda model, loss: None,
    "a rate of dropout": lambda model, loss: setattr(model[2], "p", 0.4),
    "a mode": lambda model, loss: model[1].eval(),
    "a layer": lambda model, loss: model.append(nn.Tanh()),
    "the loss": lambda model, loss: setattr(loss, "delta", 0.1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_later_save_is_that_of_a_new_trace(change):
    loop, loss = Loop(Setup(model=Counted)), nn.HuberLoss()
    data = make_data(loop.setup, loop.model)
    example = [torch.tensor(array[:2]) for array in data.values()]
    graph = onnx_resume.torch.trace(loop.model, example=example, loss=loss)
    onnx_resume.export(loop.model, optimizer=loop.optimizer, graph=graph)
    loop.train(rows(data, 0, 3))
    CHANGES[change](loop.model, loss)
    calls = Counted.calls
    reused = onnx_resume.export(loop.model, optimizer=loop.optimizer, graph=graph)
    assert (Counted.calls == calls) == (change == "nothing")
    anew = onnx_resume.export(loop.model, optimizer=loop.optimizer, example=example, loss=loss)
    assert reused.step == 3 and reused.to_bytes() == anew.to_bytes()


def test_a_trace_belongs_to_its_module_and_its_loss():
    loop = Loop(Setup())
    graph = onnx_resume.torch.trace(loop.model, example=(torch.ones(2, 4), torch.ones(2, 3)), loss="mse")
    with pytest.raises(onnx_resume.Error, match="its own example, loss"):
        onnx_resume.export(loop.model, optimizer=loop.optimizer, graph=graph, loss="mae")
    with pytest.raises(onnx_resume.Error, match="another module"):
        onnx_resume.export(nn.Sequential(*loop.model), optimizer=loop.optimizer, graph=graph)
