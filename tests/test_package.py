"""The installed package, as a C or C++ developer uses it: from a moved prefix, with the system's own compiler."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import onnx_resume
import pytest
from support.command import ROOT
from support.guides import assert_prints_what_it_shows
from support.plain_runs import chain

pytestmark = pytest.mark.xdist_group("package")
TOOLS = Path(subprocess.check_output([ROOT / "dev", "tools"], text=True).strip())
CMAKE = TOOLS / "bin/cmake"
SAMPLE = ROOT / "samples/eigen_trainer"
LIBRARIES = "lib64"  # Not the default, which a path that is written out would also find.
READER = r"""#include <onnx_resume.h>
#include <stdio.h>
int main(int count, char** arguments) {
  OnnxResumeRun* run = NULL;
  const OnnxResumeDescription* listed = NULL;
  if (onnx_resume_run_load(arguments[count - 1], &run) || onnx_resume_run_describe(run, &listed)) return 1;
  printf("%s %s\n", listed->weights[0].value.name, listed->optimizers[0].groups[0].rule.kind);
  onnx_resume_run_free(run);
  return 0;
}
"""


def call(*command, succeeds=True, **environment):
    done = subprocess.run(command, env={"PATH": "/usr/bin:/bin", **environment}, capture_output=True, text=True)
    assert (done.returncode == 0) == succeeds, done.stdout + done.stderr
    return done.stdout if succeeds else done.stderr


def needed(binary):
    return dict(re.findall(r"(\S+) => (.+) \(0x", call("ldd", binary)))


def continues_in_train(program):
    subprocess.run([sys.executable, SAMPLE / "demo.py", program], check=True)


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("package")
    call(CMAKE, "--install", ROOT / "build", "--prefix", "/opt/first", DESTDIR=folder)
    return (folder / "opt/first").rename(folder / "moved here")


def test_nothing_points_into_the_build(prefix):
    assert call(prefix / "bin/onnx-resume", "--version").strip() == onnx_resume.__version__
    for binary in (prefix / "bin/onnx-resume", *prefix.glob("lib*/libonnx_resume*.so")):
        assert all(path.startswith((str(prefix), "/lib", "/usr/lib")) for path in needed(binary).values())
    for file in (*prefix.rglob("*.cmake"), *prefix.rglob("*.pc")):
        assert not re.search("|".join(map(re.escape, map(str, (ROOT, TOOLS, "/opt/first")))), file.read_text())


def test_the_lite_library_has_what_the_header_says_and_no_heavy_dependency(prefix):
    lite, full = (next(prefix.glob(f"lib*/{name}.so")) for name in ("libonnx_resume_lite", "libonnx_resume"))
    assert not re.search("onnxruntime|hdf5|crypto|zip", " ".join(needed(lite)))
    header = (ROOT / "plugin/include/onnx_resume.h").read_text()
    for library, text in (lite, header.split("/* The full library")[0]), (full, header):
        declared = set(re.findall(r"^\w.*\b(onnx_resume_\w+)\(", text, re.MULTILINE)) - {"onnx_resume_plugin_init"}
        assert set(call("nm", "-Dj", "--defined-only", library).split()) == declared


def test_cmake_builds_the_sample_without_exceptions(prefix, tmp_path):
    options = [f"-DCMAKE_PREFIX_PATH={prefix}", f"-DEigen3_DIR={TOOLS}/share/eigen3/cmake", "-GNinja"]
    options += [f"-DCMAKE_MAKE_PROGRAM={TOOLS}/bin/ninja", "-DCMAKE_CXX_COMPILER=g++"]
    call(CMAKE, "-S", SAMPLE, "-B", tmp_path, *options, CXXFLAGS="-fno-exceptions -Wall -Wextra -Wpedantic -Werror")
    call(CMAKE, "--build", tmp_path)
    continues_in_train(tmp_path / "eigen_trainer")


def test_the_manual_s_examples_run(prefix, tmp_path):
    examples = re.findall(r"```cpp\n(.*?)```", (ROOT / "docs/c-interface.md").read_text(), re.DOTALL)
    (tmp_path / "main.cc").write_text(f"""#include <onnx_resume.hpp>
        int main() {{
          int64_t step = 50;
          Eigen::MatrixXf w = Eigen::MatrixXf::Ones(3, 2), m = 2 * w, v = w;
          {"".join(examples)}
          std::printf("%zu %g %g", optimizers.size(), learning_rate, moment.Matrix<const float>()->sum());
        }}""")
    libraries = next(prefix.glob("lib*"))
    options = [f"-I{prefix}/include", f"-I{TOOLS}/include/eigen3", f"-L{libraries}", "-lonnx_resume_lite"]
    call("g++", "-std=c++20", tmp_path / "main.cc", "-o", tmp_path / "main", *options)
    assert call("env", "-C", tmp_path, "./main", LD_LIBRARY_PATH=libraries) == "1 0.00055 12"


def test_the_guide(prefix, tmp_path):
    # A shell would split the space in the prefix.
    (tmp_path / "prefix").symlink_to(prefix)
    folder = next(tmp_path.glob("prefix/lib*/pkgconfig"))
    environment = {"PATH": "/usr/bin:/bin", "PKG_CONFIG_PATH": str(folder), "LD_LIBRARY_PATH": str(folder.parent)}
    assert_prints_what_it_shows("cpp-trainer", tmp_path, environment)


@pytest.mark.parametrize("package", ["onnx_resume", "onnx_resume_lite"])
def test_pkg_config_serves_a_c_program_beside_its_own_protobuf(prefix, tmp_path, package):
    folder = next(prefix.glob("lib*/pkgconfig"))
    (tmp_path / "reader.c").write_text(READER)
    command = f'eval gcc -std=c99 -Wall -Wpedantic -Werror reader.c -o reader "$(pkg-config --cflags --libs {package})"'
    call("sh", "-c", f'cd "$0" && {command}', tmp_path, PKG_CONFIG_PATH=folder)
    # The frameworks' protobuf is another version, and a second ONNX registers the same messages.
    for own in next(Path(sys.prefix).glob("lib/libprotobuf.so.*")), TOOLS / "lib/libonnx.so":
        assert call(tmp_path / "reader", chain(tmp_path), LD_LIBRARY_PATH=folder.parent, LD_PRELOAD=own) == "w adam\n"


@pytest.mark.parametrize(("version", "is_found"), [("0.1", True), ("0.0.9", True), ("0.99", False), ("1.0", False)])
def test_a_version_is_found_within_its_abi(prefix, tmp_path, version, is_found):
    lines = f"cmake_minimum_required(VERSION 3.20)\nproject(host NONE)\nfind_package(onnx_resume {version} REQUIRED)"
    (tmp_path / "CMakeLists.txt").write_text(lines)
    options = [
        f"-Donnx_resume_DIR={next(prefix.glob('lib*/cmake/onnx_resume'))}",
        f"-DCMAKE_MAKE_PROGRAM={TOOLS}/bin/ninja",
    ]
    printed = call(CMAKE, "-S", tmp_path, "-B", tmp_path / "build", "-GNinja", *options, succeeds=is_found)
    assert is_found or "compatible" in printed


@pytest.mark.slow
def test_fetch_content_builds_and_installs_the_lite_library_alone(tmp_path):
    repository, host, build = tmp_path / "repository", tmp_path / "host", tmp_path / "build"
    shutil.copytree(ROOT, repository, ignore=shutil.ignore_patterns(".*", "build", "dist", "tests", "__pycache__"))
    for command in "init -b main", "add .", "-c user.name=test -c user.email= commit -m sources":
        call("git", "-C", repository, *command.split())
    host.mkdir()
    (host / "CMakeLists.txt").write_text(f"""cmake_minimum_required(VERSION 3.28)
        project(host CXX)
        include(FetchContent)
        set(ONNX_RESUME_LITE_ONLY ON)
        FetchContent_Declare(onnx_resume GIT_REPOSITORY file://{repository} GIT_TAG main)
        FetchContent_MakeAvailable(onnx_resume)
        find_package(Eigen3 CONFIG REQUIRED)
        add_executable(host {SAMPLE}/main.cc {SAMPLE}/plugin.cc)
        target_compile_features(host PRIVATE cxx_std_20)
        target_link_libraries(host PRIVATE onnx_resume::lite Eigen3::Eigen)""")
    absent = [f"-DCMAKE_DISABLE_FIND_PACKAGE_{name}=ON" for name in ("HDF5", "onnxruntime")]
    options = ["-GNinja", f"-DCMAKE_PREFIX_PATH={TOOLS}", f"-DCMAKE_INSTALL_LIBDIR={LIBRARIES}", *absent]
    environment = {"PATH": f"{TOOLS}/bin:/usr/bin:/bin", "CC": "gcc", "CXX": "g++"}
    call(CMAKE, "-S", host, "-B", build, *options, **environment)
    call(CMAKE, "--build", build, "-j", str(os.cpu_count()), **environment)
    continues_in_train(build / "host")

    call(CMAKE, "--install", build, "--prefix", tmp_path / "installed")
    libraries = tmp_path / "installed" / LIBRARIES
    assert str(TOOLS) not in " ".join(needed(libraries / "libonnx_resume_lite.so").values())
    assert {path.name for path in libraries.glob("pkgconfig/*")} == {"onnx_resume_lite.pc"}
