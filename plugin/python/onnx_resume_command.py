"""Starts the sealed command, without the time that importing NumPy takes."""

import os
import sys
from pathlib import Path


def native_folder() -> Path:
    """A wheel carries the library and the command. A checkout has built them."""
    here = Path(__file__).resolve().parent
    return carried if (carried := here / "onnx_resume/native").is_dir() else here.parents[1] / "build/native"


def package_folders() -> list[str]:
    """Where the user's onnxruntime and its plugins may be. The working folder is no place to load a library from."""
    return [folder for folder in sys.path if Path(folder).is_absolute()]


def main() -> None:
    os.environ.setdefault("ONNX_RESUME_PACKAGES", os.pathsep.join(package_folders()))
    os.execv(native_folder() / "onnx-resume", ["onnx-resume", *sys.argv[1:]])
