"""What the sorting kernels share: a row of several arrays, and loops that may not run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from insitu.codegen.function import Function, Values
from insitu.codegen.values import Operand, Value
from insitu.cpu.support import LINE
from insitu.hlo import DType
from insitu.hlo.shape import PRED, S64, U64


@dataclass(frozen=True)
class Row:
    """Arrays of one length, whose elements move together."""

    pointers: Values
    dtypes: Sequence[DType]

    def moved(self, by: Operand) -> Row:
        pairs = zip(self.pointers, self.dtypes, strict=True)
        return Row([pointer.offset(by, dtype) for pointer, dtype in pairs], self.dtypes)

    def at(self, pointers: Values) -> Row:
        return Row(pointers, self.dtypes)

    def load(self, at: Operand, lanes: int = 1) -> list[Value]:
        pairs = zip(self.moved(at).pointers, self.dtypes, strict=True)
        return [pointer.f.load(pointer, dtype, lanes) for pointer, dtype in pairs]

    def store(self, at: Operand, elements: Values) -> None:
        for pointer, element in zip(self.moved(at).pointers, elements, strict=True):
            pointer.f.store(pointer, element)

    def copy(self, source: Row, count: Value) -> None:
        """The rows may overlap."""
        for target, start, dtype in zip(self.pointers, source.pointers, self.dtypes, strict=True):
            size, volatile = count * dtype.bytes, count.f.constant(PRED, False)
            count.f.call("llvm.memmove.p0.p0.i64", target, start, size, volatile)


def choose(test: Value, xs: Values, ys: Values) -> list[Value]:
    return [test.select(x, y) for x, y in zip(xs, ys, strict=True)]


def lane_bits(mask: Value) -> Value:
    """A bit for each lane that is true."""
    bits = mask.shuffle([min(n, mask.lanes - 1) for n in range(64)])
    return bits.regrouped(U64, 1) & (1 << mask.lanes) - 1


def lowest_bit(bits: Value) -> Value:
    f = bits.f
    return f.call_pure("llvm.cttz.i64", U64, 1, bits, f.constant(PRED, True)).bitcast(S64)


def on_stack(f: Function, dtypes: Sequence[DType], length: int) -> Row:
    return Row([f.allocate(length * dtype.bytes) for dtype in dtypes], dtypes)


def row_bytes(dtypes: Sequence[DType], length: int) -> int:
    return sum(-(-length * dtype.bytes // LINE) * LINE for dtype in dtypes)


def row_in(memory: Value, dtypes: Sequence[DType], length: int) -> Row:
    return Row([memory.offset(row_bytes(dtypes[:n], length)) for n in range(len(dtypes))], dtypes)


def fold_range(
    f: Function,
    start: Operand,
    stop: Operand,
    state: Values,
    step: Callable[[Value, Values], Values],
) -> list[Value]:
    """A counted loop whose range may be empty."""
    initial = [f.index(start), *state]
    final = f.while_loop(initial, lambda s: s[0] < stop, lambda s: [s[0] + 1, *step(s[0], s[1:])])
    return final[1:]


def in_vectors(f: Function, length: int, lanes: int, body: Callable[[Value, int], None]) -> None:
    """Call `body` with the start and the lanes of each vector of a row."""
    if length >= lanes:
        with f.loop(0, length // lanes) as loop:
            body(loop.index * lanes, lanes)
    if length % lanes:
        body(f.index(length - length % lanes), length % lanes)
