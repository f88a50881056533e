"""Exports a module's graph with nothing lost that training needs."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from onnx_resume._failures import reporting
from onnx_resume._native import UnsupportedError
from onnx_resume.torch._example import Example
from onnx_resume.torch._guards import Guards, Site
from onnx_resume.torch._restore import restored_afterwards
from onnx_resume.torch._trace_fixups import TraceFixups


class _Traced(nn.Module):
    """From the example's tensors as a list, to the outputs, the loss and the checks."""

    def __init__(self, model: nn.Module, example: Example, names: Sequence[str]) -> None:
        super().__init__()
        self.model, self.example, self.names = model, example, names
        self.guards = Guards()
        self.output_names: list[str] = []

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        self.guards.follow(tensors)
        with TraceFixups(), self.guards:
            outputs, loss = self.example.call(self.model, self.example.tensors | dict(zip(self.names, tensors)))
        named = {"output" if len(outputs) == 1 else f"output_{i}": each for i, each in enumerate(outputs)}
        named |= {} if loss is None else {"loss": loss}
        named |= {name: holds for name, (holds, _) in self.guards.named_checks().items()}
        self.output_names = list(named)
        return tuple(named.values())


def _dynamic_axes(examples: Sequence[Example]) -> dict[str, dict[int, str]]:
    """The rows, the length of ids, and whatever differs between the examples."""
    axes: dict[str, dict[int, str]] = {}
    rows: dict[tuple[int, ...], str] = {}
    for name, tensor in examples[0].tensors.items():
        for axis, extents in enumerate(zip(*(each.tensors[name].shape for each in examples))):
            if axis == 0:
                axes[name] = {0: rows.setdefault(extents, f"{name}_rows" if rows else "batch")}
            elif len(set(extents)) > 1 or (tensor.ndim == 2 and not tensor.is_floating_point()):
                axes[name][axis] = f"{name}_length" + (f"_{axis}" if axis > 1 else "")
    return axes


def export_graph(module: nn.Module, examples: Sequence[Example], others: Sequence[Any], path: Path) -> set[Site]:
    """Traces the first example. Parameters are inputs. Returns where a tensor's value became a constant."""
    import onnx

    tensors, device = examples[0].tensors, next(module.parameters()).device
    traced = _Traced(module, examples[0], list(tensors))
    with restored_afterwards(module, others) as copies, warnings.catch_warnings(), torch.enable_grad():
        warnings.simplefilter("ignore")
        copies.load({})
        remedy = "Check `example`; or pass a graph of your own as `graph`, or graph=False."
        with reporting("PyTorch cannot export the model", UnsupportedError, remedy, calls_model=True):
            torch.onnx.export(
                traced,
                tuple(each.detach().to(device, copy=True) for each in tensors.values()),
                path,
                dynamo=False,
                training=torch.onnx.TrainingMode.PRESERVE,
                do_constant_folding=False,
                export_params=False,
                opset_version=17,
                input_names=list(tensors),
                dynamic_axes=_dynamic_axes(examples),
            )

    model = onnx.load(path)
    for output, name in zip(model.graph.output, traced.output_names):
        model.graph.node.append(onnx.helper.make_node("Identity", [output.name], [name]))
        output.name = name
    for name, (_, message) in traced.guards.named_checks().items():
        model.metadata_props.add(key=name, value=message)
    model.metadata_props.add(key="onnx_resume.mended")
    onnx.save(model, path)
    return traced.guards.reads
