"""Programs that could be silently wrong, or be failed though they are healthy."""

import os
import resource
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch_support import on_ranks

import unisono
import unisono.torch


def after_file(name):
    while not os.path.exists(name):
        time.sleep(0.001)


def touch(name):
    open(name, "w").close()


def brief_group(seconds):
    """A group with a short time-out, which connecting is not held to."""
    group = dist.new_group()
    group._get_backend(torch.device("cpu")).set_timeout(timedelta(seconds=seconds))
    return group


def power_sgd(rank, size):
    net = torch.nn.Sequential(*[torch.nn.Linear(256, 256) for _ in range(4)])
    model = torch.nn.parallel.DistributedDataParallel(net, bucket_cap_mb=0.2)
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    for layer in net if rank else []:
        layer.weight.register_hook(lambda _: time.sleep(0.02))
    torch.manual_seed(rank)
    for _ in range(5):
        model.zero_grad()
        model(torch.randn(8, 256)).square().sum().backward()
    own = torch.cat([parameter.grad.flatten() for parameter in net.parameters()])
    dist.all_gather(both := [torch.empty_like(own) for _ in range(size)], own)
    assert torch.equal(*both)


def callback_order(rank, size):
    """Rank 0's callback runs long after its next call was made, and rank 1's before."""
    for next_is_async in (True, False):
        first, chained, later = (torch.tensor([value]) for value in (1, 10, 100))

        def callback(_, chained=chained):
            time.sleep(0.1 * (1 - rank))
            dist.all_reduce(chained, async_op=True).get_future().wait()

        future = dist.all_reduce(first, async_op=True).get_future()
        if rank == 1:
            future.wait()
        future = future.then(callback)
        work = dist.all_reduce(later, async_op=next_is_async)
        future.wait()
        assert work is None or work.wait()
        assert (first, chained, later) == (2, 20, 200)


def callback_waits_for_a_later_call(rank, size):
    works = []
    if rank == 1:
        after_file("queued")
    future = dist.barrier(async_op=True).get_future()
    if rank == 0:
        future = future.then(lambda _: works[0].wait())
    works.append(dist.all_reduce(x := torch.ones(1), async_op=True))
    touch("queued")
    future.wait()
    assert works[0].wait() and x == 2


def callback_attached_late(rank, size):
    """It would run before the second call on rank 0, and after it on rank 1."""
    for has_future in (False, True):
        group, chained = dist.new_group(), torch.ones(1)
        if rank == 1:
            after_file(f"attached {has_future}")
        first = dist.barrier(group, async_op=True)
        if has_future:
            first.get_future()
        second = dist.all_reduce(torch.ones(1), group=group, async_op=True)
        if rank == 0:
            first.get_future().then(lambda _, x=chained, g=group: dist.all_reduce(x, group=g))
            touch(f"attached {has_future}")
        with pytest.raises(dist.DistBackendError, match=r"rank 0 .* attached after a later one"):
            second.wait()
        assert chained == 1


def chained_callback_attached_late(rank, size):
    if rank == 1:
        after_file("attached")
    future = dist.barrier(async_op=True).get_future().then(lambda _: None)
    later = dist.all_reduce(torch.ones(1), async_op=True)
    if rank == 0:
        future.then(lambda _: dist.all_reduce(torch.ones(1)))
        touch("attached")
    with pytest.raises(dist.DistBackendError, match="attached after a later one"):
        later.wait()


def integer_averages_are_exact(rank, size):
    for dtype in (torch.uint8, torch.int8, torch.int32, torch.int64, torch.uint64):
        limits = torch.iinfo(dtype)
        own = torch.tensor([limits.max - rank, limits.min + rank] * 2, dtype=dtype)
        means = [limits.max - 1, limits.min + (limits.min < 0)]
        dist.reduce_scatter_tensor(half := torch.empty(2, dtype=dtype), own, dist.ReduceOp.AVG)
        dist.reduce(copy := own.clone(), 1, dist.ReduceOp.AVG)
        assert copy.tolist() == (means * 2 if rank else own.tolist())
        dist.all_reduce(own, dist.ReduceOp.AVG)
        assert half.tolist() == means and own.tolist() == means * 2


def shapes_and_rare_types_must_agree(rank, size):
    turned = torch.ones([(2, 3), (3, 2)][rank])
    rare = torch.ones(4).to([torch.float8_e4m3fnuz, torch.float8_e5m2fnuz][rank])
    for call, words in [
        (lambda: dist.all_reduce(turned), r"rank 1 passed the shape \(3, 2\)"),
        (lambda: dist.broadcast(turned, 0), "the shape"),
        (lambda: dist.reduce(turned, 0), "the shape"),
        # The newest dist.broadcast passes f8 on as bytes.
        (lambda: dist.group.WORLD.broadcast(rare, 0).wait(), "rank 1 passed dtype Float8_e5m2fnuz"),
    ]:
        with pytest.raises(dist.DistBackendError, match=words):
            call()
    dist.all_reduce(turned.view(-1) if rank else turned)
    assert (turned == 2).all()


def each_coalesced_tensor_must_agree(rank, size):
    for first in torch.ones(2, 2), torch.ones(1000, 1000):  # joined, and reduced in turn
        for shapes, words in [
            ([[(2, 3)], [(3, 2)]], r"tensor 1 of the list: rank 1 passed the shape \(3, 2\)"),
            ([[1, 2], [2, 1]], "tensor 1 of the list: rank 1 passed 2 elements"),
            ([[6, (2, 3)], [(2, 3), (3, 1, 2)]], "tensor 2 of the list: .*the shape"),
            ([[1, 1], [2]], "all_reduce with a list of 2"),
        ]:
            tensors = [first, *map(torch.ones, shapes[rank])]
            with pytest.raises(dist.DistBackendError, match=words):
                dist.group.WORLD.allreduce_coalesced(tensors).wait()
            assert all((tensor == 1).all() for tensor in tensors)
        shapes = [[6, (2, 3), (2, 1, 3), (0, 2, 3)], [(3, 2), 6, (2, 3), (3, 2, 0)]][rank]
        tensors = [first, *map(torch.ones, shapes)]
        dist.group.WORLD.allreduce_coalesced(tensors).wait()
        assert all((tensor == 2).all() for tensor in tensors)


def the_shapes_of_all_blocks_must_agree(rank, size):
    out = torch.zeros(2, 3)
    with pytest.raises(dist.DistBackendError, match=r"rank 1 passed the shape \(2, 3, 3, 2\)"):
        dist.reduce_scatter(out, [torch.ones(2, 3), torch.ones([(2, 3), (3, 2)][rank])])
    dist.reduce_scatter(out, [torch.ones([(2, 3), 6][rank])] * 2)
    assert (out == 2).all()
    dist.reduce_scatter(out, [torch.full((2, 3) if to == rank else [6], 2.0) for to in range(2)])
    assert (out == 4).all()
    outs = [torch.zeros(2), torch.zeros([(2, 3), (3, 2)][rank])]
    lists = [[torch.ones(2)] * 2, [torch.ones(2, 3), torch.ones([6, (3, 2)][rank])]]
    dist.group.WORLD._get_backend(torch.device("cpu")).reduce_scatter(outs, lists).wait()
    assert all((each == 2).all() for each in outs)


def an_op_that_fits_only_the_first_tensor_has_no_effect(rank, size):
    for op, types, words in [
        (dist.ReduceOp.MAX, [torch.float32, torch.complex64], "max has no meaning on c64"),
        (dist.ReduceOp.BAND, [torch.int64, torch.float32], "no meaning on f32"),
        (dist.ReduceOp.AVG, [torch.int32, torch.float32, torch.bool], "avg has no meaning"),
    ]:
        outs = [torch.zeros(1, dtype=dtype) for dtype in types]
        with pytest.raises(dist.DistBackendError, match=words), dist._coalescing_manager():
            for out in outs:
                dist.reduce_scatter_tensor(out, torch.ones(2, dtype=out.dtype), op=op)
        assert not any(out.any() for out in outs)
    outs = [torch.zeros(1), torch.zeros(1, dtype=torch.int64)]
    with dist._coalescing_manager():
        for out in outs:
            dist.reduce_scatter_tensor(out, torch.ones(2, dtype=out.dtype))
    assert outs == [2, 2]


def coalesce(kind, wholes, blocks):
    backend = dist.group.WORLD._get_backend(torch.device("cpu"))
    if kind == "all_gather of lists":
        return backend.allgather([list(whole.chunk(2)) for whole in wholes], blocks).wait()
    if kind == "reduce_scatter of lists":
        return backend.reduce_scatter(blocks, [list(whole.chunk(2)) for whole in wholes]).wait()
    with dist._coalescing_manager():
        for whole, block in zip(wholes, blocks, strict=True):
            if kind == "all_gather":
                dist.all_gather_into_tensor(whole, block)
            else:
                dist.reduce_scatter_tensor(block, whole)


def a_failed_list_has_no_effect_and_keeps_the_ranks_in_step(rank, size):
    usual = (4, 2, torch.float32)
    for kind in "all_gather", "reduce_scatter", "all_gather of lists", "reduce_scatter of lists":
        for odd, words in [
            ([usual, usual], "with a list of 3"),
            ([], "with a list of 2"),
            ([(6, 3, torch.float32)], "of the list: rank 1 passed [36] elements"),
            ([(4, 2, torch.int32)], "of the list: rank 1 passed dtype i32"),
            ([(4, 3, torch.float32)], "rank 1.*tensor 1 of the list does not fit"),
        ]:
            plan = [usual, *(odd if rank else [usual])]
            wholes = [torch.full([count], 5, dtype=dtype) for count, _, dtype in plan]
            blocks = [torch.full([count], 7, dtype=dtype) for _, count, dtype in plan]
            with pytest.raises(dist.DistBackendError, match=words):
                coalesce(kind, wholes, blocks)
            assert (wholes[0] == 5).all() and (blocks[0] == 7).all()
            for value in 1, 10:
                dist.all_reduce(x := torch.tensor(value))
                assert x == 2 * value


def large_coalesced_tensors_may_be_aliased_on_one_rank(rank, size):
    whole = torch.ones(300_000)
    parts = [whole, whole[::2] if rank else torch.ones(150_000), torch.ones(1)]
    dist.group.WORLD.allreduce_coalesced(parts).wait()
    assert all((part == 2).all() for part in parts)


def a_refused_coalesced_call_changes_no_tensor(rank, size):
    first = torch.ones(300_000)
    second = torch.ones(1).expand(300_000) if rank else torch.ones(300_000)
    with pytest.raises(dist.DistBackendError, match="in one place"):
        dist.group.WORLD.allreduce_coalesced([first, second]).wait()
    dist.all_reduce(first)
    assert (first == 2).all()


def a_coalesced_call_that_fails_halfway_ends_the_group(rank, size):
    tensors = [torch.ones(1), torch.empty(1 << 26)[::2]]
    if rank == 1:  # leaves no room for a dense copy of the second
        with open("/proc/self/statm") as file:
            mapped = int(file.read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (mapped + (100 << 20), resource.RLIM_INFINITY))
    for retry in tensors, tensors[:1]:
        with pytest.raises(dist.DistBackendError, match="allocate memory"):
            dist.group.WORLD.allreduce_coalesced(retry).wait()
    assert tensors[0] == 2


def autocast_changes_nothing(rank, size):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        pair = [torch.ones(2, dtype=torch.float16) for _ in range(2)]
        dist.group.WORLD.allreduce_coalesced(pair).wait()
    assert pair[1].tolist() == [2, 2]


def destroying_a_group_ends_a_blocking_receive(rank, size):
    group = dist.new_group()
    with ThreadPoolExecutor(1) as pool:
        receive = pool.submit(dist.recv, torch.ones(1), 1, group) if rank == 0 else None
        time.sleep(0.2)
        if receive:
            dist.destroy_process_group(group)
            assert "abort" in str(receive.exception(60))
    dist.barrier()


def callback_uses_another_group(rank, size):
    other = dist.new_group()
    if rank == 1:
        after_file("issued")
        dist.barrier()
        after_file("failed")
        return
    first = dist.barrier(async_op=True)
    chained = first.get_future().then(lambda _: dist.barrier(other))
    dist.barrier(other, async_op=True)
    touch("issued")
    with pytest.raises(RuntimeError, match="on another group"):
        chained.wait()
    touch("failed")


def direct_calls_are_checked_too(rank, size):
    """As above, with the later call or the callback's call made on the group's communicator."""
    for is_in_callback in (False, True):
        group = dist.new_group()
        calls = [unisono.torch.communicator(group).barrier, group.barrier]
        later, chained = reversed(calls) if is_in_callback else calls
        if rank == 1:
            after_file(f"attached {is_in_callback}")
        first = dist.barrier(group, async_op=True)
        second = later() if is_in_callback else later(async_op=True)
        if rank == 0:
            first.get_future().then(lambda _, chained=chained: chained())
            touch(f"attached {is_in_callback}")
        with pytest.raises((RuntimeError, unisono.Error), match="attached after a later one"):
            second.wait()


def two_callbacks_use_a_third_group(rank, size):
    groups, third = [dist.new_group(), dist.new_group()], dist.new_group([0])
    if rank == 1:
        after_file("attached")
        for group in groups:
            dist.barrier(group)
        after_file("failed")
        return
    hooks = [
        lambda _: (after_file("second"), dist.barrier(third)),
        lambda _: (dist.barrier(third), touch("second")),
    ]
    futures = [
        dist.barrier(group, async_op=True).get_future().then(hook)
        for group, hook in zip(groups, hooks, strict=True)
    ]
    touch("attached")
    futures[1].wait()
    with pytest.raises(RuntimeError, match="on another group"):
        futures[0].wait()
    touch("failed")


def a_dropped_receive_is_written_back(rank, size):
    values = torch.zeros(4, 2)
    if rank == 1:
        dist.irecv(values[:, 0], 0)
    dist.barrier()
    if rank == 0:
        dist.send(torch.ones(4), 1)
    while rank == 1 and values.sum() != 4:
        time.sleep(0.001)


def stuck_callback_before_a_direct_call(rank, size):
    stuck_callback(rank, size, lambda group: unisono.torch.communicator(group).barrier())


def stuck_callback(rank, size, call=dist.barrier):
    group = brief_group(1)
    if rank == 1:
        after_file("attached")
        dist.barrier(group)
        after_file("failed")
        return
    dist.barrier(group, async_op=True).get_future().then(lambda _: after_file("failed"))
    touch("attached")
    with pytest.raises(
        (dist.DistBackendError, unisono.Error), match="rank 0 is stuck in a callback"
    ):
        call(group)
    touch("failed")


def callback_waits_for_a_later_future(rank, size):
    group, futures = brief_group(0.5), []
    if rank == 1:
        after_file("queued")
        dist.barrier(group)
        after_file("failed")
        return
    chained = dist.barrier(group, async_op=True).get_future().then(lambda _: futures[0].wait())
    futures.append((work := dist.barrier(group, async_op=True)).get_future())
    touch("queued")
    for wait in (work.wait, chained.wait):
        with pytest.raises(RuntimeError, match="stuck in a callback"):
            wait()
    touch("failed")


def a_queued_call_keeps_its_memory(rank, size):
    if rank == 1:
        after_file("swapped")
    dist.barrier(async_op=True)
    first, other = torch.ones(2), torch.full((2,), 100.0)
    tensor = first.view(2)
    work = dist.all_reduce(tensor, async_op=True)
    tensor.data = other
    touch("swapped")
    assert work.wait() and first.tolist() == [2, 2] and other.tolist() == [100, 100]


def standing_receive(rank, size):
    group, stop = brief_group(0.2), torch.zeros(1)
    work = dist.irecv(stop, 0, group) if rank else None
    time.sleep(0.6)
    dist.barrier()
    if rank == 0:
        dist.send(torch.ones(1), 1, group)
        after_file("timed out")
        with pytest.raises(dist.DistBackendError, match=r"rank 1 waited .* for rank 0"):
            dist.barrier(group)
        return
    assert work.wait(timedelta(minutes=1)) and stop == 1
    with pytest.raises(dist.DistBackendError, match=r"timeout error: .* for rank 0"):
        dist.recv(stop, 0, group)
    touch("timed out")


def a_waits_time_out_wins(rank, size):
    group, x = brief_group(0.3), torch.ones(1)
    dist.barrier()
    time.sleep(0.9 * rank)
    works = [dist.all_reduce(x, group=group, async_op=True) for _ in range(2)]
    if rank == 0:
        with pytest.raises(RuntimeError, match=r"timed out: .* waiting for rank 1"):
            works[0].wait(timedelta(milliseconds=50))
    assert works[1].wait(timedelta(minutes=1)) and x == 4

    time.sleep(0.9 * rank)
    work = dist.isend(x + 1, 0, group) if rank else dist.irecv(x, 1, group)
    if rank == 0:
        with pytest.raises(RuntimeError, match=r"timed out: .* for rank 1"):
            work.wait(timedelta(milliseconds=20))
    assert work.wait(timedelta(minutes=1)) and x == 5 - rank


def async_calls_do_not_block(rank, size):
    if rank == 1:
        after_file("issued")
    sparse, matrix = torch.eye(3).to_sparse(), torch.ones(2, 2)
    works = [dist.all_reduce(x, async_op=True) for x in (sparse, matrix.t(), matrix, matrix[:, 0])]
    touch("issued")
    assert all(work.wait() for work in works)
    assert torch.equal(sparse.to_dense(), 2 * torch.eye(3)) and matrix.tolist() == [[8, 4]] * 2


def bad_tensors(rank, size):
    def refused(why, call, bad, good):
        with pytest.raises(dist.DistBackendError, match=f"rank 0: .*{why}"):
            call(good if rank else bad)

    def gather(outputs):
        dist.gather(torch.ones(4), outputs)

    def all_gather(outputs):
        dist.all_gather(outputs, torch.full((4,), rank + 1.0), async_op=True).wait()

    matrix, row = torch.zeros(4, 2), torch.zeros(12)
    columns, expanded = list(matrix.unbind(1)), torch.zeros(1).expand(4)
    for outputs in ([row[:4]] * 2, [columns[0]] * 2, [row[:4], row[3::2][:4]], [row[:4], expanded]):
        refused("share memory", gather, outputs, None)
        refused("share memory", all_gather, outputs, columns)
    all_gather(columns)
    assert matrix.tolist() == [[1, 2]] * 4

    freed, short = torch.ones(4), torch.ones(4)
    freed.untyped_storage().resize_(0)
    short.untyped_storage().resize_(8)
    refused("no memory", dist.all_reduce, freed, torch.ones(4))
    refused("no memory", lambda x: dist.broadcast(x, 0), freed, torch.ones(4))
    refused("past the end", dist.all_reduce, short, torch.ones(4))
    refused("in one place", dist.all_reduce, torch.ones(3).unfold(0, 2, 1), torch.ones(4))
    with pytest.raises(RuntimeError, match="no memory"):
        dist.send(freed, 1 - rank)
    dist.all_reduce(x := torch.ones(1))
    assert x == 2


@pytest.mark.parametrize(
    "program",
    [
        power_sgd,
        callback_order,
        callback_waits_for_a_later_call,
        callback_attached_late,
        chained_callback_attached_late,
        integer_averages_are_exact,
        shapes_and_rare_types_must_agree,
        each_coalesced_tensor_must_agree,
        the_shapes_of_all_blocks_must_agree,
        an_op_that_fits_only_the_first_tensor_has_no_effect,
        a_failed_list_has_no_effect_and_keeps_the_ranks_in_step,
        large_coalesced_tensors_may_be_aliased_on_one_rank,
        a_refused_coalesced_call_changes_no_tensor,
        a_coalesced_call_that_fails_halfway_ends_the_group,
        autocast_changes_nothing,
        destroying_a_group_ends_a_blocking_receive,
        callback_uses_another_group,
        direct_calls_are_checked_too,
        two_callbacks_use_a_third_group,
        a_dropped_receive_is_written_back,
        stuck_callback,
        stuck_callback_before_a_direct_call,
        callback_waits_for_a_later_future,
        a_queued_call_keeps_its_memory,
        standing_receive,
        a_waits_time_out_wins,
        async_calls_do_not_block,
        bad_tensors,
    ],
)
def test_program(program):
    on_ranks(2, program)


class LeastStore(dist.Store):
    """Has only what Gloo calls. Its `wait` may ignore the time-out."""

    def __init__(self, size, honours_time_outs):
        super().__init__()
        self.inner, self.honours_time_outs = dist.FileStore("other", size), honours_time_outs

    def set(self, key, value):
        self.inner.set(key, value)

    def get(self, key):
        return self.inner.get(key)

    def wait(self, keys, *timeout):
        self.inner.wait(keys, *(timeout if self.honours_time_outs else ()))


def python_store(rank, size, honours_time_outs):
    dist.destroy_process_group()
    time.sleep(0.3 * (rank != honours_time_outs))
    store = LeastStore(size, honours_time_outs)
    dist.init_process_group("unisono", store=store, rank=rank, world_size=size)
    dist.all_reduce(x := torch.ones(1))
    assert x == 2


@pytest.mark.parametrize("honours_time_outs", [False, True])
def test_a_store_in_python_needs_no_more_than_for_gloo(honours_time_outs):
    on_ranks(2, python_store, honours_time_outs)


def test_ctrl_c_in_a_python_store_ends_the_set_up():
    class Interrupted(LeastStore):
        def __init__(self):
            dist.Store.__init__(self)

        def wait(self, *_):
            raise KeyboardInterrupt

    store = Interrupted()
    with pytest.raises(KeyboardInterrupt):
        dist.init_process_group("unisono", None, timedelta(seconds=30), 2, 1, store)
