"""Exports a model and its optimizer from any framework."""

from __future__ import annotations

import inspect
import json
import os
from pathlib import Path
from typing import Any, overload

from typing_extensions import Unpack

from onnx_resume._background import wait_for_saves
from onnx_resume._failures import reporting
from onnx_resume._frameworks import framework_of, module_of
from onnx_resume._live_state import options_text
from onnx_resume._native import Handle, InvalidError, PathLike
from onnx_resume._options import ExportOptions, require_known
from onnx_resume._run import Run


@overload
def export(source: Any, path: None = None, **options: Unpack[ExportOptions]) -> Run: ...
@overload
def export(
    source: Any, path: PathLike, *, force: bool = False, wait: bool = True, **options: Unpack[ExportOptions]
) -> None: ...
def export(
    source: Any,
    path: PathLike | None = None,
    *,
    force: bool = False,
    wait: bool = True,
    **options: Unpack[ExportOptions],
) -> Run | None:
    """Exports a model with its optimizer state and learning rate schedule, as a run file at `path` or as a Run.

        Keras: export(model, path, example=(x, y))
        PyTorch: export(module, path, optimizer=optimizer, scheduler=scheduler, loss=loss_fn, example=(x, y))
        JAX: export(params, path, optimizer=tx, state=opt_state, objective=loss_fn, example=(x, y))
        A checkpoint: export("checkpoint.pt", path, model=module, loss=loss_fn, example=(x, y))
        A new learning rate: export("run.onnx", path, learning_rate=1e-4)

    Args:
        source: A Keras model, a torch.nn.Module, JAX parameters, or the path of a checkpoint or a run file.
        path: The run file to write. Without it, a Run with its own copy of the tensors is returned.
        force: Overwrite a file of another kind, or a run that has been trained further.
        wait: If False, copy the tensors and write them in the background. See `wait_for_saves`.
        **options: What the source needs, such as `optimizer`, `loss` and `example`. docs/python.md lists them all.

    Raises:
        InvalidError: An option is missing, unknown or wrong. The message names it.
        UnsupportedError: The exported run would train differently from the source.
    """
    require_known(options)
    return export_known(source, path, dict(options), force=force, wait=wait)


def _from_checkpoint(path: Path, options: dict[str, Any]) -> Run:
    optimizer = options.get("optimizer")
    if isinstance(optimizer, (str, os.PathLike)) and os.fspath(optimizer).endswith(".json"):
        with reporting(f"cannot read {optimizer}", InvalidError, calls_model=True):
            options["optimizer"] = json.loads(Path(optimizer).read_bytes())
    is_orbax = any(next(path.glob("*/" * depth + "_METADATA"), None) for depth in range(3))
    if not is_orbax and not hasattr(optimizer, "init"):
        return Run(Handle("run", "run_export", path, options_text(options)))
    with reporting("cannot export the checkpoint"):
        return module_of("optax", "_checkpoint").export_checkpoint(path, is_orbax=is_orbax, **options)  # type: ignore[no-any-return]


def export_known(source: Any, path: PathLike | None, options: dict[str, Any], *, force: bool, wait: bool) -> Run | None:
    """A callback may add options that no user has."""
    wait_for_saves()
    run: Run
    is_checkpoint = isinstance(source, (str, os.PathLike))
    # An nnx.Optimizer does not hold its model.
    if not hasattr(source, "opt_state") and (model := options.pop("model", None)) is not None:
        if not is_checkpoint:
            raise InvalidError("`model` goes with a PyTorch checkpoint. A live model is the source itself.")
        with reporting("cannot export the model"):
            run = module_of("torch", "_export").export_checkpoint(source, model, **options)
    elif is_checkpoint:
        run = _from_checkpoint(Path(source), options)
    else:
        with reporting("cannot export the model"):
            run = module_of(framework_of(source, options), "_export").export(source, **options)
    if path is None:
        return run.updated({})
    save_live(run, path, force=force, wait=wait)
    return None


def save_live(run: Run, path: PathLike, *, force: bool, wait: bool) -> None:
    """The run borrows a framework's memory, which the next step changes."""
    wait_for_saves()
    (run if wait else run.updated({})).save(path, force=force, wait=wait)


# Type checkers read `Unpack`. Notebooks and help() read this.
export.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    [*inspect.signature(export).parameters.values()][:-1]
    + [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=...) for name in ExportOptions.__annotations__]
)
