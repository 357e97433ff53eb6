"""What becomes of communicators and callbacks when the interpreter forks or ends."""

import atexit
import os
import sys
import threading
import weakref
from typing import TYPE_CHECKING

from unisono import _core
from unisono._errors import Error

if TYPE_CHECKING:
    from unisono._communicator import Communicator

_PATIENCE = 5  # seconds; nothing says whether it is sys.exit(1) that ends the program

# Oldest first. A set would leave in the order of addresses, and errors would vary from run to run.
_open: "weakref.WeakKeyDictionary[Communicator, None]" = weakref.WeakKeyDictionary()


def close_at_exit(comm: "Communicator") -> None:
    _open[comm] = None


class _Exit:
    """An exit handler. Python drops it after the last handler has run, just before it ends."""

    _has_run = False

    def __call__(self) -> None:
        """Callbacks cannot run once the interpreter shuts down, so the calls must end before."""
        report = threading.excepthook

        # Leaving fails the calls of daemon threads. Python aborts if it ends while one prints why.
        def report_others(raised: threading.ExceptHookArgs) -> None:
            if not isinstance(raised.exc_value, Error):
                report(raised)

        threading.excepthook = report_others
        self._has_run = True
        for held in _open.keyrefs():
            if (comm := held()) is not None:
                comm._group.close(0 if hasattr(sys, "last_value") else _PATIENCE)

    def __del__(self) -> None:
        # multiprocessing drops the handlers unrun in a child that it forks.
        if self._has_run:
            _core.end_callbacks(_PATIENCE)


def _note_main_thread() -> None:
    _core.set_main_thread(threading.main_thread().ident or 0)


def _start_anew() -> None:
    _note_main_thread()
    _open.clear()
    _core.forget_callbacks()


_note_main_thread()
os.register_at_fork(after_in_child=_start_anew)
atexit.register(_Exit())
