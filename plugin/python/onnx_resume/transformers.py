"""Saves runs from transformers' Trainer."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from transformers import TrainerCallback
from typing_extensions import Unpack

from onnx_resume._background import raise_if_failed, wait_for_saves
from onnx_resume._export import export_known
from onnx_resume._failures import reporting
from onnx_resume._live_state import to_json
from onnx_resume._native import UnsupportedError
from onnx_resume._options import ExportOptions, require_known
from onnx_resume.torch._trace import Trace, inner_module
from onnx_resume.torch._trainer_step import TrainerStep


class SaveRun(TrainerCallback):  # type: ignore[misc]
    """Writes run.onnx into each checkpoint's folder: `trainer.add_callback(SaveRun(trainer, example))`.

    `example` is a batch as the data collator makes it, labels included. `options` go to `export`. The model is traced
    and proved once, at the first save. Unless `wait` is set, files are written in the background, and all are on disk
    when train() returns.
    """

    def __init__(  # type: ignore[misc]
        self, trainer: Any, example: Any, *, force: bool = False, wait: bool = False, **options: Unpack[ExportOptions]
    ) -> None:
        require_known(options)
        if trainer.args.neftune_noise_alpha:
            raise UnsupportedError(
                "the Trainer adds NEFTune noise to the embeddings, which a run cannot repeat. Turn it off."
            )
        self.trainer, self.example, self.options = trainer, example, dict[str, Any](options)
        self.force, self.wait = force, wait
        self._graph: dict[str, Any] = {}
        self._accumulation = "unknown"

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._graph = {}

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # The Trainer may be about to delete older checkpoints.
        if control.should_save or control.should_evaluate or control.should_training_stop:
            wait_for_saves()
        raise_if_failed()

    on_epoch_end = on_step_end

    def on_train_end(self, *_: Any, **__: Any) -> None:
        wait_for_saves()

    def _graph_options(self, model: Any) -> dict[str, Any]:
        given: dict[str, Any] = {key: self.options[key] for key in ("graph", "loss", "forward") if key in self.options}
        if given.get("graph", True) is not True:
            return given | {"example": self.example} if not isinstance(given["graph"], Trace) else given
        example, forward = self.example, given.get("forward")
        with reporting("cannot trace the Trainer's step", calls_model=True):
            if forward is None:
                first, *others = example if isinstance(example, list) else [example]
                step = TrainerStep(self.trainer, inner_module(model), first)
                example, forward = [step.example, *map(dict, others)], step.forward
                self._accumulation = step.accumulation
            trace = Trace(inner_module(model), example, given.get("loss"), forward, self.options.get("dynamic_shapes"))
        return {"graph": trace, "loss": None, "forward": None, "dynamic_shapes": None}

    def on_save(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if not state.is_world_process_zero:
            return
        self._graph = self._graph or self._graph_options(parts["model"])
        settings = {
            "optimizer": parts["optimizer"],
            "scheduler": parts["lr_scheduler"],
            "training": True,
            "clip_global_norm": args.max_grad_norm or 0,
            "step": state.global_step,
            "schedule_steps": state.max_steps,
        }
        kept = {key: value for key, value in vars(state).items() if key != "log_history"}
        loop = {"trainer": to_json(kept), "accumulation": self._accumulation}
        path = Path(args.output_dir, f"checkpoint-{state.global_step}", "run.onnx")
        options = settings | self.options | self._graph | {"loop": loop}
        export_known(parts["model"], path, options, force=self.force, wait=self.wait or control.should_training_stop)
