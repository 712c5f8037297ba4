"""Operations among devices: their opcodes, and which devices take part.

A module runs on a grid of replicas by partitions. A *rank* is a place in that grid, row-major.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from insitu.errors import Error
from insitu.hlo.groups import MAX_DEVICES, Groups, parse_groups
from insitu.hlo.infer.checks import require
from insitu.hlo.ir import HloError, Instruction, Module
from insitu.hlo.meshes import device_count, meshes_of
from insitu.hlo.shape import U64, Shape, array_shape

REDUCING = ("all-reduce", "reduce-scatter")
PERMUTE, BROADCAST = "collective-permute", "collective-broadcast"
COLLECTIVES = (*REDUCING, "all-gather", "all-to-all", PERMUTE, BROADCAST)
RAGGED = "ragged-all-to-all"
DEVICE_NUMBERS = ("replica-id", "partition-id")
TRANSFERS = ("send", "recv")
POSTED = ("post-send", "post-recv", "await-send", "await-recv")  # what passes turn transfers into
TO_LOCAL, TO_GLOBAL = "xla.sdy.GlobalToLocalShape", "xla.sdy.LocalToGlobalShape"  # of a shard_map
REQUEST = array_shape(U64, (1,))
SEVERAL_DEVICES = "hand a function for several devices to insitu.jit, in a script on several ranks"

_STATED_PAIRS = re.compile(r'_xla_send_recv_source_target_pairs="?(\{[\d,{} ]*?\}\}|\{\})')


class Grid(NamedTuple):
    replicas: int
    partitions: int

    @property
    def size(self) -> int:
        return self.replicas * self.partitions


def without_start(inst: Instruction) -> str:
    return inst.opcode.removesuffix("-start")


def grid_of(module: Module) -> Grid:
    """As the header says. Where it does not, just large enough for the devices that are named."""
    counts = [module.attrs.get(name, "") for name in ("replica_count", "num_partitions")]
    if any(counts):
        if not all(
            count.isdecimal() and 0 < int(count) <= MAX_DEVICES for count in counts if count
        ):
            raise Error(f"replica_count and num_partitions must be from 1 to {MAX_DEVICES}")
        return Grid(*(int(count or 1) for count in counts))
    replicas = partitions = 1
    for inst in (inst for each in module.computations for inst in each.instructions):
        if inst.attrs.get("custom_call_target") == TO_GLOBAL:
            partitions = max([partitions, *map(device_count, meshes_of(module).values())])
        elif without_start(inst) in (*COLLECTIVES, RAGGED, *TRANSFERS):
            named = max(map(max, _stated(inst)), default=0) + 1
            if _numbers_replicas(inst):
                replicas = max(replicas, named)
            else:
                partitions = max(partitions, named)
    return Grid(replicas, partitions)


def _notes(inst: Instruction) -> str:
    return str(inst.attrs.get("frontend_attributes", ""))


def _stated(inst: Instruction) -> Groups:
    found = _STATED_PAIRS.search(_notes(inst))
    try:
        pairs = parse_groups(found[1]) if found else ()
    except ValueError as error:
        raise HloError(inst, f"bad pairs of devices: {error}") from None
    return tuple(inst.attrs.get("replica_groups", inst.attrs.get("source_target_pairs", pairs)))


def _spans_partitions(inst: Instruction) -> bool:
    """Whether each group is of replicas, with all their partitions."""
    has_flag = without_start(inst) in (*REDUCING, "all-gather")
    return has_flag and _has_channel(inst) and not inst.attrs.get("use_global_device_ids")


def _has_channel(inst: Instruction) -> bool:
    return bool(inst.attrs.get("channel_id"))


def _numbers_replicas(inst: Instruction) -> bool:
    return not _has_channel(inst) or _spans_partitions(inst)


def ranks_of(inst: Instruction, grid: Grid) -> Groups:
    """An instruction's groups, or its pairs of a source and a target, as ranks."""
    replicas, partitions = range(grid.replicas), range(grid.partitions)
    is_global = _has_channel(inst) and inst.attrs.get("use_global_device_ids")
    count = grid.size if is_global else grid[not _numbers_replicas(inst)]
    stated, in_pairs = _stated(inst), without_start(inst) in (PERMUTE, *TRANSFERS)
    if inst.opcode in TRANSFERS:
        is_stated = "source_target_pairs" in inst.attrs or _STATED_PAIRS.search(_notes(inst))
        require(inst, is_stated, "needs _xla_send_recv_source_target_pairs in frontend_attributes")
    stated = stated if stated or in_pairs else (tuple(range(count)),)
    require(inst, not in_pairs or all(len(pair) == 2 for pair in stated), "a pair has two devices")
    for named in zip(*stated, strict=True) if in_pairs else [[n for g in stated for n in g]]:
        require(inst, max(named) < count, f"names device {max(named)}, but there are {count}")
        require(inst, len(set(named)) == len(named), "names a device twice")
        if not in_pairs and without_start(inst) != BROADCAST:
            require(inst, len(named) == count, f"its groups must hold all {count} devices")
    if is_global:
        return stated
    width = grid.partitions
    if _spans_partitions(inst):
        return tuple(tuple(r * width + p for r in group for p in partitions) for group in stated)
    if _has_channel(inst):
        return tuple(tuple(r * width + p for p in group) for r in replicas for group in stated)
    return tuple(tuple(r * width + p for r in group) for p in partitions for group in stated)


def group_size(inst: Instruction, groups: Groups) -> int:
    """Of an operation that cuts or joins arrays. Checks that its shapes agree."""
    (size, *others), opcode = {len(group) for group in groups}, inst.opcode
    require(inst, not others, "its groups must be of one size")
    if opcode == RAGGED:
        slices = inst.operands[-1].shape.size
        require(inst, slices % size == 0, f"{slices} slices do not fit a group of {size}")
        return size
    if opcode == "all-to-all" and not inst.attrs.get("dimensions"):
        require(inst, len(inst.operands) == size, f"needs one operand for each of {size} devices")
        return size
    (axis,) = inst.attrs["dimensions"]
    for x, (_, result) in zip(inst.operands, inst.shape.leaves(), strict=True):
        given, made = x.shape.dims[axis], result.dims[axis]
        fits = {"all-gather": made == given * size, "reduce-scatter": given == made * size}
        message = f"{x.shape} and {result} do not fit a group of {size}"
        require(inst, fits.get(opcode, given % size == 0), message)
    return size


def finished(start: Instruction) -> Instruction:
    """The instruction that does at once what a `-start` begins."""
    is_direct = start.opcode == "all-reduce-start" and is_flat(start.shape)
    require(start, is_direct or len(start.shape.elements) > 1, "must give operands and results")
    shape, attrs = start.shape if is_direct else start.shape.elements[1], start.attrs.copy()
    opcode = without_start(start)
    if opcode == "async":
        opcode, attrs = "call", {"to_apply": attrs["calls"]}
    return Instruction(opcode, shape, list(start.operands), attrs, start.name, start.origin)


def is_flat(shape: Shape) -> bool:
    return not any(element.is_tuple for element in shape.elements)


def places_in(groups: Sequence[Sequence[int]], size: int, otherwise: int = 0) -> list[int]:
    """For each rank, its place in its group."""
    places = {rank: place for group in groups for place, rank in enumerate(group)}
    return [places.get(rank, otherwise) for rank in range(size)]
