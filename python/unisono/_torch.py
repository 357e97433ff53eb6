"""Builds and loads the `torch.distributed` backend. Its source is in `ext/torch`."""

import atexit
import functools
import importlib.util
import inspect
import sys
import sysconfig
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from unisono import _compile, _core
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
    original = getattr(c10d, "_create_shrunk_process_group", None)
    if original is None:
        return

    def create_shrunk(backend: Any, *arguments: Any, **named: Any) -> Any:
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

    vars(c10d)["_create_shrunk_process_group"] = create_shrunk


@functools.cache
def native() -> Any:
    spec = importlib.util.spec_from_file_location("_unisono_c10d", _compile.built(recipe()))
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.start(_core.signal_state())
    _mend_shrink_group(module)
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
        "" if name == "default_pg" else name,
        options.global_ranks_in_group,
        not getattr(options, "enable_reconfigure", False),
    )
