"""Stops a PyTorch run on digits, and resumes it on two partitions of a Spark DataFrame."""

import os
import sys

import numpy as np
import onnx_resume
import onnx_resume.spark
import torch
from pyspark.sql import SparkSession
from sklearn.datasets import load_digits

BATCH_SIZE, ROUNDS, TEST_ROWS = 32, 4, 297


def main() -> None:
    images, labels = load_digits(return_X_y=True)
    x, y = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.ReLU(), torch.nn.Linear(32, 10))
    optimizer, loss = torch.optim.Adam(model.parameters(), 0.01), torch.nn.CrossEntropyLoss()
    for batch in torch.arange(5 * BATCH_SIZE).split(BATCH_SIZE):
        optimizer.zero_grad()
        loss(model(x[batch]), y[batch]).backward()
        optimizer.step()
    run = onnx_resume.export(model, optimizer=optimizer, loss=loss, example=(x[:2], y[:2]))

    def report() -> None:
        share = float(np.mean(run.predict(x[-TEST_ROWS:].numpy())[0].argmax(1) == labels[-TEST_ROWS:]))
        print(f"step {run.step:3}: {share:.0%} of the held-out digits are right", flush=True)

    os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
    os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    with SparkSession.builder.master("local[2]").config("spark.ui.enabled", "false").getOrCreate() as spark:
        rows = zip(x[:-TEST_ROWS].tolist(), y[:-TEST_ROWS].tolist(), strict=True)
        frame = spark.createDataFrame(list(rows), "features array<float>, label long").repartition(2).cache()
        report()
        for _ in range(ROUNDS):
            run = onnx_resume.spark.train(
                run, frame, batch_size=BATCH_SIZE, columns={"x": "features", "y": "label"}
            ).run
            report()


if __name__ == "__main__":
    main()
