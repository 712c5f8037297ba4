"""Gives addresses to the commands that cannot find their arrays while they run.

A library call or a memcpy is told where its arrays are when the graph is recorded. It can still use
a slice in place: at a fixed offset, at another offset in each trip of an unrolled loop, or as one
body of a SWITCH node for each offset. Anything else is copied to or from a *stand-in*.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from insitu.analysis.loops import Progression
from insitu.codegen.places import clamped
from insitu.codegen.values import Value
from insitu.cuda import commands as c
from insitu.cuda.layout import Layout, Place, Places
from insitu.cuda.libraries import LibraryCall
from insitu.cuda.tasks import handle_task
from insitu.cuda.threads import WORD_BYTES
from insitu.cuda.windows import Shift, Window, copy_task, routine_windows
from insitu.hlo import Instruction
from insitu.hlo.shape import U32
from insitu.memory.buffers import Space
from insitu.runtime.thunks import OperationThunk, Thunk, buffer_uses

MIN_SWITCHED_BYTES = 16 << 20  # Less is copied in about the time that a SWITCH node takes to start.
MAX_SWITCHED_OFFSETS = 64

Counters = Mapping[Instruction, Progression]  # the integers that an unrolled body knows
Starts = Mapping[Instruction, int]


@dataclass(eq=False)
class Unplaced(c.Command):
    """A step that becomes a command once it is known which loops around it are unrolled."""

    thunk: OperationThunk
    make: Callable[[Places], c.Command]
    for_host: bool = False
    call: LibraryCall | None = None

    def is_for_host(self) -> bool:
        return self.for_host


def place(
    step: Unplaced, layout: Layout, counters: Counters, new_handle: Callable[[], c.Handle]
) -> list[Thunk]:
    """The command, between the copies that it needs."""
    thunk, (operands, results) = step.thunk, routine_windows(step.thunk)
    windows = list(dict.fromkeys([*operands, *results]))
    usable = [w for w in windows if _is_usable(w, step.call)]
    known = [w for w in usable if w.starts <= counters.keys()]
    switch = None if step.for_host or any(w.shifts for w in known) else _worth_a_switch(usable)
    direct = [w for w in usable if w.starts <= {switch.start}] if switch else known
    copied = [w for w in windows if w not in direct]
    stand_ins = layout.stand_ins([w.size for w in copied])
    moved = {w: Window.whole(buffer) for w, buffer in zip(copied, stand_ins, strict=True)}
    before = [copy_task(step.name, moved[w], w) for w in copied if w.size and w in operands]
    after = [copy_task(step.name, w, moved[w]) for w in copied if w.size and w in results]
    operands, results = ([moved.get(w, w) for w in each] for each in (operands, results))
    workspace = layout.place(thunk.scratch) if thunk.scratch else None

    def make(starts: Starts) -> c.Command:
        reads, writes = ([_place(layout, w, starts) for w in ws] for ws in (operands, results))
        return step.make(Places(reads, writes, workspace))

    if switch:
        handle = new_handle()
        before.append(handle_task(handle, switch.buffer, lambda at: _number_of_body(switch, at)))
        bodies: list[list[Thunk]] = [[make({switch.start: n})] for n in range(switch.greatest + 1)]
        command: c.Command = c.Switch(step.name, bodies, handle, resources={handle.name})
    else:
        command = _for_each_trip(make, direct, counters)
    written = [*(w.buffer for w in results), *filter(None, [thunk.scratch])]
    command.uses = buffer_uses((w.buffer for w in operands), written)
    command.source = step.source
    command.resources |= thunk.resource_uses()
    return [*before, command, *after]


def memcpy(
    name: str, target: Window, source: Window, layout: Layout, counters: Counters
) -> c.Command | None:
    """A copy by the driver, if it can be told where both ends are."""
    ends = target, source
    if any(w.buffer.pool or not w.starts <= counters.keys() for w in ends):
        return None
    if layout.overlap(target.buffer, source.buffer):
        return None

    def make(starts: Starts) -> c.Command:
        to, start = (_place(layout, window, starts) for window in ends)
        return c.Memcpy(name, to, start, source.size)

    command = _for_each_trip(make, ends, counters)
    command.uses = buffer_uses([source.buffer], [target.buffer])
    return command


def _is_usable(window: Window, call: LibraryCall | None) -> bool:
    """Only the GPU knows where a rotating buffer is, and only the arena never moves."""
    if window.buffer.pool or window.alignment < WORD_BYTES:
        return False
    return window.buffer.space is Space.ARENA or not (call and call.is_collective)


def _place(layout: Layout, window: Window, starts: Starts) -> Place:
    allocation, offset = layout.place(window.buffer)
    return Place(allocation, offset + window.offset_at(starts))


def _for_each_trip(
    make: Callable[[Starts], c.Command], windows: Sequence[Window], counters: Counters
) -> c.Command:
    used = {start: counters[start] for window in windows for start in window.starts}
    if not used:
        return make({})
    trips = range(next(iter(used.values())).count)
    commands = [make({x: p.first + p.step * n for x, p in used.items()}) for n in trips]
    return c.Sliced(commands[0].name, [[command] for command in commands])


def _worth_a_switch(windows: Sequence[Window]) -> Shift | None:
    """A start that has few values and alone decides where much is, with its widest range."""
    shifts = sorted((s for w in windows for s in w.shifts), key=lambda shift: shift.greatest)
    for shift in {shift.start: shift for shift in shifts}.values():
        saved = sum(window.size for window in windows if window.starts == {shift.start})
        if shift.greatest < MAX_SWITCHED_OFFSETS and saved >= MIN_SWITCHED_BYTES:
            return shift
    return None


def _number_of_body(shift: Shift, pointer: Value) -> Value:
    start = pointer.f.load(pointer, shift.start.shape.dtype)
    return clamped(start, shift.greatest).value(pointer.f, U32)
