"""One call to leave any framework."""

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
    """Writes a live run to `path`, straight from the framework's memory. Without a path it returns a copy.

    Keras:      export(model, path, example=None, loss=None, graph=True)
    PyTorch:    export(module, path, optimizer=..., scheduler=None, loss=..., example=(x, y), scaler=None, graph=True,
                       clip_global_norm=None, steps_per_epoch=None, step=None, forward=None, training=None,
                       dynamic_shapes=None)
    JAX:        export(params, path, optimizer=transformation, state=..., objective=loss_fn, example=(x, y),
                       model_state=None, rng=None, apply=None, recipe=None)
    Checkpoint: export("checkpoint.pt", path, **the command's options, with underscores)
                export("checkpoint.pt", path, model=module, loss=..., example=(x, y)), which needs no graph file
                export("orbax_folder", path, optimizer=transformation), also for Flax's msgpack
    Run file:   export("run.onnx", path, learning_rate=..., schedule=...) changes those

    A live run is first compared with your own objects, and refused if it would train differently. `prove=False` skips
    that. `example` may be a list of batches.
    `graph` may also be False, the path of an ONNX model, or what `onnx_resume.torch.trace` returned.
    Whatever `to_torch`, `to_keras` or `to_optax` returned needs only its optimizer, and its state in Optax.
    `force` replaces a file of another kind, or a run that a trainer has taken further.
    With wait=False it returns as soon as it has a copy in memory, and writes that in the background. An error there
    is raised by `wait_for_saves()`, by the next `export`, `save` or `load`, or at exit.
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
