"""Finds passes over a whole array in a loop that changes only a slice of it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from insitu.analysis.registers import is_small, written_parts
from insitu.hlo import Instruction, Kind, kind_of
from insitu.hlo.ops import READS, overwritten_operands
from insitu.memory.buffers import Buffer
from insitu.passes.in_place.editor import FALLBACK
from insitu.report.facts import Work
from insitu.report.places import Nesting, frequency_in, line_of, nested
from insitu.runtime.program import Program
from insitu.runtime.thunks import (
    ConditionalThunk,
    FillThunk,
    KernelThunk,
    OperationThunk,
    RegionThunk,
    Thunk,
    WhileThunk,
    walk,
)

SLICE_FRACTION = 8  # A part counts as a slice if the array is this many times larger.
_ADVICE = {
    "read": "keep the result up to date from the slice that changes, or read only that slice",
    "filled": "update the array that the loop carries, not a fresh one",
    "moved": "leave the elements where they are, and change the index, as a ring buffer does",
}


def find_whole_array_work(program: Program) -> list[Work]:
    found: dict[tuple[Thunk, Buffer], Work] = {}
    for thunk, around in nested(program.thunks):
        if isinstance(thunk, WhileThunk):
            inside = list(_usual([*thunk.condition, *thunk.body], (*around, thunk.instruction)))
            found.update(_in_loop(thunk, inside))
    distinct = dict.fromkeys(found.values())
    return sorted(distinct, key=lambda work: -work.bytes)


def _usual(thunks: Sequence[Thunk], around: Nesting) -> Iterator[tuple[Thunk, Nesting]]:
    """The thunks at any depth, but for those in branches that only unusual inputs take."""
    unusual: set[Thunk] = set()
    for thunk, inside in nested(thunks, around):
        if isinstance(thunk, ConditionalThunk):
            for callee, branch in zip(thunk.instruction.called, thunk.branches, strict=True):
                unusual.update(walk(branch) if callee.name == FALLBACK else ())
        if thunk not in unusual:
            yield thunk, inside


def _in_loop(
    loop: WhileThunk, inside: Sequence[tuple[Thunk, Nesting]]
) -> dict[tuple[Thunk, Buffer], Work]:
    """An inner loop's updates do not count: together they may change all of an array."""
    innermost = {t: [x for x in around if x.opcode == "loop"][-1] for t, around in inside}
    own = (thunk for thunk, around in innermost.items() if around is loop.instruction)
    updates = {buffer: inst for thunk in own for buffer, inst in _slice_updates(thunk)}
    moves = {thunk: move for thunk, _ in inside if (move := _move_of(thunk, loop.state))}
    for thunk, _ in inside:
        for buffer in _rewritten(thunk) if thunk not in moves else ():
            updates.pop(buffer, None)
    found = {}
    for thunk, around in inside:
        way = "moved" if thunk in moves else "filled" if isinstance(thunk, FillThunk) else "read"
        for buffer, inst in [moves[thunk]] if thunk in moves else _whole_visits(thunk):
            if buffer in updates:
                found[thunk, buffer] = _work(updates[buffer], inst, around, way)
    return found


def _move_of(thunk: Thunk, state: list[Buffer]) -> tuple[Buffer, Instruction] | None:
    """The result of a kernel that only rearranges an array that the loop carries."""
    if not isinstance(thunk, KernelThunk) or len(thunk.results) > 1:
        return None
    body, (result,) = thunk.instruction.called[0], thunk.results
    kinds = {kind_of(inst) for inst in body.instructions if inst.opcode != "bitcast-convert"}
    is_carried = any(x in state and 2 * x.size > result.size for x in thunk.operands)
    return (result, body.root) if is_carried and kinds <= {Kind.STRUCTURE, Kind.MOVEMENT} else None


def _work(update: Instruction, visitor: Instruction, around: Nesting, way: str) -> Work:
    array, part = update.operands[0].shape, written_parts(update)[0].shape
    visited = line_of(visitor, f"all of it {way}")
    return Work(
        array.bytes,
        str(array),
        frequency_in(around),
        f"the loop changes only {part.size:,} of its {array.size:,} elements at a time,"
        " but this work is the size of the array",
        _ADVICE[way],
        visited.source,
        line_of(update, "a slice updated"),
        visited,
    )


def _is_slice_update(inst: Instruction) -> bool:
    if kind_of(inst) is not Kind.UPDATE or is_small(inst.shape):
        return False
    return written_parts(inst)[0].shape.size * SLICE_FRACTION <= inst.operands[0].shape.size


def _outputs(thunk: OperationThunk) -> list[tuple[Buffer, Instruction]]:
    inst = thunk.instruction
    root = inst.called[0].root if inst.opcode == "fusion" else inst
    makers = root.operands if root.opcode == "tuple" else [root] * len(thunk.results)
    return list(zip(thunk.results, makers, strict=True))


def _slice_updates(thunk: Thunk) -> Iterator[tuple[Buffer, Instruction]]:
    if isinstance(thunk, OperationThunk):
        yield from ((buffer, inst) for buffer, inst in _outputs(thunk) if _is_slice_update(inst))
    elif isinstance(thunk, RegionThunk):
        pending = list(thunk.instructions)
        while pending:
            inst = pending.pop()
            if inst.opcode == "case":
                pending += [inner for branch in inst.called for inner in branch.instructions]
            elif _is_slice_update(inst) and inst.operands[0] in thunk.arrays:
                yield thunk.arrays[inst.operands[0]], inst


def _rewritten(thunk: Thunk) -> list[Buffer]:
    """The buffers that a thunk computes afresh, or updates in more than a slice."""
    if not isinstance(thunk, OperationThunk):
        return []
    return [buffer for buffer, inst in _outputs(thunk) if not _is_slice_update(inst)]


def _whole_visits(thunk: Thunk) -> Iterator[tuple[Buffer, Instruction]]:
    if isinstance(thunk, FillThunk):
        yield thunk.target, thunk.instruction
    elif isinstance(thunk, OperationThunk) and thunk.instruction.opcode == "fusion":
        body = thunk.instruction.called[0]
        users = body.users()
        for buffer, parameter in zip(thunk.operands, body.parameters, strict=True):
            pending = [parameter]
            while pending:
                array = pending.pop()
                pending += [user for user in users[array] if user.opcode == "reshape"]
                yield from ((buffer, user) for user in users[array] if _reads_all(user, array))
    elif isinstance(thunk, OperationThunk):
        yield from ((buffer, thunk.instruction) for buffer in thunk.operands)


def _reads_all(user: Instruction, array: Instruction) -> bool:
    if user.opcode in READS:
        return user.shape.size * 2 > array.shape.size
    targets = [user.operands[n] for n, _ in overwritten_operands(user).values()]
    return user.opcode != "reshape" and array not in targets
