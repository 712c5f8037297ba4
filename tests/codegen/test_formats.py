"""Narrow types, checked at every value or pair of values where that is possible."""

import ml_dtypes
import numpy as np
import pytest
from support import assert_matches_interpreter

import insitu
from insitu.hlo import parse
from insitu.hlo.shape import DTYPE_OF_NUMPY, DTYPES
from insitu.reference import interpret

FLOATS = [t for t in DTYPES.values() if t.is_float and t.bits < 32]
INTEGERS = [t for t in DTYPES.values() if t.is_integer and t.bits < 8]
F32_TINY = float(np.finfo(np.float32).tiny)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def every_value(dtype):
    return np.arange(1 << dtype.bits).astype(f"u{dtype.bytes}").view(dtype.numpy)


def program(operations, *arrays):
    """Each operation is `type opcode(operands)`, on x and y."""
    size = len(arrays[0])
    lines = [
        f"{name} = {DTYPE_OF_NUMPY[array.dtype]}[{size}] parameter({n})"
        for n, (name, array) in enumerate(zip("xy", arrays, strict=False))
    ]
    shapes = [f"{operation.split()[0]}[{size}]" for operation in operations]
    for n, operation in enumerate(operations):
        lines.append(f"r{n} = {shapes[n]} {operation.split(maxsplit=1)[1]}")
    results = ", ".join(f"r{n}" for n in range(len(operations)))
    return "\n".join(["main {", *lines, f"all = ({', '.join(shapes)}) tuple({results})", "}"])


def assert_identical(got, want, what=""):
    """Arithmetic flushes what would be subnormal in f32."""
    got, want = got.astype(np.float64), want.astype(np.float64)
    checked = ~((want != 0) & (np.abs(want) < F32_TINY))
    np.testing.assert_array_equal(got[checked], want[checked], what)
    numbers = checked & ~np.isnan(want)
    np.testing.assert_array_equal(np.signbit(got[numbers]), np.signbit(want[numbers]), what)


def assert_as_interpreted(operations, *arrays):
    hlo = program(operations, *arrays)
    results = zip(insitu.compile(hlo)(*arrays), interpret(parse(hlo), *arrays), strict=True)
    for operation, (got, want) in zip(operations, results, strict=True):
        assert_identical(got, want, operation)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_value_widens_exactly(dtype):
    assert_as_interpreted(["f32 convert(x)", "f64 convert(x)"], every_value(dtype))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_rounding_at_and_beside_every_tie(dtype):
    values = np.unique(every_value(dtype).astype(np.float64))
    values = values[np.isfinite(values)]
    ties = np.append((values[1:] + values[:-1]) / 2, values[-1] * 1.5 - values[-2] / 2).astype("f4")
    specials = np.array([0, -0.0, np.inf, -np.inf, 3e38, -3e38, -1, -1e-30], np.float32)
    x = np.concatenate([ties, np.nextafter(ties, -np.inf), np.nextafter(ties, np.inf), specials])
    if dtype.bits >= 8:  # Narrower types have no NaN. This one has only its last bit set.
        x = np.append(x, np.array([0x7F800001, 0xFFFFFFFF], np.uint32).view(np.float32))
    assert_as_interpreted([f"{dtype} convert(x)"], x[~(np.abs(x) < F32_TINY) | (x == 0)])


@pytest.mark.parametrize("name", ["f16", "bf16", "f8e4m3fn"])
def test_a_double_is_rounded_once(name):
    step = float(ml_dtypes.finfo(DTYPES[name].numpy).eps)
    x = np.array([1 + step / 2 + 2.0**-40, 1 + step * 1.5 - 2.0**-40, np.nan, -np.inf])
    (got,) = insitu.compile(program([f"{name} convert(x)"], x))(x)
    assert_identical(got[:3], np.array([1 + step, 1 + step, np.nan]))


@pytest.mark.parametrize("name", ["f16", "bf16", "f8e4m3fn", "f8e5m2", "f8e5m3fnu"])
def test_arithmetic_rounds_after_each_operation(name):
    values = every_value(DTYPES[name])
    values = values[~(np.abs(values.astype(np.float32)) < F32_TINY)]
    x, y = np.random.default_rng(0).choice(values, (2, 5003))
    binary = [f"{name} {op}(x, y)" for op in ("add", "multiply", "divide", "maximum")]
    others = [f"{name} add(r0, y)", f"{name} sqrt(x)", f"{name} floor(x)", "s8 convert(x)"]
    assert_as_interpreted([*binary, *others, "pred compare(x, y), direction=LT"], x, y)


@pytest.mark.parametrize("name", ["f6e2m3fn", "f6e3m2fn"])
def test_six_bit_arithmetic_on_every_pair(name):
    values = every_value(DTYPES[name])
    x, y = (grid.ravel() for grid in np.meshgrid(values, values))
    binary = [f"{name} {op}(x, y)" for op in ("add", "multiply", "maximum")]
    assert_as_interpreted([*binary, "pred compare(x, y), direction=LT"], x, y)


def test_six_bits_are_reinterpreted_only_as_six_bits():
    x = every_value(DTYPES["f6e2m3fn"])
    (got,) = insitu.compile(program(["f6e3m2fn bitcast-convert(x)"], x))(x)
    assert got.tobytes() == x.tobytes()
    with pytest.raises(insitu.Error, match="6 bits cannot be regrouped"):
        insitu.compile("main { x = f6e2m3fn[4,1] parameter(0) y = u8[4] bitcast-convert(x) }")


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers_narrower_than_a_byte(dtype):
    x, y = (grid.ravel() for grid in np.meshgrid(every_value(dtype), every_value(dtype)))
    binary = """
        add subtract multiply divide remainder mulhi maximum xor
        shift-left shift-right-logical shift-right-arithmetic
    """
    operations = [f"{dtype} {op}(x, y)" for op in binary.split()]
    operations += [f"{dtype} {op}(x)" for op in ("not", "negate", "popcnt", "count-leading-zeros")]
    assert_as_interpreted([*operations, "f32 convert(x)", "pred compare(x, y), direction=LT"], x, y)


def test_a_float_saturates_as_four_bits():
    x = np.array([-100, -8.5, 7.9, 100, np.nan], np.float32)
    signed, unsigned = insitu.compile(program(["s4 convert(x)", "u4 convert(x)"], x))(x)
    assert (signed.tolist(), unsigned.tolist()) == ([-8, -8, 7, 7, 0], [0, 0, 7, 15, 0])


def test_four_bit_values_pack_into_bytes_and_index_arrays():
    assert_matches_interpreter("""main {
      x = s4[50,2] parameter(0)
      packed = u8[50] bitcast-convert(x)
      again = u4[50,2] bitcast-convert(packed)
      found = u8[50,2] gather(packed, x), offset_dims={}, collapsed_slice_dims={0},
        start_index_map={0}, index_vector_dim=2, slice_sizes={1}
      all = (u8[50], u4[50,2], u8[50,2]) tuple(packed, again, found)
    }""")


@pytest.mark.parametrize("name", ["f64", "f32", "f16", "bf16"])
def test_reduce_precision(name):
    rng = np.random.default_rng(0)
    x = np.ldexp(rng.integers(-64, 64, 2000), rng.integers(-14, 9, 2000))
    x = np.append(x, [np.nan, -np.inf, -0.0]).astype(DTYPES[name].numpy)
    formats = [(3, 2), (4, 0), (5, 3), (2, 30), (11, 1)]
    operation = name + " reduce-precision(x), exponent_bits={}, mantissa_bits={}"
    assert_as_interpreted([operation.format(*fields) for fields in formats], x)


@pytest.mark.parametrize("name", ["f16", "f8e5m2", "f8e5m3fnu", "f6e2m3fn"])
def test_reduce_precision_keeps_the_subnormals_of_a_narrow_type(name):
    """`jax.checkpoint` reduces what it saves to the precision that it already has."""
    x, info = every_value(DTYPES[name]), ml_dtypes.finfo(DTYPES[name].numpy)
    operation = f"{name} reduce-precision(x), exponent_bits={info.nexp}, mantissa_bits="
    assert_identical(insitu.compile(program([operation + str(info.nmant)], x))(x)[0], x)
    assert_as_interpreted([operation + "1"], x)


@pytest.mark.parametrize("name", ["f64", "f32", "f16", "bf16", "f8e3m4", "c64"])
def test_constants_keep_the_bits_of_their_nans(name):
    """As an array in registers, a table, a scalar in a kernel, and a fill."""
    nans = ["nan(0x1)", "-nan(0x3)", "nan(0x9)"]
    nans = [f"({nan}, {nans[1]})" for nan in nans] if name == "c64" else nans
    hlo = f"""main {{
      at = s32[3] parameter(0)
      test = pred[1000] parameter(1)
      few = {name}[3] constant({{{", ".join(nans)}}})
      many = {name}[300] constant({{{", ".join(nans * 100)}}})
      one = {name}[] constant({nans[0]})
      other = {name}[] constant({nans[1]})
      picked = {name}[3] gather(few, at), offset_dims={{}}, collapsed_slice_dims={{0}},
        start_index_map={{0}}, index_vector_dim=1, slice_sizes={{1}}
      ones = {name}[1000] broadcast(one)
      others = {name}[1000] broadcast(other)
      chosen = select(test, ones, others)
      padded = pad(many, other), padding=1_2000_1
      folded = reverse(few), dimensions={{0}}
      filled = {name}[100000] broadcast(other)
      all = tuple(one, few, picked, chosen, padded, folded, filled)
    }}"""
    arguments = np.array([2, 0, 1], np.int32), np.arange(1000) % 3 == 0
    got, want = insitu.compile(hlo)(*arguments), interpret(parse(hlo), *arguments)
    assert len({nan.tobytes() for nan in got[1]}) == 3
    assert [x.tobytes() for x in got] == [np.asarray(x).tobytes() for x in want]


def test_a_long_narrow_sum_does_not_stall():
    hlo = """
    add { a = bf16[] parameter(0) b = bf16[] parameter(1) c = bf16[] add(a, b) }
    main {
      x = bf16[50000] parameter(0)
      zero = bf16[] constant(0)
      y = bf16[] reduce(x, zero), dimensions={0}, to_apply=add
    }"""
    assert insitu.compile(hlo)(np.ones(50_000, ml_dtypes.bfloat16))[0] == ml_dtypes.bfloat16(5e4)


@pytest.mark.parametrize("dtype", ["s64", "u64"])
def test_wide_division_on_both_sides_of_what_floats_hold(dtype):
    edges = [
        sign * (2**n + k)
        for n in (0, 1, 26, 49, 50, 51, 53, 63)
        for k in (-1, 0, 1)
        for sign in (1, -1)
    ]
    values = np.array([n % 2**64 for n in edges], np.uint64).view(DTYPES[dtype].numpy)
    x, y = (np.repeat(grid, 16) for grid in np.meshgrid(values, values))
    hlo = f"""ENTRY main {{
      x = {dtype}[{x.size}] parameter(0)
      y = {dtype}[{x.size}] parameter(1)
      quotient = divide(x, y)
      rest = remainder(x, y)
      ROOT both = tuple(quotient, rest)
    }}"""
    assert_matches_interpreter(hlo, x, y)
