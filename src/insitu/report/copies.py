"""Explains each copy: where the value is made, what overwrites it, and what still needs it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from insitu.analysis.loops import state_size, usual_bodies
from insitu.hlo import Instruction
from insitu.hlo.ir import instructions_under
from insitu.memory.buffers import Space
from insitu.memory.ordering import Cause, Conflict
from insitu.report.facts import Argument, Copy, Line
from insitu.report.history import History, unviewed
from insitu.report.places import Nesting, frequency_in, line_of, nested
from insitu.runtime.program import Program
from insitu.runtime.thunks import CopyThunk, SettleThunk


class _Need(NamedTuple):
    """Why the original has to survive."""

    line: Line
    reason: str
    advice: str


def find_copies(program: Program, arguments: Sequence[Argument]) -> list[Copy]:
    thunks = [(t, around) for t, around in nested(program.thunks) if isinstance(t, CopyThunk)]
    if not thunks:
        return []
    history = History(program.module)
    copies = [
        _explain(history, arguments, thunk.instruction, program.causes[thunk.instruction], around)
        for thunk, around in thunks
    ]
    return sorted(copies, key=lambda copy: (not copy.in_loop, -copy.bytes))


def settled_bytes(program: Program) -> int:
    pools = (thunk.pool for thunk in program.thunks if isinstance(thunk, SettleThunk))
    return sum(m.size for pool in pools for m in pool.buffers if m.space is Space.RESULT)


def _explain(
    history: History,
    arguments: Sequence[Argument],
    copy: Instruction,
    cause: Cause,
    around: Nesting,
) -> Copy:
    array = unviewed(copy.operands[0])
    overwritten = _overwritten(history, copy, cause.writer)
    if cause.conflict is Conflict.READ_LATER and cause.reader:
        need = _read_later(history, cause.reader, array)
    elif cause.conflict is Conflict.USED_TWICE:
        need = _used_twice(history, cause.writer, array)
    else:
        need = _not_owned(history, arguments, array, around)
    made = _made(history, arguments, array)
    return Copy(
        copy.shape.bytes,
        str(copy.shape),
        frequency_in(around, any(_is_in_fallback(copy, control) for control in around)),
        need.reason,
        need.advice,
        overwritten.source or need.line.source or made.source,
        made,
        overwritten,
        need.line,
    )


def _is_in_fallback(inst: Instruction, control: Instruction) -> bool:
    return inst in instructions_under(*set(control.called) - set(usual_bodies(control)))


def _made(history: History, arguments: Sequence[Argument], array: Instruction) -> Line:
    maker = history.maker(array)
    carried = ", then carried by the loop," * history.is_state(array)
    if maker.opcode == "parameter":
        return Line(f"passed in as {_argument(arguments, maker).name}{carried}".rstrip(","))
    if maker.opcode == "constant":
        return Line(f"compiled in as the constant %{maker.name}", maker.source)
    return line_of(maker, "made" + " before the loop" * bool(carried))


def _argument(arguments: Sequence[Argument], parameter: Instruction) -> Argument:
    if (number := int(parameter.attrs["number"])) < len(arguments):
        return arguments[number]
    return Argument(f"argument {number} (%{parameter.name})")


def _overwritten(history: History, copy: Instruction, writer: Instruction) -> Line:
    if writer.opcode == "tuple":
        return _returned(history, writer, "")
    return line_of(history.actual_writer(writer, copy), "overwritten")


def _returned(history: History, root: Instruction, also: str) -> Line:
    caller = history.caller.get(history.home[root])
    if caller is None:
        return Line(f"{also}returned as a result")
    if caller.opcode == "loop":
        return line_of(caller, f"{also}carried into the next iteration of the loop")
    return line_of(caller, f"{also}returned from the branch")


def _read_later(history: History, reader: Instruction, array: Instruction) -> _Need:
    if reader.opcode == "tuple":
        return _Need(
            _returned(history, reader, "old value also "),
            "both the old and the new value are kept",
            "keep only one of them, or keep just the part of the old value that changes",
        )
    return _Need(
        line_of(history.actual_reader(reader, array), "old value read later"),
        "its old value is read after it is overwritten",
        "read the old value before the update, or read only the slice that is needed",
    )


def _used_twice(history: History, writer: Instruction, array: Instruction) -> _Need:
    if writer.opcode == "tuple":
        return _Need(
            _returned(history, writer, "also "),
            "one array is returned in two places, and each needs its own memory",
            "return or carry it once",
        )
    state = writer.operands[: state_size(writer)] if writer.opcode == "loop" else []
    if array in map(unviewed, state):
        return _Need(
            line_of(writer, "also the start of another part of the loop's state"),
            "two parts of a loop's state start from one array, and each needs its own memory",
            "if the two stay equal, carry only one of them",
        )
    return _Need(
        line_of(history.actual_reader(writer, array), "old value also used"),
        "one operation both overwrites it and needs it unchanged",
        "pass the array once, or take the slices that are needed before the operation",
    )


def _needed_by_next_iteration(loop: Instruction) -> _Need:
    return _Need(
        line_of(loop, "old value needed again by the next iteration of the loop"),
        "every iteration starts from the same array, which comes from outside the loop",
        "carry the array in the loop's state, and undo the change if it should not last",
    )


def _not_owned(
    history: History, arguments: Sequence[Argument], array: Instruction, around: Nesting
) -> _Need:
    """Looks outwards for whoever keeps the array from the body that wants it."""
    while passed := history.passed_as(array):
        caller, array = passed
        if caller.opcode == "loop":
            return _needed_by_next_iteration(caller)
        if reader := next(history.readers_after(caller, array), None):
            return _read_later(history, reader, array)
        if history.is_state(array) or array.opcode not in ("parameter", "constant"):
            return _used_twice(history, caller, array)
    if array.opcode == "constant" and (loops := [x for x in around if x.opcode == "loop"]):
        return _needed_by_next_iteration(loops[-1])
    if array.opcode == "constant":
        return _Need(
            Line("original needed again by the next call"),
            "it is a constant, which cannot be changed or given away",
            "pass it as a donated argument",
        )
    if (argument := _argument(arguments, array)).is_closed_over:
        return _Need(
            Line("original needed again by the next call"),
            "the function closes over it, so the call must leave it unchanged",
            "pass it as a donated argument",
        )
    return _Need(
        Line("original kept by the caller"),
        f"{argument.name} is not donated, so the call must leave it unchanged",
        "donate it (donate_argnums), if the caller has no further use for it",
    )
