"""Reduces short rows a vector's worth at a time, so that they share the shuffles between lanes."""

from __future__ import annotations

from dataclasses import dataclass

from insitu.analysis.access import outputs_of
from insitu.codegen.combiner import Combiner
from insitu.codegen.elemental import Elements
from insitu.codegen.folds import Term, fold_vectors
from insitu.codegen.function import Values
from insitu.codegen.index import Affine
from insitu.codegen.kernel import reduce_row, row_reductions, store_outputs
from insitu.codegen.values import Value, power_above
from insitu.cpu.lanes import resized
from insitu.cpu.nests import Body, Rows
from insitu.hlo import Computation, Instruction, Kind, kind_of
from insitu.hlo.shape import Dims

TERMS = range(11, 257)


def short_row_folds(body: Computation) -> list[Instruction]:
    """A kernel's folds, if all are reductions along a short last axis."""
    folds = [inst for inst in body.instructions if kind_of(inst) is Kind.REDUCTION]
    for inst in folds:
        given, rows = inst.operands[0].shape, inst.shape.leaves()[0][1].size
        if inst.opcode != "reduce" or given.rank - 1 not in inst.attrs["dimensions"]:
            return []
        if given.dims[-1] not in TERMS or given.size > rows * TERMS[-1]:
            return []
    return row_reductions(body.root) or folds * (len(folds) == 1)


@dataclass(frozen=True, kw_only=True)
class RowGroups(Rows):
    """Each row leaves a vector of partial totals on the stack."""

    folds: tuple[Instruction, ...]

    def emit_vector(self, body: Body, outer: list[Affine], vector: Affine) -> None:
        f, index, part = body.e.f, self.index(outer, vector), _Partial(body.e, self.lanes)
        has_rows = bool(row_reductions(body.root))
        outputs = dict(zip(outputs_of(body.root), body.results, strict=True)) if has_rows else {}
        with f.loop(0, vector.lanes) as each:
            row = self.index(outer, vector.at_lane(0) + Affine.of(each.index, vector.lanes - 1))
            if has_rows:
                outputs = reduce_row(part, list(self.folds), row, outputs)
            else:
                part.parts_at(self.folds[0], row.reshaped(self.folds[0].shape.leaves()[0][1].dims))
            rooms = [f.allocate(self.lanes * x.lanes * x.dtype.bytes) for x in part.totals]
            for room, x in zip(rooms, part.totals, strict=True):
                f.store(room.offset(each.index * x.lanes, x.dtype), x)
        pairs = list(zip(rooms, part.combiner.dtypes, strict=True))
        vectors = [
            [f.load(room.offset(n * self.lanes, dtype), dtype, self.lanes) for room, dtype in pairs]
            for n in range(part.totals[0].lanes)
        ]
        totals = [
            x.first_lanes(vector.lanes) for x in _of_each_row(part.combiner, vectors, part.used)
        ]
        folded = [x for fold in self.folds for x in fold.operands[len(fold.operands) // 2 :]]
        initial = list(map(body.e.scalar, folded))
        if not part.combiner.is_identity(*(x.constant for x in initial)):
            totals = list(part.combiner.combine(initial, totals))
        for n, fold in enumerate(self.folds):
            body.e.provide(fold, index, *(totals[n : n + 1] if has_rows else totals))
        if has_rows:
            store_outputs(body.e, outputs, index)
        else:
            body.at(index)


class _Partial(Elements):
    """Its fold has no initial value, and stops at a vector whose first lanes are `used`."""

    def __init__(self, e: Elements, width: int) -> None:
        super().__init__(e.f, e.sources)
        self.width = width

    def fold(
        self,
        combiner: Combiner,
        extents: Dims,
        term: Term,
        lanes: int,
        wide: bool,
        initial: Values | None = None,
    ) -> Values:
        (totals, self.used), *tail = fold_vectors(self.f, combiner, extents, term, self.width)
        size, self.combiner = power_above(self.used), combiner
        self.totals = [resized(x, size) for x in totals]
        for values, count in tail:
            is_used = [n < count for n in range(size)]
            self.totals = _where(combiner, self.totals, [resized(x, size) for x in values], is_used)
        return self.totals


def _where(combiner: Combiner, xs: Values, ys: Values, is_used: list[bool]) -> list[Value]:
    """The two combined, in the lanes of `ys` that are used."""
    lanes = len(is_used)
    combined = [z.spread(lanes) for z in combiner.combine(xs, ys)]
    if all(is_used):
        return combined
    picks = [n + lanes * x for n, x in enumerate(is_used)]
    return [x.shuffle(picks, z) for x, z in zip(xs, combined, strict=True)]


def _of_each_row(combiner: Combiner, vectors: list[list[Value]], used: int) -> Values:
    """A row has as many lanes as there are vectors. Each round halves both."""
    lanes, half = vectors[0][0].lanes, 0

    def halves(xs: Values, ys: Values, first: int) -> Values:
        picks = [n // half * 2 * half + n % half + first for n in range(lanes)]
        return [x.shuffle(picks, y) for x, y in zip(xs, ys, strict=True)]

    while half := len(vectors) // 2:
        is_used = [n % half + half < used for n in range(lanes)]
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [_where(combiner, halves(*x, 0), halves(*x, half), is_used) for x in pairs]
        used = half
    return vectors[0]
