"""Checkpoints that other libraries have written, each held to that library's own next losses."""

import os
import shutil
import subprocess

import numpy as np
import pytest
import torch
from support.command import ROOT, inspect, measured, refusal, run, train
from support.recorded import assert_resumes

LIBRARIES = sorted(path.stem for path in (ROOT / "tests/libraries").glob("*_runs.py"))
KEPT = ROOT / "tests/data/libraries"


def assert_all_resume(folder, scratch):
    cases = sorted(folder.iterdir())
    assert len(cases) >= 5
    for case in cases:
        print("case:", case.name)
        assert_resumes(case, scratch)


@pytest.mark.slow
@pytest.mark.parametrize("library", LIBRARIES)
def test_library(library, tmp_path):
    command = [os.environ["ONNX_RESUME_LIBRARIES_PYTHON"], "-m", f"libraries.{library}", tmp_path / "cases"]
    settings = os.environ | {"PYTHONPATH": str(ROOT / "tests"), "OMP_NUM_THREADS": "1"}
    subprocess.run(command, env=settings, cwd=tmp_path, check=True, timeout=900)
    assert_all_resume(tmp_path / "cases", tmp_path)


@pytest.mark.parametrize("as_version_1", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_tensorflow_1(recorder, tmp_path, as_version_1):
    (tmp_path / "cases").mkdir()
    recorder.call("keras2", "tf1_graphs.record", folder=tmp_path / "cases", as_version_1=as_version_1)
    assert_all_resume(tmp_path / "cases", tmp_path)


def test_kept_recordings(tmp_path):
    """The default tests do without the libraries themselves."""
    assert_all_resume(KEPT, tmp_path)


@pytest.mark.parametrize(
    ("source", "damaged", "name"),
    [
        ("deepspeed-stage2/checkpoint", "global_step6/zero_pp_rank_2_mp_rank_00_optim_states.pt", "DeepSpeed ZeRO"),
        ("onnxruntime/artifacts", "step", "ONNX Runtime Training"),
        ("tensorflow-1.15/checkpoint", "model.ckpt-7.meta", "TensorFlow 1 Saver"),
    ],
)
def test_inspect_names_a_format_that_it_cannot_read(tmp_path, source, damaged, name):
    folder = shutil.copytree(KEPT / source, tmp_path / "copy")
    assert inspect(folder)["source"]["format"] == name
    (folder / damaged).write_bytes((folder / damaged).read_bytes()[:1000])
    printed = run("inspect", folder, status=None)
    assert name in printed.stdout + printed.stderr and damaged.split("/")[-1] in printed.stderr


def test_a_missing_rank_is_named(tmp_path):
    folder = shutil.copytree(KEPT / "deepspeed-stage3/checkpoint", tmp_path / "copy")
    (folder / "global_step6/zero_pp_rank_2_mp_rank_00_optim_states.pt").unlink()
    assert "zero_pp_rank_2" in refusal("export", folder, "--no-graph", output=tmp_path / "run.onnx")


def test_ranks_are_joined_in_bounded_memory(tmp_path):
    share, ranks = 12_000_000, 3
    torch.save(
        {"module": {"w": torch.empty(0)}, "param_shapes": [{"w": torch.Size([ranks, share])}], "global_steps": 1},
        tmp_path / "zero_pp_rank_0_mp_rank_00_model_states.pt",
    )
    for rank in range(ranks):
        part = torch.nn.Parameter(torch.full([share], float(rank)))
        part.grad, optimizer = torch.zeros(share), torch.optim.SGD([part], momentum=0.9)
        optimizer.step()
        state = {"partition_count": ranks, "fp32_flat_groups": [part], "optimizer_state_dict": optimizer.state_dict()}
        torch.save({"optimizer_state_dict": state}, tmp_path / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
    done, megabytes = measured(tmp_path, "export", tmp_path, "--no-graph", "--plain-loop", "-o", tmp_path / "run.onnx")
    assert done.returncode == 0 and megabytes < 4 * share * ranks / 1e6, done.stderr
    run("import", tmp_path / "run.onnx", "--to", "torch", "-o", tmp_path / "back.pt")
    assert torch.load(tmp_path / "back.pt", mmap=True)["model"]["w"].mean(1).tolist() == [0, 1, 2]


def test_a_saver_goes_on_in_keras_3(recorder, tmp_path):
    folder, path = KEPT / "tensorflow-1.15", tmp_path / "run.onnx"
    run("export", folder / "checkpoint", "-o", path)
    losses = recorder.call("keras3", "keras_loops.rebuild", path=path, data=folder / "data.npz")
    np.testing.assert_allclose(losses, np.load(folder / "expected.npz")["losses"], rtol=1e-4)


def test_a_saver_takes_its_graph_from_an_onnx_file(tmp_path):
    folder, path, graph = KEPT / "tensorflow-1.15", tmp_path / "run.onnx", tmp_path / "graph.onnx"
    run("export", folder / "checkpoint", "-o", path)
    run("import", path, "--to", "onnx", "-o", graph)
    run("export", folder / "checkpoint", "--graph", graph, "--loss", "cross_entropy", "-o", path)
    losses = train(path, dict(np.load(folder / "data.npz")), 6)[0]
    np.testing.assert_allclose(losses, np.load(folder / "expected.npz")["losses"], rtol=1e-4)
