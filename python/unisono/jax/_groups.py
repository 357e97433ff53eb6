"""Reads which partitions form a collective's groups, from any of XLA's encodings."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


def _iota(reshape: Sequence[int], transpose: Sequence[int]) -> NDArray[np.int64]:
    order = tuple(transpose or range(len(reshape)))
    return np.arange(math.prod(reshape)).reshape(tuple(reshape)).transpose(order)


def _along_mesh_axes(groups: Any) -> NDArray[np.int64]:
    """Each group runs along the named mesh axes, the last fastest. An axis may be a sub-axis."""
    mesh = groups.mesh
    sizes = [axis.size for axis in mesh.axes]
    if mesh.device_ids:
        devices = np.array(mesh.device_ids)
    else:
        devices = _iota(mesh.iota.reshape or sizes, mesh.iota.transpose)

    # Each span is (axis, product of the sizes before this part, that product times its size).
    spans = [
        (ref.index, ref.part.before, ref.part.before * ref.part.size)
        if ref.HasField("part")
        else (ref.index, 1, sizes[ref.index])
        for ref in groups.axes
    ]
    factors = []
    for axis, size in enumerate(sizes):
        cuts = {1, size}.union(*(ends for named, *ends in spans if named == axis))
        factors += [(axis, low, high) for low, high in itertools.pairwise(sorted(cuts))]
    within = [
        index
        for named, start, end in spans
        for index, (axis, low, high) in enumerate(factors)
        if axis == named and start <= low and high <= end
    ]
    across = [index for index in range(len(factors)) if index not in within]
    lengths = [high // low for _, low, high in factors]
    arranged = devices.reshape(lengths).transpose(across + within)
    return arranged.reshape(-1, math.prod(lengths[index] for index in within))


def _connected(pairs: Any, partitions: int) -> list[list[int]]:
    """The sets of partitions that a permute's pairs connect. No set needs to wait for another."""
    leaders = list(range(partitions))

    def leader_of(partition: int) -> int:
        while leaders[partition] != partition:
            leaders[partition] = leaders[leaders[partition]]
            partition = leaders[partition]
        return partition

    for pair in pairs:
        leaders[leader_of(pair.source)] = leader_of(pair.target)
    groups: dict[int, list[int]] = {}
    for partition in range(partitions):
        groups.setdefault(leader_of(partition), []).append(partition)
    return list(groups.values())


def groups_of(instruction: Any, partitions: int) -> list[list[int]]:
    """The groups of a collective in a module with one replica, each in rank order.

    Raises ValueError or IndexError if they make no sense.
    """
    if instruction.opcode == "collective-permute":
        return _connected(instruction.source_target_pairs, partitions)
    groups: list[list[int]]
    if instruction.HasField("mesh_groups"):
        groups = _along_mesh_axes(instruction.mesh_groups).tolist()
    elif instruction.HasField("iota_groups"):
        iota = instruction.iota_groups
        groups = _iota(iota.reshape, iota.transpose).reshape(iota.count, iota.size).tolist()
    else:
        listed = instruction.listed_groups.groups or instruction.replica_groups
        groups = [list(group.ids) for group in listed]
    everyone = list(range(partitions))
    are_replicas = not (
        instruction.opcode.endswith("all-to-all") or instruction.use_global_device_ids
    )
    # To XLA, no groups mean one group of all. A group of replicas has all their partitions.
    if not groups or (are_replicas and groups == [[0]]):
        return [everyone]
    if are_replicas or sorted(itertools.chain(*groups)) != everyone:
        raise ValueError("they do not hold each partition once")
    return groups
