"""The types in which a library may read and multiply a product's operands."""

from __future__ import annotations

from insitu.hlo import DType, Instruction, Kind, kind_of
from insitu.hlo.shape import DTYPES, F32

HALVES = DTYPES["f16"], DTYPES["bf16"]


# The 16-bit type in which each algorithm multiplies. bf16 holds any 8-bit float that they take.
_HALF_OF_ALGORITHM = {
    **dict.fromkeys(["dot_f16_f16_f16", "dot_f16_f16_f32"], HALVES[0]),
    **dict.fromkeys(["dot_bf16_bf16_bf16", "dot_bf16_bf16_f32"], HALVES[1]),
    **dict.fromkeys(["dot_any_f8_any_f8_f32", "dot_any_f8_any_f8_f32_fast_accum"], HALVES[1]),
}


def allows_tf32(product: Instruction) -> bool:
    """Only on request, so that by default results agree with the CPU's."""
    if product.shape.dtype is not F32:
        return False
    precision = product.attrs.get("operand_precision", "").lower().replace(" ", "")
    return product.attrs.get("algorithm") == "dot_tf32_tf32_f32" or precision == "{high,high}"


def operand_type(product: Instruction) -> DType:
    """The 16-bit type that both operands come from or the algorithm names, or the product's own."""
    lhs, rhs = map(_type_before_widening, product.operands)
    if product.shape.dtype is not F32:
        return product.shape.dtype
    if lhs is rhs and lhs in HALVES:
        return lhs
    return _HALF_OF_ALGORITHM.get(product.attrs.get("algorithm", ""), F32)


def _type_before_widening(x: Instruction) -> DType:
    while kind_of(x) is Kind.MOVEMENT and len(x.operands) == 1:
        x = x.operands[0]
    return (x.operands[0] if x.opcode == "convert" else x).shape.dtype
