"""Elementwise functions of complex numbers, in real arithmetic on their two parts."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from insitu.hlo.attributes import Direction
from insitu.hlo.shape import DTYPES, Dims
from insitu.passes.expand.terms import Operand, Term

_FAR = 2.0**56


@dataclass(frozen=True)
class Complex:
    re: Term
    im: Term

    def like(self, re: Operand, im: Operand = 0) -> Complex:
        return Complex(self.re.like(re), self.re.like(im))

    def spread(self, dims: Dims) -> Complex:
        return Complex(self.re.spread(dims), self.im.spread(dims))

    def where(self, test: Term, instead: Complex) -> Complex:
        return Complex(test.select(instead.re, self.re), test.select(instead.im, self.im))

    def shifted(self, by: Operand) -> Complex:
        return Complex(self.re + by, self.im)

    def scaled(self, by: Operand) -> Complex:
        return Complex(self.re * by, self.im * by)

    def times_i(self) -> Complex:
        return Complex(-self.im, self.re)

    def over_i(self) -> Complex:
        return Complex(self.im, -self.re)

    def is_zero(self) -> Term:
        return self.re.equals(0) & self.im.equals(0)

    def is_infinite(self) -> Term:
        return _is_infinite(self.re) | _is_infinite(self.im)

    def __neg__(self) -> Complex:
        return Complex(-self.re, -self.im)

    def __add__(self, w: Complex) -> Complex:
        return Complex(self.re + w.re, self.im + w.im)

    def __sub__(self, w: Complex) -> Complex:
        return Complex(self.re - w.re, self.im - w.im)

    def __mul__(self, w: Complex) -> Complex:
        return Complex(self.re * w.re - self.im * w.im, self.re * w.im + self.im * w.re)


def _is_infinite(x: Term) -> Term:
    return abs(x).equals(math.inf)


def _is_finite(x: Term) -> Term:
    return x.apply("is-finite")


def _with_sign(size: Term, of: Term) -> Term:
    return (of.bitcast(DTYPES[f"s{of.dtype.bits}"]) < 0).select(-size, size)


def compare(direction: Direction, z: Complex, w: Complex) -> Term:
    """The order is that of the real parts, then of the imaginary ones."""
    by_real, by_imaginary = z.re.compare(direction, w.re), z.im.compare(direction, w.im)
    if direction in ("EQ", "NE"):
        return by_real & by_imaginary if direction == "EQ" else by_real | by_imaginary
    return z.re.equals(w.re).select(by_imaginary, by_real)


def _larger_part(z: Complex) -> tuple[Term, Term]:
    """Its magnitude m, and r with |z|² = m²(1 + r). Neither overflows."""
    larger, smaller = (abs(z.re).apply(pick, abs(z.im)) for pick in ("maximum", "minimum"))
    ratio = larger.equals(smaller).select(1, smaller / larger)
    return larger, ratio * ratio


def _abs(z: Complex) -> Term:
    larger, rest = _larger_part(z)
    return z.is_infinite().select(math.inf, larger * (rest + 1).apply("sqrt"))


def _divide(z: Complex, w: Complex) -> Complex:
    """Smith's method, then C's rules for the zeros and infinities that it turns into NaN."""
    turn = abs(w.re) < abs(w.im)
    top, bottom = z.where(turn, z.over_i()), w.where(turn, w.over_i())
    ratio = bottom.im / bottom.re
    scale = bottom.re + bottom.im * ratio
    result = Complex((top.re + top.im * ratio) / scale, (top.im - top.re * ratio) / scale)

    def direction(x: Complex) -> Complex:
        return Complex(*(_with_sign(_is_infinite(p).convert(p.dtype), p) for p in (x.re, x.im)))

    top, bottom = z.where(z.is_infinite(), direction(z)), w.where(w.is_infinite(), direction(w))
    limit = top * Complex(bottom.re, -bottom.im)
    limit = limit.scaled(w.is_infinite().select(0, z.is_infinite().select(math.inf, result.re)))
    limit = limit.where(z.is_infinite() & w.is_infinite(), result)
    limit = limit.where(w.is_zero(), z.scaled(_with_sign(w.re.like(math.inf), w.re)))
    return result.where(result.re.differs(result.re) & result.im.differs(result.im), limit)


def _over_abs(w: Complex, z: Complex) -> Complex:
    """w / |z|, in two steps, as |z| may overflow."""
    larger, rest = _larger_part(z)
    root = (rest + 1).apply("sqrt")
    return Complex(w.re / larger / root, w.im / larger / root)


def _sign(z: Complex) -> Complex:
    return _over_abs(z, z).where(z.is_zero(), z.like(0))


def _has_no_angle(z: Complex) -> Term:
    """Whether exp(z) is zero or infinite, in a direction that is not defined."""
    return _is_infinite(z.re) & ~_is_finite(z.im)


def _exp(z: Complex) -> Complex:
    root = (z.re * 0.5).apply("exponential")  # The whole may overflow where the result does not.
    cosine, sine = z.im.apply("cosine"), z.im.apply("sine")
    result = Complex(root * cosine * root, z.im.equals(0).select(z.im, root * sine * root))
    limit = Complex(root, root.equals(0).select(root, math.nan))
    return result.where(_has_no_angle(z), limit)


def _expm1(z: Complex) -> Complex:
    grown, half_sine = z.re.apply("exponential-minus-one"), (z.im * 0.5).apply("sine")
    near, far = grown * z.im.apply("cosine") - half_sine * half_sine * 2, _exp(z)
    return Complex(_is_finite(near).select(near, far.re - 1), far.im)


def _log(z: Complex) -> Complex:
    larger, rest = _larger_part(z)
    size = larger.apply("log") + rest.apply("log-plus-one") * 0.5
    return Complex(z.is_infinite().select(math.inf, size), z.im.apply("atan2", z.re))


def _log1p(z: Complex) -> Complex:
    far = _log(z.shifted(1))
    near = (z.re * (z.re + 2) + z.im * z.im).apply("log-plus-one") * 0.5
    return Complex((abs(z.re) + abs(z.im) < 0.5).select(near, far.re), far.im)


def _sqrt(z: Complex) -> Complex:
    larger, rest = _larger_part(z)
    mean = (abs(z.re) / larger + (rest + 1).apply("sqrt")) * 0.5  # of |re| and |z|, over `larger`
    big = larger.apply("sqrt") * mean.apply("sqrt")
    big = z.is_infinite().select(math.inf, z.is_zero().select(0, big))
    small = _is_infinite(z.im).select(math.inf, z.is_zero().select(0, abs(z.im) / big * 0.5))
    is_left = z.re < 0
    return Complex(is_left.select(small, big), _with_sign(is_left.select(big, small), z.im))


def _rsqrt(z: Complex) -> Complex:
    root = _sqrt(z)
    result = _over_abs(Complex(root.re, -root.im), z)
    return result.where(z.is_zero(), z.like(math.inf, math.nan)).where(z.is_infinite(), z.like(0))


def _power(z: Complex, w: Complex) -> Complex:
    log = _log(z)
    angle = _unless_zero(log.re, w.im) + _unless_zero(log.im, w.re)
    result = _exp(Complex((log * w).re, angle)).where(z.is_zero() & (w.re > 0), z.like(0))
    is_one = z.re.equals(1) & z.im.equals(0)
    return result.where(w.is_zero() | is_one, z.like(1))


def _unless_zero(x: Term, y: Term) -> Term:
    """A product in which an exact zero wins over an infinity or a NaN."""
    product = x * y
    return product.differs(product).select(
        x.equals(0).select(x, y.equals(0).select(y, product)), product
    )


def _hyperbolic(z: Complex, with_cosine: str, with_sine: str) -> Complex:
    size = z.re.apply(with_cosine)
    re = _has_no_angle(z).select(size, _unless_zero(size, z.im.apply("cosine")))
    return Complex(re, _unless_zero(z.im.apply("sine"), z.re.apply(with_sine)))


def _sinh(z: Complex) -> Complex:
    return _hyperbolic(z, "sinh", "cosh")


def _cosh(z: Complex) -> Complex:
    return _hyperbolic(z, "cosh", "sinh")


def _tanh(z: Complex) -> Complex:
    """By the addition formula, with 1 - tanh² taken as 1 / cosh² so that nothing cancels."""
    level, cosh = z.re.apply("tanh"), z.re.apply("cosh")
    tangent = _has_no_angle(z).select(0, z.im).apply("tan")
    scale = (level * tangent) * (level * tangent) + 1
    re = z.re.equals(0).select(z.re, level * (tangent * tangent + 1) / scale)
    return Complex(re, z.im.equals(0).select(z.im, tangent / cosh / cosh / scale))


def _inverse_cosine_parts(z: Complex) -> tuple[Complex, Complex]:
    """The roots of 1 - z and 1 + z, from which Kahan's formulas keep to the right branch."""
    return _sqrt((-z).shifted(1)), _sqrt(z.shifted(1))


def _is_far(z: Complex) -> Term:
    """Whether 1 is lost beside z², so that the inverse functions are logarithms."""
    return (abs(z.re) > _FAR) | (abs(z.im) > _FAR)


def _log_of_twice(z: Complex) -> Complex:
    return _log(z).shifted(math.log(2))


def _asin(z: Complex) -> Complex:
    p, q = _inverse_cosine_parts(z)
    near = Complex(z.re.apply("atan2", (p * q).re), (p.re * q.im - p.im * q.re).apply("asinh"))
    far = Complex(z.re.apply("atan2", abs(z.im)), _with_sign(_log_of_twice(z).re, z.im))
    result = near.where(_is_far(z), far)
    return Complex(z.re.equals(0).select(z.re, result.re), result.im)


def _acos(z: Complex) -> Complex:
    p, q = _inverse_cosine_parts(z)
    near = Complex(p.re.apply("atan2", q.re) * 2, (q.re * p.im - q.im * p.re).apply("asinh"))
    log = _log_of_twice(z)
    result = near.where(_is_far(z), Complex(abs(log.im), -_with_sign(log.re, z.im)))
    return Complex(z.re.equals(0).select(math.pi / 2, result.re), result.im)


def _acosh(z: Complex) -> Complex:
    angle = _acos(z)
    return Complex(abs(angle.im), _with_sign(angle.re, z.im))


def _atanh(z: Complex) -> Complex:
    """Half of log(1 + z) - log(1 - z), whose real parts cancel except near the poles."""
    logs, size = (_log1p(z) - _log1p(-z)).scaled(0.5), abs(z.re)
    from_pole = (size - 1) * (size - 1) + z.im * z.im
    re = _with_sign((size * 4 / from_pole).apply("log-plus-one") * 0.25, z.re)
    re = _is_far(z).select(_over_abs(_over_abs(z, z), z).re, (from_pole < 0.25).select(logs.re, re))
    is_zero = z.is_infinite() | z.re.equals(0)
    is_right_angle = z.is_infinite() & z.im.equals(z.im)
    return Complex(
        is_zero.select(_with_sign(z.re.like(0), z.re), re),
        is_right_angle.select(_with_sign(z.im.like(math.pi / 2), z.im), logs.im),
    )


def _atan2(y: Complex, x: Complex) -> Complex:
    return _log(_divide(x + y.times_i(), _sqrt(x * x + y * y))).over_i()


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "real": lambda z: z.re,
    "imag": lambda z: z.im,
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negate": operator.neg,
    "divide": _divide,
    "fma": lambda x, y, z: x * y + z,
    "maximum": lambda z, w: w.where(compare("GE", z, w), z),
    "minimum": lambda z, w: w.where(compare("LE", z, w), z),
    "abs": _abs,
    "sign": _sign,
    "sqrt": _sqrt,
    "rsqrt": _rsqrt,
    "cbrt": lambda z: _power(z, z.like(1 / 3)),
    "power": _power,
    "exponential": _exp,
    "exponential-minus-one": _expm1,
    "exp2": lambda z: _exp(z.scaled(math.log(2))),
    "log": _log,
    "log-plus-one": _log1p,
    "log2": lambda z: _log(z).scaled(1 / math.log(2)),
    "logistic": lambda z: _divide(z.like(1), _exp(-z).shifted(1)),
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "sine": lambda z: _sinh(z.times_i()).over_i(),
    "cosine": lambda z: _cosh(z.times_i()),
    "tan": lambda z: _tanh(z.times_i()).over_i(),
    "asin": _asin,
    "acos": _acos,
    "atan2": _atan2,
    "asinh": lambda z: _asin(z.times_i()).over_i(),
    "acosh": _acosh,
    "atanh": _atanh,
}
