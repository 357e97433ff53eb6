"""The ways to form a group."""

from __future__ import annotations

from typing import TYPE_CHECKING

from unisono import _core
from unisono._communicator import Communicator
from unisono._errors import InvalidArgumentError
from unisono._stores import Store
from unisono._types import Options

if TYPE_CHECKING:
    from typing_extensions import Unpack


class CliqueId:
    """A group's secret id. Rank 0 creates it, and the other ranks get it pickled or as text."""

    def __init__(self, text: str) -> None:
        """`text` is `str()` of another id."""
        self._text = _core.check_id(text)

    @classmethod
    def create(cls) -> CliqueId:
        """An id for ranks on one host."""
        return cls(_core.create_id(False))

    @classmethod
    def create_across_hosts(cls) -> CliqueId:
        """An id for ranks on any hosts. Create it on the host of rank 0."""
        return cls(_core.create_id(True))

    def __str__(self) -> str:
        return self._text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CliqueId) and other._text == self._text

    def __hash__(self) -> int:
        return hash(self._text)


def connect(
    store: Store | CliqueId | None = None,
    rank: int | None = None,
    size: int | None = None,
    **options: Unpack[Options],
) -> Communicator:
    """Returns once all ranks have arrived. If set-up fails on one, all raise its cause.

    `store` is where they meet: a `Store`, or a `CliqueId`.

    With no arguments it reads the environment of `unisono run`, torchrun, Open MPI, MPICH or Slurm,
    and without any gives a group of one.
    """
    if store is None and rank is None and size is None:
        return Communicator(_core.connect(options))
    if store is None or rank is None or size is None:
        raise InvalidArgumentError(
            "connect: pass a store or id, a rank and a size, or none of them"
        )
    if isinstance(store, CliqueId):
        return Communicator(_core.connect_by_id(str(store), rank, size, options))
    return Communicator(_core.connect_through(store, rank, size, options))


def join(store: Store | None = None, **options: Unpack[Options]) -> Communicator:
    """Waits until a running group calls `grow` on the same store, and joins it as a last rank.

    With no store, that is the job's own: that of `unisono run`, or UNISONO_STORE.
    """
    return Communicator(_core.join(store, options))


def in_process(size: int, **options: Unpack[Options]) -> list[Communicator]:
    """A whole group in this process, in rank order. Give each communicator to one thread."""
    return [Communicator(group) for group in _core.in_process(size, options)]
