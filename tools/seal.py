"""Copies the library, the command and all that they link into one folder, where they can meet no other library.

A framework loads its own protobuf and Abseil. Some of their symbols are GNU-unique, and bind across versions despite
RTLD_LOCAL. So each bundled library gets a private name, and so does each symbol that one of them defines.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

LIBRARY = "libonnx_resume.so.1"
PRIVATE = "_onnx_resume"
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


def _defined_symbols(files: list[Path], tools: Path) -> set[str]:
    listing = _output(_binutil("nm", tools), "--dynamic", "--defined-only", "--without-symbol-versions", *files)
    # Those of the kind A name symbol versions.
    return {
        name
        for name in re.findall(r"^[0-9a-f]+ [^A] (\S+)$", listing, re.MULTILINE)
        if not name.startswith("onnx_resume_")
    }


def _copy_sealed(build: Path, tools: Path, folder: Path) -> str:
    """Returns the wheel's platform tag."""
    patchelf, bundled = tools / "bin/patchelf", dependencies(build / "lib" / LIBRARY, tools)
    private = {name: name.replace(".so", f"{PRIVATE}.so", 1) for name in bundled}
    sources = {private[name]: path for name, path in bundled.items()} | {
        LIBRARY: build / "lib" / LIBRARY,
        "onnx-resume": build / "bin/onnx-resume",
    }
    files = [Path(shutil.copy(source, folder / name)) for name, source in sources.items()]
    subprocess.run([_binutil("strip", tools), "--strip-debug", *files], check=True)
    symbols = _defined_symbols([file for file in files if file.name != "onnx-resume"], tools)
    with tempfile.NamedTemporaryFile("w") as renames:
        renames.writelines(f"{name} {name}{PRIVATE}\n" for name in sorted(symbols))
        renames.flush()
        for file in files:
            needed = [part for name in private.items() for part in ("--replace-needed", *name)]
            soname = [] if file.name == "onnx-resume" else [["--set-soname", file.name]]
            for change in (
                ["--rename-dynamic-symbols", renames.name],
                needed,
                ["--force-rpath", "--set-rpath", "$ORIGIN"],
                *soname,
            ):
                subprocess.run([patchelf, *change, file], check=True)
    glibc = max(
        map(
            int, re.findall(r"@GLIBC_2\.(\d+)", _output(_binutil("nm", tools), "--dynamic", "--undefined-only", *files))
        )
    )
    return f"manylinux_2_{glibc}_x86_64"


def seal(build: Path, tools: Path) -> str:
    """Brings build/native up to date, and returns the platform tag."""
    folder, tag = build / "native", build / "native.tag"
    sources = (build / "lib" / LIBRARY, build / "bin/onnx-resume", Path(__file__))
    if not tag.exists() or any(source.stat().st_mtime > tag.stat().st_mtime for source in sources):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        tag.write_text(_copy_sealed(build, tools, folder))
    return tag.read_text()


if __name__ == "__main__":
    seal(*map(Path, sys.argv[1:]))
