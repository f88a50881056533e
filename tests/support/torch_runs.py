"""Trains small runs in the real PyTorch, saves and exports them, and trains on."""

import copy
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from scenarios import BATCH, STEPS_AFTER, STEPS_BEFORE
from torch import nn
from torch.nn import functional

from support.command import batches, run

torch.set_num_threads(1)

RECIPE = {
    "dynamo": False,
    "training": torch.onnx.TrainingMode.TRAINING,
    "do_constant_folding": False,
    "opset_version": 17,
}
SCRIPT_DEFAULTS = {"dynamo": False}
DYNAMO = {"dynamo": True, "optimize": False}
DYNAMO_DEFAULTS = {"dynamo": True}


def mlp():
    """Two layers have the same shapes, so slots in the wrong order would still fit."""
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 3))


def floats(*shape):
    return lambda rows: torch.randn(rows, *shape)


def ids(count, *shape):
    return lambda rows: torch.randint(count, (rows, *shape))


def classes(output):
    return torch.randint(output.shape[-1], output.shape[:-1])


def cross_entropy(output, y, **settings):
    return functional.cross_entropy(output.flatten(0, -2), y.flatten(), **settings)


CLASSIFY = {"loss": "cross_entropy", "criterion": cross_entropy, "targets": classes}


def export_graph(model, example, path, exporter=RECIPE, axes=(0,)):
    names = dict(zip(axes, ("batch", "length", "width"), strict=False))
    if exporter["dynamo"]:
        dynamic = {"dynamic_shapes": ({axis: torch.export.Dim.DYNAMIC for axis in axes},), "verbose": False}
    else:
        dynamic = {"dynamic_axes": {"x": names}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(copy.deepcopy(model), (example,), path, input_names=["x"], **exporter, **dynamic)
    return path


@dataclass
class Setup:
    model: Callable = mlp
    inputs: Callable = field(default_factory=lambda: floats(4))
    # A large epsilon keeps rounding noise in a near-zero gradient from becoming a whole step.
    optimizer: Callable = lambda model: torch.optim.Adam(model.parameters(), 0.02, eps=1e-3)
    scheduler: Callable | None = None
    loss: str = "mse"
    criterion: Callable = functional.mse_loss
    targets: Callable = torch.randn_like
    exporter: dict = field(default_factory=lambda: RECIPE)
    axes: tuple = (0,)
    args: tuple = ()
    clip: float | None = None
    epoch: int = 1
    scaler: dict | None = None
    before_step: Callable | None = None
    prepare: Callable | None = None  # Applied to a model that was switched to training.
    stateless: bool = False


class Loop:
    """An ordinary training loop."""

    def __init__(self, setup):
        torch.manual_seed(0)
        self.setup, self.model, self.steps = setup, setup.model().train(), 0
        if setup.prepare:
            setup.prepare(self.model)
        made = setup.optimizer(self.model)
        self.optimizers = made if isinstance(made, list) else [made]
        self.optimizer = self.optimizers[0]
        self.scheduler = setup.scheduler(self.optimizer) if setup.scheduler else None
        self.scaler = torch.amp.GradScaler("cpu", enabled=setup.scaler is not None, **setup.scaler or {})

    def step(self, batch):
        if self.setup.before_step:
            self.setup.before_step(self)
        self.model.zero_grad()
        loss = self.setup.criterion(self.model(torch.as_tensor(batch["x"])), torch.as_tensor(batch["y"]))
        self.scaler.scale(loss).backward()
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
        if self.setup.clip:
            nn.utils.clip_grad_norm_(self.model.parameters(), self.setup.clip)
        for optimizer in self.optimizers:
            self.scaler.step(optimizer)
        self.scaler.update()
        self.steps += 1
        if self.scheduler and self.steps % self.setup.epoch == 0:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                self.scheduler.step()
        return loss.item()

    def train(self, data):
        return [self.step(batch) for batch in batches(data, BATCH)]

    def state(self):
        state = {"model": self.model.state_dict(), "step": self.steps}
        state |= {f"optimizer{i or ''}": optimizer.state_dict() for i, optimizer in enumerate(self.optimizers)}
        if self.scheduler:
            state["scheduler"] = self.scheduler.state_dict()
        return state | ({"scaler": self.scaler.state_dict()} if self.setup.scaler else {})

    def load(self, path):
        state = torch.load(path, weights_only=True)
        self.model.load_state_dict(state["model"])
        for optimizer, saved in zip(self.optimizers, state.get("optimizers") or [state["optimizer"]], strict=True):
            optimizer.load_state_dict(saved)
        if self.scheduler:
            self.scheduler.load_state_dict(state["scheduler"])
        if self.setup.scaler:
            self.scaler.load_state_dict(state["scaler"])
        self.steps = state["step"]
        return self


def rows(data, first_step, last_step=None):
    return {name: array[first_step * BATCH : last_step and last_step * BATCH] for name, array in data.items()}


def make_data(setup, model, steps=STEPS_BEFORE + STEPS_AFTER):
    x = setup.inputs(BATCH * steps)
    with torch.no_grad():
        return {"x": x.numpy(), "y": setup.targets(copy.deepcopy(model)(x)).numpy()}


class Stopped:
    """A loop that was stopped and saved, with the batches that come next."""

    def __init__(self, setup, folder, save=None):
        self.setup, self.folder, self.loop = setup, folder, Loop(setup)
        data = make_data(setup, self.loop.model)
        self.loop.train(rows(data, 0, STEPS_BEFORE))
        self.data = rows(data, STEPS_BEFORE)
        self.checkpoint = folder / "checkpoint.pt"
        if save:
            self.checkpoint = save(self.loop, self.checkpoint) or self.checkpoint
        else:
            torch.save(self.loop.state(), self.checkpoint)
        self.example = torch.as_tensor(self.data["x"][:2])
        self.graph = export_graph(self.loop.model, self.example, folder / "graph.onnx", setup.exporter, setup.axes)

    def arguments(self, *more):
        setup = self.setup
        clip = ("--clip-global-norm", setup.clip) if setup.clip else ()
        epoch = ("--steps-per-epoch", setup.epoch) if setup.epoch > 1 else ()
        return (
            "export",
            self.checkpoint,
            "--graph",
            self.graph,
            "--loss",
            setup.loss,
            *clip,
            *epoch,
            *setup.args,
            *more,
        )

    def export(self, *more, name="run.onnx"):
        self.printed = run(*self.arguments(*more), "-o", self.folder / name).stdout
        return self.folder / name

    def uninterrupted(self):
        return np.array(self.loop.train(self.data))
