"""Chooses which axis the vectors run along, the tile and what to pack, by an estimate of cycles.

The choice settles the order of each sum, so it does not look at the number of threads.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from insitu.codegen.target import Target
from insitu.cpu.lanes import group_lanes
from insitu.cpu.products.contraction import Axes, Axis, Contraction, volume
from insitu.cpu.products.elements import Reader
from insitu.cpu.products.tiles import CHAINS, sets_for
from insitu.cpu.support import LINE
from insitu.hlo import DType
from insitu.machine import Caches

PAGE_BYTES = 4096
MAX_TILE_ROWS = 8  # Rows a power of two apart compete for the eight ways of the cache.
MAX_TILE_VECTORS = 8
MAX_CACHED_PAGES = 64  # of which the second cache holds the same line
MIN_REUSE_FOR_PACKING = 4  # tiles that read the same data
MIN_REUSE_FOR_CONVERTING = 3
MIN_LARGE_STEPS, MIN_HOT_STEPS = 8000, 100_000
MAX_WASTE = 0.035
VARIANT_PRICE = 0.04  # the share of the cycles that is worth one kernel less to compile
MIN_STREAMED_BYTES = 1024  # of a row; shorter ones are close enough to be one stream
CALL_CYCLES = 12
EVICTION_PRICE = 1.3


@dataclass(frozen=True)
class Tiling:
    """A contraction as tiles of `height` along `row` by `width` along `column`."""

    dtype: DType
    swapped: bool  # whether a is the second operand
    outer: Axes  # along which b changes
    stacked: Axes  # more rows, which share b
    row: Axis
    column: Axis
    depth: Axes
    along_depth: bool
    reader: Reader  # of b
    height: int
    width: int
    caches: Caches

    @property
    def tiles(self) -> int:
        """That read one panel of b."""
        return volume(self.stacked) * -(-self.row.size // self.height)

    @property
    def panels(self) -> int:
        return -(-self.column.size // self.width)

    @property
    def is_large(self) -> bool:
        tiles = volume(self.outer) * self.tiles * self.panels
        return tiles * volume(self.depth) >= (MIN_LARGE_STEPS if self.packs_b else MIN_HOT_STEPS)

    @property
    def is_general(self) -> bool:
        """Whether its tiles are those that large products have in common."""
        return self.is_large and self.packs_b and not self.along_depth

    @property
    def rows_computed(self) -> int:
        """A few more than there are, if that spares compiling a kernel for the last few."""
        extra = -self.row.size % self.height
        is_cheap = self.is_general and extra <= MAX_WASTE * self.row.size
        return self.row.size + extra * is_cheap

    @property
    def streams_a(self) -> bool:
        """Whether each tile of rows is new to the nearer caches."""
        size = volume(self.stacked) * self.row.size * abs(self.row.a) * self.dtype.bytes
        return (
            self.depth[-1].a == 1
            and self.row.a >= self.depth[-1].size
            and size > 4 * self.caches.first
        )

    @property
    def must_pack_b(self) -> bool:
        axis = self.depth[-1] if self.along_depth else self.column
        is_reused = self.reader.converts and self.tiles >= MIN_REUSE_FOR_CONVERTING
        return is_reused or (axis.size > 1 and axis.b != 1)

    @property
    def packs_b(self) -> bool:
        if self.along_depth or self.must_pack_b:
            return self.must_pack_b
        span = sum(axis.size * abs(axis.b) for axis in self.depth) * self.dtype.bytes
        return self.tiles >= MIN_REUSE_FOR_PACKING and self.panels > 1 and span > self.caches.first

    @property
    def b_is_far(self) -> bool:
        """Whether b is too large for the nearer caches, and is read in place."""
        size = volume(self.depth) * self.column.size * self.dtype.bytes
        size *= volume(self.outer) if self.tiles == 1 else 1
        return size > self.caches.second and not self.packs_b

    @property
    def is_streamed(self) -> bool:
        """Whether such a b is read a few of its long rows at a time."""
        is_wide = self.column.size * self.dtype.bytes > MIN_STREAMED_BYTES
        return self.b_is_far and is_wide and not self.along_depth

    @property
    def a_evicts_itself(self) -> bool:
        """Whether each step of the depth falls in the same few sets of the caches."""
        step = abs(self.depth[-1].a) * self.dtype.bytes
        is_deep = step > 0 and self.depth[-1].size > MAX_CACHED_PAGES
        return is_deep and step % (PAGE_BYTES // 2) == 0 and not self.packs_a

    @property
    def packs_a(self) -> bool:
        """If each step of the depth is a new cache line, the lines soon evict each other."""
        step = abs(self.depth[-1].a) * self.dtype.bytes
        is_spread = (
            self.row.a == 1 and step >= 256 and step * self.depth[-1].size > self.caches.first
        )
        return is_spread and not self.column.a and self.panels >= MIN_REUSE_FOR_PACKING


@lru_cache(maxsize=1024)
def choose_tiling(contraction: Contraction, target: Target) -> tuple[float, Tiling]:
    """The cheapest tiling, after its cycles."""
    options = (tiling for side in contraction.ways_round() for tiling in _options(*side, target))
    return min(((_cycles(tiling, target), tiling) for tiling in options), key=lambda x: x[0])


def _options(swapped: bool, c: Contraction, target: Target) -> Iterator[Tiling]:
    row = max(c.rows, key=lambda x: (min(x.size, MAX_TILE_ROWS // 2), -abs(x.a)), default=Axis(1))
    stacked, depth = tuple(axis for axis in c.rows if axis != row), c.depth or (Axis(1),)

    def tilings(column: Axis, depth: Axes, along_depth: bool) -> Iterator[Tiling]:
        outer = tuple(axis for axis in c.batch + c.columns if axis != column)
        shapes = _depth_tiles if along_depth else _column_tiles
        loops = outer, stacked, row, column, depth
        for tile in shapes(row.size, column, c.dtype, target):
            yield Tiling(c.dtype, swapped, *loops, along_depth, c.reader, *tile, target.caches)

    columns = [axis for axis in c.columns if axis.b == 1 or axis is c.columns[-1]] or [Axis(1)]
    for column in columns + [axis for axis in c.batch if axis.a == 1]:
        yield from tilings(column, depth, False)
    if along := next((x for x in depth if x.a == 1 and x.size > 1), None):
        rest = list(depth)
        rest.remove(along)
        # With no columns, a tile still needs several sums, and the batch has them.
        yield from tilings((Axis(1), *c.batch, *c.columns)[-1], (*rest, along), True)


def _heights(rows: int, most: int) -> list[int]:
    most = min(most, rows, MAX_TILE_ROWS)
    balanced = -(-rows // -(-rows // most))
    return sorted({most, balanced, *(n for n in (most - 1, most - 2) if n > 0 and rows % n == 0)})


def _column_tiles(
    rows: int, column: Axis, dtype: DType, target: Target
) -> Iterator[tuple[int, int]]:
    lanes = target.lanes(dtype)
    spare = target.vector_registers - 1 - (not target.has_fma or dtype.is_integer)
    for vectors in range(1, min(-(-column.size // lanes), MAX_TILE_VECTORS) + 1):
        for height in _heights(rows, max(spare // vectors - 1, 1)):
            yield height, min(vectors * lanes, column.size)


def _depth_tiles(rows: int, column: Axis, _: DType, target: Target) -> Iterator[tuple[int, int]]:
    for width in sorted({min(width, column.size) for width in (2, 4, 8)}):
        fits = (n for n in range(1, 9) if n * width + min(n, width) < target.vector_registers)
        for height in _heights(rows, max(fits)):
            yield height, width


def _pieces(size: int, piece: int) -> list[tuple[int, int]]:
    """The sizes that an axis is cut into, and how many there are of each."""
    return [(piece, size // piece), *([(size % piece, 1)] if size % piece else [])]


def _cycles(t: Tiling, target: Target) -> float:
    depth, lanes = volume(t.depth), target.lanes(t.dtype)
    shapes = [
        (height, width, m * n)
        for height, m in _pieces(t.rows_computed, t.height)
        for width, n in _pieces(t.column.size, t.width)
    ]
    tiles = sum(count * _tile_cycles(t, height, width, target) for height, width, count in shapes)
    scattered = t.row.size * t.column.size * (t.column.out > 1) * 1.5
    is_contiguous = t.column.b == 1 or any(axis.b == 1 for axis in t.depth)
    per_element = 1 if not is_contiguous else 0.4 if t.must_pack_b else 2 / lanes
    packing = t.packs_b * depth * t.column.size * per_element
    packing += t.packs_a * 0.4 * depth * volume(t.stacked) * t.row.size
    each = volume(t.stacked) * (tiles + scattered) + packing + CALL_CYCLES
    return volume(t.outer) * each * (1 + VARIANT_PRICE * len(shapes))


def _tile_cycles(t: Tiling, height: int, width: int, target: Target) -> float:
    """For a core with two multiply-add units and two load ports, that issues four at a time."""
    lanes = target.lanes(t.dtype)
    if t.along_depth:
        across, steps = width, volume(t.depth[:-1]) * -(-t.depth[-1].size // lanes)
        finish = height * -(-width // group_lanes(t.dtype)) * 8
    else:
        across, steps = -(-width // lanes), volume(t.depth)
        finish = height * across
    products = height * across
    loads = across + (products if t.column.a else height)
    waiting = (CHAINS + 0.4) / sets_for(products)  # With no chain to spare, any delay is felt.
    work = products + 2 * across * (t.reader.converts and not t.packs_b)
    step = max(work, loads, (work + loads + 2) / 2, waiting) / 2
    if t.is_streamed and height == 1:  # Memory sets the pace, and likes its rows read evenly.
        run = width * t.reader.unit.bytes
        step = across * (2 + (run > max(LINE, 2 * target.vector_bytes) or run < LINE))
        step *= t.reader.terms
    step += 0.5 * (target.vector_bytes > 32)  # Loads of whole lines want a large tile to hide them.
    if t.row.a * t.dtype.bytes % PAGE_BYTES == 0 and height > MAX_TILE_ROWS - 2:
        step *= 1.1  # The rows fill one set of the cache, so b evicts them.
    if t.a_evicts_itself:
        step *= EVICTION_PRICE
    # Among equals, the fewer loads the better, and those of b come from further away.
    return steps * (step + 0.14 * across + 0.02 * height) + finish + CALL_CYCLES
