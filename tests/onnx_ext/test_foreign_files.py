"""Files that other programs wrote or changed."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from scenarios import BATCH
from support.command import ROOT, initializers, inspect, lowered_loop, refusal, run, train

HEADER = '<ir_version: 7, opset_import: ["": {}, "ai.onnx.preview.training": 1]>'


@pytest.mark.parametrize("time", [0, 1, 5])
@pytest.mark.parametrize(
    ("node", "slots"),
    [
        ("Adam <alpha = 0.8, beta = 0.9, epsilon = 0.01, norm_coefficient = 0.1, norm_coefficient_post = 0.05>", 2),
        ("Adagrad <decay_factor = 0.2, epsilon = 0.01, norm_coefficient = 0.1>", 1),
        ('Momentum <alpha = 0.8, beta = 0.6, mode = "standard", norm_coefficient = 0.1>', 1),
        ('Momentum <alpha = 0.8, beta = 1.0, mode = "nesterov", norm_coefficient = 0.1>', 1),
    ],
)
def test_bare_optimizers_are_lowered_in_place(tmp_path, node, slots, time):
    inputs, outputs = (
        [f"{prefix}{i}" for i in range(2 * count)] for prefix, count in (("in", 2 + slots), ("out", 1 + slots))
    )

    def declared(names):
        return ", ".join(f"float[{2 + i % 2}] {name}" for i, name in enumerate(names))

    model = onnx.parser.parse_model(
        f"{HEADER.format(12)} g (float R, int64 T, {declared(inputs)}) => ({declared(outputs)})"
        f"{{ {', '.join(outputs)} = ai.onnx.preview.training.{node} (R, T, {', '.join(inputs)}) }}"
    )
    onnx.save(model, tmp_path / "bare.onnx")
    run("lower", tmp_path / "bare.onnx", "-o", tmp_path / "lowered.onnx")
    random = np.random.default_rng(0)
    feed = {name: random.uniform(0.1, 1, 2 + i % 2).astype("float32") for i, name in enumerate(inputs)}
    feed |= {"R": np.array(0.1, "float32"), "T": np.array(time)}
    ours = onnxruntime.InferenceSession(tmp_path / "lowered.onnx").run(outputs, feed)
    np.testing.assert_allclose(
        np.concatenate(ours), np.concatenate(ReferenceEvaluator(model).run(outputs, feed)), rtol=1e-5
    )
    assert onnx.load(tmp_path / "lowered.onnx").graph.input == model.graph.input


def test_gradient_at_another_point_and_of_an_intermediate(tmp_path):
    text = """g (float a, float b, float other) => (float at_other, float by_square) {
        square = Mul (a, a)
        y = Mul (square, b)
        at_other = ai.onnx.preview.training.Gradient <xs = ["a"], zs = ["b"], y = "y"> (other, b)
        by_square = ai.onnx.preview.training.Gradient <xs = ["square"], zs = ["b"], y = "y"> (square, b) }"""
    onnx.save(onnx.parser.parse_model(HEADER.format(12) + text), tmp_path / "bare.onnx")
    run("lower", tmp_path / "bare.onnx", "-o", tmp_path / "lowered.onnx")
    feed = {name: np.array(value, "float32") for name, value in {"a": 2, "b": 3, "other": 5}.items()}
    assert onnxruntime.InferenceSession(tmp_path / "lowered.onnx").run(None, feed) == [30, 3]


def hand_built(opset=13):
    """Least squares under Momentum, with no manifest."""
    model = onnx.parser.parse_model(
        HEADER.format(opset)
        + "g (float[N, 2] features) => (float[N, 1] out) <float[2, 1] W = {1, -1}> { out = MatMul (features, W) }"
    )
    algorithm = onnx.parser.parse_graph(
        """step (float[N, 1] label) => (float[2, 1] W2, float[2, 1] V2, int64 T2, float cost)
        <float R = {0.1}, int64 T = {3}, int64 one = {1}, float[2, 1] V = {0.5, 0.25}> {
            error = Sub (out, label)
            squared = Mul (error, error)
            cost = ReduceMean <keepdims = 0> (squared)
            dW = ai.onnx.preview.training.Gradient
                <xs = ["W"], zs = ["features", "label"], y = "cost"> (W, features, label)
            W2, V2 = ai.onnx.preview.training.Momentum
                <alpha = 0.5, beta = 1.0, mode = "standard", norm_coefficient = 0.0> (R, T, W, dW, V)
            T2 = Add (T, one) }"""
    )
    model.doc_string = "kept"
    model.training_info.append(
        helper.make_training_info(algorithm, [("W", "W2"), ("V", "V2"), ("T", "T2")], None, None)
    )
    return model


@pytest.mark.parametrize("opset", [11, 13, 21])
def test_hand_built_training_info_trains(tmp_path, opset):
    path = tmp_path / "foreign.onnx"
    onnx.save(hand_built(opset), path)
    random = np.random.default_rng(0)
    x, y = random.normal(size=(12, 2)), random.normal(size=(12, 1))
    weight, velocity, expected = np.array([[1.0], [-1.0]]), np.array([[0.5], [0.25]]), []
    for rows in np.split(np.arange(12), 3):
        error = x[rows] @ weight - y[rows]
        expected.append(np.mean(error**2))
        velocity = 0.5 * velocity + x[rows].T @ error / 2
        weight = weight - 0.1 * velocity

    losses, rates, trained = train(path, {"x": x, "y": y}, 4)
    np.testing.assert_allclose([losses, rates], [expected, [0.1] * 3], rtol=1e-5)
    np.testing.assert_allclose(initializers(trained)["W"], weight, rtol=1e-5)
    np.testing.assert_allclose(lowered_loop(path, {"features": x, "label": y}, 4)[0], expected, rtol=1e-5)
    described = inspect(trained)
    assert described["step"] == 6 and described["optimizers"][0]["groups"][0]["rule"]["momentum"] == 0.5
    assert described["parameters"][0]["slots"].keys() == {"momentum"} and onnx.load(trained).doc_string == "kept"


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda info: setattr(info.update_binding[0], "key", "nobody"), "'nobody', which is not an initializer"),
        (lambda info: setattr(info.update_binding[0], "value", "error"), "'error', which is not an output"),
        (lambda info: setattr(info.update_binding[0], "value", "cost"), "assigns float32[] to 'W'"),
        (lambda info: setattr(info.update_binding[1], "key", "W"), "twice"),
        (lambda info: setattr(info.algorithm.node[0], "op_type", "Nonsense"), "Nonsense"),
        (lambda info: info.algorithm.node[3].input.pop(), "one input for each name"),
    ],
)
def test_check_finds_what_onnxs_checker_accepts(tmp_path, damage, cause):
    model = hand_built()
    damage(model.training_info[0])
    onnx.checker.check_model(model)
    onnx.save(model, tmp_path / "broken.onnx")
    assert cause in run("check", tmp_path / "broken.onnx", status=1).stderr


def with_values(path, values, output):
    model = onnx.load(path)
    for tensor in [*model.graph.initializer, *model.training_info[0].algorithm.initializer]:
        if tensor.name in values:
            tensor.CopyFrom(numpy_helper.from_array(values[tensor.name], tensor.name))
    onnx.save(model, output)
    return output


def test_a_run_that_another_program_trained_goes_on_after_resealing(record, tmp_path):
    recording = record("keras3", "adam")
    path = recording.export(tmp_path / "run.onnx")
    early, late = (
        {name: array[rows] for name, array in recording.data.items()}
        for rows in (slice(4 * BATCH), slice(4 * BATCH, None))
    )
    moved = with_values(path, lowered_loop(path, early, BATCH)[1], tmp_path / "moved.onnx")
    message = refusal("lower", moved, output=tmp_path / "other.onnx")
    assert all(word in message for word in ("a/bias", "another program", "check --reseal"))
    run("check", moved, "--reseal")
    assert inspect(moved)["step"] == 11
    np.testing.assert_allclose(train(moved, late, BATCH)[0], recording.expected["losses"][4:], rtol=1e-4)


def test_the_graph_outranks_the_manifest(record, tmp_path):
    recording = record("keras3", "adam")
    path = recording.export(tmp_path / "run.onnx")
    model = onnx.load(path)
    manifest = json.loads(model.metadata_props[0].value)
    group = manifest["optimizers"][0]["groups"][0]
    group["learning_rate"]["base"], group["rule"]["beta1"] = 0.5, 0.1
    model.metadata_props[0].value = json.dumps(manifest)
    onnx.save(model, path)
    run("check", path, "--reseal")
    np.testing.assert_allclose(train(path, recording.data, BATCH)[0], recording.expected["losses"], rtol=1e-4)
    group = inspect(path)["optimizers"][0]["groups"][0]
    assert (group["learning_rate"]["base"], group["rule"]["beta1"]) == pytest.approx((0.02, 0.9))

    halted = with_values(path, {"optimizer/learning_rate": np.array(0, "float32")}, tmp_path / "halted.onnx")
    run("check", halted, "--reseal")
    assert (initializers(train(halted, recording.data, BATCH)[2])["a/kernel"] == initializers(path)["a/kernel"]).all()


def test_external_data_stays_in_the_models_folder(tmp_path):
    model = hand_built()
    model.graph.initializer[0].ClearField("float_data")
    model.graph.initializer[0].data_location = onnx.TensorProto.EXTERNAL
    model.graph.initializer[0].external_data.add(key="location", value="../weights.bin")
    (tmp_path / "weights.bin").write_bytes(bytes(8))
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/run.onnx").write_bytes(model.SerializeToString())
    assert "outside its own folder" in run("check", tmp_path / "inner/run.onnx", status=1).stderr


def test_an_operator_that_onnx_withdrew_leaves_the_json_whole(tmp_path):
    model = onnx.load(ROOT / "tests/data/format_1.onnx")
    model.graph.node.append(helper.make_node("Scale", [model.graph.input[0].name], ["scaled"], scale=2.0))
    onnx.save(model, tmp_path / "run.onnx")
    assert inspect(tmp_path / "run.onnx")["step"] == inspect(ROOT / "tests/data/format_1.onnx")["step"]
