"""A stopped run, and the ways to go on with it."""

from __future__ import annotations

import ctypes
import json
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, overload

from onnx_resume import _background, _native, _structures
from onnx_resume._frameworks import module_of
from onnx_resume._native import Array, Handle, PathLike
from onnx_resume._structures import Shapes

if TYPE_CHECKING:
    import torch

# An optimizer that continues a run has an attribute of this name, which knows that run.
RESUMED_RUN = "onnx_resume_resumed_run"


def with_infinities(value: Any) -> Any:
    """In a manifest, {"__float__": "inf"} stands for a number that JSON lacks."""
    return json.loads(
        json.dumps(value), object_hook=lambda each: float(each["__float__"]) if "__float__" in each else each
    )


def _dropout(wanted: bool | None) -> ctypes.c_int:
    return ctypes.c_int(-1 if wanted is None else bool(wanted))


class LoweredStep(NamedTuple):
    """The bytes of an ONNX model, and read-only arrays for its inputs other than the data."""

    model: bytes
    state: dict[str, Array]


class Run:
    """Weights, optimizer, schedule, slots and step, and usually the model's graph and loss. It never changes."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle

    @classmethod
    def from_bytes(cls, data: bytes) -> Run:
        return cls(Handle("run", "run_from_bytes", bytes(data), ctypes.c_size_t(len(data))))

    def to_bytes(self) -> bytes:
        """The bytes of a run file. ONNX limits those to 2 GB; `save` and `pickle` have no limit."""
        return _native.text_of(Handle("answer", "run_to_bytes", self._handle))

    def __reduce__(self) -> tuple[Callable[[list[Array]], Run], tuple[list[Array]]]:
        return from_parts, ([array for _, array in self._ask_with_tensors("parts")[1]],)

    def __repr__(self) -> str:
        return f"<Run at step {self.step} with {len(self.description['parameters'])} weights>"

    def save(self, path: PathLike, *, force: bool = False, wait: bool = True) -> None:
        """Without `force` it keeps a file of another kind, and a run that is better than this one.

        With wait=False it writes in the background, as `export` does.
        """
        function = "run_save_over" if force else "run_save"
        if wait:
            _background.wait_for_saves()
            _native.call(function, self._handle, path)
        else:
            target = Path(path).absolute()
            _background.start(lambda: _native.call(function, self._handle, target))

    def _ask(self, question: str, **arguments: Any) -> Any:
        return _native.ask(self._handle, question, arguments)[0]

    def _ask_with_tensors(self, question: str, **arguments: Any) -> tuple[Any, list[tuple[str, Array]]]:
        return _native.ask(self._handle, question, arguments)

    @cached_property
    def description(self) -> dict[str, Any]:
        """What `onnx-resume inspect --json` prints, the names of the inputs, outputs and targets, and `shapes`."""
        return dict(self._ask("describe"))

    @property
    def inputs(self) -> list[str]:
        return list(self.description["inputs"])

    @property
    def targets(self) -> list[str]:
        return list(self.description["targets"])

    @property
    def outputs(self) -> list[str]:
        return list(self.description["outputs"])

    @property
    def _trained(self) -> list[str]:
        groups = [group for optimizer in self.description["optimizers"] for group in optimizer["groups"]]
        return [name for group in groups for name in group["parameters"]]

    @property
    def proved(self) -> list[str]:
        """What the export compared with the live model and optimizer."""
        return list(self.description.get("proved", ()))

    @property
    def step(self) -> int:
        return int(self.description["step"])

    @property
    def assumptions(self) -> list[str]:
        """Differences that no move can avoid, such as the random stream and rounding."""
        return list(self.description["assumptions"])

    @property
    def evidence(self) -> list[str]:
        """What the source shows of its training loop without saying it."""
        return list(self.description.get("evidence", ()))

    @property
    def answers(self) -> list[str]:
        """What the export was told."""
        return list(self.description.get("answers", ()))

    @property
    def history(self) -> dict[str, list[Any]]:
        """Keras's `model.history.history`, if the run has one."""
        return dict(with_infinities(self.description["source"].get("history", {})))

    def state(self) -> dict[str, Array]:
        """Read-only views of the weights, slots, counters and hyperparameters. bfloat16 comes as float32."""
        return {name: _native.widened(array) for name, array in self._ask_with_tensors("state")[1]}

    def updated(self, state: Mapping[str, Any]) -> Run:
        """The same run with copies of these values in place of its own."""
        return Run(Handle("run", "run_update", self._handle, *_native.lend(state)))

    def _revised(self, changes: str, forward: Run | None = None) -> Run:
        handle = forward._handle if forward else None
        return Run(Handle("run", "run_revise", self._handle, handle, changes, borrows=(self, forward)))

    def _adopted(self) -> Run:
        """Another writer's file as a run of ours, whose rules a framework can take."""
        return self if self.description["has_manifest"] else self._revised("{}")

    def predict(self, *inputs: Any) -> list[Array]:
        """The outputs of the inference model on ONNX Runtime."""
        if len(inputs) != len(self.inputs):
            raise _native.InvalidError(f"the run takes the inputs {self.inputs}, but {len(inputs)} were given.")
        return [array for _, array in _native.ask(self._handle, "infer", None, dict(zip(self.inputs, inputs)))[1]]

    @overload
    def lower(
        self, path: None = None, *, dropout: bool | None = None, portable: bool = False, shapes: Shapes | None = None
    ) -> LoweredStep: ...
    @overload
    def lower(
        self,
        path: PathLike,
        *,
        dropout: bool | None = None,
        portable: bool = False,
        shapes: Shapes | None = None,
        evaluation: bool = False,
        force: bool = False,
    ) -> None: ...
    def lower(
        self,
        path: PathLike | None = None,
        *,
        dropout: bool | None = None,
        portable: bool = False,
        shapes: Shapes | None = None,
        evaluation: bool = False,
        force: bool = False,
    ) -> LoweredStep | None:
        """One training step as an ordinary ONNX model, and the state that it starts from.

        With a `path` it writes both, as the command `lower` does. Dropout stays off if the run was last trained so.
        `portable` keeps to the operators that most runtimes have. `shapes` fixes the shapes of inputs, or the sizes of
        axes, by name. `evaluation` also writes a model for held-out data.
        """
        asked = _structures.lowering(_dropout(dropout), portable, shapes or {}, path, evaluation, force)
        answer = Handle("answer", "run_lower_with", self._handle, ctypes.byref(asked))
        if obstacles := json.loads(_native.text_of(answer))["obstacles"]:
            warnings.warn(obstacles, stacklevel=2)
        if path is not None:
            return None
        (_, step), *state = _native.tensors_of(answer)
        return LoweredStep(step.tobytes(), dict(state))

    def _require_no_plateau(self, hold_rate: bool) -> None:
        if not hold_rate and self._ask("plateau") is not None:
            raise _native.UnsupportedError(
                "the run is under ReduceLROnPlateau, which needs metrics that a trainer does not have. Pass "
                'hold_rate=True, or export with schedule="hold", to keep the present learning rate; or use to_torch.'
            )

    def trainer(
        self,
        *,
        threads: int = 0,
        dropout: bool | None = None,
        hold_rate: bool = False,
        provider: str | None = None,
        provider_options: Mapping[str, Any] | None = None,
        provider_library: PathLike | None = None,
        runtime: PathLike | None = None,
    ) -> Trainer:
        """Goes on with ONNX Runtime, as the command `train` does. Dropout stays off if it was last trained so.

        `provider` is an execution provider, such as "cuda" or "webgpu". It comes from your onnxruntime packages, or
        from the shared libraries `provider_library` and `runtime`.
        """
        self._require_no_plateau(hold_rate)
        device = _structures.provider(provider, provider_options or {}, provider_library, runtime)
        settings = ctypes.byref(device), ctypes.c_int(threads), _dropout(dropout)
        return Trainer(Handle("trainer", "trainer_create_on", self._handle, *settings, borrows=self._handle))

    def to_torch(
        self,
        module: Any = None,
        *,
        mapping: Mapping[str, str] | None = None,
        example: Any = None,
        forward: Callable[..., Any] | None = None,
        optimizer: Any = None,
        scheduler: Any = None,
        prove: bool = True,
    ) -> TorchResumed:
        """Goes on in PyTorch, with a module that is built from the graph, or with yours.

        `mapping` goes from the run's weights or layers to the module's. `example` has the run's inputs, and perhaps
        its targets. The two are compared on that, or else on made-up data. `forward` is as for `export`. With
        prove=False, it does not compare how they train. A new `optimizer` and `scheduler` of yours, or lists of them,
        are filled in place of ours.
        """
        resume = module_of("torch", "_resume").resume
        return resume(self._adopted(), module, mapping, example, forward, prove, optimizer, scheduler)  # type: ignore[no-any-return]

    def to_keras(
        self,
        model: Any = None,
        *,
        mapping: Mapping[str, str] | None = None,
        example: Any = None,
        loss: Any = None,
        prove: bool = True,
    ) -> Any:
        """A compiled Keras 3 model: yours, or one from the run's config or graph. `loss` replaces the run's."""
        return module_of("keras", "_resume").resume(self._adopted(), model, mapping, example, loss, prove)

    def to_jax(self, *, hold_rate: bool = False) -> Any:
        """Goes on in JAX with the run's own graph: `state, loss = resumed.step(resumed.state, *batch)`."""
        self._require_no_plateau(hold_rate)
        return module_of("optax", "_step").JaxResumed(self._adopted())

    def to_optax(
        self,
        params: Any = None,
        *,
        mapping: Mapping[str, str] | None = None,
        apply: Callable[..., Any] | None = None,
        objective: Callable[..., Any] | None = None,
        example: Any = None,
        model_state: Any = None,
        prove: bool = True,
    ) -> OptaxResumed:
        """Parameters like `params`, a transformation and its state.

        `apply(params, *inputs)` lets them be checked. Where training differs from that, as with dropout or a penalty,
        also give `objective(params, *inputs, *targets)`, which is the loss. A `model_state` like the exported
        one is filled too, and is then the result's attribute of that name.
        """
        resume: Callable[..., OptaxResumed] = module_of("optax", "_resume").resume
        return resume(self._adopted(), params, mapping, apply, objective, example, model_state, prove)


@dataclass(frozen=True)
class TorchResumed:
    """Clipping is inside `optimizer.step()`. `scaler` is there if the source had a GradScaler, and need not be used.

    `plateau` is the source's ReduceLROnPlateau, if it had one. Step it with your metric, as before.
    `optimizers` has each of the source's as an object of its own, and `optimizer` steps them all.
    """

    model: torch.nn.Module
    optimizer: torch.optim.Optimizer
    scheduler: torch.optim.lr_scheduler.LRScheduler
    loss: Callable[..., torch.Tensor]
    scaler: Any = None
    plateau: Any = None
    optimizers: Sequence[torch.optim.Optimizer] = ()

    def to_run(self) -> Run:
        """The run as it is now, with the graph and the source that it had."""
        return getattr(self.optimizer, RESUMED_RUN).revised()  # type: ignore[no-any-return]


class _OptaxParts(NamedTuple):
    params: Any
    optimizer: Any
    state: Any


class OptaxResumed(_OptaxParts):
    """It unpacks into those three."""

    model_state: Any = None


class Trainer:
    """A run's state on ONNX Runtime. Threads take turns on it."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle

    def step(
        self, batch: Mapping[str, Any] | Sequence[Mapping[str, Any]], shares: Sequence[float] | None = None
    ) -> float:
        """Takes the inputs and targets by name, and returns the loss before the update.

        A list of batches is one update, as under gradient accumulation. Each one's loss is multiplied by its share:
        as in the source if that was transformers' Trainer, and otherwise 1 / len(batch).
        A run without a graph takes "gradient/<weight>" for each weight, and returns 0.
        """
        loss = ctypes.c_double()
        if isinstance(batch, Mapping) and shares is None:
            _native.call("trainer_step", self._handle, *_native.lend(batch), ctypes.byref(loss))
            return loss.value
        parts = [batch] if isinstance(batch, Mapping) else list(batch)
        if not all(isinstance(each, Mapping) and each.keys() == parts[0].keys() for each in parts):
            raise _native.InvalidError("a batch is a dict of arrays, and those of one update have the same keys.")
        if shares is not None and len(shares) != len(parts):
            raise _native.InvalidError(f"there are {len(parts)} batches and {len(shares)} shares. Give one for each.")
        lent = _native.lend([entry for each in parts for entry in each.items()])
        factors = None if shares is None else (ctypes.c_double * len(parts))(*shares)
        count = ctypes.c_size_t(len(parts))
        _native.call("trainer_step_in_parts", self._handle, *lent, count, factors, ctypes.byref(loss))
        return loss.value

    def evaluate(self, data: Mapping[str, Any], batch_size: int = 32) -> dict[str, float]:
        """The loss on held-out data, and the accuracy where it applies, as the command `eval` gives them."""
        answer = Handle("answer", "trainer_evaluate", self._handle, *_native.lend(data), ctypes.c_int64(batch_size))
        return dict(with_infinities(json.loads(_native.text_of(answer))))

    @property
    def placement(self) -> dict[str, Any] | None:
        """With a provider: its name, the step's `nodes`, how many of each operator are `left_on_cpu`, and whether it
        keeps the `state_on_device`."""
        return json.loads(_native.text_of(Handle("answer", "trainer_placement", self._handle)))  # type: ignore[no-any-return]

    def to_run(self) -> Run:
        return Run(Handle("run", "trainer_snapshot", self._handle))


def from_parts(parts: list[Array]) -> Run:
    return Run(Handle("run", "run_from_parts", *_native.lend({str(index): part for index, part in enumerate(parts)})))


def load(path: PathLike) -> Run:
    """Opens a run file, and verifies its checksums."""
    _background.wait_for_saves()
    return Run(Handle("run", "run_load", path))


def merge(runs: Sequence[Run], weights: Sequence[float] | None = None) -> Run:
    """The weighted average of runs that went on from the same one, with the counters of the one furthest along."""
    if weights is not None and len(weights) != len(runs):
        raise _native.InvalidError(f"there are {len(runs)} runs and {len(weights)} weights. Give one for each.")
    handles = (ctypes.c_void_p * len(runs))(*(run._handle._as_parameter_ for run in runs))
    shares = None if weights is None else (ctypes.c_double * len(runs))(*weights)
    return Run(Handle("run", "run_merge", handles, shares, ctypes.c_size_t(len(runs))))
