"""Shape rules of operations that give each element from the same element of their operands."""

from __future__ import annotations

from collections.abc import Callable, Collection

from insitu.hlo.infer.checks import (
    Rule,
    check_bits_carry_over,
    check_equal,
    declared_array,
    require,
    same_shapes,
    shapes_of,
)
from insitu.hlo.ir import HloError, Instruction
from insitu.hlo.shape import DTYPES, PRED, DType, Shape, array_shape

DIRECTIONS = ("EQ", "NE", "LT", "LE", "GT", "GE")


def elementwise(kinds: Collection[str], result: Callable[[DType], DType] | None = None) -> Rule:
    def rule(inst: Instruction) -> Shape:
        shape = same_shapes(inst, inst.operands)
        if shape.dtype.kind not in kinds:
            raise HloError(inst, f"is not defined for {shape.dtype}")
        return shape.with_dtype(result(shape.dtype)) if result else shape

    return rule


def complex_of_parts(inst: Instruction) -> Shape:
    shape = same_shapes(inst, inst.operands)
    require(inst, shape.dtype.name in ("f32", "f64"), "the parts must be f32 or f64")
    return shape.with_dtype(DTYPES[f"c{2 * shape.dtype.bits}"])


def compare(inst: Instruction) -> Shape:
    require(inst, inst.attrs["direction"] in DIRECTIONS, "the direction is not a known one")
    return same_shapes(inst, inst.operands).with_dtype(PRED)


def select(inst: Instruction) -> Shape:
    shape, predicate = same_shapes(inst, inst.operands[1:]), inst.operands[0].shape
    if predicate != array_shape(PRED):
        check_equal(inst, "the predicate", predicate, shape.with_dtype(PRED))
    return shape


def clamp(inst: Instruction) -> Shape:
    low, shape, high = shapes_of(inst.operands)
    for bound in (low, high):
        if bound != shape.with_dims(()):
            check_equal(inst, "a bound", bound, shape)
    return shape


def convert(inst: Instruction) -> Shape:
    return inst.operands[0].shape.with_dtype(inst.shape.dtype)


def reduce_precision(inst: Instruction) -> Shape:
    is_format = inst.attrs["exponent_bits"] > 0 and inst.attrs["mantissa_bits"] >= 0
    require(inst, is_format, "exponent_bits must be positive, and mantissa_bits not negative")
    return elementwise(["float"])(inst)


def bitcast_convert(inst: Instruction) -> Shape:
    operand, dtype = inst.operands[0].shape, inst.shape.dtype
    check_bits_carry_over(inst)
    if dtype.bits < operand.dtype.bits:
        return array_shape(dtype, (*operand.dims, operand.dtype.bits // dtype.bits))
    if dtype.bits > operand.dtype.bits:
        pieces = dtype.bits // operand.dtype.bits
        check_equal(inst, "the last dimension", operand.dims[-1:], (pieces,))
        return array_shape(dtype, operand.dims[:-1])
    return operand.with_dtype(dtype)


def stochastic_convert(inst: Instruction) -> Shape:
    x, bits = shapes_of(inst.operands)
    require(inst, x.dtype.is_float and x.dtype.bits >= 8, f"is not defined for {x.dtype}")
    check_equal(inst, "the random operand", bits, x.with_dtype(DTYPES[f"u{x.dtype.bits}"]))
    return x.with_dtype(declared_array(inst, inst.shape, ["signed", "unsigned"]).dtype)
