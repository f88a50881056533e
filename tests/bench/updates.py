"""The kernel beside PyTorch's fused optimizers, on 25 million parameters."""

import subprocess
from functools import partial

import torch

from bench.measuring import THREADS, Cost, in_turns, repeated, report


def _ours(rule):
    return Cost(float(subprocess.check_output(["bench_kernel", rule, str(THREADS)])))


def _torch(rule, **settings):
    weights = [torch.full((1000, 1000), 0.5, requires_grad=True) for _ in range(25)]
    for weight in weights:
        weight.grad = torch.full_like(weight, 0.5)
    return Cost(repeated(rule(weights, lr=1e-3, fused=True, **settings).step, seconds=1).seconds)


def fused(folder):
    torch.set_num_threads(THREADS)
    for name, peer in [
        ("AdamW", partial(_torch, torch.optim.AdamW)),
        ("momentum", partial(_torch, torch.optim.SGD, momentum=0.9)),
    ]:
        report(f"{name}, 25M parameters", *in_turns(partial(_ours, name), peer, rounds=15), "torch, fused")
