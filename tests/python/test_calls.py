import queue
import threading

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import on_threads

import unisono

DTYPES = [
    *map(np.dtype, "?bBhHiIlLqQefdFD"),
    ml_dtypes.bfloat16,
    ml_dtypes.float8_e4m3fn,
    ml_dtypes.float8_e5m2,
]


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_is_summed_as_itself(dtype):
    def body(comm):
        values = np.array([0, comm.rank, 1]).astype(dtype)
        comm.all_reduce(values)
        assert_array_equal(values, np.array([0, 3, 3]).astype(dtype))

    on_threads(3, body)


def test_narrow_floats_round_once():
    def body(comm):
        value = np.array([256 if comm.rank == 0 else 1], ml_dtypes.bfloat16)
        comm.all_reduce(value)
        return float(value[0])

    assert on_threads(3, body) == [258] * 3


@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize("step", [1, 2, -3])
def test_every_collective_leaves_the_rest_of_a_strided_array_alone(async_op, step):
    def body(comm):
        rank, made = comm.rank, []

        def array(values):
            storage = np.full(len(values) * abs(step), -7.0)
            storage[::step] = values
            made.append(storage)
            return storage[::step]

        def expect(future, out, values):
            future.wait()
            assert future.ready()
            assert_array_equal(out, values)

        how = {"async_op": async_op}
        own, blocks = [rank, 10.0], np.arange(6.0) + 10 * rank
        expect(comm.all_reduce(x := array(own), **how), x, [3, 30])
        expect(comm.all_reduce(array(own), "max", out=(x := array([0, 0])), **how), x, [2, 10])
        expect(comm.reduce(x := array(own), 1, "avg", **how), x, [1, 10] if rank == 1 else own)
        expect(comm.broadcast(x := array(own), 2, **how), x, [2, 10])
        everyones = [0, 10, 1, 10, 2, 10]
        expect(comm.all_gather(array(own), x := array([0] * 6), **how), x, everyones)
        x = array([0] * 6)
        expect(comm.gather(array(own), x, 0, **how), x, everyones if rank == 0 else 0)
        x, mine = array([0, 0]), np.array([2.0 * rank, 2 * rank + 1])
        expect(comm.scatter(array(blocks) if rank == 1 else None, x, 1, **how), x, mine + 10)
        expect(comm.reduce_scatter(array(blocks), x, **how), x, 3 * mine + 30)
        expect(
            comm.permute(array(own), x, (rank + 1) % 3, [(rank - 1) % 3], **how),
            x,
            [(rank + 1) % 3, 10],
        )
        expect(comm.permute(None, x, None, [], **how), x, 0)
        x = array([0] * 6)
        expect(
            comm.all_to_all(array(blocks), x, **how),
            x,
            np.concatenate([mine, mine + 10, mine + 20]),
        )
        x = array([0, 0])
        both = [
            unisono.Transfer.recv(x, (rank - 1) % 3),
            unisono.Transfer.send(array(own), (rank + 1) % 3),
        ]
        expect(comm.group(both, **how), x, [(rank - 1) % 3, 10])
        comm.barrier(**how).wait()
        for storage in made:
            assert np.count_nonzero(storage == -7) == len(storage) - len(storage[::step])

    on_threads(3, body)


def test_lists_may_be_uneven():
    def body(comm):
        parts = [np.zeros(count, np.int32) for count in range(3)]
        comm.all_gather(np.full(comm.rank, 5, np.int32), parts)
        assert [part.tolist() for part in parts] == [[], [5], [5, 5]]
        own = np.zeros(comm.rank, np.int32)
        comm.reduce_scatter(tuple(parts), own)
        assert own.tolist() == [15] * comm.rank
        received = [np.zeros(comm.rank, np.int32) for _ in range(3)]
        comm.all_to_all([part + comm.rank for part in parts], received)
        assert [part.tolist() for part in received] == [[5 + peer] * comm.rank for peer in range(3)]

    on_threads(3, body)


def test_shapes_must_agree_unless_one_is_flat():
    def rank(comm):
        values = np.ones([(2, 3), (3, 2)][comm.rank])
        for call in (comm.all_reduce, lambda array: comm.broadcast(array, 0)):
            with pytest.raises(unisono.MismatchError, match=r"rank 1 passed the shape \(3, 2\)"):
                call(values)
        comm.all_reduce(values.ravel() if comm.rank else values, " Sum")
        assert (values == 2).all()

    on_threads(2, rank)


def test_the_shapes_of_all_blocks_must_agree():
    def rank(comm):
        out = np.zeros((2, 3))
        for first in (2, 3), 6:
            blocks = [np.ones(first), np.ones([(2, 3), (3, 2)][comm.rank])]
            with pytest.raises(unisono.MismatchError, match=r"rank 1 passed the shape .*3, 2\)"):
                comm.reduce_scatter(blocks, out=out, async_op=True).wait()
        assert not out.any()
        comm.reduce_scatter([np.ones([(2, 3), 6][comm.rank])] * 2, out=out)
        assert (out == 2).all()
        blocks = [np.full((2, 3) if to == comm.rank else 6, 2.0) for to in range(2)]
        comm.reduce_scatter(blocks, out=out)
        assert (out == 4).all()

    on_threads(2, rank)


def test_a_receive_says_who_sent():
    def body(comm):
        if comm.rank == 1:
            return comm.send(b"hello", 0, tag=4).source()
        text = bytearray(5)
        return comm.recv(text, unisono.ANY_SOURCE, tag=4).source(), text

    assert on_threads(2, body) == [(1, b"hello"), None]


def test_a_split_orders_by_key():
    def body(comm):
        part = comm.split(None if comm.rank == 3 else comm.rank % 2, -comm.rank, timeout=5)
        return part and (part.rank, part.size)

    assert on_threads(4, body) == [(1, 2), (0, 1), (0, 2), None]


def test_a_callback_sees_the_result_and_may_hold_the_last_reference():
    seen, done = [], threading.Semaphore(0)

    def start(comm):
        column = np.ones((2, 2))[:, 0]

        def callback(error):
            seen.append((error, column.tolist(), comm.size))
            done.release()

        comm.all_reduce(column, async_op=True).on_done(callback)

    for comm in unisono.in_process(2):
        start(comm)
    del comm
    assert done.acquire(timeout=60) and done.acquire(timeout=60)
    assert seen == [(None, [2, 2], 2)] * 2


def test_callbacks_of_sends_that_end_at_once_take_their_turn():
    first, second = unisono.in_process(2)
    threads = queue.SimpleQueue()
    futures = [first.send(b"x", 1, async_op=np.True_), first.recv(bytearray(1), 1, async_op=1)]
    for future in futures:
        future.on_done(lambda error: threads.put(threading.get_native_id()))
    second.group([unisono.Transfer.send(b"y", 0), unisono.Transfer.recv(bytearray(1), 0)])
    assert threads.get(timeout=60) == threads.get(timeout=60)
    with pytest.raises(unisono.InvalidArgumentError, match=r"Transfer\.send"):
        first.group([[True, b"x", 1, 0]])


def test_symmetric_arrays_are_views_of_shared_memory():
    def body(comm):
        other = 1 - comm.rank
        grid = comm.allocate((64, 64), ml_dtypes.bfloat16)
        signals = comm.allocate(2, np.uint64)
        assert grid.shape == (64, 64) and not grid.flags.owndata and not grid.any()
        grid[:] = comm.rank + 1
        comm.barrier()
        assert_array_equal(comm.peer(grid[3, ::2], other), np.full(32, other + 1))
        comm.all_reduce(grid)
        comm.put_signal(grid[0], np.full(64, comm.rank, grid.dtype), signals[1:], 7, "add", other)
        assert comm.wait_signal(signals[1:], "ge", 1, other) == 7
        assert (grid[0] == other).all() and (grid[1] == 3).all()
        comm.put(grid[2], grid[0], other)
        comm.quiet()
        comm.barrier()
        fetched = np.zeros((64, 2), grid.dtype)
        comm.get(fetched[:, 1], grid[2], other)
        assert (fetched == [0, other]).all()
        with pytest.raises(unisono.InvalidArgumentError, match="remote is strided"):
            comm.put(grid[:, 0], grid[0], other)
        with pytest.raises(unisono.InvalidArgumentError, match="not from allocate"):
            comm.peer(fetched, other)
        assert comm.allocate(0).size == 0
        return grid

    for grid in on_threads(2, body):
        assert grid[5, 5] == 3  # it outlives its communicator
