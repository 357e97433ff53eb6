"""PyTorch's own `nccl` backend, to be run under `unisono nccl`, on real or simulated GPUs.

    unisono nccl python nccl_job.py RANKS SCENARIO...

Inputs are made on the CPU and copied, since the simulator cannot run PyTorch's own kernels. Only
`python_api` and `gloo_groups` need the package.
"""

import functools
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from datetime import timedelta

import torch
import torch.distributed as dist

OPS = {"sum": dist.ReduceOp.SUM, "avg": dist.ReduceOp.AVG, "max": dist.ReduceOp.MAX}


def values(rank, count, dtype=torch.float32):
    return (torch.randn(count, generator=torch.Generator().manual_seed(rank)) * 50).to(dtype)


def on_cpu(ranks, count, dtype=torch.float32, op="sum"):
    """The CPU's reduction of `values` over `ranks`: the tree of docs/numerics.md."""
    terms = [values(rank, count, dtype) for rank in ranks]
    terms = [x.float() if x.itemsize == 2 else x for x in terms]
    combine = torch.maximum if op == "max" else torch.add
    while len(terms) > 1:
        terms = [functools.reduce(combine, terms[i : i + 2]) for i in range(0, len(terms), 2)]
    return (terms[0] / len(ranks) if op == "avg" else terms[0]).to(dtype)


def empty(count, dtype=torch.float32):
    return torch.empty(count, dtype=dtype, device="cuda")


def same(tensor, expected):
    assert tensor.cpu().view(torch.uint8).equal(expected.view(torch.uint8))


def reductions(rank, size):
    everyone = range(size)
    for dtype, op, count in [
        (torch.float32, "sum", 1),
        (torch.bfloat16, "sum", 4096),
        (torch.bfloat16, "sum", 50_000),
        (torch.float16, "avg", 999),
        (torch.float64, "max", 100),
        (torch.int64, "sum", 100),
        (torch.int8, "sum", 100),
    ]:
        tensor = values(rank, count, dtype).cuda()
        dist.all_reduce(tensor, OPS[op])
        same(tensor, on_cpu(everyone, count, dtype, op))

    whole = on_cpu(everyone, 100 * size, torch.bfloat16)
    tensor, out = values(rank, 100 * size, torch.bfloat16).cuda(), empty(100, torch.bfloat16)
    dist.reduce_scatter_tensor(out, tensor)
    same(out, whole.chunk(size)[rank])
    sizes = [10 * (each + 1) for each in range(size - 1)]
    sizes.append(100 * size - sum(sizes))
    out = empty(sizes[rank], torch.bfloat16)
    dist.reduce_scatter(out, list(tensor.split(sizes)))
    same(out, whole.split(sizes)[rank])
    dist.reduce(tensor, size - 1)
    same(tensor, whole if rank == size - 1 else values(rank, 100 * size, torch.bfloat16))


def copies(rank, size):
    inputs = [values(each, 6 * size) for each in range(size)]
    own = inputs[rank].cuda()
    out = empty(6 * size * size)
    dist.all_gather_into_tensor(out, own)
    same(out, torch.cat(inputs))
    outs = [empty(6 * size) for _ in inputs]
    dist.all_gather(outs, own)
    same(torch.cat([each.cpu() for each in outs]), torch.cat(inputs))
    outs = [empty(6 * size) for _ in inputs]
    dist.gather(own, outs if rank == 1 else None, 1)
    if rank == 1:
        same(torch.cat([each.cpu() for each in outs]), torch.cat(inputs))
    out = empty(6)
    dist.scatter(out, list(own.chunk(size)) if rank == 0 else None, 0)
    same(out, inputs[0].chunk(size)[rank])
    exchanged = torch.cat([each.chunk(size)[rank] for each in inputs])
    out = empty(6 * size)
    dist.all_to_all_single(out, own)
    same(out, exchanged)
    out = empty(6 * size)
    dist.all_to_all(list(out.chunk(size)), list(own.chunk(size)))
    same(out, exchanged)
    dist.broadcast(own, 1)
    same(own, inputs[1])
    dist.barrier()


def async_calls(rank, size):
    tensors = [values(rank, count, torch.bfloat16).cuda() for count in (10, 2000, 300)]
    for work in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
        work.wait()
    for tensor in tensors:
        same(tensor, on_cpu(range(size), len(tensor), torch.bfloat16))


def coalescing(rank, size):
    tensors = [values(rank, count, torch.bfloat16).cuda() for count in (10, 2000, 300)]
    with dist._coalescing_manager(async_ops=True) as manager:
        for tensor in tensors:
            dist.all_reduce(tensor)
    manager.wait()
    for tensor in tensors:
        same(tensor, on_cpu(range(size), len(tensor), torch.bfloat16))


def sends(rank, size):
    own, out = values(rank, 50).cuda(), empty(50)
    batch = [
        dist.P2POp(dist.isend, own, (rank + 1) % size),
        dist.P2POp(dist.irecv, out, (rank - 1) % size),
    ]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    same(out, values((rank - 1) % size, 50))
    if rank == 0:
        dist.recv(out, 1)
        same(out, values(1, 50))
    elif rank == 1:
        dist.send(own, 0)


def subgroups(rank, size):
    members = list(range(size))[-3:]
    groups = [dist.new_group(members)]
    if dist.group.WORLD.bound_device_id is not None:
        groups.append(dist.split_group(split_ranks=[members]))
    for group in groups if rank in members else []:
        tensor = values(rank, 700, torch.bfloat16).cuda()
        dist.all_reduce(tensor, group=group)
        same(tensor, on_cpu(members, 700, torch.bfloat16))


def python_api(rank, size):
    """Unisono's own calls, on PyTorch's tensors and streams."""
    import unisono

    comm = unisono.connect(unisono.file_store("unisono"), rank, size, backend="cuda")
    expected = on_cpu(range(size), 600, torch.bfloat16)
    tensor = values(rank, 600, torch.bfloat16).cuda()
    comm.all_reduce(tensor)
    same(tensor, expected)
    comm.all_reduce(on_host := values(rank, 600, torch.bfloat16))
    same(on_host, expected)

    stream, array = torch.cuda.Stream(), comm.allocate_on_device((2, 300), torch.bfloat16)
    assert (array.device, array.shape) == (tensor.device, (2, 300))
    array.copy_(values(rank, 600, torch.bfloat16).view(2, 300))
    comm.all_reduce(array, stream=stream).wait()
    same(array.view(-1), expected)

    if torch.cuda.device_count() > size:
        dist.barrier()
        try:
            comm.all_reduce(tensor.cpu().cuda(size) if rank == 1 else tensor).wait()
        except unisono.InvalidArgumentError as error:
            assert f"is on GPU {size}, but this rank drives GPU 1" in str(error), error
        else:
            raise AssertionError("a tensor of another GPU was taken")


def pynccl(rank, size):
    from vllm.distributed.device_communicators.pynccl import PyNcclCommunicator

    # vLLM's build for CPUs knows of a stream only once one has been set.
    torch.cuda.set_stream(stream := torch.cuda.current_stream())
    comm = PyNcclCommunicator(dist.new_group(backend="gloo"), torch.cuda.current_device())
    assert not comm.disabled
    whole = on_cpu(range(size), 100 * size, torch.bfloat16)
    tensor, out = values(rank, 100 * size, torch.bfloat16).cuda(), empty(100, torch.bfloat16)
    same(comm.all_reduce(tensor, stream=stream), whole)
    comm.reduce_scatter(out, tensor, stream=stream)
    same(out, whole.chunk(size)[rank])
    gathered = torch.empty_like(tensor)
    comm.all_gather(gathered, out, stream=stream)
    same(gathered, whole)
    sizes = [99] * (size - 1) + [99 + size]
    out = empty(sizes[rank], torch.bfloat16)
    comm.reduce_scatterv(out, tensor, sizes, stream=stream)
    same(out, whole.split(sizes)[rank])


def fault(rank, count=8):
    dist.all_reduce(tensor := values(rank, count).cuda())
    tensor.cpu()
    print("a spoilt result was read", flush=True)


def mismatch(rank, size):
    fault(rank, 7 if rank == 1 else 8)


def gloo_groups(rank, size):
    """Under UNISONO_GLOO, only the CPU's calls are Unisono's."""
    from unisono.torch import communicator

    for backend in "gloo", "cpu:gloo,cuda:nccl":
        group = dist.new_group(backend=backend)
        before = communicator(group).statistics().calls
        for tensor in values(rank, 9).cuda(), values(rank, 9):
            dist.broadcast(tensor, 1, group)
            same(tensor, values(1, 9))
        assert communicator(group).statistics().calls == before + 1


def death(rank, size):
    dist.barrier()
    if rank == 1:
        time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGKILL)
    fault(rank)


def late_rank(rank, size):
    dist.barrier()
    if rank == 1:
        time.sleep(600)
    fault(rank)


def run_rank(rank, size, scenarios):
    os.environ["RANK"] = str(rank)
    if torch.cuda.device_count() < size:
        os.environ["NCCL_HOSTID"] = str(rank)  # NCCL then lets the ranks share a GPU
    torch.cuda.set_device(rank % torch.cuda.device_count())
    # With a device, PyTorch connects at once, and makes its subgroups by splitting.
    device = torch.device("cuda", torch.cuda.current_device()) if size > 2 else None
    store = f"file://{os.getcwd()}/store"
    dist.init_process_group("nccl", store, timedelta(minutes=5), size, rank, device_id=device)
    for name in scenarios:
        globals()[name](rank, size)
    dist.destroy_process_group()
    print(f"rank {rank} is right", flush=True)


def main(size, scenarios):
    """A rank that is only late is ended once another has failed."""
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=run_rank, args=(rank, size, scenarios)) for rank in range(size)]
    for process in ranks:
        process.start()
    for process in [*ranks[:1], *ranks[2:], ranks[1]]:
        if process is ranks[1] and ranks[0].exitcode != 0:
            process.kill()
        process.join(300)
        process.kill()
    return any(process.exitcode != 0 for process in ranks)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        sys.exit(main(int(sys.argv[1]), sys.argv[2:]))
