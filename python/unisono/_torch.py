"""Builds and loads the `torch.distributed` backend. Its source is in `ext/torch`."""

import atexit
import functools
import importlib.util
import inspect
import sys
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from unisono import _compile, _core, _hooks, _recipes
from unisono._errors import UnsupportedError


def recipe() -> _compile.Recipe:
    if torch.__version__ < (2, 9):
        raise UnsupportedError(f"Unisono needs torch 2.9 or later, not {torch.__version__}")
    found = _recipes.for_torch(Path(torch.__file__).parent)
    if not torch.compiled_with_cxx11_abi():
        raise found.failure("this torch uses the C++ library's old ABI. Upgrade it")
    return found


def cpu_backend_of(group: object) -> Any:
    """None if it has no backend for CPU tensors, or is no group."""
    cpu = torch.device("cpu")
    if not isinstance(group, dist.ProcessGroup) or cpu not in group._device_types:
        return None
    backend = group._get_backend(cpu)
    # With TORCH_DISTRIBUTED_DEBUG=DETAIL, PyTorch wraps the backend.
    return getattr(backend, "wrapped_pg", backend)


def _mend_shrink_group(module: Any) -> None:
    """PyTorch marks any shrunk CPU backend as Gloo. DDP then casts it to that, and crashes."""
    c10d = dist.distributed_c10d
    if not hasattr(dist, "shrink_group"):
        return

    @_hooks.around(c10d, "_create_shrunk_process_group", used_in=c10d)
    def _(original: Any, backend: Any, *arguments: Any, **named: Any) -> Any:
        group = original(backend, *arguments, **named)
        if module.share(backend) is not None:
            kind = dist.ProcessGroup.BackendType.CUSTOM
            marked, group = (
                group,
                dist.ProcessGroup(group.get_group_store(), group.rank(), group.size()),
            )
            group._register_backend(torch.device("cpu"), kind, backend)
            group._set_default_backend(kind)
            group._set_group_name(marked.group_name)
            group._set_group_desc(marked.group_desc)
        return group


def _match_gloo(module: Any) -> None:
    """Opens to our groups what PyTorch keeps for backends that it knows by name or by class."""
    c10d = dist.distributed_c10d

    def ours_in(group: Any) -> Any:
        backend = cpu_backend_of(dist.group.WORLD if group is None else group)
        return backend if backend is not None and module.is_ours(backend) else None

    @_hooks.around(c10d, "monitored_barrier")
    def _(
        original: Any, group: Any = None, timeout: Any = None, wait_all_ranks: Any = False
    ) -> Any:
        if ours_in(group) is None or dist.get_backend(group) == "gloo":
            return original(group, timeout, wait_all_ranks)
        timeout = dist.default_pg_timeout if timeout is None else timeout
        return (group or dist.group.WORLD).monitored_barrier(timeout, wait_all_ranks)

    dist.monitored_barrier = c10d.monitored_barrier

    @_hooks.around(c10d, "_set_pg_timeout")
    def _(original: Any, timeout: Any, group: Any = None) -> None:
        if (backend := ours_in(group)) is not None:
            module.set_timeout(backend, timeout)
        if backend is None or len((group or dist.group.WORLD)._device_types) > 1:
            original(timeout, group)

    def sequence_number(method: str, original: Any, group: Any) -> Any:
        backend = ours_in(group)
        if backend is None or group.name() in ("nccl", "xccl"):
            return original(group)
        return getattr(backend, method)()

    for method in "_get_sequence_number_for_group", "_set_sequence_number_for_group":
        if hasattr(dist.ProcessGroup, method):
            _hooks.around(dist.ProcessGroup, method)(functools.partial(sequence_number, method))


def _date_callbacks(module: Any) -> None:
    """Tells the backend when each callback was attached, which decides whether it is in order."""

    def attach(original: Any, future: Any, callback: Any) -> Any:
        return original(future, functools.partial(module.call_back, module.issued(), callback))

    for method in ("then", "add_done_callback"):
        _hooks.around(torch._C.Future, method)(attach)


@functools.cache
def native() -> Any:
    loader = ExtensionFileLoader("_unisono_c10d", _compile.loadable(recipe()))
    spec = ModuleSpec(loader.name, loader, origin=loader.path)
    module = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    module.start(_core.signal_state())
    _mend_shrink_group(module)
    _match_gloo(module)
    _date_callbacks(module)
    atexit.register(lambda: module.drain_all(hasattr(sys, "last_value")))
    return module


def arguments_of_new_group() -> dict[str, Any]:
    """What PyTorch knows of the group that it is making. It tells a backend only later."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "_new_process_group_helper":
        frame = frame.f_back
    return dict(frame.f_locals) if frame else {}


def name_for(asked: dict[str, Any]) -> str:
    if (description := asked.get("group_desc")) not in (None, "", "undefined"):
        return str(description)
    return f"pg {asked['group_name']}" if asked.get("group_name") else ""


def create(options: Any) -> Any:
    if hasattr(options, "group_desc"):
        asked = {"group_desc": options.group_desc}
    else:
        asked = arguments_of_new_group()
    return native().create(
        options.store,
        options.group_rank,
        options.group_size,
        options.timeout,
        name_for(asked | {"group_name": options.group_id}),
        options.global_ranks_in_group,
        not getattr(options, "enable_reconfigure", False),
    )
