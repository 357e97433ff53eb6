"""Compiles the backends into the unpacked wheel that is on PYTHONPATH, for scripts/build-wheels.

They are for each release of torch's four newest minor versions, and each supported jaxlib, that
this Python can install. The argument is a folder in which to keep their headers and libraries.
"""

import json
import os
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from unisono import _compile, _recipes

OLDEST_JAXLIB = (0, 10, 2)
NEEDED = ("/version.py", "/libc10.so", "/libtorch_cpu.so", "/libtorch_python.so")
PIP = sys.executable, "-m", "pip", "--disable-pip-version-check"


def releases_of(package: str) -> list[tuple[int, ...]]:
    listing = subprocess.check_output([*PIP, "index", "versions", "--json", package], timeout=600)
    words = (version.split(".") for version in json.loads(listing)["versions"])
    return sorted(tuple(map(int, parts)) for parts in words if "".join(parts).isdigit())


def unpacked(package: str, release: tuple[int, ...], store: Path) -> Path:
    version = ".".join(map(str, release))
    folder = store / f"{package}-{version}"
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=store) as scratch:
            flags = "--quiet", "--no-deps", "--only-binary=:all:", f"--dest={scratch}"
            subprocess.check_call([*PIP, "download", *flags, f"{package}=={version}"], timeout=1800)
            with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
                names = [n for n in wheel.namelist() if "/include/" in n or n.endswith(NEEDED)]
                wheel.extractall(Path(scratch, "files"), names)
            Path(scratch, "files").rename(folder)
    return folder / package


def main() -> None:
    store = Path(sys.argv[1])
    store.mkdir(parents=True, exist_ok=True)
    torches = releases_of("torch")
    minors = sorted({release[:2] for release in torches})[-4:]
    wanted: list[tuple[Callable[[Path], _compile.Recipe], str, tuple[int, ...]]] = [
        *((_recipes.for_torch, "torch", each) for each in torches if each[:2] in minors),
        *(
            (_recipes.for_jaxlib, "jaxlib", each)
            for each in releases_of("jaxlib")
            if each >= OLDEST_JAXLIB
        ),
    ]
    recipes = [recipe(unpacked(package, release, store)) for recipe, package, release in wanted]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for library in set(pool.map(lambda recipe: _compile.built(recipe, ahead=True), recipes)):
            library.with_suffix(".lock").unlink(missing_ok=True)


if __name__ == "__main__":
    main()
