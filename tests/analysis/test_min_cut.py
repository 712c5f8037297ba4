from itertools import combinations, product
from random import Random

import pytest

from insitu.analysis.min_cut import sink_side


@pytest.mark.parametrize("seed", range(30))
def test_no_cut_is_cheaper_and_no_equal_one_is_nearer_the_sink(seed):
    rng, nodes = Random(seed), range(8)
    edges = [(a, b, rng.randint(0, 5)) for a, b in product(nodes, nodes) if rng.random() < 0.4]

    def capacity(side):
        return sum(size for tail, head, size in edges if tail not in side and head in side)

    sides = [{7, *some} for count in range(7) for some in combinations(range(1, 7), count)]
    assert sink_side(edges, 0, 7) == min(sides, key=capacity)
