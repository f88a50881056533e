"""Stop a Keras run on scikit-learn's digits, resume it on ONNX Runtime, and compare the loss curves."""

import argparse
import csv
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.datasets import load_digits

BATCH_SIZE, STEPS_BEFORE, STEPS_AFTER = 32, 30, 25


def train_in_keras(checkpoint: Path, x: NDArray[np.float32], y: NDArray[np.int64]) -> list[float]:
    """Saves part way and trains on. Returns all the losses."""
    os.environ.update(KERAS_BACKEND="jax", JAX_PLATFORMS="cpu")
    import keras

    keras.utils.set_random_seed(0)
    model: Any = keras.Sequential(
        [
            keras.Input((8, 8, 1), name="image"),
            keras.layers.Conv2D(8, 3, activation="relu"),
            keras.layers.MaxPooling2D(),
            keras.layers.Flatten(),
            keras.layers.Dense(10, activation="softmax"),
        ]
    )
    model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy")
    losses = []
    for step in range(STEPS_BEFORE + STEPS_AFTER):
        if step == STEPS_BEFORE:
            model.save(checkpoint)
        rows = slice(step * BATCH_SIZE, (step + 1) * BATCH_SIZE)
        model.reset_metrics()
        losses.append(float(model.train_on_batch(x[rows], y[rows])))
    return losses


def onnx_resume(folder: Path, arguments: str, *, show: bool) -> None:
    if show:
        print(f"\n$ onnx-resume {arguments}", flush=True)
    subprocess.run(
        ["onnx-resume", *arguments.split()], cwd=folder, check=True, stdout=None if show else subprocess.DEVNULL
    )


def resume(folder: Path, *, cold: bool) -> list[float]:
    fresh = " --fresh-optimizer" if cold else ""
    onnx_resume(folder, f"export digits.keras --keras-backend jax -o run.onnx{fresh}", show=not cold)
    options = f"--batch-size {BATCH_SIZE} --steps {STEPS_AFTER} --no-shuffle --log log.csv"
    (folder / "log.csv").unlink(missing_ok=True)  # Or it would keep the other run's rows.
    onnx_resume(folder, f"train run.onnx --data rest.npz {options} -o next.onnx", show=not cold)
    with (folder / "log.csv").open() as log:
        return [float(row["loss"]) for row in csv.DictReader(log)]


def plot(path: Path, keras: list[float], resumed: list[float], cold: list[float]) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 3.2), layout="constrained")
    axes, first = figure.subplots(), STEPS_BEFORE - 10
    before, after = range(first + 1, len(keras) + 1), range(STEPS_BEFORE + 1, len(keras) + 1)
    axes.plot(before, keras[first:], color="#9ec5ee", linewidth=5, label="Keras, uninterrupted")
    axes.plot(after, resumed, ".-", color="#0b3d73", linewidth=1, label="Resumed on ONNX Runtime")
    axes.plot(after, cold, "--", color="#e07b00", label="The same weights, with a freshly initialized optimizer")
    axes.axvline(STEPS_BEFORE + 0.5, color="gray", linestyle=":", linewidth=1)
    axes.annotate(" checkpoint", (STEPS_BEFORE + 0.5, 0.03), xycoords=("data", "axes fraction"), color="gray")
    axes.set(xlabel="step", ylabel="loss", ylim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    with matplotlib.rc_context({"svg.hashsalt": "", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})


def main(folder: Path) -> int:
    digits = load_digits()
    x, y = (digits.images[..., None] / 16).astype(np.float32), digits.target
    folder.mkdir(parents=True, exist_ok=True)
    print(f"Training in Keras, with a checkpoint after step {STEPS_BEFORE}.", flush=True)
    keras = train_in_keras(folder / "digits.keras", x, y)
    np.savez(folder / "rest.npz", x=x[STEPS_BEFORE * BATCH_SIZE :], y=y[STEPS_BEFORE * BATCH_SIZE :])
    uninterrupted, cold, resumed = np.array(keras[STEPS_BEFORE:]), resume(folder, cold=True), resume(folder, cold=False)
    plot(folder / "curves.svg", keras, resumed, cold)

    print("\nstep  uninterrupted    resumed  fresh optimizer")
    for step, losses in enumerate(zip(uninterrupted, resumed, cold, strict=True), STEPS_BEFORE + 1):
        print("{:4}  {:13.6f}  {:9.6f}  {:15.6f}".format(step, *losses))
    resumed_gap, cold_gap = (float(np.max(np.abs(curve / uninterrupted - 1))) for curve in (resumed, cold))
    print(f"\nLargest relative gap: resumed {resumed_gap:.1e}, fresh optimizer {cold_gap:.1e}")
    return 0 if resumed_gap < 1e-4 < cold_gap else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", help="keep the files there, with the plot curves.svg")
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(parser.parse_args().folder or scratch)))
