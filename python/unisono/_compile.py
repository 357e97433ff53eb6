"""Compiles a backend against the user's own PyTorch or JAX, once for each version of it."""

import contextlib
import fcntl
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from unisono import _core, _errors

_INSTALL = Path(_core.__file__).parent  # differs in an editable install
_LONGEST_BUILD = 15 * 60


@dataclass(frozen=True)
class Recipe:
    name: str
    title: str
    against: str
    """The framework and its exact version."""
    includes: list[Path]
    flags: list[str]

    @property
    def source(self) -> Path:
        return _INSTALL / "_ext" / self.name / "module.cc"

    @property
    def file_name(self) -> str:
        facts = [_core.version, self.against, sysconfig.get_config_var("SOABI")]
        digest = hashlib.sha256(repr(facts).encode())
        for folder in (self.source.parent, self.source.parents[1], _INSTALL / "include/unisono"):
            for path in sorted(folder.glob("*.*")):
                digest.update(path.read_bytes())
        return f"{self.name}-{digest.hexdigest()[:16]}.so"

    def failure(self, why: str) -> _errors.SystemError:
        return _errors.SystemError(f"cannot build Unisono's {self.title}: {why}")


def built(recipe: Recipe, ahead: bool = False) -> Path:
    """The path of the backend's library, which is compiled if it is missing.

    With `ahead`, the library goes into the package if that is writable, so that all users of the
    install share it.
    """
    name = recipe.file_name
    shared = _INSTALL / "_built" / name
    if shared.exists():
        return shared
    try:
        if ahead and os.access(_INSTALL, os.W_OK):
            library = shared
            library.parent.mkdir(exist_ok=True)
        else:
            library = _cache_folder() / name
        if not _is_trusted(library):
            with _lock(recipe, library.with_suffix(".lock")):
                if not _is_trusted(library):
                    _compile(recipe, library)
    except (OSError, RuntimeError) as error:
        if isinstance(error, _errors.Error):
            raise
        raise recipe.failure(
            f"{error}. Set XDG_CACHE_HOME to a folder of your own, or build it ahead with "
            "`python -m unisono.build`"
        ) from error
    return library


def loadable(recipe: Recipe) -> str:
    """Like `built`, but nobody can put another file in its place, by renaming a folder above it."""
    library = built(recipe)
    if _INSTALL in library.parents:
        return str(library)
    held = Path(f"/proc/self/fd/{os.open(library, os.O_RDONLY)}")
    if not _is_trusted(held):
        raise recipe.failure(f"another user has replaced {library}")
    return str(held)


def _is_trusted(path: Path) -> bool:
    """Whether it exists, and only this user or root can change it."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return False
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & 0o022


def _cache_folder() -> Path:
    given = Path(os.environ.get("XDG_CACHE_HOME", "").strip() or "~/.cache")
    folder = given.expanduser().absolute() / "unisono"
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if not _is_trusted(folder):
        if folder.stat().st_uid != os.geteuid():
            raise PermissionError(f"{folder} belongs to another user, or others can write to it")
        folder.chmod(0o700)
    return folder


@contextlib.contextmanager
def _lock(recipe: Recipe, path: Path) -> Iterator[None]:
    deadline = time.monotonic() + _LONGEST_BUILD
    with path.open("w") as file:
        while True:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            if time.monotonic() > deadline:
                raise recipe.failure(f"another process has held {path} for too long")
            time.sleep(0.1)
        yield


def _compile(recipe: Recipe, library: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    if shutil.which(compiler[0]) is None:
        raise recipe.failure(f"there is no compiler '{compiler[0]}'. Install g++, or set CXX")
    print(
        f"unisono: compiling the {recipe.title} for {recipe.against} into {library.parent}. "
        "This happens once, and may take a minute.",
        file=sys.stderr,
        flush=True,
    )
    # Compile under a temporary name, so that no rank finds a half-written library.
    draft = library.with_suffix(f".{os.getpid()}.part")
    command = [
        *compiler,
        *("-std=c++20", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-DNDEBUG"),
        f"-I{_INSTALL / 'include'}",
        *(f"-isystem{folder}" for folder in recipe.includes),
        *(str(recipe.source), "-o", str(draft), f"-L{_INSTALL / 'lib'}", "-lunisono"),
        *recipe.flags,
    ]
    try:
        result = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_LONGEST_BUILD
        )
        if result.returncode != 0:
            lines = result.stderr.splitlines()
            causes = [line for line in lines if "error" in line][:10] or lines[-10:]
            ending = f"the compiler ended with {result.returncode}"
            raise recipe.failure("\n".join([ending, *causes, shlex.join(command)]))
        draft.chmod(0o755)
        draft.replace(library)
    except subprocess.TimeoutExpired as error:
        raise recipe.failure("the compiler did not finish") from error
    finally:
        draft.unlink(missing_ok=True)
