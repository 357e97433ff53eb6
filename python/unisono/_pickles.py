"""An object as a head of bounded size, and as parts that follow if it does not fit in that.

The head is the whole pickle, or else says what follows. The first part is then the pickle, and the
others are its large arrays, each where it lies.
"""

from __future__ import annotations

import copyreg
import ctypes
import itertools
import pickle
import struct
import sys
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from unisono._errors import InvalidArgumentError
from unisono._types import Array

WHOLE = pickle.PROTO[0]
"""The first byte of a head that is the whole pickle."""
_PARTS, _FAILED = 0xF5, 0xF6
_HEAD = struct.Struct("<BiQQ")
_LARGE_ARRAY = 32 << 10

# Parts that travel as messages have a tag of their own, so that threads cannot mix them up.
_tags = itertools.cycle(range(2**31 - 2**16, 2**31))


def _rebuild_tensor(data: Any, dtype: Any, shape: tuple[int, ...], requires_grad: bool) -> Any:
    flat = sys.modules["torch"].frombuffer(data, dtype=dtype)
    # Only a tensor that owns its memory can be resized.
    return flat.reshape(shape).clone().requires_grad_(requires_grad)


def _reduce_tensor(tensor: Any) -> Any:
    torch = sys.modules["torch"]
    is_dense = tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested
    is_plain = is_dense and not (tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
    if (
        not is_plain
        or tensor.__dict__
        or tensor.nbytes < _LARGE_ARRAY
        or not tensor.is_contiguous()
        or tensor.untyped_storage().nbytes() < tensor.nbytes
    ):
        return NotImplemented
    # Its numpy() would forbid resizing it for good.
    memory: Any = (ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())
    memory.owner = tensor
    data = pickle.PickleBuffer(memory)
    return _rebuild_tensor, (data, tensor.dtype, tuple(tensor.shape), tensor.requires_grad)


def _reduce_array(array: Any) -> Any:
    """NumPy's own way takes twice as long for a small array, and copies one of dates."""
    dtype = array.dtype
    if dtype.hasobject or not array.flags.c_contiguous or array.nbytes == 0:
        return NotImplemented
    if type(array) is not np.ndarray and dtype.names is None:
        return NotImplemented
    if dtype.isbuiltin == 1 and dtype.kind in "biufc":
        return np.ndarray, (array.shape, dtype.str, pickle.PickleBuffer(array))
    data: Any = np.asarray(array).reshape(-1).view(np.uint8)
    return type(array), (array.shape, dtype, pickle.PickleBuffer(data))


class _Pickler(pickle.Pickler):
    """Collects the pieces of a pickle, and leaves its large arrays out."""

    __slots__ = ("arrays", "pieces")

    def __init__(self) -> None:
        self.pieces: list[bytes] = []
        self.arrays: list[memoryview] = []
        arrays = self.arrays

        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            raw = buffer.raw()
            if len(raw) >= _LARGE_ARRAY:
                arrays.append(raw)
            return len(raw) < _LARGE_ARRAY

        file = types.SimpleNamespace(write=self.pieces.append)
        super().__init__(file, 5, buffer_callback=stays_inside)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind in copyreg.dispatch_table:
            return NotImplemented
        if kind is np.ndarray or kind is np.recarray:
            return _reduce_array(value)
        if kind.__name__ == "Tensor" and kind.__module__ == "torch":
            return _reduce_tensor(value)
        return NotImplemented


# Making a pickler costs more than a small pickle. One that has made a large pickle is dropped, with
# its grown memo.
_idle: list[_Pickler] = []


def pack(value: object, room: int) -> tuple[bytes, list[Array]]:
    """The head, of at most `room` bytes, and the parts."""
    try:
        pickler = _idle.pop()
    except IndexError:
        pickler = _Pickler()
    pickler.dump(value)
    pieces, arrays = pickler.pieces, pickler.arrays
    if not arrays and len(pieces) == 1 and len(pieces[0]) <= room:
        head = pieces.pop()
        pickler.clear_memo()
        _idle.append(pickler)
        return head, []
    # Unpickling ignores what follows a pickle.
    data = b"".join([*pieces, struct.pack(f"<{len(arrays)}Q", *map(len, arrays))])
    return _HEAD.pack(_PARTS, next(_tags), len(data), len(arrays)), [data, *arrays]


def failure(error: Exception, room: int) -> bytes:
    """A head for an object that cannot be pickled, so that no rank waits for it."""
    return (bytes([_FAILED]) + f"{type(error).__name__}: {error}".encode(errors="replace"))[:room]


class Arriving(NamedTuple):
    """An object whose parts follow its head."""

    tag: int
    data: Array
    array_count: int

    @classmethod
    def after(cls, head: Array) -> Arriving | None:
        if head[0] != _PARTS:
            return None
        _, tag, length, array_count = _HEAD.unpack_from(head)
        return cls(tag, np.empty(length, np.uint8), array_count)

    def make_arrays(self) -> list[Array]:
        """Room for the large arrays, once `data` has been filled."""
        start = len(self.data) - 8 * self.array_count
        sizes = struct.unpack_from(f"<{self.array_count}Q", self.data, start)
        return [np.empty(size, np.uint8) for size in sizes]


def tag_in(head: Array) -> int:
    return int(_HEAD.unpack_from(head)[1])


def copy_of(parts: Sequence[Array]) -> list[Array]:
    return [*parts[:1], *(np.frombuffer(array, np.uint8).copy() for array in parts[1:])]


def unpack(head: Array, parts: Sequence[Array], rank: int) -> Any:
    if head[0] == _FAILED:
        why = bytes(head[1:]).rstrip(b"\0").decode(errors="replace")
        raise InvalidArgumentError(f"rank {rank} cannot pickle its object: {why}", (rank,))
    return pickle.loads(parts[0], buffers=parts[1:]) if parts else pickle.loads(head)
