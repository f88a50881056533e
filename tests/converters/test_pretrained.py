"""Real pretrained models, fine-tuned in PyTorch for three steps and continued for ten. They are downloaded."""

import subprocess
import sys

import numpy as np
import onnx_resume
import pytest
import torch
import transformers
from scenarios.torch_setups import Logits
from sklearn.datasets import load_sample_images
from support.command import ROOT, batches, run, train
from support.torch_runs import cross_entropy, export_graph

BEFORE, AFTER, ROWS, TOKENS = 3, 10, 4, 32


def text(name):
    """One that never changes. Where a ReLU's input lands within rounding of 0, PyTorch leaves its own float64 curve."""
    tokens = transformers.AutoTokenizer.from_pretrained(name)((ROOT / "LICENSE").read_text())["input_ids"]
    return torch.tensor(tokens * 2)[: (BEFORE + AFTER) * ROWS * (TOKENS + 1)].view(-1, TOKENS + 1)


def language_model(name):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    return model, text(name)[:, :-1], text(name)[:, 1:], torch.optim.AdamW(model.parameters(), 5e-5)


def text_classifier(name):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        name, dropout=0, attention_dropout=0, seq_classif_dropout=0
    )
    return model, text(name), text(name)[:, 0] % 2, torch.optim.AdamW(model.parameters(), 5e-5)


def image_classifier(name):
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    photos = torch.tensor(np.array(load_sample_images().images)).permute(0, 3, 1, 2) / 64 - 2
    labels, corners = torch.randint(2, ((BEFORE + AFTER) * ROWS,)), torch.randint(200, ((BEFORE + AFTER) * ROWS, 2))
    crops = torch.stack(
        [
            photos[label, :, top : top + 128, left : left + 128]
            for label, (top, left) in zip(labels, corners, strict=True)
        ]
    )
    return model, crops, labels, torch.optim.SGD(model.parameters(), 1e-6, momentum=0.9, weight_decay=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "prepare"),
    [
        ("distilbert/distilgpt2", language_model),
        ("distilbert/distilbert-base-uncased", text_classifier),
        ("microsoft/resnet-50", image_classifier),
    ],
)
def test_continues_the_curve(tmp_path, name, prepare):
    torch.manual_seed(0)
    model, x, y, optimizer = prepare(name)
    wrapped = Logits(model).train()
    # ResNet-50 amplifies rounding: with batch statistics at 1e-4, PyTorch's float32 is 2e-2 off its own float64.
    norms = [layer.eval() for layer in model.modules() if isinstance(layer, torch.nn.BatchNorm2d)]
    scheduler = transformers.get_scheduler("linear", optimizer, 2, 40)

    def step(batch):
        optimizer.zero_grad()
        loss = cross_entropy(wrapped(batch["x"]), batch["y"])
        loss.backward()
        optimizer.step()
        scheduler.step()
        return loss.item()

    for batch in batches({"x": x[: BEFORE * ROWS], "y": y[: BEFORE * ROWS]}, ROWS):
        step(batch)
    torch.save(
        {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "scheduler": scheduler.state_dict()},
        tmp_path / "checkpoint.pt",
    )
    export_graph(wrapped, x[:2], tmp_path / "graph.onnx", axes=(0, 1) if x.ndim == 2 else (0,))
    data = {"x": x[BEFORE * ROWS :], "y": y[BEFORE * ROWS :]}
    expected = np.array([step(batch) for batch in batches(data, ROWS)])

    gaps = []
    for flags in ((), ("--fresh-optimizer",)):
        arguments = (
            "--graph",
            tmp_path / "graph.onnx",
            "--loss",
            "cross_entropy",
            "--schedule",
            "linear:warmup=2,total=40",
            *(("--freeze", "*running_mean") if norms else ()),
        )
        run("export", tmp_path / "checkpoint.pt", *arguments, *flags, "--force", "-o", tmp_path / "run.onnx")
        gaps.append(
            np.abs(train(tmp_path / "run.onnx", data, ROWS, output=tmp_path / "run.onnx")[0] / expected - 1).max()
        )
    print(f"{name}: largest relative gap {gaps[0]:.1e}, and {gaps[1]:.1e} with a fresh optimizer")
    assert gaps[0] < 3e-4 and gaps[1] > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "prepare"), [("distilbert/distilgpt2", language_model), ("microsoft/resnet-50", image_classifier)]
)
def test_the_proof_raises_no_false_alarm(name, prepare):
    """With dropout and with batch statistics, which amplify rounding."""
    torch.manual_seed(0)
    model, x, y, optimizer = prepare(name)
    wrapped, example = Logits(model).train(), (x[:ROWS], y[:ROWS])
    for layer in (layer for layer in model.modules() if isinstance(layer, torch.nn.Dropout)):
        layer.p = 0.1
    cross_entropy(wrapped(example[0]), example[1]).backward()
    optimizer.step()
    options = {"optimizer": optimizer, "loss": cross_entropy, "example": example}
    exported = onnx_resume.export(wrapped, **options)
    assert "each gradient" in exported.proved[0] and not any("is fixed" in each for each in exported.proved)

    # The allowance for rounding must not hide a fault of 30% at the far end, which the capture does not see.
    next(wrapped.parameters()).register_hook(lambda gradient: None if torch.compiler.is_exporting() else 1.3 * gradient)
    with pytest.raises(onnx_resume.Error, match="differs by"):
        onnx_resume.export(wrapped, **options)


@pytest.mark.slow
def test_lora_goes_from_the_trainer_through_train_and_back():
    done = subprocess.run([sys.executable, ROOT / "samples/lora/demo.py"], capture_output=True, text=True)
    print(done.stdout)
    assert done.returncode == 0 and "largest relative gap" in done.stdout, done.stderr[-3000:]


@pytest.mark.slow
def test_bfloat16_weights_stay_within_their_rounding():
    def losses_of(model, optimizer, data):
        losses = []
        for batch in data:
            optimizer.zero_grad()
            (loss := cross_entropy(model(batch["x"]).float(), batch["y"])).backward()
            optimizer.step()
            losses.append(loss.item())
        return np.array(losses)

    model, x, y, _ = language_model("distilbert/distilgpt2")
    model, data = Logits(model.bfloat16()).train(), batches({"x": x, "y": y}, ROWS)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-4)
    losses_of(model, optimizer, data[:BEFORE])
    options = {"optimizer": optimizer, "loss": "cross_entropy", "example": (x[:2], y[:2])}
    trainers = [onnx_resume.export(model, fresh_optimizer=fresh, **options).trainer() for fresh in (False, True)]
    expected = losses_of(model, optimizer, data[BEFORE:])
    gap, cold_gap = (np.abs(list(map(each.step, data[BEFORE:])) / expected - 1).max() for each in trainers)
    print(f"bfloat16: largest relative gap {gap:.1e}, and {cold_gap:.1e} with a fresh optimizer")
    assert gap < 2 * torch.finfo(torch.bfloat16).eps < cold_gap
