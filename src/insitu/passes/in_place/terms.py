"""Sums of arrays that are zero but for one box, as the gradients of reads are."""

from __future__ import annotations

from insitu.analysis.loops import control_of
from insitu.analysis.registers import is_large
from insitu.analysis.updates import SET, elements_written, is_few, is_update
from insitu.hlo import Instruction
from insitu.hlo.ir import reachable
from insitu.hlo.ops import has_effect
from insitu.passes.editor import Editor
from insitu.passes.in_place.chains import can_take_over
from insitu.passes.in_place.hoisting import addend_of
from insitu.passes.in_place.journals import joined
from insitu.passes.in_place.places import MAX_APART, Place, Write, place_of, write_of, written
from insitu.passes.patterns import splat_value


def _term(b: Editor, x: Instruction) -> Write | None:
    """The write that makes an array from zeros, if no two of its boxes round each other."""
    if x.opcode == "pad" and splat_value(x.operands[1]) == 0:
        inner, padding = x.operands[0], x.attrs["padding"]
        if is_few(inner.shape.size, x.shape) and all(min(p) == p.interior == 0 for p in padding):
            starts = tuple(b.index(p.low) if p.low else None for p in padding)
            return Write(Place(x.shape.dims, inner.shape.dims, starts), inner, "add")
    if not is_update(x) or splat_value(x.operands[0]) != 0 or elements_written(x) >= x.shape.size:
        return None
    write = write_of(b, x)
    is_apart = write.place.boxes == 1 or x.attrs.get("unique_indices")
    is_exact = write.way == "add" and not x.shape.dtype.is_float
    is_term = is_exact or (is_apart and write.way in (SET, "add"))
    return Write(write.place, write.values, "add") if is_term else None


def add_terms(b: Editor) -> None:
    """One term goes straight into an array. A long run of them becomes one list of boxes."""
    for inst in b.live(["add"], backwards=True):
        if not is_large(inst.shape) or inst.shape.dtype.kind == "pred":
            continue
        rest, writes = inst, list[Write]()
        while rest.opcode == "add" and (rest is inst or len(b.users[rest]) == 1):
            found = ((x, _term(b, y)) for x, y in (rest.operands, rest.operands[::-1]))
            if not (pair := next(((x, write) for x, write in found if write), None)):
                break
            rest, writes = pair[0], [pair[1], *writes]
        if first := _term(b, rest):
            rest, writes = b.full(inst.shape, 0), [first, *writes]
        if splat_value(rest) == 0:
            if len(writes) > MAX_APART:
                b.replace(inst, written(b, rest, [joined(b, writes)]))
        elif writes and b.summaries.of(rest).base.arrays and can_take_over(b, rest, inst):
            b.replace(inst, written(b, rest, writes))


def count_inside(b: Editor) -> None:
    """A loop that only adds to integer zeros is given the array that they are added to next."""
    for inst in b.live(["add"]):
        is_exact = is_large(inst.shape) and inst.shape.dtype.is_integer
        for total, result in (inst.operands, inst.operands[::-1]) if is_exact else ():
            loop = control_of(result)
            if loop and b.users[result] == [inst] and _only_counts(loop, result.attrs["index"]):
                if can_take_over(b, total, inst) and not b.depends(total, loop):
                    b.set_operand(loop, result.attrs["index"], total)
                    b.replace(inst, result)
                    break


def _only_counts(loop: Instruction, index: int) -> bool:
    if loop.opcode != "loop" or splat_value(loop.operands[index]) != 0 or has_effect(loop):
        return False
    b, condition = Editor(body := loop.attrs["body"]), loop.attrs["condition"]
    old, others = body.parameters[index], [*body.root.operands, condition.root]
    x = others.pop(index)
    while (addend := is_update(x) and addend_of(b, x)) or x.opcode in ("add", "reshape"):
        if addend:
            x, *terms = x.operands[0], addend, *filter(None, place_of(b, x).starts)
        else:
            *terms, x = sorted(x.operands, key=lambda y: b.depends(y, old))
        others += terms
    return x is old and {old, condition.parameters[index]}.isdisjoint(reachable(others))
