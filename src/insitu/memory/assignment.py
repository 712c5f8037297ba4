"""Gives every large array a buffer, in a module whose reads are ordered before its writes.

Values that replace one another in place form a *chain*, which has one buffer. A chain that a body
returns is made directly in the buffer where its caller expects it, if that is free in time.
Otherwise the body ends by rotating pointers, so no data moves here.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from insitu.analysis.aliasing import AliasAnalysis, Position, Value
from insitu.analysis.clobbers import inherited_operands
from insitu.analysis.loops import has_bodies, passed_operands
from insitu.analysis.registers import is_small
from insitu.hlo import Computation, Instruction, Module
from insitu.memory.buffers import Buffer, Rotation, Space

# Whether an instruction may write the result of the second number over the operand of the first.
Sharing = Callable[[Instruction, int, int], bool]


@dataclass
class Assignment:
    arguments: list[Buffer]
    results: list[Buffer]
    buffers: dict[Position, Buffer] = field(default_factory=dict)  # of large arrays
    rotations: dict[Computation, Rotation] = field(default_factory=dict)  # at the end of each


@dataclass(eq=False)
class _Chain:
    maker: Instruction
    size: int
    start: int
    end: int
    buffer: Buffer | None = None
    result: int = 0  # which of its maker's


def assign_buffers(module: Module, can_share: Sharing) -> Assignment:
    entry = module.entry
    results = [
        Buffer(x.shape.bytes, x.name, Space.RESULT, n) for n, x in enumerate(entry.root.operands)
    ]
    arguments = [
        Buffer(p.shape.bytes, p.name, Space.ARGUMENT, n) for n, p in enumerate(entry.parameters)
    ]
    for (output,), (number, _) in module.aliases.items():
        arguments[number] = results[output]
    assignment = Assignment(arguments, results)
    _Assigner(assignment, AliasAnalysis(module, only_large=True), can_share, entry).run(
        [*arguments], [*results]
    )
    return assignment


class _Assigner:
    def __init__(
        self,
        assignment: Assignment,
        aliases: AliasAnalysis,
        can_share: Sharing,
        computation: Computation,
    ) -> None:
        self.assignment, self.aliases, self.computation = assignment, aliases, computation
        self.can_share = can_share
        self.chains: dict[Value, _Chain] = {}
        self.first_tenant: dict[Buffer, _Chain] = {}

    def chain(self, inst: Instruction) -> _Chain:
        return self.chains[self.aliases.value_at(inst)]

    def run(self, arguments: list[Buffer | None], targets: list[Buffer | None]) -> None:
        computation = self.computation
        for parameter, buffer in zip(computation.parameters, arguments, strict=True):
            if buffer and not is_small(parameter.shape):
                chain = self.first_tenant.setdefault(buffer, _Chain(parameter, 0, -1, -1, buffer))
                self.chains[self.aliases.value_at(parameter)] = chain
        places = self.find_chains()
        returned = [
            (self.chain(result), target)
            for result, target in zip(computation.root.operands, targets, strict=False)
            if target and not is_small(result.shape)
        ]
        for chain, target in returned:
            self.try_to_place(chain, target)
        self.place_the_rest()
        moves = [
            (t, chain.buffer) for chain, t in returned if chain.buffer and chain.buffer is not t
        ]
        if moves:
            self.assignment.rotations[computation] = Rotation(tuple(moves))
            self.assignment.rotations[computation].join_pools()
        self.assignment.buffers.update((at, c.buffer) for at, c in places.items() if c.buffer)
        for inst in computation.instructions:
            if has_bodies(inst):
                self.descend(inst)

    def find_chains(self) -> dict[Position, _Chain]:
        places = {}
        for time, inst in enumerate(self.computation.instructions):
            for operand in inst.operands:
                if not operand.shape.is_tuple and not is_small(operand.shape):
                    self.chain(operand).end = time
                    if operand.opcode == "undefined":  # It holds nothing until it is used.
                        self.chain(operand).start = time
            if is_small(inst.shape) or inst.opcode == "tuple":
                continue
            inherited = inherited_operands(inst)
            for result, (at, shape) in enumerate(inst.shape.leaves()):
                if is_small(shape):
                    continue
                value = self.aliases.value_at(inst, at)
                if result in inherited:
                    self.chains[value] = self.chain(inst.operands[inherited[result]])
                elif value not in self.chains:
                    self.chains[value] = _Chain(
                        inst, shape.bytes, time, time, _constant(inst), result
                    )
                places[Position(inst, at)] = self.chains[value]
        return places

    def dies_into(self, old: _Chain, new: _Chain) -> bool:
        """Whether the new chain can start in the old one's memory."""
        if old.end != new.start or new.maker.opcode == "undefined":
            return old.end < new.start
        large = ((n, x) for n, x in enumerate(new.maker.operands) if not is_small(x.shape))
        return all(
            self.can_share(new.maker, n, new.result) for n, x in large if self.chain(x) is old
        )

    def try_to_place(self, chain: _Chain, buffer: Buffer) -> bool:
        tenant = self.first_tenant.get(buffer)
        if chain.buffer or (tenant and not self.dies_into(tenant, chain)):
            return False
        chain.buffer = buffer
        return True

    def place_the_rest(self) -> None:
        """Last first, so an operand that dies in a kernel can be made where the result goes."""
        for chain in sorted(dict.fromkeys(self.chains.values()), key=lambda c: -c.start):
            buffer = chain.buffer = chain.buffer or Buffer(chain.size, chain.maker.name)
            if has_bodies(chain.maker):
                continue
            for operand in chain.maker.operands:
                old = None if is_small(operand.shape) else self.chain(operand)
                if old and self.dies_into(old, chain) and self.try_to_place(old, buffer):
                    break

    def descend(self, inst: Instruction) -> None:
        buffers = self.assignment.buffers
        arguments = [buffers.get(Position(operand)) for operand in passed_operands(inst)]
        results = [buffers.get(Position(inst, at)) for at, _ in inst.shape.leaves()]
        for callee in inst.called:
            targets = [] if callee is inst.attrs.get("condition") else results
            _Assigner(self.assignment, self.aliases, self.can_share, callee).run(arguments, targets)


def _constant(inst: Instruction) -> Buffer | None:
    return constant_buffer(inst) if inst.opcode == "constant" else None


def constant_buffer(inst: Instruction) -> Buffer:
    return Buffer(inst.shape.bytes, inst.name, Space.CONSTANT, literal=inst.literal)
