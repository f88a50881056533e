"""A run goes into a model whose weights lie otherwise: packed, split, transposed, or under other names."""

import json

import numpy as np
import onnx
import onnx_resume
import pytest
import torch
from support.command import run
from support.resuming import assert_only_warm_continues
from torch import nn
from transformers.pytorch_utils import Conv1D


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("source", "target", "rule", "memory", "optimizer"),
    [
        ("torch", "nnx", "adam", 8, None),
        ("keras", "torch", "adam", 8, "Adam"),
        # These depend on what is one weight, so only the run's own update is exact.
        ("keras", "torch", "clipnorm", 8, "ExactOptimizer"),
        ("torch", "keras", "adafactor", 8, "ExactOptimizer"),
        slow("keras", "torch", "groups", 8, "ExactOptimizer"),
        slow("linen", "torch", "lamb", 8, "ExactOptimizer"),
        slow("nnx", "torch", "adam", 8, "Adam"),
        slow("torch", "keras", "nadam", 8, "ExactOptimizer"),
        slow("torch", "linen", "adafactor", 8, None),
        slow("keras", "nnx", "adam", 8, None),
        slow("keras", "equinox", "adam", 8, None),
        slow("equinox", "torch", "adam", 8, "Adam"),
        # PyTorch then has three matrices, and still one bias.
        slow("torch", "linen", "adam", 6, None),
        slow("keras", "torch", "adam", 6, "Adam"),
    ],
)
def test_attention_goes_there_and_back(recorder, source, target, rule, memory, optimizer):
    reply = recorder.call("jax", "layouts.move", source=source, target=target, rule=rule, memory=memory)
    assert_only_warm_continues(reply["losses"], reply["cold"], reply["expected"])
    assert reply["optimizer"] == optimizer


def test_what_cannot_be_exact_is_refused(recorder):
    found = recorder.call("jax", "layouts.refusals")
    assert "and not attention/query/kernel, and the model has both in attention.in_proj" in found["frozen in the run"]
    assert "attention.in_proj_bias, which is frozen in the model" in found["frozen in the model"]
    assert "both as they are and transposed" in found["either way"]


def test_diff_looks_into_packed_weights(recorder, tmp_path):
    def subjects():
        replies = (run("diff", *paths, "--json", status=None).stdout for paths in (files, files[::-1]))
        return [[each["subject"] for each in json.loads(reply)] for reply in replies]

    recorder.call("jax", "layouts.save_twins", folder=tmp_path)
    files = tmp_path / "keras.onnx", tmp_path / "torch.pt"
    assert subjects() == [[], []]
    saved = torch.load(files[1])
    saved["model"]["attention.in_proj_weight"][-1, 0] += 1
    saved["optimizer"]["state"][2]["square_avg"][0] += 1
    torch.save(saved, files[1])
    for weight, slot in subjects():
        assert "attention.in_proj_weight" in weight and "attention.in_proj_bias/" in slot


def losses(module, optimizer, data):
    found = []
    for x, y in data:
        optimizer.zero_grad()
        found.append(nn.functional.mse_loss(module(x), y))
        found[-1].backward()
        optimizer.step()
    return [each.item() for each in found]


def squares(layer):
    return nn.Sequential(layer(4, 4), nn.Tanh(), layer(4, 4))


@pytest.mark.parametrize(("source", "target"), [(Conv1D, nn.Linear), (nn.Linear, Conv1D), (Conv1D, Conv1D)])
def test_a_node_or_a_class_tells_how_a_square_matrix_lies(source, target):
    torch.manual_seed(0)
    module, data = squares(source), torch.randn(10, 2, 6, 4)
    optimizer = torch.optim.Adam(module.parameters(), 0.05)
    losses(module, optimizer, data[:4])
    options = {"optimizer": optimizer, "loss": "mse", "example": tuple(data[0]), "prove": False}
    moved = [
        onnx_resume.export(module, fresh_optimizer=fresh, **options).to_torch(squares(target))
        for fresh in (False, True)
    ]
    curves = [losses(each.model, each.optimizer, data[4:]) for each in moved]
    assert_only_warm_continues(*curves, losses(module, optimizer, data[4:]))


def test_a_plain_graph_says_what_its_axes_mean(tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        net (float[batch, 4] x) => (float[batch, 4] output) {
          a = MatMul(x, first)  b = Tanh(a)  output = Gemm<transB=1>(b, second)
        }""")
    first, second = np.float32(np.random.default_rng(0).normal(size=(2, 4, 4)))
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, (first, second), ("first", "second")))
    onnx.save(model, tmp_path / "model.onnx")
    run("export", tmp_path / "model.onnx", "--optimizer", "adam", "--loss", "mse", "-o", tmp_path / "run.onnx")
    module = onnx_resume.load(tmp_path / "run.onnx").to_torch(squares(lambda *sizes: nn.Linear(*sizes, False))).model
    np.testing.assert_array_equal(torch.stack(list(module.parameters())).detach(), [first.T, second])
