"""Finds the work in a loop's step that is the size of a large array which the loop carries."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator

from insitu.analysis.access import outputs_of
from insitu.analysis.loops import has_bodies, state_size, trip_count, usual_bodies
from insitu.analysis.registers import is_small, is_view, written_parts
from insitu.analysis.subsets import FRACTION
from insitu.hlo import Computation, Instruction, Kind, Shape, kind_of
from insitu.hlo.ops import READS, UPDATES
from insitu.report.facts import Work
from insitu.report.places import Nesting, frequency_in, line_of, runs_in
from insitu.runtime.program import Program

MIN_ELEMENTS = 512  # of an array that counts as large
_MOVES = (Kind.STRUCTURE, Kind.MOVEMENT, Kind.LOOKUP, Kind.UPDATE)
# What is done to all of the array, why no less would do, and what the user can do about it.
_WAYS = {
    "read": (
        "this {} needs every element",
        "keep its result up to date from the slice that changes, or read only that slice",
    ),
    "filled": (
        "this {} makes a fresh array of that size, of which more than a few elements are used",
        "update the array that the loop carries, not a fresh one",
    ),
    "moved": (
        "this {} makes its elements change places, and something uses all of them where they land",
        "leave the elements where they are, and change the index, as a ring buffer does",
    ),
    "masked": (
        "nothing shows that the mask of this {} picks only a few places",
        "compare an integer arange with the index, or write x.at[index].set(...)",
    ),
    "computed": (
        "nothing shows that this {} leaves all but a few elements as they are",
        "apply it only to the slice that changes, if the others keep their values",
    ),
    "walked": (
        "this loop's steps together read that many elements",
        "keep its result up to date from the slice that changes, or read only that slice",
    ),
    "updated": (
        "this loop's steps together write that many elements",
        "update fewer elements in each step of the outer loop",
    ),
}


def find_whole_array_work(program: Program) -> list[Work]:
    found: dict[Instruction, Work] = {}
    for loop, around in _steps(program.module.entry, ()):
        for array in _carried(loop) if loop.opcode == "loop" else ():
            for body in loop.called:
                for inst, inside in _steps(body, (*around, loop)):
                    if inst.opcode == "loop" and inside[-1].attrs.get("made_for") == "blocks":
                        continue  # Its steps are the program's own.
                    if inst not in found and (visit := _whole_visit(inst, array)):
                        found[inst] = _work(loop, array, inside, *visit)
    return sorted(dict.fromkeys(found.values()), key=lambda work: -work.bytes)


def _steps(computation: Computation, around: Nesting) -> Iterator[tuple[Instruction, Nesting]]:
    """At any depth, but for those in branches that only unusual inputs take."""
    for inst in computation.instructions:
        yield inst, around
        for body in usual_bodies(inst) if has_bodies(inst) else ():
            yield from _steps(body, (*around, inst))


def _carried(loop: Instruction) -> list[Shape]:
    outputs = set(_outputs(loop))
    state = (x.shape for n, x in enumerate(loop.operands[: state_size(loop)]) if n not in outputs)
    return sorted({x for x in state if x.size >= MIN_ELEMENTS}, key=lambda x: (-x.bytes, str(x)))


def _outputs(loop: Instruction) -> Iterator[int]:
    """Of a scan. Nothing reads one, and all the steps together write no more than its size."""
    body, condition = loop.attrs["body"], loop.attrs["condition"]
    users, trips = body.users() | condition.users(), trip_count(loop) or math.inf
    for n, (old, new) in enumerate(zip(body.parameters, body.root.operands, strict=False)):
        maker = new.operands[0] if new.opcode == "get-tuple-element" else new
        if users[old] != [maker] or users[new] != [body.root] or users[condition.parameters[n]]:
            continue
        target, readers = old, [maker]
        if maker.opcode == "fusion":
            target = (kernel := maker.called[0]).parameters[maker.operands.index(old)]
            readers = kernel.users()[target]
        updates = [x for x in _updates_in(maker) if x.operands[0] is target]
        if updates and readers == updates and _visited(updates[0])[0][1] * trips <= old.shape.size:
            yield n


def _visited(inst: Instruction) -> list[tuple[Shape, int]]:
    """The arrays that an operation makes or reads, each with how many of its elements."""
    if kind_of(inst) is Kind.UPDATE or inst.opcode in READS:
        part = (inst if inst.opcode in READS else written_parts(inst)[0]).shape
        return [(inst.operands[0].shape, part.size), (part, part.size)]
    shapes = [leaf for x in (inst, *inst.operands) for _, leaf in x.shape.leaves()]
    return [(shape, shape.size) for shape in shapes]


def _is_whole(shape: Shape, count: int, array: Shape) -> bool:
    """Much of an array of that size, or of one with an element for each of its many rows."""
    rows = max(array.dims)
    is_tall = rows * rows > FRACTION * array.size and rows in shape.dims
    return FRACTION * count >= (array.size if shape.size == array.size else math.inf) or (
        is_tall and count >= rows
    )


def _whole_visit(inst: Instruction, array: Shape) -> tuple[Instruction, str] | None:
    """The operation to blame, and its way."""
    if inst.opcode == "loop":
        for way, opcodes in (("updated", UPDATES), ("walked", READS)):
            if FRACTION * _touched(inst, array, opcodes) >= array.size:
                return inst, way
    if kind_of(inst) is Kind.STRUCTURE or has_bodies(inst) or is_view(inst):
        return None
    steps = _made_whole(inst.called[0]) if inst.opcode == "fusion" else [inst]
    whole = [x for x in steps if any(_is_whole(*each, array) for each in _visited(x))]
    if not whole or inst.opcode == "copy":
        return None
    for x in whole:
        if kind_of(x) in (Kind.REDUCTION, Kind.WHOLE):
            return x, "read"
    computing = [x for x in whole if kind_of(x) not in _MOVES and x.opcode != "bitcast-convert"]
    if inst.opcode == "fusion" and all(is_small(x.shape) for x in inst.operands):
        return whole[-1], "filled"
    sized = [x for x in computing if x.shape.dtype is array.dtype] or computing
    return (
        (sized[0], "masked" if sized[0].opcode == "select" else "computed")
        if sized
        else (whole[-1], "moved")
    )


def _touched(loop: Instruction, array: Shape, opcodes: Collection[str]) -> int:
    """By all of a loop's small reads or writes of such an array, if their number is known."""
    total = 0
    for step, around in _steps(loop.attrs["body"], (loop,)):
        for x in _made_whole(step.called[0]) if step.opcode == "fusion" else [step]:
            if x.opcode in opcodes and x.operands[0].shape.size == array.size:
                count, runs = _visited(x)[0][1], runs_in(around) or 0
                total += count * runs if FRACTION * count < array.size else 0
    return total


def _updates_in(inst: Instruction) -> list[Instruction]:
    outputs = outputs_of(inst.called[0].root) if inst.opcode == "fusion" else [inst]
    return [x for x in outputs if kind_of(x) is Kind.UPDATE]


def _made_whole(kernel: Computation) -> list[Instruction]:
    """Its operations, but for those of which it computes only the few elements that it reads."""
    needed = {kernel.root}
    for inst in reversed(kernel.instructions):
        if inst in needed:
            is_part = (
                inst.opcode in READS and FRACTION * inst.shape.size < inst.operands[0].shape.size
            )
            needed.update(inst.operands[is_part:])
    steps = (x for x in kernel.instructions if x in needed and x.opcode != "reshape")
    return [x for x in steps if kind_of(x) is not Kind.STRUCTURE]


def _work(loop: Instruction, array: Shape, around: Nesting, inst: Instruction, way: str) -> Work:
    reason, advice = _WAYS[way]
    visited, reason = line_of(inst, f"all of it {way}"), reason.format(inst.opcode)
    steps = (y for x, _ in _steps(loop.attrs["body"], ()) for y in _updates_in(x))
    update = next((x for x in steps if x.shape == array and x is not inst), None)
    updated = line_of(update, "a slice updated") if update else line_of(loop, "carried by the loop")
    return Work(
        array.bytes,
        str(array),
        frequency_in(around),
        reason,
        advice,
        visited.source,
        updated,
        visited,
    )
