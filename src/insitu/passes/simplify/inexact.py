"""Rewrites that change how a result is rounded."""

from __future__ import annotations

import math

from insitu.hlo import Instruction
from insitu.hlo.shape import F32, F64
from insitu.passes.patterns import splat_value
from insitu.passes.rewrite import Rewriter, Rules

MAX_EXPANDED_EXPONENT = 4


def constant_reciprocal(b: Rewriter, inst: Instruction) -> Instruction | None:
    """As in XLA, so that the two round alike."""
    x, value = inst.operands[0], splat_value(inst.operands[1])
    if inst.shape.dtype not in (F32, F64) or value is None:
        return None
    is_ordinary = 2**-100 < abs(value) < 2**100
    return b.op("multiply", x, b.full(x.shape, 1 / value)) if is_ordinary else None


def small_power(b: Rewriter, inst: Instruction) -> Instruction | None:
    """A small whole or half exponent becomes products and a square root."""
    x, exponent = inst.operands[0], splat_value(inst.operands[1])
    if not inst.shape.dtype.is_float or exponent is None:
        return None
    if not 0 < abs(exponent) <= MAX_EXPANDED_EXPONENT or exponent % 0.5:
        return None
    if inst.shape.dtype.bits < F32.bits:
        wide = b.op("power", b.convert(x, F32), b.full(x.shape.with_dtype(F32), exponent))
        return b.convert(wide, inst.shape.dtype)
    whole, factors = int(abs(exponent)), []
    if exponent % 1:
        # Unlike a square root, a power of -0 or of -inf is that of its magnitude.
        is_infinite = b.compare("EQ", x, b.full(x.shape, -math.inf))
        factors.append(b.op("abs", b.op("sqrt", b.select(is_infinite, b.op("abs", x), x))))
        x = b.op("abs", x)
    factors += [x] * whole
    result = factors[0]
    for factor in factors[1:]:
        result = b.op("multiply", result, factor)
    return result if exponent > 0 else b.op("divide", b.full(x.shape, 1), result)


RULES: Rules = {"divide": [constant_reciprocal], "power": [small_power]}
