"""Turns `cholesky` and `triangular-solve` into LAPACK calls, and the simplest calls into HLO.

Small real matrices become straight-line code, which stays in registers, and tridiagonal systems
become loops. The other calls are left to the back end.
"""

from __future__ import annotations

import math

from insitu.analysis.registers import is_small
from insitu.hlo import Builder, Instruction, Shape
from insitu.hlo.builder import Values
from insitu.hlo.lapack import LapackCall, format_options, target_of
from insitu.hlo.shape import S32, array_shape, tuple_shape
from insitu.passes.expand.linear_algebra import inline, tridiagonal
from insitu.passes.expand.linear_algebra.matrices import Matrix, swap_last
from insitu.passes.rewrite import Rewriter, Rules

MAX_INLINE_ORDER = 8
INLINING_BUDGET = 1 << 17


def _call(b: Builder, routine: str, operands: Values, shape: Shape, **options: str) -> Instruction:
    target, config = target_of(routine, operands[0].shape.dtype), format_options(options)
    return b.op(
        "custom-call", *operands, shape=shape, custom_call_target=target, backend_config=config
    )


def cholesky(b: Rewriter, inst: Instruction) -> Instruction:
    lower, shape = inst.attrs["lower"], inst.shape
    results = tuple_shape([shape, array_shape(S32, shape.dims[:-2])])
    call = _call(b, "potrf", inst.operands, results, uplo="L" if lower else "U")
    whole, failed = b.elements(call)
    factor = Matrix(b, whole)
    rows, columns = factor.counter(0), factor.counter(1)
    factor = factor.where(rows >= columns if lower else columns >= rows, 0)
    return factor.where(Matrix.of_scalars(b, failed).equals(0), math.nan).inst


def triangular_solve(b: Rewriter, inst: Instruction) -> Instruction:
    attrs = inst.attrs
    options = {
        "side": "L" if attrs["left_side"] else "R",
        "uplo": "L" if attrs["lower"] else "U",
        "trans_x": {"NO_TRANSPOSE": "N", "ADJOINT": "C"}.get(attrs["transpose_a"], "T"),
        "diag": "U" if attrs["unit_diagonal"] else "N",
    }
    return _call(b, "trsm", inst.operands, inst.shape, **options)


def lapack_call(b: Rewriter, inst: Instruction) -> Instruction | None:
    call, operands = LapackCall.of(inst), inst.operands
    if call is None or call.is_transposed:
        return None
    if not (operands[0].shape.size and call.sizes["n"] and call.sizes.get("m", 1)):
        results = _of_nothing(b, inst, call)
    elif call.routine == "gtsv":
        results = tridiagonal.solve(b, *operands)
    elif not _is_inlined(b, call, operands):
        return None
    elif call.letters.get("side") == "R":
        return solve_from_the_left(b, call, *operands)
    else:
        results = inline.ROUTINES[call.routine](b, call, *operands)
    return b.result(inst, results)


def _is_inlined(b: Rewriter, call: LapackCall, operands: Values) -> bool:
    """Outside a loop it saves only a microsecond, so the longer the code, the less is added."""
    order = max(operands[0].shape.dims[-2:])
    is_worth_it = _is_in_loop(b) or order**3 * len(b.instructions) <= INLINING_BUDGET
    is_tiny = order <= MAX_INLINE_ORDER and is_worth_it
    has_code = call.routine in inline.ROUTINES and call.dtype.is_float
    return has_code and is_tiny and all(is_small(x.shape) for x in operands)


def _is_in_loop(b: Rewriter | None) -> bool:
    return b is not None and (b.is_loop or _is_in_loop(b.outer))


def _of_nothing(b: Builder, inst: Instruction, call: LapackCall) -> Values:
    """Whatever has elements is unchanged, a status, or a basis for which the identity serves."""
    zeros = [b.full(leaf, 0) for _, leaf in inst.shape.leaves()]
    rank = len(call.batch) + 2
    results = [Matrix(b, x).identity().inst if x.shape.rank == rank else x for x in zeros]
    for number, operand in call.signature.overwrites.items():
        results[number] = inst.operands[operand]
    return results


def solve_from_the_left(
    b: Builder, call: LapackCall, a: Instruction, rhs: Instruction
) -> Instruction:
    options = {
        **call.letters,
        "side": "L",
        "trans_x": "T" if call.letters["trans_x"] == "N" else "N",
    }
    turned = swap_last(b, rhs)
    return swap_last(b, _call(b, "trsm", [a, turned], turned.shape, **options))


RULES: Rules = {
    "cholesky": [cholesky],
    "triangular-solve": [triangular_solve],
    "custom-call": [lapack_call, tridiagonal.perturbed_solve],
}
