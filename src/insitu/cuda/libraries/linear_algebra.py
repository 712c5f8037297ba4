"""Rewrites JAX's LAPACK calls into library calls.

Arrays here are row-major, so a library sees each matrix transposed. A Cholesky factorisation and a
triangular solve make up for that by swapping triangles and sides. The rest are given transposes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from insitu.cuda.libraries import cusolver
from insitu.cuda.libraries.calls import LibraryCall, add_call
from insitu.cuda.libraries.reflectors import orthogonal_factors
from insitu.hlo import Builder, Instruction, Shape
from insitu.hlo.lapack import LapackCall
from insitu.hlo.shape import S32, tuple_shape
from insitu.passes.expand.linear_algebra.matrices import swap_last
from insitu.passes.rewrite import Rewriter, Rules

Results = list[Instruction]


def _sizes(x: Instruction) -> tuple[str, int, int, int]:
    """The type, the batch, and the rows and columns that a library sees."""
    *batch, columns, rows = x.shape.dims
    return x.shape.dtype.name, math.prod(batch), rows, columns


def _in_place(b: Builder, call: LibraryCall, x: Instruction, others: Sequence[Shape]) -> Results:
    return b.elements(add_call(b, call, [x], tuple_shape([x.shape, *others]), overwrites=0))


def _each_matrix(x: Instruction, *dims: int) -> Shape:
    return x.shape.with_dims((*x.shape.dims[:-2], *dims))


def _info(x: Instruction) -> Shape:
    return _each_matrix(x).with_dtype(S32)


def _potrf(b: Builder, inst: Instruction, call: LapackCall) -> Results:
    (a,) = inst.operands
    return _in_place(b, cusolver.Cholesky(*_sizes(a), call.letters["uplo"] != "L"), a, [_info(a)])


def _trsm(b: Builder, inst: Instruction, call: LapackCall) -> Results:
    (a, rhs), letters = inst.operands, call.letters
    left, lower, unit = letters["side"] == "L", letters["uplo"] == "L", letters["diag"] == "U"
    solve = cusolver.TriangularSolve(*_sizes(rhs), not left, not lower, letters["trans_x"], unit)
    return [add_call(b, solve, [a, rhs], rhs.shape, overwrites=1)]


def _solve_unit_upper(b: Builder, a: Instruction, rhs: Instruction) -> Instruction:
    solve = cusolver.TriangularSolve(*_sizes(rhs), False, True, "N", unit_diagonal=True)
    return add_call(b, solve, [a, rhs], rhs.shape, overwrites=1)


def _getrf(b: Builder, inst: Instruction, _: LapackCall) -> Results:
    a = swap_last(b, inst.operands[0])
    pivots = _each_matrix(a, min(a.shape.dims[-2:])).with_dtype(S32)
    factors, *rest = _in_place(b, cusolver.Lu(*_sizes(a)), a, [pivots, _info(a)])
    return [swap_last(b, factors), *rest]


def _geqrf(b: Builder, inst: Instruction, _: LapackCall) -> Results:
    a = swap_last(b, inst.operands[0])
    factors, scales = _in_place(
        b, cusolver.Qr(*_sizes(a)), a, [_each_matrix(a, min(a.shape.dims[-2:]))]
    )
    return [swap_last(b, factors), scales]


def _orgqr(b: Builder, inst: Instruction, _: LapackCall) -> Results:
    a, scales = swap_last(b, inst.operands[0]), inst.operands[-1]
    if cusolver.Qr(*_sizes(a)).is_batched:
        return [orthogonal_factors(b, inst.operands[0], scales, _solve_unit_upper)]
    call = cusolver.Reflections(*_sizes(a), scales.shape.dims[-1])
    return [swap_last(b, add_call(b, call, [a, scales], a.shape, overwrites=0))]


def _syevd(b: Builder, inst: Instruction, lapack: LapackCall) -> Results:
    a, letters = swap_last(b, inst.operands[0]), lapack.letters
    values = _each_matrix(a, a.shape.dims[-1]).with_dtype(a.shape.dtype.real)
    call = cusolver.Eigh(*_sizes(a), letters["uplo"] == "L", letters["mode"] == "V")
    vectors, *rest = _in_place(b, call, a, [values, _info(a)])
    return [swap_last(b, vectors), *rest]


def _gesdd(b: Builder, inst: Instruction, lapack: LapackCall) -> Results:
    a, mode = swap_last(b, inst.operands[0]), lapack.letters["mode"]
    n, m = a.shape.dims[-2:]
    values = _each_matrix(a, min(m, n)).with_dtype(a.shape.dtype.real)
    call = cusolver.Svd(*_sizes(a), mode != "N", mode == "A")
    bases = [_each_matrix(a, width, side) for width, side in zip(call.widths, (m, n), strict=True)]
    spent, found, u, v, info = _in_place(b, call, a, [values, *bases, _info(a)])
    if mode == "S":
        u, v = (b.slice_axis(x, x.shape.rank - 2, 0, min(m, n)) for x in (u, v))
    if a.shape.dtype.kind == "complex":
        v = b.op("complex", b.op("real", v), b.op("negate", b.op("imag", v)))
    unused = [b.op("undefined", shape=shape) for shape in inst.shape.elements[2:4]]
    return [swap_last(b, spent), found, *(unused if mode == "N" else [swap_last(b, u), v]), info]


_ROUTINES: dict[str, Callable[[Builder, Instruction, LapackCall], Results]] = {
    "potrf": _potrf,
    "trsm": _trsm,
    "getrf": _getrf,
    "geqrf": _geqrf,
    "orgqr": _orgqr,
    "syevd": _syevd,
    "gesdd": _gesdd,
}


def lapack_call(b: Rewriter, inst: Instruction) -> Instruction | None:
    call = LapackCall.of(inst)
    if call is None or call.is_transposed or call.routine not in _ROUTINES:
        return None
    results = _ROUTINES[call.routine](b, inst, call)
    return b.op("tuple", *results) if inst.shape.is_tuple else results[0]


RULES: Rules = {"custom-call": [lapack_call]}
