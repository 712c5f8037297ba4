"""Elementwise operations on values. None of them traps, whatever its operands hold."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence

from insitu.analysis.ranges import wrapped_index
from insitu.codegen.formats import (
    complex_part,
    computing_type,
    join_complex,
    narrow,
    reduce_precision,
    widen,
)
from insitu.codegen.math import FUNCTIONS
from insitu.codegen.values import Value, integer_like, intrinsic_suffix, same_lanes
from insitu.hlo import Computation, DType, HloError, Instruction
from insitu.hlo.indexing import is_total_order
from insitu.hlo.shape import F64, PRED, S32

Rule = Callable[..., Value]


def emit_elementwise(inst: Instruction, operands: Sequence[Value]) -> Value:
    opcode, dtype, x = inst.opcode, inst.shape.dtype, operands[0]
    if opcode == "select":
        index = wrapped_index(inst)
        rare = index is not None and index.opcode != "remainder"
        return x.select(operands[1], operands[2], rare)
    if opcode == "bitcast-convert":
        return x.bitcast(dtype)
    if opcode == "complex":
        return join_complex(x, operands[1], dtype)
    if x.dtype.kind == "complex" and opcode in ("real", "imag"):
        return complex_part(x, opcode == "imag")
    if opcode == "convert":
        return convert(x, dtype)
    if opcode == "compare":
        return _compare(inst, *map(widen, operands))
    if opcode == "multiply-add":
        (x, y, z), signs = map(widen, operands), inst.attrs["signs"]
        x, z = (term if sign > 0 else -term for term, sign in zip((x, z), signs, strict=True))
        return narrow(x.intrinsic("fmuladd", y, z), dtype)
    if opcode == "reduce-precision":
        return reduce_precision(x, inst.attrs["exponent_bits"], inst.attrs["mantissa_bits"])
    if x.dtype.is_integer and x.dtype.bits < 8 and opcode in _ON_PART_BYTES:
        return narrow(_ON_PART_BYTES[opcode](dtype.bits, *map(widen, operands)), dtype)
    rule = _RULES.get(x.dtype.kind, {}).get(opcode)
    if rule is None:
        raise HloError(inst, f"insitu cannot compile this operation on {x.dtype}")
    with x.f.exact(unless="contraction" in inst.attrs):
        result = rule(*map(widen, operands))
    return narrow(result, dtype, plain_nan=opcode in _ARITHMETIC)


def apply_scalar_code(computation: Computation, arguments: Sequence[Value]) -> list[Value]:
    """Run a computation on scalars, such as a reducer, in every lane."""
    f = arguments[0].f
    values = dict(zip(computation.parameters, arguments, strict=True))
    for inst in computation.instructions:
        if inst.opcode == "constant":
            values[inst] = f.constant(inst.shape.dtype, inst.literal)
        elif inst not in values and inst.opcode != "tuple":
            values[inst] = emit_elementwise(inst, [values[operand] for operand in inst.operands])
    root = computation.root
    return [values[result] for result in (root.operands if root.opcode == "tuple" else [root])]


def convert(x: Value, dtype: DType) -> Value:
    if dtype is x.dtype:
        return x
    x = widen(x)
    if dtype is PRED:
        return x.differs(0)
    if dtype.is_integer:
        whole = _saturate(x, dtype) if x.dtype.is_float else x.resize(computing_type(dtype))
        return narrow(whole, dtype)
    if not x.dtype.is_float:
        x = x.cast("sitofp" if x.dtype.kind == "signed" else "uitofp", computing_type(dtype))
    if x.dtype is dtype or dtype.bits < 32:
        return narrow(x, dtype)
    return x.cast("fpext" if dtype.bits > x.dtype.bits else "fptrunc", dtype)


def _saturate(x: Value, dtype: DType) -> Value:
    least, greatest = dtype.limits
    whole = x.cast("fptosi" if dtype.kind == "signed" else "fptoui", computing_type(dtype))
    whole = (x >= float(greatest + 1)).select(greatest, whole)
    return x.differs(x).select(0, (x <= float(least)).select(least, whole))


def total_order_key(x: Value) -> Value:
    """An integer that orders floats as -NaN < -inf < -0 < +0 < +inf < +NaN."""
    bits = x.bitcast(integer_like(x.dtype)) if x.dtype.bits >= 16 else widen(x).bitcast(S32)
    return bits ^ ((bits >> bits.dtype.bits - 1) & bits.dtype.limits[1])


def _compare(inst: Instruction, x: Value, y: Value) -> Value:
    total = is_total_order(inst)
    if total and x.dtype.is_float:
        x, y = total_order_key(x), total_order_key(y)
    return x.compare(inst.attrs["direction"], y)


def _float_extreme(name: str) -> Rule:
    """NaN wins, and -0 is below +0."""

    def rule(x: Value, y: Value) -> Value:
        if not x.f.target.is_x86:
            return x.intrinsic(name, y)
        if y.constant == 0 and math.copysign(1, y.constant) > 0:  # as in a ReLU
            return x.binary("fcmp ugt" if name == "maximum" else "fcmp ule", y, PRED).select(x, y)
        # x86 gives its second operand for a NaN or two zeros, so ask it both ways round.
        beats, bits = "GT" if name == "maximum" else "LT", integer_like(x.dtype)
        either = y.compare(beats, x).select(y, x)
        if y.constant is not None and y.constant != 0 and not math.isnan(y.constant):
            return either
        first, second = either.bitcast(bits), x.compare(beats, y).select(x, y).bitcast(bits)
        if name == "minimum":
            return (first | second).bitcast(x.dtype)
        is_nan = x.binary("fcmp uno", y, PRED)
        if is_nan.lanes == 1:
            return is_nan.select(math.nan, (first & second).bitcast(x.dtype), rare=True)
        return ((first & second) | is_nan.cast("sext", bits)).bitcast(x.dtype)

    return rule


def _float_sign(x: Value) -> Value:
    return x.binary("fcmp one", 0, PRED).select(x.like(1).intrinsic("copysign", x), x)


def _safe_divisor(x: Value, y: Value) -> Value:
    """Dividing by 1 instead gives the right quotient and remainder for the one overflow."""
    if y.constant not in (None, 0, -1):
        return y
    traps = y.equals(0)
    if x.dtype.kind == "signed":
        traps |= x.equals(x.dtype.limits[0]) & y.equals(-1)
    return traps.select(1, y)


def _divides_as_floats(x: Value, y: Value) -> bool:
    """Processors divide vectors of floats but not of integers, and f64 is exact for 51 bits."""
    return y.constant is None and max(x.lanes, y.lanes) > 2


def _quotient(x: Value, y: Value) -> Value:
    if not _divides_as_floats(x, y):
        return x / y
    if x.dtype.bits > 32:
        return _wide_division(x, y)[0]
    ratio = convert(x, F64) / convert(y, F64)
    return ratio.cast("fptosi" if x.dtype.kind == "signed" else "fptoui", x.dtype)


def _remainder(x: Value, y: Value) -> Value:
    if not _divides_as_floats(x, y):
        return x % y
    return _wide_division(x, y)[1] if x.dtype.bits > 32 else x - _quotient(x, y) * y


def _wide_division(x: Value, y: Value) -> list[Value]:
    """Added to this anchor, a small integer is the low bits of a float. AVX2 has no conversion."""
    anchor, anchor_bits, limit = 1.5 * 2.0**52, 0x4338 << 48, 1 << 50

    def as_floats() -> list[Value]:
        top, bottom = ((z + anchor_bits).bitcast(F64) - anchor for z in (x, y))
        whole = (top / bottom).intrinsic("trunc")
        return [(z + anchor).bitcast(x.dtype) - anchor_bits for z in (whole, top - whole * bottom)]

    def either_way() -> list[Value]:
        offset = limit if x.dtype.kind == "signed" else 0
        is_large = ((x + offset | y + offset) & -2 * limit).differs(0)
        return x.f.switch(is_large.any_lane(), [lambda: [x / y, x % y], as_floats])

    return x.f.once(f"{x.dtype} division", [x, y], either_way)


def _unless_zero(y: Value, otherwise: Value, result: Value) -> Value:
    return result if y.constant else y.equals(0).select(otherwise, result)


def _shift(name: str) -> Rule:
    def rule(x: Value, amount: Value) -> Value:
        bits = x.dtype.bits
        if amount.constant is not None and 0 <= amount.constant < bits:
            return x.binary(name, amount)
        amount = amount.bitcast(integer_like(x.dtype, signed=False))
        if name == "ashr":
            return x.binary(name, amount.minimum(bits - 1))
        return (amount < bits).select(x.binary(name, amount), 0)

    return rule


def _integer_power(base: Value, exponent: Value) -> Value:
    f, bits = base.f, base.dtype.bits
    with f.loop(0, bits, same_lanes(base.like(1), base, exponent)) as loop:
        result, square, rest = loop.state
        loop.state = [
            (rest & 1).differs(0).select(result * square, result),
            square * square,
            rest >> 1,
        ]
    if base.dtype.kind == "unsigned":
        return loop.state[0]
    vanishes = (exponent < 0) & base.differs(1) & base.differs(-1)
    return vanishes.select(0, loop.state[0])


def _high_product(x: Value, y: Value) -> Value:
    wide = DType("wide", x.dtype.kind, 2 * x.dtype.bits, x.dtype.numpy)
    extend = "sext" if x.dtype.kind == "signed" else "zext"
    return (x.cast(extend, wide) * y.cast(extend, wide) >> x.dtype.bits).cast("trunc", x.dtype)


def _leading_zeros(x: Value) -> Value:
    name = f"llvm.ctlz.{intrinsic_suffix(x.dtype, x.lanes)}"
    return x.f.call_pure(name, x.dtype, x.lanes, x, x.f.constant(PRED, False))


def _intrinsic(name: str) -> Rule:
    return lambda x, *others: x.intrinsic(name, *others)


_ON_NUMBERS: dict[str, Rule] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negate": operator.neg,
    "real": lambda x: x,
    "imag": lambda x: x.like(0),
}
_ON_BITS: dict[str, Rule] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
}
_ON_PREDICATES: dict[str, Rule] = {
    **_ON_BITS,
    **dict.fromkeys(["add", "maximum"], operator.or_),
    **dict.fromkeys(["multiply", "minimum"], operator.and_),
}
_ON_INTEGERS: dict[str, Rule] = {
    **_ON_NUMBERS,
    **_ON_BITS,
    "divide": lambda x, y: _unless_zero(y, x.like(-1), _quotient(x, _safe_divisor(x, y))),
    "remainder": lambda x, y: _unless_zero(y, x, _remainder(x, _safe_divisor(x, y))),
    "power": _integer_power,
    "mulhi": _high_product,
    "maximum": Value.maximum,
    "minimum": Value.minimum,
    "abs": lambda x: x.maximum(-x) if x.dtype.kind == "signed" else x,
    "sign": lambda x: (x.maximum(-1) if x.dtype.kind == "signed" else x).minimum(1),
    "shift-left": _shift("shl"),
    "shift-right-logical": _shift("lshr"),
    "shift-right-arithmetic": _shift("ashr"),
    "popcnt": _intrinsic("ctpop"),
    "count-leading-zeros": _leading_zeros,
}
_ON_FLOATS: dict[str, Rule] = {
    **_ON_NUMBERS,
    **FUNCTIONS,
    **{name: _intrinsic(name) for name in ("floor", "ceil", "sqrt", "fma")},
    **{name: _float_extreme(name) for name in ("maximum", "minimum")},
    "divide": operator.truediv,
    "abs": _intrinsic("fabs"),
    "sign": _float_sign,
    "rsqrt": lambda x: 1 / x.intrinsic("sqrt"),
    "round-nearest-even": _intrinsic("roundeven"),
    "round-nearest-afz": _intrinsic("round"),
    "is-finite": lambda x: x.intrinsic("fabs") < math.inf,
}
_RULES = {
    "pred": _ON_PREDICATES,
    "signed": _ON_INTEGERS,
    "unsigned": _ON_INTEGERS,
    "float": _ON_FLOATS,
}
_ARITHMETIC = ("add", "subtract", "multiply", "divide", "negate", "abs")
# Operations that see the width of a type narrower than the byte that it is widened to.
_ON_PART_BYTES: dict[str, Rule] = {
    "mulhi": lambda bits, x, y: x * y >> bits,
    "popcnt": lambda bits, x: (x << 8 - bits).intrinsic("ctpop"),
    "count-leading-zeros": lambda bits, x: _leading_zeros(x << 8 - bits | 1 << 7 - bits),
    "shift-right-logical": lambda bits, x, y: _shift("lshr")(x & (1 << bits) - 1, y),
    "shift-right-arithmetic": lambda bits, x, y: _shift("ashr")(x << 8 - bits, y).binary(
        "ashr", 8 - bits
    ),
}
