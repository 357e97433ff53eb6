"""The hook that every `import torch` runs. It does not load Unisono, and never raises."""

import contextlib
from typing import Any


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
    with contextlib.suppress(Exception):
        from torch.distributed import Backend

        Backend.register_backend("unisono", _create, extended_api=True, devices=["cpu"])
        Backend._plugins = _Plugins(Backend._plugins)
