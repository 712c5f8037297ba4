"""Where each element comes from, for operations that move elements or count them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Protocol

from insitu.codegen.elementwise import convert
from insitu.codegen.function import Function
from insitu.codegen.index import Affine, Index
from insitu.codegen.values import Value, integer_like
from insitu.hlo import Instruction
from insitu.hlo.attributes import Range
from insitu.hlo.indexing import Windows, windows_of
from insitu.hlo.shape import PRED, S32, S64


class Operands(Protocol):
    """Gives the elements that a rule reads."""

    f: Function

    def at(self, inst: Instruction, index: Index) -> Value: ...

    def scalar(self, inst: Instruction) -> Value: ...


def clamped(start: Value, greatest: int) -> Affine:
    if start.constant is not None:
        return Affine(max(0, min(int(start.constant), greatest)))
    unsigned, last = integer_like(start.dtype, signed=False), min(greatest, start.dtype.limits[1])
    if start.dtype.kind != "signed":
        start = start.minimum(last) if last < start.dtype.limits[1] else start
    elif start.lanes > 1:
        start = start.maximum(0).minimum(last)
    else:
        nearest = ~(start >> 8 * start.dtype.bytes - 1) & last
        start = (start.bitcast(unsigned) > last).select(nearest, start, rare=True)
    return Affine.of(start.bitcast(unsigned).resize(S64), greatest)


def window_index(
    e: Operands, inst: Instruction, starts: Sequence[Instruction], index: Index
) -> Index:
    """The place in operand 0 of an element of a dynamic slice or update."""
    whole, axes = inst.operands[0].shape.dims, []
    last = max((axis for axis, size in enumerate(index.dims) if size != whole[axis]), default=0)
    for axis, start in enumerate(starts[: last + 1]):
        greatest = whole[axis] - index.dims[axis]
        if axis in inst.attrs.get("in_bounds_dims", ()):
            axes.append(Affine.of(e.scalar(start).resize(S64), greatest))
        else:
            axes.append(clamped(e.scalar(start), greatest) if greatest else Affine())
    axes += [Affine()] * (len(whole) - len(axes))
    if index.has_axes:
        return Index.at(whole, (a + b for a, b in zip(axes, index.axes(e.f), strict=True)))
    # From `last` on the window is contiguous, so those axes need not be told apart.
    outer = [axes[axis] + index.span(e.f, axis, axis + 1) for axis in range(last)] + axes[last:]
    return Index(whole, Index.at(whole, outer).linear + index.span(e.f, last, len(whole)))


def window_parts(
    e: Operands, w: Windows, indices: Instruction, index: Index
) -> tuple[dict[int, Value], list[Affine]]:
    """For an element of a gather or a scatter: its window's raw starts, and the offsets to add."""
    axes = index.axes(e.f)
    where = dict(zip(w.indices_axes, (axes[axis] for axis in w.batch_axes), strict=True))
    starts = {}
    for component, axis in enumerate(w.start_axes):
        place = (where.get(n, Affine(component)) for n in range(w.indices_rank))
        starts[axis] = e.at(indices, Index.at(indices.shape.dims, place))
    offsets = dict(zip(w.spanned_axes, (axes[axis] for axis in w.window_axes), strict=True))
    offsets.update(zip(w.operand_batching, (where[n] for n in w.indices_batching), strict=True))
    return starts, [offsets.get(axis, Affine()) for axis in range(w.operand_rank)]


def _gather(e: Operands, inst: Instruction, index: Index) -> Value:
    x, indices = inst.operands
    starts, axes = window_parts(e, windows_of(inst), indices, index)
    for axis, start in starts.items():
        axes[axis] += clamped(start, x.shape.dims[axis] - inst.attrs["slice_sizes"][axis])
    return e.at(x, Index.at(x.shape.dims, axes))


def _iota(e: Operands, inst: Instruction, index: Index) -> Value:
    axis = inst.attrs["iota_dimension"]
    counter = S32 if inst.shape.dims[axis] < 2**31 else S64
    return convert(index.span(e.f, axis, axis + 1).value(e.f, counter), inst.shape.dtype)


def _transpose(e: Operands, inst: Instruction, index: Index) -> Value:
    order = inst.attrs["dimensions"]
    return e.at(inst.operands[0], index.select(e.f, tuple(map(order.index, range(len(order))))))


def _reverse(e: Operands, inst: Instruction, index: Index) -> Value:
    axes = index.axes(e.f)
    for axis in inst.attrs["dimensions"]:
        axes[axis] = axes[axis] * -1 + (index.dims[axis] - 1)
    return e.at(inst.operands[0], Index.at(index.dims, axes))


class _Merged:
    """An index whose axes from `last` on count as one, if that spares dividing to tell them apart.

    A vector can then run across short rows, such as the colours of an image.
    """

    def __init__(self, e: Operands, index: Index, last: int) -> None:
        rank = len(index.dims)
        self.last = rank - 1 if index.has_axes else min(last, rank - 1)
        self.inner = math.prod(index.dims[self.last + 1 :])
        stops = [*range(1, self.last + 1), rank][:rank]
        self.axes = [index.span(e.f, axis, stop) for axis, stop in enumerate(stops)]

    def scale(self, axis: int) -> int:
        """How many of its steps make one along that axis."""
        return self.inner if axis == self.last else 1

    def index(self, x: Instruction, axes: Sequence[Affine]) -> Index:
        dims = [size * self.scale(axis) for axis, size in enumerate(x.shape.dims[: len(axes)])]
        return Index.at(tuple(dims), axes).reshaped(x.shape.dims)


def _slice(e: Operands, inst: Instruction, index: Index) -> Value:
    (x,), ranges = inst.operands, inst.attrs["slice"]
    cut = [n + (r.stride > 1) for n, r in enumerate(ranges) if r != Range(0, x.shape.dims[n])]
    at = _Merged(e, index, max(cut, default=0))
    axes = [p * ranges[n].stride + ranges[n].start * at.scale(n) for n, p in enumerate(at.axes)]
    return e.at(x, at.index(x, axes))


def undilate(e: Operands, place: Affine, spacing: int, size: int) -> tuple[Affine, list[Value]]:
    """Which of `size` elements, `spacing` apart, is at a place, and the tests that one is."""
    place, gap = place.divide(e.f, spacing)
    return place.clamped(e.f, size), [place.within(e.f, size), gap.within(e.f, 1)]


def all_of(e: Operands, tests: Sequence[Value]) -> Value:
    """Outer loops' tests come first, so that they are hoisted."""
    result = e.f.constant(PRED, all(test.constant is None or test.constant for test in tests))
    for test in sorted(tests, key=lambda test: (test.scope.depth, test.lanes)):
        if test.constant is None and result.constant is not False:
            result = test if result.constant else result & test
    return result


def _pad(e: Operands, inst: Instruction, index: Index) -> Value:
    (x, filler), padding = inst.operands, inst.attrs["padding"]
    padded = [n + (p.interior > 0) for n, p in enumerate(padding) if any(p)]
    at, axes, tests = _Merged(e, index, max(padded, default=0)), [], []
    for n, (axis, p, size) in enumerate(zip(at.axes, padding, x.shape.dims, strict=False)):
        scale = at.scale(n)
        place, is_element = undilate(e, axis + -p.low * scale, p.interior + 1, size * scale)
        axes.append(place)
        tests += is_element
    inside = all_of(e, tests)
    if inside.constant is False:
        return e.scalar(filler)
    return inside.select(e.at(x, at.index(x, axes)), e.scalar(filler))


def _concatenate(e: Operands, inst: Instruction, index: Index) -> Value:
    (axis,) = inst.attrs["dimensions"]
    at = _Merged(e, index, axis)
    sizes = (x.shape.dims[axis] * at.scale(axis) for x in inst.operands)
    axes, ends = at.axes, [0, *accumulate(sizes)]
    low, high = axes[axis].bounds
    reached = [n for n in range(len(inst.operands)) if ends[n] <= high and low < ends[n + 1]]

    places = {
        n: (axes[axis] + -ends[n]).clamped(e.f, ends[n + 1] - ends[n]) for n in reached or [0]
    }

    def choose(numbers: Sequence[int]) -> list[Value]:
        if len(numbers) == 1:
            x, shifted = inst.operands[numbers[0]], places[numbers[0]]
            return [e.at(x, at.index(x, [*axes[:axis], shifted, *axes[axis + 1 :]]))]
        half = len(numbers) // 2
        before, after = partial(choose, numbers[:half]), partial(choose, numbers[half:])
        position = axes[axis]
        if position.step > 0 and not position.is_scattered and _never_straddles(position, ends):
            position = position.at_lane(0)
        is_before = position.within(e.f, ends[numbers[half]])
        if is_before.lanes == 1:
            return e.f.switch(is_before, [before, after])
        return [is_before.select(before()[0], after()[0])]

    return choose(list(places))[0]


def _never_straddles(position: Affine, ends: Sequence[int]) -> bool:
    width = position.step * position.lanes
    return not any(
        n % width for n in (position.constant, *ends[:-1], *(c for _, c in position.terms))
    )


def _bitcast_convert(e: Operands, inst: Instruction, index: Index) -> Value:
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


MOVEMENT: dict[str, Callable[[Operands, Instruction, Index], Value]] = {
    "iota": _iota,
    "broadcast": lambda e, i, at: e.at(i.operands[0], at.select(e.f, i.attrs["dimensions"])),
    "reshape": lambda e, i, at: e.at(i.operands[0], at.reshaped(i.operands[0].shape.dims)),
    "transpose": _transpose,
    "reverse": _reverse,
    "slice": _slice,
    "pad": _pad,
    "concatenate": _concatenate,
    "dynamic-slice": lambda e, i, at: e.at(i.operands[0], window_index(e, i, i.operands[1:], at)),
    "gather": _gather,
    "bitcast-convert": _bitcast_convert,
}
