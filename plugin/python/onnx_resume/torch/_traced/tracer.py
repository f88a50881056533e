"""Finds an optimizer's state, and writes its step as one graph."""

from __future__ import annotations

import dis
import random
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.optim import Optimizer

from onnx_resume._native import UnsupportedError, ask
from onnx_resume.torch._capture.sizes import Sizes
from onnx_resume.torch._capture.writer import Scope, Writer
from onnx_resume.torch._traced.contents import Place, contents, copied
from onnx_resume.torch._traced.layout import CONSTANT_TYPES, Entry, Layout, Variable, kind_of, place_of, zeros_of
from onnx_resume.torch._traced.numbers import Number, as_tensor, taking_numbers
from onnx_resume.torch._traced.paths import Results, along_all_paths
from onnx_resume.torch._traced.recorder import Recorder

_MOST_STAGES = 8
# Where a group keeps each setting that a run can schedule.
_SCHEDULED = {"learning_rate": ("lr",), "beta1": ("betas", 0), "momentum": ("momentum",)}
# A step could change them unseen.
_UNFOLLOWED = (np.ndarray, set, random.Random, torch.Generator, np.random.Generator, np.random.RandomState)


@dataclass(eq=False)
class TracedStep:
    layout: Layout
    # As converters/torch/aten/program.h describes it.
    graph: dict[str, Any]
    constants: dict[str, Tensor]
    # Whether it writes the learning rate by itself.
    sets_rate: bool

    @property
    def choices(self) -> int:
        """How many of its branches bear on a weight or on that weight's state."""
        nodes = {node["outputs"][0]["name"]: node for node in self.graph["nodes"] if node["op"] == "aten.where"}

        def behind(value: Any) -> int:
            node = nodes.get(value["value"]) if isinstance(value, dict) and "value" in value else None
            return 1 + sum(behind(node["arguments"][side]) for side in ("self", "other")) if node else 0

        return sum(behind(each) for name, each in self.graph["outputs"].items() if not name.startswith("next_shared_"))

    @property
    def rounding(self) -> float:
        """Of the narrowest floats that it computes in."""
        names = {output["dtype"] for node in self.graph["nodes"] for output in node["outputs"]}
        return 2.0**-7 if "bfloat16" in names else 2.0**-10 if "float16" in names else 4e-7


class _Learned(Exception):
    """The step has shown more of its state, so the trace begins anew."""


class _FormulaWriter(Writer):
    subject, way_out = "the optimizer's step", "use another optimizer"

    def _type(self, value: Any) -> dict[str, Any]:
        is_number = isinstance(value, Tensor) and value.dtype == torch.float64 and value.ndim == 0
        return {"dtype": "float", "shape": []} if is_number else super()._type(value)


def _input_name(variable: Variable) -> str:
    owner, name = variable
    return f"shared_{name}" if owner is None else f"slot_{owner}_{name}"


def _is_raised_in(error: Exception, code: Any) -> bool:
    """Whether by a `raise`, an `assert` or a division of that function."""
    if isinstance(error, ZeroDivisionError):
        return True
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    return (
        last is not None and last.tb_frame.f_code is code and dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    )


class _Tracer:
    def __init__(self, optimizer: Optimizer, weights: Sequence[Tensor], moved: Sequence[str], prefix: str) -> None:
        self._weights, self._prefix, self._name = weights, prefix, type(optimizer).__name__
        # An object in each stage, with our weights, and its entries.
        self._objects: list[Optimizer] = [optimizer]
        self._changing: set[Place] = set()
        self._names: dict[Any, str] = {}
        self._assertions: dict[Any, bool] = {}
        numbers = {id(weight): number for number, weight in enumerate(weights)}
        groups = optimizer.param_groups
        firsts = [next((numbers[id(each)] for each in own["params"] if id(each) in numbers), None) for own in groups]
        found = contents(optimizer, weights)
        # The input that gives each. A group without trained weights has the first weight's.
        self._given = {
            place: f"{key}_{first or 0}"
            for index, first in enumerate(firsts)
            for key in ("learning_rate", *moved)
            if isinstance(
                found.get(place := Place(None, ("param_groups", index, *_SCHEDULED[key]))), (int, float, Tensor)
            )
        }
        for place, value in found.items():
            if isinstance(value, _UNFOLLOWED):
                raise UnsupportedError(
                    f"{self._name} holds a {type(value).__name__} ({place.path[-1]}), whose changes a trace cannot "
                    "follow. Use another optimizer."
                )
        own = [each for each in vars(optimizer).values() if isinstance(each, Optimizer)]
        kinds = [kind for each in (optimizer, *own) for kind in type(each).__mro__ if kind not in Optimizer.__mro__]
        self._modules = {sys.modules[kind.__module__] for kind in kinds if kind.__module__ in sys.modules}

    def _entries(self, found: Mapping[Place, Any]) -> list[Entry]:
        entries: list[Entry] = []
        for place, value in found.items():
            where = {"owner": place.owner, "path": list(place.path)}
            if (place in self._given and place not in self._changing) or {"initial_lr", "param_names"} & {*place.path}:
                continue
            if isinstance(value, Tensor) or (place in self._changing and self._kind(value)):
                entries.append(where | {"name": self._name_of(place, self._kind(value)), "kind": self._kind(value)})
            elif isinstance(value, CONSTANT_TYPES):
                entries.append(where | {"value": value})
        return entries

    @staticmethod
    def _kind(value: Any) -> Any:
        return value.__class__.__name__ if type(value) is Number else kind_of(value)

    def _name_of(self, place: Place, kind: Any) -> str:
        if (key := (place, repr(kind))) not in self._names:
            steps = place.path[place.path.index(None) + 1 :] if place.owner is not None else place.path
            name = re.sub(r"\W", "_", "_".join(map(str, steps)), flags=re.ASCII).replace("param_groups", "group")
            name = (name or "state") if place.owner is not None else self._prefix + name
            while (place.owner, name) in self._names:
                name += "_"
            self._names[key] = self._names[place.owner, name] = name
        return self._names[key]

    def _learn(self, before: Mapping[Place, Any], after: Mapping[Place, Any]) -> None:
        """A number is state if a step makes it or changes it. The others stay constants."""
        moved = {
            place
            for place, value in after.items()
            if isinstance(self._kind(value), str) and place not in self._changing
            if not (value is (old := before.get(place)) or (type(old) is type(value) is not Number and old == value))
        }
        if moved:
            self._changing |= moved
            raise _Learned

    def _take_step(self) -> Results:
        """The next values of each weight with its state, and of the state of all."""
        recorder, layout, inputs = self._recorder, self._layout, self._inputs
        weights = [inputs[f"weight_{at}"].clone() for at in range(len(self._weights))]
        recorder.weights = set(map(id, weights))
        for at, weight in enumerate(weights):
            weight.grad = inputs[f"gradient_{at}"].clone()
        stages = range(len(layout.stages) - 1)
        stage = next((at for at in stages if inputs[_input_name(layout.stage)] == at), len(stages))
        variables = {place_of(entry): entry for entry in layout.stages[stage] if "name" in entry}
        before: dict[Place, Any] = {}

        def symbol(place: Place, value: Any) -> Any:
            if entry := variables.get(place):
                tensor = inputs[_input_name((entry["owner"], entry["name"]))].clone()
                value = Number(tensor) if isinstance(entry["kind"], str) else tensor
            elif place in self._given:
                number = Number(inputs[self._given[place]])
                value = number.tensor.float() if isinstance(value, Tensor) else number
            return before.setdefault(place, value)

        optimizer = copied(self._objects[stage], self._weights, weights, symbol)
        # Without the wrapper that calls the hooks.
        step = type(optimizer).step
        try:
            (step.__wrapped__ if getattr(step, "hooked", False) else step)(optimizer)
        except Exception as error:
            if not recorder.last_decision or not _is_raised_in(error, recorder.last_decision[0][0]):
                raise
            self._assertions[recorder.last_decision[0]] = not recorder.last_decision[1]
            raise _Learned from error
        after = contents(optimizer, weights)
        self._learn(before, after)
        entries = self._entries(after)
        alike = [at for at, each in enumerate(layout.stages) if sorted(map(repr, each)) == sorted(map(repr, entries))]
        if not alike:
            self._add_stage(optimizer, weights)

        results: Results = {at: {f"weight_{at}": each} for at, each in enumerate(weights)}
        results[None] = {}
        present = {(each["owner"], each["name"]): after[place_of(each)] for each in entries if "name" in each}
        present[layout.stage] = alike[0]
        for variable in layout.kinds:
            value = present.get(variable, inputs[name := _input_name(variable)])
            results[variable[0]][name] = value if isinstance(value, Tensor) else as_tensor(value)
        return results

    def _add_stage(self, optimizer: Optimizer, weights: Sequence[Tensor]) -> None:
        if len(self._objects) == _MOST_STAGES:
            raise UnsupportedError(
                f"{self._name} keeps adding to its state, and a run's has a fixed size. Use another optimizer."
            )

        def plain(_: Place, value: Any) -> Any:
            return value.__class__() if type(value) is Number else value

        self._objects.append(copied(optimizer, weights, self._weights, plain))
        raise _Learned

    def _attempt(self) -> TracedStep:
        stages = [self._entries(contents(each, self._weights)) for each in self._objects]
        self._layout = layout = Layout({"stages": stages, "stage": f"{self._prefix}stage"})
        kinds = {name: (None, "float") for name in self._given.values()}
        for at, weight in enumerate(self._weights):
            kinds |= {f"{role}_{at}": (at, kind_of(weight)) for role in ("weight", "gradient")}  # type: ignore[misc]
        kinds |= {_input_name(variable): (variable[0], kind) for variable, kind in layout.kinds.items()}  # type: ignore[misc]
        examples = {name: zeros_of(["int64"] if kind == "int" else kind) for name, (_, kind) in kinds.items()}

        names: list[str] = []

        def flat(*tensors: Tensor) -> list[Tensor]:
            self._inputs = {
                name: each.clone(memory_format=torch.contiguous_format) for name, each in zip(examples, tensors)
            }
            self._recorder = Recorder(self._assertions)
            for name, tensor in self._inputs.items():
                self._recorder.declare(tensor, name, kinds[name][0])
            results = along_all_paths(self._recorder, self._take_step)
            names.extend(results)
            return list(results.values())

        graph = make_fx(flat, tracing_mode="fake", pre_dispatch=True)(*examples.values())
        writer = _FormulaWriter(Sizes(None, {}, {}), set(ask(None, "aten_operators")[0]), "%")
        outputs = writer.graph(graph, [{"value": name} for name in examples], Scope(has_gradients=False))
        if writer.draws_noise:
            raise self.draws()
        program = {
            "inputs": [{"name": name, **writer._type(each)} for name, each in examples.items()],
            "nodes": writer.nodes,
            "outputs": {f"next_{name}": value for name, value in zip(names, outputs)},
        }
        sets_rate = any(place.path[0] == "param_groups" and place.path[2:] == ("lr",) for place in self._changing)
        return TracedStep(layout, program, writer.constants, sets_rate)

    def draws(self) -> UnsupportedError:
        return UnsupportedError(f"{self._name} draws random numbers, which a run's update cannot. Turn that off.")

    def trace(self) -> TracedStep:
        with torch.no_grad(), taking_numbers(self._modules):
            while True:
                try:
                    return self._attempt()
                except _Learned:
                    continue


def trace_step(optimizer: Optimizer, weights: Sequence[Tensor], moved: Sequence[str], prefix: str) -> TracedStep:
    """`weights` are those that it trains. A scheduler moves the settings in `moved`. `prefix` is for shared names."""
    tracer, drawn = _Tracer(optimizer, weights, moved, prefix), (random.getstate(), np.random.get_state()[1:3])
    traced = tracer.trace()
    if repr(drawn) != repr((random.getstate(), np.random.get_state()[1:3])):
        raise tracer.draws()
    return traced
