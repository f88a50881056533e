"""`to_torch` with several optimizers, and with the user's own optimizer and scheduler."""

import copy

import numpy as np
import onnx_resume
import pytest
import torch
import transformers
from support.command import CURVE
from support.live import Live
from support.resuming import assert_only_warm_continues, in_runtime, in_torch, leave_torch
from support.torch_runs import Loop, Setup, rows
from torch.optim import SGD, Adam, AdamW, RMSprop, lr_scheduler


def two_optimizers(model):
    return [AdamW(model[0].parameters(), 0.02, eps=1e-3), RMSprop(model[2:].parameters(), 0.01, eps=1e-3)]


def adafactor(model):
    return transformers.Adafactor(model.parameters(), 0.02, scale_parameter=False, relative_step=False)


SETUPS = {
    "a stock scheduler": Setup(scheduler=lambda each: lr_scheduler.OneCycleLR(each, 0.05, 30), clip=0.3),
    "a scheduler that is code": Setup(scheduler=lambda each: lr_scheduler.LambdaLR(each, lambda step: 0.9**step)),
    "by epoch, under SGD": Setup(
        optimizer=lambda model: SGD(model.parameters(), 0.1, 0.9),
        scheduler=lambda each: lr_scheduler.StepLR(each, 1, 0.5),
        epoch=3,
    ),
    "two optimizers": Setup(optimizer=two_optimizers, scheduler=lambda each: lr_scheduler.StepLR(each, 4), clip=0.3),
    "a class of transformers": Setup(optimizer=adafactor),
}


@pytest.mark.parametrize("name", SETUPS)
def test_your_own_objects_go_on_and_leave_again(name):
    warm, cold, data, expected = leave_torch(SETUPS[name], steps=8)
    own = Loop(SETUPS[name])
    resumed = warm.to_torch(own.model, optimizer=own.optimizers, scheduler=own.scheduler)
    assert resumed.optimizers == own.optimizers and own.scheduler in (None, resumed.scheduler)
    own.steps, losses = warm.step, []
    losses += own.train(rows(data, 0, 4))
    again = onnx_resume.export(own.model, optimizer=own.optimizers, scheduler=own.scheduler)
    assert again.step == warm.step + 4
    assert_only_warm_continues(losses + in_runtime(again, rows(data, 4)), in_runtime(cold, data), expected)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (
            {"optimizer": lambda model: SGD(model.parameters(), 0.02)},
            "run's optimizer is a torch.optim.Adam, and yours",
        ),
        ({"optimizer": lambda model: Adam(model[0].parameters())}, "different parameter groups"),
        ({"scheduler": lambda each: lr_scheduler.OneCycleLR(each, 0.05, 40)}, "does not follow the schedule"),
    ],
)
def test_other_objects_are_refused_and_the_model_stays(changes, cause):
    setup = SETUPS["a stock scheduler"]
    own = Loop(Setup(**vars(setup) | changes))
    before = own.model[0].weight.clone()
    with pytest.raises(onnx_resume.Error, match=cause):
        leave_torch(setup)[0].to_torch(own.model, optimizer=own.optimizer, scheduler=own.scheduler)
    assert torch.equal(own.model[0].weight, before)


def test_several_optimizers_step_together_and_survive_a_copy():
    warm, _, data, expected = leave_torch(SETUPS["two optimizers"], steps=8)
    first, second = warm.to_torch(), warm.to_torch()
    assert [type(each) for each in first.optimizers] == [AdamW, RMSprop]
    losses = in_torch(warm, first, rows(data, 0, 4))
    second.model.load_state_dict(first.model.state_dict())
    second.optimizer.load_state_dict(copy.deepcopy(first.optimizer).state_dict())
    second.scheduler.load_state_dict(first.scheduler.state_dict())
    np.testing.assert_allclose(losses + in_torch(warm, second, rows(data, 4)), expected, **CURVE)


def test_optimizers_that_take_turns_keep_their_own_counts():
    def take_turns(model, optimizers, rounds):
        losses = []
        for optimizer in [optimizers[0], *[optimizers[1]] * 3] * rounds:
            model.zero_grad()
            (loss := torch.nn.functional.mse_loss(model(x), y)).backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    setup = Setup(optimizer=lambda model: [Adam(part.parameters(), 0.01) for part in (model[0], model[2:])])
    (x, y), loop = Live(setup).example, Loop(setup)
    take_turns(loop.model, loop.optimizers, 2)
    warm, cold = (
        onnx_resume.export(loop.model, optimizer=loop.optimizers, graph=False, plain_loop=True, fresh_optimizer=fresh)
        for fresh in (False, True)
    )
    first, cold = (each.to_torch(Loop(setup).model) for each in (warm, cold))
    losses = take_turns(first.model, first.optimizers, 2)
    second = onnx_resume.export(first.model, optimizer=first.optimizers).to_torch(Loop(setup).model)
    assert [int(next(iter(each.state.values()))["step"]) for each in second.optimizers] == [4, 12]
    losses += take_turns(second.model, second.optimizers, 2)
    curves = take_turns(cold.model, cold.optimizers, 4), take_turns(loop.model, loop.optimizers, 4)
    assert_only_warm_continues(losses, *curves)
