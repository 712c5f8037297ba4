"""Operations on a tile: one sequence in each lane.

Each is a function that takes its sizes at run time, so that all of a program's transforms share a
few small pieces of code. Distances are in bytes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from insitu.codegen.function import Function
from insitu.codegen.values import Operand, Value, intrinsic_suffix
from insitu.cpu.fft.butterflies import Complex, butterfly
from insitu.cpu.fft.tables import LOOPED_RESULTS
from insitu.cpu.lanes import transposed
from insitu.hlo import DType


@dataclass(frozen=True)
class Tile:
    """Where the vectors of the first point are, and how far it is to the next point."""

    re: Value
    im: Value
    stride: Value

    @property
    def fields(self) -> tuple[Value, Value, Value]:
        return self.re, self.im, self.stride


class Looping(NamedTuple):
    """What a pass of looped butterflies needs."""

    spare: Value  # room for one butterfly's points
    coefficients: Value
    twiddles: Value
    scale: Value


@dataclass(frozen=True)
class Tiles:
    """Emits the operations for one type and lane count."""

    f: Function
    dtype: DType
    lanes: int

    def dense(self, pointer: Value) -> Tile:
        """A tile in scratch memory: each point's real vector, then its imaginary one."""
        width = self.lanes * self.dtype.bytes
        return Tile(pointer, pointer.offset(width), self.f.index(2 * width))

    def butterflies(
        self, radix: int, source: Tile, target: Tile, count: int, run: int, twiddles: Value
    ) -> None:
        """One pass of Stockham's algorithm: `count` butterflies, each `run` with equal twiddles."""

        def write(t: Tiles, *given: Value) -> None:
            f, source, target, (count, run, twiddles) = t.f, *_two_tiles(given), given[6:]
            with f.loop(0, count, [f.index(0), f.index(0), twiddles]) as loop:
                done, place, twiddle = loop.state
                ys = butterfly(t._load_spaced(source, loop.index, count, radix))
                turned = [y * t._scalars(twiddle, k) for k, y in enumerate(ys[1:])]
                t._store_spaced(target, place + done, run, [ys[0], *turned])
                following = twiddle.offset(2 * (radix - 1), t.dtype)
                after_run = [f.index(0), place + run * radix, following]
                pairs = zip(after_run, [done + 1, place, twiddle], strict=True)
                loop.state = [(done + 1).equals(run).select(*pair) for pair in pairs]

        self._call(f"pass{radix}", write, *source.fields, *target.fields, count, run, twiddles)

    def last_butterflies(
        self, radix: int, source: Tile, target: Tile, count: int, scale: float
    ) -> None:
        def write(t: Tiles, *given: Value) -> None:
            source, target, (count, scale) = *_two_tiles(given), given[6:]
            with t.f.loop(0, count) as loop:
                ys = butterfly(t._load_spaced(source, loop.index, count, radix))
                t._store_spaced(target, loop.index, count, [y.scaled(scale) for y in ys])

        factor = self.f.constant(self.dtype, scale)
        self._call(f"last{radix}", write, *source.fields, *target.fields, count, factor)

    def looped_butterflies(
        self, radix: int, source: Tile, target: Tile, count: int, run: int, looping: Looping
    ) -> None:
        """The same pass for any odd radix. Results k and -k share their cosines and sines."""

        def write(t: Tiles, *given: Value) -> None:
            source, target, (radix, count, run), looping = *_two_tiles(given), given[6:9], given[9:]
            spare, coefficients, twiddles, scale = looping
            f, half = t.f, radix >> 1
            folded = t.dense(spare)
            with f.loop(0, count) as each:
                group = each.index / run
                place = each.index + group * run * (radix - 1)
                twiddle = twiddles.offset(2 * (group * (radix - 1) - 1), t.dtype)
                first, total = t._fold(source, each.index, count, radix, folded)
                t._store_spaced(target, place, run, [total.scaled(scale)])
                with f.loop(0, (half + (LOOPED_RESULTS - 1)) / LOOPED_RESULTS) as block:
                    size = half * LOOPED_RESULTS
                    cosines = coefficients.offset(2 * size * block.index, t.dtype)
                    evens = t._weighted(folded, f.index(0), half, cosines)
                    odds = t._weighted(folded, half, half, cosines.offset(size, t.dtype))
                    start = (block.index * LOOPED_RESULTS).minimum(half - LOOPED_RESULTS)
                    for n, (even, odd) in enumerate(zip(evens, odds, strict=True), 1):
                        ys = (first + even).minus_i_times(odd), (first + even).plus_i_times(odd)
                        for k, y in zip((start + n, radix - start - n), ys, strict=True):
                            turned = y * t._scalars(twiddle, k).scaled(scale)
                            t._store_spaced(target, place + k * run, run, [turned])

        self._call("looped", write, *source.fields, *target.fields, radix, count, run, *looping)

    def _fold(
        self, source: Tile, first: Value, gap: Value, radix: Value, folded: Tile
    ) -> tuple[Complex, Complex]:
        """Store the sums of points j and -j, then the differences. Gives point 0 and the total."""
        (start,), half = self._load_spaced(source, first, gap, 1), radix >> 1
        with self.f.loop(0, half, [start.re, start.im]) as loop:
            j = loop.index + 1
            x, y = self._load_spaced(source, first + j * gap, (radix - 2 * j) * gap, 2)
            self._store_spaced(folded, loop.index, half, [x + y, x - y])
            total = Complex(*loop.state) + (x + y)
            loop.state = [total.re, total.im]
        return start, Complex(*loop.state)

    def _weighted(self, tile: Tile, first: Value, count: Value, weights: Value) -> list[Complex]:
        """Several sums of the same points, each with real weights of its own."""
        f, zero = self.f, self.f.constant(self.dtype, 0).spread(self.lanes)
        starts = [part.offset(first * tile.stride) for part in (tile.re, tile.im)]
        with f.loop(0, count, [*starts, weights, *[zero] * (2 * LOOPED_RESULTS)]) as loop:
            re, im, weights, *sums = loop.state
            parts = self._vector(re), self._vector(im)
            ws = [f.load(weights.offset(n, self.dtype), self.dtype) for n in range(LOOPED_RESULTS)]
            sums = [parts[n % 2].intrinsic("fmuladd", ws[n // 2], x) for n, x in enumerate(sums)]
            moved = (part.offset(tile.stride) for part in (re, im))
            loop.state = [*moved, weights.offset(LOOPED_RESULTS, self.dtype), *sums]
        return list(map(Complex, loop.state[3::2], loop.state[4::2]))

    def twiddle(self, dense: Value, count: int, by_point: Value, by_lane: Value) -> None:
        """Multiply each point by a number from one table, and by a vector from the other."""

        def write(t: Tiles, dense: Value, count: Value, by_point: Value, by_lane: Value) -> None:
            with t.f.loop(0, count) as loop:
                tile, at = t.dense(dense), loop.index
                (x,), (factor,) = (t._load_spaced(t.dense(p), at, at, 1) for p in (dense, by_lane))
                t._store_spaced(tile, at, at, [x * (factor * t._scalars(by_point, at))])

        self._call("twiddle", write, dense, count, by_point, by_lane)

    def turn(
        self, rows: Value, pitch: int, vectors: Value, stride: int, count: int, load: bool
    ) -> None:
        """Transpose between a row of `count` numbers for each lane, and `count` vectors."""

        def write(t: Tiles, count: Value, *sides: Value) -> None:
            source, source_pitch, source_step, target, target_pitch, target_step = sides
            with t.f.loop(0, (count + (t.lanes - 1)) / t.lanes) as loop:
                at = (loop.index * t.lanes).minimum(count - t.lanes)
                source, target = source.offset(at * source_step), target.offset(at * target_step)
                square = [t._vector(source.offset(source_pitch * n)) for n in range(t.lanes)]
                for n in range(t.lanes):
                    t.f.store(target.offset(target_pitch * n), transposed(square, n))

        sides = [(rows, pitch, self.dtype.bytes), (vectors, stride, stride)]
        self._call("turn", write, count, *sides[not load], *sides[load])

    def copy(self, source: Tile, target: Tile, count: int) -> None:
        def write(t: Tiles, *given: Value) -> None:
            (source, target), count = _two_tiles(given), given[6]
            with t.f.loop(0, count) as loop:
                at = loop.index
                t._store_spaced(target, at, at, t._load_spaced(source, at, at, 1))

        self._call("copy", write, *source.fields, *target.fields, count)

    def unzip(self, pairs: Value, stride: int, dense: Value, count: int) -> None:
        """Load points whose lanes lie side by side, each as a real and an imaginary part."""

        def write(t: Tiles, pairs: Value, stride: Value, dense: Value, count: Value) -> None:
            with t.f.loop(0, count) as loop:
                both = t.f.load(pairs.offset(loop.index * stride), t.dtype, 2 * t.lanes)
                x = Complex(*(both.shuffle(range(part, both.lanes, 2)) for part in (0, 1)))
                t._store_spaced(t.dense(dense), loop.index, count, [x])

        self._call("unzip", write, pairs, stride, dense, count)

    def zip(self, pairs: Value, stride: int, dense: Value, count: int) -> None:
        """The reverse of `unzip`."""

        def write(t: Tiles, pairs: Value, stride: Value, dense: Value, count: Value) -> None:
            with t.f.loop(0, count) as loop:
                (x,) = t._load_spaced(t.dense(dense), loop.index, count, 1)
                picks = [n // 2 + n % 2 * t.lanes for n in range(2 * t.lanes)]
                t.f.store(pairs.offset(loop.index * stride), x.re.shuffle(picks, x.im))

        self._call("zip", write, pairs, stride, dense, count)

    def _call(self, name: str, write: Callable[..., None], *arguments: Operand) -> None:
        f = self.f
        values = [f.index(argument) for argument in arguments]

        def build() -> Function:
            g = Function(f.unit, [value.dtype for value in values])
            write(Tiles(g, self.dtype, self.lanes), *g.parameters)
            g.cycles = 0  # Only the caller knows the sizes.
            return g

        f.call(f.helper(f"fft.{name}.{intrinsic_suffix(self.dtype, self.lanes)}", build), *values)

    def _vector(self, pointer: Value) -> Value:
        return self.f.load(pointer, self.dtype, self.lanes)

    def _scalars(self, table: Value, index: Operand) -> Complex:
        pair = table.offset(2 * index, self.dtype)
        return Complex(*(self.f.load(pair.offset(n, self.dtype), self.dtype) for n in (0, 1)))

    def _load_spaced(self, tile: Tile, first: Value, gap: Value, count: int) -> list[Complex]:
        return [Complex(*map(self._vector, pair)) for pair in _spaced(tile, first, gap, count)]

    def _store_spaced(self, tile: Tile, first: Value, gap: Value, xs: Sequence[Complex]) -> None:
        for (re, im), x in zip(_spaced(tile, first, gap, len(xs)), xs, strict=True):
            self.f.store(re, x.re)
            self.f.store(im, x.im)


def _two_tiles(fields: Sequence[Value]) -> tuple[Tile, Tile]:
    return Tile(*fields[:3]), Tile(*fields[3:6])


def _spaced(tile: Tile, first: Value, gap: Value, count: int) -> list[list[Value]]:
    """The addresses of both parts of `count` points."""
    starts = [part.offset(first * tile.stride) for part in (tile.re, tile.im)]
    return [[p.offset(gap * tile.stride * n if n else 0) for p in starts] for n in range(count)]
