"""Each rewrite, beside a near miss that must stay as it is."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_matches_interpreter, assert_matches_jax, hlo_of

from insitu.hlo import parse, verify
from insitu.passes.expand import expand
from insitu.passes.flatten import flatten
from insitu.passes.simplify import settle_rounding, simplify

EDGES = np.array([0.0, -0.0, 1.5, -2.0, np.inf, -np.inf, np.nan, 1e30], np.float32)
INTEGERS = np.array([0, 1, -1, 7, -8, 9, 2**31 - 1, -(2**31)], np.int32)
TABLE = np.arange(200, dtype=np.float32)


def simplified(fn, *arguments):
    module = parse(hlo_of(fn, *arguments))
    for run in (flatten, settle_rounding, simplify, verify):
        run(module)
    return module


def opcodes(computations):
    return [inst.opcode for computation in computations for inst in computation.instructions]


def in_loops(module):
    return opcodes(module.computations[:-1])


@pytest.mark.parametrize(
    ("opcode", "removed", "kept", "x"),
    [
        ("multiply", lambda x: x * 1, lambda x: x * 0, EDGES),
        ("divide", lambda x: x / 3, lambda x: 3 / x, EDGES),
        ("power", lambda x: x**-1.5, lambda x: x**1.3, EDGES),
        ("maximum", lambda x: jnp.maximum(x, -np.inf), lambda x: jnp.maximum(x, -1e38), EDGES),
        ("remainder", lambda x: x % 8, lambda x: x % 7, INTEGERS),
        ("divide", lambda x: x // 4, lambda x: x // 6, INTEGERS),
        ("sign", lambda x: x // 6, lambda x: x // -6, INTEGERS),
        ("divide", lambda x: lax.div(x & 255, 8), lambda x: lax.div(x, 8), INTEGERS),
        ("minimum", lambda x: jnp.minimum(x >> 28, 7), lambda x: jnp.minimum(x >> 27, 7), INTEGERS),
        (
            "add",
            lambda x: jnp.where(x > 1, x, 0) + jnp.where(x > 1, 0, -x),
            lambda x: jnp.where(x > 1, x, 0) + jnp.where(x > 2, 0, -x),
            EDGES,
        ),
        (
            "negate",
            lambda x: jnp.where(x > 1, jnp.where(x > 1, 2 * x, -x), x),
            lambda x: jnp.where(x > 1, jnp.where(x > 2, 2 * x, -x), x),
            EDGES,
        ),
        ("minimum", lambda x: jnp.minimum(x % 7, 6), lambda x: jnp.minimum(x % 7, 5), INTEGERS),
        ("compare", lambda x: (x & 255) + 1 > 0, lambda x: (x & 2**31 - 1) + 1 > 0, INTEGERS),
        ("transpose", lambda x: x.reshape(8, 1).T, lambda x: x.reshape(4, 2).T, EDGES),
        ("concatenate", lambda x: jnp.append(x, -x)[9:], lambda x: jnp.append(x, -x)[7:], EDGES),
    ],
)
def test_identity(opcode, removed, kept, x):
    assert opcode not in opcodes(simplified(removed, x).computations)
    assert opcode in opcodes(simplified(kept, x).computations)
    for fn in (removed, kept):
        assert_matches_interpreter(hlo_of(fn, x), x)


def test_equal_work_is_done_once_and_invariant_work_outside_the_loop():
    def fn(x):
        return lax.fori_loop(0, 50, lambda _, y: jnp.sin(y) * jnp.sin(y) + jnp.cos(x), x)

    inside = in_loops(simplified(fn, TABLE))
    assert (inside.count("sine"), inside.count("cosine")) == (1, 0)
    assert_matches_jax(fn, TABLE / 200, tolerance=1e-3)


def test_unused_state_is_dropped():
    def fn(x):
        return lax.fori_loop(0, 50, lambda _, s: (s[0] / 2, jnp.exp(s[1] + s[0])), (x, x))[0]

    assert "exponential" not in opcodes(simplified(fn, TABLE).computations)


def stages(first):
    """A loop over at most five stages, from stage `first`."""

    def fn(x, skip):
        def step(state):
            stage, count, y = state
            return stage + 1, count + 1, y * jnp.array([2.0, 3, 5, 7, 11])[stage] + count

        return lax.while_loop(lambda s: (s[0] < 5) & (s[1] < 5), step, (first(skip), 0, x))

    return fn


@pytest.mark.parametrize("skip", [False, True])
@pytest.mark.parametrize(("last_start", "is_unrolled"), [(0, True), (1, True), (2, False)])
def test_a_short_loop_is_unrolled_if_at_most_its_first_step_is_optional(
    skip, last_start, is_unrolled
):
    fn, arguments = stages(lambda skip: jnp.where(skip, last_start, 0)), (EDGES, np.array(skip))
    assert ("loop" not in opcodes(simplified(fn, *arguments).computations)) == is_unrolled
    assert_matches_jax(fn, *arguments)


def test_a_second_limit_that_may_come_first_is_kept():
    fn = stages(lambda skip: jnp.where(skip, -1, 0))
    assert_matches_jax(fn, EDGES, np.array(True))


@pytest.mark.parametrize(("lag", "reads"), [(1, 0), (2, 1)])
def test_the_last_element_written_is_carried_to_the_next_step(lag, reads):
    def fn(x):
        return lax.fori_loop(2, 200, lambda i, x: x.at[i].set(x[i - lag] / 2 + i), x)

    assert in_loops(simplified(fn, TABLE)).count("dynamic-slice") == reads
    assert_matches_jax(fn, TABLE)


def test_a_write_that_a_later_one_may_cover_is_not_carried():
    def fn(x, places):
        def step(i, x):
            return x.at[i].set(x[i - 1] + 1).at[places[i]].set(0.0)

        return lax.fori_loop(1, 200, step, x)

    assert_matches_jax(fn, TABLE, np.arange(200, dtype=np.int32) // 3 * 3)


@pytest.mark.parametrize("place", [-300, -1, 0, 199, 200])
def test_one_element_of_a_grid_is_computed_not_stored(place):
    def fn(place):
        return (0.5 * jnp.arange(200.0) + 1)[place]

    assert "iota" not in opcodes(simplified(fn, np.int32(place)).computations)
    assert_matches_jax(fn, np.int32(place))


@pytest.mark.parametrize(("other", "count"), [(jnp.argmax, 2), (jnp.argmin, 3)])
def test_equal_reductions_merge_though_each_has_its_own_function(other, count):
    def fn(x):
        return x.max(0), other(x, 0)

    x = np.resize(EDGES, (12, 11))
    module = parse(hlo_of(fn, x))
    for run in (flatten, expand, simplify):
        run(module)
    assert opcodes([module.entry]).count("reduce") == count
    assert_matches_jax(fn, x)


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.uint32])
@pytest.mark.parametrize("how", ["set", "add", "max"])
def test_a_few_elements_of_a_small_array_are_scattered_under_masks(how, dtype):
    def update(x, rows, columns, new):
        return getattr(x.at[rows, columns], how)(new, mode="drop", wrap_negative_indices=False)

    rows, columns = np.array([[1, 1, 2, -1, 0], [3, 3, 0, 2, 4]]).astype(dtype)
    given = EDGES.reshape(2, 4), rows, columns, np.arange(5, dtype=np.float32) - 2
    assert "scatter" not in opcodes(simplified(update, *given).computations)
    assert_matches_jax(update, *given)
    many = given[0], *(np.tile(x, 10) for x in given[1:])
    assert "scatter" in opcodes(simplified(update, *many).computations)
