"""Saves runs from transformers' Trainer."""

from __future__ import annotations

import copy
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from onnx_resume._export import export
from onnx_resume._native import Error


class SaveRun(TrainerCallback):  # type: ignore[misc]
    """Writes run.onnx into each checkpoint's folder: `trainer.add_callback(SaveRun(trainer, example))`.

    `example` is a batch as the data collator makes it, labels included. `options` go to `export`.
    """

    def __init__(self, trainer: Any, example: Any, **options: Any) -> None:
        if trainer.args.neftune_noise_alpha:
            raise Error("the Trainer adds NEFTune noise to the embeddings, which a run cannot repeat. Switch it off.")
        self.trainer, self.example, self.options = trainer, example, options

    def _forward(self, model: Any, **batch: Any) -> dict[str, Any]:
        """The Trainer's loss is not always the model's: it smooths labels, and counts them in its own way."""
        alone = copy.copy(self.trainer)
        alone.args = copy.copy(alone.args)
        alone.args.average_tokens_across_devices = False  # The other processes are not here to answer.
        _, count = alone.get_batch_samples(iter([batch]), 1, alone.args.device)
        loss, outputs = alone.compute_loss(model, batch, return_outputs=True, num_items_in_batch=count)
        return {**(outputs if hasattr(outputs, "keys") else {"outputs": outputs}), "loss": loss}

    def on_save(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if not state.is_world_process_zero:
            return
        settings = {
            "optimizer": parts["optimizer"],
            "scheduler": parts["lr_scheduler"],
            "example": self.example,
            "forward": self._forward,
            "clip_global_norm": args.max_grad_norm or 0,
            "step": state.global_step,
            "schedule_steps": state.max_steps,
        }
        export(
            parts["model"],
            Path(args.output_dir, f"checkpoint-{state.global_step}", "run.onnx"),
            **settings | self.options,
        )
