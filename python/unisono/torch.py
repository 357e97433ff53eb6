"""More of Unisono for PyTorch programs than `torch.distributed` can reach.

`dist.init_process_group("unisono")` needs no import of this.
"""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

from unisono import _core, _torch
from unisono._communicator import Communicator
from unisono._errors import InvalidArgumentError

__all__ = ["allocate", "communicator", "process_group"]

_CPU = torch.device("cpu")


def _backend_of(group: dist.ProcessGroup | None) -> object:
    if group is None and not dist.is_initialized():
        raise InvalidArgumentError("there is no default group: call dist.init_process_group first")
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise InvalidArgumentError(f"{group!r} is no process group that this rank is a member of")
    if (backend := _torch.cpu_backend_of(group)) is None:
        raise InvalidArgumentError("the group has no backend for CPU tensors")
    return backend


def communicator(group: dist.ProcessGroup | None = None) -> Communicator:
    """The communicator behind `group`, or behind the default group.

    Its collectives share one order with the group's, async or not. The rank leaves once the group
    is destroyed and this object is closed or dropped.
    """
    shared = _torch.native().share(_backend_of(group))
    if shared is None:
        raise InvalidArgumentError("the group's backend for CPU tensors is not Unisono")
    capsule, timeout = shared
    return Communicator(_core.adopt(capsule, {"timeout": timeout}))


def allocate(
    shape: int | Sequence[int],
    dtype: torch.dtype | None = None,
    group: dist.ProcessGroup | None = None,
) -> torch.Tensor:
    """A collective: every rank of `group` gets its copy of a symmetric tensor of zeros.

    The group's calls work on such tensors, and on views of them, without a copy through staging
    buffers.
    """
    return communicator(group).allocate(shape, dtype or torch.get_default_dtype())


def process_group(
    store: dist.Store, rank: int, size: int, timeout: timedelta = dist.default_pg_timeout
) -> dist.ProcessGroup:
    """Forms a group of `size` ranks that meet in `store`, apart from the default group."""
    kind = dist.ProcessGroup.BackendType.CUSTOM
    group = dist.ProcessGroup(store, rank, size)
    backend = _torch.native().create(store, rank, size, timeout, "", [], True)
    group._register_backend(_CPU, kind, backend)
    group._set_default_backend(kind)
    return group
