"""However a sparse step is spelt, it is right and does work of its own size."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from spellings import DENSE, SPARSE, WIDTH, open_loop, scaled_in_a_loop
from support import hlo_of

import insitu
from insitu.hlo import parse
from insitu.reference import interpret

ROWS = 2048
rng = np.random.default_rng(0)
# Repeated, neighbouring, out of range, and at the ends of their type.
NUMBERS = np.array([3, 4, 3, -1, 0, ROWS - 1, ROWS, -5000, 2**31 - 1, -(2**31), 7], np.int32)
TABLE, VALUES = (rng.standard_normal((n, WIDTH), np.float32) for n in (ROWS, len(NUMBERS)))


def report_on(step, values=VALUES, table=TABLE):
    def fn(table, numbers, values):
        return lax.scan(lambda x, given: (step(x, *given), None), table, (numbers, values))[0]

    executable = insitu.compile(hlo_of(fn, table, NUMBERS, VALUES, donate_argnums=0))
    (result,) = executable(table.copy(), NUMBERS, values)
    np.testing.assert_allclose(result, jax.jit(fn)(table, NUMBERS, values), 1e-4, 1e-4)
    return executable.report


@pytest.mark.parametrize("name", SPARSE)
def test_sparse_step_runs_in_place(name):
    report = report_on(SPARSE[name])
    assert not report.whole_array_work and not any(copy.in_loop for copy in report.copies)


@pytest.mark.parametrize("name", DENSE)
def test_dense_step_is_right_and_reported(name):
    assert report_on(DENSE[name]).whole_array_work


def test_only_an_infinite_factor_makes_a_guarded_loop_pass_over_the_array():
    def step(x, i, u):
        return jnp.maximum(x, scaled_in_a_loop(x, i, u))

    report = report_on(step)
    assert not report.whole_array_work and all(x.frequency.in_fallback for x in report.copies)
    assert "only for unusual inputs" in str(report)
    report_on(step, np.where(VALUES[4, 0] == VALUES, np.float32(np.inf), VALUES))


def test_strict_accepts_a_copy_that_only_an_infinite_factor_needs():
    def fn(x):
        return lax.fori_loop(0, 9, lambda i, x: jnp.maximum(x, scaled_in_a_loop(x, i, x[i])), x)

    assert any(copy.in_loop for copy in insitu.explain(fn, TABLE).copies)
    insitu.jit(fn, copies="strict")(TABLE)


def test_counts_of_a_loop_of_unknown_length_go_straight_into_their_total():
    def step(counts, i, _):
        return counts + open_loop(jnp.zeros_like(counts), i, 1)

    report = report_on(step, table=(9 * TABLE).astype(np.int32))
    assert not report.whole_array_work and not report.copies


def test_a_version_that_is_only_looked_at_is_undone_and_not_copied():
    def step(x, i, u):
        trial = x.at[i].set(u)
        return x.at[i + 1].add((trial > u).mean(0))

    assert not report_on(step).copies


def test_gradient_of_a_loop_keeps_only_what_each_step_overwrote():
    numbers = rng.integers(0, ROWS, 200, np.int32)

    def loss(table):
        def step(x, i):
            return x.at[i].set(jnp.tanh(x[i] * x[i - 1])), None

        return (lax.scan(step, table, numbers)[0] ** 2).sum()

    gradient = jax.grad(loss)
    np.testing.assert_allclose(insitu.jit(gradient)(TABLE), jax.jit(gradient)(TABLE), 1e-4, 1e-5)
    assert insitu.explain(gradient, TABLE).temp_bytes < 3 * TABLE.nbytes


def test_gradient_of_a_loop_that_reads_its_whole_history_keeps_one_version():
    def loss(x):
        def step(past, i):
            return past.at[i].set(jnp.tanh(x[i] + past @ x / len(x))), None

        return lax.scan(step, jnp.zeros_like(x), jnp.arange(len(x)))[0].sum()

    gradient, x = jax.grad(loss), TABLE[:500, 0]
    np.testing.assert_allclose(insitu.jit(gradient)(x), jax.jit(gradient)(x), 1e-4, 1e-5)
    assert insitu.explain(gradient, x).temp_bytes < 20 * x.nbytes


def row_of_sum(place):
    return lambda x, i, j: lax.dynamic_slice_in_dim(x + x, place(i, j), 1)


def rows_of_sum(places):
    return lambda x, i, j: (x + x)[places(jnp.arange(3, dtype=i.dtype), i, j)]


WIDE_INDICES = {
    "read of a sum": row_of_sum(lambda i, _: i),
    "read at the lesser": row_of_sum(lax.min),
    "read at a hash": row_of_sum(lambda i, _: abs(i) & 63),
    "read at a choice": row_of_sum(lambda i, j: (i > j) * np.int32(9)),
    "read at a quotient": row_of_sum(lambda i, _: lax.div(i, i.dtype.type(3))),
    "read at quotients": rows_of_sum(lambda n, i, _: lax.div(n + i, i.dtype.type(3))),
    "read at limits": rows_of_sum(lambda n, i, j: lax.clamp(i, n, j)),
    "mask": lambda x, i, _: jnp.where(jnp.arange(ROWS, dtype=i.dtype)[:, None] + 2 == i, 0, x),
    "flipped write": lambda x, i, _: lax.dynamic_update_slice_in_dim(x[::-1], x[:2], i, 0)[::-1],
}


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
@pytest.mark.parametrize("name", WIDE_INDICES)
def test_indices_at_the_ends_of_64_bits(name, dtype):
    ends = np.array([0, 5, 2**62, 2**63 - 1, 2**63, 2**63 + 1, 2**64 - 2, 2**64 - 1], np.uint64)
    donated = () if name.startswith("read") else 0
    with jax.enable_x64():
        hlo = hlo_of(WIDE_INDICES[name], TABLE, dtype(0), dtype(0), donate_argnums=donated)
    executable, module = insitu.compile(hlo), parse(hlo)
    for pair in itertools.product(ends.astype(dtype), repeat=2):
        want = interpret(module, TABLE, *pair)
        np.testing.assert_array_equal(executable(TABLE.copy(), *pair), want)
