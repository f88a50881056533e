"""A live module as the proof asks it."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from onnx_resume._backends.torch import flattened, to_numbers, to_tensor
from onnx_resume._interpreter.library import NUMPY
from onnx_resume._links import Links
from onnx_resume._native import Array, UnsupportedError
from onnx_resume._proof.patches import with_attributes
from onnx_resume._proof.source import (
    FLOAT32_ROUNDING,
    Batch,
    Disturbance,
    Draws,
    LayerOutput,
    Objective,
    Pass,
    output_factors,
)
from onnx_resume.torch._capture.guards import AlteredReads
from onnx_resume.torch._capture.places import Site, described
from onnx_resume.torch._draws import with_draws
from onnx_resume.torch._modes import Modes
from onnx_resume.torch._restore import WeightCopies, distinct_tensors, is_module, restored_afterwards

# From a batch to the outputs as the graph has them, and the loss if the objective is that.
Compute = Callable[[Batch, Objective], tuple[Sequence[Tensor], "Tensor | None"]]

# The mildest comes first, since a number that matters may be a size.
_ALTERATIONS: tuple[Callable[[Tensor], Tensor], ...] = (
    lambda x: 1.5 * x + 1,
    torch.zeros_like,
    lambda x: 1e3 * (x.abs() + 1),
    lambda x: -1e3 * (x.abs() + 1),
)


@dataclass
class Setup:
    module: nn.Module
    modes: Modes
    compute: Compute
    # Between the run's weights and the module's `distinct_tensors`.
    links: Links
    # The run's names of those whose gradients are compared.
    trained: Collection[str]
    # The run's weights, if the module does not have them yet.
    state: Mapping[str, Array] | None = None
    # What `compute` calls besides the module.
    others: Sequence[Any] = ()
    # Where the graph keeps a number that the forward pass took from a tensor.
    reads: Collection[Site] = field(default_factory=set)


class ModuleSource:
    name = "PyTorch"
    is_layer = staticmethod(is_module)

    def __init__(self, setup: Setup, names: Sequence[str], copies: WeightCopies, present_modes: Modes) -> None:
        self._setup, self._names, self._copies, self._present_modes = setup, names, copies, present_modes
        self._loss_scale = 1.0
        self.rounding = FLOAT32_ROUNDING
        self.objects = [setup.module, *setup.others]
        self._targets = sorted({target for name in setup.trained for target in setup.links.targets_of[name]})
        for target in self._targets:
            if copies.tensors[target]._post_accumulate_grad_hooks:
                raise UnsupportedError(
                    f"{names[target]} has a hook that runs after its gradient is accumulated, and trying that out "
                    "could step your optimizer. Remove it for the export, or export with graph=False."
                )
        for target, terms in setup.links.terms.items() if setup.state is not None else ():
            if isinstance(tensor := copies.tensors[target], nn.Parameter):
                tensor.requires_grad_(any(term["parameter"] in setup.trained for term in terms))

    def weight(self, name: str) -> Array:
        if self._setup.state is not None:
            return self._setup.state[name]
        targets = self._setup.links.targets_of.get(name)
        return to_numbers(self._copies.saved[targets[0]] if targets else torch.zeros(()))

    def _load(self, weights: Mapping[str, Array]) -> tuple[list[Tensor], list[Tensor]]:
        """The tensors that the module now has, and their values."""
        links, state, saved = self._setup.links, self._setup.state, self._copies.saved
        values = {
            at: to_tensor(each, saved[at]) for at, each in links.there(NUMPY, {**(state or {}), **weights}).items()
        }
        values |= {at: torch.zeros_like(saved[at]) for at, terms in links.terms.items() if not terms}
        return self._copies.load(values), [values.get(at, each) for at, each in enumerate(saved)]

    def take(self, batch: Batch, weights: Mapping[str, Array], draws: Draws, objective: Objective) -> Pass:
        loaded, before = self._load(weights)
        addresses = [each.untyped_storage().data_ptr() for each in loaded]
        with with_draws(draws, loaded[0].device) as operations:
            outputs, loss = self._setup.compute(batch, objective)
            total = loss
            if total is None:
                floats = [each.float() for each in outputs if each.is_floating_point()]
                weighted = [each * to_tensor(output_factors(each.shape), each) for each in floats]
                total = torch.stack([each.sum() for each in weighted]).sum()
            variables = [loaded[target] for target in self._targets]
            found = torch.autograd.grad(total.sum() * self._loss_scale, variables, allow_unused=True)
        self.rounding = max([self.rounding, *(torch.finfo(each).eps / 2 for each in operations.coarse_types)])

        gradients = {
            target: to_numbers(gradient if self._loss_scale == 1 else gradient / self._loss_scale)
            for target, gradient in zip(self._targets, found)
            if gradient is not None
        }
        changed = {
            at: to_numbers(now.clone())
            for at, (now, old, address) in enumerate(zip(self._copies.present(), before, addresses))
            if now.numel()
            and (
                address in operations.written
                or now.untyped_storage().data_ptr() != address
                or not (isinstance(now, nn.Parameter) or torch.allclose(now, old, 0, 0, equal_nan=True))
            )
        }
        links = self._setup.links
        return Pass(
            None if loss is None else loss.item(),
            dict.fromkeys(self._setup.trained) | links.back(NUMPY, gradients),
            links.back(NUMPY, changed),
            [to_numbers(each) for each in outputs] if loss is None else [],
        )

    def _label(self, path: str) -> str:
        kind = type(self._setup.module.get_submodule(path)).__name__
        return f"'{path}' ({kind})" if path else f"the model itself ({kind})"

    def layer_of(self, weight: str) -> str:
        try:
            return self._label(self._names[self._setup.links.targets_of[weight][0]].rpartition(".")[0])
        except AttributeError:  # A hook has renamed the state dict's keys.
            return "its layer"

    def layer_outputs(self, batch: Batch, weights: Mapping[str, Array], draws: Draws) -> Sequence[LayerOutput]:
        outputs: list[tuple[str, Tensor]] = []

        def keep(path: str, _layer: Any, _inputs: Any, output: Any) -> None:
            floats = [each for each in flattened(output) if each.is_floating_point() and each.ndim > 0]
            outputs.extend((path, each.detach().clone()) for each in floats[:1])

        device = self._load(weights)[0][0].device
        with contextlib.ExitStack() as hooks, with_draws(draws, device):
            for path, layer in self._setup.module.named_modules():
                hooks.enter_context(layer.register_forward_hook(functools.partial(keep, path)))
            self._setup.compute(batch, "outputs")
        return [LayerOutput(self._label(path), to_numbers(output)) for path, output in outputs]

    def disturbances(self) -> Iterator[Disturbance]:
        setup, larger = self._setup, 2.0**20 if self.rounding != 2.0**-11 else 4.0  # float16 would overflow.
        yield Disturbance(
            functools.partial(with_attributes, self, {"_loss_scale": larger}),
            "a hook or a backward function of the model changes large gradients, as clipping does, and a graph cannot "
            "hold that. Remove it, and clip with `clip_global_norm`",
        )
        if setup.modes.is_guess:
            yield Disturbance(
                functools.partial(self._present_modes.applied, setup.module),
                "the model is in eval mode, which changes its loss, and nothing shows whether your loop trains it so. "
                "Pass training=True if the loop calls model.train(), and training=False if it does not",
            )
        for site in sorted(setup.reads):
            for alter in _ALTERATIONS:
                yield Disturbance(
                    functools.partial(AlteredReads, [site], alter),
                    f"the forward pass takes a tensor's value into Python at {described(site)}, and the graph would "
                    "keep that number forever. Leave it a tensor, with detach()",
                )


@contextlib.contextmanager
def source_of(setup: Setup) -> Iterator[ModuleSource]:
    """The module is as it was afterwards."""
    names, present_modes = list(distinct_tensors(setup.module)), Modes.of(setup.module)
    with (
        restored_afterwards(setup.module, setup.others) as copies,
        setup.modes.applied(setup.module),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        yield ModuleSource(setup, names, copies, present_modes)
