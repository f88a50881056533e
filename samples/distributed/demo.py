"""Two FSDP ranks save a sharded checkpoint. One process of ONNX Runtime resumes it, and hands it back to them."""

import csv
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import rank
import torch
from sklearn.datasets import load_digits

STEPS_ALONE = 10


def in_ranks(folder: Path, *arguments: str) -> list[float]:
    (folder / "rendezvous").unlink(missing_ok=True)
    ranks = [
        subprocess.Popen([sys.executable, rank.__file__, folder, str(number), *arguments], cwd=folder)
        for number in range(rank.RANKS)
    ]
    # A rank would wait for ever for one that has failed.
    while None in (statuses := [process.poll() for process in ranks]) and not any(statuses):
        time.sleep(0.1)
    for process in ranks:
        process.kill()
    if any(statuses):
        sys.exit("a rank failed")
    return list(json.loads((folder / "losses.json").read_text()))


def onnx_resume(folder: Path, arguments: str) -> None:
    print(f"\n$ onnx-resume {arguments}", flush=True)
    subprocess.run(["onnx-resume", *arguments.split()], cwd=folder, check=True)


def in_one_process(folder: Path, options: str = "") -> list[float]:
    onnx_resume(folder, f"export shards --graph model.onnx --loss cross_entropy --plain-loop{options} -o run.onnx")
    batches = f"--data rest.npz --batch-size {rank.BATCH_SIZE} --steps {STEPS_ALONE} --no-shuffle"
    onnx_resume(folder, f"train run.onnx {batches} --log log.csv -o next.onnx")
    with (folder / "log.csv").open() as log:
        return [float(row["loss"]) for row in csv.DictReader(log)]


def main(folder: Path) -> int:
    images, y = load_digits(return_X_y=True)
    x, seen = (images / 16).astype(np.float32), rank.SAVED_AT * rank.BATCH_SIZE
    np.savez(folder / "data.npz", x=x, y=y)
    np.savez(folder / "rest.npz", x=x[seen:], y=y[seen:])
    # The graph needs only the architecture, so an unsharded model with any weights will do.
    torch.onnx.export(
        rank.make_model(),
        (torch.tensor(x[:2]),),
        folder / "model.onnx",
        input_names=["x"],
        dynamic_axes={"x": {0: "batch"}},
        training=torch.onnx.TrainingMode.TRAINING,
        do_constant_folding=False,
        dynamo=False,
    )
    print(f"Two ranks train for {rank.STEPS} steps, and save their shards after step {rank.SAVED_AT}.", flush=True)
    uninterrupted = np.array(in_ranks(folder)[rank.SAVED_AT :])
    cold_alone, alone = in_one_process(folder, " --fresh-optimizer"), in_one_process(folder)
    onnx_resume(folder, "import next.onnx --to torch -o next.pt")
    back, cold_back = in_ranks(folder, "next.pt"), in_ranks(folder, "next.pt", "cold")

    print("\nLargest relative gap to the uninterrupted losses")
    exact = True
    for place, curves, expected in [
        ("in ONNX Runtime", (alone, cold_alone), uninterrupted[:STEPS_ALONE]),
        ("back in two ranks", (back, cold_back), uninterrupted[STEPS_ALONE:]),
    ]:
        resumed, cold = (float(np.max(np.abs(curve / expected - 1))) for curve in curves)
        print(f"  {place}: resumed {resumed:.1e}, fresh optimizer {cold:.1e}")
        exact &= resumed < 1e-4 < cold
    return 0 if exact else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch)))
