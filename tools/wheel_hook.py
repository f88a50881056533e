"""Puts the sealed library and command into the wheel, with the notices of the libraries they bring."""

import runpy
import subprocess
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class NativeFiles(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        subprocess.run(["bash", root / "dev", "build", "onnx-resume"], check=True)

        tools = Path(subprocess.check_output(["bash", root / "dev", "tools"], text=True).strip())

        sealing = runpy.run_path(str(root / "tools/seal.py"))
        platform = sealing["seal"](root / "build", tools)
        libraries = sealing["dependencies"](root / "build/lib" / sealing["LIBRARY"], tools).values()
        notices = runpy.run_path(str(root / "tools/notices.py"))["notices"](libraries, tools)
        (root / "build/NOTICES.txt").write_text(notices, "utf-8")
        if version != "editable":  # That uses the files where they are.
            build_data["force_include"][str(root / "build/native")] = "onnx_resume/native"
            build_data["force_include"][str(root / "build/NOTICES.txt")] = "onnx_resume/NOTICES.txt"
        build_data.update(tag=f"py3-none-{platform}", pure_python=False)
