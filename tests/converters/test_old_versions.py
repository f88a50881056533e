"""Files from versions that the test environments do not have, with the losses that those versions went on to."""

import json

import numpy as np
import pytest
from support.command import ROOT, refusal, run, train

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
