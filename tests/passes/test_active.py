"""Vmapped loops and branches, with few active members and with many."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_matches_jax, assert_same, hlo_of, plan_of

MEMBERS = 83  # More than fit in registers, and no multiple of a chunk.
WEIGHTS = np.random.default_rng(0).standard_normal((6, 6), np.float32) / 3


def counted(step):
    """Takes `trips` steps."""

    def member(trips, x):
        return lax.while_loop(lambda s: s[0] > 0, lambda s: (s[0] - 1, step(*s, x)), (trips, x))

    return member


def repeated(step):
    def member(trips, x):
        def costly():
            return lax.fori_loop(0, 30, lambda n, y: jnp.tanh(step(n, y, x)), x), x.sum()

        return lax.cond(trips > 1, costly, lambda: (-x, x[0, 0]))

    return member


STEPS = {
    "shared weights": lambda n, y, x: jnp.tanh(WEIGHTS @ y + x),
    "own weights": lambda n, y, x: jnp.tanh(y.T @ x[::-1]) - y.mean(0),
    "indexing": lambda n, y, x: jnp.sin(y).at[n % 6].add(x[(n * 5) % 6] * jnp.cos(WEIGHTS)[n % 6]),
    "routines": lambda n, y, x: jnp.linalg.solve(x / 9 + 2 * jnp.eye(6), jnp.sort(jnp.cos(y))),
    "inner loop": lambda n, y, x: lax.while_loop(
        lambda s: s[0] < (x[0, 0] > 0) + 1, lambda s: (s[0] + 1, jnp.cos(s[1])), (0, y)
    )[1],
}


def has_chunks(fn, *arguments):
    module = plan_of(hlo_of(fn, *arguments)).module
    shapes = (x.shape for each in module.computations for x in each.instructions)
    return any(sorted(shape.dims) == [6, 6, 8] for shape in shapes)


def batch(busy, seed=0):
    rng = np.random.default_rng(seed)
    trips = rng.integers(0, 2, MEMBERS, np.int32)
    trips[rng.permutation(MEMBERS)[:busy]] = rng.integers(2, 12, busy)
    return trips, rng.standard_normal((MEMBERS, 6, 6), np.float32) / 2


@pytest.mark.parametrize("form", [counted, repeated])
@pytest.mark.parametrize("name", STEPS)
def test_any_number_of_members_may_be_active(form, name):
    fn = jax.vmap(form(STEPS[name]))
    assert has_chunks(fn, *batch(0))
    run, xla = assert_matches_jax(fn, *batch(0), tolerance=1e-3), jax.jit(fn)
    for busy in (1, 8, 10, 17, MEMBERS):
        trips, x = batch(busy, busy)
        x[3] = np.nan
        assert_same(run(trips, x), jax.tree.leaves(xla(trips, x)), 1e-3)


MIXES = {
    "none": lambda y: y[:, ::-1],
    "mean": lambda y: y - y.mean(0),
    "reverse": lambda y: y[::-1],
    "roll": lambda y: jnp.roll(y, 1, 0),
    "gather": lambda y: y[(y[:, 0, 0] > 0).astype(int)],
    "scatter": lambda y: y.at[(y[:, 0, 0] > 0).astype(int), 0, 0].max(y[:, 1, 1]),
    "reshape": lambda y: y.reshape(6, 6, MEMBERS).transpose(2, 0, 1),
    "place": lambda y: y + lax.broadcasted_iota("float32", y.shape, 0) * y,
}


@pytest.mark.parametrize("is_loop", [False, True])
@pytest.mark.parametrize("mix", MIXES)
def test_members_that_affect_each_other_stay_together(mix, is_loop):
    def fn(trips, x):
        def step(y):
            return jnp.tanh(MIXES[mix](y) / 9 + x)

        def body(state):
            going = state[0] > 0
            y = jnp.where(going[:, None, None], step(state[1]), state[1])
            return jnp.where(going, state[0] - 1, state[0]), y

        if is_loop:
            return lax.while_loop(lambda state: (state[0] > 0).any(), body, (trips, x))
        costly = lax.fori_loop(0, 30, lambda _, y: step(y), x)
        return jnp.where((trips > 1)[:, None, None], costly, x)

    assert has_chunks(fn, *batch(3)) == (mix == "none")
    assert_matches_jax(fn, *batch(3))


def test_a_side_that_is_read_elsewhere_is_computed_for_all():
    def fn(trips, x):
        costly = lax.fori_loop(0, 30, lambda _, y: jnp.tanh(y + x), x)
        return jnp.where((trips > 1)[:, None, None], costly, x), costly[:, 0]

    assert not has_chunks(fn, *batch(3))
    assert has_chunks(lambda *xs: fn(*xs)[0], *batch(3))


def test_a_loop_with_large_tables_does_not_move_them():
    def member(trips, x, table):
        def step(state):
            return state[0] - 1, state[1] + table[state[0]]

        return lax.while_loop(lambda state: state[0] > 0, step, (trips, x))

    assert not has_chunks(jax.vmap(member), *batch(3), np.ones((MEMBERS, 500), np.float32))
