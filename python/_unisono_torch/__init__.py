"""The entry points for PyTorch. Every `import torch` loads this, so it loads little else."""

import contextlib
from typing import Any

from _unisono_torch.switch import is_on


class _Plugins(dict[str, Any]):
    """PyTorch's table of third-party backends, with Unisono hidden from `keys()`.

    If `keys()` returns any name, PyTorch gives a "cpu:gloo" group no default backend. Installing
    Unisono must not change such a job.
    """

    def keys(self) -> Any:
        return [name for name in self if name != "UNISONO"]


def _create(options: Any, _backend_options: Any) -> Any:
    from unisono import _torch

    return _torch.create(options)


def register() -> None:
    from torch.distributed import Backend

    Backend.register_backend("unisono", _create, extended_api=True, devices=["cpu"])


def on_import() -> None:
    """Registers the backend, unless this torch looks for it by itself when a job names it."""
    if is_on("UNISONO_GLOO"):
        from unisono import _gloo

        _gloo.take_its_place()
    with contextlib.suppress(Exception):
        from torch.distributed import Backend

        if hasattr(Backend, "_ensure_backend_registered"):
            Backend.UNISONO = "unisono"
        else:
            register()
            Backend._plugins = _Plugins(Backend._plugins)
