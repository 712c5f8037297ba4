"""The instructions for an expression give its value, even if that takes more than 64 bits."""

import operator
from itertools import product
from random import Random

import numpy as np
import pytest

from insitu.hlo import Builder, Module
from insitu.hlo import algebra as a
from insitu.hlo.shape import S64, U64, array_shape
from insitu.passes.editor import Editor
from insitu.passes.in_place.reading import Reader
from insitu.reference import interpret

ENDS = np.array([0, 1, 7, 2**32, 2**63 - 2, 2**63 - 1, 2**63, 2**63 + 1, 2**64 - 1], np.uint64)
XS, YS = np.array([*product(ENDS, ENDS)]).T
GIVEN = {S64: XS.astype(np.int64), U64: YS}


def random_expression(rng, leaves, depth):
    """And its values, in Python's own arithmetic."""
    if not depth:
        return rng.choice(leaves)
    k = rng.choice([1, 2, 3, 2050, 2**31 - 1, 2**31, 2**40])
    symbolic, plain = rng.choice(
        [
            *((op, op) for op in (operator.add, operator.sub, lambda p, _: k - p * 3)),
            *((op, op) for op in (lambda p, _: p // k, lambda p, q: (p + 1) % k + q)),
            (a.maximum, max),
            (lambda p, q: a.within(p - q, k, k), lambda p, q: int(p - q == k)),
            (lambda p, q: a.select(a.holds(p - k), q, p), lambda p, q: q if p >= k else p),
        ]
    )
    (p, ps), (q, qs) = (random_expression(rng, leaves, rng.randrange(depth)) for _ in range(2))
    return symbolic(p, q), list(map(plain, ps, qs))


@pytest.mark.parametrize("seed", range(5))
def test_values_at_the_ends_of_64_bits(seed):
    rng, index = Random(seed), a.any_index(XS.shape)
    for _ in range(30):
        c = Builder()
        given = {c.parameter(array_shape(dtype, XS.shape)): x for dtype, x in GIVEN.items()}
        leaves = [(a.load(x, index[0], x.shape.dtype.limits), given[x].tolist()) for x in given]
        x, values = random_expression(rng, [*leaves, (index[0], range(len(XS)))], 4)
        with Editor(code := c.finish(c.op("tuple"), "main")) as b:
            results = (Reader(b, index).integer(y, U64) for y in (x, a.clamped(x, -5, 99)))
            b.set_operands(code.root, list(results))
        whole, clamped = interpret(Module("values", code), *given.values())
        assert whole.tolist() == [value % 2**64 for value in values]
        assert clamped.astype(np.int64).tolist() == [max(-5, min(value, 99)) for value in values]
