import subprocess
import sys

from support.command import ROOT, run


def test_the_support_page_is_current():
    assert (ROOT / "docs/support.md").read_text() == run("support").stdout, "onnx-resume support > docs/support.md"


def test_the_demo():
    done = subprocess.run([sys.executable, ROOT / "samples/digits/demo.py"], capture_output=True, text=True)
    assert done.returncode == 0 and "cold restart" in done.stdout, done.stdout + done.stderr
