"""The manual, followed as it is written."""

import importlib.metadata
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from support.command import ROOT, run

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
CODE_BLOCK = re.compile(r"```(\w+)\n(.*?)```", re.DOTALL)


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
    source = "".join(
        path.read_text()
        for name in ("base", "optimizers", "onnx_ext", "converters")
        for path in (ROOT / name).rglob("*.cc")
    )
    examples = blocks(ROOT / "docs/extending.md")
    assert len(examples) == 6 and all(code in source for _, code in examples)


@pytest.mark.parametrize("guide", ["old-keras", "keras-to-pytorch", "pytorch-to-onnx-runtime", "your-runtime"])
def test_a_guide(record, tmp_path, guide):
    if guide in ("old-keras", "your-runtime"):
        recording = record("legacy", "rmsprop")
        shutil.copy(recording.checkpoint, tmp_path / "model.h5")
        np.savez(tmp_path / "data.npz", **recording.data)
        recording.export(tmp_path / "run.onnx")
    script = "import subprocess\n"
    for language, code in blocks(ROOT / f"docs/guides/{guide}.md"):
        if not code.startswith("./dev"):  # The samples have tests of their own.
            script += code if language == "python" else f"subprocess.run(['bash', '-ec', {code!r}], check=True)\n"
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and (tmp_path / "next.onnx").exists(), done.stdout[-2000:] + done.stderr[-2000:]
