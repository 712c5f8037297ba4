"""A triangular solve from the left, as a register tile that moves down the rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from insitu.codegen.target import Target
from insitu.codegen.values import Operand, Value
from insitu.cpu.lanes import group_lanes, lane_sums
from insitu.cpu.launch import Share, launch
from insitu.hlo import DType
from insitu.hlo.lapack import LapackCall

TILE_ROWS = 4
MIN_ORDER_IN_VECTORS = 32  # with one right-hand side
REGISTERS_PER_VECTOR = 8  # of the tile's width


@dataclass(frozen=True)
class Strided:
    start: Value
    dtype: DType
    strides: tuple[int, int]

    def moved(self, rows: Operand, columns: Operand = 0) -> Strided:
        start = self.start.offset(rows * self.strides[0], self.dtype)
        return Strided(
            start.offset(columns * self.strides[1], self.dtype), self.dtype, self.strides
        )

    def load(self, row: Operand, column: Operand, lanes: int = 1) -> Value:
        return self.start.f.load(self.moved(row, column).start, self.dtype, lanes)

    def store(self, row: Operand, column: Operand, value: Value) -> None:
        self.start.f.store(self.moved(row, column).start, value)


def strip_width(target: Target, dtype: DType) -> int:
    return target.lanes(dtype) * (target.vector_registers // REGISTERS_PER_VECTOR)


def emit_triangular_solve(
    call: LapackCall, matrix: Value, rhs: Value, result: Value, is_shared: bool
) -> None:
    f, dtype, order, width = matrix.f, call.dtype, call.sizes["m"], call.sizes["n"]
    strip, is_unit = strip_width(f.target, dtype), call.letters["diag"] == "U"
    if width == 1 and order >= MIN_ORDER_IN_VECTORS:
        a, b, x = _oriented(call, matrix, rhs, result)
        _solve_vector(a, b, x, order, is_unit)
        return

    def solve(pointers: Sequence[Value], first: Operand, count: int) -> None:
        a, b, x = _oriented(call, *pointers)
        vectors = _vectors(count, f.target.lanes(dtype))
        solve_strip(a, b.moved(0, first), x.moved(0, first), order, vectors, is_unit)

    def strips(share: Share) -> None:
        with share.f.loop(share.begin, share.end) as each:
            solve(share.arguments, each.index * strip, strip)
        share.f.cycles = order * order * width / (2 * f.target.lanes(dtype))

    if width >= strip:
        launch(f, [matrix, rhs, result], width // strip, strips, is_shared)
    if rest := width % strip:
        solve([matrix, rhs, result], width - rest, rest)


def _oriented(call: LapackCall, matrix: Value, *others: Value) -> list[Strided]:
    """An upper triangle is a lower one read backwards."""
    dtype, order, width = call.dtype, call.sizes["m"], call.sizes["n"]
    is_turned = call.letters["trans_x"] != "N"
    step = 1 if (call.letters["uplo"] == "L") != is_turned else -1
    first, strides = 0 if step > 0 else order - 1, (step * order, step)
    corner = matrix.offset(first * (order + 1), dtype)
    return [
        Strided(corner, dtype, strides[::-1] if is_turned else strides),
        *(Strided(p.offset(first * width, dtype), dtype, (step * width, 1)) for p in others),
    ]


def _solve_vector(a: Strided, b: Strided, x: Strided, order: int, is_unit: bool) -> None:
    """A square of `a` at a time, with vectors along whichever axis is contiguous."""
    f, is_backward = a.start.f, x.strides[0] < 0
    side, group = min(f.target.lanes(a.dtype), 2 * TILE_ROWS), group_lanes(a.dtype)

    def run(of: Strided, row: Operand, column: Operand, count: int, axis: int) -> Value:
        """In the order of memory."""
        last = (count - 1) * is_backward
        return of.load(row + last * (1 - axis), column + last * axis, count)

    def known_terms(top: Value, count: int) -> list[Value]:
        is_along_rows = abs(a.strides[1]) == 1
        zero = f.constant(a.dtype, 0).spread(side if is_along_rows else count)
        with f.loop(0, top / side, [zero] * (count if is_along_rows else side)) as each:
            first, numbers = each.index * side, range(len(each.state))
            if is_along_rows:
                known = run(x, first, 0, side, 0)
                terms = [run(a, top + n, first, side, 1) * known for n in numbers]
            else:
                terms = [run(a, top, first + n, count, 0) * x.load(first + n, 0) for n in numbers]
            each.state = list(map(Value.__add__, each.state, terms))
        if is_along_rows:
            sums = [lane_sums(each.state[n : n + group]) for n in range(0, count, group)]
            return [sums[n // group].lane(n % group) for n in range(count)]
        total = sum(each.state[1:], each.state[0])
        return [total.lane(count - 1 - n if is_backward else n) for n in range(count)]

    def solve(top: Value, count: int) -> None:
        zeros = [f.constant(a.dtype, 0)] * count
        known = f.switch(top > 0, [lambda: known_terms(top, count), lambda: zeros])
        rest = [b.load(top + n, 0) - y for n, y in enumerate(known)]
        _solve_triangle(a.moved(top, top), x.moved(top), rest, [(0, 1)], is_unit)

    with f.loop(0, order // side) as tile:
        solve(tile.index * side, side)
    if rest := order % side:
        solve(f.index(order - rest), rest)


_Vectors = Sequence[tuple[int, int]]  # the first column and the lanes of each


def _vectors(width: int, lanes: int) -> _Vectors:
    return [(n, min(lanes, width - n)) for n in range(0, width, lanes)]


def solve_strip(
    a: Strided, b: Strided, x: Strided, order: int, vectors: _Vectors, is_unit: bool
) -> None:
    f, leading = a.start.f, (order - 1) % TILE_ROWS + 1

    def given(rows: Strided, count: int) -> list[Value]:
        return [rows.load(row, *vector) for row in range(count) for vector in vectors]

    _solve_triangle(a, x, given(b, leading), vectors, is_unit)
    if order == leading:
        return
    with f.loop(0, (order - leading) // TILE_ROWS) as tile:
        top = tile.index * TILE_ROWS + leading
        with f.loop(0, top, given(b.moved(top), TILE_ROWS)) as above:
            known, factors = given(x.moved(above.index), 1), a.moved(top, above.index)
            terms = (
                y * z for row in range(TILE_ROWS) for y in [factors.load(row, 0)] for z in known
            )
            above.state = list(map(Value.__sub__, above.state, terms))
        _solve_triangle(a.moved(top, top), x.moved(top), above.state, vectors, is_unit)


def _solve_triangle(
    a: Strided, x: Strided, tile: Sequence[Value], vectors: _Vectors, is_unit: bool
) -> None:
    solved: list[Sequence[Value]] = []
    for row in range(len(tile) // len(vectors)):
        values = tile[row * len(vectors) : (row + 1) * len(vectors)]
        for column, known in enumerate(solved):
            factor = a.load(row, column)
            values = [y - factor * z for y, z in zip(values, known, strict=True)]
        if not is_unit:
            inverse = 1 / a.load(row, row)
            values = [y * inverse for y in values]
        solved.append(values)
        for (column, _), value in zip(vectors, values, strict=True):
            x.store(row, column, value)
