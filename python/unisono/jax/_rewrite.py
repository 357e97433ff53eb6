"""Turns the collectives of an HLO module into custom calls.

XLA's CPU runtime orders work by the buffers that it touches, and ignores control dependencies. So
two independent collectives could start in different orders on different devices. To prevent that,
each call takes a baton as its first operand and returns it as its last result, for the next call.
The baton is the partition's id, which the call needs anyway. A loop, a branch, or a collective that
stays with XLA joins that chain through a call before it and a call after it.
"""

import enum
import hashlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from unisono.jax import _hlo
from unisono.jax._groups import groups_of

TARGET = "unisono_collective"


class Skipped(NamedTuple):
    """A collective that XLA runs itself."""

    module: str
    instruction: str
    reason: str


class _Kind(enum.IntEnum):
    """Must match _native/jax/module.cc. PASS copies its operand; GATE only waits for operands."""

    ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL, PERMUTE, PASS, GATE = range(7)


_KINDS = {
    "all-reduce": _Kind.ALL_REDUCE,
    "all-gather": _Kind.ALL_GATHER,
    "reduce-scatter": _Kind.REDUCE_SCATTER,
    "all-to-all": _Kind.ALL_TO_ALL,
    "collective-permute": _Kind.PERMUTE,
}
_OTHER_COLLECTIVES = ("all-", "collective-", "ragged-all-")

# XLA's PrimitiveType for each unisono::DType, in the order of the DType enumerators.
_DTYPES = [1, 2, 6, 3, 7, 4, 8, 5, 9, 20, 19, 10, 16, 11, 12, 15, 18]
_INTEGERS, _COMPLEX = _DTYPES[:9], _DTYPES[-2:]
# The unisono::Op for each reducer.
_OPS = {"add": 0, "multiply": 1, "minimum": 2, "maximum": 3, "and": 5, "or": 6, "xor": 7}


class _Unfit(Exception):
    """Why a collective stays with XLA."""


class _Call(NamedTuple):
    kind: _Kind
    dtypes: Sequence[int] = ()
    op: int = 0
    devices: Sequence[int] = ()
    groups: Sequence[Sequence[int]] = ()
    pairs: Sequence[int] = ()

    def attributes(self) -> bytes:
        def array(bits: int, values: Sequence[int]) -> str:
            return f"array<i{bits}{': ' if values else ''}{', '.join(map(str, values))}>"

        arrangement = (
            f"devices = {array(64, self.devices)}, pairs = {array(64, self.pairs)}, "
            f"groups = {array(64, [member for group in self.groups for member in group])}, "
            f"starts = {array(64, [0, *itertools.accumulate(map(len, self.groups))])}"
        )
        key = int(hashlib.sha256(arrangement.encode()).hexdigest()[:15], 16)
        return (
            f"{{kind = {self.kind.value} : i32, op = {self.op} : i32, key = {key} : i64, "
            f"dtypes = {array(32, self.dtypes)}, {arrangement}}}"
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


def _check_layouts(instruction: Any, pairs: list[tuple[Any, Any]]) -> None:
    """Unisono sees flat arrays, so each rank's block must be contiguous in the layout."""
    for operand, result in pairs:
        orders = [
            [
                axis
                for axis in shape.layout.minor_to_major
                if operand.dimensions[axis] != 1 or result.dimensions[axis] != 1
            ]
            for shape in (operand, result)
        ]
        divided = [axis for axis in instruction.dimensions if axis in orders[0]]
        if orders[0] != orders[1] or (divided and orders[0][-1:] != divided):
            raise _Unfit("its blocks are not contiguous")


def _plan(
    module: Any, instruction: Any, shapes: dict[int, Any], computations: dict[int, Any]
) -> _Call:
    kind = _KINDS.get(instruction.opcode)
    if kind is None:
        raise _Unfit(f"Unisono has no {instruction.opcode}")
    if module.assignment.replica_count != 1 or instruction.channel_id <= 0:
        raise _Unfit("it joins replicas, not partitions")
    operands = [shapes[operand] for operand in instruction.operand_ids]
    results = _hlo.leaves(instruction.shape)
    types = {shape.element_type for shape in operands}
    if len(operands) != len(results) or not types.issubset(_DTYPES):
        raise _Unfit("Unisono lacks its element type")
    _check_layouts(instruction, list(zip(operands, results, strict=True)))

    devices = [partition.ids[0] for partition in module.assignment.partitions]
    groups = groups_of(instruction, len(devices))
    if sum(map(len, groups)) != len(devices):
        raise _Unfit("its groups leave out some partitions")
    reducers = instruction.called_computation_ids
    return _Call(
        kind,
        dtypes=[_DTYPES.index(shape.element_type) for shape in operands],
        op=_op_of(computations[reducers[0]], types) if reducers else 0,
        devices=devices,
        groups=groups,
        pairs=[
            end for pair in instruction.source_target_pairs for end in (pair.source, pair.target)
        ],
    )


class _Chain:
    """Rebuilds one computation. New instructions have ids that follow its own."""

    def __init__(self, computation: Any) -> None:
        self.instructions: list[Any] = []
        self.shapes = {each.id: each.shape for each in computation.instructions}
        self._next_id = max(self.shapes) + 1
        self._scalar = _hlo.Shape(element_type=_hlo.U32, layout={"tail_padding_alignment": 1})
        self._baton = self._add("partition-id", self._scalar, []).id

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
        typed_ffi = 4
        custom = self._add(
            "custom-call",
            _hlo.Shape(element_type=_hlo.TUPLE, tuple_shapes=shapes) if is_tuple else shapes[0],
            [self._baton, *operands],
            custom_call_target=TARGET,
            custom_call_api_version=typed_ffi,
            custom_call_has_side_effect=True,
            backend_config=call.attributes(),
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


def _rebuild(computation: Any, links: list[int], calls: dict[int, _Call]) -> None:
    chain = _Chain(computation)
    for instruction in computation.instructions:
        is_last = instruction.id == links[-1]
        if instruction.id in calls:
            chain.replace(instruction, calls[instruction.id], is_last)
        elif instruction.id in links:
            chain.enclose(instruction, instruction.id == links[0], is_last)
        else:
            chain.instructions.append(instruction)
    del computation.instructions[:]
    computation.instructions.extend(chain.instructions)


def rewrite(serialized: bytes, report: Callable[[Skipped], None]) -> bytes | None:
    """The module with its collectives replaced, or None if it has none that can be."""
    module = _hlo.Module.FromString(serialized)
    computations = {computation.id: computation for computation in module.computations}
    # Callees come before their callers, and each list of instructions is in a valid order.
    links: dict[int, list[int]] = {}
    calls: dict[int, dict[int, _Call]] = {}
    names = []
    for computation in module.computations:
        shapes = {each.id: each.shape for each in computation.instructions}
        links[computation.id], calls[computation.id] = [], {}
        for instruction in computation.instructions:
            holds_any = any(links[callee] for callee in instruction.called_computation_ids)
            if holds_any or _is_collective(instruction):
                links[computation.id].append(instruction.id)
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
    try:
        for number, computation in computations.items():
            if calls[number] or len(links[number]) > 1:
                _rebuild(computation, links[number], calls[number])
    except _Unfit as unfit:
        for name in names:
            report(Skipped(module.name, name, str(unfit)))
        return None
    return bytes(module.SerializeToString())
