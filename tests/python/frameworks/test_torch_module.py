"""`unisono.torch`, symmetric tensors, and what the backend adds to Unisono's own calls."""

import copy
import gc
import os
import signal
import threading
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch_support import on_ranks

import unisono
import unisono._torch


def integer_averages(rank, size):
    average = dist.ReduceOp.AVG
    for dtype in (torch.int8, torch.int32, torch.int64):
        x = torch.tensor([rank + 5, -rank * rank, 2 * (rank == 0)], dtype=dtype)
        dist.all_reduce(whole := x.clone(), average, async_op=True).wait()
        assert whole.tolist() == [6, -1, 0]
        dist.reduce(whole := x.clone(), 1, average)
        assert whole.tolist() == ([6, -1, 0] if rank == 1 else x.tolist())
        dist.reduce_scatter(own := x[:1].clone(), list(x.split(1)), average)
        assert own.item() == [6, -1, 0][rank]
        dist.reduce_scatter_tensor(own.zero_(), x, average)
        assert own.item() == [6, -1, 0][rank]
    dist.all_reduce(x := torch.tensor([200], dtype=torch.uint8), average)
    assert x.item() == 200
    with pytest.raises(dist.DistBackendError, match=r"mismatch.*rank 2"):
        dist.all_reduce(x, average if rank == 2 else dist.ReduceOp.SUM)
    with pytest.raises(dist.DistBackendError, match="bool"):
        dist.all_reduce(torch.tensor([True]), average)


def sums_for_vllm(rank, size):
    """A result's memory is used again only once it has been dropped."""
    import unisono.torch

    sum_of = unisono._torch.native().summer(unisono.torch._backend_of(None))
    for count in (4, 1 << 19):
        own = torch.ones(count, 2).t()
        results = [sum_of(own * step) for step in range(4)]
        results[3] = results[3][0]
        del results[2]
        results += [sum_of(own), sum_of(own)]
        assert [each.unique().tolist() for each in results] == [[0], [2], [6], [2], [2]]
    assert sum_of(own).share_memory_().is_shared()
    assert not any(each.is_shared() for each in (sum_of(own), sum_of(own)))
    with pytest.raises(dist.DistBackendError, match="mismatch"):
        sum_of(torch.ones(1 + rank))


def test_sums_for_vllm():
    on_ranks(2, sums_for_vllm)


def test_avg_on_integers_rounds_towards_zero():
    on_ranks(3, integer_averages)


def symmetric_tensors(rank, size):
    comm = unisono.torch.communicator()
    assert (comm.rank, comm.size) == (rank, size)
    x = unisono.torch.allocate((512, 1024), torch.bfloat16)
    assert (x.dtype, x.shape, x.any()) == (torch.bfloat16, (512, 1024), False)
    dist.all_reduce(x.fill_(rank + 1))
    assert comm.last_algorithm == "direct" and (x == 3).all()
    dist.all_reduce(x.clone())
    assert comm.last_algorithm != "direct"

    column = x[1::2, 3].fill_(rank)
    dist.barrier()
    theirs = comm.peer(column, 1 - rank)
    assert comm.peer(theirs, rank).data_ptr() == column.data_ptr()
    again = comm.peer(column, 1 - rank)
    del x, column, theirs
    gc.collect()
    assert again.tolist() == [1 - rank] * 256 and comm.peer(again, rank)[0] == rank
    dist.barrier()

    assert comm.peer(comm.allocate((2, 0), torch.int32), 0).shape == (2, 0)
    assert unisono.torch.allocate(()).dtype == torch.float32
    with pytest.raises(unisono.InvalidArgumentError, match="not from allocate"):
        comm.peer(torch.ones(2), 0)
    with pytest.raises(unisono.InvalidArgumentError, match="not Unisono"):
        unisono.torch.communicator(dist.new_group(backend="gloo"))
    comm.close()
    dist.barrier()


def test_symmetric_tensors_need_no_copy():
    on_ranks(2, symmetric_tensors)


def ddp_buckets(rank, size):
    alone = torch.nn.Linear(512, 512)
    batch = torch.randn(size, 512)
    os.environ["DDP_DISABLE_COMM_MEM"] = "0"
    model = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(alone))
    model(batch[rank]).mean().backward()
    assert unisono.torch.communicator().last_algorithm == "direct"
    alone(batch).mean().backward()
    torch.testing.assert_close(model.module.weight.grad, alone.weight.grad)


def test_ddp_can_keep_its_buckets_in_symmetric_memory():
    on_ranks(2, ddp_buckets)


def from_a_store(rank, size):
    store = dist.FileStore("other", size)
    group = unisono.torch.process_group(store, 1 - rank, size, timedelta(seconds=60))
    group.broadcast(x := torch.tensor([rank]), 0).wait()
    assert x.item() == 1
    comm = unisono.torch.communicator(group)
    group.shutdown()
    del group
    comm.all_reduce(x)
    assert x.item() == 2

    if rank == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(unisono.AbortedError if rank else KeyboardInterrupt):
        comm.recv(x, rank)
    dist.barrier()


def test_a_group_from_a_store_and_a_communicator_that_outlives_it():
    on_ranks(2, from_a_store)


def one_queue(rank, size):
    import unisono.torch

    def threads():
        return {path.read_text().strip() for path in Path("/proc/self/task").glob("*/comm")}

    before, comm = threads(), unisono.torch.communicator()
    for length in (1, 1 << 20):
        x = torch.full((length, 2), float(rank))
        dist.send(x[:, 0], 1) if rank == 0 else dist.recv(x[:, 1])
        assert x[-1].tolist() == [rank, 0]
    for _ in range(100):
        first, second = torch.ones(3), torch.full((3,), 10.0)
        work = dist.all_reduce(first, async_op=True)
        if rank == 0:
            work.wait()
        comm.all_reduce(second)
        assert work.wait() and (first[0], second[0]) == (2, 20)
    assert {name for name in threads() - before if name.startswith("unisono")} <= {
        "unisono-calls",
        "unisono-mail",
        "unisono-notify",
    }


def test_the_backend_has_no_order_or_thread_of_its_own():
    on_ranks(2, one_queue)


def test_an_old_torch_is_refused_by_name():
    with (
        mock.patch("torch.__version__", type(torch.__version__)("2.8.1+cpu")),
        pytest.raises(unisono.UnsupportedError, match=r"torch 2\.9 or later, not 2\.8\.1"),
    ):
        unisono._torch.recipe()
