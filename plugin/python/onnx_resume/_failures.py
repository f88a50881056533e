"""Gives any exception its kind, so that the user's model is not blamed for the system's failures or for our bugs."""

from __future__ import annotations

import contextlib
import re
import traceback
from collections.abc import Iterator

from onnx_resume._native import CorruptError, Error, InternalError, InvalidError, ResourceError, UnsupportedError

# They are about the input. Code that tries another way catches these, and lets the others pass.
REFUSALS = (InvalidError, CorruptError, UnsupportedError)
_FULL_ACCELERATOR = re.compile(r"OutOfMemoryError|ResourceExhaustedError|\w+: RESOURCE_EXHAUSTED")


@contextlib.contextmanager
def reporting(
    failure: str, kind: type[Error] = InvalidError, remedy: str = "", *, calls_model: bool = False
) -> Iterator[None]:
    """What a framework or the user's code raises becomes `kind`, and what our own code raises an InternalError."""
    # Native operations have no frame, so when one rejects a model's data, the last frame may be ours.
    rejections = (RuntimeError, TypeError, ValueError, IndexError) if calls_model else RuntimeError
    try:
        yield
    except Error:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error)[:400]}".rstrip(".: ")
        modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
        last = next(name for name in reversed(modules) if not name.startswith("numpy."))
        if isinstance(error, (OSError, MemoryError, ImportError)) or _FULL_ACCELERATOR.match(cause):
            raise ResourceError(f"{failure}: {cause}.") from error
        if last.startswith("onnx_resume.") and not isinstance(error, rejections):
            raise InternalError(f"a bug in onnx-resume, in {last}: {cause}. Please report it.") from error
        raise kind(f"{failure}: {cause}. {remedy}".rstrip()) from error
