"""Tridiagonal systems, by elimination with partial pivoting, as two loops.

The loops run along the first axis, so that each step works on the whole batch in vectors.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from insitu.hlo import Builder, HloError, Instruction
from insitu.hlo.builder import Values
from insitu.passes.expand.linear_algebra.matrices import COLUMNS, ROWS, Matrix, first_failure
from insitu.passes.rewrite import Rewriter

Matrices = Sequence[Matrix]
Step = Callable[[Matrices, Matrices], tuple[Matrices, Matrices]]  # state, rows -> state, new rows


def solve(b: Builder, *operands: Instruction) -> Values:
    """The results of `gtsv`."""
    diagonal, first, second, rhs = _eliminate(b, *operands)
    lower, upper = (Matrix.of_columns(b, operands[n]) for n in (0, 2))
    last = rhs.dims[ROWS] - 1
    bands = [
        Matrix.joined([lower.row(0), second.part(ROWS, 0, last)], ROWS),
        diagonal,
        Matrix.joined([first.part(ROWS, 0, last), upper.row(last)], ROWS),
    ]
    x, is_fine = _substitute(diagonal, first, second, rhs), diagonal.equals(0).apply("not")
    return [*(band.as_vectors() for band in bands), x.inst, first_failure(is_fine)]


def perturbed_solve(b: Rewriter, inst: Instruction) -> Instruction | None:
    """Inverse iteration solves singular systems, so pivots that vanish are moved off zero."""
    if inst.attrs["custom_call_target"] != "tridiagonal_solve_perturbed_ffi":
        return None
    shape, band = inst.shape, inst.shape.with_dims(inst.shape.dims[:-1])
    is_numeric = shape.dtype.real.name in ("f32", "f64") and shape.rank >= 2
    if not is_numeric or [x.shape for x in inst.operands] != [band, band, band, shape]:
        raise HloError(inst, "needs three diagonals and a right-hand side like its result")
    if not shape.size:
        return inst.operands[3]
    diagonal, first, second, rhs = _eliminate(b, *inst.operands)
    sizes = abs(diagonal).apply("maximum", abs(first)).apply("maximum", abs(second))
    limits = np.finfo(shape.dtype.numpy)
    least = sizes.reduce("maximum", ROWS, float(limits.tiny / limits.eps)) * float(limits.eps)
    moved = (-least).where(-diagonal.apply("real") > 0, least)
    moved = Matrix(b, b.convert(moved.inst, shape.dtype))
    return _substitute(moved.where(least > abs(diagonal), diagonal), first, second, rhs).inst


def _eliminate(b: Builder, *operands: Instruction) -> Matrices:
    """The three diagonals of the upper factor, and the right-hand side that goes with it."""
    lower, diagonal, upper = (Matrix.of_columns(b, x) for x in operands[:3])
    rhs, last = Matrix(b, operands[3]), diagonal.dims[ROWS] - 1
    upper = upper.unless(upper.counter(ROWS).equals(last), 0)

    def step(state: Matrices, below: Matrices) -> tuple[Matrices, Matrices]:
        above = [state[0], state[1], state[1].like(0), state[2]]
        swaps = abs(below[0]) > abs(above[0])
        pivot = [y.where(swaps, x) for x, y in zip(above, below, strict=True)]
        other = [x.where(swaps, y) for x, y in zip(above, below, strict=True)]
        factor = other[0] / pivot[0].unless(pivot[0].equals(0), 1)
        return [x - factor * y for x, y in zip(other[1:], pivot[1:], strict=True)], pivot

    # A row of zeros after the last one lets every step be alike.
    given = [lower, diagonal, upper, rhs]
    following = [Matrix.joined([x.part(ROWS, 1), x.row(0).like(0)], ROWS) for x in given]
    return _scan(step, [x.row(0) for x in given[1:]], following, given, backwards=False)


def _substitute(diagonal: Matrix, first: Matrix, second: Matrix, rhs: Matrix) -> Matrix:
    def step(known: Matrices, row: Matrices) -> tuple[Matrices, Matrices]:
        x = (row[3] - row[2] * known[1] - row[1] * known[0]) * (1 / row[0])
        return [x, known[0]], [x]

    zeros = rhs.row(0).like(0)
    return _scan(step, [zeros, zeros], [diagonal, first, second, rhs], [rhs], backwards=True)[0]


def _scan(
    step: Step, state: Matrices, inputs: Matrices, like: Matrices, backwards: bool
) -> Matrices:
    """Run `step` on each row of the inputs. The rows that it makes form matrices `like` these."""
    b, batch, length = inputs[0].b, inputs[0].batch, inputs[0].dims[ROWS]
    order, count = (len(batch), *range(len(batch)), len(batch) + 1), 1 + len(state) + len(like)

    def body(b: Builder, values: Values) -> Values:
        at = b.op("subtract", b.index(length - 1), values[0]) if backwards else values[0]
        starts = [at, *[b.index(0)] * (len(batch) + 1)]
        taken = (b.dynamic_slice(x, starts, (1, *x.shape.dims[1:])) for x in values[count:])
        rows = [Matrix(b, b.reshape(x, (*batch, 1, x.shape.dims[-1]))) for x in taken]
        following, made = step([Matrix(b, x) for x in values[1 : 1 + len(state)]], rows)
        updated = [
            b.with_slice(x, b.reshape(row.inst, (1, *x.shape.dims[1:])), *starts)
            for x, row in zip(values[1 + len(state) : count], made, strict=True)
        ]
        return [b.op("add", values[0], b.index(1)), *(x.inst for x in following), *updated]

    shapes = (x.inst.shape.with_dims((length, *batch, x.dims[COLUMNS])) for x in like)
    results = b.loop(
        [b.index(0), *(x.inst for x in state), *(b.op("undefined", shape=x) for x in shapes)],
        [b.transpose(x.inst, order) for x in inputs],
        lambda b, values: b.compare("LT", values[0], b.index(length)),
        body,
    )
    back = [order.index(axis) for axis in range(len(order))]
    return [Matrix(b, b.transpose(x, back)) for x in results[1 + len(state) :]]
