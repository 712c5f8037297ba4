"""Contiguous parts of buffers, which a routine or a plain copy can use where they are."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from insitu.analysis.access import routine_in, window_of
from insitu.analysis.loops import integer_value
from insitu.codegen.index import weighted_sum
from insitu.codegen.movement import clamped
from insitu.codegen.values import Value
from insitu.cuda.tasks import Task, Words
from insitu.cuda.threads import WORD_BYTES, Team
from insitu.hlo import Instruction
from insitu.hlo.shape import row_major_strides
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
        if output.opcode == "dynamic-update-slice":
            results[number] = _window(thunk, output)
    return [_window(thunk, operand) for operand in routine.operands], results


def copied_windows(thunk: OperationThunk) -> tuple[Window, Window] | None:
    """The target and the source, if a fusion does no more than copy one to the other."""
    root = without_reshapes(thunk.instruction.called[0].root)
    is_update = root.opcode == "dynamic-update-slice"
    source = without_reshapes(root.operands[1]) if is_update else root
    if not all(map(_is_window, (root, source))):
        return None
    target = _window(thunk, root) if is_update else Window.whole(thunk.results[0])
    return target, _window(thunk, source)


def _is_window(inst: Instruction) -> bool:
    if not (box := window_of(inst)):
        return inst.opcode == "parameter"
    (starts, sizes), whole = box, inst.operands[0]
    given = [without_reshapes(whole), *(x for x in starts if isinstance(x, Instruction))]
    strides = row_major_strides(whole.shape.dims)
    last = sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    return last + 1 == math.prod(sizes) and all(x.opcode == "parameter" for x in given)


def _window(thunk: OperationThunk, inst: Instruction) -> Window:
    """Of a parameter of the thunk's fusion, or of a slice or an update of one."""
    inst = without_reshapes(inst)
    if not (box := window_of(inst)):
        return Window.whole(thunk.operands[inst.attrs["number"]])
    (starts, sizes), whole = box, inst.operands[0].shape
    element, offset, shifts = whole.dtype.bytes, 0, []
    axes = zip(starts, sizes, whole.dims, row_major_strides(whole.dims), strict=True)
    for start, size, limit, stride in axes:
        if isinstance(start, int):
            offset += start * stride * element
            continue
        number = start.attrs["number"]
        given = thunk.instruction.operands[number]
        shift = Shift(given, thunk.operands[number], limit - size, stride * element)
        if (value := integer_value(given)) is None:
            shifts.append(shift)
        else:
            offset += shift.bytes_at(value)
    buffer = _window(thunk, inst.operands[0]).buffer
    return Window(buffer, math.prod(sizes) * element, offset, tuple(shifts))


def copy_task(name: str, target: Window, source: Window) -> Task:
    ends = target, source
    width = math.gcd(*(Words.of(w.buffer).bytes for w in ends), *(w.alignment for w in ends))
    width = math.gcd(width, source.size)
    words = Words(source.size // width, width)

    def emit(team: Team) -> None:
        words.move(team, [target.pointer(team)], [source.pointer(team)])

    reads = [source.buffer, *(shift.buffer for window in ends for shift in window.shifts)]
    return Task(f"copy {name}", buffer_uses(reads, [target.buffer]), emit, words.count)
