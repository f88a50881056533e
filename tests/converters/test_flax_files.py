"""Flax's msgpack files and Orbax's folders."""

import pytest
from support.command import inspect, refusal, run
from support.resuming import assert_only_warm_continues


def assert_continues(curves):
    assert_only_warm_continues(curves["warm"], curves["cold"], curves["own"])


@pytest.fixture
def saved(recorder, tmp_path):
    return lambda kind: recorder.call("jax", "flax_files.save", kind=kind, path=tmp_path / "saved")


@pytest.mark.parametrize("kind", ["msgpack", "chunked", "parts"])
def test_the_command_reads_msgpack(recorder, saved, tmp_path, kind):
    run("export", saved(kind), "--optimizer", tmp_path / "optimizer.json", "-o", tmp_path / "run.onnx")
    assert_continues(curves := recorder.call("jax", "flax_files.resume", path=tmp_path / "run.onnx"))
    assert curves["step"] == 5


@pytest.mark.parametrize("kind", ["orbax", "manager", "step"])
def test_python_reads_orbax_and_the_command_says_so(recorder, saved, tmp_path, kind):
    path = saved(kind)
    assert_continues(recorder.call("jax", "flax_files.resume", path=path, optimizer=tmp_path / "optimizer.json"))
    assert "onnx_resume.export(folder" in refusal("export", path, output=tmp_path / "run.onnx")
    assert inspect(path)["source"]["format"] == "Orbax folder"


@pytest.mark.parametrize(
    ("kind", "name"), [("msgpack", "multi steps"), ("parts", "by hand"), ("manager", "injected"), ("orbax", "contrib")]
)
def test_the_transformation_itself_may_be_any(recorder, tmp_path, kind, name):
    assert_continues(
        recorder.call("jax", "flax_files.by_transformation", kind=kind, name=name, path=tmp_path / "saved")
    )


@pytest.mark.parametrize("optimizer", ["adam:learning_rate=0.02", None])
def test_nnx(recorder, tmp_path, optimizer):
    assert_continues(recorder.call("jax", "flax_files.of_nnx", path=tmp_path / "saved", optimizer=optimizer))


def test_an_optimizer_that_did_not_make_the_state_is_refused(recorder, saved, tmp_path):
    path, output = saved("msgpack"), tmp_path / "run.onnx"
    assert "--optimizer" in refusal("export", path, output=output)
    assert "trace" in refusal("export", path, "--optimizer", "sgd:learning_rate=0.1,momentum=0.9", output=output)
    assert inspect(path)["source"]["format"] == "Flax msgpack"
    case = {"kind": "msgpack", "name": "adamw", "given": "injected", "path": tmp_path / "other"}
    assert "the transformation that made the state" in recorder.call("jax", "flax_files.by_transformation", **case)
