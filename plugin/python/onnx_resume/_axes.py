"""Which axes of a batch to trace as varying. A function may not allow all that one would like."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar, Union

from onnx_resume._failures import REFUSALS
from onnx_resume._native import Array, InvalidError

# For each array. An axis that varies has a name in place of its extent.
Shapes = Sequence[Sequence[Union[int, str]]]
# For each array, the extents that its model declares, with None for any; or None if it declares nothing.
Declared = Sequence[Union[Sequence[Union[int, None]], None]]
_Result = TypeVar("_Result")


def _choices(examples: Sequence[Sequence[Array]], declared: Declared) -> Iterator[Shapes]:
    if len({tuple(each.ndim for each in batch) for batch in examples}) > 1:
        raise InvalidError("the examples differ in their arrays or in the number of axes. Give batches of one kind.")
    # Axes with the same extent in every example are taken to change together.
    extents = [list(zip(*(each.shape for each in arrays))) for arrays in zip(*examples)]
    rows = next((each[0] for each in extents if each), None)
    lengths = {
        own
        for array, each, said in zip(examples[0], extents, declared or [None] * len(extents))
        for axis, own in enumerate(each[1:], 1)
        if (said[axis] is None if said else array.ndim == 2 and array.dtype.kind in "iu" and own[0] > 1)
    }
    for rows_vary, lengths_vary in ((True, True), (True, False), (False, True), (False, False)):
        names: dict[tuple[int, ...], str] = {}
        shapes: list[list[int | str]] = []
        for each, said in zip(extents, declared or [None] * len(extents)):
            shapes.append([own[0] for own in each])
            for axis, own in enumerate(each):
                may_be_length = (
                    axis > 0 and own in lengths and (said[axis] is None if said else axis == 1 or any(declared))
                )
                if axis == 0 and own == rows:
                    shapes[-1][0] = "batch" if rows_vary or len(set(own)) > 1 else own[0]
                elif len(set(own)) > 1 or (lengths_vary and may_be_length):
                    # An image's height and width may be equal by chance.
                    key = (*own, each[1:axis].count(own) if said or any(declared) else 0)
                    shapes[-1][axis] = names.setdefault(key, "length" + f"_{len(names) + 1}" * bool(names))
        yield shapes


def with_most_axes(
    examples: Sequence[Sequence[Array]], declared: Declared, attempt: Callable[[Shapes], _Result]
) -> tuple[_Result, list[str]]:
    """The result of the first choice that is not refused, and a sentence if that fixes the number of rows."""
    *earlier, last = {repr(each): each for each in _choices(examples, declared)}.values()
    notes: list[str] = []
    for shapes in earlier:
        try:
            return attempt(shapes), [] if any("batch" in each for each in shapes) else notes
        except REFUSALS as error:
            if any("batch" in each for each in shapes):
                notes = [f"Every batch has the example's size. With other sizes: {str(error).splitlines()[0][:300]}"]
    return attempt(last), notes
