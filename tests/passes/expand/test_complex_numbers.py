import numpy as np
import pytest
from support import assert_matches_interpreter, plan_of

import insitu
from insitu.hlo import parse
from insitu.hlo.shape import DTYPES
from insitu.passes.expand.complex_math import FUNCTIONS
from insitu.reference import interpret

BINARY = ("add", "subtract", "multiply", "divide", "maximum", "minimum", "power")
UNARY = sorted(set(FUNCTIONS) - {*BINARY, "fma", "atan2", "cbrt"})


def apply(opcode, dtype, *arrays):
    size, dtype = len(arrays[0]), DTYPES[dtype]
    result = dtype.real if opcode in ("abs", "real", "imag") else dtype
    names = "xy"[: len(arrays)]
    lines = "".join(f"{name} = {dtype}[{size}] parameter({n})\n" for n, name in enumerate(names))
    hlo = f"main {{ {lines} z = {result}[{size}] {opcode}({', '.join(names)}) }}"
    arrays = [np.asarray(array, dtype.numpy) for array in arrays]
    return insitu.compile(hlo)(*arrays)[0], interpret(parse(hlo), *arrays)[0]


def scattered(seed, exponents):
    rng = np.random.default_rng(seed)
    parts = rng.standard_normal((2, 203)) * 10.0 ** rng.integers(*exponents, (2, 203))
    return parts[0] + 1j * parts[1]


@pytest.mark.parametrize("opcode", [*UNARY, *BINARY])
def test_each_function_is_accurate_relative_to_its_magnitude(opcode):
    arrays = [scattered(seed, (-6, 1)) for seed in range(1 + (opcode in BINARY))]
    got, want = apply(opcode, "c64", *arrays)
    np.testing.assert_allclose(got, want, rtol=2e-5 if opcode == "power" else 2e-6)


@pytest.mark.parametrize("opcode", ["abs", "sqrt", "rsqrt", "log", "sign", "divide"])
def test_squares_that_would_overflow_or_vanish_are_avoided(opcode):
    z = np.append(scattered(0, (200, 290)), scattered(1, (-290, -200)))
    got, want = apply(opcode, "c128", *([z, z.conj() * 3] if opcode == "divide" else [z]))
    np.testing.assert_allclose(got, want, rtol=1e-14)


@pytest.mark.parametrize("opcode", ["sqrt", "log", "asin", "acos", "acosh", "atanh"])
def test_the_sign_of_zero_picks_the_side_of_a_branch_cut(opcode):
    got, want = apply(opcode, "c128", [complex(x, y) for x in (-4, 4) for y in (0.0, -0.0)])
    np.testing.assert_allclose(got, want, rtol=1e-14)


@pytest.mark.parametrize(
    "opcode, z, expected",
    [
        ("abs", complex(np.nan, np.inf), np.inf),
        ("sqrt", 0, 0),
        ("sqrt", -np.inf, complex(0, np.inf)),
        ("exponential", 1000, np.inf),
        ("exponential", -np.inf, 0),
        ("log", 0, -np.inf),
        ("tanh", 1000 + 1j, 1),
        ("sign", 0, 0),
    ],
)
def test_limits(opcode, z, expected):
    assert apply(opcode, "c64", [z])[0] == [expected]


SPECIAL_PARTS = [np.nan, *(sign * x for x in (0.0, 0.5, 2, 200, 3e38, np.inf) for sign in (1, -1))]
IN_C = [
    "sqrt",
    "exponential",
    "log",
    "sinh",
    "cosh",
    "tanh",
    "sine",
    "cosine",
    "tan",
    "asin",
    "acos",
    "asinh",
    "acosh",
    "atanh",
]


@pytest.mark.parametrize("dtype", ["c64", "c128"])
@pytest.mark.parametrize("opcode", IN_C)
def test_infinities_nan_and_huge_parts_give_what_c_gives(opcode, dtype):
    """Beside a NaN, C leaves the sign of an infinity or of a right angle open."""
    z = np.array([complex(x, y) for x in SPECIAL_PARTS for y in SPECIAL_PARTS], np.complex64)
    got, want = apply(opcode, dtype, z)
    for ours, theirs in ((got.real, want.real), (got.imag, want.imag)):
        ours, theirs = (np.where(np.isnan(want), abs(x), x) for x in (ours, theirs))
        np.testing.assert_allclose(ours, theirs, rtol=2e-6, atol=1e-37)


def test_functions_beyond_c_at_infinite_and_huge_numbers():
    inf, huge = np.inf, 3e38 + 3e38j
    assert apply("power", "c64", [inf, inf], [2, 0.5])[0].tolist() == [inf, inf]
    assert apply("exponential-minus-one", "c64", [complex(-inf, inf)])[0] == [-1]
    assert apply("logistic", "c64", [complex(inf, inf)])[0] == [1]
    np.testing.assert_allclose(apply("sign", "c64", [huge])[0], huge / abs(huge), rtol=2e-7)
    np.testing.assert_allclose(apply("rsqrt", "c64", [huge])[0], huge**-0.5, rtol=1e-6)


def function(name, types, *lines):
    parameters = (f"p{n} = {dtype}[] parameter({n})" for n, dtype in enumerate(types.split()))
    return "\n".join([name + " {", *parameters, *lines, "}"])


FOLDS = f"""
{function("add", "c64 c64", "r = c64[] add(p0, p1)")}
{function("multiply", "c64 c64", "r = c64[] multiply(p0, p1)")}
{function("less", "c64 c64 s32 s32", "r = pred[] compare(p0, p1), direction=LT")}
ENTRY main {{
  z = c64[7,30] parameter(0)
  at = s32[7,30] parameter(1)
  one = c64[] constant((1, 0))
  RESULT
}}"""


@pytest.mark.parametrize(
    "result",
    [
        "y = c64[7] reduce(z, one), dimensions={1}, to_apply=add",
        "y = c64[30] reduce(z, one), dimensions={0}, to_apply=multiply",
        "y = (c64[7,30], s32[7,30]) sort(z, at), dimensions={1}, to_apply=less",
        "y = c64[7,7] dot(z, z), lhs_contracting_dims={1}, rhs_contracting_dims={1}",
        "x = c64[7,30] convert(at) y = c64[30,30] dot(z, x), lhs_contracting_dims={0},"
        " rhs_contracting_dims={0}",
        "y = c64[7,30] scatter(z, at, z), update_window_dims={}, inserted_window_dims={0,1},"
        " scatter_dims_to_operand_dims={1}, index_vector_dim=2, to_apply=multiply",
        "y = c64[9,59] pad(z, one), padding=1_1x0_0_1",
        "y = c64[7,30] broadcast(one)",
        "y = f32[7,30,2] bitcast-convert(z)",
        "y = c128[7,30] convert(z)",
        "y = c64[7,30] fft(z), fft_type=FFT, fft_length={7,30}",
    ],
)
def test_operations_on_whole_arrays(result):
    assert_matches_interpreter(FOLDS.replace("RESULT", result))


LOOP = """
test {
  state = (s32[], c128[100]) parameter(0)
  n = s32[] get-tuple-element(state), index=0
  limit = s32[] constant(20)
  more = pred[] compare(n, limit), direction=LT
}
step {
  state = (s32[], c128[100]) parameter(0)
  one = s32[] constant(1)
  n = s32[] add(state#0, one)
  z = c128[100] reverse(state#1), dimensions={0}
  w = c128[100] subtract(z, state#1)
  next = (s32[], c128[100]) tuple(n, w)
}
ENTRY main {
  z = c128[100] parameter(0)
  zero = s32[] constant(0)
  first = (s32[], c128[100]) tuple(zero, z)
  last = (s32[], c128[100]) while(first), condition=test, body=step
}"""


def test_a_loop_carries_real_arrays():
    assert_matches_interpreter(LOOP)
    loops = [inst for inst in plan_of(LOOP).module.entry.instructions if inst.opcode == "loop"]
    assert {leaf.dtype.name for _, leaf in loops[0].shape.leaves()} == {"s32", "f64"}


def test_a_donated_complex_array_is_updated_in_place():
    executable = assert_matches_interpreter("""
    HloModule m, input_output_alias={ {}: (0, {}, may-alias) }
    ENTRY main {
      z = c128[1000] parameter(0)
      w = c128[3] parameter(1)
      at = s32[] parameter(2)
      square = c128[3] multiply(w, w)
      new = c128[1000] dynamic-update-slice(z, square, at)
    }""")
    assert not executable.report.copies
    assert executable.report.temp_bytes < 1000
