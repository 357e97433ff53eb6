"""The calls that carry Python objects. A small object takes one call of the library's."""

from __future__ import annotations

import functools
import itertools
import operator
import pickle
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from unisono import _pickles
from unisono._errors import InvalidArgumentError
from unisono._pickles import WHOLE, Arriving, pack, unpack

if TYPE_CHECKING:
    from unisono import _core
    from unisono._types import Array, Seconds

# The sizes of a head. A collective always moves all of it, and a send only what is used.
_BLOCK = 2 << 10
_MESSAGE = 4000

NUMBERS = frozenset(
    [bool, int, float, complex, *(np.dtype(code).type for code in "?bhilqBHILQefdFD")]
)

_OPS: dict[str, Callable[[Any, Any], Any]] = {
    "sum": operator.add,
    "avg": operator.add,
    "prod": operator.mul,
    # As for arrays, a NaN wins.
    "min": lambda left, right: left if left != left or left <= right else right,
    "max": lambda left, right: left if left != left or left >= right else right,
    "bit_and": operator.and_,
    "bit_or": operator.or_,
    "bit_xor": operator.xor,
}


def _block_of(value: object) -> tuple[bytes, list[Array]]:
    try:
        head, parts = pack(value, _BLOCK)
    except Exception as error:
        head, parts = _pickles.failure(error, _BLOCK), []
    return head.ljust(_BLOCK, b"\0"), parts


def _blocks_of(values: Any, size: int) -> tuple[bytes, dict[int, tuple[bytes, list[Array]]]]:
    """A block for each rank, and by rank the head and parts of each object that has parts."""
    blocks: list[bytes] = []
    larger = {}
    try:
        for value in values:
            head, parts = pack(value, _BLOCK)
            if parts:
                larger[len(blocks)] = head, parts
            blocks.append(head.ljust(_BLOCK, b"\0"))
        if len(blocks) != size:
            raise ValueError(f"there are {len(blocks)} objects for {size} ranks")
    except Exception as error:
        return _pickles.failure(error, _BLOCK).ljust(_BLOCK, b"\0") * size, {}
    return b"".join(blocks), larger


def _split(blocks: bytearray) -> list[bytearray]:
    return [blocks[start : start + _BLOCK] for start in range(0, len(blocks), _BLOCK)]


class ObjectCalls:
    """The part of `Communicator` that pickles. Unpickling runs whatever code the sender chose."""

    __slots__ = ()
    _group: _core.Group

    def broadcast_object(
        self, value: Any, root: int, *, timeout: Seconds | None = None, label: str | None = None
    ) -> Any:
        """Returns the object of `root`: there the object itself, and elsewhere a copy."""
        call = self._group.collective
        head: Array
        if is_root := self._group.rank() == root:
            head, parts = _block_of(value)
        else:
            head, parts = bytearray(_BLOCK), []
        call("broadcast", head, head, None, root, None, False, None, timeout, label)
        if head[0] == WHOLE:
            return value if is_root else pickle.loads(head)

        def spread(arrays: Iterable[Array]) -> None:
            for each in arrays:
                call("broadcast", each, each, None, root, None, False, None, timeout, label)

        if parts:
            spread(parts)
            return value
        if arriving := Arriving.after(head):
            spread([arriving.data])
            parts = [arriving.data, *arriving.make_arrays()]
            spread(parts[1:])
        return unpack(head, parts, root)

    def all_gather_object(
        self, value: Any, *, timeout: Seconds | None = None, label: str | None = None
    ) -> list[Any]:
        """Returns a copy of each rank's object, in rank order."""
        call = self._group.collective
        head, own = _block_of(value)
        blocks = bytearray(_BLOCK * self._group.size())
        call("all_gather", head, blocks, None, None, None, False, None, timeout, label)
        heads = _split(blocks)
        if not blocks[::_BLOCK].strip(pickle.PROTO):
            return list(map(pickle.loads, heads))

        def gather_part(index: int, rooms: Sequence[Array]) -> None:
            part = own[index] if index < len(own) else b""
            call("all_gather", part, rooms, None, None, None, False, None, timeout, label)

        arriving, nothing = list(map(Arriving.after, heads)), bytearray()
        gather_part(0, [each.data if each else nothing for each in arriving])
        parts = [[each.data, *each.make_arrays()] if each else [] for each in arriving]
        for index, rooms in enumerate(itertools.zip_longest(*parts, fillvalue=nothing)):
            if index != 0:
                gather_part(index, rooms)
        return list(map(unpack, heads, parts, itertools.count()))

    def gather_object(
        self, value: Any, root: int, *, timeout: Seconds | None = None, label: str | None = None
    ) -> list[Any] | None:
        """Returns a copy of each rank's object on `root`, and elsewhere None."""
        group = self._group
        head, own = _block_of(value)
        blocks = bytearray(_BLOCK * group.size()) if group.rank() == root else None
        group.collective("gather", head, blocks, None, root, None, False, None, timeout, label)
        if blocks is None:
            if own:
                self._send_parts(head, own, root, timeout)
            elif head[0] != WHOLE:
                unpack(head, own, group.rank())
            return None
        heads = _split(blocks)
        if not blocks[::_BLOCK].strip(pickle.PROTO):
            return list(map(pickle.loads, heads))
        parts = [
            _pickles.copy_of(own) if rank == root else self._receive_parts(each, rank, timeout)
            for rank, each in enumerate(heads)
        ]
        return list(map(unpack, heads, parts, itertools.count()))

    def scatter_object(
        self,
        values: Iterable[Any] | None,
        root: int,
        *,
        timeout: Seconds | None = None,
        label: str | None = None,
    ) -> Any:
        """Returns a copy of entry `rank` of the `values` of `root`, which has one for each rank."""
        group = self._group
        is_root = group.rank() == root
        blocks, larger = _blocks_of(values, group.size()) if is_root else (None, {})
        head = bytearray(_BLOCK)
        group.collective("scatter", blocks, head, None, root, None, False, None, timeout, label)
        for rank in larger:
            if rank != root:
                self._send_parts(*larger[rank], rank, timeout)
        if head[0] == WHOLE:
            return pickle.loads(head)
        if root in larger:
            return unpack(head, _pickles.copy_of(larger[root][1]), root)
        return unpack(head, self._receive_parts(head, root, timeout), root)

    def send_object(
        self, value: Any, target: int, tag: int = 0, *, timeout: Seconds | None = None
    ) -> None:
        """Sends to the next `recv_object` on `target` that has this tag, and may wait for it."""
        head, parts = pack(value, _MESSAGE)
        self._group.transfer(True, head, target, tag, False, None, timeout)
        if parts:
            self._send_parts(head, parts, target, timeout)

    def recv_object(self, source: int, tag: int = 0, *, timeout: Seconds | None = None) -> Any:
        """Returns the oldest object with this tag. `source` may be `ANY_SOURCE`."""
        head = bytearray(_MESSAGE)
        received = self._group.recv_up_to(head, source, tag, False, timeout)
        if head[0] == WHOLE:
            return pickle.loads(head)
        sender = received.source() or 0
        return unpack(head, self._receive_parts(head, sender, timeout), sender)

    def _send_parts(
        self, head: Array, parts: Sequence[Array], target: int, timeout: Seconds | None
    ) -> None:
        tag = _pickles.tag_in(head)
        for part in parts:
            self._group.transfer(True, part, target, tag, False, None, timeout)

    def _receive_parts(self, head: Array, source: int, timeout: Seconds | None) -> list[Array]:
        if (arriving := Arriving.after(head)) is None:
            return []
        self._group.transfer(False, arriving.data, source, arriving.tag, False, None, timeout)
        arrays = arriving.make_arrays()
        for array in arrays:
            self._group.transfer(False, array, source, arriving.tag, False, None, timeout)
        return [arriving.data, *arrays]

    def _reduce_number(
        self, number: Any, op: str, root: int | None, timeout: Seconds | None, label: str | None
    ) -> Any:
        """In Python's arithmetic, so that ints do not overflow, and mix with floats."""
        op = op.strip().lower()
        number = number.item() if isinstance(number, np.generic) else number
        label = f"{op} of a number {label or ''}".strip()
        numbers = (
            self.all_gather_object(number, timeout=timeout, label=label)
            if root is None
            else self.gather_object(number, root, timeout=timeout, label=label)
        )
        if op not in _OPS:
            raise InvalidArgumentError(f"op is {op!r}, and must be one of {', '.join(_OPS)}")
        if numbers is None:
            return None
        result = functools.reduce(_OPS[op], numbers)
        return result / len(numbers) if op == "avg" else result
