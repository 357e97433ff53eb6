"""Programs that fail or disagree, and right ones that must not be taken for such.

Usage: jax_faults.py [PROCESSES INDEX PORT]

The cases share four devices and run one after another, so each also shows that the last has left
the job usable.
"""

import faulthandler
import functools
import re
import sys
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import NamedSharding, P, lax
from jax._src import distributed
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
# A device that waits for the time-out ends the test instead.
faulthandler.dump_traceback_later(120, exit=True)
unisono.jax.enable(timeout=600)

ALL = ("a", "b")
MESH = Mesh(np.reshape(jax.devices(), (2, 2)), ALL)  # with two processes, "a" runs across them


def mapped(body):
    return jax.jit(
        jax.shard_map(body, mesh=MESH, in_specs=P(ALL), out_specs=P(ALL), check_vma=False)
    )


def spread(*values):
    whole = np.broadcast_to(np.int32(values), 4)
    return jax.make_array_from_callback((4,), NamedSharding(MESH, P(ALL)), whole.__getitem__)


def local(array):
    return [shard.data.item() for shard in array.addressable_shards]


def own(*values):
    return np.reshape(values, (processes, -1))[index].tolist()


def barrier(name):
    if processes > 1:
        distributed.global_state.client.wait_at_barrier(name, 60_000)


def checked(x):
    def check(value):
        if np.asarray(value) < 0:
            raise ValueError("bad batch")
        return value

    return jax.pure_callback(check, x, x)


def fails(step, x, match):
    """Returns the errors of this process's devices, none of which has waited in vain."""
    errors = []
    try:
        for shard in step(x).addressable_shards:
            with pytest.raises(jax.errors.JaxRuntimeError) as raised:
                shard.data.item()
            errors.append(str(raised.value))
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # if JAX has run the step at once
        errors.append(str(error))
    assert all(re.search(match, error, re.DOTALL) for error in errors), errors
    return errors


def a_failure_ends_the_run_everywhere():
    """Device 0 shares no group with device 3, and the first failure precedes the set-up."""
    step = mapped(lambda x: lax.psum(lax.psum(checked(x), "b"), "a"))
    for n in range(4):
        fails(step, spread(1, 1, 1, -1), "bad batch")
        if n != 1:
            assert local(step(spread(n))) == own(*[4 * n] * 4)
    assert "device 1 has failed" in fails(step, spread(1, -1, 1, 1), "bad batch")[0]


def a_failure_in_an_ffi_call():
    # LAPACK's handlers refuse an operand of the wrong type.
    def factor(x, dtype):
        results = [
            jax.ShapeDtypeStruct(shape, kind)
            for shape, kind in [((1, 1), np.float32), ((1,), np.int32), ((), np.int32)]
        ]
        call = jax.ffi.ffi_call("lapack_sgetrf_ffi", results)
        return call(x.reshape(1, 1).astype(dtype))[0].reshape(1).astype(x.dtype)

    def body(x):
        inverse = jnp.linalg.solve(jnp.eye(1) * x, jnp.float32(x)).astype(x.dtype)
        branches = (functools.partial(factor, dtype=dtype) for dtype in (np.float32, np.int32))
        return lax.psum(lax.cond(x[0] > 0, *branches, x) + inverse, ALL)

    step = mapped(body)
    assert "device 1 has failed" in fails(step, spread(1, -1, 1, 1), "dtype")[0]
    assert local(step(spread(2))) == own(12, 12, 12, 12)


def a_failure_in_a_loop():
    # The collective depends on the loop's state, or XLA could move it out of the loop.
    def body(_, y):
        return checked(y) - lax.pmax(jnp.minimum(y, 1), ALL)

    step = mapped(lambda x: lax.fori_loop(0, 9, body, x))
    fails(step, spread(20, 20, 4, 20), "bad batch")
    assert local(step(spread(20))) == own(11, 11, 11, 11)


def a_late_peer_fails_the_same_run():
    step = mapped(lambda x: lax.psum(checked(x), ALL))
    assert local(step(spread(1))) == own(4, 4, 4, 4)
    if index != 0:
        barrier("failed twice")
    for _ in range(2):
        fails(step, spread(-1, 1, 1, 1), "bad batch")
    if index == 0:
        barrier("failed twice")
    assert local(step(spread(2))) == own(8, 8, 8, 8)


def a_failure_after_the_last_collective_spares_the_peer():
    def check(value):
        if index == 0:
            barrier("finished")
            raise ValueError("bad batch")
        return value

    def body(x):
        total = lax.psum(x, "a")
        is_first = lax.axis_index("b") == 0
        return lax.cond(is_first, lambda: jax.pure_callback(check, x, total), lambda: total)

    if index == 0:
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="bad batch"):
            local(mapped(body)(spread(1)))
    else:
        assert local(mapped(body)(spread(1))) == [2, 2]
        barrier("finished")
    assert local(mapped(lambda x: lax.psum(x, "a"))(spread(5))) == [10, 10]


def other_programs_do_not_pair_up():
    def loss(x):
        return lax.psum(x * 2, "a")

    def accuracy(x):
        return lax.psum(x + 1, "a")

    fails(mapped([loss, accuracy][index]), spread(1), "mismatch(?=.*loss #1)(?=.*accuracy #1)")
    lambdas = [
        lambda x: lax.psum(x * 2, "a"),
        lambda x: lax.psum(x + 1, "a"),
    ]
    fails(mapped(lambdas[index]), spread(1), "mismatch.*lambda_at_line")

    def step(x):
        return lax.pmax(lax.psum(x, "a"), "a") if index else lax.psum(x, "a")

    fails(mapped(step), spread(1), "mismatch.*step #1")


def other_positions_do_not_pair_up():
    def step(x):
        return lax.cond(x[0] > 0, lambda: lax.psum(x * 2, "a"), lambda: lax.psum(x + 1, "a"))

    fails(mapped(step), spread(0, 0, 1, 1), "mismatch(?=.*step #1)(?=.*step #2)")


def constants_and_paths_may_differ():
    def step(x):
        """On process 0, XLA finds that the second sum does not depend on the first."""
        if index == 0:
            jax.debug.callback(lambda _: None, x)
        first = lax.psum(x * index + 1, "a")
        return lax.psum(first * index + x ** (index + 1), "a") + jnp.roll(first, index)

    assert local(mapped(step)(spread(3))) == [22, 22]

    def with_a_loop(x):
        first = lax.pmax(x * index + 1, "a")
        second = lax.fori_loop(0, 2, lambda _, y: lax.pmax(y, "a") + 1, first * index + x)
        return lax.pmax(second * index + 2 * x, "a") + second + first

    assert local(mapped(with_a_loop)(spread(3))) == [28, 28]
    moved = compile("lambda x: lax.psum(x * index, 'a')", f"/copy{index}/train.py", "eval")
    assert local(mapped(eval(moved))(spread(3))) == [3, 3]


def a_permute_waits_only_for_the_devices_that_it_connects():
    received = threading.Event()

    def hold(value, device):
        if np.asarray(device) == 3 and processes == 1:
            assert received.wait(30)
        return value

    def tell(value, device):
        if np.asarray(device) == 1:
            received.set()
        return value

    def step(x):
        device = lax.axis_index(ALL)
        moved = lax.ppermute(jax.pure_callback(hold, x, x, device), ALL, [(0, 1), (2, 2)])
        return jax.pure_callback(tell, x, moved, device)

    if index != 0:
        barrier("permuted")
    assert local(mapped(step)(spread(5, 6, 7, 8))) == own(0, 5, 7, 0)
    if index == 0:
        barrier("permuted")


def a_skipped_step_never_pairs_with_the_next():
    unisono.jax.enable(timeout=1)  # for the group in this order, which is new
    step = mapped(lambda x: lax.psum(x, ("b", "a")))
    barrier("compiled")
    if index == 0:
        fails(step, spread(1), "timeout")
    barrier("timed out")
    for value in (2, 3):
        fails(step, spread(value), "must be restarted")


def a_time_out_does_not_last():
    def nap(value):
        time.sleep(np.asarray(value).item())
        return value

    unisono.jax.enable(timeout=0.2)  # for the group in this order, which is new
    step = mapped(lambda x: lax.psum(jax.pure_callback(nap, x, x), ("b", "a")))
    fails(step, spread(0, 0, 0, 1), "timeout")
    unisono.jax.enable(timeout=600)
    assert local(step(spread(0))) == [0] * 4


a_failure_ends_the_run_everywhere()
a_failure_in_an_ffi_call()
a_failure_in_a_loop()
a_late_peer_fails_the_same_run()
a_permute_waits_only_for_the_devices_that_it_connects()
if processes > 1:
    a_failure_after_the_last_collective_spares_the_peer()
    other_programs_do_not_pair_up()
    other_positions_do_not_pair_up()
    constants_and_paths_may_differ()
    a_skipped_step_never_pairs_with_the_next()
else:
    a_time_out_does_not_last()
assert unisono.jax.skipped() == []
print("all right")
