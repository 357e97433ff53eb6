"""Turns the collectives of an HLO module into custom calls.

XLA's CPU runtime orders work by the buffers that it touches, and ignores control dependencies. So
two independent collectives could start in different orders on different devices. To prevent that,
each call takes a baton as its first operand and returns it as its last result, for the next call.
The baton is the partition's id, which the call needs anyway. A loop, a branch, or a collective that
stays with XLA joins that chain through a call before it and a call after it.

The entry's chain starts with a call that counts the run. _cliques.py says why.
"""

import enum
import hashlib
import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from unisono.jax import _hlo, _order, _ragged, _watch
from unisono.jax._groups import groups_of

TARGET = "unisono_collective"


class Skipped(NamedTuple):
    """A collective that XLA runs itself."""

    module: str
    instruction: str
    reason: str


class _Kind(enum.IntEnum):
    """Must match ext/jax/module.cc.

    PASS copies its operand, GATE only waits for its operands, and BEGIN counts the run.
    """

    ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL, PERMUTE, RAGGED_ALL_TO_ALL = range(6)
    PASS, GATE, BEGIN = range(6, 9)


_KINDS = {
    "all-reduce": _Kind.ALL_REDUCE,
    "all-gather": _Kind.ALL_GATHER,
    "reduce-scatter": _Kind.REDUCE_SCATTER,
    "all-to-all": _Kind.ALL_TO_ALL,
    "collective-permute": _Kind.PERMUTE,
    "ragged-all-to-all": _Kind.RAGGED_ALL_TO_ALL,
}
_OTHER_COLLECTIVES = ("all-", "collective-", "ragged-all-", "reduce-scatter-")

# XLA's PrimitiveType for each unisono::DType, in the order of the DType enumerators.
_DTYPES = [1, 2, 6, 3, 7, 4, 8, 5, 9, 20, 19, 10, 16, 11, 12, 15, 18]
_INTEGERS, _COMPLEX = _DTYPES[:9], _DTYPES[-2:]
# The unisono::Op for each reducer.
_OPS = {"add": 0, "multiply": 1, "minimum": 2, "maximum": 3, "and": 5, "or": 6, "xor": 7}


class _Unfit(Exception):
    """Why a collective stays with XLA."""


def _digest(value: object) -> int:
    return int(hashlib.sha256(repr(value).encode()).hexdigest()[:15], 16)


def _array(bits: int, values: Sequence[int]) -> str:
    return f"array<i{bits}{': ' if values else ''}{', '.join(map(str, values))}>"


def _arrangement(
    devices: Sequence[int] = (), groups: Sequence[Sequence[int]] = (), pairs: Sequence[int] = ()
) -> str:
    """Who takes part in a collective. See Arrangement in ext/jax/cliques.hpp."""
    return (
        f"devices = {_array(64, devices)}, pairs = {_array(64, pairs)}, "
        f"groups = {_array(64, [member for group in groups for member in group])}, "
        f"starts = {_array(64, [0, *itertools.accumulate(map(len, groups))])}"
    )


class _Call(NamedTuple):
    kind: _Kind
    dtypes: Sequence[int] = ()
    counts: Sequence[int] = ()
    op: int = 0
    arrangement: str = _arrangement()
    labels: str = ""

    def attributes(self, program: int, name: str) -> bytes:
        return (
            f"{{kind = {self.kind.value} : i32, op = {self.op} : i32, "
            f'dtypes = {_array(32, self.dtypes)}, labels = "{self.labels}", '
            f"key = {_digest(self.arrangement)} : i64, "
            f'setup = {{program = {program} : i64, name = "{name}", {self.arrangement}}}}}'
        ).encode()


def _is_collective(instruction: Any) -> bool:
    return instruction.opcode in _KINDS or instruction.opcode.startswith(_OTHER_COLLECTIVES)


def _op_of(reducer: Any, types: set[int]) -> int:
    parameters = sorted(each.id for each in reducer.instructions if each.opcode == "parameter")
    root = next(each for each in reducer.instructions if each.id == reducer.root_id)
    if root.opcode not in _OPS or sorted(root.operand_ids) != parameters:
        raise _Unfit("its reducer is not one of " + ", ".join(_OPS))
    orders = root.opcode in ("minimum", "maximum")
    is_bitwise = root.opcode in ("and", "or", "xor")
    if (orders and types & set(_COMPLEX)) or (is_bitwise and types - set(_INTEGERS)):
        raise _Unfit(f"{root.opcode} has no meaning on its element type")
    return _OPS[root.opcode]


def _check_layouts(dimensions: Sequence[int], pairs: list[tuple[Any, Any]]) -> None:
    """Unisono sees flat arrays, so each rank's block must be contiguous in the layout."""
    for operand, result in pairs:
        for shape in (operand, result):
            has_order = len(shape.layout.minor_to_major) == len(shape.dimensions)
            if not has_order or any(shape.is_dynamic) or _hlo.has_unknown_fields(shape):
                raise _Unfit("its arrays have a dynamic size or an unknown layout")
        orders = [
            [
                axis
                for axis in shape.layout.minor_to_major
                if operand.dimensions[axis] != 1 or result.dimensions[axis] != 1
            ]
            for shape in (operand, result)
        ]
        divided = [axis for axis in dimensions if axis in orders[0]]
        if orders[0] != orders[1] or (divided and orders[0][-1:] != divided):
            raise _Unfit("its blocks are not contiguous")


def _check_rows(operands: list[Any], result: Any) -> None:
    """A ragged all-to-all moves rows, so each must be contiguous, and in the same order."""
    for shape in (*operands[:2], result):
        _check_layouts([], [(shape, shape)])
        axes = [axis for axis in shape.layout.minor_to_major if shape.dimensions[axis] != 1]
        if axes != sorted(axes, reverse=True):
            raise _Unfit("its rows are not contiguous")
    if any(len(shape.dimensions) != 1 for shape in operands[2:]):
        raise _Unfit("its offsets and sizes have several dimensions")


def _plan(
    module: Any, instruction: Any, shapes: dict[int, Any], computations: dict[int, Any]
) -> _Call:
    kind = _KINDS.get(instruction.opcode)
    if kind is None:
        raise _Unfit(f"Unisono has no {instruction.opcode}")
    if module.assignment.replica_count != 1 or instruction.channel_id <= 0:
        raise _Unfit("it joins replicas, not partitions")
    if _hlo.has_unknown_fields(instruction):
        raise _Unfit("it has a field that Unisono does not know, such as a new form of groups")
    operands = [shapes[operand] for operand in instruction.operand_ids]
    results = _hlo.leaves(instruction.shape)
    if kind == _Kind.RAGGED_ALL_TO_ALL:
        _check_rows(operands, results[0])
        operands = [operands[1]]  # the array that the result is a changed copy of
    types = {shape.element_type for shape in operands}
    if len(operands) != len(results) or not types.issubset(_DTYPES):
        raise _Unfit("Unisono lacks its element type")
    _check_layouts(instruction.dimensions, list(zip(operands, results, strict=True)))

    devices = [partition.ids[0] for partition in module.assignment.partitions]
    try:
        groups = groups_of(instruction, len(devices))
    except (ValueError, IndexError) as error:
        raise _Unfit(f"its groups cannot be read: {error}") from error
    pairs = [end for pair in instruction.source_target_pairs for end in (pair.source, pair.target)]
    reducers = instruction.called_computation_ids
    adds = (
        kind == _Kind.RAGGED_ALL_TO_ALL and _ragged.ADDS.encode() in instruction.frontend_attributes
    )
    return _Call(
        kind,
        dtypes=[_DTYPES.index(shape.element_type) for shape in operands],
        counts=[math.prod(shape.dimensions) for shape in operands],
        op=_op_of(computations[reducers[0]], types) if reducers else int(adds),
        arrangement=_arrangement(devices, groups, pairs),
    )


def _label(module: Any, links: dict[int, list[Any]], calls: dict[int, dict[int, _Call]]) -> None:
    """Labels each array with its position, and a hash of all the program's collectives.

    A label must be equal in processes whose programs differ in their constants. XLA simplifies
    those differently, and may then fuse, combine and number the instructions differently too. So
    only what the processes must agree on anyway goes in: the arrays that each group exchanges.
    """
    seen = set()

    def in_order(computation: int) -> Iterator[tuple[dict[int, _Call], int]]:
        seen.add(computation)
        for instruction in links[computation]:
            if instruction.id in calls[computation]:
                yield calls[computation], instruction.id
            for callee in instruction.called_computation_ids:
                if callee not in seen:
                    yield from in_order(callee)

    reached = list(in_order(module.entry_id))
    arrays = sorted(
        (call.kind.value, call.op, *array)
        for call in (owner[number] for owner, number in reached)
        for array in zip(call.dtypes, call.counts, strict=True)
    )
    structure = f"{_digest(arrays) % 2**32:08x}"
    positions: Counter[str] = Counter()
    for owner, number in reached:
        call = owner[number]
        first = positions[call.arrangement] + 1
        positions[call.arrangement] += len(call.dtypes)
        labels = (f"#{first + index} of {structure};" for index in range(len(call.dtypes)))
        owner[number] = call._replace(labels="".join(labels))


class _Chain:
    """Rebuilds one computation. New instructions have ids that follow its own."""

    def __init__(self, computation: Any, program: int, name: str) -> None:
        self._program, self._name = program, name
        self.instructions: list[Any] = []
        self.shapes = {each.id: each.shape for each in computation.instructions}
        self._next_id = max(self.shapes) + 1
        self._scalar = _hlo.Shape(element_type=_hlo.U32, layout={"tail_padding_alignment": 1})
        self._baton = self._add("partition-id", self._scalar, []).id

    def begin(self, ballast: int) -> None:
        """XLA runs a program of under 1,000 operations on the caller's thread, where a failure
        would keep _dispatch.py from seeing the run, and a wait would hold up Ctrl-C. So the first
        call may get a sum of `ballast` elements."""
        operands = []
        if ballast:
            layout = {"minor_to_major": [0], "tail_padding_alignment": 1}
            row = _hlo.Shape(
                element_type=_hlo.U32, dimensions=[ballast], is_dynamic=[False], layout=layout
            )
            ones = self._add("broadcast", row, [self._baton]).id
            operands.append(self._add("add", row, [ones, ones]).id)
        self._call(_Call(_Kind.BEGIN), operands, [])

    def replace(self, collective: Any, call: _Call, is_last: bool) -> None:
        shapes = _hlo.leaves(collective.shape)
        first = len(self.instructions)
        results = self._call(call, collective.operand_ids, shapes, hands_on=not is_last)
        self.instructions[first].metadata = collective.metadata
        self.instructions[first].control_predecessor_ids.extend(collective.control_predecessor_ids)
        if collective.shape.element_type == _hlo.TUPLE:
            results = [self._add("tuple", collective.shape, [result.id for result in results])]
        # Other instructions refer to the collective by id, so its replacement takes that id.
        results[0].id = collective.id

    def enclose(self, instruction: Any, is_first: bool, is_last: bool) -> None:
        if not is_first:
            self._hold_back(instruction)
        self.instructions.append(instruction)
        if not is_last:
            self._call(_Call(_Kind.GATE), self._arrays_in(instruction.id), [])

    def _hold_back(self, instruction: Any) -> None:
        operands = instruction.operand_ids
        if instruction.opcode == "while":
            # A loop overwrites its state, so it must wait for the earlier readers of that state.
            self._call(_Call(_Kind.GATE), self._arrays_in(operands[0]), [])
            instruction.control_predecessor_ids.append(self._baton)
            return
        # A branch's first operand is its condition.
        for index, operand in enumerate(operands):
            shape = self.shapes[operand]
            if shape.element_type not in (_hlo.TUPLE, _hlo.TOKEN):
                operands[index] = self._call(_Call(_Kind.PASS, [0]), [operand], [shape])[0].id
                return
        raise _Unfit(f"{instruction.name} cannot be put in order with the other collectives")

    def _arrays_in(self, value: int) -> list[int]:
        shape = self.shapes[value]
        if shape.element_type != _hlo.TUPLE:
            return [] if shape.element_type == _hlo.TOKEN else [value]
        return [array for part in self._parts_of(value) for array in self._arrays_in(part.id)]

    def _parts_of(self, value: int) -> list[Any]:
        return [
            self._add("get-tuple-element", shape, [value], tuple_index=index)
            for index, shape in enumerate(self.shapes[value].tuple_shapes)
        ]

    def _call(
        self, call: _Call, operands: Sequence[int], shapes: list[Any], hands_on: bool = True
    ) -> list[Any]:
        shapes = [*shapes, self._scalar] if hands_on else shapes
        is_tuple = len(shapes) > 1
        custom = self._add(
            "custom-call",
            _hlo.Shape(element_type=_hlo.TUPLE, tuple_shapes=shapes) if is_tuple else shapes[0],
            [self._baton, *operands],
            custom_call_target=TARGET,
            custom_call_api_version=_hlo.TYPED_FFI,
            custom_call_has_side_effect=True,
            backend_config=call.attributes(self._program, self._name),
        )
        results = self._parts_of(custom.id) if is_tuple else [custom]
        if hands_on:
            self._baton = results.pop().id
        return results

    def _add(self, opcode: str, shape: Any, operands: Sequence[int], **fields: object) -> Any:
        number, self._next_id = self._next_id, self._next_id + 1
        self.shapes[number] = shape
        name = f"unisono.{number}"
        added = _hlo.Instruction(
            name=name, opcode=opcode, shape=shape, id=number, operand_ids=operands, **fields
        )
        self.instructions.append(added)
        return added


def _rebuild(computation: Any, chain: _Chain, links: list[Any], calls: dict[int, _Call]) -> None:
    positions = {instruction.id: position for position, instruction in enumerate(links)}
    for instruction in computation.instructions:
        is_last = positions.get(instruction.id) == len(links) - 1
        if instruction.id in calls:
            chain.replace(instruction, calls[instruction.id], is_last)
        elif instruction.id in positions:
            chain.enclose(instruction, positions[instruction.id] == 0, is_last)
        else:
            chain.instructions.append(instruction)
    del computation.instructions[:]
    computation.instructions.extend(chain.instructions)


def rewrite(
    serialized: bytes, report: Callable[[Skipped], None], spans_processes: bool
) -> bytes | None:
    """The module with its collectives replaced, or None if it has none that can be."""
    module = _hlo.Module.FromString(serialized)
    _order.restore_order(module, _is_collective)
    computations = {computation.id: computation for computation in module.computations}
    # Callees come before their callers, and each list of instructions is in a valid order.
    links: dict[int, list[Any]] = {}
    calls: dict[int, dict[int, _Call]] = {}
    names = []
    for computation in module.computations:
        shapes = {each.id: each.shape for each in computation.instructions}
        links[computation.id], calls[computation.id] = [], {}
        for instruction in computation.instructions:
            holds_any = any(links[callee] for callee in instruction.called_computation_ids)
            if holds_any or _is_collective(instruction):
                links[computation.id].append(instruction)
            if not _is_collective(instruction):
                continue
            try:
                calls[computation.id][instruction.id] = _plan(
                    module, instruction, shapes, computations
                )
                names.append(instruction.name)
            except _Unfit as unfit:
                report(Skipped(module.name, instruction.name, str(unfit)))
    if not names:
        return None
    _label(module, links, calls)
    program = _digest(
        sorted({call.arrangement for each in calls.values() for call in each.values()})
    )
    title = re.sub(r"[^\w.-]", "_", module.name.removeprefix("jit_"), flags=re.ASCII)[:40]
    # XLA counts each custom call as -1 operations.
    ballast = 1000 + 4 * sum(len(each.instructions) for each in module.computations)
    try:
        for number, computation in computations.items():
            _watch.add_watchers(computation, program)
            is_entry = number == module.entry_id
            if is_entry or calls[number] or len(links[number]) > 1:
                chain = _Chain(computation, program, title)
                if is_entry:
                    chain.begin(min(ballast, 1 << 14) if spans_processes else 0)
                _rebuild(computation, chain, links[number], calls[number])
    except _Unfit as unfit:
        for name in names:
            report(Skipped(module.name, name, str(unfit)))
        return None
    return bytes(module.SerializeToString())
