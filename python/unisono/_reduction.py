"""Reductions of your own."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from unisono import _core
from unisono._errors import InvalidArgumentError

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray


class Reduction:
    """An op of your own, for `all_reduce`, `reduce` and `reduce_scatter` on host memory.

    `combine(left, right)` gets two NumPy arrays of `dtype`, and returns one of the same shape, as
    `np.logaddexp` does. It must not keep the arrays, nor call Unisono. If it raises, the
    communicator fails with `AbortedError`.

    `left` comes from the lower ranks, so the function need not commute, and the result has the same
    bits at any size and placement. It must do the same on all ranks, which compare `name`.

    `dtype` is one element, of up to 512 bytes. It may be structured, or have a shape.
    """

    def __init__(
        self,
        name: str,
        combine: Callable[[NDArray[Any], NDArray[Any]], NDArray[Any]],
        dtype: DTypeLike,
    ) -> None:
        element = self._element = np.dtype(dtype)
        if not isinstance(name, str) or not callable(combine) or element.hasobject:
            raise InvalidArgumentError(
                "a Reduction needs a str, a function, and a dtype of numbers"
            )

        def on_memory(*memory: memoryview) -> None:
            left, right, out = (np.frombuffer(each, element) for each in memory)
            result = combine(left, right)
            if np.shape(result) != out.shape:
                raise ValueError(f"it returned the shape {np.shape(result)}, not {out.shape}")
            out[...] = result

        # The library sees a struct as bytes, so its fields must be in the name that ranks compare.
        name += f" on {element.base}" if element.base.names and name.strip() else ""
        self._native = _core.Reduction(name, element.itemsize, on_memory)
        self._sample = self._view(np.empty(0, element.base))

    def _view(self, array: Any) -> Any:
        """`array`, or a list of them, in a type that the library has."""
        if isinstance(array, list | tuple):
            return [self._view(each) for each in array]
        if not isinstance(array, np.ndarray):
            return array
        if array.dtype != self._element.base:
            raise InvalidArgumentError(
                f"an array is {array.dtype}, but the reduction is for {self._element.base}"
            )
        return array[..., None].view(np.uint8) if array.dtype.names else array
