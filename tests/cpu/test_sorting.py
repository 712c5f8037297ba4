from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_matches_interpreter, hlo_of, plan_of

import insitu
from insitu.cpu.backend import CpuBackend
from insitu.cpu.native import host_target
from insitu.executable import Executable
from insitu.hlo import parse
from insitu.runtime.thunks import RegionThunk

AWKWARD = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0]


def with_ties(dims, dtype, seed=0):
    rng = np.random.default_rng(seed)
    if np.dtype(dtype).kind == "f":
        pool = np.append(rng.standard_normal(dims[-1] // 2 + 1) * 100, AWKWARD).astype(dtype)
    elif dtype == "bool":
        pool = np.array([False, True])
    else:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        drawn = rng.integers(low, high, dims[-1] // 2 + 1, dtype)
        pool = np.append(drawn, np.array([low, high], dtype))
    return rng.choice(pool, dims)


def assert_same_bits_as_jax(fn, *arguments):
    with jax.enable_x64():
        got = insitu.compile(hlo_of(fn, *arguments))(*arguments)
        want = jax.tree.leaves(jax.jit(fn)(*arguments))
    for ours, theirs in zip(got, want, strict=True):
        assert ours.tobytes() == np.asarray(theirs).tobytes()


def with_places(x, axis=-1):
    return lax.sort_key_val(x, lax.broadcasted_iota("int32", x.shape, axis % x.ndim), axis)


@pytest.mark.parametrize(
    "dims", [(2,), (3, 7), (40, 5), (3, 37), (700,), (9, 1001), (2, 30_011)], ids=str
)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_floats_sort_stably_with_nans_and_zeros(dims, dtype):
    assert_same_bits_as_jax(with_places, with_ties(dims, dtype))


@pytest.mark.parametrize(
    "dtype", ["bool", "float16", "int8", "uint16", "int32", "uint32", "uint64"]
)
def test_other_types_sort_over_their_whole_range(dtype):
    short, long = with_ties((2, 50), dtype), with_ties((2, 600), dtype)
    assert_same_bits_as_jax(lambda x, y: (with_places(x), with_places(y)), short, long)


@pytest.mark.parametrize("greatest", [1, 200, 60_000, 10**7])
def test_digits_on_which_all_keys_agree_are_skipped(greatest):
    keys = np.random.default_rng(0).integers(0, greatest, 900, np.int32)
    assert_same_bits_as_jax(with_places, keys)


@pytest.mark.parametrize("length", [203, 30_011])
def test_rows_that_are_nearly_in_order(length):
    rows = np.tile(np.sort(with_ties((length,), "float32")), (6, 1))
    rows[1, ::37] = rows[1, 3::37][-1]
    rows[2, -1], rows[3, 0] = -np.inf, np.inf
    rows[4, length // 2 :] = rows[4, length // 2 :][::-1]
    rows[5, : length - 1 : 2], rows[5, 1::2] = rows[0, 1::2], rows[0, : length - 1 : 2]
    assert_same_bits_as_jax(with_places, rows)


@pytest.mark.parametrize("length", [3000, 40_000])
def test_leading_digits_that_only_seem_to_tell_keys_apart(length):
    high, low = np.random.default_rng(0).integers(0, 200, (2, length), np.int64)
    assert_same_bits_as_jax(with_places, high * 0x0001010101000000 + low)


def hard_rows(length, dtype):
    """Floats have neither a NaN nor a -0 before the last row."""
    ties = with_ties((length,), dtype)
    plain = np.where((ties != ties) | (ties == 0), np.ones((), dtype), ties)
    rising = np.sort(plain)
    pipe, few = (
        np.append(rising[::2], rising[1::2][::-1]),
        rising[[0, -1, 9]][np.arange(length) % 3],
    )
    return np.stack([plain, rising, rising[::-1], pipe, few, np.full_like(plain, rising[-1]), ties])


@pytest.mark.parametrize("length", [99, 256, 257, 20_011])
@pytest.mark.parametrize("dtype", ["float32", "float64", "uint32", "int64"])
def test_an_array_that_is_its_own_key(dtype, length):
    assert_same_bits_as_jax(jnp.sort, hard_rows(length, dtype))


@pytest.mark.parametrize("vector_bytes", [16, 64])
@pytest.mark.parametrize("dtype", ["int32", "uint64"])
def test_other_vector_widths(dtype, vector_bytes):
    x = hard_rows(1500, dtype)
    with jax.enable_x64():
        hlo = hlo_of(jnp.sort, x)
    backend = CpuBackend(replace(host_target(), vector_bytes=vector_bytes))
    np.testing.assert_array_equal(Executable(parse(hlo), backend)(x)[0], np.sort(x))


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_only_the_ranks_that_are_read_are_sorted(dtype):
    def fn(x):
        return jnp.sort(x)[:, 2000:2300:7], lax.top_k(x, 3000)[0][:, -1]

    x = hard_rows(5003, dtype)
    assert_same_bits_as_jax(fn, x)
    with jax.enable_x64():
        steps = plan_of(hlo_of(fn, x)).module.entry.instructions
    wanted = {inst.attrs["wanted_ranks"] for inst in steps if inst.opcode == "sort"}
    assert wanted == {(2000, 2300), (2999, 3000)}


@pytest.mark.parametrize("length", [5, 60, 800])
def test_several_keys(length):
    major = np.random.default_rng(0).integers(0, 4, length, np.int32)
    assert_same_bits_as_jax(lambda *keys: jnp.lexsort(keys), with_ties((length,), "float64"), major)


@pytest.mark.parametrize("length", [100, 2000, 200_000])
def test_a_sort_works_in_its_result(length):
    x = np.random.default_rng(0).integers(0, 70_000, length, np.int32)
    run = insitu.compile(hlo_of(lambda x: jnp.sort(x + 1), x))
    np.testing.assert_array_equal(run(x)[0], np.sort(x + 1))
    assert run.report.temp_bytes < 80_000


@pytest.mark.parametrize(("stop", "opcode"), [(7, "topk"), (200, "sort")])
def test_the_head_of_a_sort_is_selected(stop, opcode):
    def fn(x):
        return jnp.argsort(x)[1:, 2:stop:2], jnp.sort(-x)[:, :stop]

    x = with_ties((3, 300), "float32")
    assert_same_bits_as_jax(fn, x)
    opcodes = {inst.opcode for inst in plan_of(hlo_of(fn, x)).module.entry.instructions}
    assert opcodes & {"sort", "topk"} == {opcode}


def test_a_leading_axis():
    assert_same_bits_as_jax(lambda x: with_places(x, 0), with_ties((30, 4, 5), "float32"))


def sort_hlo(length, comparison):
    return f"""
    before {{
      a = s32[] parameter(0)
      b = s32[] parameter(1)
      {comparison}
    }}
    ENTRY main {{
      x = s32[3,{length}] parameter(0)
      ROOT sorted = s32[3,{length}] sort(x), dimensions={{1}}, is_stable=true, to_apply=before
    }}"""


@pytest.mark.parametrize("length", [1, 6, 16, 100, 2049])
@pytest.mark.parametrize(
    "comparison",
    [
        "ROOT c = pred[] compare(b, a), direction=LT",
        """gap = s32[] subtract(a, b)
        zero = s32[] constant(0)
        ROOT c = pred[] compare(gap, zero), direction=GT""",
    ],
    ids=["swapped", "without keys"],
)
def test_other_comparators(length, comparison):
    x = np.random.default_rng(0).integers(-500, 500, (3, length), np.int32)
    (got,) = insitu.compile(sort_hlo(length, comparison))(x)
    np.testing.assert_array_equal(got, -np.sort(-x))


def test_a_comparator_that_is_no_order_still_gives_a_permutation():
    comparison = "minus = s32[] negate(b)\n ROOT c = pred[] compare(a, minus), direction=LT"
    x = np.random.default_rng(0).integers(-500, 500, (3, 77), np.int32)
    (got,) = insitu.compile(sort_hlo(77, comparison))(x)
    np.testing.assert_array_equal(np.sort(got), np.sort(x))


def test_a_tiny_sort_keeps_its_loop_in_registers():
    def fn(x):
        return lax.fori_loop(0, 100, lambda _, x: jnp.sort(1 - x * x), x)

    assert {type(t) for t in plan_of(hlo_of(fn, np.ones(5, np.float32))).thunks} == {RegionThunk}


@pytest.mark.parametrize(
    ("dims", "k"), [((6,), 2), ((50, 9), 9), ((3, 100), 1), ((9, 5003), 40), ((2, 300), 250)]
)
@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_top_k(dims, k, dtype):
    assert_same_bits_as_jax(lambda x: lax.top_k(x, k), with_ties(dims, dtype))


def test_top_k_of_ordered_and_constant_rows():
    rising, limits = np.arange(3000, dtype=np.int32), np.iinfo(np.int32)
    constant = [np.full_like(rising, value) for value in (limits.min, limits.max)]
    assert_same_bits_as_jax(lambda x: lax.top_k(x, 20), np.stack([rising, -rising, *constant]))


def test_the_least_k():
    hlo = """ENTRY main {
      x = u8[2,500] parameter(0)
      ROOT least = (u8[2,7], s32[2,7]) topk(x), k=7, largest=false
    }"""
    x = with_ties((2, 500), "uint8")
    values, places = insitu.compile(hlo)(x)
    np.testing.assert_array_equal(places, np.argsort(x, kind="stable")[:, :7])
    np.testing.assert_array_equal(values, np.sort(x)[:, :7])


def test_top_k_of_signed_integers_narrower_than_a_byte():
    assert_matches_interpreter("""ENTRY main {
      x = s4[200] parameter(0)
      ROOT best = (s4[5], s32[5]) topk(x), k=5, largest=true
    }""")
