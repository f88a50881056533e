"""The file, read by ONNX's specification alone, defines the step that `train` takes."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from scenarios import BATCH
from support.command import batches, initializers, train


def in_double(nodes):
    """The same nodes at a precision at which differences are good to seven digits."""
    for node in nodes:
        node = onnx.NodeProto.FromString(node.SerializeToString())
        for attribute in node.attribute:
            if attribute.t.data_type == onnx.TensorProto.FLOAT:
                attribute.t.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(attribute.t).astype("float64")))
            if node.op_type == "Cast" and attribute.i == onnx.TensorProto.FLOAT:
                attribute.i = onnx.TensorProto.DOUBLE
        yield node


def evaluator(model, nodes, inputs, outputs, **options):
    untyped = helper.make_empty_tensor_value_info
    graph = helper.make_graph(nodes, "step", [untyped(name) for name in inputs], [untyped(name) for name in outputs])
    return ReferenceEvaluator(
        helper.make_model(graph, opset_imports=model.opset_import, functions=model.functions), **options
    )


def gradient_operator(model, nodes):
    class Gradient(OpRun):
        """By its definition: the derivative of y as a function of the xs and zs, and of nothing else."""

        op_domain = "ai.onnx.preview.training"

        def _run(self, *inputs, xs=None, y=None, zs=None):
            names, needed, between = [*xs, *(zs or [])], {y}, []
            for node in reversed(nodes):
                if needed.intersection(node.output) - set(names):
                    between.insert(0, node)
                    needed.update(node.input)
            function = evaluator(model, list(in_double(between)), names, [y])
            point = {
                name: value.astype("float64") if value.dtype == "float32" else value
                for name, value in zip(names, inputs, strict=True)
            }

            def slope(name, index):
                nudge = np.zeros_like(point[name])
                nudge[index] = 1e-6
                above, below = (function.run(None, point | {name: point[name] + sign * nudge})[0] for sign in (1, -1))
                return (above - below) / 2e-6

            return tuple(
                np.float32([slope(x, i) for i in np.ndindex(point[x].shape)]).reshape(point[x].shape) for x in xs
            )

    return Gradient


RUNS = [
    ("keras3", name)
    for name in ("adam", "nesterov", "accumulate", "adagrad_embedding", "dropout_mlp", "loss_sparse_ignore")
] + [("legacy", "adagrad")]


@pytest.mark.parametrize(("framework", "name"), RUNS)
def test_the_concatenated_graph_agrees_with_train(record, tmp_path, framework, name):
    recording = record(framework, name)
    path = recording.export(tmp_path / "run.onnx")
    model = onnx.load(path)
    (info,) = model.training_info
    assert not info.initialization.node and not info.initialization_binding

    state, nodes = initializers(path), [*model.graph.node, *info.algorithm.node]
    data_names = [value.name for value in (*model.graph.input, *info.algorithm.input)]
    outputs = ["loss", *(binding.value for binding in info.update_binding)]
    step = evaluator(model, nodes, [*data_names, *state], outputs, new_ops=[gradient_operator(model, nodes)])
    losses = []
    for batch in batches(recording.data, BATCH)[:4]:
        loss, *updated = step.run(None, batch | state)
        losses.append(loss)
        for binding, value in zip(info.update_binding, updated, strict=True):
            state[binding.key] = np.asarray(value, state[binding.key].dtype)

    ours, _, trained = train(path, recording.data, BATCH, "--steps", 4)
    np.testing.assert_allclose(ours, losses, rtol=1e-5)
    for key, value in initializers(trained).items():
        np.testing.assert_allclose(value, state[key], rtol=1e-4, atol=1e-6, err_msg=key)


@pytest.mark.parametrize(
    ("framework", "name", "operator"), [("keras3", "adam", "Adam"), ("legacy", "adagrad", "Adagrad")]
)
def test_standard_operators_are_used_where_they_are_the_rule(record, tmp_path, framework, name, operator):
    model = onnx.load(record(framework, name).export(tmp_path / "run.onnx"))
    training = [node.op_type for node in model.training_info[0].algorithm.node if node.domain]
    assert training == ["Gradient", *[operator] * 6] and not model.functions
