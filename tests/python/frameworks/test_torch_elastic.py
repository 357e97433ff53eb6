"""Groups that shrink or are reconfigured, and what an operator sees of PyTorch's groups."""

import os
import pickle
import signal

import pytest
import torch
import torch.distributed as dist
from torch_support import on_ranks

import unisono.torch


def sum_of_ranks(group=None):
    total = torch.tensor(dist.get_rank(group) + 1)
    dist.all_reduce(total, group=group)
    return total.item()


def shrinks(rank, size, flags):
    dist.barrier()
    if rank % 2:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(dist.DistBackendError):
        dist.barrier()
    with pytest.raises(dist.DistBackendError, match="rank 3 is gone, but was not excluded"):
        dist.shrink_group([1], shrink_flags=flags)
    group = dist.shrink_group([1, 3], shrink_flags=flags)
    assert (group.rank(), dist.get_world_size(), sum_of_ranks()) == (rank // 2, 2, 3)
    assert unisono.torch.communicator().job_rank == rank
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    model(torch.tensor([float(rank)])).sum().backward()
    assert model.module.weight.grad == 1


@pytest.mark.skipif(not hasattr(dist, "shrink_group"), reason="this torch is too old")
@pytest.mark.parametrize("flags", [0, 1])
def test_shrink_group(flags):
    on_ranks(4, shrinks, flags, statuses=[0, -signal.SIGKILL] * 2)


def reconfigures(rank, size):
    dist.destroy_process_group()
    store = dist.FileStore("again", size)
    dist.init_process_group(
        "unisono", store=store, rank=rank, world_size=size, enable_reconfigure=True
    )
    with pytest.raises(dist.DistBackendError, match="yet to be configured"):
        dist.barrier()
    store.set(f"handle {rank}", dist._get_reconfigure_handle())
    handles = [store.get(f"handle {each}").decode() for each in range(size)]
    if rank != 1:
        dist._reconfigure(1, [handles[2], handles[0]]).wait()
        assert (dist.get_rank(), sum_of_ranks()) == (1 - rank // 2, 3)
    dist._reconfigure(2, set(handles)).wait()
    assert sum_of_ranks() == 6
    with pytest.raises(RuntimeError, match="already used"):
        dist._reconfigure(2, handles)


def records_flights(rank, size):
    dist.all_reduce(torch.ones(3))
    entries = pickle.loads(torch._C._distributed_c10d._dump_fr_trace(backend="unisono"))["entries"]
    assert "all_reduce" in entries[-1]["profiling_name"]
    assert entries[-1]["input_sizes"] == [[3]]


# Older versions have neither feature for a backend to use.
if hasattr(dist, "_reconfigure"):

    def test_reconfigure():
        on_ranks(3, reconfigures)

    def test_the_flight_recorder_gets_our_calls():
        on_ranks(2, records_flights)


def names_groups(rank, size):
    described, plain = dist.new_group([1, 2], group_desc="tp"), dist.new_group([0, 2])
    assert unisono.torch.communicator().name == "default_pg"
    if rank == 2:
        comm = unisono.torch.communicator(plain)
        assert (comm.name, comm.rank, comm.job_rank) == (f"pg {plain.group_name}", 1, 2)
    if rank != 0:
        with pytest.raises(dist.DistBackendError, match="group 'tp': in the job, rank 1 is 2"):
            dist.all_reduce(torch.ones(rank), group=described)
    pending = [dist.all_reduce(torch.ones(9), async_op=True) for _ in range(3)]
    assert len(unisono.torch.allocate(8)) == 8 and all(work.is_completed() for work in pending)
    with torch.profiler.profile() as profile:
        dist.all_reduce(torch.ones(1))
    assert "unisono:all_reduce" in [event.name for event in profile.events()]


def test_groups_have_names_and_calls_have_profiler_events():
    on_ranks(3, names_groups)
