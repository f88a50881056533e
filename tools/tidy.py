"""Runs clang-tidy on each source file, except those that have passed with the same text, headers and settings.

The build compiles a folder at a time. Here each file stands alone, which also shows that it compiles so.
"""

import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# Parsing these takes most of the time for a file, so it is done once for each set of flags.
COMMON_HEADERS = ROOT / "tools/tidy_headers.h"
Flags = tuple[str, ...]


@cache
def includes(path: Path) -> list[Path]:
    """The project's files that this one names, from the root, from its own folder or as the public header."""
    names = re.findall(r'^#include ["<](.+)[">]', path.read_text(), re.MULTILINE)
    found = (folder / name for name in names for folder in (ROOT, path.parent, ROOT / "plugin/include"))
    return [each for each in dict.fromkeys(found) if each.is_file()]


def with_includes(path: Path) -> set[Path]:
    found, waiting = set(), [path]
    while waiting:
        if (each := waiting.pop()) not in found:
            found.add(each)
            waiting += includes(each)
    return found


def flags_by_source(build: Path) -> dict[Path, Flags]:
    found: dict[Path, Flags] = {}
    for unit in json.loads((build / "compile_commands.json").read_text()):
        words, file = shlex.split(unit["command"]), Path(unit["file"])
        flags = tuple(word for word in words[1 : words.index("-o")] if not word.startswith(("-O", "-Werror")))
        sources = includes(file) if file.parent.name == "Unity" else [file]
        found |= {source: flags for source in sources if not source.is_relative_to(build)}
    return found


def clang_flags(tools: Path) -> list[str]:
    """They make clang read the headers that the environment's GCC reads."""
    gcc = Path(subprocess.check_output([tools / "bin/g++", "-print-libgcc-file-name"], text=True).strip()).parent
    sysroot = subprocess.check_output([tools / "bin/g++", "-print-sysroot"], text=True).strip()
    return [f"--gcc-install-dir={gcc}", f"--sysroot={sysroot}", f"-isystem{tools}/include"]


def digest(source: Path, flags: Flags, tools: Path) -> str:
    total = hashlib.sha256(f"{tools} {flags}".replace(str(ROOT), "").encode())
    for path in [ROOT / ".clang-tidy", COMMON_HEADERS, *sorted(with_includes(source))]:
        total.update(path.read_bytes())
    return total.hexdigest()


def main(tools: Path, build: Path, passed: Path, scratch: Path) -> int:
    passed.mkdir(parents=True, exist_ok=True)
    sources, like_gcc = flags_by_source(build), clang_flags(tools)
    stamps = {source: passed / digest(source, flags, tools) for source, flags in sources.items()}
    waiting = [source for source in sources if not stamps[source].exists()]
    # The samples use only the C interface, and cannot see those headers.
    users = [source for source in waiting if f"-I{ROOT}" in sources[source]]
    precompiled = {sources[source]: scratch / f"{number}.pch" for number, source in enumerate(users)}

    def precompile(flags: Flags) -> None:
        command = [*flags, *like_gcc, "-fpch-instantiate-templates", "-xc++-header", str(COMMON_HEADERS)]
        subprocess.run([tools / "bin/clang++-22", *command, "-o", precompiled[flags]], check=True)

    def check(source: Path) -> bool:
        flags = sources[source]
        header = ["-include-pch", str(precompiled[flags])] if source in users else []
        command = [str(tools / "bin/clang-tidy"), "--quiet", str(source), "--", *flags, *like_gcc, *header]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            print(done.stdout or done.stderr, flush=True)
            return False
        stamps[source].touch()
        return True

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(precompile, precompiled))
        failed = list(pool.map(check, waiting)).count(False)
    print(f"clang-tidy: {len(sources)} files, {failed} with findings")
    return int(failed > 0)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        tools, build, passed = map(Path, sys.argv[1:])
        sys.exit(main(tools, build, passed, Path(folder)))
