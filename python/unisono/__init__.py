"""Fast, exact collectives across threads, processes, hosts and GPUs.

    comm = unisono.connect()
    comm.all_reduce(gradients)

PyTorch needs no import of this: `dist.init_process_group("unisono")`. For JAX, see `unisono.jax`.
"""

import importlib as _importlib
import typing as _typing

from unisono import _core
from unisono._communicator import ANY_SOURCE, Communicator, Statistics, Transfer
from unisono._connect import CliqueId, connect, in_process, join
from unisono._core import Future
from unisono._errors import (
    AbortedError,
    Error,
    InvalidArgumentError,
    MismatchError,
    OutOfMemoryError,
    PeerLostError,
    UnsupportedError,
)

# These are not in __all__, where they would hide the built-in exceptions of the same names.
from unisono._errors import SystemError as SystemError
from unisono._errors import TimeoutError as TimeoutError
from unisono._reduction import Reduction
from unisono._stores import (
    Store,
    TcpStoreServer,
    file_store,
    memory_store,
    prefixed_store,
    tcp_store,
)
from unisono._types import Op, Options

__version__: str = _core.version

__all__ = [
    "ANY_SOURCE",
    "AbortedError",
    "CliqueId",
    "Communicator",
    "Error",
    "Future",
    "InvalidArgumentError",
    "MismatchError",
    "Op",
    "Options",
    "OutOfMemoryError",
    "PeerLostError",
    "Reduction",
    "Statistics",
    "Store",
    "TcpStoreServer",
    "Transfer",
    "UnsupportedError",
    "connect",
    "file_store",
    "in_process",
    "join",
    "memory_store",
    "prefixed_store",
    "tcp_store",
]

if _typing.TYPE_CHECKING:
    from unisono import jax as jax
    from unisono import torch as torch
else:

    def __getattr__(name: str) -> object:
        if name in ("jax", "torch"):
            return _importlib.import_module(f"unisono.{name}")
        raise AttributeError(f"module 'unisono' has no attribute {name!r}")
