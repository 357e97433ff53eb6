"""Races an f32 sum on 2 ranks against each framework's own, in alternating bursts.

unisono run -n 2 python bench/frameworks.py torch
python bench/frameworks.py jax
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

SIZES = [4, 1 << 10, 16 << 10, 1 << 20, 16 << 20]
BURSTS = 21

Burst = Callable[[], float]
"""Gives the seconds that a call took."""


def race(size: int, theirs: Burst, ours: Burst, reports: bool = True) -> None:
    theirs(), ours()
    pairs = [(theirs(), ours()) for _ in range(BURSTS)]
    micros = [statistics.median(times) * 1e6 for times in zip(*pairs, strict=True)]
    ratio = statistics.median(a / b for a, b in pairs)
    if reports:
        print(f"{size:9} B {micros[0]:10.1f} us {micros[1]:10.1f} us {ratio:7.1f}x", flush=True)


def calls_for(size: int, most: int) -> int:
    return max(4, min(most, (32 << 20) // size))


def race_torch() -> None:
    import torch
    import torch.distributed as dist

    dist.init_process_group("unisono")
    gloo = dist.new_group(backend="gloo")
    if dist.get_rank() == 0:
        print(f"{'':11} {'Gloo':>13} {'Unisono':>13}")

    def burst_of(size: int, group: Any) -> Burst:
        calls, values = calls_for(size, 100), torch.empty(size // 4)

        def burst() -> float:
            values.fill_(2.0**-60)
            dist.all_reduce(values, group=group)
            start = time.perf_counter()
            for _ in range(calls):
                dist.all_reduce(values, group=group)
            seconds = time.perf_counter() - start
            assert (values == 2.0**-60 * dist.get_world_size() ** (calls + 1)).all()
            return seconds / calls

        return burst

    for size in SIZES:
        race(size, burst_of(size, gloo), burst_of(size, None), dist.get_rank() == 0)
    dist.destroy_process_group()


def race_jax() -> None:
    """The calls are in a compiled loop, as in a model: a dispatch costs more than a call."""
    import jax
    import jax.numpy as jnp

    import unisono.jax

    jax.config.update("jax_num_cpu_devices", 2)
    mesh, spec = jax.make_mesh((2,), ("x",)), jax.P("x")
    print(f"{'':11} {'XLA':>13} {'Unisono':>13}")

    def burst_of(size: int) -> Burst:
        calls = calls_for(size, 2000) // 2 * 2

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

    for size in SIZES:
        unisono.jax.disable()
        theirs = burst_of(size)
        unisono.jax.enable()
        race(size, theirs, burst_of(size))
    assert not unisono.jax.skipped()


if __name__ == "__main__":
    os.environ.update(GLOO_SOCKET_IFNAME="lo", JAX_PLATFORMS="cpu")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("framework", choices=["torch", "jax"])
    race_torch() if parser.parse_args().framework == "torch" else race_jax()
