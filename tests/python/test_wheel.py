"""The wheel, installed as a user installs it."""

import os
import re
import subprocess
import sys

import pytest
from support.command import ROOT

CLEAN = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
RUN = ROOT / "tests/data/format_1.onnx"
USE = f"""
import onnx_resume
run = onnx_resume.load({str(RUN)!r})
assert 'plugin/python' not in onnx_resume.__file__ and run.trainer().to_run().step == run.step
try:
    onnx_resume.Run.from_bytes(b'not a run')
    raise SystemExit(1)
except onnx_resume.Error:
    pass
"""


def succeed(*command, folder, **environment):
    done = subprocess.run(command, cwd=folder, env=CLEAN | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]


def assert_works_in_a_plain_venv(requirement, folder):
    succeed(sys.executable, "-m", "venv", "venv", folder=folder)
    succeed("venv/bin/pip", "install", requirement, folder=folder)
    succeed("venv/bin/python", "-c", USE, folder=folder)
    succeed("venv/bin/onnx-resume", "lower", RUN, "-o", "step.onnx", folder=folder)


def test_the_wheel(tmp_path):
    succeed(ROOT / "dev", "wheel", tmp_path, folder=tmp_path)
    (wheel,) = tmp_path.glob("onnx_resume-*-py3-none-*.whl")
    assert_works_in_a_plain_venv(wheel, tmp_path)

    succeed("venv/bin/pip", "install", "--no-deps", "--target", "alone", wheel, folder=tmp_path)
    assert "Apache License" in next(tmp_path.glob("alone/*.dist-info/licenses/LICENSE")).read_text()
    notices = (tmp_path / "alone/onnx_resume/NOTICES.txt").read_text()
    for package in ("libabseil", "hdf5", "libonnx", "onnxruntime-cpp", "libprotobuf", "libstdcxx", "libzip", "eigen"):
        assert re.search(rf"^--- \S+ of {package}$", notices, re.MULTILINE), package
    assert "Provides-Extra: spark" in next(tmp_path.glob("alone/*.dist-info/METADATA")).read_text()
    today = f"""import torch, tensorflow, onnx, onnxruntime, h5py
onnxruntime.InferenceSession({str(RUN)!r})
onnx.checker.check_model({str(RUN)!r})"""
    for python, others in (
        (sys.executable, today),
        (os.environ["ONNX_RESUME_LEGACY_PYTHON"], "import tensorflow, h5py"),
    ):
        for script in (f"{others}\n{USE}", f"{USE}\n{others}\n{USE}"):
            succeed(python, "-c", script, folder=tmp_path, PYTHONPATH="alone")

    examples = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    assert examples
    succeed(sys.executable, "-c", "\n".join(examples), folder=tmp_path, PYTHONPATH="alone")


@pytest.mark.slow
def test_installing_from_git(tmp_path):
    assert_works_in_a_plain_venv(f"git+{ROOT.as_uri()}", tmp_path)
