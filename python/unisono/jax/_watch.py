"""Notices when a custom call fails, so that the device's peers need not wait for it.

XLA has no hook for that, so there are two ways, by the kind of call:

- An FFI handler is called through our own, the watcher. That works only for a stateless handler.
- A Python callback, whose handler has state, is wrapped in Python. It gets one more operand, from
  the locator, which says what device and run the callback is in.
"""

import functools
import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax._src.lib import xla_client

from unisono.jax import _hlo

WATCHER, LOCATOR = "unisono_watcher", "unisono_locator"

_CALLBACKS = ("xla_ffi_python_cpu_callback", "xla_ffi_partitioned_python_cpu_callback")
# The locator's first element. It tells that operand from a callback's own.
_MARK = int.from_bytes(b"unisono!", "little")


def handler_of(target: str) -> Any:
    """A capsule with the execute stage of an FFI target, or None."""
    stages = xla_client.custom_call_targets("cpu").get(target)
    return stages.get("execute") if isinstance(stages, dict) else None


@functools.cache
def _is_stateless(target: str) -> bool:
    handler = handler_of(target)
    if handler is None:
        return False
    # XLA does not list the instantiate stage. But it accepts a second registration of a target only
    # if all stages are the same as in the first.
    try:
        jax.ffi.register_ffi_target(target, handler, "cpu")
    except jax.errors.JaxRuntimeError:
        return False
    return True


def add_watchers(computation: Any, program: int) -> None:
    callbacks = []
    for instruction in computation.instructions:
        if instruction.custom_call_target in _CALLBACKS:
            callbacks.append(instruction)
        elif instruction.custom_call_api_version == _hlo.TYPED_FFI:
            _redirect(instruction, program)
    if callbacks:
        _add_locator(computation, callbacks, program)


def _redirect(call: Any, program: int) -> None:
    """The watcher's two attributes have names that sort before all others."""
    target, attributes = call.custom_call_target, call.backend_config or b"{}"
    is_mlir = re.match(rb"\{(\}|[\w.$]+ =)", attributes) and not call.backend_config_payload
    if is_mlir and re.fullmatch(r"[\w.$:-]+", target) and _is_stateless(target):
        ours = f'{{"!program" = {program} : i64, "!target" = "{target}"'.encode()
        call.backend_config = ours + (b"" if attributes == b"{}" else b", ") + attributes[1:]
        call.custom_call_target = WATCHER


def _add_locator(computation: Any, callbacks: list[Any], program: int) -> None:
    number = max(each.id for each in computation.instructions) + 1
    layout = {"minor_to_major": [0], "tail_padding_alignment": 1}
    locator = _hlo.Instruction(
        name=f"unisono.{number}",
        opcode="custom-call",
        shape=_hlo.Shape(element_type=_hlo.S64, dimensions=[4], is_dynamic=[False], layout=layout),
        id=number,
        custom_call_target=LOCATOR,
        custom_call_api_version=_hlo.TYPED_FFI,
        backend_config=f"{{mark = {_MARK} : i64, program = {program} : i64}}".encode(),
    )
    for callback in callbacks:
        callback.operand_ids.append(number)
        if callback.constrain_layout:
            callback.operand_shapes_with_layout.append(locator.shape)
    computation.instructions.insert(0, locator)


def watched(
    callback: Callable[..., Any],
    report: Callable[[int, int, int, str], None],
    report_other: Callable[[], None],
) -> Callable[..., Any]:
    """`report` gets the program's key, the run's id, the device and the error.

    `report_other` is for a program without collectives.
    """

    def call(*args: Any) -> Any:
        last = args[-1] if args else None
        is_like = isinstance(last, np.ndarray) and last.shape == (4,) and last.dtype == np.int64
        is_located = is_like and args[-1][0] == _MARK
        try:
            return callback(*(args[:-1] if is_located else args))
        except BaseException as error:
            if is_located:
                _, program, run_id, device = args[-1].tolist()
                report(program, run_id, device, f"{type(error).__name__}: {error}")
            else:
                report_other()
            raise

    return call
