"""Key-value stores, through which ranks find each other."""

import os
from typing import Protocol

from unisono import _core


class Store(Protocol):
    """Any object with these two thread-safe methods.

    Strangers may be able to read it, so hosts need UNISONO_TOKEN, or the same key file.
    If the service cannot be reached in time, raise `TimeoutError`, and `connect` tries again.
    """

    def set(self, key: str, value: bytes, timeout: float) -> None:
        """Stores `value`, replacing any earlier one."""

    def get(self, key: str, timeout: float) -> bytes | None:
        """The value, or None if none appears in time. It may also return None at once."""


def memory_store() -> Store:
    """A store for the threads of this process."""
    return _core.memory_store()


def file_store(directory: str | os.PathLike[str]) -> Store:
    """A store in `directory`, which is created if missing. Its files stay until removed."""
    return _core.file_store(os.fsencode(directory))


def tcp_store(address: str, token: str) -> Store:
    """A client of the `TcpStoreServer` at "host:port"."""
    return _core.tcp_store(address, token)


def prefixed_store(store: Store, prefix: str) -> Store:
    """A view of `store` that puts `prefix` before each key.

    Groups that connect through one store at the same time each need their own prefix.
    """
    return _core.prefixed_store(store, prefix)


class TcpStoreServer:
    """Serves a store while it lives. Port 0 picks a free port, and an empty token a random one."""

    def __init__(self, address: str = "127.0.0.1:0", token: str = "") -> None:
        self._server = _core.TcpStoreServer(address, token)

    @property
    def address(self) -> str:
        return self._server.address

    @property
    def token(self) -> str:
        return self._server.token
