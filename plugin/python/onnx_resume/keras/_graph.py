"""Asks an ONNX exporter for the graph of a model whose config does not give it."""

from __future__ import annotations

from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from onnx_resume.keras._version import Keras


def write_graph(keras: Keras, model: Any, x: Any, path: Path) -> None:
    model(keras.tree.map_structure(keras.ops.convert_to_tensor, x))
    if keras.is_keras3:
        signature = keras.tree.map_structure(
            lambda each: keras.module.InputSpec(shape=(None, *each.shape[1:]), dtype=each.dtype.name), x
        )
        model.export(str(path), format="onnx", input_signature=[signature], verbose=False)
        return

    def spec(each: Any, name: str | None = None) -> Any:
        # With a known length of tokens, the exporter would fold their position embeddings away.
        are_tokens = each.ndim == 2 and each.dtype.kind in "iu"
        return keras.ops.TensorSpec((None, None) if are_tokens else (None, *each.shape[1:]), each.dtype, name)

    is_named = isinstance(x, Mapping)
    signature = {name: spec(each, name) for name, each in x.items()} if is_named else keras.tree.map_structure(spec, x)
    import_module("tf2onnx").convert.from_function(keras.ops.function(model), [signature], 17, output_path=str(path))
