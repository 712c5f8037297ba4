"""Updates of most of an array that cannot be made in place are better not made as updates."""

from __future__ import annotations

from insitu.analysis.access import elements_read_elsewhere, window_of
from insitu.analysis.registers import is_large
from insitu.hlo import Instruction
from insitu.hlo.attributes import Padding
from insitu.hlo.shape import PRED
from insitu.passes.editor import Editor
from insitu.passes.in_place.chains import can_overwrite
from insitu.passes.patterns import splat_value


def make_interiors_anew(b: Editor) -> None:
    """x.at[1:-1].set(f(x[2:], x[:-2])) is one pass that makes a new array.

    A loop then rotates pointers, where an update would set the old elements aside at every step.
    """
    for update in b.live(["dynamic-update-slice"]):
        (target, interior, *_), window = update.operands, window_of(update)
        if (
            not window
            or not is_large(interior.shape)
            or 2 * interior.shape.size <= update.shape.size
        ):
            continue
        starts = [start for start in window[0] if isinstance(start, int)]
        is_free = can_overwrite(b, target) and not elements_read_elsewhere(update)
        if len(starts) == update.shape.rank and not is_free and target.opcode != "undefined":
            b.replace(update, _surrounded(b, interior, starts, target))


def _surrounded(b: Editor, x: Instruction, starts: list[int], rest: Instruction) -> Instruction:
    spans = zip(starts, x.shape.dims, rest.shape.dims, strict=True)
    padding = tuple(Padding(low, whole - size - low) for low, size, whole in spans)

    def padded(inner: Instruction, filler: Instruction) -> Instruction:
        return b.op("pad", inner, filler, padding=padding)

    if splat_value(rest) is not None:
        return padded(x, rest.operands[0])
    scalar, inside = x.shape.with_dims(()), b.full(x.shape.with_dtype(PRED), True)
    mask = padded(inside, b.full(scalar.with_dtype(PRED), False))
    return b.select(mask, padded(x, b.full(scalar, 0)), rest)
