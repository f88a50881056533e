"""Saves with wait=False."""

import subprocess
import sys
import threading

import numpy as np
import onnx_resume
import pytest
import torch
from onnx_resume import _native
from support.plain_runs import chain, step_of


@pytest.fixture
def gate(monkeypatch):
    """Holds back the writing until it is set."""
    opened, call = threading.Event(), _native.call

    def held_back(function, *arguments):
        assert not function.startswith("run_save") or opened.wait(60)
        call(function, *arguments)

    monkeypatch.setattr(_native, "call", held_back)
    yield opened
    opened.set()


def test_the_file_has_the_state_at_the_call(tmp_path, monkeypatch, gate):
    module = torch.nn.Linear(3000, 3000)
    optimizer = torch.optim.SGD(module.parameters(), 0.1, momentum=0.9)
    module(torch.ones(3000)).sum().backward()
    optimizer.step()
    expected = module.weight.detach().numpy().copy()
    monkeypatch.chdir(tmp_path)
    onnx_resume.export(module, "run.onnx", optimizer=optimizer, graph=False, step=1, wait=False)
    optimizer.step()
    monkeypatch.chdir(tmp_path.parent)
    assert not (tmp_path / "run.onnx").exists()
    gate.set()
    state = onnx_resume.load(tmp_path / "run.onnx").state()
    assert np.array_equal(state["weight"], expected)
    assert not np.array_equal(module.weight.detach(), expected)


def test_saves_land_in_order(tmp_path):
    path = chain(tmp_path)
    trainer, data = onnx_resume.load(path).trainer(), dict(np.load(tmp_path / "data.npz"))
    for _ in range(20):
        trainer.step(data)
        trainer.to_run().save(path, wait=False)
    assert step_of(path) == 20


@pytest.mark.parametrize("by", ["wait_for_saves", "load", "save", "export"])
def test_an_error_is_raised_once(tmp_path, by):
    path = chain(tmp_path)
    run = onnx_resume.load(path)
    later = {
        "wait_for_saves": onnx_resume.wait_for_saves,
        "load": lambda: onnx_resume.load(path),
        "save": lambda: run.save(path, wait=False),
        "export": lambda: onnx_resume.export(tmp_path / "model.onnx", optimizer="adam", loss="mse"),
    }[by]
    run.save(tmp_path / "absent/run.onnx", wait=False)
    with pytest.raises(onnx_resume.ResourceError, match="absent"):
        later()
    later()
    onnx_resume.wait_for_saves()


@pytest.mark.parametrize("output", ["next.onnx", "absent/next.onnx"])
def test_the_exit_waits_and_tells_of_an_error(tmp_path, output):
    chain(tmp_path)
    script = f"import onnx_resume; onnx_resume.load('run.onnx').save({output!r}, wait=False)"
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    has_failed = output.startswith("absent")
    assert (done.returncode, "cannot write" in done.stderr) == (has_failed, has_failed)
    assert (tmp_path / output).exists() != has_failed


@pytest.mark.parametrize("batches", [1, 200])
def test_a_callback_raises_the_error_of_its_save(tmp_path, batches):
    import lightning
    import onnx_resume.lightning

    class Job(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)

        def training_step(self, batch):
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    saving = onnx_resume.lightning.SaveRun(tmp_path / "absent/run.onnx", every=1, graph=False)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", callbacks=[saving], **quiet)
    with pytest.raises(onnx_resume.ResourceError, match="absent"):
        trainer.fit(Job(), torch.utils.data.DataLoader(torch.ones(batches, 2)))
    assert trainer.global_step <= 2
