"""The Eigen kernel beside PyTorch, on 25 million parameters and two threads."""

import statistics
import subprocess
import time

import torch


def milliseconds(optimizer_class, **settings):
    weights = [torch.full((1000, 1000), 0.5, requires_grad=True) for _ in range(25)]
    for weight in weights:
        weight.grad = torch.full_like(weight, 0.5)
    optimizer, times = optimizer_class(weights, lr=1e-3, **settings), []
    for _ in range(31):
        start = time.perf_counter()
        optimizer.step()
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times)


torch.set_num_threads(2)
ours = [float(line) for line in subprocess.check_output(["bench_kernel"], text=True).split()]
for own, (rule, settings) in zip(ours, [(torch.optim.AdamW, {}), (torch.optim.SGD, {"momentum": 0.9})], strict=True):
    default, fused = milliseconds(rule, **settings), milliseconds(rule, fused=True, **settings)
    print(f"{rule.__name__}: {own:.1f} ms, {own / default:.2f}x torch's default, {own / fused:.2f}x torch's fused")
