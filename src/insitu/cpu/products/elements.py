"""How a product reads its b, which may be stored in a narrower type than that of the sums."""

from __future__ import annotations

from dataclasses import dataclass

from insitu.codegen.elementwise import convert
from insitu.codegen.values import Value
from insitu.cpu.lanes import load_first, with_zeros
from insitu.hlo import DType
from insitu.hlo.shape import DTYPES, S32

S16 = DTYPES["s16"]


@dataclass(frozen=True)
class Reader:
    """With a `partner`, a lane holds two `s16`: an element, and the one that is so much further."""

    dtype: DType
    stored: DType
    partner: int = 0

    @staticmethod
    def plain(dtype: DType) -> Reader:
        return Reader(dtype, dtype)

    @property
    def unit(self) -> DType:
        """A type as wide as a stride of 1. Partners that are neighbours count as one element."""
        return DTYPES[f"s{16 * self.stored.bytes}"] if self.partner == 1 else self.stored

    @property
    def converts(self) -> bool:
        return self.stored is not self.dtype

    def load(self, pointer: Value, count: int) -> Value:
        f = pointer.f
        if self.partner == 1:
            return convert(f.load(pointer, self.stored, 2 * count), S16).regrouped(S32, count)
        first = convert(f.load(pointer, self.stored, count), self.dtype)
        if not self.partner:
            return first
        second = f.load(pointer.offset(self.partner, self.stored), self.stored, count)
        return first & 0xFFFF | convert(second, S32) << 16

    def load_first(self, pointer: Value, count: int, lanes: int) -> Value:
        if self.converts:
            return with_zeros(self.load(pointer, count), lanes)
        return load_first(pointer, self.dtype, count, lanes)


def paired_product(x: Value, y: Value) -> Value:
    """Each lane's two products of `s16`, summed. LLVM makes it one instruction on x86."""
    lanes = max(x.lanes, y.lanes)
    xs, ys = (z.spread(lanes).regrouped(S16, 2 * lanes).resize(S32) for z in (x, y))
    first, second = ((xs * ys).shuffle(range(n, 2 * lanes, 2)) for n in (0, 1))
    return first + second
