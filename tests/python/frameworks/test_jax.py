import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import ROOT, code_in, free_port, python, run

PROGRAMS = sys.executable, Path(__file__).with_name("jax_programs.py")
FAULTS = sys.executable, Path(__file__).with_name("jax_faults.py")


@pytest.mark.long
def test_the_docs_code_runs():
    assert run(*code_in("docs/jax.md")).endswith("[]\n")


def test_devices_of_one_process():
    assert "all agree" in run(*PROGRAMS)


def test_a_dropless_mixture_of_experts_equals_a_dense_one():
    assert "equal the dense" in run(sys.executable, ROOT / "examples/python/moe.py")


def on_processes(program, processes):
    port = free_port()
    with ThreadPoolExecutor(processes) as pool:
        return list(pool.map(lambda index: run(*program, processes, index, port), range(processes)))


@pytest.mark.parametrize("processes", [2, pytest.param(4, marks=pytest.mark.long)])
def test_several_processes(processes):
    assert all("all agree" in output for output in on_processes(PROGRAMS, processes))


@pytest.mark.parametrize("processes", [1, 2])
def test_faults_are_prompt_errors_and_the_job_goes_on(processes):
    assert all("all right" in output for output in on_processes(FAULTS, processes))


def test_the_persistent_cache_keeps_the_two_kinds_apart(tmp_path):
    program = """
        import jax, unisono
        jax.config.update("jax_num_cpu_devices", 2)
        for switch in [unisono.jax.disable, unisono.jax.enable] * 2:
            switch()
            sharding = jax.NamedSharding(jax.make_mesh((2,), ("x",)), jax.P("x"))
            x = jax.device_put(jax.numpy.ones(2), sharding)
            compiled = jax.jit(jax.numpy.sum).lower(x).compile()
            print("unisono_collective" in compiled.as_text(), compiled(x), end=",")
        """
    cache = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    assert "False 2.0,True 2.0," * 2 in run(*python(program), env={**os.environ, **cache})
    assert any(tmp_path.iterdir())


def test_a_collective_that_is_not_understood_is_left_to_xla():
    assert "all skipped" in run(sys.executable, Path(__file__).with_name("jax_unknown.py"))


@pytest.mark.long
def test_every_form_of_replica_groups_is_read_as_xla_reads_it():
    assert "all agree" in run(sys.executable, Path(__file__).with_name("jax_groups.py"))
