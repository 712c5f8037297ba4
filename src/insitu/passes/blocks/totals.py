"""Sums of products over a block's steps, such as a weight's gradient, as one matrix product."""

from __future__ import annotations

from dataclasses import replace

from insitu.hlo import Instruction
from insitu.hlo.attributes import Attributes
from insitu.hlo.indexing import dot_attributes, dot_sides
from insitu.hlo.shape import array_shape
from insitu.passes.blocks.batching import Batch

_MOVES = ("reshape", "transpose", "slice", "negate")
MAX_DEPTH = 8


def _factors(inst: Instruction) -> list[Instruction] | None:
    """Those of a dot, or of an outer product."""
    if inst.opcode == "dot":
        return inst.operands
    if inst.opcode != "multiply" or any(x.opcode != "broadcast" for x in inst.operands):
        return None
    left, right = (x.attrs["dimensions"] for x in inst.operands)
    is_outer = left and right and sorted(left + right) == list(range(inst.shape.rank))
    return [x.operands[0] for x in inst.operands] if is_outer else None


def _products(term: Instruction, depth: int = 0) -> list[tuple[Instruction, bool]] | None:
    """The products of one form that a term adds up, each with whether it is subtracted."""
    if _factors(term):
        return [(term, False)]
    if term.opcode not in ("add", "subtract", "negate") or depth == MAX_DEPTH:
        return None
    found = []
    for n, operand in enumerate(term.operands):
        if not (part := _products(operand, depth + 1)):
            return None
        flips = term.opcode == ("negate", "subtract")[n]
        found += [(x, is_subtracted != flips) for x, is_subtracted in part]
    return found if all(_form(x) == _form(found[0][0]) for x, _ in found) else None


def _form(product: Instruction) -> object:
    shapes = [x.shape for x in _factors(product) or ()]
    return shapes, dot_sides(product) if product.opcode == "dot" else _outer_axes(product)


def _outer_axes(product: Instruction) -> list[int]:
    return [axis for x in product.operands for axis in x.attrs["dimensions"]]


def summed_operands(term: Instruction) -> list[Instruction] | None:
    """What `total` reads. None unless the term is made of sums, whose order is already free."""
    while term.opcode in _MOVES:
        term = term.operands[0]
    return [x for product, _ in _products(term) or () for x in _factors(product) or ()] or None


def total(batch: Batch, term: Instruction, counted: Instruction) -> Instruction:
    """The term's sum over the steps for which `counted` is true.

    A step's products stay next to each other, so those that cancel do so before the sum has grown.
    """
    b = batch.b
    if term.opcode in _MOVES:
        return b.clone(term, [total(batch, term.operands[0], counted)])
    products, b.origin = _products(term), term.origin
    assert products
    sides: list[list[Instruction]] = [[], []]
    for product, is_subtracted in products:
        for side, factor in zip(sides, _factors(product) or (), strict=True):
            steps = batch.operand(factor, is_last=False)
            steps = b.op("negate", steps) if is_subtracted and side is sides[0] else steps
            mask = b.broadcast(counted, steps.shape.dims, [0])
            steps = b.select(mask, steps, b.full(steps.shape, 0))
            side.append(b.reshape(steps, (batch.steps, 1, *factor.shape.dims)))
    first, joined = products[0][0], [b.concatenate(side, 1) for side in sides]
    operands = [b.reshape(x, (batch.steps * len(products), *x.shape.dims[2:])) for x in joined]
    if first.opcode == "multiply":
        attrs = Attributes(lhs_contracting_dims=(0,), rhs_contracting_dims=(0,))
        axes = _outer_axes(first)
        product = b.op("dot", *operands, shape=array_shape(term.shape.dtype), **attrs)
        return b.transpose(product, map(axes.index, range(len(axes))))
    moved = (side.moved(lambda axis: axis + 1) for side in dot_sides(first))
    summed = (replace(side, contracting=(0, *side.contracting)) for side in moved)
    return b.op("dot", *operands, shape=term.shape, **dot_attributes(first, *summed))
