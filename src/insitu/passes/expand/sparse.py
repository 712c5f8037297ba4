"""Checks JAX's product of a `BCSR` matrix, and leaves a back end only those of real numbers."""

from __future__ import annotations

from insitu.hlo import HloError, Instruction
from insitu.hlo.ops import SPARSE_PRODUCT_TARGET
from insitu.hlo.shape import F32
from insitu.passes.rewrite import Rewriter, Rules


def _is_valid(inst: Instruction) -> bool:
    if len(inst.operands) != 4 or inst.shape.rank not in (1, 2):
        return False
    (entries, starts, columns, dense), result = (x.shape for x in inst.operands), inst.shape
    has_types = entries.dtype is dense.dtype is result.dtype and result.dtype.bits >= 8
    has_indices = all(x.dtype.is_integer and x.dtype.bits >= 8 for x in (starts, columns))
    has_entries = entries.rank == 1 and entries.dims == columns.dims
    has_rows = starts.dims == (result.dims[0] + 1,)
    has_width = dense.rank == result.rank and dense.dims[1:] == result.dims[1:]
    return has_types and has_indices and has_entries and has_rows and has_width


def sparse_product(b: Rewriter, inst: Instruction) -> Instruction | None:
    if inst.attrs["custom_call_target"] != SPARSE_PRODUCT_TARGET:
        return None
    if not _is_valid(inst):
        raise HloError(
            inst, "needs entries, row starts, columns and a dense array that fit its result"
        )
    (entries, *structure, dense), dtype = inst.operands, inst.shape.dtype
    if not all(x.shape.size for x in (inst, *inst.operands)):
        return b.full(inst.shape, 0)

    def product(x: Instruction, y: Instruction) -> Instruction:
        shape = inst.shape.with_dtype(x.shape.dtype)
        return b.op(
            "custom-call", x, *structure, y, shape=shape, custom_call_target=SPARSE_PRODUCT_TARGET
        )

    if dtype.is_float and dtype.bits < F32.bits:
        return b.convert(product(b.convert(entries, F32), b.convert(dense, F32)), dtype)
    if dtype.kind != "complex":
        return None
    (p, q), (x, y) = ((b.op("real", z), b.op("imag", z)) for z in (entries, dense))
    real = b.op("subtract", product(p, x), product(q, y))
    return b.op("complex", real, b.op("add", product(p, y), product(q, x)))


RULES: Rules = {"custom-call": [sparse_product]}
