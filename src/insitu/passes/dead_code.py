"""Removes work whose result nothing needs, unused loop state and branch results included."""

from __future__ import annotations

from insitu.analysis.loops import control_of, has_bodies, passed_operands, result_bodies, state_size
from insitu.hlo import Computation, Instruction, Module
from insitu.hlo.ops import has_effect
from insitu.hlo.shape import tuple_shape


def remove_dead_code(module: Module) -> None:
    liveness = _Liveness(module)
    for computation in module.computations:
        liveness.sweep(computation)


class _Liveness:
    """Marks instructions, and single results of loops and branches, from the roots down."""

    def __init__(self, module: Module) -> None:
        self.live: set[Instruction] = set()
        self.results: dict[Instruction, set[int]] = {}
        self.caller: dict[Instruction, Instruction] = {}  # of each parameter of a body
        self.pending = [module.entry.root]
        for computation in module.computations:
            for inst in computation.instructions:
                if has_effect(inst):
                    self.pending.append(inst)
                if has_bodies(inst):
                    self.results[inst] = set()
                    self.caller.update((p, inst) for body in inst.called for p in body.parameters)
                else:
                    self.pending += [callee.root for callee in inst.called]
        while self.pending:
            inst = self.pending.pop()
            if inst not in self.live:
                self.live.add(inst)
                self.visit(inst)

    def visit(self, inst: Instruction) -> None:
        if inst.opcode == "loop":
            self.pending.append(inst.attrs["condition"].root)
        elif inst.opcode == "case":
            self.pending.append(inst.operands[0])
        elif caller := self.caller.get(inst):
            number = inst.attrs["number"]
            self.pending.append(passed_operands(caller)[number])
            if caller.opcode == "loop" and number < state_size(caller):
                self.need_result(caller, number)
        else:
            self.pending += inst.operands
            if control_of(inst):
                self.need_result(inst.operands[0], inst.attrs["index"])

    def need_result(self, inst: Instruction, index: int) -> None:
        self.results[inst].add(index)
        self.pending += [body.root.operands[index] for body in result_bodies(inst)]
        if inst.opcode == "loop":
            self.pending.append(inst.operands[index])

    def sweep(self, computation: Computation) -> None:
        renumbered = {}
        for inst in computation.instructions:
            if has_bodies(inst) and inst in self.live:
                renumbered[inst] = self.shrink(inst)
            elif inst.opcode == "get-tuple-element" and inst in self.live:
                if numbers := renumbered.get(inst.operands[0]):
                    inst.attrs["index"] = numbers[inst.attrs["index"]]
        computation.instructions = [
            inst
            for inst in computation.instructions
            if inst in self.live or inst.opcode == "parameter" or inst is computation.root
        ]

    def shrink(self, inst: Instruction) -> dict[int, int]:
        """Drop a loop's or case's dead results and operands. Returns the results' new numbers."""
        kept = sorted(self.results[inst])
        inst.shape = tuple_shape(inst.shape.elements[n] for n in kept)
        for body in result_bodies(inst):
            body.root.operands = [body.root.operands[n] for n in kept]
            body.root.shape = inst.shape
        used = {p.attrs["number"] for c in inst.called for p in c.parameters if p in self.live}
        numbers = sorted(used.union(kept) if inst.opcode == "loop" else used)
        first = int(inst.opcode == "case")
        inst.operands = inst.operands[:first] + [inst.operands[first + n] for n in numbers]
        for callee in inst.called:
            _keep_parameters(callee, numbers)
        return {old: new for new, old in enumerate(kept)}


def _keep_parameters(computation: Computation, numbers: list[int]) -> None:
    computation.parameters = [computation.parameters[n] for n in numbers]
    for number, parameter in enumerate(computation.parameters):
        parameter.attrs["number"] = number
    rest = [inst for inst in computation.instructions if inst.opcode != "parameter"]
    computation.instructions = computation.parameters + rest
