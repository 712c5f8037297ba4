"""Elementwise work that changes only a few places of an array becomes updates of those places."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from insitu.analysis.registers import is_large
from insitu.hlo import Instruction
from insitu.hlo.ops import UPDATES
from insitu.passes.in_place.chains import can_overwrite, is_needed_after, kept_arrays
from insitu.passes.in_place.editor import Editor, is_elementwise
from insitu.passes.in_place.guarded import guard_updates
from insitu.passes.in_place.places import all_of
from insitu.passes.in_place.reading import Reader
from insitu.passes.in_place.sparse import outline_of
from insitu.passes.in_place.sums import add_sparse_terms
from insitu.passes.in_place.terms import TermFinder

_COMBINERS = (
    *("select", "add", "subtract", "multiply", "divide", "power"),
    *("maximum", "minimum", "and", "or", "xor"),
)


def patch_in_place(b: Editor) -> None:
    kept, suspects, dense = kept_arrays(b), _suspects(b), set[Instruction]()
    for inst in b.live(_COMBINERS):
        if inst not in suspects or not is_large(inst.shape) or not is_elementwise(inst):
            continue
        new = guard_updates(b, inst) if inst.opcode == "select" else None
        if not new and (found := add_sparse_terms(b, inst)):
            new = _provided(b, inst, found[0], found[1].provisos, found[1].code)
        if not new and inst in kept and not TermFinder(b).of(inst):
            new = _patch(b, inst, dense)
        if new:
            b.replace(inst, new)


def _suspects(b: Editor) -> set[Instruction]:
    """What comes from an update, a pad, a mask or a body by elementwise work and reshapes."""
    found = set()
    for inst in b.live():
        if is_large(inst.shape):
            is_seed = inst.opcode in (*UPDATES, "pad", "get-tuple-element")
            if is_seed or inst.shape.dtype.kind == "pred":
                found.add(inst)
            elif inst.opcode in ("reshape", "broadcast") or is_elementwise(inst):
                if not found.isdisjoint(inst.operands) or inst.opcode == "broadcast":
                    found.add(inst)
    return found


def _patch(b: Editor, inst: Instruction, dense: set[Instruction]) -> Instruction | None:
    outline = outline_of(b, inst, dense)
    base, unmade = outline.rest, outline.unmade
    if base is inst:
        dense.add(inst)
    if not isinstance(base, Instruction) or base is inst or not can_overwrite(b, base):
        return None
    if is_needed_after(b, base, inst, unmade):
        return None
    patched = base
    for place in outline.places:
        values = Reader(b, place, unmade - {base}).read(inst)
        patched = place.put(b, b.reshape(patched, place.whole), values)
    return _provided(
        b, inst, b.reshape(patched, inst.shape.dims), outline.provisos, unmade - {base}
    )


def _provided(
    b: Editor,
    dense: Instruction,
    sparse: Instruction,
    provisos: Iterable[Instruction],
    dense_code: Collection[Instruction],
) -> Instruction:
    """The sparse form if each proviso is zero. An infinite factor spoils the whole array."""
    zeros = [b.compare("EQ", x, b.full(x.shape, 0)) for x in provisos]
    if not zeros:
        return sparse
    tests = [b.reduce("and", zero, range(zero.shape.rank), True) for zero in zeros]
    return b.choose(all_of(b, tests, ()), ([sparse], [dense]), {dense, *dense_code}, True)[0]
