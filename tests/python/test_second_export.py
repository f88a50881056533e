"""Leaving PyTorch again after `to_torch`, with something changed."""

import numpy as np
import onnx_resume
import pytest
import torch
from scenarios import BATCH
from support.command import CURVE, batches
from support.live import Live
from support.resuming import in_runtime
from support.torch_runs import Setup, mlp
from torch.nn import functional
from torch.optim import lr_scheduler


class Second:
    """The user's loop around a resumed module."""

    def __init__(self, own=True):
        live = Live(Setup(scheduler=lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 30)))
        self.data, self.example, resumed = live.data, live.example, live.export().to_torch(mlp() if own else None)
        self.model, self.optimizer, self.scheduler = resumed.model, resumed.optimizer, resumed.scheduler
        self.loss, self.options = resumed.loss, {}

    def export(self):
        return onnx_resume.export(self.model, optimizer=self.optimizer, scheduler=self.scheduler, **self.options)

    def train(self):
        losses = []
        for batch in batches(self.data, BATCH):
            self.optimizer.zero_grad()
            loss = self.loss(self.model(torch.tensor(batch["x"])), torch.tensor(batch["y"]))
            loss.backward()
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.options.get("clip_global_norm", 1e9))
            self.optimizer.step()
            if self.scheduler:
                self.scheduler.step()
            losses.append(loss.item())
        return losses


def another_loss(second):
    second.loss = functional.l1_loss
    second.options = {"loss": second.loss, "example": second.example}


def a_rate_by_hand(second):
    second.scheduler, second.optimizer.param_groups[0]["lr"] = None, 0.05


def another_scheduler(second):
    second.scheduler = lr_scheduler.StepLR(second.optimizer, 2, 0.5)
    second.options = {"steps_per_epoch": 1}


CHANGES = {
    "another loss": another_loss,
    "clipping": lambda second: second.options.update(clip_global_norm=0.1),
    "a rate by hand": a_rate_by_hand,
    "another scheduler": another_scheduler,
    "other betas": lambda second: second.optimizer.param_groups[0].update(betas=(0.5, 0.9)),
    "weight decay": lambda second: second.optimizer.param_groups[0].update(weight_decay=0.3),
    "a frozen layer": lambda second: second.model[0].requires_grad_(False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_it_obeys(change):
    second = Second()
    unchanged = second.export()
    CHANGES[change](second)
    changed, expected = second.export(), second.train()
    np.testing.assert_allclose(in_runtime(changed, second.data), expected, **CURVE)
    assert not np.allclose(in_runtime(unchanged, second.data), expected, **CURVE)


def test_it_refuses_what_it_cannot_obey():
    second = Second(own=False)
    another_loss(second)
    with pytest.raises(onnx_resume.Error, match="is not the loss of the run"):
        second.export()

    second = Second()
    second.model.append(torch.nn.Dropout(0.5))
    with pytest.raises(onnx_resume.Error, match="no longer train as the run"):
        second.export()

    second = Second()
    second.options = {"clip_norm": 1}
    with pytest.raises(onnx_resume.Error, match="clip_norm"):
        second.export()
