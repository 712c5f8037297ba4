"""Updates under a `select`, which `vmap`, `jnp.where` and checkpointed loops produce."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from insitu.analysis.access import window_of
from insitu.analysis.combiners import neutral_number
from insitu.analysis.registers import is_large
from insitu.hlo import Instruction
from insitu.passes.editor import Editor, compact, is_elementwise
from insitu.passes.in_place.chains import since_common_version
from insitu.passes.in_place.places import SET, Write, write_of, written_size
from insitu.passes.in_place.reading import read_at

MAX_CHAIN = 256
MAX_DEPTH = 8


def guard_updates(b: Editor, select: Instruction) -> Instruction | None:
    """select(p, update(x, u, i), x) is update(x, select(slice(p, i), u, slice(x, i)), i).

    Either side may be any chain of updates of x. Each element takes one side's, and the other
    side's leave it as it is, so the two chains can follow one another.
    """
    test, *sides = select.operands
    found = is_large(test.shape) and since_common_version(sides[0], sides[1], MAX_CHAIN)
    if not found:
        return None
    current, *chains = found
    updates = [[step for step in chain if step.opcode != "reshape"] for chain in chains]
    if sum(written_size(update) for chain in updates for update in chain) >= select.shape.size:
        return None
    for wanted, chain in zip((True, False), updates, strict=True):
        for update in chain:
            current = b.reshape(current, update.shape.dims)
            write = write_of(b, update)
            mask = read_at(b, write.place, test)
            mask = mask if wanted else b.map("not", mask)
            if update.opcode == "dynamic-update-slice":
                write = replace(write, values=_rebased(b, write.values, update, current, MAX_DEPTH))
            current = masked(b, write, mask, current).onto(b, current)
    return b.reshape(current, select.shape.dims)


def masked(b: Editor, write: Write, mask: Instruction, target: Instruction) -> Write:
    """The write, with no effect on the elements where the mask is false."""
    place, values = write.place, write.values
    boxes: Collection[int] = range(len(place.batch))
    if place.batch and all(axis in boxes for axis in compact(mask)[1]):
        return replace(write, place=place.only_where(b, b.narrow(mask, list(boxes))))
    if write.way == SET:
        idle = place.take(b, target)
    else:
        identity = neutral_number(write.way, values.shape.dtype)
        idle = b.full(values.shape, -0.0 if identity == 0 else identity)
    return replace(write, values=b.map("select", mask, values, idle))


def _rebased(
    b: Editor, x: Instruction, update: Instruction, target: Instruction, depth: int
) -> Instruction:
    """New elements that come from those they replace, read from the guarded target instead.

    The two are equal wherever the update takes effect, and the unguarded one need not be made.
    """
    if x.operands[:1] == update.operands[:1] and x.opcode in ("slice", "dynamic-slice"):
        return b.clone(x, [target, *x.operands[1:]]) if window_of(x) == window_of(update) else x
    if not depth or not (x.opcode == "reshape" or is_elementwise(x)):
        return x
    operands = [_rebased(b, operand, update, target, depth - 1) for operand in x.operands]
    return x if operands == x.operands else b.clone(x, operands)
