"""The shapes that `benchmarks.large` times, at a size that still needs several functions."""

import numpy as np
import pytest
from support import assert_same, plan_of

import insitu
from benchmarks import large


@pytest.mark.parametrize("shape", large.SHAPES)
def test_a_long_module_is_right(shape):
    with np.errstate(over="ignore"):
        hlo, arguments, want = large.SHAPES[shape](500)
    assert_same(insitu.compile(hlo)(*arguments), want)


def test_chained_loops_do_not_all_go_in_one_function():
    regions = plan_of(large.loops(7 * 40)[0]).thunks
    counts = [sum(inst.opcode == "loop" for inst in region.instructions) for region in regions]
    assert sum(counts) == 40 and max(counts) <= 8
