"""Saves runs from Lightning's Trainer."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, callbacks
from lightning.pytorch.utilities.model_helpers import is_overridden
from typing_extensions import Unpack

from onnx_resume._background import raise_if_failed, wait_for_saves
from onnx_resume._export import export_known
from onnx_resume._failures import reporting
from onnx_resume._native import InvalidError, PathLike, UnsupportedError
from onnx_resume._options import ExportOptions, require_known
from onnx_resume._proof.patches import with_attributes
from onnx_resume._proof.source import Draws
from onnx_resume._proof.step import ALL_KEPT
from onnx_resume.torch._draws import with_draws
from onnx_resume.torch._restore import restored_afterwards
from onnx_resume.torch._trace import Trace

# Each can change what an update does.
_HOOKS = ("backward", "on_after_backward", "on_before_optimizer_step", "configure_gradient_clipping", "optimizer_step")
_HOOKS += ("lr_scheduler_step", "optimizer_zero_grad")  # type: ignore[assignment]
_CALLBACKS = (callbacks.StochasticWeightAveraging, callbacks.BaseFinetuning, callbacks.ModelPruning)


@contextlib.contextmanager
def _without_logging(module: LightningModule) -> Iterator[None]:
    with with_attributes(module, dict.fromkeys(("log", "log_dict"), lambda *_, **__: None)):
        yield


def _training_step(module: LightningModule, batch: Any, index: int = 0) -> Any:
    takes_index = module.training_step.__code__.co_argcount > 2
    with _without_logging(module):
        return module.training_step(batch, *[index] * takes_index)


def _require_timeless(trainer: Any, module: LightningModule, batch: Any) -> None:
    """A graph would keep the counts that `training_step` reads."""
    losses = set()
    for count in (0, 1, 6, 1000, 10**7 + 1):
        with (
            restored_afterwards(module) as copies,
            with_attributes(type(trainer), {"global_step": count, "current_epoch": count}),
            with_draws(Draws(ALL_KEPT), module.device),
            torch.enable_grad(),
        ):
            copies.load({})
            result = _training_step(module, batch, count)
            losses.add(float((result["loss"] if isinstance(result, dict) else result).detach()))
    if not math.isclose(min(losses), max(losses), rel_tol=1e-5):
        raise UnsupportedError(
            "the loss of training_step depends on batch_idx, global_step or current_epoch, which a graph would keep "
            "as they are now. Count in a buffer of the module; or pass graph=False."
        )


class SaveRun(Callback):
    """Saves the run after each epoch, or after `every` updates: `Trainer(callbacks=[SaveRun("run_{step}.onnx")])`.

    `path` may hold {epoch} and {step}. The graph is that of `training_step`, traced and proved once, on `example` or
    else on the batch before the first save. `options` go to `export`. Unless `wait` is set, files are written in the
    background, and all are on disk when fit() returns.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        every: int | None = None,
        force: bool = False,
        wait: bool = False,
        **options: Unpack[ExportOptions],
    ) -> None:
        require_known(options)
        if every is not None and every < 1:
            raise InvalidError(f"`every` is {every}. Give a number of updates, or None to save after each epoch.")
        self.path, self.every, self.force, self.options = os.fspath(path), every, force, dict[str, Any](options)
        self.wait = wait
        self._graph: dict[str, Any] = {}
        self._seen_step = 0

    def on_train_start(self, trainer: Any, pl_module: LightningModule) -> None:
        """A job that cannot be saved fails now, and not after an epoch."""
        self._graph, self._seen_step = {}, trainer.global_step
        others = [name for name in _HOOKS if is_overridden(name, pl_module)]
        others += [type(each).__name__ for each in trainer.callbacks if isinstance(each, _CALLBACKS)]
        others += [type(each).__name__ for each in trainer.callbacks if "Accumulation" in type(each).__name__]
        if others and not self.options.get("plain_loop"):
            raise UnsupportedError(
                f"{', '.join(others)} may change what an update does, and a run would not repeat that. If nothing is "
                "changed, as when it only logs, pass plain_loop=True."
            )
        if not pl_module.automatic_optimization and self.options.get("graph", True) is not False:
            raise UnsupportedError("under manual optimization, training_step has no one loss. Pass graph=False.")
        if trainer.gradient_clip_val and trainer.gradient_clip_algorithm == "value":
            raise UnsupportedError('a run from PyTorch clips only by norm. Use gradient_clip_algorithm="norm".')
        self._period(trainer)

    def on_train_end(self, *_: Any) -> None:
        wait_for_saves()

    def on_exception(self, *_: Any) -> None:
        wait_for_saves()

    @staticmethod
    def _period(trainer: Any) -> int | None:
        """The updates for one step of the schedulers, if that is more than one."""
        configs = [each for each in trainer.lr_scheduler_configs if not each.reduce_on_plateau]
        paces = {(each.interval, each.frequency) for each in configs}
        if not trainer.lightning_module.automatic_optimization or paces <= {("step", 1)}:
            return None
        (interval, frequency), *others = paces
        if others or interval == "step" or math.isinf(trainer.num_training_batches):
            raise UnsupportedError(
                "a run steps all schedulers after each update, or all after epochs of a known length. Set them so."
            )
        return int(math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches) * frequency)

    def _graph_options(self, trainer: Any, module: LightningModule, batch: Any) -> dict[str, Any]:
        if self.options.get("graph", True) is not True:
            return {}
        example, loss, forward = (self.options.get(key) for key in ("example", "loss", "forward"))
        with reporting("cannot trace training_step", calls_model=True):
            if loss is None and forward is None:
                batch = batch if example is None else example
                _require_timeless(trainer, module, batch)
                example, forward = {"batch": batch}, _training_step
            trace = Trace(module, example, loss, forward, self.options.get("dynamic_shapes"))
        return {"graph": trace} | dict.fromkeys(("example", "loss", "forward", "dynamic_shapes"))

    def on_train_batch_end(
        self, trainer: Any, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        raise_if_failed()
        before, step = self._seen_step, trainer.global_step
        self._seen_step = step
        is_due = (
            step // self.every > before // self.every
            if self.every
            else trainer.is_last_batch or batch_idx + 1 == trainer.num_training_batches
        )
        if not is_due or not trainer.is_global_zero:
            return
        self._graph = self._graph or self._graph_options(trainer, pl_module, batch)
        settings = {
            "optimizer": trainer.optimizers,
            "scheduler": [each.scheduler for each in trainer.lr_scheduler_configs],
            "scaler": getattr(trainer.precision_plugin, "scaler", None),
            "training": True,
        }
        if pl_module.automatic_optimization:
            settings |= {"step": step, "clip_global_norm": trainer.gradient_clip_val or 0}
        if period := self._period(trainer):
            settings["steps_per_epoch"] = period
        length = 0 if math.isinf(trainer.num_training_batches) else trainer.num_training_batches
        loop = {"lightning": {"batches_per_epoch": length, "accumulated": trainer.accumulate_grad_batches}}
        path = self.path.format(epoch=trainer.current_epoch + 1, step=step)
        export_known(
            pl_module, path, settings | self.options | self._graph | {"loop": loop}, force=self.force, wait=self.wait
        )
