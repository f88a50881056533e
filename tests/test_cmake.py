"""What a C++ developer expects of the build. These only configure it, and read the commands that it would run."""

import json
import subprocess
from pathlib import Path

import pytest
from support.command import ROOT

TOOLS = Path(subprocess.check_output([ROOT / "dev", "tools"], text=True).strip())
HOST = f"""cmake_minimum_required(VERSION 3.28)
project(host CXX)
add_subdirectory({ROOT} onnx_resume)
add_executable(host host.cc)
target_link_libraries(host PRIVATE onnx_resume::onnx_resume)
"""


def compile_commands(source, build, *options, **environment):
    """The words of each command, by its source file."""
    settings = {"PATH": f"{TOOLS}/bin:/usr/bin:/bin", "CONDA_PREFIX": TOOLS, "CC": "gcc", "CXX": "g++", **environment}
    command = [TOOLS / "bin/cmake", "-S", source, "-B", build, "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON", *options]
    done = subprocess.run(command, env=settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return {unit["file"]: unit["command"].split() for unit in json.loads((build / "compile_commands.json").read_text())}


def level(words):
    """The compiler obeys the last."""
    return next((word for word in reversed(words) if word.startswith("-O")), "")


@pytest.mark.parametrize(
    ("options", "environment", "expected"),
    [
        (["--preset", "release"], {}, {"-O1", "-O3"}),
        (["--preset", "release", "-DCMAKE_CXX_FLAGS_RELEASE=-O2 -DNDEBUG"], {}, {"-O2"}),
        (["--preset", "release"], {"CXXFLAGS": "-Os"}, {"-Os"}),
        (["--preset", "debug"], {}, {""}),
    ],
)
def test_the_users_optimization_level_holds_for_every_file(tmp_path, options, environment, expected):
    commands = compile_commands(ROOT, tmp_path, *options, **environment)
    assert {level(words) for words in commands.values()} == expected


@pytest.mark.parametrize(("preset", "sanitizer"), [("asan", "address"), ("tsan", "thread")])
def test_a_sanitizer_sees_every_file(tmp_path, preset, sanitizer):
    commands = compile_commands(ROOT, tmp_path, "--preset", preset)
    assert commands and all(f"-fsanitize={sanitizer}" in " ".join(words) for words in commands.values())


def test_a_host_gets_the_library_without_its_tests_or_its_flags(tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(HOST)
    (tmp_path / "host.cc").write_text("#include <onnx_resume.h>\nint main() {}\n")
    options = ["-GNinja", "-DCMAKE_BUILD_TYPE=RelWithDebInfo", f"-DCMAKE_PREFIX_PATH={TOOLS}"]
    commands = compile_commands(tmp_path, tmp_path / "build", *options)
    assert {level(words) for words in commands.values()} == {"-O2"}
    assert {folder.name for folder in (tmp_path / "build/onnx_resume").iterdir()}.isdisjoint({"tests", "samples"})

    own = commands[str(tmp_path / "host.cc")]
    assert not {"-Wall", "-D_GLIBCXX_ASSERTIONS"} & set(own)
    subprocess.run([*own, "-fsyntax-only"], cwd=tmp_path / "build", check=True)
