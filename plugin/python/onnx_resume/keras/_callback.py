"""Saves runs from fit()."""

from __future__ import annotations

import os
from typing import Any

import keras

from onnx_resume._export import export
from onnx_resume._native import PathLike


class SaveRun(keras.callbacks.Callback):  # type: ignore[misc]
    """Exports after each epoch, or after every `every` batches. `path` may hold {epoch} and {batch}, both from 1."""

    def __init__(self, path: PathLike, every: int | None = None, **options: Any) -> None:
        super().__init__()
        self.path, self.every, self.options = os.fspath(path), every, options
        self._history: dict[str, list[Any]] = {}
        self._epoch = self._batches = 0

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch + 1

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._batches += 1
        if self.every and self._batches % self.every == 0:
            self._save()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        # Keras adds this epoch to model.history only after the other callbacks.
        for name, value in (logs or {}).items():
            self._history.setdefault(name, []).append(value)
        if not self.every:
            self._save()

    def _save(self) -> None:
        export(
            self.model, self.path.format(epoch=self._epoch, batch=self._batches), history=self._history, **self.options
        )
