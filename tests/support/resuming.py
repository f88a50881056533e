"""The loops with which a user goes on in PyTorch and on ONNX Runtime."""

import numpy as np
import onnx_resume
import torch
from scenarios import BATCH, STEPS_BEFORE
from scenarios.base import STEPS_AFTER_LIVE

from support.command import CURVE, TENSORS, batches
from support.torch_runs import Loop, make_data, rows


def _named(batch, names):
    return {name: batch[name if name in batch else "x"] for name in names}


def in_torch(run, resumed, data, layout=lambda x: x):
    resumed.model.train()
    losses = []
    for batch in batches(data, BATCH):
        inputs, targets = (map(torch.as_tensor, _named(batch, names).values()) for names in (run.inputs, run.targets))
        resumed.optimizer.zero_grad()
        loss = resumed.loss(resumed.model(*map(layout, inputs)), *targets)
        loss.backward()
        resumed.optimizer.step()
        resumed.scheduler.step()
        losses.append(loss.item())
    return losses


def in_runtime(run, data, trainer=None):
    trainer = trainer or run.trainer(threads=1)
    return [trainer.step(_named(batch, run.inputs + run.targets)) for batch in batches(data, BATCH)]


def assert_only_warm_continues(warm, cold, expected, stateless=False):
    np.testing.assert_allclose(warm, expected, **CURVE)
    assert np.allclose(cold, expected, **CURVE) == stateless


def assert_same_weights(run, module):
    """Each weight and statistic of the run, against the module's of the same name."""
    state, theirs = run.state(), module.state_dict()
    names = [parameter["name"] for parameter in run.description["parameters"]]
    assert {name for name, _ in module.named_parameters()} <= set(names)
    for name in names:
        np.testing.assert_allclose(state[name], theirs[name], err_msg=name, **TENSORS)


def leave_torch(setup, steps=STEPS_AFTER_LIVE):
    return leave_loop(Loop(setup), steps)


def leave_loop(loop, steps):
    """The live run, the same with a cold optimizer, the data that comes next, and PyTorch's own losses on that."""
    setup = loop.setup
    data = make_data(setup, loop.model, STEPS_BEFORE + steps)
    loop.train(rows(data, 0, STEPS_BEFORE))
    example = [torch.as_tensor(data[name][:2]) for name in "xy"]
    options = {
        "optimizer": loop.optimizers,
        "scheduler": loop.scheduler,
        "scaler": loop.scaler,
        "loss": setup.criterion,
        "example": example,
    }
    options |= {
        "clip_global_norm": setup.clip,
        "step": loop.steps,
        "schedule_steps": 40,
        "steps_per_epoch": setup.epoch,
    }
    runs = [
        onnx_resume.export(loop.model, fresh_optimizer=fresh, prove=not fresh, **options) for fresh in (False, True)
    ]
    return *runs, rows(data, STEPS_BEFORE), loop.train(rows(data, STEPS_BEFORE))


def leave_small_cnn(folder):
    """Writes warm.onnx, cold.onnx and the next batches as data.npz. Returns PyTorch's own losses on those."""
    torch.manual_seed(0)
    x, y = torch.randn(13, 8, 2, 5, 5), torch.randint(3, (13, 8))
    layers = torch.nn.Conv2d(2, 4, 3, bias=False), torch.nn.BatchNorm2d(4), torch.nn.ReLU(), torch.nn.Flatten()
    model, loss = torch.nn.Sequential(*layers, torch.nn.Linear(36, 3)), torch.nn.CrossEntropyLoss()
    optimizer = torch.optim.AdamW(model.parameters(), 0.02)

    def step(at):
        optimizer.zero_grad()
        (value := loss(model(x[at]), y[at])).backward()
        optimizer.step()
        return value.item()

    for at in range(4):
        step(at)
    np.savez(folder / "data.npz", x=x[4:], y=y[4:])
    options = {"optimizer": optimizer, "loss": loss, "example": (x[0], y[0]), "plain_loop": True}
    onnx_resume.export(model, folder / "warm.onnx", **options)
    onnx_resume.export(model, folder / "cold.onnx", fresh_optimizer=True, prove=False, **options)
    return [step(at) for at in range(4, 13)]
