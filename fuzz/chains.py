"""A large array that a product makes and that folds and products use up, which is what is tiled.

Its mask may hide whole columns of a tile. Near misses keep the array, fold it across the tiles, or
fill the hidden places with something that counts.
"""

from fuzz.arrays import combined, identity, tamed
from insitu.hlo.shape import S32, array_shape


def _product(s, x, y, left, right):
    """All axes but the last two are a batch. `left` and `right` say which of those is summed."""
    batch = tuple(range(x.shape.rank - 2))
    sides = {"lhs_contracting_dims": (len(batch) + left,), "lhs_batch_dims": batch}
    sides |= {"rhs_contracting_dims": (len(batch) + right,), "rhs_batch_dims": batch}
    return s.op("dot", x, y, **sides)


def _mask(s, dims):
    places = array_shape(S32, dims[-2:])
    rows, columns = s.iota(places, 0), s.iota(places, 1)
    edge = s.op("add", rows, s.broadcast(s.convert(s.position(6), S32), places.dims))
    mask = s.compare("LE", columns, edge if s.chance(0.7) else s.full(places, s.rng.randrange(9)))
    if s.chance(0.4):
        mask = s.op(
            "and", mask, s.compare("GT", columns, s.op("subtract", rows, s.full(places, 5)))
        )
    return s.broadcast(mask, dims, range(len(dims) - 2, len(dims)))


def _masked(s, mask, x, fill):
    hidden = s.full(x.shape, fill)
    return s.select(mask, x, hidden) if s.chance(0.8) else s.select(s.op("not", mask), hidden, x)


def _folded(s, x, axis):
    opcode = s.rng.choice(["add", "add", "maximum", "minimum"])
    return s.reduce(opcode, x, [axis], identity(opcode, x.shape.dtype) if s.chance(0.8) else 2)


def chain(s):
    dtype, batch = s.rng.choice(s.theme.dtypes), [s.rng.choice([1, 2, 3])] * s.chance(0.4)
    rows, columns = (s.rng.choice([12, 16, 23, 32, 41, 64, 67]) for _ in range(2))
    depth, last = s.rng.choice([2, 3, 5]), len(batch) + 1

    def thin(length):
        return tamed(s, s.array(array_shape(dtype, (*batch, length, depth))))

    def scores(left):
        return tamed(s, _product(s, left, thin(columns), 1, 1))

    x, results = scores(thin(rows)), []
    mask, fills = _mask(s, x.shape.dims), [0, 0, 0, 1, *[-2000] * dtype.is_float]
    x = _masked(s, mask, x, 0) if s.chance(0.5) else x
    for _ in range(s.rng.randint(1, 4)):
        match s.rng.randrange(7):
            case 0 | 1:
                x = _masked(s, mask, x, s.rng.choice(fills))
            case 2:
                axis = last - s.chance(0.15)
                others = [n for n in range(last + 1) if n != axis]
                x = combined(s, x, s.broadcast(tamed(s, _folded(s, x, axis)), x.shape.dims, others))
            case 3:
                left = (
                    tamed(s, _product(s, x, thin(columns), 1, 0)) if s.chance(0.5) else thin(rows)
                )
                other = _product(s, left, thin(columns), 1, 1)
                other = combined(s, other, s.full(other.shape, 2)) if s.chance(0.4) else other
                x = s.op("multiply", x, other)
            case 4:
                x = s.op("maximum", x, s.full(x.shape, 0))
            case 5:
                results.append(_folded(s, x, last - s.chance(0.5)))
            case 6:
                x = s.offer(x) if s.chance(0.3) else _masked(s, mask, x, 0)
    results.append(_product(s, x, thin(columns), 1, 0))
    if s.chance(0.5):
        results.append(_product(s, x, thin(rows), 0, 0))
    return [s.offer(result) for result in results]
