"""Saves runs from fit()."""

from __future__ import annotations

import os
import traceback
from typing import Any

import keras
from typing_extensions import Unpack

from onnx_resume._background import raise_if_failed, wait_for_saves
from onnx_resume._export import save_live
from onnx_resume._failures import reporting
from onnx_resume._native import PathLike
from onnx_resume._options import ExportOptions, require_known
from onnx_resume.keras._export import Exporter
from onnx_resume.keras._version import Keras, settings_of


def _weighting_of_fit() -> dict[str, Any]:
    """Keras tells a callback nothing of these arguments."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    given = next(
        (each.f_locals for each in frames if each.f_code.co_name == "fit" and "class_weight" in each.f_locals), {}
    )
    spec = getattr(given.get("x"), "element_spec", None)
    is_weighted = given.get("sample_weight") is not None or (isinstance(spec, tuple) and len(spec) == 3)
    return {
        key: each for key, each in (("class_weight", given.get("class_weight")), ("sample_weight", is_weighted)) if each
    }


class SaveRun(keras.callbacks.Callback):  # type: ignore[misc]
    """Exports after each epoch, or after every `every` batches. `path` may hold {epoch} and {batch}, both from 1.

    The graph is built and proved once, after the first batch. Unless `wait` is set, files are written in the
    background, and all are on disk when fit() returns.
    """

    def __init__(
        self,
        path: PathLike,
        every: int | None = None,
        *,
        force: bool = False,
        wait: bool = False,
        **options: Unpack[ExportOptions],
    ) -> None:
        super().__init__()
        require_known(options)
        self.path, self.every, self.force, self.options = os.fspath(path), every, force, dict[str, Any](options)
        self.wait = wait
        self._history: dict[str, list[Any]] = {}
        self._epoch = self._batches = 0
        self._exporter: Exporter | None = None
        self._of_fit: dict[str, Any] = {}
        self._settings: list[Any] = []

    def on_train_begin(self, logs: Any = None) -> None:
        self._exporter, self._of_fit = None, _weighting_of_fit()

    def on_train_end(self, logs: Any = None) -> None:
        wait_for_saves()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch + 1

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        raise_if_failed()
        self._batches += 1
        if self._exporter is None:
            self._prepare()
        if self.every and self._batches % self.every == 0:
            self._save()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        # Keras adds this epoch to model.history only after the other callbacks.
        for name, value in (logs or {}).items():
            self._history.setdefault(name, []).append(value)
        if not self.every:
            self._save()

    def _prepare(self) -> Exporter:
        with reporting("cannot export the model"):
            self._exporter, self._settings = (
                Exporter(self.model, **self._of_fit | self.options),
                settings_of(self.model),
            )
        return self._exporter

    def _save(self) -> None:
        # A compiled step does not notice when another callback changes a layer. An eager one does.
        is_eager = self.model.run_eagerly or Keras(self.model).backend == "torch"
        exporter = self._exporter
        if exporter is None or (is_eager and settings_of(self.model) != self._settings):
            exporter = self._prepare()
        with reporting("cannot export the model"):
            run = exporter.run(self._history)
        save_live(run, self.path.format(epoch=self._epoch, batch=self._batches), force=self.force, wait=self.wait)
