"""ONNX's own node tests, from the installed package, each as a model with a weight in front of its node."""

import re
import warnings
from dataclasses import dataclass

import numpy as np
import onnx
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
