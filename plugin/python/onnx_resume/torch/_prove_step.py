"""Proves that a run's step is a live module's."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import Tensor, nn

from onnx_resume._backends.torch import flattened, to_input, to_numbers, to_tensor
from onnx_resume._failures import REFUSALS
from onnx_resume._links import Fit, Links
from onnx_resume._native import UnsupportedError
from onnx_resume._proof.record import Record
from onnx_resume._proof.source import Batch, Objective
from onnx_resume._proof.step import Wording, prove_resume, prove_step
from onnx_resume._run import Run
from onnx_resume.torch._call import Call
from onnx_resume.torch._capture.places import Site
from onnx_resume.torch._example import Example
from onnx_resume.torch._modes import Modes, loop_modes
from onnx_resume.torch._module import ENDINGS
from onnx_resume.torch._restore import distinct_tensors
from onnx_resume.torch._source import Setup, source_of

_EXPORT = Wording(
    "the exported step does not train as the model does",
    "Change that part of the model, or export with graph=False and resume in your own module.",
    UnsupportedError,
)
_RESUME = Wording(
    "the module does not train as the run does",
    "Give it the run's dropout rates, frozen layers (in eval mode) and momentum of batch normalization, which in "
    "PyTorch is 1 minus Keras's. If it needs real inputs, give `example`. To resume anyway, pass prove=False.",
)


def prove_examples(
    run: Run,
    module: nn.Module,
    modes: Modes,
    examples: Sequence[Example],
    names: dict[str, str],
    trained: Collection[int],
    objective: Objective,
    others: Sequence[Any],
    reads: Collection[Site] = (),
) -> Record:
    """`names` go from the example's tensors to the run's inputs and targets. `trained` are the ids of weights."""
    tensors = list(distinct_tensors(module).values())
    weights = [parameter["name"] for parameter in run.description["parameters"]][: len(tensors)]
    like = examples[0].tensors

    def compute(batch: Batch, asked: Objective) -> tuple[Sequence[Tensor], Tensor | None]:
        given = {key: to_tensor(batch[names.get(key, key)]).to(tensors[0].device, like[key].dtype) for key in like}
        outputs, loss = examples[0].call(module, given)
        return outputs[: len(run.outputs)], loss if asked == "loss" else None

    batches = [{names.get(key, key): to_numbers(value) for key, value in each.tensors.items()} for each in examples]
    compared = [name for name, tensor in zip(weights, tensors) if id(tensor) in trained]
    with source_of(Setup(module, modes, compute, Links.identity(weights), compared, None, others, reads)) as source:
        return prove_step(run, source, batches, objective, _EXPORT)


def prove_resumed_module(
    run: Run,
    module: nn.Module,
    found: Fit,
    call: Call,
    loss: Callable[..., Tensor],
    batch: Batch,
    which: str,
    wording: Wording = _RESUME,
    objectives: Sequence[Objective] = ("loss", "outputs"),
    training: bool | None = None,
) -> None:
    """The module need not have the run's weights yet. `batch` is in the run's layout."""
    like = next(weight for weight in module.parameters() if weight.is_floating_point())

    def compute(batch: Batch, objective: Objective) -> tuple[Sequence[Tensor], Tensor | None]:
        given = {name: found.inputs.there(array) if name in run.inputs else array for name, array in batch.items()}
        output, own_loss = call(module, {name: to_input(array, like) for name, array in given.items()})
        pairs = list(zip(flattened(output), found.outputs))
        outputs = [ENDINGS[ending](each if axis is None else each.movedim(axis, -1)) for each, (axis, ending) in pairs]
        if objective != "loss":
            return outputs, None
        if own_loss is not None:
            return outputs, own_loss
        targets = [to_input(batch[name], like) for name in run.targets]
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
                return prove_resume(run, source, batch, which, objectives, wording)
        except REFUSALS as error:
            refusals.append(error)
    raise refusals[0]
