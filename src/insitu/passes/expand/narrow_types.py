"""Sums and products of types narrower than a register's are made in a wider type.

Elementwise operations need no rule: kernels widen each element as they load it.
"""

from __future__ import annotations

from typing import Unpack

from insitu.analysis.combiners import plain_opcode
from insitu.hlo import Builder, DType, Instruction
from insitu.hlo.attributes import Attributes
from insitu.hlo.builder import build
from insitu.hlo.ops import PRODUCTS
from insitu.hlo.shape import F32, S32
from insitu.passes.rewrite import Rewriter, Rules


def summing_type(dtype: DType) -> DType:
    if dtype.is_float and dtype.bits < 32:
        return F32
    return S32 if dtype.is_integer and dtype.bits < 8 else dtype


def _widened(b: Builder, inst: Instruction, **attrs: Unpack[Attributes]) -> Instruction:
    operands = [b.convert(x, summing_type(x.shape.dtype)) for x in inst.operands]
    shape = inst.shape.with_dtype(summing_type(inst.shape.dtype))
    result = b.op(inst.opcode, *operands, shape=shape, **inst.attrs | attrs)
    return b.convert(result, inst.shape.dtype)


def widen_arithmetic(b: Rewriter, inst: Instruction) -> Instruction | None:
    return None if summing_type(inst.shape.dtype) is inst.shape.dtype else _widened(b, inst)


def widen_reduction(b: Rewriter, inst: Instruction) -> Instruction | None:
    """A long sum would stall in a narrow accumulator, and rounding each step is slow."""
    dtype, combine = inst.shape.dtype, inst.attrs["to_apply"]
    opcode = plain_opcode(combine)
    if summing_type(dtype) is dtype or opcode not in ("add", "multiply", "maximum", "minimum"):
        return None
    scalar = inst.shape.with_dims(()).with_dtype(summing_type(dtype))
    wide = build([scalar, scalar], lambda inner, xs: inner.op(opcode, *xs), opcode, b.origin)
    return _widened(b, inst, to_apply=wide)


def widen_indices(b: Rewriter, inst: Instruction) -> Instruction | None:
    count = len(inst.operands)
    first = {"dynamic-slice": 1, "dynamic-update-slice": 2}.get(inst.opcode)
    operands = list(inst.operands)
    for n in range(first, count) if first else [count // 2]:
        operands[n] = b.convert(operands[n], summing_type(operands[n].shape.dtype))
    return None if operands == inst.operands else b.clone(inst, operands)


RULES: Rules = {
    **{name: [widen_arithmetic] for name in (*PRODUCTS, "cholesky", "triangular-solve")},
    **{name: [widen_reduction] for name in ("reduce", "reduce-window")},
    **{
        name: [widen_indices]
        for name in ("dynamic-slice", "dynamic-update-slice", "gather", "scatter")
    },
}
