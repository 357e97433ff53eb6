import array
import gc
import tracemalloc
import weakref

import numpy as np
import pytest
from support import on_threads

import unisono


class OnlyDlpack:
    def __init__(self, values, device=None):
        self.values, self.device = values, device

    def __dlpack__(self, **how):
        return self.values.__dlpack__(**how)

    def __dlpack_device__(self):
        return self.device or self.values.__dlpack_device__()


def test_any_buffer_or_dlpack_object_will_do():
    def body(comm):
        plain, matrix = array.array("d", [1, 2]), np.ones((2, 3), np.int16)
        comm.all_reduce(plain)
        comm.all_reduce(memoryview(plain)[1:])
        comm.all_reduce(OnlyDlpack(matrix))
        comm.all_reduce(OnlyDlpack(matrix[:, 1]))
        return plain.tolist(), matrix.tolist()

    assert on_threads(2, body) == [([2, 8], [[2, 4, 2]] * 2)] * 2


def test_elements_count_in_c_order_whatever_the_layout():
    def body(comm):
        values = np.arange(6.0).reshape(2, 3).copy(order="CF"[comm.rank])
        comm.all_reduce(values)
        return values.tolist()

    assert on_threads(2, body) == [[[0, 2, 4], [6, 8, 10]]] * 2


@pytest.mark.parametrize("wrap", [lambda values: values, OnlyDlpack])
def test_a_contiguous_array_is_used_where_it_lies(wrap):
    first, second = unisono.in_process(2)
    values, other = np.zeros(1 << 20), np.zeros(1 << 20)
    tracemalloc.start()
    future = first.all_reduce(wrap(values), async_op=True)
    assert tracemalloc.get_traced_memory()[1] < values.nbytes
    tracemalloc.stop()
    # If `values` had been copied, the result would appear only once the Future is waited for.
    other += 1
    second.all_reduce(other)
    assert values[-1] == 1
    future.wait()


def test_an_async_call_keeps_its_arrays_until_it_ends():
    first, second = unisono.in_process(2)
    values = np.ones(100_000)
    alive = weakref.ref(values)
    first.all_reduce(values, async_op=True)
    del values
    gc.collect()
    assert alive() is not None
    other = np.ones(100_000)
    second.all_reduce(other)
    assert (other == 2).all()
    first.close()
    assert alive() is None


def read_only():
    values = np.ones(2)
    values.flags.writeable = False
    return values


@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize(
    ("bad", "how", "error", "message"),
    [
        (read_only(), {}, unisono.InvalidArgumentError, "the output is read-only"),
        (OnlyDlpack(read_only()), {}, unisono.InvalidArgumentError, "read-?only"),
        (None, {}, unisono.InvalidArgumentError, "is None"),
        (np.ndarray(2, float, np.ones(1), 0, 0), {}, unisono.InvalidArgumentError, "one place"),
        (b"12", {}, unisono.InvalidArgumentError, "read-only"),
        ([1.0, 2.0], {}, unisono.InvalidArgumentError, "is of type list"),
        (np.ones(2, ">f8"), {}, unisono.UnsupportedError, ">f8"),
        (np.ones(2, object), {}, unisono.UnsupportedError, "object"),
        (np.zeros(2, "M8[s]"), {}, unisono.UnsupportedError, "datetime64"),
        (np.ones(2), {"op": "mean"}, unisono.InvalidArgumentError, "'mean'.* one of sum"),
        (np.ones(2), {"op": "bit_or"}, unisono.UnsupportedError, "bit_or"),
        (np.ones(2), {"timeout": -1}, unisono.InvalidArgumentError, "positive"),
        (OnlyDlpack(np.ones(2), (2, 0)), {}, unisono.InvalidArgumentError, "pass stream="),
    ],
)
def test_a_bad_argument_is_told_to_all_and_harms_nothing(bad, how, error, message, async_op):
    def body(comm):
        values = np.ones(2)
        with pytest.raises(error, match=message) as raised:
            if comm.rank == 1:
                comm.all_reduce(bad, async_op=async_op, **how).wait()
            else:
                comm.all_reduce(values)
        assert raised.value.ranks == [1]
        comm.all_reduce(values)
        assert values.tolist() == [2, 2]

    on_threads(2, body)


def test_a_read_only_input_is_fine():
    out = np.zeros(2)
    unisono.connect().all_reduce(read_only(), out=out)
    assert out.tolist() == [1, 1]


@pytest.mark.parametrize(
    "call",
    [
        lambda comm, bad: comm.allocate(-1 if bad else 1),
        lambda comm, bad: comm.allocate(1, "nonsense" if bad else "f4"),
        lambda comm, bad: comm.split("red" if bad else 0),
        lambda comm, bad: comm.split(0, **({"speed": 1} if bad else {})),
        lambda comm, bad: comm.broadcast(np.ones(1), 0.5 if bad else 0),
    ],
)
def test_other_bad_arguments_take_their_turn_too(call):
    def body(comm):
        with pytest.raises(unisono.InvalidArgumentError) as raised:
            call(comm, comm.rank == 0)
        comm.barrier()
        return raised.value.ranks

    assert on_threads(2, body) == [[0], [0]]


@pytest.mark.parametrize("second", [np.s_[::2], np.s_[:1]])
def test_a_collective_sees_the_strided_result_of_the_one_before(second):
    def body(comm):
        values = np.ones(4)
        comm.all_reduce(values[::2], async_op=True)
        comm.all_reduce(values[second], async_op=True)
        comm.all_reduce(values[::2])
        return values[0]

    assert on_threads(2, body) == [8, 8]


def test_the_root_of_a_broadcast_only_reads():
    def body(comm):
        comm.broadcast(text := b"abc" if comm.rank == 0 else bytearray(3), 0)
        return bytes(text)

    assert on_threads(2, body) == [b"abc"] * 2
