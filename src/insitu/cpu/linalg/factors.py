"""Cholesky and LU factors of a matrix that fits the first cache, with vectors along its rows."""

from __future__ import annotations

from collections.abc import Callable

from insitu.codegen.function import Function, Values
from insitu.codegen.index import Affine
from insitu.codegen.values import Value, integer_like, power_above
from insitu.cpu.lanes import resized
from insitu.cpu.linalg.solves import Strided
from insitu.cpu.products.elements import Reader
from insitu.cpu.products.packing import Ends, Move, Packer
from insitu.hlo import DType
from insitu.hlo.lapack import LapackCall
from insitu.hlo.shape import S32

VECTORS_PER_CHUNK = 4


class Workspace:
    """A matrix whose rows are padded to whole chunks. It is on the stack, unless it is `given`."""

    def __init__(
        self, f: Function, dtype: DType, rows: int, columns: int, given: Strided | None = None
    ) -> None:
        self.f, self.dtype, self.rows, self.columns = f, dtype, rows, columns
        self.lanes = min(VECTORS_PER_CHUNK * f.target.lanes(dtype), power_above(columns))
        self.chunks = -(-columns // self.lanes)
        self.pitch = given.strides[0] if given else self.chunks * self.lanes
        self.start = given.start if given else f.allocate(rows * self.pitch * dtype.bytes)

    def at(self, row: Value, column: Value) -> Value:
        return self.start.offset(row * self.pitch, self.dtype).offset(column, self.dtype)

    def element(self, row: Value, column: Value) -> Value:
        return self.f.load(self.at(row, column), self.dtype)

    def chunk(self, row: Value, first: Value) -> Value:
        return self.f.load(self.at(row, first), self.dtype, self.lanes)

    def distances(self, first: Value, column: Value) -> Value:
        """How far right of a column each lane of a chunk is."""
        counter = integer_like(self.dtype)
        return Affine.each_lane(self.lanes).value(self.f, counter) + (first - column).resize(
            counter
        )

    def from_column(self, column: Value, body: Callable[[Value], None]) -> None:
        """Call `body` with the first column of each chunk, from the one that holds `column`."""
        first = column / self.lanes if self.chunks > 1 and column.constant != 0 else 0
        with self.f.loop(first, self.chunks) as each:
            body(each.index * self.lanes)

    def fill(self, source: Value, transposed: bool) -> None:
        if transposed:
            moves = [Move(self.rows, 1, self.pitch), Move(self.columns, self.rows, 1)]
            Packer(Reader.plain(self.dtype)).pack(moves, Ends(source, self.start))
            return
        with self.f.loop(0, self.rows) as row:
            for first in range(0, self.columns, self.lanes):
                start = source.offset(row.index * self.columns + first, self.dtype)
                part = self.f.load(start, self.dtype, min(self.lanes, self.columns - first))
                self.f.store(self.at(row.index, self.f.index(first)), resized(part, self.lanes))

    def empty_into(self, target: Value, transposed: bool) -> None:
        moves = [Move(self.rows, self.pitch, self.columns), Move(self.columns, 1, 1)]
        if transposed:
            moves = [Move(self.columns, 1, self.rows), Move(self.rows, self.pitch, 1)]
        Packer(Reader.plain(self.dtype)).pack(moves, Ends(self.start, target))


def note_failure(info: Value, is_fine: Value, step: Value) -> Value:
    return (is_fine | info.differs(0)).select(info, step.resize(S32) + 1)


def emit_cholesky(call: LapackCall, a: Value, result: Value, info: Value) -> None:
    f, order, lower = a.f, call.sizes["n"], call.letters["uplo"] == "L"
    w = Workspace(f, call.dtype, order, order)
    w.fill(a, transposed=lower)
    f.store(info, f.constant(S32, 0))
    make_upper_factor(w, f.index(order), info, f.index(0))
    w.empty_into(result, transposed=lower)


def make_upper_factor(w: Workspace, order: Value, info: Value, top: Value) -> None:
    """A row at a time, each from the rows above it. `info` counts rows from `top`."""
    f, root = w.f, w.f.allocate(w.dtype.bytes)
    with f.loop(0, order) as step:
        row = step.index

        def finish(first: Value) -> None:
            def subtract(state: Values) -> Values:
                return [
                    state[0] + 1,
                    state[1] - w.element(state[0], row) * w.chunk(state[0], first),
                ]

            def take_root() -> None:
                f.store(w.at(row, first), rest)
                pivot = w.element(row, row)
                f.store(root, pivot.intrinsic("sqrt"))
                f.store(info, note_failure(f.load(info, S32), pivot > 0, top + row))

            given = w.chunk(row, first)
            rest = f.while_loop([f.index(0), given], lambda state: state[0] < row, subtract)[1]
            f.when(first <= row, take_root)
            distances, diagonal = w.distances(first, row), f.load(root, w.dtype)
            left = distances.equals(0).select(diagonal, given)
            f.store(w.at(row, first), (distances > 0).select(rest * (1 / diagonal), left))

        w.from_column(row, finish)


def emit_lu(call: LapackCall, a: Value, result: Value, pivots: Value, info: Value) -> None:
    f, rows = a.f, call.sizes["m"]
    w = Workspace(f, call.dtype, rows, call.sizes["n"])
    w.fill(a, transposed=False)
    with f.loop(0, call.sizes["k"], [f.constant(S32, 0)]) as step:
        here = step.index
        with f.loop(here, rows, [f.constant(w.dtype, -1), here]) as search:
            size, (largest, best) = w.element(search.index, here).intrinsic("fabs"), search.state
            search.state = [
                (size > largest).select(size, largest),
                (size > largest).select(search.index, best),
            ]
        best = search.state[1]
        pivot = w.element(best, here)
        f.store(pivots.offset(here, S32), best.resize(S32) + 1)
        step.state = [note_failure(step.state[0], pivot.differs(0), here)]
        _swap_rows(w, here, best)
        f.when(here < rows - 1, lambda: _eliminate(w, here, 1 / pivot.equals(0).select(1, pivot)))
    f.store(info, step.state[0])
    w.empty_into(result, transposed=False)


def _swap_rows(w: Workspace, one: Value, other: Value) -> None:
    def swap(first: Value) -> None:
        x, y = w.chunk(one, first), w.chunk(other, first)
        w.f.store(w.at(one, first), y)
        w.f.store(w.at(other, first), x)

    w.from_column(w.f.index(0), swap)


def _eliminate(w: Workspace, step: Value, inverse: Value) -> None:
    """The chunk with the pivot's column comes first, and leaves the multipliers there."""
    f = w.f

    def update(first: Value) -> None:
        above, distances = w.chunk(step, first), w.distances(first, step)

        def each_row(has_pivot: bool) -> None:
            with f.loop(step + 1, w.rows) as row:
                given, factor = w.chunk(row.index, first), w.element(row.index, step)
                factor = factor * inverse if has_pivot else factor
                rest = given - factor * above
                if has_pivot:
                    rest = (distances > 0).select(rest, distances.equals(0).select(factor, given))
                f.store(w.at(row.index, first), rest)

        if w.chunks == 1:
            each_row(True)
        else:
            f.switch(first <= step, [lambda: each_row(True), lambda: each_row(False)])

    w.from_column(step, update)
