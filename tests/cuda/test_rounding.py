"""The numerical contract holds on this back end too."""

import re

import numpy as np
import pytest
from on_device import AssemblingBackend, compile_for, cpu_hlo, floats

from fuzz.trial import check_program, rounding_program

TENTH = np.float32(0.1)


@pytest.mark.parametrize("seed", range(16))
def test_random_program_that_rounds(device, seed):
    check_program(*rounding_program(seed), seed, lambda _: AssemblingBackend(device))


def test_ptxas_is_left_nothing_to_contract(device):
    x = floats(1000)
    executable = compile_for(device, cpu_hlo(lambda x: (x * x - x) / (x * x + 1), x))
    arithmetic = re.findall(r"\b(?:add|sub|mul|fma)\.\S*f32", executable.commands.recording.ptx)
    assert set(arithmetic) == {"add.rn.f32", "sub.rn.f32", "mul.rn.f32"}


@pytest.mark.parametrize("fn", [lambda x: x.sum(0), lambda x: x.cumsum(0)[-1], lambda x: x.T @ x])
def test_a_long_sum_of_equal_terms(device, fn):
    x = np.full((2**17 + 3, 4), TENTH)
    (got,) = compile_for(device, cpu_hlo(fn, x))(x)
    np.testing.assert_allclose(np.asarray(got), fn(x.astype(float)), 1e-5)
