"""Each kind of kernel, as a node of its own and inside a single block."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from on_device import check, commands_of, compile_for, cpu_hlo, floats, integers, kernel_verbs
from support import assert_same

from insitu import pipeline
from insitu.cuda import blocks, fusions, kernels, reductions, sorting
from insitu.cuda import commands as c
from insitu.runtime.program import Program


@pytest.fixture(params=["grid", "block"])
def either_way(request, monkeypatch):
    """Runs the test once with no task small enough for one block, and once with all."""
    monkeypatch.setattr(blocks, "NODE_WORK", -1 if request.param == "grid" else 1 << 60)
    return request.param


def beside_another(fn):
    """A second result, so that the kernel does not have a block to itself."""
    return lambda x, *rest: (fn(x, *rest), x.ravel()[0] + 1)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_math_functions_come_from_libdevice(device, dtype):
    def fn(x):
        y = jnp.abs(x) + 0.5
        return jnp.exp(x), jnp.log(y), jnp.sin(x), jnp.tanh(x), y**x, lax.erf(x), lax.rem(x, y)

    check(device, fn, floats(100, dtype=dtype))


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, jnp.bfloat16, np.float16, np.complex64])
def test_narrow_and_complex_types(device, dtype):
    x = integers(9, 7, 19).astype(dtype)
    check(device, lambda x: (x * x + x[::-1], x.T, x.sum(1, dtype=dtype)), x)


@pytest.mark.parametrize(
    ("dims", "axes"),
    [
        ((1000,), 0),
        ((9, 67), 1),
        ((3, 600), 1),
        ((300, 5), 0),
        ((70, 40), 0),
        ((5, 33, 6), 1),
        ((7, 3, 21), (0, 2)),
        ((90, 3), 1),
    ],
)
def test_reductions(device, either_way, dims, axes):
    check(device, beside_another(lambda x: (x * x).sum(axes) + 1), integers(99, *dims))


def test_reduction_of_two_arrays_keeps_the_first_of_equals(device, either_way):
    check(device, beside_another(lambda x: x.argmax(1)), integers(5, 3, 500).astype(np.float64))


def test_many_reductions_of_one_array_share_a_kernel(device, either_way):
    check(device, lambda x: [(x + n).max(1) for n in range(6)], integers(99, 2, 600))


def test_initial_value_is_used_once(device, either_way):
    fn = beside_another(lambda x: lax.reduce(x, np.int32(7), lambda a, b: a + b + 0 * a, (0,)))
    check(device, fn, integers(99, 700))


@pytest.mark.parametrize(("dims", "axis"), [((5000,), 0), ((2, 4099), 1), ((700, 9), 0)])
def test_long_reduction_is_split_between_blocks(device, either_way, monkeypatch, dims, axis):
    monkeypatch.setattr(reductions, "MIN_PARTS", 2)
    executable = check(device, beside_another(lambda x: x.sum(axis)), integers(99, *dims))
    assert either_way == "block" or "reduce parts" in str(executable.commands)


def test_rows_are_stored_while_they_are_reduced(device, either_way):
    check(device, beside_another(jax.nn.softmax), floats(11, 70))


def normalised(x, scale):
    x = x - x.mean(-1, keepdims=True)
    return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5) * scale


@pytest.mark.parametrize("fn", [normalised, lambda x, scale: jax.nn.softmax(x * scale)])
@pytest.mark.parametrize("dims", [(2, 48, 64), (84, 512), (256, 5), (128, 20)])
def test_reductions_and_the_work_on_their_rows_are_one_kernel(device, monkeypatch, fn, dims):
    monkeypatch.setattr(blocks, "NODE_WORK", -1)
    assert kernel_verbs(check(device, fn, floats(*dims), floats(dims[-1]))) == ["rows"]


@pytest.mark.parametrize(
    ("fn", "dims"),
    [
        (lambda x: x - x.max(1)[::-1, None], (16, 128)),
        (lambda x: x - x.max(1), (128, 128)),
        (lambda x: (x - x.max(1)[:, None]).T, (16, 128)),
        (lambda x: x - x.max(0), (16, 128)),
        (lambda x: x - x.max(1)[:, None], (15, 128)),
        (lambda x: x.max(1)[:, None] * jnp.arange(999, dtype=x.dtype), (16, 128)),
    ],
)
def test_work_on_other_blocks_rows_is_another_kernel(device, monkeypatch, fn, dims):
    monkeypatch.setattr(blocks, "NODE_WORK", -1)
    assert "rows" not in kernel_verbs(check(device, fn, floats(*dims)))


@pytest.mark.parametrize("spec", ["k,kn->n", "nk,k->n", "mk,kn->mn", "mk,nk->mn", "bk,bk->b"])
def test_small_dots_are_generated(device, either_way, spec):
    sizes = {"m": 3, "n": 37, "k": 50, "b": 5}
    x, y = (floats(*map(sizes.get, axes)) for axes in spec.partition("-")[0].split(","))
    executable = check(device, beside_another(lambda x, y: jnp.einsum(spec, x, y) * 2), x, y)
    assert not commands_of(executable, c.Traced)


def test_gradient_of_a_pool_goes_to_the_first_of_equal_maxima(device, either_way):
    def pooled(x):
        return lax.reduce_window(x, -np.inf, lax.max, (5, 5), (4, 4), "VALID").sum()

    check(device, jax.grad(pooled), integers(3, 40, 40, dtype=np.float32))


def test_windows_and_running_totals(device, either_way):
    def fn(x):
        return lax.reduce_window(x, -np.inf, lax.max, (4, 5), (2, 3), "SAME"), x.cumsum(1)

    check(device, fn, floats(6, 90))


@pytest.mark.parametrize(
    ("dims", "order"), [((64, 32), (1, 0)), ((45, 70), (1, 0)), ((17, 2, 40), (2, 1, 0))]
)
def test_large_transposes_go_through_tiles(device, monkeypatch, dims, order):
    monkeypatch.setattr(fusions, "MIN_TILED_ELEMENTS", 1000)
    x = floats(*dims)
    executable = check(device, lambda x, y: x.transpose(order) * y, x, x.transpose(order) + 1)
    assert kernel_verbs(executable) == ["transpose"]


def test_transpose_that_keeps_its_rows_needs_no_tiles(device, monkeypatch):
    monkeypatch.setattr(fusions, "MIN_TILED_ELEMENTS", 1000)
    executable = check(device, lambda x: x.transpose(1, 0, 2), floats(6, 7, 32))
    assert kernel_verbs(executable) == ["loop"]


def test_gather_clamps_its_indices(device, either_way):
    fn = beside_another(lambda x, at: x.at[at].get(mode="clip"))
    check(device, fn, floats(20, 9), integers(30, 25) - 4)


@pytest.mark.parametrize("count", [5, 60])
@pytest.mark.parametrize(
    ("method", "dtype"),
    [
        ("add", np.float32),
        ("add", np.int16),
        ("add", np.int8),
        ("max", np.uint8),
        ("max", jnp.int4),
        ("max", jnp.float8_e4m3fn),
        ("max", np.int32),
        ("min", np.float64),
        ("multiply", np.int64),
        ("set", np.int32),
    ],
)
def test_scatter_with_colliding_and_wild_indices(device, method, dtype, count):
    x, updates = integers(9, 12, 8, dtype=dtype), integers(3, count, 8, dtype=dtype) + dtype(1)
    check(device, lambda x, at, u: getattr(x.at[at], method)(u), x, integers(14, count), updates)


@pytest.mark.parametrize(
    ("method", "dtype"),
    [("set", "f4"), ("set", "?"), ("set", "u1"), ("max", "?"), ("min", "?"), ("add", "i1")],
)
def test_many_updates_are_applied_at_once(device, method, dtype):
    def fn(x, at, updates):
        return getattr(x.at[at], method)(updates)

    order = np.random.default_rng(0).permutation(1101)
    x, updates = integers(2, 1101, dtype=dtype), integers(3, 1101, dtype=dtype)
    launches = commands_of(check(device, fn, x, order, updates), c.Launch)
    assert max(launch.grid[0] * launch.block[0] for launch in launches) >= 512


def test_kernel_of_thousands_of_arrays_keeps_to_the_limit_on_parameters(monkeypatch):
    monkeypatch.setattr(pipeline, "Program", Program)  # The plan's checker would take 15 s.
    names = [f"x{n}" for n in range(2100)]
    lines = [
        f"{x} = s32[] parameter({n})  {x}.y = s32[] negate({x})\n" for n, x in enumerate(names)
    ]
    shape, results = ", ".join(["s32[]"] * len(names)), ", ".join(f"{x}.y" for x in names)
    hlo = f"ENTRY e {{ {''.join(lines)}  ROOT t = ({shape}) tuple({results}) }}"
    launches = commands_of(compile_for(None, hlo), c.Launch)
    assert max(8 * len(launch.arguments) for launch in launches) == 32_760


def test_addresses_and_handles_beyond_that_limit_come_from_a_table(device, either_way, monkeypatch):
    def fn(steps, *arrays):
        return lax.fori_loop(0, steps, lambda _, xs: (sum(xs), *xs[:-1]), arrays)

    monkeypatch.setattr(kernels, "MAX_PARAMETERS", 2)
    arrays = [floats(100, seed=n) for n in range(4)]
    executable = check(device, fn, np.int32(3), *arrays)
    assert {len(launch.arguments) for launch in commands_of(executable, c.Launch)} <= {1, 2}
    assert_same(executable(np.int32(1), *arrays), [sum(arrays), *arrays[:-1]])


@pytest.mark.parametrize("term", [0, 2.0**-149, 2.0**-125, -(2.0**-102), 2.0**-101, 1])
def test_colliding_sums_keep_subnormals(device, term):
    x = np.float32([2.0**-149, 2.0**-126 - 2.0**-149, -(2.0**-127), 2.0**-102 + 2.0**-125] * 50)
    at, updates = np.arange(200)[::-1].copy(), np.full(200, term, np.float32)
    hlo = cpu_hlo(lambda x, at, u: x.at[at].add(u), x, at, updates)
    executable = compile_for(device, hlo)
    assert "atom" in executable.commands.recording.ptx
    np.testing.assert_array_equal(executable(x, at, updates)[0], x + updates)


@pytest.mark.parametrize(("dims", "axis"), [((3, 30), 1), ((150,), 0), ((45, 3), 0)])
def test_sort_is_stable(device, either_way, monkeypatch, dims, axis):
    monkeypatch.setattr(sorting, "MAX_ONE_PASS", 30)
    monkeypatch.setattr(sorting, "FIRST_RUN", 5)
    keys = integers(7, *dims).astype(np.float32)
    keys.flat[::11], keys.flat[1::13] = np.nan, -0.0
    check(device, lambda k, v: lax.sort((k, v), axis, num_keys=1), keys, integers(1000, *dims))


@pytest.mark.parametrize("k", [1, 7, 40, 141])
def test_top_k_prefers_the_lower_index(device, k):
    check(device, lambda x: lax.top_k(x, k), integers(20, 2, 141).astype(np.float32))


def test_a_long_rolling_window(device):
    def rolling(x):
        return lax.reduce_window(x, -jnp.inf, lax.max, (97,), (1,), "SAME")

    check(device, rolling, floats(300))


def test_a_ragged_product_in_tiles(device):
    hlo = """ENTRY main {
      x = f32[19,32] parameter(0)
      w = f32[3,32,20] parameter(1)
      sizes = s32[3] parameter(2)
      ROOT y = f32[19,20] ragged-dot(x, w, sizes), lhs_contracting_dims={1},
        rhs_contracting_dims={1}, lhs_ragged_dims={0}, rhs_group_dims={0}
    }"""
    check(device, hlo, floats(19, 32), floats(3, 32, 20), np.int32([9, 0, 8]))
