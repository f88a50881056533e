"""Where in the user's code something happens."""

from __future__ import annotations

import linecache
import re
import sys
from pathlib import Path
from types import FrameType

import torch

Site = tuple[str, int]

_PLUMBING = (str(Path(torch.__file__).parent), str(Path(__file__).parents[2]), "<")


def caller() -> Site:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_back and frame.f_code.co_filename.startswith(_PLUMBING):
        frame = frame.f_back
    return (frame.f_code.co_filename, frame.f_lineno) if frame else ("", 0)


def described(site: Site) -> str:
    code = linecache.getline(*site).strip()
    return f"{Path(site[0]).name}:{site[1]}" + (f" (`{code[:100]}`)" if code else "")


def last_in(stack_trace: str | None) -> str:
    """The user's innermost line, described; or nothing."""
    lines = re.findall(r'File "(.+)", line (\d+)', stack_trace or "")
    return next((described((file, int(line))) for file, line in lines[::-1] if not file.startswith(_PLUMBING)), "")
