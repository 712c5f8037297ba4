"""Dots and convolutions in one form: loops, each with a stride in both operands and the result.

A convolution without padding is a matrix product whose rows overlap in memory. Its strides,
dilated or reversed windows, groups and layouts are all just strides here.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from insitu.analysis.views import (
    Run,
    Runs,
    View,
    joined,
    size_of,
    split,
    stride_of,
    view_of,
    whole,
)
from insitu.cpu.products.elements import PARTNERS, Reader
from insitu.hlo import DType, Instruction
from insitu.hlo.indexing import dot_sides


class Axis(NamedTuple):
    """A loop, and its strides in elements."""

    size: int
    a: int = 0
    b: int = 0
    out: int = 0

    def swapped(self) -> Axis:
        return Axis(self.size, self.b, self.a, self.out)


Axes = tuple[Axis, ...]


def volume(axes: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


@dataclass(frozen=True)
class Contraction:
    """out[batch, rows, columns] = the sum over depth of a[batch, rows, depth] * b[batch, ...]."""

    dtype: DType
    batch: Axes
    rows: Axes
    columns: Axes
    depth: Axes
    stored: tuple[DType, ...]  # the types of a and b in memory
    apart: int = 0  # in b, if each step of the depth takes several terms

    @property
    def reader(self) -> Reader:
        return Reader(self.dtype, self.stored[1], self.stored[0], self.apart)

    def ways_round(self) -> Iterator[tuple[bool, Contraction]]:
        """Those that can run, after whether the operands are swapped. Nothing converts a."""
        for swapped, c in ((False, self), (True, self._with_axes(Axis.swapped))):
            if swapped:
                c = replace(c, rows=c.columns, columns=c.rows, stored=c.stored[::-1])
            if c.stored[0] is c.dtype:
                yield swapped, c
            elif grouped := c._in_groups():
                yield swapped, grouped

    def _with_axes(self, change: Callable[[Axis], Axis]) -> Contraction:
        groups = self.batch, self.rows, self.columns, self.depth
        batch, rows, columns, depth = (tuple(map(change, group)) for group in groups)
        return replace(self, batch=batch, rows=rows, columns=columns, depth=depth)

    def _in_groups(self) -> Contraction | None:
        """With as many neighbours along the depth of a as fill a lane taken as one element."""
        a, b = self.stored
        if b not in PARTNERS.get(a, ()):
            return None
        terms, axes = self.reader.terms, self.batch + self.rows + self.depth
        odd = [axis for axis in axes if axis.a % terms]
        if len(odd) != 1 or odd[0] not in self.depth or odd[0].a != 1 or odd[0].size % terms:
            return None
        apart = odd[0].b
        unit = terms if apart == 1 else 1
        if not apart or any(x.b % unit for x in axes + self.columns if x != odd[0]):
            return None

        def grouped(x: Axis) -> Axis:
            x = Axis(x.size // terms, terms, terms * apart) if x == odd[0] else x
            return x._replace(a=x.a // terms, b=x.b // unit)

        return replace(self._with_axes(grouped), apart=apart)


class _NotStrided(Exception):
    """The operands' runs do not line up."""


_Group = list[Axis]


def contraction_of(stored: Instruction) -> tuple[Contraction, list[View]]:
    """The loops of a dot, an unpadded convolution or a transpose of one, and their operands."""
    inst, out = stored, whole(stored).axes
    if stored.opcode == "transpose":
        order = stored.attrs["dimensions"]
        inst, out = stored.operands[0], tuple(out[order.index(n)] for n in range(len(order)))
    try:
        return _over(inst, [view_of(operand) for operand in inst.operands], out)
    except _NotStrided:
        return _over(inst, [whole(operand) for operand in inst.operands], out)


def _over(
    inst: Instruction, views: list[View], out: Sequence[Runs]
) -> tuple[Contraction, list[View]]:
    if inst.opcode == "convolution":
        views = [views[0], _with_reversal(inst, views[1])]
    find = _dot_groups if inst.opcode == "dot" else _convolution_groups
    batch, rows, columns, depth = map(_merged, find(inst, views[0].axes, views[1].axes, out))
    stored = tuple(x.shape.dtype for x in inst.operands)
    contraction = Contraction(inst.shape.dtype, batch, rows, columns, depth, stored)
    if not any(contraction.ways_round()):
        raise _NotStrided
    return contraction, views


def _dot_groups(
    inst: Instruction, a: Sequence[Runs], b: Sequence[Runs], out: Sequence[Runs]
) -> list[_Group]:
    (left, right), results = dot_sides(inst), iter(out)
    batches = zip(left.batch, right.batch, strict=True)
    sums = zip(left.contracting, right.contracting, strict=True)
    return [
        [axis for m, n in batches for axis in _in_step(a[m], b[n], next(results))],
        [axis for m in left.free for axis in _in_step(a[m], (), next(results))],
        [axis for n in right.free for axis in _in_step((), b[n], next(results))],
        [axis for m, n in sums for axis in _in_step(a[m], b[n], ())],
    ]


def _with_reversal(inst: Instruction, kernel: View) -> View:
    taps = zip(inst.attrs["dim_labels"].rhs[2:], inst.attrs["window"], strict=True)
    return kernel.reversed(axis for axis, w in taps if w.reversed)


def _convolution_groups(
    inst: Instruction, a: Sequence[Runs], b: Sequence[Runs], out: Sequence[Runs]
) -> list[_Group]:
    labels, attrs = inst.attrs["dim_labels"], inst.attrs
    images, inputs, *pixels = (a[axis] for axis in labels.lhs)
    filters, filter_inputs, *taps = (b[axis] for axis in labels.rhs)
    out_images, outputs, *places = (out[axis] for axis in labels.out)
    groups = attrs["feature_group_count"] * attrs["batch_group_count"]
    image_groups, images = _grouped(images, attrs["batch_group_count"])
    input_groups, inputs = _grouped(inputs, attrs["feature_group_count"])
    filter_groups, filters = _grouped(filters, groups)
    output_groups, outputs = _grouped(outputs, groups)
    rows, depth = [*_in_step(images, (), out_images)], [*_in_step(inputs, filter_inputs, ())]
    for w, pixel, tap, place in zip(attrs["window"], pixels, taps, places, strict=True):
        if len(pixel) > 1:
            raise _NotStrided
        rows += [Axis(run.size, stride_of(pixel) * w.stride, 0, run.stride) for run in place]
        depth += _in_step(joined([Run(w.size, stride_of(pixel) * w.window_dilation)]), tap, ())
    batch = [*_in_step(image_groups + input_groups, filter_groups, output_groups)]
    return [batch, rows, [*_in_step((), filters, outputs)], depth]


def _grouped(axis: Runs, count: int) -> tuple[Runs, ...]:
    parts = split(axis, (count, size_of(axis) // count))
    if parts is None:
        raise _NotStrided
    return parts


def _in_step(*axes: Runs) -> Iterator[Axis]:
    """Loops that walk one axis of each array together. An array without it has no runs."""
    rests = [list(runs) for runs in axes]
    while any(rests):
        size = min(rest[-1].size for rest in rests if rest)
        yield Axis(size, *(stride_of(tuple(rest[-1:])) for rest in rests))
        for rest in filter(None, rests):
            run = rest.pop()
            if run.size % size:
                raise _NotStrided
            rest += joined([Run(run.size // size, run.stride * size)])


def _merged(axes: _Group) -> Axes:
    """Major first, with neighbours that are neighbours in every array made one."""
    result: list[Axis] = []
    for axis in sorted(axes, key=lambda x: (x.out, abs(x.a) + abs(x.b)), reverse=True):
        if result and result[-1][1:] == tuple(stride * axis.size for stride in axis[1:]):
            axis = axis._replace(size=axis.size * result.pop().size)
        result.append(axis)
    return tuple(result)
