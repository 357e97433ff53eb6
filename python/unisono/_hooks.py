"""Hooks into the private parts of PyTorch, JAX and vLLM, which any of their releases may change."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from unisono._errors import UnsupportedError


def require(owner: Any, name: str, used_in: Any = None) -> Any:
    """Returns `owner.name`, if the code of `used_in` still refers to it. Otherwise refuses to run.

    A hook that has no effect would go unnoticed, until a result was wrong.
    """
    if not hasattr(owner, name) or (used_in and not _is_used(name, used_in)):
        framework = getattr(owner, "__module__", owner.__name__).partition(".")[0]
        raise UnsupportedError(
            f"Unisono cannot run with this version of {framework}, which no longer uses "
            f"{owner.__name__}.{name}. Upgrade Unisono, or use an earlier {framework}"
        )
    return getattr(owner, name)


def _is_used(name: str, code: Any) -> bool:
    try:
        source = inspect.getsource(code)
    except OSError:  # an install without sources
        return True
    return source.count(name) > source.count(f"def {name}")


def around(owner: Any, name: str, used_in: Any = None) -> Callable[[Callable[..., Any]], None]:
    """A decorator. Its function runs in place of `owner.name`, and gets the original first."""
    original = require(owner, name, used_in)

    def install(hook: Callable[..., Any]) -> None:
        @functools.wraps(original, updated=())
        def hooked(*arguments: Any, **named: Any) -> Any:
            return hook(original, *arguments, **named)

        setattr(owner, name, hooked)

    return install
