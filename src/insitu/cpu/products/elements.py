"""How a product reads and multiplies elements that are stored narrower than its sums."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce
from operator import or_

from insitu.codegen.elementwise import convert
from insitu.codegen.formats import BF16
from insitu.codegen.target import Target
from insitu.codegen.values import BFLOAT, Value, integer_like
from insitu.cpu.lanes import concatenated, load_first, resized, with_zeros
from insitu.hlo import DType
from insitu.hlo.shape import DTYPES, S8, S16, S32, U8, U32

# For each type of a of which a lane can hold several terms, the types of b that can meet it.
PARTNERS = {S16: (S8, U8, S16), BF16: (BF16,), U8: (S8,), S8: (U8,)}


def grouped_types(target: Target) -> list[DType]:
    """Those of `PARTNERS` that the target has a quick instruction for."""
    is_wide = target.vector_bytes == 64
    # Intel's cores have the instruction for bf16 too, but it is slower there than two for f32.
    has_bf16 = is_wide and target.has("avx512bf16") and target.cpu.startswith("znver")
    has_bytes = target.has("avx512vnni" if is_wide else "avxvnni")
    return [S16] * target.is_x86 + [BF16] * has_bf16 + [U8, S8] * has_bytes


@dataclass(frozen=True)
class Reader:
    """Of b. A lane holds as many terms as there is room for in a's type, each `apart` further."""

    dtype: DType
    stored: DType
    a_type: DType
    apart: int = 0

    @staticmethod
    def plain(dtype: DType) -> Reader:
        return Reader(dtype, dtype, dtype)

    @property
    def terms(self) -> int:
        return self.dtype.bytes // self.a_type.bytes

    @property
    def unit(self) -> DType:
        """A type as wide as a stride of 1. Terms that are neighbours count as one element."""
        return DTYPES[f"s{self.terms * self.stored.bits}"] if self.apart == 1 else self.stored

    @property
    def converts(self) -> bool:
        return self.unit.bytes != self.dtype.bytes

    def load(self, pointer: Value, count: int) -> Value:
        f, term = pointer.f, S16 if self.a_type is S16 else self.stored
        if not self.converts:
            return f.load(pointer, self.dtype, count)
        if not self.apart:
            return convert(f.load(pointer, self.stored, count), self.dtype)
        if self.apart == 1:
            terms = f.load(pointer, self.stored, self.terms * count)
            return convert(terms, term).regrouped(self.dtype, count)

        def in_its_place(n: int) -> Value:
            x = f.load(pointer.offset(n * self.apart, self.stored), self.stored, count)
            return convert(x, term).bitcast(integer_like(term, False)).resize(U32) << n * term.bits

        return reduce(or_, map(in_its_place, range(self.terms))).bitcast(self.dtype)

    def load_first(self, pointer: Value, count: int, lanes: int) -> Value:
        if self.converts:
            return with_zeros(self.load(pointer, count), lanes)
        return load_first(pointer, self.dtype, count, lanes)


def multiply_add(a_type: DType, x: Value, y: Value, total: Value) -> Value:
    """`total` plus the products of the terms in each lane of a's `x` and b's `y`."""
    if a_type is total.dtype:  # One instruction is quicker to compile than two that LLVM must join.
        return x.intrinsic("fmuladd", y, total) if a_type.is_float else total + x * y
    if a_type is S16:  # LLVM makes this one instruction.
        lanes = total.lanes
        xs, ys = (z.spread(lanes).regrouped(S16, 2 * lanes).resize(S32) for z in (x, y))
        first, second = ((xs * ys).shuffle(range(n, 2 * lanes, 2)) for n in (0, 1))
        return total + (first + second)
    f, dtype = total.f, total.dtype
    lanes = f.target.lanes(dtype)
    name, term = ("avx512bf16.dpbf16ps", BFLOAT) if a_type is BF16 else ("avx512.vpdpbusd", S8)
    factors = (y, x) if a_type is S8 else (x, y)  # The unsigned bytes come first.

    def vector(first: int) -> Value:
        picks = [(first + n) % total.lanes for n in range(lanes)]
        terms = (z.shuffle(picks).regrouped(term, lanes * 4 // term.bytes) for z in factors)
        callee = f"llvm.x86.{name}.{32 * lanes}"
        return f.call_pure(callee, dtype, lanes, total.shuffle(picks), *terms)

    return resized(concatenated([*map(vector, range(0, total.lanes, lanes))]), total.lanes)
