"""Operations on an array that is held as one *plane* for each place in its short last axes."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from insitu.analysis.access import keeps_position
from insitu.hlo import Builder, Instruction
from insitu.hlo.attributes import Range
from insitu.hlo.indexing import dot_sides
from insitu.hlo.shape import F32, F64, PRED, Array, Dims
from insitu.passes.patterns import is_scalar_code, map_scalars

MAX_SHORT_AXIS, MAX_PLANES, MIN_LONG_AXIS = 7, 16, 16
PlanesOf = Callable[[Instruction, int], Array]


def long_rank(dims: Dims) -> int | None:
    """How many axes come before the short ones, if the array divides that way."""
    rank = len(dims)
    while rank and dims[rank - 1] <= MAX_SHORT_AXIS:
        rank -= 1
    fits = rank and dims[rank - 1] >= MIN_LONG_AXIS and 0 < math.prod(dims[rank:]) <= MAX_PLANES
    return rank if fits else None


def plane_rank(inst: Instruction) -> int | None:
    """The rank of the result's planes, if the instruction can be done plane by plane."""
    if inst.shape.is_tuple or not inst.operands or inst.operands[0].shape.is_tuple:
        return None
    opcode, axes, given = inst.opcode, inst.attrs.get("dimensions", ()), inst.operands[0].shape.dims
    rank = long_rank(given if opcode == "reduce" else inst.shape.dims)
    if rank is None:
        return None
    if opcode == "reduce":
        return rank - sum(a < rank for a in axes) if is_scalar_code(inst.called[0]) else None
    if opcode == "dot":
        return rank if _shared_axes(inst, rank) and inst.shape.dtype is not PRED else None
    if opcode == "reshape":
        return rank if given[:rank] == inst.shape.dims[:rank] else None
    if opcode == "transpose":
        return rank if max(axes[:rank]) < rank else None
    if opcode in ("slice", "concatenate"):
        return rank if all(long_rank(x.shape.dims) == rank for x in inst.operands) else None
    return rank if opcode == "broadcast" or keeps_position(inst) else None


def _shared_axes(dot: Instruction, rank: int) -> bool:
    """Whether the long axes are a batch, or rows of the left side that meet one small matrix."""
    (left, right), (x, y), long = dot_sides(dot), dot.operands, tuple(range(rank))
    if long_rank(x.shape.dims) != rank:
        return False
    if left.batch:
        return left.batch[:rank] == right.batch[:rank] == long and long_rank(y.shape.dims) == rank
    return left.free[:rank] == long and y.shape.size <= MAX_PLANES


def each(function: Callable[..., Instruction], *arrays: Array) -> Array:
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


def slices_of(b: Builder, x: Instruction, rank: int) -> Array:
    long, short = x.shape.dims[:rank], x.shape.dims[rank:]
    planes = np.empty(short, object)
    for place in np.ndindex(short):
        ranges = (*(Range(0, size) for size in long), *(Range(n, n + 1) for n in place))
        planes[place] = b.reshape(b.op("slice", x, slice=ranges), long)
    return planes


def joined(b: Builder, planes: Array) -> Instruction:
    if not planes.ndim:
        only: Instruction = planes.item()
        return only
    long = planes.flat[0].shape.dims
    columns = [b.reshape(plane, (*long, 1)) for plane in planes.flat]
    return b.reshape(b.concatenate(columns, len(long)), (*long, *planes.shape))


def compute(b: Builder, inst: Instruction, rank: int, planes_of: PlanesOf) -> Array:
    """The planes of a result. `planes_of` gives an operand's, of the rank that it is asked for."""
    opcode, (x, *_), axes = inst.opcode, inst.operands, inst.attrs.get("dimensions", ())
    long, short = inst.shape.dims[:rank], inst.shape.dims[rank:]
    if opcode == "reduce":
        return _reduce(b, inst, planes_of)
    if opcode == "dot":
        return _dot(b, inst, rank, planes_of)
    if opcode == "broadcast":
        kept = [axis for axis in axes if axis < rank]
        planes = each(lambda plane: b.broadcast(plane, long, kept), planes_of(x, len(kept)))
        sizes = [size if rank + n in axes else 1 for n, size in enumerate(short)]
        return np.broadcast_to(planes.reshape(sizes), short)
    given = [planes_of(operand, rank) for operand in inst.operands]
    if opcode == "reshape":
        return given[0].reshape(short)
    if opcode == "transpose":
        planes = given[0].transpose([axis - rank for axis in axes[rank:]])
        return each(lambda plane: b.transpose(plane, axes[:rank]), planes)
    if opcode == "slice":
        ranges = inst.attrs["slice"]
        planes = given[0]
        for axis, taken in enumerate(ranges[rank:]):
            planes = planes.take(range(*taken), axis)
        return each(lambda plane: b.op("slice", plane, slice=ranges[:rank]), planes)
    if opcode == "concatenate" and axes[0] >= rank:
        return np.concatenate(given, axes[0] - rank)
    shape = inst.shape.with_dims(long)
    return each(lambda *planes: b.op(opcode, *planes, shape=shape, **inst.attrs), *given)


def _plus(b: Builder, total: Instruction, product: Instruction) -> Instruction:
    if product.shape.dtype in (F32, F64):
        return b.op("multiply-add", *product.operands, total)
    return b.op("add", total, product)


def _reduce(b: Builder, inst: Instruction, planes_of: PlanesOf) -> Array:
    (x, initial), axes, combine = inst.operands, inst.attrs["dimensions"], inst.attrs["to_apply"]
    rank = long_rank(x.shape.dims) or 0
    short = [axis - rank for axis in axes if axis >= rank]
    planes = np.moveaxis(planes_of(x, rank), short, range(len(short)))
    terms = planes.reshape(-1, *planes.shape[len(short) :])
    along, start = tuple(axis for axis in axes if axis < rank), joined(b, planes_of(initial, 0))

    def combined(earlier: Instruction, term: Instruction) -> Instruction:
        if "contraction" not in combine.root.attrs:
            return map_scalars(b, combine, [earlier, term])[0]
        return (
            _plus(b, earlier, term) if "contraction" in term.attrs else b.op("add", earlier, term)
        )

    def total(*parts: Instruction) -> Instruction:
        folded = reduce(combined, parts)
        return b.op("reduce", folded, start, dimensions=along, to_apply=combine)

    return each(total, *(terms[n, ...] for n in range(len(terms))))


def _dot(b: Builder, inst: Instruction, rank: int, planes_of: PlanesOf) -> Array:
    (left, right), long = dot_sides(inst), inst.shape.dims[:rank]

    def factors(x: Instruction, own: int, *groups: Dims) -> Array:
        """With one axis for each group of the short ones."""
        planes = each(lambda p: b.broadcast(p, long, range(own)), planes_of(x, own))
        short = [[axis - own for axis in group if axis >= own] for group in groups]
        sizes = [math.prod(planes.shape[axis] for axis in group) for group in short]
        return planes.transpose([axis for group in short for axis in group]).reshape(sizes)

    (x, y), shared = inst.operands, rank if left.batch else 0
    xs = factors(x, rank, left.contracting, left.batch, left.free, ())
    ys = factors(y, shared, right.contracting, right.batch, (), right.free)
    products = each(partial(b.op, "multiply"), xs, ys)
    total: Array = reduce(partial(each, partial(_plus, b)), products)
    return total.reshape(inst.shape.dims[rank:])
