"""One rank's handle on a group."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Final, NamedTuple, TypeVar, cast, get_args, overload

import numpy as np

from unisono import _arrays, _core
from unisono._core import Future
from unisono._errors import Error, InvalidArgumentError
from unisono._lifetime import close_at_exit
from unisono._objects import NUMBERS, ObjectCalls
from unisono._reduction import Reduction
from unisono._stores import Store
from unisono._types import Array, Blocks, Compare, Op, Options, Seconds, SignalOp, Stream

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray
    from typing_extensions import Self, Unpack

ArrayT = TypeVar("ArrayT")

ANY_SOURCE: Final = -1
"""As the source of a `recv` or `wait_signal`: whichever rank comes first."""


class Transfer(NamedTuple):
    """A send or a receive, for `Communicator.group`."""

    is_send: bool
    array: Array
    peer: int
    tag: int

    @classmethod
    def send(cls, array: Array, target: int, tag: int = 0) -> Transfer:
        return cls(True, array, target, tag)

    @classmethod
    def recv(cls, array: Array, source: int, tag: int = 0) -> Transfer:
        return cls(False, array, source, tag)


@dataclass(frozen=True)
class Statistics:
    """One rank's totals since it joined its group. Times are in seconds."""

    calls: int
    """Collectives that have begun."""
    transfers: int
    """Sends and receives."""
    bytes: int
    """The sum of their sizes. A collective's size is the longer of its input and its output."""
    last_arrivals: int
    """In how many collectives this rank was the last to arrive."""
    waited: float
    """Time in waits that have ended, for other ranks or the network."""
    elapsed: float


def _index_of(what: str, name: str, choices: object) -> int:
    names = get_args(choices)
    if str(name).strip().lower() not in names:
        raise InvalidArgumentError(f"{what} is {name!r}, and must be one of {', '.join(names)}")
    return names.index(name.strip().lower())


class Communicator(ObjectCalls):
    """One rank's handle on a group, from `connect` or `in_process`. Thread-safe.

    Every rank must make the same collectives in the same order. Each waits for all ranks, checks
    that they agree, and raises an `Error` that names those at fault.

    An array is anything with the buffer protocol or DLPack. Its elements count in C order, whatever
    its shape. A contiguous one is never copied. Collectives, sends and receives all take:

    - `async_op`: return at once. Leave the arrays alone until the `Future` is ready.
    - `stream`: the arrays are on a GPU, and the call is put on this CUDA stream. For PyTorch's
      CUDA tensors, that is its current one unless you name another.
    - `timeout`: seconds, in place of the communicator's. `math.inf` is no time-out.

    Collectives also take a `label`. Ranks that pass different labels get a `MismatchError`.
    """

    __slots__ = ("__weakref__", "_group")

    def __init__(self, group: _core.Group) -> None:
        self._group = group
        close_at_exit(self)

    @property
    def rank(self) -> int:
        return self._group.rank()

    @property
    def size(self) -> int:
        return self._group.size()

    @property
    def name(self) -> str:
        """The option `name`, or for a split one that is made from its parent's."""
        return self._group.name()

    @property
    def job_rank(self) -> int:
        """This rank's number in the whole job. It stays the same in splits and shrinks."""
        return self._group.job_rank()

    @property
    def parent_ranks(self) -> list[int]:
        """After `shrink`, the rank that each member had in the parent. Otherwise empty."""
        return self._group.parent_ranks()

    @property
    def last_algorithm(self) -> str:
        """The algorithm that ran this rank's latest collective."""
        return self._group.last_algorithm()

    def all_reduce(
        self,
        array: Array,
        op: Op | Reduction = "sum",
        *,
        out: Array | None = None,
        async_op: bool = False,
        stream: Stream | None = None,
        timeout: Seconds | None = None,
        label: str | None = None,
    ) -> Any:
        """Every rank gets the reduction of all inputs: in place, or in `out`.

        Returns a `Future`, or for a plain number, the result.
        """
        if type(array) in NUMBERS and out is None and not async_op and isinstance(op, str):
            return self._reduce_number(array, op, None, timeout, label)
        out = array if out is None else out
        return self._group.collective(
            "all_reduce", array, out, op, None, None, async_op, stream, timeout, label
        )

    def reduce(
        self,
        array: Array,
        root: int,
        op: Op | Reduction = "sum",
        *,
        out: Array | None = None,
        async_op: bool = False,
        stream: Stream | None = None,
        timeout: Seconds | None = None,
        label: str | None = None,
    ) -> Any:
        """`root` gets the reduction of all inputs: in place, or in `out`.

        Returns a `Future`, or for a plain number, the result on `root` and None elsewhere.
        """
        if type(array) in NUMBERS and out is None and not async_op and isinstance(op, str):
            return self._reduce_number(array, op, root, timeout, label)
        if out is None and root == self.rank:
            out = array
        return self._group.collective(
            "reduce", array, out, op, root, None, async_op, stream, timeout, label
        )

    def reduce_scatter(
        self,
        blocks: Blocks,
        out: Array,
        op: Op | Reduction = "sum",
        *,
        async_op: bool = False,
        stream: Stream | None = None,
        timeout: Seconds | None = None,
        label: str | None = None,
    ) -> Future:
        """Rank r gets the reduction of everyone's block r."""
        return self._group.collective(
            "reduce_scatter", blocks, out, op, None, None, async_op, stream, timeout, label
        )

    def all_gather(
        self,
        array: Array,
        out: Blocks,
        *,
        async_op: bool = False,
        stream: Stream | None = None,
        timeout: Seconds | None = None,
        label: str | None = None,
    ) -> Future:
        """Block r of every rank's `out` becomes rank r's input."""
        return self._group.collective(
            "all_gather", array, out, None, None, None, async_op, stream, timeout, label
        )

    def all_to_all(
        self,
        blocks: Blocks,
        out: Blocks,
        *,
        async_op: bool = False,
        stream: Stream | None = None,
        timeout: Seconds | None = None,
        label: str | None = None,
    ) -> Future:
        """Block j of rank i's input becomes block i of rank j's `out`."""
        return self._group.collective(
            "all_to_all", blocks, out, None, None, None, async_op, stream, timeout, label
        )

    def broadcast(
        self,
        array: Array | None,
        root: int,
        *,
        out: Array | None = None,
        async_op: bool = False,
        stream: Stream | None = None,
        timeout: Seconds | None = None,
        label: str | None = None,
    ) -> Future:
        """Every rank gets the input of `root`: in place, or in `out`.

        In place, it may be a list or dict of arrays or parameters, such as a `state_dict`.
        """
        out = array if out is None else out
        return self._group.collective(
            "broadcast", array, out, None, root, None, async_op, stream, timeout, label
        )

    def gather(
        self,
        array: Array,
        out: Blocks | None,
        root: int,
        *,
        async_op: bool = False,
        stream: Stream | None = None,
        timeout: Seconds | None = None,
        label: str | None = None,
    ) -> Future:
        """Gathers rank r's input into block r of `out` on `root`."""
        return self._group.collective(
            "gather", array, out, None, root, None, async_op, stream, timeout, label
        )

    def scatter(
        self,
        array: Blocks | None,
        out: Array,
        root: int,
        *,
        async_op: bool = False,
        stream: Stream | None = None,
        timeout: Seconds | None = None,
        label: str | None = None,
    ) -> Future:
        """Rank r gets block r of the input of `root`."""
        return self._group.collective(
            "scatter", array, out, None, root, None, async_op, stream, timeout, label
        )

    def permute(
        self,
        array: Array | None,
        out: Array,
        source: int | None,
        targets: Iterable[int],
        *,
        async_op: bool = False,
        stream: Stream | None = None,
        timeout: Seconds | None = None,
        label: str | None = None,
    ) -> Future:
        """Sends to each of `targets`, and fills `out` from `source`, or with zeros for None."""
        return self._group.collective(
            "permute", array, out, None, source, targets, async_op, stream, timeout, label
        )

    def barrier(
        self,
        *,
        async_op: bool = False,
        stream: Stream | None = None,
        timeout: Seconds | None = None,
        label: str | None = None,
    ) -> Future:
        """Completes once every rank has called it."""
        return self._group.collective(
            "barrier", None, None, None, None, None, async_op, stream, timeout, label
        )

    def send(
        self,
        array: Array,
        target: int,
        tag: int = 0,
        *,
        async_op: bool = False,
        stream: Stream | None = None,
        timeout: Seconds | None = None,
    ) -> Future:
        """Sends to the next `recv` on `target` that has this tag, and may wait for that `recv`."""
        return self._group.transfer(True, array, target, tag, async_op, stream, timeout)

    def recv(
        self,
        out: Array,
        source: int,
        tag: int = 0,
        *,
        async_op: bool = False,
        stream: Stream | None = None,
        timeout: Seconds | None = None,
    ) -> Future:
        """Receives the oldest message with this tag. `Future.source` says who sent it."""
        return self._group.transfer(False, out, source, tag, async_op, stream, timeout)

    def recv_up_to(
        self,
        out: Array,
        source: int,
        tag: int = 0,
        *,
        async_op: bool = False,
        timeout: Seconds | None = None,
    ) -> Future:
        """Like `recv`, for a message that may be shorter. `Future.count` says how long it was."""
        return self._group.recv_up_to(out, source, tag, async_op, timeout)

    def group(
        self,
        transfers: Iterable[Transfer],
        *,
        async_op: bool = False,
        stream: Stream | None = None,
        timeout: Seconds | None = None,
    ) -> Future:
        """Runs sends and receives together, so that their order cannot deadlock."""
        return self._group.transfers(list(transfers), async_op, stream, timeout)

    def split(
        self, color: int | None, key: int = 0, **options: Unpack[Options]
    ) -> Communicator | None:
        """A collective: ranks with the same color form a new group, ordered by key.

        A rank whose color is None joins no group, and gets None.
        """
        group = self._group.split(color, key, options)
        return None if group is None else Communicator(group)

    def shrink(self, *, without: Iterable[int] = (), **options: Unpack[Options]) -> Communicator:
        """Fails this communicator, and forms a new group of the ranks that call this in time.

        The call does not wait for dead ranks. The callers must be a majority of the ranks not known
        to be dead. Without that majority, and on a rank that comes too late, the call raises
        `AbortedError`. Each rank may call it once.

        The ranks in `without` count as dead, and raise `AbortedError` if they are not. All callers
        must name the same ranks, or they raise `MismatchError`. If the two sides of a cut network
        name each other, both go on.
        """
        return Communicator(self._group.shrink(list(without), options))

    def grow(self, at_least: int = 0, *, store: Store | None = None) -> Communicator | None:
        """A collective: a new group of these ranks, and of those that wait in `join` on `store`.

        The members keep their numbers. With no store, that is the job's own, as under `unisono
        run`. If nobody is waiting the result is None, so a loop may ask at every step. With
        `at_least`, the call waits for that many newcomers, and otherwise raises `TimeoutError`.

        This communicator stays as it was, unless one of its own ranks is lost or late.
        """
        group = self._group.grow(at_least, store)
        return None if group is None else Communicator(group)

    @overload
    def allocate(self, shape: int | Sequence[int], dtype: DTypeLike = ...) -> NDArray[Any]: ...
    @overload
    def allocate(self, shape: int | Sequence[int], dtype: object) -> Any: ...
    def allocate(self, shape: int | Sequence[int], dtype: Any = np.float32) -> Any:
        """A collective: every rank gets its copy of a symmetric array of zeros.

        That is a tensor if `dtype` is one of torch's, and otherwise a NumPy array. A collective
        whose arrays are views of symmetric arrays on all ranks works on them directly, without a
        copy through staging buffers.
        """
        allocation, lengths, sample = self._allocate(shape, dtype, on_device=False)
        return _arrays.own_view(allocation, self.rank, math.prod(lengths), sample).reshape(lengths)

    def allocate_on_device(self, shape: int | Sequence[int], dtype: Any = np.float32) -> Any:
        """Like `allocate`, on this rank's GPU. Drop the array only when no stream uses it.

        It is a CUDA tensor if `dtype` is one of torch's. Otherwise pass it to `cupy.asarray`, or to
        whatever else takes a `__cuda_array_interface__`.
        """
        allocation, lengths, sample = self._allocate(shape, dtype, on_device=True)
        return _arrays.device_view(allocation, self.rank, lengths, sample)

    def _allocate(
        self, shape: int | Sequence[int], dtype: Any, *, on_device: bool
    ) -> tuple[_core.Allocation, tuple[int, ...], Array]:
        def describe() -> tuple[int, Array, tuple[int, ...]]:
            lengths = [
                operator.index(n) for n in (shape if isinstance(shape, Sequence) else [shape])
            ]
            count = math.prod(lengths)
            if any(length < 0 for length in lengths) or count > sys.maxsize:
                raise InvalidArgumentError(f"no array can have the shape {shape}")
            return count, _arrays.sample_of(dtype), tuple(lengths)

        allocation = self._group.allocate(describe, on_device)
        _, sample, lengths = describe()
        return allocation, lengths, sample

    def peer(self, array: ArrayT, rank: int) -> ArrayT:
        """Given a view of a symmetric array or tensor, the same view of the copy that `rank` owns.

        `rank` must be on this host.
        """
        return cast("ArrayT", _arrays.peer_view(array, rank))

    def put(self, remote: NDArray[Any], local: Array, target: int) -> None:
        """Copies `local` into `target`'s copy of `remote`, a view of a symmetric array."""
        self._group.put(remote, local, target)

    def get(self, local: Array, remote: NDArray[Any], source: int) -> None:
        """Fills `local` from `source`'s copy of `remote`, a view of a symmetric array."""
        self._group.get(local, remote, source)

    def put_signal(
        self,
        remote: NDArray[Any] | None,
        local: Array | None,
        signal: NDArray[np.uint64],
        value: int,
        op: SignalOp,
        target: int,
    ) -> None:
        """A put, and then a change to `target`'s copy of `signal`, a view of one element.

        Whoever sees the signal change also sees the data.
        """
        self._group.put_signal(remote, local, signal, value, _index_of("op", op, SignalOp), target)

    def wait_signal(
        self,
        signal: NDArray[np.uint64],
        compare: Compare,
        value: int,
        source: int,
        *,
        timeout: Seconds | None = None,
    ) -> int:
        """Waits until `signal` compares with `value` as `compare` says, and returns the signal.

        Losing `source`, the rank that will signal, ends the wait with an error.
        """
        how = _index_of("compare", compare, Compare)
        return self._group.wait_signal(signal, how, value, source, timeout)

    def fence(self) -> None:
        """Earlier puts reach each target before later ones do."""
        self._group.fence()

    def quiet(self) -> None:
        """Returns once all earlier puts have arrived."""
        self._group.quiet()

    def abort(self) -> None:
        """Ends every rank's pending and later calls with `AbortedError`."""
        self._group.abort()

    def health(self) -> Error | None:
        """Why the communicator has failed, or which rank has died. None if all is well."""
        return self._group.health()

    def statistics(self) -> Statistics:
        """The figures from which `unisono inspect` finds a straggler."""
        return Statistics(*self._group.statistics())

    def close(self) -> None:
        """Waits for this rank's async calls, and leaves the group, as dropping the object does."""
        self._group.close(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # After an exception, the calls that would match our pending ones may never be made.
        self._group.close(None if kind is None else 0)

    def __repr__(self) -> str:
        try:
            return f"<unisono.Communicator: {self._group.describe()}>"
        except Error:
            return "<unisono.Communicator: closed>"
