"""`ragged-dot`, in which each group of the left operand's rows has a product of its own."""

from __future__ import annotations

import math

from insitu.hlo import Builder, Instruction
from insitu.hlo.attributes import Attributes, WindowDim
from insitu.hlo.builder import Values, build
from insitu.hlo.indexing import dot_sides, group_size_axes
from insitu.hlo.shape import S64, Dims, array_shape, other_axes
from insitu.passes.expand.narrow_types import summing_type
from insitu.passes.expand.terms import Term
from insitu.passes.rewrite import Rewriter, Rules

MIN_TILE_ROWS, MAX_TILE_ROWS = 4, 192
MIN_TILE_PRODUCTS = 4096  # Fewer do not pay for a trip of the loop.


def _ends(b: Builder, sizes: Instruction) -> Instruction:
    scalar, groups = array_shape(S64), sizes.shape.dims[-1]
    add = build([scalar, scalar], lambda b, xs: b.op("add", *xs), "add", b.origin)
    window = (*[WindowDim(1)] * (sizes.shape.rank - 1), WindowDim(groups, 1, groups - 1))
    return b.op("reduce-window", sizes, b.full(scalar, 0), window=window, to_apply=add)


def _dot(
    b: Builder, like: Instruction, lhs: Instruction, rhs: Instruction, left: Dims, right: Dims
) -> Instruction:
    axes = Attributes(lhs_contracting_dims=left, rhs_contracting_dims=right)
    axes["lhs_batch_dims"], axes["rhs_batch_dims"] = (side.batch for side in dot_sides(like))
    shape = like.shape.with_dtype(summing_type(like.shape.dtype))
    return b.op("dot", lhs, rhs, shape=shape, **axes)


def _starts(b: Builder, x: Instruction, axis: int, at: Instruction) -> Values:
    return [at if n == axis else b.full(at.shape, 0) for n in range(x.shape.rank)]


def _part(b: Builder, x: Instruction, axis: int, at: Instruction, size: int) -> Instruction:
    sizes = (size if n == axis else old for n, old in enumerate(x.shape.dims))
    return b.dynamic_slice(x, _starts(b, x, axis, at), sizes)


def tile_by_tile(b: Rewriter, inst: Instruction) -> Instruction | None:
    """A loop over tiles of rows. Each serves one group, so at most half of its work is wasted."""
    (lhs, rhs, sizes), (left, right) = inst.operands, dot_sides(inst)
    (axis,), groups = inst.attrs["lhs_ragged_dims"], sizes.shape.dims[-1]
    rows, is_stacked = lhs.shape.dims[axis], axis in left.contracting
    height = min(max(-(-rows // groups), MIN_TILE_ROWS), MAX_TILE_ROWS, rows)
    columns = math.prod(rhs.shape.dims[n] for n in right.free) // (1 if is_stacked else groups)
    if axis in left.batch or sizes.shape.rank > 1 or groups <= 2:
        return None
    if not rows or lhs.shape.size // rows * height * columns < MIN_TILE_PRODUCTS:
        return None

    def step(b: Builder, values: Values) -> Values:
        row, result, lhs, rhs, ends, _ = values
        first, each_end = Term(b, row), Term(b, ends)
        is_done = each_end < (first + 1).spread(ends.shape.dims)
        group = b.reduce("add", is_done.convert(S64).inst, [0], 0)
        end = b.reduce("minimum", is_done.select(rows, each_end).inst, [0], rows)
        start = first.apply("minimum", rows - height)
        stop = (first + height).apply("minimum", Term(b, end))

        def in_group(x: Instruction, along: int, otherwise: Term | int) -> Instruction:
            dims = x.shape.dims
            places = Term(b, b.iota(array_shape(S64, dims), along)) + start.spread(dims)
            is_inside = (places >= first.spread(dims)) & (places < stop.spread(dims))
            return is_inside.select(Term(b, x), otherwise).inst

        tile = _part(b, lhs, axis, start.inst, height)
        if is_stacked:
            other = right.contracting[left.contracting.index(axis)]
            x = in_group(tile, axis, 0)
            y = in_group(_part(b, rhs, other, start.inst, height), other, 0)
            old = _part(b, result, 0, group, 1)
            product = _dot(b, inst, x, y, left.contracting, right.contracting)
            new, place = b.op("add", old, b.reshape(product, old.shape.dims)), (0, group)
        else:
            weights = _part(b, rhs, inst.attrs["rhs_group_dims"][0], group, 1)
            along = len(left.batch) + left.free.index(axis)
            old = _part(b, result, along, start.inst, height)
            product = _dot(b, inst, tile, weights, left.contracting, right.contracting)
            new = in_group(b.reshape(product, old.shape.dims), along, Term(b, old))
            place = along, start.inst
        return [stop.inst, b.with_slice(result, new, *_starts(b, result, *place))]

    ends = _ends(b, b.convert(sizes, S64))
    last = Term(b, b.reduce("maximum", ends, [0], 0)).apply("minimum", rows).inst
    state = [
        b.full(last.shape, 0),
        b.full(inst.shape.with_dtype(summing_type(inst.shape.dtype)), 0),
    ]
    done = b.loop(state, [lhs, rhs, ends, last], lambda b, xs: b.compare("LT", xs[0], xs[-1]), step)
    return b.convert(done[1], inst.shape.dtype)


def all_at_once(b: Rewriter, inst: Instruction) -> Instruction:
    """The left operand once for each group, with zeros outside that group."""
    (lhs, rhs, sizes), (left, right) = inst.operands, dot_sides(inst)
    (axis,), groups = inst.attrs["lhs_ragged_dims"], sizes.shape.dims[-1]

    def product(x: Instruction, ours: Dims = (), theirs: Dims = ()) -> Instruction:
        total = _dot(b, inst, x, rhs, left.contracting + ours, right.contracting + theirs)
        return b.convert(total, inst.shape.dtype)

    if axis in left.batch:
        return product(lhs)
    sizes, rank, dims = b.convert(sizes, S64), lhs.shape.rank, (*lhs.shape.dims, groups)
    rows = Term(b, b.iota(array_shape(S64, dims), axis))
    axes = (*group_size_axes(inst), rank)
    end, size = (Term(b, b.broadcast(x, dims, axes)) for x in (_ends(b, sizes), sizes))
    copies = Term(b, b.broadcast(lhs, dims, range(rank)))
    masked = ((rows < end) & (rows >= end - size)).select(copies, 0).inst
    if axis in left.free:
        return product(masked, (rank,), inst.attrs["rhs_group_dims"])
    result, group_axis = product(masked), len(left.batch + left.free)
    return b.transpose(result, (group_axis, *other_axes(result.shape.rank, [group_axis])))


RULES: Rules = {"ragged-dot": [tile_by_tile, all_at_once]}
