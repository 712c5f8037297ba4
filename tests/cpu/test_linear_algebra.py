from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.lax import linalg
from support import assert_matches_interpreter, assert_matches_jax, assert_same, hlo_of, plan_of

import insitu
from insitu.cpu.backend import CpuBackend
from insitu.cpu.linalg.library import LibraryCall
from insitu.cpu.native import host_target
from insitu.hlo import parse
from insitu.reference import interpret
from insitu.runtime.thunks import RegionThunk, WhileThunk, walk

# In registers, generated loops with a ragged and with several chunks, and by panels.
SQUARES = [(1, 1), (2, 3, 3), (8, 8), (40, 3, 3), (2, 13, 13), (50, 50), (130, 130)]


@pytest.fixture(autouse=True)
def double_precision():
    with jax.enable_x64():
        yield


def random(*dims, dtype="float64", seed=0):
    rng = np.random.default_rng([seed, *dims])
    values = rng.standard_normal(dims)
    return (values + 1j * rng.standard_normal(dims) if "complex" in dtype else values).astype(dtype)


def dominant(*dims, dtype="float64"):
    """Well conditioned, and positive definite whichever triangle is read."""
    return random(*dims, dtype=dtype) / dims[-1] + 3 * np.eye(dims[-1], dtype=dtype)


def check(fn, *arguments, tolerance=None):
    """Against XLA, compiled and interpreted."""
    tolerance = tolerance or (1e-10 if arguments[0].real.dtype == np.float64 else 2e-4)
    lowered = jax.jit(fn).lower(*arguments)
    hlo, xla = lowered.as_text("hlo"), lowered.compile({"xla_backend_optimization_level": 0})
    want = jax.tree.leaves(xla(*arguments))
    assert_same(insitu.compile(hlo)(*arguments), want, tolerance)
    assert_same(interpret(parse(hlo), *arguments), want, tolerance)


@pytest.mark.parametrize("dims", SQUARES, ids=str)
def test_cholesky_and_lu(dims):
    def fn(a, b):
        return linalg.cholesky(a, symmetrize_input=False), linalg.lu(b)

    check(fn, dominant(*dims), random(*dims))


@pytest.mark.parametrize(
    ("dims", "dtype", "width", "registers"),
    [
        ((65, 65), "float64", 64, 32),
        ((97, 97), "float32", 64, 32),
        ((128, 128), "float64", 32, 16),
        ((5, 131, 131), "float32", 32, 16),
        ((2, 190, 190), "float64", 16, 32),
        ((453, 453), "float64", 64, 32),
    ],
    ids=str,
)
def test_factors_by_panels(dims, dtype, width, registers):
    def fn(a, b):
        return linalg.cholesky(a, symmetrize_input=False), linalg.lu(b)[:2], a, b

    a = dominant(*dims, dtype=dtype)
    b = np.random.default_rng(0).permutation(a, axis=-2)
    target = replace(host_target(), vector_bytes=width, vector_registers=registers, threads=3)
    tolerance = 1e-12 if dtype == "float64" else 1e-5
    assert_matches_interpreter(
        hlo_of(fn, a, b), a, b, tolerance=tolerance, backend=CpuBackend(target)
    )


def test_a_column_of_nans_has_a_pivot_in_the_matrix():
    a = random(70, 70)
    a[:, 66] = np.nan
    pivots = insitu.jit(linalg.lu)(a)[1]
    assert (np.arange(70) <= pivots).all() and (pivots < 70).all()


@pytest.mark.parametrize("dims", [(5, 3), (3, 5), (45, 11), (11, 45), (70, 90)], ids=str)
def test_oblong_lu_and_qr(dims):
    check(
        lambda a: (linalg.lu(a), linalg.qr(a, full_matrices=False)), random(*dims, dtype="float32")
    )


@pytest.mark.parametrize("order", [4, 20, 110])
def test_failures_give_what_xla_gives(order):
    indefinite, singular = dominant(2, order, order), np.triu(random(order, order))
    indefinite[1, 2, 2], singular[:, 1] = -1, 0
    check(lambda a, b: (linalg.cholesky(a), linalg.lu(b)), indefinite, singular)


@pytest.mark.parametrize(
    ("dims", "dtype"),
    [
        ((99, 1, 1), "float32"),
        ((3, 7, 3, 3), "float32"),
        ((5, 6, 4), "float64"),
        ((13, 2, 5), "float64"),
    ],
    ids=str,
)
def test_tiny_matrices_in_lanes_do_not_affect_each_other(dims, dtype):
    def fn(a, square):
        solved = linalg.triangular_solve(square, a, left_side=True, lower=True, transpose_a=True)
        upper = linalg.triangular_solve(square, a.mT, unit_diagonal=True)
        factors = linalg.lu(a), linalg.qr(a), linalg.cholesky(square, symmetrize_input=False)
        return factors, solved, upper, jnp.linalg.inv(square)

    a, square = random(*dims, dtype=dtype), dominant(*dims[:-1], dims[-2], dtype=dtype)
    a[..., 1, :, 0], square[..., -1, 0, 0] = 0, -2
    check(fn, a, square)


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_small_qr_neither_overflows_nor_divides_by_zero(scale):
    a = random(2, 4, 4, dtype="float32") * np.float32(scale)
    a[1, 1:, 0] = a[1, :, 2] = 0
    check(linalg.qr, a)


@pytest.mark.parametrize(
    ("order", "width", "dtype"),
    [
        (3, 2, "float64"),
        (14, 1, "float32"),
        (23, 21, "float64"),
        (43, 1, "float32"),
        (260, 1, "float64"),
        (150, 140, "float64"),
        (1001, 2, "float64"),
        (5, 3, "complex64"),
    ],
)
def test_triangular_solves(order, width, dtype):
    def fn(a, b):
        def solve(left, lower, turned, unit):
            options = {"transpose_a": turned, "conjugate_a": turned and unit, "unit_diagonal": unit}
            return linalg.triangular_solve(
                a, b if left else b.mT, left_side=left, lower=lower, **options
            )

        forms = ["1100", "1001", "1110", "1011", "0101", "0010"]
        return [solve(*(digit == "1" for digit in form)) for form in forms]

    check(fn, dominant(2, order, order, dtype=dtype), random(2, order, width, dtype=dtype))


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_routines_that_only_the_library_has(dtype):
    def fn(square, tall):
        hermitian = square @ square.mT.conj()
        by_qr = {"algorithm": linalg.SvdAlgorithm.QR, "full_matrices": False}
        return [
            *(linalg.cholesky(hermitian), linalg.lu(tall), linalg.eigh(square, lower=False)),
            *(linalg.qr(tall), linalg.qr(tall, pivoting=True, full_matrices=False)),
            *(linalg.svd(tall), linalg.svd(tall.mT, **by_qr), linalg.svd(tall, compute_uv=False)),
            *(linalg.hessenberg(square), linalg.tridiagonal(square)),
            linalg.ormqr(tall, square[:, 0, :5] / 4, square, left=False, transpose=True),
        ]

    check(fn, dominant(5, 10, 10, dtype=dtype), random(5, 10, 5, dtype=dtype))


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_eigenvectors_and_schur_forms_satisfy_their_definitions(dtype):
    """Their signs and phases differ from one build of LAPACK to another, and XLA has its own."""
    a, tolerance = dominant(5, 10, 10, dtype=dtype), 1e-10 if dtype == "complex128" else 2e-4
    hlo = hlo_of(lambda a: (linalg.eig(a), linalg.schur(a)), a)
    for values, left, right, form, basis in (insitu.compile(hlo)(a), interpret(parse(hlo), a)):
        rows = left.mT.conj()
        for got, want in [
            (a @ right, right * values[:, None, :]),
            (rows @ a, values[:, :, None] * rows),
            (np.linalg.norm([left, right], axis=-2), 1),
            (np.sort(values), np.sort(np.linalg.eigvals(a))),
            (basis @ form @ basis.mT.conj(), a),
            (basis @ basis.mT.conj() - np.eye(10), 0),
            (np.tril(form, -1 if dtype == "complex128" else -2), 0),
        ]:
            np.testing.assert_allclose(got, want, rtol=0, atol=tolerance)


@pytest.mark.parametrize("dims", [(8, 50_000), (50_000, 8)], ids=str)
def test_very_oblong_matrices(dims):
    def fn(a):
        values = linalg.svd(a, compute_uv=False)  # It declares vectors of 50,000 x 50,000.
        return values, jnp.linalg.pinv(a), linalg.qr(a, full_matrices=False), linalg.lu(a)[:2]

    a = random(*dims)
    executable = insitu.compile(hlo_of(fn, a))
    values, inverse, *rest = executable(a)
    assert executable.report.temp_bytes < 10 * a.nbytes
    assert_same([values, inverse], [np.linalg.svd(a, compute_uv=False), np.linalg.pinv(a)], 1e-10)
    want = jax.jit(lambda a: (linalg.qr(a, full_matrices=False), linalg.lu(a)[:2]))(a)
    assert_same(rest, jax.tree.leaves(want), 1e-10)


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_every_routine_stays_inside_the_least_workspace(dtype, monkeypatch, capfd):
    """That is what it gets if the length that it asks for wraps around."""

    def fn(a):
        square = a[:35, :35]
        results = [linalg.eigh(square)[1], abs(linalg.eig(square)[0]).sum()]
        results += [jnp.trace(linalg.schur(square)[0]), linalg.hessenberg(square)]
        results += [linalg.tridiagonal(square), linalg.ormqr(a, square[0] / 9, a)]
        for x in (a, a.T, a[:55], a[:55].T):
            results += [linalg.qr(x), linalg.qr(x, pivoting=True)]
        for x in (a, a.T, a[:55].T):
            for algorithm in (None, linalg.SvdAlgorithm.QR):
                results.append(linalg.svd(x, compute_uv=False, algorithm=algorithm))
                for full in (False, True):
                    u, s, vt = linalg.svd(x, full_matrices=full, algorithm=algorithm)
                    results.append(u[:, :35] * s @ vt[:35])
        return results

    monkeypatch.setattr(LibraryCall, "_wanted_work", lambda _: -(2**31))
    assert_matches_jax(fn, random(400, 35, dtype=dtype), tolerance=1e-10)
    assert capfd.readouterr() == ("", "")


def scratch_of(fn, dtype, *dims):
    return plan_of(hlo_of(fn, jax.ShapeDtypeStruct(dims, dtype))).arena.size


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_eigh_has_its_whole_workspace_up_to_the_largest_order(dtype):
    assert scratch_of(linalg.eigh, dtype, 32_766, 32_766) > 2 * 32_766**2 * np.dtype(dtype).itemsize


def test_a_thin_matrix_needs_no_room_for_blocks_whose_length_would_wrap():
    assert scratch_of(lambda a: linalg.qr(a)[0], "float32", 4, 10**8) < 3 * 16 * 10**8


@pytest.mark.parametrize(
    ("fn", "dtype", "dims"),
    [
        (linalg.eigh, "float32", (32_767, 32_767)),
        (linalg.eigh, "complex64", (32_767, 32_767)),
        (linalg.eigh, "float32", (50_000, 50_000)),
        (linalg.svd, "float32", (23_200, 23_200)),
        (linalg.svd, "complex64", (21_000, 21_000)),
        (linalg.qr, "float32", (200, 10**8)),
    ],
)
def test_a_workspace_beyond_32_bits_is_refused(fn, dtype, dims):
    with pytest.raises(insitu.Error, match="too large for LAPACK"):
        scratch_of(fn, dtype, *dims)


def test_numbers_that_are_not_finite_never_reach_an_iteration(capfd):
    a = random(3, 6, 6)
    a[0, 1, 2], a[2, 0, 0] = np.inf, np.nan
    results = insitu.compile(hlo_of(lambda a: (jnp.linalg.eigvals(a), jnp.linalg.svdvals(a)), a))(a)
    for result in results:
        assert np.isnan(result).all(axis=1).tolist() == [True, False, True]
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("dims", "dtype"), [((2, 1), "float64"), ((300, 2), "float64"), ((90, 7, 3), "complex128")]
)
def test_tridiagonal_solve_pivots(dims, dtype):
    bands = [random(*dims[:-1], dtype=dtype, seed=n) for n in range(3)]
    bands[1][..., 0] = 0
    check(linalg.tridiagonal_solve, *bands, random(*dims, dtype=dtype))


def test_a_singular_tridiagonal_system_is_nan_unless_perturbed():
    def fn(band, b):
        return [
            linalg.tridiagonal_solve(band, band, band, b, perturb_singular=x) for x in (False, True)
        ]

    arguments = np.ones(5), random(5, 1)
    plain, perturbed = insitu.compile(hlo_of(fn, *arguments))(*arguments)
    assert np.isnan(plain).all()
    np.testing.assert_allclose(perturbed[:, 0] / perturbed[0], [1, -1, 0, 1, -1], atol=1e-9)


@pytest.mark.parametrize("shape", ["f32[2,4,4]", "f32[30,30]", "f64[120,120]", "c64[6,6]"])
@pytest.mark.parametrize("lower", ["true", "false"])
def test_the_opcodes(shape, lower):
    hlo = f"""ENTRY main {{
      a = {shape} parameter(0)
      factor = {shape} cholesky(a), lower={lower}
      ROOT x = {shape} triangular-solve(factor, a), lower={lower}, transpose_a=ADJOINT
    }}"""
    (given,) = parse(hlo).argument_shapes
    a = dominant(*given.dims, dtype=given.dtype.numpy.name)
    assert_matches_interpreter(hlo, a + a.mT.conj())


def test_small_systems_in_a_loop_stay_in_registers():
    def step(_, a):
        q, _ = jnp.linalg.qr(jnp.linalg.inv(a) * jnp.linalg.det(a))
        return q + jnp.outer(jnp.linalg.solve(a, q[0]), q[1])

    def fn(a):
        return lax.fori_loop(0, 10, step, a)

    assert {type(thunk) for thunk in plan_of(hlo_of(fn, dominant(4, 4))).thunks} == {RegionThunk}
    assert_matches_jax(fn, dominant(4, 4), tolerance=1e-8)


def test_empty_matrices():
    assert_matches_jax(lambda a, b: (linalg.lu(a), linalg.eigh(b)), random(3, 0), random(0, 12, 12))


@pytest.mark.parametrize(
    ("operand", "result", "target", "config", "complaint"),
    [
        ("f32[9,8]", "(f32[9,8], s32[])", "spotrf", "uplo = 76", r"needs f32\[9,9\]"),
        ("f64[9,9]", "(f64[9,9], s32[])", "spotrf", "uplo = 76", r"needs f32\[9,9\]"),
        ("f32[9,9]", "f32[9,9]", "spotrf", "uplo = 76", "wrong number"),
        ("f32[9,9]", "(f32[9,9], s32[])", "spotrf", "", "needs the option uplo"),
        ("f32[9,9]", "(f32[9,9], s32[])", "spotrf", "uplo = 999", "letters LU"),
        ("f32[9,9]", "(f32[9,9], s32[2], s32[])", "sgetrf", "", "do not suit"),
        ("f32[9,9]", "(f32[9,9], f32[8], s32[])", "sgehrd", "low = 1, high = 10", "do not suit"),
    ],
)
def test_a_call_that_would_leave_its_arrays_is_refused(operand, result, target, config, complaint):
    hlo = f"""ENTRY main {{
      a = {operand} parameter(0)
      ROOT r = {result} custom-call(a), custom_call_target="lapack_{target}_ffi",
        backend_config={{{config}}}
    }}"""
    with pytest.raises(insitu.Error, match=complaint):
        insitu.compile(hlo)


def test_many_small_inverses_are_all_inlined_only_in_a_loop():
    def inverses(a):
        for _ in range(3):
            a = jnp.linalg.inv(a) + jnp.eye(8)
        return a

    def has_routine(fn):
        thunks = assert_matches_jax(fn, 2 * np.eye(8) + 0.1).program.thunks
        return not all(isinstance(thunk, RegionThunk | WhileThunk) for thunk in walk(thunks))

    assert has_routine(inverses)
    assert not has_routine(lambda a: lax.fori_loop(0, 9, lambda _, a: inverses(a), a))
