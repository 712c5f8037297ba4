"""Contiguous parts of buffers, which a routine or a plain copy can use where they are."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from insitu.analysis.access import routine_in
from insitu.analysis.loops import integer_value
from insitu.analysis.views import View, view_of, written_view
from insitu.codegen.index import weighted_sum
from insitu.codegen.places import clamped
from insitu.codegen.values import Value
from insitu.cuda.tasks import Task, Words
from insitu.cuda.threads import WORD_BYTES, Team
from insitu.hlo import Instruction
from insitu.hlo.ops import writes_slice
from insitu.memory.buffers import Buffer
from insitu.passes.patterns import without_reshapes
from insitu.runtime.thunks import OperationThunk, buffer_uses


class Shift(NamedTuple):
    """One start of a dynamic slice. It is clamped to `greatest`."""

    start: Instruction
    buffer: Buffer  # that holds it
    greatest: int
    stride: int  # in bytes

    def bytes_at(self, start: int) -> int:
        return self.stride * max(0, min(start, self.greatest))


@dataclass(frozen=True)
class Window:
    buffer: Buffer
    size: int
    offset: int = 0
    shifts: tuple[Shift, ...] = ()

    @staticmethod
    def whole(buffer: Buffer) -> Window:
        return Window(buffer, buffer.size)

    @property
    def starts(self) -> set[Instruction]:
        return {shift.start for shift in self.shifts}

    @property
    def alignment(self) -> int:
        """Within its buffer, up to that of the widest load."""
        return math.gcd(WORD_BYTES, self.offset, *(shift.stride for shift in self.shifts))

    def offset_at(self, starts: Mapping[Instruction, int]) -> int:
        return self.offset + sum(shift.bytes_at(starts[shift.start]) for shift in self.shifts)

    def pointer(self, team: Team) -> Value:
        """For a kernel, which reads the starts itself."""
        starts = (
            clamped(team.f.load(team.addresses.of(buffer), start.shape.dtype), greatest)
            for start, buffer, greatest, _ in self.shifts
        )
        offset = weighted_sum(starts, (shift.stride for shift in self.shifts)) + self.offset
        return team.addresses.of(self.buffer).offset(offset.value(team.f))


def routine_windows(thunk: OperationThunk) -> tuple[list[Window], list[Window]]:
    """What the thunk's routine reads, and what it writes."""
    routine, results = routine_in(thunk.instruction), [*map(Window.whole, thunk.results)]
    if routine is thunk.instruction:
        return [*map(Window.whole, thunk.operands)], results
    for number, output in enumerate(thunk.instruction.called[0].root.operands):
        if writes_slice(output):
            results[number] = _window(thunk, written_view(output))
    return [_window(thunk, view_of(x)) for x in routine.operands], results


def copied_windows(thunk: OperationThunk) -> tuple[Window, Window] | None:
    """The target and the source, if a fusion does no more than copy one to the other."""
    root = without_reshapes(thunk.instruction.called[0].root)
    is_update = writes_slice(root)
    views = [view_of(root.operands[1]), written_view(root)] if is_update else [view_of(root)]
    given = (x for view in views for x in (view.base, *(start.place for start in view.starts)))
    if not all(x.opcode == "parameter" for x in given) or not all(x.is_contiguous for x in views):
        return None
    target = _window(thunk, views[1]) if is_update else Window.whole(thunk.results[0])
    return target, _window(thunk, views[0])


def _window(thunk: OperationThunk, view: View) -> Window:
    """Of a contiguous view of a parameter of the thunk's fusion."""
    element, buffer = view.base.shape.dtype.bytes, thunk.operands[view.base.attrs["number"]]
    offset, shifts = view.offset * element, []
    for start, greatest, stride in view.starts:
        given = thunk.instruction.operands[number := start.attrs["number"]]
        shift = Shift(given, thunk.operands[number], greatest, stride * element)
        if (value := integer_value(given)) is None:
            shifts.append(shift)
        else:
            offset += shift.bytes_at(value)
    return Window(buffer, min(view.size * element, buffer.size), offset, tuple(shifts))


def copy_task(name: str, target: Window, source: Window) -> Task:
    ends = target, source
    width = math.gcd(*(Words.of(w.buffer).bytes for w in ends), *(w.alignment for w in ends))
    width = math.gcd(width, source.size)
    words = Words(source.size // width, width)

    def emit(team: Team) -> None:
        words.move(team, [target.pointer(team)], [source.pointer(team)])

    reads = [source.buffer, *(shift.buffer for window in ends for shift in window.shifts)]
    return Task(f"copy {name}", buffer_uses(reads, [target.buffer]), emit, words.count)
