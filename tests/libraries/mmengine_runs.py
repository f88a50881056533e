import os
import shutil

import torch
from mmengine.config import Config
from mmengine.model import BaseModel
from mmengine.registry import DATASETS, MODELS
from mmengine.runner import Runner
from torch.nn import functional as F

from libraries.common import BATCH, DONE, EPOCH, STEPS, X, Y, finish, folder_of, perceptron, write_graph

LOSSES = []


@MODELS.register_module()
class Classifier(BaseModel):
    """It takes the next batch whatever the loader gives. `parts` batches make one of ours."""

    def __init__(self, parts):
        super().__init__()
        self.layers, self.parts = perceptron(), parts

    def forward(self, **_):
        x, y = (each.view(STEPS * self.parts, BATCH // self.parts, *each.shape[2:])[len(LOSSES)] for each in (X, Y))
        loss = F.cross_entropy(self.layers(x), y)
        LOSSES.append(loss.item())
        return {"loss": loss}


@DATASETS.register_module()
class Rows(torch.utils.data.Dataset):
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return {"row": index}


def by_batch(kind, **settings):
    return {"type": kind, "by_epoch": False, **settings}


WARMUP = by_batch("LinearLR", start_factor=0.1, end=10)
SGD, ADAMW = {"type": "SGD", "lr": 0.2, "momentum": 0.9}, {"type": "AdamW", "lr": 0.02, "weight_decay": 0.1}
CASES = {
    "detection": {
        "schedulers": [WARMUP, {"type": "MultiStepLR", "milestones": [3, 5], "gamma": 0.5, "end": 7}],
        "clip_grad": {"max_norm": 0.3, "norm_type": 2},
        "hooks": [{"type": "EMAHook", "momentum": 0.2}],
    },
    "segmentation": {
        "schedulers": [WARMUP, by_batch("PolyLR", eta_min=1e-3, power=0.9, begin=10, end=STEPS)],
        "optimizer": ADAMW,
        "paramwise_cfg": {"bias_lr_mult": 2.0, "bias_decay_mult": 0.0},
    },
    "overlap": {"schedulers": [WARMUP, {"type": "CosineAnnealingLR", "eta_min": 0.02, "T_max": 7}]},
    "converted": {
        "schedulers": [
            {"type": "ConstantLR", "factor": 0.5, "end": 4},
            {"type": "CosineAnnealingLR", "eta_min_ratio": 0.1, "begin": 4, "end": 7, "convert_to_iter_based": True},
        ]
    },
    "steps": {"schedulers": [{"type": "StepLR", "step_size": 2, "gamma": 0.5}, by_batch("ExponentialLR", gamma=0.95)]},
    "momentum": {
        "schedulers": [by_batch("OneCycleLR", eta_max=0.03), by_batch("CosineAnnealingMomentum", eta_min=0.7)],
        "optimizer": ADAMW,
    },
    "restarts": {"schedulers": [by_batch("CosineRestartLR", periods=[8, 9], restart_weights=[1, 0.5], eta_min=0.01)]},
    "accumulation": {"schedulers": [by_batch("LinearLR", start_factor=0.1, end=30)], "accumulative_counts": 2},
}


def record(name, schedulers, optimizer=SGD, hooks=(), **wrapper):
    folder, parts = folder_of(name), wrapper.get("accumulative_counts", 1)
    LOSSES.clear()
    loader = {"dataset": {"type": "Rows", "length": EPOCH * parts}, "collate_fn": {"type": "default_collate"}}
    config = {
        "model": {"type": "Classifier", "parts": parts},
        "work_dir": os.path.relpath(folder / "work"),
        "experiment_name": name,
        "log_level": "ERROR",
        "train_dataloader": loader | {"sampler": {"type": "DefaultSampler", "shuffle": False}},
        "train_cfg": {"by_epoch": True, "max_epochs": STEPS // EPOCH},
        "optim_wrapper": {"optimizer": optimizer, **wrapper},
        "param_scheduler": schedulers,
        "custom_hooks": list(hooks),
    }
    runner = Runner.from_cfg(Config(config))
    model = runner.train()
    shutil.move(folder / f"work/epoch_{DONE // EPOCH}.pth", folder / "epoch.pth")
    shutil.rmtree(folder / "work")
    write_graph(model.layers, folder)
    averages = [hook.ema_model.module.state_dict() for hook in runner.hooks if hasattr(hook, "ema_model")]
    final = {f"{key}/average": value.numpy() for each in averages for key, value in each.items()}
    losses = torch.tensor(LOSSES).view(STEPS, parts).mean(1).tolist()
    shows = ["--clip-global-norm", "--schedule", "--ignore-key", "--param-names"]
    finish(folder, "epoch.pth", losses[DONE:], final=final, shows=shows)


for name, case in CASES.items():
    record(name, **case)
