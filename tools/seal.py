"""Keeps build/native up to date: the library, the command and all that they link, as cmake/seal.cmake copies them."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

LIBRARY = "libonnx_resume.so.1"
SCRIPT = Path(__file__).resolve().parents[1] / "cmake/seal.cmake"
# A process can have only one unwinder.
FROM_THE_SYSTEM = ("libgcc_s.so.1",)


def _output(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True)


def _binutil(name: str, tools: Path) -> str:
    return _output(tools / "bin/g++", f"-print-prog-name={name}").strip()


def dependencies(library: Path, tools: Path) -> dict[str, Path]:
    found = {name: Path(path).resolve() for name, path in re.findall(r"(\S+) => (/.*) \(0x", _output("ldd", library))}
    return {
        name: path
        for name, path in found.items()
        if path.is_relative_to(tools.resolve()) and name not in FROM_THE_SYSTEM
    }


def _copy_sealed(build: Path, tools: Path, folder: Path) -> str:
    """Returns the wheel's platform tag."""
    shutil.copy(build / "bin/onnx-resume", folder)
    settings = {"LIBRARY": build / "lib" / LIBRARY, "FOLDER": folder, "PATCHELF": tools / "bin/patchelf"}
    settings |= {f"CMAKE_{name.upper()}": Path(_binutil(name, tools)) for name in ("nm", "strip")}
    definitions = [f"-D{name}={path.absolute()}" for name, path in settings.items()]
    subprocess.run([tools / "bin/cmake", *definitions, "-P", SCRIPT], check=True)
    files = list(folder.iterdir())
    glibc = max(
        map(
            int, re.findall(r"@GLIBC_2\.(\d+)", _output(_binutil("nm", tools), "--dynamic", "--undefined-only", *files))
        )
    )
    return f"manylinux_2_{glibc}_x86_64"


def seal(build: Path, tools: Path) -> str:
    """Brings build/native up to date, and returns the platform tag."""
    folder, tag = build / "native", build / "native.tag"
    sources = (build / "lib" / LIBRARY, build / "bin/onnx-resume", SCRIPT)
    if not tag.exists() or any(source.stat().st_mtime > tag.stat().st_mtime for source in sources):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        tag.write_text(_copy_sealed(build, tools, folder))
    return tag.read_text()


if __name__ == "__main__":
    seal(*map(Path, sys.argv[1:]))
