"""`verify`: a user's own proof of a move."""

import copy

import numpy as np
import onnx_resume
import pytest
import torch
from scenarios import BATCH, STEPS_BEFORE
from support.command import batches
from support.torch_runs import CLASSIFY, Loop, Setup, floats, make_data, mlp, rows
from torch import nn
from torch.optim import lr_scheduler


def stopped(setup):
    """The loop, the batches that come next, and the options of `export`."""
    loop = Loop(setup)
    data = make_data(setup, loop.model)
    loop.train(rows(data, 0, STEPS_BEFORE))
    options = {
        "optimizer": loop.optimizers,
        "scheduler": loop.scheduler,
        "scaler": loop.scaler,
        "loss": setup.criterion,
    }
    options |= {"clip_global_norm": setup.clip, "steps_per_epoch": setup.epoch}
    return loop, [tuple(batch.values()) for batch in batches(rows(data, STEPS_BEFORE), BATCH)], options


def assert_confirms(result):
    assert result and result.gap < 1e-4 < result.cold_gap and str(result).startswith("on the same curve")


SETUPS = {
    "clipped": Setup(clip=0.1, scheduler=lambda each: lr_scheduler.OneCycleLR(each, 0.05, 30), **CLASSIFY),
    "by_epoch": Setup(scheduler=lambda each: lr_scheduler.StepLR(each, 1, 0.5), epoch=3, scaler={}),
    "statistics": Setup(model=lambda: nn.Sequential(nn.Linear(4, 4, False), nn.BatchNorm1d(4), nn.Linear(4, 3))),
}


@pytest.mark.parametrize("to", ["onnxruntime", "torch"])
@pytest.mark.parametrize("name", SETUPS)
def test_it_repeats_the_real_loop_and_leaves_that_alone(name, to):
    loop, steps, options = stopped(SETUPS[name])
    before, random = copy.deepcopy(loop.state()), torch.get_rng_state()
    result = onnx_resume.verify(loop.model, iter(steps), to=to, **options)
    assert_confirms(result)
    torch.testing.assert_close(
        [loop.state()["model"], torch.get_rng_state()], [before["model"], random], rtol=0, atol=0
    )
    assert result.source == [loop.step({"x": x, "y": y}) for x, y in steps]


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.cells = nn.GRU(4, 4, batch_first=True)
        self.block = nn.TransformerEncoderLayer(4, 2, 8, 0.5, batch_first=True)

    def forward(self, x):
        return nn.functional.dropout(self.block(self.cells(x)[0]), 0.5, self.training)


def test_dropout_is_off_on_both_sides():
    loop, steps, options = stopped(Setup(model=Noisy, inputs=floats(3, 4)))
    assert_confirms(onnx_resume.verify(loop.model, steps, **options))
    assert loop.model.block.dropout.p == 0.5


def test_it_catches_what_an_unproved_export_has_missed():
    loop, steps, options = stopped(Setup())
    loop.optimizer.register_step_post_hook(
        lambda each, *_: each.param_groups[0]["params"][0].data.mul_(0.9) is None or None
    )
    with pytest.raises(onnx_resume.Error, match="a hook on the optimizer's step"):
        onnx_resume.verify(loop.model, steps, **options)
    result = onnx_resume.verify(loop.model, steps, prove=False, **options)
    assert not result and result.gap > 1e-3 and "NOT on the same curve" in str(result)


def test_it_says_when_the_batches_show_nothing():
    loop, steps, options = stopped(Setup(optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.1)))
    assert "would not reveal lost optimizer state" in str(onnx_resume.verify(loop.model, steps, **options))


def test_a_model_that_returns_its_loss():
    class Whole(nn.Sequential):
        def forward(self, features, labels):
            return {"loss": nn.functional.mse_loss(super().forward(features), labels)}

    loop, steps, _ = stopped(Setup())
    named = [{"labels": y, "features": x} for x, y in steps]
    for target in ({}, {"to": "torch"}):
        assert_confirms(onnx_resume.verify(Whole(*loop.model), named, optimizer=loop.optimizer, **target))


def test_a_run_without_a_graph_into_a_module_of_the_users_own_and_onwards():
    loop, steps, options = stopped(Setup())
    own = {"to": "torch", "build": mlp, "target_loss": nn.functional.mse_loss}
    assert_confirms(onnx_resume.verify(loop.model, steps, graph=False, **own, **options))
    with pytest.raises(onnx_resume.Error, match="no forward graph"):
        onnx_resume.verify(loop.model, steps, graph=False, **options)

    resumed = onnx_resume.export(loop.model, example=tuple(map(torch.tensor, steps[0])), **options).to_torch(mlp())
    parts = {"optimizer": resumed.optimizer, "scheduler": resumed.scheduler, "loss": "mse"}
    result = onnx_resume.verify(resumed.model, steps, **parts)
    assert result and result.cold_gap is None and resumed.to_run().step == STEPS_BEFORE


def test_wrong_calls_are_refused():
    loop, steps, options = stopped(Setup())
    for cause, arguments in {
        "at least 3 batches": {"batches": steps[:2]},
        "must be one of": {"to": "tensorflow"},
        "go with to=": {"build": mlp},
        "2 arrays for those": {"adapt": lambda batch: ((batch[0], batch[0]), batch[1])},
    }.items():
        with pytest.raises(onnx_resume.Error, match=cause):
            onnx_resume.verify(loop.model, **{"batches": steps} | arguments, **options)


@pytest.mark.parametrize(
    ("framework", "to"),
    [
        *((framework, "onnxruntime") for framework in ("legacy", "keras2", "keras3", "jax", "torch")),
        ("keras3", "keras"),
        ("torch", "torch"),
        ("jax", "optax"),
    ],
)
def test_a_keras_model_goes_on_as_if_it_had_not_been_tried(recorder, framework, to):
    reply = recorder.call(framework, "keras_loops.verify", to=to)
    assert reply["gap"] < 1e-4 < reply["cold_gap"] and reply["unchanged"] and reply["still_drops"]


@pytest.mark.parametrize("to", ["onnxruntime", "optax", "keras"])
def test_optax(recorder, tmp_path, to):
    reply = recorder.call("jax", "optax_loops.verify", to=to, folder=tmp_path)
    assert reply["gap"] < 1e-4 < reply["cold_gap"]
    np.testing.assert_allclose(reply["source"], reply["losses"], rtol=1e-5)
