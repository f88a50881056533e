"""Input past a limit, or that reaches outside its folder, is refused in little memory. Damage never crashes."""

import json
import shutil
import struct
import zipfile

import h5py
import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
from scenarios import BATCH
from support.command import ROOT, initializers, inspect, measured, refusal, run, train
from support.recorded import export_args
from support.torch_runs import Setup, Stopped


def zipped(path, members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def zip_bomb(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("config.json", "{}")
        archive.writestr("model.weights.h5", bytes(10**6))
        archive.filelist[-1].file_size = 10**10


def pickled(body):
    return lambda path: zipped(path, {"archive/data.pkl": b"\x80\x02" + body + b"."})


def safetensors_header(header):
    return lambda path: path.write_bytes(struct.pack("<Q", len(header)) + header + bytes(4))


def one_tensor(shape, end):
    return safetensors_header(json.dumps({"w": {"dtype": "F32", "shape": shape, "data_offsets": [0, end]}}).encode())


def keras_config(text):
    return lambda path: zipped(path, {"config.json": text}, zipfile.ZIP_DEFLATED)


def in_hdf5(fill):
    def write(path):
        with h5py.File(path, "w") as file:
            fill(file)

    return write


def doubling_groups(file):
    for _ in range(40):
        inner = file.create_group("a")
        file["b"] = inner
        file = inner


def damaged_string(old, new):
    def write(path):
        in_hdf5(lambda file: file.attrs.create("model_config", "{" * 21))(path)
        assert path.read_bytes().count(old) == 1
        path.write_bytes(path.read_bytes().replace(old, new))

    return write


def meta_graph(content):
    def write(path):
        for file in (ROOT / "tests/data/libraries/tensorflow-1.15/checkpoint").iterdir():
            shutil.copy(file, path.with_suffix(file.suffix))
        path.with_suffix(".meta").write_bytes(content)

    return write


PAST_A_LIMIT = {
    "zip bomb": (zip_bomb, "1 GiB plus 100 times"),
    "zip members": (lambda path: zipped(path, dict.fromkeys(map(str, range(200_001)), "")), "200000 members"),
    "pickle nesting": (pickled(b"]" + b"\x85" * 3_000_000), "1200000 objects"),
    "pickle marks": (pickled(b"(" * 20_000_000), "1200000 objects"),
    "pickle memo": (pickled(b"]\x94" * 3_000_000), "1200000 objects"),
    "pickle length": (pickled(b"\x8e" + struct.pack("<Q", 2**62)), "cut short"),
    "pickle copies": (
        pickled(b"c_codecs\nencode\nq\0X\0\0\x10\0" + bytes(2**20) + b"\x85q\1" + b"h\0h\1R" * 10_000),
        "damaged",
    ),
    "pickle repeats": (
        lambda path: torch.save([{"weight": torch.ones(2)}, {"param_groups": [{"params": [0] * 9999}] * 9999}], path),
        "repeats its parts",
    ),
    "expanded tensor": (lambda path: torch.save({"weight": torch.zeros(1).expand(10**6, 10**6)}, path), "1 GiB plus"),
    "axes": (one_tensor([1] * 33, 4), "33 axes"),
    "elements": (one_tensor([2**40, 2**40], 4), "impossible"),
    "offset": (one_tensor([2**30], 2**32), "cut short"),
    "header size": (lambda path: path.write_bytes(struct.pack("<Q", 10**7) + b"{}"), "cut short"),
    "header nesting": (safetensors_header(b'{"a":' * 10**6), "200 deep"),
    "header entries": (safetensors_header(b"{" + b'"a":1,' * 10**6), "200000 keys"),
    "config nesting": (keras_config("[" * 10**6), "200 deep"),
    "config values": (keras_config("[" + "0," * 10**7), "4000000 values"),
    "config keys": (keras_config(json.dumps(dict.fromkeys(range(10**5)))), "10000 keys"),
    "hdf5 nesting": (in_hdf5(lambda file: file.create_group("a/" * 70)), "64 deep"),
    "hdf5 doubling": (in_hdf5(doubling_groups), "two places"),
    "hdf5 size": (in_hdf5(lambda file: file.create_dataset("w", (10**6, 10**6), "f4", chunks=(9, 9))), "1 GiB plus"),
    "hdf5 string length": (damaged_string(struct.pack("<IQ", 21, 2048), struct.pack("<IQ", 2**31, 2048)), "damaged"),
    "hdf5 heap object": (damaged_string(struct.pack("<Q", 21) + b"{", struct.pack("<Q", 277) + b"{"), "damaged"),
    "hdf5 holes": (
        in_hdf5(lambda file: file.create_dataset("w", (99,), "f4", chunks=(9,)).__setitem__(0, 1)),
        "damaged",
    ),
    "msgpack nesting": (lambda path: path.write_bytes(b"\x81\xa1a" * 10**6), "64 deep"),
    "msgpack entries": (
        lambda path: path.write_bytes(b"\x81\xa1a\xdd\xff\xff\xff\xff" + bytes(10**6)),
        "200000 entries",
    ),
    "meta graph entries": (meta_graph(b"\x12\x80\x80\x80\x08" + b"\x0a\x00" * 2**23), "4000000 entries"),
    "onnx nodes": (
        lambda path: path.write_bytes(b"\x08\x08\x3a\x80\x80\x80\x08" + b"\x0a\x00" * 2**23),
        "2000000 nodes",
    ),
}


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_past_a_limit(tmp_path, name):
    write, cause = PAST_A_LIMIT[name]
    write(tmp_path / "file")
    done, megabytes = measured(tmp_path, "export", tmp_path / "file", "--no-graph", "-o", tmp_path / "run.onnx")
    assert done.returncode == 1 and cause in done.stderr and megabytes < 256


def test_memory_does_not_follow_the_size_of_a_transposed_tensor(tmp_path):
    weight = torch.nn.Parameter(torch.arange(9000 * 8000, dtype=torch.int32).view(torch.float32).view(9000, 8000).t())
    torch.save({"model": {"weight": weight}, "optimizer": torch.optim.SGD([weight]).state_dict()}, tmp_path / "a.pt")
    for arguments in [
        ("export", tmp_path / "a.pt", "--no-graph", "--plain-loop", "-o", tmp_path / "run.onnx"),
        ("import", tmp_path / "run.onnx", "--to", "torch", "-o", tmp_path / "b.pt"),
    ]:
        done, megabytes = measured(tmp_path, *arguments)
        assert done.returncode == 0 and megabytes < 200 < 4 * weight.numel() / 1e6
    assert torch.load(tmp_path / "b.pt", mmap=True)["model"]["weight"].equal(weight)


def test_a_large_keras_file_zipped_again_gives_the_same_run_and_goes_back(record, tmp_path):
    recording = record("keras3", "large")
    with zipfile.ZipFile(recording.checkpoint) as source:
        members = {name: source.read(name) for name in source.namelist()}
    with zipfile.ZipFile(tmp_path / "again.keras", "w", zipfile.ZIP_DEFLATED, compresslevel=0) as target:
        for name, member in members.items():
            target.writestr(name, member)
    clean = initializers(recording.export(tmp_path / "clean.onnx"))
    run("import", tmp_path / "clean.onnx", "--to", "keras", "-o", tmp_path / "back.keras")
    for name in ("again", "back"):
        done, megabytes = measured(tmp_path, "export", tmp_path / f"{name}.keras", "-o", tmp_path / "run.onnx")
        assert done.returncode == 0 and megabytes < len(members["model.weights.h5"]) / 1e6
        np.testing.assert_equal(initializers(tmp_path / "run.onnx"), clean)


@pytest.fixture
def sharded(tmp_path):
    """A checkpoint folder whose index names its one shard."""
    stopped, folder = Stopped(Setup(), tmp_path), tmp_path / "models--mine/snapshots/0a1b"
    folder.mkdir(parents=True)
    safetensors.torch.save_model(stopped.loop.model, folder / "shard.safetensors")
    torch.save(stopped.loop.optimizer.state_dict(), folder / "optimizer.pt")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"0.weight": "shard.safetensors"}}))
    onnx.save(
        onnx.load(stopped.graph), folder / "graph.onnx", save_as_external_data=True, location="d", size_threshold=0
    )
    stopped.checkpoint, stopped.graph = folder, folder / "graph.onnx"
    return stopped


def test_a_hugging_face_cache_opens(sharded):
    plain, blobs = sharded.export(name="plain.onnx"), sharded.checkpoint.parents[1] / "blobs"
    blobs.mkdir()
    for number, file in enumerate(sorted(sharded.checkpoint.iterdir())):
        file.rename(blobs / f"{number:040x}")
        file.symlink_to(f"../../blobs/{number:040x}")
    assert sharded.export().read_bytes() == plain.read_bytes()


@pytest.mark.parametrize("name", ["shard.safetensors", "d"])
def test_a_link_does_not_lead_out_of_the_folder(sharded, tmp_path, name):
    (sharded.checkpoint / name).symlink_to((sharded.checkpoint / name).rename(tmp_path / "private"))
    assert "outside its own folder" in refusal(*sharded.arguments(), output=tmp_path / "run.onnx")


def test_a_name_does_not_lead_out_of_the_folder(sharded, tmp_path):
    outside = (sharded.checkpoint / "shard.safetensors").rename(tmp_path / "private")
    (sharded.checkpoint / "up").symlink_to(tmp_path)
    for name in (str(outside), "../../../private", "sub/../../../../private", "up/private"):
        (sharded.checkpoint / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": name}}))
        assert "outside its own folder" in refusal(*sharded.arguments(), output=tmp_path / "run.onnx")


def test_hdf5_data_in_other_files_is_not_read(tmp_path):
    (tmp_path / "private").write_bytes(bytes(8))
    layout = h5py.VirtualLayout((2,), "f4")
    layout[:] = h5py.VirtualSource("other.h5", "w", (2,))
    for fill in (
        lambda file: file.create_dataset("w", (2,), "f4", external=[(str(tmp_path / "private"), 0, 8)]),
        lambda file: file.create_virtual_dataset("w", layout),
    ):
        in_hdf5(fill)(tmp_path / "model.h5")
        assert "in another file" in refusal("export", tmp_path / "model.h5", output=tmp_path / "run.onnx")


def test_names_stay_text_everywhere(tmp_path):
    name = 'w\x1b]0;x\x07\u009b\r\n",=1+1'
    model = torch.nn.Sequential()
    model.add_module(name, torch.nn.Linear(4, 3))
    (tmp_path / "模型 v2").mkdir()
    stopped = Stopped(Setup(model=lambda: model), tmp_path / "模型 v2")
    path = stopped.export(name="Läuft 1.ONNX")
    assert inspect(path)["parameters"][0]["name"] == f"{name}.weight"
    printed = [
        run("inspect", path).stdout,
        run("inspect", path, "--json").stdout,
        refusal(*stopped.arguments("--freeze", name), output=tmp_path / "none.onnx"),
        train(path, stopped.data, BATCH)[2].with_suffix(".csv").read_text(),
    ]
    assert all(text.replace("\n", "").isprintable() for text in printed) and "=1+1" not in printed[-1]


def save_shards(loop, path):
    from torch.distributed import checkpoint

    checkpoint.save({"model": loop.model.state_dict(), "optimizer": loop.optimizer.state_dict()}, checkpoint_id=path)


TORCH_SAVES = {
    "zip": None,
    "old": lambda loop, path: torch.save(loop.state(), path, _use_new_zipfile_serialization=False),
    "shards": save_shards,
}
RECORDINGS = {folder.name: folder for folder in sorted((ROOT / "tests/data/libraries").iterdir())}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("kind", [*TORCH_SAVES, *RECORDINGS, "msgpack", "folder", "savedmodel", "h5", "run"])
def test_damage_never_crashes(recorder, record, tmp_path, kind):
    source, options = tmp_path / "checkpoint.pt", ()
    if kind in TORCH_SAVES:
        options = Stopped(Setup(), tmp_path, TORCH_SAVES[kind]).arguments()[2:]
    elif kind in RECORDINGS:
        folder = shutil.copytree(RECORDINGS[kind], tmp_path / "case")
        case = json.loads((folder / "case.json").read_text())
        source, *options = *export_args(folder, case), *case.get("args", [])
    elif kind == "msgpack":
        recorder.call("jax", "flax_files.save", kind="chunked", path=source)
        options = ("--optimizer", tmp_path / "optimizer.json")
    elif kind == "run":
        record("keras3", "dropout_mlp").export(source)
    else:
        whole = record("legacy" if kind == "savedmodel" else "keras3", f"format_{kind}").checkpoint
        (shutil.copytree if whole.is_dir() else shutil.copy)(whole, source)
    files = [file for file in sorted(source.rglob("*")) if file.is_file()] or [source]
    random, statuses = np.random.default_rng(0), set()
    for trial in range(60):
        whole = (file := files[trial % len(files)]).read_bytes()
        at = random.integers(len(whole))
        file.write_bytes(whole[:at] + (bytes([whole[at] ^ 1 << trial % 8]) + whole[at + 1 :] if trial % 5 else b""))
        command = "lower" if kind == "run" else "export"
        statuses.add(run(command, source, *options, "-o", tmp_path / "out.onnx", status=None).returncode)
        file.write_bytes(whole)
    assert {1} <= statuses <= {0, 1}


def test_a_checkpoint_may_hold_its_samplers_order_and_its_files_names(tmp_path):
    def save(loop, path):
        order = torch.randperm(1_300_000).tolist()
        torch.save(loop.state() | {"sampler": order, "samples": [(f"{i}.jpg", i) for i in order[:700_000]]}, path)

    plain = initializers(Stopped(Setup(), tmp_path).export())
    np.testing.assert_equal(initializers(Stopped(Setup(), tmp_path, save).export()), plain)
