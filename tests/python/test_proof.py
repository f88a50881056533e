"""The proof of a live PyTorch export, and of a module that takes a run over."""

import copy
import functools
import random
import subprocess
import sys

import numpy as np
import onnx
import onnx_resume
import pytest
import torch
from onnx_resume.torch._prove_update import rule_difference
from support.command import ROOT, inspect, run
from support.live import Apply, Live, applying, around
from support.resuming import in_runtime
from support.torch_runs import Setup, export_graph, floats, mlp
from torch import nn
from torch.nn import functional
from torch.optim import lr_scheduler


def refused(live, cause, **options):
    with pytest.raises(onnx_resume.Error, match=cause):
        live.export(**options)


BROKEN_RULE = """
from onnx_resume import _native
from support.live import Live, applying
_native.call("register_gradient", "", "Round", '''
    <domain: "test", opset_import: ["": 17]> straight_through (x, y, dy) => (dx) { dx = Identity(dy) }''')
Live(applying(lambda h: h.tanh() + h.round())).export()
"""


def test_a_broken_gradient_rule_is_caught():
    """In a process of its own, since a rule cannot be taken back."""
    done = subprocess.run(
        [sys.executable, "-c", BROKEN_RULE], cwd=ROOT / "tests", capture_output=True, text=True, check=False
    )
    assert "the gradient of 0.weight in '0' (Linear) differs by" in done.stderr
    assert "The forward pass agrees" in done.stderr and "'1' (Apply)" in done.stderr


def test_a_broken_layer_is_caught_and_named(tmp_path):
    live = Live(Setup())
    path = export_graph(live.model, live.example[0], tmp_path / "graph.onnx")
    assert "The outputs" in live.export(graph=path, loss="mse").proved[0]
    graph = onnx.load(path)
    next(node for node in reversed(graph.graph.node) if node.op_type == "Tanh").op_type = "Softsign"
    onnx.save(graph, path)
    refused(live, r"first output that differs is that of '3' \(Tanh\), after '2'", graph=path, loss="mse")


def test_a_broken_schedule_is_caught_long_before_it_shows(monkeypatch):
    live = Live(Setup(scheduler=lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.9999)))
    assert any("learning rate" in each for each in live.export().proved)
    real = lr_scheduler.ExponentialLR.get_lr
    monkeypatch.setattr(
        lr_scheduler.ExponentialLR,
        "get_lr",
        lambda self: [rate / (1 + (self.last_epoch == 900)) for rate in real(self)],
    )
    refused(live, r"does not follow the schedule: at its step 9\d\d, the learning rate")


class Late(torch.optim.Adam):
    def step(self):
        for weight, state in self.state.items():
            weight.grad *= 1 if state["step"] < 5000 else -1
        return super().step()


class Clipping(torch.optim.Adam):
    def step(self):
        nn.utils.clip_grad_value_(self.param_groups[0]["params"], 50)
        return super().step()


@pytest.mark.parametrize(("kind", "when"), [(Late, "10000 updates from now"), (Clipping, "after a large gradient")])
def test_an_update_that_differs_only_sometimes_is_caught(kind, when):
    live = Live(Setup(optimizer=lambda model: kind(model.parameters(), 0.02)))
    assert when in rule_difference(live.optimizer)[0]
    assert live.export(plain_loop=True).description["optimizers"][0]["groups"][0]["rule"]["kind"] == "traced"


class Counting(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.calls, self.function = 0, function

    def forward(self, h):
        self.calls += 1
        return self.function(h, self.calls)


def hooked(change):
    def function(h):
        if h.requires_grad:
            h.register_hook(change)
        return h.tanh()

    return applying(function)


def reversing(model):
    model[1].register_full_backward_hook(lambda _, inputs, __: (-inputs[0],))


FAULTS = {
    "a hook that is not linear": (hooked(torch.square), "a hook or a backward function"),
    "a hook that clips only large gradients": (hooked(lambda g: g.clamp(-50, 50)), "changes large gradients"),
    "a hook on a layer": (Setup(prepare=reversing), r"gradient of 0\.weight"),
    "a rare drop by Python's generator": (applying(lambda h: h if random.random() < 0.001 else h.tanh()), "LayerDrop"),
    "a rare drop by NumPy's": (applying(lambda h: h if np.random.rand() > 0.999 else h.tanh()), "LayerDrop"),
    "a drop by PyTorch's": (applying(lambda h: h if torch.rand([]) < 0.01 else h.tanh()), "LayerDrop"),
    "annealing": (around(lambda: Counting(lambda h, calls: (h / calls).tanh())), r"Counting\.calls"),
    "a warm-up": (around(lambda: Counting(lambda h, calls: h.tanh() if calls < 5000 else h)), r"Counting\.calls"),
    "a value in Python": (applying(lambda h: h / float(h.detach().norm())), "keep that number forever"),
    "a draw that we lack": (applying(lambda h: h * torch.poisson(h.detach().abs())), r"aten\.poisson at live\.py:\d+"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_model_that_a_run_cannot_follow_is_refused(fault):
    refused(Live(FAULTS[fault][0]), FAULTS[fault][1])


def test_a_fault_behind_a_layer_that_starts_at_zero():
    live = Live(hooked(torch.square))
    nn.init.zeros_(live.model[2].weight)
    refused(live, r"gradient of 0\.weight")


def test_a_fault_that_only_a_later_example_reaches():
    live = Live(applying(lambda h: -h if len(h) == 20 and not torch.compiler.is_exporting() else h))
    assert live.export().proved
    refused(
        live,
        "cannot take example 2",
        example=[live.example, tuple(torch.tensor(each[:20]) for each in live.data.values())],
    )


HARMLESS = {
    "a counter": around(lambda: Counting(lambda h, calls: h.tanh())),
    "a hook that only looks": hooked(lambda g: None),
    "a value that is only logged": applying(lambda h: (h.mean().item(), h.tanh())[1]),
    "a draw that changes nothing": applying(lambda h: h if random.random() < 0 else h.tanh()),
    "confident logits": Setup(
        inputs=lambda rows: 100 * torch.randn(rows, 4),
        model=lambda: nn.Sequential(nn.Linear(4, 3)),
        criterion=nn.BCEWithLogitsLoss(pos_weight=torch.tensor([1.0, 4, 9])),
        targets=lambda output: torch.rand_like(output).round(),
    ),
}


@pytest.mark.parametrize("case", HARMLESS)
def test_no_false_alarm(case):
    Live(HARMLESS[case]).assert_continues()


def test_it_leaves_everything_as_it_was():
    noisy = functools.partial(
        Counting, lambda h, _: functional.dropout(h + 0 * random.random() * np.random.rand(), 0.3)
    )
    live = Live(around(lambda: nn.Sequential(nn.BatchNorm1d(8), noisy())))
    live.model[0].eval()

    def everything():
        tensors = [live.loop.state(), [weight.grad for weight in live.model.parameters()], torch.get_rng_state()]
        others = [[layer.training for layer in live.model.modules()], live.model[1][1].calls, random.getstate()]
        return copy.deepcopy(tensors), [*others, repr(np.random.get_state())]

    before = everything()
    assert live.export().proved
    torch.testing.assert_close(*(each[0][1:] for each in (everything(), before)), rtol=0, atol=0)
    assert everything()[1] == before[1] and str(everything()[0][0]) == str(before[0][0])


def test_inspect_says_what_was_proved(tmp_path):
    live, path = Live(hooked(lambda g: None)), tmp_path / "run.onnx"
    live.export(path)
    assert "each gradient and each statistic are PyTorch's" in run("inspect", path).stdout
    assert "The update is Adam's" in inspect(path)["proved"][1]
    assert Live(hooked(torch.square)).export(prove=False).proved == ["Nothing: it was exported with prove=False."]


def test_an_axis_varies_only_if_that_is_proved():
    live = Live(applying(lambda h: h / int(h.shape[0])))
    exported = live.export()
    assert exported.description["shapes"]["x"] == [6, 4]
    short = {name: array[:4] for name, array in live.data.items()}
    with pytest.raises(onnx_resume.Error, match="has 4 rows, and the run takes exactly 6"):
        exported.trainer().step(short)
    with pytest.raises(onnx_resume.Error, match=r"needs \[6, 4\]"):
        exported.to_torch().model(short["x"])

    live = Live(Setup(model=lambda: nn.Sequential(nn.Linear(4, 3), Apply(lambda h: h.mean(1))), inputs=floats(5, 4)))
    assert live.export().description["shapes"]["x"][1] < 0
    assert live.export(dynamic_shapes={"x": {0: torch.export.Dim.AUTO}}).description["shapes"]["x"][1] == 5
    refused(live, "keys are among", dynamic_shapes={"z": None})
    live.assert_continues(example=[(live.example[0][:, :length], live.example[1]) for length in (1, 4)])


def test_the_mode_of_a_validated_model_is_found_or_asked():
    live = Live(around(lambda: nn.BatchNorm1d(8)))
    live.model.eval()
    live.assert_continues()

    live = Live(around(lambda: nn.Dropout(0.5), prepare=nn.Module.eval))
    refused(live, "Pass training=True")
    live.assert_continues(training=False)


def test_nothing_that_the_user_says_is_ignored():
    live = Live(Setup())
    refused(live, "no option `clip_norm`", clip_norm=1)
    refused(live, "`no_decay` does not apply", no_decay=["*.bias"])
    scheduler = lr_scheduler.StepLR(torch.optim.SGD([torch.ones(1)]), 1)
    refused(live, "no option `lr_scheduler`. Did you mean `scheduler`", lr_scheduler=scheduler)
    refused(live, "`schedule` cannot be a StepLR", schedule=scheduler)
    refused(live, "`scheduler` is a dict", scheduler={"scheduler": None})
    assert np.array_equal(*(each.state()["0.weight"] for each in after_a_step(live.export(freeze={"0.weight"}), live)))


def after_a_step(exported, live):
    trainer = exported.trainer()
    in_runtime(exported, live.data, trainer)
    return exported, trainer.to_run()


def test_only_our_error_leaves():
    live = Live(Setup())
    refused(live, "cannot export", loss=lambda output, y: output.missing)
    refused(live, "example holds a ndarray", example=tuple(each.numpy() for each in live.example))
    refused(live, "cannot export", example=(torch.ones(2, 5), live.example[1]))


def normalized(rate=0.2, momentum=0.3):
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8, momentum=momentum), nn.Dropout(rate), nn.Linear(8, 3))


def frozen_statistics():
    module = normalized()
    module[1].train = lambda mode=True: module[1]
    module[1].training = False
    return module


def with_hook():
    module = normalized()
    module[3].weight.register_hook(lambda gradient: gradient / 2)
    return module


PORTS = {
    "another rate": (lambda: normalized(rate=0.3), r"that of '2' \(Dropout\)"),
    "no dropout": (lambda: normalized(rate=0), "does not train as the run does"),
    "another momentum": (lambda: normalized(momentum=0.1), r"change of 1\.running_mean differs by 200%"),
    "frozen statistics": (frozen_statistics, r"that of '1' \(BatchNorm1d\)"),
    "another gradient": (with_hook, r"gradient of 3\.weight"),
}


@pytest.mark.parametrize("difference", PORTS)
def test_a_module_that_trains_differently_is_refused_and_left_alone(difference):
    exported, module = Live(Setup(model=normalized)).export(), PORTS[difference][0]()
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(onnx_resume.Error, match=PORTS[difference][1]):
        exported.to_torch(module)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    for accepted in (exported.to_torch(normalized()), exported.to_torch(module, prove=False)):
        assert np.array_equal(accepted.model[0].weight.detach(), exported.state()["0.weight"])


def test_dropout_that_the_run_lacks_is_refused():
    with pytest.raises(onnx_resume.Error, match="does not train as the run does"):
        Live(Setup()).export().to_torch(mlp().append(nn.Dropout()))
