"""Loads the custom calls, and serves the requests that they make of Python."""

import ctypes
import functools
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_int64, c_size_t, c_void_p, py_object
from pathlib import Path
from typing import Any

import jax

from unisono import _compile, _core, _recipes
from unisono._types import Options
from unisono.jax import _watch
from unisono.jax._cliques import Clique, Failed, lose_step
from unisono.jax._rewrite import TARGET

_options: Options = {}
_cliques: dict[tuple[int, ...], Clique] = {}
# Leak the communicators: XLA's threads may use them even while the interpreter shuts down.
ctypes.pythonapi.Py_IncRef(py_object(_cliques))

_pointer_in = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def recipe() -> _compile.Recipe:
    return _recipes.for_jaxlib(Path(jax.ffi.include_dir()).parent)


def start(options: Options) -> None:
    global _options
    _core.in_process(1, options)  # rejects bad options now, not from inside a JAX program
    _load()
    _options = options


def _clique_of(devices: list[int]) -> Clique:
    key = tuple(devices)
    return _cliques.get(key) or _cliques.setdefault(key, Clique(key))


def _renew(devices: Any, size: int, rank: int, run: int, why: int, room: int) -> int | None:
    try:
        return _clique_of(devices[:size]).renew(rank, run, _options).address()
    except BaseException as error:
        text = str(error) if isinstance(error, Failed) else f"system: {error!r}"
        message = text.encode()[: room - 1]
        ctypes.memmove(why, message, len(message))
        return None


def _fail(devices: Any, size: int, run: int, cause: bytes) -> None:
    _clique_of(devices[:size]).fail(run, cause)


def _find_handler(target: bytes) -> int | None:
    handler = _watch.handler_of(target.decode())
    return None if handler is None else int(_pointer_in(handler, None))


# Must match Hooks in ext/jax/module.cc.
_HOOKS = (
    CFUNCTYPE(c_void_p, POINTER(c_int64), c_size_t, c_int, c_int64, c_void_p, c_size_t)(_renew),
    CFUNCTYPE(None, POINTER(c_int64), c_size_t, c_int64, c_char_p)(_fail),
    CFUNCTYPE(None, c_char_p)(lambda cause: give_up(cause.decode())),
    CFUNCTYPE(c_void_p, c_char_p)(_find_handler),
)


def report_failure(program: int, run_id: int, device: int, message: str) -> None:
    text = message.encode(errors="replace")
    _load().unisono_jax_failed(c_int64(program), c_int64(run_id), device, text)


def give_up(cause: str) -> None:
    """Ends all runs, and among several processes all later ones."""
    lose_step(cause)
    for clique in list(_cliques.values()):
        clique.abort()


def count(*, dispatches: int = 0, failures: int = 0) -> None:
    """For programs that span processes. See in_step() in ext/jax/module.cc."""
    _load().unisono_jax_count(dispatches, failures)


def await_start(device: int, run_id: c_int64) -> bool:
    return bool(_load().unisono_jax_await_start(device, ctypes.byref(run_id)))


@functools.cache
def _load() -> ctypes.CDLL:
    library = ctypes.CDLL(_compile.loadable(recipe()))
    library.unisono_jax_await_start.restype = ctypes.c_bool
    library.unisono_jax_set_hooks(*_HOOKS)
    stages = {
        "instantiate": jax.ffi.pycapsule(library.unisono_jax_load),
        "execute": jax.ffi.pycapsule(library.unisono_jax_collective),
    }
    jax.ffi.register_ffi_target(TARGET, stages, "cpu")
    for target, handler in [
        (_watch.WATCHER, library.unisono_jax_watch),
        (_watch.LOCATOR, library.unisono_jax_locate),
    ]:
        jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(handler), "cpu")
    return library
