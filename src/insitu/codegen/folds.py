"""Elements that fold many others: each is a loop nest with accumulators."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

from insitu.analysis.access import is_uniform, keeps_position
from insitu.analysis.reads import reads_of
from insitu.codegen.combiner import ACCUMULATORS, MAX_CHAIN, MAX_LATER_CHAIN, Combiner
from insitu.codegen.function import Function, Values
from insitu.codegen.index import Affine, Index, weighted_sum
from insitu.codegen.places import Access, Operands
from insitu.codegen.values import Value
from insitu.hlo import OPS, Instruction, Kind, kind_of
from insitu.hlo.ir import reachable
from insitu.hlo.ops import PRODUCTS
from insitu.hlo.shape import PRED, Dims, other_axes, row_major_strides

MAX_UNROLLED_TERMS = 4
CHEAP_TERM = 3  # in cycles for each vector
Term = Callable[[list[Affine]], Values]


class Folder(Operands, Protocol):
    @property
    def sources(self) -> Container[Instruction]: ...

    def fold(
        self,
        combiner: Combiner,
        extents: Dims,
        term: Term,
        lanes: int,
        wide: bool,
        initial: Values | None = None,
    ) -> Values: ...


def fold(
    f: Function,
    combiner: Combiner,
    extents: Dims,
    term: Term,
    lanes: int,
    wide: bool,
    initial: Values | None = None,
) -> Values:
    """Combine `term` over a box. It gives `lanes` lanes. If `wide`, the last axis is vectors."""
    width = min(map(f.target.lanes, combiner.dtypes))
    if initial and combiner.is_identity(*(value.constant for value in initial)):
        initial = None
    if not wide or width == 1 or lanes > 1 or not extents:
        return _nest(f, combiner, extents, term, lanes, initial)
    parts = (
        combiner.across_lanes(*part) for part in fold_vectors(f, combiner, extents, term, width)
    )
    return combiner.in_pairs([*filter(None, [initial]), *parts])


def fold_vectors(
    f: Function, combiner: Combiner, extents: Dims, term: Term, width: int
) -> list[tuple[Values, int]]:
    """The totals of the last axis's whole vectors, and of its tail, each with its lanes."""
    *outer, length = extents

    def vectors(first: int, step: int, start: Values | None = None) -> Values:
        def vector(at: list[Affine]) -> Values:
            return term([*at[:-1], at[-1] * step + Affine.each_lane(step) + first])

        return _nest(f, combiner, (*outer, (length - first) // step), vector, step, start)

    whole, several, left = None, width * combiner.accumulators, length % width
    if length >= several:
        whole = combiner.across_lanes(vectors(0, several), several, width)
    if length % several >= width:
        whole = vectors(length - length % several, width, whole)
    parts = [(whole, width)] if whole else []
    return [*parts, (vectors(length - left, left), left)] if left else parts


def _nest(
    f: Function,
    combiner: Combiner,
    extents: Dims,
    term: Term,
    lanes: int,
    initial: Values | None = None,
) -> Values:
    if math.prod(extents) <= MAX_UNROLLED_TERMS:
        places = [
            [Affine(n // s % e) for s, e in zip(row_major_strides(extents), extents, strict=True)]
            for n in range(math.prod(extents))
        ]
        total = initial or term(places.pop(0))
        for place in places:
            total = combiner.combine(total, term(place))
        return total

    group = 1
    if combiner.has_cheap_terms and 1 < lanes <= 2 * f.target.lanes(combiner.dtypes[0]):
        group = max(n for n in range(1, ACCUMULATORS + 1) if extents[-1] % n == 0)
    extents = (*extents[:-1], extents[-1] // group)

    loops = _loops(extents, combiner.rounds)
    identity = combiner.identity or [0] * len(combiner.dtypes)
    blank = [x.spread(lanes) for x in map(f.constant, combiner.dtypes, identity)]
    starts_late = initial is not None and any(each.starts_afresh for each in loops)

    def level(depth: int, at: list[Affine], steps: list[Affine], state: Values) -> Values:
        """`steps` are those taken since the state was blank."""
        if depth == len(loops):
            values = combiner.in_pairs([term([*at[:-1], at[-1] * group + n]) for n in range(group)])
            return taken(state, values, steps)
        axis, count, trips, starts_afresh = loops[depth]
        first, is_even = at[axis] * trips, count % trips == 0
        start = f.index(0) if is_even else first.value(f)
        stop = trips if is_even else (start + trips).minimum(count)
        with f.loop(start, stop, blank if starts_afresh else state, trips) as loop:
            step = Affine.of(loop.index, (trips if is_even else count) - 1)
            place, step = (first + step, step) if is_even else (step, step + first * -1)
            since = [step] if starts_afresh else [*steps, step]
            inner = [*at[:axis], place, *at[axis + 1 :]]
            loop.state = list(level(depth + 1, inner, since, loop.state))
        return taken(state, loop.state, steps) if starts_afresh else loop.state

    def taken(state: Values, values: Values, steps: list[Affine]) -> Values:
        combined = combiner.combine(state, values)
        if combiner.identity or (initial and not starts_late):
            return combined
        is_first = weighted_sum(steps, [1] * len(steps)).within(f, 1)
        return [is_first.select(x, y) for x, y in zip(values, combined, strict=True)]

    start = [x.spread(lanes) for x in initial] if initial and not starts_late else blank
    total = level(0, [Affine()] * len(extents), [], start)
    return combiner.combine(initial, total) if initial and starts_late else total


class _Loop(NamedTuple):
    axis: int
    extent: int  # in steps along the whole axis, of which one run takes `trips`
    trips: int
    starts_afresh: bool  # whether it has a total of its own, which then joins the outer loop's


def _loops(extents: Dims, in_blocks: bool) -> list[_Loop]:
    """Outermost first. In blocks, no total has more terms than a chain may."""
    loops: list[_Loop] = []
    room = MAX_CHAIN if in_blocks else math.prod(extents)
    for axis in reversed(range(len(extents))):
        count = extents[axis]
        while count > room:
            if room < MAX_LATER_CHAIN:
                loops[-1] = loops[-1]._replace(starts_afresh=True)
            else:
                trips = next((n for n in range(room, room // 2, -1) if count % n == 0), room)
                loops.append(_Loop(axis, count, trips, True))
                count = -(-count // trips)
            room = MAX_LATER_CHAIN
        loops.append(_Loop(axis, count, count, False))
        room //= count
    return loops[::-1]


def _runs(axes: Dims) -> list[Dims]:
    """Sorted axes, grouped into runs of neighbours."""
    runs: list[Dims] = []
    for axis in axes:
        if runs and runs[-1][-1] == axis - 1:
            runs[-1] += (axis,)
        else:
            runs.append((axis,))
    return runs


def _initial_values(e: Folder, inst: Instruction) -> list[Value]:
    return [e.scalar(x) for x in inst.operands[len(inst.operands) // 2 :]]


def _reduce(e: Folder, inst: Instruction, index: Index) -> list[Value]:
    inputs, axes = inst.operands[: len(inst.operands) // 2], sorted(inst.attrs["dimensions"])

    def term(place: Index) -> Values:
        return [e.at(x, place) for x in inputs]

    return reduce_together(e, [inst], inputs[0].shape.dims, tuple(axes), index, term, inputs)


def reduce_together(
    e: Folder,
    reductions: Sequence[Instruction],
    dims: Dims,
    reduced: Dims,
    index: Index,
    term: Callable[[Index], Values],
    evaluated: Sequence[Instruction],
) -> list[Value]:
    """Run reductions over the same axes in one loop nest. `term` gives their inputs at a place."""
    combiner = Combiner.joint([Combiner.of(inst.attrs["to_apply"]) for inst in reductions])
    initial = [value for inst in reductions for value in _initial_values(e, inst)]
    strides, kept = row_major_strides(dims), other_axes(len(dims), reduced)
    spans = [index.span(e.f, kept.index(run[0]), kept.index(run[-1]) + 1) for run in _runs(kept)]
    base = weighted_sum(spans, (strides[run[-1]] for run in _runs(kept)))
    # Merged axes make longer vector loops, unless a vector would straddle their rows.
    computed = _computed(evaluated, e)
    is_flat = all(keeps_position(inst) or is_uniform(inst) for inst in computed)
    runs = _runs(reduced) if is_flat else [(axis,) for axis in reduced]
    work = sum(OPS[inst.opcode].cycles for inst in computed if kind_of(inst) is not Kind.MOVEMENT)
    combiner = replace(combiner, has_cheap_terms=work <= CHEAP_TERM)

    def term_at(at: list[Affine]) -> Values:
        return term(Index(dims, base + weighted_sum(at, (strides[run[-1]] for run in runs))))

    extents = tuple(math.prod(dims[axis] for axis in run) for run in runs)
    return list(e.fold(combiner, extents, term_at, index.linear.lanes, True, initial))


def _computed(inputs: Sequence[Instruction], e: Folder) -> set[Instruction]:
    """The instructions on arrays that the inputs are made by."""
    given = {x for x in reachable(inputs, e.sources) if x in e.sources or x.shape.size == 1}
    return reachable(inputs, given) - given


def _fold_by_rule(e: Folder, inst: Instruction, index: Index) -> list[Value]:
    """A product or a sliding window. Padding counts as 0, or as what leaves a total alone."""
    reads, index = reads_of(inst) or (), Index.at(index.dims, index.axes(e.f))
    combiner = Combiner.of(inst.called[0]) if inst.called else Combiner.sum(inst.shape.dtype)
    initial = _initial_values(e, inst) if inst.called else None

    def term(at: list[Affine]) -> Values:
        accesses = [Access(e, inst, read, index, at) for read in reads]
        inside = accesses[0].test()
        if initial:
            pairs = zip(accesses, combiner.identity or initial, strict=True)
            return [inside.select(x.element(), filler) for x, filler in pairs]
        x, y = inside.select(accesses[0].element(), 0), accesses[1].element()
        return [x & y if x.dtype is PRED else x * y]

    extents = tuple(x.count for x in reads[0].over)
    return list(e.fold(combiner, extents, term, index.linear.lanes, not initial, initial))


FOLDS: dict[str, Callable[[Folder, Instruction, Index], list[Value]]] = {
    "reduce": _reduce,
    **dict.fromkeys(["reduce-window", *PRODUCTS], _fold_by_rule),
}
