"""The JavaScript package as `npm pack` makes it, on the real onnxruntime-node and onnxruntime-web."""

import csv
import json
import os
import shutil
import subprocess

import numpy as np
import onnx_resume
import pytest
import safetensors.numpy
from scenarios import BATCH
from support.command import CURVE, ROOT, run
from support.live import Live
from support.plain_runs import chain
from support.resuming import assert_only_warm_continues
from support.small_models import DROPPING, SCALED, SETUPS
from support.torch_runs import CLASSIFY, Setup, rows

pytestmark = pytest.mark.xdist_group("npm")
RUNTIMES = ["onnxruntime-node", "onnxruntime-web"]
FORMS = [[], ["--portable"]]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("js")
    source = shutil.copytree(
        ROOT / "plugin/js", folder / "source", ignore=shutil.ignore_patterns("node_modules", "dist")
    )
    install = ["npm", "install", "--silent", "--ignore-scripts"]
    subprocess.run(install, cwd=source, check=True)
    packed = subprocess.check_output(["npm", "pack", "--silent"], cwd=source, text=True).split()[-1]
    (user := folder / "user").mkdir()
    (user / "package.json").write_text('{"type": "module"}')
    subprocess.run([*install, source / packed, *(f"{each}@1.31.1" for each in RUNTIMES)], cwd=user, check=True)
    shutil.copy(ROOT / "tests/js/drive.mjs", user)
    return user


@pytest.fixture
def drive(project, tmp_path):
    def call(*calls, runtime=RUNTIMES[0]):
        command = ["node", project / "drive.mjs", runtime, "step.onnx", json.dumps(calls)]
        done = subprocess.run(
            command, cwd=tmp_path, capture_output=True, text=True, env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
        )
        assert done.returncode == 0, done.stderr[-2000:]
        return json.loads(done.stdout)

    return call


def lowered(live, folder, *options, **export):
    live.export(folder / "run.onnx", prove=False, **export)
    run("lower", folder / "run.onnx", *options, "-o", folder / "step.onnx")
    safetensors.numpy.save_file(live.data, folder / "data")


def in_order(**options):
    return ["train", "data", {"batchSize": BATCH, "shuffle": False, **options}]


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_it_follows_pytorchs_curve_and_evaluates(drive, tmp_path, runtime):
    live = Live(SETUPS["cnn"])
    lowered(live, tmp_path, fresh_optimizer=True)
    (cold,) = drive(in_order(), runtime=runtime)
    lowered(live, tmp_path, "--eval")
    warm, metrics, _ = drive(in_order(), ["evaluate", "data", {"batchSize": 5}], ["save", "state"], runtime=runtime)
    assert_only_warm_continues(warm, cold, live.loop.train(live.data))
    run("update", tmp_path / "run.onnx", "--state", tmp_path / "state", "-o", tmp_path / "next.onnx")
    assert metrics == pytest.approx(onnx_resume.load(tmp_path / "next.onnx").trainer().evaluate(live.data), rel=1e-5)


@pytest.mark.parametrize("form", FORMS)
def test_a_shuffled_epoch_passes_between_train_and_javascript(drive, tmp_path, form):
    live = Live(DROPPING)
    live.data["y"] = live.data["y"].astype("float64")
    lowered(live, tmp_path)

    def train(path, steps, *more):
        options = ["--data", tmp_path / "data", "--batch-size", 11, "--steps", steps, "--log", tmp_path / "log.csv"]
        (tmp_path / "log.csv").unlink(missing_ok=True)
        run("train", tmp_path / path, *options, *more, "-o", tmp_path / "next.onnx")
        return [float(row["loss"]) for row in csv.DictReader((tmp_path / "log.csv").read_text().splitlines())]

    expected, first = train("run.onnx", 22, "--seed", 2**33 + 5), train("run.onnx", 2, "--seed", 2**33 + 5)
    run("lower", tmp_path / "next.onnx", *form, "-o", tmp_path / "step.onnx")
    second, _ = drive(["train", "data", {"batchSize": 11, "steps": 9}], ["save", "state"])
    _, third, _ = drive(["restore", "state"], ["train", "data", {"batchSize": 11, "steps": 6}], ["save", "state"])
    run("update", tmp_path / "next.onnx", "--state", tmp_path / "state", "-o", tmp_path / "next.onnx")
    np.testing.assert_allclose(first + second + third + train("next.onnx", 5), expected, **CURVE)


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_external_data(drive, tmp_path, runtime):
    path = chain(tmp_path, frozen=17_000_000)
    onnx_resume.load(path).updated({"table": np.eye(1, 17_000_000, 16_999_999, "float32")[0] * 1e7}).save(path)
    data = dict(np.load(tmp_path / "data.npz"))
    run("lower", path, "-o", tmp_path / "step.onnx")
    safetensors.numpy.save_file(data, tmp_path / "data")
    (external,) = tmp_path.glob("step.onnx.*.data")
    (losses,) = drive(in_order(batchSize=40, steps=3), runtime=runtime)
    trainer = onnx_resume.load(path).trainer()
    np.testing.assert_allclose(losses, [trainer.step(data) for _ in range(3)], **CURVE)
    external.unlink()
    assert f"cannot read {external.name}" in drive(["count"], runtime=runtime)[0]


@pytest.mark.parametrize("form", FORMS)
def test_a_bad_batch_changes_nothing(drive, tmp_path, form):
    lowered(Live(Setup(**CLASSIFY)), tmp_path, *form)
    x = {"data": [0.5] * 8, "dims": [2, 4]}
    bad = {
        "holds 2.7, but the step needs int64": {"x": x, "y": [0, 2.7]},
        "holds a class outside 0 to 2": {"x": x, "y": [0, -1]},
        "has 3 rows, but 'x' has 2": {"x": x, "y": [0, 1, 2]},
        "there is no array 'y'": {"x": x},
        "has the shape [4, 2]": {"x": x | {"dims": [4, 2]}, "y": [0] * 4},
        "has 8 values": {"x": x | {"dims": [3, 4]}, "y": [0] * 3},
        "not only numbers": {"x": x, "y": ["0", "1"]},
        "does not read the array 'sample_weight'": {"x": x, "y": [0, 1], "sample_weight": [1, 2]},
        "NaN and infinity": {"x": x | {"data": [1e39, -1e39] * 4}, "y": [0, 1]},
    }
    _, *messages, _, losses = drive(
        ["save", "before"],
        *(["step", each] for each in bad.values()),
        ["save", "after"],
        ["together", {"x": x, "y": [0, 1]}],
    )
    assert [message for cause, message in zip(bad, messages, strict=True) if cause not in message] == []
    assert (tmp_path / "before").read_bytes() == (tmp_path / "after").read_bytes()
    trainer = onnx_resume.load(tmp_path / "run.onnx").trainer()
    np.testing.assert_allclose(
        losses, [trainer.step({"x": np.full((2, 4), 0.5), "y": [0, 1]}) for _ in range(2)], **CURVE
    )


@pytest.mark.parametrize("form", FORMS)
def test_a_loss_scale_skips_and_in_the_end_gives_up(drive, tmp_path, form):
    live = Live(SCALED)
    live.data["x"][BATCH : 3 * BATCH, 0] = np.nan
    lowered(live, tmp_path, *form, scaler=live.loop.scaler)
    safetensors.numpy.save_file(rows(live.data, 1, 3), tmp_path / "bad")
    only_bad = [["train", "bad", {"batchSize": BATCH, "steps": steps}] for steps in (2, 100)]
    losses, _, *messages, _ = drive(in_order(), ["save", "before"], *only_bad, ["save", "after"])
    np.testing.assert_allclose(np.array(losses, "float64"), live.loop.train(live.data), **CURVE)
    assert all("lowering the loss scale does not help" in message for message in messages)
    assert (tmp_path / "before").read_bytes() == (tmp_path / "after").read_bytes()


def test_the_steps_own_check_stops_it(drive, tmp_path):
    import torch

    live = Live(Setup(scheduler=lambda each: torch.optim.lr_scheduler.MultiplicativeLR(each, lambda count: 0.9)))
    lowered(live, tmp_path, schedule_steps=2)
    message, count = drive(in_order(), ["count"])
    assert (
        f"step {live.loop.steps + 4} was not taken" in message
        and "schedule" in message
        and count == live.loop.steps + 3
    )


def test_wrong_files_and_options(drive, tmp_path):
    assert "cannot read step.state.safetensors" in drive(["count"])[0]
    live = Live(Setup())
    lowered(live, tmp_path, "--shape", f"x={BATCH}x4")
    state = (tmp_path / "step.state.safetensors").read_bytes()
    (tmp_path / "cut").write_bytes(state[:-4])
    wrong = {
        "Lower the run with --eval": ["evaluate", "data"],
        "not a whole safetensors file": ["restore", "cut"],
        "Give a state of this run": ["restore", "data"],
        f"exactly {BATCH}": in_order(batchSize=3),
        "steps is -1": in_order(steps=-1),
    }
    *messages, stopped = drive(*wrong.values(), ["abort", "data", {"batchSize": BATCH, "epochs": 9}])
    assert [message for cause, message in zip(wrong, messages, strict=True) if cause not in message] == []
    assert stopped == live.loop.steps // 3 * 3 + 3
    shutil.copy(tmp_path / "run.onnx", tmp_path / "step.onnx")
    assert "is not a whole lowered step" in drive(["count"])[0]


def test_the_manuals_example_runs_and_is_typed(project, tmp_path):
    lowered(Live(Setup(**CLASSIFY)), tmp_path, "--eval")
    for name in ("data", "held_out"):
        shutil.copy(tmp_path / "data", tmp_path / f"{name}.safetensors")
    example = (ROOT / "docs/javascript.md").read_text().split("```js\n")[1].split("```")[0]
    (project / "example.js").write_text(example)
    done = subprocess.run(
        ["node", project / "example.js"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"},
    )
    assert "accuracy" in done.stdout and (tmp_path / "state.safetensors").exists(), done.stderr

    typed = "".join(line for line in example.splitlines(keepends=True) if "writeFile" not in line)
    web = 'import * as web from "onnxruntime-web";\nawait Trainer.open(web, "step.onnx");\n'
    (project / "example.ts").write_text(typed + web + "// @ts-expect-error\ntrainer.train({}, {});\n")
    options = ["--noEmit", "--strict", "--skipLibCheck", "--module", "nodenext", "--target", "es2022"]
    done = subprocess.run(
        [project.parent / "source/node_modules/.bin/tsc", *options, "example.ts"],
        cwd=project,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout
