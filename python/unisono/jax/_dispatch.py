"""Follows each dispatch of a program with collectives, until its devices have started it.

XLA never starts a program whose input has failed, so no code of ours would run to count it, and
peers would pair that run's collectives with the next one's. A dispatch therefore returns only once
each local device has started the run, or has a failed output. Then it is counted either way.

The host thus stays one run ahead. Far ahead, it would take the threads that XLA needs for the runs
before, and those would wait for each other until the time-out.
"""

import itertools
import re
import sys
import weakref
from ctypes import c_int64
from typing import Any

import jax
from jax._src import dispatch, pjit, tree_util
from jax._src.interpreters import pxla

from unisono import _hooks
from unisono.jax import _runtime

# XLA's ids have 32 bits, so these are never one of them.
_NO_ID = -(1 << 40)
_unused_ids = itertools.count(1 << 40)


class _Program:
    def __init__(self, executable: Any) -> None:
        text = executable.hlo_modules()[0].to_string()
        partitions = re.search(r"num_partitions=(\d+)", text.partition("\n")[0])
        key = re.search(r"setup = \{program = (\d+)", text)
        self._key = int(key[1]) if key else 0
        self._devices = executable.local_devices() if key else []
        self.spans_processes = bool(
            partitions and int(partitions[1]) > len(executable.local_devices())
        )
        # A lone device runs callbacks within the dispatch, and the fast path would hide its error.
        is_alone = self.spans_processes and len(executable.local_devices()) == 1
        self.may_fail_at_once = is_alone and "python_cpu_callback" in text

    @classmethod
    def of(cls, executable: Any) -> "_Program | None":
        devices = executable.local_devices()
        if not devices or devices[0].platform != "cpu":
            return None
        if len(devices) == 1 and not jax.distributed.is_initialized():
            return None
        program = cls(executable)
        return program if program._devices or program.spans_processes else None

    def follow(self, outputs: Any) -> None:
        """What a signal handler raises waits for the start too, unless it raises a second time."""
        ids = {device: c_int64(_NO_ID) for device in self._devices}
        causes: dict[Any, str] = {}
        try:
            self._await_starts(outputs, ids, causes)
        except BaseException:
            print("unisono: finishing the step before. Interrupt again to give up", file=sys.stderr)
            try:
                self._await_starts(outputs, ids, causes)
            except BaseException:
                _runtime.give_up("aborted: a process was interrupted twice")
                raise
            raise
        finally:
            if self.spans_processes:
                _runtime.count(dispatches=1)

    def note_failed_dispatch(self) -> None:
        for device in self._devices:
            _runtime.await_start(device.id, c_int64())  # so that the next run does not take it
        _runtime.count(dispatches=1, failures=1)

    def _await_starts(self, outputs: Any, ids: dict[Any, c_int64], causes: dict[Any, str]) -> None:
        for device, run in ids.items():
            while run.value == _NO_ID and device not in causes:  # bounded by the runs before
                if not _runtime.await_start(device.id, run):
                    _note_end(device, outputs, causes)
        if not causes:
            return
        # A device may have started just before it ended.
        skipped = [
            device
            for device, cause in causes.items()
            if cause
            and ids[device].value == _NO_ID
            and not _runtime.await_start(device.id, ids[device])
        ]
        known = max(run.value for run in ids.values())
        run_id = next(_unused_ids) if known == _NO_ID else known
        for device in skipped:
            ids[device].value = run_id
            _runtime.report_failure(self._key, run_id, device.id, causes[device])


def _note_end(device: Any, outputs: Any, causes: dict[Any, str]) -> None:
    """If the run has ended on `device`, notes its error, or the empty text."""
    arrays = tree_util.dispatch_registry.flatten(outputs)[0]
    try:
        if arrays:
            shard = next(each for each in arrays[0].addressable_shards if each.device == device)
            if not shard.data.is_ready():
                return
            shard.data.block_until_ready()
        else:
            dispatch.runtime_tokens.output_runtime_tokens[device].block_until_ready()
        causes[device] = ""
    except jax.errors.JaxRuntimeError as error:
        causes[device] = f"its program never started: {error}"


class _Followed:
    """JAX's fast path calls no Python, except to build the outputs. So they come in this."""

    def __init__(self, program: _Program) -> None:
        self.program = program


def _unwrap(program: _Program, children: Any) -> Any:
    program.follow(children[0])
    return children[0]


def follow_dispatches() -> None:
    programs: weakref.WeakKeyDictionary[Any, _Program | None] = weakref.WeakKeyDictionary()
    jax.tree_util.register_pytree_node(_Followed, lambda node: ([0], node.program), _unwrap)

    @_hooks.around(pxla.ExecuteReplicated, "__call__")
    def slow_path(original: Any, call: Any, *arguments: Any) -> Any:
        if call not in programs:
            programs[call] = _Program.of(call.xla_executable)
        if (program := programs[call]) is None:
            return original(call, *arguments)
        # Without outputs, only a token shows how a run has ended.
        call.has_host_callbacks |= call.mut is not None or not call.out_handler.handlers
        try:
            outputs = original(call, *arguments)
        except Exception:
            if program.spans_processes:
                program.note_failed_dispatch()
            raise
        program.follow(outputs)
        return outputs

    @_hooks.around(pxla, "MeshExecutableFastpathData", used_in=pjit)
    def fast_path(original: Any, *arguments: Any, **named: Any) -> Any:
        data = original(*arguments, **named)
        if (program := _Program.of(data.xla_executable)) is None:
            return data
        if program.may_fail_at_once:
            return None
        outer = tree_util.dispatch_registry.flatten(_Followed(program))[1]
        return data._replace(out_pytree_def=outer.compose(data.out_pytree_def))
