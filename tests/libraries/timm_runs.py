import argparse

import timm.optim
import timm.scheduler
import timm.utils
import torch
from torch.nn import functional as F

from libraries.common import DONE, EPOCH, STEPS, X, Y, finish, folder_of, perceptron, write_graph

USUAL = {"model": "mlp", "opt": "adamw", "lr": 0.02, "weight_decay": 0.05, "momentum": 0.9, "clip_grad": None}
USUAL |= {"sched": "cosine", "epochs": 6, "warmup_epochs": 3, "warmup_lr": 1e-3, "min_lr": 2e-3, "smoothing": 0}
SCRIPTS = {
    "cosine": {"clip_grad": 0.3, "smoothing": 0.1, "model_ema": True, "model_ema_decay": 0.8},
    "cycles": {"epochs": 2, "warmup_epochs": 1, "lr_cycle_limit": 2, "lr_cycle_mul": 1.5, "lr_cycle_decay": 0.5},
    "prefix": {"warmup_prefix": True, "lr_k_decay": 2.0, "epochs": 3},
    "updates": {"sched_on_updates": True},
    "tanh": {"sched": "tanh"},
    "poly": {"sched": "poly", "decay_rate": 2.0, "sched_on_updates": True},
    "step": {"sched": "step", "decay_epochs": 2, "decay_rate": 0.5, "opt": "sgd", "lr": 0.2},
    "multistep": {"sched": "multistep", "decay_milestones": [4, 6], "decay_rate": 0.3, "warmup_epochs": 0},
    "wsd": {"sched": "wsd", "decay_epochs": 0.5, "warmup_epochs": 1, "sched_on_updates": True},
    "rsqrt": {"sched": "rsqrt", "decay_epochs": 2, "warmup_epochs": 1, "lr_decay_fn": "cosine"},
    "noise": {"lr_noise": [0.1]},
}


def made(arguments):
    model = perceptron()
    optimizer = timm.optim.create_optimizer_v2(model, **timm.optim.optimizer_kwargs(arguments))
    settings = timm.scheduler.scheduler_kwargs(arguments)
    return model, optimizer, timm.scheduler.create_scheduler_v2(optimizer, **settings, updates_per_epoch=EPOCH)[0]


def update(model, optimizer, arguments, step):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(X[step]), Y[step], label_smoothing=arguments.smoothing)
    loss.backward()
    if arguments.clip_grad:
        timm.utils.dispatch_clip_grad(model.parameters(), arguments.clip_grad)
    optimizer.step()
    return loss.item()


def as_train_py(name, settings):
    folder, arguments = folder_of(name), argparse.Namespace(**USUAL | settings)
    model, optimizer, scheduler = made(arguments)
    average = timm.utils.ModelEmaV3(model, decay=0.8) if "model_ema" in settings else None
    saver, losses = timm.utils.CheckpointSaver(model, optimizer, arguments, average, checkpoint_dir=folder), []
    for step in range(STEPS):
        losses.append(update(model, optimizer, arguments, step))
        if average:
            average.update(model, step=step + 1)
        scheduler.step_update(step + 1)
        if step + 1 == DONE:
            saver.save_checkpoint(DONE // EPOCH - 1, metric=0.5)
        if (step + 1) % EPOCH == 0:
            scheduler.step((step + 1) // EPOCH)
    write_graph(model, folder)
    case = {"shows": ["--clip-global-norm", "--schedule", "--ignore-key", "--param-names"]}
    if average:
        case["final"] = {f"{key}/average": value.numpy() for key, value in average.module.state_dict().items()}
    if name == "noise":
        return finish(folder, "last.pth.tar", refused="adds noise")
    counted = {"args": ["--steps-per-epoch", EPOCH], "refused": "--steps-per-epoch"} if name == "step" else {}
    return finish(folder, "last.pth.tar", losses[DONE:], **case, **counted)


def own_loop(name, *, by_update, lag):
    """With a lag it tells the scheduler the epoch or the update that has just ended."""
    folder, arguments = folder_of(name), argparse.Namespace(**USUAL, sched_on_updates=by_update)
    (model, optimizer, scheduler), losses = made(arguments), []
    for step in range(STEPS):
        losses.append(update(model, optimizer, arguments, step))
        scheduler.step_update(step + 1 - lag)
        if (step + 1) % EPOCH == 0:
            scheduler.step((step + 1) // EPOCH - lag)
        if step + 1 == DONE:
            parts = {"model": model, "optimizer": optimizer, "lr_scheduler": scheduler}
            torch.save({key: each.state_dict() for key, each in parts.items()} | {"epoch": 1}, folder / "last.pth")
    write_graph(model, folder)
    args = ["--schedule", "saved:lag=1"] * lag + ["--steps-per-epoch", EPOCH] * (not by_update)
    asked = {"refused": "lag=1|0" if by_update else "--steps-per-epoch"} if args else {}
    finish(folder, "last.pth", losses[DONE:], args, **asked)


for name, settings in SCRIPTS.items():
    as_train_py(name, settings)
for by_update in (False, True):
    for lag in (0, 1):
        own_loop(f"own-{'updates' if by_update else 'epochs'}-lag{lag}", by_update=by_update, lag=lag)
