"""What a PyTorch checkpoint holds beside plain weights and optimizer state, and what its files show of the loop."""

import accelerate
import lightning
import numpy as np
import onnx_resume
import pytest
import schedulefree
import torch
import transformers
from scenarios import BATCH, STEPS_BEFORE
from support.command import CURVE, TENSORS, refusal, run, train
from support.resuming import assert_only_warm_continues
from support.torch_runs import Loop, Setup, Stopped, export_graph, mlp, rows
from torch.optim import swa_utils


def assert_continues(stopped, *args, expected=None):
    warm, cold = (
        train(stopped.export(*args, *flags), stopped.data, BATCH)[0] for flags in ((), ("--fresh-optimizer",))
    )
    assert_only_warm_continues(warm, cold, stopped.uninterrupted() if expected is None else expected)


SCHEDULE_FREE = {
    "adamw": lambda each: schedulefree.AdamWScheduleFree(each, 0.03, eps=1e-3, weight_decay=0.1, warmup_steps=10, r=1),
    "radam": lambda each: schedulefree.RAdamScheduleFree(each, 0.05, betas=(0.8, 0.9), eps=1e-3, weight_decay=0.1),
    "sgd": lambda each: schedulefree.SGDScheduleFree(each, 0.2, weight_decay=0.05, warmup_steps=3),
}


@pytest.mark.parametrize("in_eval_mode", [True, False])
@pytest.mark.parametrize("name", SCHEDULE_FREE)
def test_schedule_free(tmp_path, name, in_eval_mode):
    def save(loop, path):
        if in_eval_mode:
            loop.optimizer.eval()
        torch.save(loop.state(), path)

    setup = Setup(
        optimizer=lambda model: SCHEDULE_FREE[name](model.parameters()), before_step=lambda loop: loop.optimizer.train()
    )
    stopped = Stopped(setup, tmp_path, save)
    assert_continues(stopped, expected=(expected := stopped.uninterrupted()))
    half_way = train(stopped.export(), rows(stopped.data, 0, 4), BATCH)[2]
    run("import", half_way, "--to", "torch", "-o", tmp_path / "back.pt")
    np.testing.assert_allclose(
        Loop(setup).load(tmp_path / "back.pt").train(rows(stopped.data, 4)), expected[4:], **CURVE
    )


def test_an_average_goes_on_if_its_decay_is_given(tmp_path):
    def prepare(model):
        nonlocal average
        average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.8))

    def adam(model):
        optimizer = Setup.optimizer(model)
        optimizer.register_step_post_hook(lambda *_: average.update_parameters(model))
        return optimizer

    def save(loop, path):
        torch.save({"smooth": average.state_dict()} | loop.state(), path)

    average = None
    stopped = Stopped(Setup(prepare=prepare, optimizer=adam), tmp_path, save)
    assert "--average-decay" in run(*stopped.arguments("-o", tmp_path / "a.onnx"), status=None, plain_loop=False).stderr
    assert_continues(stopped, "--average-decay", 0.8)
    trained = train(stopped.export("--average-decay", 0.8), stopped.data, BATCH)[2]
    for target in ("trainer", "lightning"):
        assert "--to torch" in refusal(
            "import", trained, "--to", target, "--steps-per-epoch", 1, output=tmp_path / "no"
        )
    run("import", trained, "--to", "torch", "-o", tmp_path / "back.pt")
    torch.testing.assert_close(
        torch.load(tmp_path / "back.pt")["model_ema"], dict(average.module.state_dict()), **TENSORS
    )


@pytest.mark.filterwarnings("ignore")
def test_lightnings_weight_averaging(tmp_path):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.losses = mlp(), []

        def training_step(self, batch):
            loss = torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])
            self.losses.append(loss.item())
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)

    def fit(folder, **options):
        callbacks, module = lightning.pytorch.callbacks, Module()
        averaging = callbacks.WeightAveraging(multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.8))
        saver = callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
        trainer = lightning.Trainer(max_epochs=5, callbacks=[averaging, saver], **quiet)
        trainer.fit(module, torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), BATCH), **options)
        trainer.save_checkpoint(folder / "after.ckpt")
        return module

    torch.manual_seed(0)
    x, y = torch.randn(4 * BATCH, 4), torch.randn(4 * BATCH, 3)
    whole = fit(tmp_path)
    options = ("--graph", export_graph(whole.net, x[:2], tmp_path / "graph.onnx"), "--loss", "mse")
    curves = []
    for name, flags in (("cold", ["--fresh-optimizer"]), ("run", ["--average-decay", 0.8])):
        run("export", tmp_path / "epoch=1.ckpt", *options, *flags, "-o", path := tmp_path / f"{name}.onnx")
        curves.append(train(path, {"x": x, "y": y}, BATCH, "--epochs", 2)[0])
    assert_only_warm_continues(curves[1], curves[0], whole.losses[8:16])

    run("import", tmp_path / "run_next.onnx", "--to", "lightning", "-o", tmp_path / "back.ckpt")
    back = fit(tmp_path / "back", ckpt_path=tmp_path / "back.ckpt")
    np.testing.assert_allclose(back.losses, whole.losses[16:], **CURVE)
    torch.testing.assert_close(back.state_dict(), whole.state_dict(), **TENSORS)
    assert "are an average" in refusal("export", tmp_path / "after.ckpt", *options, output=tmp_path / "none.onnx")


def test_a_linear_schedule_that_ends_within_its_warmup(tmp_path):
    setup = Setup(scheduler=lambda optimizer: transformers.get_linear_schedule_with_warmup(optimizer, 12, 5))
    assert_continues(Stopped(setup, tmp_path), "--schedule", "linear:warmup=12,total=5")


def test_an_integer_parameter_has_no_optimizer_state(tmp_path):
    def prepare(model):
        model[2].register_parameter("bits", torch.nn.Parameter(torch.tensor([8, 8, 8, 8]), requires_grad=False))

    assert_continues(Stopped(Setup(prepare=prepare), tmp_path))


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
def test_an_entry_names_the_optimizer_that_its_state_does_not_show(tmp_path, kind):
    def save(loop, path):
        state = loop.state()
        del state["optimizer"]["param_groups"][0]["decoupled_weight_decay"]
        torch.save(state | {"optimizer_type": kind.__name__}, path)

    setup = Setup(optimizer=lambda model: kind(model.parameters(), 0.02, eps=1e-3, weight_decay=0.3))
    assert_continues(Stopped(setup, tmp_path, save))


def test_the_module_settles_an_order_that_sorted_keys_have_lost(tmp_path):
    def unsorted():
        layers = torch.nn.Sequential()
        for name, layer in zip("edcba", mlp(), strict=True):
            layers.add_module(name, layer)
        return layers

    def save(loop, path):
        accelerator = accelerate.Accelerator(cpu=True)
        accelerator.prepare(loop.model, loop.optimizer)
        return accelerator.save_state(path.with_name("state"))

    stopped, path = Stopped(Setup(model=unsorted), tmp_path, save), tmp_path / "open.onnx"
    run("export", stopped.checkpoint, "--no-graph", "-o", path)
    for command in (("import", path, "--to", "torch"), ("lower", path), ("lower", path, "--portable")):
        assert "to_torch(module)" in refusal(*command, output=tmp_path / "none")

    loop = Loop(stopped.setup)
    resumed = onnx_resume.load(path).to_torch(loop.model)
    loop.optimizers, loop.steps = [resumed.optimizer], STEPS_BEFORE
    warm = loop.train(stopped.data)
    cold = train(stopped.export("--fresh-optimizer"), stopped.data, BATCH)[0]
    assert_only_warm_continues(warm, cold, stopped.uninterrupted())
