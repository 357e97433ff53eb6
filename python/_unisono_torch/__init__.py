"""What every `import torch` runs. It loads nothing of Unisono's, and never raises."""

import contextlib
from typing import Any


class _Plugins(dict[str, Any]):
    """PyTorch's table of added backends. While `keys()` gives any, a group of "cpu:gloo" gets no
    default backend, and installing Unisono must not change that job."""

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
