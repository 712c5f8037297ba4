"""Follows an axis through an instruction, by the rule that says which elements it reads."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from insitu.hlo import OPS, Instruction, Kind, kind_of
from insitu.hlo.algebra import UNBOUNDED, Expr, Index, any_index, substituted, variable
from insitu.hlo.index_rules import Read
from insitu.hlo.shape import Dims


class Cut(NamedTuple):
    """A way to do an instruction in parts, each of which takes its own part of some operands."""

    axis: int | None  # of the result; None if it is folded away, so that each part adds to all
    operands: tuple[int | None, ...]  # the axis of each; None if every part takes all of it
    parts: int  # the most that there can be, all equal


def dims_of(inst: Instruction) -> Dims:
    """Of its result, or of the first if it has several."""
    return inst.shape.leaves()[0][1].dims


def axis_in_result(inst: Instruction, number: int, axis: int) -> int | None:
    """The axis of the result whose nth slice takes only the nth along this axis of an operand."""
    index, reads = _reads(inst) or ((), [])
    places = {read.at[axis] for read in reads if read.operand == number}
    size = inst.operands[number].shape.dims[axis]
    return next((n for n, x in enumerate(index) if places == {x} and x.count == size), None)


def cuts_of(inst: Instruction) -> list[Cut]:
    index, reads = _reads(inst) or ((), [])
    folded = dict.fromkeys(x for read in reads for x in read.over if x.variables)
    along = [*enumerate(index), *((None, x) for x in folded)]
    cuts = (_cut(inst, axis, x, reads) for axis, x in along if x.variables)
    return [cut for cut in cuts if cut]


def _cut(inst: Instruction, axis: int | None, x: Expr, reads: list[Read]) -> Cut | None:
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
    split = {x: part * length + variable("within", 0, length - 1)}
    for read in (read for read in reads if read.operand in sizes):
        moving, step = axes[read.operand], sizes[read.operand] // parts
        for n, at in enumerate(read.at):
            rest = substituted(at, split) - part * (step if n == moving else 0)
            if part in rest.variables or (n == moving and not 0 <= rest.low <= rest.high < step):
                return None
    return Cut(axis, tuple(map(axes.get, range(len(inst.operands)))), parts)


def _reads(inst: Instruction) -> tuple[Index, list[Read]] | None:
    """Any index of the result, and all that is read for it, indices too."""
    rule, leaves = OPS[inst.opcode].reads, inst.shape.leaves()
    if not leaves or not all(x.size for y in (inst, *inst.operands) for _, x in y.shape.leaves()):
        return None
    index = any_index(dims_of(inst))
    if inst.opcode in ("iota", "opt-barrier") or _is_part_of_a_rule(inst):
        return index, [Read(0, index)] * len(inst.operands)
    is_recast = inst.opcode == "bitcast-convert" and inst.shape.dims != inst.operands[0].shape.dims
    if rule is None or is_recast:
        return None
    # The rule of a fold or a scatter is for one array, and any others go with it.
    groups = [[n] for n in range(len(inst.operands))]
    if (count := len(leaves)) > 1 and kind_of(inst) is not Kind.WHOLE:
        first, last = list(range(count)), list(range(len(groups) - count, len(groups)))
        groups = [first, *groups[count:-count], last]
    one = replace(inst, shape=leaves[0][1], operands=[inst.operands[group[0]] for group in groups])
    reads = []

    def integers(array: Instruction, at: Index) -> Expr:
        if at:  # Only a gather's or a scatter's indices are not scalars.
            reads.append(Read(1, at))
        return variable(("element", array, at), *UNBOUNDED)

    reads += rule(one, index, integers)
    return index, [read._replace(operand=n) for read in reads for n in groups[read.operand]]


def _is_part_of_a_rule(inst: Instruction) -> bool:
    return inst.opcode == "get-tuple-element" and bool(OPS[inst.operands[0].opcode].reads)
