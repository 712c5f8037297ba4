"""Shape rules of operations that combine many elements."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from insitu.hlo.attributes import WindowDim
from insitu.hlo.indexing import dot_sides, fold_operands, group_size_axes
from insitu.hlo.infer.checks import (
    check_axes,
    check_call,
    check_combiner,
    check_equal,
    one_axis,
    one_or_tuple,
    require,
    same_dims,
    shapes_of,
)
from insitu.hlo.ir import HloError, Instruction
from insitu.hlo.shape import PRED, Dims, Shape, array_shape, other_axes, tuple_shape


def _reduced_operands(inst: Instruction) -> list[Instruction]:
    inputs, initial = fold_operands(inst)
    same_dims(inst, inputs)
    check_equal(inst, "initial values", shapes_of(initial), [i.shape.with_dims(()) for i in inputs])
    check_combiner(inst, inst.attrs["to_apply"], inputs)
    return inputs


def reduce(inst: Instruction) -> Shape:
    inputs, axes = _reduced_operands(inst), inst.attrs["dimensions"]
    dims = inputs[0].shape.dims
    check_axes(inst, axes, len(dims))
    kept = [dims[axis] for axis in other_axes(len(dims), axes)]
    return one_or_tuple([value.shape.with_dims(kept) for value in inputs])


def window_positions(inst: Instruction, dims: Sequence[int]) -> Dims:
    """How many places the instruction's window takes along each of `dims`."""
    window: tuple[WindowDim, ...] = inst.attrs["window"]
    check_equal(inst, "the window's rank", len(window), len(dims))
    counts = []
    for w, size in zip(window, dims, strict=True):
        steps = (w.size + 1, w.stride, w.base_dilation, w.window_dilation)
        require(inst, min(steps) > 0, "window sizes, strides and dilations must be positive")
        padded = w.low + w.high + (size and (size - 1) * w.base_dilation + 1)
        extent = w.size and (w.size - 1) * w.window_dilation + 1
        counts.append(max((padded - extent) // w.stride + 1, 0))
    return tuple(counts)


def reduce_window(inst: Instruction) -> Shape:
    inputs = _reduced_operands(inst)
    dims = window_positions(inst, inputs[0].shape.dims)
    return one_or_tuple([value.shape.with_dims(dims) for value in inputs])


def select_and_scatter(inst: Instruction) -> Shape:
    operand, source, initial = shapes_of(inst.operands)
    scalar = operand.with_dims(())
    check_equal(inst, "the source", source, operand.with_dims(window_positions(inst, operand.dims)))
    check_equal(inst, "the initial value", initial, scalar)
    choice = check_call(inst, inst.attrs["select"], [scalar, scalar])
    check_equal(inst, "the selection's result", choice, array_shape(PRED))
    check_combiner(inst, inst.attrs["scatter"], inst.operands[:1])
    return operand


def dot(inst: Instruction) -> Shape:
    (left, right), (lhs, rhs) = dot_sides(inst), shapes_of(inst.operands)
    check_axes(inst, left.batch + left.contracting, lhs.rank)
    check_axes(inst, right.batch + right.contracting, rhs.rank)
    for ours, theirs in ((left.batch, right.batch), (left.contracting, right.contracting)):
        if [lhs.dims[axis] for axis in ours] != [rhs.dims[axis] for axis in theirs]:
            message = f"dimensions {list(ours)} of {lhs} must match {list(theirs)} of {rhs}"
            raise HloError(inst, message)
    dims = [lhs.dims[axis] for axis in left.batch + left.free]
    return inst.shape.with_dims(dims + [rhs.dims[axis] for axis in right.free])


def convolution(inst: Instruction) -> Shape:
    (lhs, rhs), axes = shapes_of(inst.operands), inst.attrs["dim_labels"]
    ranks = {lhs.rank, rhs.rank, *map(len, axes)}
    require(inst, len(ranks) == 1, "the operands and dim_labels must have one rank")
    batch, features, *spatial = (lhs.dims[axis] for axis in axes.lhs)
    outputs, inputs, *taps = (rhs.dims[axis] for axis in axes.rhs)
    groups, batch_groups = inst.attrs["feature_group_count"], inst.attrs["batch_group_count"]
    require(inst, min(groups, batch_groups) == 1, "group counts are positive, and one of them is 1")
    check_equal(inst, "the number of input features", features, inputs * groups)
    uneven = outputs % (groups * batch_groups) or batch % batch_groups
    require(inst, not uneven, "the group count must divide what it groups")
    check_equal(inst, "the window's size", [w.size for w in inst.attrs["window"]], taps)
    dims = (batch // batch_groups, outputs, *window_positions(inst, spatial))
    return inst.shape.with_dims(dims[axes.out.index(axis)] for axis in range(lhs.rank))


def cumulate(inst: Instruction) -> Shape:
    inputs = _reduced_operands(inst)
    one_axis(inst, inputs[0].shape.rank)
    return one_or_tuple(shapes_of(inputs))


def batch_norm(inst: Instruction) -> Shape:
    (x, *rest), axis = shapes_of(inst.operands), inst.attrs["feature_index"]
    require(inst, x.dtype.is_float, f"is not defined for {x.dtype}")
    check_axes(inst, (axis,), x.rank)
    feature = x.with_dims([x.dims[axis]])
    expected = [feature] * 3 + [x] if inst.opcode == "batch-norm-grad" else [feature] * len(rest)
    check_equal(inst, "what follows the batch", rest, expected)
    return x if inst.opcode == "batch-norm-inference" else tuple_shape([x, feature, feature])


def ragged_dot(inst: Instruction) -> Shape:
    lhs, rhs, sizes = shapes_of(inst.operands)
    is_list = sizes.rank and sizes.dims[-1] and sizes.dtype.is_integer
    require(inst, is_list, "the group sizes must be lists of integers")
    whole = dot(replace(inst, operands=inst.operands[:2]))
    axis, (left, right) = one_axis(inst, lhs.rank, "lhs_ragged_dims"), dot_sides(inst)
    *batch, groups = sizes.dims
    check_equal(inst, "the batch of sizes", batch, [lhs.dims[a] for a in group_size_axes(inst)])
    if axis not in left.free:
        check_equal(inst, "rhs_group_dims", inst.attrs["rhs_group_dims"], ())
        return whole if axis in left.batch else whole.with_dims((groups, *whole.dims))
    group = one_axis(inst, rhs.rank, "rhs_group_dims")
    require(inst, group in right.free, "the group dimension cannot be a batch or be contracted")
    check_equal(inst, "the number of groups", rhs.dims[group], groups)
    return whole.without_axis(len(left.batch + left.free) + right.free.index(group))
