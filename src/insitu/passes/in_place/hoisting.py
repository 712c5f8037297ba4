"""Turns the result of a counted loop or a case into an update of the array that it was given."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from insitu.analysis.access import reads_what_is_replaced
from insitu.analysis.loops import control_of, integer_value, result_bodies, state_size
from insitu.analysis.registers import is_large
from insitu.analysis.updates import SET, is_update, operand_behind, reads_little, versions_inside
from insitu.hlo import Builder, Instruction, Module
from insitu.hlo.builder import with_own_bodies
from insitu.hlo.ops import FILLS, has_effect
from insitu.passes.dead_code import remove_dead_code
from insitu.passes.editor import Editor
from insitu.passes.in_place.journals import journal
from insitu.passes.in_place.places import Place, Write, place_of, write_of, written
from insitu.passes.in_place.reading import read_at
from insitu.passes.patterns import splat_value, without_reshapes


def hoist_writes(b: Editor, result: Instruction, spare: Instruction | None = None) -> bool:
    """If a loop also reads the array, it gets one in which only what it touches is filled in.

    For a loop that starts from a fill, that is the `spare` one, which is then restored.
    """
    control, number, b.origin = result.operands[0], operand_behind(result), result.origin
    steps = list(_steps(result))
    if number is None or any(_is_read_whole(c, x) for c, x in steps):
        return False
    before, controls = control.operands[number], [control, *(control_of(x) for _, x in steps)]
    is_loop = any(x and x.opcode == "loop" for x in controls) and not has_effect(control)
    places = _touched_in_advance(b, control, result.attrs["index"], number) if is_loop else []
    spare = spare if places and spare and _can_lend(b, spare, control, before) else None
    if places:
        filled = (Write(place, read_at(b, place, before)) for place in places)
        start = b.reshape(spare, before.shape.dims) if spare else b.undefined(before.shape)
        b.set_operand(control, number, written(b, start, filled))
    adds = all(addend_of(c, x) for c, x in steps if is_update(x))
    after = written(b, before, journal(b, result, partial(_entry, adds)))
    b.replace(result, b.reshape(after, result.shape.dims))
    if spare:
        b.hand_on(spare, written(b, result, (Write(x, x.take(b, spare)) for x in places)))
    return True


def _can_lend(b: Editor, x: Instruction, control: Instruction, like: Instruction) -> bool:
    is_alike = (x.shape.size, x.shape.dtype) == (like.shape.size, like.shape.dtype)
    is_apart = not b.depends(x, control) and all(user is not control for user, _ in b.uses(x))
    return is_alike and is_apart and splat_value(like) is not None


def _steps(result: Instruction) -> Iterator[tuple[Editor, Instruction]]:
    """The versions inside a control, at any depth."""
    for body, chain in zip(result_bodies(result.operands[0]), versions_inside(result), strict=True):
        b = Editor(body)
        for x in (x for x in chain if x.opcode != "reshape"):
            yield from [(b, x), *(_steps(x) if control_of(x) else ())]


def _is_read_whole(b: Editor, x: Instruction) -> bool:
    """By anything but what makes the next version, or returns the last."""
    return sum(y.operands.count(view) for y, view in b.uses(x) if not reads_little(y, view)) > 1


def _entry(adds: bool, b: Editor, x: Instruction) -> list[Write]:
    if not is_update(x):
        return []
    write = write_of(b, x)
    if addend := adds and addend_of(b, x):
        return [Write(write.place, addend, "add")]
    return [write if write.way == SET else Write(write.place, write.place.take(b, x))]


def addend_of(b: Editor, update: Instruction, new: Instruction | None = None) -> Instruction | None:
    """What an update adds to its place, if that is all that it does."""
    if update.opcode == "scatter":
        return write.values if (write := write_of(b, update)).way == "add" else None
    new = new or update.operands[1]
    is_old = [reads_what_is_replaced(without_reshapes(x), update) for x in new.operands]
    if new.opcode == "add" and any(is_old):
        return new.operands[is_old[0]]
    if new.opcode == "reshape":
        return (x := addend_of(b, update, new.operands[0])) and b.reshape(x, new.shape.dims)
    if new.opcode == "select" and is_old[2] and (x := addend_of(b, update, new.operands[1])):
        return b.select(new.operands[0], x, b.full(x.shape, -0.0))
    return None


def _touches(b: Editor, x: Instruction) -> list[Write]:
    uses = [] if x.opcode == "reshape" else b.uses(x)
    places = (place_of(b, y) for y, view in uses if is_update(y) or reads_little(y, view))
    return [Write(place, b.full(x.shape.with_dims(place.dims), 0)) for place in places]


def _touched_in_advance(b: Editor, control: Instruction, index: int, number: int) -> list[Place]:
    """Found by a copy of the control that does nothing else, if that needs no array to work in."""
    c = Builder(b.origin)
    given = [(c.parameter(x.shape), x) for x in control.operands]
    operands = [x if integer_value(y) is None else c.clone(y, []) for x, y in given]
    result = c.elements(c.clone(with_own_bodies(control), operands))[index]
    with b.inside(code := c.finish(c.op("tuple", result), "places")) as scout:
        writes = journal(scout, result, _touches)
        scout.set_operands(code.root, [x for write in writes for x in write.parts[:-1]])
    remove_dead_code(module := Module("places", code))
    loops = (x for each in module.computations for x in each.instructions if x.opcode == "loop")
    carried = [x for loop in loops for x in loop.operands[: state_size(loop)] if is_large(x.shape)]
    if code.users()[code.parameters[number]] or any(x.opcode not in FILLS for x in carried):
        return []
    starts = dict(zip(code.root.operands, b.inline(code, control.operands).operands, strict=True))
    return [write.mapped(lambda x: starts.get(x, x)).place for write in writes]
