"""Reduces columns a few rows at a time, so that memory is read in long runs.

Following each vector of columns down all its rows would defeat the processor's prefetching.
"""

from __future__ import annotations

from dataclasses import dataclass, fields

from insitu.analysis.combiners import is_f32_sum
from insitu.codegen.combiner import MAX_CHAIN, Combiner
from insitu.codegen.elemental import Elements
from insitu.codegen.elementwise import convert
from insitu.codegen.folds import Term
from insitu.codegen.function import Values
from insitu.codegen.index import Affine, Index
from insitu.codegen.values import Value
from insitu.cpu.nests import Body, Rows
from insitu.hlo import Computation, DType, Instruction, Kind, kind_of
from insitu.hlo.shape import F64, Dims
from insitu.machine import Caches

ROWS_PER_SWEEP = 8  # that the prefetcher can follow at once
TOTALS_BYTES = 8 * 1024  # on the stack
MIN_ROW_BYTES, MIN_ROWS = 1024, 24
MIN_CACHEFULS = 8  # of the second cache, that the operands fill


@dataclass(frozen=True, kw_only=True)
class Sweeps(Rows):
    """A step is a strip of columns, whose totals wait on the stack between sweeps."""

    reduction: Instruction

    @staticmethod
    def instead_of(nest: Rows, body: Computation, caches: Caches) -> Sweeps | None:
        """If the kernel's one fold goes down the long rows of an operand that the caches lack."""
        folds = [inst for inst in body.instructions if kind_of(inst) is Kind.REDUCTION]
        if [inst.opcode for inst in folds] != ["reduce"] or nest.lanes == 1 or nest.unrolled > 1:
            return None
        given, axes = folds[0].operands[0].shape, folds[0].attrs["dimensions"]
        if folds[0].shape.leaves()[0][1].dims != nest.dims or given.rank - 1 in axes:
            return None
        sweeps = Sweeps(**{x.name: getattr(nest, x.name) for x in fields(nest)}, reduction=folds[0])
        stored = [x.shape.bytes for x in body.parameters if x.shape.size >= given.size]
        is_long = nest.length * given.dtype.bytes >= MIN_ROW_BYTES and sweeps.rows >= MIN_ROWS
        return sweeps if is_long and sum(stored) >= MIN_CACHEFULS * caches.second else None

    @property
    def rows(self) -> int:
        return self.reduction.operands[0].shape.size // self.reduction.shape.leaves()[0][1].size

    @property
    def dtypes(self) -> list[DType]:
        """Of the totals. So many additions in f32 would drift."""
        is_long = self.rows > MAX_CHAIN * ROWS_PER_SWEEP and is_f32_sum(self.reduction.called[0])
        return [F64] if is_long else [leaf.dtype for _, leaf in self.reduction.shape.leaves()]

    @property
    def strip(self) -> int:
        """In vectors."""
        size = sum(leaf.dtype.bytes for _, leaf in self.reduction.shape.leaves()) * self.lanes
        vectors = self.length // self.lanes
        return -(-vectors // -(-vectors * size // TOTALS_BYTES))

    @property
    def extents(self) -> Dims:
        *outer, vectors = super().extents
        return *outer, -(-vectors // self.strip)

    def emit_step(self, body: Body, at: list[Affine]) -> None:
        f, vectors, dtypes = body.e.f, self.length // self.lanes, self.dtypes
        totals = [f.allocate(self.strip * self.lanes * dtype.bytes) for dtype in dtypes]
        first = (at[-1] * self.strip).value(f)
        stop = (first + self.strip).minimum(vectors)

        def place(vector: Value) -> tuple[Index, Values]:
            columns = Affine.of(vector, vectors - 1) * self.lanes + Affine.each_lane(self.lanes)
            offset = (vector - first) * self.lanes
            slots = [start.offset(offset, x) for start, x in zip(totals, dtypes, strict=True)]
            return self.index(at[:-1], columns), slots

        def load(slots: Values) -> Values:
            return [f.load(slot, x, self.lanes) for slot, x in zip(slots, dtypes, strict=True)]

        sweeps = -(-self.rows // ROWS_PER_SWEEP)
        with f.loop(0, sweeps) as sweep, f.loop(first, stop, trips=self.strip) as vector:
            index, slots = place(vector.index)
            part = _SomeRows(body.e, sweep.index * ROWS_PER_SWEEP, self.rows, load(slots))
            for slot, total in zip(slots, part.parts_at(self.reduction, index), strict=True):
                f.store(slot, total)
        with f.loop(first, stop, trips=self.strip) as vector:
            index, slots = place(vector.index)
            given = (leaf.dtype for _, leaf in self.reduction.shape.leaves())
            body.e.provide(self.reduction, index, *map(convert, load(slots), given))
            body.at(index)


class _SomeRows(Elements):
    """Its fold adds one sweep's rows to the totals of those before `first`."""

    def __init__(self, e: Elements, first: Value, rows: int, before: Values) -> None:
        super().__init__(e.f, e.sources)
        self.first, self.rows, self.before = first, rows, before

    def fold(
        self,
        combiner: Combiner,
        extents: Dims,
        term: Term,
        lanes: int,
        wide: bool,
        initial: Values | None = None,
    ) -> Values:
        assert initial
        f, first = self.f, self.first
        initial = [convert(x, y.dtype) for x, y in zip(initial, self.before, strict=True)]
        before = f.switch(first.equals(0), [lambda: initial, lambda: self.before])
        is_apart = combiner.rounds and combiner.identity  # The sweep's rows meet each other first.
        blank = map(f.constant, combiner.dtypes, combiner.identity or ())
        start = [x.spread(lanes) for x in blank] if is_apart else before
        stop = (first + ROWS_PER_SWEEP).minimum(self.rows)
        with f.loop(first, stop, start, trips=ROWS_PER_SWEEP) as loop:
            row = Index(extents, Affine.of(loop.index, self.rows - 1))
            loop.state = list(combiner.combine(loop.state, term(row.axes(f))))
        if before[0].dtype is not combiner.dtypes[0]:
            return [before[0] + convert(loop.state[0], before[0].dtype)]
        return combiner.combine(before, loop.state) if is_apart else loop.state
