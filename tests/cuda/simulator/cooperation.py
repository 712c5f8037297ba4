"""The meaning of the PTX instructions that touch memory or wait for other threads."""

from simulator.arithmetic import (
    bits_of,
    extend,
    flushed,
    llvm_type,
    minimum_or_maximum,
    rule,
    types_of,
)
from simulator.layout import Access, Fault, Launch, State
from simulator.ptx import PtxError, split

_SPACES = ("global", "shared", "local", "param", "const")
_SYNCHRONISING = {"volatile", "relaxed", "acquire", "release"}


def _space_of(s):
    words = (word.partition("::")[0] for word in s.modifiers)
    return next((word for word in words if word in _SPACES), "generic")


def _elements(t, s, address, registers):
    """For each register of a load or a store: it, its address and the alignment that needs."""
    size, registers = bits_of(types_of(s)[0]) // 8, split(registers)
    start = t.address(address, _space_of(s))
    for n, register in enumerate(registers):
        at = t.binary("add", start, f"i64 {n * size}") if n else start
        yield register, at, size if n else size * len(registers)


@rule("ld ldu")
def _load(t, s):
    kind = types_of(s)[0].replace("f", "b")
    access = Access.ATOMIC if _SYNCHRONISING & {*s.modifiers} else Access.READ
    for register, at, align in _elements(t, s, s.operands[1], s.operands[0]):
        pointer = t.check(at, _space_of(s), access, bits_of(kind) // 8, align)
        t.write(register, extend(t, t.load(llvm_type(kind), pointer), kind, 64))


@rule("st")
def _store(t, s):
    kind = f"b{bits_of(types_of(s)[0])}"
    access = Access.ATOMIC if _SYNCHRONISING & {*s.modifiers} else Access.WRITE
    for register, at, align in _elements(t, s, *s.operands[:2]):
        value = t.read(register, kind)
        bits = extend(t, value, kind, 64)
        t.store(value, t.check(at, _space_of(s), access, bits_of(kind) // 8, align, bits))


@rule("atom red")
def _atomic(t, s):
    (kind,), space = types_of(s), _space_of(s)
    address, *sources = s.operands[s.opcode == "atom" :]
    size = bits_of(kind) // 8
    pointer = t.check(t.address(address, space), space, Access.ATOMIC, size, size)
    old = t.load(llvm_type(kind), pointer)
    t.store(_updated(t, s, kind, old, *(t.read(source, kind) for source in sources)), pointer)
    return old if s.opcode == "atom" else None


def _updated(t, s, kind, old, x, y=None):
    for name in s.modifiers:
        if name == "add" and kind == "f32" and _space_of(s) != "shared":
            return flushed(t, t.binary("fadd", flushed(t, old), flushed(t, x)))
        if name in ("add", "and", "or", "xor") and kind != "bf16":
            return t.binary(f"f{name}" if kind[0] == "f" else name, old, x)
        if name in ("min", "max"):
            return minimum_or_maximum(t, name, kind, old, x)
        if name in ("exch", "cas"):
            return t.select(t.test("icmp eq", old, x), y, old) if y else x
        if name == "inc":
            return t.select(t.test("icmp uge", old, x), "i32 0", t.binary("add", old, "i32 1"))
    raise PtxError("this atomic operation is not simulated")


@rule("cvta")
def _convert_address(t, s):
    address = t.read(s.operands[1], "u64")
    return t.binary("sub" if "to" in s.modifiers else "add", address, t.window(_space_of(s)))


@rule("fence membar")
def _fence(t, s):
    """Blocks can hand data on with a fence and an atomic, which the race check cannot follow."""
    if "cta" not in s.modifiers:
        t.store("i64 1", t.in_launch("fenced"))


@rule("trap")
def _trap(t, s):
    t.fail(Fault.TRAP)


@rule("bar barrier")
def _barrier(t, s):
    if "warp" in s.modifiers:
        _exchange(t, "i32 0", s.operands[0])
        return t.store(t.load("i64", t.in_launch("exchange_time")), t.in_launch("warp_time"))
    reduces = "red" in s.modifiers
    if "arrive" in s.modifiers or len(s.operands) != (3 if reduces else 1):
        raise PtxError("barriers for part of a block are not simulated")
    t.write("%offered", extend(t, t.read(s.operands[2] if reduces else "0", "pred"), "pred", 64))
    t.wait(State.AT_BARRIER)
    if not reduces:
        return None
    votes, arrived = (t.load("i32", t.in_launch(name)) for name in ("votes", "arrived"))
    if "popc" in s.modifiers:
        return votes
    return t.test("icmp uge", votes, arrived if "and" in s.modifiers else "i32 1")


def _exchange(t, value, mask):
    t.write("%offered", t.cast("zext", value, "i64"))
    t.write("%mask", t.cast("zext", t.read(mask, "b32"), "i64"))
    t.wait(State.AT_EXCHANGE)


@rule("shfl")
def _shuffle(t, s):
    targets, value, delta, clamp, mask = s.operands
    _exchange(t, t.read(value, "b32"), mask)
    lane, clamp, mode = t.read("%laneid", "b32"), t.read(clamp, "b32"), s.modifiers[1]
    delta = t.binary("and", t.read(delta, "b32"), "i32 31")
    segment = t.binary("and", t.binary("lshr", clamp, "i32 8"), "i32 31")
    within, first = t.binary("xor", segment, "i32 31"), t.binary("and", lane, segment)
    limit = t.binary("or", first, t.binary("and", clamp, within))
    if mode == "idx":
        source = t.binary("or", first, t.binary("and", delta, within))
    else:
        source = t.binary({"up": "sub", "down": "add", "bfly": "xor"}[mode], lane, delta)
    valid = t.test("icmp sge" if mode == "up" else "icmp sle", source, limit)
    slot = f"i64, {t.offset('%launch', Launch.exchanged.offset)}, {t.select(valid, source, lane)}"
    received = t.load("i32", t.emit("ptr", f"getelementptr {slot}"))
    for target, result in zip(targets.split("|"), (received, valid), strict=False):
        t.write(target, result)


@rule("vote")
def _vote(t, s):
    _exchange(t, t.read(s.operands[1], "pred"), s.operands[2])
    ballot, group = (t.load("i32", t.in_launch(name)) for name in ("ballot", "group"))
    every, none = t.test("icmp eq", ballot, group), t.test("icmp eq", ballot, "i32 0")
    some, same = t.binary("xor", none, "i1 true"), t.binary("or", every, none)
    return {"ballot": ballot, "all": every, "any": some, "uni": same}[s.modifiers[1]]
