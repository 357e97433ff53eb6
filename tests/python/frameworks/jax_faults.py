"""Programs that fail or disagree, and right ones that must not be taken for such.

Usage: jax_faults.py [PROCESSES INDEX PORT]

The cases share four devices and run one after another, so each also shows that the last has left
the job usable.
"""

import contextlib
import faulthandler
import functools
import re
import signal
import sys
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import NamedSharding, P, lax
from jax._src import dispatch, distributed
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


def a_run_that_never_starts_is_counted():
    """The sort makes `load` large enough to fail after `step` has been dispatched."""

    def slowly(value):
        time.sleep(0.1)
        return value

    load = mapped(
        lambda x: jnp.sort(checked(jax.pure_callback(slowly, x, x)) + jnp.arange(9999))[:1]
    )
    step = mapped(lambda x: lax.psum(x, ALL))
    alike = mapped(lambda x: lax.psum(x + 1, ALL))
    for bad in [(1, 1, -1, -1), (1, -1, 1, 1), (-1, -1, -1, -1)]:
        fails(step, load(spread(*bad)), "bad batch")
        assert local(alike(load(spread(2)))) == own(12, 12, 12, 12)


def a_process_may_make_up_for_a_failed_program():
    step, load = mapped(lambda x: lax.psum(x, "a")), mapped(checked)
    try:
        x = load(spread(1, 1, -1, -1)).block_until_ready()
    except (jax.errors.JaxRuntimeError, ValueError):
        x = spread(5)
    assert local(step(x)) == [6, 6]


def a_step_that_is_skipped_after_a_late_failure_never_pairs():
    def train(x):
        return checked(lax.psum(x, "a") - 9 * lax.axis_index("a"))

    def metric(x):
        return lax.psum(x, "a")

    with contextlib.suppress(jax.errors.JaxRuntimeError, ValueError):
        local(mapped(train)(spread(1)))
    fails(mapped([metric, train][index]), spread(9), "different programs")


def a_step_that_is_skipped_after_a_failure_never_pairs():
    step, load = mapped(lambda x: lax.psum(x, "a")), mapped(checked)
    assert local(step(spread(1))) == [2, 2]
    with pytest.raises(Exception, match="bad batch") if index else contextlib.nullcontext():
        load(spread(1, 1, -1, -1)).block_until_ready()
    if index != 0:
        load(spread(1))
    for value in (2, 3):
        fails(step, spread(value), "dispatched different programs.*must be restarted")


def many_steps_may_be_queued():
    step = jax.jit(lambda a: a / (a @ a).mean())
    whole = np.ones((64, 64), np.float32)
    x = jax.make_array_from_callback((64, 64), NamedSharding(MESH, P(ALL)), whole.__getitem__)
    for _ in range(300):
        x = step(x)
    assert (x.addressable_shards[0].data == 1).all()


def a_signal_handler_s_exception_spoils_no_step():
    step = mapped(lambda x: lax.psum(x, "a"))
    assert local(step(spread(1))) == [2, 2]
    if index == 0:
        signal.signal(signal.SIGALRM, lambda *_: sys.exit(5))
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        with pytest.raises(SystemExit):
            step(spread(2)).block_until_ready()
    barrier("interrupted")
    if index != 0:
        assert local(step(spread(2))) == [4, 4]
    assert local(step(spread(3))) == [6, 6]


def other_programs_do_not_pair_up():
    def step(x):
        return lax.pmax(lax.psum(x, "a"), "a") if index else lax.psum(x, "a")

    fails(mapped(step), spread(1), r"mismatch.*#1 of.*\(in step\)")
    turned = mapped(lambda x: lax.psum(x * jnp.ones([(2, 3), (3, 2)][index], int), "a").sum()[None])
    fails(turned, spread(1), "mismatch.*the shape")


def other_positions_do_not_pair_up():
    def step(x):
        return lax.cond(x[0] > 0, lambda: lax.psum(x * 2, "a"), lambda: lax.psum(x + 1, "a"))

    fails(mapped(step), spread(0, 0, 1, 1), "mismatch(?=.*#1 of)(?=.*#2 of)")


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

    def in_a_function_twice(x):
        total = jax.jit(lambda y: lax.pmax(y, "a"))
        first = total(x * index + 1)
        return total(first * index + 2 * x) * 100 + first

    assert local(mapped(in_a_function_twice)(spread(3))) == [1004, 1004]

    @functools.partial(jax.jit, out_shardings=NamedSharding(MESH, P(ALL)))
    def inserted_by_the_compiler(x):
        first = (x + 1).max()
        return (first * index + 2 * x).max() * 100 + first + x

    assert local(inserted_by_the_compiler(spread(3))) == [1007, 1007]

    def another_name(x):
        return lax.psum(x, "a")

    assert local(mapped([another_name, lambda x: lax.psum(x, "a")][index])(spread(1))) == [2, 2]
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
a_run_that_never_starts_is_counted()
many_steps_may_be_queued()
if processes > 1:
    a_signal_handler_s_exception_spoils_no_step()
    a_failure_after_the_last_collective_spares_the_peer()
    other_programs_do_not_pair_up()
    other_positions_do_not_pair_up()
    constants_and_paths_may_differ()
    a_process_may_make_up_for_a_failed_program()
    for last in (
        a_step_that_is_skipped_after_a_failure_never_pairs,
        a_step_that_is_skipped_after_a_late_failure_never_pairs,
        a_skipped_step_never_pairs_with_the_next,
    ):
        last()
        barrier(f"lost in {last.__name__}")
        distributed.global_state.client.key_value_delete("unisono/out of step")
        barrier(f"forgotten {last.__name__}")
else:
    a_time_out_does_not_last()
assert unisono.jax.skipped() == []
dispatch.runtime_tokens.clear()  # or JAX would raise the last error again as it shuts down
print("all right")
