"""What a checkpoint does not record is read from evidence, or asked."""

import copy
import pickle
import shlex

import lightning
import numpy as np
import onnx_resume
import pytest
import torch
from lightning.pytorch import callbacks
from scenarios import BATCH, STEPS_BEFORE
from support.command import CURVE, batches, inspect, run, train
from support.live import Live, around
from support.resuming import in_runtime, in_torch
from support.sampling import sampled
from support.torch_runs import Loop, Setup, Stopped, export_graph, ids, make_data, mlp, rows
from torch import nn
from torch.nn import functional
from torch.optim import lr_scheduler
from torch.optim.swa_utils import AveragedModel


def asked(stopped, *flags):
    """The refusal. Nothing is written."""
    output = stopped.folder / "asked.onnx"
    arguments = ("export", stopped.checkpoint, "--graph", stopped.graph, "--loss", "mse", *flags, "-o", output)
    message = run(*arguments, status=1, plain_loop=False).stderr
    assert "--plain-loop" in message and not output.exists()
    return message


def assert_continues(stopped, *flags):
    warm, cold = (train(stopped.export(*flags, *more), stopped.data, BATCH)[0] for more in ((), ("--fresh-optimizer",)))
    expected = stopped.uninterrupted()
    np.testing.assert_allclose(warm, expected, **CURVE)
    assert stopped.setup.stateless or not np.allclose(cold, expected, **CURVE)


def saving(**entries):
    """Entries to add to the checkpoint, each a function of the loop. One that gives None is left out."""

    def save(loop, path):
        state = loop.state() | {key: make(loop) for key, make in entries.items()}
        torch.save({key: value for key, value in state.items() if value is not None}, path)

    return save


def momentum(model):
    return torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)


def test_one_refusal_lists_all_questions_and_each_answer_takes_one_away(tmp_path):
    stopped = Stopped(Setup(clip=0.1), tmp_path)
    (tmp_path / "names.txt").write_text("\n".join(name for name, _ in stopped.loop.model.named_parameters()))
    answers = {"--clip-global-norm": 0.1, "--schedule": "hold", "--param-names": tmp_path / "names.txt"}
    for option, value in answers.items():
        message = asked(stopped, option, value)
        assert [each for each in answers if each not in message] == [option]
    assert_continues(stopped)
    described = inspect(stopped.export())
    assert "clips the gradients to a global norm of 0.1" in described["answers"][0]
    assert "The learning rate is constant." in described["answers"] and not described["assumptions"]
    with pytest.raises(onnx_resume.Error, match=r"(?s)clip_global_norm=N.*plain_loop=True"):
        onnx_resume.export(stopped.checkpoint, graph=stopped.graph, loss="mse")


def test_a_new_run_inspect_and_diff_ask_nothing(tmp_path):
    stopped = Stopped(Setup(), tmp_path)
    run(*stopped.arguments("--fresh-optimizer"), "-o", tmp_path / "run.onnx", plain_loop=False)
    assert any("clip" in each for each in inspect(stopped.checkpoint, "--no-graph")["questions"])
    run("diff", stopped.checkpoint, stopped.checkpoint)
    torch.save(Loop(Setup()).state(), stopped.checkpoint)
    run(*stopped.arguments(), "-o", tmp_path / "run.onnx", plain_loop=False)


def test_a_question_whose_answer_changes_nothing_is_not_asked(tmp_path):
    assert "clip" not in asked(Stopped(Setup(optimizer=lambda model: torch.optim.Rprop(model.parameters())), tmp_path))


def test_a_factor_of_the_loss(tmp_path):
    setup = Setup(optimizer=momentum, criterion=lambda output, y: 0.3 * functional.mse_loss(output, y))
    assert_continues(Stopped(setup, tmp_path), "--loss-factor", 0.3)


@pytest.mark.parametrize("stateless", [False, True])
def test_a_batch_normalization_that_saw_no_batch_is_in_eval_mode(tmp_path, stateless):
    optimizer = (lambda model: torch.optim.SGD(model.parameters(), 0.05)) if stateless else momentum
    setup = around(lambda: nn.BatchNorm1d(8), optimizer=optimizer, prepare=lambda m: m[1].eval(), stateless=stateless)
    assert_continues(stopped := Stopped(setup, tmp_path))
    assert any("never seen a batch" in each for each in inspect(stopped.export())["evidence"])


def test_one_that_stopped_seeing_batches_is_asked_about_with_flags_to_paste(tmp_path):
    setup = around(lambda: nn.BatchNorm1d(8), before_step=lambda loop: loop.model[1].train(loop.steps < 3))
    stopped = Stopped(setup, tmp_path)
    flags = shlex.split(asked(stopped, "--plain-loop").rpartition("   ")[2])
    assert flags == ["--freeze", "1.running_mean"]
    assert_continues(stopped, *flags)


class Beside(nn.Module):
    def __init__(self, detaches):
        super().__init__()
        self.side, self.detaches = nn.Linear(8, 8).requires_grad_(detaches), detaches

    def forward(self, h):
        side = self.side(h).tanh()
        return h + (side.detach() if self.detaches else side)


def test_a_weight_without_gradients_may_lie_behind_a_detach(tmp_path):
    for detaches in (True, False):
        stopped = Stopped(around(lambda detaches=detaches: Beside(detaches)), tmp_path)
        assert "behind a detach()" in asked(stopped, "--plain-loop")
    assert_continues(stopped, "--freeze", "1.side.*")


def test_a_padding_row_is_asked_about_only_if_a_row_may_be_one(tmp_path):
    def setup(used):
        return Setup(model=lambda: nn.Sequential(nn.Embedding(6, 3)), inputs=ids(used, 4), axes=(0, 1))

    assert "--padding-idx '0.weight=ROW'" in asked(Stopped(setup(5), tmp_path))
    assert "--padding-idx" not in asked(Stopped(setup(6), tmp_path))


TIMM = {"param_group_field": "lr", "base_values": [0.02], "t_initial": 10}
SKIPPED = {
    "a lost state": (saving(optimizer=lambda loop: Setup().optimizer(loop.model).state_dict()), "--fresh-optimizer"),
    "only an average": (saving(model=lambda _: None, ema=lambda loop: loop.model.state_dict()), "are an average"),
    "an AveragedModel": (saving(model=lambda loop: AveragedModel(loop.model).state_dict()), "are an average"),
    "a scheduler by its structure": (saving(other=lambda _: [TIMM]), "'other.0' looks like a scheduler"),
    "a scheduler by its name": (saving(lr_sched=lambda _: {"done": 7}), "'lr_sched' looks like a scheduler"),
    "a teacher": (saving(teacher=lambda loop: copy.deepcopy(loop.model).state_dict()), "--ignore-key 'teacher'"),
    "a complex buffer": (
        saving(model=lambda loop: loop.model.state_dict() | {"turn": torch.ones(2) * 1j}),
        "model.turn",
    ),
    "a sparse buffer": (
        saving(model=lambda loop: loop.model.state_dict() | {"a": torch.eye(2).to_sparse()}),
        "model.a",
    ),
}


@pytest.mark.parametrize("case", SKIPPED)
def test_plain_loop_overrules_no_evidence(tmp_path, case):
    stopped = Stopped(Setup(), tmp_path, SKIPPED[case][0])
    assert SKIPPED[case][1] in run(*stopped.arguments(), "-o", tmp_path / "run.onnx", status=1).stderr


def test_an_average_is_left_out_only_by_name(tmp_path):
    stopped = Stopped(Setup(), tmp_path, saving(model_ema=lambda loop: copy.deepcopy(loop.model).state_dict()))
    assert "--ignore-key 'model_ema'" in asked(stopped)
    assert "model_ema" not in asked(stopped, "--ignore-key", "model_ema")


def test_a_scheduler_that_was_not_saved_shows_before_it_has_acted(tmp_path):
    setup = Setup(scheduler=lambda optimizer: lr_scheduler.StepLR(optimizer, 10, 0.5))
    stopped = Stopped(setup, tmp_path, saving(scheduler=lambda _: None))
    assert "A scheduler was on the optimizer" in asked(stopped, "--plain-loop")
    assert_continues(stopped, "--schedule", "StepLR:step_size=10,gamma=0.5")


def test_a_save_before_the_schedulers_step(tmp_path):
    def behind(loop, path):
        earlier = Loop(loop.setup)
        earlier.train(rows(make_data(loop.setup, earlier.model), 0, STEPS_BEFORE - 1))
        state = loop.state() | {"scheduler": earlier.scheduler.state_dict()}
        state["optimizer"]["param_groups"] = earlier.optimizer.state_dict()["param_groups"]
        torch.save(state, path)

    setup = Setup(optimizer=momentum, scheduler=lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.8))
    stopped = Stopped(setup, tmp_path, behind)
    assert "stepped 6 times in 7 updates" in asked(stopped, "--plain-loop")
    assert_continues(stopped, "--steps-per-epoch", 1)


def test_optimizers_at_different_paces(tmp_path):
    def two(model):
        return [torch.optim.Adam(part.parameters(), 0.02, eps=1e-3) for part in (model[0], model[2:])]

    live = Live(Setup(optimizer=two))
    live.optimizer.step()
    with pytest.raises(onnx_resume.Error, match="One optimizer has taken fewer steps"):
        live.export(optimizer=live.loop.optimizers, plain_loop=True)
    resumed = live.export(optimizer=live.loop.optimizers, train=["2.*", "4.*"])
    np.testing.assert_allclose(in_runtime(resumed, live.data), live.loop.train(live.data), **CURVE)


class Lit(lightning.LightningModule):
    def __init__(self, frequency):
        super().__init__()
        self.net, self.frequency, self.losses = mlp(), frequency, []

    def training_step(self, batch, _):
        self.losses.append((loss := functional.mse_loss(self.net(batch["x"]), batch["y"])).item())
        return loss

    def configure_optimizers(self):
        optimizer = Setup().optimizer(self)
        scheduler = {"scheduler": lr_scheduler.ExponentialLR(optimizer, 0.5), "frequency": self.frequency}
        return {"optimizer": optimizer, "lr_scheduler": scheduler}


LIGHTNING = {
    "every second epoch": (2, list, "stepped 1 times in 2 epochs", ("--steps-per-epoch", 6)),
    "an average": (1, lambda: [callbacks.EMAWeightAveraging(decay=0.8)], None, ()),
    "SWA": (1, lambda: [callbacks.StochasticWeightAveraging(0.002, 4)], "callbacks.StochasticWeightAveraging", None),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", LIGHTNING)
def test_lightning(tmp_path, case):
    frequency, others, question, answer = LIGHTNING[case]
    torch.manual_seed(0)
    module, data = Lit(frequency), make_data(Setup(), mlp(), 3)
    saver = callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1, auto_insert_metric_name=False)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=6, callbacks=[*others(), saver], **quiet)
    trainer.fit(module, torch.utils.data.DataLoader(batches(data, BATCH), batch_size=None))
    graph = export_graph(module.net, torch.tensor(data["x"][:2]), tmp_path / "graph.onnx")
    arguments = ("export", tmp_path / "1.ckpt", "--graph", graph, "--loss", "mse", "-o", tmp_path / "run.onnx")
    if question:
        assert question in run(*arguments, status=1).stderr
    if answer is not None:
        run(*arguments, *answer)
        losses = train(tmp_path / "run.onnx", data, BATCH, "--epochs", 4)[0]
        np.testing.assert_allclose(losses, module.losses[6:], **CURVE)


def test_a_live_loop_is_asked_about_clipping_unless_its_gradients_tell():
    assert any("does not clip" in each for each in Live(Setup()).export().evidence)
    clipping, cleared = Live(Setup(clip=1e9)), Live(Setup())
    cleared.optimizer.zero_grad()
    for live in (clipping, cleared):
        with pytest.raises(onnx_resume.Error, match=r"Does it clip gradients\? +clip_global_norm=N"):
            live.export()
    assert cleared.export(plain_loop=True).answers == ["The loop neither clips gradients nor scales the loss."]
    new = Loop(Setup(optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.1)))
    assert onnx_resume.export(new.model, optimizer=new.optimizer, graph=False).step == 0


# Each rate follows from the one before, so no formula of the count gives it.
TABULATED = Setup(scheduler=lambda optimizer: lr_scheduler.MultiplicativeLR(optimizer, lambda step: step / (1 + step)))


def test_a_table_of_rates_ends_in_a_refusal():
    live = Live(TABULATED)
    exported, bare = (live.export(schedule_steps=3, graph=graph) for graph in (True, False))
    trainer, expected = exported.trainer(), live.loop.train(live.data)
    np.testing.assert_allclose(in_runtime(exported, rows(live.data, 0, 4), trainer), expected[:4], **CURVE)
    before = trainer.to_run().state()
    with pytest.raises(onnx_resume.Error, match="larger schedule_steps"):
        in_runtime(exported, rows(live.data, 4), trainer)
    np.testing.assert_equal(trainer.to_run().state(), before)
    with pytest.raises(onnx_resume.Error, match="larger schedule_steps"):
        in_torch(exported, exported.to_torch(), live.data)

    trainer, gradients = bare.trainer(), {f"gradient/{key}": each for key, each in live.model.state_dict().items()}
    with pytest.raises(onnx_resume.Error, match="larger schedule_steps"):
        [trainer.step(gradients) for _ in range(5)]
    assert trainer.to_run().step == STEPS_BEFORE + 4


@pytest.mark.parametrize("backend", sampled(["keras3", "jax", "torch"], lambda _: [0], repr))
def test_it_ends_in_keras_too(recorder, tmp_path, backend):
    live = Live(TABULATED)
    live.export(path := tmp_path / "run.onnx", schedule_steps=3)
    np.savez(data := tmp_path / "data.npz", **live.data)
    losses = recorder.call(backend, "keras_loops.resume", path=path, data=data, last=4)["losses"]
    np.testing.assert_allclose(losses, live.loop.train(live.data)[:4], **CURVE)
    with pytest.raises(AssertionError, match="schedule has ended"):
        recorder.call(backend, "keras_loops.resume", path=path, data=data)


def test_import_asks_for_what_the_loop_must_do(tmp_path):
    setup = Setup(clip=0.1, scheduler=lambda optimizer: lr_scheduler.StepLR(optimizer, 1, 0.5), epoch=3)
    importing = ("import", Stopped(setup, tmp_path).export(), "--to", "torch", "-o", tmp_path / "back.pt")
    message = run(*importing, status=1).stderr
    assert "clip_grad_norm_ with 0.1   --loop-clips" in message and "--steps-per-epoch 3" in message
    assert "--loop-clips" not in run(*importing, "--loop-clips", status=1).stderr
    assert not (tmp_path / "back.pt").exists()
    run(*importing, "--loop-clips", "--steps-per-epoch", 3)


@pytest.mark.parametrize("copier", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_hooked_optimizer_survives_a_copy_of_a_copy(record, tmp_path, copier):
    recording = record("keras3", "adam")
    resumed = onnx_resume.load(recording.export(tmp_path / "run.onnx")).to_torch(mlp())
    loop = Loop(Setup())
    loop.model, loop.optimizer = copier(copier((resumed.model, resumed.optimizer)))
    loop.optimizers = [loop.optimizer]
    assert type(loop.optimizer) is torch.optim.Adam
    np.testing.assert_allclose(loop.train(recording.data), recording.expected["losses"], **CURVE)
    with pytest.raises(onnx_resume.Error, match="has lost its run"):
        onnx_resume.export(loop.model, optimizer=loop.optimizer, graph=False)


def test_reduce_lr_on_plateau_comes_back_and_is_held_only_on_request(tmp_path):
    live = Live(Setup())
    plateau = lr_scheduler.ReduceLROnPlateau(live.optimizer, factor=0.5, patience=2)
    for metric in (1, 2):
        plateau.step(metric)
    live.export(path := tmp_path / "run.onnx", scheduler=plateau)
    with pytest.raises(onnx_resume.Error, match="hold_rate=True"):
        onnx_resume.load(path).trainer()
    with pytest.raises(AssertionError, match="--hold-rate"):
        train(path, live.data, BATCH)
    np.testing.assert_allclose(train(path, live.data, BATCH, "--hold-rate")[0], live.loop.train(live.data), **CURVE)

    resumed = onnx_resume.load(path).to_torch()
    resumed.plateau.step(3)
    resumed = resumed.to_run().to_torch()
    assert resumed.optimizer.param_groups[0]["lr"] == 0.02
    resumed.plateau.step(3)
    assert resumed.to_run().to_torch().optimizer.param_groups[0]["lr"] == pytest.approx(0.01)
    onnx_resume.export(resumed.model, optimizer=resumed.optimizer, schedule="hold").trainer()


def test_keras_asks_only_about_what_it_has_lost(record, tmp_path):
    ordinary, decaying = record("keras3", "adam"), record("keras3", "adamw")
    run("export", ordinary.checkpoint, "-o", tmp_path / "run.onnx", plain_loop=False)
    message = run("export", decaying.checkpoint, "-o", tmp_path / "run.onnx", status=1, plain_loop=False).stderr
    assert "exclude_from_weight_decay" in message and message.count("?") == 1


def test_the_backend_shows_or_is_asked(record, tmp_path):
    def export(backend, name, status):
        arguments = ("export", record(backend, name).checkpoint, "-o", tmp_path / "run.onnx")
        return run(*arguments, status=status, plain_loop=backend == "jax")

    assert "the backend was tensorflow" in export("keras3", "adam_embedding", 0).stdout
    assert "the torch backend" in export("torch", "adam", 0).stdout
    assert "--keras-backend" in export("jax", "adam_embedding_dense", 1).stderr
