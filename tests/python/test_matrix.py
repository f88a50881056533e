"""Every rule of every source, exported live, goes on in a hand-written model in every target."""

import numpy as np
import onnx_resume
import pytest
from scenarios import SCENARIOS, torch_setups
from scenarios.optimizers import RULES
from support.command import CURVE
from support.resuming import assert_only_warm_continues, in_runtime, in_torch, leave_torch
from support.sampling import sampled
from support.torch_runs import mlp, rows

CHAINS = ("ema_overwrite", "accumulate", "multi", "multi_addons", "moving_average", "sgd_weight_decay")
KERAS = [
    (source, name)
    for source in ("keras3", "legacy")
    for name in (*RULES, *CHAINS)
    if source in SCENARIOS[name].frameworks
]
RATE = {"learning_rate": 0.02}
WARM_COSINE = [
    "warmup_cosine_decay_schedule",
    {"init_value": 0.0, "peak_value": 0.05, "warmup_steps": 10, "decay_steps": 25},
]
OPTAX = {
    **{name: [(name, RATE)] for name in ("adam", "nadam", "amsgrad", "adamax", "radam", "adagrad", "rmsprop", "lion")},
    **{name: [(name, RATE | {"weight_decay": 0.2})] for name in ("adamw", "nadamw", "adamaxw", "lamb")},
    "adadelta": [("adadelta", {"learning_rate": 1.0, "eps": 1e-3})],
    "adafactor": [("adafactor", {"learning_rate": 0.3, "min_dim_size_to_factor": 3, "weight_decay_rate": 0.02})],
    "adafactor_unfactored": [("adafactor", RATE | {"multiply_by_parameter_scale": False, "clipping_threshold": None})],
    "nesterov": [("sgd", RATE | {"momentum": 0.9, "nesterov": True})],
    "centered": [("rmsprop", {"learning_rate": 0.005, "momentum": 0.5, "centered": True, "eps": 1e-3})],
    "chain": [("clip_by_global_norm", {"max_norm": 0.3}), ("adamw", {"learning_rate": WARM_COSINE})],
}
TORCH = [*(name for name in torch_setups.OPTIMIZERS if "muon" not in name), "groups", "two_optimizers"]
CASES = sampled(
    [*KERAS, *(("torch", name) for name in TORCH), *(("optax", name) for name in OPTAX)],
    covering=lambda case: [case[1].removeprefix("sgd_")],
    spreading=lambda case: case[0],
)


def cases_from(*sources):
    return pytest.mark.parametrize(("source", "name"), [case for case in CASES if case.values[0] in sources])


def continued(recorder, path):
    """The losses in each target."""
    run, data = onnx_resume.load(path), path.with_name("data.npz")
    return {
        "runtime": in_runtime(run, dict(np.load(data))),
        "torch": in_torch(run, run.to_torch(mlp()), dict(np.load(data))),
        "keras": recorder.call("keras3", "keras_loops.resume", path=path, data=data)["losses"],
        "optax": recorder.call("jax", "optax_loops.resume", path=path, data=data)["losses"],
    }


def assert_continues_everywhere(recorder, folder, expected):
    assert len(expected) == 20
    warm, cold = continued(recorder, folder / "run.onnx"), continued(recorder, folder / "cold.onnx")
    assert {
        target: np.abs(np.divide(losses, expected) - 1).max()
        for target, losses in warm.items()
        if not np.allclose(losses, expected, **CURVE)
    } == {}
    assert [target for target, losses in cold.items() if np.allclose(losses, expected, **CURVE)] == []


@cases_from("keras3", "legacy")
def test_from_keras(recorder, source, name):
    recording = recorder.record(source, name, live=True)
    assert_continues_everywhere(recorder, recording.folder, recording.expected["losses"])


@cases_from("torch")
def test_from_torch(recorder, tmp_path, source, name):
    run, cold, data, expected = leave_torch(torch_setups.SETUPS[name])
    run.save(tmp_path / "run.onnx")
    cold.save(tmp_path / "cold.onnx")
    np.savez(tmp_path / "data.npz", **data)
    assert_continues_everywhere(recorder, tmp_path, expected)


@cases_from("optax")
def test_from_optax(recorder, tmp_path, source, name):
    reply = recorder.call("jax", "optax_loops.record", recipe=OPTAX[name], folder=tmp_path)
    assert "refusal" not in reply
    assert_continues_everywhere(recorder, tmp_path, reply["losses"])


def test_a_wrong_optax_recipe_is_refused(recorder, tmp_path):
    claimed = [("adam", RATE | {"b1": 0.8})]
    reply = recorder.call("jax", "optax_loops.record", recipe=OPTAX["adam"], claimed=claimed, folder=tmp_path)
    assert "does not describe" in reply["refusal"]


@pytest.mark.parametrize("name", ["adam", "nesterov", "nadam", "lookahead"])
def test_relay(recorder, tmp_path, name):
    recording = recorder.record("legacy", name, live=True)
    data, path = recording.folder / "data.npz", tmp_path / "relay.onnx"

    def relay(run):
        trainer = run.trainer()
        losses = in_runtime(run, rows(recording.data, 0, 4), trainer)
        resumed = trainer.to_run().to_torch(mlp())
        losses += in_torch(run, resumed, rows(recording.data, 4, 8))
        onnx_resume.export(resumed.model, path, optimizer=resumed.optimizer)
        for framework, loop, first in (("jax", "optax_loops", 8), ("keras3", "keras_loops", 12)):
            losses += recorder.call(
                framework, f"{loop}.resume", path=path, data=data, first=first, last=first + 4, output=path
            )["losses"]
        assert onnx_resume.load(path).step == run.step + 16
        return losses + in_runtime(onnx_resume.load(path), rows(recording.data, 16))

    warm, cold = (relay(onnx_resume.load(recording.folder / f"{kind}.onnx")) for kind in ("run", "cold"))
    assert_only_warm_continues(warm, cold, recording.expected["losses"])
