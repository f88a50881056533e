"""A run's graph as a torch module, and its loss as a function."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from onnx_resume._backends.torch import flattened, to_tensor
from onnx_resume._native import Error, InvalidError, UnsupportedError, widened
from onnx_resume._program import Node, execute, needed, reads
from onnx_resume._run import Run
from onnx_resume.torch._operators import OPERATORS
from onnx_resume.torch._optimizers import track_lookup

# What a user's module may leave to the loss.
ENDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "": lambda x: x,
    "Softmax": lambda x: x.softmax(-1),
    "Sigmoid": torch.sigmoid,
}


def _all_nodes(nodes: Iterable[Node]) -> list[Node]:
    return [each for node in nodes for each in (node, *_all_nodes(node["attributes"].get("body", {}).get("nodes", ())))]


class Graph(nn.Module):
    """The run's nodes and constants, without its weights."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self.program, tensors = run._ask_with_tensors("forward_program", operators=[*OPERATORS, "Scan"])
        self.inputs, self.targets = run.inputs, run.targets
        self.nodes: list[Node] = self.program["nodes"]
        for index, (_, array) in enumerate(tensors):
            self.register_buffer(f"constant_{index}", to_tensor(widened(array)), persistent=False)
        self.read = {name for node in self.nodes for name in reads(node)}
        state = run.state()
        self.settings = {name: state[name].item() for name in ("dropout/seed", "dropout/active") if name in self.read}
        self.checks: dict[str, str] = dict(self.program["checks"])
        self.plans: dict[Any, list[tuple[Node, set[str]]]] = {}

    def require_operators(self) -> None:
        if unknown := {node["op"] for node in _all_nodes(self.nodes)} - {*OPERATORS, "Scan", "Constant"}:
            raise UnsupportedError(
                f"the graph uses {', '.join(sorted(unknown))}, which we cannot express in PyTorch. Pass your own "
                "module to to_torch."
            )

    def compute(self, values: Mapping[str, Tensor], wanted: Sequence[str]) -> dict[str, Tensor]:
        key = (frozenset(values), tuple(wanted))
        if key not in self.plans:
            self.plans[key] = needed(self.nodes, wanted, values)
        known = {name: torch.tensor(value) for name, value in self.settings.items()} | dict(values)
        checks = self.checks.keys() & wanted

        def checked(node: Node, values: dict[str, Any]) -> Any:
            result = self._apply_node(node, values)
            # At once, since a later node may break on such a batch.
            if node["outputs"][0] in checks and not result:
                raise InvalidError(f"{self.checks[node['outputs'][0]]} That step was not taken.")
            return result

        try:
            return execute(self.plans[key], dict(known), checked)
        except torch.cuda.OutOfMemoryError:
            raise
        except (RuntimeError, IndexError) as error:
            for check in (check for check in self.checks if check in checks):
                with contextlib.suppress(RuntimeError, IndexError):
                    execute(needed(self.nodes, [check], values), dict(known), checked)
            raise InvalidError(f"the run's graph cannot take this batch: {error}") from error

    def checks_reading(self, names: Collection[str], known: Container[str] = ()) -> list[str]:
        """Those that depend on one of the `names`, not looking behind what is `known`."""
        return [
            check
            for check in self.checks
            if any(name in names for node, _ in needed(self.nodes, [check], known) for name in reads(node))
        ]

    def _apply_node(self, node: Node, values: dict[str, Any]) -> Any:
        settings = {
            key: self.get_buffer(f"constant_{value['tensor']}") if key == "value" else value
            for key, value in node["attributes"].items()
        }
        inputs = [values[name] if name else None for name in node["inputs"]]
        if node["op"] == "Constant":
            return settings["value"]
        if node["op"] == "Scan":
            return self._scan(settings, inputs, values)
        return OPERATORS[node["op"]](settings | {"outputs": len(node["outputs"])}, *inputs)

    def _scan(self, settings: Mapping[str, Any], inputs: list[Any], outer: dict[str, Any]) -> list[Tensor]:
        body, split = settings["body"], len(inputs) - settings["num_scan_inputs"]
        order = -1 if "scan_input_directions" in settings else 1
        plan, states, stacked = needed(body["nodes"], body["outputs"]), inputs[:split], []
        for items in list(zip(*inputs[split:]))[::order]:
            values = execute(plan, outer | dict(zip(body["inputs"], (*states, *items))), self._apply_node)
            results = [values[name] for name in body["outputs"]]
            states = results[:split]
            stacked.append(results[split:])
        return [*states, *(torch.stack(parts) for parts in zip(*stacked[::order]))]

    def loss(
        self, known: Mapping[str, Tensor], targets: Sequence[Any], device: torch.device, checks: Sequence[str]
    ) -> Tensor:
        if len(targets) != len(self.targets):
            raise InvalidError(f"the loss takes the model's output and then {self.targets}.")
        given = {name: self.as_input(name, target, device) for name, target in zip(self.targets, targets)}
        try:
            return self.compute({**known, **given}, [self.program["loss"], *checks])[self.program["loss"]]
        except KeyError as missing:
            raise UnsupportedError(
                f"the run's loss also reads {missing} inside the model, as a mask or an activity regularizer "
                "does. Write the loss yourself."
            ) from None

    def behind(self, predictions: Sequence[Tensor], left_out: Sequence[str]) -> dict[str, Tensor]:
        """The values at the graph's outputs, and the logits behind them, which a loss may read instead."""
        values = {}
        for name, prediction, missing in zip(self.program["predictions"], predictions, left_out):
            last = next((node for node in self.nodes if name in node["outputs"]), None)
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

    def as_input(self, name: str, given: Any, device: torch.device) -> Tensor:
        shape, dtype = (self.program["types"][name][key] for key in ("shape", "dtype"))
        tensor = (uncast := torch.as_tensor(given, device=device)).to(getattr(torch, dtype))
        if uncast.is_floating_point() and not tensor.is_floating_point() and (tensor != uncast).any():
            raise InvalidError(
                f"'{name}' holds a fraction or NaN, but the run needs {dtype}. Give class numbers or ids."
            )
        # As in Keras, a last axis of length 1 may be there or not.
        if abs(tensor.ndim - len(shape)) == 1:
            tensor = tensor[..., None] if tensor.ndim < len(shape) else tensor.squeeze(-1)
        if tensor.ndim != len(shape) or any(0 <= fixed != extent for fixed, extent in zip(shape, tensor.shape)):
            raise InvalidError(
                f"'{name}' has the shape {list(tensor.shape)}, but the run's graph needs {shape}, where -1 may vary. "
                "Give batches of that shape, or go on with your own module and loss."
            )
        return tensor


class GraphModule(nn.Module):
    """Computes a run's graph with PyTorch's operators. Its state dict has the run's names, with dots for slashes."""

    def __init__(self, run: Run, trained: set[str]) -> None:
        super().__init__()
        self._graph = Graph(run)
        self._graph.require_operators()
        self._places: dict[str, tuple[nn.Module, str]] = {}
        self._last: tuple[list[Tensor], dict[str, Tensor]] | None = None
        state = run.state()
        for parameter in run.description["parameters"]:
            value = to_tensor(state[parameter["name"]]).to(getattr(torch, parameter["dtype"]))
            self._add(parameter["name"], nn.Parameter(value) if parameter["name"] in trained else value)
        if "step" in self._graph.read:  # Dropout's masks follow from it.
            self._add("step", torch.tensor(run.step))
        program = self._graph.program
        self._loss_checks = self._graph.checks_reading(run.targets)
        self._model_checks = [check for check in self._graph.checks if check not in self._loss_checks]
        within_model = {
            name for node, _ in needed(self._graph.nodes, program["predictions"]) for name in node["outputs"]
        }
        of_loss = needed(self._graph.nodes, [program["loss"], *self._loss_checks], within_model)
        loss_reads = {name for node, _ in of_loss for name in reads(node)}
        self._kept_for_loss = sorted((loss_reads | {program["loss"]}) & within_model)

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
        given = dict(zip(graph.inputs, inputs)) | named
        if set(given) != set(graph.inputs) or len(inputs) > len(graph.inputs):
            raise InvalidError(f"the model takes {graph.inputs}.")
        device = next(iter(tensors.values())).device
        known = tensors | {name: graph.as_input(name, value, device) for name, value in given.items()}
        if not self.training:
            # The checks were traced in training, and say nothing of a model that differs in inference.
            checks = self._model_checks if program["outputs"] == program["predictions"] else []
            values = graph.compute(known, [*program["outputs"], *checks])
            outputs = [values[name] for name in program["outputs"]]
            self._last = ([], known)
            return outputs[0] if len(outputs) == 1 else tuple(outputs)

        moved = dict(program["statistics"])
        # Autograd may have saved the old values, which are about to be overwritten.
        known |= {name: known[name].clone() for name in (*moved, "step") if name in known}
        lookups = [lookup[part] for lookup in program["lookups"] for part in ("ids", "rows")]
        wanted = [*program["predictions"], *moved.values(), *self._kept_for_loss, *lookups, *self._model_checks]
        values = graph.compute(known, wanted)
        for lookup in program["lookups"]:
            track_lookup(tensors[lookup["table"]], values[lookup["ids"]], values[lookup["rows"]])
        with torch.no_grad():
            for name, following in moved.items():
                tensors[name].copy_(values[following])
            tensors.get("step", torch.zeros(())).add_(1)
        outputs = [values[name] for name in program["predictions"]]
        self._last = (outputs, known | values)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def loss(self, output: Any, *targets: Any) -> Tensor:
        """The run's loss for what the last call returned. It includes the regularizers."""
        predictions = flattened(output)
        returned, known = self._last or ([], self.tensors())
        if not (len(returned) == len(predictions) and all(a is b for a, b in zip(returned, predictions))):
            leaves = {
                name: value for name, value in known.items() if name in self._places or name in self._graph.inputs
            }
            known = leaves | self._graph.behind(predictions, [""] * len(predictions))
        try:
            return self._graph.loss(known, targets, predictions[0].device, self._loss_checks)
        except Error:
            # The step is not taken, so what the forward pass has moved goes back.
            tensors = self.tensors()
            for name in tensors.keys() & {*dict(self._graph.program["statistics"]), "step"}:
                tensors[name].data.copy_(known[name])
            raise


def loss_for(
    run: Run, outputs: Sequence[tuple[int | None, str]], weights: Callable[[], dict[str, Tensor]]
) -> Callable[..., Tensor]:
    """The run's loss on the outputs of a user's own module, which differ from the graph's as `outputs` says."""
    graph = Graph(run)
    owned = set(weights())
    constants = {
        name: to_tensor(value) for name, value in run.state().items() if name not in owned and name in graph.read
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
            of_module = graph.checks_reading(run.inputs, behind)
            checks.append(
                [each for each in graph.checks_reading({*run.targets, *behind}, behind) if each not in of_module]
            )
        return graph.to(device).loss(constants | weights() | behind, targets, device, checks[0])

    return loss
