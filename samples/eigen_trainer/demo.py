"""Builds the Eigen trainer against the installed package, and continues its run in `train`."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

SAMPLE = Path(__file__).resolve().parent
ROOT = SAMPLE.parents[1]
MODEL = """
<ir_version: 8, opset_import: ["": 17]>
linear (float[batch, 4] x) => (float[batch, 2] output) <float[4, 2] weights = {0, 0, 0, 0, 0, 0, 0, 0}> {
  output = MatMul(x, weights)
}"""


def main(folder: Path) -> int:
    def run(*command: str | Path) -> str:
        return subprocess.check_output(command, cwd=folder, text=True)

    tools = Path(run(ROOT / "dev", "tools").strip())
    cmake = tools / "bin/cmake"
    run(cmake, "--install", ROOT / "build", "--prefix", folder / "installed")
    compilers = (f"-DCMAKE_CXX_COMPILER={tools}/bin/g++", f"-DCMAKE_MAKE_PROGRAM={tools}/bin/ninja")
    run(
        cmake, "-S", SAMPLE, "-B", "build", "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={folder}/installed;{tools}", *compilers
    )
    run(cmake, "--build", "build")

    random = np.random.default_rng(0)
    x = random.normal(size=(160, 4))
    y = x @ random.normal(size=(4, 2)) + random.normal(size=(160, 2)) / 4
    np.savetxt(folder / "data.txt", np.hstack([x, y]))
    np.savez(folder / "rest.npz", x=x[80:], y=y[80:])
    onnx.save(onnx.parser.parse_model(MODEL), folder / "model.onnx")

    eigen = np.array(run("build/eigen_trainer", "data.txt", "model.onnx", "run.onnx").split(), float)
    # The run holds the rule, so `train` needs no plugin.
    order = ("--data", "rest.npz", "--batch-size", "8", "--no-shuffle")
    run("installed/bin/onnx-resume", "train", "run.onnx", *order, "--log", "log.csv", "-o", "next.onnx")
    resumed = np.loadtxt(folder / "log.csv", delimiter=",", skiprows=1)[:, 1]
    print("   Eigen     train")
    for row in zip(eigen, resumed, strict=True):
        print("{:8.5f}  {:8.5f}".format(*row))
    return int(not np.allclose(resumed, eigen, rtol=1e-4))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch)))
