"""A fold of terms that are one number but for a few places reads only those places."""

from __future__ import annotations

from collections.abc import Sequence

from insitu.analysis.combiners import identity_of, plain_opcode
from insitu.analysis.elements import value_of
from insitu.analysis.registers import is_large
from insitu.analysis.subsets import size_of
from insitu.analysis.summaries import has_index_rule
from insitu.analysis.updates import is_update
from insitu.hlo import Instruction, Kind, kind_of
from insitu.hlo.algebra import any_index
from insitu.hlo.shape import S32, other_axes
from insitu.passes.editor import Editor
from insitu.passes.in_place.patches import Differences, dying
from insitu.passes.in_place.places import Place
from insitu.passes.in_place.reading import Reader, read_at
from insitu.passes.patterns import splat_value

MIN_REDUCED = 16  # elements for each one that matters, below which vectors are as fast


def shrink_reductions(b: Editor) -> None:
    sparse = set[Instruction]()
    for inst in b.live():
        if kind_of(inst) is not Kind.REDUCTION:
            sparse.update([inst] if is_large(inst.shape) and _may_be_sparse(inst, sparse) else [])
        elif has_index_rule(inst) and (terms := [x for x in inst.operands if x in sparse]):
            fold, index = inst, any_index(inst.shape.dims)
            if inst.opcode == "dot" and any(value_of(b.summaries.of(x).base) == 0 for x in terms):
                fold = Reader(b, index).fold(inst, b.summaries.reads(inst, index))
            if fold.opcode == "reduce" and (new := _shrunk(b, fold, inst)):
                b.replace(inst, new)


def _may_be_sparse(x: Instruction, sparse: set[Instruction]) -> bool:
    """A quick guess that spares most summaries. Floats are hidden only by a select."""
    if not x.operands or is_update(x):
        is_counter = x.opcode == "iota" or (x.opcode == "constant" and x.shape.dtype.is_integer)
        return is_counter or any(splat_value(y) is not None or y in sparse for y in x.operands[:1])
    given = [y for y in x.operands if is_large(y.shape) and y.opcode != "broadcast"]
    if kind_of(x) is Kind.ELEMENTWISE and x.shape.dtype.is_float and x.opcode != "select":
        return sparse.issuperset(given) and not sparse.isdisjoint(x.operands)
    is_seed = x.opcode in ("pad", "concatenate") and sparse.issuperset(given)
    return has_index_rule(x) and (is_seed or not sparse.isdisjoint(x.operands))


def _shrunk(b: Editor, fold: Instruction, old: Instruction) -> Instruction | None:
    (x, total), (combine,) = fold.operands, fold.called
    opcode, neutral = plain_opcode(combine), identity_of(combine)
    if not opcode or not is_large(x.shape) or (usual := value_of(b.summaries.of(x).base)) is None:
        return None
    is_idempotent = opcode in ("maximum", "minimum", "and", "or")
    if usual != neutral and not is_idempotent:
        return None
    kept = other_axes(x.shape.rank, fold.attrs["dimensions"])
    found = Differences(b, x, None, kept)
    if MIN_REDUCED * sum(map(size_of, found.subsets)) > x.shape.size or found.provisos is None:
        return None
    unmade, places = dying(b, old, None) | dying(b, x, None) | found.arrays, found.places()
    if any(a not in p.batching and p.greatest(a) for p in places for a in kept):
        return None
    total = b.broadcast(b.map(opcode, total, b.full(total.shape, usual)), fold.shape.dims)
    for place, is_first in zip(places, _first_visits(b, places, x), strict=True):
        values = read_at(b, place, x, unmade)
        if is_first and not is_idempotent:
            values = b.map("select", is_first, values, b.full(values.shape, neutral))
        count = len(place.batch)
        own = [place.batching.index(a) if a in place.batching else count + a for a in kept]
        part = b.reduce(opcode, values, other_axes(values.shape.rank, own), neutral)
        total = b.map(opcode, total, b.transpose(part, map(sorted(own).index, own)))
    return found.provided(total, old, unmade)


def _first_visits(b: Editor, places: Sequence[Place], x: Instruction) -> list[Instruction | None]:
    """For each place, which of its elements count. One that is in several boxes counts once."""
    if sum(place.boxes for place in places) < 2:
        return [None] * len(places)
    owners, numbers, first = [b.undefined(x.shape.with_dtype(S32))], [], 0
    for place in places:
        shape = owners[0].shape.with_dims(place.dims)
        box = b.iota(shape, len(place.batch) - 1) if place.batch else b.full(shape, 0)
        numbers.append(b.map("add", box, b.full(shape, first)))
        owners.append(place.put(b, owners[-1], numbers[-1]))
        first += place.boxes
    found = (read_at(b, place, owners[-1], owners[1:]) for place in places)
    return [b.map("compare", *pair, direction="EQ") for pair in zip(found, numbers, strict=True)]
