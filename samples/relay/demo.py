"""Take one run through PyTorch, JAX, Keras and ONNX Runtime. The model is written once, in PyTorch."""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_resume
import torch
from numpy.typing import NDArray
from sklearn.datasets import load_digits

BATCH_SIZE, STEPS_EACH = 32, 12
Batches = Sequence[tuple[NDArray[np.float32], NDArray[np.int64]]]
Leg = tuple[onnx_resume.Run, list[float]]


def in_pytorch(batches: Batches) -> tuple[onnx_resume.Run, onnx_resume.Run, list[float]]:
    """The run after the first leg, the same with a fresh optimizer, and the losses of all the batches."""
    torch.manual_seed(0)
    features = torch.nn.Conv2d(1, 8, 3, bias=False), torch.nn.BatchNorm2d(8), torch.nn.GELU(), torch.nn.Flatten()
    model, loss = torch.nn.Sequential(*features, torch.nn.Linear(288, 10)), torch.nn.CrossEntropyLoss()
    optimizer, losses = torch.optim.AdamW(model.parameters(), 0.005), []
    for step, batch in enumerate(batches):
        x, y = map(torch.as_tensor, batch)
        if step == STEPS_EACH:
            run, cold = (
                onnx_resume.export(
                    model, optimizer=optimizer, loss=loss, example=(x, y), plain_loop=True, fresh_optimizer=is_cold
                )
                for is_cold in (False, True)
            )
        optimizer.zero_grad()
        (value := loss(model(x), y)).backward()
        optimizer.step()
        losses.append(value.item())
    return run, cold, losses


def in_jax(run: onnx_resume.Run, batches: Batches) -> Leg:
    import jax

    resumed = run.to_jax()
    state, step, losses = resumed.state, jax.jit(resumed.step), []
    for batch in batches:
        state, loss = step(state, *batch)
        losses.append(float(loss))
    return resumed.to_run(state), losses


def in_keras(run: onnx_resume.Run, batches: Batches) -> Leg:
    model: Any = run.to_keras()
    losses = []
    for batch in batches:
        model.reset_metrics()
        losses.append(float(model.train_on_batch(*batch)))
    return onnx_resume.export(model), losses


def in_onnx_runtime(run: onnx_resume.Run, batches: Batches) -> Leg:
    trainer = run.trainer()
    losses = [trainer.step(dict(zip(run.inputs + run.targets, batch, strict=True))) for batch in batches]
    return trainer.to_run(), losses


LEGS: dict[str, Callable[[onnx_resume.Run, Batches], Leg]] = {
    "JAX": in_jax,
    "Keras": in_keras,
    "ONNX Runtime": in_onnx_runtime,
}


def plot(path: Path, uninterrupted: list[float], legs: dict[str, list[float]], cold: list[float]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 3.2), layout="constrained")
    axes, steps = figure.subplots(), np.arange(len(uninterrupted)) + 1
    axes.plot(steps, uninterrupted, color="#d0d0d0", linewidth=6, label="PyTorch, uninterrupted")
    for own_steps, (name, losses) in zip(steps.reshape(-1, STEPS_EACH)[1:], legs.items(), strict=True):
        axes.plot(own_steps, losses, ".-", linewidth=1, label=f"Resumed in {name}")
    axes.plot(steps[STEPS_EACH:], cold, "k--", linewidth=0.7, label="With a fresh optimizer")
    axes.set(xlabel="step", ylabel="loss", ylim=(0, None))
    axes.legend(frameon=False)
    figure.savefig(path)


def main(folder: Path) -> int:
    os.environ.setdefault("KERAS_BACKEND", "jax")
    digits, rows = load_digits(), BATCH_SIZE * STEPS_EACH * (1 + len(LEGS))
    images = (digits.images[:rows] / 16).astype(np.float32).reshape(-1, BATCH_SIZE, 1, 8, 8)
    batches = list(zip(images, digits.target[:rows].reshape(-1, BATCH_SIZE), strict=True))
    run, cold_run, uninterrupted = in_pytorch(batches)

    def gap(losses: list[float], first: int) -> float:
        return float(np.max(np.abs(np.divide(losses, uninterrupted[first : first + len(losses)]) - 1)))

    legs, gaps = {}, []
    for name, go_on in LEGS.items():
        first = run.step
        run, legs[name] = go_on(run, batches[first : first + STEPS_EACH])
        gaps.append(gap(legs[name], first))
        print(f"Steps {first + 1} to {run.step} in {name}: the largest relative gap is {gaps[-1]:.1e}")
    cold = in_onnx_runtime(cold_run, batches[STEPS_EACH:])[1]
    print(f"With a fresh optimizer it is {gap(cold, STEPS_EACH):.1e}")
    folder.mkdir(parents=True, exist_ok=True)
    plot(folder / "relay.svg", uninterrupted, legs, cold)
    return 0 if max(gaps) < 1e-4 < gap(cold, STEPS_EACH) else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", help="keep the plot relay.svg there")
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(parser.parse_args().folder or scratch)))
