"""Each operator that the manual lists means what its opset says, in predict, in a step and in PyTorch."""

import contextlib
import re

import numpy as np
import onnx
import onnx_resume
import pytest
from support.command import ROOT
from support.node_cases import node_cases

OPERATORS = re.search(r"operators: (.*)\.", (ROOT / "docs/support.md").read_text())[1].split(", ")
# A pattern of case names, with the cause that the refusal names.
REFUSED = {
    "attention.*window": "sliding window",
    "gridsample_bicubic": "cubic",
    "resize_.*(crop|not_larger|not_smaller)": "crops, or keeps the aspect ratio",
    "scatter.*_mean": "reduction 'mean'",
    "scan_sum": "Scan",
    "mod_float.*fmod_0": "fmod",
    "col2im": "cannot be expressed in PyTorch",
}
CLOSE = {"rtol": 1e-3, "atol": 1e-5}


def follow(case, path):
    import torch

    onnx.save(case.model, path)
    run = onnx_resume.export(path, optimizer="sgd:lr=1", loss="mse", train=["case_w"])
    for ours, expected in zip(run.predict(case.x), case.expected, strict=True):
        np.testing.assert_allclose(ours, expected, **CLOSE, strict=True)

    module = run.to_torch().model.eval()
    outputs = module(torch.tensor(case.x))
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    for ours, expected in zip(outputs, case.expected, strict=True):
        np.testing.assert_allclose(ours.detach().numpy(), expected, **CLOSE, strict=True)

    if not outputs[0].requires_grad or not np.isfinite(case.expected[0]).all():
        return
    # Off the ties and kinks of the case's round numbers, where either slope is right.
    random = np.random.default_rng(0)
    x = np.asarray(case.x * random.uniform(0.99, 0.999, case.x.shape) + 0.02 * (case.x == 0), "float32")
    x = np.asarray(x + (case.x == 0) * random.uniform(0, 0.01, x.shape), "float32")
    y = np.asarray(case.expected[0] + random.normal(size=case.expected[0].shape), "float32")
    output = module(torch.tensor(x))
    loss = ((output[0] if isinstance(output, tuple) else output) - torch.tensor(y)).square().mean()
    if not loss.isfinite():
        return
    (gradient,) = torch.autograd.grad(loss, [weight for weight in module.parameters() if weight.requires_grad])
    trainer = run.trainer(threads=1, dropout=False)
    np.testing.assert_allclose(trainer.step({"x": x, "y": y}), loss.item(), rtol=1e-3)
    scale = gradient.abs().max().item()
    np.testing.assert_allclose(-trainer.to_run().state()["case_w"], gradient, rtol=1e-3, atol=1e-5 + 1e-4 * scale)


def test_onnxs_own_cases(tmp_path):
    cases, failures = node_cases(set(OPERATORS)), []
    assert len(cases) > 650
    for case in cases:
        cause = next((cause for pattern, cause in REFUSED.items() if re.match(f"test_{pattern}", case.name)), None)
        try:
            with pytest.raises(onnx_resume.Error, match=cause) if cause else contextlib.nullcontext():
                follow(case, tmp_path / "case.onnx")
        except (Exception, pytest.fail.Exception) as error:
            failures.append(f"{case.name}: {' '.join(str(error).split())[:300]}")
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize("opset", [17, 19])
@pytest.mark.parametrize("counts_padding", [False, True])
@pytest.mark.parametrize(("size", "stride"), [(3, 2), (2, 3)])
@pytest.mark.parametrize(("extent", "lengths"), [(6, [6]), ("length", [4, 5, 6, 7])])
def test_a_window_that_hangs_over_is_averaged_as_in_pytorch(
    tmp_path, extent, lengths, size, stride, counts_padding, opset
):
    import torch

    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": {opset}]>
        g (float[1, 1, {extent}] x) => (float[1, 1, places] out) <float[1] w = {{1}}> {{
            scaled = Mul (x, w)
            out = AveragePool <kernel_shape = [{size}], strides = [{stride}], pads = [1, 1], ceil_mode = 1,
                               count_include_pad = {int(counts_padding)}> (scaled) }}"""
    )
    onnx.save(model, tmp_path / "pool.onnx")
    run = onnx_resume.export(tmp_path / "pool.onnx", optimizer="sgd:lr=1", loss="mse", train=["w"])
    for length in lengths:
        x = torch.arange(1.0, length + 1).view(1, 1, length)
        expected = torch.nn.functional.avg_pool1d(x, size, stride, 1, True, counts_padding).numpy()
        np.testing.assert_allclose(run.predict(x.numpy())[0], expected, **CLOSE)
        np.testing.assert_allclose(run.to_torch().model(x).detach(), expected, **CLOSE)
        trainer = run.trainer()
        trainer.step({"x": x.numpy(), "y": 0 * expected})
        np.testing.assert_allclose(trainer.to_run().state()["w"], 1 - 2 * np.mean(expected**2), **CLOSE)


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["jax", "keras3"])
def test_a_quarter_of_those_cases_in_a_compiled_step(recorder, tmp_path, framework):
    failures = recorder.call(
        framework, "node_cases.failures_when_compiled", operators=OPERATORS, every=4, folder=tmp_path
    )
    known = {
        "col2im": "uses Col2Im, which cannot be expressed",
        "loop11": "depends on the batch's values",
        "hardmax": "No gradients provided",
        # It divides by the deviation of numbers that are almost equal, so each framework's rounding shows.
        "mvn_zero_variance": "Not equal to tolerance",
    }
    assert {
        name: cause for name, cause in failures.items() if not any(key in name and known[key] in cause for key in known)
    } == {}
