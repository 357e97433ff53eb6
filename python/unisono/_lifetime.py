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

# How long async calls and callbacks get to finish at exit. The wait is bounded because an exit
# handler cannot tell sys.exit(1) from a normal end.
_GRACE_SECONDS = 5

# The open communicators, oldest first. A set would close them in the order of their addresses, and
# errors would vary from run to run.
_open: "weakref.WeakKeyDictionary[Communicator, None]" = weakref.WeakKeyDictionary()


def close_at_exit(comm: "Communicator") -> None:
    _open[comm] = None


class _Exit:
    """An exit handler. Python destroys it after the last handler has run, just before shutdown."""

    _has_run = False

    def __call__(self) -> None:
        """Ends all calls now, because callbacks cannot run once the interpreter shuts down."""
        report = threading.excepthook

        # Closing a communicator fails the calls of daemon threads. Python aborts if it shuts down
        # while such a thread prints its traceback, so Unisono's errors are not printed.
        def report_others(raised: threading.ExceptHookArgs) -> None:
            if not isinstance(raised.exc_value, Error):
                report(raised)

        threading.excepthook = report_others
        self._has_run = True
        for held in _open.keyrefs():
            if (comm := held()) is not None:
                comm._group.close(0 if hasattr(sys, "last_value") else _GRACE_SECONDS)

    def __del__(self) -> None:
        # In a child that it forks, multiprocessing drops the exit handlers without running them.
        if self._has_run:
            _core.end_callbacks(_GRACE_SECONDS)


def _note_main_thread() -> None:
    _core.set_main_thread(threading.main_thread().ident or 0)


def _start_anew() -> None:
    _note_main_thread()
    _open.clear()
    _core.forget_callbacks()


_note_main_thread()
os.register_at_fork(after_in_child=_start_anew)
atexit.register(_Exit())
