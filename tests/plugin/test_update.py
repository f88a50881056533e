"""`update`: the state from someone's own loop goes back into a run."""

import numpy as np
import onnx_resume
import pytest
import safetensors.numpy
from scenarios import BATCH
from support.command import CURVE, initializers, lowered_loop, refusal, run, train
from support.torch_runs import rows


@pytest.fixture
def stepped(record, tmp_path):
    """The run, and its state after four steps of the lowered model."""
    recording = record("keras3", "adam")
    path = recording.export(tmp_path / "run.onnx")
    return path, lowered_loop(path, rows(recording.data, 0, 4), BATCH)[1]


def test_the_curve_goes_on(record, stepped, tmp_path):
    (path, state), recording = stepped, record("keras3", "adam")
    safetensors.numpy.save_file(state, tmp_path / "state.safetensors")
    assert (
        "at step 11" in run("update", path, "--state", tmp_path / "state.safetensors", "-o", tmp_path / "a.onnx").stdout
    )
    weights_alone = onnx_resume.load(path).updated(
        {name: state[name] for name in state if name.endswith(("kernel", "bias"))}
    )
    weights_alone.save(tmp_path / "cold.onnx")
    warm, cold = (train(tmp_path / name, rows(recording.data, 4), BATCH)[0] for name in ("a.onnx", "cold.onnx"))
    np.testing.assert_allclose(warm, recording.expected["losses"][4:], **CURVE)
    assert not np.allclose(cold, warm, **CURVE)


def test_every_way_to_save_the_state_gives_the_same_run(stepped, tmp_path):
    path, state = stepped
    outputs = {f"next/{name}": value for name, value in state.items()} | {"loss": np.array(1, "float32")}
    safetensors.numpy.save_file(outputs, tmp_path / "outputs.NPZ")
    np.savez(tmp_path / "plain.npz", **state)
    np.savez(tmp_path / "all.npz", **initializers(path) | state)
    odd = {name: np.array(value, value.dtype.newbyteorder(">"), order="F") for name, value in state.items()}
    np.savez_compressed(tmp_path / "odd.npz", **odd)
    written = set()
    for name in ("outputs.NPZ", "plain.npz", "all.npz", "odd.npz"):
        run("update", path, "--state", tmp_path / name, "-o", tmp_path / "next.onnx")
        written.add((tmp_path / "next.onnx").read_bytes())
    assert len(written) == 1
    np.testing.assert_equal(initializers(tmp_path / "next.onnx"), initializers(path) | state)


def test_the_state_that_lower_wrote_changes_nothing(stepped, tmp_path):
    before = (path := stepped[0]).read_bytes()
    run("update", path, "--state", tmp_path / "step.state.safetensors", "-o", path)
    assert path.read_bytes() == before


FAULTS = {
    "lacks 'a/kernel/m'": lambda state: {name: value for name, value in state.items() if name != "a/kernel/m"},
    "no tensor 'x'": lambda state: state | {"x": np.ones(2)},
    "given as float32[3, 4]": lambda state: state | {"c/kernel": state["c/kernel"].T},
    "given as float64[4]": lambda state: state | {"a/bias": state["a/bias"].astype("float64")},
    "given as int32[]": lambda state: state | {"step": np.int32(11)},
    "given as int64[1]": lambda state: state | {"step": np.array([11])},
    "'a/bias/v' holds NaN": lambda state: state | {"a/bias/v": state["a/bias/v"] * np.float32("nan")},
    "both 'step' and 'next/step'": lambda state: state | {"next/step": state["step"]},
    "counter 'step' is -1": lambda state: state | {"step": np.int64(-1)},
    "no step changes it": lambda state: state | {"optimizer/learning_rate": np.float32(5)},
    "not numeric": lambda state: state | {"step": np.array({}, object)},
}


def test_a_wrong_state_is_refused(stepped, tmp_path):
    path, state = stepped
    for cause, spoil in FAULTS.items():
        np.savez(tmp_path / "state.npz", **spoil(state))
        assert cause in refusal("update", path, "--state", tmp_path / "state.npz", output=tmp_path / "next.onnx")
    assert "neither safetensors" in refusal("update", path, "--state", path, output=tmp_path / "next.onnx")
    assert "not a run" in refusal("update", tmp_path / "step.onnx", "--state", path, output=tmp_path / "next.onnx")
    assert "would replace" in refusal("update", path, "--state", tmp_path / "state.npz", output=tmp_path / "state.npz")
