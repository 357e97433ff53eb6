"""One exception class for each error code."""

import builtins
from collections.abc import Iterable
from typing import ClassVar


class Error(RuntimeError):
    """What the library raises. `ranks` are the ranks at fault, ascending."""

    __module__ = "unisono"
    code: ClassVar[str]

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks: list[int] = list(ranks)

    def __init_subclass__(cls) -> None:
        if cls.__module__ == __name__:
            cls.__module__ = "unisono"
            _BY_CODE[cls.code] = cls


_BY_CODE: dict[str, type[Error]] = {}


class InvalidArgumentError(Error, ValueError):
    """A rank passed a bad argument. The communicator stays usable."""

    code = "invalid_argument"


class UnsupportedError(Error):
    """The call has no meaning on this type or backend. The communicator stays usable."""

    code = "unsupported"


class MismatchError(Error):
    """The ranks made different calls. After a collective, the communicator stays usable."""

    code = "mismatch"


class TimeoutError(Error, builtins.TimeoutError):
    """A rank was late past the time-out. The communicator has failed."""

    code = "timeout"


class PeerLostError(Error):
    """A rank died or closed its communicator, which has failed. See `Communicator.shrink`."""

    code = "peer_lost"


class AbortedError(Error):
    """A rank aborted, was interrupted or began a shrink, or a shrink left this rank out."""

    code = "aborted"


class OutOfMemoryError(Error, MemoryError):
    """A rank ran out of memory."""

    code = "out_of_memory"


class SystemError(Error):
    """The operating system, a store or a vendor's library failed on a rank."""

    code = "system"


def make_error(code: str, message: str, ranks: list[int]) -> Error:
    return _BY_CODE[code](message, ranks)
