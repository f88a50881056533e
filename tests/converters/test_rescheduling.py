"""`export run.onnx` with another learning rate or schedule, against the same change in the real loop."""

import numpy as np
import onnx_resume
import pytest
import torch
import transformers
from scenarios import BATCH, STEPS_BEFORE
from support.command import CURVE, inspect, refusal, run, train
from support.live import Live
from support.resuming import in_runtime, in_torch
from support.small_models import DROPPING
from support.torch_runs import Loop, Setup, rows
from torch.optim import lr_scheduler


def two_groups(model):
    groups = [{"params": model[0].parameters()}, {"params": model[2:].parameters(), "lr": 0.005}]
    return torch.optim.Adam(groups, 0.02, eps=1e-3)


def decaying(optimizer):
    return lr_scheduler.ExponentialLR(optimizer, 0.9)


def set_rates(loop, first):
    factor = first / loop.optimizer.param_groups[0]["lr"]
    for group in loop.optimizer.param_groups:
        group["lr"] *= factor


def hold(loop, first=None):
    loop.scheduler = None
    set_rates(loop, first or loop.optimizer.param_groups[0]["lr"])


def replace(loop, peak, make):
    set_rates(loop, peak)
    for group in loop.optimizer.param_groups:
        group.pop("initial_lr", None)
    loop.scheduler = make(loop.optimizer)
    for _ in range(STEPS_BEFORE):
        loop.scheduler.step()


def linear(optimizer):
    return transformers.get_linear_schedule_with_warmup(optimizer, 2, 30)


CHANGES = {
    "a constant": (None, ["--learning-rate", "3e-3"], lambda loop: set_rates(loop, 3e-3)),
    "under a schedule": (decaying, ["--learning-rate", "3e-3"], lambda loop: set_rates(loop, 3e-3)),
    "hold": (decaying, ["--schedule", "hold"], hold),
    "hold another": (decaying, ["--schedule", "hold", "--learning-rate", "0.05"], lambda loop: hold(loop, 0.05)),
    "the same peak": (decaying, ["--schedule", "linear:warmup=2,total=30"], lambda loop: replace(loop, 0.02, linear)),
    "a class of torch's": (
        None,
        ["--schedule", "StepLR:step_size=4,gamma=0.5", "--learning-rate", "0.1"],
        lambda loop: replace(loop, 0.1, lambda each: lr_scheduler.StepLR(each, 4, 0.5)),
    ),
}


@pytest.mark.filterwarnings("ignore:Detected call")
@pytest.mark.parametrize("name", CHANGES)
def test_it_follows_the_changed_loop(tmp_path, name):
    scheduler, options, change = CHANGES[name]
    live, path, changed = (
        Live(Setup(optimizer=two_groups, scheduler=scheduler)),
        tmp_path / "run.onnx",
        tmp_path / "changed.onnx",
    )
    live.export(path, prove=False)
    run("export", path, *options, "-o", changed)
    change(live.loop)
    expected = live.loop.train(live.data)
    np.testing.assert_allclose(train(changed, live.data, BATCH)[0], expected, **CURVE)
    assert not np.allclose(train(path, live.data, BATCH)[0], expected, **CURVE)
    opened = onnx_resume.load(changed)
    np.testing.assert_allclose(in_torch(opened, opened.to_torch(), live.data), expected, **CURVE)
    assert f"At step {STEPS_BEFORE} the learning rate was changed on purpose" in inspect(changed)["answers"][-1]

    # A stock checkpoint has the new rates, or none is written.
    if run("import", changed, "--to", "torch", "-o", tmp_path / "back.pt", status=None).returncode == 0:
        back, state = Loop(Setup(optimizer=two_groups)), torch.load(tmp_path / "back.pt")
        back.model.load_state_dict(state["model"])
        back.optimizer.load_state_dict(state["optimizer"])
        np.testing.assert_allclose(back.train(live.data), expected, **CURVE)
    else:
        assert not name.startswith(("hold", "a constant"))


def test_the_seed_and_the_place_in_the_data_stay(tmp_path):
    live, path = Live(DROPPING), tmp_path / "run.onnx"
    live.export(path, prove=False)
    expected = train(path, live.data, BATCH, "--seed", 7)[0]
    half = train(path, live.data, BATCH, "--seed", 7, "--steps", 3, output=tmp_path / "half.onnx")[2]
    run("export", half, "--learning-rate", 0.02, "-o", half)
    assert train(half, live.data, BATCH, "--steps", len(expected) - 3)[0] == expected[3:]


@pytest.mark.parametrize("scenario", ["adagrad_embedding", "cosine"])
def test_a_keras_run_and_its_way_back(record, tmp_path, scenario):
    recording = record("keras3", scenario)
    path = recording.export(tmp_path / "run.onnx")
    rate = train(path, recording.data, BATCH)[1][0]
    same = onnx_resume.export(path, learning_rate=rate)
    np.testing.assert_allclose(in_runtime(same, recording.data), recording.expected["losses"], **CURVE)
    onnx_resume.export(path, path, learning_rate=rate / 7)
    run("import", path, "--to", "keras", "-o", tmp_path / "back.keras")
    run("export", tmp_path / "back.keras", "-o", tmp_path / "again.onnx")
    assert train(tmp_path / "again.onnx", rows(recording.data, 0, 1), BATCH)[1] == pytest.approx([rate / 7], rel=1e-5)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ([], "add --learning-rate or --schedule"),
        (["--learning-rate", 0.1], "the schedule has come to 0"),
        (["--learning-rate", 0.1, "--freeze", "0.*"], "--freeze does not apply to a run file"),
        (["--schedule", "OneCycleLR:max_lr=0.1,total_steps=30"], "read only from a checkpoint"),
        (["--schedule", "wavy"], "the schedule 'wavy' is not one of"),
    ],
)
def test_refusals(tmp_path, options, cause):
    Live(Setup(scheduler=lambda each: transformers.get_linear_schedule_with_warmup(each, 0, 3))).export(
        tmp_path / "run.onnx", prove=False
    )
    assert cause in refusal("export", tmp_path / "run.onnx", *options, output=tmp_path / "changed.onnx")


@pytest.mark.parametrize("kind", [torch.optim.Rprop, transformers.Adafactor])
def test_an_optimizer_with_its_own_step_sizes_is_refused(tmp_path, kind):
    Live(Setup(optimizer=lambda model: kind(model.parameters()))).export(tmp_path / "run.onnx", prove=False)
    assert "would change nothing" in refusal(
        "export", tmp_path / "run.onnx", "--learning-rate", 1, output=tmp_path / "changed.onnx"
    )


def test_a_new_schedule_keeps_a_rate_that_was_changed_before(tmp_path):
    live, path = Live(Setup(optimizer=two_groups, scheduler=decaying)), tmp_path / "run.onnx"
    live.export(path, prove=False)
    run("export", path, "--learning-rate", live.loop.optimizer.param_groups[0]["lr"] / 4, "-o", path)
    run("export", path, "--schedule", "linear:warmup=2,total=30", "-o", path)
    rates = train(path, rows(live.data, 0, 1), BATCH)[1]
    assert rates == pytest.approx([0.02 / 4 * (30 - STEPS_BEFORE) / 28], rel=1e-5)


def test_a_peak_or_a_ratio_that_is_unknown_is_not_guessed(tmp_path):
    path, changed = tmp_path / "run.onnx", tmp_path / "changed.onnx"
    Live(Setup(scheduler=lambda each: lr_scheduler.CyclicLR(each, 1e-4, 0.1, 5, cycle_momentum=False))).export(path)
    assert "should peak at" in refusal("export", path, "--schedule", "linear:warmup=2,total=30", output=changed)

    def first_at_rest(model):
        return torch.optim.Adam([{"params": model[0].parameters(), "lr": 0}, {"params": model[2:].parameters()}])

    Live(Setup(optimizer=first_at_rest)).export(path, prove=False)
    assert "no ratio" in refusal("export", path, "--learning-rate", 0.1, output=changed)
