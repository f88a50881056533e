"""A run's graph as a torch module, and its loss as a function."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from onnx_resume._backends.torch import flattened, library_on, to_tensor
from onnx_resume._interpreter.forward import Forward
from onnx_resume._interpreter.program import MOST_ON_HOST, Node
from onnx_resume._native import Error, InvalidError, UnsupportedError
from onnx_resume._run import Run
from onnx_resume.torch._optimizers import track_lookup

# What a user's module may leave to the loss.
ENDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "": lambda x: x,
    "Softmax": lambda x: x.softmax(-1),
    "Sigmoid": torch.sigmoid,
}


class Graph(nn.Module):
    """The run's nodes and constants, without its weights."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self.program = Forward(run)
        # As buffers they follow the module's device and type.
        for index, array in enumerate(self.program.constants):
            if array.size > MOST_ON_HOST or (array.dtype.kind == "f" and array.ndim):
                self.register_buffer(f"constant_{index}", torch.from_numpy(array), persistent=False)

    def compute(self, values: Mapping[str, Tensor], wanted: Sequence[str], device: torch.device) -> dict[str, Tensor]:
        program, library = self.program, library_on(device)
        checks = [check for check in program.checks if check in wanted]

        def constant(index: int) -> Any:
            return self._buffers.get(f"constant_{index}", program.constants[index])

        def watch(node: Node, result: Any) -> None:
            # At once, since a later node may break on such a batch.
            if node["outputs"][0] in checks:
                program.require(library, {node["outputs"][0]: result}, node["outputs"][:1])

        try:
            return program.compute(library, program.settings | dict(values), wanted, constant, watch)
        except torch.cuda.OutOfMemoryError:
            raise
        except (RuntimeError, IndexError) as error:
            for check in checks:
                with contextlib.suppress(RuntimeError, IndexError):
                    program.compute(library, program.settings | dict(values), [check], constant, watch)
            raise InvalidError(f"the run's graph cannot take this batch: {error}") from error

    def loss(
        self, known: Mapping[str, Tensor], targets: Sequence[Any], device: torch.device, checks: Sequence[str]
    ) -> Tensor:
        program = self.program
        if len(targets) != len(program.targets):
            raise InvalidError(f"the loss takes the model's output and then {program.targets}.")
        given = program.as_inputs(library_on(device), program.targets, targets)
        try:
            return self.compute({**known, **given}, [program.loss, *checks], device)[program.loss]
        except KeyError as missing:
            raise UnsupportedError(
                f"the run's loss also reads {missing} inside the model, as a mask or an activity regularizer "
                "does. Write the loss yourself."
            ) from None

    def behind(self, predictions: Sequence[Tensor], left_out: Sequence[str]) -> dict[str, Tensor]:
        """The values at the graph's outputs, and the logits behind them, which a loss may read instead."""
        values = {}
        for name, prediction, missing in zip(self.program.predictions, predictions, left_out):
            last = next((node for node in self.program.nodes if name in node["outputs"]), None)
            activation = last["op"] if last else ""
            if last and missing == activation:
                values[last["inputs"][0]] = prediction
                continue
            values[name] = ENDINGS[missing](prediction)
            if last and activation == "Sigmoid":
                values[last["inputs"][0]] = prediction.logit(1e-7)
            elif last and activation == "Softmax":
                values[last["inputs"][0]] = prediction.clamp_min(1e-37).log()
        return values


class GraphModule(nn.Module):
    """Computes a run's graph with PyTorch's operators. Its state dict has the run's names, with dots for slashes."""

    def __init__(self, run: Run, trained: set[str]) -> None:
        super().__init__()
        self._graph = Graph(run)
        self._graph.program.require_operators("PyTorch", "Pass your own module to to_torch.")
        self._places: dict[str, tuple[nn.Module, str]] = {}
        self._last: tuple[list[Tensor], dict[str, Tensor]] | None = None
        state = run.state()
        for parameter in run.description["parameters"]:
            value = to_tensor(state[parameter["name"]]).to(getattr(torch, parameter["dtype"]))
            self._add(parameter["name"], nn.Parameter(value) if parameter["name"] in trained else value)
        if "step" in self._graph.program.read:  # Dropout's masks follow from it.
            self._add("step", torch.tensor(run.step))

    def _add(self, name: str, value: Tensor) -> None:
        owner: nn.Module = self
        *path, last = (part or "_" for part in re.split("[./]", name))
        for part in path:
            while hasattr(owner, part) and not isinstance(getattr(owner, part), nn.Module):
                part += "_"
            if not hasattr(owner, part):
                owner.add_module(part, nn.Module())
            owner = getattr(owner, part)
        while hasattr(owner, last):
            last += "_"
        if isinstance(value, nn.Parameter):
            owner.register_parameter(last, value)
        else:
            owner.register_buffer(last, value)
        self._places[name] = (owner, last)

    def tensors(self) -> dict[str, Tensor]:
        """The parameters and buffers under the run's own names."""
        return {name: getattr(owner, key) for name, (owner, key) in self._places.items()}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_last": None}

    def forward(self, *inputs: Any, **named: Any) -> Any:
        graph, program, tensors = self._graph, self._graph.program, self.tensors()
        given = dict(zip(program.inputs, inputs)) | named
        if set(given) != set(program.inputs) or len(inputs) > len(program.inputs):
            raise InvalidError(f"the model takes {program.inputs}.")
        device = next(iter(tensors.values())).device
        known = tensors | program.as_inputs(library_on(device), list(given), list(given.values()))
        if not self.training:
            values = graph.compute(known, [*program.outputs, *program.inference_checks], device)
            outputs = [values[name] for name in program.outputs]
            self._last = ([], known)
            return outputs[0] if len(outputs) == 1 else tuple(outputs)

        moved = program.statistics
        # Autograd may have saved the old values, which are about to be overwritten.
        known |= {name: known[name].clone() for name in (*moved, "step") if name in known}
        lookups = [lookup[part] for lookup in program.lookups for part in ("ids", "rows")]
        wanted = [*program.predictions, *moved.values(), *program.kept_for_loss, *lookups, *program.model_checks]
        values = graph.compute(known, wanted, device)
        for lookup in program.lookups:
            track_lookup(tensors[lookup["table"]], values[lookup["ids"]], values[lookup["rows"]])
        with torch.no_grad():
            for name, following in moved.items():
                tensors[name].copy_(values[following])
            tensors.get("step", torch.zeros(())).add_(1)
        outputs = [values[name] for name in program.predictions]
        self._last = (outputs, known | values)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def loss(self, output: Any, *targets: Any) -> Tensor:
        """The run's loss for what the last call returned. It includes the regularizers."""
        predictions = flattened(output)
        returned, known = self._last or ([], self.tensors())
        if not (len(returned) == len(predictions) and all(a is b for a, b in zip(returned, predictions))):
            leaves = {
                name: value
                for name, value in known.items()
                if name in self._places or name in self._graph.program.inputs
            }
            known = leaves | self._graph.behind(predictions, [""] * len(predictions))
        try:
            return self._graph.loss(known, targets, predictions[0].device, self._graph.program.loss_checks)
        except Error:
            # The step is not taken, so what the forward pass has moved goes back.
            tensors = self.tensors()
            for name in tensors.keys() & {*self._graph.program.statistics, "step"}:
                tensors[name].data.copy_(known[name])
            raise


def loss_for(
    run: Run, outputs: Sequence[tuple[int | None, str]], weights: Callable[[], dict[str, Tensor]]
) -> Callable[..., Tensor]:
    """The run's loss on the outputs of a user's own module, which differ from the graph's as `outputs` says."""
    graph = Graph(run)
    owned = set(weights())
    constants = {
        name: to_tensor(value)
        for name, value in run.state().items()
        if name not in owned and name in graph.program.read
    }

    checks: list[list[str]] = []

    def loss(output: Any, *targets: Any) -> Tensor:
        if isinstance(output, Mapping) and "loss" in output and len(flattened(output)) > len(outputs):
            return output["loss"]  # type: ignore[no-any-return]
        predictions = [
            each if axis is None else each.movedim(axis, -1) for each, (axis, _) in zip(flattened(output), outputs)
        ]
        if len(targets) == len(outputs):
            targets = tuple(
                each.movedim(axis, -1) if axis is not None and each.ndim == like.ndim else each
                for each, like, (axis, _) in zip(targets, predictions, outputs)
            )
        device = predictions[0].device
        behind = graph.behind(predictions, [left_out for _, left_out in outputs])
        if not checks:
            # The module takes its own branches, so only those of the loss are checked.
            of_module = graph.program.checks_reading(run.inputs, behind)
            checks.append(
                [
                    each
                    for each in graph.program.checks_reading({*run.targets, *behind}, behind)
                    if each not in of_module
                ]
            )
        return graph.to(device).loss(constants | weights() | behind, targets, device, checks[0])

    return loss
