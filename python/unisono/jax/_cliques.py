"""Forms the communicator of each clique of devices, and replaces it after a failure.

A device that fails skips the rest of its program, so its peers must not pair that run's calls with
its next ones. Each process therefore numbers the dispatches of the programs that use a clique. A
device that fails in run n writes the cause to the store under n, and aborts the communicator. Peers
that are in run n fail with that cause. Peers that had finished it meet the abort in a later run,
and form a new communicator. They do so under that run's number, so only equal runs can meet.

That needs all processes to have counted the same runs. After a time-out they may not have: the late
process may never start the run. So from then on, no clique that spans processes is formed.
"""

import contextlib
import threading
from collections.abc import Callable
from concurrent import futures

import jax
from jax._src import distributed

from unisono import _core
from unisono._errors import Error, PeerLostError
from unisono._errors import TimeoutError as TimedOut
from unisono._stores import Store
from unisono._types import Options


class Failed(Exception):
    """Why a run cannot use a clique. The text starts with the error's code."""


class _CoordinatorStore:
    """The key-value service that `jax.distributed.initialize` has started."""

    def __init__(self, prefix: str, check: Callable[[], None] = lambda: None) -> None:
        self._prefix = prefix
        self._check = check

    def set(self, key: str, value: bytes, timeout: float) -> None:
        client = distributed.global_state.client
        client.key_value_set_bytes(self._prefix + key, value, allow_overwrite=True)

    def get(self, key: str, timeout: float) -> bytes | None:
        self._check()  # may raise, so that the set-up of a failed run stops polling
        try:
            client = distributed.global_state.client
            return bytes(client.key_value_try_get_bytes(self._prefix + key))
        except jax.errors.JaxRuntimeError as error:
            if "NOT_FOUND" in str(error):
                return None
            raise


_JOB_STORE = _CoordinatorStore("unisono/")


def lose_step(cause: str) -> None:
    """From now on, the processes cannot be sure to be at the same step."""
    if jax.distributed.is_initialized():
        _JOB_STORE.set("out of step", cause.encode(), 0)


class Clique:
    """This process's part of an ordered list of devices. Thread-safe."""

    def __init__(self, devices: tuple[int, ...]) -> None:
        self._devices = devices
        local = {device.id for device in jax.local_devices(backend="cpu")}
        self._is_local = local.issuperset(devices)
        # The hash of a tuple of integers is the same in every process, and short enough for a key.
        self._prefix = f"unisono/{hash(devices):x}/"
        self._store: Store = (
            _core.memory_store() if self._is_local else _CoordinatorStore(self._prefix)
        )
        self._lock = threading.Lock()
        # For each rank, the run in which its communicator was formed, and the communicator.
        self._held: dict[int, tuple[int, _core.Group]] = {}
        self._latest_local: tuple[int, list[_core.Group]] = (0, [])

    def renew(self, rank: int, run: int, options: Options) -> _core.Group:
        """A new communicator for a rank that has none, or whose own failed in an earlier run."""
        if rank in self._held:
            self._note(self._held[rank][1].health())
        self._check(run)
        if rank in self._held:
            formed, old = self._held[rank]
            ended = self._store.get(f"{formed}/ended", 0)
            if ended is None or int(ended) >= run:
                self._check(run)
                raise Failed(_describe(old.health()))
        try:
            group = self._form(rank, run, options)
        except Error as error:
            self._note(error)
            self._check(run)
            raise Failed(_describe(error)) from error
        with self._lock:
            self._held[rank] = run, group
        self._check(run)  # fail() may have run just too early to abort this communicator
        return group

    def fail(self, run: int, cause: bytes) -> None:
        """Ends the run on all devices of the clique."""
        # Without the coordinator, the abort must still reach the peers.
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            self._set_once(f"{run}/cause", cause)
        with self._lock:
            held = list(self._held.values())
        for formed, group in held:
            # A new communicator would wait out the time-out for a dead rank, so keep this one.
            # A rank that is lost in the first run may only have given up the set-up.
            if formed == run or not isinstance(group.health(), PeerLostError):
                with contextlib.suppress(jax.errors.JaxRuntimeError):
                    self._set_once(f"{formed}/ended", str(run).encode())
            group.abort()

    def abort(self) -> None:
        with self._lock:
            held = list(self._held.values())
        for _, group in held:
            group.abort()

    def _form(self, rank: int, run: int, options: Options) -> _core.Group:
        places = {device.id: place for place, device in enumerate(jax.devices("cpu"))}
        options = {"name": "jax", **options, "job_ranks": [places[each] for each in self._devices]}
        if not self._is_local:
            return self._connect(rank, run, options)
        with self._lock:
            if self._latest_local[0] != run:
                self._latest_local = run, _core.in_process(len(self._devices), options)
            return self._latest_local[1][rank]

    def _connect(self, rank: int, run: int, options: Options) -> _core.Group:
        """Rank 0 stays in a failed set-up to tell absent ranks, so a thread does the waiting."""
        store = _CoordinatorStore(f"{self._prefix}{run}/", lambda: self._check(run))
        group: futures.Future[_core.Group] = futures.Future()

        def connect() -> None:
            try:
                group.set_result(_core.connect_through(store, rank, len(self._devices), options))
            except Exception as error:
                group.set_exception(error)

        threading.Thread(target=connect, name="unisono-connect", daemon=True).start()
        while not futures.wait([group], 0.05).done:  # bounded by the set-up's time-out
            self._check(run)
        return group.result()

    def _note(self, error: Error | None) -> None:
        if isinstance(error, TimedOut) and not self._is_local:
            lose_step(_describe(error))

    def _check(self, run: int) -> None:
        if not self._is_local and (cause := _JOB_STORE.get("out of step", 0)):
            raise Failed(
                f"{cause.decode(errors='replace')}. After that, the processes may be at "
                "different steps, so the job must be restarted"
            )
        if cause := self._store.get(f"{run}/cause", 0):
            raise Failed(cause.decode(errors="replace"))

    def _set_once(self, key: str, value: bytes) -> None:
        """The first failure is the one to report, since the others follow from it."""
        if self._store.get(key, 0) is None:
            self._store.set(key, value, 0)


def _describe(error: Error | None) -> str:
    return f"{error.code}: {error}" if error else "aborted: the collective has failed"
