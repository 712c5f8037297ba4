"""One step: forward transforms of many sequences, each short enough for a tile to stay in cache."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from insitu.codegen.target import Target
from insitu.codegen.values import Value
from insitu.cpu.fft.tables import MAX_UNROLLED_RADIX, coefficient_count, looped_terms, radices
from insitu.cpu.fft.tiles import Looping, Tile, Tiles
from insitu.cpu.launch import Routine, Share, Site, launch
from insitu.cpu.support import LINE
from insitu.hlo import DType, HloError, Instruction

TARGET = "insitu.fft.step"
_POINT_CYCLES = 8  # in one pass
_SHARED_TASKS = 4  # Less is done before its data would reach another core.
_TILE_GAP = 320  # bytes, so that the same point of both tiles falls in different cache sets


@dataclass(frozen=True)
class Side:
    """How a step's source or target holds its numbers."""

    rows: bool  # [group, sequence, point], or else [group, point, sequence]
    paired: bool = False  # as one array of real and imaginary parts in turn, or else as two


@dataclass(frozen=True)
class Step:
    """The operands are the source, the passes' twiddles, and the cross twiddles if it has them."""

    groups: int
    sequences: int  # in each group
    points: int
    lanes: int  # at most `sequences`, and at most `points` if a side is in rows
    source: Side
    target: Side
    scale: float = 1
    crossed: bool = False  # whether it is the first step of two; then its target is in rows
    panel: int = 1  # neighbouring tiles, whose columns are copied out and back together

    @property
    def width(self) -> int:
        return self.panel * self.lanes

    @property
    def panels(self) -> int:
        """In a group. The last may overlap the one before, and then they are one unit of work."""
        return -(-self.sequences // self.width)

    @property
    def units(self) -> int:
        return self.groups * (self.sequences // self.width)

    @property
    def cycles(self) -> int:
        vectors = self.groups * self.panels * self.panel * self.points
        return vectors * (
            _POINT_CYCLES * (len(radices(self.points)) + 1) + looped_terms(self.points)
        )

    def is_shared(self, target: Target) -> bool:
        return self.units > 1 and self.cycles >= _SHARED_TASKS * target.task_cycles

    def tile_bytes(self, dtype: DType) -> int:
        return _in_lines(2 * self.points * self.lanes * dtype.bytes) + _TILE_GAP

    def thread_bytes(self, dtype: DType) -> int:
        """Two tiles for the passes, then the panel, then the points of a looped butterfly."""
        return self.spare_offset(dtype) + _in_lines(
            2 * looped_terms(self.points) * self.lanes * dtype.bytes
        )

    def spare_offset(self, dtype: DType) -> int:
        return (2 + self.panel * (self.panel > 1)) * self.tile_bytes(dtype)


def _in_lines(size: int) -> int:
    return -(-size // LINE) * LINE


def _step_of(inst: Instruction) -> Step:
    if not isinstance(step := inst.attrs.get("step"), Step):
        raise HloError(inst, f"{TARGET} is for insitu's own use")
    return step


def _scratch_size(inst: Instruction, target: Target) -> int:
    step = _step_of(inst)
    threads = target.threads if step.is_shared(target) else 1
    return step.thread_bytes(inst.operands[0].shape.dtype) * threads


def _emit(site: Site) -> None:
    step, dtype = _step_of(site.instruction), site.instruction.operands[0].shape.dtype
    assert site.scratch
    arguments = [site.scratch, *site.results, *site.operands]
    launch(
        site.f, arguments, step.units, partial(_kernel, step, dtype), step.is_shared(site.f.target)
    )


def _kernel(step: Step, dtype: DType, share: Share) -> None:
    f, kernel, whole = share.f, _Kernel(step, dtype, share), step.sequences // step.width
    begin, end = (unit / whole * step.panels + unit % whole for unit in (share.begin, share.end))
    with f.loop(begin, end) as loop:
        kernel.transform_panel(loop.index / step.panels, loop.index % step.panels)
    f.cycles += step.cycles


class _Kernel:
    def __init__(self, step: Step, dtype: DType, share: Share) -> None:
        self.step, self.f, self.dtype = step, share.f, dtype
        self.t, self.wide = (Tiles(share.f, dtype, n) for n in (step.lanes, step.width))
        scratch, *pointers = share.arguments
        self.targets = [pointers.pop(0) for _ in range(2 - step.target.paired)]
        self.sources = [pointers.pop(0) for _ in range(2 - step.source.paired)]
        self.twiddles, *self.cross = pointers
        scratch = scratch.offset(share.thread * step.thread_bytes(dtype))
        *self.buffers, self.panel = (scratch.offset(n * step.tile_bytes(dtype)) for n in range(3))
        self.spare = scratch.offset(step.spare_offset(dtype))

    def transform_panel(self, group: Value, number: Value) -> None:
        step = self.step
        first = (number * step.width).minimum(step.sequences - step.width)
        sources = self.starts(step.source, self.sources, group, first)
        targets = self.starts(step.target, self.targets, group, first)
        if step.panel > 1:
            self.move(self.wide, step.source, sources, self.panel, load=True)
        with self.f.loop(0, step.panel) as loop:
            self.transform_tile(sources, targets, loop.index, number * step.panel + loop.index)
        if step.panel > 1 and not step.target.rows:
            self.move(self.wide, step.target, targets, self.panel, load=False)

    def transform_tile(
        self, sources: list[Value], targets: list[Value], in_panel: Value, in_group: Value
    ) -> None:
        step, t, twiddles, (held, free) = self.step, self.t, self.twiddles, self.buffers
        source = self.columns(step.source, sources, in_panel)
        target = self.columns(step.target, targets, in_panel)
        if not source:
            self.move(t, step.source, sources, held, load=True)
        source, run = source or t.dense(held), 1
        for radix in radices(step.points):
            count = step.points // radix
            scale, into = 1.0, t.dense(free)
            if count == run:
                scale, into = step.scale, target or into
            coefficients, twiddles = twiddles, twiddles.offset(coefficient_count(radix), t.dtype)
            if radix > MAX_UNROLLED_RADIX:
                looping = Looping(
                    self.spare, coefficients, twiddles, self.f.constant(t.dtype, scale)
                )
                t.looped_butterflies(radix, source, into, count, run, looping)
            elif count == run:
                t.last_butterflies(radix, source, into, run, scale)
            else:
                t.butterflies(radix, source, into, count, run, twiddles)
            source, held, free, run = into, free, held, run * radix
            twiddles = twiddles.offset(2 * (radix - 1) * (step.points // run), t.dtype)
        if step.crossed:
            by_point = self.cross[0].offset(in_group * (2 * step.points), t.dtype)
            t.twiddle(held, step.points, by_point, self.cross[1])
        if not target:
            rows = [p.offset(in_panel * (step.lanes * step.points), t.dtype) for p in targets]
            self.move(t, step.target, rows, held, load=False)

    def starts(self, side: Side, arrays: list[Value], group: Value, first: Value) -> list[Value]:
        step = self.step
        within = first * step.points if side.rows else first
        at = (group * (step.sequences * step.points) + within) * (1 + side.paired)
        return [array.offset(at, self.dtype) for array in arrays]

    def columns(self, side: Side, starts: list[Value], in_panel: Value) -> Tile | None:
        """The tile where it lies, if the passes can use it there."""
        if not side.rows and self.step.panel > 1:
            *parts, stride = self.wide.dense(self.panel).fields
            re, im = (part.offset(in_panel * self.step.lanes, self.dtype) for part in parts)
            return Tile(re, im, stride)
        return None if side.rows or side.paired else self.strided(starts)

    def strided(self, starts: list[Value]) -> Tile:
        return Tile(starts[0], starts[1], self.f.index(self.step.sequences * self.dtype.bytes))

    def move(self, t: Tiles, side: Side, starts: list[Value], dense: Value, load: bool) -> None:
        points, size = self.step.points, self.dtype.bytes
        if side.rows:
            # A row of pairs, transposed, is already a dense tile.
            count, stride = points * (1 + side.paired), t.lanes * size * (2 - side.paired)
            for part, start in enumerate(starts):
                t.turn(
                    start, count * size, dense.offset(part * t.lanes * size), stride, count, load
                )
        elif side.paired:
            (t.unzip if load else t.zip)(starts[0], 2 * self.step.sequences * size, dense, points)
        else:
            tiles = t.dense(dense), self.strided(starts)
            t.copy(tiles[load], tiles[not load], points)


ROUTINE = Routine(_emit, _scratch_size)
