"""Where things are: thunks among the loops and branches, and instructions in the user's files."""

from __future__ import annotations

import linecache
from collections.abc import Iterator, Sequence

from insitu.analysis.loops import trip_count
from insitu.hlo import Instruction
from insitu.report.facts import Frequency, Line
from insitu.runtime.thunks import ConditionalThunk, Thunk, WhileThunk

QUOTED_COLUMNS = 120
Nesting = tuple[Instruction, ...]  # the loops and branches around something, outermost first


def nested(thunks: Sequence[Thunk], around: Nesting = ()) -> Iterator[tuple[Thunk, Nesting]]:
    for thunk in thunks:
        yield thunk, around
        inside = around
        if isinstance(thunk, WhileThunk | ConditionalThunk):
            inside = (*around, thunk.instruction)
        for sequence in thunk.sequences:
            yield from nested(sequence, inside)


def runs_in(around: Nesting) -> int | None:
    """The most steps that these loops take together, if that is known."""
    count: int | None = 1
    for trips in (trip_count(inst) for inst in around if inst.opcode == "loop"):
        count = None if count is None or trips is None else count * trips
    return count


def frequency_in(around: Nesting, in_fallback: bool = False) -> Frequency:
    loops = [inst for inst in around if inst.opcode == "loop"]
    places = tuple(line_of(loop, "").place or f"%{loop.name}" for loop in loops)
    return Frequency(places, runs_in(around), len(loops) < len(around), in_fallback)


def line_of(inst: Instruction, event: str) -> Line:
    """The user's Python for an instruction, or its line of HLO if that is all there is."""
    if inst.origin is None:
        return Line(event)
    if source := inst.origin.source:
        return Line(event, source, source, _quoted(_python_at(source)), inst.origin.lines.library)
    document, start = inst.origin.document, inst.origin.offset
    code = document.text[start : start + 2 * QUOTED_COLUMNS].partition("\n")[0]
    return Line(event, None, f"{document.name}:{inst.origin.line}", _quoted(code))


def _python_at(source: str) -> str:
    """HLO can name any file, so only Python files and notebook cells are opened."""
    file, _, line = source.rpartition(":")
    if not line.isdecimal() or not (file.endswith(".py") or file in linecache.cache):
        return ""
    linecache.checkcache(file)
    return linecache.getline(file, int(line))


def _quoted(code: str) -> str:
    code = code.strip()
    return code if len(code) <= QUOTED_COLUMNS else code[: QUOTED_COLUMNS - 3] + "..."
