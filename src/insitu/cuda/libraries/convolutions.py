"""Rewrites a large `convolution` into a call to cuDNN.

HLO has one opcode where cuDNN has three directions. Any convolution can run forward once it is
padded, but a gradient would waste its work on zeros or leave most of the GPU idle.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from insitu.cuda.libraries.calls import add_call
from insitu.cuda.libraries.cudnn import Convolution
from insitu.cuda.libraries.precision import allows_tf32, operand_type
from insitu.hlo import Instruction
from insitu.hlo.attributes import Padding, Range, WindowDim
from insitu.hlo.shape import F32, F64, Dims
from insitu.passes.rewrite import Rewriter, Rules

MIN_MULTIPLY_ADDS = 1 << 23
MIN_GROUP_FEATURES = 4  # A generated kernel is as good at depthwise convolutions.
MAX_ELEMENTS = 2**31 - 1


class _Problem(NamedTuple):
    """In `lhs`, `rhs` and `out`, the two named axes come first, as in `ConvDims`."""

    lhs: Instruction
    rhs: Instruction
    out: Dims
    window: Sequence[WindowDim]
    groups: int
    channels_last: bool
    tf32: bool


def suits_cudnn(inst: Instruction) -> bool:
    if inst.opcode != "convolution" or inst.shape.dtype not in (F32, F64):
        return False
    attrs, (lhs, rhs) = inst.attrs, (x.shape for x in inst.operands)
    if not 1 <= len(attrs["window"]) <= 3 or attrs["batch_group_count"] != 1 or not lhs.size:
        return False
    outputs, inputs = (rhs.dims[axis] for axis in attrs["dim_labels"].rhs[:2])
    if attrs["feature_group_count"] > 1 and inputs < MIN_GROUP_FEATURES:
        return False
    spread = math.prod(w.base_dilation for w in attrs["window"])
    fits = max(lhs.size * spread, rhs.size, inst.shape.size) <= MAX_ELEMENTS
    return fits and inst.shape.size * rhs.size >= MIN_MULTIPLY_ADDS * max(outputs, 1)


def convolution(b: Rewriter, inst: Instruction) -> Instruction | None:
    if not suits_cudnn(inst):
        return None
    labels, window, dtype = inst.attrs["dim_labels"], inst.attrs["window"], inst.shape.dtype
    lhs, rhs = (b.transpose(x, axes) for x, axes in zip(inst.operands, labels, strict=False))
    rhs = b.op("reverse", rhs, dimensions=tuple(2 + n for n, w in enumerate(window) if w.reversed))
    out = tuple(inst.shape.dims[axis] for axis in labels.out)
    if len(window) == 1:  # cuDNN wants at least two spatial axes.
        lhs, rhs = (b.reshape(x, (*x.shape.dims, 1)) for x in (lhs, rhs))
        window, out = (*window, WindowDim(1)), (*out, 1)
    tf32 = allows_tf32(inst) or operand_type(inst) is not dtype  # TF32 holds 16-bit types exactly.
    # Only tensor cores work channels last. cuDNN would add three transposes that nothing absorbs.
    channels_last = tf32 and inst.shape.rank - 1 in labels.lhs[:2]
    p = _Problem(lhs, rhs, out, window, inst.attrs["feature_group_count"], channels_last, tf32)
    result = _backward_data(b, p) or _backward_filter(b, p) or _forward(b, p)
    result = b.reshape(result, out[: inst.shape.rank])
    return b.transpose(result, map(labels.out.index, range(inst.shape.rank)))


def _forward(b: Rewriter, p: _Problem) -> Instruction:
    strides, dilations = _steps(p)
    x, padding = _padded(b, p, strides)
    arrays = x.shape.dims, p.rhs.shape.dims, p.out
    return _call(b, p, "Forward", [x, p.rhs], arrays, (padding, strides, dilations), p.out)


def _backward_filter(b: Rewriter, p: _Problem) -> Instruction | None:
    """The window is the output's gradient, and the sum runs over the batch."""
    if p.groups > 1 or math.prod(p.rhs.shape.dims[2:]) <= math.prod(p.out[2:]):
        return None
    dilations, strides = _steps(p)
    x, padding = _padded(b, p, strides)
    x, y, w = _swap(b, x), _swap(b, p.rhs), (p.out[1], p.out[0], *p.out[2:])
    arrays = x.shape.dims, w, y.shape.dims
    return _swap(b, _call(b, p, "BackwardFilter", [x, y], arrays, (padding, strides, dilations), w))


def _backward_data(b: Rewriter, p: _Problem) -> Instruction | None:
    """The dilation of the left operand is the stride of a forward convolution."""
    strides = tuple(w.base_dilation for w in p.window)
    if p.groups > 1 or max(strides) == 1 or any(w.stride > 1 for w in p.window):
        return None
    padding, x = [], list(p.out[:2])
    for w, given, wanted in zip(p.window, p.lhs.shape.dims[2:], p.out[2:], strict=True):
        reach = (w.size - 1) * w.window_dilation
        padding.append(reach - w.low)
        least = (given - 1) * w.base_dilation + reach + 1 - 2 * padding[-1]
        if padding[-1] < 0 or wanted >= least + w.base_dilation:
            return None
        x.append(max(least, wanted))
    w_array = _swap(b, b.op("reverse", p.rhs, dimensions=tuple(range(2, len(x)))))
    arrays = tuple(x), w_array.shape.dims, p.lhs.shape.dims
    window = tuple(padding), strides, _steps(p)[1]
    result = _call(b, p, "BackwardData", [p.lhs, w_array], arrays, window, tuple(x))
    return b.op("slice", result, slice=tuple(Range(0, size) for size in p.out))


def _steps(p: _Problem) -> tuple[Dims, Dims]:
    return tuple(w.stride for w in p.window), tuple(w.window_dilation for w in p.window)


def _swap(b: Rewriter, x: Instruction) -> Instruction:
    return b.transpose(x, (1, 0, *range(2, x.shape.rank)))


def _padded(b: Rewriter, p: _Problem, strides: Dims) -> tuple[Instruction, Dims]:
    """The left operand and the even padding that cuDNN is to add. Any other is added here."""
    explicit, implicit = [Padding(0, 0)] * 2, []
    for w, given, made, stride in zip(
        p.window, p.lhs.shape.dims[2:], p.out[2:], strides, strict=True
    ):
        read = (made - 1) * w.stride + (w.size - 1) * w.window_dilation + 1
        high = read - w.low - (given - 1) * w.base_dilation - 1
        is_even = w.low >= 0 and 0 <= w.low - high < stride
        implicit.append(w.low if is_even else 0)
        explicit.append(Padding(*(0, 0) if is_even else (w.low, high), w.base_dilation - 1))
    if not any(map(any, explicit)):
        return p.lhs, tuple(implicit)
    zero = b.full(p.lhs.shape.with_dims(()), 0)
    return b.op("pad", p.lhs, zero, padding=tuple(explicit)), tuple(implicit)


def _call(
    b: Rewriter,
    p: _Problem,
    direction: str,
    operands: Sequence[Instruction],
    arrays: tuple[Dims, Dims, Dims],
    window: tuple[Dims, Dims, Dims],
    made: Dims,
) -> Instruction:
    """Operands and result have cuDNN's order of axes. The transposes to memory's order cancel."""
    shape, rank = p.lhs.shape, len(made)
    order = (0, *range(2, rank), 1) if p.channels_last else tuple(range(rank))
    call = Convolution(direction, *arrays, *window, p.channels_last, shape.dtype.name, p.tf32)
    stored = shape.with_dims(made[axis] for axis in order)
    result = add_call(b, call, [b.transpose(x, order) for x in operands], stored)
    return b.transpose(result, map(order.index, range(rank)))


RULES: Rules = {"convolution": [convolution]}
