"""Rules that do work on a whole array to change a little of it, which the compiler should see."""

from fuzz.arrays import combined, padded, tamed
from fuzz.control import MAX_DEPTH, counted, counted_loop, enter
from fuzz.scope import Scope
from fuzz.updates import scattered, set_slice, write
from insitu.hlo.shape import other_axes


def one_hot(s, dims):
    """A mask that singles out an index on some axes, perhaps another for each row."""
    axes = s.subset(len(dims), s.rng.choice([1, 1, min(2, len(dims))]))
    batch = other_axes(len(dims), axes)[: s.chance(0.3)]
    direction, combine = ("EQ", "and") if s.chance(0.8) else ("NE", "or")
    mask = None
    for axis in axes:
        index = s.position(dims[axis])
        if batch:
            index = s.array(index.shape.with_dims([dims[batch[0]]]))
        count = s.broadcast(s.iota(index.shape.with_dims([dims[axis]]), 0), dims, [axis])
        test = s.compare(direction, *s.shuffled([count, s.broadcast(index, dims, batch)]))
        if direction == "EQ" and s.chance(0.2):
            stop = s.op("add", index, s.full(index.shape, s.rng.randint(0, 4)))
            ends = zip(
                (s.rng.choice(["GE", "GT"]), s.rng.choice(["LE", "LT"])), (index, stop), strict=True
            )
            test = s.op(
                "and", *(s.compare(d, count, s.broadcast(end, dims, batch)) for d, end in ends)
            )
        mask = s.op(combine, mask, test) if mask else test
    return s.op(s.rng.choice(["and", "or"]), mask, s.mask(dims)) if s.chance(0.15) else mask


def spread(s, shape):
    axes = s.subset(shape.rank, s.rng.randrange(shape.rank))
    return s.broadcast(
        tamed(s, s.array(shape.with_dims(shape.dims[a] for a in axes))), shape.dims, axes
    )


def mostly_zero(s, shape, depth=2):
    zeros = s.full(shape, 0)
    match s.rng.randrange(9 if depth else 4):
        case 0:
            return set_slice(s, zeros)
        case 1:
            return scattered(s, [zeros], s.rng.choice(["add", "set", "maximum"])) or zeros
        case 2:
            return padded(s, shape, s.full(shape.with_dims(()), 0)) or zeros
        case 3:
            return s.convert(one_hot(s, shape.dims), shape.dtype)
        case 4 | 5:
            factors = [mostly_zero(s, shape, depth - 1), spread(s, shape)]
            return s.op("multiply", *s.shuffled(factors))
        case 6:
            sides = mostly_zero(s, shape, depth - 1), zeros
            return s.select(s.mask(shape.dims), *s.shuffled(sides))
    terms = (mostly_zero(s, shape, depth - 1) for _ in range(2))
    return s.op(s.rng.choice(["add", "subtract"]), *terms)


def masked_write(s, x):
    if not x.shape.rank:
        return None
    mask = one_hot(s, x.shape.dims)
    if s.chance(0.3):
        sparse = mostly_zero(s, x.shape)
        mask = s.compare(s.rng.choice(["EQ", "NE"]), sparse, s.full(x.shape, 0))
    new = s.op("add", x, spread(s, x.shape)) if s.chance(0.5) else spread(s, x.shape)
    return s.select(mask, *s.shuffled([new, x]))


def masked_sum(s, x):
    """Reads a row by summing under a mask, and writes that somewhere."""
    if not x.shape.rank:
        return None
    masked = s.select(one_hot(s, x.shape.dims), x, s.full(x.shape, 0))
    axes = s.subset(x.shape.rank, s.rng.randint(1, x.shape.rank))
    sizes = [1 if axis in axes else size for axis, size in enumerate(x.shape.dims)]
    total = s.reshape(tamed(s, s.reduce("add", masked, axes, 0)), sizes)
    return write(s, x, total, s.starts(x.shape.dims, sizes))


def few_writes(s, x):
    """A short loop that changes a few elements."""
    if s.depth >= MAX_DEPTH or s.runs > 30 or not x.shape.rank:
        return None

    def advance(inner, _, state, __):
        sizes = [1] * x.shape.rank
        part = combined(inner, inner.read(state[0], sizes), inner.full(x.shape.with_dims(sizes), 2))
        return [write(inner, state[0], part, inner.starts(x.shape.dims, sizes))]

    return counted_loop(s, [x], [], s.rng.choice([2, 3]), 0, advance)


def around_few_writes(s, x):
    """The loop runs on a row, on a transpose, or on one side of a select."""
    whole = x if x.shape.rank == 2 else s.array(x.shape.with_dims([s.rng.choice([3, 4]), 96]))
    whole = combined(s, whole, s.full(whole.shape, 1))
    match s.rng.randrange(3):
        case 0:
            new = change_row(s, whole, few_writes)
        case 1:
            new = few_writes(s, s.transpose(whole, [1, 0]))
            new = new and s.transpose(new, [1, 0])
        case _:
            new, dims = few_writes(s, whole), whole.shape.dims
            test = s.broadcast(s.mask(dims[:1]), dims, [0])
            s.offer(s.read(new or whole, [1, 1]))
            new = new and s.select(test, *s.shuffled([new, whole]))
    return new if x.shape.rank == 2 else new and s.offer(new) and s.changed(x)


def choose_whole(s, x):
    """One predicate chooses between arrays, and perhaps between a body's other results."""
    test, count = s.mask(), len(s.arrays)
    other = s.rng.choice(
        [s.changed, s.changed, lambda x: s.full(x.shape, 0), lambda x: s.array(x.shape)]
    )(x)
    for made in s.arrays[count:][-3:]:
        if s.chance(0.5):
            s.arrays[s.arrays.index(made)] = s.select(test, made, s.full(made.shape, 1))
    return s.select(test, *s.shuffled([other, x]))


def add_terms(s, x):
    return (
        s.op(s.rng.choice(["add", "subtract"]), x, mostly_zero(s, x.shape))
        if x.shape.rank
        else None
    )


def split_and_join(s, x):
    """What the gradient of a select makes: each side gets its share, and the two are added."""
    mask, zeros = s.mask(x.shape.dims), s.full(x.shape, 0)
    other = s.select(s.op("not", mask), x, zeros) if s.chance(0.5) else s.select(mask, zeros, x)
    shares = s.select(mask, x, zeros), other
    return s.op("add", s.changed(shares[0]), shares[1])


def _old_in_a_branch(s, old, new, score):
    passed = [few_writes(s, new) or new, old, s.position(old.shape.dims[0]), score]
    state, sizes = s.op("tuple", *passed), [1] * old.shape.rank

    def side():
        inner, (new, old, *inner.indices) = enter(s, state.shape, passed, 0)
        inner.arrays = inner.indices[:1]
        changed = write(inner, new, inner.read(old, sizes), inner.starts(old.shape.dims, sizes))
        return inner.finish(changed, "side")

    return s.op("conditional", s.selector(2), state, state, branch_computations=(side(), side()))


def propose(s, x):
    """Reads a little of a new version, and then keeps it or reads a little of the old one."""
    if not x.shape.rank:
        return None
    new = set_slice(s, x) if s.chance(0.5) else scattered(s, [x], s.rng.choice(["set", "add"]))
    if not new:
        return None
    score = s.convert(tamed(s, s.reshape(s.read(new, [1] * x.shape.rank), ())), s.theme.index_type)
    if s.chance(0.25) and s.depth < MAX_DEPTH:
        return _old_in_a_branch(s, x, new, score)
    if s.chance(0.5):
        return s.select(s.compare("GT", score, s.index(1)), new, x)
    s.indices.append(score)
    sizes = s.window(x.shape.dims)
    return write(
        s, new, s.dynamic_slice(x, [score] * x.shape.rank, sizes), s.starts(x.shape.dims, sizes)
    )


def restack(s, x):
    if x.shape.rank and (size := x.shape.dims[0]) > 4:
        cut = s.rng.choice([0, size - 1, s.rng.randrange(size)])
        parts = [s.slice_axis(x, 0, *ends) for ends in ((0, cut), (cut, cut + 1), (cut + 1, size))]
        return s.concatenate([parts[0], s.array(parts[1].shape), parts[2]], 0)
    if x.shape.rank < 2:
        return None
    rows = [
        s.reshape(s.slice_axis(x, 0, n, n + 1), x.shape.dims[1:]) for n in range(x.shape.dims[0])
    ]
    rows = [s.changed(s.offer(row)) if s.chance(0.7) else row for row in rows]
    return s.concatenate([s.reshape(row, (1, *row.shape.dims)) for row in rows], 0)


def change_row(s, x, change=Scope.changed):
    """x.at[i].set(f(x[i])), which JAX drops if i is out of range."""
    if x.shape.rank < 2:
        return None
    sizes = [1, *x.shape.dims[1:]]
    starts = s.starts(x.shape.dims, sizes)
    row, fits = s.dynamic_slice(x, starts, sizes), s.mask()
    part = s.reshape(row, sizes[1:])
    new = s.reshape(change(s, part) or part, sizes)
    return write(s, x, s.select(fits, new, row) if s.chance(0.5) else new, starts)


def add_inner_sum(s, x):
    """Adds what a body makes from zeros, as the gradient of a nested loop or a branch does."""
    if not x.shape.rank or s.depth >= MAX_DEPTH or s.runs > 10:
        return None
    passed = [s.index(0), s.full(x.shape, 0), s.array(x.shape)]
    state = s.op("tuple", *passed)

    def step():
        inner, (counter, total, other) = enter(s, state.shape, passed, 1, 9)
        inner.arrays, inner.counters = [other], [counter]
        total = (add_inner_sum if s.chance(0.3) else add_terms)(inner, total) or total
        following = inner.op("add", counter, inner.index(1)), total, other
        return inner.finish(inner.op("tuple", *following), "step")

    if s.chance(0.5):
        result = s.op("while", state, condition=counted(s, state.shape, passed, 9, 1), body=step())
    else:
        result = s.op(
            "conditional", s.selector(2), state, state, branch_computations=(step(), step())
        )
    return s.op("add", x, s.elements(result)[1])


SPARSE = {
    **{masked_write: 3, add_terms: 3, split_and_join: 1, propose: 2},
    **{restack: 2, change_row: 2, add_inner_sum: 1, masked_sum: 1, choose_whole: 2},
    **{few_writes: 1, around_few_writes: 3},
}
