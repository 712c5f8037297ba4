"""Turns the result of a counted loop or a case into an update of the array that it was given."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from insitu.analysis.access import window_of
from insitu.analysis.loops import control_of, state_size
from insitu.analysis.registers import is_large
from insitu.analysis.updates import SET, is_update, operand_behind, reads_little, versions_inside
from insitu.hlo import Builder, Instruction, Module
from insitu.hlo.builder import Values, build, with_own_bodies
from insitu.hlo.ops import FILLS, has_effect
from insitu.passes.dead_code import remove_dead_code
from insitu.passes.editor import Editor
from insitu.passes.in_place.journals import journal
from insitu.passes.in_place.places import Place, Write, place_of, write_of, written
from insitu.passes.in_place.reading import read_at
from insitu.passes.patterns import without_reshapes


def hoist_writes(b: Editor, result: Instruction) -> None:
    """If a loop also reads the array, it gets one in which only what it touches is filled in."""
    control, number, b.origin = result.operands[0], operand_behind(result), result.origin
    assert number is not None
    steps, before = list(_steps(result)), control.operands[number]
    has_loop = any(x.operands[0].opcode == "loop" for x in steps if control_of(x))
    if places := has_loop and not has_effect(control) and _touched_in_advance(b, result):
        filled = (Write(place, read_at(b, place, before)) for place in places)
        b.set_operand(control, number, written(b, b.undefined(before.shape), filled))
    adds = all(_addend(b, x) for x in steps if is_update(x))
    after = written(b, before, journal(b, result, partial(_entry, adds)))
    b.replace(result, b.reshape(after, result.shape.dims))


def _steps(x: Instruction) -> Iterator[Instruction]:
    yield x
    for chain in versions_inside(x) if control_of(x) else ():
        yield from (y for step in chain for y in _steps(step))


def _entry(adds: bool, b: Editor, x: Instruction) -> list[Write]:
    if not is_update(x):
        return []
    write = write_of(b, x)
    if addend := adds and _addend(b, x):
        return [Write(write.place, addend, "add")]
    return [write if write.way == SET else Write(write.place, write.place.take(b, x))]


def _addend(b: Editor, update: Instruction, new: Instruction | None = None) -> Instruction | None:
    """What an update adds to its place, if that is all that it does."""
    if update.opcode == "scatter":
        return write.values if (write := write_of(b, update)).way == "add" else None
    new, window = new or update.operands[1], window_of(update)
    olds = [without_reshapes(x) for x in new.operands]
    is_old = [x.operands[:1] == update.operands[:1] and window_of(x) == window for x in olds]
    if new.opcode == "add" and any(is_old):
        return new.operands[is_old[0]]
    if new.opcode == "reshape":
        return (x := _addend(b, update, new.operands[0])) and b.reshape(x, new.shape.dims)
    if new.opcode == "select" and is_old[2] and (x := _addend(b, update, new.operands[1])):
        return b.select(new.operands[0], x, b.full(x.shape, -0.0))
    return None


def _touched_in_advance(b: Editor, result: Instruction) -> list[Place] | None:
    """Where a control is going to touch an array, found by a copy of it that only finds that."""
    control, strays = result.operands[0], list[Instruction]()

    def twin(c: Builder, given: Values) -> Instruction:
        pairs = zip(control.operands, given, strict=True)  # Constants settle the trip count.
        given = [
            c.clone(x, []) if x.opcode == "constant" and not x.shape.rank else y for x, y in pairs
        ]
        results = c.elements(c.clone(with_own_bodies(control), given))
        return c.op("tuple", results[result.attrs["index"]])

    def touched(c: Editor, x: Instruction) -> list[Write]:
        uses = [] if x.opcode == "reshape" else c.uses(x)
        whole = [
            y for y, view in uses if not reads_little(y, view) for z in y.operands if z is view
        ]
        strays.extend(whole[1:])  # One makes the next version, or returns the last.
        places = (place_of(c, y) for y, view in uses if is_update(y) or reads_little(y, view))
        return [Write(place, c.full(x.shape.with_dims(place.dims), 0)) for place in places]

    code = build((x.shape for x in control.operands), twin, "places", b.origin)
    with b.inside(code) as scout:
        writes = journal(scout, code.root.operands[0], touched)
        scout.set_operands(code.root, [x for write in writes for x in write.parts[:-1]])
    remove_dead_code(module := Module("places", code))
    loops = (x for each in module.computations for x in each.instructions if x.opcode == "loop")
    carried = [x for loop in loops for x in loop.operands[: state_size(loop)] if is_large(x.shape)]
    is_steered = code.users()[code.parameters[operand_behind(result) or 0]]
    if strays or is_steered or any(x.opcode not in FILLS for x in carried):
        return None
    starts = dict(zip(code.root.operands, b.inline(code, control.operands).operands, strict=True))
    return [write.mapped(lambda x: starts.get(x, x)).place for write in writes]
