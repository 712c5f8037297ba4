"""How running an instruction changes the memory in use, by which a schedule keeps it low."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from insitu.analysis.aliasing import Value
from insitu.analysis.clobbers import first_definition, inherited_operands, large_operands
from insitu.analysis.registers import is_small, is_view
from insitu.hlo import Computation, Instruction, Kind, kind_of


class Growth:
    """Parameters and results have their memory whatever the order, so they count for nothing."""

    def __init__(self, computation: Computation, value: Callable[[Instruction], Value]) -> None:
        self.computation, self.value = computation, value
        results = [x for _, x in large_operands(computation.root)]
        self.lasting = set(map(value, [*computation.parameters, *results]))
        self.made = {inst: _new_bytes(inst) for inst in computation.instructions}
        for result in results:
            maker = first_definition(result)
            self.made[maker] = max(0, self.made[maker] - result.shape.bytes)

    def net_bytes(self, inst: Instruction, dying: Iterable[Value]) -> int:
        """What it makes, less the values that it reads last."""
        taken = {self.value(inst.operands[n]) for n in inherited_operands(inst).values()}
        freed = (value for value in dying if value not in self.lasting and value not in taken)
        return self.made.get(inst, 0) - sum(value.shape.bytes for value in freed)

    def postponed(self) -> dict[Instruction, int]:
        """Each instruction's place in the order. What can free nothing waits for its first user."""
        instructions = self.computation.instructions
        place = {inst: n for n, inst in enumerate(instructions)}
        first_use: dict[Instruction, int] = {}
        for inst in reversed(instructions):
            if self.is_source(inst) or is_view(inst):
                place[inst] = first_use.get(inst, place[inst])
            for operand in inst.operands:
                first_use[operand] = min(first_use.get(operand, place[inst]), place[inst])
        return place

    def is_source(self, inst: Instruction) -> bool:
        """Whether it makes a large array without reading a temporary one."""
        reads = (self.value(x).definition.instruction for _, x in large_operands(inst))
        is_kernel = inst.opcode in ("fusion", "copy") and not is_small(inst.shape)
        return is_kernel and all(x.opcode in ("parameter", "constant") for x in reads)


def _new_bytes(inst: Instruction) -> int:
    if is_small(inst.shape) or is_view(inst) or kind_of(inst) is Kind.STRUCTURE:
        return 0
    inherited = inherited_operands(inst)
    leaves = enumerate(inst.shape.leaves())
    return sum(leaf.bytes for n, (_, leaf) in leaves if n not in inherited and not is_small(leaf))
