"""Builds and loads the `torch.distributed` backend. Its source is in `_native/torch`."""

import atexit
import functools
import importlib.util
import os
import sys
import sysconfig
import threading
from pathlib import Path
from typing import Any

import torch

from unisono import _compile


def recipe() -> _compile.Recipe:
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
def _native() -> Any:
    spec = importlib.util.spec_from_file_location("_unisono_c10d", _compile.built(recipe()))
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)

    def note_main_thread() -> None:
        module.set_main_thread(threading.main_thread().ident)

    note_main_thread()
    os.register_at_fork(after_in_child=note_main_thread)
    atexit.register(lambda: module.drain_all(hasattr(sys, "last_value")))
    return module


def create(options: Any) -> Any:
    return _native().create(options.store, options.group_rank, options.group_size, options.timeout)
