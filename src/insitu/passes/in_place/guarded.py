"""Updates under a `select`, which `vmap`, `jnp.where` and checkpointed loops produce."""

from __future__ import annotations

from insitu.analysis.combiners import neutral_number
from insitu.analysis.registers import is_large
from insitu.analysis.updates import SET, elements_written, is_update, since_common_version
from insitu.hlo import Instruction
from insitu.passes.editor import Editor
from insitu.passes.in_place.places import write_of
from insitu.passes.in_place.reading import read_at
from insitu.passes.tidy import compact


def guard_updates(b: Editor, select: Instruction) -> Instruction | None:
    """select(p, update(x, u, i), x) is update(x, select(slice(p, i), u, slice(x, i)), i).

    Either side may be any chain of updates of x. Each element takes one side's, and the other
    side's leave it as it is, so the two chains can follow one another.
    """
    test, first, second = select.operands
    found = is_large(test.shape) and since_common_version(first, second, through_control=False)
    if not found or elements_written(*found[1], *found[2]) >= select.shape.size:
        return None
    array, *chains = found
    for wanted, chain in zip((True, False), chains, strict=True):
        for update in filter(is_update, chain):
            array = guarded(b, update, array, test, wanted)
    return b.reshape(array, select.shape.dims)


def guarded(
    b: Editor, update: Instruction, target: Instruction, test: Instruction, outcome: bool = True
) -> Instruction:
    """Make an update of another target, and only of the elements where a test has this outcome."""
    write = write_of(b, update)
    place, values, mask = write.place, write.values, read_at(b, write.place, test)
    mask, boxes = mask if outcome else b.map("not", mask), range(len(place.batch))
    if boxes and all(axis in boxes for axis in compact(mask)[1]):
        return place.only_where(b, b.narrow(mask, boxes)).put(b, target, values, write.way)
    if write.way == SET:
        unchanged = place.take(b, target)
    else:
        unchanged = b.full(values.shape, neutral_number(write.way, values.shape.dtype) or -0.0)
    return place.put(b, target, b.map("select", mask, values, unchanged), write.way)
