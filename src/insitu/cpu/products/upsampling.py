"""Computes a transposed convolution without multiplying by the zeros that dilate its input.

Results that are a dilation apart use the same few taps. Each such phase becomes a group of output
features of one plain convolution, and the phases are interleaved afterwards.
"""

from __future__ import annotations

import math
import operator
from typing import NamedTuple

from insitu.hlo import Builder, Instruction
from insitu.hlo.attributes import Attributes, ConvDims, Padding, Range, WindowDim
from insitu.passes.rewrite import Rewriter


class _Phases(NamedTuple):
    """One spatial axis."""

    number: int
    window: WindowDim
    kept: Range  # of the interleaved results, which start early so that no tap is wasted


def _phases(w: WindowDim, given: int, made: int) -> _Phases:
    count = w.base_dilation
    if count == 1:
        return _Phases(1, w._replace(reversed=False), Range(0, made))
    early = (count - 1 - w.low) % count
    taps, places, low = -(-w.size // count), -(-(made + early) // count), (w.low + early) // count
    window = WindowDim(taps, low=low, high=places + taps - 1 - low - given)
    return _Phases(count, window, Range(early, early + made))


def convolve_by_phases(b: Rewriter, inst: Instruction) -> Instruction | None:
    image, attrs, labels = inst.operands[0], inst.attrs, inst.attrs["dim_labels"]
    dilated = [w for w in attrs["window"] if w.base_dilation > 1]
    if not dilated or any(w.stride > 1 or w.window_dilation > 1 for w in dilated):
        return None
    if attrs["feature_group_count"] > 1 or attrs["batch_group_count"] > 1:
        return None
    _, features, *made = (inst.shape.dims[axis] for axis in labels.out)
    given = (image.shape.dims[axis] for axis in labels.lhs[2:])
    axes, rank = list(map(_phases, attrs["window"], given, made)), inst.shape.rank
    spatial = tuple(range(1, rank - 1))
    plain = ConvDims(labels.lhs, (rank - 1, rank - 2, *range(rank - 2)), (0, rank - 1, *spatial))
    changes = Attributes(window=tuple(axis.window for axis in axes), dim_labels=plain)
    kernel = _phase_kernels(b, inst, axes)
    result = b.op("convolution", image, kernel, shape=inst.shape, **attrs | changes)
    result = _interleaved(b, result, axes, features)
    return b.transpose(result, (plain.out[labels.out.index(axis)] for axis in range(rank)))


def _interleaved(b: Builder, x: Instruction, axes: list[_Phases], features: int) -> Instruction:
    (images, *places, _), numbers = x.shape.dims, [axis.number for axis in axes]
    x = b.reshape(x, (images, *places, *numbers, features))
    pairs = (n + side for n in range(1, len(axes) + 1) for side in (0, len(axes)))
    x = b.transpose(x, [0, *pairs, x.shape.rank - 1])
    x = b.reshape(x, (images, *map(operator.mul, places, numbers), features))
    kept = Range(0, images), *(axis.kept for axis in axes), Range(0, features)
    return b.op("slice", x, slice=kept)


def _phase_kernels(b: Builder, inst: Instruction, axes: list[_Phases]) -> Instruction:
    """The taps, the input features, then the output features of each phase."""
    outputs, inputs, *spatial = inst.attrs["dim_labels"].rhs
    kernel, window, count = inst.operands[1], inst.attrs["window"], len(axes)
    kernel = b.transpose(kernel, [*spatial, inputs, outputs])
    backwards = tuple(n for n, w in enumerate(window) if w.reversed)
    kernel = b.op("reverse", kernel, dimensions=backwards)
    extra = [
        Padding(0, x.window.size * x.number - w.size) for x, w in zip(axes, window, strict=True)
    ]
    zero, features = b.full(kernel.shape.with_dims(()), 0), kernel.shape.dims[count:]
    kernel = b.op("pad", kernel, zero, padding=(*extra, Padding(0, 0), Padding(0, 0)))
    kernel = b.reshape(kernel, (*(n for x in axes for n in (x.window.size, x.number)), *features))
    taps, phases = range(0, 2 * count, 2), range(1, 2 * count, 2)
    kernel = b.op("reverse", kernel, dimensions=tuple(phases))
    kernel = b.transpose(kernel, [*taps, 2 * count, *phases, 2 * count + 1])
    leading = kernel.shape.dims[: count + 1]
    return b.reshape(kernel, (*leading, math.prod(kernel.shape.dims[count + 1 :])))
