"""Proves that a module of the user's trains as a run does."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor, nn

from onnx_resume._links import Fit
from onnx_resume._native import Array, Error
from onnx_resume._proof.source import Batch, Objective
from onnx_resume._proof.step import Claim, prove_port
from onnx_resume._run import Run
from onnx_resume.torch._modes import loop_modes
from onnx_resume.torch._module import ENDINGS
from onnx_resume.torch._source import Setup, source_of
from onnx_resume.torch._tensors import flattened, to_tensor

_CLAIM = Claim(
    "the module does not train as the run does",
    "Give it the run's dropout rates, frozen layers (in eval mode) and momentum of batch normalization, which in "
    "PyTorch is 1 minus Keras's. If it needs real inputs, give `example`. To go on regardless, pass prove=False.",
)


def prove_module(
    run: Run,
    module: nn.Module,
    found: Fit,
    loss: Callable[..., Tensor],
    batch: Batch,
    which: str,
    *,
    claim: Claim = _CLAIM,
    objectives: Sequence[Objective] = ("loss", "outputs"),
    training: bool | None = None,
) -> None:
    """The module need not have the run's weights yet. `batch` is in the run's layout."""
    like = next(weight for weight in module.parameters() if weight.is_floating_point())

    def on_device(array: Array) -> Tensor:
        return to_tensor(array, like) if array.dtype.kind == "f" else to_tensor(array).to(like.device)

    def compute(batch: Batch, objective: Objective) -> tuple[Sequence[Tensor], Tensor | None]:
        output = module(*(on_device(found.inputs.there(batch[name])) for name in run.inputs))
        pairs = list(zip(flattened(output), found.outputs))
        outputs = [ENDINGS[ending](each if axis is None else each.movedim(axis, -1)) for each, (axis, ending) in pairs]
        if objective != "loss":
            return outputs, None
        targets = [on_device(batch[name]) for name in run.targets]
        for index, (own, (axis, _)) in enumerate(pairs if len(targets) == len(pairs) else ()):
            if axis is not None and targets[index].ndim == own.ndim:
                targets[index] = targets[index].movedim(-1, axis)
        return outputs, loss(output, *targets)

    # A module that comes in eval mode may stay so in the user's loop, if that is how the run trains.
    refusals = []
    for modes in dict.fromkeys(
        loop_modes(module, each) for each in ([True, module.training] if training is None else [training])
    ):
        try:
            with source_of(Setup(module, modes, compute, found.links, run._trained, run.state())) as source:
                return prove_port(run, source, batch, which, objectives, claim)
        except Error as error:
            refusals.append(error)
    raise refusals[0]
