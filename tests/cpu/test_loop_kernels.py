"""Each loop nest, at every vector width and at sizes that leave tails."""

import re
from dataclasses import replace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assembly_of, assert_matches_interpreter, assert_matches_jax, hlo_of, plan_of

import insitu
from insitu.codegen.unit import Unit
from insitu.cpu import backend, launch, loops, native, parts, sweeps, transposes
from insitu.cpu.backend import CpuBackend
from insitu.cpu.recorder import Recording
from insitu.cpu.support import RUN_TASKS
from insitu.executable import Executable
from insitu.hlo import parse
from insitu.hlo.shape import DTYPES
from insitu.machine import Caches
from insitu.reference import interpret

PROGRAMS = {
    "flat": (lambda x: x * 2 + 1, (1003,)),
    "rows with a tail": (lambda x: x - x[:, :1] * x[0], (19, 45)),
    "padded edges": (lambda x: jnp.pad(x, 1)[2:, :-2] + jnp.pad(x, 1)[:-2, 2:], (21, 67)),
    "spread by a pad": (lambda x: lax.pad(x, x.dtype.type(3), [(1, -2, 1), (-3, 2, 2)]), (9, 40)),
    "rolled": (lambda x: jnp.roll(x, 1, 0) - jnp.roll(x, -19, 1), (17, 70)),
    "joined": (lambda x: jnp.concatenate([x, x[:, :16] * 2, x[:, ::-1]], 1), (5, 64)),
    "padded colours": (lambda x: jnp.pad(x, [(1, 0), (2, 1), (0, 0)])[:, 1:] * x[0, 0], (4, 90, 3)),
    "rolled colours": (lambda x: (jnp.roll(x, 2, 1) - x)[::2], (5, 90, 3)),
    "stacked last": (lambda x: jnp.stack([x, x + 1, x * x], -1), (5, 43)),
    "short rows": (lambda x: x[..., ::-1] * x[..., :1], (3, 50, 5)),
    "transposed": (lambda x: x.T + 1, (150, 35)),
    "transposed in a batch": (lambda x: x.transpose(2, 0, 1), (2, 33, 140)),
    "transposed onto itself": (lambda x: lax.fori_loop(0, 9, lambda _, y: y + x.T, x), (35, 35)),
    "row sums": (lambda x: x.sum(1), (7, 131)),
    "column maxima": (lambda x: x.max(0), (31, 61)),
    "maxima of a few columns": (lambda x: (x * x[:, :1]).max(0), (24, 13)),
    "sums of short rows": (lambda x: x.sum(1), (99, 3)),
    "sum in uneven blocks": (lambda x: x.sum(), (20_011,)),
    "column sums in blocks": (lambda x: x.sum(0), (3001, 7)),
    "place of the maximum": (lambda x: (x.argmax(0), x.argmin(1)), (13, 37)),
    "sum from a start": (lambda x: lax.reduce(x, x.dtype.type(5), lax.add, (1,)), (11, 53)),
    "gathered rows": (lambda x: x[x[:, 0].astype(int) * 7], (20, 19)),
    "scattered rows": (lambda x: x.at[x[:, 0].astype(int) * 7].add(x), (20, 19)),
    "groups of rows": (lambda x: (x.argmin(1), (x - x.max(1, keepdims=True)).sum(1)), (37, 13)),
    "groups of longer rows": (lambda x: lax.reduce(x, x.dtype.type(5), lax.add, (2,)), (3, 7, 83)),
    "distances": (lambda x: ((x[:, None] - x[None, :21]) ** 2).sum(-1), (30, 11)),
    "distances in a batch": (lambda x: abs(x[:, :, None] - x[:, None]).max(-1), (2, 19, 13)),
    "gathered within rows": (lambda x: jnp.take_along_axis(x, x.astype(int) % 5, 1), (37, 5)),
    "gathered from long rows": (lambda x: jnp.take_along_axis(x, x.astype(int) * 9, 1), (6, 81)),
    "scattered by a mask": (
        lambda x: x.at[jnp.where(x > 0, jnp.arange(203) // 3, 203)].add(x, mode="drop"),
        (203,),
    ),
    "last of repeated places": (
        lambda x: x.at[jnp.where(x > 0, jnp.arange(203) % 3, 203)].set(x, mode="drop"),
        (203,),
    ),
}


def whole_numbers(dims, dtype):
    return np.random.default_rng(0).integers(-4, 5, dims).astype(dtype)


@pytest.mark.parametrize(
    ("vector_bytes", "dtype", "is_threaded"),
    [(16, "float32", False), (32, "float32", True), (64, "float32", False), (32, "int8", True)],
)
@pytest.mark.parametrize("name", PROGRAMS)
def test_nest_gives_exact_results(name, vector_bytes, dtype, is_threaded, monkeypatch):
    if is_threaded:
        monkeypatch.setattr(loops, "MIN_WINDOW_PART_BYTES", 1)
    fn, dims = PROGRAMS[name]
    target = replace(native.host_target(), vector_bytes=vector_bytes, caches=Caches(last=1))
    target = replace(target, task_cycles=1) if is_threaded else target
    x = whole_numbers(dims, dtype)
    assert_matches_interpreter(hlo_of(fn, x), x, tolerance=0, backend=CpuBackend(target))


HUGE = {
    "column sums": (lambda x: x.sum(0), (27, 333), sweeps.Sweeps),
    "a middle axis, then more work": (lambda x: x.max(1) * x[:, 0], (3, 41, 300), sweeps.Sweeps),
    "axes that are apart": (lambda x: x.sum((0, 2)), (5, 2, 7, 270), sweeps.Sweeps),
    "place of the maximum": (lambda x: x.argmax(0), (33, 290), sweeps.Sweeps),
    "transposed": (lambda x: x.T + 1, (197, 131), transposes.StagedTiles),
    "a batch of tests": (lambda x: x.transpose(2, 0, 1) > 0, (2, 130, 35), transposes.StagedTiles),
}


@pytest.mark.parametrize(("vector_bytes", "dtype"), [(32, "float32"), (64, "int32")])
@pytest.mark.parametrize("name", HUGE)
def test_nests_for_huge_arrays(name, vector_bytes, dtype, monkeypatch):
    monkeypatch.setattr(sweeps, "MIN_CACHEFULS", 0)
    monkeypatch.setattr(sweeps, "TOTALS_BYTES", 512)
    fn, dims, nest = HUGE[name]
    x = whole_numbers(dims, dtype)
    target = replace(
        native.host_target(), vector_bytes=vector_bytes, caches=Caches(last=1), task_cycles=1
    )
    with mock.patch.object(nest, "emit_step", autospec=True, side_effect=nest.emit_step) as step:
        assert_matches_interpreter(hlo_of(fn, x), x, tolerance=0, backend=CpuBackend(target))
    assert step.called


@pytest.mark.parametrize("fn", [jnp.maximum, jnp.minimum])
@pytest.mark.parametrize("zero", [0.0, -0.0])
def test_an_extreme_with_zero_keeps_nan_and_orders_the_zeros(fn, zero):
    x = np.resize(np.float32([np.nan, 0.0, -0.0, 1, -1, np.inf, -np.inf]), 100)
    hlo = hlo_of(lambda x: fn(x, zero), x)
    (got,), (want,) = insitu.compile(hlo)(x), interpret(parse(hlo), x)
    np.testing.assert_array_equal(got, want)
    np.testing.assert_array_equal(*(np.signbit(y[~np.isnan(y)]) for y in (got, want)))


def test_a_stride_on_an_axis_of_one_leaves_the_rows_whole():
    assert_matches_interpreter("""ENTRY main {
      x = f32[60,1,3] parameter(0)
      ROOT y = f32[30,1,3] slice(x), slice={[0:60:2], [0:1:5], [0:3]}
    }""")


@pytest.mark.parametrize("dtype", ["s32", "u32", "s8", "u16"])
def test_vectors_of_integers_divide_exactly(dtype):
    limits = np.iinfo(DTYPES[dtype].numpy)
    near = [*range(-3, 4), limits.min, limits.min + 1, limits.max // 3, limits.max - 1, limits.max]
    x, y = (grid.ravel().astype(limits.dtype) for grid in np.meshgrid(near, near))
    hlo = """ENTRY main {
      x = T[144] parameter(0)
      y = T[144] parameter(1)
      quotient = T[144] divide(x, y)
      rest = T[144] remainder(x, y)
      ROOT both = (T[144], T[144]) tuple(quotient, rest)
    }"""
    assert_matches_interpreter(hlo.replace("T[", f"{dtype}["), x, y)


@pytest.mark.parametrize(("columns", "is_shared"), [(64, False), (2048, True)])
def test_threads_share_a_scatter_only_if_its_rows_are_long(columns, is_shared):
    x, rows = np.zeros((5000, columns), np.float32), np.zeros(5000, np.int32)
    program = plan_of(hlo_of(lambda x, rows, y: x.at[rows].add(y), x, rows, x, donate_argnums=0))
    unit = Recording(program, Unit(replace(native.host_target(), threads=2))).unit
    assert (launch.RUN_TASKS in unit.declarations) == is_shared


def with_tasks_of(cycles):
    return CpuBackend(replace(native.host_target(), task_cycles=cycles))


def test_a_sum_does_not_depend_on_the_threads():
    x = np.random.default_rng(0).standard_normal((700, 900), np.float32)
    hlo = hlo_of(lambda x: (x.sum(), x.sum(0)), x)
    results = [Executable(parse(hlo), with_tasks_of(cycles))(x) for cycles in (1, 10**12)]
    for shared, alone in zip(*results, strict=True):
        np.testing.assert_array_equal(shared, alone)


def test_a_program_in_many_parts_finds_its_functions_and_tables(monkeypatch):
    def fn(x):
        weights = jnp.array([3.0, 1, 4, 1, 5])
        return lax.fori_loop(0, 20, lambda i, y: jnp.cbrt(y * weights[i % 5]).T + x.sum(0), x)

    monkeypatch.setattr(parts, "MIN_PART_LINES", 1)
    x = whole_numbers((300, 300), "float32") + 5
    image = assert_matches_interpreter(hlo_of(fn, x), x).commands.image
    assert isinstance(image, backend.Image)
    assert len(image.objects) > 3


@pytest.mark.parametrize("name", ["padded edges", "transposed", "place of the maximum"])
def test_kernels_compile_to_vector_code_for_aarch64(name):
    fn, dims = PROGRAMS[name]
    target = native.describe_target("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon")
    assert ".4s" in assembly_of(hlo_of(fn, whole_numbers(dims, "float32")), target)


def test_no_store_takes_its_index_straight_from_a_vector():
    def count(keys):
        def step(counts, batch):
            return counts.at[batch * 3 & 4095].add(1), None

        return lax.scan(step, jnp.zeros(4096, jnp.int32), keys)[0]

    keys = np.random.default_rng(0).integers(0, 9999, (50, 16), np.int32)
    assert_matches_jax(count, keys)
    target = native.describe_target("x86_64-linux-gnu", "znver4", "+avx512f,+avx512vl,+avx512dq")
    code = assembly_of(hlo_of(count, keys), target)
    assert "vpextrd" in code
    assert not re.search(r"\(%\w+,%\w+,4\)$", code, re.MULTILINE)


def test_a_loop_gives_one_result_as_it_tries_its_steps_shared_and_alone():
    def smooth(x):
        return lax.fori_loop(0, 3000, lambda i, x: (x[::-1] ^ i) + (x >> 3) + x.sum(), x)

    x = np.arange(20_000, dtype=np.int32)
    (result,) = Executable(parse(hlo_of(smooth, x)), with_tasks_of(200))(x)
    np.testing.assert_array_equal(result, jax.jit(smooth)(x))


@pytest.mark.parametrize("cpu", ["znver4", "icelake-server"])
def test_llvm_does_not_fold_a_mask_into_an_instruction_that_cannot_hold_it(cpu):
    def double(x):
        return lax.while_loop(lambda x: (x < 0).any(), lambda x: x * 2, x)

    x = np.arange(-4, 4, dtype=np.int32)
    assert_matches_jax(double, x)
    target = native.describe_target(
        "x86_64-linux-gnu", cpu, "+avx512f,+avx512vl,+avx512dq,+avx512bw"
    )
    code = assembly_of(hlo_of(double, x), target)
    assert re.search(r"vpmov[bd]2m.*\n\s*kmov", code)


def test_a_short_outer_axis_does_not_limit_the_threads():
    def fn(x):
        return jnp.tanh(x - x[..., :1]).sum(-1)

    x = np.random.default_rng(0).standard_normal((9, 301, 700), np.float32)
    hlo, results = hlo_of(fn, x), []
    for threads in (1, 64):
        target = replace(native.host_target(), threads=threads)
        results += assert_matches_interpreter(hlo, x, backend=CpuBackend(target))(x)
    np.testing.assert_array_equal(*results)
    text = Recording(plan_of(hlo, CpuBackend(target)), Unit(target)).unit.text()
    assert max(map(int, re.findall(rf"call void @{RUN_TASKS}\(.*?, i64 (\d+),", text))) >= 64


@pytest.mark.parametrize("size", [30_001, 32_768])
@pytest.mark.parametrize("donated", [(), (0,)])
def test_a_long_chain_at_a_length_that_its_vectors_do_not_divide(size, donated):
    def scramble(x):
        for shift in range(3, 30):
            x = (x ^ x >> shift) * 77 + 1
        return x

    x = np.arange(size, dtype=np.uint32)
    np.testing.assert_array_equal(insitu.jit(scramble, donate_argnums=donated)(x + 0), scramble(x))


def test_independent_kernels_of_a_step_run_at_once():
    def fn(places, x):
        def step(_, totals):
            return tuple(total.at[at].add(x) for total, at in zip(totals, places, strict=True))

        return lax.fori_loop(0, 30, step, (jnp.zeros(100),) * 3)

    arguments = tuple(whole_numbers((3, 9000), "int32") * 20), whole_numbers(9000, "float32")
    two = CpuBackend(replace(native.host_target(), threads=2))
    assert_matches_interpreter(hlo_of(fn, *arguments), *arguments[0], arguments[1], backend=two)
    Recording(plan_of(hlo_of(fn, *arguments)), unit := Unit(two.target))
    assert RUN_TASKS in unit.text()


@pytest.mark.parametrize("rows", range(1, 9))
def test_sums_of_small_arrays_take_each_element_once(rows):
    arrays = [2.0 ** np.arange(rows * n).reshape(rows, n) for n in range(2, 48 // rows + 1)][:12]
    with jax.enable_x64():
        for x in arrays:
            assert insitu.jit(jnp.sum)(x) == 2.0**x.size - 1
