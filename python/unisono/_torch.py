"""Builds and loads the `torch.distributed` backend. Its source is in `ext/torch`."""

import atexit
import functools
import importlib.util
import inspect
import sys
import sysconfig
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from unisono import _compile, _core, _hooks
from unisono._errors import UnsupportedError


def recipe() -> _compile.Recipe:
    if torch.__version__ < (2, 9):
        raise UnsupportedError(f"Unisono needs torch 2.9 or later, not {torch.__version__}")
    root = Path(torch.__file__).parent
    # Conda keeps the headers and libraries of torch in its prefix.
    homes = [root, Path(sys.prefix)]
    found = _compile.Recipe(
        name="torch",
        title="PyTorch backend",
        against=f"torch {torch.__version__} ({torch.version.git_version[:8]})",
        includes=[
            *(home / "include" for home in homes),
            *(home / "include/torch/csrc/api/include" for home in homes),
            Path(sysconfig.get_path("include")),
        ],
        flags=[
            *(f"-L{home / 'lib'}" for home in homes),
            *("-lc10", "-ltorch_cpu", "-ltorch_python"),
        ],
    )
    if not torch.compiled_with_cxx11_abi():
        raise found.failure("this torch uses the C++ library's old ABI. Upgrade it")
    return found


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
    _date_callbacks(module)
    atexit.register(lambda: module.drain_all(hasattr(sys, "last_value")))
    return module


def _description(options: Any) -> str:
    if hasattr(options, "group_desc"):
        return str(options.group_desc)
    # An older torch gives a backend its `group_desc` only after it has connected.
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "_new_process_group_helper":
        frame = frame.f_back
    return str(frame.f_locals.get("group_desc") or "") if frame else ""


def create(options: Any) -> Any:
    name = _description(options)
    if name in ("", "undefined"):
        name = f"pg {options.group_id}"
    return native().create(
        options.store,
        options.group_rank,
        options.group_size,
        options.timeout,
        name,
        options.global_ranks_in_group,
        not getattr(options, "enable_reconfigure", False),
    )
