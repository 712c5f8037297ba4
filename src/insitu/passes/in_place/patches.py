"""An array that equals an earlier one but for a few places becomes updates of that one.

The new elements are what the program's own operations give at those places. All are computed before
any is written, so places may overlap.
"""

from __future__ import annotations

import heapq
from functools import cached_property, partial, reduce

import numpy as np

from insitu.analysis.registers import is_large
from insitu.analysis.subsets import modest_bounds, size_of, subsets_where
from insitu.analysis.summaries import Summaries, has_index_rule, whole_array
from insitu.analysis.updates import is_few, is_update
from insitu.hlo import Instruction, Kind, kind_of
from insitu.hlo.algebra import Index, any_index, flattened
from insitu.hlo.shape import Dims
from insitu.passes.control import choose
from insitu.passes.editor import Code, Editor
from insitu.passes.in_place.chains import alike_descendants, can_take_over, is_stored, kept_arrays
from insitu.passes.in_place.guarded import guard_updates
from insitu.passes.in_place.places import Place, Write, merged, written
from insitu.passes.in_place.reading import Scratch, place_around, read_at
from insitu.passes.in_place.sinking import elements_read
from insitu.passes.patterns import splat_value, without_reshapes
from insitu.passes.tidy import compact


class Differences:
    """Where an array may differ from its base. Each subset has all of the `whole` axes."""

    def __init__(self, b: Editor, x: Instruction, base: Instruction | None, whole: Dims = ()):
        self.b, self.dims, self.whole = b, x.shape.dims, whole
        self.visits = list(b.summaries.visits(x, base))
        self.arrays = dict.fromkeys(visit.array for visit in self.visits).keys()

    @cached_property
    def subsets(self) -> list[Index]:
        index, summaries = any_index(self.dims), self.b.summaries
        tests = dict.fromkeys(test for visit in self.visits for test in summaries.exceptions(visit))
        whole = [index[axis] for axis in self.whole]
        return list(dict.fromkeys(x for test in tests for x in subsets_where(test, index, whole)))

    def places(self) -> list[Place]:
        return merged(self.b, [place_around(self.b, x, self.dims) for x in self.subsets])

    @cached_property
    def provisos(self) -> list[Instruction] | None:
        """What must be zero for the summaries to hold. None if that is known to fail."""
        b, found = self.b, []
        for x in self.arrays:
            for array in b.summaries.of(x).modest:
                low, high = (b.full(array.shape, n) for n in modest_bounds(array.shape.dtype))
                found.append(b.op("subtract", array, b.op("clamp", low, array, high)))
            if factor := b.summaries.of(x).factor:
                opcode = "divide" if x.opcode == "divide" else "multiply"
                source, _ = compact(factor)
                if (value := splat_value(source)) is None:
                    found.append(b.op(opcode, b.full(source.shape, 0), source))
                elif not np.isfinite(value) or (opcode == "divide" and not value):
                    return None
        return list(dict.fromkeys(found))

    def provided(self, sparse: Instruction, dense: Instruction, dense_code: Code) -> Instruction:
        """The sparse form if each proviso is zero. An infinite factor spoils the whole array."""
        b = self.b
        if not self.provisos:
            return sparse
        zeros = (b.compare("EQ", x, b.full(x.shape, 0)) for x in self.provisos)
        tests = (b.reduce("and", zero, range(zero.shape.rank), True) for zero in zeros)
        test = reduce(partial(b.op, "and"), tests)
        return choose(b, test, ([sparse], [dense]), {dense, *dense_code}, fallback=True)[0]


def patch_in_place(b: Editor) -> None:
    kept = kept_arrays(b)
    for inst in alike_descendants(b, [x for x in b.live() if is_stored(b, x)]):
        new = guard_updates(b, inst) if inst.opcode == "select" else None
        if new := new or (_patched(b, inst) if inst in kept else None):
            b.replace(inst, new)


def _patched(b: Editor, inst: Instruction) -> Instruction | None:
    dims, base = inst.shape.dims, latest_version(b.summaries, inst)
    if not base:
        return None
    found, first = Differences(b, inst, base), without_reshapes(base)
    if is_update(inst) and all(x is inst or x.opcode == "reshape" for x in found.arrays):
        return None
    if not is_few(sum(map(size_of, found.subsets)), inst.shape) or found.provisos is None:
        return None
    if not found.subsets and not found.provisos:
        return b.reshape(base, dims)
    # A base that is still to be computed takes the rest in the same pass, unless that has updates.
    is_made = kind_of(first) in (Kind.STRUCTURE, Kind.UPDATE) or any(map(is_update, found.arrays))
    if not is_made or not can_take_over(b, base, inst, unmade := dying(b, inst, base)):
        return None
    rivals = (user for user, _ in b.uses(first) if user not in unmade)
    if found.provisos and any(x.opcode == "select" and b.depends(x, inst) for x in rivals):
        return None  # That select is better done under the same proviso.
    own, unmade = flattened(any_index(dims), dims), unmade | found.arrays
    moved = {x for x, at, _ in found.visits if flattened(at, x.shape.dims) != own}
    alike = {x for x in found.arrays - moved if x.shape.size == inst.shape.size}
    scratch = Scratch(base, {x for x in alike if x.shape.dtype is inst.shape.dtype})
    writes = [Write(place, read_at(b, place, inst, unmade, scratch)) for place in found.places()]
    return found.provided(written(b, b.reshape(scratch.array, dims), writes), inst, unmade)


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


def dying(b: Editor, top: Instruction, base: Instruction | None) -> set[Instruction]:
    """The large work that is only done for an instruction, or to be read in a few places."""
    found, pending = {top}, list(top.operands)
    while pending:
        x = pending.pop()
        if x in found or x is base or not is_large(x.shape) or not has_index_rule(x):
            continue
        if kind_of(x) is Kind.REDUCTION and whole_array(b.summaries.of(x).base, x.shape.dims) is x:
            continue
        counts = (elements_read(user, x) for user in b.users.get(x, ()) if user not in found)
        if all(count is not None and is_few(count, x.shape) for count in counts):
            found.add(x)
            pending += x.operands
    return found
