"""One of two FSDP ranks on gloo: rank.py FOLDER RANK [CHECKPOINT.pt [cold]].

Without a checkpoint it trains from the start, and saves its shards on the way. With one, it goes on from there.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import distributed, nn
from torch.distributed import checkpoint
from torch.distributed.checkpoint import state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

RANKS, BATCH_SIZE, SAVED_AT, STEPS = 2, 32, 20, 40


def make_model() -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 33), nn.Tanh(), nn.Linear(33, 33), nn.Tanh(), nn.Linear(33, 10))


def load_into_shards(saved: dict[str, Any], model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """Takes what `onnx-resume import --to torch` wrote, which has whole tensors."""
    # An ordinary optimizer numbers its parameters, and a sharded one names them.
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    named: dict[str, Any] = {"state": {}, "param_groups": []}
    for group, own in zip(saved["optimizer"]["param_groups"], optimizer.param_groups, strict=True):
        keys = {key: names[id(parameter)] for key, parameter in zip(group["params"], own["params"], strict=True)}
        named["param_groups"].append(group | {"params": list(keys.values())})
        named["state"] |= {name: saved["optimizer"]["state"][key] for key, name in keys.items()}
    whole = state_dict.StateDictOptions(full_state_dict=True)
    state_dict.set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=named, options=whole)


def main(folder: Path, rank: int, source: str = "", cold: str = "") -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", (folder / "rendezvous").as_uri(), rank=rank, world_size=RANKS)
    model, mesh = make_model(), init_device_mesh("cpu", (RANKS,))
    for part in (model[0], model[2], model[4], model):
        # Asked for the mean of the ranks' gradients, gloo in PyTorch 2.8 gives their sum.
        fully_shard(part, mesh=mesh).set_force_sum_reduction_for_comms(True)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 2 * STEPS)
    if source:
        saved = torch.load(source, weights_only=True)
        load_into_shards(saved, model, optimizer)
        scheduler.load_state_dict(saved["scheduler"])
    if cold:
        optimizer.state.clear()

    data, losses = np.load(folder / "data.npz"), []
    x, y = (torch.tensor(data[name]).split(BATCH_SIZE) for name in "xy")
    for step in range(scheduler.last_epoch, STEPS):
        if step == SAVED_AT and not source:
            weights, slots = state_dict.get_state_dict(model, optimizer)
            everything = {"model": weights, "optimizer": slots, "scheduler": scheduler.state_dict()}
            checkpoint.save(everything, checkpoint_id=folder / "shards")  # type: ignore[attr-defined]
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x[step][rank::RANKS]), y[step][rank::RANKS])
        loss.backward()
        optimizer.step()
        scheduler.step()
        distributed.all_reduce(total := loss.detach())
        losses.append(total.item() / RANKS)
    if rank == 0:
        (folder / "losses.json").write_text(json.dumps(losses))
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:])
