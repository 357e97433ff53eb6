import re
import socket
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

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


def code_in(page, index=0):
    """A command that runs a Python block of a page of the docs."""
    return python(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[index])
