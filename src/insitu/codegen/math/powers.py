"""Powers and roots."""

from __future__ import annotations

import math
from fractions import Fraction

from insitu.codegen.math import logarithm
from insitu.codegen.math.coefficients import EXP, LN2, LONG_LOG, WIDE_EXP2, WIDE_LOG2
from insitu.codegen.math.exponential import LOG2_E, exp2
from insitu.codegen.math.floats import (
    TINY,
    exact_product,
    flip,
    fma,
    larger,
    magnitude,
    nearest_integer,
    ordered_sum,
    polynomial,
    scaled,
    sign_bit,
    smaller,
    with_sign,
)
from insitu.codegen.values import Value
from insitu.hlo.shape import F32, F64


def power(x: Value, y: Value) -> Value:
    a = magnitude(x)
    result = (_single_power if x.dtype is F32 else _double_power)(a, y)
    result = (a.equals(1) | y.equals(0)).select(1, result)
    whole = y.intrinsic("floor").equals(y)
    odd = whole & (0.5 * y).intrinsic("floor").differs(0.5 * y)
    result = flip(result, odd.select(sign_bit(x), 0))
    return ((x < 0) & (a < math.inf) & ~whole).select(math.nan, result)


def _clamped(x: Value, limit: float) -> Value:
    return smaller(x.like(limit), larger(x.like(-limit), x))


def _single_power(a: Value, y: Value) -> Value:
    """In f64, which has the room to absorb the logarithm's error, and to overflow f32 safely."""
    k, m = logarithm.split(a)
    k, m, y = (each.cast("fpext", F64) for each in (logarithm.or_limits(k, a), m, y))
    s = (m - 1) / (m + 1)
    t = _clamped(y * fma(s, polynomial(s * s, WIDE_LOG2), k), 200)
    whole, n = nearest_integer(t)
    r = t - whole
    return (fma(r, polynomial(r, WIDE_EXP2), 1) * scaled(r.like(1), n)).cast("fptrunc", F32)


def _long_log(a: Value) -> tuple[Value, Value]:
    """log(a) to some 64 bits, as a sum. Where it is not finite, the second part is anything."""
    k, m = logarithm.split(a)
    t, inverse = m - 1, 1 / (m + 1)
    s = t * inverse
    s_error = fma(-s, t, fma(s, -2, t)) * inverse
    square, square_error = exact_product(s, s)
    cube, cube_error = exact_product(square, s)
    factor, factor_error = ordered_sum(s.like(2 / 3), square * polynomial(square, LONG_LOG))
    factor_error += float(Fraction(2, 3) - Fraction(2 / 3))
    tail, error = exact_product(cube, factor)
    error = fma(cube, factor_error, fma(fma(square_error, s, cube_error), factor, error))
    error = fma(s_error, polynomial(square, [2, 2, 2]), error)  # times the series' derivative
    series, series_error = ordered_sum(s + s, tail)
    octaves, octaves_error = exact_product(k, k.like(LN2[F64][0]))
    total, total_error = ordered_sum(octaves, series)
    error = (error + series_error) + (fma(k, LN2[F64][1], octaves_error) + total_error)
    return logarithm.or_limits(total, a), error


def _double_power(a: Value, y: Value) -> Value:
    high, low = _long_log(a)
    t, t_error = exact_product(y, high)
    t_error = (magnitude(t) < 800).select(fma(y, low, t_error), 0)
    t = _clamped(t, 800)
    whole, _ = nearest_integer(t, LOG2_E)
    r, r_error = fma(whole, -LN2[F64][0], t), fma(whole, -LN2[F64][1], t_error)
    # With one rounding of full size, a power that is a float comes out exactly.
    linear, linear_error = ordered_sum(r.like(1), r)
    curve = r * r * polynomial(r, EXP[F64])
    fraction = linear + (curve + fma(r_error, linear + curve, linear_error))
    # Two factors, each normal, overflow and underflow as their product should.
    half, first = nearest_integer(whole, 0.5)
    _, second = nearest_integer(whole - half)
    return fraction * scaled(r.like(1), first) * scaled(r.like(1), second)


def cbrt(x: Value) -> Value:
    a = magnitude(x)
    guess = exp2(logarithm.log2(a) * (1 / 3))
    root = fma(a / (guess * guess) - guess, 1 / 3, guess)
    return with_sign(((a >= TINY[x.dtype]) & (a < math.inf)).select(root, guess), x)
