"""select(p, loop(x), x) runs a short loop on x itself, where `idle` cannot keep members out of it.

The loop logs what it overwrites, and a second loop puts that back where the old array is chosen.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from insitu.analysis.loops import trip_count
from insitu.analysis.registers import is_large
from insitu.hlo import Instruction
from insitu.hlo.builder import build
from insitu.passes.in_place.chains import (
    can_overwrite,
    is_needed_after,
    since_common_version,
    versions,
)
from insitu.passes.in_place.editor import Editor, compact
from insitu.passes.in_place.guarded import masked
from insitu.passes.in_place.places import Place, Write, is_few, is_update, place_of, written_size
from insitu.passes.in_place.reading import Reader

MAX_CHAIN = 32


def undo_where_unwanted(b: Editor) -> None:
    for select in b.live(["select"]):
        test, first, second = select.operands
        source, axes = compact(test)
        if not is_large(select.shape) or not axes or not is_few(source.shape.size, select.shape):
            continue
        found = since_common_version(first, second, MAX_CHAIN, through_control=True)
        if not found or (found[1] and found[2]):
            continue
        old, steps = found[0], found[1] or found[2]
        if all(map(is_update, steps)) or not all(x.shape == select.shape for x in steps):
            continue
        if not is_few(sum(map(_logged_size, steps)), select.shape) or not can_overwrite(b, old):
            continue
        writer = steps[0] if is_update(steps[0]) else steps[0].operands[0]
        if is_needed_after(b, old, writer) or is_needed_after(b, steps[-1], select):
            continue
        unwanted, array = b.map("not", test) if found[1] else test, steps[-1]
        for step in reversed(steps):
            if is_update(step):
                array = _restored(b, _inverse(b, step), unwanted, array)
            else:
                array = _undo_loop(b, step, unwanted, array)
        b.replace(select, array)


def _updates_in(result: Instruction) -> list[Instruction]:
    """What a loop's body does to an element of the state, latest first."""
    following = result.operands[0].attrs["body"].root.operands[result.attrs["index"]]
    return [x for x in versions(following) if x.opcode != "parameter"]


def _logged_size(step: Instruction) -> int:
    """The whole array's, if the step's writes cannot be counted in advance."""
    if is_update(step):
        return written_size(step)
    trips = step.opcode == "get-tuple-element" and trip_count(step.operands[0])
    if not trips or not all(map(is_update, _updates_in(step))):
        return step.shape.size
    return trips * sum(map(written_size, _updates_in(step)))


def _inverse(b: Editor, update: Instruction) -> Write:
    place = place_of(b, update)
    return Write(place, place.take(b, update.operands[0]))


def _restored(b: Editor, write: Write, unwanted: Instruction, array: Instruction) -> Instruction:
    return masked(b, write, Reader(b, write.place).read(unwanted), array).onto(b, array)


def _undo_loop(
    b: Editor, result: Instruction, unwanted: Instruction, array: Instruction
) -> Instruction:
    loop, (source, axes) = result.operands[0], compact(unwanted)
    trips = trip_count(loop)
    assert trips
    places, logs = _keep_logs(b, result, trips)
    operands = [b.index(trips), array, source, *logs]
    shapes = [x.shape for x in operands]
    test = build(shapes, lambda c, xs: c.compare("GT", xs[0], c.index(0)), "condition", b.origin)
    body = build(shapes, lambda c, xs: c.op("tuple", *xs[:2]), "undo", b.origin)
    inner, (left, current, source, *logs) = Editor(body), body.parameters
    inner.origin = b.origin
    row, mask = (
        inner.op("add", left, inner.index(-1)),
        inner.broadcast(source, array.shape.dims, axes),
    )
    entries = (inner.row(log, row) for log in logs)
    for place in places:
        current = _restored(inner, _logged_write(place, entries), mask, current)
    inner.set_operands(body.root, [row, current])
    inner.finish_edits()
    return b.element(b.op("loop", *operands, condition=test, body=body), 1)


def _keep_logs(b: Editor, result: Instruction, trips: int) -> tuple[list[Place], list[Instruction]]:
    """Make the loop stack each update's starts and old elements. The latest update's come first."""
    loop = result.operands[0]
    scout = Editor(loop.attrs["body"])
    writes = [_inverse(scout, update) for update in _updates_in(result)]
    entries = [x for write in writes for x in (*filter(None, write.place.starts), write.values)]
    logs = b.log(loop, trips, entries)
    return [write.place for write in writes], [logs[x] for x in entries]


def _logged_write(place: Place, entries: Iterator[Instruction]) -> Write:
    starts = tuple(start and next(entries) for start in place.starts)
    return Write(replace(place, starts=starts), next(entries))
