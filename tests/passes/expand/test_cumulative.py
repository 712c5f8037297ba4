import numpy as np
import pytest
from support import assert_matches_interpreter, plan_of

import insitu
from insitu.cpu.backend import CpuBackend
from insitu.passes import required
from insitu.passes.expand.cumulative import cumulate_in_blocks


class WithoutRoutine(CpuBackend):
    passes = (required(cumulate_in_blocks),)


def running(dims, axis, reverse=False, dtype="f32", opcode="add", start=0, short_by=0):
    length = dims[axis] - short_by
    size = "x".join(str(length if n == axis else 1) for n in range(len(dims)))
    ends = f"0_{length - 1}" if reverse else f"{length - 1}_0"
    pad = "x".join(ends if n == axis else "0_0" for n in range(len(dims)))
    shape = f"{dtype}{list(dims)}".replace(" ", "")
    return f"""
    combine {{
      a = {dtype}[] parameter(0)
      b = {dtype}[] parameter(1)
      ROOT c = {dtype}[] {opcode}(a, b)
    }}
    ENTRY main {{
      x = {shape} parameter(0)
      start = {dtype}[] constant({start})
      ROOT y = {shape} reduce-window(x, start), window={{size={size} pad={pad}}}, to_apply=combine
    }}"""


def opcodes(hlo, backend=None):
    computations = plan_of(hlo, backend).module.computations
    return {inst.opcode: inst for each in computations for inst in each.instructions}


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("backend", [CpuBackend, WithoutRoutine])
@pytest.mark.parametrize(
    "dims, axis",
    [((13,), 0), ((3, 5), 0), ((301,), 0), ((40, 3), 1), ((40, 3), 0), ((2, 19, 43), 1)],
)
def test_running_sum(dims, axis, reverse, backend):
    assert_matches_interpreter(running(dims, axis, reverse), backend=backend())


def test_rows_wider_than_a_unit_of_work():
    assert_matches_interpreter(running((3, 2100), 0, dtype="s32"))


@pytest.mark.parametrize(
    "dtype, opcode, start",
    [
        ("f64", "maximum", "-inf"),
        ("s8", "add", 0),
        ("pred", "or", "false"),
        ("c64", "add", "(0, 0)"),
        ("c128", "multiply", "(1, 0)"),
        ("s32", "add", 7),
    ],
)
@pytest.mark.parametrize("backend", [CpuBackend, WithoutRoutine])
def test_other_types_and_combiners(dtype, opcode, start, backend):
    assert_matches_interpreter(running((3, 37), 1, False, dtype, opcode, start), backend=backend())


@pytest.mark.parametrize("dims", [(300_000,), (300_000, 2)])
def test_a_long_f32_sum_does_not_drift(dims):
    x = np.full(dims, 0.1, np.float32)
    (got,) = insitu.compile(running(dims, 0))(x)
    np.testing.assert_allclose(got, np.cumsum(x, 0, np.float64), rtol=5e-7)


def test_no_window_is_left_that_is_as_long_as_the_axis():
    hlo = running((5000,), 0)
    assert "reduce-window" not in opcodes(hlo)
    assert (
        max(w.size for w in opcodes(hlo, WithoutRoutine())["reduce-window"].attrs["window"]) <= 16
    )


def test_a_moving_sum_is_not_a_running_one():
    hlo = running((100,), 0, short_by=1)
    assert "cumulate" not in opcodes(hlo)
    assert_matches_interpreter(hlo)


@pytest.mark.parametrize("dims", [(50_003,), (5000, 3), (5000, 70)], ids=str)
def test_a_long_f64_sum_does_not_drift_and_reaches_infinity(dims):
    x = np.full(dims, 0.1)
    x[-5] = np.inf
    (got,) = insitu.compile(running(dims, 0, dtype="f64"))(x)
    np.testing.assert_allclose(got, np.cumsum(x, 0, np.longdouble).astype(float), 2e-15)
