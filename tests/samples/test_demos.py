"""The demos, as a user starts them. Those that compare curves fail by themselves if the curves part."""

import re
import subprocess
import sys

import pytest
from support.command import ROOT


def demo(name, *arguments):
    command = [sys.executable, ROOT / "samples" / name / "demo.py", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
def test_distributed():
    printed = demo("distributed")
    assert "back in two ranks: resumed" in printed and "The ranks averaged their gradients" in printed


@pytest.mark.slow
def test_spark():
    steps, shares = zip(*re.findall(r"step +(\d+): (\d+)%", demo("spark")), strict=True)
    assert steps == ("5", "29", "53", "77", "101") and int(shares[0]) < int(shares[1]) < int(shares[-1])


def test_relay(tmp_path):
    assert "Steps 37 to 48 in ONNX Runtime" in demo("relay", tmp_path) and (tmp_path / "relay.svg").exists()


def test_eigen_trainer():
    assert len(demo("eigen_trainer").splitlines()) == 11


def test_cpp_and_pytorch():
    printed = demo("cpp_and_pytorch")
    assert "The update is the host's own" in printed and "PyTorch resumed with AdamW" in printed


def test_digits_and_what_the_readme_does_with_it(tmp_path):
    assert "fresh optimizer" in demo("digits", tmp_path / "out")
    for plot in (tmp_path / "out/curves.svg", ROOT / "docs/curves.svg"):
        assert all(label in plot.read_text() for label in ("uninterrupted", "Resumed", "freshly initialized optimizer"))
    commands = re.findall(r"```sh\n(onnx-resume .*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[0]
    done = subprocess.run(["bash", "-ec", commands], cwd=tmp_path / "out", capture_output=True, text=True)
    assert done.returncode == 0 and "next.onnx" in done.stdout.splitlines()[-1], done.stdout + done.stderr
