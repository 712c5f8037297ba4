"""Records a program's thunks as one LLVM function, loops and branches included.

`run(table)` takes a pointer to each argument, then each result, and returns null, or the message
of what stopped it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping
from functools import partial

from insitu.callouts import Callout, is_callout
from insitu.callouts.host import RNG_STATE
from insitu.codegen.addresses import Addresses
from insitu.codegen.function import Function, Values
from insitu.codegen.region import emit_region
from insitu.codegen.timings import Timings
from insitu.codegen.unit import Unit
from insitu.codegen.values import POINTER, Value
from insitu.collectives.link import Link
from insitu.cpu import bulk
from insitu.cpu.callouts import emit_callout, emit_rng_state
from insitu.cpu.collectives import NETWORK, Calls
from insitu.cpu.commands import ENTRY, EXTERNALS, External
from insitu.cpu.concurrency import Chain, can_change_thread, has_work_to_overlap, stages
from insitu.cpu.effort import Effort
from insitu.cpu.launch import Routine, Share, Site, launch, on_one_thread
from insitu.cpu.loops import emit_loop_kernel
from insitu.cpu.products import PRODUCT
from insitu.cpu.routines import ROUTINES
from insitu.cpu.slices import inner_site
from insitu.cpu.support.arenas import HUGE_PAGE, advise_huge_pages
from insitu.cpu.support.autotune import autotuned
from insitu.cpu.support.calls import RUN_PROGRAM
from insitu.cpu.support.interrupts import hold_interrupts
from insitu.cpu.support.system import now
from insitu.cpu.timing import note_time
from insitu.hlo import HloError, Instruction
from insitu.hlo.ops import AMONG_DEVICES
from insitu.hlo.shape import PRED, S32
from insitu.memory.buffers import POINTER_BYTES, Buffer, Space
from insitu.passes.collectives import Network
from insitu.runtime import thunks as t
from insitu.runtime.program import Program

STACK_ARENA_BYTES = 16 * 1024
MAX_THUNKS_PER_FUNCTION = 64  # LLVM's time grows faster than a function does.


def routine_for(inst: Instruction) -> Routine:
    if inst.opcode == "fusion":
        return PRODUCT if inst.attrs["kind"] == "kOutput" else Routine(emit_loop_kernel)
    name = inst.attrs.get("custom_call_target", inst.opcode)
    if routine := ROUTINES.get(name) or ROUTINES.get(inst.opcode):
        return routine
    raise HloError(inst, f"insitu cannot compile {name} for the CPU")


class Recording:
    """The IR of a program. Whoever loads it fills its table with pointers to `externals`."""

    def __init__(
        self,
        program: Program,
        unit: Unit,
        timed: bool = False,
        network: Network = NETWORK,
        calls: type[Calls] = Calls,
    ) -> None:
        self.program, self.unit = program, unit
        self.externals: list[External] = []
        self.timings = Timings() if timed else None
        self._numbers: dict[Hashable, int] = {}
        self.link, self.network, self.calls = Link.of(program.module), network, calls
        self.has_arena_on_stack = program.arena.size <= STACK_ARENA_BYTES
        self.effort = Effort.of(program.thunks)
        self.define_entry(self._define_body())

    def define_entry(self, body: str) -> None:
        """`body` takes the table, and the arena unless that is on its stack."""
        f = Function(self.unit, [POINTER], POINTER)
        arguments, results = self.program.assignment.arguments, self.program.assignment.results
        for buffer in results:  # XLA takes a large one from the system for each call.
            if buffer.size >= 2 * HUGE_PAGE and buffer not in arguments:
                cell = f.parameters[0].offset(len(arguments) + buffer.number, POINTER)
                advise_huge_pages(f.load(cell, POINTER), f.index(buffer.size))
        heap_bytes = f.index(0 if self.has_arena_on_stack else self.program.arena.size)
        f.returns(f.call_for(POINTER, RUN_PROGRAM, f.symbol(body), *f.parameters, heap_bytes))
        self.unit.is_quick = True
        self.unit.define(f, ENTRY)
        pointers = f"[{len(self.externals)} x ptr] zeroinitializer"
        self.unit.add(EXTERNALS, f"@{EXTERNALS} = dso_local global {pointers}")

    def _define_body(self) -> str:
        f = Function(self.unit, [POINTER, POINTER])
        table, arena = f.parameters
        if self.has_arena_on_stack:
            arena, f.stack_bytes = f.allocate(self.program.arena.size), 0  # It counts as the arena.
        if self.link:  # Ranks compare their programs even if these never communicate.
            self.external(f, Link, self.link)
        recorder = _Recorder(self, f, [table, arena], {})
        recorder.sequence(self.program.thunks)
        return recorder.define()

    def external(self, f: Function, key: Hashable, external: External) -> Value:
        number = self._numbers.setdefault(key, len(self.externals))
        if number == len(self.externals):
            self.externals.append(external)
        return f.load(f.symbol(EXTERNALS).offset(POINTER_BYTES * number), POINTER, fixed=True)


class _Recorder:
    """Writes thunks into one function."""

    def __init__(
        self, recording: Recording, f: Function, pointers: Values, own: Mapping[Buffer, int]
    ) -> None:
        """In a tile that a thread takes, a third pointer leads to the thread's `own` buffers."""
        self.recording, self.f, self.pointers, self.own = recording, f, pointers, own
        self.table, self.arena = pointers[:2]
        self.addresses = Addresses(f, self.home)
        self.is_quick = True

    def define(self) -> str:
        self.f.unit.is_quick = self.is_quick
        return self.f.unit.define(self.f)

    def home(self, buffer: Buffer) -> Value:
        if buffer in self.own:
            return self.pointers[2].offset(self.own[buffer])
        if buffer.space is Space.ARENA:
            return self.arena.offset(buffer.offset)
        if buffer.literal is not None:
            return self.recording.external(self.f, id(buffer.literal), buffer.literal)
        number = buffer.number
        if buffer.space is Space.RESULT:
            number += len(self.recording.program.assignment.arguments)
        start = self.f.load(self.table.offset(POINTER_BYTES * number), POINTER, fixed=True)
        return start.offset(buffer.offset)

    def nested(self) -> _Recorder:
        f = Function(self.f.unit, [POINTER] * len(self.pointers))
        return _Recorder(self.recording, f, f.parameters, self.own)

    def call(self, nested: _Recorder) -> None:
        self.f.call(nested.define(), *self.pointers)

    def sequence(self, thunks: list[t.Thunk]) -> None:
        if len(thunks) <= MAX_THUNKS_PER_FUNCTION:
            # Only a loop can find out whether it gains by that, and timings would race.
            is_tuned = self.f.unit.tuned_loop and not self.recording.timings
            if is_tuned and self.f.target.threads > 1 and has_work_to_overlap(thunks):
                return self.overlapped(thunks)
            for thunk in thunks:
                self.record_timed(thunk)
            return
        for start in range(0, len(thunks), MAX_THUNKS_PER_FUNCTION):
            part = self.nested()
            part.sequence(thunks[start : start + MAX_THUNKS_PER_FUNCTION])
            self.call(part)

    def overlapped(self, thunks: list[t.Thunk]) -> None:
        names, costs = {}, dict.fromkeys(thunks, math.inf)
        for thunk in filter(can_change_thread, thunks):
            part = self.nested()
            part.record(thunk)
            names[thunk], costs[thunk] = part.define(), part.f.unshared_cycles

        def kernel(chains: list[Chain], share: Share) -> None:
            def run(chain: Chain) -> None:
                for thunk in chain:
                    share.f.call(names[thunk], *share.arguments)

            with share.f.loop(share.begin, share.end) as each:
                share.f.switch(each.index, [partial(run, chain) for chain in chains])
            share.f.cycles = share.units * share.f.target.task_cycles

        for chains in stages(costs, self.f.target.task_cycles):
            self.f.unit.is_quick = self.is_quick = False
            if len(chains) > 1:
                launch(self.f, self.pointers, len(chains), partial(kernel, chains))
            elif (thunk := chains[0][0]) in names:
                self.f.call(names[thunk], *self.pointers)
            else:
                self.record(thunk)

    def record_timed(self, thunk: t.Thunk) -> None:
        timings = self.recording.timings
        if timings is None:
            return self.record(thunk)
        start = now(self.f)
        self.record(thunk)
        note_time(timings, self.recording.external(self.f, timings, timings), thunk, start)

    def record(self, thunk: t.Thunk) -> None:
        f, addresses, effort = self.f, self.addresses, self.recording.effort
        f.unit.is_quick = thunk in effort.quick
        self.is_quick &= thunk in effort.quick_calls
        match thunk:
            case t.RegionThunk():
                region = self.nested()
                region.is_quick = thunk in effort.quick
                emit_region(region.addresses, thunk, region.call_out)
                self.call(region)
            case t.StartThunk():
                self.among_ranks(thunk.done, self.recording.calls.start)
            case t.OperationThunk() if thunk.instruction.opcode in AMONG_DEVICES:
                self.among_ranks(thunk, self.recording.calls.finish)
            case t.RoutineThunk():
                self.routine(inner_site(self.site(thunk)))
            case t.OperationThunk():
                routine_for(thunk.instruction).emit(self.site(thunk))
            case t.CopyThunk(source=source, target=target):
                bulk.emit_copy(f, addresses.of(target), addresses.of(source), target.size)
            case t.FillThunk(element=element, target=target):
                bulk.emit_fill(f, addresses.of(target), element, target.size)
            case t.WhileThunk(sharing=t.Sharing() as sharing):
                self.shared_loop(thunk, sharing)
            case t.WhileThunk():
                self.loop(thunk)
            case t.ConditionalThunk():
                dtype = thunk.instruction.operands[0].shape.dtype
                branches = [partial(self.sequence, branch) for branch in thunk.branches]
                f.switch(f.load(addresses.of(thunk.selector), dtype), branches)
            case t.BindThunk():
                addresses.bind(thunk.pool)
            case t.RotateThunk():
                addresses.rotate(thunk.rotation)
            case t.SettleThunk():
                bulk.emit_settle(addresses, thunk.pool)

    def routine(self, site: Site) -> None:
        inst = site.instruction
        if is_callout(inst):
            self.call_out(inst, [*site.operands, *site.results])
        elif inst.opcode == RNG_STATE:
            state = self.recording.external(self.f, RNG_STATE, RNG_STATE)
            emit_rng_state(self.f, inst, state, *site.results)
        else:
            resume = hold_interrupts(self.f)  # It may be a library's code.
            routine_for(inst).emit(site)
            resume()

    def among_ranks(self, thunk: t.OperationThunk, emit: Callable[[Calls], None]) -> None:
        link, network = self.recording.link, self.recording.network
        assert link
        resume = hold_interrupts(self.f)
        table = self.recording.external(self.f, Link, link)
        emit(self.recording.calls(self.site(thunk), link, table, network))
        resume()

    def call_out(self, inst: Instruction, pointers: Values) -> None:
        emit_callout(self.recording.external(self.f, inst, Callout.of(inst)), pointers)

    def site(self, thunk: t.OperationThunk) -> Site:
        at = {buffer: self.addresses.of(buffer) for buffer in (*thunk.operands, *thunk.results)}
        operands, results = [at[b] for b in thunk.operands], [at[b] for b in thunk.results]
        scratch = self.home(thunk.scratch) if thunk.scratch else None
        return Site(self.f, thunk.instruction, operands, results, scratch)

    def shared_loop(self, thunk: t.WhileThunk, sharing: t.Sharing) -> None:
        unit, block = self.f.unit, sharing.block
        own = {x: x.offset - block.offset for x in sharing.own} | {thunk.state[0]: 0}
        with on_one_thread(unit):
            f = Function(unit, [POINTER] * 3)
            tile = _Recorder(self.recording, f, f.parameters, own)
            tile.sequence(thunk.body)
            name = tile.define()

        def kernel(share: Share) -> None:
            f, (table, arena, first) = share.f, share.arguments
            mine = first.offset(share.slot(f.target.threads) * (block.size // sharing.copies))
            with f.loop(share.begin, share.end) as step:
                f.store(mine, step.index.cast("trunc", S32))
                f.call(name, table, arena, mine)
            f.cycles = share.units * f.target.task_cycles

        launch(self.f, [self.table, self.arena, self.home(block)], thunk.trip_count or 0, kernel)

    def loop(self, thunk: t.WhileThunk) -> None:
        def test(_: Values) -> Value:
            self.sequence(thunk.condition)
            return self.f.load(self.addresses.of(thunk.predicate), PRED)

        def step(state: Values) -> Values:
            self.sequence(thunk.body)
            end_step()
            return state

        with autotuned(self.f) as end_step:
            if thunk.trip_count and thunk.trip_count < 2**63:
                with self.f.loop(0, thunk.trip_count):
                    step(())
            else:
                self.f.while_loop((), test, step)
