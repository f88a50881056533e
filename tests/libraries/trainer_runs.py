"""transformers' Trainer with the optimizers of bitsandbytes."""

import os
import shutil

import torch
import transformers
from torch import nn
from torch.nn import functional as F

from libraries.common import BATCH, DONE, STEPS, X, Y, finish, folder_of, perceptron, write_graph


def record(name, model, **arguments):
    folder, losses = folder_of(name), []
    write_graph(model, folder)

    class Recording(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            loss = F.cross_entropy(model(X[len(losses)]), Y[len(losses)])
            losses.append(loss.item())
            return loss

    usual = {"learning_rate": 0.01, "weight_decay": 0.5, "warmup_steps": 3, "per_device_train_batch_size": BATCH}
    fixed = {"max_steps": STEPS, "save_steps": DONE, "use_cpu": True, "report_to": [], "remove_unused_columns": False}
    settings = transformers.TrainingArguments(
        os.path.relpath(folder / "out"), **usual | fixed | arguments, disable_tqdm=True
    )
    Recording(model, settings, train_dataset=[{"row": torch.zeros(1)}] * BATCH * STEPS).train()
    shutil.move(folder / f"out/checkpoint-{DONE}", folder / "checkpoint")
    shutil.rmtree(folder / "out")
    return folder, losses[DONE:]


if __name__ == "__main__":
    # The 8-bit optimizer keeps small tensors in 32 bits.
    for optim in ("paged_adamw_32bit", "adamw_bnb_8bit", "lion_32bit", "rmsprop_bnb_32bit"):
        folder, losses = record(optim, perceptron(), optim=optim)
        finish(folder, "checkpoint", losses, shows=["--optimizer", "--schedule", "--clip-global-norm"])
    wide = nn.Sequential(nn.Linear(5, 1000), nn.Tanh(), nn.Linear(1000, 3))
    finish(record("quantized", wide, optim="adamw_bnb_8bit")[0], "checkpoint", refused="8-bit")
