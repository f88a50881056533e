"""The loss of one update of transformers' Trainer, as a function of the update's whole batch."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from onnx_resume._native import UnsupportedError
from onnx_resume._proof.source import Draws
from onnx_resume._proof.step import ALL_KEPT
from onnx_resume.torch._capture.guards import require
from onnx_resume.torch._draws import with_draws
from onnx_resume.torch._restore import restored_afterwards

Batch = Mapping[str, Any]
_IGNORED_LABEL = -100


class _Accelerator:
    """Keeps each loss, in place of its backward pass."""

    def __init__(self, real: Any) -> None:
        self._real = real
        self.losses: list[Tensor] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def backward(self, loss: Tensor, **options: Any) -> None:
        divides = options.get("scale_wrt_gas", True)
        self.losses.append(loss / self._real.gradient_accumulation_steps if divides else loss)


def _rows(batch: Batch) -> Any:
    return next(each for each in batch.values() if isinstance(each, Tensor)).shape[0]


def _repeated(batch: Batch, rows: int) -> dict[str, Any]:
    picked = [row % _rows(batch) for row in range(rows)]
    return {
        key: each[picked] if isinstance(each, Tensor) else [each[at] for at in picked] for key, each in batch.items()
    }


class TrainerStep:
    """`forward` and `example` are for `export`.

    The Trainer adds up the losses of several batches, on several devices. That may be the loss of their union, or a
    multiple of it, or neither. It depends on the model and on the version, so each is tried.
    """

    def __init__(self, trainer: Any, model: nn.Module, example: Batch) -> None:
        self._trainer, self._size, self._devices = trainer, trainer.args.train_batch_size, trainer.args.world_size
        self._parts = trainer.args.gradient_accumulation_steps * self._devices
        self.forward: Callable[..., Any] = self._whole
        self.example = dict(example)
        # How the losses of an update's batches add up. See plugin/trainer/shares.h.
        self.accumulation = self._counted_labels(example)
        if self._parts > 1:
            with restored_afterwards(model, [self]) as copies:
                chosen = self._chosen(model, copies.load)
            self.forward, self.example = chosen

    def _counted_labels(self, batch: Batch) -> str:
        alone = copy.copy(self._trainer)
        alone.args = copy.copy(alone.args)
        alone.args.average_tokens_across_devices = False
        _, count = alone.get_batch_samples(iter([batch]), 1, alone.args.device)
        if count is None or not isinstance(labels := batch.get("labels"), Tensor):
            return ""
        # A row that begins with a label tells the two apart.
        full = {**batch, "labels": torch.zeros_like(labels)}
        count = int(alone.get_batch_samples(iter([full]), 1, alone.args.device)[1])
        return {labels.numel(): "labels", labels[..., 1:].numel(): "shifted_labels"}.get(count, "unknown")

    def _stepped(self, model: nn.Module, parts: Sequence[Batch]) -> dict[str, Any]:
        """What the Trainer's own `training_step` would differentiate, with the model's outputs."""
        alone, outputs = copy.copy(self._trainer), []
        alone.args, alone.accelerator = copy.copy(alone.args), _Accelerator(alone.accelerator)
        alone.optimizer, averages = None, alone.args.average_tokens_across_devices

        def compute_loss(*args: Any, **options: Any) -> Any:
            loss, output = type(alone).compute_loss(alone, *args, **options | {"return_outputs": True})
            outputs.append(dict(output) if hasattr(output, "keys") else {"outputs": output})
            return loss

        alone.compute_loss = compute_loss
        for own in filter(None, (parts[device :: self._devices] for device in range(self._devices))):
            counted, alone.current_gradient_accumulation_steps = parts if averages else own, len(own)
            alone.args.average_tokens_across_devices = False  # The other processes are not here to answer.
            _, count = alone.get_batch_samples(iter(counted), len(counted), alone.args.device)
            alone.args.average_tokens_across_devices = averages
            for part in own:
                alone.training_step(model, dict(part), count)
        if not (losses := alone.accelerator.losses):
            raise UnsupportedError(
                "the Trainer's training_step never calls accelerator.backward. Pass `forward`, or graph=False."
            )
        return {**(outputs[0] if outputs else {}), "loss": sum(losses[1:], losses[0]) / self._devices}

    def _whole(self, model: nn.Module, **batch: Any) -> dict[str, Any]:
        return self._stepped(model, [batch])

    def _split(self, batch: Batch, parts: int) -> list[Batch]:
        starts = range(0, parts * self._size, self._size)
        return [{key: each[start : start + self._size] for key, each in batch.items()} for start in starts]

    def _in_parts(self, model: nn.Module, **batch: Any) -> dict[str, Any]:
        most, rows = self._parts * self._size, _rows(batch)
        require(
            (rows + self._size - 1) // self._size == self._parts,
            f"the Trainer's loss depends on how an update is split, so a step takes {self._parts} batches of "
            f"{self._size} rows as one. Give it {most} rows.",
        )
        # For serving, the graph keeps the outputs for all rows.
        return self._whole(model, **batch) | {"loss": self._stepped(model, self._split(batch, self._parts))["loss"]}

    def _multiplied(self, factor: Callable[[Any], Any]) -> Callable[..., Any]:
        def forward(model: nn.Module, **batch: Any) -> dict[str, Any]:
            rows, unit = _rows(batch), self._size * self._devices
            require(
                rows % unit * (rows // unit if self._devices == 1 else 1) == 0,
                f"the Trainer takes the mean of each batch of {self._size} rows by itself. Give a multiple of {unit} "
                "rows.",
            )
            require(
                (batch["labels"] != _IGNORED_LABEL).all(),
                "a label is -100, and the Trainer takes the mean of each batch by itself. Leave that row out.",
            )
            result = self._whole(model, **batch)
            return result | {"loss": result["loss"] * factor((rows + self._size - 1) // self._size)}

        return forward

    def _chosen(self, model: nn.Module, reset: Callable[[Mapping[int, Tensor]], Any]) -> tuple[Any, dict[str, Any]]:
        parts, labels = min(self._parts, 2 * self._devices), self.example.get("labels")
        by_token = isinstance(labels, Tensor) and labels.ndim > 1 and not labels.is_floating_point()

        def ratio(batch: Batch) -> float:
            reset({})
            with with_draws(Draws(ALL_KEPT), next(model.parameters()).device), torch.no_grad():
                return float(
                    self._stepped(model, self._split(batch, parts))["loss"] / self._whole(model, **batch)["loss"]
                )

        def is_near(value: float, expected: float) -> bool:
            return math.isclose(
                value, expected, rel_tol=1e-2 if self._trainer.args.bf16 or self._trainer.args.fp16 else 1e-5
            )

        if by_token:
            # Very unequal batches show whether each token has the same weight.
            uneven = _repeated(self.example, parts * self._size)
            first = uneven["labels"][: self._size].view(-1)
            first[(first != _IGNORED_LABEL).cumsum(0) > 2] = _IGNORED_LABEL
            if is_near(ratio(uneven), 1):
                return self._whole, self.example
        elif isinstance(labels, Tensor):
            unit, found = self._size * self._devices, ratio(_repeated(self.example, parts * self._size))
            factors: list[Callable[[Any], Any]] = [lambda count: count, lambda _: self._devices]
            for factor in (each for each in factors if is_near(found, each(parts))):
                self.accumulation = "sum" if factor is factors[0] else ""
                return self._multiplied(factor), _repeated(self.example, unit)
        return self._in_parts, _repeated(self.example, self._parts * self._size)
