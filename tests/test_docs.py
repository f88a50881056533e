"""The manual, followed as it is written."""

import importlib.metadata
import inspect
import os
import re
import sys
from pathlib import Path

import onnx_resume
import pytest
from support.command import ROOT, run
from support.guides import CODE_BLOCK, assert_prints_what_it_shows
from support.runtimes import software_gpu

LAYERS = ("base", "optimizers", "onnx_ext", "converters", "plugin")
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page):
    return CODE_BLOCK.findall(page.read_text())


def test_the_support_page_is_current():
    assert (ROOT / "docs/support.md").read_text() == run("support").stdout, "onnx-resume support > docs/support.md"


def test_links_lead_somewhere():
    for page in PAGES:
        prose = CODE_BLOCK.sub("", page.read_text())
        for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
            path = page.parent / target if target else page
            assert path.exists(), (page, target)
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else []
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_the_tested_versions_are_the_installed_ones():
    section = (ROOT / "docs/python.md").read_text().split("## Tested versions")[1].split("##")[0]
    packages = "torch transformers accelerate lightning keras tensorflow tf-keras jax optax onnx onnxruntime pyspark"
    packages += " flax equinox"
    assert [name for name in packages.split() if importlib.metadata.version(name).split("+")[0] not in section] == []


def test_the_examples_of_extending_are_in_the_source():
    source = "".join(path.read_text() for name in LAYERS for path in (ROOT / name).rglob("*.cc"))
    examples = blocks(ROOT / "docs/extending.md")
    assert len(examples) == 6 and all(code in source for _, code in examples)


QUICK_GUIDES = ["old-keras", "keras-to-pytorch", "pytorch-to-jax", "pytorch-to-onnx-runtime", "your-runtime", "browser"]
SLOW_GUIDES = ["hugging-face", "clusters", "onnxruntime-training"]


def test_every_guide_is_run_and_listed():
    guides = {path.stem for path in (ROOT / "docs/guides").iterdir()}
    assert guides == {*QUICK_GUIDES, *SLOW_GUIDES, "cpp-trainer"}  # test_package.py installs the library for the last.
    readme = (ROOT / "README.md").read_text()
    assert [page for page in PAGES[1:] if f"({page.relative_to(ROOT)}" not in readme] == []


@pytest.mark.parametrize(
    "guide", [*QUICK_GUIDES, *(pytest.param(each, marks=pytest.mark.slow) for each in SLOW_GUIDES)]
)
def test_a_guide(tmp_path, monkeypatch, guide):
    local_spark = {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable}
    for name, value in (software_gpu() if guide == "browser" else local_spark).items():
        monkeypatch.setenv(name, value)
    if guide == "onnxruntime-training":
        monkeypatch.setenv("PATH", str(Path(os.environ["ONNX_RESUME_LIBRARIES_PYTHON"]).parent), prepend=os.pathsep)
    assert_prints_what_it_shows(guide, tmp_path)


def test_the_python_reference_has_each_public_name_and_argument():
    manual = (ROOT / "docs/python.md").read_text()
    assert [name for name in onnx_resume.__all__ if not re.search(rf"\b{name}\b", manual)] == []
    functions = [getattr(onnx_resume, name) for name in onnx_resume.__all__ if name.islower() and name != "export"]
    for owner in onnx_resume.Run, onnx_resume.Trainer:
        members = {name: getattr(owner, name) for name in vars(owner) if not name.startswith("_")}
        assert [name for name in members if not re.search(rf"[`.]{name}\b", manual)] == []
        functions += filter(inspect.isroutine, members.values())
    for function in filter(callable, functions):
        own = inspect.signature(function).parameters.values()
        bare = [each.replace(annotation=each.empty) for each in own if each.name != "self"]
        signature = f"{function.__name__}{inspect.Signature(bare)}".replace("'", '"')
        assert signature in re.sub(r"\n +", " ", manual)


def test_troubleshooting_quotes_real_messages():
    files = [path for name in LAYERS for kind in ("cc", "h", "py") for path in (ROOT / name).rglob(f"*.{kind}")]
    source = re.sub(r"[\"']\n\s*f?[\"']", "", "".join(path.read_text() for path in files))
    quoted = re.findall(r'^\| "(.*?)"', (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    assert len(quoted) > 30 and [text for text in quoted if text not in source] == []
