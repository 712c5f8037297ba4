"""Cuts a tiled product into blocks that fit the caches, and that threads can share."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

from insitu.codegen.combiner import MAX_CHAIN
from insitu.codegen.target import Target
from insitu.codegen.values import power_above
from insitu.cpu.products.contraction import Axes, Axis, volume
from insitu.cpu.products.tiling import MIN_REUSE_FOR_PACKING, Tiling
from insitu.cpu.support import LINE
from insitu.hlo.shape import F64

MAX_DEPTH = 256  # of a pass: a tile's rows of a stay in the first cache while b goes by
STREAMED_DEPTH = 8  # rows of b that the prefetcher can follow at once
FETCHED_PANELS = 2  # ahead of the one that is being read
SCRATCH_SHARE = 4  # All the threads' blocks are so many times smaller than the largest array.
MAX_BLOCK_COLUMNS = 2048
PACKED_TILES = 4  # of a, packed together so that whole cache lines are used
STRAGGLING = 0.1  # of a unit, that the last thread is expected to be late by


def pieces(size: int, piece: int) -> int:
    return -(-size // piece)


class Result(enum.Enum):
    """What the memory of a kernel's result holds while the product runs."""

    FREE = enum.auto()
    ADDEND = enum.auto()  # perhaps an array to which the product is added, and that is all
    TAKEN = enum.auto()


@dataclass(frozen=True)
class Blocking:
    """A unit of work is `block_tiles` by `block_panels`, at one place on the outer axes.

    It makes a pass for each place on `passes`, and for each `step` of the first axis of `depth`.
    """

    tiling: Tiling
    target: Target
    is_direct: bool  # whether the sums are kept in the result
    passes: Axes
    depth: Axes
    step: int
    block_tiles: int
    block_panels: int
    threads: int

    @property
    def unit_dims(self) -> tuple[int, ...]:
        t = self.tiling
        blocks = pieces(t.tiles, self.block_tiles), pieces(t.panels, self.block_panels)
        return *(axis.size for axis in t.outer), *blocks

    @property
    def pass_dims(self) -> tuple[int, ...]:
        return *(axis.size for axis in self.passes), pieces(self.depth[0].size, self.step)

    @property
    def has_one_pass(self) -> bool:
        return math.prod(self.pass_dims) == 1

    @property
    def has_totals(self) -> bool:
        """Whether so many passes would drift, so that the sums move on to totals in f64."""
        return _would_drift(self.tiling, self.passes, self.depth, self.step)

    @property
    def pass_depth(self) -> int:
        return self.step * volume(self.depth[1:])

    @property
    def b_ahead(self) -> int:
        """From a tile's part of a b that comes from memory, to the part that is wanted next."""
        t = self.tiling
        if t.is_streamed and t.height == 1:
            return self.step * self.depth[0].b
        is_dense = t.along_depth and t.column.b == t.depth[-1].size == self.pass_depth
        return FETCHED_PANELS * t.width * t.column.b if is_dense and t.b_is_far else 0

    @property
    def packed_width(self) -> int:
        width, lanes = self.tiling.width, self.target.lanes(self.tiling.dtype)
        rest = width % lanes
        return width if self.tiling.along_depth or not rest else width - rest + power_above(rest)

    def _in_lines(self, elements: int) -> int:
        per_line = LINE // self.tiling.dtype.bytes
        return pieces(elements, per_line) * per_line

    @property
    def b_pitch(self) -> int:
        """Between packed panels. The odd line keeps them from sharing cache sets."""
        return self._in_lines(self.pass_depth * self.packed_width + (self.block_panels > 1))

    @property
    def a_pitch(self) -> int:
        return self._in_lines(self.pass_depth * self.tiling.height + 1)

    @property
    def sums_pitch(self) -> int:
        return self.block_panels * self.tiling.width

    @cached_property
    def scratch_parts(self) -> tuple[int, int, int, int]:
        """The elements that a thread needs for b, for a, for the sums and for their totals."""
        t = self.tiling
        rows = t.height * (1 if self.has_one_pass else self.block_tiles)
        sums = 0 if self.is_direct else self._in_lines(rows * self.sums_pitch)
        return (
            t.packs_b * self.block_panels * self.b_pitch,
            t.packs_a * min(PACKED_TILES, self.block_tiles) * self.a_pitch,
            sums,
            self.has_totals * sums * F64.bytes // t.dtype.bytes,
        )

    @property
    def scratch_bytes(self) -> int:
        slots = min(self.threads, math.prod(self.unit_dims))
        return sum(self.scratch_parts) * slots * self.tiling.dtype.bytes


@lru_cache(maxsize=1024)
def choose_blocking(
    t: Tiling, target: Target, cycles: float, result: Result, threads: int
) -> Blocking:
    is_direct = result is not Result.TAKEN and t.column.out <= 1
    passes, depth, step = _cut_depth(t, is_direct, target)
    has_passes = bool(passes) or step < depth[0].size
    # The sums of the passes must meet each other before they meet the addend.
    is_apart = result is Result.ADDEND and has_passes and t.dtype.is_float
    if is_direct and (is_apart or _would_drift(t, passes, depth, step)):
        return choose_blocking(t, target, cycles, Result.TAKEN, threads)
    b_bytes = volume(t.outer) * volume(t.depth) * t.column.size * t.dtype.bytes
    cycles = max(cycles, b_bytes / target.bytes_per_cycle)
    threads = max(1, min(threads, int(cycles // target.task_cycles)))
    room, size = _room(t, threads), t.dtype.bytes
    holds_sums = not is_direct and has_passes
    if holds_sums and t.packs_b:
        room //= 2
    columns = room // (step * volume(depth[1:]) * size)
    if t.is_streamed or (t.tiles == 1 and not t.packs_b):
        columns = t.column.size
    columns = min(columns, MAX_BLOCK_COLUMNS)
    most_panels = t.panels if columns >= t.column.size else max(columns // t.width, 1)
    most_tiles = t.tiles
    if holds_sums:
        most_tiles = max(room // (most_panels * t.width * t.height * size), 1)
    granule = math.lcm(t.width, target.lanes(t.dtype)) // t.width  # The epilogue works in vectors.
    block = _share_out(t, most_tiles, most_panels, granule, threads)
    return Blocking(t, target, is_direct, passes, depth, step, *block, threads)


def _would_drift(t: Tiling, passes: Axes, depth: Axes, step: int) -> bool:
    return t.dtype.is_float and volume(passes) * pieces(depth[0].size, step) > MAX_CHAIN


def _room(t: Tiling, threads: int) -> int:
    """The bytes of one thread's block of b, which stays in a cache while a goes by."""
    if not t.packs_b:
        return t.caches.second
    if t.tiles < 2 * MIN_REUSE_FOR_PACKING:
        return t.caches.first // 2
    sizes = sorted([volume(t.stacked) * t.row.size, volume(t.depth), t.column.size])
    largest = volume(t.outer) * sizes[1] * sizes[2] * t.dtype.bytes
    share = max(largest // SCRATCH_SHARE, t.caches.second // 2) // threads
    return max(min(share, t.caches.second), t.caches.first)


def _cut_depth(t: Tiling, is_direct: bool, target: Target) -> tuple[Axes, Axes, int]:
    most = MAX_DEPTH * 4 // max(t.dtype.bytes, 4)
    if t.is_streamed:  # Each pass loads and stores the sums, which a tall tile feels more.
        most = STREAMED_DEPTH * min(t.height, 2)
    if t.along_depth:
        most *= min(target.lanes(t.dtype), t.depth[-1].size)  # Each lane has sums of its own.
    if volume(t.depth) <= most * (1.5 if is_direct else 2):  # A second pass has its price.
        most *= 2
    first = next(n for n in range(len(t.depth)) if volume(t.depth[n + 1 :]) <= most)
    axis: Axis = t.depth[first]
    least = pieces(axis.size, most // volume(t.depth[first + 1 :]))
    # Equal passes need only one kernel.
    count = next((n for n in range(least, least * 3 // 2 + 1) if axis.size % n == 0), least)
    return t.depth[:first], t.depth[first:], pieces(axis.size, count)


def _share_out(
    t: Tiling, most_tiles: int, most_panels: int, granule: int, threads: int
) -> tuple[int, int]:
    """The tiles and panels of the unit with which the slowest thread finishes first."""

    def sizes(total: int, most: int, unit: int) -> set[int]:
        least = pieces(total, max(most // unit, 1) * unit)
        counts = {least, least + 1, 2 * least}
        counts |= {pieces(least, n * threads) * n * threads for n in (1, 2, 4)}
        counts |= {n for n in range(least, threads) if threads % n == 0}
        return {min(pieces(pieces(total, n), unit) * unit, total) for n in counts}

    def time(block: tuple[int, int]) -> float:
        tiles, panels = block
        units = volume(t.outer) * pieces(t.tiles, tiles) * pieces(t.panels, panels)
        fetching = (1.5 if t.packs_b else 0.3) * panels + (0.8 if t.packs_a else 0.3) * tiles
        return (pieces(units, threads) + STRAGGLING * (threads > 1)) * (tiles * panels + fetching)

    heights, widths = sizes(t.tiles, most_tiles, 1), sizes(t.panels, most_panels, granule)
    return min(sorted((tiles, panels) for tiles in heights for panels in widths), key=time)
