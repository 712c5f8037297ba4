"""Sums of arrays that are zero but for one box, as the gradients of reads are."""

from __future__ import annotations

from functools import reduce

from insitu.analysis.registers import is_large
from insitu.hlo import Instruction
from insitu.passes.editor import Editor
from insitu.passes.in_place.chains import can_overwrite, is_built_on_zeros, is_needed_after
from insitu.passes.in_place.places import (
    MAX_APART,
    SET,
    Write,
    is_update,
    listed,
    padded_place,
    write_of,
    written_size,
)
from insitu.passes.patterns import splat_value


def _term(b: Editor, x: Instruction) -> Write | None:
    """The write that makes an array from zeros, if no two of its boxes round each other."""
    if x.opcode == "pad" and splat_value(x.operands[1]) == 0 and (place := padded_place(b, x)):
        return Write(place, x.operands[0], "add")
    if not is_update(x) or splat_value(x.operands[0]) != 0 or written_size(x) >= x.shape.size:
        return None
    write = write_of(b, x)
    is_once = write.place.boxes == 1 or x.attrs.get("unique_indices")
    is_exact = write.way == "add" and not x.shape.dtype.is_float
    return (
        Write(write.place, write.values, "add")
        if is_exact or (is_once and write.way in (SET, "add"))
        else None
    )


def add_terms(b: Editor) -> None:
    """One term goes straight into an array. A long run of them becomes one list of boxes."""
    for inst in b.live(["add"], backwards=True):
        if not is_large(inst.shape) or inst.shape.dtype.kind == "pred":
            continue
        rest, writes = inst, list[Write]()
        while rest.opcode == "add" and (rest is inst or len(b.users[rest]) == 1):
            found = ((x, _term(b, y)) for x, y in (rest.operands, rest.operands[::-1]))
            if not (pair := next((pair for pair in found if pair[1]), None)):
                break
            rest, writes = pair[0], [*filter(None, pair[1:]), *writes]
        if first := _term(b, rest):
            rest, writes = b.full(inst.shape, 0), [first, *writes]
        forms = {(w.place.sizes, w.place.batching, w.place.drops, w.place.boxes) for w in writes}
        if splat_value(rest) == 0:
            if len(writes) > MAX_APART and len(forms) == 1 and writes[0].place.boxes == 1:
                place = listed(b, [write.place for write in writes])
                dims = (*place.batch[:-1], 1, *place.sizes)
                values = b.concatenate(
                    [b.reshape(w.values, dims) for w in writes], len(place.batching)
                )
                b.replace(inst, place.put(b, rest, values, "add"))
        elif writes and b.summaries.of(rest).base.arrays and can_overwrite(b, rest):
            if not is_needed_after(b, rest, inst) and not is_built_on_zeros(rest):
                b.replace(inst, reduce(lambda x, write: write.onto(b, x), writes, rest))
