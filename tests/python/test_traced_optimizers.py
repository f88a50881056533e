"""Optimizers of classes that the library does not know, whose step is traced."""

import math
import random

import numpy as np
import onnx_resume
import pytest
import schedulefree
import torch
import transformers
from support.command import CURVE, refusal, run
from support.live import Live
from support.resuming import assert_only_warm_continues, in_runtime, in_torch
from support.torch_runs import Loop, Setup, mlp, rows
from torch import nn
from torch.optim import lr_scheduler


class Stepper(torch.optim.Optimizer):
    def __init__(self, weights, lr=0.02, **settings):
        super().__init__(weights, {"lr": lr, "betas": (0.9, 0.99), **settings})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            self.update(group, [weight for weight in group["params"] if weight.grad is not None])

    def moment(self, weight, beta=0.9):
        return self.state[weight].setdefault("m", torch.zeros_like(weight)).lerp_(weight.grad, 1 - beta)


class Trusting(Stepper):
    """A norm of all gradients, a branch on each weight, and a count in the group."""

    def update(self, group, weights):
        group["step"] = group.get("step", 0) + 1
        norm = torch.stack([each.grad.norm() for each in weights]).norm()
        for weight in weights:
            move = self.moment(weight, group["betas"][0]) / (1 - group["betas"][1] ** group["step"]) / (1 + norm)
            if move.norm() > weight.norm():
                move = move * weight.norm().item() / move.norm()
            weight.add_(move, alpha=-group["lr"])


class OldStyle(Stepper):
    """Counts in Python, `math`, `.data`, and a warm-up that ends after the export."""

    def update(self, group, weights):
        for weight in weights:
            state = self.state[weight]
            if not state:
                state.update(step=0, v=torch.zeros_like(weight.data))
            state["step"] += 1
            state["v"].mul_(0.99).addcmul_(weight.grad.data, weight.grad.data, value=0.01)
            rate = group["lr"] * min(1.0, state["step"] / 8) * math.sqrt(1 - 0.99 ** float(state["step"]))
            assert rate >= 0
            weight.data.addcdiv_(self.moment(weight), state["v"].sqrt() + 1e-3, value=-rate)


class Factored(Stepper):
    """Its state depends on the weight's shape, and it writes through a transposed view."""

    def update(self, group, weights):
        moments = [self.moment(each).clone() for each in weights]
        for weight, moment in zip(weights, moments, strict=True):
            if weight.ndim == 2:
                rows = self.state[weight].setdefault("rows", torch.ones(len(weight)))
                moment.T.div_(rows.lerp_(weight.grad.square().mean(1), 0.3).sqrt() + 1e-3)
        torch._foreach_add_(weights, moments, alpha=-group["lr"])


class Adapting(Stepper):
    """It estimates a step size from sums over all weights, and keeps that beside their states."""

    def update(self, group, weights):
        norms = torch.stack([each.norm() for each in weights]).sigmoid().unbind()
        agreement = sum(torch.dot(each.grad.flatten(), self.moment(each).flatten()).item() for each in weights)
        self.state["size"] = max(0.9 * self.state.get("size", 1.0), math.log1p(abs(agreement)))
        for weight, norm in zip(weights, norms, strict=True):
            weight.sub_(self.state[weight]["m"] * norm, alpha=10 * group["lr"] * self.state["size"])


class Lookahead(torch.optim.Optimizer):
    """It wraps another, counts in an attribute, and gets more state after the export."""

    def __init__(self, weights):
        self.inner, self.count = torch.optim.SGD(weights, 0.05, momentum=0.9), 0
        super().__init__(self.inner.param_groups, {})

    @torch.no_grad()
    def step(self, closure=None):
        self.inner.step()
        self.count += 1
        for weight in self.param_groups[0]["params"] if self.count % 7 == 0 else ():
            weight.copy_(self.state[weight].setdefault("slow", weight.clone()).lerp_(weight, 0.5))


class Centered(torch.optim.Adam):
    def step(self, closure=None):
        for weight in self.param_groups[0]["params"]:
            weight.grad -= weight.grad.mean()
        return super().step()


def schedule_free(weights):
    optimizer = schedulefree.AdamWScheduleFree(weights, 0.02, eps=1e-3, weight_decay=0.05, warmup_steps=8)
    optimizer.train()
    return optimizer


def two_groups(model):
    return Trusting([{"params": model[0].parameters(), "lr": 0.01}, {"params": model[2:].parameters()}])


def of(kind, **settings):
    return Setup(optimizer=lambda model: kind(model.parameters()), **settings)


SETUPS = {
    "a global norm and a branch for each weight": of(Trusting),
    "numbers in Python": of(OldStyle, scheduler=lambda each: lr_scheduler.ExponentialLR(each, 0.9), clip=0.5),
    "state by shape": of(Factored),
    "a step size from all weights": of(Adapting),
    "Adafactor with its own rate": of(transformers.Adafactor),
    "schedule-free": of(schedule_free),
    "a subclass with another rule": of(lambda weights: Centered(weights, 0.02, eps=1e-3)),
    "a cycling momentum": Setup(optimizer=two_groups, scheduler=lambda each: lr_scheduler.OneCycleLR(each, 0.05, 30)),
    "beside a stock one": Setup(
        optimizer=lambda model: [torch.optim.SGD(model[0].parameters(), 0.1, 0.9), OldStyle(model[2:].parameters())]
    ),
    "a frozen layer": of(OldStyle, prepare=lambda model: model[0].requires_grad_(False)),
}


def exported(live, **options):
    return live.export(optimizer=live.loop.optimizers, clip_global_norm=live.loop.setup.clip or 0, **options)


@pytest.mark.parametrize("name", SETUPS)
def test_it_goes_on_in_every_way(name):
    live = Live(SETUPS[name])
    warm, cold = exported(live), exported(live, fresh_optimizer=True, prove=False)
    expected = live.loop.train(live.data)
    assert any("traced along each of its branches" in each for each in warm.proved)
    assert_only_warm_continues(in_runtime(warm, live.data), in_runtime(cold, live.data), expected)
    np.testing.assert_allclose(in_torch(warm, warm.to_torch(), live.data), expected, **CURVE)

    own = Loop(SETUPS[name])
    resumed = warm.to_torch(own.model, optimizer=own.optimizers, scheduler=own.scheduler)
    losses = own.train(rows(live.data, 0, 3)) + in_runtime(resumed.to_run(), rows(live.data, 3))
    np.testing.assert_allclose(losses, expected, **CURVE)


@pytest.mark.parametrize("kind", [Lookahead, Trusting, schedule_free])
def test_state_that_only_a_later_step_makes(kind):
    loop, live = Loop(of(kind)), Live(Setup())
    new = onnx_resume.export(loop.model, optimizer=loop.optimizer, loss="mse", example=live.example, plain_loop=True)
    twice = {name: np.concatenate([array] * 2) for name, array in live.data.items()}
    np.testing.assert_allclose(in_runtime(new, twice), loop.train(twice), **CURVE)


def test_a_weight_that_the_loss_does_not_use():
    def with_spare():
        model = mlp()
        model.spare = nn.Parameter(torch.ones(2))
        return model

    assert "spare" not in Live(of(OldStyle, model=with_spare)).assert_continues()._trained


def test_a_subclass_that_only_logs_keeps_its_rule():
    class Logged(torch.optim.AdamW):
        def step(self, closure=None):
            self.calls = getattr(self, "calls", 0) + 1
            return super().step(closure)

    assert type(Live(of(Logged)).export().to_torch().optimizer) is torch.optim.AdamW


def test_a_file_of_it(tmp_path):
    live = Live(of(Trusting))
    live.export(tmp_path / "run.onnx")
    assert "traced(name=Trusting)" in run("inspect", tmp_path / "run.onnx").stdout
    message = refusal("import", tmp_path / "run.onnx", "--to", "torch", output=tmp_path / "back.pt")
    assert "to_torch(module, optimizer=yours)" in message
    opened = onnx_resume.load(tmp_path / "run.onnx")
    np.testing.assert_allclose(in_runtime(opened, live.data), live.loop.train(live.data), **CURVE)


def test_a_merge_takes_the_counts_of_the_run_that_is_further():
    live = Live(of(schedule_free))
    first = live.export(plain_loop=True)
    in_runtime(first, live.data, trainer := first.trainer())
    merged, further = onnx_resume.merge([first, trainer.to_run()]).state(), trainer.to_run().state()
    assert all(merged[name] == further[name] for name in further if "/state/" in name)


def test_turns_need_your_own_optimizers():
    live = Live(SETUPS["beside a stock one"])
    resumed = exported(live, graph=False).to_torch(live.model)
    resumed.optimizer.zero_grad()
    live.model[0](live.example[0]).sum().backward()
    with pytest.raises(onnx_resume.UnsupportedError, match="no weight of OldStyle 2 has a gradient"):
        resumed.optimizer.step()


def test_bfloat16_is_rounded_after_each_operation():
    class Compensated(Stepper):
        def update(self, group, weights):
            for weight in weights:
                rest = self.state[weight].setdefault("rest", torch.zeros_like(weight)).sub_(weight.grad * group["lr"])
                before = weight.clone()
                rest.add_(before - weight.add_(rest))

    model = nn.Linear(1, 1, bias=False).bfloat16()
    nn.init.ones_(model.weight)
    trainer = onnx_resume.export(
        model, optimizer=Compensated(model.parameters(), 1e-3), graph=False, plain_loop=True
    ).trainer()
    for _ in range(100):
        trainer.step({"gradient/weight": np.ones((1, 1), "float32")})
    assert trainer.to_run().state()["weight"].item() == pytest.approx(0.9, abs=5e-3)


CALLS = [0]


def by_global(self, group, weights):
    CALLS[0] += 1
    for weight in weights:
        weight.sub_(weight.grad * group["lr"] / CALLS[0])


def by_index(self, group, weights):
    group["k"] = group.get("k", 0) + 1
    weights[0].sub_(weights[0].grad * [0.1, 0.2][group["k"] % 2])


def by_history(self, group, weights):
    self.state[weights[0]].setdefault("past", []).append(weights[0].grad.clone())


def by_count_of_large(self, group, weights):
    group["large"] = group.get("large", 0) + sum(bool(each.grad.norm() > 1) for each in weights)


@pytest.mark.parametrize(
    ("update", "cause"),
    [
        (by_global, "outside the optimizer object"),
        (by_index, r"needs the value of a number that changes, at test_traced_optimizers.py:\d+"),
        (by_history, "keeps adding to its state"),
        (by_count_of_large, "a branch on one weight changes more than that weight"),
        (lambda self, group, weights: weights[0].add_(torch.randn_like(weights[0])), "draws random numbers"),
        (lambda self, group, weights: weights[0].mul_(1 - 0.01 * random.random()), "draws random numbers"),
    ],
)
def test_what_a_trace_cannot_hold_is_refused(update, cause):
    with pytest.raises(onnx_resume.UnsupportedError, match=cause):
        Live(of(type("Odd", (Stepper,), {"update": update}))).export()


class Noam(lr_scheduler.LRScheduler):
    def get_lr(self):
        return [base * min(self._step_count**-0.5, self._step_count * 7**-1.5) for base in self.base_lrs]


class Told:
    """As timm's schedulers are."""

    t_in_epochs = False

    def __init__(self, optimizer):
        self.optimizer, self.count = optimizer, iter(range(1, 100))

    def step_update(self, count):
        for group in self.optimizer.param_groups:
            group["lr"] = 0.01 * 0.5 ** (count // 6) * (1 + math.cos(math.pi * (count % 6) / 6))

    def step(self):
        self.step_update(next(self.count))


def warm_cosine(step):
    if step < 8:
        return float(step + 1) / max(1, 8)
    return 0.5 * (1 + np.cos(np.pi * (step - 8) / 10)) if step < 13 else 0.1


@pytest.mark.parametrize("scheduler", [Noam, Told, lambda each: lr_scheduler.LambdaLR(each, warm_cosine)])
def test_a_scheduler_that_is_code_goes_on_without_end(scheduler):
    live = Live(Setup(scheduler=scheduler))
    warm, cold = (live.export(schedule_steps=2, fresh_optimizer=fresh) for fresh in (False, True))
    expected = live.loop.train(live.data)
    assert_only_warm_continues(in_runtime(warm, live.data), in_runtime(cold, live.data), expected)
    np.testing.assert_allclose(in_torch(warm, warm.to_torch(), live.data), expected, **CURVE)


def test_a_subclass_that_differs_at_one_count_is_traced():
    class ShrinksOnce(torch.optim.Adam):
        def step(self, closure=None):
            first = self.param_groups[0]["params"][0]
            if self.state[first].get("step", 0) == 40:
                first.data.mul_(0.5)
            return super().step()

    live = Live(of(lambda weights: ShrinksOnce(weights, 0.02, eps=1e-3)))
    data = {name: np.concatenate([array] * 5) for name, array in live.data.items()}
    np.testing.assert_allclose(in_runtime(exported(live), data), live.loop.train(data), **CURVE)


def test_a_rate_that_comes_from_a_frozen_group_is_refused():
    class Fastest(Stepper):
        def update(self, group, weights):
            for weight in weights:
                weight.sub_(self.moment(weight), alpha=max(each["lr"] for each in self.param_groups))

    def optimizer(model):
        return Fastest([{"params": model[0].parameters(), "lr": 0.05}, {"params": model[2:].parameters()}])

    with pytest.raises(onnx_resume.UnsupportedError, match="group without a trained weight"):
        exported(Live(Setup(optimizer=optimizer, prepare=lambda model: model[0].requires_grad_(False))))


def test_a_lambda_that_counts_elsewhere_is_refused():
    def scheduler(optimizer):
        first = optimizer.param_groups[0]["params"][0]
        return lr_scheduler.LambdaLR(optimizer, lambda _: 1 / (1 + float(optimizer.state[first].get("step", 0))))

    live = Live(Setup(scheduler=scheduler))
    with pytest.raises(onnx_resume.UnsupportedError, match="ignores its argument"):
        live.export()
    assert live.export(schedule="hold").step == live.loop.steps


class Progress:
    current_epoch = 0


class ByEpoch(lr_scheduler.LRScheduler):
    def get_lr(self):
        return [base * 0.99**self.last_epoch / (1 + Progress.current_epoch) for base in self.base_lrs]


class Factor:
    def __call__(self, count):
        return 0.99**count / (1 + Progress.current_epoch)


@pytest.mark.parametrize("scheduler", [ByEpoch, lambda each: lr_scheduler.LambdaLR(each, Factor())])
def test_a_scheduler_that_also_reads_a_count_of_the_loop_is_refused(scheduler):
    with pytest.raises(onnx_resume.UnsupportedError, match="reads `current_epoch`"):
        Live(Setup(scheduler=scheduler)).export()


def test_a_scheduler_may_advance_a_count_of_its_own():
    class Counting(lr_scheduler.LRScheduler):
        current_step = 0

        def get_lr(self):
            self.current_step += 1
            return [base / self.current_step for base in self.base_lrs]

    Live(Setup(scheduler=Counting)).assert_continues()


def test_a_frozen_group_whose_rate_differs_only_later():
    class Fastest(Stepper):
        def update(self, group, weights):
            for weight in weights:
                weight.sub_(self.moment(weight), alpha=max(each["lr"] for each in self.param_groups))

    def live(*factors):
        return Live(
            Setup(
                optimizer=lambda model: Fastest([{"params": part.parameters()} for part in (model[0], model[2:])]),
                scheduler=lambda each: lr_scheduler.LambdaLR(each, list(factors)),
                prepare=lambda model: model[0].requires_grad_(False),
            )
        )

    def falling(count):
        return 1 if count < 10 else 0.1

    live(falling, falling).assert_continues()
    with pytest.raises(onnx_resume.UnsupportedError, match="group without a trained weight"):
        exported(live(lambda count: 1, falling))


def test_a_subclass_that_prints_or_keeps_a_history():
    class Printing(torch.optim.Adam):
        def step(self, closure=None):
            first = self.param_groups[0]["params"][0]
            print(f"{first.grad.norm().item():.3f}")
            if self.state[first].get("step", 0) == 9:
                first.data.mul_(0.5)
            return super().step()

    class Recording(torch.optim.Adam):
        def step(self, closure=None):
            self.norms = [*getattr(self, "norms", ()), self.param_groups[0]["params"][0].norm().item()]
            return super().step()

    class RecordingAndShrinking(Recording):
        def step(self, closure=None):
            if len(getattr(self, "norms", ())) == 40:
                self.param_groups[0]["params"][0].data.mul_(0.5)
            return super().step()

    Live(of(lambda weights: Printing(weights, 0.02, eps=1e-3))).assert_continues()
    assert type(Live(of(Recording)).export().to_torch().optimizer) is torch.optim.Adam
    with pytest.raises(onnx_resume.UnsupportedError, match="keeps adding to its state"):
        Live(of(RecordingAndShrinking)).export()
