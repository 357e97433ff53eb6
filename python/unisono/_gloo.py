"""UNISONO_GLOO: makes every Gloo group of a PyTorch program one of ours."""

import functools
import os
import sys
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from unisono import _hooks, _torch

_Real = dist.ProcessGroupGloo


def _make_real(store: Any, rank: int, size: int, options: Any) -> Any:
    store = dist.PrefixStore("gloo/", store)
    return _Real(store, rank, size, options if options._devices else options._timeout)


@functools.cache
def _stand_in() -> Any:
    module = _torch.native()
    module.use_gloo(_Real._Options, _make_real)
    for name in "Device", "_Options", "create_device", "create_default_device":
        if hasattr(_Real, name):
            setattr(module.GlooStandIn, name, staticmethod(getattr(_Real, name)))
    # Gloo takes a list, and spreads its traffic over them.
    if interface := os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0].strip():
        os.environ.setdefault("UNISONO_INTERFACE", interface)
    return module.GlooStandIn


_has_said = False


def _create(
    store: Any,
    rank: int,
    size: int,
    timeout: Any = timedelta(minutes=30),
    options: Any = None,
    enable_reconfigure: bool = False,
) -> Any:
    global _has_said
    if isinstance(timeout, _Real._Options):
        options = timeout
    elif options is None:
        options = _Real._Options()
        options._timeout = timeout
    asked = _torch.arguments_of_new_group()
    name, job_ranks = _torch.name_for(asked), asked.get("global_ranks_in_group", [])
    connects = not (enable_reconfigure or getattr(options, "enable_reconfigure", False))
    backend = _stand_in()(store, rank, size, options, name, job_ranks, connects)
    if not _has_said and (dist.get_rank() if dist.is_initialized() else rank) == 0:
        print("unisono: UNISONO_GLOO is on, so Unisono runs Gloo's CPU calls", file=sys.stderr)
    _has_said = True
    return backend


class _Replacing(type(_Real)):  # type: ignore[misc]
    """The type of a `ProcessGroupGloo` whose objects are ours. Its subclasses stay Gloo's."""

    def __call__(cls, *arguments: Any, **named: Any) -> Any:
        return (_create if cls is dist.ProcessGroupGloo else super().__call__)(*arguments, **named)

    def __instancecheck__(cls, value: object) -> bool:
        if cls is not dist.ProcessGroupGloo:
            return bool(super().__instancecheck__(value))
        return isinstance(value, _Real) or type(value).__name__ == "GlooStandIn"


def take_its_place() -> None:
    gloo = _Replacing("ProcessGroupGloo", (_Real,), {"__module__": _Real.__module__})
    for module in dist, dist.distributed_c10d, torch._C._distributed_c10d:
        module.ProcessGroupGloo = gloo

    # DDP casts a backend that is marked as Gloo to Gloo's class. CUSTOM would not do, since a group
    # holds one backend of each kind, and its other device may have a plug-in.
    kinds = dist.ProcessGroup.BackendType

    def mark(kind: Any) -> Any:
        return kinds.UNDEFINED if kind == kinds.GLOO else kind

    @_hooks.around(dist.ProcessGroup, "_set_default_backend")
    def _(original: Any, group: Any, backend_type: Any) -> None:
        original(group, mark(backend_type))

    @_hooks.around(dist.ProcessGroup, "_register_backend")
    def _(original: Any, group: Any, device: Any, backend_type: Any, backend: Any = None) -> None:
        original(group, device, mark(backend_type), backend)

    def name(original: Any, group: Any) -> str:
        given = str(original(group))
        names = (group._get_backend(device).name() for device in group._device_types)
        return "gloo" if given == "undefined" and "gloo" in names else given

    for method in "name", "_get_backend_name":
        _hooks.around(dist.ProcessGroup, method)(name)

    @_hooks.around(torch.nn.parallel.DistributedDataParallel, "_get_ddp_logging_data")
    def _(original: Any, model: Any) -> Any:
        return original(model) | {"backend_name": model.process_group.name()}
