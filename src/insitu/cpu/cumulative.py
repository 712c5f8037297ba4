"""The `cumulate` routine: running totals along one axis, in one pass over memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from insitu.analysis.combiners import plain_opcode
from insitu.codegen.combiner import ACCUMULATORS, MAX_CHAIN, Combiner
from insitu.codegen.elementwise import convert
from insitu.codegen.function import Values
from insitu.codegen.index import Affine
from insitu.codegen.memory import Memory
from insitu.cpu.launch import Routine, Share, Site, launch
from insitu.hlo import Instruction
from insitu.hlo.shape import F32, F64, array_shape

COLUMNS_PER_UNIT = 1024


class _Totals:
    """The arrays as [outer, length, inner], inside one call of the kernel."""

    def __init__(self, inst: Instruction, share: Share) -> None:
        self.f, (axis,) = share.f, inst.attrs["dimensions"]
        shapes = [x.shape for x in inst.operands] + [leaf for _, leaf in inst.shape.leaves()]
        arrays, count = list(map(Memory, share.arguments, shapes)), len(inst.operands) // 2
        self.inputs, self.results = arrays[:count], arrays[2 * count :]
        self.initial = [scalar.load(Affine()) for scalar in arrays[count : 2 * count]]
        self.length, self.inner = shapes[0].dims[axis], math.prod(shapes[0].dims[axis + 1 :])
        self.width = min(self.f.target.lanes(shape.dtype) for shape in shapes)
        self.is_reverse = inst.attrs["is_reverse"]
        self.combine = Combiner.of(inst.called[0]).combine
        chain = self.length // self.width if self.inner == 1 else self.length
        # A long sum would drift, so it is carried in f64. One in f64 carries what it lost as well.
        is_sum = plain_opcode(inst.called[0]) == "add" and shapes[0].dtype in (F32, F64)
        self.carries_wide = is_sum and chain > 2 * MAX_CHAIN
        self.carries_error = self.carries_wide and shapes[0].dtype is F64

    def row(self, step: Affine, count: int = 1) -> Affine:
        """Where the `count` rows from `step` on begin."""
        return (step * -1 + (self.length - count) if self.is_reverse else step) * self.inner

    def load(self, arrays: Sequence[Memory], at: Affine) -> Values:
        return [array.load(at) for array in arrays]

    def store(self, at: Affine, values: Values) -> None:
        for result, value in zip(self.results, values, strict=True):
            result.store(at, value)

    def start(self, lanes: int) -> Values:
        totals = [convert(x, F64) if self.carries_wide else x for x in self.initial]
        return [x.spread(lanes) for x in totals + [self.f.constant(F64, 0)] * self.carries_error]

    def carry(self, total: Values, values: Values) -> Values:
        if self.carries_error:
            (old, lost), (term,) = total, values
            taken = (new := old + term) - old
            return [new, lost + ((old - (new - taken)) + (term - taken))]
        if self.carries_wide:
            return [total[0] + convert(values[0], F64)]
        return self.combine(total, values)

    def settled(self, total: Values) -> Values:
        if self.carries_error:  # After an infinity, the error is NaN.
            return [total[1].equals(total[1]).select(total[0] + total[1], total[0])]
        return [convert(total[0], F32)] if self.carries_wide else total

    def within_vector(self, values: Values, lanes: int) -> Values:
        for distance in (1 << level for level in range((lanes - 1).bit_length())):
            sources = [n + distance if self.is_reverse else n - distance for n in range(lanes)]
            earlier = [x.shuffle([n % lanes for n in sources]) for x in values]
            picks = [n + lanes * (0 <= source < lanes) for n, source in enumerate(sources)]
            pairs = zip(values, self.combine(earlier, values), strict=True)
            values = [old.shuffle(picks, new.spread(lanes)) for old, new in pairs]
        return values

    def along_memory(self, base: Affine) -> None:
        """Only one operation for each vector waits for the vector before it."""
        total, done = self.start(1 if self.carries_wide else self.width), 0
        for lanes in (self.width, self.length % self.width):
            if not lanes or not (count := (self.length - done) // lanes):
                continue
            total = [x.first_lanes(min(x.lanes, lanes)) for x in total]
            with self.f.loop(0, count, total) as loop:
                step = Affine.of(loop.index, count - 1) * lanes + done
                at = base + self.row(step, lanes) + Affine.each_lane(lanes)
                local = self.within_vector(self.load(self.inputs, at), lanes)
                self.store(at, self.combine(self.settled(loop.state), local))
                last = [0 if self.is_reverse else lanes - 1] * loop.state[0].lanes
                loop.state = list(self.carry(loop.state, [x.shuffle(last) for x in local]))
            total, done = loop.state, done + count * lanes

    def in_registers(self, base: Affine) -> None:
        with self.f.loop(0, self.length, self.start(self.inner)) as loop:
            at = base + self.row(Affine.of(loop.index, self.length - 1))
            at += Affine.each_lane(self.inner)
            loop.state = list(self.carry(loop.state, self.load(self.inputs, at)))
            self.store(at, self.settled(loop.state))

    def row_by_row(self, base: Affine, columns: int) -> None:
        """Each row is added to the row of results before it, which is still in the cache."""
        room = array_shape(F64, (columns,))
        parts = range(self.carries_wide + self.carries_error)
        wide = [Memory(self.f.allocate(room.bytes), room) for _ in parts]

        def add_row(step: Affine, is_first: bool) -> None:
            whole, rest = divmod(columns, self.width)
            for first, count, lanes in ((0, whole, self.width), (columns - rest, 1, rest)):
                if not (count and lanes):
                    continue
                with self.f.loop(0, count) as loop:
                    column = Affine.of(loop.index, count - 1) * lanes + first
                    column += Affine.each_lane(lanes)
                    here, above = (base + column + self.row(step + n) for n in (0, -1))
                    if is_first:
                        total = self.start(lanes)
                    else:
                        total = self.load(wide, column) or self.load(self.results, above)
                    total = self.carry(total, self.load(self.inputs, here))
                    for kept, part in zip(wide, total, strict=False):
                        kept.store(column, part)
                    self.store(here, self.settled(total))

        add_row(Affine(), is_first=True)
        with self.f.loop(0, self.length - 1) as loop:
            add_row(Affine.of(loop.index, self.length - 2) + 1, is_first=False)


def _kernel(inst: Instruction, first: int, blocks: int, columns: int, share: Share) -> None:
    """A unit is one of `blocks` runs of `columns` columns, which begin at column `first`."""
    totals = _Totals(inst, share)
    with share.f.loop(share.begin, share.end, trips=share.units) as loop:
        outer, block = Affine.of(loop.index, share.units - 1).divide(share.f, blocks)
        base = outer * (totals.length * totals.inner) + block * columns + first
        if totals.inner == 1:
            totals.along_memory(base)
        elif totals.inner <= totals.width * ACCUMULATORS:
            totals.in_registers(base)
        else:
            totals.row_by_row(base, columns)


def _emit(site: Site) -> None:
    inst = site.instruction
    dims, (axis,) = inst.operands[0].shape.dims, inst.attrs["dimensions"]
    outer, inner = math.prod(dims[:axis]), math.prod(dims[axis + 1 :])
    whole, rest = divmod(inner, COLUMNS_PER_UNIT)
    for first, blocks, columns in ((0, whole, COLUMNS_PER_UNIT), (inner - rest, 1, rest)):
        if blocks and columns:
            kernel = partial(_kernel, inst, first, blocks, columns)
            launch(site.f, [*site.operands, *site.results], outer * blocks, kernel)


ROUTINES = {"cumulate": Routine(_emit, can_share=lambda _, operand, result: operand == result)}
