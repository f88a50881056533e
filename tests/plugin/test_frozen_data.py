"""Saves in one folder share a file of frozen weights."""

import shutil

import onnx_resume
import pytest
from support.command import initializers, run
from support.plain_runs import chain, training

LARGE = 17_000_000


@pytest.fixture
def path(tmp_path):
    return chain(tmp_path, frozen=LARGE)


def shared(path):
    return sorted(path.parent.glob("frozen.*.data"))


def with_another_table(path):
    loaded = onnx_resume.load(path)
    return loaded.updated({"table": loaded.state()["table"] + 1})


def test_later_saves_write_only_what_trains(path):
    (data,) = shared(path)
    before = data.stat()
    for step, output in enumerate(["run.onnx", "next.onnx"], 1):
        said = run(*training(path, "--steps", 3, "--save-every", 1, output=path.with_name(output))).stdout
        assert data.name in said and f"at step {3 * step}" in run("check", path.with_name(output)).stdout
    onnx_resume.load(path).save(path.with_name("copy.onnx"))
    assert list(path.parent.glob("*.data")) == [data] and path.stat().st_size < 50_000
    assert (data.stat().st_ino, data.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)
    assert initializers(path.with_name("copy.onnx"))["table"][-1] == 1


def test_the_file_stays_while_any_run_names_it(path):
    (first,), other = shared(path), with_another_table(path)
    renamed = shutil.copy(path, path.with_name("kept.bak"))
    other.save(path)
    assert len(shared(path)) == 2
    run("check", renamed)
    other.save(renamed)
    assert len(shared(path)) == 1 and not first.exists()


def test_the_file_of_a_run_that_was_moved_away_stays(path):
    (first,), other = shared(path), with_another_table(path)
    path.unlink()
    other.save(path)
    assert first.exists()


def test_a_damaged_file_is_written_again(path):
    held, (data,) = onnx_resume.load(path).updated({}), shared(path)
    with data.open("r+b") as file:
        file.seek(LARGE)
        file.write(b"\xff" * 4)
    assert "table" in run("check", path, status=1).stderr
    held.save(path.with_name("next.onnx"))
    for each in (path, path.with_name("next.onnx")):
        run("check", each)


def test_a_private_run_does_not_share_with_a_public_one(path):
    private = path.with_name("private.onnx")
    private.touch(0o600)
    path.chmod(0o644)
    onnx_resume.load(path).save(path)
    onnx_resume.load(path).save(private)
    assert sorted(each.stat().st_mode & 0o777 for each in shared(path)) == [0o600, 0o644]


def test_the_files_that_train_names_are_the_whole_run(path):
    (bucket := path.with_name("bucket")).mkdir()
    said = run(*training(path, "--steps", 1, output=path.with_name("next.onnx"))).stdout
    model, data = said.split("wrote ")[1].split(" at step")[0].split(" and ")
    copy = shutil.copy(model, bucket)
    assert "Keep the data file in the model's folder" in run("check", copy, status=1).stderr
    shutil.copy(data, bucket)
    run("check", copy)
