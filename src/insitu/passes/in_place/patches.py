"""An array that equals an earlier one but for a few places becomes updates of that one.

The new elements are what the program's own operations give at those places. All are computed before
any is written, so places may overlap.
"""

from __future__ import annotations

import heapq
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from insitu.analysis.combiners import identity_of, plain_opcode
from insitu.analysis.elements import value_of
from insitu.analysis.registers import is_large
from insitu.analysis.subsets import modest_bounds, size_of, subsets_where
from insitu.analysis.summaries import Summaries, Visit, has_index_rule, whole_array
from insitu.hlo import Instruction, Kind, kind_of
from insitu.hlo.algebra import Index, any_index, flattened
from insitu.hlo.shape import S32, other_axes
from insitu.passes.editor import Editor, compact
from insitu.passes.in_place.chains import (
    alike_descendants,
    can_overwrite,
    is_built_on_zeros,
    is_needed_after,
    kept_arrays,
    reads_little,
    uses,
)
from insitu.passes.in_place.guarded import guard_updates
from insitu.passes.in_place.places import Place, all_of, is_few, is_update, merged
from insitu.passes.in_place.reading import Reader, Scratch, place_around, read_at
from insitu.passes.patterns import splat_value, without_reshapes

MIN_REDUCED = 16  # elements for each one that matters, below which vectors are as fast
Visits = Sequence[Visit]


def patch_in_place(b: Editor) -> None:
    kept = kept_arrays(b)
    sources = [
        x for x in b.live() if x in b.owned or is_update(x) or x.opcode == "get-tuple-element"
    ]
    for inst in alike_descendants(b, sources):
        new = guard_updates(b, inst) if inst.opcode == "select" else None
        if not new and inst in kept:
            new = patched(b, inst, {})
        if new:
            b.replace(inst, new)


def patched(
    b: Editor, inst: Instruction, confined: Mapping[Instruction, Sequence[Place]]
) -> Instruction | None:
    dims, base = inst.shape.dims, latest_version(b.summaries, inst)
    if not base:
        return None
    index = any_index(dims)
    visits = list(b.summaries.visits(inst, base))
    if is_update(inst) and all(x is inst or x.opcode == "reshape" for x, *_ in visits):
        return None
    subsets, provisos = _subsets(b, visits, index), _provisos(b, visits)
    if not is_few(sum(map(size_of, subsets)), inst.shape) or provisos is None:
        return None
    if not subsets and not provisos:
        return b.reshape(base, dims)
    dying = _dying(b, inst, base) | {x.operands[0] for x in confined}
    # A base that is still to be computed takes the rest in the same pass, unless that has updates.
    is_stored = kind_of(without_reshapes(base)) in (Kind.STRUCTURE, Kind.UPDATE)
    if not (is_stored or any(is_update(x) for x, *_ in visits)) or is_built_on_zeros(base):
        return None
    if not can_overwrite(b, base) or is_needed_after(b, base, inst, dying):
        return None
    rivals = (user for user, _ in uses(b, without_reshapes(base)) if user not in dying)
    if provisos and any(user.opcode == "select" and b.depends(user, inst) for user in rivals):
        return None  # That select is better done under the same proviso.
    unmade, own = dying | {x for x, *_ in visits}, flattened(index, dims)
    moved = {x for x, at, _ in visits if flattened(at, x.shape.dims) != own}
    alike = {
        x
        for x, *_ in visits
        if x.shape.with_dims(dims) == inst.shape and x.shape.size == inst.shape.size
    }
    scratch = Scratch(base, alike - moved, confined)
    places = merged(b, [place_around(b, subset, dims) for subset in subsets])
    values = [read_at(b, place, inst, unmade, scratch) for place in places]
    patched = b.reshape(scratch.array, dims)
    for place, new in zip(places, values, strict=True):
        patched = place.put(b, patched, new)
    return _provided(b, inst, patched, provisos, unmade)


def latest_version(summaries: Summaries, inst: Instruction) -> Instruction | None:
    """The last array through which all that an array has of its base comes, each in its place."""
    first = whole_array(summaries.of(inst).base, inst.shape.dims)
    if not first or first is inst or first.shape.dtype is not inst.shape.dtype:
        return None
    frontier, seen = [(0, 0, inst)], {inst}
    while frontier:
        *_, x = heapq.heappop(frontier)
        is_whole = whole_array(summaries.of(x).base, x.shape.dims) is first
        if x is not inst and is_whole and (x is first or not frontier):
            if x is first or is_update(y := without_reshapes(x)) or y in summaries.entered:
                return x
        for operand in (summaries.operands(x)[read.operand] for read in summaries.mattering(x)):
            if operand not in seen and first in summaries.of(operand).base.arrays:
                seen.add(operand)
                heapq.heappush(frontier, (-summaries.number(operand), len(seen), operand))
    return None


def _subsets(b: Editor, visits: Visits, index: Index, whole: Index = ()) -> list[Index]:
    tests = dict.fromkeys(test for visit in visits for test in b.summaries.exceptions(visit))
    return list(dict.fromkeys(x for test in tests for x in subsets_where(test, index, whole)))


def _provisos(b: Editor, visits: Visits) -> list[Instruction] | None:
    """What must be zero for the summaries to hold. None if that is known to fail."""
    found = []
    for x in dict.fromkeys(x for x, *_ in visits):
        summary = b.summaries.of(x)
        for array in summary.modest:
            low, high = (b.full(array.shape, n) for n in modest_bounds(array.shape.dtype))
            found.append(b.op("subtract", array, b.op("clamp", low, array, high)))
        if summary.factor:
            opcode, source = (
                "divide" if x.opcode == "divide" else "multiply",
                compact(summary.factor)[0],
            )
            if (value := splat_value(source)) is None:
                found.append(b.op(opcode, b.full(source.shape, 0), source))
            elif not np.isfinite(value) or (opcode == "divide" and not value):
                return None
    return list(dict.fromkeys(found))


def _dying(b: Editor, top: Instruction, base: Instruction | None) -> set[Instruction]:
    """The large work that is only done for an instruction, or to be read in a few places."""
    dying, pending = {top}, list(top.operands)
    while pending:
        x = pending.pop()
        if x in dying or x is base or not is_large(x.shape) or not has_index_rule(x):
            continue
        is_cheap = (
            kind_of(x) is not Kind.REDUCTION
            or whole_array(b.summaries.of(x).base, x.shape.dims) is not x
        )
        if is_cheap and all(user in dying or reads_little(user, x) for user in b.users.get(x, ())):
            dying.add(x)
            pending += x.operands
    return dying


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


def shrink_reductions(b: Editor) -> None:
    """A fold of terms that are one number but for a few places reads only those places."""
    sparse = set[Instruction]()  # Only a mask, an update or padding can start one.
    for inst in b.live():
        is_seed = inst.opcode in ("iota", "constant", "pad", "concatenate") or is_update(inst)
        if is_large(inst.shape) and (is_seed or not sparse.isdisjoint(inst.operands)):
            if kind_of(inst) is not Kind.REDUCTION and (is_seed or has_index_rule(inst)):
                sparse.add(inst)
    for inst in b.live(["reduce", "dot"]):
        if not has_index_rule(inst) or not any(x in sparse for x in inst.operands):
            continue
        fold, bases = inst, [b.summaries.of(x).base for x in inst.operands]
        if inst.opcode == "dot" and 0 in map(value_of, bases):
            index = any_index(inst.shape.dims)
            fold = Reader(b, index).fold(inst, b.summaries.reads(inst, index))
        if fold.opcode == "reduce" and (new := _shrunk(b, fold, inst)):
            b.replace(inst, new)


def _shrunk(b: Editor, fold: Instruction, old: Instruction) -> Instruction | None:
    (x, total), axes, combine = fold.operands, fold.attrs["dimensions"], fold.called[0]
    usual, opcode = value_of(b.summaries.of(x).base), plain_opcode(combine)
    is_idempotent = opcode in ("maximum", "minimum", "and", "or")
    if (
        usual is None
        or not is_large(x.shape)
        or not (is_idempotent or usual == identity_of(combine))
    ):
        return None
    index, kept = any_index(x.shape.dims), other_axes(x.shape.rank, axes)
    visits = list(b.summaries.visits(x, None))
    subsets, provisos = (
        _subsets(b, visits, index, tuple(index[a] for a in kept)),
        _provisos(b, visits),
    )
    if MIN_REDUCED * sum(map(size_of, subsets)) > x.shape.size or provisos is None or not opcode:
        return None
    unmade = _dying(b, old, None) | _dying(b, x, None) | {each for each, *_ in visits}
    places = merged(b, [place_around(b, subset, x.shape.dims) for subset in subsets])
    if any(a not in p.batching and p.sizes[a] < p.whole[a] for p in places for a in kept):
        return None
    total = b.broadcast(b.map(opcode, total, b.full(total.shape, usual)), fold.shape.dims)
    for place, is_first in zip(places, _first_visits(b, places, x), strict=True):
        values, neutral = read_at(b, place, x, unmade), identity_of(combine)
        if is_first and not is_idempotent:
            values = b.map("select", is_first, values, b.full(values.shape, neutral))
        count = len(place.batch)
        own = [place.batching.index(a) if a in place.batching else count + a for a in kept]
        part = b.reduce(opcode, values, other_axes(values.shape.rank, own), neutral)
        total = b.map(opcode, total, b.transpose(part, map(sorted(own).index, own)))
    return _provided(b, old, total, provisos, unmade)


def _first_visits(b: Editor, places: Sequence[Place], x: Instruction) -> list[Instruction | None]:
    """For each place, which of its elements count. One that is in several boxes counts once."""
    if sum(place.boxes for place in places) < 2:
        return [None] * len(places)
    owners, numbers, first = b.op("undefined", shape=x.shape.with_dtype(S32)), [], 0
    chain = []
    for place in places:
        shape = owners.shape.with_dims(place.dims)
        box = b.iota(shape, len(place.batch) - 1) if place.batch else b.full(shape, 0)
        numbers.append(b.map("add", box, b.full(shape, first)))
        chain.append(owners := place.put(b, owners, numbers[-1]))
        first += place.boxes
    pairs = zip(places, numbers, strict=True)
    return [
        b.map("compare", read_at(b, place, owners, chain), n, direction="EQ") for place, n in pairs
    ]
