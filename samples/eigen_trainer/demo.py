"""Runs the Eigen trainer, and continues its run in `train`. The argument is the program, if it is not ./dev's."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = ROOT / "build/bin/eigen_trainer"
MODEL = """
<ir_version: 8, opset_import: ["": 17]>
linear (float[batch, 4] x) => (float[batch, 2] output) <float[4, 2] weights = {0, 0, 0, 0, 0, 0, 0, 0}> {
  output = MatMul(x, weights)
}"""


def main(folder: Path, program: Path = PROGRAM) -> int:
    def run(*command: str | Path) -> str:
        return subprocess.check_output(command, cwd=folder, text=True)

    random = np.random.default_rng(0)
    x = random.normal(size=(160, 4))
    y = x @ random.normal(size=(4, 2)) + random.normal(size=(160, 2)) / 4
    np.savetxt(folder / "data.txt", np.hstack([x, y]))
    np.savez(folder / "rest.npz", x=x[80:], y=y[80:])
    onnx.save(onnx.parser.parse_model(MODEL), folder / "model.onnx")

    eigen = np.array(run(program.absolute(), "data.txt", "model.onnx", "run.onnx").split(), float)
    # The run holds the rule, so `train` needs no plugin.
    order = ("--data", "rest.npz", "--batch-size", "8", "--no-shuffle")
    run("onnx-resume", "train", "run.onnx", *order, "--log", "log.csv", "-o", "next.onnx")
    resumed = np.loadtxt(folder / "log.csv", delimiter=",", skiprows=1)[:, 1]
    print("   Eigen     train")
    for row in zip(eigen, resumed, strict=True):
        print("{:8.5f}  {:8.5f}".format(*row))
    return int(not np.allclose(resumed, eigen, rtol=1e-4))


if __name__ == "__main__":
    if len(sys.argv) == 1:
        subprocess.run([ROOT / "dev", "build", "--quiet", PROGRAM.name], check=True)
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch), *map(Path, sys.argv[1:])))
