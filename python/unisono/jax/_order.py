"""Keeps a program's collectives in the order in which it was written.

XLA orders collectives by their dependencies, and combines independent ones. A factor that is 0 in
one process removes a dependency there, so that process could exchange its arrays in another order
than its peers. To prevent that, all operations are numbered before XLA sees them. The number is a
part of the operation's name, which XLA hands on to the collectives that it inserts for it, and
joins to the caller's name when it inlines a function.
"""

import itertools
import math
import re
from collections.abc import Callable
from typing import Any

from jax._src.lib.mlir import ir
from jax._src.lib.mlir.dialects import hlo

_NUMBER = re.compile(rb"<(\d+)u>")
_LAST = (math.inf,)


def _hide_operands(operation: Any) -> None:
    """XLA would drop the sum of an operand that it finds to be constant, in this process alone."""
    with operation.context, operation.location, ir.InsertionPoint(operation):
        barrier = hlo.OptimizationBarrierOp(list(operation.operands))
    for index, hidden in enumerate(barrier.results):
        operation.operands[index] = hidden


def number_operations(module: Any, compile_options: Any) -> None:
    """Changes the StableHLO module and the options in place."""
    if compile_options.executable_build_options.num_partitions < 2:
        return
    numbers = itertools.count()
    sums = []

    def visit(operation: Any) -> Any:
        if operation.name == "stablehlo.all_reduce":
            sums.append(operation)
        number = ir.Location.name(f"<{next(numbers)}u>")
        operation.location = ir.Location.fused([operation.location, number])
        return ir.WalkResult.ADVANCE

    with module.context:
        for function in module.body.operations:
            function.operation.walk(visit)
    for operation in sums:
        _hide_operands(operation)
    # A combined all-reduce has only one name. Unisono makes a call for each array in any case.
    debug = compile_options.executable_build_options.debug_options
    passes = [debug.xla_disable_hlo_passes, "cpu-all-reduce-combiner"]
    debug.xla_disable_hlo_passes = ",".join(filter(None, passes))


def restore_order(module: Any, is_collective: Callable[[Any], bool]) -> None:
    """Sorts each HLO computation by those numbers, as far as its dependencies allow."""
    holders: set[int] = set()
    for computation in module.computations:  # callees come before their callers
        keys: dict[int, tuple[float, ...]] = {}
        for each in computation.instructions:
            keys[each.id] = _LAST
            if is_collective(each) or holders.intersection(each.called_computation_ids):
                holders.add(computation.id)
                if numbers := _NUMBER.findall(each.metadata):
                    keys[each.id] = (*map(int, numbers), each.channel_id)
        if sum(key != _LAST for key in keys.values()) < 2:
            continue
        for each in reversed(computation.instructions):
            for needed in (*each.operand_ids, *each.control_predecessor_ids):
                keys[needed] = min(keys[needed], keys[each.id])
        ordered = sorted(computation.instructions, key=lambda each: keys[each.id])
        del computation.instructions[:]
        computation.instructions.extend(ordered)
