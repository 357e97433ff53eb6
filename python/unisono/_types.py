"""The types of arguments."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any, Literal, TypeAlias, TypedDict

Array: TypeAlias = Any
"""Anything with the buffer protocol or `__dlpack__`."""

Blocks: TypeAlias = Array | Sequence[Array]
"""An array of equal blocks, or a list or tuple with one array for each rank."""

Stream: TypeAlias = Any
"""A CUDA stream: its handle as an int, or a stream of PyTorch, CuPy or cuda-python."""

Seconds: TypeAlias = float | timedelta
Op: TypeAlias = Literal["sum", "prod", "min", "max", "avg", "bit_and", "bit_or", "bit_xor"]
SignalOp: TypeAlias = Literal["set", "add"]
Compare: TypeAlias = Literal["eq", "ne", "gt", "ge", "lt", "le"]


class Options(TypedDict, total=False):
    """The keyword arguments of `connect`, `join`, `in_process`, `split` and `shrink`."""

    timeout: Seconds | None
    """How long to wait for a late rank: 10 minutes, or UNISONO_TIMEOUT."""
    warn_after: Seconds
    """A wait this long prints one warning: 30 seconds."""
    algorithm: Literal[
        "auto", "inline", "one-shot", "two-shot", "direct", "vendor", "multimem", "inline-two-shot"
    ]
    """Forces an algorithm for every call that it can run. For tests and measurements."""
    backend: Literal["host", "cuda", "nccl", "nvshmem"]
    device: int
    """Which of this process's GPUs the rank drives: by default, the current one."""
    reproducible: bool
    """A reduction on a GPU gives the CPU's bits, or is unsupported."""
    vendor_above: int
    """`cuda` gives float reductions of more bytes to NCCL, which changes the bits."""
    multimem: bool
    """Lets `cuda` reduce large calls in the NVLink switch, which changes the bits."""
    blocking_communicators: bool
    """NCCL's blocking mode: it starts no thread for each call, but may wait for ever."""
    share_on_split: bool
    """Lets communicators split from this one share its NCCL resources, and so its failures."""
    max_channels: int
    """The most blocks that a GPU collective may run on."""
    name: str
    """The group's name in messages, `unisono inspect` and traces."""
    job_ranks: Sequence[int]
    """For a group that is part of a larger job: the number of each rank in that job."""
