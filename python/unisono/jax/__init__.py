"""Routes the CPU collectives of JAX programs through Unisono.

    import unisono.jax
    unisono.jax.enable()

Every process of the job must call it, before it compiles anything that they run together.
"""

from __future__ import annotations

import functools
import inspect
from typing import TYPE_CHECKING, Any

import jax
from jax._src import cache_key, compiler

from unisono import _core, _hooks
from unisono._errors import UnsupportedError
from unisono._types import Options
from unisono.jax import _dispatch, _order, _ragged, _rewrite, _runtime, _watch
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
    _hook_into_jax()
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
    return _rewrite.rewrite(module, _skipped.append, jax.distributed.is_initialized())


@functools.cache
def _hook_into_jax() -> None:
    mark = f"unisono {_core.version} {_runtime.recipe().file_name}"

    @_hooks.around(cache_key, "custom_hook", used_in=cache_key)
    def mark_cache_key(original: Any) -> Any:
        """JAX's persistent cache knows nothing of transformations, and would mix up executables."""
        return original() + (f"{mark} {jax.distributed.is_initialized()}" if _enabled else "")

    @_hooks.around(compiler, "backend_compile_and_load", used_in=compiler)
    def prepare(original: Any, *args: Any, **kwargs: Any) -> Any:
        """Does what must precede XLA's passes, for each program that JAX compiles for the CPU."""
        given = inspect.signature(original).bind(*args, **kwargs)
        named = given.arguments
        if _enabled and named["backend"].platform == "cpu":
            count = functools.partial(
                _runtime.count, failures=int(jax.distributed.is_initialized())
            )
            named["host_callbacks"] = [
                _watch.watched(callback, _runtime.report_failure, count)
                for callback in named["host_callbacks"]
            ]
            if jax.distributed.is_initialized():
                _order.number_operations(named["module"], named["options"])
        return original(*given.args, **given.kwargs)

    _dispatch.follow_dispatches()
    _ragged.mend_gradient()
