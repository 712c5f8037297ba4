"""Traces a large array through a planned module: back to where it is made, and on to its uses."""

from __future__ import annotations

from collections.abc import Iterator

from insitu.analysis.clobbers import clobbered_operands
from insitu.analysis.loops import passed_operands, state_size
from insitu.analysis.registers import is_view
from insitu.hlo import Computation, Instruction, Module
from insitu.hlo.ops import overwritten_operands


def unviewed(array: Instruction) -> Instruction:
    while is_view(array):
        array = array.operands[0]
    return array


class History:
    def __init__(self, module: Module) -> None:
        self.module = module
        self.home: dict[Instruction, Computation] = {}
        self.caller: dict[Computation, Instruction] = {}
        for computation in module.computations:
            for inst in computation.instructions:
                self.home[inst] = computation
                self.caller.update(dict.fromkeys(inst.called, inst))

    def passed_as(self, array: Instruction) -> tuple[Instruction, Instruction] | None:
        """For a parameter of a body, the loop or case that calls it, and the operand given."""
        caller = self.caller.get(self.home[array]) if array.opcode == "parameter" else None
        if caller is None:
            return None
        return caller, unviewed(passed_operands(caller)[array.attrs["number"]])

    def is_state(self, array: Instruction) -> bool:
        caller, _ = self.passed_as(array) or (None, None)
        return bool(
            caller and caller.opcode == "loop" and array.attrs["number"] < state_size(caller)
        )

    def maker(self, array: Instruction) -> Instruction:
        """What first gave these contents: for loop state, what the loop starts from."""
        while True:
            if array.opcode == "copy" or is_view(array):
                array = array.operands[0]
            elif passed := self.passed_as(array):
                array = passed[1]
            else:
                return array

    def readers_after(self, inst: Instruction, array: Instruction) -> Iterator[Instruction]:
        instructions = self.home[inst].instructions
        return _readers(instructions[instructions.index(inst) + 1 :], array)

    def actual_reader(self, reader: Instruction, array: Instruction) -> Instruction:
        """The instruction inside a loop, a branch or a kernel that does the reading."""
        for parameter, callee in _as_parameters(reader, array):
            for inner in _readers(callee.instructions, parameter):
                if inner.opcode != "tuple":
                    return self.actual_reader(inner, parameter)
        return reader

    def actual_writer(self, writer: Instruction, array: Instruction) -> Instruction:
        """The instruction inside a loop, a branch or a kernel that first changes the array."""
        for parameter, callee in _as_parameters(writer, array):
            for inner in _readers(callee.instructions, parameter):
                numbers = [
                    *clobbered_operands(inner),
                    *(n for n, _ in overwritten_operands(inner).values()),
                ]
                if any(unviewed(inner.operands[n]) is parameter for n in numbers):
                    return self.actual_writer(inner, parameter)
        return writer


def _readers(instructions: list[Instruction], array: Instruction) -> Iterator[Instruction]:
    users = (inst for inst in instructions if array in map(unviewed, inst.operands))
    return (inst for inst in users if not is_view(inst))


def _as_parameters(inst: Instruction, array: Instruction) -> list[tuple[Instruction, Computation]]:
    if inst.opcode not in ("loop", "case", "fusion"):
        return []
    given = list(map(unviewed, passed_operands(inst)))
    return [
        (parameter, callee)
        for callee in inst.called
        for parameter, operand in zip(callee.parameters, given, strict=True)
        if operand is array
    ]
