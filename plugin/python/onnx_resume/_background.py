"""Saves that run while the caller trains. There is one at a time, so they finish in order and hold one copy."""

from __future__ import annotations

import atexit
import ctypes
import logging
import os
import threading
from collections.abc import Callable


class _Save(threading.Thread):
    def __init__(self, write: Callable[[], None]) -> None:
        super().__init__(name="onnx-resume save", daemon=False)
        self._write = write
        self.error: Exception | None = None

    def run(self) -> None:
        try:
            self._write()
        except Exception as error:
            self.error = error
            logging.getLogger("onnx_resume").error("onnx-resume: a save in the background has failed: %s", error)
        finally:
            del self._write


_pending: list[_Save] = []
_turn = threading.RLock()


def start(write: Callable[[], None]) -> None:
    with _turn:
        wait_for_saves()
        save = _Save(write)
        save.start()
        _pending.append(save)


def wait_for_saves() -> None:
    """Returns when every save with `wait=False` is on disk, or raises the error of the one that has failed."""
    with _turn:
        while _pending:
            _pending[0].join()
            if error := _pending.pop().error:
                raise error


def raise_if_failed() -> None:
    """It does not wait."""
    if any(save.error for save in _pending):
        wait_for_saves()


@atexit.register
def _fail_exit_if_lost() -> None:
    try:
        wait_for_saves()
    except Exception:
        # Python ignores an error here. The C library's last handler sets the status, after Python's own have run.
        libc = ctypes.CDLL(None)
        getattr(libc, "__cxa_atexit")(libc._exit, ctypes.c_void_p(1), None)
        raise


def _forget_in_child() -> None:
    global _turn
    _pending.clear()
    _turn = threading.RLock()


os.register_at_fork(after_in_child=_forget_in_child)
