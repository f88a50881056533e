"""onnx_resume.spark, on a real Spark with two worker processes."""

import itertools
import os
import sys
import time
from pathlib import Path

import numpy as np
import onnx_resume
import onnx_resume.spark
import pyspark
import pytest
import torch
from pyspark.ml.linalg import Vectors
from pyspark.sql import SparkSession
from scenarios import BATCH
from support.command import CURVE, batches
from support.resuming import assert_only_warm_continues, in_runtime, leave_torch
from support.torch_runs import Setup, floats

# One process of pytest starts one cluster.
pytestmark = pytest.mark.xdist_group("spark")


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    # The workers write into Spark's home, so they get one of their own.
    home = tmp_path_factory.mktemp("spark")
    for name in ("bin", "jars", "python"):
        (home / name).symlink_to(Path(pyspark.__file__).parent / name)
    with pytest.MonkeyPatch.context() as patch:
        settings = {"SPARK_HOME": home, "SPARK_SCALA_VERSION": "2.13", "SPARK_LOCAL_IP": "127.0.0.1"}
        for name, value in (settings | {"PYSPARK_PYTHON": sys.executable, "SPARK_LOCAL_HOSTNAME": "localhost"}).items():
            patch.setenv(name, str(value))
        builder = SparkSession.builder.master("local-cluster[2,1,1024]").config("spark.ui.enabled", "false")
        with builder.config("spark.scheduler.minRegisteredResourcesRatio", "1").getOrCreate() as session:
            yield session


def frame_of(spark, *parts, schema="x array<float>, y array<float>"):
    """With exactly these partitions."""
    rows = [list(zip(*(array.tolist() for array in part.values()), strict=True)) for part in parts]
    return spark.createDataFrame(spark.sparkContext.parallelize(rows, len(rows)).flatMap(iter), schema)


def between(data, first, last):
    return {name: array[first:last] for name, array in data.items()}


def with_dropout():
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 3))


def test_one_partition_continues_the_curve(spark):
    warm, cold, data, expected = leave_torch(Setup())
    curves = (onnx_resume.spark.train(run, frame_of(spark, data), batch_size=BATCH).losses[0] for run in (warm, cold))
    assert_only_warm_continues(*curves, expected)


def test_one_partition_equals_local_training_exactly(spark):
    run, _, data, _ = leave_torch(Setup(model=with_dropout))
    data, trainer = between(data, 0, 40), run.trainer(threads=1)
    losses = in_runtime(run, data, trainer) + in_runtime(run, data, trainer)
    trained = onnx_resume.spark.train(run, frame_of(spark, data), batch_size=BATCH, epochs=2)
    assert (trained.rows, trained.losses) == ({0: 40}, {0: losses})
    assert trained.run.to_bytes() == trainer.to_run().to_bytes()


@pytest.mark.parametrize("ends", [(0, 14, 50), (0, 6, 6, 20, 23, 30, 36, 42, 48, 90, 100)])
def test_partitions_are_merged_by_their_rows(spark, ends):
    run, _, data, _ = leave_torch(Setup(model=with_dropout))
    parts = [between(data, first, last) for first, last in itertools.pairwise(ends)]
    trained, states = onnx_resume.spark.train(run, frame_of(spark, *parts), batch_size=BATCH), []
    assert trained.rows == {index: len(part["x"]) for index, part in enumerate(parts) if len(part["x"])}
    for index in trained.rows:
        trainer = run.updated({"dropout/seed": index}).trainer(threads=1)
        assert in_runtime(run, parts[index], trainer) == trained.losses[index]
        states.append(trainer.to_run().state())
    merged = trained.run.state()
    assert merged.pop("dropout/seed") == 0
    for name, value in merged.items():
        values = [state[name] for state in states]
        expected = np.average(values, 0, list(trained.rows.values())) if value.dtype.kind == "f" else max(values)
        np.testing.assert_allclose(value, expected, rtol=1e-6, atol=1e-8, err_msg=name)


def test_two_workers_go_on_in_pytorch_from_vectors(spark, tmp_path):
    def images():
        return torch.nn.Sequential(torch.nn.Conv2d(1, 2, 2), torch.nn.Flatten(), torch.nn.Linear(8, 3))

    def loop(run, batches):
        (tmp_path / str(os.getppid())).touch()
        deadline = time.monotonic() + 60
        while len(list(tmp_path.iterdir())) < 2 and time.monotonic() < deadline:
            time.sleep(0.1)
        resumed, losses = run.to_torch(), []
        for batch in batches:
            resumed.optimizer.zero_grad()
            losses.append(resumed.loss(resumed.model(batch["x"]), batch["y"]))
            losses[-1].backward()
            resumed.optimizer.step()
            resumed.scheduler.step()
        return resumed.to_run(), [loss.item() for loss in losses]

    run, _, data, _ = leave_torch(Setup(model=images, inputs=floats(1, 3, 3)), steps=8)
    rows = [(Vectors.dense(x.ravel()), "unused", y.tolist()) for x, y in zip(*data.values(), strict=True)]
    frame = spark.createDataFrame(spark.sparkContext.parallelize(rows, 2), ["my.`pixels`", "note", "y"])
    trained = onnx_resume.spark.train(run, frame, batch_size=BATCH, columns={"x": "my.`pixels`"}, loop=loop)
    assert len(list(tmp_path.iterdir())) == 2 and trained.run.step == run.step + 4
    for index, part in enumerate(batches(data, 4 * BATCH)):
        np.testing.assert_allclose(trained.losses[index], in_runtime(run, part), **CURVE)


def test_bad_data_is_refused_on_the_driver(spark):
    run, good = leave_torch(Setup())[0], ([1.0] * 4, [1.0] * 3)
    for cause, rows in {
        "no rows": [],
        "partition 1: the column 'y' holds nulls": [good, (good[0], None)],
        "'x' differ in length": [good, good, good, ([1.0], good[1])],
        "the loss is -?nan": [good, ([np.nan] * 4, good[1])],
        "but the run needs": [([1.0] * 5, good[1])],
    }.items():
        frame = spark.createDataFrame(spark.sparkContext.parallelize(rows, 2), "x array<float>, y array<float>")
        with pytest.raises(onnx_resume.Error, match=cause):
            onnx_resume.spark.train(run, frame, batch_size=BATCH)
    for cause, columns in {"needs a column 'label'": {"y": "label"}, "names 'z'": {"z": "x"}}.items():
        with pytest.raises(onnx_resume.Error, match=cause):
            onnx_resume.spark.train(run, frame, batch_size=BATCH, columns=columns)
    with pytest.raises(onnx_resume.Error, match="column 'sample_weight'"):
        onnx_resume.spark.train(run, frame.withColumn("sample_weight", frame.x[0]), batch_size=BATCH)


def test_a_large_run_travels_in_pieces(spark, monkeypatch):
    run, _, data, _ = leave_torch(
        Setup(model=lambda: torch.nn.Sequential(torch.nn.Linear(4, 40_000), torch.nn.Linear(40_000, 3))), steps=2
    )
    frame = frame_of(spark, between(data, 0, BATCH), between(data, BATCH, 2 * BATCH))
    at_once = onnx_resume.spark.train(run, frame, batch_size=BATCH)
    monkeypatch.setattr(onnx_resume.spark, "_PIECES_IN_A_JOB", 3)
    in_jobs = onnx_resume.spark.train(run, frame, batch_size=BATCH)
    assert in_jobs.run.to_bytes() == at_once.run.to_bytes() and in_jobs.run.step == run.step + 1
