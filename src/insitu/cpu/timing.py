"""The clocks that a profiled program has around its thunks. Other programs have none."""

from __future__ import annotations

from insitu.codegen.function import Function
from insitu.codegen.timings import Timings, add_time
from insitu.codegen.values import POINTER, Value
from insitu.cpu.support.system import now
from insitu.hlo.shape import S64
from insitu.runtime.thunks import Thunk

_NOTE = "note_time"


def note_time(timings: Timings, words: Value, thunk: Thunk, start: Value) -> None:
    """Emit the code that follows a thunk."""
    f = words.f
    if _NOTE not in f.unit.declarations:
        note = Function(f.unit, [POINTER, S64, S64])
        table, number, begun = note.parameters
        add_time(table, number, begun, now(note))
        f.unit.define(note, _NOTE, "internal")
    f.call(_NOTE, words, f.index(len(timings.thunks)), start)
    timings.thunks.append(thunk)
