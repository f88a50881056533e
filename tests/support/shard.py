"""One rank that saves its share of a checkpoint: shard.py CHECKPOINT FOLDER RANK RANKS."""

import sys

import torch
from torch import distributed
from torch.distributed import checkpoint
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

source, folder, rank, ranks = sys.argv[1:]
distributed.init_process_group("gloo", f"file://{folder}.rendezvous", rank=int(rank), world_size=int(ranks))
mesh = init_device_mesh("cpu", (int(ranks),))


def sharded(item, axis=0):
    if isinstance(item, dict):
        return {key: sharded(value, -1 if key == "exp_avg" else axis) for key, value in item.items()}
    return distribute_tensor(item, mesh, [Shard(axis)]) if torch.is_tensor(item) and item.ndim > 0 else item


checkpoint.save(sharded(torch.load(source)), checkpoint_id=folder)
distributed.destroy_process_group()
