"""Runs clang-tidy on each source file, except those that have passed with the same text, headers and settings."""

import hashlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def own_dependencies(tools: Path, build: Path) -> dict[Path, list[Path]]:
    """For each object file, the project's files that the compiler read for it."""
    listing = subprocess.check_output([tools / "bin/ninja", "-C", build, "-t", "deps"], text=True)
    found = {}
    for block in listing.strip().split("\n\n"):
        target, *lines = block.splitlines()
        paths = (Path(os.path.normpath(build / line.strip())) for line in lines)
        found[build / target.split(": #")[0]] = sorted(path for path in paths if path.is_relative_to(ROOT))
    return found


def main(tools: Path, build: Path, passed: Path) -> int:
    passed.mkdir(parents=True, exist_ok=True)
    dependencies = own_dependencies(tools, build)

    def check(unit: dict[str, str]) -> bool:
        digest = hashlib.sha256(unit["command"].replace(str(ROOT), "").encode())
        for path in [ROOT / ".clang-tidy", Path(unit["file"]), *dependencies[build / unit["output"]]]:
            digest.update(path.read_bytes())
        stamp = passed / digest.hexdigest()
        if stamp.exists():
            return True
        command = [str(tools / "bin/clang-tidy"), "--quiet", "-p", str(build), unit["file"]]
        command += [f"--extra-arg={flag}" for flag in clang_flags(tools)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            print(done.stdout or done.stderr, flush=True)
            return False
        stamp.touch()
        return True

    units = json.loads((build / "compile_commands.json").read_text())
    units = [unit for unit in units if not Path(unit["file"]).is_relative_to(build)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        failed = list(pool.map(check, units)).count(False)
    print(f"clang-tidy: {len(units)} files, {failed} with findings")
    return int(failed > 0)


def clang_flags(tools: Path) -> list[str]:
    """They make clang read the headers that the environment's GCC reads."""
    gcc = Path(subprocess.check_output([tools / "bin/g++", "-print-libgcc-file-name"], text=True).strip()).parent
    sysroot = subprocess.check_output([tools / "bin/g++", "-print-sysroot"], text=True).strip()
    return [f"--gcc-install-dir={gcc}", f"--sysroot={sysroot}", f"-isystem{tools}/include"]


if __name__ == "__main__":
    sys.exit(main(*map(Path, sys.argv[1:])))
