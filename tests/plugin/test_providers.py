"""Training on the real WebGPU and OpenVINO providers, and on the user's own ONNX Runtime."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx_resume
import onnxruntime
import pytest
import torch
from scenarios import BATCH
from support.command import CURVE, TENSORS, batches, refusal, run, train
from support.live import Live, applying
from support.plain_runs import chain
from support.resuming import assert_only_warm_continues, assert_same_weights, in_runtime
from support.runtimes import software_gpu
from support.small_models import DROPPING, SCALED, SETUPS
from support.torch_runs import Setup, rows

USERS_RUNTIME = next(Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so*"))
PROVIDERS = ["webgpu", "cpu"]


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    for name, value in software_gpu().items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="session")
def openvino_runtime(tmp_path_factory):
    """It has the name of the ordinary package, so it goes into a folder of its own."""
    folder = tmp_path_factory.mktemp("openvino")
    install = ["pip", "install", "--quiet", "--no-deps", "--target", folder, "onnxruntime-openvino==1.24.1"]
    subprocess.run([sys.executable, "-m", *install], check=True)
    return next(folder.glob("onnxruntime/capi/libonnxruntime.so*"))


def trainer_on(provider, exported):
    """With a runtime of the user's, the CPU takes the path of CUDA: the whole step as it is, with bound buffers."""
    return exported.trainer(threads=1, provider=provider, runtime=USERS_RUNTIME if provider == "cpu" else None)


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize("name", ["cnn", *(pytest.param(each, marks=pytest.mark.slow) for each in ("lstm", "gpt2"))])
def test_it_follows_pytorchs_curve(name, provider):
    live = Live(SETUPS[name])
    options = {"prove": False, "clip_global_norm": live.loop.setup.clip or 0}
    warm, cold = (live.export(fresh_optimizer=fresh, **options) for fresh in (False, True))
    trainer = trainer_on(provider, warm)
    assert_only_warm_continues(
        in_runtime(warm, live.data, trainer), in_runtime(cold, live.data), live.loop.train(live.data)
    )
    assert_same_weights(trainer.to_run(), live.model)
    placement = trainer.placement
    assert placement["provider"].lower().startswith(provider) and placement["state_on_device"] == (provider == "webgpu")
    assert sum(placement["left_on_cpu"].values()) < placement["nodes"] / 2


def test_the_command_stops_and_goes_on_with_dropout(tmp_path):
    live, path = Live(DROPPING), tmp_path / "run.onnx"
    live.export(path, prove=False)
    expected, _, later = train(path, live.data, BATCH)
    half = train(path, live.data, BATCH, "--provider", "webgpu", "--steps", 3, output=tmp_path / "half.onnx")
    rest = train(half[2], live.data, BATCH, "--provider", "webgpu", "--steps", len(expected) - 3)
    np.testing.assert_allclose(half[0] + rest[0], expected, **CURVE)
    run("diff", rest[2], later, "--tolerance", 1e-3)
    on_cpu, on_gpu = (
        run("eval", later, "--data", later.with_suffix(".npz"), *more) for more in ([], ["--provider", "webgpu"])
    )
    assert float(on_gpu.stdout.split()[1]) == pytest.approx(float(on_cpu.stdout.split()[1]), rel=1e-4)
    assert "WebGpuExecutionProvider runs " in on_gpu.stderr and " on the CPU" in on_gpu.stderr


@pytest.mark.parametrize("provider", ["webgpu", "cpu"])
def test_parts_of_an_update_and_frozen_weights(provider):
    def model():
        layers = torch.nn.Sequential(torch.nn.Linear(4, 300), torch.nn.BatchNorm1d(300), torch.nn.Linear(300, 3))
        layers[0].requires_grad_(False)
        return layers

    live = Live(Setup(model=model))
    exported, parts = live.export(prove=False), batches(live.data, BATCH)
    trainers = exported.trainer(threads=1), trainer_on(provider, exported)
    expected, found = ([each.step(parts[:3]), each.step(parts[3]), each.step(parts[4:6])] for each in trainers)
    np.testing.assert_allclose(found, expected, **CURVE)
    for name, value in trainers[0].to_run().state().items():
        np.testing.assert_allclose(trainers[1].to_run().state()[name], value, err_msg=name, **TENSORS)
    assert trainers[1].evaluate(live.data) == pytest.approx(trainers[0].evaluate(live.data), rel=1e-4)


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_bad_batch_changes_nothing(provider):
    live = Live(
        Setup(
            model=lambda: torch.nn.Linear(4, 3),
            criterion=torch.nn.functional.cross_entropy,
            targets=lambda out: out.argmax(1),
        )
    )
    trainer, good = trainer_on(provider, live.export(prove=False)), rows(live.data, 0, 1)
    trainer.step(good)
    before = trainer.to_run().state()
    for change, cause in [
        ({"y": good["y"] + 7}, "a class outside 0 to 2"),
        ({"x": good["x"] * np.nan}, "the loss is -?nan"),
        ({"x": good["x"] * 1e30}, "NaN or infinity into 'weight/v'"),
    ]:
        with pytest.raises(onnx_resume.InvalidError, match=cause):
            trainer.step(good | change)
        np.testing.assert_equal(trainer.to_run().state(), before)


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_loss_scale_skips_and_in_the_end_gives_up(provider):
    live = Live(SCALED)
    exported = live.export(scaler=live.loop.scaler, prove=False)
    live.data["x"][BATCH : 3 * BATCH, 0] = np.nan
    trainer = trainer_on(provider, exported)
    np.testing.assert_allclose(in_runtime(exported, live.data, trainer), live.loop.train(live.data), **CURVE)
    before = trainer.to_run().state()
    assert before["loss_scale/scale"] == live.loop.scaler.get_scale()
    with pytest.raises(onnx_resume.InvalidError, match="lowering the loss scale does not help"):
        for _ in range(50):
            trainer.step(rows(live.data, 1, 2))
    np.testing.assert_equal(trainer.to_run().state(), before)


def test_a_gpu_that_has_no_nan_is_refused():
    live = Live(applying(lambda h: (h.abs() + 1).log() + (h.detach() + 10).log()))
    trainer = trainer_on("webgpu", live.export(prove=False))
    with pytest.raises(onnx_resume.UnsupportedError, match="does not compute this step as the CPU does"):
        trainer.step({name: array * 1000 for name, array in live.data.items()})


@pytest.mark.slow
@pytest.mark.parametrize("name", SETUPS)
def test_openvino_from_the_users_package(tmp_path, monkeypatch, openvino_runtime, name):
    live, path = Live(SETUPS[name]), tmp_path / "run.onnx"
    live.export(path, prove=False, clip_global_norm=live.loop.setup.clip or 0)
    monkeypatch.setenv("PYTHONPATH", str(openvino_runtime.parents[2]), prepend=":")
    np.testing.assert_allclose(
        train(path, live.data, BATCH, "--provider", "OpenVINOExecutionProvider")[0], live.loop.train(live.data), **CURVE
    )
    if name == "lstm":  # Only the command knows its length.
        return
    script = f"import onnxruntime, onnx_resume; run = onnx_resume.load({str(path)!r})\n"
    script += "print(run.trainer(provider='openvino').placement)"
    assert "OpenVINOExecutionProvider" in subprocess.check_output([sys.executable, "-c", script], text=True)
    with pytest.raises(onnx_resume.UnsupportedError, match="already loaded the ONNX Runtime"):
        onnx_resume.load(path).trainer(provider="openvino", runtime=openvino_runtime)


@pytest.mark.slow
@pytest.mark.skipif("avx512_bf16" not in Path("/proc/cpuinfo").read_text(), reason="this CPU has no bfloat16")
def test_a_provider_that_rounds_is_refused(tmp_path, openvino_runtime):
    chain(tmp_path, width=16, layers=6, activation="Neg")
    options = [
        "--data",
        tmp_path / "data.npz",
        "--batch-size",
        BATCH,
        "--provider",
        "openvino",
        "--runtime",
        openvino_runtime,
    ]
    options += ["--provider-option", 'load_config={"CPU": {"INFERENCE_PRECISION_HINT": "bf16"}}']
    assert "does not compute this step as the CPU does" in refusal(
        "train", tmp_path / "run.onnx", *options, output=tmp_path / "next.onnx"
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--provider", "cuda"], "Install onnxruntime-gpu"),
        (["--provider", "coreml"], "there is no provider 'coreml'"),
        (["--provider", "webgpu", "--provider-library", "missing.so"], "cannot load missing.so"),
        (["--provider", "webgpu", "--runtime", "missing.so"], "cannot be loaded"),
        (["--provider", "webgpu", "--provider-option", "fast"], "a key and a value"),
        (["--provider-option", "device_id=1"], "takes no provider options"),
    ],
)
def test_a_missing_provider_is_an_error(tmp_path, options, cause):
    data = ["--data", tmp_path / "data.npz", "--batch-size", 4]
    assert cause in refusal("train", chain(tmp_path), *data, *options, output=tmp_path / "next.onnx")


def test_a_missing_driver_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setenv("VK_ICD_FILENAMES", str(tmp_path / "none.json"))
    data = ["--data", tmp_path / "data.npz", "--batch-size", 4]
    assert "adapter" in refusal("train", chain(tmp_path), *data, "--provider", "webgpu", output=tmp_path / "next.onnx")
