"""Each of c10d's calls, and each of Gloo's faults."""

import os
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from support import python, run
from torch.testing import assert_close
from torch_support import on_ranks


def every_collective(rank, size, async_op, strided):
    made = []

    def tensor(values):
        values = torch.as_tensor(values, dtype=torch.float32)
        made.append(torch.full((*values.shape, 2), -7.0))
        return made[-1][..., 0].copy_(values) if strided else values.clone()

    def expect(work, out, values):
        if async_op:
            work.get_future().wait()
            assert work.is_completed()
        out = torch.cat(out) if isinstance(out, list) else out
        assert out.tolist() == torch.as_tensor(values).tolist()

    how, total = {"async_op": async_op}, sum(range(size))
    own, everyones = [rank, 1], [value for peer in range(size) for value in (peer, 1)]

    def zeros():
        return [tensor([0, 0]) for _ in range(size)]

    def blocks():
        return [tensor([peer, rank]) for peer in range(size)]

    expect(dist.all_reduce(x := tensor(own), **how), x, [total, size])
    expect(dist.all_reduce(x := tensor(own), dist.ReduceOp.AVG, **how), x, [total / size, 1])
    expect(
        dist.all_reduce(x := tensor(own), dist._make_nccl_premul_sum(0.5), **how),
        x,
        [total / 2, size / 2],
    )
    expect(dist.reduce(x := tensor(own), 1, **how), x, [total, size] if rank == 1 else own)
    expect(dist.broadcast(x := tensor(own), 1, **how), x, [1, 1])
    expect(dist.all_gather(x := zeros(), tensor(own), **how), x, everyones)
    if hasattr(dist, "gather_single"):
        x = tensor([0] * 2 * size)
        work = dist.gather_single(tensor(own), x if rank == 1 else None, 1, **how)
        expect(work, x, everyones if rank == 1 else [0] * 2 * size)
    x = tensor([0] * 2 * size)
    expect(
        dist.all_gather_into_tensor(x, x[2 * rank :][:2].copy_(tensor(own)), **how), x, everyones
    )
    x = [tensor([0] * peer) for peer in range(size)]
    expect(
        dist.all_gather(x, tensor([rank] * rank), **how),
        x,
        [p for p in range(size) for _ in range(p)],
    )
    x = zeros()
    expect(
        dist.gather(tensor(own), x if rank == 0 else None, 0, **how),
        x,
        everyones if rank == 0 else [0] * 2 * size,
    )
    expect(dist.scatter(x := tensor(own), blocks() if rank == 1 else None, 1, **how), x, [rank, 1])
    expect(dist.reduce_scatter(x := tensor(own), blocks(), **how), x, [rank * size, total])
    whole = tensor(torch.cat(blocks()))
    expect(dist.reduce_scatter_tensor(whole[:2], whole, **how), whole[:2], [rank * size, total])
    theirs = [value for peer in range(size) for value in (rank, peer)]
    expect(dist.all_to_all(x := zeros(), blocks(), **how), x, theirs)
    expect(dist.all_to_all_single(x := tensor(torch.cat(blocks())), x, **how), x, theirs)
    x, rows = tensor([[0, 0]] * rank * size).view(-1, 2), list(range(size))
    work = dist.all_to_all_single(x, tensor([own] * total), [rank] * size, rows, **how)
    expect(
        work,
        x.flatten() if not async_op or work.wait() else None,
        [v for p in rows for v in [p, 1] * rank],
    )
    work = dist.group.WORLD.allreduce_coalesced(x := [tensor(own), tensor([2])])
    expect(work if work.wait() else None, x, [total, size, 2 * size])
    expect(dist.barrier(**how), tensor([]), [])
    assert all((storage[..., 1] == -7).all() for storage in made)


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize("strided", [False, True])
def test_every_collective(size, async_op, strided):
    on_ranks(size, every_collective, async_op, strided)


def every_type(rank, size):
    names = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float8_e4m3fn float8_e5m2"
    for name in [*names.split(), "half", "bfloat16", "float", "double", "cfloat", "cdouble"]:
        x = torch.ones(3).to(getattr(torch, name))
        dist.all_reduce(x)
        assert x.tolist() == [True if name == "bool" else size] * 3
    x = torch.tensor([rank + 1.0]).to(torch.float8_e4m3fnuz)
    dist.broadcast(x, 1)
    assert x.item() == 2

    leaf = torch.ones(2, 2, requires_grad=True)
    dist.all_reduce(leaf.t(), async_op=True).wait()
    with torch.inference_mode():
        x = torch.ones(2, 2)
        dist.all_reduce(x[:, 0], async_op=True).get_future().wait()
    assert leaf.tolist() == [[size] * 2] * 2 and x.tolist() == [[size, 1]] * 2

    sparse = torch.sparse_coo_tensor(
        [[0, rank + 1][: rank + 1]], torch.ones(min(rank + 1, 2), 2), (9, 2)
    )
    dense = sparse.to_dense()
    dist.all_reduce(sparse)
    dist.all_reduce(dense)
    assert_close(sparse.to_dense(), dense)


def test_every_type():
    on_ranks(3, every_type)


def transfers(rank, size):
    after, before = (rank + 1) % size, (rank - 1) % size
    matrix = torch.zeros(100_000, 2)
    works = [
        dist.isend(torch.full((100_000,), float(tag + rank)), after, tag=tag) for tag in (0, 1)
    ]
    works += [dist.irecv(matrix[:, tag], before, tag=tag) for tag in (1, 0)]
    while not all(work.is_completed() for work in works):
        time.sleep(0.001)
    assert works[-1].get_future().wait()[0][0] == before
    assert (matrix == torch.tensor([before, before + 1])).all()

    x = torch.zeros(1)
    with dist._coalescing_manager(device=torch.device("cpu"), async_ops=True) as batch:
        dist.irecv(x, before)
        dist.isend(torch.tensor([rank + 0.5]), after)
    batch.wait()
    assert x.item() == before + 0.5
    dist.barrier()
    if rank == 0:
        assert sorted(dist.recv(x) for _ in range(size - 1)) == list(range(1, size))
        dist.irecv(x, 1, tag=9)  # an unmatched receive must not delay the exit
    else:
        dist.send(x, 0)


def test_transfers():
    on_ranks(3, transfers)


def overlap(rank, size):
    x = torch.ones(1 << 20)
    if rank == 0:
        # Rank 1 starts only after this call has returned. The all-reduce must then finish with no
        # help from this thread.
        work = dist.all_reduce(x, async_op=True)
        assert not work.is_completed()
        with pytest.raises(RuntimeError, match="timed out"):
            work.wait(timedelta(milliseconds=20))
        open("started", "w").close()
        while not os.path.exists("ended"):
            time.sleep(0.001)
        work.wait()
    else:
        while not os.path.exists("started"):
            time.sleep(0.001)
        threads = len(os.listdir("/proc/self/task"))
        dist.all_reduce(x)
        assert len(os.listdir("/proc/self/task")) == threads
        open("ended", "w").close()
    assert (x == 2).all()


def test_async_work_overlaps_and_blocking_work_needs_no_thread():
    on_ranks(2, overlap)


def disagreements(rank, size):
    x = torch.ones(3 if rank == 2 else 4)
    with pytest.raises(dist.DistBackendError, match="rank 2 passed 3 elements"):
        dist.all_reduce(x)
    with pytest.raises(RuntimeError, match="rank 2 passed 3 elements"):
        dist.all_reduce(x, async_op=True).get_future().wait()
    with pytest.raises(dist.DistBackendError, match=r"rank 1: .*do not divide"):
        dist.all_to_all_single(torch.ones(3), torch.ones(3), None, [1, 1, 1 + (rank == 1)])
    with pytest.raises(dist.DistBackendError, match="ranks 0 and 2 differ in shape"):
        dist.all_reduce(x.to_sparse())
    assert (x == 1).all()
    dist.all_reduce(x[:3])
    assert x[0] == size


def test_a_disagreement_is_an_error_that_names_the_rank():
    on_ranks(3, disagreements)


def trouble(rank, size, kind):
    if kind == "interrupt":
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if rank == 0:
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                dist.barrier()
            return
        with pytest.raises(dist.DistBackendError, match="rank 0 was interrupted"):
            dist.recv(torch.ones(1), 0)
    elif kind == "abort":
        if rank == 0:
            threading.Timer(0.2, dist.group.WORLD.abort).start()
        with pytest.raises(dist.DistBackendError, match="rank 0 called abort"):
            dist.recv(torch.ones(1), 1 - rank)
    else:
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(dist.DistBackendError, match=r"peer_lost error: .*rank 1 died"):
            dist.barrier()


@pytest.mark.parametrize("kind", ["interrupt", "abort", "kill"])
def test_trouble_ends_a_wait(kind):
    on_ranks(2, trouble, kind, statuses=[0, -signal.SIGKILL if kind == "kill" else 0])


def chained(rank, size):
    x = torch.ones(2, 2)
    works = [dist.all_reduce(view, async_op=True) for view in (x.t(), x, x.t())]
    dist.gather(x, got := [x * 0, x * 0] if rank == 0 else None)
    assert all(work.wait() for work in works)
    assert (x == 8).all() and (rank != 0 or (got[1] == 8).all())


def test_a_collective_sees_the_strided_result_of_the_one_before():
    on_ranks(2, chained)


def time_outs(rank, size):
    x, handled = torch.ones(1), []
    if rank == 0:
        signal.signal(signal.SIGALRM, lambda *_: handled.append(dist.all_reduce(x)))
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        dist.barrier()
        while not handled:
            time.sleep(0.01)
        dist.irecv(x, 1)
        dist.group.WORLD._wait_for_pending_works()
    else:
        time.sleep(0.5)
        dist.barrier()
        dist.all_reduce(x)
        time.sleep(1.5)
        dist.send(x.add_(1), 0)
    assert x.item() == 3


def test_other_signals_wait_for_the_call_and_late_sends_are_waited_for():
    on_ranks(2, time_outs)


def test_a_large_awaited_call_borrows_pytorchs_threads():
    # OpenMP starts its threads in the first parallel loop, and NumPy runs none.
    code = """
import os, numpy, torch, torch.distributed as dist
torch.set_num_threads(2)
dist.init_process_group("unisono", store=dist.HashStore(), rank=0, world_size=1)
values = numpy.arange(1 << 20)
def threads_after(async_op):
    out = numpy.zeros_like(values)
    work = dist.all_gather_into_tensor(*map(torch.from_numpy, (out, values)), async_op=async_op)
    assert (work is None or work.get_future().wait()) and (out == values).all()
    return len(os.listdir("/proc/self/task"))
queued = threads_after(True)
assert threads_after(False) - queued == min(2, len(os.sched_getaffinity(0))) - 1
"""
    run(*python(code))
