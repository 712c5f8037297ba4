"""The simplifier keeps every value, and bounds and subsets hold all that they should."""

import operator
from itertools import permutations, product
from random import Random

import numpy as np
import pytest

from insitu.analysis.subsets import size_of, subsets_where, variables_of
from insitu.hlo import algebra as a
from insitu.hlo.shape import DTYPES

X, Y = a.variable("x", 0, 11), a.variable("y", -3, 4)
POINTS = list(product(range(12), range(-3, 5)))


def random_expression(rng, depth):
    """And its value at each point, in Python's own arithmetic."""
    if not depth:
        k = rng.randint(-9, 9)
        xs, ys = zip(*POINTS, strict=True)
        return rng.choice([(X, xs), (X, xs), (Y, ys), (a.number(k), [k] * len(POINTS))])
    k = rng.choice([2, 3, 4, 6, 50])
    symbolic, plain = rng.choice(
        [
            *((op, op) for op in (operator.add, operator.sub)),
            *((op, op) for op in (lambda p, q: p * k + q, lambda p, _: p // k, lambda p, _: p % k)),
            (a.maximum, max),
            (lambda p, q: a.holds(p - q), lambda p, q: int(p >= q)),
            (lambda p, q: a.select(a.within(p, 0, k), q, p), lambda p, q: q if 0 <= p <= k else p),
            (lambda p, _: a.wrapped(p * k, DTYPES["s8"]), lambda p, _: (p * k + 128) % 256 - 128),
        ]
    )
    (p, ps), (q, qs) = (random_expression(rng, rng.randrange(depth)) for _ in range(2))
    return symbolic(p, q), list(map(plain, ps, qs))


def value_at(x, variables, values):
    return a.substituted(x, dict(zip(variables, map(a.number, values), strict=True))).number


@pytest.mark.parametrize("seed", range(10))
def test_values_and_bounds(seed):
    rng = Random(seed)
    for x, values in (random_expression(rng, 4) for _ in range(30)):
        assert [value_at(x, (X, Y), point) for point in POINTS] == list(values)
        assert x.low <= min(values) and max(values) <= x.high


@pytest.mark.parametrize("seed", range(10))
def test_subsets_hold_every_point_that_passes(seed):
    rng = Random(seed)
    for x, values in (random_expression(rng, 3) for _ in range(20)):
        found = set()
        for subset in subsets_where(a.within(x, 0, 2), (X, Y)):
            own = variables_of(subset)
            for point in product(*(range(v.low, v.high + 1) for v in own)):
                found.add(tuple(value_at(each, own, point) for each in subset))
        assert found >= {at for at, value in zip(POINTS, values, strict=True) if 0 <= value <= 2}


def test_a_narrow_condition_has_a_small_subset():
    n = a.variable("n", 0, 10**6)
    assert sum(map(size_of, subsets_where(a.within(n // 2 - 77, 0, 3), (n,)))) == 8


def test_splitting_an_index_and_joining_it_again_changes_nothing():
    (at,) = a.any_index((60,))
    assert a.flattened(a.unflattened(at, (3, 4, 5)), (3, 4, 5)) == at


def test_what_a_test_implies_holds_wherever_it_does():
    rng, shown = Random(0), 0
    for _ in range(200):
        pairs = [random_expression(rng, 1) for _ in range(2)]
        (p, q), (ps, qs) = [a.holds(x) for x, _ in pairs], [np.array(xs) >= 0 for _, xs in pairs]
        tests = [(p, ps), (~q, ~qs), (a.both(p, q), ps & qs), (~a.both(~p, ~q), ps | qs)]
        for (test, holds), (other, follows) in permutations(tests, 2):
            if a.implies(test, other):
                shown += test.number is None and other.number is None
                assert follows[holds].all()
    assert shown > 100


def test_a_quotient_of_a_quotient_is_one():
    assert X // 2 // 3 == X // 6
