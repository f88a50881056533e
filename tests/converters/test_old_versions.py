"""Files from versions that the test environments do not have, with the losses that those versions went on to."""

import json

import numpy as np
import pytest
from support.command import ROOT, inspect, refusal, run, train

FOLDERS = sorted((ROOT / "tests/data/recorded").iterdir())


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_recorded_run(folder, tmp_path):
    case = json.loads((folder / "case.json").read_text())
    checkpoint, path = folder / case["checkpoint"], tmp_path / "run.onnx"
    if "refuse" in case["tags"]:
        assert case["must_mention"] in refusal("export", checkpoint, output=path)
        return
    data, expected = dict(np.load(folder / "data.npz")), np.load(folder / "expected.npz")["losses"]
    run("export", checkpoint, *case.get("args", []), "-o", path)
    np.testing.assert_allclose(train(path, data, case["batch_size"])[0], expected, rtol=1e-4)
    run("export", checkpoint, *case.get("args", []), "--fresh-optimizer", "-o", path)
    assert not np.allclose(train(path, data, case["batch_size"])[0], expected, rtol=1e-4)


def test_a_run_with_batch_checks_goes_back_to_keras(tmp_path):
    """It has a check for a NaN before its pooling, which the model that is built to confirm the file needs too."""
    run("export", ROOT / "tests/data/recorded/keras1-sgd-nesterov-decay/checkpoint.h5", "-o", tmp_path / "run.onnx")
    assert inspect(tmp_path / "run.onnx")["checks"]
    run("import", tmp_path / "run.onnx", "--to", "keras", "-o", tmp_path / "back.keras")
    run("export", tmp_path / "back.keras", "-o", tmp_path / "again.onnx")
    assert inspect(tmp_path / "again.onnx")["step"] == 7
