"""Multiplies by chosen matrices of a stack, as in `x @ experts[chosen]`, without copying them."""

from __future__ import annotations

import math

from insitu.hlo import Builder, Instruction
from insitu.hlo.builder import Values
from insitu.hlo.indexing import dot_sides
from insitu.hlo.shape import Dims
from insitu.passes.rewrite import Rewriter

MIN_MATRIX_ELEMENTS = 16 * 1024
MAX_SUMMED_MATRICES = 64  # A longer chain of sums would drift.


def chosen_from(x: Instruction) -> Instruction | None:
    """The gather of whole, large rows that `x` is, or is converted from."""
    gather = x.operands[0] if x.opcode == "convert" else x
    if gather.opcode != "gather" or not gather.shape.size:
        return None
    attrs, row = gather.attrs, gather.operands[0].shape.dims[1:]
    lead = gather.shape.rank - len(row)
    is_take = attrs["start_index_map"] == attrs["collapsed_slice_dims"] == (0,)
    is_take &= attrs["offset_dims"] == tuple(range(lead, gather.shape.rank))
    is_whole = attrs["slice_sizes"] == (1, *row) and math.prod(row) >= MIN_MATRIX_ELEMENTS
    return gather if is_take and is_whole else None


def one_matrix_at_a_time(b: Rewriter, inst: Instruction) -> Instruction | None:
    for number, x in enumerate(inst.operands):
        gather = chosen_from(x)
        if gather and b.has_one_use(x) and b.has_one_use(gather) and inst.shape.size:
            lead = x.shape.dims[: x.shape.rank + 1 - gather.operands[0].shape.rank]
            summed = (lead[n] for n in dot_sides(inst)[number].contracting if n < len(lead))
            if math.prod(summed) <= MAX_SUMMED_MATRICES:
                return _loop(b, inst, number, gather, lead)
    return None


def _loop(
    b: Builder, dot: Instruction, number: int, gather: Instruction, lead: Dims
) -> Instruction:
    sides, count = dot_sides(dot), math.prod(lead)
    ours, theirs = sides[number], sides[1 - number]
    first_free = len(ours.batch) + number * len(theirs.free)
    # For each axis of the other operand and of the result, the gathered axis that it goes with.
    in_other = dict(
        zip(theirs.batch + theirs.contracting, ours.batch + ours.contracting, strict=True)
    )
    in_result = dict(enumerate(ours.batch)) | dict(enumerate(ours.free, first_free))

    def step(b: Builder, values: Values) -> Values:
        at, result, stack, chosen, other = values
        rests = (b.op("divide", at, b.index(math.prod(lead[n + 1 :]))) for n in range(len(lead)))
        places = {n: b.op("remainder", x, b.index(lead[n])) for n, x in enumerate(rests)}

        def part(x: Instruction, axes: dict[int, int]) -> Instruction:
            given = [places.get(axes.get(n, -1)) for n in range(x.shape.rank)]
            sizes = (1 if place else n for place, n in zip(given, x.shape.dims, strict=True))
            return b.dynamic_slice(x, [place or b.index(0) for place in given], sizes)

        index, row = b.row(chosen, at), stack.shape.dims[1:]
        matrix = b.dynamic_slice(stack, [index, *[b.full(index.shape, 0)] * len(row)], (1, *row))
        matrix = b.reshape(
            b.convert(matrix, dot.operands[number].shape.dtype), (*[1] * len(lead), *row)
        )
        operands = [matrix, part(other, in_other)][:: -1 if number else 1]
        product, old = b.op("dot", *operands, shape=dot.shape, **dot.attrs), part(result, in_result)
        new = b.op("add", old, product) if places.keys() & ours.contracting else product
        return [
            b.op("add", at, b.index(1)),
            b.with_slice(result, new, *old.operands[1:]),
        ]

    invariants = [
        gather.operands[0],
        b.reshape(gather.operands[1], [count]),
        dot.operands[1 - number],
    ]
    state = [b.index(0), b.full(dot.shape, 0)]
    return b.loop(state, invariants, lambda b, xs: b.compare("LT", xs[0], b.index(count)), step)[1]
