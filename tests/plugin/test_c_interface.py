"""The C interface as Python and the command reach it, and the sample's plugin."""

import ctypes

import numpy as np
import onnx
import onnx_resume
import pytest
from onnx_resume import _native
from onnx_resume._live_state import Tensors
from support.command import ROOT, initializers, refusal, run, train
from support.plain_runs import chain

PLUGIN = ROOT / "build/samples/eigen_trainer/libqhm_plugin.so"


def test_a_plugin_adds_a_rule_and_a_gradient(tmp_path):
    text = """<ir_version: 8, opset_import: ["": 17]>
        rounded (float[batch, 2] x) => (float[batch, 2] output) <float[2] w = {1.2, -0.7}> {
          r = Round(w)
          output = Mul(x, r)
        }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    arguments = ("export", tmp_path / "model.onnx", "--optimizer", "qhm:lr=0.1,beta=0.9,nu=0.7", "--loss", "mse")
    assert "qhm" in refusal(*arguments, output=tmp_path / "run.onnx")
    run(*arguments, "--plugin", PLUGIN, "-o", tmp_path / "run.onnx")

    x, y = np.float32(np.random.default_rng(0).normal(size=(2, 12, 2)))
    w, average = np.array([1.2, -0.7]), 0
    for rows, targets in zip(x.reshape(4, 3, 2), y.reshape(4, 3, 2), strict=True):
        gradient = (2 * (rows * w.round() - targets) * rows).mean(0) / 2
        average = 0.9 * average + 0.1 * gradient
        w -= 0.1 * (0.3 * gradient + 0.7 * average)
    trained = train(tmp_path / "run.onnx", {"x": x, "y": y}, 3, "--plugin", PLUGIN)[2]
    np.testing.assert_allclose(initializers(trained)["w"], w, rtol=1e-5)


def test_a_file_that_is_no_plugin_is_refused():
    assert "README.md" in run("support", "--plugin", ROOT / "README.md", status=1).stderr


def read_into(loaded, destination):
    tensors, _ = _native.lend({"w": destination})
    _native.call("run_read", loaded._handle, "w", ctypes.byref(tensors[0], _native._Tensor.data.offset))
    return destination


def test_a_tensor_is_read_into_any_strides_and_a_wider_float(tmp_path):
    loaded = onnx_resume.load(chain(tmp_path))
    for destination in np.zeros((4, 4), "float32", "F"), np.zeros((4, 4)), np.zeros((8, 8), order="F")[::2, 4:]:
        np.testing.assert_array_equal(read_into(loaded, destination), loaded.state()["w"])
    with pytest.raises(onnx_resume.InvalidError, match="the destination is float16"):
        read_into(loaded, np.zeros((4, 4), "float16"))


def test_answers_have_strides(tmp_path):
    loaded, x = onnx_resume.load(chain(tmp_path)), np.zeros((3, 4), "float32")
    answer = _native.Handle("answer", "run_ask", loaded._handle, "infer", "null", *_native.lend({"x": x}))
    output = _native._library.onnx_resume_answer_tensor(answer, ctypes.c_size_t(0)).contents
    assert output.ndim == 2 and output.strides and output.strides[:2] == [4, 1]


@pytest.mark.parametrize(
    ("question", "arguments", "cause"),
    [("import", {"to": "pytorch"}, "pytorch"), ("import", {}, "needs a run, `to`"), ("rates", {}, "is missing")],
)
def test_a_bad_argument_is_named_as_one(tmp_path, question, arguments, cause):
    with pytest.raises(onnx_resume.InvalidError, match=cause):
        onnx_resume.load(chain(tmp_path))._ask(question, path=str(tmp_path / "out"), **arguments)
    assert not (tmp_path / "out").exists()


def test_one_optax_recipe_may_stand_in_the_state_itself():
    tensors, values = Tensors(), {"w": 1.0, "w/m": 2.0, "w/v": 3.0}
    weight, first, second = (tensors.add(np.float32([each, each])) for each in values.values())
    state = {
        "framework": "optax",
        "recipe": [{"name": "optax.adam", "kwargs": {"learning_rate": 0.1}}],
        "count": 7,
        "weights": [{"name": "w", "tensor": weight}],
        "fields": {"mu": [first], "nu": [second]},
    }
    gathered = tensors.run(state, {})
    assert gathered.step == 7 and {name: gathered.state()[name][0] for name in values} == values
