"""Corners of PyTorch's pickles and schedulers, each against PyTorch's own curve."""

import json
import random

import numpy as np
import onnx
import onnx_resume
import pytest
import torch
from scenarios import BATCH
from support.command import CURVE, run, train
from support.live import Live
from support.resuming import assert_only_warm_continues, in_torch
from support.torch_runs import Setup, Stopped
from torch import nn
from torch.optim import lr_scheduler


def momentum(model):
    return torch.optim.SGD(model.parameters(), 0.05, momentum=0.5)


def one_cycle(**settings):
    return Setup(optimizer=momentum, scheduler=lambda each: lr_scheduler.OneCycleLR(each, 0.1, 20, **settings))


def with_fixed_bias(buffer):
    def build():
        layer = nn.Linear(4, 3)
        del layer.bias
        layer.register_buffer("bias", buffer())
        return layer

    return Setup(model=build)


def moved_on(make, steps):
    def scheduler(optimizer):
        made = make(optimizer)
        made.last_epoch += steps
        return made

    return Setup(optimizer=momentum, scheduler=scheduler)


def lagging(optimizer):
    """In older versions, the phase after an empty one began a step late."""
    phases = [lr_scheduler.ConstantLR(optimizer, 1.0, 0), lr_scheduler.StepLR(optimizer, 5, 0.2)]
    scheduler = lr_scheduler.SequentialLR(optimizer, phases, [0])
    phases[1].last_epoch = -1
    return scheduler


def without_step(loop, path):
    torch.save({key: value for key, value in loop.state().items() if key != "step"}, path)


CASES = {
    "a pending negation": (with_fixed_bias(lambda: torch.polar(torch.ones(3), torch.arange(3.0)).conj().imag), None),
    "an nn.Buffer in a pickled module": (
        with_fixed_bias(lambda: nn.Buffer(torch.arange(3.0))),
        lambda loop, path: torch.save(loop.state() | {"model": loop.model}, path),
    ),
    "protocol 1": (one_cycle(), lambda loop, path: torch.save(loop.state(), path, pickle_protocol=1)),
    "NumPy's bool": (one_cycle(cycle_momentum=np.True_), None),
    "a number for a bool": (one_cycle(cycle_momentum=1), None),
    "a fraction in a milestone": (
        moved_on(lambda each: lr_scheduler.MultiStepLR(each, [125000.8]), 124990),
        without_step,
    ),
    "cycles beyond 2^24": (
        moved_on(lambda each: lr_scheduler.CyclicLR(each, 0.005, 0.08, 4, cycle_momentum=False), 2**24),
        without_step,
    ),
    "stairs beyond 2^24": (moved_on(lambda each: lr_scheduler.StepLR(each, 2**23 + 7, 0.5), 2**24), without_step),
    "an empty phase": (Setup(scheduler=lagging), None),
}


@pytest.mark.parametrize("case", CASES)
def test_continues_the_curve(tmp_path, case):
    stopped = Stopped(CASES[case][0], tmp_path, CASES[case][1])
    curves = [train(stopped.export(*flags), stopped.data, BATCH)[0] for flags in ((), ("--fresh-optimizer",))]
    assert_only_warm_continues(*curves, stopped.uninterrupted())


def cyclic(**settings):
    return Setup(scheduler=lambda each: lr_scheduler.CyclicLR(each, 0.01, 0.05, 4, cycle_momentum=False, **settings))


@pytest.mark.parametrize(
    ("setup", "plain_loop", "cause"),
    [
        (one_cycle(base_momentum=0.0), True, "takes the momentum to 0"),
        (cyclic(scale_fn=lambda cycle: 1 / cycle), False, "Does CyclicLR have a scale_fn"),
        (cyclic(scale_fn=lambda count: 0.9**count, scale_mode="iterations"), True, "CyclicLR's scale_fn"),
    ],
)
def test_what_cannot_be_followed(tmp_path, setup, plain_loop, cause):
    arguments = (*Stopped(setup, tmp_path).arguments(), "-o", tmp_path / "run.onnx")
    assert cause in run(*arguments, status=1, plain_loop=plain_loop).stderr


def test_diff_does_not_pass_over_tensors_that_it_cannot_read(tmp_path):
    for value in (1, 2):
        weights = {"0.weight": torch.full((4, 4), float(value)).to(torch.float8_e4m3fn), "0.bias": torch.ones(4)}
        torch.save(weights, tmp_path / f"{value}.pt")
    assert "0.weight" in run("diff", tmp_path / "1.pt", tmp_path / "2.pt", status=2).stderr


def test_a_manifest_in_which_1_stands_for_1_0():
    def warm_then_cosine(optimizer):
        phases = [lr_scheduler.LinearLR(optimizer, 0.5, 1.0, 9), lr_scheduler.CosineAnnealingLR(optimizer, 12)]
        return lr_scheduler.SequentialLR(optimizer, phases, [9])

    live = Live(Setup(scheduler=warm_then_cosine))
    exported, expected = live.export(), live.loop.train(live.data)
    for numbers in (
        {"parse_float": lambda text: int(n) if (n := float(text)).is_integer() else n},
        {"parse_int": float},
    ):
        model = onnx.load_from_string(exported.to_bytes())
        (entry,) = (each for each in model.metadata_props if each.key == "onnx_resume.manifest")
        manifest = json.loads(entry.value)
        entry.value = json.dumps(manifest | {"optimizers": json.loads(json.dumps(manifest["optimizers"]), **numbers)})
        again = onnx_resume.Run.from_bytes(model.SerializeToString())
        np.testing.assert_allclose(in_torch(again, again.to_torch(), live.data), expected, **CURVE)


def some_scheduler(draw, optimizer, may_nest=True):
    def steps(least=0):
        return draw.randint(least, 8)

    def several():
        return [some_scheduler(draw, optimizer, may_nest=False) for _ in range(3)]

    kinds = [
        lambda: lr_scheduler.ConstantLR(optimizer, 0.5, steps()),
        lambda: lr_scheduler.LinearLR(optimizer, 0.25, 1.0, steps(1)),
        lambda: lr_scheduler.StepLR(optimizer, steps(1), 0.5),
        lambda: lr_scheduler.MultiStepLR(optimizer, [steps(), steps()], 0.5),
        lambda: lr_scheduler.CosineAnnealingLR(optimizer, steps(1) + draw.choice([0, 15]), draw.choice([0, 0.01])),
        lambda: lr_scheduler.PolynomialLR(optimizer, steps(1), 2.0),
    ]
    nested = [
        lambda: lr_scheduler.SequentialLR(optimizer, several(), sorted([steps(), steps()])),
        lambda: lr_scheduler.ChainedScheduler(several()),
    ]
    return draw.choice(nested if may_nest else kinds)()


@pytest.mark.filterwarnings("ignore")
def test_any_nesting_of_schedulers_is_followed_or_refused(tmp_path):
    followed = 0
    for seed in range(150):
        draw, weight = random.Random(seed), nn.Parameter(torch.ones(2))
        weight.grad, optimizer, stop, rates = torch.ones(2), torch.optim.Adam([weight], 0.1), draw.randint(1, 12), []
        scheduler = some_scheduler(draw, optimizer)
        for step in range(stop + 25):
            if step == stop:
                parts = {"optimizer": optimizer.state_dict(), "scheduler": scheduler.state_dict()}
                torch.save(parts | {"model": {"weight": weight.detach()}}, tmp_path / "last.pt")
            rates.append(optimizer.param_groups[0]["lr"])
            optimizer.step()
            scheduler.step()
        try:
            resumed = onnx_resume.export(tmp_path / "last.pt", no_graph=True, plain_loop=True).to_torch(
                nn.ParameterDict({"weight": weight})
            )
            for rate in rates[stop:]:
                assert resumed.optimizer.param_groups[0]["lr"] == pytest.approx(rate, rel=1e-4, abs=1e-7), seed
                resumed.optimizer.step()
                resumed.scheduler.step()
            followed += 1
        except onnx_resume.Error:
            continue
    assert followed > 100
