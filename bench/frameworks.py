"""Races calls and steps on 2 ranks against each framework's own, in alternating bursts.

unisono run -n 2 python bench/frameworks.py torch
python bench/frameworks.py jax
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

SIZES = [4, 1 << 10, 16 << 10, 1 << 20, 16 << 20]

Burst = Callable[[], float]
"""Gives the seconds that a call took."""

Contest = Callable[[int], tuple[Burst, Burst]]
"""Gives the peer's burst and ours, for a size in bytes."""


@dataclass
class Race:
    framework: str
    records: bool
    quick: bool
    bursts: int = 21

    def calls_for(self, size: int, most: int) -> int:
        return 4 if self.quick else max(4, min(most, (32 << 20) // size))

    def run(self, row: str, peer: str, version: str, contest: Contest, reports: bool) -> None:
        if reports and not self.records:
            print(f"{row:11} {peer:>13} {'Unisono':>13}")
        for size in SIZES[:2] if self.quick else SIZES:
            theirs, ours = contest(size)
            theirs(), ours()
            pairs = [(theirs(), ours()) for _ in range(1 if self.quick else self.bursts)]
            micros = [statistics.median(times) * 1e6 for times in zip(*pairs, strict=True)]
            ratio = statistics.median(a / b for a, b in pairs)
            if self.records:
                figures = f"{row} {size} {micros[0]:.3f} {micros[1]:.3f} {ratio:.3f}"
                line = f"{self.framework};{peer}{version and f' ({version})'};{figures}"
            else:
                line = f"{size:9} B {micros[0]:10.1f} us {micros[1]:10.1f} us {ratio:7.1f}x"
            if reports:
                print(line, flush=True)


def race_torch(race: Race) -> None:
    import torch
    import torch.distributed as dist

    dist.init_process_group("unisono")
    gloo = dist.new_group(backend="gloo")

    def burst_of(size: int, group: Any, is_async: bool = False) -> Burst:
        calls, values = race.calls_for(size, 100), torch.empty(size // 4)

        def burst() -> float:
            values.fill_(2.0**-60)
            dist.all_reduce(values, group=group)
            start = time.perf_counter()
            for _ in range(calls):
                if work := dist.all_reduce(values, group=group, async_op=is_async):
                    work.wait()
            seconds = time.perf_counter() - start
            assert (values == 2.0**-60 * dist.get_world_size() ** (calls + 1)).all()
            return seconds / calls

        return burst

    def pipeline_of(size: int, group: Any) -> Burst:
        """Two stages of next to no work. Activations go forward, and gradients come back."""
        steps, values = race.calls_for(size, 100), torch.empty(size // 4)

        def burst() -> float:
            values.zero_()
            dist.barrier(group)
            start = time.perf_counter()
            for _ in range(steps):
                if dist.get_rank() == 0:
                    dist.send(values.add_(1), 1, group)
                    dist.recv(values, 1, group)
                else:
                    dist.recv(values, 0, group)
                    dist.send(values.add_(1), 0, group)
            seconds = time.perf_counter() - start
            assert (values == 2 * steps).all()
            return seconds / steps

        return burst

    def async_of(size: int, group: Any) -> Burst:
        return burst_of(size, group, is_async=True)

    for row, make in ("torch", burst_of), ("torch-async", async_of), ("pipeline", pipeline_of):

        def contest(size: int, make: Callable[[int, Any], Burst] = make) -> tuple[Burst, Burst]:
            return make(size, gloo), make(size, None)

        race.run(row, "Gloo", f"PyTorch {torch.__version__}", contest, dist.get_rank() == 0)
    dist.destroy_process_group()


def race_jax(race: Race) -> None:
    """The calls are in a compiled loop, as in a model: a dispatch costs more than a call."""
    import jax
    import jax.numpy as jnp

    import unisono.jax

    jax.config.update("jax_num_cpu_devices", 2)
    mesh, spec = jax.make_mesh((2,), ("x",)), jax.P("x")

    def burst_of(size: int) -> Burst:
        calls = race.calls_for(size, 2000) // 2 * 2

        def loop(x: Any) -> Any:
            # Two at a time, so that the loop's state needs no copy.
            return jax.lax.fori_loop(
                0, calls // 2, lambda _, x: jax.lax.psum(jax.lax.psum(x, "x"), "x"), x
            )

        start_value = 2.0**-60 if calls < 100 else 0.0
        values = jax.device_put(jnp.full(size // 2, start_value), jax.NamedSharding(mesh, spec))
        sharded = jax.shard_map(loop, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
        program = jax.jit(sharded).lower(values).compile()

        def burst() -> float:
            start = time.perf_counter()
            result = program(values).block_until_ready()
            seconds = time.perf_counter() - start
            assert (jax.device_get(result) == start_value * 2.0 ** min(calls, 100)).all()
            return seconds / calls

        return burst

    def experts_of(size: int) -> Burst:
        """One program a step. 256 tokens go to two experts and back, padded to `size` bytes."""
        steps, width = race.calls_for(size, 50), max(size // (4 * 256), 1)

        def step(tokens: Any) -> Any:
            chosen = jax.nn.one_hot((tokens[:, 0] > 0).astype(int), 2).T[:, :, None]
            arrived = jax.lax.all_to_all(chosen * tokens, "x", 0, 0)
            return jax.lax.all_to_all(-arrived, "x", 0, 0).sum(0)

        tokens = jax.random.normal(jax.random.key(0), (256, width))
        values = jax.device_put(tokens, jax.NamedSharding(mesh, spec))
        sharded = jax.shard_map(step, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
        program = jax.jit(sharded).lower(values).compile()

        def burst() -> float:
            start, result = time.perf_counter(), values
            for _ in range(steps):
                result = program(result).block_until_ready()
            seconds = time.perf_counter() - start
            assert (jax.device_get(result) == jax.device_get(tokens) * (-1) ** steps).all()
            return seconds / steps

        return burst

    for row, make in ("jax", burst_of), ("experts", experts_of):

        def contest(size: int, make: Callable[[int], Burst] = make) -> tuple[Burst, Burst]:
            unisono.jax.disable()
            theirs = make(size)
            unisono.jax.enable()
            return theirs, make(size)

        race.run(row, "XLA", f"JAX {jax.__version__}", contest, reports=True)
    assert not unisono.jax.skipped()


if __name__ == "__main__":
    os.environ.update(GLOO_SOCKET_IFNAME="lo", JAX_PLATFORMS="cpu")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("framework", choices=["torch", "jax"])
    parser.add_argument("--records", action="store_true", help="print the input of report.py")
    parser.add_argument("--quick", action="store_true", help="only try it, with a few calls")
    chosen = Race(**vars(parser.parse_args()))
    race_torch(chosen) if chosen.framework == "torch" else race_jax(chosen)
