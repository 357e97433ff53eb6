import os
import re
import socket
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import unisono

ROOT = Path(__file__).parents[2]


def on_threads(size, body, **options):
    """The results of `body(comm)` on each rank."""

    def rank(comm):
        with comm:
            return body(comm)

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(rank, unisono.in_process(size, **{"timeout": 60, **options})))


def run(*command, status=0, **settings):
    """Runs the command, checks its exit status, and returns everything that it printed."""
    result = subprocess.run(
        [str(word) for word in command],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
        **settings,
    )
    assert result.returncode == status, result.stdout
    return result.stdout


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def python(code):
    return sys.executable, "-c", textwrap.dedent(code)


def ranks(size, *flags):
    return "unisono", "run", "-n", size, "--timeout", "60s", *flags


def simulator():
    folder = Path(os.environ.get("UNISONO_BUILD", ROOT / "build/dev"), "tests/cuda/simulator")
    if not (folder / "libcuda.so.1").exists():
        pytest.skip("the simulated GPU has not been built")
    return folder


def nccl_job(size, *scenarios, flags=(), status=0, **variables):
    """Runs frameworks/nccl_job.py on the doubles, of which NCCL's adds in an order of its own."""
    environment = os.environ | {
        "LD_LIBRARY_PATH": str(simulator()),
        "LD_PRELOAD": "libcudart_double.so:libnccl.so.2",
        "SIMULATOR_DEFECT": "nccl_in_order",
        "NCCL_SOCKET_IFNAME": "lo",
        "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
        "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "100",
    }
    job = sys.executable, ROOT / "tests/python/frameworks/nccl_job.py", size, *scenarios
    return run("unisono", "nccl", *flags, *job, status=status, env=environment | variables)


def code_in(page, index=0):
    """A command that runs a Python block of a page of the docs."""
    return python(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[index])
