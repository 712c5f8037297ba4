"""The loops around the micro-kernel.

for each unit: a block of columns, and a block of rows
    for each pass over a part of the depth
        pack that block of b
        for each tile of rows
            pack it, with the next few
            for each panel of columns: run the micro-kernel
            after every so many passes, add the sums to their totals
            after the last pass, hand those rows to the epilogue
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

from insitu.codegen.combiner import MAX_CHAIN
from insitu.codegen.elementwise import convert
from insitu.codegen.function import Function
from insitu.codegen.index import Affine, Index, weighted_sum
from insitu.codegen.memory import Memory
from insitu.codegen.values import Value
from insitu.cpu.products.blocking import PACKED_TILES, Blocking, pieces
from insitu.cpu.products.contraction import Axes, Axis
from insitu.cpu.products.elements import Reader
from insitu.cpu.products.packing import Ends, Move, Packer
from insitu.cpu.products.tiles import Operands, Tile, emit_tile
from insitu.hlo.shape import F64, Dims, array_shape, row_major_strides

Epilogue = Callable[[Affine, Value], None]  # takes a place in the result, and the sums for it


@dataclass(frozen=True)
class Arrays:
    a: Value
    b: Value
    result: Value
    scratch: Value  # this thread's
    accumulates: bool  # whether the sums are added to what the result holds


@dataclass(frozen=True)
class _Place:
    """Offsets into a, b and the result."""

    a: Affine = Affine()  # noqa: RUF009
    b: Affine = Affine()  # noqa: RUF009
    out: Affine = Affine()  # noqa: RUF009

    def moved(self, axes: Sequence[Axis], by: Sequence[Affine]) -> _Place:
        offsets = (weighted_sum(by, (axis[n] for axis in axes)) for n in (1, 2, 3))
        return _Place(*map(Affine.__add__, (self.a, self.b, self.out), offsets))


@dataclass(frozen=True)
class _Block:
    """The numbers from `first`, a multiple of `size`, to the next multiple or to `total`."""

    first: Affine
    size: int
    total: int

    def stop(self, f: Function) -> Value:
        stop = (self.first + self.size).value(f)
        if stop.constant is not None:
            return f.index(min(stop.constant, self.total))
        return stop.minimum(self.total) if self.total % self.size else stop

    def each(self, f: Function, body: Callable[[Affine], None]) -> None:
        if self.size == 1:
            body(self.first)
            return
        with f.loop(self.first.value(f), self.stop(f), trips=self.size) as loop:
            body(Affine.of(loop.index, self.total - 1))

    def from_first(self, number: Affine) -> Affine:
        return number + self.first * -1


def _by_size(
    f: Function, number: Affine, piece: int, total: int, body: Callable[[int], None]
) -> None:
    """Call `body` with the size of a piece of an axis. The last may be short."""
    whole, rest = divmod(total, piece)
    is_whole = number.within(f, whole)
    if is_whole.constant is None:
        f.switch(is_whole, [partial(body, piece), partial(body, rest)])
    else:
        body(piece if is_whole.constant else rest)


class Nest:
    """Each loop sets the attributes that say where it is, for the loops inside it."""

    def __init__(self, blocking: Blocking, arrays: Arrays, epilogue: Epilogue | None) -> None:
        self.blocking, self.t, self.f = blocking, blocking.tiling, arrays.a.f
        self.arrays, self.epilogue = arrays, epilogue
        starts = accumulate(blocking.scratch_parts[:3], initial=0)
        self.packed_b, self.packed_a, self.sums, self.totals = (
            arrays.scratch.offset(n, self.t.dtype) for n in starts
        )

    def address(self, pointer: Value, at: Affine) -> Value:
        return Memory(pointer, array_shape(self.t.dtype)).address(at)

    def address_in_b(self, at: Affine) -> Value:
        return Memory(self.arrays.b, array_shape(self.t.reader.unit)).address(at)

    def axes_of(self, number: Affine, dims: Dims) -> list[Affine]:
        return Index(dims, number).axes(self.f)

    def run_unit(self, number: Affine) -> None:
        blocking, t = self.blocking, self.t
        *outer, row_block, column_block = self.axes_of(number, blocking.unit_dims)
        self.tiles = _Block(row_block * blocking.block_tiles, blocking.block_tiles, t.tiles)
        self.panels = _Block(column_block * blocking.block_panels, blocking.block_panels, t.panels)
        count = math.prod(blocking.pass_dims)
        _Block(Affine(), count, count).each(
            self.f, partial(self.run_pass, _Place().moved(t.outer, outer))
        )

    def run_pass(self, place: _Place, number: Affine) -> None:
        blocking, f = self.blocking, self.f
        *passes, self.step = self.axes_of(number, blocking.pass_dims)
        count = math.prod(blocking.pass_dims)
        self.adds = (number + (0 if self.arrays.accumulates else -1)).within(f, count)
        self.is_last, self.number = (number + (1 - count)).within(f, 1), number
        if blocking.has_totals:
            self.adds = (number.value(f) % MAX_CHAIN).differs(0)
        axes = (*blocking.passes, blocking.depth[0])
        place = place.moved(axes, [*passes, self.step * blocking.step])
        if self.t.packs_b:
            self.by_depth(partial(self.pack_b, place))
        self.tiles.each(f, partial(self.run_rows, place))

    def by_depth(self, body: Callable[[Axes], None]) -> None:
        first, *rest = self.blocking.depth

        def with_size(size: int) -> None:
            body((first._replace(size=size), *rest))

        _by_size(self.f, self.step, self.blocking.step, first.size, with_size)

    def run_rows(self, place: _Place, number: Affine) -> None:
        t, f = self.t, self.f
        dims = (*(axis.size for axis in t.stacked), pieces(t.row.size, t.height))
        *stacked, tile = self.axes_of(number, dims)
        place = place.moved(t.stacked, stacked)
        self.last_row = tile * (-t.height * t.is_general) + (t.row.size - 1)
        start = place.moved([t.row], [tile * t.height])
        a = self.pack_a(start, number, tile) if t.packs_a else self.address(self.arrays.a, start.a)
        if self.blocking.is_direct:
            sums = self.address(self.arrays.result, start.out)
        else:
            above = Affine() if self.blocking.has_one_pass else self.tiles.from_first(number)
            at = above * (t.height * self.blocking.sums_pitch) + self.panels.first * -t.width
            sums = self.address(self.sums, at)

        def run_panels(depth: Axes, height: int) -> None:
            def run_panel(panel: Affine) -> None:
                run = partial(self.run_tile, a, start.b, sums, panel, depth, height)
                _by_size(f, panel, t.width, t.column.size, run)

            self.panels.each(f, run_panel)

        self.by_depth(
            lambda depth: _by_size(f, tile, t.height, t.rows_computed, partial(run_panels, depth))
        )
        if self.blocking.has_totals:
            is_full = ((self.number + 1).value(f) % MAX_CHAIN).equals(0)
            f.when(is_full | self.is_last, partial(self.add_to_totals, number), rare=True)
        if self.epilogue:
            rows = _Block(tile * t.height, t.height, t.row.size)
            f.when(self.is_last, lambda: rows.each(f, partial(self.finish_row, place, sums, rows)))

    def add_to_totals(self, tile: Affine) -> None:
        """Leaves the new totals in the sums too, for the epilogue."""
        f, dtype, size = self.f, self.t.dtype, self.t.height * self.blocking.sums_pitch
        first, lanes = (self.tiles.from_first(tile) * size).value(f), f.target.lanes(dtype)
        lanes, is_first = math.gcd(size, lanes), self.number.value(f) < MAX_CHAIN
        with f.loop(0, size // lanes) as loop:
            at = first + loop.index * lanes
            sums, totals = self.sums.offset(at, dtype), self.totals.offset(at, F64)
            before = is_first.select(0, f.load(totals, F64, lanes))
            after = before + convert(f.load(sums, dtype, lanes), F64)
            f.store(totals, after)
            f.store(sums, convert(after, dtype))

    @property
    def row_pitch(self) -> int:
        return self.t.row.out if self.blocking.is_direct else self.blocking.sums_pitch

    def run_tile(
        self,
        a: Value,
        b_at: Affine,
        sums: Value,
        panel: Affine,
        depth: Axes,
        height: int,
        width: int,
    ) -> None:
        t, first = self.t, panel * self.t.width
        rows, columns = Axis(height, t.row.a, 0, self.row_pitch), Axis(width, *t.column[1:3], 1)
        b, reader = self.address_in_b(b_at + first * t.column.b), t.reader
        if t.packs_a:
            depth = tuple(
                x._replace(a=n) for x, n in zip(depth, _strides(depth, t.height), strict=True)
            )
        if t.packs_b:
            b = self.address(self.packed_b, self.panels.from_first(panel) * self.blocking.b_pitch)
            column_stride, strides = self.packed_b_strides(depth)
            depth = tuple(x._replace(b=n) for x, n in zip(depth, strides, strict=True))
            columns, reader = columns._replace(b=column_stride), Reader.plain(t.dtype)
        is_hot = t.is_large and (height, width) == (t.height, t.width)
        flags = (
            t.along_depth,
            self.blocking.b_ahead,
            t.packs_b,
            t.reader.a_type,
            is_hot,
            t.is_general,
        )
        tile = Tile(reader, rows, columns, depth, *flags)
        ahead = Affine()
        if is_hot and t.streams_a:  # Each panel fetches one row of the next tile.
            row = self.panels.from_first(panel).divide(self.f, height)[1]
            ahead = (row + height) * t.row.a
        a = self.address(a, first * t.column.a)
        numbers = self.adds, ahead.value(self.f), self.last_row.value(self.f)
        emit_tile(tile, Operands(a, b, self.address(sums, first), *numbers))

    def packed_b_strides(self, depth: Axes) -> tuple[int, list[int]]:
        if self.t.along_depth:
            return self.blocking.pass_depth, _strides(depth, 1)
        return 1, _strides(depth, self.blocking.packed_width)

    def pack_b(self, place: _Place, depth: Axes) -> None:
        t, (column_stride, strides) = self.t, self.packed_b_strides(depth)
        steps = [Move(axis.size, axis.b, n) for axis, n in zip(depth, strides, strict=True)]

        def moves(width: int) -> list[Move]:
            across = Move(width, t.column.b, column_stride)
            return [across, *steps] if t.along_depth else [*steps, across]

        source = self.address_in_b(place.b + self.panels.first * (t.width * t.column.b))
        panel = Move(t.width, t.width * t.column.b, self.blocking.b_pitch)
        span = self.panels.first.value(self.f), self.panels.stop(self.f)
        Packer(t.reader).pack_span(moves, panel, t.column.size, span, Ends(source, self.packed_b))

    def pack_a(self, start: _Place, number: Affine, tile: Affine) -> Value:
        """Returns where the tile is. A group starts afresh with each block and each stacked row."""
        t, f, pitch = self.t, self.f, self.blocking.a_pitch
        first = tile.value(f)
        slot = self.tiles.from_first(number).value(f).minimum(first) & PACKED_TILES - 1
        count = (self.tiles.stop(f) - number.value(f)).minimum(PACKED_TILES)
        stop = (first + count).minimum(pieces(t.row.size, t.height))

        def pack(depth: Axes) -> None:
            strides = zip(depth, _strides(depth, t.height), strict=True)
            steps = [Move(x.size, x.a, n) for x, n in strides]
            panel, packer = Move(t.height, t.height, pitch), Packer(Reader.plain(t.dtype))
            ends, span = Ends(self.address(self.arrays.a, start.a), self.packed_a), (first, stop)
            packer.pack_span(lambda n: [*steps, Move(n, 1, 1)], panel, t.row.size, span, ends)

        f.when(slot.equals(0), lambda: self.by_depth(pack))
        return self.packed_a.offset(slot * pitch, t.dtype)

    def finish_row(self, place: _Place, sums: Value, rows: _Block, row: Affine) -> None:
        t, f, lanes = self.t, self.f, self.f.target.lanes(self.t.dtype)
        sums = self.address(sums, rows.from_first(row) * self.row_pitch)
        whole, rest = divmod(t.column.size, lanes)

        def finish(column: Affine, count: int) -> None:
            assert self.epilogue
            at = place.out + row * t.row.out + (column + Affine.each_lane(count)) * t.column.out
            self.epilogue(at, f.load(self.address(sums, column), t.dtype, count))

        if whole:
            first = (self.panels.first * t.width).divide(f, lanes)[0]
            vectors = _Block(first, pieces(self.blocking.sums_pitch, lanes), whole)
            each = partial(vectors.each, f, lambda vector: finish(vector * lanes, lanes))
            f.when(first.within(f, whole), each)
        if rest:
            is_last = (self.panels.first + (self.panels.size - t.panels)).within(f, t.panels)
            f.when(is_last, partial(finish, Affine(whole * lanes), rest))


def _strides(axes: Axes, unit: int) -> list[int]:
    return [stride * unit for stride in row_major_strides(tuple(axis.size for axis in axes))]
