"""The types, shapes and parameters of a jaxpr's equations, as JSON."""

from __future__ import annotations

import ast
import enum
import functools
from typing import Any

import jax
import numpy as np
from jax._src import source_info_util

_OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*"}


def _extent(node: Any) -> Any:
    if isinstance(node, (ast.Constant, ast.Name)):
        return node.value if isinstance(node, ast.Constant) else node.id
    if isinstance(node, ast.UnaryOp):
        return ["-", 0, _extent(node.operand)]
    if isinstance(node, ast.Call):
        return [node.func.id, *map(_extent, node.args)]  # type: ignore[attr-defined]
    if isinstance(node.op, ast.Pow):
        return functools.reduce(lambda a, b: ["*", a, b], [_extent(node.left)] * node.right.value)
    return [_OPERATORS[type(node.op)], _extent(node.left), _extent(node.right)]


def as_json(value: Any) -> Any:
    """What does not change a result, such as a sharding, becomes None."""
    if jax.export.is_symbolic_dim(value):
        return _extent(ast.parse(str(value).replace("^", "**"), mode="eval").body)
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, (tuple, list)):
        return [as_json(each) for each in value]
    if isinstance(value, (np.generic, np.ndarray)):
        return value.tolist()
    return value if isinstance(value, (int, float, str)) else None


def settings_of(equation: Any) -> dict[str, Any]:
    settings = {key: as_json(value) for key, value in equation.params.items()}
    name, shapes = equation.primitive.name, [each.aval.shape for each in equation.invars]
    if name in ("gather", "slice") or name.startswith(("scatter", "dynamic_")):
        settings["operand_shape"] = as_json(shapes[0])
    if name == "dynamic_update_slice" or name.startswith("scatter"):
        settings["updates_shape"] = as_json(shapes[2 if name.startswith("scatter") else 1])
    return settings


def place_of(equation: Any) -> str:
    frame = source_info_util.user_frame(equation.source_info.traceback)
    return f"{frame.file_name.rpartition('/')[2]}:{frame.start_line}" if frame else ""


def is_key(aval: Any) -> bool:
    return bool(jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key))


def is_float(aval: Any) -> bool:
    return bool(jax.dtypes.issubdtype(aval.dtype, np.floating))


def may_be_random_state(aval: Any) -> bool:
    """Old keys, Keras's seeds and NNX's counters are all uint32."""
    return is_key(aval) or aval.dtype == np.uint32


def like(aval: Any) -> Any:
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=getattr(aval, "weak_type", False))
