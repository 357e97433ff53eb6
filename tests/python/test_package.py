import importlib.metadata
import os
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, code_in, python, ranks, run, simulator

import unisono
from unisono import _compile


def test_it_is_installed_with_its_command_and_types(tmp_path):
    package = Path(unisono.__file__).parent
    assert ROOT / "python" not in package.parents
    assert (package / "py.typed").exists() and (package / "_core.pyi").exists()
    assert run("unisono", "--version").strip() == unisono.__version__
    assert importlib.metadata.version("unisono") == unisono.__version__
    hello = ROOT / "examples/python/hello.py"
    assert "sum of 3 ranks: 6" in run(*ranks(3), sys.executable, hello, cwd=tmp_path)


def test_the_docs_code_runs():
    for index in 0, 1:
        assert run(*ranks(2), *code_in("docs/python.md", index)) == ""


def test_it_needs_neither_framework():
    assert not [n for n in importlib.metadata.requires("unisono") if n.startswith(("torch", "jax"))]
    run(*python("import sys, unisono; assert not {'torch', 'jax'} & set(sys.modules)"))


class DictionaryStore:
    def __init__(self):
        self.values, self.calls = {}, threading.local()

    def set(self, key, value, timeout):
        self.values[key] = value

    def get(self, key, timeout):
        if not getattr(self.calls, "made", False):
            self.calls.made = True
            raise TimeoutError("the service is slow")
        return self.values.get(key)


def test_ranks_meet_in_every_way(tmp_path):
    server = unisono.TcpStoreServer()
    for place in [
        unisono.memory_store(),
        unisono.file_store(tmp_path),
        unisono.tcp_store(server.address, server.token),
        unisono.prefixed_store(DictionaryStore(), "job/"),
        pickle.loads(pickle.dumps(unisono.CliqueId.create())),
    ]:

        def rank(number, place=place):
            values = np.ones(1)
            unisono.connect(place, number, 2, timeout=60).all_reduce(values)
            return values[0]

        with ThreadPoolExecutor(2) as pool:
            assert list(pool.map(rank, range(2))) == [2, 2]


def test_settings_work_as_people_type_them(tmp_path):
    program = python("import unisono; unisono.connect(backend='Host').barrier()")
    typed = {"UNISONO_RANK": "0\n", "UNISONO_SIZE": " 1", "UNISONO_STORE": "FILE://~/store\n"}
    for trace in ("0", "Off\n", "~/kept\n"):
        settings = {**os.environ, **typed, "HOME": str(tmp_path), "UNISONO_TRACE": trace}
        run(*program, env=settings, cwd=tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["kept", "store"]


def test_the_compile_cache_trusts_only_its_user(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CXX", "false")
    recipe = _compile.Recipe("jax", "backend", "a test", [], [])
    planted = tmp_path / "unisono" / recipe.file_name
    planted.parent.mkdir()
    planted.touch(0o644)
    assert _compile.built(recipe) == planted
    planted.chmod(0o666)
    with pytest.raises(unisono.Error, match="the compiler ended"):
        _compile.built(recipe)


def test_bad_ways_to_meet_are_named():
    with pytest.raises(unisono.InvalidArgumentError, match="neither a CliqueId nor a Store"):
        unisono.connect("tcp://somewhere", 0, 2)
    with pytest.raises(unisono.InvalidArgumentError, match="or none of them"):
        unisono.connect(rank=0, size=2)
    with pytest.raises(unisono.InvalidArgumentError):
        unisono.CliqueId("nonsense")


def test_device_arrays_run_on_a_stream():
    environment = {**os.environ, "LD_LIBRARY_PATH": str(simulator())}
    assert run(sys.executable, Path(__file__).with_name("on_gpu.py"), env=environment) == "right\n"
