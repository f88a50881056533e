"""What a user types or saves by hand is read rightly, or refused."""

import json
import zipfile

import h5py
import numpy as np
import onnx_resume
import pytest
from support.command import initializers, inspect, run
from support.plain_runs import chain, logged, training


@pytest.fixture
def export(tmp_path):
    """Starts a run with that optimizer, and gives its first group or else the refusal."""
    chain(tmp_path)

    def with_optimizer(optimizer, *options):
        if not isinstance(optimizer, str):
            (path := tmp_path / "optimizer.json").write_text(json.dumps(optimizer))
            optimizer = path
        arguments = (tmp_path / "model.onnx", "--loss", "mse", "--optimizer", optimizer, *options)
        done = run("export", *arguments, "-o", tmp_path / "new.onnx", status=None)
        return done.stderr if done.returncode else inspect(tmp_path / "new.onnx")["optimizers"][0]["groups"][0]

    return with_optimizer


def test_numbers_on_the_command_line(export, tmp_path):
    for text, steps in {"000100": 100, "010": 10, "1e1": 10, "+3": 3}.items():
        run(*training(tmp_path / "run.onnx", "--steps", text, output=tmp_path / "next.onnx"))
        assert len(logged(tmp_path / "run.onnx")) == steps
    for text in ("1,000", "1.000", "0x10", "1_0", "2.5", "-1", "true", "1e30"):
        assert "not a whole number" in run(*training(tmp_path / "run.onnx", f"--steps={text}"), status=2).stderr
    for text in ("0,5", "1'0", "0x1p-1", "nan", "inf", "-0.5", "1 0"):
        assert f"'{text}' is not" in export("sgd", f"--clip-global-norm={text}")


def test_each_spelling_of_an_optimizer_is_the_same(export):
    expected = export("adamw:lr=0.0001,betas=[0.9,0.95]")
    assert expected["rule"]["beta2"] == 0.95
    settings = {"lr": 1e-4, "betas": [0.9, 0.95]}
    for spelling in (
        "adamw:lr=1e-4,betas=(.9,.95)",
        "adamw: lr = +1.E-4, betas = ( 0.9, 0.95, )",
        {"name": "adamw", **settings},
        {"name": "AdamW", "lr": 1e-4, "kwargs": {"betas": [0.9, 0.95]}},
        {"dialect": "torch", "chain": [{"name": "torch.optim.AdamW", **settings}]},
    ):
        assert export(spelling) == expected, spelling
    config = {"name": "SGD", "learning_rate": 0.05, "momentum": 0.9}
    assert export(config) == export({"class_name": "SGD", "config": config}) != export({"class_name": "SGD"})


def test_settings_that_make_no_sense_are_refused(export):
    for cause, optimizer in {
        "learning rate is -0.1": "sgd:lr=-0.1",
        "learning rate is -1": {"class_name": "Adam", "config": {"learning_rate": -1}},
        "weight decay is -0.1": "adamw:weight_decay=-0.1",
        "beta2 is 95": "adam:betas=(0.9,95)",
        "'betas' takes 2 numbers": "adam:betas=(0,9,0,95)",
        "'5' in 'sgd:lr=0,5'": "sgd:lr=0,5",
        "'Config' is not valid": {"class_name": "Adam", "Config": {"learning_rate": 0.1}},
        "'lr' is not valid": {"dialect": "torch", "chain": [{"name": "torch.optim.SGD"}], "lr": 0.1},
        "'args'": {"name": "sgd", "args": [0.1]},
    }.items():
        assert cause in export(optimizer), cause


def test_a_loss_takes_the_settings_that_pytorch_takes(tmp_path):
    chain(tmp_path)
    for loss in ("cross_entropy:label_smoothing=10", "huber:delta=-1", "smooth_l1:beta=-1"):
        with pytest.raises(onnx_resume.InvalidError, match="but must be"):
            onnx_resume.export(tmp_path / "model.onnx", optimizer="sgd", loss=loss)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_another_encoding_is_named(export, tmp_path, encoding):
    (tmp_path / "text.json").write_bytes('["größe"]'.encode(encoding))
    assert "UTF-8" in export("sgd", "--param-names", tmp_path / "text.json")
    assert "UTF-8" in export(str(tmp_path / "text.json"))


def test_control_characters_are_spelled_out(tmp_path):
    name = "a\x1b[2J\u009b\u202e.onnx"
    with pytest.raises(onnx_resume.Error) as refusal:
        onnx_resume.load(tmp_path / name)
    said = [
        run("check", "a", name, status=2),
        run("check", name, status=1),
        run("convert", "sgd", "--to", name, status=2),
    ]
    for text in (str(refusal.value), *(done.stderr for done in said)):
        assert r"a\x1b[2J\x9b\u202e.onnx" in text


NPY_HEADERS = {
    "{'shape': (40, 4), 'descr': '<f4', 'fortran_order': True}": "F",
    '{"descr":"float32","fortran_order":True ,"shape":(40L,4L,),}': "F",
    "{u'descr': '<' 'f4', # 'fortran_order': True,\n 'fortran_order': False, 'shape': (0x28, 4)}": "C",
    "{'descr': 'f4', 'fortran_order': True, 'fortran_order': False, 'shape': (4_0, 4)}": "C",
}


@pytest.mark.filterwarnings("ignore:Reading `.npy` or `.npz` file required")
@pytest.mark.parametrize("header", NPY_HEADERS)
def test_an_npy_header_is_any_literal(tmp_path, header):
    path, data = chain(tmp_path), np.load(tmp_path / "data.npz")
    with zipfile.ZipFile(tmp_path / "other.npz", "w") as archive:
        for name, array in data.items():
            start = b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header.encode()
            archive.writestr(f"{name}.npy", start + array.tobytes(NPY_HEADERS[header]))
    np.testing.assert_equal(dict(np.load(tmp_path / "other.npz")), dict(data))
    for name in ("data", "other"):
        run(*training(path, data=f"{name}.npz", output=tmp_path / f"{name}.onnx"))
    assert (tmp_path / "data.onnx").read_bytes() == (tmp_path / "other.onnx").read_bytes()


@pytest.mark.parametrize("size", [512, 8192])
def test_an_hdf5_file_with_a_user_block(record, tmp_path, size):
    recording = record("legacy", "rmsprop")
    with h5py.File(recording.checkpoint) as plain, h5py.File(tmp_path / "block.h5", "w", userblock_size=size) as block:
        block.attrs.update(plain.attrs)
        for name in plain:
            plain.copy(name, block)
    run("export", tmp_path / "block.h5", *recording.args, "-o", tmp_path / "block.onnx")
    np.testing.assert_equal(initializers(tmp_path / "block.onnx"), initializers(recording.export(tmp_path / "a.onnx")))
