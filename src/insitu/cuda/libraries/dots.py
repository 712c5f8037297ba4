"""Rewrites a large `dot` into a GEMM that reads its operands where they are."""

from __future__ import annotations

import itertools
import math

from insitu.analysis.clobbers import clobbered_operands
from insitu.analysis.views import View, is_strided, view_of, whole
from insitu.cuda.libraries.calls import add_call
from insitu.cuda.libraries.cublas import Gemm, Matrix
from insitu.cuda.libraries.precision import allows_tf32, operand_type
from insitu.hlo import DType, Instruction
from insitu.hlo.indexing import dot_sides
from insitu.hlo.shape import F32, F64, U32, Dims
from insitu.passes.expand.terms import Term
from insitu.passes.rewrite import Rewriter, Rules

MIN_MULTIPLY_ADDS = 1 << 21
MIN_MULTIPLY_ADDS_EACH = 1 << 11  # A batch of tinier products would leave cuBLAS's tiles empty.
# Generated kernels sum in blocks, which so deep a product needs and so small a result can afford.
MIN_LONG_DEPTH, MAX_FEW_RESULTS = 1 << 14, 64
_MAX_INT = 2**31 - 1

# For each algorithm of several passes: that of one pass, the bits of an f32 that it reads, how many
# pieces an operand has, and the greatest sum of the numbers of two pieces that it multiplies.
_PASSES = {
    "dot_tf32_tf32_f32_x3": ("dot_tf32_tf32_f32", 0xFFFFE000, 2, 1),
    "dot_bf16_bf16_f32_x3": ("dot_bf16_bf16_f32", 0xFFFF0000, 2, 1),
    "dot_bf16_bf16_f32_x6": ("dot_bf16_bf16_f32", 0xFFFF0000, 3, 2),
    "dot_bf16_bf16_f32_x9": ("dot_bf16_bf16_f32", 0xFFFF0000, 3, 4),
}


def _sizes(dot: Instruction) -> tuple[int, int, int, int]:
    """Batch, m, n and k."""
    (lhs, rhs), (x, y) = dot_sides(dot), (operand.shape.dims for operand in dot.operands)
    groups = (x, lhs.batch), (x, lhs.free), (y, rhs.free), (x, lhs.contracting)
    batch, m, n, k = (math.prod(dims[axis] for axis in axes) for dims, axes in groups)
    return batch, m, n, k


def suits_cublas(inst: Instruction) -> bool:
    """Generated kernels take the rest, as they can absorb the work around them."""
    if inst.opcode != "dot" or inst.shape.dtype not in (F32, F64):
        return False
    batch, m, n, k = sizes = _sizes(inst)
    if k >= MIN_LONG_DEPTH and m * n <= MAX_FEW_RESULTS:
        return False
    is_large = batch * m * n * k >= MIN_MULTIPLY_ADDS and m * n * k >= MIN_MULTIPLY_ADDS_EACH
    return is_large and min(m, n, k) > 1 and max(sizes) <= _MAX_INT


def in_passes(b: Rewriter, inst: Instruction) -> Instruction | None:
    """Cuts each operand into pieces that tensor cores can hold, and adds up their products."""
    algorithm = inst.attrs.get("algorithm")
    if algorithm not in _PASSES or not suits_cublas(inst) or operand_type(inst) is not F32:
        return None
    single, mask, count, depth = _PASSES[algorithm]
    xs, ys = (_pieces(b, operand, mask, count) for operand in inst.operands)
    pairs = sorted(itertools.product(range(count), repeat=2), key=sum, reverse=True)
    *small, large = (
        Term(b, b.op("dot", xs[i], ys[j], shape=inst.shape, **inst.attrs | {"algorithm": single}))
        for i, j in pairs
        if i + j <= depth
    )
    rest = sum(small[1:], small[0])  # An infinity's later pieces are NaNs.
    return (large + Term(b, b.op("is-finite", rest.inst)).select(rest, 0)).inst


def _pieces(b: Rewriter, x: Instruction, mask: int, count: int) -> list[Instruction]:
    """Their sum is `x`, and the largest is first."""
    if count == 1:
        return [x]
    bits = b.op("bitcast-convert", x, shape=x.shape.with_dtype(U32))
    cut = b.op("bitcast-convert", b.op("and", bits, b.full(bits.shape, mask)), shape=x.shape)
    first = b.op("select", b.op("is-finite", x), cut, x)
    return [first, *_pieces(b, b.op("subtract", x, first), mask, count - 1)]


def dot(b: Rewriter, inst: Instruction) -> Instruction | None:
    if not suits_cublas(inst):
        return None
    (left, right), dtype = dot_sides(inst), operand_type(inst)
    left_summed, right_summed = zip(
        *sorted(zip(left.contracting, right.contracting, strict=True)), strict=True
    )
    x, lhs = _as_matrices(b, inst.operands[0], dtype, left.batch, left.free, left_summed)
    y, rhs = _as_matrices(b, inst.operands[1], dtype, right.batch, right_summed, right.free)
    gemm = Gemm(*_sizes(inst), lhs, rhs, dtype.name, inst.shape.dtype.name, allows_tf32(inst))
    return add_call(b, gemm, [x, y], inst.shape)


def _as_matrices(
    b: Rewriter, x: Instruction, dtype: DType, batch: Dims, rows: Dims, columns: Dims
) -> tuple[Instruction, Matrix]:
    """The array to read and how. Only a layout that cuBLAS cannot describe is transposed first."""

    def sees_through(step: Instruction) -> bool:
        if step.opcode == "convert":
            return step.operands[0].shape.dtype is dtype and dtype is not x.shape.dtype
        return is_strided(step) and step.opcode not in ("reverse", "dynamic-slice")

    view = view_of(x, sees_through)
    if view.base.shape.dtype is dtype and not _is_overwritten(b, view.base):
        if matrix := _matrix(view, batch, rows, columns):
            return view.base, matrix
    x = b.convert(x, dtype)
    if matrix := _matrix(whole(x), batch, rows, columns):
        return x, matrix
    height, width = (math.prod(x.shape.dims[axis] for axis in axes) for axes in (rows, columns))
    if any(run.stride == 1 for axis in rows for run in view.axes[axis]):  # So rows stay whole.
        return b.transpose(x, batch + columns + rows), Matrix(0, height * width, height, True)
    return b.transpose(x, batch + rows + columns), Matrix(0, height * width, width, False)


def _is_overwritten(b: Rewriter, x: Instruction) -> bool:
    """Whether an update in place has come since. To read past it would take a copy of it all."""
    for inst in reversed(b.instructions):
        if inst is x:
            return False
        for number in clobbered_operands(inst):
            target = inst.operands[number]
            if target is x or (target.opcode == "reshape" and target.operands[0] is x):
                return True
    return False


def _matrix(view: View, batch: Dims, rows: Dims, columns: Dims) -> Matrix | None:
    between, down, across = map(view.merged_stride, (batch, rows, columns))
    if between is None or not down or not across or max(down, across) > _MAX_INT:
        return None
    if 1 not in (down, across):
        return None
    return Matrix(view.offset, between, down * across, transposed=across != 1)


RULES: Rules = {"dot": [in_passes, dot]}
