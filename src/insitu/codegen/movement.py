"""The elements of operations that move elements or count them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

from insitu.analysis.reads import reads_of
from insitu.codegen.elementwise import convert
from insitu.codegen.index import Affine, Index
from insitu.codegen.places import Access, Operands
from insitu.codegen.values import Value, integer_like
from insitu.hlo import Instruction, Kind, kind_of
from insitu.hlo.shape import S32, S64


def moved(e: Operands, inst: Instruction, index: Index) -> Value:
    """The element that the index rule says. That is the first read whose test holds."""
    reads = [x for x in reads_of(inst) or () if not x.operand or kind_of(inst) is Kind.MOVEMENT]
    accesses = [Access(e, inst, read, index) for read in reads if read.when.number != 0]
    if not accesses[0].form.tests:
        return accesses[0].element()
    if accesses[-1].form.tests:
        return _from_pieces(e, accesses)
    inner, rest = accesses
    if (inside := inner.test()).constant is False:
        return rest.element()
    return inside.select(inner.element(), rest.element())


def _from_pieces(e: Operands, pieces: Sequence[Access]) -> Value:
    """Each is read in its own range of one axis, and they follow one another."""
    (position, size), *others = (piece.ranges()[0] for piece in pieces)
    ends = [0, *accumulate([size, *(limit for _, limit in others)])]
    low, high = position.bounds
    reached = [n for n in range(len(pieces)) if ends[n] <= high and low < ends[n + 1]] or [0]
    places = {n: pieces[n].place() for n in reached}
    if position.step > 0 and not position.is_scattered and _never_straddles(position, ends):
        position = position.at_lane(0)

    def choose(numbers: Sequence[int]) -> list[Value]:
        if len(numbers) == 1:
            return [e.at(pieces[numbers[0]].array, places[numbers[0]])]
        half = len(numbers) // 2
        before, after = partial(choose, numbers[:half]), partial(choose, numbers[half:])
        is_before = position.within(e.f, ends[numbers[half]])
        if is_before.lanes == 1:
            return e.f.switch(is_before, [before, after])
        return [is_before.select(before()[0], after()[0])]

    return choose(reached)[0]


def _never_straddles(position: Affine, ends: Sequence[int]) -> bool:
    width = position.step * position.lanes
    return not any(
        n % width for n in (position.constant, *ends[:-1], *(c for _, c in position.terms))
    )


def recast(e: Operands, inst: Instruction, index: Index) -> Value:
    """Between widths. The narrow pieces of a wide element run from its low bits to its high."""
    (x,), dtype = inst.operands, inst.shape.dtype
    given, wanted = integer_like(x.shape.dtype, False), integer_like(dtype, False)
    if dtype.bits < x.shape.dtype.bits:
        whole, piece = index.linear.divide(e.f, index.dims[-1])
        bits = e.at(x, Index(x.shape.dims, whole)).bitcast(given)
        bits = (bits >> (piece * dtype.bits).value(e.f, given)).resize(wanted)
        return (bits & (1 << dtype.bits) - 1).bitcast(dtype)
    count, width = x.shape.dims[-1], x.shape.dtype.bits
    result = e.f.constant(wanted, 0)
    for n in range(count):
        bits = e.at(x, Index(x.shape.dims, index.linear * count + n)).bitcast(given)
        result |= (bits & (1 << width) - 1).resize(wanted) << n * width
    return result.bitcast(dtype)


def counted(e: Operands, inst: Instruction, index: Index) -> Value:
    axis = inst.attrs["iota_dimension"]
    counter = S32 if inst.shape.dims[axis] < 2**31 else S64
    return convert(index.span(e.f, axis, axis + 1).value(e.f, counter), inst.shape.dtype)
