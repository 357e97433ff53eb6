"""Runs programs on four devices, with plain JAX and with Unisono, and compares the results.

Usage: jax_programs.py [PROCESSES INDEX PORT]
"""

import functools
import re
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import NamedSharding, P, lax
from jax._src.lib import xla_client
from jax.sharding import Mesh

import unisono.jax

processes, index, port = map(int, sys.argv[1:] or (1, 0, 0))
jax.config.update("jax_num_cpu_devices", 4 // processes)
if processes > 1:
    make_gloo = xla_client._xla.make_gloo_tcp_collectives
    xla_client._xla.make_gloo_tcp_collectives = functools.partial(make_gloo, interface="lo")
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, processes, index, coordinator_bind_address=address)

devices = np.array(jax.devices())
MESH = Mesh(devices.reshape(2, 2), ("a", "b"))
BOTH = P("a", "b")


def values(*shape, spec=BOTH, mesh=MESH, dtype=np.float32):
    """Small whole numbers, whose sums are exact in any order."""
    whole = np.random.default_rng(len(shape)).integers(-4, 5, shape).astype(dtype)
    return jax.make_array_from_callback(shape, NamedSharding(mesh, spec), whole.__getitem__)


def per_device(body, mesh=MESH, spec=BOTH):
    return jax.shard_map(body, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)


def every_collective(x):
    results = []
    for axis in ("a", "b", ("a", "b"), ("b", "a")):
        results += [lax.psum(x, axis), lax.pmax(x, axis), lax.pmin(x, axis)]
        results += [lax.all_gather(x, axis, axis=dim, tiled=True) for dim in (0, 1)]
        results += [lax.psum_scatter(x, axis, scatter_dimension=dim, tiled=True) for dim in (0, 1)]
        in_order = axis if isinstance(axis, str) else tuple(sorted(axis))  # as JAX 0.12 demands
        results += [lax.all_to_all(x, axis, 1, 0, tiled=True), lax.ppermute(x, in_order, [(0, 1)])]
    return results


def independent(x):
    """Each device is slow in a different branch, so their collectives could start out of order."""
    device = lax.axis_index(("a", "b"))
    results = []
    for n in range(24):
        work = lax.fori_loop(
            0, (device + n) % 4 * 20, lambda _, y: jnp.abs(y[::-1]), jnp.abs(x) + n
        )
        work = work + work[::-1]
        gather = functools.partial(lax.all_gather, tiled=True)
        results.append((lax.psum, lax.pmax, gather)[n % 3](work, ("a", "b", ("a", "b"))[n // 8]))
    return results


def control_flow(x):
    def loop(n):
        return lax.fori_loop(0, 5, lambda _, y: lax.psum(y, "a") % 7 + lax.pmax(y + n, "a"), x + n)

    def branch(n):
        return lax.cond(lax.axis_index("b") == n % 2, lambda: lax.psum(x * n, "a"), lambda: x)

    return [each for n in range(4) for each in (loop(n), branch(n), lax.pmin(x - n, "a"))]


def training_step(first, second, batch):
    def loss(weights):
        return jnp.mean((jnp.tanh(batch @ weights[0] / 16) @ weights[1] - batch) ** 2)

    value, gradients = jax.value_and_grad(loss)((first, second))
    return value, first - 0.1 * gradients[0], second - 0.1 * gradients[1]


def with_a_leftover(x):
    return lax.psum(x, "b"), lax.all_gather(x, "a", tiled=True), lax.pmax(x, "a")


def compare(program, *arguments, leftovers=0, tolerance=0, repeats=1, **how):
    unisono.jax.disable()
    expected = jax.jit(program, **how)(*arguments)
    unisono.jax.enable(timeout=120)
    skipped = len(unisono.jax.skipped())
    compiled = jax.jit(program, **how).lower(*arguments).compile()
    text = compiled.as_text()
    left = re.findall(
        r" (?:all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)\(", text
    )
    assert "unisono_collective" in text
    assert len(left) == len(unisono.jax.skipped()) - skipped == leftovers, unisono.jax.skipped()
    for _ in range(repeats):
        for ours, theirs in zip(
            *map(jax.tree.leaves, (compiled(*arguments), expected)), strict=True
        ):
            for a, b in zip(ours.addressable_shards, theirs.addressable_shards, strict=True):
                np.testing.assert_allclose(
                    np.float64(a.data), np.float64(b.data), tolerance, tolerance
                )


def check_ragged(dtype, index_type, rows_of_output=9, sent_as=None, slices=4):
    """Two slices for each peer along "b", some empty, with gaps. XLA has none to compare with."""
    sizes = np.array([[[1, 0], [2, 1]], [[3, 1], [0, 2]]], index_type)  # by sender and receiver
    starts = np.array([[[4, 0], [0, 1]], [[0, 5], [9, 3]]], index_type)
    places = np.array([[[8, 3], [0, 6]], [[1, 5], [2, 3]]], index_type)

    def program(x):
        me, blank = lax.axis_index("b"), jnp.full((rows_of_output, 3), 9, dtype)
        lists = starts, sizes, places, sizes.swapaxes(0, 1)
        own = (jnp.asarray(each)[me].ravel()[:slices] for each in lists)
        return lax.ragged_all_to_all(x.astype(sent_as or dtype), blank, *own, axis_name="b")

    whole = np.arange(12 * 6).reshape(12, 6).astype(dtype)
    expected = np.full((2, rows_of_output, 2, 3), 9, dtype)
    x = jax.make_array_from_callback(whole.shape, NamedSharding(MESH, BOTH), whole.__getitem__)
    result = jax.block_until_ready(jax.jit(per_device(program))(x))
    for (sender, receiver, n), size in np.ndenumerate(sizes):
        rows = whole.reshape(2, 6, 2, 3)[:, starts[sender, receiver, n] :, sender][:, :size]
        expected[:, places[sender, receiver, n] :, receiver][:, :size] = rows
    for shard in result.addressable_shards:
        np.testing.assert_array_equal(shard.data, expected.reshape(-1, 6)[shard.index])


def check_ragged_gradients(*lists):
    """The function is linear, so its values on unit vectors are the right gradient."""
    lists = [jnp.array(each).ravel() for each in lists]
    exchange = jax.shard_map(
        functools.partial(lax.ragged_all_to_all, axis_name="x"),
        mesh=Mesh(devices[:2], ("x",)),
        in_specs=P("x"),
        out_specs=P("x"),
    )
    loss = jax.jit(lambda a, b: exchange(a, b, *lists) @ jnp.arange(1.0, 9))
    zeros = jnp.zeros(8)
    by_operand, by_output = jax.grad(loss, (0, 1))(zeros, zeros)
    assert by_operand.tolist() == [loss(unit, zeros) for unit in jnp.eye(8)]
    assert by_output.tolist() == [loss(zeros, unit) for unit in jnp.eye(8)]


compare(per_device(every_collective), values(8, 16))
check_ragged(np.float32, np.int32)
compare(per_device(independent), values(256, 256), repeats=20)
compare(per_device(control_flow), values(256, 256), repeats=20)
weights = values(16, 32, spec=P(None, "b")), values(32, 16, spec=P("b", "a"))
compare(training_step, *weights, values(8, 16, spec=P("a")), tolerance=1e-4)
if processes == 1:
    check_ragged(jnp.bfloat16, np.uint8)
    check_ragged_gradients([0, 0, 0, 2], [0, 2, 2, 1], [0, 0, 0, 2], [0, 2, 2, 1])
    check_ragged_gradients([0, 0, 1, 1] * 2, [1] * 8, [0, 1, 0, 1, 2, 3, 2, 3], [1] * 8)
    check_ragged_gradients([0, 1, 0, 0], [2] * 4, [0, 0, 2, 2], [2] * 4)
    with np.testing.assert_raises_regex(Exception, "1 rows at row 8 is outside the output"):
        check_ragged(np.float32, np.int32, rows_of_output=8)
    with np.testing.assert_raises_regex(Exception, "differ in type"):
        check_ragged(np.float32, np.int32, sent_as=np.int8)
    with np.testing.assert_raises_regex(Exception, "same number of slices"):
        check_ragged(np.float32, np.int32, slices=3)
    for dtype in (np.int32, jnp.bfloat16):
        compare(per_device(every_collective), values(8, 16, dtype=dtype))
    # XLA widens every type that Unisono lacks, so force a fallback by removing a collective.
    with mock.patch.dict(unisono.jax._rewrite._KINDS) as kinds:
        del kinds["all-gather"]
        compare(per_device(with_a_leftover), values(256, 256), leftovers=1, repeats=20)
    # Meshes over other orders and parts of the devices, and moves that the compiler inserts.
    for order in ([3, 1, 0, 2], [2, 0], [1, 3]):
        mesh = Mesh(devices[order], ("a",))
        gather = per_device(lambda x: lax.all_gather(x, "a", tiled=True), mesh, P("a"))
        compare(gather, values(8, spec=P("a"), mesh=mesh))
    for source in (BOTH, P(("a", "b")), P(("b", "a")), P("b", "a")):
        for target in (P(), P(None, "a"), P(None, ("b", "a"))):
            compare(
                jnp.negative, values(8, 8, spec=source), out_shardings=NamedSharding(MESH, target)
            )
    line = Mesh(devices, ("a",))
    compare(lambda x: x.reshape(2, 2, 8).sum(1), values(4, 8, spec=P("a"), mesh=line))
    uneven = functools.partial(lax.psum, axis_name="a", axis_index_groups=[[2], [0, 1, 3]])
    compare(per_device(uneven, line, P("a")), values(8, spec=P("a"), mesh=line))
    assert jax.pmap(lambda x: lax.psum(x, "i"), "i")(jnp.ones(4)).tolist() == [4] * 4
print("all agree")
