"""Runs a guide of the manual as a reader would, and compares what it prints with what the guide shows."""

import math
import re
import subprocess
import sys

from support.command import ROOT

CODE_BLOCK = re.compile(r"```(\w+)\n(.*?)```", re.DOTALL)
NUMBER = re.compile(r"(?<![\w.])-?\d+(?:\.\d*)?(?:e[-+]?\d+)?")
END_OF_BLOCK = "\x1e"


def printed_by_blocks(guide, folder, environment=None):
    """What each block prints. One that begins with a file's name is that file, and all other Python is one process."""
    script = "import subprocess\n"
    blocks = CODE_BLOCK.findall((ROOT / f"docs/guides/{guide}.md").read_text())
    for language, code in blocks:
        if name := re.match(r"(?:#|//) (\w+\.\w+)\n", code):
            (folder / name[1]).write_text(code)
        elif language == "python":
            script += code
        elif language == "sh" and not code.startswith("./dev"):  # The samples have tests of their own.
            script += f"subprocess.run(['bash', '-ec', {code!r}], check=True, env={environment!r})\n"
        script += f"print({END_OF_BLOCK!r}, end='')\n"
    (folder / "guide.py").write_text(script)
    done = subprocess.run([sys.executable, "-u", "guide.py"], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0 and (folder / "next.onnx").exists(), done.stdout[-2000:] + done.stderr[-2000:]
    return blocks, done.stdout.split(END_OF_BLOCK)


def assert_prints_what_it_shows(guide, folder, environment=None):
    """Numbers may differ in their last digits, and a gap that is only rounding in all of them."""
    blocks, printed = printed_by_blocks(guide, folder, environment)
    outputs = [(shown, printed[at - 1]) for at, (language, shown) in enumerate(blocks) if language == "text"]
    assert outputs
    for shown, got in outputs:
        assert NUMBER.sub("N", got) == NUMBER.sub("N", shown)
        for pair in zip(NUMBER.findall(got), NUMBER.findall(shown), strict=True):
            assert math.isclose(*map(float, pair), rel_tol=2e-3, abs_tol=1.1e-4), got
