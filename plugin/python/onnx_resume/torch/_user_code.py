"""The user's own code that a call runs, for what no trace or trial can show."""

from __future__ import annotations

import dis
import sys
import sysconfig
from collections.abc import Callable, Iterable
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import numpy as np
import torch

_LIBRARIES = (*(str(Path(each.__path__[0])) for each in (torch, np)), str(Path(__file__).parents[1]), "<frozen")


def _is_standard(file: str) -> bool:
    return file.startswith(sysconfig.get_path("stdlib")) and "-packages" not in file


def code_run_by(call: Callable[[], Any]) -> list[CodeType]:
    found: set[CodeType] = set()

    def note(frame: FrameType, event: str, _: Any) -> None:
        if event == "call":
            found.add(frame.f_code)

    earlier = sys.gettrace()
    sys.settrace(note)
    try:
        call()
    finally:
        sys.settrace(earlier)
    return [
        code for code in found if not code.co_filename.startswith(_LIBRARIES) and not _is_standard(code.co_filename)
    ]


def has_branch(code: CodeType) -> bool:
    """Other than on `is None`, and than the one that ends a `with`."""
    names = [each.opname for each in dis.get_instructions(code) if each.opname not in ("TO_BOOL", "EXTENDED_ARG")]
    return any(
        name.endswith(("_IF_FALSE", "_IF_TRUE", "_OR_POP")) and before not in ("IS_OP", "WITH_EXCEPT_START")
        for before, name in zip(names, names[1:])
    )


def names_only_read(codes: Iterable[CodeType]) -> set[str]:
    """Attributes, globals, variables of closures and texts, unless the same code assigns to that name."""
    read: set[str] = set()
    written: set[str] = set()
    for code in codes:
        for each in dis.get_instructions(code):
            kind, _, scope = each.opname.partition("_")
            is_outer = scope in ("ATTR", "GLOBAL", "CONST") or (scope == "DEREF" and each.argval in code.co_freevars)
            # `x.step` is usually a method.
            if is_outer and isinstance(each.argval, str) and (scope, each.argval) != ("ATTR", "step"):
                (written if kind == "STORE" else read).add(each.argval)
    return read - written
