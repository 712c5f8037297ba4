import itertools
from dataclasses import replace

import numpy as np
import pytest
from scipy import special
from support import assert_matches_interpreter, assert_matches_jax, plan_of

import insitu
from benchmarks.accuracy import SUBJECTS, TYPES, WIDE, module, samples, ulps, worst_error
from insitu.codegen.math import MAX_INLINED
from insitu.codegen.unit import Unit
from insitu.cpu import native
from insitu.cpu.backend import CpuBackend
from insitu.cpu.recorder import Recording

pytestmark = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
    pytest.mark.skipif(np.finfo(WIDE).nmant <= 52, reason="the reference needs a wider float"),
]

EVERY = list(itertools.product(SUBJECTS, TYPES))
ULPS = dict.fromkeys(SUBJECTS, 3) | {"remainder": 0, "power": 1, "cbrt": 1, "lgamma": 8}
ULPS |= {"exponential-minus-one": 4, "tan": 4.5, "tanh": 6, "erf": 6}


def lgamma(x):
    """SciPy's has the limits, but loses its digits at the root 1."""
    near_root = np.abs(x - 1) < 0.1
    precise = SUBJECTS["lgamma"].reference(np.where(near_root, x, 1))
    return np.select([near_root, np.isinf(x)], [precise, np.inf], special.gammaln(x.astype(float)))


REFERENCES = {opcode: subject.reference for opcode, subject in SUBJECTS.items()} | {
    "erf": lambda x: special.erf(x.astype(float)),
    "lgamma": lgamma,
}


def edges(dtype):
    """Zeros, infinities, poles, and the neighbours of where exponentials leave the range."""
    info = np.finfo(dtype)
    limits = np.log([info.max, info.tiny, 2 * WIDE(info.max)]).astype(dtype)
    near = [np.nextafter(limits, side) for side in (dtype(-np.inf), dtype(np.inf))]
    whole = [0, 0.5, 1, 2, 3, 1 - info.epsneg, 1 + info.eps, info.maxexp, -info.minexp, 2**60]
    sizes = np.concatenate([whole, [4 * info.tiny, info.max, np.inf], limits, *near]).astype(dtype)
    return np.concatenate([sizes, -sizes, [dtype(np.nan)]])


def run(opcode, name, *xs):
    return insitu.compile(module(opcode, name, len(xs[0])))(*xs)[0]


def assert_right(got, exact, allowed, *operands):
    wrong = (ulps(got, exact) > allowed) | (~np.isnan(got) & (np.signbit(got) != np.signbit(exact)))
    assert not wrong.any(), np.stack([*operands, got, exact], axis=1)[wrong]


@pytest.mark.parametrize(("opcode", "name"), EVERY)
def test_error_over_the_whole_range(opcode, name):
    error, operands = worst_error(opcode, name, 30_000)
    assert error <= ULPS[opcode], operands


@pytest.mark.parametrize(("opcode", "name"), EVERY)
def test_zeros_infinities_and_ends_of_the_range(opcode, name):
    arity = len(SUBJECTS[opcode].intervals)
    xs = [x.ravel() for x in np.meshgrid(*[edges(TYPES[name])] * arity)]
    exact = REFERENCES[opcode](*(x.astype(WIDE) for x in xs))
    assert_right(run(opcode, name, *xs), exact, ULPS[opcode], *xs)


@pytest.mark.parametrize("name", TYPES)
@pytest.mark.parametrize("opcode", ["sine", "cosine"])
def test_angles_next_to_a_multiple_of_half_pi(opcode, name):
    turns = np.concatenate([np.arange(1, 90_000), np.unique(np.geomspace(1e5, 1e13, 9000) // 1)])
    x = (turns.astype(WIDE) * np.arccos(WIDE(0))).astype(TYPES[name])
    assert_right(run(opcode, name, x), REFERENCES[opcode](x.astype(WIDE)), ULPS[opcode], x)


@pytest.mark.parametrize("opcode", ["sine", "tan", "exponential", "log", "lgamma", "remainder"])
def test_a_result_does_not_depend_on_the_other_lanes(opcode):
    rng = np.random.default_rng(1)
    xs = [rng.permutation(samples(i, np.float32, 300, rng)) for i in SUBJECTS[opcode].intervals]
    alone = insitu.compile(module(opcode, "f32", 1))
    singly = [alone(*row[:, None])[0][0] for row in np.stack(xs, axis=1)]
    np.testing.assert_array_equal(run(opcode, "f32", *xs), singly)


@pytest.mark.parametrize("name", TYPES)
def test_bounded_functions_reach_their_bound_and_never_pass_it(name):
    x = np.geomspace(3, 1e30, 100_000).astype(TYPES[name])
    for opcode in ("tanh", "erf", "logistic"):
        got = run(opcode, name, x)
        assert got.max() == 1
        assert (got[x > 40] == 1).all()


@pytest.mark.parametrize("name", TYPES)
def test_whole_powers_and_roots_are_exact(name):
    pairs = [(x, y) for x in range(-20, 21) for y in range(25) if abs(x) ** y < 2**24]
    x, y = np.array(pairs, TYPES[name]).T.copy()
    assert run("power", name, x, y).tolist() == [base**exponent for base, exponent in pairs]
    assert run("cbrt", name, x**3).tolist() == x.tolist()


@pytest.mark.parametrize("exponent", [-2, -1.5, -1, -0.5, 0.5, 1.5, 2, 2.5, 3, 4, 0.3])
def test_power_with_a_constant_exponent(exponent):
    x = np.concatenate(
        [edges(np.float32), samples((0, 9), np.float32, 900, np.random.default_rng(2))]
    )
    exact = np.power(x.astype(float), np.full(len(x), exponent, np.float32))
    last_binades = (np.maximum(abs(x), abs(exact)) > 2.0**126) & np.isfinite(x) & (x != 0)
    x, exact = x[~last_binades], exact[~last_binades]  # Their reciprocals count as zero.
    hlo = f"""HloModule m
    ENTRY e {{
      x = f32[{len(x)}] parameter(0)
      c = f32[] constant({exponent})
      y = f32[{len(x)}] broadcast(c), dimensions={{}}
      ROOT power = f32[{len(x)}] power(x, y)
    }}"""
    assert_right(insitu.compile(hlo)(x)[0], exact, 3, x)


def test_lgamma_of_negative_numbers():
    import jax

    x = np.random.default_rng(3).uniform(-30, 30, 1000).astype(np.float32)
    assert_matches_jax(jax.lax.lgamma, x, tolerance=1e-5)
    wide = x.astype(float)
    np.testing.assert_allclose(run("lgamma", "f64", wide), special.gammaln(wide), 2e-15, 4e-15)


def chain(opcodes):
    steps = (f"x{n + 1} = f32[4096] {opcode}(x{n})" for n, opcode in enumerate(opcodes))
    return "HloModule m\nENTRY e {\nx0 = f32[4096] parameter(0)\n" + "\n".join(steps) + "\n}"


def ir_of(hlo, target=None):
    target = target or native.host_target()
    return Recording(plan_of(hlo, CpuBackend(target)), Unit(target)).unit.text()


def test_sine_and_cosine_share_their_reduction():
    both = """HloModule m
    ENTRY e {
      x = f32[1024] parameter(0)
      s = f32[1024] sine(x)
      c = f32[1024] cosine(x)
      ROOT sum = f32[1024] add(s, c)
    }"""
    assert ir_of(both).count("llvm.fma") == ir_of(module("sine", "f32", 1024)).count("llvm.fma")


def test_a_long_chain_calls_one_copy_of_the_function():
    hlo = chain(["tanh"] * 3 * MAX_INLINED)
    assert ir_of(hlo).count("fdiv") < 2 * MAX_INLINED
    assert_matches_interpreter(hlo)


def test_a_processor_without_fma_uses_the_c_library():
    target = replace(native.host_target(), has_fma=False)
    hlo = chain(["tanh", "exponential", "sine"])
    assert "@expf" in ir_of(hlo, target)
    assert_matches_interpreter(hlo, backend=CpuBackend(target))


@pytest.mark.parametrize(
    "description",
    [
        ("aarch64-unknown-linux-gnu", "generic", "+neon"),
        ("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx512f,+avx512vl,+avx512dq,+fma"),
    ],
)
def test_other_processors_compile_without_the_c_library(description):
    target = native.describe_target(*description)
    code = native.assembly(ir_of(chain(["tanh", "exponential", "log", "erf"]), target), target)
    assert not any(name in code for name in ("tanhf", "expf", "logf", "erff", "fmaf"))
