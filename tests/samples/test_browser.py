"""samples/browser in the real onnxruntime-web, in headless Chromium."""

import contextlib
import re
import subprocess
import sys

import numpy as np
import onnx_resume
import pytest
import torch
from scenarios import BATCH
from support import browser
from support.command import CURVE, ROOT, batches, run, train


@contextlib.contextmanager
def served(*arguments):
    command = [sys.executable, ROOT / "samples/browser/serve.py", "--port", "0", *arguments]
    with browser.page() as page, subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            page.goto(next(found[0] for line in server.stdout if (found := re.search(r"http://\S+", line))))
            yield page
        finally:
            server.terminate()


def train_on(page, steps, batch_size):
    page.get_by_label("Steps").fill(str(steps))
    page.get_by_label("Batch size").fill(str(batch_size))
    page.get_by_role("button", name="Train").click()
    page.wait_for_selector("#download:enabled")
    return page.evaluate("training.losses")


def download(page, path):
    with page.expect_download() as started:
        page.get_by_role("button", name="Download").click()
    started.value.save_as(path)
    return path


def in_torch(path, data):
    resumed, losses = onnx_resume.load(path).to_torch(), []
    for batch in batches(data, 32):
        resumed.optimizer.zero_grad()
        loss = resumed.loss(resumed.model(torch.tensor(batch["x"])), torch.tensor(batch["y"]))
        loss.backward()
        resumed.optimizer.step()
        resumed.scheduler.step()
        losses.append(loss.item())
    return losses


def test_a_keras_run_goes_on_in_the_browser_and_then_in_pytorch(tmp_path):
    with served(tmp_path) as page:
        train_on(page, 5, 32)
        losses = train_on(page, 7, 32)
        assert page.get_by_role("status").text_content().startswith("At step 42, loss")
        heights = [float(point.split(",")[1]) for point in page.get_attribute("#curve", "points").split()]
        assert np.corrcoef(heights, losses)[0, 1] == pytest.approx(-1)
        state = download(page, tmp_path / "state.safetensors")

    data = {name: array[: 24 * 32] for name, array in np.load(tmp_path / "rest.npz").items()}
    expected = train(tmp_path / "run.onnx", data, 32)[0]
    run("export", tmp_path / "digits.keras", "--fresh-optimizer", "-o", tmp_path / "cold.onnx")
    np.testing.assert_allclose(losses, expected[:12], **CURVE)
    assert not np.allclose(losses, train(tmp_path / "cold.onnx", data, 32)[0][:12], **CURVE)

    run("update", tmp_path / "run.onnx", "--state", state, "-o", tmp_path / "next.onnx")
    rest = {name: array[12 * 32 :] for name, array in data.items()}
    np.testing.assert_allclose(in_torch(tmp_path / "next.onnx", rest), expected[12:], **CURVE)
    run("import", tmp_path / "next.onnx", "--to", "keras", "-o", tmp_path / "next.keras")
    run("export", tmp_path / "next.keras", "--fresh-optimizer", "-o", tmp_path / "cold.onnx")
    assert not np.allclose(in_torch(tmp_path / "cold.onnx", rest), expected[12:], **CURVE)


@pytest.mark.parametrize(
    "scenario", ["dropout_mlp", *(pytest.param(name, marks=pytest.mark.slow) for name in ("rnn", "dynamic_scale"))]
)
def test_a_run_of_the_users_own_past_the_end_of_its_data(record, tmp_path, scenario):
    recording = record("keras3", scenario)
    path = recording.export(tmp_path / "run.onnx")
    expected, _, later = train(path, recording.data, BATCH + 1, "--steps", 12)
    with served(tmp_path, "--run", path, "--data", later.with_suffix(".npz")) as page:
        np.testing.assert_allclose(train_on(page, 12, BATCH + 1), expected, **CURVE)
        run("update", path, "--state", download(page, tmp_path / "state.safetensors"), "-o", path)
    run("diff", path, later, "--tolerance", 1e-3)
