"""A stopped run, and the ways to resume it."""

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
    """One training step as the bytes of an ONNX model, and the read-only state that it starts from."""

    model: bytes
    state: dict[str, Array]


class Run:
    """A stopped training run. It is immutable.

    It holds the weights, the optimizer with its state, the learning rate schedule and the step, and usually the model's
    graph and loss.
    """

    def __init__(self, handle: Handle) -> None:
        self._handle = handle

    @classmethod
    def from_bytes(cls, data: bytes) -> Run:
        """Opens the bytes of a run file."""
        return cls(Handle("run", "run_from_bytes", bytes(data), ctypes.c_size_t(len(data))))

    def to_bytes(self) -> bytes:
        """The bytes of a run file. ONNX limits those to 2 GB; `save` and `pickle` have no limit."""
        return _native.text_of(Handle("answer", "run_to_bytes", self._handle))

    def __reduce__(self) -> tuple[Callable[[list[Array]], Run], tuple[list[Array]]]:
        return from_parts, ([array for _, array in self._ask_with_tensors("parts")[1]],)

    def __repr__(self) -> str:
        return f"<Run at step {self.step} with {len(self.description['parameters'])} weights>"

    def save(self, path: PathLike, *, force: bool = False, wait: bool = True) -> None:
        """Writes the run file.

        `force` overwrites a file of another kind, or a run that has been trained further. With wait=False, the file is
        written in the background.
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
        """What the export verified against the live model and optimizer."""
        return list(self.description.get("proved", ()))

    @property
    def step(self) -> int:
        """The number of batches trained so far."""
        return int(self.description["step"])

    @property
    def assumptions(self) -> list[str]:
        """Unavoidable differences from the source, such as random numbers and rounding."""
        return list(self.description["assumptions"])

    @property
    def evidence(self) -> list[str]:
        """What the export inferred about the training loop."""
        return list(self.description.get("evidence", ()))

    @property
    def answers(self) -> list[str]:
        """What you told the export about the training loop."""
        return list(self.description.get("answers", ()))

    @property
    def history(self) -> dict[str, list[Any]]:
        """Keras's `model.history.history`, if the run has one."""
        return dict(with_infinities(self.description["source"].get("history", {})))

    def state(self) -> dict[str, Array]:
        """Read-only weights, optimizer state, counters and hyperparameters, by name. bfloat16 comes as float32."""
        return {name: _native.widened(array) for name, array in self._ask_with_tensors("state")[1]}

    def updated(self, state: Mapping[str, Any]) -> Run:
        """A new run in which copies of these tensors replace those of the same names."""
        return Run(Handle("run", "run_update", self._handle, *_native.lend(state)))

    def _revised(self, changes: str, forward: Run | None = None) -> Run:
        handle = forward._handle if forward else None
        return Run(Handle("run", "run_revise", self._handle, handle, changes, borrows=(self, forward)))

    def _adopted(self) -> Run:
        """Another writer's file as a run of ours, whose optimizer a framework can take."""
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
        """Converts the run to one training step that any ONNX runtime can execute.

        Args:
            path: Where to write the step, with its state next to it. Without it, both are returned.
            dropout: Turns dropout on or off. By default it stays as it was last trained.
            portable: Use only the operators that most runtimes have.
            shapes: Fixed shapes of inputs, or sizes of axes, by name.
            evaluation: Also write a model that computes the validation loss.
            force: Overwrite files of another kind.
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
                'hold_rate=True, or export with schedule="hold", to keep the current learning rate; or use to_torch.'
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
        """Resumes training on ONNX Runtime.

        Args:
            threads: The number of threads, or 0 for one per core.
            dropout: Turns dropout on or off. By default it stays as it was last trained.
            hold_rate: Keep the learning rate constant, for a run with ReduceLROnPlateau.
            provider: An execution provider, such as "cuda" or "webgpu".
            provider_options: Its options, such as {"device_id": 1}.
            provider_library: The provider's plugin. By default, the one installed in this Python.
            runtime: The ONNX Runtime library. By default, the one installed in this Python.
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
        """Resumes training in PyTorch. Returns the model, the optimizer, the scheduler and the loss.

        Args:
            module: Your module, which gets the run's weights. By default, one is built from the run's graph.
            mapping: From the names of the run's weights or layers to your module's.
            example: A batch on which to compare your module with the run. By default, random data.
            forward: Calls the module, as in `export`.
            optimizer: Your own new optimizer, or a list of them, to load the optimizer state into.
            scheduler: Your own new scheduler, or a list of them, to advance to the run's step.
            prove: If False, compare only the outputs in eval mode, and not the gradients.

        Raises:
            Error: Your module, optimizer or scheduler would train differently from the run.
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
        """Resumes training in Keras 3. Returns a compiled model.

        Args:
            model: Your model, which gets the run's weights. By default, one is built from the run.
            mapping: From the names of the run's weights or layers to your model's.
            example: A batch on which to compare your model with the run. By default, random data.
            loss: Replaces the run's loss.
            prove: If False, compare only the outputs in inference, and not the gradients.
        """
        return module_of("keras", "_resume").resume(self._adopted(), model, mapping, example, loss, prove)

    def to_jax(self, *, hold_rate: bool = False) -> Any:
        """Resumes training in JAX, with no model code: `state, loss = resumed.step(resumed.state, *batch)`."""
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
        """Resumes training in your own JAX model. Returns `params, optimizer, state`.

        Args:
            params: A pytree shaped like your parameters. By default, a dict with the run's names.
            mapping: From the names of the run's weights or layers to yours.
            apply: `apply(params, *inputs)`, your model in inference. It is compared with the run.
            objective: `objective(params, *inputs, *targets)`, your loss. Needed with dropout or a penalty.
            example: A batch for those comparisons. By default, random data.
            model_state: Your running statistics. The filled ones are the result's `model_state`.
            prove: If False, compare only the outputs in inference, and not the gradients.
        """
        resume: Callable[..., OptaxResumed] = module_of("optax", "_resume").resume
        return resume(self._adopted(), params, mapping, apply, objective, example, model_state, prove)


@dataclass(frozen=True)
class TorchResumed:
    """What `Run.to_torch` returns. Step `scheduler` after every batch. `optimizer.step()` also clips the gradients.

    `scaler` is the source's GradScaler, if it had one; using it is optional. `plateau` is its ReduceLROnPlateau, which
    you step with your metric. If it had several optimizers, `optimizers` lists them and `optimizer` steps them all.
    """

    model: torch.nn.Module
    optimizer: torch.optim.Optimizer
    scheduler: torch.optim.lr_scheduler.LRScheduler
    loss: Callable[..., torch.Tensor]
    scaler: Any = None
    plateau: Any = None
    optimizers: Sequence[torch.optim.Optimizer] = ()

    def to_run(self) -> Run:
        """The run with its current weights and optimizer state."""
        return getattr(self.optimizer, RESUMED_RUN).revised()  # type: ignore[no-any-return]


class _OptaxParts(NamedTuple):
    params: Any
    optimizer: Any
    state: Any


class OptaxResumed(_OptaxParts):
    """What `Run.to_optax` returns. It unpacks into `params, optimizer, state`."""

    model_state: Any = None


class Trainer:
    """Trains a run on ONNX Runtime. It is thread-safe."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle

    def step(
        self, batch: Mapping[str, Any] | Sequence[Mapping[str, Any]], shares: Sequence[float] | None = None
    ) -> float:
        """Takes one optimizer step, and returns the loss before the update.

        Args:
            batch: The inputs and targets by name, or a list of such micro-batches for gradient accumulation. A run
                without a graph takes "gradient/<weight>" for each weight, and returns 0.
            shares: The factor on each micro-batch's loss. By default, as in transformers' Trainer if the run came from
                there, and otherwise 1 / len(batch).

        Raises:
            Error: The batch is invalid, or the loss is not finite. The weights and the optimizer state are unchanged.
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
        """The loss on validation data, and for a cross-entropy the accuracy."""
        answer = Handle("answer", "trainer_evaluate", self._handle, *_native.lend(data), ctypes.c_int64(batch_size))
        return dict(with_infinities(json.loads(_native.text_of(answer))))

    @property
    def placement(self) -> dict[str, Any] | None:
        """With a provider: its name, the number of `nodes`, those `left_on_cpu`, and `state_on_device`."""
        return json.loads(_native.text_of(Handle("answer", "trainer_placement", self._handle)))  # type: ignore[no-any-return]

    def to_run(self) -> Run:
        """A snapshot of the current weights and optimizer state."""
        return Run(Handle("run", "trainer_snapshot", self._handle))


def from_parts(parts: list[Array]) -> Run:
    return Run(Handle("run", "run_from_parts", *_native.lend({str(index): part for index, part in enumerate(parts)})))


def load(path: PathLike) -> Run:
    """Opens a run file, and verifies its checksums."""
    _background.wait_for_saves()
    return Run(Handle("run", "run_load", path))


def merge(runs: Sequence[Run], weights: Sequence[float] | None = None) -> Run:
    """Averages runs that were resumed from the same run. The counters are those of the one at the highest step."""
    if weights is not None and len(weights) != len(runs):
        raise _native.InvalidError(f"there are {len(runs)} runs and {len(weights)} weights. Give one for each.")
    handles = (ctypes.c_void_p * len(runs))(*(run._handle._as_parameter_ for run in runs))
    shares = None if weights is None else (ctypes.c_double * len(runs))(*weights)
    return Run(Handle("run", "run_merge", handles, shares, ctypes.c_size_t(len(runs))))
