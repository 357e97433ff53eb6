"""Objects, numbers, collections of arrays, and await."""

import asyncio
import re
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import ROOT, on_threads, ranks, run

import unisono


def sample(kind, rank):
    return {
        "small": {"rank": rank},
        "long": "x" * 20_000 * rank,
        "arrays": [np.arange(5000.0 * index + rank) for index in range(2 * rank)],
        "fortran": (np.arange(40_000).reshape(200, 200).T + rank, None),
    }[kind]


@pytest.mark.parametrize("kind", ["small", "long", "arrays", "fortran"])
def test_every_object_call(kind):
    def body(comm):
        own, everyones = sample(kind, comm.rank), [sample(kind, rank) for rank in range(3)]
        check = np.testing.assert_equal
        check(comm.broadcast_object(own, 2), everyones[2])
        check(comm.all_gather_object(own), everyones)
        check(comm.gather_object(own, 1), everyones if comm.rank == 1 else None)
        check(comm.scatter_object(everyones if comm.rank == 1 else None, 1), own)
        if comm.rank == 2:
            comm.send_object(own, 0, tag=5)
        elif comm.rank == 0:
            check(comm.recv_object(unisono.ANY_SOURCE, tag=5), everyones[2])

    on_threads(3, body)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # of durations with no unit
@pytest.mark.parametrize("count", [0, 3, 30_000])
def test_an_array_in_an_object_arrives_as_it_was(count):
    def body(comm):
        values = np.arange(2 * count).reshape(2, count)
        kinds = ["?", "f2", ">i4", "M8[s]", "U6", "O", "i2,f8", np.dtype("f4", metadata={"a": 1})]
        arrays = [values.astype(kind) for kind in kinds]
        arrays += [arrays[6].view(np.recarray), np.ma.masked_equal(values, 1), np.array(2.5)]
        arrays += [values[:, ::2], np.frombuffer(values.tobytes(), "i8")]
        arrays += [values.view(np.recarray), values.astype("m8")]
        for _ in range(2):
            for array in arrays:
                [(got, again)] = comm.all_gather_object((array, array))
                assert got is again and type(got) is type(array) and got.shape == array.shape
                assert got.dtype == array.dtype
                assert (got.dtype.metadata or None) == array.dtype.metadata
                assert got.tolist() == array.tolist()
                assert got.flags.writeable or not array.flags.writeable

    on_threads(1, body)


@pytest.mark.parametrize("dtype", ["f8", "m8[s]"])
def test_a_large_array_is_not_copied_into_the_pickle_nor_shared(dtype):
    def body(comm):
        array = np.ones(1 << 20, dtype)
        tracemalloc.start()
        comm.broadcast_object({"weights": array}, 0)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < array.nbytes / 8
        comm.scatter_object([array], 0)[:] = comm.gather_object(array, 0)[0][:] = 2
        assert (array.astype(int) == 1).all()

    on_threads(1, body)


def test_an_object_that_cannot_be_pickled_names_its_rank():
    def body(comm):
        bad = threading.Lock() if comm.rank == 1 else np.ones(10_000)
        for call in (
            lambda: comm.all_gather_object(bad),
            lambda: comm.broadcast_object(bad, 1),
            lambda: comm.gather_object(bad, 0),
            lambda: comm.scatter_object([bad, bad], 1),
            lambda: comm.scatter_object([1, 2, 3], 1),
        ):
            with pytest.raises(unisono.InvalidArgumentError, match=r"lock|3 objects") as raised:
                call()
            assert raised.value.ranks == [1]
        assert comm.all_gather_object(comm.rank) == [0, 1]

    on_threads(2, body)


def test_threads_may_send_objects_with_one_tag():
    def body(comm):
        def move(number):
            if comm.rank == 0:
                return comm.send_object((number, np.full(9000, number)), 1)
            number, array = comm.recv_object(0)
            assert (array == number).all()
            return number

        with ThreadPoolExecutor(4) as pool:
            return set(pool.map(move, range(100)))

    assert on_threads(2, body)[1] == set(range(100))


def test_reducing_a_number_returns_the_result():
    def body(comm):
        assert comm.all_reduce(2**63) == 3 * 2**63
        assert comm.all_reduce(0.5 if comm.rank else 0) == 1
        assert comm.all_reduce(np.float32(comm.rank), "AVG") == 1
        assert comm.all_reduce(np.uint8(200), "avg") == 200 and comm.all_reduce(np.True_) == 3
        assert np.isnan(comm.all_reduce([1, np.nan, 0][comm.rank], "min"))
        assert comm.reduce(comm.rank, 1, "max") == (2 if comm.rank == 1 else None)
        with pytest.raises(unisono.MismatchError, match="min"):
            comm.all_reduce(1, "min" if comm.rank else "max")

    on_threads(3, body)


@pytest.mark.parametrize("dtype", ["M8[s]", ">i4", "U3", [("id", "i2"), ("at", "f8", 2)]])
def test_copies_take_any_plain_type(dtype):
    def body(comm):
        values = np.arange(8).astype(dtype)
        everyones = np.zeros(16, dtype)
        comm.all_gather(values[comm.rank :: 2], everyones[::2])
        assert (everyones[::2] == values[[0, 2, 4, 6, 1, 3, 5, 7]]).all()
        assert (everyones[1::2] == np.zeros(8, dtype)).all()
        sent = comm.send(values[:3], 1 - comm.rank, async_op=True)
        assert comm.recv_up_to(everyones, 1 - comm.rank, async_op=comm.rank).count() == 3
        assert (everyones[:3] == values[:3]).all() and sent.count() is None
        shared = comm.allocate(100_000, dtype)
        shared[-1] = values[comm.rank]
        comm.barrier()
        assert comm.peer(shared, 1)[-1] == values[1]
        with pytest.raises(unisono.MismatchError):
            comm.broadcast(np.zeros(2, "M8[ms]" if comm.rank else "M8[s]"), 0)

    on_threads(2, body)


def test_a_single_date_is_a_date():
    def body(comm):
        dates = np.zeros(2, "M8[D]")
        comm.all_gather(np.datetime64(comm.rank + 1, "D"), dates)
        assert dates.astype(int).tolist() == [1, 2]

    on_threads(2, body)


@pytest.mark.parametrize("align", [False, True])
def test_a_view_of_some_fields_cannot_overwrite_the_others(align):
    def body(comm):
        rows = np.full(4, comm.rank, np.dtype([("a", "i1"), ("b", "i1"), ("c", "i8")], align=align))
        with pytest.raises(unisono.InvalidArgumentError, match="only some fields"):
            comm.broadcast(rows[["a", "c"]], 0)
        comm.broadcast(rows[:2].view(np.recarray) if comm.rank else rows[:2], 0)
        assert list(rows["b"]) == [0, 0, comm.rank, comm.rank]

    on_threads(2, body)


@pytest.mark.parametrize("async_op", [False, True])
def test_broadcast_takes_a_collection(async_op):
    def body(comm):
        state = {"bias": np.full(3, comm.rank), "layers": [np.full((4, 2), comm.rank + 0.5).T]}
        comm.broadcast(dict(sorted(state.items(), reverse=comm.rank)), 1, async_op=async_op).wait()
        assert (state["bias"] == 1).all() and (state["layers"][0] == 1.5).all()
        comm.broadcast([], 0, async_op=async_op).wait()
        first = np.full(2, comm.rank)
        with pytest.raises(unisono.MismatchError, match="layout"):
            comm.broadcast({"a": first, f"b{comm.rank}": np.ones(2)}, 0, async_op=async_op).wait()
        with pytest.raises(unisono.InvalidArgumentError, match=r"\['step'\] is of type int"):
            comm.broadcast({"step": 1 if comm.rank else first}, 0, async_op=async_op).wait()
        assert (first == comm.rank).all()

    on_threads(2, body)


def test_a_future_can_be_awaited_and_abandoned():
    first, second = unisono.in_process(2, timeout=60)
    values = np.ones(2)

    async def abandon():
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(first.all_reduce(values, async_op=True), 0.01)

    async def go_on():
        await asyncio.gather(*(comm.barrier(async_op=True) for comm in (first, second)))
        asyncio.get_running_loop().call_later(0.01, second.send, np.zeros(1), 0)
        assert (await first.recv(np.ones(1), unisono.ANY_SOURCE, async_op=True)).source() == 1
        asyncio.get_running_loop().call_later(0.01, second.abort)
        with pytest.raises(unisono.AbortedError):
            await first.barrier(async_op=True)

    asyncio.run(abandon())
    second.all_reduce(np.ones(2))
    asyncio.run(go_on())
    assert list(values) == [2, 2]


def test_the_port_from_mpi4py_draws_one_picture_on_any_ranks():
    example = sys.executable, ROOT / "examples/python/mandelbrot.py"
    alone, shared = (re.sub("The ranks took.*\n", "", run(*ranks(n), *example)) for n in (1, 4))
    assert "@" in alone and alone == shared
