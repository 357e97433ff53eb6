import os
import sys
from pathlib import Path

import pytest

pytest.register_assert_rewrite("support")

# The command is beside the interpreter, and no peer library may leave this host.
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", JAX_PLATFORMS="cpu")
