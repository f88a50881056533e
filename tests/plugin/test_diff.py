"""`diff`, between runs and checkpoints."""

import json

import numpy as np
import onnx_resume
import pytest
import safetensors.torch
import torch
from scenarios import BATCH, SCENARIOS
from support.command import initializers, run, train
from support.torch_runs import Setup, Stopped, mlp
from torch import nn
from torch.optim import lr_scheduler


def differences(*arguments):
    done = run("diff", *arguments, "--json", status=None)
    found = {each.pop("subject"): each for each in json.loads(done.stdout or "[]")}
    assert done.returncode == bool(found), done.stderr
    return found


FORMATS = [
    (each.frameworks[0], name) for name, each in SCENARIOS.items() if name.startswith("format_") and not each.args
]


@pytest.mark.parametrize(("framework", "scenario"), [*FORMATS, ("keras3", "dropout_mlp"), ("legacy", "adam")])
def test_a_keras_checkpoint_is_the_same_as_its_run(record, tmp_path, framework, scenario):
    recording = record(framework, scenario)
    done = run("diff", recording.checkpoint, recording.export(tmp_path / "run.onnx"), *recording.args)
    assert done.stdout == done.stderr == ""


@pytest.mark.parametrize("scenario", ["adam", "dropout_mlp", "batch_norm", "rnn", "dynamic_scale"])
def test_a_run_is_the_same_as_what_keras_gets_back(record, tmp_path, scenario):
    path = record("keras3", scenario).export(tmp_path / "run.onnx")
    run("import", path, "--to", "keras", "-o", tmp_path / "back.keras")
    assert not differences(path, tmp_path / "back.keras")


def test_a_pytorch_checkpoint_its_run_and_what_comes_back_are_the_same(tmp_path):
    def model():
        return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 3))

    stopped = Stopped(
        Setup(model=model, scheduler=lambda each: lr_scheduler.OneCycleLR(each, 0.1, 30), scaler={}), tmp_path
    )
    run("import", stopped.export(), "--to", "torch", "-o", tmp_path / "back.pt")
    assert not differences(stopped.checkpoint, tmp_path / "run.onnx")
    assert not differences(tmp_path / "run.onnx", stopped.checkpoint, *stopped.arguments()[2:])
    assert not differences(stopped.checkpoint, tmp_path / "back.pt")
    later = train(tmp_path / "run.onnx", stopped.data, BATCH)[2]
    run("import", later, "--to", "torch", "-o", tmp_path / "back.pt")
    assert not differences(later, tmp_path / "back.pt")


def test_the_gap_of_each_weight_and_slot(record, tmp_path):
    recording = record("keras3", "adam")
    path = recording.export(tmp_path / "run.onnx")
    later = train(path, recording.data, BATCH, "--steps", 2)[2]
    found, before, after = differences(recording.checkpoint, later), initializers(path), initializers(later)
    assert found.pop("step") == found.pop("optimizer: count") == {"a": "7", "b": "9"} and len(found) == 18
    for name, figures in found.items():
        gap, scale = np.abs(np.float64(before[name]) - after[name]), np.abs([before[name], after[name]]).max()
        expected = {"elements": gap.size, "unequal": (gap > 0).sum(), "largest_gap": gap.max()}
        assert figures == pytest.approx(expected | {"relative_gap": gap.max() / scale})
    assert "step: 7 | 9\n" in run("diff", path, later, status=1).stdout
    least = min(figures["relative_gap"] for figures in found.values())
    assert len(differences(path, later, "--tolerance", 1.001 * least)) == 2 + 17


def test_one_bit_in_a_large_transposed_tensor(tmp_path):
    weight = torch.randn(3100, 3000)
    torch.save({"weight": weight}, tmp_path / "a.pt")
    torch.save({"weight": weight.t().contiguous().t()}, tmp_path / "b.pt")
    assert not differences(tmp_path / "a.pt", tmp_path / "b.pt")
    weight.view(torch.int32)[-1, -2] ^= 1
    safetensors.torch.save_file({"weight": weight}, tmp_path / "c.safetensors")
    assert differences(tmp_path / "c.safetensors", tmp_path / "b.pt")["weight"]["unequal"] == 1


def adam(model, **settings):
    return torch.optim.Adam(model.parameters(), **{"lr": 0.02} | settings)


def decaying(optimizer, **settings):
    return {
        "optimizer": optimizer,
        "scheduler": lr_scheduler.MultiStepLR(optimizer, **{"milestones": [5, 9]} | settings),
    }


CHANGES = {
    "optimizer: rate": (lambda model: decaying(adam(model, lr=0.03)), "0.02", "0.03"),
    "optimizer: rule adam beta2": (lambda model: decaying(adam(model, betas=(0.9, 0.99))), "0.999", "0.99"),
    "optimizer: weight decay": (lambda model: decaying(adam(model, weight_decay=0.1)), "none", "coupled 0.1"),
    "optimizer: direction": (lambda model: decaying(adam(model, maximize=True)), "minimize", "maximize"),
    "optimizer: rate schedule stairs boundaries[1]": (
        lambda model: decaying(adam(model), milestones=[5, 10]),
        "8",
        "9",
    ),
    "0.weight/v_max": (lambda model: decaying(adam(model, amsgrad=True)), "none", "float32[4, 4]"),
    "optimizer: with": (lambda model: decaying(adam(model)) | {"clip_global_norm": 2}, "none", "clip_global_norm("),
    "optimizer: rule": (lambda model: decaying(torch.optim.SGD(model.parameters(), 0.02)), "adam(", "sgd"),
    "0.bias": (lambda model: decaying(adam(model)) | {"freeze": ["0.bias"]}, "trained", "not trained"),
    "loss on a made-up batch": (lambda model: decaying(adam(model)) | {"loss": "mae"}, "", ""),
}


def test_each_kind_of_setting(tmp_path):
    model, example = mlp(), (torch.ones(2, 4), torch.ones(2, 3))
    onnx_resume.export(model, tmp_path / "a.onnx", loss="mse", example=example, **decaying(adam(model)))
    for subject, (options, a, b) in CHANGES.items():
        onnx_resume.export(model, tmp_path / "b.onnx", **{"loss": "mse", "example": example} | options(model))
        found = differences(tmp_path / "a.onnx", tmp_path / "b.onnx")[subject]
        assert found["a"].startswith(a) and found["b"].startswith(b) and found["a"] != found["b"]


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.cells, self.head = kind(3, 4, batch_first=True), nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.cells(x)[0][:, -1])


OWN_MODULES = {
    "conv": lambda: nn.Sequential(nn.Conv2d(2, 3, 3), nn.Flatten(), nn.Linear(18, 2)),
    "gru": lambda: Recurrent(nn.GRU),
    "lstm": lambda: Recurrent(nn.LSTM),
}


@pytest.mark.parametrize("name", OWN_MODULES)
def test_weights_are_compared_across_layouts(recorder, tmp_path, name):
    recorder.call("keras3", "keras_loops.save_small", kind=name, path=tmp_path / "a.keras")
    weights = onnx_resume.export(tmp_path / "a.keras").to_torch(OWN_MODULES[name]()).model.state_dict()
    torch.save(weights, tmp_path / "b.pt")
    assert differences(tmp_path / "a.keras", tmp_path / "b.pt") == {"optimizer": {"a": "momentum", "b": "none"}}
    next(iter(weights.values())).view(-1)[1] += 1
    torch.save(weights, tmp_path / "b.pt")
    found = differences(tmp_path / "b.pt", tmp_path / "a.keras")
    assert found.pop("optimizer") == {"a": "none", "b": "momentum"}
    assert [(subject.split()[0], each["unequal"]) for subject, each in found.items()] == [(next(iter(weights)), 1)]


def test_slots_are_compared_across_layouts(recorder, tmp_path):
    recorder.call("keras3", "keras_loops.save_small", kind="conv", path=tmp_path / "a.keras")
    resumed = onnx_resume.export(tmp_path / "a.keras").to_torch(OWN_MODULES["conv"]())
    for state in resumed.optimizer.state.values():
        state["momentum_buffer"] *= -resumed.optimizer.param_groups[0]["lr"]  # Keras has the rate in it.
    torch.save(
        {"model": resumed.model.state_dict(), "optimizer": resumed.optimizer.state_dict(), "step": 3}, tmp_path / "b.pt"
    )
    found = differences(tmp_path / "a.keras", tmp_path / "b.pt", "--tolerance", 1e-6)
    assert found == {"optimizer: rule momentum rate_in_buffer": {"a": "true", "b": "false"}}


def test_weights_that_only_one_has(tmp_path):
    torch.save({"a.weight": torch.ones(2), "b.weight": torch.ones(3)}, tmp_path / "a.pt")
    torch.save({"a.weight": torch.ones(2).double(), "c.weight": torch.ones(4)}, tmp_path / "b.pt")
    assert run("diff", tmp_path / "a.pt", tmp_path / "b.pt", status=1).stdout.splitlines()[1:] == [
        "a.weight: float32[2] | float64[2]",
        "b.weight: float32[3] | none",
        "c.weight: none | float32[4]",
    ]


def test_trouble_is_status_2(tmp_path):
    stopped = Stopped(Setup(scheduler=lambda each: lr_scheduler.LambdaLR(each, lambda step: 0.9**step)), tmp_path)
    assert "--schedule" in run("diff", stopped.checkpoint, stopped.checkpoint, status=2).stderr
    run("diff", stopped.checkpoint, stopped.checkpoint, "--schedule", "hold")
    path = stopped.export("--schedule", "hold")
    bias = initializers(path)["0.bias"].tobytes()
    (tmp_path / "damaged.onnx").write_bytes(path.read_bytes().replace(bias, bias[::-1]))
    assert "checksum is wrong for 0.bias" in run("diff", path, tmp_path / "damaged.onnx", status=2).stderr
    assert "No such file" in run("diff", path, tmp_path / "absent", status=2).stderr
    run("diff", path, status=2)
