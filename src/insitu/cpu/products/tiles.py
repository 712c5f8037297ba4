"""The micro-kernels. Each keeps a tile of sums in registers while it runs through the depth."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from insitu.codegen.function import Function, Values
from insitu.codegen.values import Operand, Value, power_above, power_below
from insitu.cpu.lanes import group_lanes, lane_sums, load_first, resized
from insitu.cpu.products.contraction import Axes, Axis, volume
from insitu.cpu.products.elements import Reader, multiply_add
from insitu.cpu.support import LINE
from insitu.hlo import DType
from insitu.hlo.shape import PRED

CHAINS = 8  # independent sums that keep two units with a latency of four busy
MAX_SETS = 4
MAX_UNROLLED_STEPS = 4
MAX_INLINE_PRODUCTS = 32
HOT_PRODUCTS = 24  # in one trip of an unrolled loop

Results = list[tuple[int, int, Value]]  # vectors of sums, each after its row and first column
Step = Callable[[Value, Value, Values], list[Value]]  # pointers into a and b, and sums -> sums


@dataclass(frozen=True)
class Tile:
    """Sums of products for `rows` by `columns`. The columns are neighbours in the sums.

    Vectors run along the columns, or else `along_depth`, the last axis of it.
    """

    reader: Reader  # of b
    rows: Axis
    columns: Axis
    depth: Axes
    along_depth: bool
    b_ahead: int  # if not 0, it fetches the part of b that is so many elements further on
    is_padded: bool  # whether b may be read in whole vectors
    a_type: DType  # of its terms, several of which make an element if it is narrow
    is_hot: bool  # whether it runs often enough to be worth more code
    is_general: bool  # whether it takes its sizes as arguments, so that products can share it

    @property
    def dtype(self) -> DType:
        return self.reader.dtype

    def multiply_add(self, x: Value, y: Value, total: Value) -> Value:
        return multiply_add(self.a_type, x, y, total)


class Operands(NamedTuple):
    a: Value
    b: Value
    sums: Value
    adds: Value  # whether to add to the sums that are there
    ahead: Value  # a hot tile fetches the row of a that is so many elements further on
    last_row: Value  # a general tile computes this row again in place of those beyond it


class _Sizes(NamedTuple):
    """The numbers in which the tiles of different large products differ."""

    a_pitch: Operand
    sums_pitch: Operand
    trips: Operand  # of the innermost loop


def _row_offsets(tile: Tile, operands: Operands, pitch: Operand) -> list[Operand]:
    later = range(1, tile.rows.size)
    return [0, *(pitch * (operands.last_row.minimum(n) if tile.is_general else n) for n in later)]


def _vectors(tile: Tile, f: Function) -> int:
    """That hold the sums."""
    lanes = 1 if tile.along_depth else f.target.lanes(tile.dtype)
    return tile.rows.size * -(-tile.columns.size // lanes)


def sets_for(vectors: int) -> int:
    """How many copies of a small tile take turns, so that no sum waits for itself."""
    return max(1, min(CHAINS // vectors, MAX_SETS))


def emit_tile(tile: Tile, operands: Operands) -> None:
    f, (*outer, last) = operands.a.f, tile.depth
    vectors = _vectors(tile, f)
    sets, unrolled = _schedule(tile, tile.depth, vectors)
    sizes = _Sizes(tile.rows.a, tile.rows.out, last.size // unrolled)
    if vectors * volume(tile.depth) <= MAX_INLINE_PRODUCTS and not tile.is_general:
        _emit_body(tile, operands, sizes)
        return
    arguments, key = [*operands], (tile, operands.adds.constant)
    if tile.is_general:
        arguments += map(f.index, sizes)
        depth = (*outer, last._replace(size=last.size % unrolled))
        key = replace(tile, rows=Axis(tile.rows.size), depth=depth), (sets, unrolled)
    if key not in f.unit.drafts:
        f.unit.drafts[key] = _define(tile, arguments, sizes)
    f.call(f.unit.drafts[key], *arguments)


def _define(tile: Tile, arguments: Values, sizes: _Sizes) -> str:
    """A function of its own has every register to itself."""
    count = len(Operands._fields)
    given = Operands(*arguments[:count])
    f = Function(given.a.f.unit, [argument.dtype for argument in arguments])
    operands = Operands(*f.parameters[:count])
    if tile.is_general:
        sizes = _Sizes(*f.parameters[count:])
    elif given.adds.constant is not None:
        operands = operands._replace(adds=f.constant(PRED, given.adds.constant))
    _emit_body(tile, operands, sizes)
    return f.unit.define(f)


def _emit_body(tile: Tile, operands: Operands, sizes: _Sizes) -> None:
    f, dtype = operands.a.f, tile.dtype
    rows = [operands.sums.offset(n, dtype) for n in _row_offsets(tile, operands, sizes.sums_pitch)]
    for row in rows if tile.is_hot else ():
        for n in range(tile.columns.size - 1, -1, -LINE // dtype.bytes):
            row.offset(n, dtype).prefetch()
    found = (
        _along_depth(tile, operands) if tile.along_depth else _along_columns(tile, operands, sizes)
    )

    pointers, values = [rows[row].offset(n, dtype) for row, n, _ in found], [x for *_, x in found]

    def added() -> list[Value]:
        """Every load comes before any store, since a row may be there twice."""
        return [f.load(p, dtype, x.lanes) + x for p, x in zip(pointers, values, strict=True)]

    if operands.adds.constant is None:
        values = f.switch(operands.adds, [added, values.copy])
    elif operands.adds.constant:
        values = added()
    for pointer, value in zip(pointers, values, strict=True):
        f.store(pointer, value)


def _along_columns(tile: Tile, operands: Operands, sizes: _Sizes) -> Results:
    f, dtype, rows, columns = operands.a.f, tile.dtype, range(tile.rows.size), tile.columns
    parts = _parts(columns.size, f.target.lanes(dtype))
    offsets = [*map(_opaque, _row_offsets(tile, operands, sizes.a_pitch * dtype.bytes))]

    def load_b(pointer: Value, count: int) -> Value:
        lanes = power_above(count)
        return tile.reader.load_first(pointer, lanes if tile.is_padded else count, lanes)

    def step(a: Value, b: Value, totals: Values) -> list[Value]:
        if tile.b_ahead:
            _fetch_b(tile, b, columns.size)
        ys = [load_b(b.offset(n, tile.reader.unit), count) for n, count in parts]
        result, before = list[Value](), iter(totals)
        for row in rows:
            start = a.offset(offsets[row])
            if columns.a:
                xs = [
                    load_first(start.offset(n, dtype), dtype, m, power_above(m)) for n, m in parts
                ]
            else:
                x = f.load(start, dtype).spread(ys[0].lanes)
                xs = [resized(x, y.lanes) for y in ys]
            result += map(tile.multiply_add, xs, ys, before)
        return result

    places = [(row, n, count) for row in rows for n, count in parts]
    zeros = [f.constant(dtype, 0).spread(power_above(count)) for *_, count in places]
    totals = _through_depth(tile, tile.depth, operands, zeros, step, sizes.trips)
    return [(row, n, resized(x, count)) for (row, n, count), x in zip(places, totals, strict=True)]


def _parts(size: int, lanes: int) -> list[tuple[int, int]]:
    """The first column and the length of each. One long vector compiles faster than several."""
    parts, first = [], 0
    while rest := size - first:
        parts.append((first, rest if rest < lanes else power_below(rest)))
        first += parts[-1][1]
    return parts


def _opaque(x: Operand) -> Operand:
    """Keeps a number in a register. LLVM would derive each row's address from the last one's."""
    return x.f.pure(f"freeze {x}", x.dtype, 1, x) if isinstance(x, Value) else x


def _along_depth(tile: Tile, operands: Operands) -> Results:
    f, dtype, rows, columns = operands.a.f, tile.dtype, tile.rows, tile.columns
    *outer, last = tile.depth
    lanes = max(min(f.target.lanes(dtype), power_above(last.size)), group_lanes(dtype))
    whole, left = divmod(last.size, lanes)

    def step_of(count: int) -> Step:
        def step(a: Value, b: Value, totals: Values) -> list[Value]:
            @cache
            def load(pointer: Value, at: int, reader: Reader) -> Value:
                return reader.load_first(pointer.offset(at, reader.unit), count, lanes)

            result = list(totals)
            # The shorter side stays in registers while the longer goes by.
            for row, n in sorted(cells, key=lambda cell: cell[rows.size < columns.size]):
                x = load(a, row * rows.a + n * columns.a, Reader.plain(dtype))
                y = load(b, n * columns.b, tile.reader)
                cell = row * columns.size + n
                result[cell] = tile.multiply_add(x, y, result[cell])
            return result

        return step

    cells = [(row, n) for row in range(rows.size) for n in range(columns.size)]
    totals = [f.constant(dtype, 0).spread(lanes)] * len(cells)
    if whole:
        vectors = (*outer, Axis(whole, lanes, lanes))
        totals = _through_depth(tile, vectors, operands, totals, step_of(lanes))
    if left:
        a, b = _moved(tile, operands.a, operands.b, Axis(1, 1, 1), whole * lanes)
        rest = operands._replace(a=a, b=b)
        totals = _through_depth(tile, tuple(outer) or (Axis(1),), rest, totals, step_of(left))
    results, group = [], group_lanes(dtype)
    for row in range(rows.size):
        mine = totals[row * columns.size : (row + 1) * columns.size]
        for n in range(0, columns.size, group):
            results.append((row, n, lane_sums(mine[n : n + group])))
    return results


def _moved(tile: Tile, a: Value, b: Value, axis: Axis, steps: int) -> tuple[Value, Value]:
    return a.offset(steps * axis.a, tile.dtype), b.offset(steps * axis.b, tile.reader.unit)


def _fetch_b(tile: Tile, b: Value, count: int) -> None:
    unit = tile.reader.unit
    for n in range(0, count, LINE // unit.bytes):
        b.offset(tile.b_ahead + n, unit).prefetch(cache=2)


def _schedule(tile: Tile, depth: Axes, vectors: int) -> tuple[int, int]:
    """How many sets of sums take turns, and how many steps make one trip of the innermost loop."""
    steps = depth[-1].size
    sets = max(1, min(sets_for(vectors), steps, volume(depth) // MAX_UNROLLED_STEPS))
    if tile.is_hot and sets == 1 and steps > 2 * MAX_UNROLLED_STEPS:
        wanted = min(HOT_PRODUCTS // vectors, MAX_UNROLLED_STEPS)
        return 1, min(range(wanted, 1, -1), key=lambda n: steps % n, default=1)
    return sets, steps if steps <= MAX_UNROLLED_STEPS else sets


def _through_depth(
    tile: Tile, depth: Axes, operands: Operands, initial: Values, step: Step, trips: Operand = 0
) -> list[Value]:
    f, dtype, count, (*outer, last) = operands.a.f, tile.dtype, len(initial), depth
    sets, unrolled = _schedule(tile, depth, _vectors(tile, f))

    def steps(a: Value, b: Value, state: Values, number: int) -> list[Value]:
        state = list(state)
        for n in range(number):
            mine = slice(n % sets * count, (n % sets + 1) * count)
            state[mine] = step(*_moved(tile, a, b, last, n), state[mine])
        return state

    def innermost(a: Value, b: Value, state: Values) -> list[Value]:
        with f.loop(0, trips or last.size // unrolled, [a, b, *state]) as loop:
            a, b, *state = loop.state
            if tile.b_ahead and tile.along_depth:  # The panels are one stream, so fetch in order.
                taken = unrolled * last.b * tile.columns.size
                _fetch_b(tile, operands.b.offset(loop.index * taken, tile.reader.unit), taken)
            if tile.is_hot and last.a == 1:
                a.offset(operands.ahead, dtype).prefetch(cache=2)
            moved = _moved(tile, a, b, last, unrolled)
            loop.state = [*moved, *steps(a, b, state, unrolled)]
        a, b, *state = loop.state
        return steps(a, b, state, last.size % unrolled)

    def nest(axes: Sequence[Axis], a: Value, b: Value, state: Values) -> list[Value]:
        if not axes:
            return innermost(a, b, state)
        with f.loop(0, axes[0].size, [a, b, *state]) as loop:
            a, b, *state = loop.state
            moved = _moved(tile, a, b, axes[0], 1)
            loop.state = [*moved, *nest(axes[1:], a, b, state)]
        return loop.state[2:]

    zeros = [f.constant(dtype, 0).spread(x.lanes) for x in initial]
    state = nest(outer, operands.a, operands.b, [*initial, *zeros * (sets - 1)])
    return [sum(state[n + count :: count], state[n]) for n in range(count)]
