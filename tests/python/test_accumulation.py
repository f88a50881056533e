"""An update from a list of batches."""

import numpy as np
import onnx_resume
import pytest
import torch
from support.command import batches
from support.live import Live, around
from support.resuming import assert_only_warm_continues, assert_same_weights
from torch import nn


@pytest.mark.parametrize("shares", [None, [0.5, 0.2, 0.0, 1.3]])
def test_it_follows_a_loop_that_accumulates(shares):
    live = Live(around(lambda: nn.BatchNorm1d(8)))
    warm, cold = (live.export(clip_global_norm=0.5, fresh_optimizer=fresh).trainer() for fresh in (False, True))
    parts = [
        {name: array[first:last] for name, array in live.data.items()}
        for first, last in [(0, 5), (5, 9), (9, 20), (20, 23)]
    ]
    expected = []
    for _ in range(5):
        live.optimizer.zero_grad()
        losses = [
            share * nn.functional.mse_loss(live.model(torch.tensor(part["x"])), torch.tensor(part["y"]))
            for part, share in zip(parts, shares or [0.25] * 4, strict=True)
            if share
        ]
        sum(losses).backward()
        nn.utils.clip_grad_norm_(live.model.parameters(), 0.5)
        live.optimizer.step()
        expected.append(sum(losses).item())
    assert_only_warm_continues(*([each.step(parts, shares) for _ in range(5)] for each in (warm, cold)), expected)
    assert_same_weights(warm.to_run(), live.model)
    assert warm.to_run().step == live.loop.steps + 5


def test_each_batch_has_its_own_dropout():
    live = Live(around(lambda: nn.Dropout(0.5)))
    run = live.export()
    alone = run.trainer().step(live.data)
    assert run.trainer().step([live.data]) == pytest.approx(alone)
    assert run.trainer().step([live.data] * 2) != pytest.approx(alone)


def test_a_bad_batch_leaves_the_state_as_it_was():
    live = Live(around(lambda: nn.BatchNorm1d(8)))
    run, (first, second, *_) = live.export(), batches(live.data, 4)
    trainer = run.trainer()
    with pytest.raises(onnx_resume.Error, match="the loss is nan"):
        trainer.step([first, second, second | {"y": second["y"] * np.nan}])
    for given, cause in (([], "one or more"), ([first, {"x": first["x"]}], "same keys")):
        with pytest.raises(onnx_resume.InvalidError, match=cause):
            trainer.step(given)
    np.testing.assert_equal(trainer.to_run().state(), run.state())
