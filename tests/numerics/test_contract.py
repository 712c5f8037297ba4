"""The numerical contract of docs/math.md, rule by rule."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import sparse
from support import hlo_of, plan_of

import insitu

rng = np.random.default_rng(0)


def normal(*dims):
    return rng.standard_normal(dims, np.float32)


def run(fn, *arguments, **options):
    (result,) = insitu.compile(hlo_of(fn, *arguments), **options)(*arguments)
    return result


def opcodes(fn, *arguments):
    module = plan_of(hlo_of(fn, *arguments)).module
    return [inst.opcode for each in module.computations for inst in each.instructions]


# One instruction has one value


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_a_product_that_only_a_sum_takes_is_rounded_with_it(size):
    a, b, c = normal(3, size)
    exact = (c - a.astype(float) * b).astype(np.float32)
    np.testing.assert_array_equal(run(lambda a, b, c: c - a * b, a, b, c), exact)


@pytest.mark.parametrize("size", [1, 7, 1000])
@pytest.mark.parametrize(
    "fn",
    [
        lambda a, b, rounded: lax.optimization_barrier(a * b) - rounded,
        lambda a, b, rounded: -lax.optimization_barrier(-(a * b)[None].T).T[0] - rounded,
        lambda a, b, rounded: jnp.maximum(a * b - rounded, a * b + -rounded),
        lambda a, b, rounded: lax.fori_loop(
            0, 2, lambda i, x: jnp.where(i, lax.optimization_barrier(x) - rounded, a * b), a
        ),
    ],
    ids=["barrier", "barrier among views", "two uses", "barrier in an unrolled loop"],
)
def test_a_product_that_is_observed_is_rounded(fn, size):
    a, b = normal(2, size)
    assert not run(fn, a, b, a * b).any()


def test_a_division_by_a_constant_behind_a_barrier_is_a_division():
    x = normal(100)
    got = run(lambda x: x / lax.optimization_barrier(np.float32(3)), x)
    np.testing.assert_array_equal(got, x / np.float32(3))


@pytest.mark.parametrize("outer", [jax.nn.softmax, lambda z: jax.nn.logsumexp(z, -1)])
@pytest.mark.parametrize("dims", [(4, 8), (4, 64, 64)])
def test_softmax_of_a_row_that_is_masked_and_then_scaled_is_finite(outer, dims):
    x, mask = normal(*dims), np.ones(dims, bool)
    mask[1] = False

    def fn(x, mask):
        return outer(jnp.where(mask, x, -1e30) / np.sqrt(np.float32(48)))

    np.testing.assert_allclose(run(fn, x, mask), fn(x, mask), 1e-5)


def test_an_element_of_a_generated_array_equals_the_arrays():
    def fn(start):
        times = lax.iota(np.float32, 500) * 0.1 + start
        return lax.map(lambda i: (times == times[i]).sum(), jnp.arange(500))

    assert (run(fn, np.float32(0.3)) == 1).all()


def test_a_gradient_that_computes_a_value_again_gets_the_same_bits():
    @jax.custom_vjp
    def witness(x, seen):
        return seen

    witness.defvjp(lambda x, seen: (seen, x), lambda x, _: (x, x))

    def forward(a, b):
        return lax.scan(lambda _, ab: (None, witness(ab[0] * ab[1] + 0.1, ab[0])), None, (a, b))[1]

    def fn(a, b):
        return jax.grad(lambda b: forward(a, b).sum())(b)

    a, b = normal(2, 64, 200)
    inner = (a.astype(float) * b + np.float32(0.1)).astype(np.float32)
    assert any((run(fn, a, b) == x * a).all() for x in (inner, a * b + np.float32(0.1)))


# A rewrite does not worsen the error bound


def embedding_step(w, rows):
    return w - 0.1 * jax.grad(lambda w: w[rows].astype(jnp.float32).mean(0).sum())(w)


def deposit(w, cells):
    return jnp.zeros_like(w).at[cells].add(1)


def unit(w, cell):
    return jnp.zeros_like(w).at[cell].set(1)


def counted(w, cells):
    return lax.scan(lambda z, cell: (z + unit(z, cell), None), jnp.zeros_like(w), cells)[0]


def maybe(w, cells, build):
    return lax.cond(cells[0] == 0, lambda: build(w, cells), lambda: jnp.zeros_like(w))


def nested(w, cells):
    def step(z, some):
        return z + counted(z, some) + deposit(z, some), None

    return lax.scan(step, jnp.zeros_like(w), cells[:100].reshape(10, 10))[0]


SPARSE_SUMS = {
    "embedding": lambda w, cells: embedding_step(w / 256, cells[:128]),
    "repeated indices": lambda w, cells: w + deposit(w, cells),
    "scaled": lambda w, cells: w - 0.25 * deposit(w, cells),
    "overlapping slices": lambda w, cells: w + sum(unit(w, cells[n]) for n in range(12)),
    "overlapping pads": lambda w, _: (
        w + sum(jnp.pad(w[:n] * 0 + 1, (0, len(w) - n)) for n in (1, 2))
    ),
    "two lists": lambda w, cells: w + (256 * unit(w, cells[0]) + deposit(w, cells)),
    "inner loop": lambda w, cells: w + counted(w, cells),
    "scaled inner loop": lambda w, cells: w - 0.5 * (counted(w, cells) + unit(w, cells[1])),
    "nested loops": lambda w, cells: w + nested(w, cells),
    "branch": lambda w, cells: w + maybe(w, cells, deposit),
    "branches": lambda w, cells: w + (maybe(w, cells, deposit) + maybe(w, cells + 1, deposit)),
    "loop in a branch": lambda w, cells: w + (maybe(w, cells, counted) + unit(w, cells[0])),
}


@pytest.mark.parametrize("name", SPARSE_SUMS)
def test_terms_meet_each_other_before_a_larger_value(name):
    w, cells, fn = jnp.full(400_000, 256, jnp.bfloat16), np.zeros(200, np.int32), SPARSE_SUMS[name]
    executable = insitu.compile(hlo_of(fn, w, cells, donate_argnums=0))
    with jax.disable_jit():
        want = fn(w, cells)
    np.testing.assert_array_equal(executable(np.array(w), cells)[0], want)
    assert want[0] != want[-1]
    assert executable.report.temp_bytes < w.nbytes // 8
    assert not executable.report.whole_array_work


def test_a_deep_product_is_summed_before_it_meets_its_addend():
    c, a, b = (
        np.full(dims, x, np.float32)
        for dims, x in [((64, 64), 2**24), ((64, 4096), 2**-9), ((4096, 64), 1)]
    )
    hlo = hlo_of(lambda c, a, b: c + a @ b, c, a, b, donate_argnums=0)
    assert (insitu.compile(hlo)(c, a, b)[0] == 2**24 + 8).all()


def test_products_that_cancel_in_each_step_of_a_loop_still_do():
    def fn(xs, ys):
        def step(total, pair):
            return total + (jnp.outer(*pair) - jnp.outer(pair[0], pair[1] + 1)), None

        return lax.scan(step, jnp.zeros((32, 32)), (xs, ys))[0]

    xs, ys = np.ones((512, 32), np.float32), np.full((512, 32), 2**22, np.float32)
    assert (run(fn, xs, ys) == -512).all()


TENTH = np.float32(0.1)


@pytest.mark.parametrize(
    ("dims", "axes"),
    [
        ((10**8,), 0),
        ((1, 10**8 + 7), 1),
        ((1, 2160, 3840, 3), None),
        ((2, 10**7 + 19, 5), 1),
        ((2, 3001, 3, 4099, 2), (1, 3)),
    ],
)
def test_a_long_sum_of_equal_terms(dims, axes):
    def fn(x):  # The terms are never stored.
        return (x + 0 * lax.broadcasted_iota(np.float32, dims, int(np.argmax(dims)))).mean(axes)

    np.testing.assert_allclose(run(fn, TENTH), TENTH, 1e-5)


@pytest.mark.parametrize(
    ("fn", "dims"),
    [
        (lambda x: x.sum(1), (1, 20_000, 300)),
        (lambda x: x.cumsum(0)[-1], (30_000, 100)),
        (lambda x: x.cumsum(0)[-1], (2000, 5)),
        (lambda x: x.cumsum()[-1], (3_000_000,)),
        (lambda x: x.T @ x, (1_000_003, 4)),
        (lambda x: x.T @ x, (100_003, 48)),
        (lambda x: x @ x[0], (3, 2_000_003)),
        (lambda x: x[:, 0] @ x, (20_011, 300)),
        (lambda x: x.ravel() @ x.ravel(), (3_000_000,)),
    ],
)
def test_long_sums_of_stored_terms(fn, dims):
    x = np.full(dims, TENTH)
    np.testing.assert_allclose(run(fn, x), fn(x.astype(float)), 1e-5)


def test_a_long_row_of_a_sparse_matrix():
    def fn(x, columns):
        return sparse.BCSR((x, columns, jnp.array([0, len(x)])), shape=(1, len(x))) @ x

    got = run(fn, np.full(20_000, TENTH), np.arange(20_000, dtype=np.int32))
    np.testing.assert_allclose(got, 20_000 * float(TENTH) ** 2, 1e-5)


def test_the_deviation_of_long_chains_with_an_offset():
    chains = 10.1 + 0.01 * normal(2, 500_000, 5)
    np.testing.assert_allclose(run(lambda x: x.std(1), chains), chains.astype(float).std(1), 1e-5)


def test_a_long_product_with_a_first_factor():
    x = np.ones((3, 5000), np.float32)
    x[:, ::1000] = 2
    got = run(lambda x: lax.reduce(x, np.float32(3), lambda a, b: b * a * 1, [1]), x)
    assert (got == 96).all()


# What XLA keeps finite


def cross_entropy(logits):
    log_p = jax.nn.log_softmax(jnp.where(np.arange(200) % 2 == 0, logits, -jnp.inf))
    return -(jax.nn.one_hot(np.zeros(5, int), 200) * log_p).sum(-1).mean()


def with_gaps(x):
    return jnp.where(x > 1, np.nan, x)


FINITE = {
    "cross-entropy": cross_entropy,
    "squared error": lambda x: (with_gaps(x) ** 2 * ~jnp.isnan(with_gaps(x))).sum(),
    "pair energy": lambda x: ((d := abs(x[0, :, None] - x[0])) > 0) * (1 / d),
    "transposed mask": lambda x: (x <= 1).astype(x.dtype).T * with_gaps(x).T,
    "small identity": lambda x: jnp.eye(3) * (x[:3, :3] / jnp.eye(3)),
    "complex": lambda x: (x <= 1) * (with_gaps(x) * 1j),
    "bf16": lambda x: jnp.vdot((x <= 1).astype(jnp.bfloat16), with_gaps(x)),
    "dot of rows": lambda x: jnp.einsum("ij,ij->i", (x <= 1).astype(x.dtype), with_gaps(x)),
    "common scale": lambda x: (x + 3e38) * 2 + (x - 3e38) * 2,
    "root of a reciprocal": lambda x: lax.rsqrt(1 / abs(x + 3e38)),
    "root of a power": lambda x: lax.rsqrt(abs(x + 1e30) ** -2.0),
}


@pytest.mark.parametrize("name", FINITE)
def test_what_a_rule_of_xla_keeps_finite(name):
    x, fn = normal(5, 200), FINITE[name]
    got = run(fn, x)
    assert np.isfinite(got).all()
    if np.isfinite(want := jax.jit(fn)(x)).all():
        np.testing.assert_allclose(got, want, 1e-4)


def test_any_other_zero_times_infinity_is_nan():
    x = np.array([np.inf, 1], np.float32)
    assert np.isnan(run(lambda x: (1 - (x > 1).astype(x.dtype)) * x, x)[0])


def test_half_of_each_term_does_not_overflow():
    x = np.full(3, 3e38, np.float32)
    assert np.isfinite(run(lambda x, y: x * 0.5 + y * 0.5, x, x)).all()


# Strict rounding


def test_strict_rounding_contracts_nothing():
    def fn(c, a):
        return jnp.sqrt(c * c - a * a)

    x = normal(1000)
    assert "multiply-add" in opcodes(fn, x, x)
    assert not insitu.jit(fn, rounding="strict")(x, x).any()


def test_strict_rounding_divides():
    x = normal(1000)
    np.testing.assert_array_equal(run(lambda x: x / 7, x, rounding="strict"), x / np.float32(7))


def test_strict_rounding_keeps_the_order_of_a_loops_sum():
    def fn(xs):
        return lax.scan(lambda t, x: (t + jnp.outer(x, x), None), jnp.zeros((32, 32)), xs)[0]

    xs = normal(300, 32)
    want = sum(np.outer(x, x) for x in xs)
    np.testing.assert_array_equal(run(fn, xs, rounding="strict"), want)
    assert (run(fn, xs) != want).any()
