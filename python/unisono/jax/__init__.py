"""Routes the CPU collectives of JAX programs through Unisono.

    import unisono.jax
    unisono.jax.enable()

Every process of the job must call it, before it compiles anything that they run together.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import jax
from jax._src import cache_key

from unisono import _core
from unisono._errors import UnsupportedError
from unisono._types import Options
from unisono.jax import _rewrite, _runtime
from unisono.jax._rewrite import Skipped

if TYPE_CHECKING:
    from typing_extensions import Unpack

try:
    from jax.extend.xla import clear_hlo_module_transformation, register_hlo_module_transformation
except ImportError as error:
    raise UnsupportedError(
        f"unisono.jax needs JAX 0.10.2 or later, not {jax.__version__}"
    ) from error

__all__ = ["Skipped", "disable", "enable", "skipped"]

_skipped: list[Skipped] = []
_enabled = False


def enable(**options: Unpack[Options]) -> None:
    """From now on, JAX compiles collectives into calls of Unisono. Not thread-safe.

    The options, such as `timeout`, are for the communicators that are still to be formed.
    """
    global _enabled
    _runtime.start(options)
    _mark_cache_keys()
    if not _enabled:
        register_hlo_module_transformation(_transform, name="unisono", platforms="cpu")
        _enabled = True
        jax.clear_caches()


def disable() -> None:
    """Leaves collectives to XLA again, except in compiled executables that you still hold."""
    global _enabled
    if _enabled:
        clear_hlo_module_transformation("unisono", platforms="cpu")
        _enabled = False
        jax.clear_caches()


def skipped() -> list[Skipped]:
    """The collectives that were left to XLA, in every program that this process has compiled."""
    return list(_skipped)


def _transform(module: bytes) -> bytes | None:
    return _rewrite.rewrite(module, _skipped.append)


@functools.cache
def _mark_cache_keys() -> None:
    """JAX's persistent cache knows nothing of transformations, and would mix up the executables."""
    earlier = cache_key.custom_hook
    cache_key.custom_hook = lambda: earlier() + (f"unisono {_core.version}" if _enabled else "")
