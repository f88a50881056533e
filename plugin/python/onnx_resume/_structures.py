"""The structures of onnx_resume.h that carry options."""

from __future__ import annotations

import operator
import os
from collections.abc import Collection, Mapping, Sequence
from ctypes import POINTER, Structure, c_char_p, c_int, c_int64, c_size_t
from typing import Any, Union

from onnx_resume_command import package_folders

from onnx_resume._native import InvalidError, PathLike

Shapes = Mapping[str, Union[int, Sequence[int]]]


class _Shape(Structure):
    _fields_ = (("name", c_char_p), ("sizes", POINTER(c_int64)), ("rank", c_size_t))


class _Lowering(Structure):
    _fields_ = (
        ("dropout", c_int),
        ("portable", c_int),
        ("shapes", POINTER(_Shape)),
        ("shape_count", c_size_t),
        ("path", c_char_p),
        ("evaluation", c_int),
        ("force", c_int),
    )


class _Provider(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("option_keys", POINTER(c_char_p)),
        ("option_values", POINTER(c_char_p)),
        ("option_count", c_size_t),
        ("library", c_char_p),
        ("runtime", c_char_p),
        ("package_folders", POINTER(c_char_p)),
        ("package_folder_count", c_size_t),
    )


def _texts(texts: Collection[Any]) -> Any:
    return (c_char_p * len(texts))(*(os.fsencode(str(each)) for each in texts))


def _path(path: PathLike | None) -> bytes | None:
    return None if path is None else os.fsencode(path)


def _shape(name: str, given: Any) -> _Shape:
    try:
        sizes = [operator.index(size) for size in (given if hasattr(given, "__iter__") else [given])]
    except TypeError:
        raise InvalidError(f"the shape of '{name}' is {given!r}. Give whole numbers, as in (8, 128).") from None
    return _Shape(name.encode(), (c_int64 * len(sizes))(*sizes), len(sizes))


def lowering(
    dropout: c_int, portable: bool, shapes: Shapes, path: PathLike | None, evaluation: bool, force: bool
) -> Structure:
    fixed = (_Shape * len(shapes))(*(_shape(name, sizes) for name, sizes in shapes.items()))
    return _Lowering(dropout, portable, fixed, len(fixed), _path(path), evaluation, force)


def provider(
    name: str | None, options: Mapping[str, Any], library: PathLike | None, runtime: PathLike | None
) -> Structure:
    if not isinstance(name, (str, type(None))):
        raise InvalidError(
            f"`provider` is {name!r}. Give one name, such as 'cuda', and its options as `provider_options`."
        )
    values, folders = [int(each) if isinstance(each, bool) else each for each in options.values()], package_folders()
    settings = _texts(options), _texts(values), len(options)
    return _Provider(_path(name), *settings, _path(library), _path(runtime), _texts(folders), len(folders))
