"""A C++ runtime hands its run to PyTorch during the warm-up, and takes it back after it."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnx_resume
import torch
from torch import nn

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = ROOT / "build/bin/two_layers"
HAND_OVER, TAKE_BACK, END = 10, 20, 30
# The values of the initializers do not matter, since the runtime has its own.
MODEL = f"""
<ir_version: 8, opset_import: ["": 17]>
two_layers (float[batch, 4] x) => (float[batch, 2] output)
  <float[4, 4] w1 = {{{", ".join("0" * 16)}}}, float[4] b1 = {{0, 0, 0, 0}},
   float[4, 2] w2 = {{{", ".join("0" * 8)}}}, float[2] b2 = {{0, 0}}> {{
  inner = Gemm(x, w1, b1)
  hidden = Tanh(inner)
  output = Gemm(hidden, w2, b2)
}}"""


def main(folder: Path) -> int:
    random = np.random.default_rng(0)
    x = random.normal(size=(END, 8, 4)).astype("float32")
    y = (np.sin(x @ random.normal(size=(4, 2))) * 2).astype("float32")
    np.savetxt(folder / "data.txt", np.concatenate([x, y], -1).reshape(-1, 6))
    onnx.save(onnx.parser.parse_model(MODEL), folder / "model.onnx")

    def in_cpp(stop: int, *files: str) -> list[float]:
        command = [str(PROGRAM), "data.txt", "model.onnx", str(stop), *files]
        return [float(loss) for loss in subprocess.check_output(command, cwd=folder).split()]

    def in_pytorch(run: onnx_resume.Run) -> list[float]:
        resumed = run.to_torch(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2)))
        losses = []
        for step in range(HAND_OVER, TAKE_BACK):
            resumed.optimizer.zero_grad()
            loss = resumed.loss(resumed.model(torch.from_numpy(x[step])), torch.from_numpy(y[step]))
            loss.backward()
            resumed.optimizer.step()
            resumed.scheduler.step()
            losses.append(loss.item())
        resumed.to_run().save(folder / "back.onnx")
        print(f"PyTorch resumed with {type(resumed.optimizer).__name__}.")
        return losses

    expected, first = in_cpp(END, "whole.onnx"), in_cpp(HAND_OVER, "run.onnx")
    run = onnx_resume.load(folder / "run.onnx")
    print(*run.proved)
    relay = first + in_pytorch(run) + in_cpp(END, "end.onnx", "back.onnx")
    slots = {name: 0 * value for name, value in run.state().items() if name.endswith(("/m", "/v"))}
    cold = first + in_pytorch(run.updated(slots)) + in_cpp(END, "end.onnx", "back.onnx")

    print("step  runtime  uninterrupted  relayed  fresh optimizer")
    for step in range(4, END, 5):
        runtime = "PyTorch" if HAND_OVER <= step < TAKE_BACK else "C++"
        print(f"{step + 1:4}  {runtime:7}  {expected[step]:13.5f}  {relay[step]:7.5f}  {cold[step]:15.5f}")
    return int(not np.allclose(relay, expected, rtol=1e-4) or np.allclose(cold, expected, rtol=1e-4))


if __name__ == "__main__":
    subprocess.run([ROOT / "dev", "build", "--quiet", PROGRAM.name], check=True)
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch)))
