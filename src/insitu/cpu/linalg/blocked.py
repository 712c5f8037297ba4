"""Cholesky and LU factors of a large square matrix, made in place, a panel of columns at a time.

The panel is held transposed, so that vectors run down its columns. Threads then share out the rest
of the matrix in strips, and take the panel's products from it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from insitu.codegen.function import Values
from insitu.codegen.index import Affine
from insitu.codegen.target import Target
from insitu.codegen.values import Operand, Value, integer_like, intrinsic_suffix
from insitu.cpu.bulk import copy_bytes
from insitu.cpu.lanes import resized
from insitu.cpu.launch import Share, launch
from insitu.cpu.linalg.factors import Workspace, make_upper_factor, note_failure
from insitu.cpu.linalg.solves import TILE_ROWS, Strided, solve_strip, strip_width
from insitu.cpu.products.elements import Reader
from insitu.cpu.products.packing import Ends, Move, Packer
from insitu.cpu.support import LINE
from insitu.hlo.lapack import LapackCall
from insitu.hlo.shape import S32

PANEL_COLUMNS = 64
MAX_ORDER_OF_NARROW_PANELS = 400  # for LU, whose panel is factored by one thread
UNITS_PER_THREAD = 2


def _panel_dims(call: LapackCall, target: Target) -> tuple[int, int]:
    """The odd line keeps its rows from sharing cache sets."""
    order, is_lu = call.sizes["n"], call.routine == "getrf"
    rows = PANEL_COLUMNS // (2 if is_lu and order <= MAX_ORDER_OF_NARROW_PANELS else 1)
    pitch = -(-order // PANEL_COLUMNS) * PANEL_COLUMNS + LINE // call.dtype.bytes
    return max(rows, strip_width(target, call.dtype)), pitch


def panel_bytes(call: LapackCall, target: Target) -> int:
    rows, pitch = _panel_dims(call, target)
    return rows * pitch * call.dtype.bytes


class _Step:
    """The work on the panel whose first column is `top`, inside one function."""

    def __init__(self, call: LapackCall, matrix: Value, panel: Value, top: Value) -> None:
        self.call, self.f, self.top = call, matrix.f, top
        self.order, self.dtype = call.sizes["n"], call.dtype
        self.depth, pitch = _panel_dims(call, self.f.target)
        self.strip = strip_width(self.f.target, self.dtype)
        self.strips = -(-self.order // self.strip)
        self.matrix = Strided(matrix, self.dtype, (self.order, 1))
        self.panel = Strided(panel, self.dtype, (pitch, 1))
        self.end = (top + self.depth).minimum(self.order)

    def share_out(
        self, first: Value, work: Callable[..., None], cost: float, is_shared: bool, *more: Value
    ) -> None:
        """`work` takes a step, the start of a strip from `first` on, and `more`.

        Strips are dealt out in turn, which evens out a triangle, and each stays with one thread.
        """
        units = min(self.strips, UNITS_PER_THREAD * self.f.target.threads)

        def kernel(share: Share) -> None:
            f, (matrix, panel, top, first, *rest) = share.f, share.arguments
            with f.loop(share.begin, share.end) as unit, f.loop(0, -(-self.strips // units)) as n:
                start = (n.index * units + unit.index) * self.strip
                run = partial(work, _Step(self.call, matrix, panel, top), start, *rest)
                f.when((start >= first) & (start < self.order), run)
            f.cycles = cost / f.target.lanes(self.dtype)

        given = [self.matrix.start, self.panel.start, self.top, first, *more]
        launch(self.f, given, units, kernel, is_shared)

    def transfer(self, first: Value, is_inward: bool) -> None:
        """Between the panel and the strip of rows from `first`."""
        f, outer, inner = self.f, self.matrix.moved(first, self.top), self.panel.moved(0, first)
        source, target = (outer, inner) if is_inward else (inner, outer)

        def in_vectors(rows: int) -> None:
            across, along = (self.depth, rows) if is_inward else (rows, self.depth)
            moves = [Move(across, 1, target.strides[0]), Move(along, source.strides[0], 1)]
            Packer(Reader.plain(self.dtype)).pack(moves, Ends(source.start, target.start))

        def one_by_one() -> None:
            counts = [(self.order - first).minimum(self.strip), self.end - self.top]
            with f.loop(0, counts[not is_inward]) as m, f.loop(0, counts[is_inward]) as n:
                target.store(n.index, m.index, source.load(m.index, n.index))

        def of_whole_panel() -> None:
            is_whole = first + self.strip <= self.order
            f.when(is_whole, partial(in_vectors, self.strip))
            if rest := self.order % self.strip:
                f.when(~is_whole, partial(in_vectors, rest))

        f.switch(self.top + self.depth <= self.order, [of_whole_panel, one_by_one])

    @contextmanager
    def rows_in_panel(self, stop: Operand) -> Iterator[None]:
        def transfer(is_inward: bool) -> None:
            count = (self.f.index(stop) + (self.strip - 1)) / self.strip
            with self.f.loop(self.top / self.strip, count) as each:
                self.transfer(each.index * self.strip, is_inward)

        transfer(True)
        yield
        transfer(False)

    def solve(self, x: Strided, is_unit: bool) -> None:
        """By the triangle at the head of the panel."""
        lower = Strided(self.panel.moved(0, self.top).start, self.dtype, self.panel.strides[::-1])
        solve_strip(lower, x, x, self.depth, [(0, self.strip)], is_unit)

    def subtract(
        self, rows: tuple[Value, Operand], first: Value, b: Strided, is_lower: bool
    ) -> None:
        """The panel times `b`, from some rows of the strip of columns that starts at `first`."""
        f, spare = self.f, self.f.allocate(TILE_ROWS * self.strip * self.dtype.bytes)
        spilt, numbers = Strided(spare, self.dtype, (self.strip, 1)), range(TILE_ROWS)
        with f.loop(rows[0] / TILE_ROWS, (f.index(rows[1]) + (TILE_ROWS - 1)) / TILE_ROWS) as tile:
            row = tile.index * TILE_ROWS
            c, a = self.matrix.moved(row, first), self.panel.moved(0, row)
            for n in numbers:
                for column in range(0, self.strip + 1, LINE // self.dtype.bytes):
                    c.moved(n, column).start.prefetch()
            zeros = [f.constant(self.dtype, 0).spread(self.strip)] * TILE_ROWS
            with f.loop(0, self.depth, zeros) as k:
                y = b.load(k.index, 0, self.strip)
                k.state = [a.load(k.index, n).intrinsic("fmuladd", y, k.state[n]) for n in numbers]

            def whole() -> None:
                for n, total in enumerate(k.state):
                    c.store(n, 0, c.load(n, 0, self.strip) - total)

            def part() -> None:
                for n, total in enumerate(k.state):
                    spilt.store(n, 0, total)
                with f.loop(0, (self.order - row).minimum(TILE_ROWS)) as m:
                    stop = row + m.index + 1 if is_lower else self.order
                    with f.loop(0, (stop - first).minimum(self.strip)) as each:
                        at = m.index, each.index
                        c.store(*at, c.load(*at) - spilt.load(*at))

            fits = first + self.strip <= (row if is_lower else self.order)
            f.switch(fits & (row + TILE_ROWS <= self.order), [whole, part])


def _steps(call: LapackCall, a: Value, result: Value, panel: Value, info: Value) -> Iterator[_Step]:
    f, order = a.f, call.sizes["n"]
    size = f.index(order * order * call.dtype.bytes)
    f.when(a.differs(result), lambda: copy_bytes(result, a, size))
    f.store(info, f.constant(S32, 0))
    depth, pitch = _panel_dims(call, f.target)
    with f.loop(0, depth) as row, f.loop(order, pitch) as column:  # so that none is a pivot
        Strided(panel, call.dtype, (pitch, 1)).store(
            row.index, column.index, f.constant(call.dtype, 0)
        )
    with f.loop(0, -(-order // depth)) as step:
        yield _Step(call, result, panel, step.index * depth)


def emit_blocked_cholesky(
    call: LapackCall, a: Value, result: Value, info: Value, panel: Value, is_shared: bool
) -> None:
    """Of the lower triangle."""

    def divide(s: _Step, first: Value) -> None:
        s.transfer(first, True)
        s.solve(s.panel.moved(0, first), False)
        s.transfer(first, False)

    def update(s: _Step, first: Value) -> None:
        rows = first, (first + s.strip).minimum(s.order)
        with s.f.loop(s.end / s.strip, first / s.strip + 1) as each:
            column = each.index * s.strip
            s.subtract(rows, column, s.panel.moved(0, column), True)

    for s in _steps(call, a, result, panel, info):
        with s.rows_in_panel(s.end):
            corner = Workspace(s.f, s.dtype, s.depth, s.depth, s.panel.moved(0, s.top))
            make_upper_factor(corner, s.end - s.top, info, s.top)
        s.share_out(s.end, divide, s.depth**2 * s.order / 2, is_shared)
        s.share_out(s.end, update, s.depth * s.order**2 / 6, is_shared)


def emit_blocked_lu(
    call: LapackCall,
    a: Value,
    result: Value,
    pivots: Value,
    info: Value,
    panel: Value,
    is_shared: bool,
) -> None:
    for s in _steps(call, a, result, panel, info):
        with s.rows_in_panel(s.order), s.f.loop(s.top, s.end) as column:
            _eliminate(s, column.index, pivots, info)
        s.share_out(s.f.index(0), _follow_panel, s.depth * s.order**2 / 3, is_shared, pivots)


def _pivot_row(s: _Step, column: Strided, here: Value) -> Value:
    """The first of those with the largest magnitude, whose bits order as integers do."""
    f, lanes, counter = s.f, s.f.target.lanes(s.dtype), integer_like(s.dtype)
    start = [f.constant(counter, -1).spread(lanes), here.resize(counter).spread(lanes)]
    with f.loop(here / lanes, -(-s.order // lanes), start) as each:
        first, (largest, best) = each.index * lanes, each.state
        x, rows = column.load(0, first, lanes), _rows_from(s, first, lanes)
        size = x.intrinsic("fabs").bitcast(counter)
        wins = x.equals(x) & (rows >= start[1]) & (size > largest)
        each.state = [wins.select(size, largest), wins.select(rows, best)]

    def across(name: str, x: Value) -> Value:
        suffix = intrinsic_suffix(counter, lanes)
        return f.call_pure(f"llvm.vector.reduce.{name}.{suffix}", counter, 1, x)

    largest, best = each.state
    found = across("smin", largest.equals(across("smax", largest)).select(best, s.order))
    # Past the last row there are only zeros, which can win if every other element is a NaN.
    return (found < s.order).select(found.resize(here.dtype), here)


def _rows_from(s: _Step, first: Value, lanes: int) -> Value:
    counter = integer_like(s.dtype)
    return Affine.each_lane(lanes).value(s.f, counter) + first.resize(counter)


def _eliminate(s: _Step, here: Value, pivots: Value, info: Value) -> None:
    """One column of the panel, from those right of it."""
    f, number, count = s.f, here - s.top, s.end - s.top
    column = s.panel.moved(number)
    best = _pivot_row(s, column, here)
    pivot = column.load(0, best)
    f.store(pivots.offset(here, S32), best.resize(S32) + 1)
    f.store(info, note_failure(f.load(info, S32), pivot.differs(0), here))
    inverse = 1 / pivot.equals(0).select(1, pivot)

    def swap() -> None:
        with f.loop(0, count) as each:
            _swap(s.panel.moved(each.index, here), s.panel.moved(each.index, best), 1)

    f.when(best.differs(here), swap)
    spare = Strided(f.allocate(s.depth * s.dtype.bytes), s.dtype, (1, 0))
    with f.loop(number, count) as each:  # A load would wait for the vectors stored over these.
        spare.store(each.index, 0, s.panel.load(each.index, here))
    with f.loop(here / s.strip, s.strips) as strip:
        first = strip.index * s.strip
        is_below = _rows_from(s, first, s.strip) > here.resize(integer_like(s.dtype))
        given = column.load(0, first, s.strip)
        factors = given * inverse
        column.store(0, first, is_below.select(factors, given))

        def take_multiple(state: Values) -> Values:
            old = s.panel.load(state[0], first, s.strip)
            new = old - factors * spare.load(state[0], 0)
            s.panel.store(state[0], first, is_below.select(new, old))
            return [state[0] + 1]

        f.while_loop([number + 1], lambda state: state[0] < count, take_multiple)


def _swap(one: Strided, other: Strided, lanes: int) -> None:
    x, y = one.load(0, 0, lanes), other.load(0, 0, lanes)
    one.store(0, 0, y)
    other.store(0, 0, x)


def _follow_panel(s: _Step, first: Value, pivots: Value) -> None:
    """Swaps the rows of a strip of columns. Right of the panel, it also eliminates."""
    f, strip = s.f, s.matrix.moved(0, first)
    upper = Strided(f.allocate(s.depth * s.strip * s.dtype.bytes), s.dtype, (s.strip, 1))

    def for_rows(body: Callable[[Value, int], None]) -> None:
        def run(lanes: int) -> None:
            with f.loop(s.top, s.end) as row:
                body(row.index, lanes)

        widths = s.strip, s.order % s.strip or s.strip
        f.switch(first + s.strip <= s.order, [partial(run, lanes) for lanes in widths])

    def swap(row: Value, lanes: int) -> None:
        other = f.load(pivots.offset(row, S32), S32).resize(row.dtype) - 1
        _swap(strip.moved(row), strip.moved(other), lanes)

    def load(row: Value, lanes: int) -> None:
        upper.store(row - s.top, 0, resized(strip.load(row, 0, lanes), s.strip))

    def eliminate() -> None:
        for_rows(load)
        s.solve(upper, True)
        for_rows(lambda row, lanes: strip.store(row, 0, upper.load(row - s.top, 0, lanes)))
        s.subtract((s.end, s.order), first, upper, False)

    f.when((first < s.top) | (first >= s.end), lambda: for_rows(swap))
    f.when(first >= s.end, eliminate)
