"""The ways in which people save a PyTorch run."""

import argparse
import os
import subprocess
import sys
import zipfile
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from scenarios import BATCH, STEPS_AFTER, STEPS_BEFORE
from scenarios.torch_setups import SETUPS, TRANSFORMERS, Logits
from support.command import CURVE, ROOT, initializers, inspect, refusal, run, train
from support.torch_runs import DYNAMO, SCRIPT_DEFAULTS, Setup, Stopped, cross_entropy, export_graph, mlp, rows


def continues(stopped, *args):
    expected = stopped.uninterrupted()
    np.testing.assert_allclose(train(stopped.export(*args), stopped.data, BATCH)[0], expected, **CURVE)
    cold = train(stopped.export(*args, "--fresh-optimizer", name="cold.onnx"), stopped.data, BATCH)[0]
    assert not np.allclose(cold, expected, **CURVE)


def old_format(loop, path):
    torch.save(loop.state(), path, _use_new_zipfile_serialization=False)


def odd_keys(loop, path):
    weights = {f"_orig_mod.module.{name}": value for name, value in loop.model.state_dict().items()}
    parts = {"netz": weights, "netz_ema": {name: value * 2 for name, value in weights.items()}}
    extras = {"args": argparse.Namespace(lr=np.float64(0.1)), "history": np.arange(3), "stats": {"mean": torch.ones(4)}}
    torch.save(
        [parts, {"run": {"o": loop.optimizer.state_dict(), "s": loop.scheduler.state_dict()}}, extras],
        path,
        pickle_protocol=5,
    )


def whole_objects(loop, path):
    torch.save({"model": loop.model, "optimizer": loop.optimizer, "scheduler": loop.scheduler}, path)


def views_of_one_storage(loop, path):
    state = loop.state()
    tensors = state["model"]
    flat = torch.cat([torch.zeros(3), *(value.t().flatten() for value in tensors.values())])
    parts = flat[3:].split([value.numel() for value in tensors.values()])
    state["model"] = {
        name: part.view(value.t().shape).t() for (name, value), part in zip(tensors.items(), parts, strict=True)
    }
    torch.save(state, path)


def in_parts(loop, path):
    state = loop.state()
    del state["model"]
    torch.save(state | {"encoder": loop.model[:3].state_dict(), "decoder": loop.model[3:].state_dict()}, path)


def without_checksums(loop, path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(loop.state(), path)
    finally:
        torch.serialization.set_crc32_options(True)


def zipped_again(loop, path):
    torch.save(loop.state(), path)
    again = path.with_name("mein Modell ü.PTH")
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(again, "w", zipfile.ZIP_DEFLATED) as target:
        for name in source.namelist():
            with target.open(f"outer/{name}", "w", force_zip64=True) as member:
                member.write(source.read(name))
    return again


def folder_of_files(loop, path):
    folder = path.with_name("state")
    folder.mkdir()
    safetensors.torch.save_model(loop.model, folder / "model.safetensors")
    torch.save(loop.optimizer.state_dict(), folder / "optimizer.bin")
    torch.save(loop.scheduler.state_dict(), folder / "scheduler.bin")
    return folder


def distributed(flat):
    def save(loop, path):
        from torch.distributed import checkpoint
        from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

        model, optimizer = get_state_dict(
            loop.model, loop.optimizer, options=StateDictOptions(flatten_optimizer_state_dict=flat)
        )
        checkpoint.save(
            {"app": {"m": model, "o": optimizer}, "s": loop.scheduler.state_dict()}, checkpoint_id=path.with_name("dcp")
        )
        return path.with_name("dcp")

    return save


SAVES = {
    each.__name__: each
    for each in (
        old_format,
        odd_keys,
        whole_objects,
        views_of_one_storage,
        in_parts,
        without_checksums,
        zipped_again,
        folder_of_files,
    )
}
SAVES |= {"distributed": distributed(False), "distributed_flat": distributed(True)}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("name", SAVES)
def test_each_way_of_saving(tmp_path, name):
    setup = Setup(scheduler=SETUPS["schedule_multi_step"].scheduler)
    continues(Stopped(setup, tmp_path, SAVES[name]))


def test_a_tied_weight_that_was_copied_apart(tmp_path):
    def save(loop, path):
        torch.save(
            loop.state() | {"model": {name: value.clone() for name, value in loop.model.state_dict().items()}}, path
        )

    continues(Stopped(SETUPS["tied_split"], tmp_path, save))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_tensors_keep_their_type(tmp_path, dtype):
    stopped = Stopped(
        Setup(
            model=lambda: mlp().to(dtype),
            inputs=lambda count: torch.randn(count, 4).to(dtype).float(),
            targets=lambda p: torch.randn_like(p).float(),
            prepare=lambda model: model.register_forward_pre_hook(lambda _, x: x[0].to(dtype)),
            criterion=lambda p, y: (p.float() - y).square().mean(),
        ),
        tmp_path,
    )
    path = stopped.export()
    assert {parameter["dtype"] for parameter in inspect(path)["parameters"]} == {str(dtype).removeprefix("torch.")}
    run("import", path, "--to", "torch", "-o", tmp_path / "back.pt")
    back, saved = torch.load(tmp_path / "back.pt", mmap=True), torch.load(stopped.checkpoint)
    torch.testing.assert_close(
        [back["model"], back["optimizer"]["state"]], [dict(saved["model"]), saved["optimizer"]["state"]], rtol=0, atol=0
    )
    # The source rounds every activation, and we do not.
    np.testing.assert_allclose(
        train(path, stopped.data, BATCH)[0], stopped.uninterrupted(), rtol=8 * torch.finfo(dtype).eps
    )


def test_three_ranks_with_rows_and_columns(tmp_path):
    stopped = Stopped(Setup(), tmp_path)
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, ROOT / "tests/support/shard.py", stopped.checkpoint, tmp_path / "dcp"]
    ranks = [subprocess.Popen([*command, str(rank), "3"], env=environment) for rank in range(3)]
    assert [rank.wait(timeout=100) for rank in ranks] == [0, 0, 0]
    stopped.checkpoint = tmp_path / "dcp"
    continues(stopped)

    (tmp_path / "dcp/__1_0.distcp").unlink()
    assert "__1_0.distcp" in refusal(*stopped.arguments(), output=tmp_path / "none.onnx")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("interval", ["step", "epoch"])
def test_lightning(tmp_path, interval):
    import lightning

    losses = []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def training_step(self, batch):
            loss = torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])
            losses.append(loss.item())
            return loss

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)
            return [optimizer], [
                {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8), "interval": interval}
            ]

    torch.manual_seed(0)
    x, y, module = torch.randn(4 * BATCH, 4), torch.randn(4 * BATCH, 3), Module()
    export_graph(module.net, x[:2], tmp_path / "graph.onnx")
    saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    trainer = lightning.Trainer(
        max_epochs=5,
        callbacks=[saver],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        accelerator="cpu",
    )
    trainer.fit(module, torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), BATCH))

    arguments = ("export", tmp_path / "epoch=1.ckpt", "--graph", tmp_path / "graph.onnx", "--loss", "mse")
    for flags, same in (((), True), (("--fresh-optimizer",), False)):
        run(*arguments, *flags, "-o", tmp_path / "run.onnx")
        assert (
            np.allclose(train(tmp_path / "run.onnx", {"x": x, "y": y}, BATCH, "--epochs", 3)[0], losses[8:], **CURVE)
            == same
        )


def train_with_trainer(folder, model, **arguments):
    """Returns the data after the checkpoint, and the Trainer's losses on it."""
    steps, parts = STEPS_BEFORE + STEPS_AFTER, arguments.get("gradient_accumulation_steps", 1)
    data, losses = {"x": torch.randint(9, (steps * BATCH, 4)), "y": torch.randint(9, (steps * BATCH, 4))}, []

    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, *args):
            return range(steps * BATCH)

        def compute_loss(self, model, inputs, **ignored):
            losses.append(cross_entropy(Logits(model)(inputs["x"]), inputs["y"]))
            return losses[-1]

    settings = transformers.TrainingArguments(
        folder,
        max_steps=steps,
        save_steps=STEPS_BEFORE,
        per_device_train_batch_size=BATCH // parts,
        learning_rate=0.01,
        adam_epsilon=1e-3,
        weight_decay=0.1,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        remove_unused_columns=False,
        **arguments,
    )
    trainer = InOrder(model, settings, train_dataset=torch.utils.data.StackDataset(**data))
    trainer.model_accepts_loss_kwargs = False
    trainer.train()
    return rows(data, STEPS_BEFORE), torch.stack(losses).detach().view(steps, parts).mean(1)[STEPS_BEFORE:].numpy()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("kind", "exporter", "arguments"),
    [
        ("gpt2", DYNAMO, {"lr_scheduler_type": "cosine", "warmup_steps": 0.5, "gradient_accumulation_steps": 2}),
        (
            "llama",
            None,
            {
                "lr_scheduler_type": "polynomial",
                "lr_scheduler_kwargs": {"power": 2},
                "max_grad_norm": 0.2,
                "optim": "adafactor",
            },
        ),
    ],
)
def test_trainer(tmp_path, kind, exporter, arguments):
    torch.manual_seed(0)
    model = TRANSFORMERS[kind]()
    data, expected = train_with_trainer(tmp_path, model, **arguments)
    folder = tmp_path / f"checkpoint-{STEPS_BEFORE}"
    saved = type(model).from_pretrained(folder).train()
    graph = export_graph(Logits(saved), data["x"][:2], tmp_path / "graph.onnx", *filter(None, [exporter]))
    (folder / "model.safetensors").unlink()
    saved.save_pretrained(folder, max_shard_size="1KB")
    # Before PyTorch 2.6, only the Trainer's arguments told AdamW from Adam.
    state = torch.load(folder / "optimizer.pt")
    for group in state["param_groups"]:
        group.pop("decoupled_weight_decay", None)
    torch.save(state, folder / "optimizer.pt")
    export = ("export", folder, "--graph", graph, "--loss", "cross_entropy")
    for flags, same in ((("--fresh-optimizer",), False), ((), True)):
        run(*export, *flags, "-o", tmp_path / "run.onnx")
        assert np.allclose(train(tmp_path / "run.onnx", data, BATCH)[0], expected, **CURVE) == same

    run("import", tmp_path / "run.onnx", "--to", "torch", "--loop-clips", "-o", tmp_path / "back.pt")
    torch.testing.assert_close(torch.load(tmp_path / "back.pt")["model"], dict(saved.state_dict()))

    if kind == "llama":  # Its matrices have no biases beside them to show their order.
        export_graph(Logits(saved), data["x"][:2], graph, SCRIPT_DEFAULTS)
        assert "ambiguous" in refusal(*export, output=tmp_path / "none.onnx")


def test_nothing_in_a_checkpoint_is_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    continues(Stopped(Setup(), tmp_path, lambda loop, path: torch.save(loop.state() | {"note": Trap()}, path)))
    assert not (tmp_path / "sprung").exists()


def test_hundreds_of_equal_shapes_bind_by_value(tmp_path):
    setup = replace(
        SETUPS["transposed"],
        model=lambda: torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(200))),
        optimizer=Setup.optimizer,
    )
    stopped = Stopped(setup, tmp_path)
    stored = initializers(stopped.export())
    for name, parameter in stopped.loop.model.named_parameters():
        np.testing.assert_array_equal(stored[f"{name}/v"], stopped.loop.optimizer.state[parameter]["exp_avg_sq"])
