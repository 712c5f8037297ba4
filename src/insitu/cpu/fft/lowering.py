"""Spells out each transform as steps along one axis, with ordinary operations between them.

Only forward steps exist: the inverse is the forward transform with the real and imaginary parts
exchanged before and after.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from insitu.codegen.target import Target
from insitu.codegen.values import power_below
from insitu.cpu.fft import real, steps, tables
from insitu.cpu.fft.steps import Side, Step
from insitu.hlo import DType, Instruction, Module
from insitu.hlo.attributes import Padding
from insitu.hlo.shape import Array, Dims, array_shape, tuple_shape
from insitu.passes.rewrite import Rewriter, rewrite

Parts = Sequence[Instruction]  # real and imaginary, or one array that has them in turn

MAX_ROW_POINTS, MAX_COLUMN_POINTS = 1024, 4096  # of one step
MIN_SPLIT_POINTS = 16
MAX_LOOPED_TERMS = 300  # for each point, in full vectors. Bluestein's algorithm costs about 400.
# Columns that lie far apart evict each other, so each visit must take whole cache lines.
PANEL_BYTES, MIN_PANEL_STRIDE, MIN_PANEL_POINTS = 128, 1024, 128


def lower_transforms(module: Module, target: Target) -> None:
    if any(inst.opcode == "split-fft" for c in module.computations for inst in c.instructions):
        rewrite(module, {"split-fft": [partial(_lower, target)]})


def _lower(target: Target, b: Rewriter, inst: Instruction) -> Instruction:
    kind, lengths, shape = inst.attrs["fft_type"], inst.attrs["fft_length"], inst.operands[0].shape
    t = _Transforms(b, shape.dtype, target.lanes(shape.dtype))
    parts: Parts = inst.operands
    axes = range(shape.rank - len(lengths), shape.rank)
    if not shape.size:
        parts = [b.full(leaf, 0) for _, leaf in inst.shape.leaves()]
    elif kind == "RFFT":
        parts = t.along_each(t.from_real(parts[0], len(lengths)), axes[:-1])
    elif kind == "IRFFT":
        parts = t.along_each(parts[::-1], axes[:-1])[::-1]
        parts = [t.to_real(parts, lengths[-1], 1 / math.prod(lengths))]
    elif kind == "FFT":
        parts = t.along_each(parts, axes)
    else:
        parts = t.along_each(parts[::-1], axes, 1 / math.prod(lengths))[::-1]
    return b.op("tuple", *parts) if inst.shape.is_tuple else parts[0]


def _resized(dims: Dims, axis: int, size: int) -> Dims:
    return tuple(size if n == axis % len(dims) else old for n, old in enumerate(dims))


@dataclass(frozen=True)
class _Transforms:
    b: Rewriter
    dtype: DType
    lanes: int

    def along_each(self, parts: Parts, axes: range, scale: float = 1) -> Parts:
        for axis in axes:
            if parts[0].shape.dims[axis] > 1:
                parts, scale = self.along(parts, axis, scale), 1
        return parts

    def along(self, parts: Parts, axis: int, scale: float = 1) -> Parts:
        b, dims = self.b, parts[0].shape.dims
        points, columns = dims[axis], math.prod(dims[axis + 1 :])
        if not self.is_direct(points, math.prod(dims[:axis]), columns):
            return self.by_convolution(parts, axis, scale)
        if columns == 1:
            return self.rows(parts, dims, points, scale)
        if points > MAX_COLUMN_POINTS:
            swap = [{axis: len(dims) - 1, len(dims) - 1: axis}.get(n, n) for n in range(len(dims))]
            turned = self.along([b.transpose(part, swap) for part in parts], len(dims) - 1, scale)
            return [b.transpose(part, swap) for part in turned]
        side, lanes = Side(rows=False), self.fitting(columns)
        step = Step(math.prod(dims[:axis]), columns, points, lanes, side, side, scale)
        return self.step(parts, step, dims)

    def is_direct(self, points: int, count: int, columns: int = 1) -> bool:
        """Whether to transform it by its prime factors. Bluestein's steps would fill more lanes."""
        height = self.as_matrix(points, count)[0]
        lanes = self.fitting(columns if columns > 1 else height if height > 1 else count)
        return points > 1 and tables.looped_terms(points) * self.lanes <= MAX_LOOPED_TERMS * lanes

    def as_matrix(self, points: int, count: int) -> tuple[int, int]:
        """The height and width as which each of `count` rows is taken."""
        height, width = tables.two_factors(points, self.lanes)
        few = count < self.lanes and points >= MIN_SPLIT_POINTS and height > count
        return (height, width) if few or points > MAX_ROW_POINTS else (1, points)

    def rows(
        self, parts: Parts, dims: Dims, points: int, scale: float, pair: bool = False
    ) -> Parts:
        """Transform the rows of a complex array of these dimensions. `pair` is for the result.

        A row that is long, or has too few others to fill the lanes, is taken as a matrix: its
        columns are transformed, twiddled, transposed, and transformed again.
        """
        count, paired = math.prod(dims) // points, len(parts) == 1
        final = _resized(dims, -1, 2 * points) if pair else dims
        height, width = self.as_matrix(points, count)
        if height == 1:
            lanes = self.fitting(count, points)
            step = Step(1, count, points, lanes, Side(True, paired), Side(True, pair), scale)
            return self.step(parts, step, final)
        lanes = self.fitting(width, height)
        first = Step(count, width, height, lanes, Side(False, paired), Side(True), crossed=True)
        second = Step(count, height, width, lanes, Side(False), Side(False, pair), scale)
        return self.step(self.step(parts, first, dims), second, final)

    def by_convolution(self, parts: Parts, axis: int, scale: float) -> Parts:
        """Bluestein's algorithm, for a length with a large prime factor."""
        b, dims = self.b, parts[0].shape.dims
        points, padded = dims[axis], tables.convolution_length(2 * dims[axis] - 1)
        chirp, spectrum = tables.chirps(points, padded, self.dtype)
        zero = b.full(array_shape(self.dtype), 0)
        padding = tuple(Padding(0, (padded - points) * (n == axis), 0) for n in range(len(dims)))
        parts = [b.op("pad", x, zero, padding=padding) for x in self.times(parts, chirp, axis)]
        parts = self.times(self.along(parts, axis), spectrum, axis)
        parts = self.along(parts[::-1], axis, scale)[::-1]
        return self.times([b.slice_axis(x, axis, 0, points) for x in parts], chirp, axis)

    def times(self, parts: Parts, table: Array, axis: int) -> Parts:
        b, (x, y) = self.b, parts
        u, v = (b.broadcast(b.constant(row), x.shape.dims, [axis]) for row in table)
        product = partial(b.op, "multiply")
        return [
            b.op("subtract", product(x, u), product(y, v)),
            b.op("add", product(x, v), product(y, u)),
        ]

    def from_real(self, x: Instruction, rank: int) -> Parts:
        dims, last = x.shape.dims, x.shape.rank - 1
        half = dims[-1] // 2
        if dims[-1] % 2 or not self.is_direct(half, math.prod(dims[:-1])):
            if rank > 1 and min(dims[-2:]) > 2:
                return self.two_rows_as_one(x)
            whole = self.along_each([x, self.b.full(x.shape, 0)], range(last, last + 1))
            return [self.b.slice_axis(part, last, 0, half + 1) for part in whole]
        return self.untangle(self.rows([x], _resized(dims, -1, half), half, 1), half, False, 1)

    def two_rows_as_one(self, x: Instruction) -> Parts:
        """One is the imaginary part. Their errors mix, so it is only for rows of one transform."""
        b, last, (rows, points) = self.b, x.shape.rank - 1, x.shape.dims[-2:]
        pairs, half = -(-rows // 2), points // 2
        zero, padding = b.full(array_shape(self.dtype), 0), [Padding(0, 0)] * x.shape.rank
        padding[-2] = Padding(-pairs, rows % 2)
        halves = b.slice_axis(x, last - 1, 0, pairs), b.op("pad", x, zero, padding=tuple(padding))
        spectrum = self.along(halves, last, 0.5)

        def mirrored(part: Instruction) -> Instruction:
            tail = b.op(
                "reverse", b.slice_axis(part, last, points - half, points), dimensions=(last,)
            )
            return b.concatenate([b.slice_axis(part, last, 0, 1), tail], last)

        re, im = (b.slice_axis(z, last, 0, half + 1) for z in spectrum)
        er, mi = map(mirrored, spectrum)
        firsts = b.op("add", re, er), b.op("subtract", im, mi)
        seconds = b.op("add", im, mi), b.op("subtract", er, re)
        return [
            b.concatenate([first, b.slice_axis(second, last - 1, 0, rows - pairs)], last - 1)
            for first, second in zip(firsts, seconds, strict=True)
        ]

    def to_real(self, parts: Parts, points: int, scale: float) -> Instruction:
        b, half = self.b, points // 2
        if points == 1:
            return b.op("multiply", parts[0], b.full(parts[0].shape, scale))
        if points % 2 == 0 and self.is_direct(half, math.prod(parts[0].shape.dims[:-1])):
            parts = self.untangle(parts, half, True, 2 * scale)
            return self.rows(parts, parts[0].shape.dims, half, 1, pair=True)[0]
        (re, im), last = parts, parts[0].shape.rank - 1
        zero = b.full(re.shape.with_dims(_resized(re.shape.dims, -1, 1)), 0)
        res, ims = [re], [zero] * (2 - points % 2)  # The imaginary parts at the ends do not count.
        if points > 2:
            re, im = (b.slice_axis(part, last, 1, points - half) for part in parts)
            res.append(b.op("reverse", re, dimensions=(last,)))
            ims = [zero, im, *ims[1:], b.op("negate", b.op("reverse", im, dimensions=(last,)))]
        return self.along([b.concatenate(ims, last), b.concatenate(res, last)], last, scale)[1]

    def untangle(self, parts: Parts, half: int, inverse: bool, scale: float) -> Parts:
        dims = parts[0].shape.dims
        step = real.Untangling(math.prod(dims[:-1]), half, inverse, scale)
        twiddles = tables.real_twiddles(half, scale / 2, self.dtype)
        results = [_resized(dims, -1, half + 1 - inverse)] * 2
        return self.call(real.TARGET, step, parts, [twiddles], results)

    def step(self, parts: Parts, step: Step, dims: Dims) -> Parts:
        far_apart = not step.source.rows and step.sequences * self.dtype.bytes >= MIN_PANEL_STRIDE
        if far_apart and step.points >= MIN_PANEL_POINTS:
            step = replace(step, panel=PANEL_BYTES // (step.lanes * self.dtype.bytes))
        twiddles = [tables.pass_twiddles(step.points, self.dtype)]
        if step.crossed:
            twiddles += tables.cross_twiddles(
                step.points, step.sequences, step.lanes, step.width, self.dtype
            )
        return self.call(steps.TARGET, step, parts, twiddles, [dims] * (2 - step.target.paired))

    def call(
        self, target: str, step: object, parts: Parts, twiddles: list[Array], results: list[Dims]
    ) -> Parts:
        b, shape = self.b, tuple_shape(array_shape(self.dtype, dims) for dims in results)
        operands = [*parts, *map(b.constant, twiddles)]
        call = b.op("custom-call", *operands, shape=shape, custom_call_target=target, step=step)
        return b.elements(call)

    def fitting(self, *counts: int) -> int:
        """The most lanes, a power of two, that none of these counts is below."""
        return power_below(min(self.lanes, *counts))
