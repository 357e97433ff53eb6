import pickle
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import ROOT, on_threads, python, ranks, run

import unisono


def test_a_mismatch_names_the_odd_rank_and_survives_pickling():
    def body(comm):
        with pytest.raises(unisono.MismatchError, match="rank 2 passed 3 elements") as raised:
            comm.all_reduce(np.ones(3 if comm.rank == 2 else 4))
        return pickle.loads(pickle.dumps(raised.value))

    for error in on_threads(3, body):
        assert (type(error), error.code, error.ranks) == (unisono.MismatchError, "mismatch", [2])


def test_each_failure_has_its_class():
    first, second = unisono.in_process(2)
    assert first.health() is None
    with pytest.raises(TimeoutError) as raised:
        first.barrier(timeout=0.05)
    assert isinstance(raised.value, unisono.TimeoutError) and raised.value.ranks == [1]
    assert isinstance(second.health(), unisono.TimeoutError)

    first, second = unisono.in_process(2)
    second.close()
    with pytest.raises(unisono.PeerLostError):
        first.barrier()
    with pytest.raises(unisono.InvalidArgumentError, match="closed"):
        second.barrier()

    first, second = unisono.in_process(2)
    future = first.barrier(async_op=True)
    second.abort()
    with pytest.raises(unisono.AbortedError):
        future.wait()

    with pytest.raises(unisono.OutOfMemoryError):
        unisono.connect().allocate(1 << 56)
    with pytest.raises(unisono.SystemError):
        unisono.file_store("/dev/null/folder").set("key", b"", 1)
    with pytest.raises(unisono.InvalidArgumentError, match="no option 'speed'"):
        unisono.connect(speed=11)


def test_an_error_that_nobody_observed_fails_the_communicator():
    first, second = unisono.in_process(2)
    first.all_reduce(np.ones(1), async_op=True)
    with pytest.raises(unisono.MismatchError):
        second.all_reduce(np.ones(2))
    with pytest.raises(unisono.MismatchError, match="dropped"):
        for _ in range(2):
            other = second.barrier(async_op=True)
            first.barrier()
            other.wait()


@pytest.mark.parametrize(
    "wait",
    [
        "first.barrier()",
        "first.barrier(async_op=True).wait()",
        "first.recv(bytearray(1), 1)",
        "first.wait_signal(signals[0], 'eq', 1, 1)",
        "first.barrier(async_op=True); first.close()",
        "first.shrink()",
        "unisono.connect(unisono.memory_store(), 1, 2)",
        "unisono.connect(unisono.CliqueId.create(), 0, 2)",
        "unisono.connect(Slow(), 1, 2)",
    ],
)
def test_ctrl_c_ends_a_wait(wait):
    program = f"""
        import signal, threading, time, unisono
        signal.signal(signal.SIGINT, signal.default_int_handler)
        class Slow:
            def set(self, *_): pass
            def get(self, *_): time.sleep(1)
        first, second = unisono.in_process(2)
        other = threading.Thread(target=second.allocate, args=(1, "u8"))
        other.start()
        signals = [first.allocate(1, "u8")]
        other.join()
        try:
            print(flush=True)
            {wait}
        except KeyboardInterrupt:
            print("interrupted")
        """
    with subprocess.Popen(python(program), stdout=subprocess.PIPE, text=True) as process:
        process.stdout.readline()
        time.sleep(0.1)
        process.send_signal(signal.SIGINT)
        try:
            assert process.communicate(timeout=60)[0] == "interrupted\n"
        finally:
            process.kill()


def test_the_interpreter_can_end_with_calls_pending():
    output = run(
        *python("""
            import threading, unisono
            first, second = unisono.in_process(2)
            first.barrier(async_op=True).on_done(print)
            def spin(comm):
                while True:
                    comm.health()
            threading.Thread(target=spin, args=(unisono.connect(),), daemon=True).start()
            raise KeyError("unrelated")
        """),
        status=1,
    )
    assert "unrelated" in output and "called abort()" in output


def test_communicators_leave_at_exit_in_the_order_that_they_were_made():
    program = """
        import unisono
        pairs = [unisono.in_process(2) for _ in range(20)]
        for first, _ in pairs:
            first.barrier(async_op=True).on_done(print)
        raise KeyError("unrelated")
        """
    assert run(*python(program), status=1).count("rank 0 called abort()") == 20


def test_a_daemon_thread_that_loses_its_communicator_at_exit_ends_quietly():
    program = """
        import atexit, threading
        atexit.register(lambda: [thread.join() for thread in threads])  # runs after the package's
        import unisono
        comm = unisono.connect()
        def spin():
            while True:
                comm.health()
        def fail_afterwards():
            try:
                spin()
            except unisono.Error:
                raise KeyError("unrelated") from None
        threads = [threading.Thread(target=body, daemon=True) for body in (spin, fail_afterwards)]
        for thread in threads:
            thread.start()
        """
    output = run(*python(program))
    assert "unrelated" in output and "closed" not in output


def test_the_interpreter_can_end_while_daemon_threads_start_calls_with_callbacks():
    program = """
        import threading, unisono
        started = threading.Event()
        def churn():
            while True:
                first, second = unisono.in_process(2)
                pending = first.barrier(async_op=True)
                pending.on_done(lambda error: started.set())
                second.barrier()
                pending.wait()
        for _ in range(4):
            threading.Thread(target=churn, daemon=True).start()
        assert started.wait(60)
        """
    for _ in range(10):
        assert run(*python(program)) == ""


def ending_with_daemons_in_a_store(threads, first="", in_get=""):
    return f"""
        import ctypes, threading, time, unisono
        {first}
        asked = threading.Event()
        class Empty:
            def set(self, key, value, timeout):
                pass
            def get(self, key, timeout):
                asked.set()
                {in_get}
        for _ in range({threads}):
            threading.Thread(target=unisono.connect, args=(Empty(), 0, 2), daemon=True).start()
        assert asked.wait(60)
        """


def test_the_interpreter_can_end_while_daemon_threads_wait_in_a_store_of_their_own():
    program = ending_with_daemons_in_a_store(4, in_get="time.sleep(0.0001)")
    for _ in range(10):
        assert run(*python(program)) == ""


def test_the_interpreter_can_end_while_daemon_threads_describe_a_store_s_exception():
    slow = "Down = type('Down', (TimeoutError,), {'__repr__': lambda _: str(time.sleep(0.0005))})"
    program = ending_with_daemons_in_a_store(4, first=slow, in_get="raise Down()")
    for _ in range(5):
        assert run(*python(program)) == ""


@pytest.mark.parametrize("in_get", ["held = Slow(); raise TimeoutError()", "return Slow()"])
def test_the_interpreter_can_end_while_daemon_threads_drop_a_store_s_objects(in_get):
    slow = "Slow = type('Slow', (), {'__del__': lambda _, nap=time.sleep: nap(0.0005)})"
    quiet = "threading.excepthook = lambda _: None"
    program = ending_with_daemons_in_a_store(4, first=f"{slow}; {quiet}", in_get=in_get)
    for _ in range(5):
        assert run(*python(program)) == ""


def test_the_interpreter_can_end_while_daemon_threads_make_an_error():
    slow = "unisono.Error.__init__ = lambda *_, nap=time.sleep: (made.set(), nap(0.01)) and None"
    first = f"made = threading.Event(); {slow}; threading.excepthook = lambda _: None"
    program = ending_with_daemons_in_a_store(4, first=first, in_get="return 1")
    linger = "c = ctypes.CDLL(None); c.__cxa_atexit(c.usleep, ctypes.c_void_p(100_000), None)"
    assert run(*python(f"{program}assert made.wait(60); {linger}")) == ""


def test_what_is_printed_on_a_closed_stream_harms_nothing():
    program = """
        import os, contextlib, numpy as np, unisono
        for stream in range(3):
            os.close(stream)
        comm = unisono.connect()
        values = comm.allocate(1000)
        for stream in range(3):
            with contextlib.suppress(OSError):
                os.write(stream, b"x" * 10_000)
                os._exit(1)
        comm.all_reduce(values)
        assert not values.any()
        """
    run(*ranks(2), *python(program))


def test_a_store_s_exception_that_cannot_describe_itself_is_named_by_its_type():
    class MuteError(Exception):
        def __repr__(self):
            raise ValueError

    class Broken:
        def set(self, *_):
            raise MuteError

        get = set

    with pytest.raises(unisono.Error, match="raised MuteError"):
        unisono.connect(Broken(), 0, 2)


def test_a_daemon_thread_can_return_to_its_store_after_the_interpreter_has_ended():
    # An exit handler of the C library keeps the process alive after Python has gone.
    linger = "c = ctypes.CDLL(None); c.__cxa_atexit(c.usleep, ctypes.c_void_p(300_000), None)"
    program = ending_with_daemons_in_a_store(16, first=linger)
    for _ in range(5):
        assert run(*python(program)) == ""


def test_callbacks_run_in_exit_handlers_that_follow_the_package_s():
    program = """
        import atexit
        @atexit.register
        def late():
            first, second = unisono.in_process(2)
            with first, second:
                first.barrier(async_op=True).on_done(print)
                second.barrier()
        import unisono
        """
    assert run(*python(program)) == "None\n"


def test_the_interpreter_does_not_wait_out_a_call_that_nobody_answers():
    program = """
        import sys, unisono
        comm = unisono.connect(timeout=3600)
        comm.recv(bytearray(1), 0, async_op=True)
        sys.exit(3)
        """
    assert run(*python(program), status=3) == ""


def test_a_callback_of_a_blocking_call_runs_at_once():
    comm, seen = unisono.connect(), []
    comm.send(b"x", 0)
    comm.recv(bytearray(1), 0).on_done(seen.append)
    assert seen == [None]


def test_a_signal_handler_cannot_queue_behind_its_own_thread():
    first, _second = unisono.in_process(2)
    earlier = signal.signal(signal.SIGALRM, lambda *_: first.barrier())
    signal.setitimer(signal.ITIMER_REAL, 0.3)
    with pytest.raises(unisono.InvalidArgumentError, match="signal handler"):
        first.barrier()
    signal.signal(signal.SIGALRM, earlier)


def test_a_forked_child_cannot_use_or_harm_a_communicator():
    program = """
        import os, sys, unisono, warnings
        warnings.filterwarnings("ignore", ".* is multi-threaded")
        comm = unisono.connect()
        future = comm.barrier(async_op=True)
        if os.fork() == 0:
            try:
                comm.barrier()
            except unisono.InvalidArgumentError:
                sys.exit(7)
        assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
        comm.barrier()
        """
    assert run(*ranks(2), *python(program)) == ""


def test_training_goes_on_without_a_killed_rank_and_ends_at_full_size():
    output = run(*ranks(4, "--max-restarts", 1), python("")[0], ROOT / "examples/python/survive.py")
    assert output.index("going on with 3 ranks") < output.index("going on with 4 ranks")
    assert "4 ranks found the slope 3.00" in output


@pytest.mark.parametrize(
    ("members", "status"),
    [("os._exit(7)", 7), ("c.rank == 2 and os._exit(7); c.shrink()", 0)],
)
def test_the_launcher_ends_replacements_that_nobody_will_take_in(members, status):
    program = f"""
        import os, unisono
        c = unisono.join() if os.environ["UNISONO_RESTARTS"] != "0" else unisono.connect()
        {members}
        """
    output = run(*ranks(3, "--max-restarts", 3), *python(program), status=status)
    assert "no group left to join" in output


def test_a_restarted_rank_keeps_its_number_in_the_job():
    program = """
        import os, unisono
        if os.environ["UNISONO_RESTARTS"] != "0":
            assert unisono.join().job_rank == 2
        else:
            comm = unisono.connect()
            part = comm.split(comm.rank > 0)
            comm.rank == 2 and os._exit(1)
            comm.rank == 1 and part.shrink().grow(1)
            comm.shrink()
        """
    run(*ranks(3, "--max-restarts", 1), *python(program))


def test_a_group_grows_through_a_store():
    store = unisono.memory_store()
    (first,) = unisono.in_process(1, name="dp", timeout=60)
    assert first.grow(store=store) is None
    with pytest.raises(unisono.InvalidArgumentError, match="at_least"):
        first.grow("one", store=store)
    with pytest.raises(unisono.UnsupportedError, match="no store"):
        unisono.join()
    with ThreadPoolExecutor(1) as pool:
        joining = pool.submit(unisono.join, store, timeout=60)
        grown, newcomer = first.grow(1, store=store), joining.result()
    assert (grown.size, newcomer.rank, newcomer.name) == (2, 1, "dp")


def test_shrink_leaves_out_named_ranks():
    first, second = unisono.in_process(2)
    for bad in ([1], [2], ["0"]):
        with pytest.raises(unisono.InvalidArgumentError):
            second.shrink(without=bad)
    assert second.shrink(without={0}).parent_ranks == [1]
    with pytest.raises(unisono.AbortedError, match="named as gone"):
        first.shrink()
