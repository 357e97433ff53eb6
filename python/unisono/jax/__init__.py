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
from jax._src.interpreters import mlir

from unisono import _core
from unisono._errors import UnsupportedError
from unisono._types import Options
from unisono.jax import _order, _rewrite, _runtime, _watch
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
    _name_lambdas()
    _prepare_programs()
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
    mark = f"unisono {_core.version} {_runtime.recipe().file_name}"
    cache_key.custom_hook = lambda: earlier() + (mark if _enabled else "")


@functools.cache
def _prepare_programs() -> None:
    """Does what must precede XLA's passes, for each program that JAX compiles for the CPU."""
    compile_and_load = compiler.backend_compile_and_load
    signature = inspect.signature(compile_and_load)

    @functools.wraps(compile_and_load)
    def prepare_and_compile(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs)
        named = given.arguments
        if _enabled and named["backend"].platform == "cpu":
            named["host_callbacks"] = [
                _watch.watched(callback, _runtime.report_callback_failure)
                for callback in named["host_callbacks"]
            ]
            if jax.distributed.is_initialized():
                _order.number_collectives(named["module"], named["options"])
        return compile_and_load(*given.args, **given.kwargs)

    compiler.backend_compile_and_load = prepare_and_compile


@functools.cache
def _name_lambdas() -> None:
    """Names a lambda's module after its line, so that labels tell lambdas apart.

    The line in a module's debug information would not do. The persistent cache ignores that, and
    could give one process the labels of an older version of the file.
    """
    lower = mlir.lower_jaxpr_to_module

    @functools.wraps(lower)
    def lower_with_line(name: str, jaxpr: Any, *args: Any, **kwargs: Any) -> Any:
        if _enabled and getattr(kwargs.get("axis_context"), "num_devices", 1) > 1:
            line = getattr(getattr(jaxpr, "debug_info", None), "func_lineno", None)
            name = name.replace("<lambda>", f"lambda_at_line_{line}") if line else name
        return lower(name, jaxpr, *args, **kwargs)

    mlir.lower_jaxpr_to_module = lower_with_line
