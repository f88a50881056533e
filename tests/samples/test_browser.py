"""samples/browser in the real onnxruntime-web, in headless Chromium."""

import contextlib
import re
import socket
import subprocess
import sys

import numpy as np
import onnx_resume
import pytest
import safetensors.numpy
import torch
from scenarios import BATCH
from support import browser
from support.command import CURVE, ROOT, batches, run, train
from support.live import Live
from support.small_models import SCALED, SETUPS
from support.torch_runs import CLASSIFY, Setup

SERVE = [sys.executable, ROOT / "samples/browser/serve.py"]


@contextlib.contextmanager
def served(*arguments):
    with (
        browser.page(webgpu="--webgpu" in arguments) as page,
        subprocess.Popen([*SERVE, "--port", "0", *arguments], stdout=subprocess.PIPE, text=True) as server,
    ):
        try:
            page.goto(next(found[0] for line in server.stdout if (found := re.search(r"http://\S+", line))))
            assert status(page).startswith("At step")
            yield page
        finally:
            server.terminate()


def status(page):
    page.wait_for_function("document.getElementById('status').textContent !== 'Loading…'")
    return page.get_by_role("status").text_content()


def start(page, steps, batch_size):
    page.get_by_label("Steps").fill(str(steps))
    page.get_by_label("Batch size").fill(str(batch_size))
    page.get_by_role("button", name="Train").click()


def losses_when_idle(page):
    page.wait_for_selector("#download:enabled")
    return page.evaluate("results.map(({ loss }) => loss)")


def train_on(page, steps, batch_size):
    start(page, steps, batch_size)
    return losses_when_idle(page)


def points(page):
    return np.array(re.findall(r"[ML]([\d.]+),([\d.]+)", page.get_attribute("#curve", "d")), "float64")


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
    (tmp_path / "next.onnx").write_text("the user's")
    with served(tmp_path) as page:
        assert (tmp_path / "next.onnx").read_text() == "the user's"
        (tmp_path / "next.onnx").unlink()
        train_on(page, 5, 32)
        page.reload()
        assert status(page).startswith("At step 35, loss")
        losses = train_on(page, 7, 32)
        assert page.get_by_role("status").text_content().startswith("At step 42, loss")
        assert np.corrcoef(points(page)[:, 1], losses)[0, 1] == pytest.approx(-1)
        state = download(page, tmp_path / "state.safetensors")

        start(page, 10**9, 32)
        page.wait_for_function("results.length > 20")
        page.get_by_role("button", name="Stop").click()
        stopped = losses_when_idle(page)
        page.reload()
        assert losses_when_idle(page) == stopped
        page.on("dialog", lambda dialog: dialog.accept())
        page.get_by_role("button", name="Start over").click()
        page.wait_for_function("results.length === 0")
        assert train_on(page, 12, 32) == losses

        (tmp_path / "site/step.onnx").unlink()
        page.reload()
        assert status(page).startswith("Cannot load: cannot read step.onnx: 404")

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
    "scenario", [pytest.param(name, marks=pytest.mark.slow) for name in ("dropout_mlp", "rnn", "dynamic_scale")]
)
def test_a_run_of_the_users_own_past_the_end_of_its_data(record, tmp_path, scenario):
    recording = record("keras3", scenario)
    path = recording.export(tmp_path / "run.onnx")
    expected, _, later = train(path, recording.data, BATCH + 1, "--steps", 12)
    with served(tmp_path, "--run", path, "--data", later.with_suffix(".npz")) as page:
        np.testing.assert_allclose(train_on(page, 12, BATCH + 1), expected, **CURVE)
        run("update", path, "--state", download(page, tmp_path / "state.safetensors"), "-o", path)
    run("diff", path, later, "--tolerance", 1e-3)


def own_run(live, folder, **options):
    live.export(folder / "run.onnx", prove=False, **options)
    np.savez(folder / "data.npz", **live.data)
    return folder, "--run", folder / "run.onnx", "--data", folder / "data.npz"


def test_a_skipped_step_leaves_a_gap_in_the_curve(tmp_path):
    live = Live(SCALED)
    live.data["x"][2 * BATCH, 0] = np.nan
    with served(*own_run(live, tmp_path, scaler=live.loop.scaler)) as page:
        np.testing.assert_allclose(train_on(page, 5, BATCH), live.loop.train(live.data)[:5], **CURVE)
        assert points(page)[:, 0].tolist() == [60, 240, 600, 780] and page.get_attribute("#curve", "d").count("M") == 2


# Each copy from the GPU maps a buffer.
READS_IN_A_STEP = """async (batch) => {
    let [map, reads] = [GPUBuffer.prototype.mapAsync, 0];
    GPUBuffer.prototype.mapAsync = function (...given) { ++reads; return map.apply(this, given) };
    await trainer.step(batch);
    return reads;
}"""


@pytest.mark.slow
def test_on_webgpu(tmp_path):
    live = Live(SETUPS["cnn"])
    with served(*own_run(live, tmp_path), "--webgpu") as page:
        train_on(page, 3, BATCH)
        page.reload()
        losses = train_on(page, 4, BATCH)
        state = download(page, tmp_path / "state.safetensors")
        batch = {name: {"data": each.ravel().tolist(), "dims": each.shape} for name, each in live.data.items()}
        floats = sum(each.dtype == "float32" for each in safetensors.numpy.load_file(state).values())
        assert 0 < page.evaluate(READS_IN_A_STEP, batch) < floats
    np.testing.assert_allclose(losses, live.loop.train(live.data)[:7], **CURVE)
    run("update", tmp_path / "run.onnx", "--state", state, "-o", tmp_path / "next.onnx")
    run(
        "diff",
        tmp_path / "next.onnx",
        train(tmp_path / "run.onnx", live.data, BATCH, "--steps", 7)[2],
        "--tolerance",
        1e-3,
    )


def test_wrong_input_gives_one_line(tmp_path):
    live = Live(Setup(**CLASSIFY))
    arguments, (x, y) = own_run(live, tmp_path), live.data.values()

    def line(*more):
        done = subprocess.run(
            [*SERVE, *arguments, "--port", "0", *map(str, more)], capture_output=True, text=True, timeout=60
        )
        assert done.returncode == 1 and done.stderr.count("\n") == 1, done.stderr
        return done.stderr

    wrong = {
        "holds 0.7": {"x": x, "y": y * 0 + 0.7},
        "has 9 rows": {"x": x, "y": y[:9]},
        "has the shape": {"x": x[:, :3], "y": y},
    }
    wrong |= {
        "no array 'y'": {"x": x},
        "a class outside": {"x": x, "y": y + 5},
        "not numeric": {"x": x, "y": y.astype(str)},
    }
    for cause, arrays in wrong.items():
        np.savez(tmp_path / "wrong.npz", **arrays)
        assert cause in line("--data", tmp_path / "wrong.npz")
    assert "No such file" in line("--data", tmp_path / "missing.npz")
    with socket.create_server(("127.0.0.1", 0)) as busy:
        assert "Give another with --port" in line("--port", busy.getsockname()[1])
