import mpmath
import numpy as np
import pytest

import insitu


def digamma(x):
    shape = f"f{8 * x.itemsize}[{len(x)}]"
    hlo = f"""main {{ x = {shape} parameter(0)
      y = {shape} custom-call(x), custom_call_target="cpu_digamma_ffi" }}"""
    return insitu.compile(hlo)(x)[0]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_digamma(dtype):
    eps = np.finfo(dtype).eps
    positive = np.append(np.geomspace(1e-30, 1e38, 300), np.linspace(1, 2, 100))
    x, count = np.append(positive, np.linspace(-20.01, -0.01, 177)).astype(dtype), len(positive)
    got = digamma(np.append(x, np.array([-3, 0.0, -0.0, np.inf], dtype)))
    with mpmath.workprec(100):
        want = [float(mpmath.digamma(point)) for point in x.tolist()]
    np.testing.assert_allclose(got[:count], want[:count], rtol=8 * eps)
    # Negative arguments are reflected, which cancels near each zero.
    np.testing.assert_allclose(got[count:-4], want[count:], rtol=16 * eps, atol=16 * eps)
    np.testing.assert_array_equal(got[-4:], [np.nan, -np.inf, np.inf, np.inf])
