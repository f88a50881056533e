"""Replaces a framework's functions while a proof lasts."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any


@contextlib.contextmanager
def with_attributes(holder: Any, values: Mapping[str, Any]) -> Iterator[None]:
    """Sets them past any tracking that the holder does."""
    own = vars(holder)
    before = {key: own[key] for key in values if key in own}
    is_class = isinstance(holder, type)
    put = functools.partial(setattr, holder) if is_class else own.__setitem__
    remove = functools.partial(delattr, holder) if is_class else own.__delitem__
    for key, value in values.items():
        put(key, value)
    try:
        yield
    finally:
        for key in values:
            put(key, before[key]) if key in before else remove(key)


def in_this_thread(holder: Any, functions: Mapping[str, Callable[..., Any]]) -> contextlib.AbstractContextManager[None]:
    """Other threads, such as a data loader's, keep the real functions."""
    thread = threading.get_ident()

    def guarded(real: Callable[..., Any], other: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: (other if threading.get_ident() == thread else real)(*args, **kwargs)

    return with_attributes(holder, {name: guarded(getattr(holder, name), other) for name, other in functions.items()})
