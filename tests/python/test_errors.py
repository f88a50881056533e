"""Each failure has its kind, and export's keywords are known."""

import ast
import inspect
import pickle
import re
import subprocess
import sys

import numpy as np
import onnx_resume
import pytest
import torch
from onnx_resume import CorruptError, Error, InternalError, InvalidError, ResourceError, UnsupportedError, _native
from onnx_resume._proof import probe
from onnx_resume.torch import _source
from support.command import ROOT, run
from support.live import Live, applying

RUN = ROOT / "tests/data/format_1.onnx"


def raising(error):
    def fail(*_):
        raise error

    return fail


def exporting(function, **options):
    """The function becomes a layer only after the training, which it might break."""

    def export(_):
        live = Live(applying(torch.tanh))
        live.model[1].function = function
        live.export(**options)

    return export


def test_each_status_of_the_c_header_has_a_class():
    header = (ROOT / "plugin/include/onnx_resume.h").read_text().split("} OnnxResumeStatus")[0]
    statuses = {int(code): name for name, code in re.findall(r"ONNX_RESUME_([A-Z]+) = ([1-9])", header)}
    kinds = {
        "INVALID": InvalidError,
        "CORRUPT": CorruptError,
        "UNSUPPORTED": UnsupportedError,
        "FAILED": ResourceError,
        "INTERNAL": InternalError,
    }
    assert statuses.pop(_native._INTERRUPTED) == "INTERRUPTED"
    assert len(statuses) >= 4 and all(_native._STATUSES[code] is kinds[name] for code, name in statuses.items())


FAILURES = {
    "a wrong call": (InvalidError, lambda _: onnx_resume.merge([])),
    "an empty example": (InvalidError, exporting(torch.tanh, example=())),
    "a cut file": (CorruptError, lambda _: onnx_resume.Run.from_bytes(RUN.read_bytes()[:5000])),
    "a missing file": (ResourceError, lambda folder: onnx_resume.load(folder / "missing.onnx")),
    "a step that no graph holds": (UnsupportedError, exporting(lambda h: h * float(h.detach().sum()))),
    "a model without memory": (ResourceError, exporting(raising(MemoryError()))),
    "a full accelerator": (ResourceError, exporting(raising(torch.OutOfMemoryError()))),
    "a bug of the user's": (UnsupportedError, exporting(raising(KeyError("mask")))),
    "a native operation's refusal": (UnsupportedError, exporting(lambda h: h[:, 99])),
    "a loss that takes other arguments": (UnsupportedError, exporting(torch.tanh, loss=lambda output: output.sum())),
}


@pytest.mark.parametrize("failure", FAILURES)
def test_a_failure_keeps_its_kind(failure, tmp_path):
    kind, fail = FAILURES[failure]
    with pytest.raises(Error) as caught:
        fail(tmp_path)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert type(caught.value) is type(copy) is kind and str(copy) == str(caught.value)
    assert isinstance(copy, ValueError)


def test_nothing_raises_an_error_without_a_kind():
    for path in (ROOT / "plugin/python").rglob("*.py"):
        calls = [ast.unparse(node.func) for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Call)]
        assert not {"Error", "_native.Error"} & {*calls}, path


@pytest.mark.parametrize("good_calls", [0, 1, 2])
@pytest.mark.parametrize("owner", [_source.ModuleSource, probe.Probe])
def test_a_bug_of_ours_is_not_blamed_on_the_model(monkeypatch, owner, good_calls):
    """Later passes are on batches of our own making, which the model may reject. A bug must not pass for that."""
    take, calls = owner.take, iter(range(good_calls))
    # Without its `self`, the real method fails in our own code.
    monkeypatch.setattr(owner, "take", lambda self, *rest: take(None if next(calls, None) is None else self, *rest))
    with pytest.raises(InternalError, match=r"a bug in onnx-resume, in onnx_resume\.\S+: AttributeError") as caught:
        Live(applying(torch.tanh)).export()
    assert isinstance(caught.value.__cause__, AttributeError)


def test_a_misspelt_keyword_is_named():
    import onnx_resume.keras
    import onnx_resume.transformers

    calls = [
        lambda **options: onnx_resume.export("model.h5", **options),
        Live(applying(torch.tanh)).export,
        lambda **options: onnx_resume.verify(torch.nn.Tanh(), [], **options),
        lambda **options: onnx_resume.keras.SaveRun("run.onnx", **options),
        lambda **options: onnx_resume.transformers.SaveRun(None, {}, **options),
    ]
    for call in calls:
        with pytest.raises(InvalidError, match=r"no option `exampel`\. Did you mean `example`\?"):
            call(exampel=None)


def test_the_signature_has_the_commands_options_and_each_frameworks():
    flags = re.findall(r"^\s+(?:-\w, *)?--([a-z-]+)", run("export", "--help").stdout, re.MULTILINE)
    keywords = {flag.replace("-", "_") for flag in flags} - {"help", "output", "plugin"}
    for path in (ROOT / "plugin/python/onnx_resume").glob("*/_export.py"):
        functions = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.FunctionDef)]
        keywords |= {each.arg for node in functions for each in node.args.kwonlyargs}
    assert {*inspect.signature(onnx_resume.export).parameters} == {"source", "path", "model", "wait", *keywords}
    manual = (ROOT / "docs/python.md").read_text()
    assert [name for name in keywords if f"`{name}`" not in manual] == []


BFLOAT16 = """
import sys, onnx_resume
state = onnx_resume.load(sys.argv[1]).state()
assert "torch" not in sys.modules
print(state["weight"].dtype, state["weight"].tolist())
"""


def test_bfloat16_goes_there_and_back_without_a_framework(tmp_path):
    module = torch.nn.Linear(3, 2).bfloat16()
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    onnx_resume.export(module, tmp_path / "run.onnx", optimizer=optimizer, graph=False, plain_loop=True)
    assert onnx_resume.load(tmp_path / "run.onnx").description["parameters"][0]["dtype"] == "bfloat16"
    printed = subprocess.check_output([sys.executable, "-c", BFLOAT16, tmp_path / "run.onnx"], text=True)
    assert printed.strip() == f"{np.dtype('float32')} {module.weight.float().tolist()}"


def test_a_refusal_names_keywords_and_not_the_commands_options(record):
    with pytest.raises(onnx_resume.InvalidError, match=r"model_config='FILE.json'.* graph=False") as refusal:
        onnx_resume.export(record("keras3", "format_weights").checkpoint, optimizer="adam")
    assert "--" not in str(refusal.value)
