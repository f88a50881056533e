"""Says where a run and its source part."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from onnx_resume._native import Array
from onnx_resume._proof.gaps import TOLERANCE, Gap, Key
from onnx_resume._proof.source import LayerOutput, Pass, Source


def _amount(gap: Gap) -> str:
    return f"by {float(f'{100 * gap.share:.2g}'):g}%" if gap.share < 100 else "entirely"


def _is_in_graph(values: Array, summaries: Array, tolerance: float) -> bool:
    numbers = values.astype("float64").reshape(-1)
    squares = float(numbers @ numbers)
    counts, sums, squared = summaries.T
    with np.errstate(invalid="ignore"):
        alike = (np.abs(squared - squares) <= tolerance * squares) & (
            np.abs(sums - numbers.sum()) <= tolerance * math.sqrt(numbers.size * squares)
        )
    return not math.isfinite(squares) or bool((alike & (counts == np.float32(numbers.size))).any())


def where_outputs_part(layers: Sequence[LayerOutput], summaries: Array, rounding: float) -> str:
    """Looks for each layer's output among the graph's values, by its sum and its sum of squares."""
    found = [_is_in_graph(layer.values, summaries, max(TOLERANCE, 4 * rounding)) for layer in layers]
    for index, layer in enumerate(layers):
        # One that is missing alone is only unused, or merged with the next.
        if not any(found[index : index + 2]):
            before = f", after {layers[index - 1].label}" if index else ""
            return f"The first output that differs is that of {layer.label}{before}."
    return "The layers' outputs agree, so the cause is in the loss." if layers else ""


def _where_gradients_part(source: Source, name: str, layers: Sequence[LayerOutput]) -> str:
    labels = [layer.label for layer in layers]
    own = source.layer_of(name)
    following = labels[labels.index(own) + 1 :][:3] if own in labels else []
    places = f"{own}, or in what follows it: {', '.join(following)}" if following else own
    return f"The forward pass agrees, so the cause is a gradient in {places}."


def explain(
    source: Source, ours: Pass, theirs: Pass, gaps: Mapping[Key, Gap], layers: Sequence[LayerOutput], summaries: Array
) -> str:
    """`gaps` are those that rounding does not account for."""
    first = {kind: (name, gap) for (kind, name), gap in reversed(list(gaps.items()))}
    sentences = []
    if "loss" in first:
        sentences.append(f"The loss is {ours.loss:.6g} in the run and {theirs.loss:.6g} in {source.name}.")
    if "output" in first:
        sentences.append(f"The output in training differs {_amount(first['output'][1])}.")
    if sentences:
        sentences.append(where_outputs_part(layers, summaries, source.rounding))
    if "statistic" in first:
        name, gap = first["statistic"]
        sides = [side for side, each in (("the run", ours), (source.name, theirs)) if name in (each.statistics or ())]
        sentences.append(
            f"Only in {sides[0]} does the forward pass change {name}."
            if len(sides) == 1
            else f"The change of {name} differs {_amount(gap)}, as with another momentum."
        )
    forward_differs = bool(sentences)
    if "gradient" in first:
        name, gap = first["gradient"]
        verb = f"is None in {source.name}" if theirs.gradients.get(name, gap) is None else f"differs {_amount(gap)}"
        sentences.append(f"Nearest the loss, the gradient of {name} in {source.layer_of(name)} {verb}.")
        if not forward_differs:
            sentences.append(_where_gradients_part(source, name, layers))
    return " ".join(filter(None, sentences))
