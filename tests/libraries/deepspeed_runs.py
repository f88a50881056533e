import os
import socket

import torch
from torch.nn import functional as F

from libraries import trainer_runs
from libraries.common import BATCH, DONE, STEPS, X, Y, finish, folder_of, perceptron, write_graph

ADAMW = {"type": "AdamW", "params": {"lr": 0.02, "weight_decay": 0.1, "torch_adam": True}}


def scheduler(kind, **params):
    return {"scheduler": {"type": kind, "params": params}}


# The number of ranks, the stage, and the rest of the config.
CASES = {
    "stage1": (2, {"stage": 1}, scheduler("WarmupDecayLR", warmup_max_lr=0.02, warmup_num_steps=9, total_num_steps=18)),
    "stage2": (
        3,
        {"stage": 2, "round_robin_gradients": True},
        scheduler("WarmupCosineLR", warmup_num_steps=9, total_num_steps=25, warmup_min_ratio=0.1, warmup_type="linear"),
    ),
    "stage3": (
        3,
        {"stage": 3},
        scheduler("WarmupLR", warmup_max_lr=0.02, warmup_num_steps=12) | {"gradient_clipping": 0.3},
    ),
    "stage3-parts": (2, {"stage": 3, "sub_group_size": 20}, {}),
    "stage3-alone": (
        1,
        {"stage": 3},
        scheduler("OneCycle", cycle_min_lr=0.002, cycle_max_lr=0.03, cycle_first_step_size=8, cycle_second_step_size=5)
        | {"gradient_clipping": 0},
    ),
    "own-objects": (2, {"stage": 2}, {}),
}


def record(name, zero, settings, rank, ranks):
    import deepspeed

    folder, model = folder_of(name), perceptron()
    if name.startswith("stage3"):
        model[0].weight.requires_grad_(False)
        model[4].weight = model[2].weight
    if rank == 0:
        write_graph(model, folder)
    groups = [
        {"params": [each for each in model.parameters() if each.ndim == n and each.requires_grad]} for n in (2, 1)
    ]
    groups[1] |= {"weight_decay": 0.0, "lr": 0.03}
    config = {"train_batch_size": BATCH, "zero_optimization": zero | {"reduce_bucket_size": 1000}, **settings}
    if name == "own-objects":
        optimizer = torch.optim.SGD(groups, 0.2, momentum=0.9)
        own = {"optimizer": optimizer, "lr_scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5)}
        config["zero_allow_untested_optimizer"] = True
    else:
        own, config["optimizer"] = {"model_parameters": groups}, ADAMW
    engine, losses = deepspeed.initialize(model=model, config=config, **own)[0], []
    for step in range(STEPS):
        if step == DONE:
            engine.save_checkpoint(folder / "checkpoint")
        loss = F.cross_entropy(engine(X[step].chunk(ranks)[rank]), Y[step].chunk(ranks)[rank])
        engine.backward(loss)
        engine.step()
        torch.distributed.all_reduce(loss := loss.detach().clone())
        losses.append(loss.item() / ranks)
    if rank == 0:
        (folder / "checkpoint/zero_to_fp32.py").unlink()
        finish(folder, "checkpoint", losses[DONE:], shows=["--clip-global-norm", "--param-names", "--optimizer"])


def under_trainer():
    """The Trainer makes the optimizer and the schedule, and keeps its own files in the folder above DeepSpeed's."""
    config = {"zero_optimization": {"stage": 2}, "gradient_clipping": "auto", "train_micro_batch_size_per_gpu": "auto"}
    folder, losses = trainer_runs.record("trainer", perceptron(), deepspeed=config, max_grad_norm=0.3)
    assert (folder / "checkpoint/latest").exists()
    finish(folder, "checkpoint", losses, shows=["--clip-global-norm", "--schedule", "--optimizer"])


def on_rank(rank, ranks, port):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_SIZE=str(ranks))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo")
    import deepspeed

    # It would compile a faster all-reduce.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("gloo")
    for name, (wanted, zero, settings) in CASES.items():
        if wanted == ranks:
            record(name, zero, settings, rank, ranks)
    if ranks == 1:
        under_trainer()


if __name__ == "__main__":
    for ranks in (1, 2, 3):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        torch.multiprocessing.spawn(on_rank, (ranks, port), nprocs=ranks)
