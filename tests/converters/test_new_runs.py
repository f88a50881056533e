"""A run that starts on a bare ONNX model follows the curve that PyTorch has from the same start."""

import json
from dataclasses import replace

import numpy as np
import onnx
import onnx.parser
import pytest
import torch
import transformers
from scenarios import BATCH
from scenarios.torch_setups import SETUPS, Lambda, by_decay, using
from support.command import CURVE, initializers, inspect, lowered_loop, refusal, run, train
from support.torch_runs import DYNAMO_DEFAULTS, RECIPE, Loop, Setup, export_graph, make_data, mlp, rows
from torch import optim

ADAM = "adam:lr=0.02,eps=1e-3"
STARTS = {
    "defaults": (Setup(optimizer=using(optim.AdamW)), ["adamw"]),
    "frozen": (SETUPS["frozen"], [ADAM, "--freeze", "2.*"]),
    "batch_norm": (SETUPS["batch_norm_eval_export"], [ADAM]),
    "tied": (SETUPS["tied_split"], [ADAM]),
    "equal_clones": (SETUPS["encoder_script"], [ADAM]),
    "constants": (SETUPS["llama_dynamo"], [ADAM]),
    "transposed": (replace(SETUPS["transposed"], optimizer=Setup.optimizer, exporter=DYNAMO_DEFAULTS), [ADAM]),
    "scheduled": (
        Setup(
            optimizer=by_decay,
            clip=0.3,
            scheduler=lambda o: (o.param_groups[1].update(lr=0.02), transformers.get_scheduler("cosine", o, 3, 12))[1],
        ),
        [
            "AdamW:lr=0.02,weight_decay=0.3,eps=1e-3,betas=(0.9,0.999)",
            "--no-decay",
            "*bias",
            "--schedule",
            "cosine:warmup=3,total=12",
            "--clip-global-norm",
            0.3,
        ],
    ),
    "keras_config": (
        Setup(optimizer=using(optim.Adadelta, 1.0, rho=0.8, eps=1e-4)),
        [{"class_name": "Adadelta", "config": {"learning_rate": 1.0, "rho": 0.8, "epsilon": 1e-4}}],
    ),
}


@pytest.mark.parametrize("name", STARTS)
def test_follows_pytorch(tmp_path, name):
    setup, (optimizer, *args) = STARTS[name]
    loop = Loop(setup)
    data = make_data(setup, loop.model, 10)
    graph = export_graph(
        loop.model, torch.as_tensor(data["x"][:2]), tmp_path / "model.onnx", setup.exporter, setup.axes
    )
    if isinstance(optimizer, dict):
        (tmp_path / "optimizer.json").write_text(json.dumps(optimizer))
        optimizer = tmp_path / "optimizer.json"
    run("export", graph, "--optimizer", optimizer, "--loss", setup.loss, *args, "-o", tmp_path / "run.onnx")
    expected = loop.train(data)
    np.testing.assert_allclose(train(tmp_path / "run.onnx", data, BATCH)[0], expected, **CURVE)
    # Starting again half way is the cold control.
    assert not np.allclose(train(tmp_path / "run.onnx", rows(data, 5), BATCH)[0], expected[5:], **CURVE)


def test_the_loss_may_be_an_output(tmp_path):
    class WithLoss(torch.nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, x, labels):
            return self.model(x), torch.nn.functional.cross_entropy(self.model(x), labels)

    setup = Setup(criterion=torch.nn.functional.cross_entropy, targets=lambda p: torch.randint(3, p.shape[:1]))
    loop = Loop(setup)
    data = make_data(setup, loop.model, 10)
    example = tuple(torch.as_tensor(data[name][:2]) for name in "xy")
    torch.onnx.export(
        WithLoss(loop.model),
        example,
        tmp_path / "model.onnx",
        input_names=["x", "y"],
        output_names=["logits", "loss"],
        dynamic_axes={"x": {0: "n"}, "y": {0: "n"}},
        **RECIPE,
    )
    run("export", tmp_path / "model.onnx", "--optimizer", ADAM, "--loss", "loss", "-o", tmp_path / "run.onnx")
    np.testing.assert_allclose(lowered_loop(tmp_path / "run.onnx", data, BATCH)[0], loop.train(data), **CURVE)


def test_each_output_may_have_its_own_loss(tmp_path):
    model = Lambda(lambda m, x: (m.a(x), m.b(x)), a=mlp(), b=mlp())
    torch.onnx.export(
        model,
        (torch.ones(2, 4),),
        tmp_path / "model.onnx",
        input_names=["x"],
        output_names=["p", "q"],
        dynamic_axes={"x": {0: "n"}},
        **RECIPE,
    )
    (tmp_path / "loss.json").write_text(
        json.dumps({"loss": {"p": "mse", "q": "mae"}, "loss_weights": {"p": 1, "q": 3}})
    )
    run(
        "export",
        tmp_path / "model.onnx",
        "--optimizer",
        "sgd",
        "--loss",
        tmp_path / "loss.json",
        "-o",
        tmp_path / "run.onnx",
    )
    x, zeros = torch.randn(BATCH, 4), np.zeros((BATCH, 3))
    p, q = model(x)
    assert train(tmp_path / "run.onnx", {"x": x, "y_p": zeros, "y_q": zeros}, BATCH)[0] == pytest.approx(
        [(p.square().mean() + 3 * q.abs().mean()).item()]
    )


@pytest.fixture
def by_hand(tmp_path):
    text = """<ir_version: 7, opset_import: ["": 12]> g (float[n, 2] x) => (float[n, 1] y)
        <float[2, 1] w = {1, 2}, float scale = {2}> { h = MatMul (x, w) y = Mul (h, scale) }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def test_a_scalar_is_a_constant_unless_it_is_named(by_hand, tmp_path):
    data = {"x": np.ones((1, 2)), "y": np.zeros((1, 1))}
    for flags, scale in (((), 2), (("--train", "scale"), 2 - 0.01 * 36)):
        run(
            "export",
            by_hand,
            "--optimizer",
            "sgd:lr=0.01",
            "--loss",
            "mean_squared_error",
            *flags,
            "-o",
            tmp_path / "run.onnx",
        )
        losses, _, trained = train(tmp_path / "run.onnx", data, 1)
        assert losses == [36]
        np.testing.assert_allclose(initializers(trained)["w"], [[1 - 0.24], [2 - 0.24]], rtol=1e-6)
        assert initializers(trained).get("scale", 2) == pytest.approx(scale)


def test_rules_that_torch_lacks_come_from_keras(by_hand, tmp_path):
    run("export", by_hand, "--optimizer", "lion:learning_rate=0.5", "--loss", "mse", "-o", tmp_path / "run.onnx")
    group = inspect(tmp_path / "run.onnx")["optimizers"][0]["groups"][0]
    assert (group["rule"]["kind"], group["learning_rate"]["base"]) == ("lion", 0.5)
    assert "Python package" in refusal("import", tmp_path / "run.onnx", "--to", "torch", output=tmp_path / "none.pt")


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (("--loss", "mse"), "--optimizer"),
        (("--optimizer", "adamw"), "--loss"),
        (("--optimizer", "adamw:learning_rate=1", "--loss", "mse"), "'learning_rate'"),
        (("--optimizer", "adamw:0.1", "--loss", "mse"), "key=value"),
        (("--optimizer", "adamw", "--loss", "mse", "--freeze", "*"), "no weight is left"),
        (("--optimizer", "adamw", "--loss", "mse", "--schedule", "linear"), "'total' is missing"),
    ],
)
def test_refusals(by_hand, tmp_path, args, words):
    assert words in refusal("export", by_hand, *args, output=tmp_path / "none.onnx")


def test_freeze_finds_a_matrix_that_the_exporter_has_renamed(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Tanh(), torch.nn.Linear(5, 3))
    path = export_graph(model, torch.ones(2, 6, 4), tmp_path / "model.onnx", {"dynamo": False})
    run("export", path, "--optimizer", "adam", "--loss", "mse", "--freeze", "0.*", "-o", tmp_path / "run.onnx")
    trained = [each for each in inspect(tmp_path / "run.onnx")["parameters"] if each["slots"]]
    assert sorted(each["shape"] for each in trained) == [[3], [5, 3]]
