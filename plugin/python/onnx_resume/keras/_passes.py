"""One forward and backward pass on each backend, after which the variables are as they were."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib import import_module
from typing import Any, NamedTuple, Protocol

import numpy as np

from onnx_resume._native import Array, UnsupportedError
from onnx_resume._proof.patches import with_attributes
from onnx_resume._proof.source import Batch, Draws, Objective
from onnx_resume.keras._draws import with_draws
from onnx_resume.keras._version import Keras, has_own


class Result(NamedTuple):
    """Gradients and changed values go by the index of their variable."""

    loss: Any
    outputs: Sequence[Any]
    gradients: Mapping[int, Any]
    changed: Mapping[int, Any]


class Job(Protocol):
    keras: Keras
    model: Any
    # The weights come first, and then the seeds.
    variables: list[Any]
    # The indices of those whose gradients are wanted.
    trained: list[int]
    # All that the model can reach.
    optimizers: Sequence[Any]

    def forward(self, batch: Mapping[str, Any], objective: Objective) -> tuple[Any, Sequence[Any]]:
        """The objective's value, and the outputs."""

    def data(self, batch: Mapping[str, Any]) -> Any:
        """As `train_step` takes it."""


@contextlib.contextmanager
def _recording(job: Job) -> Iterator[dict[int, Any]]:
    """No optimizer steps meanwhile. Yields the gradients that the model's own was given."""
    calls: list[Any] = []
    gradients: dict[int, Any] = dict.fromkeys(job.trained)
    index_of = {id(variable): index for index, variable in enumerate(job.variables)}

    def methods(optimizer: Any) -> dict[str, Any]:
        def apply_gradients(pairs: Any, *_: Any, **__: Any) -> None:
            calls.append(optimizer)
            gradients.update({index_of.get(id(variable), -1): gradient for gradient, variable in pairs})

        def apply(given: Any, variables: Any = None) -> None:
            apply_gradients(zip(given, variables or job.model.trainable_variables))

        def stateless_apply(state: Any, given: Any, values: Any) -> Any:
            apply(given)
            return values, state

        return {each.__name__: each for each in (apply_gradients, apply, stateless_apply)} | {"scale_loss": lambda x: x}

    with contextlib.ExitStack() as patches:
        for optimizer in job.optimizers:
            patches.enter_context(with_attributes(optimizer, methods(optimizer)))
        yield gradients
    if len(calls) != 1 or calls[0] is not job.model.optimizer or -1 in gradients:
        raise UnsupportedError(
            "the model's own train_step does not apply its optimizer once to its weights, and a run's step does. "
            "Export with graph=False."
        )


def _uses_own_step(job: Job, objective: Objective) -> bool:
    return objective == "loss" and has_own(job.model, "train_step")


@contextlib.contextmanager
def _tensorflow_gradients() -> Iterator[Callable[[Any, Sequence[Any]], Sequence[Any]]]:
    def gradients(total: Any, variables: Sequence[Any]) -> Sequence[Any]:
        with tape.stop_recording():
            return list(tape.gradient(total, variables))

    with import_module("tensorflow").GradientTape() as tape:
        yield gradients


@contextlib.contextmanager
def _torch_gradients() -> Iterator[Callable[[Any, Sequence[Any]], Sequence[Any]]]:
    torch = import_module("torch")

    def gradients(total: Any, variables: Sequence[Any]) -> Sequence[Any]:
        if not total.requires_grad:
            return [None] * len(variables)
        return list(torch.autograd.grad(total, [each.value for each in variables], allow_unused=True))

    with torch.enable_grad():
        yield gradients


class InPlace:
    """For TensorFlow and PyTorch, which compute on the variables themselves."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self.saved = [job.keras.numbers(variable) for variable in job.variables]

    @contextlib.contextmanager
    def holding(self, values: Mapping[int, Array]) -> Iterator[dict[int, Array]]:
        """Yields the variables that have changed meanwhile, once it has ended."""
        job = self._job
        changed: dict[int, Array] = {}
        try:
            for index, value in values.items():
                job.variables[index].assign(np.array(value, self.saved[index].dtype))
            yield changed
        finally:
            for index, (variable, saved) in enumerate(zip(job.variables, self.saved)):
                now = job.keras.numbers(variable)
                if not np.array_equal(now, saved):
                    variable.assign(job.keras.ops.cast(np.array(saved), variable.dtype))
                if not np.allclose(now, values.get(index, saved), 0, 0, equal_nan=True):
                    changed[index] = now

    def take(
        self, values: Mapping[int, Array], batch: Batch, draws: Draws, objective: Objective, scale: float
    ) -> Result:
        job, keras = self._job, self._job.keras
        tensors = {name: keras.ops.convert_to_tensor(np.array(array)) for name, array in batch.items()}
        with self.holding(values) as changed, with_draws(keras, draws.table, draws.sizes):
            if _uses_own_step(job, objective):
                with _recording(job) as given:
                    job.model.train_step(job.data(tensors))
                return Result(None, [], given, changed)
            with (_torch_gradients if keras.backend == "torch" else _tensorflow_gradients)() as gradients_of:
                total, outputs = job.forward(tensors, objective)
                found = gradients_of(total * scale, [job.variables[index] for index in job.trained])
        gradients = {at: None if each is None else keras.numbers(each) / scale for at, each in zip(job.trained, found)}
        return Result(total, outputs, gradients, changed)


class Compiled:
    """For JAX, where each pass is a pure function. One operation at a time, it would compile for much longer."""

    def __init__(self, job: Job) -> None:
        self._job, self._jax = job, import_module("jax")
        self.saved = [job.keras.numbers(variable) for variable in job.variables]
        self._sizes: dict[Any, list[int]] = {}
        self._compiled = self._jax.jit(self._traced, static_argnums=0)

    def _values(self, values: Mapping[int, Array]) -> list[Any]:
        convert, variables = self._job.keras.ops.convert_to_tensor, self._job.variables
        return [convert(values.get(at, each.value), each.dtype) for at, each in enumerate(variables)]

    def holding(self, values: Mapping[int, Array]) -> Any:
        return self._job.keras.module.StatelessScope(list(zip(self._job.variables, self._values(values))), True)

    def _own_step(self, values: Sequence[Any], batch: Mapping[str, Any]) -> Result:
        job, model = self._job, self._job.model
        index_of = {id(variable): index for index, variable in enumerate(job.variables)}
        own = [model.trainable_variables, model.non_trainable_variables]
        lists = [*own, model.optimizer.variables, model.metrics_variables]
        state = tuple([values[index_of[id(v)]] if id(v) in index_of else v.value for v in each] for each in lists)
        with _recording(job) as gradients:
            _, after = model.train_step(state, job.data(batch))
        pairs = zip([*lists[0], *lists[1]], [*after[0], *after[1]])
        return Result(None, [], gradients, {index_of[id(v)]: value for v, value in pairs if id(v) in index_of})

    def _traced(self, key: Any, values: Sequence[Any], batch: Mapping[str, Any], table: Any, scale: Any) -> Result:
        job, objective = self._job, key[0]

        def scaled(trained: Mapping[int, Any]) -> tuple[Any, Result]:
            mapping = [(variable, trained.get(at, values[at])) for at, variable in enumerate(job.variables)]
            with job.keras.module.StatelessScope(mapping, collect_losses=True) as scope:
                before = list(map(scope.get_current_value, job.variables))
                total, outputs = job.forward(batch, objective)
            after = enumerate(map(scope.get_current_value, job.variables))
            return total * scale, Result(total, outputs, {}, {at: each for at, each in after if each is not before[at]})

        with with_draws(job.keras, table, self._sizes.setdefault(key, [])):
            if _uses_own_step(job, objective):
                return self._own_step(values, batch)
            gradients, result = self._jax.grad(scaled, has_aux=True)({at: values[at] for at in job.trained})
        return result._replace(gradients={at: each.astype("float32") / scale for at, each in gradients.items()})  # type: ignore[no-any-return]

    def take(
        self, values: Mapping[int, Array], batch: Batch, draws: Draws, objective: Objective, scale: float
    ) -> Result:
        key = (objective, *(array.shape for array in batch.values()))
        # It also keeps these traces apart from those of the user's own compiled functions.
        with self._jax.default_matmul_precision("float32"):
            result: Result = self._compiled(key, self._values(values), dict(batch), draws.table, np.float32(scale))
        draws.sizes += self._sizes[key]
        changed = {at: self._job.keras.numbers(each) for at, each in result.changed.items()}
        same = [at for at, each in changed.items() if np.array_equal(each, values.get(at, self.saved[at]))]
        return result._replace(changed={at: each for at, each in changed.items() if at not in same})
