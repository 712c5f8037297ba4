"""Which arrays of a computation are worth making in place, and what stands in the way."""

from __future__ import annotations

from collections.abc import Iterator

from insitu.analysis.registers import is_large
from insitu.analysis.summaries import has_index_rule
from insitu.analysis.updates import reads_little
from insitu.hlo import Instruction, Kind, kind_of
from insitu.passes.editor import Code, Editor
from insitu.passes.patterns import without_reshapes


def can_take_over(b: Editor, x: Instruction, write: Instruction, ignored: Code = ()) -> bool:
    """Whether a write may have an array's memory: nothing else writes it, or wants it all later."""
    for user, view in b.uses(without_reshapes(x)):
        if user is write or user in ignored or reads_little(user, view) or user.opcode == "select":
            continue
        is_rival = kind_of(user) is Kind.UPDATE and user.operands[0] is view
        if is_rival or user is b.computation.root or b.depends(user, write):
            return False
    return b.can_overwrite(x)


def is_stored(b: Editor, x: Instruction) -> bool:
    return x in b.owned or kind_of(x) is Kind.UPDATE or x.opcode == "get-tuple-element"


def _passes_on(inst: Instruction) -> bool:
    is_read = bool(inst.operands) and reads_little(inst, inst.operands[0])
    return kind_of(inst) not in (Kind.REDUCTION, Kind.WHOLE) and not is_read


def alike_descendants(b: Editor, sources: Code) -> Iterator[Instruction]:
    """What is made from some arrays without a fold, and is as large as one that is stored."""
    large, found = [x for x in b.live() if is_large(x.shape)], set(sources)
    sizes = {(x.shape.size, x.shape.dtype) for x in large if is_stored(b, x)}
    for x in large:
        if not found.isdisjoint(x.operands) and has_index_rule(x) and _passes_on(x):
            found.add(x)
    alike = (x for x in b.live() if x in found and (x.shape.size, x.shape.dtype) in sizes)
    return (x for x in alike if x.opcode != "reshape" and has_index_rule(x))


def kept_arrays(b: Editor) -> set[Instruction]:
    """The large arrays whose elements go on to be the computation's results."""
    kept = {b.computation.root}
    for inst in reversed(b.computation.instructions):
        if inst in kept and _passes_on(inst):
            kept.update(x for x in inst.operands if is_large(x.shape) or x.shape.is_tuple)
    return kept
