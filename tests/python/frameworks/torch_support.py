import multiprocessing
import os
import tempfile
from datetime import timedelta

import torch
import torch.distributed as dist

# Forking from a process that has imported these takes a fraction of the time of a fresh start.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        "pytest",
        "torch._dynamo",
        "torch.distributed.checkpoint",
        "torch.distributed.fsdp",
        "torch.distributed.pipelining",
        "torch.distributed.tensor.parallel",
    ]
)


def _rank(rank, size, folder, backend, body, arguments):
    os.chdir(folder)
    torch.manual_seed(0)
    dist.init_process_group(backend, f"file://{folder}/store", timedelta(seconds=120), size, rank)
    body(rank, size, *arguments)
    dist.destroy_process_group()


def on_ranks(size, body, *arguments, backend="unisono", statuses=None):
    """Runs `body(rank, size, *arguments)` in processes that share a new working folder."""
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            CONTEXT.Process(target=_rank, args=(rank, size, folder, backend, body, arguments))
            for rank in range(size)
        ]
        for process in processes:
            process.start()
        for process in processes:
            process.join(300)
            process.kill()
        assert [process.exitcode for process in processes] == (statuses or [0] * size)
