"""A job leaves transformers' Trainer or Lightning, goes on in ONNX Runtime, and is finished where it began."""

import lightning
import onnx_resume
import peft
import pytest
import torch
import transformers
from onnx_resume import lightning as for_lightning
from onnx_resume import transformers as for_trainer
from support.command import refusal, run
from support.resuming import assert_only_warm_continues
from support.torch_runs import export_graph, mlp
from torch import nn

LEFT, BACK, END = 3, 7, 11
SIZES = {"vocab_size": 20, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}


def cooled(warm):
    return warm.updated({name: value * 0 for name, value in warm.state().items() if name.endswith(("/m", "/v"))})


def padded(rows):
    ids = nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def trainer_for(folder, adapter):
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, tie_word_embeddings=not adapter))
    rows = [{"input_ids": torch.randint(1, 20, (length,))} for length in torch.randint(3, 9, (4 * END,))]
    if adapter:
        config = peft.LoraConfig("CAUSAL_LM", r=2, target_modules="all-linear", modules_to_save=["lm_head"])
        model = peft.get_peft_model(model, config)
    settings = {"learning_rate": 0.03, "adam_epsilon": 1e-4, "weight_decay": 0.1, "max_grad_norm": 0.3, "use_cpu": True}
    settings |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": END, "report_to": []}
    settings |= {"save_steps": LEFT, "logging_steps": 1, "train_sampling_strategy": "sequential", "disable_tqdm": True}
    return transformers.Trainer(model, transformers.TrainingArguments(folder, **settings), padded, rows)


def logged(trainer, **options):
    trainer.train(**options)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize(("adapter", "by_callback"), [(False, True), (True, True), (True, False)])
def test_the_trainer(tmp_path, adapter, by_callback):
    first = trainer_for(tmp_path / "first", adapter)
    batches = [padded(first.train_dataset[at : at + 2]) for at in range(0, 4 * END, 2)]
    updates = [batches[2 * step : 2 * step + 2] for step in range(LEFT, BACK)]
    if by_callback:
        first.add_callback(for_trainer.SaveRun(first, batches[0]))
    expected, folder, shares = logged(first), tmp_path / f"first/checkpoint-{LEFT}", [None] * len(updates)
    if by_callback:
        warm = onnx_resume.load(folder / "run.onnx")
    else:
        warm = onnx_resume.export(
            folder, model=trainer_for(tmp_path, adapter).model, example=batches[0], plain_loop=True
        )
        with pytest.raises(onnx_resume.InvalidError, match="each one's share"):
            warm.trainer().step(updates[0])
        counts = [torch.stack([(each["labels"][:, 1:] > 0).sum() for each in update]) for update in updates]
        shares = [(each / each.sum()).tolist() for each in counts]

    curves = []
    for name, start in (("warm", warm), ("cold", cooled(warm))):
        trainer = start.trainer()
        losses = list(map(trainer.step, updates, shares))
        trainer.to_run().save(tmp_path / f"{name}.onnx")
        run("import", tmp_path / f"{name}.onnx", "--to", "trainer", "-o", tmp_path / name)
        curves.append(losses + logged(trainer_for(tmp_path / "last", adapter), resume_from_checkpoint=tmp_path / name))
    assert_only_warm_continues(*curves, expected[LEFT:])

    # The weights that the folder has would be taken before ours.
    assert "not an empty folder" in refusal("import", tmp_path / "warm.onnx", "--to", "trainer", output=folder)
    run("import", tmp_path / "warm.onnx", "--to", "trainer", "--force", "-o", folder)
    assert not list(folder.glob("*.safetensors"))


def test_a_run_that_no_callback_has_saved_enters_the_trainer(tmp_path):
    class Leave(transformers.TrainerCallback):
        def on_save(self, args, state, control, model, optimizer, lr_scheduler, **_):
            options = {"optimizer": optimizer, "scheduler": lr_scheduler, "clip_global_norm": 0.3, "graph": False}
            onnx_resume.export(model, tmp_path / f"{state.global_step}.onnx", **options)

    first, last = trainer_for(tmp_path / "first", False), trainer_for(tmp_path / "last", False)
    first.add_callback(Leave())
    first.train()
    arguments, folder = ("import", tmp_path / f"{LEFT}.onnx", "--to", "trainer"), tmp_path / "back"
    assert "--loop-clips" in refusal(*arguments, output=folder)
    run(*arguments, "--loop-clips", "-o", folder)
    last.train(resume_from_checkpoint=folder)
    torch.testing.assert_close(last.model.state_dict(), first.model.state_dict())
    assert (tmp_path / f"last/checkpoint-{END}").exists()


class Regressor(lightning.LightningModule):
    def __init__(self, interval="epoch"):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.interval, self.losses = mlp(), interval, []

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        x, y = batch
        self.log("loss", loss := nn.functional.mse_loss(self(x), y))
        return loss

    def on_train_batch_end(self, outputs, *_):
        self.losses.append(outputs["loss"].item())

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.05, eps=1e-3)
        return [optimizer], [
            {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8), "interval": self.interval}
        ]


X, Y = torch.linspace(-2, 2, 32).view(8, 4).sin(), torch.linspace(0, 9, 24).view(8, 3).cos()


def fitted(module, folder, callbacks=(), accumulated=1, ckpt_path=None, **settings):
    """An epoch has 3 updates. The batches are all alike, since Lightning starts the data anew within an epoch."""
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    settings |= {"max_steps": END, "gradient_clip_val": 0.3, "accumulate_grad_batches": accumulated, **quiet}
    trainer = lightning.Trainer(default_root_dir=folder, accelerator="cpu", callbacks=list(callbacks), **settings)
    trainer.fit(module, torch.utils.data.DataLoader([(X, Y)] * 3 * accumulated, None), ckpt_path=ckpt_path)
    assert (trainer.global_step, trainer.fit_loop.batch_idx) == (END, (END % 3) * accumulated - 1)
    return [each * accumulated for each in module.losses[::accumulated]]


@pytest.mark.parametrize(
    ("interval", "accumulated", "back", "by_callback"),
    [("epoch", 1, BACK, True), ("epoch", 2, 6, True), ("step", 2, BACK, True), ("epoch", 1, BACK, False)],
)
def test_lightning(tmp_path, interval, accumulated, back, by_callback):
    saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", save_top_k=-1)
    callback = for_lightning.SaveRun(tmp_path / "{epoch}_{step}.onnx") if by_callback else saver
    expected = fitted(Regressor(interval), tmp_path, [callback], accumulated)
    if by_callback:
        warm = onnx_resume.load(tmp_path / f"1_{LEFT}.onnx")
    else:
        options = {"graph": export_graph(Regressor(), X, tmp_path / "graph.onnx"), "loss": "mse", "plain_loop": True}
        warm = onnx_resume.export(tmp_path / f"step={LEFT}.ckpt", clip_global_norm=0.3, **options)
    batch = dict(zip(warm.inputs + warm.targets, (X, Y), strict=True))
    curves = []
    for name, start in (("warm", warm), ("cold", cooled(warm))):
        trainer, path = start.trainer(), tmp_path / f"{name}.ckpt"
        losses = [trainer.step(batch) for _ in range(LEFT, back)]
        trainer.to_run().save(tmp_path / f"{name}.onnx")
        run("import", tmp_path / f"{name}.onnx", "--to", "lightning", "-o", path)
        curves.append(losses + fitted(Regressor(interval), tmp_path / name, (), accumulated, path))
    assert_only_warm_continues(*curves, expected[LEFT:])


class Annealed(Regressor):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * min(1, (1 + self.global_step) / 100)


class Noisy(Regressor):
    def on_before_optimizer_step(self, optimizer):
        self.net[0].weight.grad.mul_(2)


@pytest.mark.parametrize(("kind", "cause"), [(Annealed, "depends on batch_idx"), (Noisy, "on_before_optimizer_step")])
def test_a_lightning_job_that_a_run_cannot_repeat(tmp_path, kind, cause):
    with pytest.raises(onnx_resume.UnsupportedError, match=cause):
        fitted(kind(), tmp_path, [for_lightning.SaveRun(tmp_path / "run.onnx", every=2)])
