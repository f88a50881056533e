"""The versions of the run file, and its checksums."""

import json
import shutil

import numpy as np
import onnx
import onnx_resume
import pytest
import torch
from scenarios import BATCH
from support.command import CURVE, ROOT, inspect, refusal, run, train
from support.torch_runs import Loop, Setup, Stopped

DATA = ROOT / "tests/data"
CASE = DATA / "recorded/legacy-lossscale-v1-piecewise"


def manifest_of(path):
    return json.loads(next(each.value for each in onnx.load(path).metadata_props if each.key == "onnx_resume.manifest"))


def edited(path, edit, output=None):
    model = onnx.load(path)
    edit(model)
    onnx.save(model, output or path)
    return output or path


def in_manifest(edit):
    def apply(model):
        (entry,) = (each for each in model.metadata_props if each.key == "onnx_resume.manifest")
        manifest = json.loads(entry.value)
        edit(manifest)
        entry.value = json.dumps(manifest)

    return apply


def replacing(old, new, nodes):
    def apply(model):
        found = [node for node in nodes(model) if node.op_type == old]
        assert found
        for node in found:
            node.op_type = new

    return apply


def forward_nodes(model):
    return model.graph.node


def function_nodes(model):
    return [node for function in model.functions for node in function.node]


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    stopped = Stopped(Setup(), tmp_path_factory.mktemp("stopped"))
    stopped.export()
    return stopped


@pytest.fixture
def path(stopped, tmp_path):
    return shutil.copy(stopped.folder / "run.onnx", tmp_path / "run.onnx")


@pytest.mark.parametrize("version", [1, 2])
def test_a_run_of_each_format_goes_on_and_is_saved_in_the_newest(tmp_path, version):
    old = DATA / f"format_{version}.onnx"
    assert manifest_of(old)["format_version"] == version
    losses, _, new = train(old, dict(np.load(CASE / "data.npz")), 8, output=tmp_path / "next.onnx")
    np.testing.assert_allclose(losses, np.load(CASE / "expected.npz")["losses"], rtol=1e-4)
    assert manifest_of(new)["format_version"] == 2 and "part_checksums" in manifest_of(new)
    assert inspect(new)["source"] == inspect(old)["source"]
    run("check", new)


def test_the_pytorch_layout_of_format_1_imports_unless_its_settings_were_edited(tmp_path):
    old, checkpoint = DATA / "format_1_torch.onnx", tmp_path / "back.pt"
    onnx_resume.load(old).save(tmp_path / "migrated.onnx")
    for each in (old, tmp_path / "migrated.onnx"):
        run("import", each, "--to", "torch", "-o", checkpoint)
        assert len(torch.load(checkpoint)["scheduler"]["_schedulers"]) == 2
    checkpoint.unlink()

    def maximize(manifest):
        manifest["optimizers"][0]["groups"][0]["maximize"] = True

    other = edited(old, in_manifest(maximize), tmp_path / "other.onnx")
    assert "were edited" in refusal("import", other, "--to", "torch", output=checkpoint)


def test_a_later_format_is_refused(path):
    edited(path, in_manifest(lambda manifest: manifest.update(format_version=3)))
    assert "Upgrade onnx-resume" in run("check", path, status=1).stderr


def test_no_flipped_bit_changes_the_run_unnoticed(path, stopped):
    batch = {name: array[:BATCH] for name, array in stopped.data.items()}

    def behavior(content):
        loaded = onnx_resume.Run.from_bytes(content)
        trainer = loaded.trainer(threads=1)
        return [trainer.step(batch) for _ in range(3)], loaded.description

    content, random, refused = path.read_bytes(), np.random.default_rng(0), 0
    expected = behavior(content)
    key = content.index(b"onnx_resume.manifest")
    for at in random.choice(len(content), 600, replace=False):
        if key - 2 <= at < key + 20:
            continue  # It would then be a file without a manifest.
        try:
            found = behavior(content[:at] + bytes([content[at] ^ 1 << random.integers(8)]) + content[at + 1 :])
        except onnx_resume.Error as error:
            assert not isinstance(error, onnx_resume.InternalError), (at, error)
            refused += 1
        else:
            assert found == expected, at
    assert refused > 400


def test_what_other_tools_do_to_a_file_without_changing_it_needs_no_reseal(path):
    def annotate(model):
        model.CopyFrom(onnx.shape_inference.infer_shapes(model))
        model.doc_string = "Trained on Tuesday"
        model.metadata_props.add(key="owner", value="vision")
        model.graph.node[0].name = "first"
        entry = model.metadata_props[0]
        entry.value = json.dumps(json.loads(entry.value), sort_keys=True, indent=2)

    run("check", edited(path, annotate))
    onnx.save(onnx.load(path), path, save_as_external_data=True, size_threshold=0, convert_attribute=True)
    assert "nothing has changed" in run("check", path, "--reseal").stdout


def test_an_edited_model_trains_and_imports_once_it_is_resealed(path, stopped):
    edited(path, replacing("Tanh", "Sigmoid", forward_nodes))
    assert "wrong for the model" in run("check", path, status=1).stderr
    run("check", path, "--reseal")

    reference = Loop(stopped.setup).load(stopped.checkpoint)
    reference.model[1] = reference.model[3] = torch.nn.Sigmoid()
    np.testing.assert_allclose(train(path, stopped.data, BATCH)[0], reference.train(stopped.data), **CURVE)
    run("import", path, "--to", "torch", "-o", path.with_suffix(".pt"))


def test_keras_does_not_get_the_config_of_a_model_that_was_edited(record, tmp_path):
    path = record("keras3", "adam").export(tmp_path / "run.onnx")
    run("check", edited(path, replacing("Add", "Sub", forward_nodes)), "--reseal")
    assert "no Keras model config" in refusal("import", path, "--to", "keras", output=tmp_path / "back.keras")


def test_an_edited_update_trains_but_enters_no_framework(path, stopped):
    losses = train(path, stopped.data, BATCH)[0]
    edited(path, replacing("Sqrt", "Abs", function_nodes))
    assert "wrong for the update" in run("check", path, status=1).stderr
    run("check", path, "--reseal")
    other, _, later = train(path, stopped.data, BATCH)
    assert not np.allclose(other, losses, **CURVE)
    assert "edited the nodes" in refusal("import", later, "--to", "torch", output=path.with_suffix(".pt"))
    with pytest.raises(onnx_resume.UnsupportedError, match="edited the nodes"):
        onnx_resume.load(later).to_torch()


@pytest.mark.parametrize("nodes", [slice(None), slice(1, 2)])
def test_an_edited_attribute_is_a_setting_only_if_the_whole_group_has_it(record, tmp_path, nodes):
    def lower_momentum(model):
        for node in [node for node in model.training_info[0].algorithm.node if node.op_type == "Adam"][nodes]:
            next(each for each in node.attribute if each.name == "alpha").f = 0.5

    path = edited(record("keras3", "adam").export(tmp_path / "run.onnx"), lower_momentum)
    run("check", path, "--reseal")
    if nodes == slice(None):
        run("import", path, "--to", "keras", "-o", tmp_path / "back.keras")
        assert inspect(tmp_path / "back.keras")["optimizers"][0]["groups"][0]["rule"]["beta1"] == 0.5
    else:
        assert "edited the nodes" in refusal("import", path, "--to", "keras", output=tmp_path / "back.keras")


def test_an_edited_manifest_is_reported(path):
    edited(path, in_manifest(lambda manifest: manifest["assumptions"].append("None.")))
    assert "wrong for the manifest" in run("check", path, status=1).stderr
    run("check", path, "--reseal")
    run("import", path, "--to", "torch", "-o", path.with_suffix(".pt"))
