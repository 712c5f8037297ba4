"""Turns a scheduled module into thunks.

Runs of instructions that work in registers become regions. A small array gets a buffer, its
*slot*, only if it has to pass from one thunk to another.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from insitu.analysis.aliasing import Position
from insitu.analysis.loops import has_bodies, trip_count
from insitu.analysis.registers import (
    MAX_REGION_SIZE,
    code_size,
    is_small,
    is_view,
    runs_in_registers,
)
from insitu.hlo import Computation, Instruction, Kind, Module, kind_of
from insitu.hlo.collectives import COLLECTIVES
from insitu.hlo.ops import has_effect, overwritten_operands
from insitu.hlo.shape import Array
from insitu.memory.assignment import Assignment, constant_buffer
from insitu.memory.buffers import Buffer, Space
from insitu.runtime import thunks as t

ScratchSize = Callable[[Instruction], int]

# LLVM's time grows with the square of the number of these in a function, or faster.
_LEAST_SIZES = {"loop": MAX_REGION_SIZE // 8, "dynamic-slice": 6, "dynamic-update-slice": 6}


def lower(module: Module, assignment: Assignment, scratch_size: ScratchSize) -> list[t.Thunk]:
    sequence = _Sequence(assignment, scratch_size)
    return _bind_pools(sequence.lower(module.entry, assignment.arguments, assignment.results))


def _bind_pools(thunks: list[t.Thunk]) -> list[t.Thunk]:
    bound: list[t.Thunk] = []
    pools = {}
    for thunk in thunks:
        for use in thunk.buffer_uses():
            if use.buffer.pool and use.buffer.pool not in pools:
                pools[use.buffer.pool] = any(
                    m.space is Space.RESULT for m in use.buffer.pool.buffers
                )
                bound.append(t.BindThunk(use.buffer.pool))
        bound.append(thunk)
    return bound + [t.SettleThunk(pool) for pool, has_results in pools.items() if has_results]


class _Sequence:
    """The thunks of one computation."""

    def __init__(self, assignment: Assignment, scratch_size: ScratchSize) -> None:
        self.assignment, self.scratch_size = assignment, scratch_size
        self.thunks: list[t.Thunk] = []
        self.region_size = 0
        self.slots: dict[Position, Buffer] = {}
        self.made_in: dict[Instruction, t.RegionThunk] = {}

    def lower(
        self, computation: Computation, arguments: Sequence[Buffer], targets: Sequence[Buffer]
    ) -> list[t.Thunk]:
        self.slots.update(zip(map(Position, computation.parameters), arguments, strict=True))
        root = computation.root
        for inst in computation.instructions:
            if inst.opcode == "get-tuple-element" and inst.operands[0] not in self.made_in:
                whole = Position(inst.operands[0], (inst.attrs["index"],))
                self.slots[Position(inst)] = self.result(whole)
            elif inst.opcode in ("parameter", "constant", "tuple") or _only_names_memory(inst):
                continue
            elif runs_in_registers(inst):
                self.add_to_region(inst)
            else:
                self.thunks.append(self.thunk_for(inst))
        self.store(root.operands if root.opcode == "tuple" else [root], targets)
        if rotation := self.assignment.rotations.get(computation):
            self.thunks.append(t.RotateThunk(rotation))
        return self.thunks

    def region(self, size: int = 0) -> t.RegionThunk:
        """The one that takes code of this size next."""
        last, self.region_size = self.thunks[-1] if self.thunks else None, self.region_size + size
        if not isinstance(last, t.RegionThunk) or (size and self.region_size > MAX_REGION_SIZE):
            last, self.region_size = t.RegionThunk(), size
            self.thunks.append(last)
        return last

    def add_to_region(self, inst: Instruction) -> None:
        if inst.opcode == "get-tuple-element":
            region = self.made_in[inst.operands[0]]
        else:
            region = self.region(max(code_size(inst), _LEAST_SIZES.get(inst.opcode, 0)))
            for operand in inst.operands:
                self.make_available(region, operand)
        region.instructions.append(inst)
        self.made_in[inst] = region
        self.note_arrays(region, inst)

    def make_available(self, region: t.RegionThunk, inst: Instruction) -> None:
        if is_small(inst.shape) and inst.opcode != "constant":
            if self.made_in.get(inst) is not region:
                region.inputs[inst] = self.buffer(inst)

    def note_arrays(self, region: t.RegionThunk, inst: Instruction) -> None:
        buffers = self.assignment.buffers
        for operand in inst.operands:
            if buffer := buffers.get(Position(operand)):
                region.arrays[operand] = buffer
        if kind_of(inst) is Kind.UPDATE and not is_small(inst.shape):
            region.updated += [buffers[Position(inst, at)] for at, _ in inst.shape.leaves()]
        for callee in inst.called if has_bodies(inst) else ():
            if rotation := self.assignment.rotations.get(callee):
                region.rotations[callee] = rotation
            for inner in callee.instructions:
                self.note_arrays(region, inner)

    def store(self, values: Sequence[Instruction], targets: Sequence[Buffer]) -> None:
        """Put the small values in their targets, all at once."""
        for value, target in zip(values, targets, strict=True):
            if (
                is_small(value.shape)
                and target.size
                and self.slots.get(Position(value)) is not target
            ):
                self.make_available(self.region(), value)
                self.region().outputs.append((value, target))

    def buffer(self, inst: Instruction) -> Buffer:
        """Where another thunk can read an array that has been made."""
        position = Position(inst)
        if position not in self.slots and is_small(inst.shape):
            if inst.opcode == "constant":
                self.slots[position] = constant_buffer(inst)
            else:
                self.made_in[inst].outputs.append((inst, self.result(position)))
        return self.result(position)

    def result(self, position: Position) -> Buffer:
        if buffer := self.assignment.buffers.get(position) or self.slots.get(position):
            return buffer
        inst = position.instruction
        shape = inst.shape.elements[position.at[0]] if position.at else inst.shape
        return self.slots.setdefault(position, Buffer(shape.bytes, inst.name))

    def inner(
        self, computation: Computation, arguments: list[Buffer], targets: list[Buffer]
    ) -> list[t.Thunk]:
        return _Sequence(self.assignment, self.scratch_size).lower(computation, arguments, targets)

    def thunk_for(self, inst: Instruction) -> t.Thunk:
        results = [self.result(Position(inst, at)) for at, _ in inst.shape.leaves()]
        if inst.opcode == "loop":
            return self.while_thunk(inst, results)
        operands = [self.buffer(operand) for operand in inst.operands]
        if inst.opcode == "case":
            branches = [self.inner(branch, operands[1:], results) for branch in inst.called]
            return t.ConditionalThunk(inst, operands[0], branches)
        if inst.opcode == "copy":
            return t.CopyThunk(inst, operands[0], results[0])
        if (element := _fill_element(inst)) is not None:
            return t.FillThunk(inst, element, results[0])
        for at, (number, _) in overwritten_operands(inst).items():
            self.store([inst.operands[number]], [results[sum(at)]])
        size = self.scratch_size(inst)
        scratch = Buffer(size, f"{inst.name}.scratch") if size else None
        if inst.opcode in COLLECTIVES:
            return t.CollectiveThunk(inst, operands, results, scratch)
        if inst.opcode != "fusion" or inst.attrs["kind"] == "kCustom":
            return t.RoutineThunk(inst, operands, results, scratch)
        kind = t.DotThunk if inst.attrs["kind"] == "kOutput" else t.KernelThunk
        return kind(inst, operands, results, scratch)

    def while_thunk(self, inst: Instruction, state: list[Buffer]) -> t.WhileThunk:
        arguments = state + [self.buffer(operand) for operand in inst.operands[len(state) :]]
        self.store(inst.operands[: len(state)], state)
        predicate, test = Buffer(1, f"{inst.name}.predicate"), inst.attrs["condition"]
        condition = self.inner(test, arguments, [predicate])
        body = self.inner(inst.attrs["body"], arguments, state)
        trips = None if any(map(has_effect, test.instructions)) else trip_count(inst)
        return t.WhileThunk(inst, condition, predicate, body, state, trips)


def _only_names_memory(inst: Instruction) -> bool:
    is_name = is_view(inst) or inst.opcode in ("undefined", "get-tuple-element")
    return is_name and not is_small(inst.shape)


def _fill_element(inst: Instruction) -> Array | None:
    body = inst.called[0].instructions if inst.opcode == "fusion" else []
    return body[0].literal if [i.opcode for i in body] == ["constant", "broadcast"] else None
