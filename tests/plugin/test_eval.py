"""`eval`, `train --validation-data` and `import --to onnx`, against the frameworks' own evaluation."""

import csv
import json

import numpy as np
import onnx
import onnx_resume
import onnxruntime
import pytest
import torch
import transformers
from scenarios import BATCH
from support.command import refusal, run, train
from support.live import Live
from support.plain_runs import chain
from support.runtimes import RUNTIMES
from support.small_models import SETUPS
from support.torch_runs import CLASSIFY, Setup, rows
from torch import nn
from torch.nn import functional as F


def evaluated(path, data, *args):
    np.savez(path.with_name("held_out.npz"), **data)
    return json.loads(run("eval", path, "--data", path.with_name("held_out.npz"), "--json", *args).stdout)


def normalized(*last):
    return lambda: nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 3), *last)


def bits(output):
    return torch.randint(2, output.shape).float()


def some_ignored(output):
    return torch.randint(3, output.shape[:-1]).where(torch.rand(len(output)) < 0.7, -100)


# The setup, and which predictions are right.
KINDS = {
    "classes": (Setup(model=normalized(), **CLASSIFY), lambda out, y: out.argmax(1) == y),
    "ignored and weighted classes": (
        Setup(
            model=normalized(),
            criterion=nn.CrossEntropyLoss(torch.tensor([1, 9.0, 0.1]), label_smoothing=0.1),
            targets=some_ignored,
        ),
        lambda out, y: (out.argmax(1) == y)[y >= 0],
    ),
    "log-probabilities": (
        Setup(model=normalized(nn.LogSoftmax(1)), criterion=F.nll_loss, targets=CLASSIFY["targets"]),
        lambda out, y: out.argmax(1) == y,
    ),
    "soft labels": (
        Setup(model=normalized(), criterion=F.cross_entropy, targets=lambda out: torch.randn_like(out).softmax(1)),
        lambda out, y: out.argmax(1) == y.argmax(1),
    ),
    "binary logits": (
        Setup(model=normalized(), criterion=F.binary_cross_entropy_with_logits, targets=bits),
        lambda out, y: (out > 0) == y,
    ),
    "binary": (
        Setup(model=normalized(nn.Sigmoid()), criterion=F.binary_cross_entropy, targets=bits),
        lambda out, y: (out > 0.5) == y,
    ),
    "images": (SETUPS["cnn"], lambda out, y: out.argmax(1) == y),
    "regression": (Setup(model=normalized()), None),
}


@pytest.mark.parametrize("kind", KINDS)
def test_it_is_pytorchs_in_eval_mode(tmp_path, kind):
    setup, is_right = KINDS[kind]
    live = Live(setup)
    live.export(tmp_path / "run.onnx", prove=False)
    x, y = (torch.tensor(live.data[name]) for name in "xy")
    output = live.model.eval()(x)
    expected = {"loss": setup.criterion(output, y).item()}
    expected |= {"accuracy": is_right(output, y).float().mean().item()} if is_right else {}
    found = evaluated(tmp_path / "run.onnx", live.data, "--batch-size", 1000)
    assert found == pytest.approx(expected | {"rows": len(x), "step": live.loop.steps}, rel=1e-5)
    assert setup.criterion(live.model.train()(x), y).item() != pytest.approx(found["loss"], rel=1e-4)
    if "weighted" not in kind:
        trainer = onnx_resume.load(tmp_path / "run.onnx").trainer()
        assert all(trainer.evaluate(live.data, size) == pytest.approx(expected, rel=1e-5) for size in (5, len(x) - 1))


def test_a_language_model_that_shifts_its_labels(tmp_path):
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=5, n_positions=8, n_embd=8, n_layer=1, n_head=2, use_cache=False, bos_token_id=0, eos_token_id=0
    )
    model, tokens = transformers.GPT2LMHeadModel(config), torch.randint(5, (12, 7))
    batch = {"input_ids": tokens, "labels": tokens.where(torch.arange(7) > 2, -100)}
    onnx_resume.export(
        model,
        tmp_path / "run.onnx",
        optimizer=torch.optim.SGD(model.parameters(), 0.1),
        example=batch,
        plain_loop=True,
        prove=False,
    )
    output = model.eval()(**batch)
    found = evaluated(tmp_path / "run.onnx", batch, "--batch-size", 5)
    assert found["loss"] == pytest.approx(output.loss.item(), rel=1e-5)
    assert found["accuracy"] == pytest.approx(
        (output.logits[:, 2:-1].argmax(-1) == tokens[:, 3:]).float().mean().item()
    )


@pytest.mark.parametrize(
    ("scenario", "metric"),
    [
        ("batch_norm", None),
        ("dropout_mlp", None),
        ("regularized", None),
        ("penalty_between_normalizations", None),
        ("loss_categorical", "categorical_accuracy"),
        ("loss_binary", "binary_accuracy"),
        ("loss_sparse_probabilities", "sparse_categorical_accuracy"),
    ],
)
def test_it_is_keras_evaluate(record, recorder, tmp_path, scenario, metric):
    recording = record("keras3", scenario)
    path = recording.export(tmp_path / "run.onnx")
    run("import", path, "--to", "keras", "-o", tmp_path / "model.keras")
    found = evaluated(path, recording.data, "--batch-size", BATCH)
    files = {"model": tmp_path / "model.keras", "data": tmp_path / "held_out.npz"}
    loss, *accuracy = recorder.call("keras3", "keras_loops.evaluate", **files, metric=metric)
    assert (found["loss"], found.get("accuracy")) == pytest.approx((loss, accuracy[0] if metric else None), rel=1e-5)


@pytest.fixture
def classifier(tmp_path):
    live = Live(KINDS["classes"][0])
    live.export(tmp_path / "run.onnx", prove=False)
    np.savez(tmp_path / "held_out.npz", **rows(live.data, 0, 2))
    return live


def test_validation_goes_into_the_log_and_changes_nothing(classifier, tmp_path):
    path, held_out, start = (
        tmp_path / "run.onnx",
        ("--validation-data", tmp_path / "held_out.npz"),
        classifier.loop.steps,
    )
    data, output = rows(classifier.data, 2, 6), tmp_path / "next.onnx"
    plain = train(path, data, BATCH, "--steps", 13)
    train(path, data, BATCH, "--steps", 2, output=output)
    train(output, data, BATCH, "--steps", 7, *held_out, output=output)
    at_nine = evaluated(output, rows(classifier.data, 0, 2))
    train(output, data, BATCH, "--steps", 1, output=output)
    losses, _, _ = train(output, data, BATCH, "--steps", 3, *held_out, "--validate-every", start + 11, output=output)
    assert losses == plain[0]
    run("diff", output, plain[2])
    header, *lines = csv.reader(output.with_suffix(".csv").read_text().splitlines())
    assert header == ["step", "loss", "learning_rate", "validation_loss", "validation_accuracy"]
    assert {len(line) for line in lines} == {5} and [int(line[0]) - start for line in lines if line[3]] == [
        4,
        8,
        9,
        11,
        13,
    ]
    assert list(map(float, lines[8][3:])) == pytest.approx([at_nine["loss"], at_nine["accuracy"]], rel=1e-5)


def test_bad_held_out_data_is_refused_before_any_step(classifier, tmp_path):
    np.savez(tmp_path / "data.npz", **classifier.data)
    np.savez(
        tmp_path / "bad.npz",
        x=classifier.data["x"],
        y=classifier.data["y"] + (np.arange(len(classifier.data["y"])) == 9) * 7,
    )
    options = ["--data", tmp_path / "data.npz", "--validation-data", tmp_path / "bad.npz", "--batch-size", 8]
    message = refusal("train", tmp_path / "run.onnx", *options, output=tmp_path / "next.onnx")
    assert "bad.npz: rows 8 to 15: the array 'y' holds a class outside 0 to 2" in message


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_the_lowered_evaluation(classifier, tmp_path, runtime):
    exported, data = onnx_resume.load(tmp_path / "run.onnx"), classifier.data
    exported.lower(tmp_path / "step.onnx", portable=runtime != "cpu", evaluation=True)
    given = exported.state() | data
    feed = {each.name: np.array(given[each.name]) for each in onnx.load(tmp_path / "step.eval.onnx").graph.input}
    results = RUNTIMES[runtime](tmp_path / "step.eval.onnx", feed)(feed)
    found = {"loss": results["loss"].item(), "accuracy": results["correct/y"].item() / results["counted/y"].item()}
    assert found == pytest.approx(exported.trainer().evaluate(data), rel=1e-5)


def test_the_inference_model_alone(classifier, tmp_path):
    run("import", tmp_path / "run.onnx", "--to", "onnx", "-o", served := tmp_path / "served.onnx")
    onnx.checker.check_model(served, full_check=True)
    model = onnx.load(served)
    assert not model.training_info and not model.functions and [each.domain for each in model.opset_import] == [""]
    (output,) = onnxruntime.InferenceSession(served).run(None, {model.graph.input[0].name: classifier.data["x"]})
    np.testing.assert_allclose(output, classifier.model.eval()(torch.tensor(classifier.data["x"])).detach(), atol=1e-5)


def test_the_inference_model_is_a_third_and_replaces_only_its_kind(tmp_path):
    path, served = chain(tmp_path, width=400), tmp_path / "served.onnx"
    for _ in range(2):
        run("import", path, "--to", "onnx", "-o", served)
    assert served.stat().st_size / path.stat().st_size == pytest.approx(1 / 3, rel=0.02)
    assert "would replace an ONNX model" in refusal("import", path, "--to", "onnx", output=tmp_path / "model.onnx")
    assert "would replace an inference model" in refusal("lower", path, output=served)


def test_an_evaluation_never_stays_beside_another_step(classifier, tmp_path):
    run("lower", tmp_path / "run.onnx", "--eval", "-o", tmp_path / "step.onnx")
    assert (tmp_path / "step.eval.onnx").exists()
    (other := tmp_path / "other").mkdir()
    run("lower", chain(other), "-o", tmp_path / "step.onnx")
    assert not (tmp_path / "step.eval.onnx").exists()


def test_a_loss_that_needs_the_batchs_statistics_is_refused():
    """The inference function leaves out a normalized branch that the loss reads."""
    import optax

    x = np.float32(np.random.default_rng(0).normal(size=(6, 4)))
    params, tx = {"main": np.ones(4, "float32"), "side": np.ones(4, "float32")}, optax.sgd(0.1)

    def objective(params, running, x):
        side = x * params["side"]
        loss = ((x * params["main"]) ** 2).mean() + ((side - side.mean(0)) ** 2).mean()
        return loss, {"mean": 0.9 * running["mean"] + 0.1 * side.mean(0)}

    options = {"optimizer": tx, "state": tx.init(params), "model_state": {"mean": np.zeros(4, "float32")}}
    run = onnx_resume.export(
        params, objective=objective, example=(x,), apply=lambda params, running, x: x * params["main"], **options
    )
    with pytest.raises(onnx_resume.Error, match=r"mean.*cannot be evaluated"):
        run.trainer().evaluate({run.inputs[0]: x})
