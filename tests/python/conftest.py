import os
import sys
from pathlib import Path

import pytest

pytest.register_assert_rewrite("support")

# The `unisono` command is beside the interpreter, and Gloo must stay on loopback.
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", JAX_PLATFORMS="cpu")


def pytest_terminal_summary(terminalreporter):
    """Records the skips for scripts/check-skips."""
    if path := os.environ.get("SKIP_LOG"):
        with open(path, "a") as log:
            for report in terminalreporter.stats.get("skipped", []):
                print(f"pytest: {report.nodeid}", file=log)
