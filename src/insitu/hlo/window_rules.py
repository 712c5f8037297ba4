"""The index rules of the opcodes that read a sliding window, or a whole row, for each element."""

from __future__ import annotations

from collections.abc import Sequence

from insitu.hlo.algebra import Expr, Index, any_index, both, holds, inside
from insitu.hlo.index_rules import ALWAYS, Integers, Read, name_of
from insitu.hlo.ir import Instruction


def _under_window(
    inst: Instruction, index: Sequence[Expr], dims: Sequence[int]
) -> tuple[Index, Index, Expr]:
    """A place in the window, the operand's element there, and whether that is not padding."""
    window = inst.attrs["window"]
    taps = any_index(tuple(w.size for w in window), name_of(inst))
    spans = zip(index, taps, window, strict=True)
    spread = [(x * w.stride + k * w.window_dilation - w.low, w.base_dilation) for x, k, w in spans]
    at, on_grid = tuple(x // step for x, step in spread), (holds(-(x % n)) for x, n in spread)
    return taps, at, both(inside(at, tuple(dims)), *on_grid)


def reduce_window(inst: Instruction, index: Index, _: Integers) -> list[Read]:
    """Of one array."""
    taps, at, when = _under_window(inst, index, inst.operands[0].shape.dims)
    return [Read(0, at, when, taps)]


def convolution(inst: Instruction, index: Index, _: Integers) -> list[Read]:
    labels, (image, kernel) = inst.attrs["dim_labels"], (x.shape.dims for x in inst.operands)
    batch, feature, *place = (index[axis] for axis in labels.out)
    taps, at, when = _under_window(inst, place, [image[axis] for axis in labels.lhs[2:]])
    features, depth = (kernel[axis] for axis in labels.rhs[:2])
    (channel,) = any_index((depth,), f"channel {name_of(inst)}")
    counts = inst.attrs["feature_group_count"], inst.attrs["batch_group_count"]
    group, part = (feature // (features // count) for count in counts)
    left = batch + part * inst.shape.dims[labels.out[0]], channel + group * depth, *at
    turns = zip(taps, inst.attrs["window"], strict=True)
    right = feature, channel, *(w.size - 1 - k if w.reversed else k for k, w in turns)
    return [
        Read(
            n,
            tuple(own[axes.index(a)] for a in range(len(own))),
            when if n == 0 else ALWAYS,
            (*taps, channel),
        )
        for n, (own, axes) in enumerate([(left, labels.lhs), (right, labels.rhs)])
    ]


def whole_rows(inst: Instruction, index: Index, _: Integers) -> list[Read]:
    """Any element of its row may matter, as in a sort."""
    (axis,) = inst.attrs.get("dimensions", [len(index) - 1])
    over = any_index((inst.operands[0].shape.dims[axis],), name_of(inst))
    at = (*index[:axis], *over, *index[axis + 1 :])
    return [Read(n, at, ALWAYS, over) for n, x in enumerate(inst.operands) if x.shape.rank]
