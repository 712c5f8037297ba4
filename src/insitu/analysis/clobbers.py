"""Which large operands an instruction destroys, by taking their memory for its own results."""

from __future__ import annotations

from insitu.analysis.loops import state_size
from insitu.analysis.registers import is_small, is_view
from insitu.hlo import Instruction
from insitu.hlo.ops import overwritten_operands


def large_operands(inst: Instruction) -> list[tuple[int, Instruction]]:
    """The arrays that an instruction reads. A view or a tuple element only names one."""
    if is_view(inst) or inst.opcode == "get-tuple-element":
        return []
    return [(n, operand) for n, operand in enumerate(inst.operands) if not is_small(operand.shape)]


def inherited_operands(inst: Instruction) -> dict[int, int]:
    """For each large result that lives in an operand's memory, the operand's number."""
    if inst.opcode == "loop":
        pairs = {n: n for n in range(state_size(inst))}
    else:
        pairs = {sum(at): number for at, (number, _) in overwritten_operands(inst).items()}
    return {result: n for result, n in pairs.items() if not is_small(inst.operands[n].shape)}


def clobbered_operands(inst: Instruction) -> list[int]:
    """The operands that nothing may read once the instruction has begun."""
    if is_small(inst.shape) and inst.opcode != "case":
        return []
    if inst.opcode == "case":
        return list(inst.attrs.get("consumed_operands", ()))
    return list(inherited_operands(inst).values())


def first_definition(inst: Instruction) -> Instruction:
    """The instruction that first fills the memory in which a large array lives."""
    while True:
        result = 0
        if inst.opcode == "get-tuple-element":
            inst, result = inst.operands[0], inst.attrs["index"]
        number = 0 if is_view(inst) else inherited_operands(inst).get(result)
        if number is None:
            return inst
        inst = inst.operands[number]
