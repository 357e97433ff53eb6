"""Keeps a program's collectives in the order in which it was written.

XLA orders collectives by their dependencies, and combines independent ones. A factor that is 0 in
one process removes a dependency there, so that process could exchange its arrays in another order
than its peers. To prevent that, the collectives are numbered before XLA sees them. The number
travels in the channel id, whose value means nothing else.
"""

import math
from typing import Any

from jax._src.lib.mlir import ir
from jax._src.lib.mlir.dialects import hlo

# XLA counts on from the highest id for the collectives that it inserts. The step sets ours apart.
_STEP = 1 << 20
_COLLECTIVES = ("stablehlo.all_", "stablehlo.collective_", "stablehlo.reduce_scatter")
_DEVICE_TO_DEVICE = 1


def _hide_operands(operation: Any) -> None:
    """XLA would drop the sum of an operand that it finds to be constant, in this process alone."""
    with operation.context, operation.location, ir.InsertionPoint(operation):
        barrier = hlo.OptimizationBarrierOp(list(operation.operands))
    for index, hidden in enumerate(barrier.results):
        operation.operands[index] = hidden


def number_collectives(module: Any, compile_options: Any) -> None:
    """Changes the StableHLO module and the options in place."""
    unvisited = {
        function.attributes["sym_name"].value: function
        for function in module.body.operations
        if function.operation.name == "func.func"
    }
    collectives = []

    def visit(operation: Any) -> Any:
        if operation.name == "func.call":
            enter(operation.attributes["callee"].value)
        elif operation.name.startswith(_COLLECTIVES) and "channel_handle" in operation.attributes:
            collectives.append(operation)
        return ir.WalkResult.ADVANCE

    def enter(name: str) -> None:
        if name in unvisited:
            unvisited.pop(name).operation.walk(visit)

    enter("main")
    for operation in collectives:
        if operation.name == "stablehlo.all_reduce":
            _hide_operands(operation)
    if len(collectives) < 2:
        return
    with module.context:
        for number, operation in enumerate(collectives, 1):
            handle = hlo.ChannelHandle.get(number * _STEP, _DEVICE_TO_DEVICE)
            operation.attributes["channel_handle"] = handle
    # A combined all-reduce has only one id. Unisono makes a call for each array in any case.
    debug = compile_options.executable_build_options.debug_options
    passes = [debug.xla_disable_hlo_passes, "cpu-all-reduce-combiner"]
    debug.xla_disable_hlo_passes = ",".join(filter(None, passes))


def restore_order(module: Any) -> None:
    """Sorts each HLO computation by those numbers, as far as its dependencies allow."""
    first_in: dict[int, float] = {}
    for computation in module.computations:  # callees come before their callers
        keys = {}
        for each in computation.instructions:
            is_numbered = each.channel_id > 0 and each.channel_id % _STEP == 0
            inner = [first_in[callee] for callee in each.called_computation_ids]
            keys[each.id] = each.channel_id if is_numbered else min(inner, default=math.inf)
        numbers = [key for key in keys.values() if key != math.inf]
        first_in[computation.id] = min(numbers, default=math.inf)
        # A function that is inlined twice repeats its numbers, which then give no order.
        if len(numbers) < 2 or len(set(numbers)) < len(numbers):
            continue
        for each in reversed(computation.instructions):
            for needed in (*each.operand_ids, *each.control_predecessor_ids):
                keys[needed] = min(keys[needed], keys[each.id])
        ordered = sorted(computation.instructions, key=lambda each: keys[each.id])
        del computation.instructions[:]
        computation.instructions.extend(ordered)
