import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_matches_interpreter, assert_matches_jax, hlo_of

import insitu

X = np.random.default_rng(0).standard_normal((30, 40)).astype(np.float32)


def fold(combine, start=0.0):
    return lambda x: lax.reduce(x, start, combine, (0,))


def test_a_branch():
    assert_matches_jax(fold(lambda a, b: lax.cond(a > b, lambda: a, lambda: b), -np.inf), X)


def test_a_switch_in_a_scatter():
    def change(value):
        return lax.switch(value.astype(jnp.int32), [jnp.sin, jnp.negative, jnp.exp], value * 2)

    assert_matches_interpreter(hlo_of(lambda x: x.at[jnp.arange(1, 9, 2)].apply(change), X), X * 3)


def test_small_arrays():
    def add(a, b):
        return (jnp.stack([a, b])[::-1, None] * (jnp.arange(2) / 2 + 0.25)).sum(0).sum()

    assert_matches_interpreter(hlo_of(fold(add), X))


MULTIPLES = np.random.default_rng(0).integers(1, 9, (5, 7), np.int32) ** 3 * 6


def two_sums(left, right):
    return jnp.gcd(left[0], right[0]), jnp.stack([left[1], right[1]]) @ jnp.ones(2, jnp.int32)


def digits(value):
    return lax.while_loop(lambda n: 10**n <= value, lambda n: n + 1, 1)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: lax.reduce((x, x), (0, 0), two_sums, (0,)),
        lambda x: lax.reduce(x[:0], 4, jnp.gcd, (0,)),
        lambda x: lax.reduce_window(
            x, 0, jnp.gcd, (2, 3), (1, 2), [(1, 0), (2, -1)], (2, 1), (1, 2)
        ),
        lambda x: x.at[jnp.array([3, 9, 3, -8, 0]), 2:5].apply(digits),
        jax.vmap(lambda row: row.at[row[:3] % 11].apply(digits)),
    ],
    ids=["two results", "nothing", "windows", "scatter", "batched scatter"],
)
def test_a_function_with_a_loop_is_called_for_each_element(fn):
    """XLA's CPU compiler crashes on these."""
    assert_matches_interpreter(hlo_of(fn, MULTIPLES), MULTIPLES)


def test_a_function_with_a_loop_gives_numpy_s_result():
    (result,) = insitu.compile(hlo_of(fold(jnp.gcd, 0), MULTIPLES))(MULTIPLES)
    assert result.tolist() == np.gcd.reduce(MULTIPLES).tolist()


LOOKING_UP = """
larger {
  a = f32[] parameter(0)
  b = f32[] parameter(1)
  is_larger = pred[] compare(a, b), direction=GT
  table = pred[2] constant({false, true})
  at = s32[] convert(is_larger)
  found = pred[1] dynamic-slice(table, at), dynamic_slice_sizes={1}
  ROOT answer = pred[] reshape(found)
}
add { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }
ENTRY main {
  x = f32[9] parameter(0)
  y = f32[4] parameter(1)
  zero = f32[] constant(0)
  ROOT z = f32[9] %s
}"""


def test_a_selection_that_looks_something_up():
    pool = "select-and-scatter(x, y, zero), window={size=3 stride=2}, select=larger, scatter=add"
    assert_matches_interpreter(LOOKING_UP % pool)


def test_a_comparison_that_looks_something_up_is_refused():
    with pytest.raises(insitu.Error, match=r"%found .* not supported in a sort's comparison"):
        insitu.compile(LOOKING_UP % "sort(x), dimensions={0}, to_apply=larger")
