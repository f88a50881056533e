"""The C interface, through ctypes."""

from __future__ import annotations

import atexit
import ctypes
import json
import os
import weakref
from collections.abc import Mapping
from ctypes import POINTER, byref, c_char_p, c_int32, c_int64, c_size_t, c_uint8, c_uint16, c_uint64, c_void_p
from typing import Any, Union

import numpy as np
import numpy.typing as npt
from onnx_resume_command import native_folder

from onnx_resume._spelling import with_keywords

Array = npt.NDArray[Any]
PathLike = Union[str, "os.PathLike[str]"]

_KINDS = {"i": 0, "u": 1, "f": 2, "V": 4, "b": 6}
_CPU = 1


class Error(ValueError):
    """The base class of all errors. The message gives the cause and the fix."""


class InvalidError(Error):
    """An argument or a file is wrong, or something is missing."""


class CorruptError(Error):
    """A file is damaged."""


class UnsupportedError(Error):
    """The input is valid, but cannot be resumed exactly."""


class ResourceError(Error):
    """The system has failed: a file or a package is missing, or memory or the disk is full."""


class InternalError(Error):
    """A bug in onnx-resume."""


_STATUSES = {1: InvalidError, 2: CorruptError, 3: UnsupportedError, 4: ResourceError, 5: InternalError}
_INTERRUPTED = 6


class _Tensor(ctypes.Structure):
    """OnnxResumeTensor: a name and a DLTensor."""

    _fields_ = (
        ("name", c_char_p), ("data", c_void_p), ("device", c_int32), ("device_id", c_int32), ("ndim", c_int32),
        ("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16),
        ("shape", POINTER(c_int64)), ("strides", POINTER(c_int64)), ("byte_offset", c_uint64),
    )  # fmt: skip


def _open_library() -> ctypes.CDLL:
    opened = ctypes.CDLL(str(native_folder() / "libonnx_resume.so.1"))
    opened.onnx_resume_version.restype = opened.onnx_resume_last_error.restype = c_char_p
    opened.onnx_resume_answer_text.restype = c_void_p
    opened.onnx_resume_answer_tensor.restype = POINTER(_Tensor)
    opened.onnx_resume_answer_tensor_count.restype = c_size_t
    opened.onnx_resume_interrupt_on_sigint()
    # The library can wait for daemon threads at exit only if the main thread has called it.
    atexit.register(opened.onnx_resume_run_free, None)
    return opened


_library = _open_library()


def version() -> str:
    return str(_library.onnx_resume_version().decode())


def call(function: str, *arguments: Any) -> None:
    """Text is encoded and a handle is unwrapped. Anything else must be a ctypes value."""
    passed = [os.fsencode(each) if isinstance(each, (str, os.PathLike)) else each for each in arguments]
    # Python's handler runs in between. If it raises no KeyboardInterrupt, the work goes on.
    while (status := getattr(_library, f"onnx_resume_{function}")(*passed)) == _INTERRUPTED:
        pass
    if status:
        raise _last_error(_STATUSES[status])


def _last_error(kind: type[Error]) -> Error:
    return kind(with_keywords(_library.onnx_resume_last_error().decode()))


class Handle:
    """What `function` makes. It keeps alive whatever that borrows."""

    def __init__(self, kind: str, function: str, *arguments: Any, borrows: object = None) -> None:
        self._as_parameter_ = c_void_p()
        call(function, *arguments, byref(self._as_parameter_))
        self._borrows = borrows
        # An atexit handler or a daemon thread may still use it.
        weakref.finalize(self, getattr(_library, f"onnx_resume_{kind}_free"), self._as_parameter_).atexit = False


def lend(arrays: Mapping[str, Any] | list[tuple[str, Any]]) -> tuple[Any, c_size_t]:
    """A list of views for the library, and its length. The list keeps the arrays alive."""
    tensors = (_Tensor * len(arrays))()
    kept = []
    for tensor, (name, given) in zip(tensors, arrays if isinstance(arrays, list) else arrays.items()):
        array = np.asarray(given)
        if array.dtype.kind not in _KINDS or (array.dtype.kind == "V" and array.dtype.name != "bfloat16"):
            raise InvalidError(f"'{name}' is of the type {array.dtype}, which is not numeric.")
        if not array.dtype.isnative or any(stride < 0 or stride % array.itemsize for stride in array.strides):
            array = array.astype(array.dtype.newbyteorder("="), order="C")
        kept.append(array)
        tensor.name, tensor.data, tensor.device, tensor.ndim = name.encode(), array.ctypes.data, _CPU, array.ndim
        tensor.code, tensor.bits, tensor.lanes = _KINDS[array.dtype.kind], 8 * array.itemsize, 1
        tensor.shape = (c_int64 * array.ndim)(*array.shape)
        tensor.strides = (c_int64 * array.ndim)(*(stride // array.itemsize for stride in array.strides))
    tensors.kept = kept  # type: ignore[attr-defined]
    return tensors, c_size_t(len(arrays))


def bfloat16() -> np.dtype[Any]:
    """ml_dtypes adds it to NumPy. TensorFlow 2.13 has added its own, and fails if another takes the name."""
    if "bfloat16" not in np.sctypeDict:
        import ml_dtypes  # noqa: F401
    return np.dtype("bfloat16")


def _view(tensor: _Tensor, owner: Handle) -> Array:
    kind = next(kind for kind, code in _KINDS.items() if code == tensor.code)
    dtype = bfloat16() if kind == "V" else np.dtype(f"{kind}{tensor.bits // 8}")
    shape = tuple(tensor.shape[: tensor.ndim])
    if 0 in shape:
        return np.empty(shape, dtype)
    memory = (ctypes.c_char * (int(np.prod(shape)) * dtype.itemsize)).from_address(tensor.data)
    memory.owner = owner  # type: ignore[attr-defined]
    array = np.frombuffer(memory, dtype).reshape(shape)
    array.flags.writeable = False
    return array


def text_of(answer: Handle) -> bytes:
    size = c_size_t()
    return ctypes.string_at(_library.onnx_resume_answer_text(answer, byref(size)), size.value)


def ask(
    run: Handle | None, question: str, arguments: object = None, tensors: Mapping[str, Any] | None = None
) -> tuple[Any, list[tuple[str, Array]]]:
    """The answer's JSON, and its tensors as read-only views."""
    return read(Handle("answer", "run_ask", run, question, json.dumps(arguments), *lend(tensors or {})))


def read(answer: Handle) -> tuple[Any, list[tuple[str, Array]]]:
    return json.loads(text_of(answer)), tensors_of(answer)


def tensors_of(answer: Handle) -> list[tuple[str, Array]]:
    returned: list[tuple[str, Array]] = []
    for index in range(_library.onnx_resume_answer_tensor_count(answer)):
        if not (tensor := _library.onnx_resume_answer_tensor(answer, c_size_t(index))):
            raise _last_error(ResourceError)
        returned.append((tensor.contents.name.decode(errors="replace"), _view(tensor.contents, answer)))
    return returned


def widened(array: Array) -> Array:
    """bfloat16 as float32, and anything else as it is."""
    return array.astype("float32") if array.dtype.name == "bfloat16" else array


def load_plugin(path: PathLike) -> None:
    """Loads a shared library that registers custom optimizers or gradients."""
    call("load_plugin", path)
