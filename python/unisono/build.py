"""Builds the PyTorch and JAX backends now, so that a container needs no compiler when it runs."""

import argparse
import importlib
import importlib.util
import sys

from unisono import _compile
from unisono._errors import Error

_MODULES = {"torch": "unisono._torch", "jax": "unisono.jax._runtime"}


def _main() -> int:
    parser = argparse.ArgumentParser(prog="python -m unisono.build", description=__doc__)
    parser.add_argument("frameworks", nargs="*", metavar="torch|jax", help="default: all installed")
    installed = [name for name in _MODULES if importlib.util.find_spec(name)]
    names = parser.parse_args().frameworks or installed
    for name in names:
        if name not in installed:
            parser.error(f"{name} is not installed" if name in _MODULES else f"unknown: {name}")
    if not names:
        parser.error("neither torch nor jax is installed")
    try:
        for name in names:
            print(_compile.built(importlib.import_module(_MODULES[name]).recipe(), ahead=True))
    except Error as error:
        print(f"unisono: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(_main())
