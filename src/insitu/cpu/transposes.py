"""Nests for a kernel whose operands lie along one axis, and its results along another."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from insitu.codegen.elemental import Elements, Source
from insitu.codegen.function import Function
from insitu.codegen.index import Affine, Index
from insitu.codegen.memory import MAX_SHUFFLED_STRIDE, Memory
from insitu.codegen.values import Value
from insitu.cpu.bulk import finish_streaming, stream_bytes
from insitu.cpu.lanes import transposed
from insitu.cpu.nests import Body, Nest
from insitu.hlo import DType, Instruction, Kind, kind_of
from insitu.hlo.shape import Dims

TILES_PER_BLOCK = 8  # along each side, so that a block's pages and lines stay cached
STAGED_RUN_BYTES = 512, 256  # of the operands, and of the result


@dataclass(frozen=True)
class Tiles(Nest):
    """Square tiles over two axes, for operands that lie along `down` while results lie `across`.

    The last tile on an axis overlaps the one before it if they do not divide it evenly.
    """

    dims: Dims
    down: int
    across: int
    lanes: int

    def tiles_per_block(self, axis: int) -> int:
        return TILES_PER_BLOCK

    @property
    def extents(self) -> Dims:
        sides = {axis: self.lanes * self.tiles_per_block(axis) for axis in (self.down, self.across)}
        return tuple(-(-size // sides.get(n, 1)) for n, size in enumerate(self.dims))

    def emit_step(self, body: Body, at: list[Affine]) -> None:
        f, corner = body.e.f, list(at)
        down, across = (self.each_tile(f, at, axis) for axis in (self.down, self.across))
        with down as corner[self.down], across as corner[self.across]:
            for row in range(self.lanes):
                self.emit_row(body, corner, row)

    @contextmanager
    def each_tile(self, f: Function, at: list[Affine], axis: int) -> Iterator[Affine]:
        """A loop over where the tiles of a block start."""
        count, last = -(-self.dims[axis] // self.lanes), self.dims[axis] - self.lanes
        begin, end = f.index(0), f.index(count)
        if self.extents[axis] > 1:
            begin = (at[axis] * self.tiles_per_block(axis)).value(f)
            end = (begin + self.tiles_per_block(axis)).minimum(count)
        with f.loop(begin, end, trips=count / self.extents[axis]) as loop:
            start = Affine.of(loop.index, count - 1) * self.lanes
            yield Affine.of(start.value(f).minimum(last), last) if last % self.lanes else start

    def emit_row(self, body: Body, corner: list[Affine], row: int, ahead: bool = False) -> None:
        axes = list(corner)
        axes[self.down] += row
        axes[self.across] += Affine.each_lane(self.lanes)
        sources = {x: _Turned(source, row, ahead) for x, source in body.e.sources.items()}
        replace(body, e=Elements(body.e.f, sources)).at(Index.at(self.dims, axes))


@dataclass(frozen=True)
class StagedTiles(Tiles):
    """For one huge result. A block is made on the stack, and then written past the caches.

    That reads and writes in longer runs, and does not fetch the lines that it overwrites.
    """

    dtype: DType

    @staticmethod
    def instead_of(nest: Tiles, root: Instruction) -> StagedTiles | None:
        if kind_of(root) is Kind.UPDATE:
            return None
        staged = StagedTiles(nest.dims, nest.down, nest.across, nest.lanes, root.shape.dtype)
        return staged if staged.extents[nest.across] > 1 else None

    def tiles_per_block(self, axis: int) -> int:
        run = STAGED_RUN_BYTES[axis == self.across]
        return max(run // (self.lanes * max(self.dtype.bytes, 4)), 1)

    def span(self, f: Function, at: list[Affine], axis: int) -> tuple[Value, Value]:
        """The first element of a block, and its length."""
        side, size = self.lanes * self.tiles_per_block(axis), self.dims[axis]
        start = (at[axis] * side).value(f)
        first = start.minimum(size - self.lanes)
        return first, (start + side).minimum(size) - first

    def emit_step(self, body: Body, at: list[Affine]) -> None:
        f, corner, (result,), dtype = body.e.f, list(at), body.results, self.dtype
        height, pitch = (self.lanes * self.tiles_per_block(n) for n in (self.down, self.across))
        (top, rows), (left, columns) = (self.span(f, at, n) for n in (self.down, self.across))
        stage = f.allocate(height * pitch * dtype.bytes)
        down, across = (self.each_tile(f, at, axis) for axis in (self.down, self.across))
        with across as corner[self.across], down as corner[self.down]:
            row, column = corner[self.down].value(f) - top, corner[self.across].value(f) - left
            tile = stage.offset(column, dtype).offset(row * pitch, dtype)
            for n in range(self.lanes):
                slot = _Slot(tile.offset(n * pitch, dtype), result.shape)
                self.emit_row(replace(body, results=[slot]), corner, n, ahead=n == 0)
        with f.loop(0, rows, trips=height) as each:
            corner[self.down] = Affine.of(top + each.index, self.dims[self.down] - 1)
            corner[self.across] = Affine.of(left, self.dims[self.across] - 1)
            target = result.address(Index.at(self.dims, corner).linear)
            stream_bytes(target, stage.offset(each.index * pitch, dtype), columns * dtype.bytes)
        finish_streaming(f)


class _Slot(Memory):
    """Takes one vector of a result, wherever that belongs."""

    def store(self, at: Affine, value: Value) -> None:
        self.pointer.f.store(self.pointer, value.spread(at.lanes))


@dataclass(frozen=True)
class _Turned:
    """Serves a strided load from a transposed tile, which the tile's other rows share."""

    source: Source
    row: int
    ahead: bool  # whether to fetch the next tile across

    def load(self, at: Affine) -> Value:
        if abs(at.step) <= MAX_SHUFFLED_STRIDE or at.is_scattered:
            return self.source.load(at)
        starts = [at.at_lane(lane) + -self.row for lane in range(at.lanes)]
        if self.ahead and isinstance(self.source, Memory):
            for start in starts:
                self.source.address(start + at.step * at.lanes).prefetch(cache=2)
        tile = [self.source.load(start + Affine.each_lane(at.lanes)) for start in starts]
        return transposed(tile, self.row)
