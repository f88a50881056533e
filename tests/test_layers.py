"""What may import or include what, read from the sources.

In Python every import counts, also one inside a function or under TYPE_CHECKING. There is one exception: the core may
import a framework itself under TYPE_CHECKING to name its types, since that loads nothing and cannot close a cycle.
Only `_frameworks.py` imports a module of the package by a computed name.
"""

import ast
import graphlib
import re
import subprocess
import sys
from collections import defaultdict

import pytest
from onnx_resume._frameworks import FRAMEWORKS
from support.command import ROOT

PACKAGE = ROOT / "plugin/python/onnx_resume"
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted(PACKAGE.rglob("*.py"))
}
# The folders and modules that import a framework. All the rest is the core.
FRAMEWORK_PARTS = {*FRAMEWORKS, "_backends", "_jaxpr", "lightning", "spark", "transformers"}
CORE_DEPENDENCIES = {*sys.stdlib_module_names, "ml_dtypes", "numpy", "onnx_resume_command", "typing_extensions"}
IN_EACH_FRAMEWORK = {
    "_export": {"export"},
    "_resume": {"resume"},
    "_verify": {"export_options", "train_source", "train_target"},
    "_live_state": {"run_from_state"},
    "_source": set(),
    "_prove_step": set(),
    "_prove_update": set(),
}

LAYERS = ["base", "optimizers", "onnx_ext", "converters", "plugin"]
ONNX_EXT = ["proto", "graph", "gradient", "expansion", "run", "lower"]
PLATFORM_HEADER = re.compile(
    r"(sys|linux|asm|arpa|net|netinet)/.*|.*intrin\.h|(alloca|byteswap|cpuid|dirent|dlfcn|elf|endian|execinfo|fcntl|features"
    r"|fnmatch|getopt|glob|grp|libgen|link|malloc|netdb|poll|pthread|pwd|sched|semaphore|signal|spawn|strings|syslog"
    r"|termios|ucontext|unistd|utime)\.h"
)


def cycle_in(edges):
    """One cycle, or None. Each edge goes from a node to one that it uses."""
    graph = defaultdict(set)
    for user, used in edges:
        graph[user] |= {used} - {user}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return " <- ".join(error.args[1])
    return None


def imports_in(node, *, type_only=False):
    """Each imported module's name, with {} for what is computed, and whether only a type checker imports it."""
    if isinstance(node, ast.Import):
        yield from ((alias.name, type_only) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert node.level == 0, "the package imports by whole names"
        names = (f"{node.module}.{alias.name}" for alias in node.names)
        yield from ((name if name in MODULES else node.module, type_only) for name in names)
    elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
        parts = node.args[0].values if isinstance(node.args[0], ast.JoinedStr) else node.args[:1]
        yield "".join(part.value if isinstance(part, ast.Constant) else "{}" for part in parts), type_only
    guarded = node.body if isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING") else []
    for child in ast.iter_child_nodes(node):
        yield from imports_in(child, type_only=type_only or child in guarded)


IMPORTS = [(name, *each) for name, path in MODULES.items() for each in imports_in(ast.parse(path.read_text()))]
OWN_IMPORTS = [(user, used) for user, used, _ in IMPORTS if used in MODULES]


def part_of(module):
    """The folder that it is in, or the module itself if it lies at the top of the package."""
    return [*module.split("."), "__init__"][1]


def test_hidden_imports_and_cycles_are_found():
    source = """
if TYPE_CHECKING:
    from onnx_resume import torch
def f(name):
    import jax.numpy
    import_module(f"onnx_resume.{name}")
"""
    found = list(imports_in(ast.parse(source)))
    assert found == [("onnx_resume.torch", True), ("jax.numpy", False), ("onnx_resume.{}", False)]
    assert cycle_in(["ab", "bc", "ca"]) and not cycle_in(["ab", "bc", "ac", "aa"])
    assert ("onnx_resume._run", "onnx_resume._native") in OWN_IMPORTS


def test_no_cycle_among_python_modules():
    assert cycle_in(OWN_IMPORTS) is None


def test_no_cycle_among_python_folders():
    assert cycle_in((part_of(user), part_of(used)) for user, used in OWN_IMPORTS) is None


def test_only_the_list_of_frameworks_imports_our_modules_by_name():
    users = {user for user, used, _ in IMPORTS if used.startswith("onnx_resume.") and used not in MODULES}
    assert users == {"onnx_resume._frameworks"}


def test_the_core_imports_no_framework():
    def is_allowed(used, type_only):
        if used in MODULES:
            return part_of(used) not in FRAMEWORK_PARTS
        return type_only or used.split(".")[0] in {*CORE_DEPENDENCIES, "onnx_resume"}

    core = [each for each in IMPORTS if part_of(each[0]) not in FRAMEWORK_PARTS]
    assert [(user, used) for user, used, type_only in core if not is_allowed(used, type_only)] == []


def test_no_framework_imports_anothers_folder():
    pairs = {(part_of(user), part_of(used)) for user, used in OWN_IMPORTS}
    assert [(user, used) for user, used in pairs if user != used and {user, used} <= {*FRAMEWORKS}] == []


def test_importing_the_package_loads_no_framework():
    script = "import sys; before = {*sys.modules}; import onnx_resume; print(*{*sys.modules} - before)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    others = {name.split(".")[0] for name in loaded if not name.startswith("_")} - CORE_DEPENDENCIES
    assert others == {"onnx_resume"}


def test_each_listed_framework_has_the_same_modules():
    assert {path.parent.name for path in PACKAGE.glob("[!_]*/__init__.py")} == {*FRAMEWORKS}
    for framework in FRAMEWORKS:
        for module, functions in IN_EACH_FRAMEWORK.items():
            body = ast.parse(MODULES[f"onnx_resume.{framework}.{module}"].read_text()).body
            assert functions <= {node.name for node in body if isinstance(node, ast.FunctionDef)}, (framework, module)


def includes(opening):
    """Each C++ file with each header that it names after that character."""
    paths = [path for layer in LAYERS for path in sorted((ROOT / layer).rglob("*")) if path.suffix in (".h", ".cc")]
    pattern = re.compile(rf'^\s*#\s*include\s*{opening}([^">]+)', re.MULTILINE)
    found = [(str(path.relative_to(ROOT)), header) for path in paths for header in pattern.findall(path.read_text())]
    assert found
    return found


def upward(order, edges):
    """Those of the edges, from a file to a header, that go from one of the folders to a later one."""

    def rank(path):
        return next((index for index, folder in enumerate(order) if path.startswith(f"{folder}/")), None)

    return [(user, used) for user, used in edges if None not in (rank(user), rank(used)) and rank(used) > rank(user)]


def test_the_cpp_layers_look_only_downward():
    assert upward(LAYERS, includes('"')) == []


def test_each_folder_of_onnx_ext_uses_only_those_before_it():
    assert {path.name for path in (ROOT / "onnx_ext").iterdir() if path.is_dir()} == {*ONNX_EXT}
    assert upward([f"onnx_ext/{folder}" for folder in ONNX_EXT], includes('"')) == []


@pytest.mark.parametrize("layer", ["onnx_ext", "converters", "plugin"])
def test_no_cycle_among_cpp_folders(layer):
    """A file at the top of the layer stands for itself, so a cycle cannot hide in it."""
    within = [pair for pair in includes('"') if all(path.startswith(f"{layer}/") for path in pair)]
    assert within and cycle_in((user.split("/")[1], used.split("/")[1]) for user, used in within) is None


def test_only_the_platform_and_the_kernels_dispatch_include_headers_of_posix_or_x86():
    found = [(user, header) for user, header in includes('["<]') if PLATFORM_HEADER.fullmatch(header)]
    assert found
    assert [each for each in found if not each[0].startswith(("base/platform/", "optimizers/kernel/simd."))] == []
