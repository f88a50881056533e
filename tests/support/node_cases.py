"""ONNX's own node tests, from the installed package, each as a model with a weight in front of its node."""

import re
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_resume
from onnx import helper, numpy_helper

NEWEST_OPSET = 25


@dataclass
class NodeCase:
    """The first float input is x + w, where w is 0. The others are constants."""

    name: str
    model: onnx.ModelProto
    x: np.ndarray
    expected: list


def _is_plain(array):
    plain = ("float32", "int64", "int32", "bool")
    return isinstance(array, (np.ndarray, np.generic)) and array.dtype.name in plain


def _wrapped(case):
    graph, (inputs, outputs) = case.model.graph, case.data_sets[0]
    if len(graph.node) != 1 or not inputs or not all(map(_is_plain, [*inputs, *outputs])):
        return None
    given = {info.name: np.asarray(array) for info, array in zip(graph.input, inputs, strict=True)}
    first = next((name for name, array in given.items() if array.dtype == "float32"), None)
    if first is None or given[first].size == 0 or outputs[0].dtype != "float32" or outputs[0].size == 0:
        return None
    if re.fullmatch("test_training_dropout(_default)?(_mask)?", case.name):
        return None  # It expects NumPy's random stream.
    if case.name.endswith("count_include_pad_is_1_ceil_mode_is_True"):
        return None  # It counts what hangs over the padding. PyTorch and ONNX Runtime do not, and we follow them.
    x, node = given.pop(first), graph.node[0]
    # A later opset may be one that only adds types.
    opset = min(next(each.version for each in case.model.opset_import if not each.domain), NEWEST_OPSET)
    constants = [
        helper.make_node("Constant", [], [name], value=numpy_helper.from_array(each)) for name, each in given.items()
    ]
    nodes = [*constants, helper.make_node("Add", ["case_x", "case_w"], [first]), node]
    source = helper.make_tensor_value_info("case_x", onnx.TensorProto.FLOAT, x.shape)
    wrapped = helper.make_graph(
        nodes, "case", [source], graph.output, [numpy_helper.from_array(np.zeros_like(x), "case_w")]
    )
    model = helper.make_model(wrapped, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return None  # It needs the later opset.
    return NodeCase(case.name, model, x, [np.asarray(each) for each in outputs])


def node_cases(operators):
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = [case for case in collect_testcases() if case.model.graph.node[0].op_type in operators]
    return [wrapped for case in cases if not case.model.graph.node[0].domain and (wrapped := _wrapped(case))]


def _compiled_step(k, run, x, y):
    """The outputs, the loss and the weight afterwards."""
    if k.keras.backend.backend() == "jax":
        import jax

        resumed = run.to_jax()
        both = jax.jit(lambda state, x, y: (resumed.predict(state, x), *resumed.step(state, x, y)))
        outputs, state, loss = both(resumed.state, x, y)
        return outputs, loss, state.weights["case_w"]
    import tensorflow as tf

    model = run.to_keras()
    outputs, logs = tf.function(lambda x, y: (model(x), model.train_step((x, y))), autograph=False)(x, y)
    return outputs, logs["loss"], model.trainable_weights[0].numpy()


def failures_when_compiled(k, operators, every, folder):
    """Runs in a Keras process. Each case that JAX or TensorFlow does not take as ONNX Runtime does, with the cause."""
    failures, path = {}, Path(folder, "case.onnx")
    for case in node_cases(set(operators))[::every]:
        onnx.save(case.model, path)
        random = np.random.default_rng(0)
        x = np.asarray(case.x * random.uniform(0.99, 0.999, case.x.shape), "float32")
        x = np.asarray(x + (case.x == 0) * random.uniform(0.02, 0.03, x.shape), "float32")
        y = np.asarray(
            np.nan_to_num(case.expected[0], posinf=0, neginf=0) + random.normal(size=case.expected[0].shape), "float32"
        )
        try:
            run = onnx_resume.export(path, optimizer="sgd:lr=1", loss="mse", train=["case_w"])
            trainer, expected = run.trainer(threads=1), run.predict(x)
            loss = trainer.step({"x": x, "y": y})
        except onnx_resume.Error:
            continue  # The test in PyTorch says which those may be.
        moved = trainer.to_run().state()["case_w"]
        if not np.isfinite(loss) or not np.isfinite(moved).all():
            continue
        try:
            outputs, own_loss, weight = _compiled_step(k, run, x, y)
            for ours, theirs in zip([*k.keras.tree.flatten(outputs), own_loss], [*expected, loss], strict=True):
                np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-5)
            np.testing.assert_allclose(weight, moved, rtol=1e-3, atol=1e-5 + 1e-4 * np.abs(moved).max())
        except Exception as error:
            failures[case.name] = " ".join(f"{type(error).__name__}: {error}".split())[:300]
    return failures
