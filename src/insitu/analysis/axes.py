"""Follows an axis through an instruction, by the rule that says which elements it reads."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from insitu.analysis.reads import dims_of, reads_of
from insitu.hlo import OPS, Instruction
from insitu.hlo.algebra import Expr, Index, any_index, substituted, variable
from insitu.hlo.index_rules import Read


class Split(NamedTuple):
    """A way to do an instruction in parts, each of which takes its own part of some operands."""

    axis: int | None  # of the result; None if it is folded away, so that each part adds to all
    operands: tuple[int | None, ...]  # the axis of each; None if every part takes all of it
    parts: int  # the most that there can be, all equal


def axis_in_result(inst: Instruction, number: int, axis: int) -> int | None:
    """The axis of the result whose nth slice takes only the nth along this axis of an operand."""
    index, reads = _reads(inst) or ((), [])
    places = {read.at[axis] for read in reads if read.operand == number}
    size = inst.operands[number].shape.dims[axis]
    return next((n for n, x in enumerate(index) if places == {x} and x.count == size), None)


def splits_of(inst: Instruction) -> list[Split]:
    index, reads = _reads(inst) or ((), [])
    folded = dict.fromkeys(x for read in reads for x in read.over if x.variables)
    along = [*enumerate(index), *((None, x) for x in folded)]
    splits = (_split(inst, axis, x, reads) for axis, x in along if x.variables)
    return [split for split in splits if split]


def _split(inst: Instruction, axis: int | None, x: Expr, reads: Sequence[Read]) -> Split | None:
    axes: dict[int, int | None] = {}
    for read in reads:
        moving = next((n for n, at in enumerate(read.at) if x in at.variables), None)
        if x in read.when.variables or axes.setdefault(read.operand, moving) != moving:
            return None
    sizes = {n: dims_of(inst.operands[n])[a] for n, a in axes.items() if a is not None}
    parts = math.gcd(x.count, *sizes.values())
    if parts == 1 or not (sizes or inst.opcode in ("broadcast", "iota")):
        return None
    part, length = variable("part", 0, parts - 1), x.count // parts
    numbered = {x: part * length + variable("within", 0, length - 1)}
    for read in (read for read in reads if read.operand in sizes):
        moving, step = axes[read.operand], sizes[read.operand] // parts
        for n, at in enumerate(read.at):
            rest = substituted(at, numbered) - part * (step if n == moving else 0)
            if part in rest.variables or (n == moving and not 0 <= rest.low <= rest.high < step):
                return None
    return Split(axis, tuple(map(axes.get, range(len(inst.operands)))), parts)


def _reads(inst: Instruction) -> tuple[Index, Sequence[Read]] | None:
    arrays = [x for y in (inst, *inst.operands) for _, x in y.shape.leaves()]
    if not inst.shape.leaves() or not all(x.size for x in arrays):
        return None
    index = any_index(dims_of(inst))
    if inst.opcode in ("iota", "opt-barrier") or _is_part_of_a_rule(inst):
        return index, [Read(0, index)] * len(inst.operands)
    return None if (reads := reads_of(inst)) is None else (index, reads)


def _is_part_of_a_rule(inst: Instruction) -> bool:
    return inst.opcode == "get-tuple-element" and bool(OPS[inst.operands[0].opcode].reads)
