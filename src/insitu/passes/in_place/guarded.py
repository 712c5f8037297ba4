"""Updates under a `select`, which `vmap`, `jnp.where` and checkpointed loops produce."""

from __future__ import annotations

from insitu.analysis.access import keeps_position, reads_what_is_replaced
from insitu.analysis.combiners import neutral_number
from insitu.analysis.registers import is_large
from insitu.analysis.updates import SET, elements_written, is_few, is_update, since_common_version
from insitu.hlo import Instruction
from insitu.hlo.ir import in_order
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
    if not found or (count := elements_written(*found[1], *found[2])) >= select.shape.size:
        return None
    if not compact(test)[1] and not is_few(count, test.shape):
        return None  # One predicate for many elements is better a branch.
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
    place, mask = write.place, read_at(b, write.place, test)
    values = write.values if place.batch else _rebased(b, update, b.reshape(target, place.whole))
    mask, boxes = mask if outcome else b.map("not", mask), range(len(place.batch))
    if boxes and all(axis in boxes for axis in compact(mask)[1]):
        return place.only_where(b, b.narrow(mask, boxes)).put(b, target, values, write.way)
    if write.way == SET:
        unchanged = place.take(b, target)
    else:
        unchanged = b.full(values.shape, neutral_number(write.way, values.shape.dtype) or -0.0)
    return place.put(b, target, b.map("select", mask, values, unchanged), write.way)


def _rebased(b: Editor, update: Instruction, target: Instruction) -> Instruction:
    """New elements that come from those they replace, read from the guarded target instead.

    The two are equal wherever the update takes effect, and the unguarded one need not be made.
    """
    new, local = update.operands[1], dict[Instruction, Instruction]()
    size = new.shape.size
    for x in in_order([new], lambda x: x.operands * (keeps_position(x) and x.shape.size == size)):
        if reads_what_is_replaced(x, update):
            local[x] = b.clone(x, [target, *x.operands[1:]])
        elif keeps_position(x) and not local.keys().isdisjoint(x.operands):
            local[x] = b.clone(x, [local.get(y, y) for y in x.operands])
    return local.get(new, new)
