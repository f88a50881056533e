"""Standard training-info files from other writers: what the specification says of them, and their way into PyTorch."""

import hashlib

import numpy as np
import onnx
import onnx_resume
import pytest
from onnx import helper, numpy_helper
from support.command import CURVE, batches, initializers, inspect, lowered_loop, refusal, run, train

RANDOM = np.random.default_rng(0)
DATA = {"x": RANDOM.normal(size=(24, 2)).astype("float32"), "y": RANDOM.normal(size=(24, 1)).astype("float32")}
GRADIENT = """error = Sub (out, y)
    squared = Mul (error, error)
    loss = ReduceMean <keepdims = 0> (squared)
    G = ai.onnx.preview.training.Gradient <xs = ["W"], zs = ["x", "y"], y = "loss"> (W, x, y)
    T2 = Add (one, T)"""
MOMENTUM = """W2, V2 = ai.onnx.preview.training.Momentum
    <alpha = 0.5, beta = 1.0, mode = "standard", norm_coefficient = 0.0> ({rate}, T, W, G, V)"""
UPDATES = {
    "standard": (MOMENTUM.format(rate="R"), lambda _: 0.1),
    "plain": ("kept = Mul (half, V) V2 = Add (kept, G) move = Mul (R, V2) W2 = Sub (W, move)", lambda _: 0.1),
    "computed rate": (
        "count = Cast <to = 1> (T) falling = Div (R, count) " + MOMENTUM.format(rate="falling"),
        lambda count: 0.1 / count,
    ),
}


def written(update="standard", element="float", inputs="", velocity=0.5, count=3):
    model = onnx.parser.parse_model(
        f"""<ir_version: {onnx.IR_VERSION}, opset_import: ["": 13, "ai.onnx.preview.training": 1]>
        g ({element}[N, 2] x) => ({element}[N, 1] out) <{element}[2, 1] W = {{1, -1}}> {{ out = MatMul (x, W) }}"""
    )
    algorithm = onnx.parser.parse_graph(
        f"""step ({element}[N, 1] y {inputs}) => ({element}[2, 1] W2, {element}[2, 1] V2, int64 T2, {element} loss)
        <{element} R = {{0.1}}, {element} half = {{0.5}}, int64 T = {{{count}}}, int64 one = {{1}},
         {element}[2, 1] V = {{{velocity}, 0.25}}> {{ {GRADIENT} {UPDATES[update][0]} }}"""
    )
    bindings = [("W", "W2"), ("V", "V2"), ("T", "T2")]
    model.training_info.append(helper.make_training_info(algorithm, bindings, None, None))
    return model


def curve(rate=lambda _: 0.1, weight=(1, -1), velocity=(0.5, 0.25), after=lambda weight: weight):
    weight, velocity, losses = np.array(weight, float)[:, None], np.array(velocity)[:, None], []
    for count, batch in enumerate(batches(DATA, 4), 3):
        error = batch["x"] @ weight - batch["y"]
        losses.append(np.mean(error**2))
        velocity = 0.5 * velocity + batch["x"].T @ error / 2
        weight = after(weight - rate(count) * velocity)
    return losses


@pytest.fixture
def saved(tmp_path):
    def save(model, name="other.onnx", **options):
        onnx.save(model, tmp_path / name, **options)
        return tmp_path / name

    return save


@pytest.mark.parametrize("update", UPDATES)
def test_it_goes_on_in_pytorch(saved, update):
    import torch

    resumed, losses = onnx_resume.load(saved(written(update))).to_torch(torch.nn.Linear(2, 1, bias=False)), []
    for batch in batches(DATA, 4):
        resumed.optimizer.zero_grad()
        loss = (resumed.model(torch.tensor(batch["x"])) - torch.tensor(batch["y"])).square().mean()
        loss.backward()
        resumed.optimizer.step()
        losses.append(loss.item())
    np.testing.assert_allclose(losses, curve(UPDATES[update][1]), **CURVE)
    assert not np.allclose(losses, curve(UPDATES[update][1], velocity=(0, 0)), **CURVE)
    assert isinstance(resumed.optimizer, torch.optim.SGD) == (update == "standard")


def test_it_trains_in_double_precision(saved):
    losses, _, trained = train(saved(written(element="double")), DATA, 4)
    np.testing.assert_allclose(losses, curve(), rtol=1e-6)
    assert initializers(trained)["W"].dtype == "float64"


def test_an_input_with_a_default_takes_what_is_fed(saved):
    path = saved(written(inputs=", float R"))
    for fed, rate in (({}, 0.1), ({"R": np.array(0.03, "float32")}, 0.03)):
        trainer = onnx_resume.load(path).trainer()
        losses = [trainer.step(batch | fed) for batch in batches(DATA, 4)]
        np.testing.assert_allclose(losses, curve(lambda _, rate=rate: rate), **CURVE)


def test_entries_run_one_after_another(saved):
    model = written()
    shrink = onnx.parser.parse_graph("g () => (float[2, 1] less) <float most = {0.9}> { less = Mul (W, most) }")
    model.training_info.append(helper.make_training_info(shrink, [("W", "less")], None, None))
    path, expected = saved(model), curve(after=lambda weight: 0.9 * weight)
    np.testing.assert_allclose(train(path, DATA, 4)[0], expected, **CURVE)
    np.testing.assert_allclose(lowered_loop(path, DATA, 4)[0], expected, **CURVE)
    with pytest.raises(onnx_resume.UnsupportedError, match="several training_info entries"):
        onnx_resume.load(path).to_torch()


def with_initialization(model, key="W"):
    graph = onnx.parser.parse_graph("g () => (float[2, 1] first) { first = Constant <value = float[2, 1] {2, 3}> () }")
    model.training_info[0].initialization.CopyFrom(graph)
    model.training_info[0].initialization_binding.add(key=key, value="first")
    return model


def test_the_initialization_graph_gives_only_weights_that_are_missing(saved):
    model = with_initialization(written())
    np.testing.assert_allclose(train(saved(model), DATA, 4)[0], curve(), **CURVE)
    model = with_initialization(written(count=0))
    model.graph.initializer[0].CopyFrom(numpy_helper.from_array(np.zeros((2, 1), "float32"), "W"))
    losses = train(saved(model, "new.onnx"), DATA, 4)[0]
    np.testing.assert_allclose(losses, curve(weight=(2, 3), velocity=(0.5, 0.25)), **CURVE)
    assert "'nobody'" in run("check", saved(with_initialization(written(), "nobody")), status=1).stderr


def test_a_sparse_initializer_is_read(saved):
    model = written()
    algorithm = model.training_info[0].algorithm
    algorithm.initializer.pop()
    values, indices = numpy_helper.from_array(np.float32([0.25]), "V"), numpy_helper.from_array(np.int64([1]))
    algorithm.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2, 1]))
    np.testing.assert_allclose(train(saved(model), DATA, 4)[0], curve(velocity=(0, 0.25)), **CURVE)


def test_a_count_stays_exact_beyond_a_double(saved):
    assert initializers(train(saved(written("plain", count=2**60 + 1)), DATA, 4)[2])["T"] == 2**60 + 7


def test_the_checksum_of_external_data_is_obeyed(saved, tmp_path):
    model = written()
    model.graph.initializer[0].CopyFrom(numpy_helper.from_array(np.float32([[1], [-1]]), "W"))
    path = saved(model, save_as_external_data=True, location="weights", size_threshold=0)
    model, data = onnx.load(path, load_external_data=False), tmp_path / "weights"
    model.graph.initializer[0].external_data.add(key="checksum", value=hashlib.sha1(data.read_bytes()).hexdigest())
    path.write_bytes(model.SerializeToString())
    np.testing.assert_allclose(train(path, DATA, 4)[0], curve(), **CURVE)
    data.write_bytes(np.float32([1, 1]).tobytes())
    assert "checksum" in refusal("lower", path, output=tmp_path / "step.onnx")


def test_inspect_and_diff_tell_the_truth(saved):
    a, b = saved(written("plain"), "a.onnx"), saved(written("plain", velocity=0.75), "b.onnx")
    assert "V" in run("diff", a, b, status=1).stdout
    assert inspect(a)["step"] == 3 and inspect(train(a, DATA, 4)[2])["step"] == 9
    assert "computes the learning rate" in " ".join(inspect(saved(written("computed rate")))["assumptions"])


@pytest.mark.parametrize(
    ("opset", "node", "expected"),
    [
        (11, "Hardmax <axis = 1> (sum)", [[0, 0], [0, 1]]),
        (9, 'Upsample <mode = "linear"> (sum, scales)', [[1, 1.5, 2, 2], [3, 3.5, 4, 4]]),
        (10, 'Resize <mode = "linear"> (sum, scales)', [[1, 1.5, 2, 2], [3, 3.5, 4, 4]]),
    ],
)
def test_an_old_opset_keeps_its_meaning(saved, opset, node, expected):
    model = onnx.parser.parse_model(
        f"""<ir_version: 7, opset_import: ["": {opset}]>
        g (float[1, 1, 2, 2] x) => (float[1, 1, 2, M] out) <float[1, 1, 2, 2] w = {{1, 2, 3, 4}}> {{
            scales = Constant <value = float[4] {{1, 1, 1, 2}}> ()
            sum = Add (x, w)
            out = {node} }}"""
    )
    exported = onnx_resume.export(saved(model), optimizer="sgd", loss="mse")
    np.testing.assert_allclose(exported.predict(np.zeros((1, 1, 2, 2), "float32"))[0][0, 0], expected)


def test_dropout_in_a_scan_draws_anew_for_each_item(saved):
    model = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["": 17]>
        g (float[100, 1] x) => (float mean) <float[1] w = {1}> {
            items = Mul (x, w)
            kept = Scan <num_scan_inputs = 1, body = each (float[1] item) => (float[1] left) {
                ratio = Constant <value = float {0.5}> ()
                training = Constant <value = bool {1}> ()
                left = Dropout (item, ratio, training) }> (items)
            mean = ReduceMean <keepdims = 0> (kept) }"""
    )
    trainer = onnx_resume.export(saved(model), optimizer="sgd", loss="mean", train=["w"]).trainer()
    # One draw for all would give 0 or 2.
    assert 0.6 < trainer.step({"x": np.ones((100, 1), "float32")}) < 1.4
