"""Arrays that only pass through are not stored, and the results stay as they were."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_matches_interpreter, assert_matches_jax, assert_same, hlo_of, plan_of

from insitu.analysis.axes import splits_of
from insitu.cpu.backend import CpuBackend
from insitu.cpu.native import host_target
from insitu.executable import Executable
from insitu.hlo import parse
from insitu.runtime.thunks import ConditionalThunk, WhileThunk, walk

RNG = np.random.default_rng(0)
N = 1031  # a prime, so that no tile divides it
SQUARE = 4 * N * N


def normal(*dims):
    return RNG.standard_normal(dims, np.float32)


def on_threads(count):
    return CpuBackend(replace(host_target(), threads=count))


def scratch_of(fn, *arguments, **options):
    return plan_of(hlo_of(fn, *arguments, **options), on_threads(1)).arena.size


def attend(q, k, v, mask=None, fill=-1e30):
    scores = q @ k.T
    return jax.nn.softmax(scores if mask is None else jnp.where(mask, scores, fill)) @ v


def causal(q, k, v):
    return attend(q, k, v, jnp.tri(len(q), dtype=bool), -jnp.inf)


def cross_entropy(h, w, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(h @ w), labels[:, None], 1).mean()


def messages(x, w, senders, receivers):
    return jax.ops.segment_sum(jnp.tanh(x[senders] @ w), receivers, len(x))


def pooled(images, filters):
    wide = jax.lax.conv(images, filters, (1, 1), "SAME")
    return jax.lax.reduce_window(wide, -np.inf, jax.lax.max, (1, 1, 5, 5), (1, 1, 4, 4), "VALID")


QKV = normal(N, 8), normal(N, 8), normal(N, 8)
PASSING = {
    "attention": (attend, *QKV),
    "its gradient": (jax.grad(lambda *xs: (attend(*xs) ** 2).sum(), (0, 1, 2)), *QKV),
    "loss": (jax.value_and_grad(cross_entropy, 1), QKV[0], normal(8, N), RNG.integers(0, N, N)),
    "messages": (messages, normal(50, 8), normal(8, 64), *RNG.integers(0, 50, (2, 16 * N))),
    "nearest": (lambda a, b: jax.lax.top_k(a @ b.T, 3), *QKV[:2]),
    "pooling": (pooled, normal(17, 2, 64, 64), normal(16, 2, 3, 3)),
}


@pytest.mark.parametrize("name", PASSING)
def test_an_array_that_passes_through_is_not_stored(name):
    assert_matches_jax(*PASSING[name])
    assert scratch_of(*PASSING[name]) < SQUARE / 3


def test_an_array_that_is_needed_after_all_of_it_is_stored():
    def balanced(q, k, v):
        weights = jnp.exp(q @ k.T / 8)
        return (weights / weights.sum(0) / weights.sum(1, keepdims=True)) @ v

    assert_matches_jax(balanced, *QKV)
    assert scratch_of(balanced, *QKV) >= SQUARE


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: jax.grad(lambda *xs: f(*xs).sum())])
def test_scratch_of_attention_is_linear_in_the_length(wrap):
    fn = wrap(lambda q, k, v: jax.nn.dot_product_attention(q, k, v, is_causal=True))
    short, long = (
        scratch_of(fn, *[jax.ShapeDtypeStruct((1, n, 12, 64), np.float32)] * 3)
        for n in (4096, 32768)
    )
    assert long < min(9 * short, 2**28)


def test_threads_take_tiles_and_change_no_bit():
    hlo = hlo_of(attend, *QKV)
    one, several = (Executable(parse(hlo), on_threads(n)) for n in (1, 2))
    assert any(isinstance(x, WhileThunk) and x.sharing for x in several.program.thunks)
    np.testing.assert_array_equal(one(*QKV), several(*QKV))


def test_threads_do_not_take_tiles_that_add_to_one_array():
    program = plan_of(hlo_of(*PASSING["messages"]), on_threads(2))
    assert [x.sharing for x in program.thunks if isinstance(x, WhileThunk)] == [None]


def test_totals_of_many_tiles_are_summed_in_blocks():
    a = np.full((6000, 2), 0.3, np.float32)
    executable = assert_matches_jax(lambda a: jnp.exp(a @ a.T).max(), a[:N])
    assert executable.program.arena.size < SQUARE / 3
    (total,) = Executable(parse(hlo_of(lambda a: jnp.abs(a @ a.T).sum(), a)), CpuBackend())(a)
    assert total == pytest.approx(2 * 0.3**2 * 6000**2, rel=1e-5)


def test_an_update_in_place_is_not_cut_into_tiles():
    def step(cache, q, k):
        return cache.at[:, :N].set(jax.nn.softmax(q @ k.T))

    hlo = hlo_of(step, normal(N, 8 * N), *QKV[:2], donate_argnums=0)
    assert plan_of(hlo).arena.size < 2 * SQUARE


def skips_columns(executable):
    return any(isinstance(x, ConditionalThunk) for x in walk(executable.program.thunks))


def test_hidden_columns_are_skipped_unless_they_count():
    q, k, v = QKV
    gap = np.subtract.outer(np.arange(N), np.arange(N))
    band = (gap >= 0) & (gap < 40)
    executable = assert_matches_jax(attend, q, k, v, band)
    assert skips_columns(executable)
    spoiled, no_row = v.copy(), band.copy()
    spoiled[900, :2], no_row[5] = (np.inf, np.nan), False
    for given in (q, k, spoiled, band), (q, k, v, no_row), (q, k, v, band.T), (q, k, v, ~band):
        assert_same(executable(*given), [jax.jit(attend)(*given)])


def test_hidden_columns_are_skipped_in_a_gradient():
    gradient = jax.grad(lambda *xs: causal(*xs).sum(), (0, 1, 2))
    executable = assert_matches_jax(gradient, *QKV)
    assert skips_columns(executable)
    q, k, v = (x.copy() for x in QKV)
    v[900] = 3e38  # Its product with the cotangent overflows, and 0 * inf is NaN.
    for got, want in zip(executable(q, k, v), jax.jit(gradient)(q, k, v), strict=True):
        np.testing.assert_array_equal(np.isnan(got), np.isnan(want))


def test_columns_whose_fill_counts_are_not_skipped():
    mask = np.tri(N, dtype=bool)
    assert not skips_columns(assert_matches_jax(lambda *xs: attend(*xs, fill=-1.0), *QKV, mask))


def test_an_array_made_from_small_ones_is_not_kept():
    def shifted(x):
        eye = jnp.eye(N) * x
        return eye[1:] - eye[:-1] * 2

    def tables(a, b):
        return [jnp.bincount(x.astype(np.int32) * 4 + y, length=99) for x in (a, b) for y in (a, b)]

    def steps(x, w):
        return jax.lax.fori_loop(0, 20, lambda _, x: jnp.tanh(x @ w.astype(x.dtype) / 99), x)

    codes = RNG.integers(0, 4, (N, N), np.int8)
    for case in (
        (shifted, normal(N)),
        (tables, codes.ravel(), codes.T.ravel()),
        (steps, normal(N), codes),
    ):
        assert assert_matches_jax(*case).program.arena.size < SQUARE / 8


def test_a_costly_array_is_still_made_before_a_loop():
    def steps(x):
        w = jnp.sin(x[:, None] - x)
        return jax.lax.fori_loop(0, 20, lambda _, x: x @ w, x)

    assert scratch_of(steps, normal(N)) >= SQUARE


@pytest.mark.parametrize(
    ("line", "splits"),
    [
        ("f32[24] reshape(x)", [(0, (0,), 4)]),
        ("f32[2,2,6] reshape(x)", [(0, (0,), 2), (2, (1,), 6)]),
        ("f32[4,6] reverse(x), dimensions={0}", [(1, (1,), 6)]),
        ("f32[3,3] slice(x), slice={[1:4], [1:6:2]}", [(1, (1,), 3)]),
        ("f32[4,7] pad(x, zero), padding=0_0x0_1", [(0, (0, None), 4)]),
        (
            "f32[2,5] reduce-window(x, zero), window={size=2x2 stride=2x1}, to_apply=add",
            [(0, (0, None), 2)],
        ),
        (
            "f32[4,4] dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={1}",
            [(0, (0, None), 4), (1, (None, 0), 4), (None, (1, 1), 6)],
        ),
    ],
)
def test_splits_follow_from_the_index_rules(line, splits):
    module = parse(f"""
    add {{
      a = f32[] parameter(0)
      b = f32[] parameter(1)
      ROOT sum = f32[] add(a, b)
    }}
    ENTRY main {{
      x = f32[4,6] parameter(0)
      zero = f32[] constant(0)
      ROOT y = {line}
    }}""")
    assert splits_of(module.entry.root) == splits


def test_the_name_of_a_body_does_not_make_its_steps_independent():
    hlo = """
    tile {
      i = s32[] parameter(0)
      x = f32[64,4096] parameter(1)
      zero = s32[] constant(0)
      one = s32[] constant(1)
      next = s32[] add(i, one)
      row = f32[1,4096] dynamic-slice(x, i, zero), dynamic_slice_sizes={1,4096}
      new = f32[1,4096] sine(row)
      y = f32[64,4096] dynamic-update-slice(x, new, next, zero)
      ROOT state = (s32[], f32[64,4096]) tuple(next, y)
    }
    test {
      i = s32[] parameter(0)
      x = f32[64,4096] parameter(1)
      n = s32[] constant(62)
      ROOT going = pred[] compare(i, n), direction=LT
    }
    ENTRY main {
      x = f32[64,4096] parameter(0)
      zero = s32[] constant(0)
      state = (s32[], f32[64,4096]) loop(zero, x), condition=test, body=tile, independent_steps=true
      ROOT y = f32[64,4096] get-tuple-element(state), index=1
    }"""
    thunks = assert_matches_interpreter(hlo, backend=on_threads(2)).program.thunks
    assert [x.sharing for x in walk(thunks) if isinstance(x, WhileThunk)] == [None]
