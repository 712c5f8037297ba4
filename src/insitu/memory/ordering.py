"""Orders every read of a large array before the write that destroys it.

An instruction that works in place *clobbers* an operand. Each computation is list-scheduled, and a
writer waits for the operand's other readers, which become its control predecessors. If nothing
can run, the waits form a cycle, and one clobber in it is given up: that is where a copy is needed.

A computation may clobber only what it *owns*: the arrays that it makes, its loop's state, the
operands that its `case` consumed, and donated arguments.
"""

from __future__ import annotations

import enum
import heapq
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count, pairwise

from insitu.analysis.access import can_share_buffer
from insitu.analysis.aliasing import AliasAnalysis, Position, Value
from insitu.analysis.clobbers import clobbered_operands, first_definition, large_operands
from insitu.analysis.loops import state_size
from insitu.analysis.registers import is_small, runs_in_registers
from insitu.hlo import Computation, Instruction, Module
from insitu.hlo.ops import has_effect
from insitu.memory.growth import Growth


class Conflict(enum.Enum):
    READ_LATER = enum.auto()  # the old value is read after the write
    NOT_OWNED = enum.auto()  # it is a constant, an argument, or a value from further out
    USED_TWICE = enum.auto()  # one instruction needs it in two places


@dataclass(frozen=True)
class Cause:
    """Why a copy is needed."""

    conflict: Conflict
    made: Instruction
    writer: Instruction
    reader: Instruction | None = None


Causes = dict[Instruction, Cause]


def order_for_fusion(module: Module, causes: Causes) -> None:
    """Writes go as late as they can, which lets the most reads be fused into their consumers."""
    _Planner(module, causes, lambda inst: bool(clobbered_operands(inst)), False).run()


def order_for_running(module: Module, causes: Causes) -> None:
    """Small work goes as early as it can, which gathers it into few regions.

    Of the kernels, those that free memory go first, and then those that take none.
    """
    _Planner(module, causes, lambda inst: not runs_in_registers(inst), True).run()


class _Planner:
    def __init__(
        self,
        module: Module,
        causes: Causes,
        is_late: Callable[[Instruction], bool],
        saves_memory: bool,
    ) -> None:
        self.module, self.causes, self.is_late = module, causes, is_late
        self.saves_memory = saves_memory
        self.aliases = AliasAnalysis(module, only_large=True)
        self.added: dict[Instruction, Value] = {}

    def value(self, inst: Instruction) -> Value:
        return self.added.get(inst) or self.aliases.value_at(inst)

    def run(self) -> None:
        for computation in self.module.computations:
            for inst in computation.instructions:
                if inst.opcode == "case" and "consumed_operands" not in inst.attrs:
                    inst.attrs["consumed_operands"] = self.wanted_by_branches(inst)
        entry = self.module.entry
        donated = {at[0]: entry.parameters[n] for at, (n, _) in self.module.aliases.items()}
        self.visit(entry, list(donated.values()), donated)

    def wanted_by_branches(self, case: Instruction) -> tuple[int, ...]:
        wanted: set[Value] = set()
        for branch in case.called:
            clobbered = [i.operands[n] for i in branch.instructions for n in clobbered_operands(i)]
            wanted.update(map(self.value, [*clobbered, *branch.root.operands]))
        return tuple(n for n, operand in large_operands(case) if self.value(operand) in wanted)

    def visit(
        self, computation: Computation, owned: list[Instruction], replaced: dict[int, Instruction]
    ) -> None:
        """`replaced` gives, for a result, the parameter whose memory it should end up in."""
        _Scheduler(self, computation, owned, replaced).run()
        for inst in computation.instructions:
            if inst.opcode == "loop":
                state = inst.attrs["body"].parameters[: state_size(inst)]
                self.visit(inst.attrs["condition"], [], {})
                self.visit(inst.attrs["body"], state, dict(enumerate(state)))
            elif inst.opcode == "case":
                self.visit_case(inst)

    def visit_case(self, case: Instruction) -> None:
        consumed = clobbered_operands(case)
        paired = case.attrs.get("output_to_operand_aliasing", ())
        results: dict[int, int] = {}
        for branch in case.called:
            given = [case.operands[0], *branch.parameters]
            replaced = {at[0]: given[n] for at, (n, _) in paired}
            self.visit(branch, [given[n] for n in consumed], replaced)
            for result, operand in large_operands(branch.root):
                n = first_definition(operand).attrs.get("number", -1) + 1
                if n in consumed and n not in results.values():
                    results.setdefault(result, n)
        case.attrs["output_to_operand_aliasing"] = tuple(
            ((result,), (n, ())) for result, n in sorted(results.items())
        )


@dataclass(frozen=True)
class _Clobber:
    writer: Instruction
    value: Value
    operand: int | None  # None for a mere wish to reuse the memory


class _Scheduler:
    def __init__(
        self,
        planner: _Planner,
        computation: Computation,
        owned: list[Instruction],
        replaced: dict[int, Instruction],
    ) -> None:
        self.planner, self.computation, self.value = planner, computation, planner.value
        self.borrowed = set(map(self.value, computation.parameters)) - set(map(self.value, owned))
        self.readers: dict[Value, dict[Instruction, None]] = {}
        self.clobbers: dict[Instruction, list[_Clobber]] = {}
        self.clobbers_on: dict[Value, list[_Clobber]] = {}
        self.find_clobbers()
        self.wish_to_replace(replaced)
        instructions = computation.instructions
        self.late = set(filter(planner.is_late, instructions))
        self.growth = (
            Growth(computation, self.value) if planner.saves_memory and self.late else None
        )
        places = self.growth.postponed() if self.growth else {}
        self.place = {inst: (places.get(inst, n), n) for n, inst in enumerate(instructions)}
        self.needs: dict[Instruction, dict[Instruction, None]] = {}
        self.order: dict[Instruction, None] = {}
        self.ready: list[tuple[int, tuple[int, int], int, Instruction]] = []
        self.blocked: dict[Instruction, None] = {}
        self.have_read: dict[Value, list[Instruction]] = {}
        self.ticks = count()

    def find_clobbers(self) -> None:
        """Also settles the conflicts that no order can."""
        # A condition's root only reads. Any other is a tuple, which needs its operands to itself.
        root = self.computation.root if self.computation.root.opcode == "tuple" else None
        kept = {self.value(operand) for _, operand in large_operands(root)} if root else set()
        uses = self.computation.users()
        instructions = []
        for inst in self.computation.instructions:
            large = dict(large_operands(inst))
            numbers = list(large) if inst is root or not large else clobbered_operands(inst)
            values = {n: self.value(operand) for n, operand in large.items()}
            times_used = Counter(values.values())
            for n in reversed(numbers):
                value, made = values[n], values[n].definition.instruction
                conflict, reader = None, None
                if value in self.borrowed or made.opcode == "constant":
                    conflict = Conflict.NOT_OWNED
                elif times_used[value] > 1:
                    conflict = Conflict.USED_TWICE
                elif inst is not root and value in kept:
                    conflict, reader = Conflict.READ_LATER, root
                elif _is_generated(large[n]) and len(uses[large[n]]) > 1:
                    conflict = Conflict.USED_TWICE
                if conflict:
                    instructions += self.give_up(_Clobber(inst, value, n), conflict, reader)
                    times_used[value] -= self.value(inst.operands[n]) is not value
                elif inst is not root:
                    self.clobber(_Clobber(inst, value, n))
            instructions.append(inst)
        self.computation.instructions = instructions
        for inst in instructions:
            for _, operand in large_operands(inst):
                self.readers.setdefault(self.value(operand), {})[inst] = None

    def wish_to_replace(self, replaced: dict[int, Instruction]) -> None:
        """A new state made after the old one's last read needs no second buffer."""
        for result, parameter in replaced.items():
            if is_small(parameter.shape):
                continue
            maker = first_definition(self.computation.root.operands[result])
            old = self.value(parameter)
            if maker.opcode == "fusion" and old not in self.clobbers_on:
                reads = [n for n, x in large_operands(maker) if self.value(x) is old]
                if all(can_share_buffer(maker, n) for n in reads):
                    self.clobber(_Clobber(maker, old, None))

    def clobber(self, clobber: _Clobber) -> None:
        self.clobbers.setdefault(clobber.writer, []).append(clobber)
        self.clobbers_on.setdefault(clobber.value, []).append(clobber)

    def give_up(
        self, clobber: _Clobber, conflict: Conflict, reader: Instruction | None
    ) -> list[Instruction]:
        """Let the writer leave the value alone. Returns the instructions that this takes."""
        inst, n = clobber.writer, clobber.operand
        if n is None:
            return []
        if inst.opcode == "case":  # Only the branches that want the array need copy it.
            inst.attrs["consumed_operands"] = tuple(m for m in clobbered_operands(inst) if m != n)
            inst.attrs.pop("output_to_operand_aliasing", None)
            return []
        old = inst.operands[n]
        if _is_generated(old):
            new = Instruction(
                old.opcode, old.shape, [*old.operands], {**old.attrs}, old.name, old.origin
            )
        else:
            new = Instruction("copy", old.shape, [old], {}, f"copy.{old.name}", inst.origin)
            made = clobber.value.definition.instruction
            self.planner.causes[new] = Cause(conflict, made, inst, reader)
        self.planner.added[new] = Value(Position(new), new.shape)
        inst.operands[n] = new
        return [new]

    def find_needs(self) -> None:
        instructions, root = self.computation.instructions, self.computation.root
        self.needs = {inst: dict.fromkeys(inst.operands) for inst in instructions}
        for earlier, later in pairwise(filter(has_effect, instructions)):
            self.needs[later][earlier] = None
        if root.opcode == "tuple":
            self.needs[root] = {inst: None for inst in instructions if inst is not root}

    def run(self) -> None:
        if not self.clobbers and not self.late:
            return
        self.find_needs()
        followers: dict[Instruction, list[Instruction]] = {inst: [] for inst in self.needs}
        for inst, needs in self.needs.items():
            for needed in needs:
                followers[needed].append(inst)
            if not needs:
                self.offer(inst)
        while self.ready or self.blocked:
            if not self.ready:
                self.break_cycle()
                continue
            inst = heapq.heappop(self.ready)[-1]
            if inst in self.order:  # It was offered again, on better terms.
                continue
            self.emit(inst)
            for follower in followers[inst]:
                del self.needs[follower][inst]
                if not self.needs[follower]:
                    self.offer(follower)
        self.computation.instructions = list(self.order)

    def wait_of(self, inst: Instruction) -> tuple[_Clobber, Instruction] | None:
        """A clobber that holds the instruction back, and a reader that it waits for."""
        for clobber in self.clobbers.get(inst, ()):
            for reader in self.readers.get(clobber.value, ()):
                if reader is not inst:
                    return clobber, reader
        return None

    def offer(self, inst: Instruction) -> None:
        if self.wait_of(inst):
            self.blocked[inst] = None
        else:
            self.blocked.pop(inst, None)
            heapq.heappush(
                self.ready, (self.urgency(inst), self.place[inst], next(self.ticks), inst)
            )

    def urgency(self, inst: Instruction) -> int:
        """The lowest goes first."""
        if inst not in self.late:
            return 0
        if not self.growth or self.growth.is_source(inst):
            return 3
        values = {self.value(operand) for _, operand in large_operands(inst)}
        dying = (value for value in values if len(self.readers.get(value, ())) == 1)
        net = self.growth.net_bytes(inst, dying)
        return 1 if net < 0 else 2 if net == 0 else 3

    def emit(self, inst: Instruction) -> None:
        self.order[inst] = None
        clobbered = (clobber.value for clobber in self.clobbers.get(inst, ()))
        earlier = {reader: None for value in clobbered for reader in self.have_read.get(value, ())}
        inst.control_predecessors = tuple(earlier)
        for _, operand in large_operands(inst):
            self.have_read.setdefault(self.value(operand), []).append(inst)
            self.stop_reading(inst, self.value(operand))

    def stop_reading(self, inst: Instruction, value: Value) -> None:
        readers = self.readers.get(value, {})
        readers.pop(inst, None)
        if self.growth and len(readers) == 1 and not self.needs[last := next(iter(readers))]:
            self.offer(last)
        for clobber in self.clobbers_on.get(value, ()):
            if clobber.writer in self.blocked:
                self.offer(clobber.writer)

    def break_cycle(self) -> None:
        waits: dict[Instruction, tuple[_Clobber, Instruction]] = {}
        inst = next(iter(self.blocked))
        while inst not in waits:
            wait = self.wait_of(inst)
            assert wait
            waits[inst] = wait
            inst = wait[1]
            while self.needs[inst]:
                inst = next(iter(self.needs[inst]))
        cycle = list(waits.values())[list(waits).index(inst) :]
        clobber, reader = min(cycle, key=lambda wait: _price(wait[0]))
        self.clobbers[clobber.writer].remove(clobber)
        self.clobbers_on[clobber.value].remove(clobber)
        for added in self.give_up(clobber, Conflict.READ_LATER, reader):
            self.emit(added)
            self.stop_reading(clobber.writer, clobber.value)
        if clobber.writer in self.blocked:
            self.offer(clobber.writer)


def _is_generated(inst: Instruction) -> bool:
    """Whether making the array again is cheaper than copying it."""
    made_from_little = all(is_small(operand.shape) for operand in inst.operands)
    return inst.opcode in ("broadcast", "iota", "undefined") and made_from_little


def _price(clobber: _Clobber) -> int:
    return 0 if clobber.operand is None else clobber.value.shape.bytes
