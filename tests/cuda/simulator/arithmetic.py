"""The meaning of the PTX instructions that work on registers alone.

Each rule takes a translator `t` and a statement `s`. It returns the value of the first operand, as
LLVM text with its type. Approximate instructions give exact results.
"""

import re
from functools import cache

from simulator.ptx import PtxError, split

RULES = {}
_TYPE = re.compile(r"pred|b?[busf]\d+")
_FLOATS = {"f16": "half", "f32": "float", "f64": "double"}
_ROUNDING = {"rz": 0, "rn": 1, "rp": 2, "rm": 3}
_TO_INTEGRAL = {"rni": "roundeven", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
_UNSIGNED_ORDER = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}


@cache
def bits_of(kind):
    return 1 if kind == "pred" else int(kind.lstrip("busf"))


@cache
def llvm_type(kind):
    return _FLOATS.get(kind) or f"i{bits_of(kind)}"


def types_of(s):
    return [word for word in s.modifiers if _TYPE.fullmatch(word)]


def ref(value):
    return value.partition(" ")[2]


def rule(names):
    def register(function):
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def extend(t, value, kind, bits):
    if bits == bits_of(kind):
        return value
    name = "trunc" if bits < bits_of(kind) else "sext" if kind[0] == "s" else "zext"
    return t.cast(name, value, f"i{bits}")


def minimum_or_maximum(t, name, kind, x, y):
    if kind in _FLOATS:
        return t.intrinsic(f"{name}imumnum", x, y)
    return t.intrinsic(kind[0] + name, x, y)


def _sources(t, s):
    kind = types_of(s)[-1]
    if kind == "bf16":
        raise PtxError("arithmetic in bf16 is not simulated")
    values = [t.read(operand, kind) for operand in s.operands[1:]]
    return kind, *(_flush(t, s, value) for value in values)


def _flush(t, s, x):
    return flushed(t, x) if "ftz" in s.modifiers and x.startswith("float") else x


def flushed(t, x):
    tiny = t.test("fcmp olt", t.intrinsic("fabs", x), "float 0x3810000000000000")
    return t.select(tiny, t.intrinsic("copysign", "float 0.0", x), x)


def _finish_float(t, s, x):
    if "sat" in s.modifiers:
        name = x.partition(" ")[0]
        x = t.intrinsic("minnum", t.intrinsic("maxnum", x, f"{name} 0.0"), f"{name} 1.0")
    return _flush(t, s, x)


def rounding_of(s):
    """The argument of llvm.set.rounding, if the statement does not round to nearest."""
    return next((_ROUNDING[m] for m in s.modifiers if m in ("rz", "rp", "rm")), None)


@rule("add addc sub subc")
def _add(t, s):
    kind, x, y = _sources(t, s)
    if kind in _FLOATS:
        return _finish_float(t, s, t.binary(f"f{s.opcode}", x, y))
    return _sum(t, s, kind, s.opcode[:3], x, y)


def _sum(t, s, kind, name, x, y):
    if not (s.opcode.endswith("c") or "cc" in s.modifiers):
        return t.binary(name, x, y)
    wide, unsigned = 2 * bits_of(kind), f"u{bits_of(kind)}"
    total = t.binary(name, extend(t, x, unsigned, wide), extend(t, y, unsigned, wide))
    if s.opcode.endswith("c"):
        total = t.binary(name, total, extend(t, t.read("%carry", "pred"), "pred", wide))
    if "cc" in s.modifiers:
        t.write("%carry", t.test("icmp ugt", total, f"i{wide} {2 ** bits_of(kind) - 1}"))
    return t.cast("trunc", total, llvm_type(kind))


def _product(t, s, kind, x, y):
    if "lo" in s.modifiers:
        return t.binary("mul", x, y)
    bits = bits_of(kind)
    wide = t.binary("mul", extend(t, x, kind, 2 * bits), extend(t, y, kind, 2 * bits))
    if "wide" in s.modifiers:
        return wide
    return t.cast("trunc", t.binary("lshr", wide, f"i{2 * bits} {bits}"), f"i{bits}")


@rule("mul")
def _multiply(t, s):
    kind, x, y = _sources(t, s)
    if kind in _FLOATS:
        return _finish_float(t, s, t.binary("fmul", x, y))
    return _product(t, s, kind, x, y)


@rule("fma mad madc")
def _multiply_add(t, s):
    kind, x, y, z = _sources(t, s)
    if kind in _FLOATS:
        return _finish_float(t, s, t.intrinsic("fma", x, y, z))
    if "wide" in s.modifiers:
        z = t.read(s.operands[3], f"b{2 * bits_of(kind)}")
    return _sum(t, s, kind, "add", _product(t, s, kind, x, y), z)


@rule("div rem")
def _divide(t, s):
    kind, x, y = _sources(t, s)
    if kind in _FLOATS:
        return _finish_float(t, s, t.binary("fdiv", x, y))
    # A GPU does not trap, so the host must not: a wider quotient cannot overflow.
    name = llvm_type(kind)
    y = t.select(t.test("icmp eq", y, f"{name} 0"), f"{name} 1", y)
    if kind[0] != "s":
        return t.binary(f"u{s.opcode}", x, y)
    negates = t.test("icmp eq", y, f"{name} -1")
    result = t.binary(f"s{s.opcode}", x, t.select(negates, f"{name} 1", y))
    return t.select(negates, t.binary("sub", f"{name} 0", result), result)


@rule("sqrt rsqrt rcp ex2 lg2 sin cos tanh")
def _function(t, s):
    kind, x = _sources(t, s)
    name = {"rsqrt": "sqrt", "ex2": "exp2", "lg2": "log2"}.get(s.opcode, s.opcode)
    x = x if name == "rcp" else t.intrinsic(name, x)
    if s.opcode in ("rsqrt", "rcp"):
        x = t.binary("fdiv", f"{llvm_type(kind)} 1.0", x)
    return _flush(t, s, x)


@rule("neg abs")
def _sign(t, s):
    kind, x = _sources(t, s)
    if kind in _FLOATS:
        return t.intrinsic("fabs", x) if s.opcode == "abs" else t.emit(llvm_type(kind), f"fneg {x}")
    negated = t.binary("sub", f"{llvm_type(kind)} 0", x)
    return t.intrinsic("smax", x, negated) if s.opcode == "abs" else negated


@rule("copysign")
def _copy_sign(t, s):
    _, sign, magnitude = _sources(t, s)
    return t.intrinsic("copysign", magnitude, sign)


@rule("min max")
def _extreme(t, s):
    kind, x, y = _sources(t, s)
    if "NaN" in s.modifiers:
        return t.intrinsic(f"{s.opcode}imum", x, y)
    x = minimum_or_maximum(t, s.opcode, kind, x, y)
    return t.intrinsic("smax", x, f"{llvm_type(kind)} 0") if "relu" in s.modifiers else x


@rule("and or xor")
def _logic(t, s):
    return t.binary(s.opcode, *_sources(t, s)[1:])


@rule("not")
def _not(t, s):
    kind, x = _sources(t, s)
    return t.binary("xor", x, f"{llvm_type(kind)} -1")


def _shifted(t, name, kind, x, amount):
    """Amounts of the width or more shift everything out."""
    bits = bits_of(kind)
    result = t.binary(
        name, x, extend(t, t.intrinsic("umin", amount, f"i32 {bits - 1}"), "u32", bits)
    )
    if name == "ashr":
        return result
    return t.select(t.test("icmp ult", amount, f"i32 {bits}"), result, f"i{bits} 0")


@rule("shl shr")
def _shift(t, s):
    (kind,) = types_of(s)
    name = "shl" if s.opcode == "shl" else "ashr" if kind[0] == "s" else "lshr"
    x, amount = t.read(s.operands[1], kind), s.operands[2]
    if amount.isdigit() and int(amount) < bits_of(kind):
        return t.binary(name, x, t.read(amount, kind))
    return _shifted(t, name, kind, x, t.read(amount, "u32"))


def _pack(t, parts, bits):
    kind, whole = f"b{bits // len(parts)}", f"i{bits} 0"
    for n, part in enumerate(parts):
        moved = t.binary("shl", extend(t, part, kind, bits), f"i{bits} {n * bits_of(kind)}")
        whole = t.binary("or", whole, moved)
    return whole


@rule("shf")
def _funnel_shift(t, s):
    _, low, high, amount = _sources(t, s)
    clamps, both = "clamp" in s.modifiers, _pack(t, [low, high], 64)
    amount = t.intrinsic("umin", amount, "i32 32") if clamps else t.binary("and", amount, "i32 31")
    if "l" in s.modifiers:
        amount = t.binary("sub", "i32 32", amount)
    return t.cast("trunc", t.binary("lshr", both, t.cast("zext", amount, "i64")), "i32")


def _low_bits(t, kind, count):
    ones = f"{llvm_type(kind)} -1"
    return t.binary("xor", _shifted(t, "shl", kind, ones, count), ones)


def _field(t, operands):
    return [t.binary("and", t.read(operand, "u32"), "i32 255") for operand in operands]


@rule("bfe")
def _extract_field(t, s):
    (kind,), (start, length) = types_of(s), _field(t, s.operands[2:])
    x = _shifted(t, "ashr" if kind[0] == "s" else "lshr", kind, t.read(s.operands[1], kind), start)
    return _extend_field(t, kind, x, length)


def _extend_field(t, kind, x, length):
    x = t.binary("and", x, _low_bits(t, kind, length))
    if kind[0] != "s":
        return x
    spare = t.intrinsic("usub.sat", f"i32 {bits_of(kind)}", length)
    return _shifted(t, "ashr", kind, _shifted(t, "shl", kind, x, spare), spare)


@rule("szext")
def _extend_low_bits(t, s):
    kind, x, length = _sources(t, s)
    length = t.binary("and", length, "i32 31") if "wrap" in s.modifiers else length
    return _extend_field(t, kind, x, length)


@rule("bfi")
def _insert_field(t, s):
    (kind,), (start, length) = types_of(s), _field(t, s.operands[3:])
    field, x = (t.read(operand, kind) for operand in s.operands[1:3])
    mask = _shifted(t, "shl", kind, _low_bits(t, kind, length), start)
    changed = t.binary("xor", x, _shifted(t, "shl", kind, field, start))
    return t.binary("xor", x, t.binary("and", changed, mask))


@rule("prmt")
def _permute(t, s):
    if s.modifiers != ["b32"]:
        raise PtxError("the modes of prmt are not simulated")
    _, low, high, selector = _sources(t, s)
    both, picked = _pack(t, [low, high], 64), []
    for n in range(4):
        digit = t.cast("zext", t.binary("lshr", selector, f"i32 {4 * n}"), "i64")
        start = t.binary("shl", t.binary("and", digit, "i64 7"), "i64 3")
        byte = t.cast("trunc", t.binary("lshr", both, start), "i8")
        as_sign = t.test("icmp ne", t.binary("and", digit, "i64 8"), "i64 0")
        picked.append(t.select(as_sign, t.binary("ashr", byte, "i8 7"), byte))
    return _pack(t, picked, 32)


@rule("popc clz brev")
def _count(t, s):
    kind, x = _sources(t, s)
    if s.opcode == "brev":
        return t.intrinsic("bitreverse", x)
    count = t.intrinsic("ctpop", x) if s.opcode == "popc" else t.intrinsic("ctlz", x, "i1 false")
    return extend(t, count, kind, 32)


@rule("setp")
def _compare(t, s):
    if len(s.operands) != 3:
        raise PtxError("setp with a third source is not simulated")
    (kind, x, y), order = _sources(t, s), s.modifiers[0]
    if kind in _FLOATS:
        plain = f"u{order[:2]}" if order.endswith("u") else f"o{order}"
        return t.test(f"fcmp { {'num': 'ord', 'nan': 'uno'}.get(order, plain) }", x, y)
    sign = "" if order in ("eq", "ne") else kind[0]
    return t.test(f"icmp {sign}{_UNSIGNED_ORDER.get(order, order)}", x, y)


@rule("selp")
def _select(t, s):
    (kind,), (x, y, test) = types_of(s), s.operands[1:]
    return t.select(t.read(test, "pred"), t.read(x, kind), t.read(y, kind))


@rule("mov")
def _move(t, s):
    (kind,), (targets, sources) = types_of(s), map(split, s.operands)
    bits = bits_of(kind)
    if len(sources) > 1:
        return _pack(t, [t.read(part, f"b{bits // len(sources)}") for part in sources], bits)
    whole, width = t.read(sources[0], kind), bits // len(targets)
    if len(targets) == 1:
        return whole
    for n, target in enumerate(targets):
        t.write(target, extend(t, t.binary("lshr", whole, f"i{bits} {n * width}"), kind, width))
    return None


@rule("cvt")
def _convert(t, s):
    to, kind = types_of(s)
    x = _flush(t, s, t.read(s.operands[1], kind))
    if kind == "bf16":
        kind, x = "f32", t.cast("bitcast", _pack(t, ["i16 0", x], 32), "float")
    if to == "bf16" and kind == "f32":
        return _round_to_bf16(t, x)
    if to == "bf16" or ("sat" in s.modifiers and not {to, kind} & _FLOATS.keys()):
        raise PtxError("this conversion is not simulated")
    for mode in _TO_INTEGRAL.keys() & s.modifiers:
        x = t.intrinsic(_TO_INTEGRAL[mode], x)
    sign, name = "s" if "s" in (to[0], kind[0]) else "u", llvm_type(to)
    if to in _FLOATS:
        if kind not in _FLOATS:
            x = t.cast(f"{sign}itofp", x, name)
        elif kind != to:
            x = t.cast("fpext" if bits_of(to) > bits_of(kind) else "fptrunc", x, name)
        return _finish_float(t, s, x)
    if kind not in _FLOATS:
        return extend(t, extend(t, x, kind, bits_of(to)), to, 64)
    integer = t.call(name, f"llvm.fpto{sign}i.sat.{name}.{kind}", x)
    if kind == "f64" or bits_of(to) == 64:  # Only then is NaN not 0.
        integer = t.select(t.test("fcmp uno", x, x), f"{name} {-(2 ** (bits_of(to) - 1))}", integer)
    return extend(t, integer, to, 64)


def _round_to_bf16(t, x):
    bits = t.cast("bitcast", x, "i32")
    odd = t.binary("and", t.binary("lshr", bits, "i32 16"), "i32 1")
    rounded = t.binary("lshr", t.binary("add", t.binary("add", bits, odd), "i32 32767"), "i32 16")
    return t.select(t.test("fcmp uno", x, x), "i16 32767", t.cast("trunc", rounded, "i16"))
