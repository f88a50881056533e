"""`merge`: a weighted average of weights and slots, with the counters of the run that is furthest along."""

import numpy as np
import onnx_resume
import pytest
import torch
from scenarios import BATCH
from support.command import initializers, refusal, run, train
from support.torch_runs import Setup, Stopped, rows


def branches(path, data, *spans):
    return [
        train(path, rows(data, *span), BATCH, "--seed", i, output=path.with_name(f"branch_{i}.onnx"))[2]
        for i, span in enumerate(spans)
    ]


@pytest.mark.parametrize(
    ("scenario", "with_the_counters"),
    [
        ("dropout_mlp", ()),
        ("batch_norm", ()),
        ("nadam", "/momentum_product"),
        ("dynamic_scale", "/scale"),
        ("accumulate", ("/gradient_sum", "/momentum_product")),
    ],
)
def test_floats_are_averaged_and_counters_follow_the_furthest(record, tmp_path, scenario, with_the_counters):
    recording = record("keras3", scenario)
    paths = branches(recording.export(tmp_path / "run.onnx"), recording.data, (0, 2), (2, 8), (8, 9))
    assert "at step 13" in run("merge", *paths, "--weights", "1,2.5,4", "-o", tmp_path / "merged.onnx").stdout
    run("check", tmp_path / "merged.onnx")
    parts, merged = list(map(initializers, paths)), initializers(tmp_path / "merged.onnx")
    assert not with_the_counters or any(name.endswith(with_the_counters) for name in merged)
    for name, value in merged.items():
        if value.dtype.kind != "f" or name.endswith(with_the_counters):
            np.testing.assert_array_equal(value, parts[1][name], name)
        else:
            mean = np.average([np.float64(part[name]) for part in parts], 0, [1, 2.5, 4])
            np.testing.assert_allclose(value, mean, rtol=1e-7, err_msg=name)
    np.testing.assert_equal(onnx_resume.merge(list(map(onnx_resume.load, paths)), [1, 2.5, 4]).state(), merged)


def test_two_steps_of_sgd_merge_into_one_on_all_their_rows(tmp_path):
    stopped = Stopped(Setup(optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.1, 0.9)), tmp_path)
    start, data = onnx_resume.load(stopped.export()), rows(stopped.data, 0, 2)
    trainers = [start.trainer(), start.trainer()]
    for trainer, part in zip(trainers, (slice(3), slice(3, None)), strict=True):
        trainer.step({name: array[part] for name, array in data.items()})
    stopped.loop.step(data)
    torch.save(stopped.loop.state(), tmp_path / "whole.pt")
    for weights, status in (([3, 9], 0), (None, 1)):
        onnx_resume.merge([trainer.to_run() for trainer in trainers], weights).save(tmp_path / "merged.onnx")
        run("diff", tmp_path / "merged.onnx", tmp_path / "whole.pt", "--tolerance", 1e-5, status=status)


def test_one_run_merges_to_itself(record, tmp_path):
    recording = record("keras3", "adam")
    first, second = branches(recording.export(tmp_path / "run.onnx"), recording.data, (0, 2), (2, 8))
    for arguments in ([first], [first] * 3, [first, second, "--weights", "7,0"]):
        run("merge", *arguments, "-o", tmp_path / "merged.onnx")
        assert (tmp_path / "merged.onnx").read_bytes() == first.read_bytes()


def test_what_cannot_be_merged_is_refused(record, tmp_path):
    recording = record("keras3", "adam")
    path, start = recording.export(tmp_path / "run.onnx"), onnx_resume.load(tmp_path / "run.onnx")
    start.updated({"optimizer/learning_rate": 0.5}).save(tmp_path / "faster.onnx")
    start.updated({"a/bias": np.full(4, np.nan)}).save(tmp_path / "diverged.onnx")
    for cause, arguments in {
        "model, loss or optimizer": [recording.export(tmp_path / "mae.onnx", "--loss", "mae")],
        "'optimizer/learning_rate', which no step changes": [tmp_path / "faster.onnx"],
        "diverged.onnx has NaN": [tmp_path / "diverged.onnx"],
        "not a run file": [recording.checkpoint],
        "2 runs and 3 weights": [path, "--weights", "1,2,3"],
        "nothing to merge": [path, "--weights", "0,0"],
    }.items():
        assert cause in refusal("merge", path, *arguments, output=tmp_path / "merged.onnx")
    for weight in ("-1", "nan"):
        assert f"'{weight}' is not" in run("merge", path, path, "--weights", f"1,{weight}", "-o", path, status=2).stderr
        with pytest.raises(onnx_resume.Error, match=f"is {weight}"):
            onnx_resume.merge([onnx_resume.load(path)] * 2, [1, float(weight)])
    with pytest.raises(onnx_resume.Error, match="nothing to merge"):
        onnx_resume.merge([])
