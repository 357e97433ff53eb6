"""Data-parallel training, on each backend named in turn, from the same start.

torchrun --nproc-per-node 2 ddp.py unisono gloo
"""

import argparse
import gc
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn


def trainer(backend: str) -> tuple[nn.Module, Callable[[], None]]:
    torch.manual_seed(0)
    layers = [layer for _ in range(4) for layer in (nn.Linear(512, 512), nn.ReLU())]
    model = nn.parallel.DistributedDataParallel(
        nn.Sequential(*layers, nn.Linear(512, 10)), process_group=dist.new_group(backend=backend)
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    data = torch.Generator().manual_seed(dist.get_rank())

    def step() -> None:
        batch = torch.randn(32, 512, generator=data)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch), batch[:, :10].argmax(1)).backward()
        optimizer.step()

    return model, step


def race(backends: list[str], rounds: int) -> None:
    trainers = {backend: trainer(backend) for backend in backends}
    speeds: dict[str, list[float]] = {backend: [] for backend in trainers}
    for _ in range(rounds):
        for backend, (_, step) in trainers.items():
            dist.barrier()
            start = time.perf_counter()
            for _ in range(10):
                step()
            speeds[backend].append(10 / (time.perf_counter() - start))

    weights = [nn.utils.parameters_to_vector(model.parameters()) for model, _ in trainers.values()]
    if dist.get_rank() == 0:
        for backend, samples in speeds.items():
            print(f"{backend}: {statistics.median(samples):.1f} steps a second")
        difference = max((each - weights[0]).abs().max().item() for each in weights)
        print(f"the weights differ by at most {difference:g}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backends", nargs="*", default=["unisono"])
    parser.add_argument("--rounds", type=int, default=15, help="of 10 steps")
    arguments = parser.parse_args()

    dist.init_process_group("unisono")
    race(arguments.backends, arguments.rounds)
    # A model that outlived a Gloo group would destroy it under the GIL, which can deadlock.
    gc.collect()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
