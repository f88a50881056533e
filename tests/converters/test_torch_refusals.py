"""What a PyTorch checkpoint and its graph cannot settle is refused, and the remedy that is named works."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from scenarios import BATCH
from scenarios.torch_setups import IMAGES, SCHEDULERS, SEQUENCES, SETUPS, Lambda, recurrent, using
from support.command import CURVE, inspect, refusal, run, train
from support.torch_runs import SCRIPT_DEFAULTS, Setup, Stopped, export_graph, mlp
from torch import nn, optim
from torch.optim import lr_scheduler as schedulers


def refused(stopped, *args):
    return refusal(*stopped.arguments(*args), output=stopped.folder / "none.onnx")


def continues(stopped, *args):
    np.testing.assert_allclose(train(stopped.export(*args), stopped.data, BATCH)[0], stopped.uninterrupted(), **CURVE)


def edited(edit):
    def save(loop, path):
        state = loop.state()
        edit(state)
        torch.save(state, path)

    return save


def test_groups_of_equal_shapes_need_names(tmp_path):
    stopped = Stopped(
        Setup(
            optimizer=lambda model: optim.Adam(
                [{"params": model[i].parameters(), "lr": 0.01 * (i + 1)} for i in (4, 2, 0)]
            )
        ),
        tmp_path,
    )
    assert (
        "ambiguous" in (message := refused(stopped)) and "0.weight, 2.weight" in message and "--param-names" in message
    )
    (tmp_path / "names").write_text("".join(f"{i}.{role}\r\n" for i in (2, 4, 0) for role in ("weight", "bias")))
    assert "shape" in refused(stopped, "--param-names", tmp_path / "names")
    (tmp_path / "names").write_text("".join(f"module.{i}.{role}\r\n" for i in (4, 2, 0) for role in ("weight", "bias")))
    continues(stopped, "--param-names", tmp_path / "names")


def test_groups_that_differ_in_decay_need_only_a_glob(tmp_path):
    def optimizer(model):
        named = dict(model.named_parameters())
        groups = [[p for name, p in named.items() if name.endswith("bias") == exempt] for exempt in (False, True)]
        return optim.AdamW([{"params": groups[0]}, {"params": groups[1], "weight_decay": 0}], 0.02, weight_decay=0.3)

    stopped = Stopped(
        Setup(model=lambda: nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 3)), optimizer=optimizer),
        tmp_path,
    )
    assert "--no-decay" in refused(stopped)
    continues(stopped, "--no-decay", "*bias")


def test_a_layer_that_was_left_out(tmp_path):
    assert "--freeze" in refused(Stopped(replace(SETUPS["left_out"], args=()), tmp_path))


def test_equal_values_under_made_up_names(tmp_path):
    def symmetric(loop, path):
        with torch.no_grad():
            loop.model[0].weight.copy_(loop.model[0].weight + loop.model[0].weight.T)
        torch.save(loop.state(), path)

    stopped = Stopped(Setup(**SEQUENCES, exporter=SCRIPT_DEFAULTS), tmp_path, symmetric)
    name = next(tensor.name for tensor in onnx.load(stopped.graph).graph.initializer if "MatMul" in tensor.name)
    assert "ambiguous" in (message := refused(stopped)) and f"{name} transposed" in message
    (tmp_path / "names").write_text(f"0.weight = {name} transposed")
    continues(stopped, "--param-names", tmp_path / "names")


@pytest.mark.parametrize(
    ("setup", "named"),
    [
        (Setup(**IMAGES), "1.weight"),
        (
            Setup(
                model=lambda: nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4, affine=False)),
                inputs=IMAGES["inputs"],
            ),
            "0.weight",
        ),
        (Setup(model=recurrent(nn.LSTM), **SEQUENCES), "rnn.weight_ih_l0"),
    ],
)
def test_folded_parameters_are_named(tmp_path, setup, named):
    message = refused(Stopped(replace(setup, exporter=SCRIPT_DEFAULTS), tmp_path))
    assert named in message and "folded" in message and "do_constant_folding=False" in message


def test_a_graph_from_another_step_or_another_model(tmp_path):
    stopped = Stopped(Setup(), tmp_path)
    export_graph(nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)), stopped.example, stopped.graph)
    assert "shape [5, 4] in the graph and [4, 4]" in refused(stopped)
    export_graph(mlp(), stopped.example, stopped.graph)
    continues(stopped)
    assert "another step" in stopped.printed


def test_old_adamw_is_told_from_adam_by_the_user(tmp_path):
    stopped = Stopped(
        SETUPS["adamw"],
        tmp_path,
        edited(lambda state: state["optimizer"]["param_groups"][0].pop("decoupled_weight_decay")),
    )
    assert "--optimizer 'adam|adamw'" in refused(stopped)
    assert "not of Adamax" in refused(stopped, "--optimizer", "adamax")
    continues(stopped, "--optimizer", "adamw")


def test_options_and_slots_that_torch_does_not_have(tmp_path):
    stopped = Stopped(
        Setup(), tmp_path, edited(lambda state: state["optimizer"]["param_groups"][0].update(lr_scale=0.5))
    )
    assert "lr_scale" in refused(stopped)
    switched = edited(lambda state: state["optimizer"]["param_groups"][0].update(caution=True))
    (tmp_path / "switched").mkdir()
    assert "'caution' switched on" in refused(Stopped(Setup(), tmp_path / "switched", switched), "--optimizer", "adam")
    assert "not of RAdam" in refused(stopped, "--optimizer", "radam")
    continues(stopped, "--optimizer", "adam")
    stopped = Stopped(
        Setup(), tmp_path, edited(lambda state: state["optimizer"]["state"][0].update(slow=torch.zeros(4, 4)))
    )
    assert "'slow'" in refused(stopped)


def test_lambda_needs_the_right_schedule(tmp_path):
    stopped = Stopped(Setup(scheduler=lambda o: schedulers.LambdaLR(o, lambda n: 1 - n / 30)), tmp_path)
    assert "--schedule" in refused(stopped)
    assert "gives the learning rate" in refused(stopped, "--schedule", "linear:total=40")
    assert "'totl'" in refused(stopped, "--schedule", "linear:total=30,totl=3")
    assert set(train(stopped.export("--schedule", "hold"), stopped.data, BATCH)[1]) == {
        float(f"{np.float32(0.02 * 23 / 30):.9g}")
    }
    continues(stopped, "--schedule", "linear:total=30")


def test_a_scheduler_that_was_not_saved(tmp_path):
    stopped = Stopped(Setup(scheduler=SCHEDULERS["step"]), tmp_path, edited(lambda state: state.pop("scheduler")))
    assert "not in the checkpoint" in refused(stopped)
    continues(stopped, "--schedule", "StepLR:step_size=4,gamma=0.5")


def test_a_scheduler_of_epochs(tmp_path):
    stopped = Stopped(Setup(scheduler=SCHEDULERS["cosine"], epoch=3), tmp_path)
    stopped.setup = replace(stopped.setup, epoch=1)
    assert "--steps-per-epoch" in refused(stopped)
    assert "Check --steps-per-epoch" in refused(stopped, "--steps-per-epoch", 2)
    continues(stopped, "--steps-per-epoch", 3)


def test_fractions_of_an_epoch(tmp_path):
    def step_scheduler(loop):
        if loop.steps > 0:
            loop.scheduler.step((loop.steps - 1) / 3)

    def save(loop, path):
        step_scheduler(loop)
        torch.save(loop.state(), path)

    stopped = Stopped(
        Setup(
            scheduler=lambda o: schedulers.CosineAnnealingWarmRestarts(o, 1, 2), epoch=99, before_step=step_scheduler
        ),
        tmp_path,
        save,
    )
    stopped.setup = replace(stopped.setup, epoch=3)
    continues(stopped)


def test_a_plateau_keeps_its_rate_and_says_so(tmp_path):
    def save(loop, path):
        scheduler = schedulers.ReduceLROnPlateau(loop.optimizer, patience=0)
        scheduler.step(1.0)
        scheduler.step(2.0)
        torch.save(loop.state() | {"scheduler": scheduler.state_dict()}, path)

    stopped = Stopped(Setup(), tmp_path, save)
    losses = train(stopped.export(), stopped.data, BATCH, "--hold-rate")[0]
    np.testing.assert_allclose(losses, stopped.uninterrupted(), **CURVE)
    assert "ReduceLROnPlateau" in stopped.printed
    run("import", tmp_path / "run.onnx", "--to", "torch", "-o", tmp_path / "back.pt")
    assert torch.load(tmp_path / "back.pt")["scheduler"] == torch.load(stopped.checkpoint)["scheduler"]


def test_another_network_in_the_file(tmp_path):
    def save(loop, path):
        critic = nn.Linear(3, 1)
        optimizer = optim.Adam(critic.parameters())
        critic(torch.ones(3)).backward()
        optimizer.step()
        torch.save(loop.state() | {"critic": critic.state_dict(), "critic_optimizer": optimizer.state_dict()}, path)

    stopped = Stopped(Setup(), tmp_path, save)
    assert "critic.weight" in refused(stopped)
    continues(stopped, "--ignore-key", "critic", "--ignore-key", "critic_optimizer")


def test_a_padding_row_that_is_not_zero(tmp_path):
    stopped = Stopped(replace(SETUPS["padding"], prepare=lambda model: nn.init.normal_(model[0].weight)), tmp_path)
    assert "names no table" in refused(stopped, "--padding-idx", "1.weight=2")
    continues(stopped, "--padding-idx", "0.weight=2")


def test_dropout_has_the_rates_of_the_model(tmp_path):
    """The loss is the mean square of the output, which is 1 / (1 - rate) for an input of ones."""

    def forward(m, x):
        h = (x * m.scale)[:, None, :, None]
        return nn.functional.scaled_dot_product_attention(
            h[:, :, :1], h[:, :, :1], m.drop(h).transpose(2, 3), dropout_p=0.5
        )

    setup = Setup(
        model=lambda: Lambda(forward, scale=nn.Parameter(torch.ones(1)), drop=nn.Dropout(0.2)),
        optimizer=using(optim.SGD, 0.0),
        targets=torch.zeros_like,
    )
    path = Stopped(setup, tmp_path).export()
    data = {"x": np.ones((8000, 4), "float32"), "y": np.zeros((8000, 1, 1, 4), "float32")}
    losses = train(path, data, 2000)[0]
    assert len(set(losses)) == 4 and np.mean(losses) == pytest.approx(1 / 0.8 / 0.5, rel=0.05)
    assert train(path, data, 2000, "--no-dropout")[0] == [1.0] * 4


@pytest.mark.parametrize(
    ("setup", "save", "args", "words"),
    [
        (Setup(), lambda loop, path: torch.save(loop.model.state_dict(), path), (), "no optimizer"),
        (Setup(), lambda loop, path: torch.save(loop.optimizer.state_dict(), path), (), "no state_dict of a model"),
        (Setup(), lambda loop, path: torch.jit.script(loop.model).save(path), (), "TorchScript"),
        (Setup(), edited(lambda state: state["optimizer"]["param_groups"][0].update(history_size=3)), (), "LBFGS"),
        (Setup(), None, ("--freeze", "nothing*"), "matches no"),
        (Setup(), None, ("--keras-backend", "jax"), "does not apply"),
        (Setup(loss="my_loss"), None, (), "neither an output"),
        (Setup(), edited(lambda state: state["model"].update({"0.weight_u": torch.ones(9)})), (), "spectral"),
    ],
)
def test_refusals(tmp_path, setup, save, args, words):
    assert words in refused(Stopped(setup, tmp_path, save), *args)


def test_without_a_graph(tmp_path):
    stopped = Stopped(Setup(), tmp_path)
    assert "--graph" in refusal("export", stopped.checkpoint, output=tmp_path / "none.onnx")
    assert inspect(stopped.checkpoint)["parameters"][0]["slots"] == {"m": "0.weight/m", "v": "0.weight/v"}
    run("export", stopped.checkpoint, "--no-graph", "-o", tmp_path / "run.onnx")
    run("import", tmp_path / "run.onnx", "--to", "torch", "-o", tmp_path / "back.pt")
    torch.testing.assert_close(
        torch.load(tmp_path / "back.pt")["optimizer"]["state"], stopped.loop.optimizer.state_dict()["state"]
    )


@pytest.mark.parametrize("zipped", [True, False])
def test_a_damaged_file_never_crashes(tmp_path, zipped):
    stopped = Stopped(
        SETUPS["schedule_sequential"],
        tmp_path,
        lambda loop, path: torch.save(loop.state(), path, _use_new_zipfile_serialization=zipped),
    )
    whole, random = stopped.checkpoint.read_bytes(), np.random.default_rng(0)
    for position in random.integers(len(whole), size=40):
        flipped = whole[:position] + bytes([whole[position] ^ 1 << random.integers(8)]) + whole[position + 1 :]
        for damaged, statuses in ((whole[:position], {1}), (flipped, {0, 1})):
            stopped.checkpoint.write_bytes(damaged)
            assert run(*stopped.arguments(), "-o", tmp_path / "run.onnx", status=None).returncode in statuses


@pytest.mark.parametrize("name", ["step", "cosine", "warm_restarts", "one_cycle", "sequential"])
def test_no_number_in_a_scheduler_crashes_export_or_import(tmp_path, name):
    stopped = Stopped(SETUPS[f"schedule_{name}"], tmp_path)
    state, output = stopped.loop.state(), tmp_path / "run.onnx"
    for key in [key for key, value in state["scheduler"].items() if type(value) in (int, float)]:
        for value in (0, 0.5, -1, 2**62, 1e300):
            torch.save(state | {"scheduler": state["scheduler"] | {key: value}}, stopped.checkpoint)
            done = run(*stopped.arguments(), "-o", output, status=None)
            if done.returncode == 0:
                done = run("import", output, "--to", "torch", "-o", tmp_path / "back.pt", status=None)
            assert done.returncode in (0, 1), (key, value)


def test_a_schedule_past_the_limit(tmp_path):
    stopped = Stopped(SETUPS["schedule_warm_restarts"], tmp_path, edited(lambda s: s["scheduler"].update(T_0=2**62)))
    assert "the limit is 9007199254740992" in refused(stopped)


@pytest.mark.parametrize(
    "old, new, words",
    [('"schedulers"', '"schedulerz"', "malformed"), ('"T_0"', '"_ticks":0,"T_0"', "epochs of 0 steps")],
)
def test_a_damaged_layout_in_the_manifest(tmp_path, old, new, words):
    path = Stopped(SETUPS["schedule_warm_restarts"], tmp_path).export()
    model = onnx.load(path)
    (entry,) = (entry for entry in model.metadata_props if '"layout"' in entry.value)
    entry.value = entry.value.replace(old, new)
    onnx.save(model, path)
    run("check", path, "--reseal")
    assert words in refusal("import", path, "--to", "torch", output=tmp_path / "back.pt")


@pytest.mark.parametrize(
    "scheduler",
    [
        lambda o: schedulers.SequentialLR(o, [schedulers.LinearLR(o, 0.1), schedulers.ExponentialLR(o, 0.7)], [9.5]),
        lambda o: schedulers.StepLR(o, 9.5),
        lambda o: schedulers.ConstantLR(o, 0.3, 9.5),
        lambda o: schedulers.LinearLR(o, 0.1, 1, 9.5),
        lambda o: schedulers.PolynomialLR(o, 9.5),
    ],
)
def test_a_count_between_two_steps(tmp_path, scheduler):
    stopped = Stopped(Setup(scheduler=scheduler), tmp_path)
    assert "is 9.5, between two steps" in refused(stopped)
    stopped.export("--schedule", "hold")


@pytest.mark.parametrize("kind", [schedulers.ConstantLR, schedulers.LinearLR])
def test_a_count_between_two_steps_that_is_past(tmp_path, kind):
    continues(Stopped(Setup(scheduler=lambda o: kind(o, total_iters=3.5)), tmp_path))
