"""Types that processors store but do not compute in: narrow floats and integers, and complex.

A value of such a type is held as its bits. It is widened to compute with, and rounded back.
"""

from __future__ import annotations

import math
from functools import cache
from typing import NamedTuple

import ml_dtypes
import numpy as np

from insitu.codegen.values import Value, integer_like, llvm_type, same_lanes
from insitu.hlo.shape import DTYPES, F32, F64, S8, U8, U16, U32, U64, DType

F16, BF16 = DTYPES["f16"], DTYPES["bf16"]
_MANTISSA_BITS, _BIAS, _SIGN = 23, 127, 1 << 31  # of f32


class _Encoding(NamedTuple):
    """A floating-point format of at most a byte. The codes are those of magnitudes."""

    mantissa_bits: int  # With none there are only powers of two, and no zero.
    bias: int
    sign: int  # the bit, or 0 in a format without one
    greatest: int
    overflow: int
    nan: int


@cache
def _encoding(dtype: DType) -> _Encoding:
    info = ml_dtypes.finfo(dtype.numpy)
    with np.errstate(all="ignore"):
        specials = np.array([float(info.max), math.inf, math.nan], np.float32).astype(dtype.numpy)
    sign = 1 << dtype.bits - 1 if float(info.min) < 0 else 0
    bias = int(bool(info.nmant)) - round(math.log2(float(info.smallest_normal)))
    return _Encoding(info.nmant, bias, sign, *specials.view(np.uint8).tolist())


def computing_type(dtype: DType) -> DType:
    if dtype.is_float:
        return dtype if dtype.bits >= 32 else F32
    return integer_like(dtype, dtype.kind == "signed") if dtype.is_integer else dtype


def widen(x: Value) -> Value:
    """The same number in its `computing_type`."""
    dtype, wide = x.dtype, computing_type(x.dtype)
    if wide is dtype:
        return x
    if x.constant is not None:
        return x.f.constant(wide, np.array(x.constant).astype(dtype.numpy).item()).spread(x.lanes)
    if dtype.is_integer:
        return x.bitcast(wide) << 8 - dtype.bits >> 8 - dtype.bits
    if dtype is F16:
        half = x.f.pure(f"bitcast {x} to {_half(x)}", F16, x.lanes, x)
        text = f"fpext {_half(x)} {half.ref} to {llvm_type(F32, x.lanes)}"
        return x.f.pure(text, F32, x.lanes, half)
    if dtype is BF16:
        return (x.bitcast(U16).resize(U32) << 16).bitcast(F32)
    return _decode(x.bitcast(U8).resize(U32), _encoding(dtype))


def narrow(x: Value, dtype: DType, plain_nan: bool = False) -> Value:
    """Round to nearest even, or wrap around. `plain_nan` promises a NaN has no low bits set."""
    if x.dtype is dtype:
        return x
    if dtype.is_integer:
        return (x.resize(S8) & (1 << dtype.bits) - 1).bitcast(dtype)
    x = _round_to_odd(x) if x.dtype is F64 else x
    if dtype is F16:
        half = x.f.pure(f"fptrunc {x} to {_half(x)}", F16, x.lanes, x)
        text = f"bitcast {_half(x)} {half.ref} to {llvm_type(F16, x.lanes)}"
        return x.f.pure(text, F16, x.lanes, half)
    if dtype is not BF16:
        return _encode(x, _encoding(dtype)).resize(U8).bitcast(dtype)
    bits = x.bitcast(U32)
    rounded = _round_off(bits, 16)
    if not plain_nan:
        rounded = x.differs(x).select(bits | 1 << _MANTISSA_BITS - 1, rounded)
    return (rounded >> 16).resize(U16).bitcast(BF16)


def _half(x: Value) -> str:
    return "half" if x.lanes == 1 else f"<{x.lanes} x half>"


def _round_off(bits: Value, count: int) -> Value:
    """Add what makes dropping the low `count` bits round to nearest even."""
    return bits + ((bits >> count & 1) + ((1 << count - 1) - 1))


def _round_to_odd(x: Value) -> Value:
    """An f32 whose last bit says if any were lost, so that a second rounding is still right."""
    bits, lost = x.bitcast(U64), (1 << 52 - _MANTISSA_BITS) - 1
    return ((bits | (bits & lost) + lost) & ~lost).bitcast(F64).cast("fptrunc", F32)


def _decode(code: Value, e: _Encoding) -> Value:
    size = code & (e.sign - 1) if e.sign else code
    normal = (size << _MANTISSA_BITS - e.mantissa_bits) + (_BIAS - e.bias << _MANTISSA_BITS)
    if e.mantissa_bits:
        small = size.cast("sitofp", F32) * 2.0 ** (1 - e.bias - e.mantissa_bits)
    else:
        small = code.f.constant(F32, 2.0**-e.bias)
    result = (size < 1 << e.mantissa_bits).select(small, normal.bitcast(F32))
    result = (size > e.greatest).select(math.nan, result)
    if e.greatest < e.overflow < e.nan:
        result = size.equals(e.overflow).select(math.inf, result)
    if e.overflow == e.sign:  # Its NaN takes the place of -0.
        result = code.equals(e.nan).select(math.nan, result)
    if not e.sign:
        return result
    return (result.bitcast(U32) | (code & e.sign) * (_SIGN // e.sign)).bitcast(F32)


def _encode(x: Value, e: _Encoding) -> Value:
    size, dropped = x.intrinsic("fabs"), _MANTISSA_BITS - e.mantissa_bits
    bits = size.bitcast(U32)
    if not e.mantissa_bits:  # Halfway between two powers of two goes up.
        code = bits + (1 << dropped - 1) >> dropped
        return ((x > 0) & (code <= e.greatest)).select(code, e.nan)
    normal = (_round_off(bits, dropped) >> dropped) - (_BIAS - e.bias << e.mantissa_bits)
    # In a sum with this, the last bit is worth the least subnormal, so the addition rounds.
    anchor = x.like(2.0 ** (1 - e.bias + dropped))
    with x.f.exact():
        small = (size + anchor).bitcast(U32) - anchor.bitcast(U32)
    code = (size < 2.0 ** (1 - e.bias)).select(small, normal)
    code = x.differs(x).select(e.nan, (code > e.greatest).select(e.overflow, code))
    if not e.sign:
        return (x < 0).select(e.nan, code)
    signed = code | (x.bitcast(U32) & _SIGN) / (_SIGN // e.sign)
    return code.equals(0).select(0, signed) if e.overflow == e.sign else signed


def reduce_precision(x: Value, exponent_bits: int, mantissa_bits: int) -> Value:
    """Round as a format with these fields would. With a narrower exponent it has no subnormals."""
    own, wide = ml_dtypes.finfo(x.dtype.numpy), widen(x)
    info, bits = np.finfo(wide.dtype.numpy), wide.bitcast(integer_like(wide.dtype, signed=False))
    sign, dropped = 1 << wide.dtype.bits - 1, info.nmant - mantissa_bits
    if mantissa_bits < own.nmant:
        bits = _round_off(bits, dropped) & -(1 << dropped)
        if own.nexp < info.nexp:  # Its subnormals are normal once widened, but round at one place.
            size, normal = wide.intrinsic("fabs"), float(own.smallest_normal)
            anchor = normal * 2.0**dropped
            small = (size + anchor - anchor).intrinsic("copysign", wide)
            bits = (size < normal).select(small.bitcast(bits.dtype), bits)
    if exponent_bits < own.nexp:
        bias, reach = (1 << info.nexp - 1) - 1, (1 << exponent_bits - 1) - 1
        exponent, zero = (bits & sign - 1) >> info.nmant, bits & sign
        infinite = zero | (1 << info.nexp) - 1 << info.nmant
        bits = (exponent > bias + reach).select(infinite, bits)
        bits = (exponent <= bias - reach).select(zero, bits)
    return narrow(wide.differs(wide).select(wide, bits.bitcast(wide.dtype)), x.dtype)


def complex_part(z: Value, number: int) -> Value:
    return z.regrouped(z.dtype.real, 2 * z.lanes).shuffle(range(number, 2 * z.lanes, 2))


def join_complex(real: Value, imaginary: Value, dtype: DType) -> Value:
    real, imaginary = same_lanes(real, imaginary)
    lanes = real.lanes
    if lanes == 1:
        pairs = real.spread(2).with_lane(1, imaginary)
    else:
        pairs = real.shuffle([n // 2 + n % 2 * lanes for n in range(2 * lanes)], imaginary)
    return pairs.regrouped(dtype, lanes)
