"""A counted loop or a case lists its writes, so that they can be made or undone outside it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from insitu.analysis.loops import control_of, result_bodies, trip_count
from insitu.analysis.updates import versions_inside
from insitu.hlo import Computation, Instruction
from insitu.hlo import algebra as a
from insitu.hlo.shape import PRED, S32, array_shape
from insitu.passes.control import add_result, log
from insitu.passes.editor import Editor
from insitu.passes.in_place.places import Place, Write, listed
from insitu.passes.in_place.reading import Reader

Note = Callable[[Editor, Instruction], list[Write]]  # the entries for one version of the array


def journal(b: Editor, result: Instruction, note: Note) -> list[Write]:
    """The entries of every step, earliest first. `elements_written` must be finite."""
    control, found = result.operands[0], []
    for body, chain in zip(result_bodies(control), versions_inside(result), strict=True):
        entries: list[Write] = []
        with b.inside(body) as inner:
            for x in reversed(chain):
                entries += (journal(inner, x, note) if control_of(x) else []) + note(inner, x)
            if not entries:
                continue
            write = joined(inner, entries)
        if trips := trip_count(control):
            found.append(_in_all_steps(b, control, trips, write))
        else:
            found.append(_if_taken(b, control, body, write))
    return found


def _in_all_steps(b: Editor, loop: Instruction, trips: int, write: Write) -> Write:
    logs, axis = log(b, loop, trips, write.parts), len(write.place.batching)

    def merged(x: Instruction) -> Instruction:
        order, dims = [*range(1, x.shape.rank + 1)], list(x.shape.dims)
        order.insert(axis, 0)
        dims[axis] *= trips
        return b.reshape(b.transpose(logs[x], order), dims)

    return write.mapped(merged)


def _if_taken(b: Editor, case: Instruction, branch: Computation, write: Write) -> Write:
    def handed_out(x: Instruction) -> Instruction:
        given = [x if each is branch else b.inside(each).full(x.shape, 0) for each in case.called]
        return add_result(b, case, given)

    taken, write = handed_out(b.inside(branch).full(array_shape(PRED), 1)), write.mapped(handed_out)
    return replace(write, place=write.place.only_where(b, b.broadcast(taken, write.place.batch)))


def joined(b: Editor, writes: Sequence[Write]) -> Write:
    """One list of boxes that does the same as some writes in turn. They have one `way`."""
    if len({(w.place.whole, w.place.sizes, w.place.batching) for w in writes}) > 1:
        width = math.gcd(*(_run_length(write.place) for write in writes))
        writes = [_in_rows(b, write, width) for write in writes]
    place = replace(listed(b, [write.place for write in writes]), in_order=True)
    parts = [b.reshape(w.values, (*place.batch[:-1], w.place.boxes, *place.sizes)) for w in writes]
    return Write(place, b.concatenate(parts, len(place.batching)), writes[0].way)


def _run_length(place: Place) -> int:
    """Of the last axes, as far as a box has all of them."""
    cut = (axis + 1 for axis in range(len(place.whole)) if place.greatest(axis))
    return math.prod(place.whole[max(cut, default=0) :])


def _in_rows(b: Editor, write: Write, width: int) -> Write:
    """As a write of whole rows, to the same elements in rows of another width."""
    place, count = write.place, write.values.shape.size // width
    (number,) = variables = a.any_index((count,), "place")
    element = a.unflattened(number * width, place.dims)
    row = a.flattened(place.index(b, element), place.whole) // width
    for axis, x in enumerate(place.corner(b, element[: len(place.batch)]) if place.drops else ()):
        row = a.select(a.within(x, 0, place.greatest(axis)), row, a.number(-1))
    starts, whole = (Reader(b, variables).integer(row, S32), None), math.prod(place.whole)
    rows = Place((whole // width, width), (1, width), starts, (count,), drops=True)
    return Write(rows, b.reshape(write.values, rows.dims), write.way)
