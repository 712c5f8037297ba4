"""JAX leaves lgamma and digamma to custom calls. As elementwise operations they fuse."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
from numpy.polynomial import Polynomial

from insitu.hlo import Instruction
from insitu.hlo.shape import F32, F64
from insitu.passes.expand.terms import Term
from insitu.passes.rewrite import Rewriter, Rules

_ROOT, _ROOT_REST = 1.4616321449683622, 9.549995429965697e-17  # the positive zero, in two parts
# digamma(y) = log(y) - 1/2y - the sum of these over y², y⁴ and so on, for large y.
_SERIES = (1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760, 1 / 12)
_STEPS_AND_TERMS = {F32: (4, 4), F64: (10, 7)}


def _polynomial(x: Term, coefficients: Sequence[Any]) -> Term:
    return reduce(lambda total, c: total * x + c, coefficients[-2::-1], x.like(coefficients[-1]))


def _of_positive(x: Term) -> Term:
    """digamma(x) - digamma(root), by the series some steps further on.

    Each large term is written as a multiple of x - root, so that little cancels near the root.
    """
    steps, terms = _STEPS_AND_TERMS[x.dtype]
    nearest = float(x.dtype.numpy.type(_ROOT))
    start, series = _ROOT + steps, (0.0, *_SERIES[:terms])

    def from_root(x: Term) -> Term:
        return (x - nearest) - (_ROOT - nearest + _ROOT_REST)

    # The sum of 1 / ((x + k)(root + k)) over the steps, as one fraction.
    below = Polynomial.fromroots([-k for k in range(steps)])
    above = sum((below // Polynomial([k, 1]) / (_ROOT + k) for k in range(steps)), Polynomial([0]))
    bounded = x.apply("minimum", 2 / float(np.finfo(x.dtype.numpy).eps))
    stepped = _polynomial(bounded, above.coef.tolist()) / _polynomial(bounded, below.coef.tolist())
    inverse = x.like(1) / (bounded + steps)
    tail = _polynomial(inverse * inverse, series) - float(Polynomial(series)(start**-2))
    logarithm = (from_root(x) * (1 / start)).apply("log-plus-one")
    return logarithm + from_root(bounded) * (stepped + inverse * (0.5 / start)) - tail


def _calls(inst: Instruction, target: str) -> bool:
    is_unary = [operand.shape for operand in inst.operands] == [inst.shape]
    return inst.attrs["custom_call_target"] == target and is_unary and inst.shape.dtype.is_float


def inline_lgamma(b: Rewriter, inst: Instruction) -> Instruction | None:
    return b.op("lgamma", *inst.operands) if _calls(inst, "cpu_lgamma_ffi") else None


def inline_digamma(b: Rewriter, inst: Instruction) -> Instruction | None:
    if not _calls(inst, "cpu_digamma_ffi"):
        return None
    x = Term(b, inst.operands[0]).convert(F64 if inst.shape.dtype is F64 else F32)
    is_negative, fraction = x < 0, x - x.apply("round-nearest-even")
    result = _of_positive(is_negative.select(x.like(1) - x, x))
    reflected = result - x.like(math.pi) / (fraction * math.pi).apply("tan")
    result = is_negative.select(fraction.equals(0).select(math.nan, reflected), result)
    return x.equals(0).select(x.like(-1) / x, result).convert(inst.shape.dtype).inst


RULES: Rules = {"custom-call": [inline_lgamma, inline_digamma]}
