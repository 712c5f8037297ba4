"""Loops whose step changes a few rows of a table, spelt in a random composition of ways.

A step is a function of the table, a row number and a row. Its values are small integers, so a
result must equal the interpreter's. Its work must not be the size of the table.
"""

from random import Random

import numpy as np

from fuzz.numerical import counted_loop, scattered
from insitu.hlo import Module, format_module
from insitu.hlo.attributes import Padding, Range
from insitu.hlo.builder import build
from insitu.hlo.shape import F32, S32, array_shape
from insitu.passes.expand.terms import Term

NAME = "spelling"
STEPS = 9  # Shorter loops are unrolled.


def is_spelling(module):
    return module.name.startswith(NAME)


def spelling_program(seed, scale=1):
    """`scale` multiplies the rows of the table."""
    rng = Random(seed)
    dtype, rows = rng.choice([F32, F32, S32]), scale * rng.choice([4096, 4100])
    table = array_shape(dtype, (rows, rng.choice([1, 2, 4])))
    step = _step(rng, rng.choice([0, 1, 1, 2, 2]))
    if rng.random() < 0.08:
        step = _queue(rng, _plain(rng))
    elif rng.random() < 0.08:
        step = _of_unknown_length(rng, _step(rng, rng.choice([0, 1])))

    def main(b, given):
        def body(c, xs):
            count, x, numbers, rows = xs
            new = step(Term(c, x), Term(c, c.row(numbers, count)), Term(c, c.row(rows, count)))
            return [c.op("add", count, c.index(1)), new.inst]

        return counted_loop(b, STEPS, given[:1], given[1:], body)[0]

    shapes = [table, array_shape(S32, (STEPS,)), table.with_dims((STEPS, table.dims[1]))]
    return format_module(Module(f"{NAME}{seed}", build(shapes, main, "main"), {(): (0, ())}))


def spelling_arguments(module, rng):
    """Row numbers repeat, and lie at the edges of the table and of their type."""
    table, numbers, rows = module.argument_shapes
    edges = [0, 1, 2, 3, 7, -1, -3, table.dims[0] - 1, table.dims[0], 2**31 - 1, -(2**31), 2050]
    values = (rng.integers(-2, 3, x.dims).astype(x.dtype.numpy) for x in (table, rows))
    return [next(values), rng.choice(edges, numbers.dims).astype(np.int32), next(values)]


def _step(rng, depth):
    if not depth:
        return rng.choice([_plain, _masked, _masked, _added])(rng)
    return rng.choice([_viewed, _viewed, _guarded, _twice, _looped])(rng, _step(rng, depth - 1))


def _op(x, opcode, *operands, **attrs):
    return Term(x.b, x.b.op(opcode, x.inst, *(y.inst for y in operands), **attrs))


def _spread(x, like, *axes):
    return Term(x.b, x.b.broadcast(x.inst, like.inst.shape.dims, axes))


def _row(x, i):
    return Term(x.b, x.b.row(x.inst, i.inst))


def _set(x, i, u):
    one = Term(x.b, x.b.reshape(u.inst, (1, *u.inst.shape.dims)))
    return _op(x, "dynamic-update-slice", one, i, i.like(0))


def _rows(x, start, stop, stride=1):
    return _op(x, "slice", slice=(Range(start, stop, stride), Range(0, x.inst.shape.dims[1])))


def _joined(*parts):
    return _op(parts[0], "concatenate", *parts[1:], dimensions=(0,))


def _length(x):
    return x.inst.shape.dims[0]


def _plain(rng):
    offset, is_list = rng.choice([0, 1, -1]), rng.random() < 0.3
    count = rng.choice([2, 3, 7, 12])

    def listed(x, i, u):
        b, shape = x.b, array_shape(S32, (count,))
        numbers = (Term(b, b.iota(shape, 0)) & 3) + Term(b, b.broadcast(i.inst, shape.dims))
        values = b.broadcast(u.inst, (count, *u.inst.shape.dims), [1])
        return scattered(b, x.inst, numbers.inst, values)

    return listed if is_list else lambda x, i, u: _set(x, i, _row(x, i + offset) + u)


_MASKS = [
    lambda n, i, k: n.equals(i + k),
    lambda n, i, k: (n - i).equals(k),
    lambda n, i, k: (n * 2 + k).equals(i),
    lambda n, i, k: (n / (k + 1)).equals(i),
    lambda n, i, k: (n >> 1).equals(i),
    lambda n, i, k: ~n.differs(i) | n.equals(k),
    lambda n, i, k: (n >= i) & (n < i + k),
    lambda n, i, k: (n >= i * k) & (n < (i + 1) * k),
    lambda n, i, k: abs(n - i) < k,
    lambda n, i, k: (n - i >= 0) & (n - i < k),
    lambda n, i, k: (n >= i) & (n - i < k),
    lambda n, i, k: (n >= i) ^ (n >= i + k),
    lambda n, i, k: ((n - i) & _period(n) - 1) < k,
    lambda n, i, k: _op(n, "reverse", dimensions=(0,)).equals(i),
    lambda n, i, k: n.convert(F32).equals((i + k).convert(F32)),
    lambda n, i, k: _op((n >> 1) - (i >> 1), "sign").equals(0),
]


def _period(n):
    return 2 ** (_length(n).bit_length() - 1)


def _masked(rng):
    mask, k, way = rng.choice(_MASKS), rng.randint(1, 3), rng.randrange(4)

    def step(x, i, u):
        n = Term(x.b, x.b.iota(array_shape(S32, (_length(x),)), 0))
        test, new = _spread(mask(n, _spread(i, n), k), x, 0), _spread(u, x, 1)
        if way == 0:
            return test.select(new, x)
        if way == 1:
            return (~test).select(x, x + new)
        if way == 2:
            return x + test.convert(x.dtype) * new
        picked = x.b.reduce("add", test.select(x, 0).inst, [0], 0)
        return _set(x, i + 1, Term(x.b, picked).apply("minimum", 5).apply("maximum", -5))

    return step


def _added(rng):
    """Terms on zeros, as a gradient makes them."""
    inner = [
        rng.choice([_plain(rng), _looped(rng, _plain(rng))])
        for _ in range(rng.choice([1, 1, 2, 3]))
    ]
    view = rng.choice([None, None, _flipped])
    finish = rng.choice([None, lambda z: z * 2, lambda z: z.apply("minimum", 1), abs])

    def step(x, i, u):
        first, *rest = (each(x.like(0), i + n, u) for n, each in enumerate(inner))
        terms = sum(rest, first)
        terms = view(terms, lambda z: z, False) if view else terms
        return x - (finish(terms) if finish else terms)

    return step


def _flipped(x, change, goes_back=True):
    y = change(_op(x, "reverse", dimensions=(0,)))
    return _op(y, "reverse", dimensions=(0,)) if goes_back else y


def _halves_interleaved(x, change):
    b, (length, width) = x.b, x.inst.shape.dims

    def swapped(y, *dims):
        return Term(
            b, b.reshape(b.transpose(b.reshape(y.inst, (*dims, width)), (1, 0, 2)), (length, width))
        )

    return (
        swapped(change(swapped(x, 2, length // 2)), length // 2, 2)
        if length % 2 == 0
        else change(x)
    )


def _first_half(x, change):
    return _joined(change(_rows(x, 0, _length(x) // 2)), _rows(x, _length(x) // 2, _length(x)))


def _put_back(x, change):
    start = Term(x.b, x.b.index(5))
    return _op(
        x, "dynamic-update-slice", change(_rows(x, 5, _length(x) // 2 + 5)), start, start.like(0)
    )


def _padded(x, change):
    zero = Term(x.b, x.b.full(x.inst.shape.with_dims(()), 0))
    return _rows(
        change(_op(x, "pad", zero, padding=(Padding(2, 2), Padding(0, 0)))), 2, _length(x) + 2
    )


def _rolled(x, by):
    return _joined(_rows(x, by, _length(x)), _rows(x, 0, by))


def _rolled_and_back(x, change):
    return _rolled(change(_rolled(x, 1000)), _length(x) - 1000)


def _viewed(rng, inner):
    views = [_flipped, _first_half, _put_back, _padded, _rolled_and_back, _halves_interleaved]
    view = rng.choice(views)
    return lambda x, i, u: view(x, lambda y: inner(y, i, u))


def _guarded(rng, inner):
    way = rng.randrange(5)

    def step(x, i, u):
        if way == 0:
            return _branch(x, i, u, inner)
        new = inner(x, i, u)
        if way == 1:
            return _spread((i & 1).equals(0), x).select(new, x)
        if way == 2:
            return _spread(u > 0, x, 1).select(x, new)
        return x.apply("maximum", new) if way == 3 else (new > x).select(new, x)

    return step


def _branch(x, i, u, inner):
    b, given = x.b, x.b.op("tuple", x.inst, i.inst, u.inst)
    arms = [
        lambda c, xs: inner(*(Term(c, y) for y in c.elements(xs[0]))).inst,
        lambda c, xs: c.elements(xs[0])[0],
    ]
    branches = tuple(build([given.shape], arm, "branch") for arm in arms)
    return Term(b, b.op("conditional", (i & 1).inst, given, given, branch_computations=branches))


def _twice(rng, inner):
    first = _plain(rng)
    return lambda x, i, u: inner(first(x, i + 1, u), i, u)


def _looped(rng, inner):
    trips = rng.choice([2, 3])

    def step(x, i, u):
        def body(c, xs):
            count, y, number, row = (Term(c, each) for each in xs)
            return [(count + 1).inst, inner(y, number + count, row).inst]

        return Term(x.b, counted_loop(x.b, trips, [x.inst], [i.inst, u.inst], body)[0])

    return step


def _of_unknown_length(rng, inner):
    """Such a loop can be given a view that has strides, and one predicate for the whole table."""
    view, is_guarded = rng.choice([None, _flipped, _first_half, _put_back]), rng.random() < 0.4

    def loop(x, i, u):
        def test(c, xs):
            count, _, number, _ = (Term(c, each) for each in c.elements(xs[0]))
            return (count < (number & 3)).inst

        def body(c, xs):
            count, y, number, row = (Term(c, each) for each in c.elements(xs[0]))
            state = count + 1, inner(y, number + count, row), number, row
            return c.op("tuple", *(each.inst for each in state))

        start = x.b.op("tuple", x.b.index(0), x.inst, i.inst, u.inst)
        parts = {"condition": test, "body": body}
        parts = {name: build([start.shape], part, name) for name, part in parts.items()}
        return Term(x.b, x.b.elements(x.b.op("while", start, **parts))[1])

    def step(x, i, u):
        new = view(x, lambda y: loop(y, i, u)) if view else loop(x, i, u)
        return _spread((i & 4).equals(0), x).select(new, x) if is_guarded else new

    return step


def _queue(rng, write):
    by, appends = rng.choice([1, 2, 1000]), rng.random() < 0.5

    def step(x, i, u):
        if appends:
            new = Term(x.b, x.b.reshape((u + _row(x, i)).inst, (1, *u.inst.shape.dims)))
            return _joined(_rows(x, 1, _length(x)), new)
        return write(_rolled(x, by), i, u)

    return step
