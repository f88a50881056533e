"""Every rule of every source, exported live, goes on in a hand-written model in every target."""

import numpy as np
import onnx_resume
import pytest
from scenarios import SCENARIOS, torch_setups
from scenarios.optimizers import RULES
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
    "no_momentum": [("scale_by_adam", {}), ("sgd", RATE | {"momentum": 0.0})],
    "no_transition": [
        (
            "adam",
            {"learning_rate": ["exponential_decay", {"init_value": 0.02, "transition_steps": 0, "decay_rate": 0.5}]},
        )
    ],
    "nesterov": [("sgd", RATE | {"momentum": 0.9, "nesterov": True})],
    "centered": [("rmsprop", {"learning_rate": 0.005, "momentum": 0.5, "centered": True, "eps": 1e-3})],
    "chain": [("clip_by_global_norm", {"max_norm": 0.3}), ("adamw", {"learning_rate": WARM_COSINE})],
}
TORCH = [*(name for name in torch_setups.OPTIMIZERS if "muon" not in name), "groups", "two_optimizers"]
SOURCES = [*KERAS, *(("torch", name) for name in TORCH), *(("optax", name) for name in OPTAX)]
CASES = sampled(
    [(source, name, target) for source, name in SOURCES for target in ("runtime", "torch", "keras", "optax")],
    covering=lambda case: [case[1].removeprefix("sgd_"), (case[0], case[2])],
    spreading=lambda case: (case[0], case[2]),
)


def leave(recorder, source, name, folder):
    """The folder that holds run.onnx, cold.onnx and data.npz, and the source's own losses on that data."""
    if source == "optax":
        reply = recorder.call("jax", "optax_loops.record", recipe=OPTAX[name], folder=folder)
        assert "refusal" not in reply
        return folder, reply["losses"]
    if source == "torch":
        run, cold, data, expected = leave_torch(torch_setups.SETUPS[name])
        run.save(folder / "run.onnx")
        cold.save(folder / "cold.onnx")
        np.savez(folder / "data.npz", **data)
        return folder, expected
    recording = recorder.record(source, name, live=True)
    return recording.folder, recording.expected["losses"]


def continued(recorder, target, path):
    run, data = onnx_resume.load(path), path.with_name("data.npz")
    if target == "runtime":
        return in_runtime(run, dict(np.load(data)))
    if target == "torch":
        return in_torch(run, run.to_torch(mlp()), dict(np.load(data)))
    framework = "keras3" if target == "keras" else "jax"
    return recorder.call(framework, f"{target}_loops.resume", path=path, data=data)["losses"]


@pytest.mark.parametrize(("source", "name", "target"), CASES)
def test_continues_the_curve(recorder, tmp_path, source, name, target):
    folder, expected = leave(recorder, source, name, tmp_path)
    assert len(expected) == 20
    warm, cold = (continued(recorder, target, folder / f"{kind}.onnx") for kind in ("run", "cold"))
    assert_only_warm_continues(warm, cold, expected)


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
