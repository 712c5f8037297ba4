"""Computes a loop body's instructions for a block of steps at once.

The steps are one more axis. It comes last in an array of few elements, so that it fills the
vectors, and first in any other.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from insitu.analysis.access import keeps_position
from insitu.analysis.loops import Progression
from insitu.hlo import Builder, Instruction, Shape
from insitu.hlo.attributes import Padding, Range
from insitu.hlo.indexing import dot_attributes, dot_sides
from insitu.hlo.shape import S64, U64, Dims, other_axes
from insitu.passes.contraction import sum_of_products

FEW_ELEMENTS = 8

T = TypeVar("T")


def step_axis(shape: Shape) -> int:
    return shape.rank if shape.size <= FEW_ELEMENTS else 0


def inserted(items: Sequence[T], axis: int, item: T) -> tuple[T, ...]:
    return (*items[:axis], item, *items[axis:])


def can_batch(inst: Instruction, is_fixed: Callable[[Instruction], bool]) -> bool:
    """`is_fixed` says which values are the same in every step."""
    if inst.shape.is_tuple or not inst.shape.bytes:
        return False
    if inst.opcode in ("dynamic-slice", "gather"):
        fits_s64 = all(x.shape.dtype is not U64 for x in inst.operands[1:])
        return fits_s64 and is_fixed(inst.operands[0])
    if inst.opcode in ("pad", "reduce"):
        return is_fixed(inst.operands[1])
    return keeps_position(inst) or inst.opcode in _RULES


class Batch:
    """The block's values. `fixed` maps those that all steps share, and `arrays` the others."""

    def __init__(
        self,
        b: Builder,
        steps: int,
        first_step: Instruction,
        fixed: Mapping[Instruction, Instruction],
        positions: Mapping[Instruction, Progression],
    ) -> None:
        self.b, self.steps, self.first_step = b, steps, first_step
        self.fixed, self.positions = fixed, positions
        self.arrays: dict[Instruction, Instruction] = {}

    def shape_of(self, shape: Shape) -> Shape:
        return shape.with_dims(inserted(shape.dims, step_axis(shape), self.steps))

    def add(self, inst: Instruction) -> None:
        """Its operands must be here already."""
        self.b.origin = inst.origin
        rule = _RULES.get(inst.opcode, _elementwise)
        is_last = all(step_axis(x.shape) == x.shape.rank for x in (inst, *self.varying(inst)))
        result = rule(self, inst, is_last)
        given = inst.shape.rank if is_last else 0
        self.arrays[inst] = self.moved(result, given, step_axis(inst.shape))

    def varying(self, inst: Instruction) -> list[Instruction]:
        return [operand for operand in inst.operands if operand not in self.fixed]

    def operand(self, x: Instruction, is_last: bool) -> Instruction:
        axis = x.shape.rank if is_last else 0
        if x not in self.fixed:
            return self.moved(self.arrays[x], step_axis(x.shape), axis)
        dims = inserted(x.shape.dims, axis, self.steps)
        return self.b.broadcast(self.fixed[x], dims, other_axes(len(dims), [axis]))

    def moved(self, x: Instruction, source: int, target: int) -> Instruction:
        order = inserted(other_axes(x.shape.rank, [source]), target, source)
        return x if source == target else self.b.transpose(x, order)

    def with_steps(self, items: Sequence[T], item: T, is_last: bool) -> tuple[T, ...]:
        return inserted(items, len(items) if is_last else 0, item)


def _shifted(axes: Sequence[int], is_last: bool) -> Dims:
    return tuple(axis + (not is_last) for axis in axes)


def _elementwise(batch: Batch, inst: Instruction, is_last: bool) -> Instruction:
    shape = inst.shape.with_dims(batch.with_steps(inst.shape.dims, batch.steps, is_last))
    operands = [batch.operand(x, is_last) for x in inst.operands]
    return batch.b.op(inst.opcode, *operands, shape=shape, **inst.attrs)


def _along_axes(batch: Batch, inst: Instruction, is_last: bool) -> Instruction:
    arrays = inst.operands[:1] if inst.opcode == "reduce" else inst.operands
    operands = [batch.operand(x, is_last) for x in arrays]
    operands += [batch.fixed[x] for x in inst.operands[len(arrays) :]]
    attrs: dict[str, Any] = dict(inst.attrs, dimensions=_shifted(inst.attrs["dimensions"], is_last))
    return batch.b.op(inst.opcode, *operands, **attrs)


def _broadcast(batch: Batch, inst: Instruction, is_last: bool) -> Instruction:
    axis = inst.shape.rank if is_last else 0
    axes = batch.with_steps(_shifted(inst.attrs["dimensions"], is_last), axis, is_last)
    dims = inserted(inst.shape.dims, axis, batch.steps)
    return batch.b.broadcast(batch.operand(inst.operands[0], is_last), dims, axes)


def _transpose(batch: Batch, inst: Instruction, is_last: bool) -> Instruction:
    axis = inst.shape.rank if is_last else 0
    order = inserted(_shifted(inst.attrs["dimensions"], is_last), axis, axis)
    return batch.b.transpose(batch.operand(inst.operands[0], is_last), order)


def _slice(batch: Batch, inst: Instruction, is_last: bool) -> Instruction:
    ranges = batch.with_steps(inst.attrs["slice"], Range(0, batch.steps), is_last)
    return batch.b.op("slice", batch.operand(inst.operands[0], is_last), slice=ranges)


def _pad(batch: Batch, inst: Instruction, is_last: bool) -> Instruction:
    x, filler = batch.operand(inst.operands[0], is_last), batch.fixed[inst.operands[1]]
    padding = batch.with_steps(inst.attrs["padding"], Padding(0, 0, 0), is_last)
    return batch.b.op("pad", x, filler, padding=padding)


def _dynamic_slice(batch: Batch, inst: Instruction, is_last: bool) -> Instruction:
    b, (x, *starts), sizes = batch.b, inst.operands, inst.shape.dims
    axis = stepped_axis(x, starts, sizes, batch.fixed.__contains__, batch.positions)
    if axis is not None:
        rows = b.dynamic_slice(batch.fixed[x], *block_window(batch, starts, sizes, axis))
        if batch.positions[starts[axis]].step < 0:
            rows = b.op("reverse", rows, dimensions=(axis,))
        rows = b.reshape(rows, inserted(sizes, axis, batch.steps))
        return batch.moved(rows, axis, len(sizes) * is_last)
    wide = (b.convert(batch.operand(start, True), S64) for start in starts)
    return b.op(
        "gather",
        batch.fixed[x],
        b.concatenate([b.reshape(start, (1, batch.steps)) for start in wide], 0),
        offset_dims=_shifted(range(len(sizes)), is_last),
        collapsed_slice_dims=(),
        start_index_map=tuple(range(len(sizes))),
        index_vector_dim=0,
        slice_sizes=sizes,
    )


def stepped_axis(
    x: Instruction,
    starts: Sequence[Instruction],
    sizes: Dims,
    is_fixed: Callable[[Instruction], bool],
    positions: Mapping[Instruction, Progression],
) -> int | None:
    """The axis along which a window on `x` moves, if it goes to the next row in each step."""
    moving = [n for n, start in enumerate(starts) if not is_fixed(start)]
    if len(moving) != 1 or not (position := positions.get(starts[axis := moving[0]])):
        return None
    is_inside = position.bounds[0] >= 0 and position.bounds[1] < x.shape.dims[axis]
    return axis if is_inside and sizes[axis] == 1 == abs(position.step) else None


def block_window(
    batch: Batch, starts: Sequence[Instruction], sizes: Dims, axis: int
) -> tuple[list[Instruction], Dims]:
    """The corner and the sizes of all the rows that such a window visits in the block."""
    b, position = batch.b, batch.positions[starts[axis]]
    done, is_forward = b.convert(batch.first_step, S64), position.step > 0
    lowest = b.full(done.shape, position.first - (not is_forward) * (batch.steps - 1))
    start = b.op("add" if is_forward else "subtract", lowest, done)
    corner = [batch.fixed.get(given, start) for given in starts]
    return corner, (*sizes[:axis], batch.steps, *sizes[axis + 1 :])


def _gather(batch: Batch, inst: Instruction, is_last: bool) -> Instruction:
    attrs = inst.attrs.copy()
    attrs["index_vector_dim"] += 1
    attrs["offset_dims"] = _shifted(attrs["offset_dims"], False)
    attrs["start_indices_batching_dims"] = _shifted(attrs["start_indices_batching_dims"], False)
    x, indices = batch.fixed[inst.operands[0]], batch.operand(inst.operands[1], False)
    return batch.moved(batch.b.op("gather", x, indices, **attrs), 0, inst.shape.rank * is_last)


def _dot(batch: Batch, inst: Instruction, is_last: bool) -> Instruction:
    if is_last:
        return _sum_of_products(batch, inst)
    sides, moved, operands = dot_sides(inst), [], []
    varies = [x not in batch.fixed for x in inst.operands]
    for side, x, has_steps in zip(sides, inst.operands, varies, strict=True):
        operands.append(batch.operand(x, False) if has_steps else batch.fixed[x])
        new = side.moved(lambda axis: axis + 1) if has_steps else side
        moved.append(replace(new, batch=(0,) * all(varies) + new.batch))
    product = batch.b.op("dot", *operands, shape=inst.shape, **dot_attributes(inst, *moved))
    axis = 0 if all(varies) else len(sides[0].batch) + varies[1] * len(sides[0].free)
    return batch.moved(product, axis, 0)


def _sum_of_products(batch: Batch, inst: Instruction) -> Instruction:
    b, sides, factors = batch.b, dot_sides(inst), []
    summed = [inst.operands[0].shape.dims[axis] for axis in sides[0].contracting]
    dims, shared = (*summed, *inst.shape.dims, batch.steps), len(summed) + len(sides[0].batch)
    first = shared
    for x, side in zip(inst.operands, sides, strict=True):
        order = (*side.contracting, *side.batch, *side.free, x.shape.rank)
        axes = (*range(shared), *range(first, first + len(side.free)), len(dims) - 1)
        factors.append(b.broadcast(b.transpose(batch.operand(x, True), order), dims, axes))
        first += len(side.free)
    return sum_of_products(b, factors[0], factors[1], range(len(summed)))


_RULES: dict[str, Callable[[Batch, Instruction, bool], Instruction]] = {
    **dict.fromkeys(["reduce", "concatenate", "reverse"], _along_axes),
    "broadcast": _broadcast,
    "transpose": _transpose,
    "slice": _slice,
    "pad": _pad,
    "dynamic-slice": _dynamic_slice,
    "gather": _gather,
    "dot": _dot,
}
