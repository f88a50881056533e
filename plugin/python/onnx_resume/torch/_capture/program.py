"""Captures a module's training step with `torch.export`."""

from __future__ import annotations

import contextlib
import io
import itertools
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export.graph_signature import InputKind
from torch.fx.experimental import _config as shape_config

from onnx_resume._axes import Shapes
from onnx_resume._failures import REFUSALS, reporting
from onnx_resume._native import UnsupportedError, ask
from onnx_resume.torch._capture.backward import hooked
from onnx_resume.torch._capture.guards import Guards
from onnx_resume.torch._capture.places import Site
from onnx_resume.torch._capture.recorder import Recorder
from onnx_resume.torch._capture.replay import Replay
from onnx_resume.torch._capture.sizes import Simplifier, Sizes
from onnx_resume.torch._capture.writer import Scope, Writer, dtype_name
from onnx_resume.torch._example import Example
from onnx_resume.torch._modes import loop_modes
from onnx_resume.torch._restore import WeightCopies, distinct_tensors, restored_afterwards

_OLDEST = (2, 14)


@dataclass
class Program:
    graph: dict[str, Any]
    constants: dict[str, Tensor]
    # Where the graph keeps a number that the forward pass took from a tensor.
    reads: set[Site]
    # Whether it does something in training that the library cannot leave out of the inference model by itself.
    has_training_parts: bool


class _Function(nn.Module):
    """It holds no tensors, so `torch.export` leaves the user's module alone."""

    def __init__(self, function: Callable[[Sequence[Tensor]], Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, tensors: Sequence[Tensor]) -> Any:
        return self.function(tensors)


class _Step:
    """From the batch and the state dict as one list, to the outputs, the loss and the checks."""

    def __init__(self, module: nn.Module, example: Example, copies: WeightCopies, guards: Guards) -> None:
        self._module, self._example, self._copies, self.guards = module, example, copies, guards
        self.output_names: list[str] = []
        self.moves_floats = False

    def __call__(self, tensors: Sequence[Tensor]) -> Any:
        batch, state = dict(zip(self._example.tensors, tensors)), tensors[len(self._example.tensors) :]
        norms = [each for each in self._module.modules() if isinstance(each, nn.modules.batchnorm._BatchNorm)]
        counters: list[Any] = [each.num_batches_tracked for each in norms if each.momentum is None]
        recorder = Recorder(self.guards, Simplifier(batch, self._example.demanded), counters)
        self.guards.follow([*batch.values(), *(each for each in state if each.requires_grad)])
        own = self._copies.present()
        hooks = [list((tensor._backward_hooks or {}).values()) for tensor in own]
        with recorder.recording():
            for tensor, given, its_hooks in zip(own, state, hooks):
                recorder.replace(tensor, hooked(given, its_hooks) if its_hooks and given.requires_grad else given)
            outputs, loss = self._example.call(self._module, batch)
            for before, assigned in zip(own, self._copies.present()):
                if assigned is not before:
                    before.copy_(assigned.detach())
        self.moves_floats = any(each._version > 0 and each.is_floating_point() for each in state)
        named = {"output" if len(outputs) == 1 else f"output_{i}": each for i, each in enumerate(outputs)}
        named |= {} if loss is None else {"loss": loss}
        named |= {f"check/{index}": holds for index, (holds, _) in enumerate(self.guards.checks)}
        self.output_names = list(named)
        return tuple(map(recorder.present, named.values()))


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """PyTorch logs each guard that it settles with the example, and prints the graph so far when it gives up."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


def _axis_names(sizes: Sizes) -> dict[Any, str]:
    names: dict[Any, str] = {}
    for symbol, (name, axis) in sizes.axes.items():
        of_rows = f"{name}_rows" if "batch" in names.values() else "batch"
        names[symbol] = f"{name}_length" + (f"_{axis}" if axis > 1 else "") if axis > 0 else of_rows
    return names


def _first_use(tensor: fx.Node) -> int:
    users = {user for user in tensor.users if "sym_size" not in str(user.target)}
    return next((at for at, node in enumerate(tensor.graph.nodes) if node in users), len(tensor.graph.nodes))


def _written(exported: Any, step: _Step, batch_names: Sequence[str], state: Mapping[str, bool], prefix: str) -> Program:
    kinds = zip(exported.graph.find_nodes(op="placeholder"), exported.graph_signature.input_specs)
    given = [node for node, spec in kinds if spec.kind == InputKind.USER_INPUT]
    batch = {name: node.meta["val"] for name, node in zip(batch_names, given)}
    # A size is taken from the input that is read first, so that the outputs do not come to need a target.
    by_use = sorted(zip(batch_names, given), key=lambda pair: _first_use(pair[1]))
    sizes = Sizes(
        given[0].meta["val"].fake_mode.shape_env, {name: batch[name] for name, _ in by_use}, step.guards.on_sizes
    )
    writer, axis_names = Writer(sizes, set(ask(None, "aten_operators")[0]), prefix), _axis_names(sizes)
    names = iter([*batch_names, *(f"%state/{name}" for name in state)])
    inputs = [
        {"value": next(names)}
        if spec.kind == InputKind.USER_INPUT
        else writer.constant(exported.constants[spec.target])
        for spec in exported.graph_signature.input_specs
    ]
    results = writer.graph(exported.graph_module, inputs, Scope())
    outputs = dict(zip(step.output_names, results[-len(step.output_names) :]))
    messages = {f"check/{index}": message for index, (_, message) in enumerate(step.guards.checks)}
    for index, (condition, message) in enumerate(sizes.conditions().items()):
        outputs[name := f"check/batch/size_{index}"], messages[name] = writer.expression(condition), message
    graph = {
        "inputs": [
            {"name": name, "dtype": dtype_name(tensor.dtype)}
            | {"shape": [axis_names.get(each, each) for each in map(sizes.of_input, tensor.shape)]}
            for name, tensor in batch.items()
        ],
        "state": {f"%state/{name}": {"name": name, "is_trained": is_trained} for name, is_trained in state.items()},
        "nodes": writer.nodes,
        "outputs": outputs,
        "messages": messages,
    }
    return Program(graph, writer.constants, step.guards.reads, step.moves_floats or writer.draws_noise)


def _exported(module: nn.Module, example: Example, others: Sequence[Any], keeps_floats: bool, prefix: str) -> Program:
    names, device = list(distinct_tensors(module)), next(module.parameters()).device
    with (
        restored_afterwards(module, others, through_code=True) as copies,
        torch.enable_grad(),
        # Operators then keep no guard for a shortcut that depends on strides or on a size of 1.
        shape_config.patch(backed_size_oblivious=True),  # type: ignore[attr-defined]
        torch.compiler.set_stance("force_eager"),
        quietly(),
    ):
        state = [each.detach().requires_grad_(each.requires_grad) for each in copies.load({})]
        batch = [each.detach().to(device, copy=True).contiguous() for each in example.tensors.values()]
        step = _Step(module, example, copies, Guards(Replay(batch + state), keeps_floats=keeps_floats))
        shapes = [dict.fromkeys(example.varying(name), torch.export.Dim.AUTO) for name in example.tensors] + [
            None
        ] * len(state)
        exported = torch.export.export(_Function(step), (batch + state,), dynamic_shapes=(shapes,), strict=False)
        return _written(
            exported,
            step,
            list(example.tensors),
            {name: each.requires_grad for name, each in zip(names, state)},
            prefix,
        )


def _attempted(module: nn.Module, example: Example, others: Sequence[Any], prefix: str) -> Program:
    doubled = example.with_two_rows()
    *attempts, last = itertools.product(
        [example] if doubled.tensors is example.tensors else [doubled, example], (True, False)
    )
    for batch, keeps_floats in attempts:
        with contextlib.suppress(Exception):
            return _exported(module, batch, others, keeps_floats, prefix)
    remedy = "Check `example`; or pass your own graph as `graph`, or graph=False."
    with reporting("PyTorch cannot export the model", UnsupportedError, remedy, calls_model=True):
        return _exported(module, last[0], others, last[1], prefix)


def _served(program: Program) -> dict[str, Any]:
    return {name: value for name, value in program.graph["outputs"].items() if name.startswith("output")}


def capture(module: nn.Module, example: Example, others: Sequence[Any]) -> Program:
    if tuple(map(int, torch.__version__.split(".")[:2])) < _OLDEST:
        raise UnsupportedError(
            f"capturing a module needs PyTorch 2.14 or later, and this is {torch.__version__}. Save a checkpoint, and "
            "export that with an ONNX graph; or pass such a graph as `graph`."
        )
    program = _attempted(module, example, others, "%")
    if not program.has_training_parts:
        return program
    # As with stochastic depth. A model may also have other outputs in eval mode, or need other inputs.
    with loop_modes(module, training=False).applied(module), contextlib.suppress(*REFUSALS):
        serving = _attempted(module, example, others, "%serving/")
        if _served(serving).keys() == _served(program).keys() and serving.graph["inputs"] == program.graph["inputs"]:
            program.graph["serving"] = {"nodes": serving.graph["nodes"], "outputs": _served(serving)}
            program.constants |= serving.constants
    return program


class _WithWeights(nn.Module):
    def __init__(self, function: Callable[..., list[Tensor]], weights: Sequence[Tensor]) -> None:
        super().__init__()
        self.function, self.weights = function, nn.ParameterList(weights)

    def forward(self, **batch: Tensor) -> list[Tensor]:
        return self.function(list(self.weights), batch, self.training)


def capture_function(
    function: Callable[..., list[Tensor]], weights: Sequence[Tensor], batch: Mapping[str, Tensor], shapes: Shapes
) -> Program:
    """`function(weights, batch, is_training)` gives the loss and the outputs. The weights are named weights.<i>."""
    module, example = _WithWeights(function, weights), Example(batch, None)
    example.demand([example], {name: [isinstance(size, str) for size in shape] for name, shape in zip(batch, shapes)})
    program = _attempted(module, example, [], "%")
    serving = _attempted(module.eval(), example, [], "%serving/")
    program.graph["serving"] = {"nodes": serving.graph["nodes"], "outputs": _served(serving)}
    program.constants |= serving.constants
    return program
