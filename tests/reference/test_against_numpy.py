"""The interpreter's longer rules, beside NumPy and SciPy at sizes beyond those of the examples."""

import numpy as np
import pytest
import scipy.linalg
import scipy.signal
from support import assert_same, random_arguments

from insitu.hlo import parse
from insitu.reference import interpret


def run(hlo):
    arguments = random_arguments(hlo)
    return arguments, interpret(parse(hlo), *arguments)


@pytest.mark.parametrize("length", [0, 1, 2, 37, 64, 129])
def test_sort_keeps_equal_keys_in_order(length):
    (keys,), got = run(f"""
    greater {{
      a = s32[] parameter(0)
      b = s32[] parameter(1)
      i = s64[] parameter(2)
      j = s64[] parameter(3)
      ROOT test = pred[] compare(a, b), direction=GT
    }}
    main {{
      keys = s32[{length},3] parameter(0)
      places = s64[{length},3] iota(), iota_dimension=0
      y = (s32[{length},3], s64[{length},3]) sort(keys, places), dimensions={{0}}, to_apply=greater
    }}""")
    assert_same(got, [-np.sort(-keys, 0), np.argsort(-keys, 0, stable=True)])


def test_reversed_convolution_is_the_one_of_signal_processing():
    (image, kernel), (got,) = run("""main {
      image = f64[1,1,9,8] parameter(0)
      kernel = f64[1,1,3,4] parameter(1)
      y = f64[1,1,11,11] convolution(image, kernel), dim_labels=bf01_oi01->bf01,
        window={size=3x4 pad=2_2x3_3 rhs_reversal=1x1}
    }""")
    assert_same([got[0, 0]], [scipy.signal.convolve2d(image[0, 0], kernel[0, 0])])


@pytest.mark.parametrize("left", ["true", "false"])
@pytest.mark.parametrize("transpose", ["NO_TRANSPOSE", "TRANSPOSE", "ADJOINT"])
def test_triangular_solve_undoes_a_product(left, transpose):
    (a, b), (x,) = run(f"""main {{
      a = c128[2,5,5] parameter(0)
      b = c128[2,5,5] parameter(1)
      x = c128[2,5,5] triangular-solve(a, b), left_side={left}, transpose_a={transpose}
    }}""")
    a = {"N": np.triu(a), "T": np.triu(a).mT, "A": np.triu(a).mT.conj()}[transpose[0]]
    assert_same([a @ x if left == "true" else x @ a], [b], 1e-10)


def test_cholesky_gives_nan_only_for_the_matrix_that_fails():
    hlo = "main { a = c128[2,6,6] parameter(0) y = c128[2,6,6] cholesky(a) }"
    (a,) = random_arguments(hlo)
    a[0] = a[0] @ a[0].conj().T
    (got,) = interpret(parse(hlo), a)
    assert_same([got[0]], [scipy.linalg.cholesky(a[0])], 1e-10)
    assert np.isnan(got[1]).all()


def test_the_cube_root_of_a_complex_number():
    hlo = "ENTRY e { z = c64[] constant((0, 8))  ROOT root = c64[] cbrt(z) }"
    np.testing.assert_allclose(interpret(parse(hlo))[0], 3**0.5 + 1j, rtol=1e-6)
