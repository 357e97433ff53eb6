"""The outcome of a call."""

from __future__ import annotations

from collections.abc import Callable

from unisono import _core
from unisono._errors import Error
from unisono._types import Seconds


class Future:
    """The outcome of a call. A blocking call returns one that is complete. Thread-safe.

    Dropping one neither waits nor cancels, and the call's arrays stay alive. An error that nobody
    observed fails the communicator.
    """

    __slots__ = ("_call",)

    def __init__(self, call: _core.Pending | int = -1) -> None:
        # For a blocking call, `call` is only the source rank, as an int.
        self._call = call

    def ready(self) -> bool:
        """Whether the call has ended, with or without an error."""
        return isinstance(self._call, int) or self._call.ready()

    def wait(self, timeout: Seconds | None = None) -> None:
        """Waits until the call has ended, and raises its error.

        If the call is still pending after `timeout` seconds, this raises `TimeoutError`. The call
        itself goes on, with its own time-out.
        """
        self.source(timeout)

    def source(self, timeout: Seconds | None = None) -> int | None:
        """Waits like `wait`. For a `recv`, returns the rank that sent."""
        rank = self._call if isinstance(self._call, int) else self._call.wait(timeout)
        return None if rank < 0 else rank

    def on_done(self, callback: Callable[[Error | None], object]) -> None:
        """Runs `callback` with the call's error or None, once the call has ended.

        The callback runs on a library thread, or at once if the call was a blocking one. A callback
        that raises on the library thread aborts the communicator.
        """
        call = self._call
        if isinstance(call, int):
            callback(None)
            return

        def finish_and_call(error: Error | None) -> None:
            call.ready()
            callback(error)

        call.on_done(finish_and_call)
