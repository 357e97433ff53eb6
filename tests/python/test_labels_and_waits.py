"""Labels, time-outs of waits, calls that stay pending, and outputs that share memory."""

import math

import numpy as np
import pytest
from support import on_threads

import unisono


def test_labels_tell_equal_calls_apart():
    def body(comm):
        x = np.ones(3)
        with pytest.raises(unisono.MismatchError, match=r"rank 1 passed the label 'Δ1'.*'Δ0'"):
            comm.all_reduce(x, label=f"Δ{comm.rank}")
        with pytest.raises(unisono.MismatchError, match="rank 1 passed no label"):
            comm.barrier(label=None if comm.rank else "x", async_op=True).wait()
        with pytest.raises(unisono.InvalidArgumentError, match="rank 1: the label must be a str"):
            comm.barrier(label=7 if comm.rank else "7")
        comm.all_reduce(x, label="loss")
        return x.tolist()

    assert on_threads(2, body) == [[2, 2, 2]] * 2


def test_a_wait_may_time_out_while_its_call_goes_on():
    first, second = unisono.in_process(2, timeout=0.05)
    matrix = np.zeros((2, 2))
    future = first.recv(matrix[:, 0], 1, async_op=True, timeout=math.inf)
    for timeout in (0, 0.2):
        with pytest.raises(unisono.TimeoutError, match="for rank 1") as raised:
            future.wait(timeout)
        assert list(raised.value.ranks) == [1]
    with pytest.raises(unisono.InvalidArgumentError):
        future.wait(-1)
    second.send(np.ones(2), 0)
    assert future.source(timeout=60) == 1 and matrix.tolist() == [[1, 0]] * 2


def test_a_rank_that_closes_with_a_receive_pending_is_soon_lost():
    def body(comm):
        if comm.rank == 0:
            comm.recv(np.zeros(1), 1, async_op=True)
            return
        with pytest.raises(unisono.PeerLostError, match="rank 0"):
            comm.barrier()

    on_threads(2, body)


def test_outputs_that_share_memory_are_refused_and_interleaved_ones_are_not():
    def body(comm):
        matrix, own = np.zeros((3, 2)), np.full(3, comm.rank + 1.0)
        columns = list(matrix.T)
        windows = np.lib.stride_tricks.as_strided(np.zeros(4), (2, 3), (8, 8))
        for bad in ([columns[0]] * 2, [columns[0], columns[0][::-1]], windows):
            with pytest.raises(unisono.InvalidArgumentError, match=r"rank 0: .*in one place"):
                comm.all_gather(own, columns if comm.rank else bad)
        with pytest.raises(unisono.InvalidArgumentError, match="in one place"):
            comm.group([unisono.Transfer.recv(columns[0], 0)] * 2)
        comm.all_gather(own, columns)
        return matrix.tolist()

    assert on_threads(2, body) == [[[1, 2]] * 3] * 2


def test_finished_calls_behind_a_standing_receive_release_their_arrays():
    (comm,) = unisono.in_process(1)
    standing = comm.recv(np.zeros(1), 0, 1, async_op=True, timeout=math.inf)
    sent = [bytearray(1) for _ in range(20_000)]
    futures = [comm.send(each, 0, async_op=True) for each in sent]
    for _ in sent:
        comm.recv(bytearray(1), 0)
    del futures
    for _ in range(2 * len(sent)):
        comm.group([], async_op=True)
    sent[0].clear()  # raises while the library holds the buffer
    comm.send(np.ones(1), 0, 1)
    assert standing.source() == 0


def test_strided_results_are_written_back_behind_a_standing_receive():
    def body(comm):
        standing = comm.recv(np.zeros(1), comm.rank, async_op=True, timeout=math.inf)
        matrices = [np.ones((2, 2)) for _ in range(40)]
        for matrix in matrices:
            comm.all_reduce(matrix[:, 0], async_op=True)
        comm.barrier()
        assert all(matrix.tolist() == [[2, 1]] * 2 for matrix in matrices)
        comm.send(np.ones(1), comm.rank)
        standing.wait()

    on_threads(2, body)
