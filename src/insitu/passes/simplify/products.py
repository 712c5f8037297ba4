"""Dots and reductions."""

from __future__ import annotations

import math
from itertools import pairwise

from insitu.analysis.registers import runs_in_registers
from insitu.hlo import Instruction, Kind, kind_of
from insitu.hlo.indexing import dot_attributes, dot_sides, fold_operands
from insitu.hlo.ops import PRODUCTS
from insitu.hlo.shape import PRED, Dims
from insitu.passes.contraction import sum_of_products
from insitu.passes.patterns import is_scalar_code, map_scalars
from insitu.passes.rewrite import Rewriter, Rules

MIN_UNSTORED_ELEMENTS = 4096

MAX_STACKED = 16


def _size(x: Instruction, axes: Dims) -> int:
    return math.prod(x.shape.dims[axis] for axis in axes)


def operands_in_result_type(b: Rewriter, inst: Instruction) -> Instruction | None:
    dtype = inst.shape.dtype
    if all(operand.shape.dtype is dtype for operand in inst.operands):
        return None
    return b.clone(inst, [b.convert(operand, dtype) for operand in inst.operands])


def dot_without_sum(b: Rewriter, inst: Instruction) -> Instruction | None:
    sides, dims = dot_sides(inst), inst.shape.dims
    if _size(inst.operands[0], sides[0].contracting) != 1:
        return None
    batch = list(range(len(sides[0].batch)))
    factors, first = [], len(batch)
    for x, side in zip(inst.operands, sides, strict=True):
        axes = batch + list(range(first, first + len(side.free)))
        ordered = b.transpose(x, side.batch + side.free + side.contracting)
        factors.append(b.broadcast(b.reshape(ordered, (dims[a] for a in axes)), dims, axes))
        first += len(side.free)
    return b.op("multiply", *factors)


def dot_with_vectors(b: Rewriter, inst: Instruction) -> Instruction | None:
    """Such a dot reads each element of its other operand once.

    As a reduction it can absorb the work that makes that operand, which then is never stored.
    """
    (side, x), (other, y) = sorted(
        zip(dot_sides(inst), inst.operands, strict=True), key=lambda pair: -pair[1].shape.size
    )
    if _size(y, other.free) > 1 or runs_in_registers(inst) or inst.shape.dtype is PRED:
        return None
    made = x.operands[0] if x.opcode == "convert" else x  # A product can widen as it reads.
    is_made_for_it = kind_of(made) is Kind.ELEMENTWISE and b.has_one_use(x) and b.has_one_use(made)
    if _size(x, side.free) > 1 and not (is_made_for_it and x.shape.size >= MIN_UNSTORED_ELEMENTS):
        return None
    pairs = dict(zip(side.batch + side.contracting, other.batch + other.contracting, strict=True))
    axes = sorted(pairs)
    ordered = b.transpose(y, [*map(pairs.__getitem__, axes), *other.free])
    spread = b.broadcast(b.reshape(ordered, (x.shape.dims[n] for n in axes)), x.shape.dims, axes)
    total = sum_of_products(b, x, spread, sorted(side.contracting))
    kept = side.batch + side.free
    return b.reshape(b.transpose(total, map(sorted(kept).index, kept)), inst.shape.dims)


def transposed_operand(b: Rewriter, inst: Instruction) -> Instruction | None:
    """A dot can name other axes instead. A transpose outside its loop would be a copy."""
    operands, sides = list(inst.operands), list(dot_sides(inst))
    for number, given in enumerate(operands):
        x = given.operands[0] if given.opcode == "convert" else given
        order = x.attrs["dimensions"] if x.opcode == "transpose" else None
        if order and all(order[m] < order[n] for m, n in pairwise(sides[number].free)):
            operands[number] = b.convert(x.operands[0], given.shape.dtype)
            sides[number] = sides[number].moved(order.__getitem__)
            return b.op("dot", *operands, shape=inst.shape, **dot_attributes(inst, *sides))
    return None


def transposed_product(b: Rewriter, inst: Instruction) -> Instruction | None:
    """The gradient of a weight arrives as a product and a transpose."""
    (x,), order = inst.operands, inst.attrs["dimensions"]
    if x.opcode not in PRODUCTS or not b.has_one_use(x):
        return None
    if x.opcode == "convolution":
        labels = x.attrs["dim_labels"]
        moved = labels._replace(out=tuple(map(order.index, labels.out)))
        return b.op("convolution", *x.operands, shape=inst.shape, **x.attrs | {"dim_labels": moved})
    left, right = dot_sides(x)
    first, second = len(left.batch), len(left.batch) + len(left.free)
    if order != (*range(first), *range(second, len(order)), *range(first, second)):
        return None
    return b.op("dot", *x.operands[::-1], shape=inst.shape, **dot_attributes(x, right, left))


def reduce_one_element(b: Rewriter, inst: Instruction) -> Instruction | None:
    count, combine = len(inst.operands) // 2, inst.attrs["to_apply"]
    inputs, initial = inst.operands[:count], inst.operands[count:]
    result = inst.shape.leaves()[0][1]
    if inputs[0].shape.size != result.size or not is_scalar_code(combine):
        return None
    given = [b.broadcast(x, result.dims) for x in initial]
    values = map_scalars(b, combine, given + [b.reshape(x, result.dims) for x in inputs])
    return b.op("tuple", *values) if inst.shape.is_tuple else values[0]


def reduce_stacked_arrays(b: Rewriter, inst: Instruction) -> Instruction | None:
    """A few arrays that are stacked only to be folded, as by `jnp.select`, are combined in turn."""
    (inputs, initial), combine = fold_operands(inst), inst.attrs["to_apply"]
    stack, axes, dims = inputs[0], inst.attrs["dimensions"], inst.shape.leaves()[0][1].dims
    if stack.opcode != "concatenate" or stack.attrs["dimensions"] != axes:
        return None
    count = stack.shape.dims[axes[0]]
    if count != len(stack.operands) or count > MAX_STACKED or not is_scalar_code(combine):
        return None
    values = [b.broadcast(x, dims) for x in initial]
    for n in range(count):
        parts = [b.reshape(b.slice_axis(x, axes[0], n, n + 1), dims) for x in inputs]
        values = map_scalars(b, combine, values + parts)
    return b.result(inst, values)


RULES: Rules = {
    "dot": [operands_in_result_type, transposed_operand, dot_without_sum, dot_with_vectors],
    "transpose": [transposed_product],
    "convolution": [operands_in_result_type],
    "reduce": [reduce_one_element, reduce_stacked_arrays],
}
