"""A batch for a run, where the user has given none."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnx_resume._failures import REFUSALS
from onnx_resume._native import Array
from onnx_resume._proof.probe import Probe
from onnx_resume._proof.source import Batch
from onnx_resume._run import Run

_FEW_ROWS = 3
# The share of ones among the whole numbers, and among the bools. A length must not be 0, nor a mask hide a whole row.
# The third number is added to ids, since 0 and 1 may be padding, whose rows of zeros tie in a choice of experts.
_SHARES_OF_ONES = ((0.75, 0.75, 2), (0.75, 0.75, 0), (1, 0, 0), (0, 0, 0))


def with_made_up_targets(run: Run, inputs: Sequence[Array], outputs: Sequence[Array]) -> Batch:
    """Targets that fit the `outputs`: floats between 0 and 1, and classes that are 0 or 1."""
    batch, random = dict(zip(run.inputs, inputs)), np.random.default_rng(0)
    by_name = dict(zip(run.outputs, outputs))
    extents = {
        axis: extent for name in run.inputs for axis, extent in zip(run.description["axes"][name], batch[name].shape)
    }
    for index, name in enumerate(run.targets):
        like = by_name.get(name.removeprefix("y_"), outputs[min(index, len(outputs) - 1)]).shape
        declared, dtype = run.description["shapes"][name], np.dtype(run.description["dtypes"][name])
        guessed = (*like, *[1] * len(declared))
        shape = [
            extent if extent >= 0 else extents[axis] if axis and axis in extents else guess
            for extent, axis, guess in zip(declared, run.description["axes"][name], guessed)
        ]
        values = random.uniform(0.05, 0.95, shape)
        batch[name] = (values if dtype.kind == "f" else values.round()).astype(dtype)
    return batch


def _arrays(run: Run, shapes: Mapping[str, Sequence[int]], most_rows: float, shares: Sequence[float]) -> Batch:
    random, arrays = np.random.default_rng(0), {}
    for name in (name for name in run.inputs + run.targets if name in shapes):
        axes = zip(shapes[name], run.description["axes"][name], run.description["shapes"][name])
        shape = [min(extent, most_rows) if axis == "batch" and fixed < 0 else extent for extent, axis, fixed in axes]
        dtype, values = np.dtype(run.description["dtypes"][name]), np.asarray(random.random([*map(int, shape)]))
        arrays[name] = (values if dtype.kind == "f" else values < shares[dtype.kind == "b"]).astype(dtype)
        if dtype.kind == "i" and name.endswith("input_ids"):
            arrays[name] = arrays[name] + np.asarray(shares[2], dtype)
    return arrays


def like_example(run: Run) -> Batch | None:
    """In the shapes of the example that a module was exported with, and with values that the step takes."""
    if not (shapes := run.description["source"].get("call", {}).get("shapes")) or not run.outputs:
        return None
    probe = Probe(run, "loss")
    for most_rows, shares in itertools.product((_FEW_ROWS, math.inf), _SHARES_OF_ONES):
        with contextlib.suppress(*REFUSALS):
            batch = completed(run, _arrays(run, shapes, most_rows, shares))
            if np.isfinite(probe.results(batch, {}, np.array([0.999], "float32"))["loss"]):
                return batch
    return None


def completed(run: Run, example: Any) -> Batch:
    """`example` has the inputs, by name or in order, and may go on with the targets."""
    if not isinstance(example, Mapping):
        example = dict(zip(run.inputs + run.targets, example if isinstance(example, (list, tuple)) else [example]))
    given = {name: np.asarray(example[name]) for name in run.inputs + run.targets if name in example}
    inputs = [given[name] for name in run.inputs if name in given]
    return {**with_made_up_targets(run, inputs, run.predict(*inputs)), **given}


def made_up(run: Run, inputs: Sequence[Array] | None = None) -> Batch:
    if inputs is not None:
        return completed(run, list(inputs))
    if batch := like_example(run):
        return batch
    arrays = [array for _, array in run._ask_with_tensors("infer")[1]]
    return with_made_up_targets(run, arrays[: len(run.inputs)], arrays[len(run.inputs) :])
