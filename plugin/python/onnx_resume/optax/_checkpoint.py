"""Restores a checkpoint of Orbax or Flax with that library, as plain arrays."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from onnx_resume._failures import reporting
from onnx_resume._live_state import Tensors
from onnx_resume._native import CorruptError, InvalidError
from onnx_resume._run import Run
from onnx_resume.optax._export import export
from onnx_resume.optax._loop import is_array, is_trained, names_in, only, parts_of

_RESTORE_IT = "Restore it yourself, and export the parameters with `state`."


def _from_orbax(folder: Path) -> Any:
    """A manager has a folder for each step, and a step one for each item."""
    import orbax.checkpoint as ocp

    if (folder / "_METADATA").exists():
        checkpointer = ocp.PyTreeCheckpointer()
        # As NumPy arrays they need none of the devices that saved them.
        as_arrays = jax.tree.map(
            lambda leaf: ocp.RestoreArgs(restore_type=np.ndarray if hasattr(leaf, "shape") else None),
            checkpointer.metadata(folder).item_metadata.tree,
        )
        return checkpointer.restore(folder, restore_args=as_arrays)
    if items := sorted(each.parent for each in folder.glob("*/_METADATA")):
        steps = [each for each in items if each.name.rpartition("_")[2].isdigit()]
        if not steps:
            return {item.name: _from_orbax(item) for item in items}
    else:
        steps = [each for each in folder.iterdir() if each.name.rpartition("_")[2].isdigit()]
    if not steps:
        raise InvalidError(f"{folder} holds no finished checkpoint. {_RESTORE_IT}")
    return _from_orbax(max(steps, key=lambda each: int(each.name.rpartition("_")[2])))


def _from_msgpack(path: Path) -> Any:
    from flax.serialization import msgpack_restore

    if path.is_dir():
        return {file.stem: _from_msgpack(file) for file in sorted(path.glob("*.msgpack"))}
    return msgpack_restore(path.read_bytes())


def _with_state(tree: Any) -> list[dict[str, Any]]:
    """The dicts that have an `opt_state`. NNX has it one level below the model, under `optimizer`."""
    if not isinstance(tree, Mapping):
        return []
    if "opt_state" in tree:
        return [dict(tree)]
    holders = {key: found for key, each in tree.items() if (found := _with_state(each))}
    if [*holders] == ["optimizer"] and "model" in tree:
        return [{key: each for key, each in tree.items() if key != "optimizer"} | dict(tree["optimizer"])]
    return [each for found in holders.values() for each in found]


def _leaves_by_name(tree: Any) -> dict[str, Any]:
    """NNX saves each array in a box, also a count."""
    return {name.removesuffix("/value"): leaf for name, leaf in zip(names_in(tree), jax.tree.leaves(tree))}


def _by_transformation(tree: Any, optimizer: Any, ignore_key: Collection[str] = (), **options: Any) -> Run:
    holders = _with_state(tree)
    keys = [key for holder in holders for key in ("params", "model", "flax_model") if key in holder]
    if len(holders) != 1 or len(keys) != 1:
        raise InvalidError(f"the checkpoint does not have one `opt_state` next to its `params`. {_RESTORE_IT}")
    rest = {key: each for key, each in holders[0].items() if key not in ignore_key}
    params, saved = rest.pop(keys[0]), rest.pop("opt_state")
    fresh = jax.eval_shape(optimizer.init, only(params, is_trained))
    by_name = {name: np.asarray(leaf) for name, leaf in _leaves_by_name(saved).items()}
    wanted = _leaves_by_name(fresh)
    shapes = [{(name, leaf.shape) for name, leaf in each.items()} for each in (by_name, wanted)]
    if different := sorted(shapes[0] ^ shapes[1]):
        side = "the checkpoint" if different[0] in shapes[0] else "`optimizer`"
        raise InvalidError(
            f"only {side} has the optimizer state '{different[0][0]}' of the shape {different[0][1]}. Give the "
            "transformation that made the state."
        )
    state = jax.tree.unflatten(jax.tree.structure(fresh), [by_name[name] for name in wanted])
    steps = jax.tree.leaves(rest.pop("step", None))
    others = {key: each for key, each in rest.items() if isinstance(each, Mapping) and jax.tree.leaves(each)}
    found: dict[str, Any] = {"step": int(steps[0]) if steps else None, "model_state": others or None}
    return export(params, optimizer=optimizer, state=state, **found | options)


def export_checkpoint(path: Path, *, is_orbax: bool, **options: Any) -> Run:
    with reporting(f"cannot restore {path}", CorruptError, "Copy or save it again.", calls_model=True):
        tree = _from_orbax(path.resolve()) if is_orbax else _from_msgpack(path)
    if hasattr(options.get("optimizer"), "init"):
        return _by_transformation(tree, **options)
    tensors = Tensors()
    leaves = [
        {"path": "/".join(parts_of(keys)), "tensor": tensors.add(leaf) if _is_numeric(leaf) else None}
        for keys, leaf in jax.tree.leaves_with_path(tree, is_leaf=lambda each: each is None)
    ]
    return tensors.run({"restored": leaves}, options)


def _is_numeric(leaf: Any) -> bool:
    return isinstance(leaf, (int, float)) or (is_array(leaf) and np.asarray(leaf).dtype.kind not in "OSU")
