"""How to compile each backend. This imports no framework, so a wheel's build can use it too."""

import hashlib
import runpy
import sys
import sysconfig
from pathlib import Path

from unisono._compile import Recipe


def for_torch(root: Path) -> Recipe:
    facts = runpy.run_path(str(root / "version.py"))
    # The CPU and CUDA builds of one release differ only after the "+", and have one interface.
    release = facts["__version__"].partition("+")[0]
    # Conda keeps the headers and libraries of torch in its prefix.
    homes = [root, Path(sys.prefix)]
    return Recipe(
        name="torch",
        title="PyTorch backend",
        against=f"torch {release} ({facts['git_version'][:8]})",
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


def for_jaxlib(root: Path) -> Recipe:
    """The backend uses only XLA's FFI, so releases with the same headers share one build."""
    headers = sorted((root / "include/xla/ffi/api").glob("*.h"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in headers)).hexdigest()
    return Recipe("jax", "JAX backend", f"XLA's FFI ({digest[:8]})", [root / "include"], [])
