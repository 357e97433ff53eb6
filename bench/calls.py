"""Races each call of an interface on 2 ranks against its usual peer, in alternating bursts.

unisono run -n 2 python bench/calls.py torch [ROW...]   # against Gloo
unisono run -n 4 python bench/calls.py torch --busy all_reduce batch_isend_irecv
mpiexec -n 2 python bench/calls.py python               # against mpi4py
mpiexec -n 2 python bench/calls.py objects              # against mpi4py's pickles
unisono run -n 2 python bench/calls.py gloo-objects     # against PyTorch's, on Gloo
unisono run -n 2 python bench/calls.py vllm             # against vLLM's own all-reduce
"""

import argparse
import atexit
import functools
import os
import subprocess
import time
import types
from collections.abc import Callable
from typing import Any

import numpy as np
from frameworks import Burst, Race

Call = Callable[[], object]
Rows = dict[str, Callable[[int], tuple[Call, Call]]]
"""For each row and size in bytes, the peer's call and ours."""


def torch_calls(size: int, group: Any) -> dict[str, Call]:
    import torch
    import torch.distributed as dist
    from torch.distributed import _functional_collectives as functional

    whole, other = torch.zeros(max(size // 4, 2)), torch.zeros(max(size // 4, 2))
    half, halves = torch.zeros(len(whole) // 2), [part.clone() for part in whole.chunk(2)]
    others, peer = [part.clone() for part in halves], dist.get_rank() ^ 1
    on_root = halves if peer else None
    both = [dist.P2POp(dist.isend, whole, peer, group), dist.P2POp(dist.irecv, other, peer, group)]
    return {
        "all_reduce": lambda: dist.all_reduce(whole, group=group),
        "all_reduce_coalesced": lambda: group.allreduce_coalesced(halves).wait(),
        "reduce": lambda: dist.reduce(whole, 0, group=group),
        "broadcast": lambda: dist.broadcast(whole, 0, group),
        "all_gather": lambda: dist.all_gather(halves, half, group),
        "all_gather_into_tensor": lambda: dist.all_gather_into_tensor(whole, half, group),
        "reduce_scatter": lambda: dist.reduce_scatter(half, halves, group=group),
        "reduce_scatter_tensor": lambda: dist.reduce_scatter_tensor(half, whole, group=group),
        "all_to_all": lambda: dist.all_to_all(others, halves, group),
        "all_to_all_single": lambda: dist.all_to_all_single(other, whole, group=group),
        "gather": lambda: dist.gather(half, on_root, 0, group),
        "scatter": lambda: dist.scatter(half, on_root, 0, group),
        "batch_isend_irecv": lambda: [work.wait() for work in dist.batch_isend_irecv(both)],
        "functional.all_reduce": lambda: functional.all_reduce(whole, "sum", group).wait(),
        "functional.all_gather": lambda: functional.all_gather_tensor(half, 0, group).wait(),
        "barrier": lambda: dist.barrier(group),
        "new_group": lambda: with_a_new_group(dist.get_backend(group), half[:1]),
    }


def with_a_new_group(backend: str, values: Any) -> None:
    import torch.distributed as dist

    group = dist.new_group(backend=backend)
    dist.all_reduce(values, group=group)
    dist.destroy_process_group(group)


def against_gloo() -> tuple[str, int, Call, Rows]:
    import torch
    import torch.distributed as dist

    dist.init_process_group("unisono")
    groups = dist.new_group(backend="gloo"), dist.group.WORLD

    def pair(row: str, size: int) -> tuple[Call, Call]:
        return torch_calls(size, groups[0])[row], torch_calls(size, groups[1])[row]

    rows: Rows = {row: functools.partial(pair, row) for row in torch_calls(8, groups[1])}
    return f"Gloo (PyTorch {torch.__version__})", dist.get_rank(), dist.barrier, rows


def against_mpi4py() -> tuple[str, int, Call, Rows]:
    import mpi4py
    from mpi4py import MPI

    import unisono

    world = MPI.COMM_WORLD
    clique = world.bcast(unisono.CliqueId.create())
    comm, peer = unisono.connect(clique, world.rank, 2), 1 - world.rank

    def pair(row: str, size: int) -> tuple[Call, Call]:
        a, b = (np.ones(max(size // 4, 2), np.float32) for _ in range(2))
        half = a[: len(a) // 2]

        def halo() -> None:
            receive, send = comm.recv(b, peer, async_op=True), comm.send(a, peer, async_op=True)
            receive.wait()
            send.wait()

        theirs, ours = {
            "all_reduce": (lambda: world.Allreduce(a, b), lambda: comm.all_reduce(a, out=b)),
            "all_gather": (lambda: world.Allgather(half, b), lambda: comm.all_gather(half, b)),
            "reduce_scatter": (
                lambda: world.Reduce_scatter_block(b, half),
                lambda: comm.reduce_scatter(b, half),
            ),
            "all_to_all": (lambda: world.Alltoall(a, b), lambda: comm.all_to_all(a, b)),
            "broadcast": (lambda: world.Bcast(a, 0), lambda: comm.broadcast(a, 0)),
            "async": (
                lambda: world.Iallreduce(a, b).Wait(),
                lambda: comm.all_reduce(a, out=b, async_op=True).wait(),
            ),
            "ping_pong": (
                (
                    lambda: (world.Send(a, 1), world.Recv(b, 1)),
                    lambda: (comm.send(a, 1), comm.recv(b, 1)),
                )
                if peer
                else (
                    lambda: (world.Recv(b, 0), world.Send(a, 0)),
                    lambda: (comm.recv(b, 0), comm.send(a, 0)),
                )
            ),
            "halo": (
                lambda: MPI.Request.Waitall([world.Irecv(b, peer), world.Isend(a, peer)]),
                halo,
            ),
        }[row]

        def freshly(call: Call) -> Call:
            """For a smaller array, NumPy's own overhead would hide both calls."""
            return call if size < 16 << 10 else lambda: (a.fill(1), call(), b[::16].max())

        return freshly(theirs), freshly(ours)

    names = "all_reduce all_gather reduce_scatter all_to_all broadcast async ping_pong halo"
    rows: Rows = {row: functools.partial(pair, row) for row in names.split()}
    return f"mpi4py {mpi4py.__version__} ({MPI.get_vendor()[0]})", world.rank, comm.barrier, rows


def object_rows(comm: Any, theirs: Any) -> Rows:
    """`theirs` has mpi4py's calls on objects. The object is a dict that holds an array."""
    peer = 1 - comm.rank

    def pair(row: str, size: int) -> tuple[Call, Call]:
        value = {"step": 7, "data": np.ones(size // 4, np.float32) if size > 8 else 0.5}

        def ping_pong(send: Any, receive: Any) -> Call:
            if peer:
                return lambda: (send(value, 1), receive(source=1))
            return lambda: send(receive(source=0), 0)

        return {
            "broadcast": (lambda: theirs.bcast(value, 0), lambda: comm.broadcast_object(value, 0)),
            "all_gather": (lambda: theirs.allgather(value), lambda: comm.all_gather_object(value)),
            "gather": (lambda: theirs.gather(value, 0), lambda: comm.gather_object(value, 0)),
            "scatter": (
                lambda: theirs.scatter([value, value], 0),
                lambda: comm.scatter_object([value, value], 0),
            ),
            "ping_pong": (
                ping_pong(theirs.send, theirs.recv),
                ping_pong(comm.send_object, comm.recv_object),
            ),
        }[row]

    names = "broadcast all_gather gather scatter ping_pong"
    return {row: functools.partial(pair, row) for row in names.split()}


def objects_against_mpi4py() -> tuple[str, int, Call, Rows]:
    import mpi4py
    from mpi4py import MPI

    import unisono

    world = MPI.COMM_WORLD
    comm = unisono.connect(world.bcast(unisono.CliqueId.create()), world.rank, 2)
    return f"mpi4py {mpi4py.__version__}", world.rank, comm.barrier, object_rows(comm, world)


def objects_against_gloo() -> tuple[str, int, Call, Rows]:
    import torch.distributed as dist

    import unisono

    dist.init_process_group("gloo")
    comm = unisono.connect()
    gloo = types.SimpleNamespace(
        bcast=lambda value, root: dist.broadcast_object_list([value], root),
        allgather=lambda value: dist.all_gather_object([None, None], value),
        gather=lambda value, root: dist.gather_object(value, None if comm.rank else [0, 0], root),
        scatter=lambda values, root: dist.scatter_object_list([None], values, root),
        send=lambda value, target: dist.send_object_list([value], target),
        recv=lambda source: (dist.recv_object_list(held := [None], source), held[0])[1],
    )
    return "Gloo", comm.rank, comm.barrier, object_rows(comm, gloo)


def against_vllm() -> tuple[str, int, Call, Rows]:
    import torch
    import torch.distributed as dist
    import vllm.platforms
    from _unisono_vllm.communicator import UnisonoCommunicator
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

    vllm.platforms.current_platform.import_kernels()
    os.environ["VLLM_DIST_IDENT"] = os.environ["MASTER_PORT"]
    dist.init_process_group("gloo")
    cpu, ours = torch.device("cpu"), dist.new_group(backend="unisono")
    theirs = CpuCommunicator(dist.group.WORLD, cpu, dist.group.WORLD, "tp:0")
    if theirs.dist_module is dist:
        raise SystemExit("vLLM's own all-reduce does not run on this processor")
    communicators = theirs, UnisonoCommunicator(dist.group.WORLD, cpu, ours, "tp:1")

    def pair(dtype: Any, size: int) -> tuple[Call, Call]:
        values = torch.zeros(max(size // dtype.itemsize, 1), dtype=dtype)

        def call_of(communicator: Any) -> Call:
            """Each call takes the result of the one before."""
            held = [values.clone()]
            return lambda: held.append(communicator.all_reduce(held.pop()))

        return call_of(communicators[0]), call_of(communicators[1])

    rows: Rows = {
        "f32": functools.partial(pair, torch.float32),
        "bf16": functools.partial(pair, torch.bfloat16),
    }
    return f"vLLM {vllm.__version__}", dist.get_rank(), lambda: dist.barrier(ours), rows


def main() -> None:
    interfaces = {
        "torch": against_gloo,
        "python": against_mpi4py,
        "vllm": against_vllm,
        "objects": objects_against_mpi4py,
        "gloo-objects": objects_against_gloo,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("interface", choices=interfaces)
    parser.add_argument("rows", nargs="*")
    parser.add_argument("--quick", action="store_true", help="only try it, with a few calls")
    parser.add_argument("--busy", action="store_true", help="beside two programs that spin")
    chosen = parser.parse_intermixed_args()
    race = Race(
        "busy host" if chosen.busy else f"{chosen.interface} calls",
        records=True,
        quick=chosen.quick,
        bursts=9,
    )
    peer, rank, barrier, rows = interfaces[chosen.interface]()
    for _ in range(2 if chosen.busy and rank == 0 else 0):
        atexit.register(
            subprocess.Popen(["timeout", "600", "sh", "-c", "while :; do :; done"]).terminate
        )

    def burst_of(call: Call, calls: int) -> Burst:
        def burst() -> float:
            barrier()
            start = time.perf_counter()
            for _ in range(calls):
                call()
            barrier()
            return (time.perf_counter() - start) / calls

        return burst

    for row in chosen.rows or rows:
        most = (
            4
            if row == "new_group"
            else 20
            if chosen.interface in ("torch", "gloo-objects")
            else 500
        )

        def contest(size: int, row: str = row, most: int = most) -> tuple[Burst, Burst]:
            theirs, ours = (burst_of(call, race.calls_for(size, most)) for call in rows[row](size))
            return theirs, ours

        race.run(row, peer, "", contest, reports=rank == 0)


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    main()
