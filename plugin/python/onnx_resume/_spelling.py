"""The library's messages name the command's options. A caller in Python has keywords instead."""

from __future__ import annotations

import re

_SWITCHES = ("force", "fresh_optimizer", "hold_rate", "plain_loop")
# What stands in backticks is a whole command, and what stands in quotes is a name from the user's model.
_OPTION = re.compile(
    r"`[^`]*`|(?<!\w)'[^']*'|(?<!\S)--([a-z][a-z-]*)(?: ((?:NAME|FILE|GLOB)(?:\.json)?|model\.onnx|hold)\b)?"
)


def _keyword(match: re.Match[str]) -> str:
    if not match[1]:
        return match[0]
    name, value = match[1].replace("-", "_"), match[2]
    if name == "no_graph":
        return "graph=False"
    if name in _SWITCHES:
        return f"{name}=True"
    return f"{name}={value!r}" if value else f"`{name}`"


def with_keywords(message: str) -> str:
    return _OPTION.sub(_keyword, message)
