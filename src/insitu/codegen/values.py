"""SSA values, with operators that emit instructions.

A value with one lane stands for every lane: it is spread only when it meets a vector. Python
numbers become constants of the other operand's type.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from insitu.hlo.shape import DTYPES, F32, F64, PRED, S8, S32, S64, DType

if TYPE_CHECKING:
    from insitu.codegen.function import Function, Scope

POINTER = DType("pointer", "pointer", 64, np.dtype(np.uintp))
BFLOAT = DType("bfloat", "float", 16, DTYPES["bf16"].numpy)  # for intrinsics that want no bits
RARELY_TRUE = ', !prof !{!"branch_weights", i32 1, i32 2000}'
_NAMED_TYPES = {PRED: "i1", F32: "float", F64: "double", POINTER: "ptr", BFLOAT: "bfloat"}
_PREDICATES = {"EQ": "eq", "NE": "ne", "LT": "lt", "LE": "le", "GT": "gt", "GE": "ge"}


def power_above(count: int) -> int:
    """The least power of two that is at least `count`."""
    return 1 << (count - 1).bit_length()


def power_below(count: int) -> int:
    """The greatest power of two that is at most `count`."""
    return 1 << count.bit_length() - 1


def is_native_float(dtype: DType) -> bool:
    """Other floating-point types are held as their bits."""
    return dtype is F32 or dtype is F64


@lru_cache(maxsize=1024)
def llvm_type(dtype: DType, lanes: int = 1) -> str:
    name = _NAMED_TYPES.get(dtype) or f"i{8 * dtype.bytes}"
    return name if lanes == 1 else f"<{lanes} x {name}>"


def intrinsic_suffix(dtype: DType, lanes: int = 1) -> str:
    name = dtype.name if is_native_float(dtype) else llvm_type(dtype)
    return name if lanes == 1 else f"v{lanes}{name}"


def integer_like(dtype: DType, signed: bool = True) -> DType:
    return DTYPES[f"{'s' if signed else 'u'}{8 * dtype.bytes}"]


def python_number(value: Any) -> Any:
    """Of a NumPy scalar, or of an array of one element. A NaN stays NumPy's, to keep its bits."""
    if not isinstance(value, np.ndarray | np.generic):
        return value
    number = value.item()
    return number if number == number else value.flat[0]


def constant_text(dtype: DType, value: Any) -> str:
    if dtype is S64 and type(value) is int and abs(value) < 2**63:  # Most are indices.
        return str(value)
    if is_native_float(dtype):
        with np.errstate(over="ignore", invalid="ignore"):
            exact = dtype.numpy.type(value)
        if dtype is F32 and exact != exact:  # LLVM wants a double, and converting makes it quiet.
            bits = int(exact.view(np.uint32))
            return f"{bits >> 31 << 63 | 0x7FF << 52 | (bits & 0x7FFFFF) << 29:#x}"
        return f"0x{struct.pack('>d', exact).hex()}"
    if dtype is PRED:
        return "true" if value else "false"
    if dtype is POINTER:
        return f"inttoptr (i64 {value} to ptr)" if value else "null"
    if dtype.kind in ("float", "complex"):
        value = int.from_bytes(np.array(value).astype(dtype.numpy).tobytes(), "little")
    half = 1 << 8 * dtype.bytes - 1
    return str((int(value) + half) % (2 * half) - half)


class Value:
    __slots__ = ("constant", "dtype", "f", "lanes", "ready", "ref", "scope", "type")

    def __init__(
        self, f: Function, ref: str, dtype: DType, lanes: int, scope: Scope, constant: Any = None
    ) -> None:
        self.f, self.ref, self.dtype, self.lanes, self.scope = f, ref, dtype, lanes, scope
        self.constant = constant  # the number in every lane, if that is known
        self.type = llvm_type(dtype, lanes)
        self.ready = 0  # the length of the chain of instructions in its scope that it waits for

    def __repr__(self) -> str:
        return f"{self.type} {self.ref}"

    def like(self, other: Operand) -> Value:
        return other if isinstance(other, Value) else self.f.constant(self.dtype, other)

    def spread(self, lanes: int) -> Value:
        if lanes == self.lanes:
            return self
        assert self.lanes == 1, f"{self} cannot have {lanes} lanes"
        if self.constant is not None:
            return Value(self.f, f"splat ({self})", self.dtype, lanes, self.scope, self.constant)
        text = f"insertelement {llvm_type(self.dtype, lanes)} poison, {self}, i32 0"
        return self.f.pure(text, self.dtype, lanes, self).shuffle([0] * lanes)

    def lane(self, n: int) -> Value:
        if self.lanes == 1:
            return self
        return self.f.pure(f"extractelement {self}, i32 {n}", self.dtype, 1, self)

    def with_lane(self, n: int, x: Value) -> Value:
        return self.f.pure(f"insertelement {self}, {x}, i32 {n}", self.dtype, self.lanes, self, x)

    def shuffle(self, picks: Sequence[int], other: Value | None = None) -> Value:
        """The lanes at `picks`. Those of `other` are numbered after these."""
        if self.lanes == 1 and other is None:
            return self.spread(len(picks))
        if list(picks) == list(range(self.lanes)):
            return self
        if len(picks) == 1:
            return (
                other.lane(picks[0] - self.lanes)
                if other and picks[0] >= self.lanes
                else self.lane(picks[0])
            )
        if self.dtype is PRED and any(picks) and self.f.target.has("avx512bw"):
            # LLVM would move the bits of the mask registers one at a time.
            return self.cast("sext", S8).shuffle(picks, other and other.cast("sext", S8)) < 0
        mask = ", ".join([f"i32 {n}" for n in picks])
        text = (
            f"shufflevector {self}, {other or self.type + ' poison'}, <{len(picks)} x i32> <{mask}>"
        )
        return self.f.pure(text, self.dtype, len(picks), self, other or self)

    def padded(self) -> Value:
        """With the last lane repeated, up to a power of two."""
        return self.shuffle([min(n, self.lanes - 1) for n in range(power_above(self.lanes))])

    def with_spare_lanes(self) -> Value:
        """Likewise, but free of cost, because nothing may read the lanes that it adds."""
        return self.shuffle([min(n, self.lanes) for n in range(power_above(self.lanes))])

    def first_lanes(self, count: int) -> Value:
        return self.shuffle(range(count))

    def binary(self, name: str, other: Operand, dtype: DType | None = None) -> Value:
        x, y = self, self.like(other)
        if x.lanes != y.lanes:
            x, y = same_lanes(x, y)
        return self.f.pure(f"{name} {x}, {y.ref}", dtype or x.dtype, x.lanes, x, y)

    def _arithmetic(self, name: str, other: Operand) -> Value:
        if self.dtype.is_float:
            return self.binary(f"f{name} contract" if self.f.contracts else f"f{name}", other)
        return self.binary(name, other)

    def _by_sign(self, name: str) -> str:
        return ("s" if self.dtype.kind == "signed" else "u") + name

    def __add__(self, other: Operand) -> Value:
        return self._arithmetic("add", other)

    def __sub__(self, other: Operand) -> Value:
        return self._arithmetic("sub", other)

    def __mul__(self, other: Operand) -> Value:
        return self._arithmetic("mul", other)

    def __truediv__(self, other: Operand) -> Value:
        """For integers this rounds towards zero, and the divisor must not make it trap."""
        return self.binary("fdiv" if self.dtype.is_float else self._by_sign("div"), other)

    def __mod__(self, other: Operand) -> Value:
        return self.binary(self._by_sign("rem"), other)

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Value:
        return self.like(other) / self

    def __neg__(self) -> Value:
        if self.dtype.is_float:
            return self.f.pure(f"fneg {self}", self.dtype, self.lanes, self)
        return 0 - self

    def __and__(self, other: Operand) -> Value:
        return self.binary("and", other)

    def __or__(self, other: Operand) -> Value:
        return self.binary("or", other)

    def __xor__(self, other: Operand) -> Value:
        return self.binary("xor", other)

    def __invert__(self) -> Value:
        return self ^ -1

    def __lshift__(self, other: Operand) -> Value:
        return self.binary("shl", other)

    def __rshift__(self, other: Operand) -> Value:
        return self.binary("ashr" if self.dtype.kind == "signed" else "lshr", other)

    def compare(self, direction: str, other: Operand) -> Value:
        name = _PREDICATES[direction]
        if self.dtype.is_float:
            return self.binary("fcmp une" if name == "ne" else f"fcmp o{name}", other, PRED)
        return self.binary(
            f"icmp {name if name in ('eq', 'ne') else self._by_sign(name)}", other, PRED
        )

    def equals(self, other: Operand) -> Value:
        return self.compare("EQ", other)

    def differs(self, other: Operand) -> Value:
        return self.compare("NE", other)

    def __lt__(self, other: Operand) -> Value:
        return self.compare("LT", other)

    def __le__(self, other: Operand) -> Value:
        return self.compare("LE", other)

    def __gt__(self, other: Operand) -> Value:
        return self.compare("GT", other)

    def __ge__(self, other: Operand) -> Value:
        return self.compare("GE", other)

    def select(self, if_true: Operand, if_false: Operand, rare: bool = False) -> Value:
        """If a scalar is rarely true, a CPU branches, and the result does not wait for the test."""
        typed = if_true if isinstance(if_true, Value) else if_false
        assert isinstance(typed, Value)
        if self.constant is not None:
            return typed.like(if_true if self.constant else if_false)
        test, x, y = self, *same_lanes(typed.like(if_true), typed.like(if_false))
        # A mask made outside the loop is free. A branch is quicker than making one.
        if self.lanes > 1 or self.scope is not self.f.scopes[-1]:
            test, x, y = same_lanes(test, x, y)
        weights = RARELY_TRUE if rare and test.lanes == 1 else ""
        chosen = self.f.pure(f"select {test}, {x}, {y}{weights}", x.dtype, x.lanes, test, x, y)
        is_half = x.lanes * x.dtype.bytes == 32 and 1 < test.lanes <= 8
        if is_half and self.f.target.has("avx512f"):
            # Without AVX512-VL, LLVM 22.1 aborts where it can join two of these for a shuffle.
            hidden = f'call {x.type} asm "", "=v,0"({chosen}) memory(none)'
            return self.f.pure(hidden, x.dtype, x.lanes, chosen)
        return chosen

    def minimum(self, other: Operand) -> Value:
        """Of integers."""
        return self.intrinsic(self._by_sign("min"), other)

    def maximum(self, other: Operand) -> Value:
        """Of integers."""
        return self.intrinsic(self._by_sign("max"), other)

    def intrinsic(self, name: str, *others: Operand) -> Value:
        """Call an LLVM intrinsic whose operands and result all have this type."""
        operands = same_lanes(self, *map(self.like, others))
        name = f"llvm.{name}.{intrinsic_suffix(self.dtype, operands[0].lanes)}"
        return self.f.call_pure(name, self.dtype, operands[0].lanes, *operands)

    def any_lane(self) -> Value:
        if self.lanes == 1:
            return self
        return self.f.call_pure(f"llvm.vector.reduce.or.v{self.lanes}i1", PRED, 1, self)

    def cast(self, name: str, dtype: DType) -> Value:
        text = f"{name} {self} to {llvm_type(dtype, self.lanes)}"
        return self.f.pure(text, dtype, self.lanes, self)

    def bitcast(self, dtype: DType) -> Value:
        """The same bits as another type of the same width."""
        if llvm_type(dtype, self.lanes) != self.type:
            return self.cast("bitcast", dtype)
        if dtype is self.dtype:
            return self
        return Value(self.f, self.ref, dtype, self.lanes, self.scope)

    def regrouped(self, dtype: DType, lanes: int) -> Value:
        """The same bits as another number of lanes."""
        return self.f.pure(f"bitcast {self} to {llvm_type(dtype, lanes)}", dtype, lanes, self)

    def resize(self, dtype: DType) -> Value:
        """An integer or a predicate as another integer type, wrapping around."""
        if self.constant is not None and self.lanes == 1:
            low, high = dtype.limits
            return self.f.constant(dtype, (int(self.constant) - low) % (high - low + 1) + low)
        if self.dtype is PRED or dtype.bytes > self.dtype.bytes:
            return self.cast("sext" if self.dtype.kind == "signed" else "zext", dtype)
        return self.cast("trunc", dtype) if dtype.bytes < self.dtype.bytes else self.bitcast(dtype)

    def offset(self, count: Operand, dtype: DType | None = None) -> Value:
        """This pointer, moved on by `count` elements, or bytes if no type is given."""
        if (count.constant if isinstance(count, Value) else count) == 0:
            return self
        if not isinstance(count, Value):
            count = self.f.index(int(count))
        unit = f"i{8 * dtype.bytes}" if dtype else "i8"
        return self.f.pure(
            f"getelementptr {unit}, {self}, {count}", POINTER, count.lanes, self, count
        )

    def prefetch(self, cache: int = 1) -> None:
        """Bring what this pointer points to into that level of the cache. Any address is safe."""
        self.f.call("llvm.prefetch.p0", self, *(self.f.constant(S32, n) for n in (0, 4 - cache, 1)))


Operand = Value | int | float


def same_lanes(*values: Value) -> list[Value]:
    lanes = max([value.lanes for value in values])
    return [value.spread(lanes) for value in values]


def join_lanes(scalars: Sequence[Value]) -> Value:
    """A vector of these scalars."""
    first = scalars[0]
    if len(scalars) > 1 and all(x.constant is not None for x in scalars):
        if any(x.ref != first.ref for x in scalars):
            text = f"<{', '.join(map(repr, scalars))}>"
            return Value(first.f, text, first.dtype, len(scalars), first.scope)
    vector = first.spread(len(scalars))
    for n, scalar in enumerate(scalars):
        if scalar.ref != first.ref:
            vector = vector.with_lane(n, scalar)
    return vector
