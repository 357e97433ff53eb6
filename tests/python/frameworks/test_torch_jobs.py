"""Real jobs, each against the same work in one process."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close
from torch_support import on_ranks


def network():
    return nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 6))


def train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    for batch in batches:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    return whole_weights(model)


def whole_weights(model):
    return [p.full_tensor() if isinstance(p, DTensor) else p.data for p in model.parameters()]


def ddp(rank, size):
    batches = torch.randn(3, 4 * size, 6)
    for hook in (None, default_hooks.allreduce_hook):
        alone = network()
        model = nn.parallel.DistributedDataParallel(copy.deepcopy(alone), bucket_cap_mb=1e-4)
        if hook:
            model.register_comm_hook(None, hook)
        assert_close(train(model, batches[:, rank::size]), train(alone, batches))


def ddp_with_sparse_gradients(rank, size):
    alone = nn.Sequential(nn.Embedding(20, 6, sparse=True), network())
    model = nn.parallel.DistributedDataParallel(copy.deepcopy(alone))
    batches = torch.randint(20, (3, 4 * size))
    assert_close(train(model, batches[:, rank::size]), train(alone, batches))


def sharded(model, size):
    mesh = init_device_mesh("cpu", (size,))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def fsdp(rank, size):
    alone, batches = network(), torch.randn(3, 4 * size, 6)
    model = sharded(copy.deepcopy(alone), size)
    assert_close(train(model, batches[:, rank::size]), train(alone, batches))


def tensor_parallel(rank, size):
    alone, batches = network(), torch.randn(3, 4, 6)
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    model = parallelize_module(copy.deepcopy(alone), init_device_mesh("cpu", (size,)), plan)
    assert_close(train(model, batches), train(alone, batches))


def pipeline(rank, size):
    alone = nn.Sequential(*(network() for _ in range(size)))
    own, batch, target = copy.deepcopy(alone[rank]), torch.randn(8, 6), torch.randn(8, 6)
    stage = PipelineStage(own, rank, size, torch.device("cpu"))
    schedule = Schedule1F1B(stage, 4, nn.functional.mse_loss)
    schedule.step(*([batch] if rank == 0 else []), target=target if rank == size - 1 else None)
    nn.functional.mse_loss(alone(batch), target).backward()
    assert_close([p.grad for p in own.parameters()], [p.grad for p in alone[rank].parameters()])


def compiled_collectives(rank, size):
    world, everyones = dist.group.WORLD, torch.randn(size, 2 * size)

    def program(x):
        return [
            functional.all_reduce(x * 2, "sum", world) + 1,
            functional.all_gather_tensor(x, 0, world) + 1,
            functional.reduce_scatter_tensor(x, "avg", 0, world) + 1,
            functional.all_to_all_single(x, None, None, world) + 1,
            *(each + 1 for each in functional.all_reduce_coalesced([x, x[:1]], "max", world)),
        ]

    own, highest = everyones[:, 2 * rank :][:, :2], everyones.amax(0)
    expected = [
        2 * everyones.sum(0),
        everyones.flatten(),
        own.mean(0),
        own.flatten(),
        highest,
        highest[:1],
    ]
    compiled = torch.compile(program, backend="aot_eager", fullgraph=True)
    assert_close(compiled(everyones[rank]), [each + 1 for each in expected])


def checkpoints(rank, size):
    alone = network()
    model = sharded(copy.deepcopy(alone), size)
    checkpoint.save(model.state_dict(), checkpoint_id="plain")
    checkpoint.async_save(model.state_dict(), checkpoint_id="async").result()
    for name in ("plain", "async"):
        restored = sharded(network(), size)
        checkpoint.load(restored.state_dict(), checkpoint_id=name)
        assert_close(whole_weights(restored), whole_weights(alone))


def objects(rank, size):
    values = [{"rank": "x" * peer} for peer in range(size)]
    dist.all_gather_object(got := [None] * size, values[rank])
    assert got == values
    dist.broadcast_object_list(got := [values[rank]], 1)
    assert got == [values[1]]
    dist.scatter_object_list(got := [None], values, 0)
    assert got == [values[rank]]
    dist.gather_object(values[rank], got := [None] * size if rank == 0 else None, 0)
    assert got == (values if rank == 0 else None)
    if rank == 0:
        dist.send_object_list(values, 1)
    if rank == 1:
        dist.recv_object_list(got := [None] * size, 0)
        assert got == values


def subgroups(rank, size):
    for members in ([0], [0, size - 1], list(range(size)), [0, size - 1]):
        group, x = dist.new_group(members), torch.tensor([rank + 1])
        if rank in members:
            dist.all_reduce(x, group=group)
            assert x.item() == sum(members) + len(members)
            dist.destroy_process_group(group)
    part = dist.group.WORLD.split_group([size - 1, 0] if rank in (0, size - 1) else [rank])
    part.allreduce([x := torch.ones(1)]).wait()
    assert x.item() == part.size()


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize(
    "job",
    [
        ddp,
        ddp_with_sparse_gradients,
        fsdp,
        tensor_parallel,
        pipeline,
        compiled_collectives,
        checkpoints,
        objects,
        subgroups,
    ],
)
def test_job(job, size):
    on_ranks(size, job)


def test_a_backend_by_device():
    on_ranks(2, ddp, backend="cpu:unisono")
