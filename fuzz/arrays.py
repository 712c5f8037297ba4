"""Rules that make an array of a given shape. Floats hold small integers, so no order rounds."""

import math

from insitu.hlo.attributes import Padding, Range
from insitu.hlo.builder import build
from insitu.hlo.shape import DTYPES, F32, S8, S32, U8, U32, U64, array_shape, other_axes

_RARER = ["and", "or", "remainder", "divide", "shift-left", "shift-right-arithmetic"]


def tamed(s, x):
    """Keeps floats from growing until they round. Integers may wrap."""
    if not x.shape.dtype.is_float:
        return x
    if s.chance(0.25):  # 4 tanh(n) is nowhere near a tie.
        scaled = s.op("multiply", s.op("tanh", x), s.full(x.shape, 4))
        return s.op("round-nearest-even", scaled)
    return s.op("minimum", s.op("maximum", x, s.full(x.shape, -5)), s.full(x.shape, 6))


def ordinary(s, x):
    """Without NaN, infinities or negative zero, which have no agreed place in an order."""
    if not x.shape.dtype.is_float:
        return x
    usable = s.op("and", s.op("is-finite", x), s.compare("NE", x, s.full(x.shape, 0)))
    return s.select(usable, x, s.full(x.shape, 0))


def combined(s, x, y):
    opcodes = ["add", "add", "add", "subtract", "subtract", "multiply", "maximum", "minimum"]
    if x.shape.dtype.is_integer:
        opcodes += ["xor", "xor", s.rng.choice(_RARER)]
    result = s.op(s.rng.choice(opcodes), *s.shuffled([x, y]))
    return tamed(s, result) if result.opcode == "multiply" or s.chance(0.1) else result


def binary(s, shape):
    x = s.array(shape)
    return combined(s, x, s.other_than(x))


def unary(s, shape):
    x = s.array(shape)
    if s.chance(0.6) or shape.dtype.kind == "unsigned":
        return combined(s, x, s.full(shape, s.rng.randrange(4)))
    return s.op(s.rng.choice(["negate", "abs", "sign"]), x)


def select(s, shape):
    x = s.array(shape)
    return s.select(s.mask(shape.dims), x, s.other_than(x))


def convert(s, shape):
    if s.chance(0.3):
        return s.convert(s.mask(shape.dims), shape.dtype)
    return s.cast(s.array(shape.with_dtype(s.rng.choice(s.theme.dtypes))), shape.dtype)


def generated(s, shape):
    if shape.rank and s.chance(0.3) and max(shape.dims) < 128:
        return s.iota(shape, s.rng.randrange(shape.rank))
    return (
        s.literal(shape)
        if shape.size < 300 and s.chance(0.5)
        else s.full(shape, s.rng.randrange(2))
    )


def piece(s, shape):
    return s.piece(shape)


def changed(s, shape):
    return s.changed(s.array(shape))


def broadcast(s, shape):
    if not shape.rank:
        return None
    axes = s.subset(shape.rank, s.rng.randrange(shape.rank))
    return s.broadcast(s.array(shape.with_dims(shape.dims[n] for n in axes)), shape.dims, axes)


def transpose(s, shape):
    axes = s.shuffled(range(shape.rank))
    dims = [shape.dims[axes.index(n)] for n in range(shape.rank)]
    return s.transpose(s.array(shape.with_dims(dims)), axes) if shape.rank > 1 else None


def piece_of_transpose(s, shape):
    whole = shape.with_dims(size + s.rng.choice([0, 3, 20]) for size in shape.dims)
    return (
        s.read(transpose(s, whole), shape.dims) if shape.rank > 1 and s.fits(whole.dims) else None
    )


def refactored(s, dims):
    """Other dimensions with the same product."""
    size = math.prod(dims)
    factor = s.rng.choice([n for n in range(1, 20) if size % n == 0])
    options = [[size], s.shuffled(dims), s.shuffled([factor, size // factor])]
    return s.rng.choice([*options, [*dims[:-2], math.prod(dims[-2:])]])


def reshape(s, shape):
    return s.reshape(s.array(shape.with_dims(refactored(s, shape.dims))), shape.dims)


def reverse(s, shape):
    return s.op("reverse", s.array(shape), dimensions=s.subset(shape.rank)) if shape.rank else None


def static_slice(s, shape):
    ranges, dims = [], []
    for size in shape.dims:
        start, stride = s.rng.choice([0, 0, 1, 3]), s.rng.choice([1, 1, 1, 1, 2, 3])
        ranges.append(Range(start, start + (size - 1) * stride + 1, stride))
        dims.append(ranges[-1].limit + s.rng.choice([0, 0, 1, 2]))
    if not shape.rank or not s.fits(dims):
        return None
    return s.op("slice", s.array(shape.with_dims(dims)), slice=tuple(ranges))


def with_length(shape, axis, length):
    return shape.with_dims([*shape.dims[:axis], length, *shape.dims[axis + 1 :]])


def concatenate(s, shape):
    if not shape.rank or shape.dims[axis := s.rng.randrange(shape.rank)] < 2:
        return None
    size = shape.dims[axis]
    cuts = sorted({0, size, s.rng.randrange(1, size), s.rng.choice([0, 1, size - 1, size // 2])})
    lengths = map(int.__sub__, cuts[1:], cuts)
    return s.concatenate([s.array(with_length(shape, axis, n)) for n in lengths], axis)


def padded(s, shape, filler):
    padding, dims = [], []
    for size in shape.dims:
        interior, low = s.rng.choice([0, 0, 0, 0, 1, 2]), s.rng.choice([0, 0, 1, 2, -1, size // 2])
        inner = max((size - low - s.rng.choice([0, 0, 1, -1, size // 3])) // (interior + 1), 1)
        padding.append(Padding(low, size - low - inner - (inner - 1) * interior, interior))
        dims.append(inner)
    return s.op("pad", s.array(shape.with_dims(dims)), filler, padding=tuple(padding))


def pad(s, shape):
    return padded(s, shape, s.array(shape.with_dims(()))) if shape.rank else None


def index_array(s, batch, components):
    """Index vectors for a gather or a scatter, and the axis that they lie along."""
    axis = len(batch) if s.chance(0.8) else s.rng.randint(0, len(batch))
    vector = [] if components == 1 and axis == len(batch) and s.chance(0.3) else [components]
    dims = [*batch[:axis], *vector, *batch[axis:]]
    if not batch and vector:
        return s.concatenate([s.reshape(s.position(8), [1]) for _ in range(components)], 0), axis
    indices = s.array(array_shape(s.theme.index_type, tuple(dims)))
    if s.chance(0.1):
        return s.convert(indices, s.rng.choice([S8, U8, U32, U64])), axis
    if s.chance(0.5):
        indices = s.op("and", indices, s.full(indices.shape, s.rng.choice([3, 7, 63])))
    return indices, axis


def gather(s, shape):
    offsets = s.subset(shape.rank)
    batch = [shape.dims[n] for n in other_axes(shape.rank, offsets)]
    # Each axis of the operand, as (role, length, slice size).
    axes = [("offset", shape.dims[n] + s.rng.choice([0, 0, 0, 5]), shape.dims[n]) for n in offsets]
    paired = s.rng.randrange(len(batch)) if batch and s.chance(0.3) else None
    extra = [("collapsed", s.length(), 1) for _ in range(s.rng.choice([1, 1, 1, 2]))]
    for axis in extra + ([] if paired is None else [("batching", batch[paired], 1)]):
        axes.insert(0 if s.chance(0.6) else s.rng.randint(0, len(axes)), axis)
    roles, dims, sizes = zip(*axes, strict=True)
    if not s.fits(dims) or math.prod(batch) * s.runs > 600:
        return None
    moved = [n for n, role in enumerate(roles) if role == "collapsed" or sizes[n] < dims[n]]
    moved = [n for n in moved if roles[n] != "batching"]
    indices, vector = index_array(s, batch, len(moved))
    return s.op(
        "gather",
        s.array(shape.with_dims(dims)),
        indices,
        offset_dims=offsets,
        collapsed_slice_dims=tuple(n for n, role in enumerate(roles) if role == "collapsed"),
        operand_batching_dims=tuple(n for n, role in enumerate(roles) if role == "batching"),
        start_indices_batching_dims=() if paired is None else (paired + (paired >= vector),),
        start_index_map=tuple(s.shuffled(moved)),
        index_vector_dim=vector,
        slice_sizes=sizes,
    )


def reducible(s, shape):
    """An array with more axes than the shape, and which those are."""
    rank = shape.rank + s.rng.choice([1, 1, 1, 2])
    axes, kept = s.subset(rank, rank - shape.rank), iter(shape.dims)
    for x in s.shuffled(s.arrays):
        if (
            x.shape.rank == rank
            and tuple(x.shape.dims[n] for n in other_axes(rank, axes)) == shape.dims
        ):
            return s.cast(s.array(x.shape), shape.dtype), axes
    dims = [s.length() if n in axes else next(kept) for n in range(rank)]
    return (s.array(shape.with_dims(dims)), axes) if s.fits(dims) else (None, axes)


def identity(opcode, dtype):
    low, high = (-math.inf, math.inf) if dtype.is_float else dtype.limits
    return {"maximum": low, "minimum": high}.get(opcode, 0)


def reduce(s, shape):
    x, axes = reducible(s, shape)
    opcode = s.rng.choice(["add", "add", "add", "maximum", "minimum"])
    start = identity(opcode, shape.dtype) if s.chance(0.8) else 2
    return x and s.reduce(opcode, x, axes, start)


def any_or_all(s, shape):
    x, axes = reducible(s, shape)
    opcode = s.rng.choice(["and", "or"])
    return x and s.convert(
        s.reduce(opcode, s.mask(x.shape.dims), axes, opcode == "and"), shape.dtype
    )


def argmax(s, shape):
    x, axes = reducible(s, shape)
    if x is None or len(axes) > 1:
        return None

    def better(b, xs):
        best, at, value, index = xs
        earlier = b.op("and", b.compare("EQ", best, value), b.compare("LT", at, index))
        keep = b.op("or", b.compare("GT", best, value), earlier)
        return b.op("tuple", b.select(keep, best, value), b.select(keep, at, index))

    scalars = [array_shape(shape.dtype), array_shape(S32)]
    starts = [s.full(scalars[0], identity("maximum", shape.dtype)), s.full(scalars[1], 2**30)]
    x, places = ordinary(s, x), s.iota(x.shape.with_dtype(S32), axes[0])
    both = s.op(
        "reduce", x, places, *starts, dimensions=axes, to_apply=build(scalars * 2, better, "argmax")
    )
    best, at = map(s.offer, s.elements(both))
    return best if s.chance(0.3) else s.cast(at, shape.dtype)


def dot(s, shape):
    batch = s.rng.randint(0, shape.rank) if s.chance(0.25) else 0
    split = s.rng.randint(batch, shape.rank) if s.chance(0.5) else (batch + shape.rank + 1) // 2
    summed = [s.length() for _ in range(s.rng.choice([1, 1, 1, 1, 1, 2, 0]))]
    frees = {"lhs": shape.dims[batch:split], "rhs": shape.dims[split:]}
    if not all(s.fits([*shape.dims[:batch], *free, *summed]) for free in frees.values()):
        return None
    operands, attrs = [], {}
    for side, free in frees.items():
        rank = batch + len(summed) + len(free)
        rest = s.shuffled(range(batch, rank))
        order = s.shuffled(range(rank)) if s.chance(0.2) else [*range(batch), *rest]
        named, lengths = order[: batch + len(summed)], [*shape.dims[:batch], *summed, *free]
        length_of = dict(zip(named + sorted(order[len(named) :]), lengths, strict=True))
        operands.append(s.array(shape.with_dims(length_of[n] for n in range(rank))))
        attrs[f"{side}_batch_dims"] = tuple(named[:batch])
        attrs[f"{side}_contracting_dims"] = tuple(named[batch:])
    if s.chance(0.1) and shape.dtype in (S32, F32):  # Narrow operands, and a wide sum.
        narrow = S8 if shape.dtype is S32 else DTYPES["bf16"]
        operands = [s.convert(tamed(s, x), narrow) for x in operands]
    product = s.op("dot", *operands, shape=shape, **attrs)
    return tamed(s, product) if s.runs > 1 and s.chance(0.7) else product


MAKERS = {
    **{binary: 12, unary: 4, select: 3, convert: 2, generated: 2, piece: 6, changed: 14},
    **{broadcast: 4, transpose: 3, reshape: 3, reverse: 1, static_slice: 2, concatenate: 3},
    **{pad: 2, gather: 4, reduce: 6, any_or_all: 0.7, argmax: 1, dot: 6},
    piece_of_transpose: 1,
}
