"""Builds and loads the `torch.distributed` backend. Its source is in `_native/torch`."""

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


@functools.cache
def native() -> Any:
    spec = importlib.util.spec_from_file_location("_unisono_c10d", _compile.built(recipe()))
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    blocking = tuple(inspect.unwrap(call).__code__ for call in (dist.send, dist.recv))
    module.start(_core.signal_state(), blocking)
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
    return native().create(
        options.store,
        options.group_rank,
        options.group_size,
        options.timeout,
        {"default_pg": "", "undefined": options.group_id, "": options.group_id}.get(name, name),
        options.global_ranks_in_group,
        not getattr(options, "enable_reconfigure", False),
    )
