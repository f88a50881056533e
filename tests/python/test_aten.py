"""Each operator against PyTorch's value and gradient. The export's proof compares those in ONNX Runtime."""

import onnx_resume
import pytest
import torch
from onnx_resume._backends.torch import flattened
from support.aten_cases import CASES, Case, halves, total_of

RANDOM = ("random", "sequences")


def values_and_gradient(module, x):
    outputs = flattened(module(x))
    return [each.float() for each in outputs], torch.autograd.grad(total_of(outputs), list(module.parameters()))


@pytest.mark.parametrize(("family", "index"), [(family, at) for family in CASES for at in range(len(CASES[family]))])
def test_operators(family, index):
    module = Case(CASES[family][index])
    options = {"optimizer": torch.optim.SGD(module.parameters(), 0.1), "loss": total_of, "plain_loop": True}
    run = onnx_resume.export(module, example=[(halves(4),), (halves(7),)], **options)
    assert run.description["shapes"]["x"][0] < 0
    if family not in RANDOM:
        ours, theirs = (values_and_gradient(each, halves(3)) for each in (run.to_torch().model, module))
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-3)
        served = [torch.tensor(each).float() for each in run.predict(halves(3))]
        torch.testing.assert_close(served, theirs[0], rtol=1e-4, atol=1e-3)
