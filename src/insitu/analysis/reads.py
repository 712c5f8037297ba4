"""Applies an instruction's index rule to any index, with symbols for the indices that it loads."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple, cast

from insitu.hlo import OPS, Computation, Instruction, Kind, Shape, kind_of
from insitu.hlo.algebra import Expr, Index, any_index, maximum, variable
from insitu.hlo.attributes import Attributes
from insitu.hlo.index_rules import Read
from insitu.hlo.shape import Dims


class Element(NamedTuple):
    """The name of a variable that stands for an element of an integer operand."""

    operand: int
    at: Index


def dims_of(inst: Instruction) -> Dims:
    """Of its result, or of the first if it has several."""
    return inst.shape.leaves()[0][1].dims


def reads_of(inst: Instruction) -> tuple[Read, ...] | None:
    """All that is read for `any_index` of the result, indices first. None if no rule says."""
    is_recast = inst.opcode == "bitcast-convert" and inst.shape.dims != inst.operands[0].shape.dims
    if OPS[inst.opcode].reads is None or is_recast:
        return None
    attrs = tuple(item for item in inst.attrs.items() if type(item[1]) is not Computation)
    return _reads(inst.opcode, inst.shape, tuple([x.shape for x in inst.operands]), attrs)


@lru_cache(maxsize=4096)
def _reads(
    opcode: str, shape: Shape, given: tuple[Shape, ...], attrs: tuple[tuple[str, Any], ...]
) -> tuple[Read, ...]:
    operands = [Instruction("parameter", x, [], {"number": n}, "") for n, x in enumerate(given)]
    inst = Instruction(opcode, shape, operands, cast(Attributes, dict(attrs)), opcode)
    # The rule of a fold or a scatter is for one array, and any others go with it.
    groups, leaves, rule = [[n] for n in range(len(given))], shape.leaves(), OPS[opcode].reads
    if (count := len(leaves)) > 1 and kind_of(inst) is not Kind.WHOLE:
        first, last = list(range(count)), list(range(len(groups) - count, len(groups)))
        groups = [first, *groups[count:-count], last]
    one = replace(inst, shape=leaves[0][1], operands=[operands[group[0]] for group in groups])
    reads = []

    def integers(x: Instruction, at: Index) -> Expr:
        if at:  # Only a gather's or a scatter's indices are not scalars.
            reads.append(Read(1, at))
        return variable(Element(x.attrs["number"], at), *x.shape.dtype.limits)

    assert rule
    reads += rule(one, any_index(one.shape.dims), integers)
    return tuple(read._replace(operand=n) for read in reads for n in groups[read.operand])


def as_slice(update: Instruction) -> Instruction:
    """The `dynamic-slice` that would read what a `dynamic-update-slice` writes."""
    target, new, *starts = update.operands
    return replace(update, opcode="dynamic-slice", shape=new.shape, operands=[target, *starts])


def clamp_in(atom: Expr) -> tuple[Any, int, int]:
    """Of a start that a rule has clamped: its variable's name, its greatest value and its sign."""
    (start,) = atom.variables
    return start.args[0], atom.count - 1, -1 if atom.build is maximum and atom.low < 0 else 1


def is_read_again(inst: Instruction, number: int) -> bool:
    """Whether the result as a whole reads more elements of an operand than that has."""
    read = next((x for x in reads_of(inst) or () if x.operand == number), Read(number, ()))
    is_part = kind_of(inst) is Kind.MOVEMENT and read.when.number != 1
    count = math.prod(dims_of(inst)) * math.prod(x.count for x in read.over)
    return not is_part and count > inst.operands[number].shape.size
