"""Loads the custom call, and forms a communicator for each group of devices at its first use."""

import ctypes
import functools
import threading
from pathlib import Path
from typing import Any

import jax
import jaxlib
from jax._src import distributed

from unisono import _compile, _core
from unisono._stores import Store
from unisono._types import Options
from unisono.jax._rewrite import TARGET

_Connector = ctypes.CFUNCTYPE(
    ctypes.c_void_p,
    ctypes.POINTER(ctypes.c_int64),
    ctypes.c_int,
    ctypes.c_int,
    ctypes.c_void_p,
    ctypes.c_size_t,
)

_options: Options = {}
_own_store = _core.memory_store()
_lock = threading.Lock()
_groups: dict[tuple[tuple[int, ...], int], _core.Group] = {}


def recipe() -> _compile.Recipe:
    return _compile.Recipe(
        name="jax",
        title="JAX backend",
        against=f"jaxlib {jaxlib.__version__}",
        includes=[Path(jax.ffi.include_dir())],
        flags=[],
    )


def start(options: Options) -> None:
    global _options
    _core.in_process(1, options)  # rejects bad options now, not from inside a JAX program
    _load()
    _options = options


class _CoordinatorStore:
    """The key-value service that `jax.distributed.initialize` has started."""

    def set(self, key: str, value: bytes, timeout: float) -> None:
        distributed.global_state.client.key_value_set_bytes(key, value, allow_overwrite=True)

    def get(self, key: str, timeout: float) -> bytes | None:
        try:
            return bytes(distributed.global_state.client.key_value_try_get_bytes(key))
        except jax.errors.JaxRuntimeError as error:
            if "NOT_FOUND" in str(error):
                return None
            raise


def _group_of(devices: tuple[int, ...], rank: int) -> _core.Group:
    with _lock:
        group = _groups.get((devices, rank))
    if group is not None:
        return group
    local = {device.id for device in jax.local_devices(backend="cpu")}
    store: Store = _own_store if local.issuperset(devices) else _CoordinatorStore()
    # The hash of a tuple of integers is the same in every process, and short enough for a key.
    store = _core.prefixed_store(store, f"unisono/{hash(devices):x}/")
    group = _core.connect_through(store, rank, len(devices), _options)
    # Leak the group: XLA's threads may use it even while the interpreter shuts down.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))
    with _lock:
        _groups[devices, rank] = group
    return group


def _connect(devices: Any, size: int, rank: int, why: int, room: int) -> int | None:
    try:
        return _group_of(tuple(devices[:size]), rank).address()
    except BaseException as error:
        message = f"cannot join the devices {devices[:size]}: {error!r}".encode()[: room - 1]
        ctypes.memmove(why, message, len(message))
        return None


@functools.cache
def _load() -> object:
    library = ctypes.CDLL(str(_compile.built(recipe())))
    connector = _Connector(_connect)
    library.unisono_jax_set_connector(connector)
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(library.unisono_jax_collective), "cpu")
    return connector  # which the cache keeps alive
