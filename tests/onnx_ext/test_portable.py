"""`lower --portable` and `--shape`, on the real OpenVINO, tract and WebGPU provider."""

import dataclasses
import re
import warnings

import numpy as np
import onnx
import onnx_resume
import pytest
import torch
from scenarios import BATCH, SCENARIOS
from support.aten_cases import CASES, Case, halves, total_of
from support.command import CURVE, ROOT, batches, refusal, run
from support.live import Apply, Live
from support.node_cases import node_cases
from support.resuming import assert_only_warm_continues, in_runtime
from support.runtimes import steps_on
from support.sampling import sampled
from support.small_models import DROPPING, SCALED, SETUPS
from support.torch_runs import Setup, floats, rows

OTHERS = ["openvino", "tract", "webgpu"]
DOCUMENTED = set(
    re.search(r"operators:\s([^.]*)\.", (ROOT / "docs/runtimes.md").read_text())[1].replace(",", "").split()
)


def losses_on(runtime, path, data, size=BATCH):
    return [float(each["loss"]) for each in steps_on(runtime, path, batches(data, size))]


def operators_in(path):
    return {node.op_type for node in onnx.load(path).graph.node}


def shapes_of(batch):
    return {name: array.shape for name, array in batch.items() if array.ndim}


@pytest.mark.parametrize(
    ("name", "runtime"), sampled([(a, b) for a in SETUPS for b in OTHERS], lambda case: case[:1], lambda case: case[1])
)
@pytest.mark.parametrize("is_fixed", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_it_follows_pytorchs_curve(tmp_path, name, runtime, is_fixed):
    live = Live(SETUPS[name])
    shapes = shapes_of(rows(live.data, 0, 1))
    shapes = shapes if is_fixed else {"x": shapes["x"]} if name == "lstm" else None
    curves = []
    for fresh in (False, True):
        exported = live.export(fresh_optimizer=fresh, prove=False, clip_global_norm=live.loop.setup.clip or 0)
        exported.lower(tmp_path / "step.onnx", portable=True, shapes=shapes)
        curves.append(losses_on(runtime, tmp_path / "step.onnx", live.data))
    assert_only_warm_continues(*curves, live.loop.train(live.data))
    onnx.checker.check_model(tmp_path / "step.onnx", full_check=True)
    assert operators_in(tmp_path / "step.onnx") <= DOCUMENTED - ({"Shape"} if is_fixed else set())


@pytest.mark.slow
@pytest.mark.parametrize(
    "scenario",
    [
        "conv1d",
        "conv_groups",
        "depthwise",
        "transposed",
        "transposed_1d",
        "any_size",
        "borders",
        "interpolation",
        "norms",
        "einsum",
        "rnn",
        "masked_rnn",
        "activations",
        "attention",
        "masked_attention",
        "adam_embedding",
        "ftrl",
        "lion",
        "accumulate",
        "restarts",
        "dynamic_scale",
        "loss_binary",
        "loss_sparse_ignore",
    ],
)
def test_it_follows_keras_curve(record, tmp_path, scenario):
    recording = record(SCENARIOS[scenario].frameworks[0], scenario)
    run("lower", recording.export(tmp_path / "run.onnx"), "--portable", "-o", tmp_path / "step.onnx")
    assert operators_in(tmp_path / "step.onnx") <= DOCUMENTED
    for runtime in OTHERS:
        losses = losses_on(runtime, tmp_path / "step.onnx", recording.data)
        np.testing.assert_allclose(losses, recording.expected["losses"], err_msg=runtime, **CURVE)


@pytest.mark.parametrize("runtime", ["cpu", *OTHERS])
@pytest.mark.parametrize(("seed", "shapes"), [(0, None), (2**40 + 12345, {"x": (2, 50_000)})])
def test_dropout_has_the_masks_of_train(tmp_path, runtime, seed, shapes):
    model = torch.nn.Sequential(torch.nn.Linear(50_000, 1), Apply(torch.tanh))
    model.insert(0, torch.nn.Dropout(0.37))
    torch.nn.init.zeros_(model[1].weight)
    example = (torch.ones(2, 50_000), torch.ones(2, 1))
    options = {"loss": "mse", "example": example, "plain_loop": True, "prove": False}
    exported = onnx_resume.export(model, optimizer=torch.optim.SGD(model.parameters(), 1), **options)
    exported = exported.updated({"dropout/seed": seed, "step": 1_234_567})
    # Each element of the gradient then says which of the two rows has kept it.
    batch = {"x": np.float32([[1], [2]]).repeat(50_000, 1), "y": np.ones((2, 1), "float32")}
    trainer = exported.trainer(threads=1)
    trainer.step(batch)
    exported.lower(tmp_path / "step.onnx", portable=True, shapes=shapes)
    ours, theirs = trainer.to_run().state()["1.weight"], steps_on(runtime, tmp_path / "step.onnx", [batch])[0]
    assert len(np.unique(ours)) == 4
    np.testing.assert_allclose(theirs["next/1.weight"], ours, rtol=1e-4)


@pytest.mark.parametrize("runtime", ["cpu", *OTHERS])
@pytest.mark.parametrize(("size", "extents"), [(2, (6, 7)), (3, (9, 11)), ((2, 5), (4, 10))])
def test_pooling_in_tiles_gives_the_first_maximum_its_gradient(tmp_path, runtime, size, extents):
    class Pooling(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.randint(3, (2, *extents)).float())

        def forward(self, x):
            return torch.nn.functional.max_pool2d(self.weight * x, size).square().sum()

    torch.manual_seed(0)
    model, x = Pooling(), torch.randint(-2, 3, (3, 2, 1, 1)).float()
    optimizer = torch.optim.SGD(model.parameters(), 1)
    onnx_resume.export(model, optimizer=optimizer, example=x, plain_loop=True).lower(
        tmp_path / "step.onnx", portable=runtime != "cpu"
    )
    assert all(len(node.output) == 1 for node in onnx.load(tmp_path / "step.onnx").graph.node)
    model(x).backward()
    stepped = steps_on(runtime, tmp_path / "step.onnx", [{"x": x.numpy()}])[0]["next/weight"]
    np.testing.assert_array_equal(stepped, (model.weight - model.weight.grad).detach())


@pytest.mark.parametrize("runtime", ["cpu", *(pytest.param(each, marks=pytest.mark.slow) for each in OTHERS)])
def test_the_masks_agree_at_many_steps(tmp_path, runtime):
    """At about one step in thirty, the int64 hash wraps around."""
    live = Live(DROPPING)
    exported, curves = live.export(prove=False), []
    for form, on in [(False, "cpu"), (True, runtime)]:
        exported.lower(tmp_path / "step.onnx", portable=form)
        curves.append(
            losses_on(
                on,
                tmp_path / "step.onnx",
                {name: array.repeat(320, 0) for name, array in rows(live.data, 0, 2).items()},
                16,
            )
        )
    np.testing.assert_allclose(*curves, **CURVE)


@pytest.mark.parametrize(
    "runtime", ["tract", *(pytest.param(each, marks=pytest.mark.slow) for each in ("openvino", "webgpu"))]
)
@pytest.mark.parametrize(
    "scenario",
    [
        "dropout_mlp",
        *(pytest.param(each, marks=pytest.mark.slow) for each in ("noise_recurrent", "noise_gaussian_noise")),
    ],
)
def test_random_layers_follow_train(record, tmp_path, runtime, scenario):
    recording = record("keras3", scenario)
    exported = onnx_resume.load(recording.export(tmp_path / "run.onnx"))
    exported.lower(tmp_path / "step.onnx", portable=True)
    np.testing.assert_allclose(
        losses_on(runtime, tmp_path / "step.onnx", recording.data), in_runtime(exported, recording.data), **CURVE
    )


@pytest.mark.parametrize("runtime", OTHERS)
def test_a_bad_batch_leaves_the_state_as_it_was(tmp_path, runtime):
    live = Live(
        Setup(
            model=lambda: torch.nn.Linear(4, 3),
            criterion=torch.nn.functional.cross_entropy,
            targets=lambda out: out.argmax(1),
        )
    )
    exported, good = live.export(), rows(live.data, 0, 1)
    exported.lower(tmp_path / "step.onnx", portable=True)
    messages = {entry.key: entry.value for entry in onnx.load(tmp_path / "step.onnx").metadata_props}
    for batch, cause in [
        (good | {"y": good["y"] * 0 - 1}, "a class outside 0 to 2"),
        (good | {"x": good["x"] * np.nan}, "not finite"),
    ]:
        (results,) = steps_on(runtime, tmp_path / "step.onnx", [batch])
        assert cause in next(
            messages[name] for name in sorted(results, reverse=True) if name.startswith("check/") and not results[name]
        )
        assert all(
            np.array_equal(results[name], exported.state()[name[5:]]) for name in results if name.startswith("next/")
        )


@pytest.mark.parametrize("runtime", OTHERS)
def test_a_loss_scale_skips_the_steps_that_pytorch_skips(tmp_path, runtime):
    live = Live(dataclasses.replace(SCALED, model=lambda: torch.nn.Linear(4, 3)))
    live.data["x"][BATCH : 3 * BATCH, 0] = np.nan
    live.export(scaler=live.loop.scaler, prove=False).lower(tmp_path / "step.onnx", portable=True)
    outputs = steps_on(runtime, tmp_path / "step.onnx", batches(live.data, BATCH))
    np.testing.assert_allclose([each["loss"] for each in outputs], live.loop.train(live.data), **CURVE)
    assert outputs[-1]["next/loss_scale/scale"] == live.loop.scaler.get_scale()


def hashed(multiplier):
    model = torch.nn.Sequential(Apply(lambda ids: ids * multiplier % 7), torch.nn.Embedding(7, 2))
    options = {"loss": "mse", "example": (torch.arange(4), torch.ones(4, 2)), "plain_loop": True, "prove": False}
    return onnx_resume.export(model, optimizer=torch.optim.SGD(model.parameters(), 1), **options)


@pytest.mark.parametrize("runtime", OTHERS)
def test_integers_that_a_runtime_would_round_stop_the_step(tmp_path, runtime):
    exported = hashed(65536)
    exported.lower(tmp_path / "step.onnx", portable=True)
    for largest, is_small in [(255, True), (65536, False), (2**24 + 1, False)]:
        batch = {"x": np.int64([0, 1, 2, largest]), "y": np.ones((4, 2), "float32")}
        (results,) = steps_on(runtime, tmp_path / "step.onnx", [batch])
        assert results["check/small_integers"] == is_small
        assert np.array_equal(results["next/1.weight"], exported.state()["1.weight"]) != is_small
    with pytest.raises(onnx_resume.Error, match=r"integer of 2\^24 or more"):
        hashed(2654435761).lower(portable=True)


@pytest.mark.parametrize("runtime", OTHERS)
def test_a_schedule_may_name_counts_beyond_int32(tmp_path, runtime):
    live = Live(Setup(scheduler=lambda each: torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(each, 4, 2)))
    live.export(prove=False).lower(tmp_path / "step.onnx", portable=True)
    np.testing.assert_allclose(
        losses_on(runtime, tmp_path / "step.onnx", live.data), live.loop.train(live.data), **CURVE
    )


def test_the_command(tmp_path):
    path, step = tmp_path / "run.onnx", tmp_path / "step.onnx"
    live = Live(Setup(model=SETUPS["lstm"].model, inputs=floats(5, 4)))
    live.export(path, prove=False)
    loose = run("lower", path, "--portable", "-o", step)
    assert "also needs Scan" in loose.stderr and "With fixed shapes" in loose.stderr
    fixed = run("lower", path, "--portable", "--shape", "x=8x5x4", "-o", step)
    assert not fixed.stderr and fixed.stdout.splitlines()[1] == "operators: " + ", ".join(sorted(operators_in(step)))
    declared = {
        each.name: [dim.dim_value for dim in each.type.tensor_type.shape.dim] for each in onnx.load(step).graph.input
    }
    assert (declared["x"], declared["y"]) == ([8, 5, 4], [8, 3])
    run("lower", path, "--shape", "x=8x5x4", "-o", step)
    assert "Scan" in operators_in(step) and "Shape" not in operators_in(step)
    with pytest.warns(UserWarning, match="Scan"):
        assert onnx.load_from_string(onnx_resume.load(path).lower(portable=True).model).graph.node


@pytest.mark.parametrize(
    ("shapes", "cause"),
    [
        (["x=8x5"], "does not fit the input x"),
        (["x=8"], "one size for each axis"),
        (["z=8x4"], "neither an input nor an axis"),
        (["x=8x4", "y=9x3"], "both 8 and 9"),
        (["x=0x4"], "from 1 to"),
        (["x=8.5x4"], "as in input_ids=8x128"),
        (["8x4"], "as in input_ids=8x128"),
        (["x=8x4", "x=9x4"], "twice"),
    ],
)
def test_a_wrong_shape_is_refused(tmp_path, shapes, cause):
    Live(DROPPING).export(tmp_path / "run.onnx", prove=False)
    assert cause in refusal(
        "lower", tmp_path / "run.onnx", *(f"--shape={each}" for each in shapes), output=tmp_path / "step.onnx"
    )


def differences(exported, batch, path, runtimes):
    """From the plain step on the CPU. One that needs more than the portable operators is tried only there."""
    exported.lower(path)
    (expected,) = steps_on("cpu", path, [batch])
    if not all(np.isfinite(each).all() for each in expected.values()):
        return []
    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always")
        exported.lower(path, portable=True, shapes=shapes_of(batch))
    assert bool(notes) == (not operators_in(path) <= DOCUMENTED) or "indices" in str(notes[0].message)
    found = []
    for runtime in ["cpu"] if notes else runtimes:
        (results,) = steps_on(runtime, path, [batch])
        for name, value in expected.items():
            if not np.allclose(results[name], value, rtol=1e-3, atol=1e-5 + 1e-4 * np.abs(value).max(initial=0)):
                found.append(f"{name} on {runtime}")
    return found


# Each is in the manual's list of limits.
BEYOND = {("losses", 7): "tract", ("statistics", 3): "tract", ("logic", 3): "webgpu", ("arithmetic", 5): "webgpu"}


@pytest.mark.slow
@pytest.mark.parametrize(("family", "index"), [(family, at) for family in CASES for at in range(len(CASES[family]))])
def test_pytorchs_operators(tmp_path, family, index):
    module = Case(CASES[family][index])
    options = {
        "optimizer": torch.optim.SGD(module.parameters(), 1),
        "loss": total_of,
        "plain_loop": True,
        "prove": False,
    }
    exported = onnx_resume.export(module, example=[(halves(4),), (halves(7),)], **options)
    x = np.float32(halves(3).numpy() + np.random.default_rng(0).uniform(0.01, 0.2, halves(3).shape))
    runtimes = [each for each in ("cpu", *OTHERS) if each != BEYOND.get((family, index))]
    assert not differences(exported, {"x": x}, tmp_path / "step.onnx", runtimes)


@pytest.mark.slow
@pytest.mark.parametrize("runtime", ["cpu", "openvino", "tract"])
def test_onnxs_own_cases(tmp_path, runtime):
    operators = re.search(r"operators: (.*)\.", (ROOT / "docs/support.md").read_text())[1].split(", ")
    failures, tried, random = {}, 0, np.random.default_rng(0)
    # ONNX Runtime refuses the first, and the second divides rounding by 1e-9.
    for case in (each for each in node_cases(set(operators)) if not re.search("fmod_0|mvn_zero_variance", each.name)):
        onnx.save(case.model, tmp_path / "case.onnx")
        try:
            exported = onnx_resume.export(tmp_path / "case.onnx", optimizer="sgd:lr=1", loss="mse", train=["case_w"])
        except onnx_resume.Error:  # test_node_cases.py lists those.
            continue
        x = case.x * random.uniform(0.99, 0.999, case.x.shape) + (case.x == 0) * random.uniform(
            0.02, 0.03, case.x.shape
        )
        batch = {
            "x": np.asarray(x),
            exported.targets[0]: np.asarray(case.expected[0] + random.normal(size=case.expected[0].shape)),
        }
        tried += 1
        if found := differences(exported, batch, tmp_path / "step.onnx", [runtime]):
            failures[case.name] = found
    assert tried > 650 and not failures
