"""Shape rules of operations that move, look up or replace elements."""

from __future__ import annotations

from collections.abc import Sequence

from insitu.hlo.indexing import Windows, scatter_operands, windows_of
from insitu.hlo.infer.checks import (
    check_axes,
    check_bits_carry_over,
    check_combiner,
    check_equal,
    declared_array,
    one_axis,
    one_or_tuple,
    require,
    same_dims,
    shapes_of,
)
from insitu.hlo.ir import HloError, Instruction
from insitu.hlo.shape import Dims, Shape


def broadcast(inst: Instruction) -> Shape:
    operand, axes = inst.operands[0].shape, inst.attrs["dimensions"]
    check_axes(inst, axes, inst.shape.rank)
    check_equal(inst, "the operand", operand, operand.with_dims(inst.shape.dims[a] for a in axes))
    return operand.with_dims(inst.shape.dims)


def reshape(inst: Instruction) -> Shape:
    operand = inst.operands[0].shape
    check_equal(inst, "the number of elements", inst.shape.size, operand.size)
    return operand.with_dims(inst.shape.dims)


def transpose(inst: Instruction) -> Shape:
    operand, axes = inst.operands[0].shape, inst.attrs["dimensions"]
    check_equal(inst, "the sorted permutation", sorted(axes), list(range(operand.rank)))
    return operand.with_dims(operand.dims[axis] for axis in axes)


def reverse(inst: Instruction) -> Shape:
    check_axes(inst, inst.attrs["dimensions"], inst.operands[0].shape.rank)
    return inst.operands[0].shape


def iota(inst: Instruction) -> Shape:
    check_axes(inst, (inst.attrs["iota_dimension"],), inst.shape.rank)
    return inst.shape


def static_slice(inst: Instruction) -> Shape:
    operand, ranges = inst.operands[0].shape, inst.attrs["slice"]
    check_equal(inst, "the number of ranges", len(ranges), operand.rank)
    for (start, limit, stride), size in zip(ranges, operand.dims, strict=True):
        if not (0 <= start <= limit <= size and stride > 0):
            raise HloError(inst, f"[{start}:{limit}:{stride}] does not fit a dimension of {size}")
    return operand.with_dims(len(range(*r)) for r in ranges)


def concatenate(inst: Instruction) -> Shape:
    first = inst.operands[0].shape
    axis = one_axis(inst, first.rank)
    for shape in shapes_of(inst.operands):
        check_equal(inst, "an operand's rank", shape.rank, first.rank)
        check_equal(inst, "an operand", shape, first.resized(axis, shape.dims[axis]))
    return first.resized(axis, sum(x.shape.dims[axis] for x in inst.operands))


def pad(inst: Instruction) -> Shape:
    operand, filler = shapes_of(inst.operands)
    padding = inst.attrs["padding"]
    check_equal(inst, "the padding value", filler, operand.with_dims(()))
    check_equal(inst, "the number of padded dimensions", len(padding), operand.rank)
    dims = [
        p.low + p.high + size + max(size - 1, 0) * p.interior
        for p, size in zip(padding, operand.dims, strict=True)
    ]
    require(inst, all(n >= 0 for n in [*dims, *(p.interior for p in padding)]), "negative size")
    return operand.with_dims(dims)


def _check_window_fits(inst: Instruction, sizes: Dims, operand: Shape) -> None:
    if len(sizes) != operand.rank:
        raise HloError(inst, f"a slice of {list(sizes)} must have the same rank as {operand}")
    if not all(0 <= size <= limit for size, limit in zip(sizes, operand.dims, strict=True)):
        raise HloError(inst, f"a slice of {list(sizes)} does not fit in {operand}")


def _check_starts(inst: Instruction, starts: Sequence[Instruction]) -> None:
    check_equal(inst, "the number of start indices", len(starts), inst.operands[0].shape.rank)
    if any(start.shape.rank or not start.shape.dtype.is_integer for start in starts):
        raise HloError(inst, "start indices must be integer scalars")


def dynamic_slice(inst: Instruction) -> Shape:
    operand, sizes = inst.operands[0].shape, inst.attrs["dynamic_slice_sizes"]
    _check_window_fits(inst, sizes, operand)
    _check_starts(inst, inst.operands[1:])
    return operand.with_dims(sizes)


def dynamic_update_slice(inst: Instruction) -> Shape:
    target, update = shapes_of(inst.operands[:2])
    check_equal(inst, "the update's type", update.dtype, target.dtype)
    _check_window_fits(inst, update.dims, target)
    _check_starts(inst, inst.operands[2:])
    return target


def _windowed_dims(inst: Instruction, w: Windows, indices: Shape, window_dims: Dims) -> Dims:
    operand = inst.operands[0].shape
    require(inst, indices.dtype.is_integer, "indices must be integers")
    check_axes(inst, (w.vector_axis,), indices.rank + 1)
    check_axes(inst, w.dropped_axes + w.operand_batching, operand.rank)
    check_axes(inst, w.start_axes + w.operand_batching, operand.rank)
    check_axes(inst, w.indices_batching, indices.rank)
    require(inst, w.vector_axis not in w.indices_batching, "index vectors cannot be a batch")
    components = (*indices.dims, 1)[w.vector_axis]
    check_equal(inst, "the length of an index vector", components, len(w.start_axes))
    batch = [indices.dims[axis] for axis in w.indices_batching]
    check_equal(inst, "the indices' batch", batch, [operand.dims[a] for a in w.operand_batching])
    check_equal(inst, "the number of window dimensions", len(w.window_axes), len(w.spanned_axes))
    check_axes(inst, w.window_axes, len(w.window_axes) + len(w.indices_axes))
    dims = dict(zip(w.window_axes, window_dims, strict=True))
    dims.update(zip(w.batch_axes, (indices.dims[axis] for axis in w.indices_axes), strict=True))
    return tuple(dims[axis] for axis in range(len(dims)))


def gather(inst: Instruction) -> Shape:
    operand, indices = shapes_of(inst.operands)
    w, sizes = windows_of(inst), inst.attrs["slice_sizes"]
    _check_window_fits(inst, sizes, operand)
    dims = _windowed_dims(inst, w, indices, tuple(sizes[axis] for axis in w.spanned_axes))
    require(inst, 0 in dims or w.sizes(dims) == sizes, "a collapsed slice size must be 1")
    return operand.with_dims(dims)


def scatter(inst: Instruction) -> Shape:
    require(inst, len(inst.operands) % 2, "needs targets, indices, and an update for each target")
    (targets, indices, updates), w = scatter_operands(inst), windows_of(inst)
    same_dims(inst, targets)
    dims = same_dims(inst, updates)
    check_axes(inst, w.window_axes, len(dims))
    expected = _windowed_dims(inst, w, indices.shape, tuple(dims[axis] for axis in w.window_axes))
    check_equal(inst, "updates", shapes_of(updates), [t.shape.with_dims(expected) for t in targets])
    if targets[0].shape.size:
        _check_window_fits(inst, w.sizes(dims), targets[0].shape)
    check_combiner(inst, inst.attrs["to_apply"], targets)
    return one_or_tuple(shapes_of(targets))


def bitcast(inst: Instruction) -> Shape:
    check_bits_carry_over(inst)
    operand = inst.operands[0].shape
    check_equal(inst, "the number of bits", *(x.size * x.dtype.bits for x in (inst.shape, operand)))
    return declared_array(inst, inst.shape, ["pred", "signed", "unsigned", "float", "complex"])
