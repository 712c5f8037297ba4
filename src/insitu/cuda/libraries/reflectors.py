"""Q from the reflectors of a batch of QR factorisations, for which no library has a routine.

With the reflectors as the columns of V and their scales on the diagonal of D, their product is
I - V (I + D U)⁻¹ D Vᴴ, where U is the part of Vᴴ V above the diagonal. That is the compact WY form,
in two products and a triangular solve.
"""

from __future__ import annotations

from collections.abc import Callable

from insitu.hlo import Builder, Instruction
from insitu.hlo.attributes import Attributes
from insitu.passes.expand.linear_algebra.matrices import COLUMNS, ROWS, Matrix

Parts = list[Matrix]  # a real matrix, or the real and imaginary parts of a complex one
Solve = Callable[[Builder, Instruction, Instruction], Instruction]


def orthogonal_factors(b: Builder, a: Instruction, tau: Instruction, solve: Solve) -> Instruction:
    """`solve` takes a unit upper triangle, and reads nothing else of that matrix."""
    whole = _split(b, a)
    first, count, width = whole[0], tau.shape.dims[-1], a.shape.dims[-1]
    identity = [first.identity(), first.like(0)][: len(whole)]
    if not count:
        return _joined(b, identity)
    is_below = first.counter(ROWS) > first.counter(COLUMNS)
    v = [x.where(is_below, e).part(COLUMNS, 0, count) for x, e in zip(whole, identity, strict=True)]
    adjoint = [v[0].transposed, *(-x.transposed for x in v[1:])]
    scaled = _times(Matrix.__mul__, _split(b, Matrix.of_columns(b, tau).inst), adjoint)
    sides = [x.part(COLUMNS, 0, width) for x in scaled]
    solved = solve(b, _joined(b, _times(_dot, scaled, v)), _joined(b, sides))
    taken = _times(_dot, v, _split(b, solved))
    return _joined(b, [e - x for e, x in zip(identity, taken, strict=True)])


def _split(b: Builder, x: Instruction) -> Parts:
    if x.shape.dtype.kind != "complex":
        return [Matrix(b, x)]
    return [Matrix(b, b.op(part, x)) for part in ("real", "imag")]


def _joined(b: Builder, parts: Parts) -> Instruction:
    return b.op("complex", *(x.inst for x in parts)) if len(parts) > 1 else parts[0].inst


def _times(product: Callable[[Matrix, Matrix], Matrix], x: Parts, y: Parts) -> Parts:
    if len(x) == 1:
        return [product(x[0], y[0])]
    (a, b), (c, d) = x, y
    return [product(a, c) - product(b, d), product(a, d) + product(b, c)]


def _dot(x: Matrix, y: Matrix) -> Matrix:
    batch = tuple(range(len(x.batch)))
    axes = Attributes(lhs_batch_dims=batch, rhs_batch_dims=batch)
    axes |= {"lhs_contracting_dims": (len(batch) + 1,), "rhs_contracting_dims": (len(batch),)}
    shape = x.inst.shape.with_dims((*x.batch, x.dims[ROWS], y.dims[COLUMNS]))
    return Matrix(x.b, x.b.op("dot", x.inst, y.inst, shape=shape, **axes))
