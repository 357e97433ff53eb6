"""What every `import torch` runs. It loads nothing of Unisono's, and never raises."""

import contextlib
from typing import Any


def _create(options: Any, _backend_options: Any) -> Any:
    from unisono import _torch

    return _torch.create(options)


def register() -> None:
    with contextlib.suppress(Exception):
        import torch.distributed as dist

        dist.Backend.register_backend("unisono", _create, extended_api=True, devices=["cpu"])
