"""Starts the sealed command, without the time that importing NumPy takes."""

import os
import sys
from pathlib import Path


def native_folder() -> Path:
    """A wheel carries the library and the command. A checkout has built them."""
    here = Path(__file__).resolve().parent
    return carried if (carried := here / "onnx_resume/native").is_dir() else here.parents[1] / "build/native"


def main() -> None:
    os.execv(native_folder() / "onnx-resume", ["onnx-resume", *sys.argv[1:]])
