"""Operations that give each element from the same element of their operands."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from insitu.hlo import Instruction
from insitu.hlo.shape import Array

Rule = Callable[..., Any]


def _exact(function: Rule) -> Rule:
    return lambda inst, *xs: np.asarray(function(*xs)).astype(inst.shape.dtype.numpy, copy=False)


def _rounded(function: Rule) -> Rule:
    """Compute in double precision and round once."""

    def widen(x: Array) -> Array:
        return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)

    return _exact(lambda *xs: function(*map(widen, xs)))


def _on_integers(function: Callable[..., int], otherwise: Rule | None = None) -> Rule:
    """Compute with Python's integers, given the width and the operands, and wrap around."""

    def rule(inst: Instruction, *xs: Array) -> Any:
        dtype = inst.shape.dtype
        if otherwise and not dtype.is_integer:
            return otherwise(inst, *xs)
        xs = tuple(np.broadcast_arrays(*xs))
        rows = zip(*(x.ravel().tolist() for x in xs), strict=True)
        wrapped = np.array([function(dtype.bits, *row) % 2**64 for row in rows], np.uint64)
        return wrapped.astype(dtype.numpy).reshape(xs[0].shape)

    return rule


def _unsigned(bits: int, x: int) -> int:
    return x & (1 << bits) - 1


def _signed(bits: int, x: int) -> int:
    return _unsigned(bits, x + (1 << bits - 1)) - (1 << bits - 1)


def _divide(inst: Instruction, x: Array, y: Array) -> Any:
    """Integers round towards zero. Dividing one by zero gives all ones, and leaves it over."""
    dtype, wants_rest = inst.shape.dtype, inst.opcode == "remainder"
    if not dtype.is_integer:
        return _exact(np.fmod if wants_rest else np.divide)(inst, x, y)
    x, y = (each.astype(np.int64 if dtype.kind == "signed" else np.uint64) for each in (x, y))
    rest = np.where(y == 0, x, np.fmod(x, y))
    quotient = np.where(y == 0, ~np.zeros_like(x), (x - rest) // y)
    return (rest if wants_rest else quotient).astype(dtype.numpy)


def _integer_power(bits: int, x: int, y: int) -> int:
    return pow(x, y, 1 << bits) if y >= 0 else pow(x, y % 2, 1 << bits) if abs(x) == 1 else 0


def _shift(bits: int, amount: int) -> int:
    return min(_unsigned(bits, amount), bits)


def _extreme(pick: Rule, prefer_negative: bool) -> Rule:
    def rule(inst: Instruction, x: Array, y: Array) -> Any:
        if not inst.shape.dtype.is_float:
            return _exact(pick)(inst, x, y)
        return np.where(x == y, np.where(np.signbit(x) == prefer_negative, x, y), pick(x, y))

    return rule


_maximum, _minimum = _extreme(np.maximum, False), _extreme(np.minimum, True)


def total_order_key(x: Array) -> Array:
    """An integer that orders floats as -NaN < -inf < -0 < +0 < +inf < +NaN."""
    x = x.astype(np.float32) if x.itemsize == 1 else x
    bits = x.view(f"i{x.itemsize}")
    return np.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def _compare(inst: Instruction, x: Array, y: Array) -> Any:
    total = inst.attrs.get("type") == "TOTALORDER" or inst.attrs.get("order") == "TOTAL"
    if total and inst.operands[0].shape.dtype.is_float:
        x, y = total_order_key(x), total_order_key(y)
    return getattr(operator, inst.attrs["direction"].lower())(x, y)


def _convert(inst: Instruction, x: Array) -> Any:
    source, dtype = inst.operands[0].shape.dtype, inst.shape.dtype
    if dtype.kind == "pred":
        return x != 0
    if source.kind == "complex" and dtype.kind != "complex":
        x = x.real
    if not (source.real.is_float and dtype.is_integer):
        return x.astype(dtype.numpy)
    least, greatest = dtype.limits
    saturate = _on_integers(lambda _, v: 0 if v != v else int(min(max(v, least), greatest)))
    return saturate(inst, x.astype(np.float64))


def _bitcast_convert(inst: Instruction, x: Array) -> Any:
    given, wanted = inst.operands[0].shape.dtype, inst.shape.dtype
    data = np.ascontiguousarray(x).reshape(-1, 1).view(np.uint8)
    bits = np.unpackbits(data, -1, given.bits, "little").reshape(-1, wanted.bits)
    result = np.ascontiguousarray(np.packbits(bits, -1, "little")).view(wanted.numpy)
    return result.reshape(x.shape if given.bits == wanted.bits else inst.shape.dims)


def from_parts(real: Array, imaginary: Array) -> Array:
    parts = np.stack(np.broadcast_arrays(real, imaginary), axis=-1)
    return np.ascontiguousarray(parts).view(f"c{2 * real.itemsize}")[..., 0]


def _reduce_precision(inst: Instruction, x: Array) -> Any:
    """The format that it rounds to has infinities, and no subnormals."""
    info, wide = ml_dtypes.finfo(x.dtype), x.astype(np.float64)
    if (kept := inst.attrs["mantissa_bits"]) < info.nmant:
        exponent = np.maximum(np.frexp(wide)[1] - 1, info.minexp)
        odd = 0 if kept else np.sign(wide) * ((exponent - info.minexp) % 2)  # Ties go by it.
        wide = np.ldexp(np.rint(np.ldexp(wide, kept - exponent) - odd) + odd, exponent - kept)
    if inst.attrs["exponent_bits"] < info.nexp:
        reach = (1 << inst.attrs["exponent_bits"] - 1) - 1
        wide = np.where(np.abs(wide) >= 2.0 ** (reach + 1), wide * np.inf, wide)
        wide = np.where(np.abs(wide) < 2.0 ** (1 - reach), 0, wide)
    return np.copysign(wide, x.astype(np.float64)).astype(x.dtype)


def _lgamma(x: Array) -> Any:
    from scipy.special import gammaln  # slow to import, and seldom needed

    return np.where(np.isinf(x), np.inf, gammaln(x))


def _round_half_away(x: Array) -> Any:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


_fma = _exact(lambda x, y, z: x.astype(np.result_type(x.dtype, np.longdouble)) * y + z)


def _multiply_add(inst: Instruction, x: Array, y: Array, z: Array) -> Any:
    x, z = (v if sign > 0 else -v for v, sign in zip((x, z), inst.attrs["signs"], strict=True))
    return _fma(inst, x, y, z)


ELEMENTWISE: dict[str, Rule] = {
    "add": _exact(np.add),
    "subtract": _exact(np.subtract),
    "multiply": _exact(np.multiply),
    "divide": _divide,
    "remainder": _divide,
    "power": _on_integers(_integer_power, _rounded(np.power)),
    "mulhi": _on_integers(lambda bits, x, y: x * y >> bits),
    "fma": _fma,
    "multiply-add": _multiply_add,
    "maximum": _maximum,
    "minimum": _minimum,
    "clamp": lambda inst, low, x, high: _minimum(inst, _maximum(inst, x, low), high),
    "negate": _exact(np.negative),
    "abs": _exact(np.abs),
    "sign": _exact(lambda x: np.where(x == 0, x, np.sign(x))),
    "and": _exact(np.bitwise_and),
    "or": _exact(np.bitwise_or),
    "xor": _exact(np.bitwise_xor),
    "not": _exact(np.invert),
    "shift-left": _on_integers(lambda n, x, y: x << _shift(n, y)),
    "shift-right-logical": _on_integers(lambda n, x, y: _unsigned(n, x) >> _shift(n, y)),
    "shift-right-arithmetic": _on_integers(lambda n, x, y: _signed(n, x) >> _shift(n, y)),
    "popcnt": _on_integers(lambda n, x: _unsigned(n, x).bit_count()),
    "count-leading-zeros": _on_integers(lambda n, x: n - _unsigned(n, x).bit_length()),
    "floor": _rounded(np.floor),
    "ceil": _rounded(np.ceil),
    "round-nearest-even": _rounded(np.rint),
    "round-nearest-afz": _rounded(_round_half_away),
    "is-finite": _rounded(np.isfinite),
    "sqrt": _rounded(np.sqrt),
    "rsqrt": _rounded(lambda x: 1 / np.sqrt(x)),
    "cbrt": _rounded(lambda x: x ** (1 / 3) if x.dtype.kind == "c" else np.cbrt(x)),
    "exponential": _rounded(np.exp),
    "exponential-minus-one": _rounded(np.expm1),
    "exp2": _rounded(np.exp2),
    "log": _rounded(np.log),
    "log-plus-one": _rounded(np.log1p),
    "log2": _rounded(np.log2),
    "logistic": _rounded(lambda x: 1 / (1 + np.exp(-x))),
    "erf": _rounded(np.vectorize(math.erf, otypes=[float])),
    "lgamma": _rounded(_lgamma),
    "sine": _rounded(np.sin),
    "cosine": _rounded(np.cos),
    **{name: _rounded(getattr(np, name)) for name in ("tan", "tanh", "sinh", "cosh")},
    **{
        name: _rounded(getattr(np, f"arc{name[1:]}"))
        for name in ("asin", "acos", "atan2", "asinh", "acosh", "atanh")
    },
    "real": _exact(np.real),
    "imag": _exact(np.imag),
    "complex": lambda _, real, imaginary: from_parts(real, imaginary),
    "reduce-precision": _reduce_precision,
    "compare": _compare,
    "select": lambda inst, p, x, y: (x if p else y) if inst.shape.is_tuple else np.where(p, x, y),
    "convert": _convert,
    "bitcast-convert": _bitcast_convert,
}
