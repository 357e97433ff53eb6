"""Arrays that come by DLPack, and views of symmetric memory."""

from __future__ import annotations

import hashlib
import math
import sys
import weakref
from collections.abc import Iterator, ValuesView
from typing import TYPE_CHECKING, Any

import numpy as np

from unisono._errors import InvalidArgumentError

if TYPE_CHECKING:
    from unisono import _core
    from unisono._types import Array, Stream

# DLPack's kinds of device.
_CPU, _CUDA, _CUDA_HOST, _CUDA_MANAGED = 1, 2, 3, 13
_LEGACY_DEFAULT_STREAM = 1


def stream_handle(stream: Stream) -> int:
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if not isinstance(handle, int) or handle < 0:
        raise InvalidArgumentError(f"stream is {stream!r}, which is no CUDA stream")
    return handle


def current_stream(*sides: Any) -> object:
    """PyTorch's current stream if the first of the arrays is its CUDA tensor, or else None."""
    for side in sides:
        for array in side if isinstance(side, list | tuple) else [side]:
            if _is_torch(array, "Tensor"):
                return sys.modules["torch"].cuda.current_stream() if array.is_cuda else None
    return None


def export_dlpack(array: Array, role: str, stream: int | None) -> object:
    if not hasattr(array, "__dlpack__"):
        kinds = "__dlpack__" if stream is not None else "the buffer protocol or __dlpack__"
        raise InvalidArgumentError(f"{role} is of type {type(array).__name__}, without {kinds}")
    device = int(array.__dlpack_device__()[0])
    if stream is None and device not in (_CPU, _CUDA_HOST):
        raise InvalidArgumentError(f"{role} is in device memory, so pass stream=")
    if stream is not None and device not in (_CUDA, _CUDA_MANAGED):
        raise InvalidArgumentError(f"{role} is not on a GPU, so do not pass stream=")
    # PyTorch negates lazily, and would export the values from before the negation.
    if getattr(array, "is_neg", bool)():
        raise InvalidArgumentError(f"{role} has PyTorch's negative bit: call resolve_neg()")
    if getattr(array, "requires_grad", False):
        if not array.is_leaf:
            raise InvalidArgumentError(f"{role} is in autograd's graph: call detach()")
        array = array.detach()  # a parameter
    # Given our stream, the producer makes that stream wait until the array's contents are ready.
    ordering = {} if stream is None else {"stream": stream or _LEGACY_DEFAULT_STREAM}
    if ordering and _is_torch(array, "Tensor"):
        # PyTorch exports only from its current GPU. The library then says if that is the wrong one.
        torch = sys.modules["torch"]
        if array.device.index != torch.cuda.current_device():
            return torch.utils.dlpack.to_dlpack(array)
    try:
        return array.__dlpack__(max_version=(1, 0), **ordering)
    except TypeError:  # before DLPack 1.0
        return array.__dlpack__(**ordering)


def _bytes_in_fields(dtype: np.dtype[Any]) -> int:
    if dtype.subdtype:
        return _bytes_in_fields(dtype.base) * math.prod(dtype.shape)
    return sum(_bytes_in_fields(dtype[name]) for name in dtype.names or ()) or dtype.itemsize


def name_of_plain_type(array: Array, role: str, is_written: bool) -> str | None:
    """For a type that the library lacks. It can be copied, unless its elements are pointers."""
    dtype = getattr(array, "dtype", None)
    if not isinstance(dtype, np.dtype) or dtype.hasobject or dtype.itemsize == 0:
        return None
    if dtype.names is None:
        return str(dtype)
    # Whole elements are copied, and the gaps of a view such as a[["x", "z"]] hold other fields.
    base = getattr(array.base, "dtype", dtype)
    is_padding = array.base is None or (dtype.isalignedstruct and base.names in (None, dtype.names))
    if is_written and _bytes_in_fields(dtype) < dtype.itemsize and not is_padding:
        raise InvalidArgumentError(f"{role} is a view of only some fields. Pass all, or just one")
    return str(np.dtype((np.void, dtype)))  # a record array is like any other


def _leaves_of(value: object, path: str) -> Iterator[tuple[str, Array]]:
    if isinstance(value, dict):
        for key in sorted(value, key=repr):
            yield from _leaves_of(value[key], f"{path}[{key!r}]")
    elif isinstance(value, list | tuple | Iterator | ValuesView):
        for index, each in enumerate(value):
            yield from _leaves_of(each, f"{path}[{index}]")
    elif hasattr(value, "shape") and hasattr(value, "dtype"):
        yield path, value
    else:
        raise InvalidArgumentError(
            f"entry {path} is of type {type(value).__name__}, not an array. Use broadcast_object"
        )


def flatten(collection: object, label: str | None) -> tuple[list[Array], str]:
    """The arrays within lists and dicts, and a label for their keys, shapes and types."""
    leaves = list(_leaves_of(collection, ""))
    layout = [
        (path, tuple(array.shape), str(array.dtype).removeprefix("torch."))
        for path, array in leaves
    ]
    digest = hashlib.sha256(repr(layout).encode()).hexdigest()[:8]
    arrays = [array for _, array in leaves]
    return arrays, f"{label or ''} {len(leaves)} arrays of layout {digest}".strip()


class _Copy:
    """One rank's copy of a symmetric array, as the base of its views."""

    def __init__(self, allocation: _core.Allocation, rank: int, size: int) -> None:
        self.allocation = allocation
        self.size = size
        self.address = allocation.address(rank)
        self.__array_interface__ = {
            "version": 3,
            "shape": (size,),
            "typestr": "|u1",
            "data": (self.address, False),
        }


# A tensor does not show what owns its memory, so that is found by its storage's address.
_behind_tensors: weakref.WeakValueDictionary[int, _Copy] = weakref.WeakValueDictionary()


def _is_torch(value: object, kind: str) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), kind, ()))


def sample_of(dtype: Any) -> Array:
    """An empty array or tensor."""
    if _is_torch(dtype, "dtype"):
        return sys.modules["torch"].empty(0, dtype=dtype, device="cpu")
    return np.empty(0, dtype)


def _flat_tensor(copy: _Copy, like: Array) -> Array:
    if copy.size == 0:
        return like.new_empty(0)
    # A second view of a copy shares the first one's owner, which then lives as long as either.
    copy = _behind_tensors.setdefault(copy.address, copy)
    return sys.modules["torch"].from_numpy(np.asarray(copy)).view(like.dtype)


def own_view(allocation: _core.Allocation, rank: int, count: int, sample: Array) -> Array:
    copy = _Copy(allocation, rank, count * sample.itemsize)
    if _is_torch(sample, "Tensor"):
        return _flat_tensor(copy, sample)
    return np.ndarray(count, sample.dtype, np.asarray(copy))


class DeviceArray:
    """Symmetric memory on a GPU, for a library such as CuPy to take by its array interface."""

    def __init__(
        self, allocation: _core.Allocation, rank: int, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> None:
        self._allocation = allocation
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": shape,
            "typestr": dtype.str,
            "data": (allocation.address(rank), False),
        }


def device_view(
    allocation: _core.Allocation, rank: int, shape: tuple[int, ...], sample: Array
) -> Array:
    if not _is_torch(sample, "Tensor"):
        return DeviceArray(allocation, rank, shape, sample.dtype)
    flat = DeviceArray(allocation, rank, (math.prod(shape) * sample.itemsize,), np.dtype("u1"))
    return sys.modules["torch"].as_tensor(flat).view(sample.dtype).reshape(shape)


def peer_view(array: Array, rank: int) -> Array:
    is_tensor = _is_torch(array, "Tensor")
    if is_tensor and array.untyped_storage().nbytes() == 0:
        return array
    base = _behind_tensors.get(array.untyped_storage().data_ptr()) if is_tensor else array
    while isinstance(base, np.ndarray):
        base = base.base
    if not isinstance(base, _Copy):
        raise InvalidArgumentError("peer: the array is not from allocate(), nor a view of one")
    theirs = _Copy(base.allocation, rank, base.size)
    if is_tensor:
        flat = _flat_tensor(theirs, array)
        return flat.as_strided(array.shape, array.stride(), array.storage_offset())
    offset = array.ctypes.data - base.address if array.size else 0
    return np.ndarray(array.shape, array.dtype, np.asarray(theirs), offset, array.strides)
