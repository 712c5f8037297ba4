"""Shortens a loop's recurrence, by doing the other work for a block of steps at once.

    for each block:
        for each step: advance the seeds
        compute what follows from them and the inputs, with the steps side by side
        for each step: advance the recurrence
        compute what follows from that, likewise
        for each step: advance the sinks
        write the outputs that gain a row in each step

If the blocks do not divide the steps evenly, the last one ends with the loop, and its inner loops
skip the steps that the block before it took.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from insitu.analysis.loops import state_size, step_of, trip_count
from insitu.analysis.registers import SMALL_ELEMENTS
from insitu.hlo import Builder, Instruction, Module
from insitu.hlo.ops import has_effect
from insitu.hlo.shape import S32, array_shape
from insitu.machine import Machine
from insitu.options import Options
from insitu.passes.blocks.batching import Batch, inserted, step_axis
from insitu.passes.blocks.outputs import with_rows
from insitu.passes.blocks.phases import Phase, Phases
from insitu.passes.blocks.totals import total
from insitu.passes.editor import Editor
from insitu.passes.simplify import simplify

MIN_STEPS, MAX_STEPS, STEP_MULTIPLE = 8, 256, 8
CACHE_SHARE = (
    1.25  # A block's arrays should stay in the nearest cache, but not all are live at once.
)
Values = Sequence[Instruction]


def run_steps_in_blocks(module: Module, machine: Machine) -> None:
    changed, reorders = False, Options.of(module.attrs).rounding != "strict"
    for computation in module.computations:
        found = {x: y for x in computation.instructions if (y := _blocked(x, machine, reorders))}
        if found:
            Editor(computation).replace_each(partial(_replaced, found))
            changed = True
    if changed:
        simplify(module)


def _replaced(
    loops: dict[Instruction, _BlockedLoop], b: Editor, x: Instruction
) -> Instruction | None:
    return b.op("tuple", *loops[x].build(b)) if x in loops else None


def _blocked(inst: Instruction, machine: Machine, reorders: bool) -> _BlockedLoop | None:
    trips = trip_count(inst)
    if not trips or not 2 * MIN_STEPS <= trips < 2**30:
        return None
    if any(map(has_effect, inst.attrs["condition"].instructions)):
        return None
    phases = Phases(inst, trips, machine.vector_bytes, reorders)
    steps = _block_length(phases, trips, machine) if phases.is_worthwhile else None
    return _BlockedLoop(inst, phases, trips, steps) if steps else None


def _block_length(phases: Phases, trips: int, machine: Machine) -> int | None:
    kept = {
        x for p in (phases.seeds, phases.recurrence, phases.sinks) for x in p.imports | p.exports
    }
    kept |= {phases.following[n].operands[1] for n in phases.outputs}
    products = [x for x in phases.batched if x.opcode == "dot"]
    step_bytes = 2 * sum(x.shape.bytes for x in kept | set(products)) or 1
    matrices = [*phases.sums.values(), *(x for dot in products for x in dot.operands)]
    budget = max(int(CACHE_SHARE * machine.caches.first), sum(x.shape.bytes for x in matrices) // 2)
    longest = min(budget // step_bytes, MAX_STEPS, trips)
    # An array with a number for each step of a short block would be held in registers.
    if longest < (MIN_STEPS if matrices else SMALL_ELEMENTS + STEP_MULTIPLE):
        return None
    longest -= longest % STEP_MULTIPLE
    shortest = max(longest * 2 // 3, min(longest - 1, SMALL_ELEMENTS))
    lengths = range(longest, shortest, -STEP_MULTIPLE)
    return min(lengths, key=lambda steps: (-trips % steps) + -(-trips // steps) * STEP_MULTIPLE)


class _BlockedLoop:
    def __init__(self, loop: Instruction, phases: Phases, trips: int, steps: int) -> None:
        self.loop, self.phases, self.trips, self.steps = loop, phases, trips, steps
        self.body = loop.attrs["body"]
        self.carried = [n for n in range(state_size(loop)) if n not in phases.counters]
        self.constant = [n for n in range(len(loop.operands)) if n not in self.carried]

    def in_order(self, some: set[Instruction]) -> list[Instruction]:
        return [inst for inst in self.body.instructions if inst in some]

    def build(self, b: Builder) -> list[Instruction]:
        """Add the outer loop, and return the final state."""
        b.origin, results = self.loop.origin, self.loop.operands[: state_size(self.loop)]
        state = [b.index(0), *(results[n] for n in self.carried)]
        constants = [self.loop.operands[n] for n in self.constant]
        final = b.loop(state, constants, partial(_is_below, self.trips), self.block)
        final[0].operands[0].attrs["made_for"] = "blocks"
        for n, value in zip(self.carried, final[1:], strict=True):
            results[n] = value
        for n in self.phases.counters:
            results[n] = self.counter(b, n, results[n], b.index(self.trips))
        return results

    def counter(self, b: Builder, n: int, start: Instruction, done: Instruction) -> Instruction:
        """Element `n` of the state after `done` steps, which may be an array."""
        done = b.convert(done, start.shape.dtype)
        moved = b.op("multiply", done, b.full(done.shape, step_of(self.loop, n)))
        return b.op("add", moved, b.broadcast(start, done.shape.dims))

    def block(self, b: Builder, given: Values) -> Values:
        phases, parameters = self.phases, self.body.parameters
        done, split = given[0], 1 + len(self.carried)
        state, constants = dict(zip(self.carried, given[1:split], strict=True)), given[split:]
        is_even = self.trips % self.steps == 0
        first = done if is_even else b.op("minimum", done, b.index(self.trips - self.steps))
        skipped = b.index(0) if is_even else b.op("subtract", done, first)
        skipped = b.op("maximum", skipped, b.index(0))
        fixed = dict(zip((parameters[n] for n in self.constant), constants, strict=True))
        batch = Batch(b, self.steps, first, fixed, phases.positions)
        places = b.iota(array_shape(S32, (self.steps,)), 0)
        numbers = b.op("add", places, b.broadcast(first, places.shape.dims))
        for n in phases.counters:
            batch.arrays[parameters[n]] = self.counter(b, n, fixed.pop(parameters[n]), numbers)
        b.clone_all(self.in_order(phases.needed_before_steps), fixed)
        for phase in (phases.seeds, phases.recurrence, phases.sinks):
            for inst in self.in_order(phases.batched - batch.arrays.keys()):
                if inst.operands and all(x in batch.arrays for x in batch.varying(inst)):
                    if inst not in phases.recurrence.exports:
                        batch.add(inst)
            if phase.work or phase.state:
                self.inner_loop(batch, phase, state, skipped, constants)
        counted = b.compare("GE", places, b.broadcast(skipped, places.shape.dims))
        for n, term in phases.sums.items():
            state[n] = b.op("add", state[n], total(batch, term, counted))
        for n in phases.outputs:
            state[n] = with_rows(batch, phases.following[n], state[n], None if is_even else counted)
        return [b.op("add", done, b.index(self.steps)), *state.values()]

    def inner_loop(
        self,
        batch: Batch,
        phase: Phase,
        state: dict[int, Instruction],
        skipped: Instruction,
        constants: Values,
    ) -> None:
        parameters, following = self.body.parameters, self.body.root.operands
        imports, exports = self.in_order(phase.imports), self.in_order(phase.exports)

        def step(b: Builder, given: Values) -> Values:
            rest = iter(given)
            place, values = next(rest), {parameters[n]: next(rest) for n in phase.state}
            kept, first = [next(rest) for _ in exports], next(rest)
            values |= {parameters[n]: next(rest) for n in self.constant}
            for n in self.phases.counters:
                start = values[parameters[n]]
                values[parameters[n]] = self.counter(b, n, start, b.op("add", first, place))
            for inst, array in zip(imports, rest, strict=True):
                sizes = inserted(inst.shape.dims, step_axis(inst.shape), 1)
                one = b.dynamic_slice(array, _corner(b, inst, place), sizes)
                values[inst] = b.reshape(one, inst.shape.dims)
            b.clone_all(self.in_order(phase.work), values)
            for n, inst in enumerate(exports):
                one = b.reshape(values[inst], inserted(inst.shape.dims, step_axis(inst.shape), 1))
                kept[n] = b.with_slice(kept[n], one, *_corner(b, inst, place))
            after = [values[following[n]] for n in phase.state]
            return [b.op("add", place, b.index(1)), *after, *kept]

        b = batch.b
        b.origin = self.loop.origin
        blank = [b.op("undefined", shape=batch.shape_of(inst.shape)) for inst in exports]
        carried = [skipped, *(state[n] for n in phase.state), *blank]
        outside = [batch.first_step, *constants, *(batch.arrays[inst] for inst in imports)]
        _, *final = b.loop(carried, outside, partial(_is_below, self.steps), step)
        state.update(zip(phase.state, final, strict=False))
        batch.arrays.update(zip(exports, final[len(phase.state) :], strict=True))


def _is_below(limit: int, b: Builder, given: Values) -> Instruction:
    return b.compare("LT", given[0], b.index(limit))


def _corner(b: Builder, inst: Instruction, place: Instruction) -> Values:
    """Where one step's value starts in a block's array."""
    return inserted([b.index(0)] * inst.shape.rank, step_axis(inst.shape), place)
