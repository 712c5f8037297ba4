"""Gathers from tables on both sides of what fits in registers."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assembly_of, assert_matches_interpreter, assert_matches_jax, hlo_of

from insitu.cpu import native
from insitu.cpu.backend import CpuBackend

SIZES = (2, 3, 7, 8, 9, 16, 17, 31, 33, 64, 101, 128, 129)


@pytest.mark.parametrize("vector_bytes", [32, 64])
@pytest.mark.parametrize("dtype", ["bool", "int8", "bfloat16", "float32", "int64", "complex64"])
def test_every_place_gives_its_element(dtype, vector_bytes):
    def look_up(tables, places):
        return [table.at[places].get(mode="clip") for table in tables]

    rng = np.random.default_rng(0)
    tables = [(rng.integers(-2, 3, n) * rng.integers(1, 60, n)).astype(dtype) for n in SIZES]
    places = rng.permutation(np.arange(-140, 157, dtype=np.int32))
    backend = CpuBackend(replace(native.host_target(), vector_bytes=vector_bytes))
    with jax.enable_x64():
        hlo = hlo_of(look_up, tables, places)
    assert_matches_interpreter(hlo, *tables, places, backend=backend)


@pytest.mark.parametrize("count", [3, 4, 7, 12, 19])
@pytest.mark.parametrize("dtype", ["int8", "float64"])
def test_any_number_of_places_is_read_in_each_step(dtype, count):
    def look_up(table, picks):
        return jax.lax.scan(lambda at, pick: ((at + pick) % 21, table[at]), picks[0], picks)

    rng = np.random.default_rng(0)
    table, picks = rng.permutation(21).astype(dtype), rng.integers(0, 21, (30, count), np.int32)
    with jax.enable_x64():
        hlo = hlo_of(look_up, table, picks)
    assert_matches_interpreter(hlo, table, picks)


@pytest.mark.parametrize("count", [4, 16, 24])
def test_a_table_that_a_loop_changes_is_read_afresh(count):
    def follow(links, picks):
        def step(links, pick):
            found = links[pick]
            return links.at[found[0]].set(found.sum() % 11), found

        return jax.lax.scan(step, links, picks)

    picks = np.random.default_rng(0).integers(0, 11, (200, count), np.int32)
    assert_matches_jax(follow, np.arange(11, dtype=np.int32), picks)


@pytest.mark.parametrize("features", ["+avx2", "+avx2,+avx512f,+avx512vl,+avx512dq"])
def test_a_small_table_is_not_read_lane_by_lane(features):
    target = native.describe_target("x86_64-linux-gnu", "x86-64", features)
    hlo = hlo_of(lambda table, places: table[places], jnp.ones(13), jnp.arange(1024))
    code = assembly_of(hlo, target)
    assert "vperm" in code
    assert "vpextr" not in code


@pytest.mark.parametrize("vector_bytes", [16, 32, 64])
@pytest.mark.parametrize("dtype", ["bool", "int8", "float32", "float64"])
def test_repeated_elements(dtype, vector_bytes):
    def repeated(x):
        return [jnp.repeat(x, n, -1)[:, n % 3 :] == jnp.tile(x, n)[:, n % 3 :] for n in (2, 3, 11)]

    x = np.random.default_rng(0).integers(0, 3, (3, 203)).astype(dtype)
    backend = CpuBackend(replace(native.host_target(), vector_bytes=vector_bytes))
    with jax.enable_x64():
        assert_matches_interpreter(hlo_of(repeated, x), x, backend=backend)
