"""The rules that XLA always applies, and that give a number where the program as written has none.

Programs rely on them without knowing it, so they are a part of what a program means.
"""

from __future__ import annotations

import math

from insitu.hlo import Instruction, Kind, kind_of
from insitu.hlo.indexing import dot_sides
from insitu.hlo.shape import PRED
from insitu.passes.patterns import splat_value
from insitu.passes.rewrite import Rewriter, Rules


def _predicate_behind(b: Rewriter, x: Instruction) -> Instruction | None:
    """The predicate of which an array is the zeros and ones."""
    moves = []
    while x.shape.dtype is not PRED:
        if kind_of(x) is Kind.MOVEMENT and len(x.operands) == 1:
            moves.append(x)
        elif x.opcode != "convert":
            return None
        x = x.operands[0]
    for move in reversed(moves):
        x = b.op(move.opcode, x, shape=move.shape.with_dtype(PRED), **move.attrs)
    return x


def masked_product(b: Rewriter, inst: Instruction) -> Instruction | None:
    if inst.shape.dtype.kind not in ("float", "complex"):
        return None
    for mask, x in (inst.operands, inst.operands[::-1]):
        if test := _predicate_behind(b, mask):
            return b.op("select", test, x, b.full(x.shape, 0))
    return None


def masked_dot(b: Rewriter, inst: Instruction) -> Instruction | None:
    """Where each element meets just one of the mask's, XLA makes the dot a sum of products."""
    sides = list(zip(inst.operands, dot_sides(inst), strict=True))
    if inst.shape.dtype.kind not in ("float", "complex"):
        return None
    if any(x.shape.dims[axis] != 1 for x, side in sides for axis in side.free):
        return None
    if not any(_predicate_behind(b, x) for x in inst.operands):
        return None
    factors = [b.transpose(x, side.batch + side.free + side.contracting) for x, side in sides]
    depth = math.prod(sides[0][0].shape.dims[axis] for axis in sides[0][1].contracting)
    rows = (b.convert(b.reshape(x, (*inst.shape.dims, depth)), inst.shape.dtype) for x in factors)
    return b.reduce("add", b.op("multiply", *rows), [inst.shape.rank], 0)


def common_scale(b: Rewriter, inst: Instruction) -> Instruction | None:
    """2x + 2y is 2(x + y), for any power of two above one. Only an overflow tells them apart."""
    left, right = inst.operands
    if not inst.shape.dtype.is_float or not left.opcode == right.opcode == "multiply":
        return None
    for x, scale in (left.operands, left.operands[::-1]):
        number = splat_value(scale)
        if number is not None and abs(number) > 1 and abs(math.frexp(number)[0]) == 0.5:
            for y, other in (right.operands, right.operands[::-1]):
                if splat_value(other) == number:
                    return b.op("multiply", b.op("add", x, y), scale)
    return None


def root_of_reciprocal(b: Rewriter, inst: Instruction) -> Instruction | None:
    """The reciprocal of a large magnitude would vanish."""
    (x,) = inst.operands
    if x.opcode == "power" and splat_value(x.operands[1]) == -2:
        return b.op("abs", x.operands[0]) if inst.shape.dtype.is_float else None
    if x.opcode == "divide" and splat_value(x.operands[0]) == 1 and _is_natural(x.operands[1]):
        return b.op("sqrt", x.operands[1])
    return None


def _is_natural(x: Instruction) -> bool:
    is_square = x.opcode == "multiply" and x.operands[0] is x.operands[1]
    return x.shape.dtype.is_float and (is_square or x.opcode in ("abs", "exponential"))


RULES: Rules = {
    "multiply": [masked_product],
    "dot": [masked_dot],
    "add": [common_scale],
    "rsqrt": [root_of_reciprocal],
}
