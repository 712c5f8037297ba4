"""Follows the module's values through the thunks."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from insitu.checker.contents import Contents, PlanError
from insitu.checker.facts import Place
from insitu.checker.overlap import reads_before_writing
from insitu.checker.races import check_order
from insitu.hlo import Computation, Instruction, Kind, Shape, kind_of
from insitu.hlo.ops import overwritten_operands
from insitu.memory.buffers import Buffer, Space
from insitu.runtime import thunks as t
from insitu.runtime.graph import execution_graph
from insitu.runtime.program import Program

Graph = Callable[[Sequence[t.Thunk]], list[list[int]]]
Step = Callable[[], None]
_NAMING = ("tuple", "get-tuple-element", "reshape")  # They give the same bytes another name.


class _Value(NamedTuple):
    instruction: Instruction
    part: int = 0

    @property
    def shape(self) -> Shape:
        return self.instruction.shape.leaves()[self.part][1]

    def __str__(self) -> str:
        part = f"[{self.part}]" if self.instruction.shape.is_tuple else ""
        return f"%{self.instruction.name}{part}"


def check_plan(program: Program, graph: Graph = execution_graph) -> None:
    """Raise `PlanError` if running the thunks, in any order the graph allows, could go wrong."""
    replay, entry = _Replay(program, graph), program.module.entry
    results = [
        Buffer(x.shape.bytes, f"result {n}", Space.RESULT, n)
        for n, x in enumerate(entry.root.operands)
    ]
    donated = {number: results[at[0]] for at, (number, _) in program.module.aliases.items()}
    for n, parameter in enumerate(entry.parameters):
        given = donated.get(n) or Buffer(parameter.shape.bytes, parameter.name, Space.ARGUMENT, n)
        replay.memory.add_name(replay.memory.home(given), _Value(parameter))
    with _blaming(f"a fault in insitu made a wrong plan for {program.module.name}"):
        replay.sequence(program.thunks)
        with _blaming("the end of the program"):
            for result, buffer in zip(entry.root.operands, results, strict=True):
                replay.read(buffer, result)


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except PlanError as error:
        raise PlanError(f"{name}: {error}") from None


def _name(thunk: t.Thunk) -> str:
    instructions = getattr(thunk, "instructions", None) or [getattr(thunk, "instruction", None)]
    names = [f"%{inst.name}" for inst in instructions[-1:] if inst]
    return " ".join([type(thunk).__name__, *names])


class _Replay:
    def __init__(self, program: Program, graph: Graph) -> None:
        self.memory, self.graph = Contents(program.arena.size), graph
        self.passed: dict[Instruction, _Value] = {}  # to each parameter that only names a value
        self.undefined: set[_Value] = set()
        self.lent: dict[t.Thunk, list[tuple[Buffer, str]]] = {}  # by collectives in flight

    def value(self, inst: Instruction) -> _Value:
        while inst.opcode == "reshape":
            inst = inst.operands[0]
        if inst.opcode == "get-tuple-element":
            return _Value(inst.operands[0], inst.attrs["index"])
        return self.passed.get(inst) or _Value(inst)

    def is_anything(self, value: _Value) -> bool:
        """Whether any bytes will do for the value."""
        is_undefined = value.instruction.opcode == "undefined" or value in self.undefined
        return is_undefined or not value.shape.bytes

    def read(self, buffer: Buffer, inst: Instruction) -> None:
        value = self.value(inst)
        if buffer.size < value.shape.bytes:
            raise PlanError(f"{value} does not fit in buffer {buffer.name}")
        if buffer.literal is not None and value.instruction.opcode == "constant":
            literal = value.instruction.literal
            if buffer.literal is not literal and buffer.literal.tobytes() != literal.tobytes():
                raise PlanError(f"needs {value}, but buffer {buffer.name} is another constant")
        elif not self.is_anything(value):
            self.memory.read(buffer, value)

    def write(self, buffer: Buffer, value: _Value) -> None:
        if buffer.size < value.shape.bytes:
            raise PlanError(f"{value} does not fit in buffer {buffer.name}")
        self.memory.write(buffer, [value])

    def sequence(self, thunks: Sequence[t.Thunk]) -> None:
        log, accesses = self.memory.accesses, []
        for thunk in thunks:
            first = len(log)
            with _blaming(_name(thunk)):
                self.thunk(thunk)
            accesses.append(log[first:])
        if len(thunks) > 1:
            check_order([_name(thunk) for thunk in thunks], accesses, self.graph(thunks))

    def thunk(self, thunk: t.Thunk) -> None:
        match thunk:
            case t.StartThunk():
                self.start(thunk.done)
            case t.OperationThunk():
                for buffer, mark in self.lent.pop(thunk, ()):
                    self.memory.read(buffer, mark)
                self.operation(thunk)
            case t.RegionThunk():
                _Region(self, thunk).run()
            case t.CopyThunk(instruction=inst, source=source, target=target):
                self.read(source, inst.operands[0])
                if self.memory.place(source).overlaps(self.memory.place(target)):
                    raise PlanError(f"copies buffer {source.name} over itself")
                self.write(target, _Value(inst))
            case t.FillThunk():
                self.write(thunk.target, _Value(thunk.instruction))
            case t.WhileThunk():
                self.while_thunk(thunk)
            case t.ConditionalThunk():
                self.read(thunk.selector, thunk.instruction.operands[0])
                self.case(thunk.instruction, [partial(self.sequence, b) for b in thunk.branches])
            case t.BindThunk():
                self.memory.bind(thunk.pool)
            case t.RotateThunk():
                self.memory.rotate(thunk.rotation)
            case t.SettleThunk():
                self.memory.settle(thunk.pool)
            case _:
                raise PlanError("the checker does not know this kind of thunk")

    def start(self, done: t.CollectiveThunk) -> None:
        """Until the done, what it writes holds no value, and nothing else may write there."""
        for buffer, operand in zip(done.operands, done.instruction.operands, strict=True):
            self.read(buffer, operand)
        written = enumerate([*done.results, *filter(None, [done.scratch])])
        self.lent[done] = [(buffer, f"{_name(done)} in flight [{n}]") for n, buffer in written]
        for buffer, mark in self.lent[done]:
            self.memory.write(buffer, [mark])

    def operation(self, thunk: t.OperationThunk) -> None:
        inst, place = thunk.instruction, self.memory.place
        for buffer, operand in zip(thunk.operands, inst.operands, strict=True):
            self.read(buffer, operand)
        inherited = {sum(at): number for at, (number, _) in overwritten_operands(inst).items()}
        written = [*thunk.results, *filter(None, [thunk.scratch])]
        for n, result in enumerate(written):
            if n in inherited:
                self.read(result, inst.operands[inherited[n]])
            if any(place(result).overlaps(place(other)) for other in written[:n]):
                raise PlanError(f"writes two things to buffer {result.name}")
            for number, buffer in enumerate(thunk.operands):
                if not place(result).overlaps(place(buffer)):
                    continue
                if self.is_anything(self.value(inst.operands[number])):
                    continue
                is_declared = inherited.get(n) == number and inst.opcode != "fusion"
                is_same = place(result) == place(buffer) and result is not thunk.scratch
                if not (is_same and (is_declared or reads_before_writing(inst, number, n))):
                    raise PlanError(f"overwrites %{inst.operands[number].name} while reading it")
        for n, result in enumerate(thunk.results):
            self.write(result, _Value(inst, n))
        if thunk.scratch:
            self.memory.write(thunk.scratch, [])

    def while_thunk(self, thunk: t.WhileThunk) -> None:
        def test() -> None:
            self.sequence(thunk.condition)
            self.read(thunk.predicate, thunk.instruction.attrs["condition"].root)

        self.loop(thunk.instruction, thunk.state, test, partial(self.sequence, thunk.body))

    def loop(
        self, inst: Instruction, state: Sequence[Buffer | None], test: Step, step: Step
    ) -> None:
        """One iteration stands for all, if it leaves in place everything that it began with."""
        memory, body = self.memory, inst.attrs["body"]
        stored = [(n, buffer) for n, buffer in enumerate(state) if buffer]
        for n, buffer in stored:
            self.read(buffer, inst.operands[n])
        given = [_Value(p) for p in body.parameters[: len(state)]]
        given += map(self.value, inst.operands[len(state) :])
        for callee in inst.called:
            self.passed.update(zip(callee.parameters, given, strict=True))
        mark, began, first = len(memory.facts.journal), next(memory.clock), len(memory.accesses)
        for n, buffer in stored:
            memory.rename(buffer, given[n])
        test()
        for n, buffer in stored:
            self.read(buffer, body.parameters[n])
        step()
        with _blaming("the next iteration"):
            for n, buffer in stored:
                self.read(buffer, body.root.operands[n])
            for access in memory.accesses[first:]:
                if not access.writes and access.since < began:
                    memory.expect(access.place, access.buffer, access.symbol)
        changes = memory.facts.undo(mark).items()
        memory.facts.join([{}, {at: x if x and x.time < began else None for at, x in changes}])
        for n, buffer in stored:
            memory.rename(buffer, _Value(inst, n))

    def case(self, inst: Instruction, branches: Sequence[Step]) -> None:
        """A result is wherever every branch leaves it."""
        memory, paths = self.memory, []
        mark = len(memory.facts.journal)
        given = [self.value(operand) for operand in inst.operands[1:]]
        found: list[list[set[Place]]] = [[] for _ in inst.shape.elements]
        for computation, run in zip(inst.called, branches, strict=True):
            self.passed.update(zip(computation.parameters, given, strict=True))
            run()
            for places, result in zip(
                found, map(self.value, computation.root.operands), strict=True
            ):
                places += [] if self.is_anything(result) else [memory.facts.holding(result)]
            paths.append(memory.facts.undo(mark))
        memory.facts.join(paths)
        for n, places in enumerate(found):
            if not places:
                self.undefined.add(_Value(inst, n))
            for place in set.intersection(*places) if places else ():
                memory.add_name(place, _Value(inst, n))


class _Region:
    """Instructions that run in order on registers, and touch arrays in memory as they go."""

    def __init__(self, replay: _Replay, thunk: t.RegionThunk) -> None:
        self.replay, self.thunk = replay, thunk
        self.in_registers: set[Instruction] = set()

    def run(self) -> None:
        self.execute(self.thunk.instructions)
        for inst, _ in self.thunk.outputs:
            self.fetch(inst)
        for inst, buffer in self.thunk.outputs:
            self.replay.write(buffer, self.replay.value(inst))

    def fetch(self, inst: Instruction) -> None:
        if buffer := self.thunk.arrays.get(inst) or self.thunk.inputs.get(inst):
            self.replay.read(buffer, inst)
        elif inst not in self.in_registers and inst.opcode != "constant" and inst.shape.bytes:
            raise PlanError(f"%{inst.name} is neither in a register nor in a buffer")

    def execute(self, instructions: Sequence[Instruction]) -> None:
        arrays = self.thunk.arrays
        for inst in instructions:
            only_passes = inst.opcode in _NAMING or inst.opcode in ("loop", "case")
            for operand in inst.operands:
                if not (only_passes and operand in arrays) and not operand.shape.is_tuple:
                    self.fetch(operand)
            self.in_registers.add(inst)
            if inst.opcode == "loop":
                state = [arrays.get(x) for x in inst.operands[: len(inst.shape.elements)]]
                test, step = (partial(self.call, inst.attrs[k]) for k in ("condition", "body"))
                self.replay.loop(inst, state, test, step)
            elif inst.opcode == "case":
                self.replay.case(inst, [partial(self.call, branch) for branch in inst.called])
            elif kind_of(inst) is Kind.UPDATE or inst.opcode == "fusion":
                for at, (number, _) in overwritten_operands(inst).items():
                    if buffer := arrays.get(inst.operands[number]):
                        self.replay.write(buffer, _Value(inst, sum(at)))

    def call(self, computation: Computation) -> None:
        self.execute(computation.instructions)
        if rotation := self.thunk.rotations.get(computation):
            self.replay.memory.rotate(rotation)
