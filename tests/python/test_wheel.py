"""The wheel, installed as a user installs it."""

import os
import re
import subprocess
import sys
from itertools import product

import pytest
from support.command import ROOT
from support.sampling import sampled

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
FRAMEWORKS = {
    "today": f"""import torch, tensorflow, onnx, onnxruntime, h5py
onnxruntime.InferenceSession({str(RUN)!r})
onnx.checker.check_model({str(RUN)!r})""",
    "legacy": "import tensorflow, h5py",
}
# One worker builds the wheel.
pytestmark = pytest.mark.xdist_group("wheel")


def succeed(*command, folder, **environment):
    done = subprocess.run(command, cwd=folder, env=CLEAN | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]


def assert_works_in_a_plain_venv(requirement, folder):
    succeed(sys.executable, "-m", "venv", "venv", folder=folder)
    succeed("venv/bin/pip", "install", requirement, folder=folder)
    succeed("venv/bin/python", "-c", USE, folder=folder)
    succeed("venv/bin/onnx-resume", "lower", RUN, "-o", "step.onnx", folder=folder)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Beside it, the folder `alone` has the package without NumPy."""
    folder = tmp_path_factory.mktemp("wheel")
    succeed(ROOT / "dev", "wheel", folder, folder=folder)
    (path,) = folder.glob("onnx_resume-*-py3-none-*.whl")
    succeed(sys.executable, "-m", "pip", "install", "--no-deps", "--target", "alone", path, folder=folder)
    return path


def test_it_works_in_a_plain_venv(wheel, tmp_path):
    assert_works_in_a_plain_venv(wheel, tmp_path)


def test_its_licences_and_extras(wheel):
    alone = wheel.with_name("alone")
    assert "Apache License" in next(alone.glob("*.dist-info/licenses/LICENSE")).read_text()
    notices = (alone / "onnx_resume/NOTICES.txt").read_text()
    for package in ("libabseil", "hdf5", "libonnx", "onnxruntime-cpp", "libprotobuf", "libstdcxx", "libzip", "eigen"):
        assert re.search(rf"^--- \S+ of {package}$", notices, re.MULTILINE), package
    assert "GNU GENERAL PUBLIC LICENSE" in notices and "15. Disclaimer of Warranty." in notices
    assert "Provides-Extra: spark" in next(alone.glob("*.dist-info/METADATA")).read_text()


@pytest.mark.parametrize(
    ("frameworks", "first"),
    sampled(product(FRAMEWORKS, ("theirs", "ours")), covering=lambda case: [case[0]], spreading=lambda case: case[1]),
)
def test_it_shares_a_process_with_the_frameworks(wheel, frameworks, first):
    python = sys.executable if frameworks == "today" else os.environ["ONNX_RESUME_LEGACY_PYTHON"]
    script = (USE if first == "ours" else "") + f"{FRAMEWORKS[frameworks]}\n{USE}"
    succeed(python, "-c", script, folder=wheel.parent, PYTHONPATH="alone")


def test_the_readmes_python(wheel):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    assert examples
    succeed(sys.executable, "-c", "\n".join(examples), folder=wheel.parent, PYTHONPATH="alone")


@pytest.mark.slow
def test_installing_from_git(tmp_path):
    assert_works_in_a_plain_venv(f"git+{ROOT.as_uri()}", tmp_path)
