"""Stacks less between two scans, by letting the second compute what is cheap to compute again.

A gradient's forward loop keeps a row from each step for each factor of the backward loop. Many of
those follow from one another, from the inputs or from the step's number, and for
`x.at[indices].set(u)` one is a mask the size of x. What to keep is a minimum cut of the body, in
which keeping a value costs its bytes and computing it again costs its work.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from insitu.analysis.combiners import is_rounded
from insitu.analysis.cost import SPILL_CYCLES
from insitu.analysis.loops import has_bodies, state_size, step_of
from insitu.analysis.min_cut import sink_side
from insitu.analysis.registers import is_small
from insitu.analysis.stacks import Output, stacked_outputs
from insitu.analysis.updates import elements_written, is_update
from insitu.hlo import OPS, Computation, Instruction, Kind, kind_of
from insitu.passes.control import add_state, parameters_for, pass_in, withhold
from insitu.passes.editor import Editor

MIN_BYTES = 16 * 1024  # of all the stacks together, for this to be worth the time
MIN_SAVING = 1 / 32
MAX_DEPTH = 12
MAX_CANDIDATES = 800
STACK_OVERHEAD = 4  # bytes a step, so that of equal choices the one with fewer stacks wins


def stack_less(b: Editor) -> None:
    for loop in b.live(["loop"]):
        results = {x.attrs["index"]: x for x in b.users[loop]}
        if sum(x.shape.bytes for x in results.values()) < MIN_BYTES:
            continue
        outputs = [o for o in stacked_outputs(loop) if o.index in results and stacks_rows(o)]
        outputs = [o for o in outputs if o.rises == outputs[0].rises]
        stacks = {results[o.index]: o.update.operands[1] for o in outputs}
        passed = {x: row for x, row in stacks.items() if all(reads_rows(u, x) for u in b.users[x])}
        readers = {user: None for x in passed for user in b.users[x]}
        if len(readers) == 1 and sum(x.shape.bytes for x in passed) >= MIN_BYTES:
            _Restacker(b, loop, next(iter(readers)), outputs[0], stacks, passed).run()


def stacks_rows(output: Output) -> bool:
    return output.axis == 0 and output.update.operands[1].shape.dims[0] == 1


def reads_rows(user: Instruction, stack: Instruction) -> bool:
    if user.opcode != "loop" or parameters_for(user, stack)[0] < state_size(user):
        return False
    numbers, dims = parameters_for(user, stack), (1, *stack.shape.dims[1:])
    return all(
        inst.opcode == "dynamic-slice" and inst.shape.dims == dims and callee is user.attrs["body"]
        for callee in user.called
        for inst in callee.instructions
        if any(callee.parameters[n] in inst.operands for n in numbers)
    )


def _work(inst: Instruction) -> float:
    """Of computing it again, in the bytes that could be kept for as much."""
    kind, opcode = kind_of(inst), inst.opcode
    if opcode in ("constant", "broadcast", "reshape", "iota"):
        return 0
    if inst.shape.is_tuple or not inst.operands:
        return math.inf
    if is_update(inst):
        return elements_written(inst) * inst.shape.dtype.bytes
    if opcode == "reduce" and is_small(inst.operands[0].shape) and not is_rounded(inst):
        return 2 * inst.operands[0].shape.bytes / SPILL_CYCLES
    if kind in (Kind.ELEMENTWISE, Kind.MOVEMENT) or opcode == "dynamic-slice":
        return inst.shape.bytes * OPS[opcode].cycles / SPILL_CYCLES
    return math.inf


@dataclass
class _Restacker:
    b: Editor
    writer: Instruction
    reader: Instruction
    like: Output  # any of the writer's outputs
    stacks: dict[Instruction, Instruction]  # the row of each of those, by the loop's result
    passed: dict[Instruction, Instruction]  # the ones that only the reader uses

    @property
    def body(self) -> Computation:
        body: Computation = self.writer.attrs["body"]
        return body

    def run(self) -> None:
        candidates = self.candidates()
        beyond = sink_side(self.edges(candidates), "source", "sink")
        computed = [x for x in self.body.instructions if x in candidates and (x, 0) in beyond]
        kept = [x for x in candidates if (x, 1) in beyond and (x, 0) not in beyond]
        before = sum(row.shape.bytes for row in self.passed.values())
        if sum(map(self.price, kept)) <= before * (1 - MIN_SAVING):
            self.rewrite(kept, computed)

    def candidates(self) -> dict[Instruction, float]:
        """What the rows are made from, with the work of making each again."""
        found: dict[Instruction, float] = {}
        level = dict.fromkeys(self.passed.values())
        for depth in range(MAX_DEPTH + 1):
            is_last = depth == MAX_DEPTH or len(found) > MAX_CANDIDATES
            for x in level:
                if x.opcode == "parameter":
                    found[x] = self.rent(x)
                else:
                    found[x] = math.inf if is_last and x.opcode != "constant" else _work(x)
            needed = (o for x in level if found[x] < math.inf for o in x.operands)
            level = {x: None for x in needed if x not in found}
        return found

    def rent(self, parameter: Instruction) -> float:
        """The bytes a step that it costs to let the reader have one of the writer's parameters."""
        b, writer, number = self.b, self.writer, int(parameter.attrs["number"])
        if number < state_size(writer):
            return math.inf if step_of(writer, number) is None else 0
        given = writer.operands[number]
        reads = self.reader.operands[state_size(self.reader) :]
        if given.opcode == "parameter" and given not in b.owned:
            return 0
        if is_small(given.shape) or given.opcode == "constant" or given in reads:
            return 0
        rivals = [user for user in b.users[given] if is_update(user) or has_bodies(user)]
        if rivals != [writer]:  # Keeping what another overwrites would take a copy.
            return math.inf
        return given.shape.bytes / self.like.update.shape.dims[0] + STACK_OVERHEAD

    def price(self, x: Instruction) -> float:
        is_kept_anyway = any(row is x and s not in self.passed for s, row in self.stacks.items())
        return 1 if is_kept_anyway else x.shape.bytes + STACK_OVERHEAD

    def edges(self, work: dict[Instruction, float]) -> Iterator[tuple[Hashable, Hashable, float]]:
        """(x, 0) is beyond the cut if the reader computes x, and (x, 1) if it has x at all."""
        for x, cost in work.items():
            yield "source", (x, 0), cost
            yield (x, 0), (x, 1), math.inf if x.shape.is_tuple else self.price(x)
            for operand in x.operands if cost < math.inf else ():
                yield (operand, 1), (x, 0), math.inf
        for row in self.passed.values():
            yield (row, 1), "sink", math.inf

    def rewrite(self, kept: list[Instruction], computed: list[Instruction]) -> None:
        b, reader, parameters = self.b, self.reader, self.body.parameters
        given = {
            x: y for x, y in zip(parameters, self.writer.operands, strict=True) if x in computed
        }
        counters = [x for x in parameters[: state_size(self.writer)] if x in given]
        stacks = self.stacked(kept)
        dropped = {x: row for x, row in self.passed.items() if x is not stacks.get(row)}
        rows = {n: row for x, row in dropped.items() for n in parameters_for(reader, x)}
        numbers = {x: pass_in(b, reader, source) for x, source in (given | stacks).items()}
        inner = Editor(body := reader.attrs["body"])
        for number, row in rows.items():
            for read in list(inner.users[body.parameters[number]]):
                inner.origin, place = read.origin, read.operands[1]
                local = {x: body.parameters[n] for x, n in numbers.items()}
                local |= {x: inner.reshape(inner.row(local[x], place), x.shape.dims) for x in kept}
                local |= {x: self.counter(inner, x, local[x], place) for x in counters}
                for x in computed:
                    local[x] = local.get(x) or inner.clone(x, [local[o] for o in x.operands])
                inner.replace(read, local[row])
        inner.finish_edits()
        for x in dropped:
            withhold(b, reader, x)

    def counter(
        self, b: Editor, x: Instruction, first: Instruction, place: Instruction
    ) -> Instruction:
        """The value that a counter had in the step that wrote a row."""
        last, step = self.like.update.shape.dims[0] - 1, step_of(self.writer, x.attrs["number"])
        done = b.bounded(place, 0, last)
        done = b.convert(
            done if self.like.rises else b.op("subtract", b.index(last), done), first.shape.dtype
        )
        return b.op("add", first, b.op("multiply", done, b.full(first.shape, step)))

    def stacked(self, values: list[Instruction]) -> dict[Instruction, Instruction]:
        """An output of the writer for each value, new if need be."""
        b, update = self.b, self.like.update
        found = {row: stack for stack, row in self.stacks.items()}
        blank = {x: x.shape.with_dims((update.shape.dims[0], *x.shape.dims)) for x in values}
        added = {
            x: add_state(b, self.writer, b.full(blank[x], 0)) for x in values if x not in found
        }
        inner = Editor(self.body)
        inner.origin = update.origin
        for x, index in added.items():
            written = inner.with_row(self.body.parameters[index], update.operands[2], x)
            inner.set_operand(self.body.root, index, written)
            found[x] = b.element(self.writer, index)
        inner.finish_edits()
        return {x: found[x] for x in values}
