"""Which values live in registers, and which instructions work there.

A *small* array has value semantics: it needs no buffer, and no one's write can disturb it. A run
of instructions that do little work, with the loops and branches around it, becomes one kernel in
SSA form, a *region*. A region touches large arrays only through small slices.
"""

from __future__ import annotations

from insitu.hlo import Instruction, Kind, Shape, kind_of
from insitu.hlo.indexing import scatter_operands

SMALL_ELEMENTS = 80
# LLVM's time grows faster than a function does, and threads can share out smaller ones.
MAX_REGION_SIZE = 1200
_TYPICAL_LANES = 8


def is_small(shape: Shape) -> bool:
    if shape.is_tuple:
        return all(map(is_small, shape.elements))
    return shape.size <= SMALL_ELEMENTS


def is_large(shape: Shape) -> bool:
    """Whether an array lives in memory, and 32 bits can index it."""
    return not shape.is_tuple and not is_small(shape) and shape.size < 2**31 - 1


def is_view(inst: Instruction) -> bool:
    """Whether the result is its operand's memory under other dimensions."""
    return inst.opcode == "reshape" and not is_small(inst.shape)


def written_parts(update: Instruction) -> list[Instruction]:
    """The new elements of a `dynamic-update-slice` or a `scatter`."""
    return scatter_operands(update)[2] if update.opcode == "scatter" else [update.operands[1]]


def vectors_in(shape: Shape) -> int:
    return -(-shape.size // _TYPICAL_LANES)


def code_size(inst: Instruction) -> int:
    """Roughly how many vector instructions it takes in a region."""
    kind = kind_of(inst)
    if kind is Kind.CONTROL:
        steps = [i for callee in inst.called for i in callee.instructions]
        loops = sum(i.opcode == "loop" for i in steps)  # LLVM studies each through those before it.
        return sum(map(code_size, steps)) + loops**2 // 2
    if kind in (Kind.STRUCTURE, Kind.MOVEMENT):
        return 0
    shapes = [x.shape for x in (inst, *inst.operands) if is_small(x.shape)]
    return max(map(vectors_in, shapes), default=1)


def runs_in_registers(inst: Instruction) -> bool:
    kind = kind_of(inst)
    if kind is Kind.STRUCTURE or is_view(inst) or "in_registers" in inst.attrs:
        return True
    if inst.opcode == "fusion":  # A small piece of a large array that is never stored whole.
        inside = map(kind_of, inst.called[0].instructions)
        return is_small(inst.shape) and {Kind.REDUCTION, Kind.UPDATE, Kind.WHOLE}.isdisjoint(inside)
    if kind is Kind.CONTROL:
        steps = (i for callee in inst.called for i in callee.instructions)
        return all(map(runs_in_registers, steps)) and code_size(inst) <= MAX_REGION_SIZE
    if kind is Kind.UPDATE:
        return all(is_small(operand.shape) for operand in inst.operands[len(inst.shape.leaves()) :])
    if kind is Kind.REDUCTION:
        small = is_small(inst.shape) and all(is_small(o.shape) for o in inst.operands)
        return small and inst.opcode in ("reduce", "dot")
    return kind is not Kind.WHOLE and is_small(inst.shape)
