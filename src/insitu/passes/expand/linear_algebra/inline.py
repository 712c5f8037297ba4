"""Factors and solves of small real matrices as straight-line code, with LAPACK's conventions."""

from __future__ import annotations

from collections.abc import Callable

from insitu.hlo import Builder, Instruction
from insitu.hlo.builder import Values
from insitu.hlo.lapack import LapackCall
from insitu.passes.expand.linear_algebra.matrices import COLUMNS, ROWS, Matrix, first_failure


def _cholesky(b: Builder, call: LapackCall, given: Instruction) -> Values:
    """Each pivot waits for a division by the one before, but not for its square root."""
    lower = call.letters["uplo"] == "L"
    a = rest = Matrix(b, given).transposed if lower else Matrix(b, given)
    scaled, pivots = [], []
    for n in range(a.dims[ROWS]):
        row = rest.row(0)
        pivots.append(row.column(n))
        scaled.append(row / pivots[-1])
        if n + 1 < a.dims[ROWS]:
            rest = rest.part(ROWS, 1) - row.part(COLUMNS, n + 1).transposed * scaled[-1]
    diagonal = Matrix.joined(pivots, ROWS)
    factor = Matrix.joined(scaled, ROWS) * diagonal.apply("sqrt")
    factor = factor.where(a.counter(COLUMNS) >= a.counter(ROWS), a)
    return (factor.transposed if lower else factor).inst, first_failure(diagonal > 0)


def _triangular_solve(b: Builder, call: LapackCall, given: Instruction, rhs: Instruction) -> Values:
    a, x, lower = Matrix(b, given), Matrix(b, rhs), call.letters["uplo"] == "L"
    order = a.dims[ROWS]
    inverses = 1 / Matrix.joined([a.row(n).column(n) for n in range(order)], ROWS)
    if call.letters["trans_x"] != "N":
        a, lower = a.transposed, not lower
    solved: dict[int, Matrix] = {}
    for n in range(order) if lower else reversed(range(order)):
        at, others = (0, (1, None)) if lower else (n, (0, n))
        solved[n] = x.row(at) if call.letters["diag"] == "U" else x.row(at) * inverses.row(n)
        if len(solved) < order:
            factors = a.column(n).part(ROWS, *((n + 1, None) if lower else (0, n)))
            x = x.part(ROWS, *others) - factors * solved[n]
    return [Matrix.joined([solved[n] for n in range(order)], ROWS).inst]


def _lu(b: Builder, _: LapackCall, given: Instruction) -> Values:
    rest = Matrix(b, given)
    rows, choices, pivots = [], [], []
    for n in range(min(rest.dims)):
        row, choice, rest = _take_pivot_row(rest, n)
        rows.append(row)
        choices.append(choice + (n + 1))
        pivots.append(pivot := row.column(n))
        if rest.dims[ROWS]:
            factors = rest.column(n) / pivot.unless(pivot.equals(0), 1)
            columns = rest.counter(COLUMNS)
            rest = (rest - factors * row).where(columns > n, factors.where(columns.equals(n), rest))
    is_fine = Matrix.joined(pivots, ROWS).equals(0).apply("not")
    factors = Matrix.joined([*rows, rest], ROWS)
    return factors.inst, Matrix.joined(choices, ROWS).as_vectors(), first_failure(is_fine)


def _take_pivot_row(a: Matrix, column: int) -> tuple[Matrix, Matrix, Matrix]:
    """The first row that is largest in a column, its number, and the rest with row 0 there."""
    sizes, numbers = abs(a.column(column)), a.column(column).counter(ROWS)
    entries = [(sizes.row(n), numbers.row(n), a.row(n)) for n in range(a.dims[ROWS])]
    while len(entries) > 1:
        winners = []
        for first, second in zip(entries[::2], entries[1::2], strict=False):
            wins = second[0] > first[0]
            size, number, row = (y.where(wins, x) for x, y in zip(first, second, strict=True))
            winners.append((size, number, row))
        entries = winners + entries[2 * len(winners) :]
    (_, number, row), rest = entries[0], a.part(ROWS, 1)
    return row, number, rest.unless(numbers.part(ROWS, 1).equals(number), a.row(0))


def _reflected(a: Matrix, vector: Matrix, tau: Matrix) -> Matrix:
    return a - (vector * tau) * (vector * a).reduce("add", ROWS, 0)


def _qr(b: Builder, _: LapackCall, given: Instruction) -> Values:
    rest = Matrix(b, given)
    rows, taus = [], []
    for n in range(min(rest.dims)):
        column, columns = rest.column(n), rest.counter(COLUMNS)
        alpha, below = column.row(0), column.part(ROWS, 1)
        if not below.dims[ROWS]:
            taus.append(alpha.like(0))
            break
        largest = abs(below).reduce("maximum", ROWS, 0)
        is_done, scale = largest.equals(0), largest.apply("maximum", abs(alpha))
        ratios = column / scale  # whose squares neither overflow nor vanish
        length = (ratios * ratios).reduce("add", ROWS, 0).apply("sqrt") * scale
        is_negative = alpha.like(0).apply("compare", alpha, direction="GT", type="TOTALORDER")
        beta = alpha.where(is_done, length.where(is_negative, -length))
        taus.append(((beta - alpha) / beta).unless(is_done, 0))
        below = below.where(is_done, below / (alpha - beta))
        reflected = _reflected(rest, Matrix.joined([alpha.like(1), below], ROWS), taus[-1])
        stored = Matrix.joined([beta, below], ROWS).where(columns.equals(n), rest)
        rest = reflected.where(columns > n, stored)
        rows.append(rest.row(0))
        rest = rest.part(ROWS, 1)
    return Matrix.joined([*rows, rest], ROWS).inst, Matrix.joined(taus, ROWS).as_vectors()


def _orthogonal_factor(
    b: Builder, _: LapackCall, given: Instruction, scales: Instruction
) -> Values:
    a, taus = Matrix(b, given), Matrix.of_columns(b, scales)
    q = a.identity()
    for n in reversed(range(taus.dims[ROWS])):
        column = a.column(n).part(ROWS, n)
        vector = column.unless(column.counter(ROWS).equals(0), 1)
        q = Matrix.joined(
            [q.part(ROWS, 0, n), _reflected(q.part(ROWS, n), vector, taus.row(n))], ROWS
        )
    return [q.inst]


ROUTINES: dict[str, Callable[..., Values]] = {
    "potrf": _cholesky,
    "trsm": _triangular_solve,
    "getrf": _lu,
    "geqrf": _qr,
    "orgqr": _orthogonal_factor,
}
