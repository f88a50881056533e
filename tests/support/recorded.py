"""Holds an export to a recording of the real library. tests/libraries/common.py says what one has."""

import json

import numpy as np
import onnx_resume

from support.command import TENSORS, initializers, refusal, run, train
from support.resuming import in_torch


def export_args(folder, case):
    graph = ["--graph", folder / "graph.onnx", "--loss", case.get("loss", "cross_entropy")]
    return folder / case["checkpoint"], *(graph if (folder / "graph.onnx").exists() else [])


def assert_resumes(folder, scratch):
    case, path = json.loads((folder / "case.json").read_text()), scratch / f"{folder.name}.onnx"
    source, args = export_args(folder, case), case.get("args", [])
    if "refused" in case:
        assert case["refused"] in refusal("export", *source, output=path)
        if not args:
            return
    asked = run("export", *source, *args, "-o", path, status=None, plain_loop=False).stderr
    assert not [option for option in case.get("shows", ()) if option in asked], asked

    data, expected = dict(np.load(folder / "data.npz")), dict(np.load(folder / "expected.npz"))
    wanted = expected.pop("losses")
    run("export", *source, *args, "-o", path)
    losses, _, trained = train(path, data, case["batch_size"])
    if case.get("is_random"):
        assert not np.allclose(losses, train(path, data, case["batch_size"], "--no-dropout")[0], rtol=1e-3)
        return
    np.testing.assert_allclose(losses, wanted, rtol=1e-4)
    resumed = onnx_resume.load(path)
    np.testing.assert_allclose(in_torch(resumed, resumed.to_torch(), data), wanted, rtol=1e-4)
    if any(group.get("scheduled_settings") for group in resumed.description["optimizers"][0]["groups"]):
        assert "to_torch()" in refusal("import", path, "--to", "torch", output=scratch / "back.pt")
    for name, value in expected.items():
        np.testing.assert_allclose(initializers(trained)[name], value, err_msg=name, **TENSORS)
    run("export", *source, *args, "--fresh-optimizer", "-o", path)
    assert np.allclose(train(path, data, case["batch_size"])[0], wanted, rtol=1e-4) == case.get("is_stateless", False)
