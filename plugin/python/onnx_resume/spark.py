"""Resumes a run on each partition of a Spark DataFrame, and averages the results."""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from pyspark import RDD, Broadcast
from pyspark.sql import DataFrame

from onnx_resume._native import Array, Error, InvalidError, UnsupportedError
from onnx_resume._run import Run, merge

__all__ = ["Trained", "train"]

Batch = dict[str, Array]
Loop = Callable[[Run, Iterator[Batch]], tuple[Run, Sequence[float]]]

_SEED = "dropout/seed"
# No process holds more runs than this at once.
_MERGED_AT_ONCE = 8
# Spark limits a batch of records to 2 GB, and by default the results of a job to 1 GB. So runs travel in pieces.
_PIECE_BYTES = 2**20
_PIECES_IN_A_JOB = 256

# The index of its outcome, its place in that, and its bytes.
_Piece = tuple[int, int, bytes]


class Trained(NamedTuple):
    run: Run
    # For each partition that had rows, by its index.
    rows: dict[int, int]
    losses: dict[int, list[float]]


@dataclass
class _Outcome:
    """Of one or more partitions. A refusal travels as a value, since Spark would try an exception again and wrap it."""

    run: Run | None = None
    rows: dict[int, int] = field(default_factory=dict)
    losses: dict[int, list[float]] = field(default_factory=dict)
    refusal: Error | None = None


def _merged(outcomes: Iterable[_Outcome]) -> _Outcome:
    ordered = sorted(outcomes, key=lambda outcome: min(outcome.rows))
    if refused := [outcome for outcome in ordered if outcome.refusal]:
        return refused[0]
    return _Outcome(
        merge([each.run for each in ordered if each.run], [sum(each.rows.values()) for each in ordered]),
        {index: rows for each in ordered for index, rows in each.rows.items()},
        {index: losses for each in ordered for index, losses in each.losses.items()},
    )


def _in_pieces(index: int, outcome: _Outcome) -> Iterator[_Piece]:
    whole = pickle.dumps(outcome)
    for start in range(0, len(whole), _PIECE_BYTES):
        yield index, start // _PIECE_BYTES, whole[start : start + _PIECE_BYTES]


def _outcomes(pieces: Iterable[_Piece]) -> Iterator[_Outcome]:
    for _, own in itertools.groupby(sorted(pieces), lambda piece: piece[0]):
        yield pickle.loads(b"".join(content for _, _, content in own))


def _merged_in_groups(pieces: RDD[_Piece]) -> RDD[_Piece]:
    count = -(-pieces.getNumPartitions() // _MERGED_AT_ONCE)
    groups = pieces.keyBy(lambda piece: piece[0] // _MERGED_AT_ONCE).partitionBy(count, lambda group: group).values()

    def merge_group(index: int, group: Iterable[_Piece]) -> Iterable[_Piece]:
        return _in_pieces(index, _merged(outcomes)) if (outcomes := list(_outcomes(group))) else ()

    return groups.mapPartitionsWithIndex(merge_group)


def _collected(pieces: RDD[_Piece], bytes_of_each: int) -> Iterable[_Piece]:
    jobs = 1 + pieces.getNumPartitions() * bytes_of_each // (_PIECE_BYTES * _PIECES_IN_A_JOB)
    if jobs == 1:
        return pieces.collect()
    return pieces.keyBy(lambda piece: piece[1]).partitionBy(jobs, lambda place: place).values().toLocalIterator()


def _column_array(column: str, cells: Sequence[Any], shape: Sequence[int] | None) -> Array:
    try:
        array = np.array([cell.toArray() if hasattr(cell, "toArray") else cell for cell in cells])
    except ValueError:
        raise InvalidError(f"the arrays in the column '{column}' differ in length. Pad them.") from None
    if array.dtype.kind not in "biuf":
        raise InvalidError(f"the column '{column}' holds nulls, or something other than numbers. Fill or cast it.")
    # Spark's vectors are flat.
    if shape and array.ndim == 2 and min(shape[1:], default=-1) > 0 and array.shape[1] == np.prod(shape[1:]):
        return array.reshape(-1, *shape[1:])
    return array


@dataclass(frozen=True)
class _Worker:
    run: Broadcast[bytes]
    columns: dict[str, str]
    batch_size: int
    epochs: int
    loop: Loop

    def _batches(self, run: Run, rows: Iterator[Any], sizes: list[int]) -> Iterator[Batch]:
        kept, shapes = [], run.description["shapes"]
        while chunk := list(itertools.islice(rows, self.batch_size)):
            sizes.append(len(chunk))
            batch = {
                name: _column_array(column, cells, shapes[name])
                for (name, column), cells in zip(self.columns.items(), zip(*chunk))
            }
            kept += [batch] if self.epochs > 1 else []
            yield batch
        for _ in range(self.epochs - 1):
            yield from kept

    def __call__(self, index: int, partition: Iterable[Any]) -> Iterator[_Piece]:
        rows = iter(partition)
        if (first := next(rows, None)) is None:
            return
        sizes: list[int] = []
        try:
            run = pickle.loads(self.run.value)
            if (seed := run.state().get(_SEED)) is not None:  # Or every partition would drop the same units.
                run = run.updated({_SEED: seed + index})
            run, losses = self.loop(run, self._batches(run, itertools.chain([first], rows), sizes))
            run = run if seed is None else run.updated({_SEED: seed})
            outcome = _Outcome(run, {index: sum(sizes)}, {index: list(map(float, losses))})
        except Error as error:
            outcome = _Outcome(rows={index: 0}, refusal=type(error)(f"partition {index}: {error}"))
        yield from _in_pieces(index, outcome)


def _on_runtime(threads: int, dropout: bool | None) -> Loop:
    def loop(run: Run, batches: Iterator[Batch]) -> tuple[Run, Sequence[float]]:
        trainer = run.trainer(threads=threads, dropout=dropout)
        losses = [trainer.step(batch) for batch in batches]
        return trainer.to_run(), losses

    return loop


def _columns_for(run: Run, present: Sequence[str], given: Mapping[str, str]) -> dict[str, str]:
    columns = {}
    unused = set(given)
    for names, alias in ((run.inputs, "x"), (run.targets, "y")):
        for name in names:
            keys = [name, alias] if len(names) == 1 else [name]
            unused -= set(keys)
            wanted = [given[key] for key in keys if key in given] or keys
            if not (found := [column for column in wanted if column in present]):
                raise InvalidError(
                    f"the run needs a column '{wanted[0]}', and the DataFrame has {list(present)}. Name it with "
                    f"columns={{'{name}': ...}}."
                )
            columns[name] = found[0]
    if unused:
        raise InvalidError(f"`columns` names '{min(unused)}', but the run takes {run.inputs + run.targets}.")
    if weights := [each for each in present if "sample_weight" in each.lower() and each not in columns.values()]:
        raise UnsupportedError(f"the run's loss does not read the column '{weights[0]}'. Drop it to train without.")
    return columns


def train(
    run: Run,
    frame: DataFrame,
    *,
    batch_size: int,
    epochs: int = 1,
    columns: Mapping[str, str] | None = None,
    dropout: bool | None = None,
    loop: Loop | None = None,
) -> Trained:
    """Trains a copy of `run` on each partition, and averages the copies, weighted by their rows.

    Args:
        run: The run to resume.
        frame: The data. Each partition is read in order.
        batch_size: Rows per batch.
        epochs: Passes over each partition before the average.
        columns: From the run's inputs and targets to the DataFrame's columns, where the names differ.
        dropout: Turns dropout on or off. By default it stays as it was last trained.
        loop: `loop(run, batches)` replaces ONNX Runtime on the workers. It returns the trained run and the losses.
    """
    if batch_size < 1 or epochs < 1:
        raise InvalidError("batch_size and epochs must be at least 1.")
    if not run.outputs:
        raise InvalidError("the run has no forward graph, so there is no loss to train on. Export it with its graph.")
    if type(frame).__module__.startswith("pyspark.sql.connect"):
        raise UnsupportedError("Spark Connect cannot broadcast. Use a classic session, as under spark-submit.")
    found = _columns_for(run, frame.columns, columns or {})
    context = frame.sparkSession.sparkContext
    threads = int(context.getConf().get("spark.task.cpus", "1"))
    shared = context.broadcast(pickled := pickle.dumps(run))
    try:
        rows = frame.select(*("`{}`".format(column.replace("`", "``")) for column in found.values())).rdd
        worker = _Worker(shared, found, batch_size, epochs, loop or _on_runtime(threads, dropout))
        pieces = rows.mapPartitionsWithIndex(worker)
        while pieces.getNumPartitions() > _MERGED_AT_ONCE:
            pieces = _merged_in_groups(pieces)
        collected = list(_outcomes(_collected(pieces, len(pickled))))
    finally:
        shared.destroy()
    if not collected:
        raise InvalidError("the DataFrame has no rows.")
    whole = _merged(collected)
    if whole.refusal:
        raise whole.refusal
    assert whole.run
    return Trained(whole.run, whole.rows, whole.losses)
