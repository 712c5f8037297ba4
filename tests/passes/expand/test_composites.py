import numpy as np
import pytest
from support import assert_matches_interpreter, random_arguments

import insitu
from insitu.hlo import format_module, parse
from insitu.reference import interpret

BATCH = """
  x = f32[5,3,7] parameter(0)
  scale = f32[3] parameter(1)
  other = f32[3] parameter(2)
  variance = f32[3] multiply(scale, scale)
"""
NORM = "epsilon=0.001, feature_index=1"
RAGGED = "sizes = s32[3] constant({2, 0, 3})"

PROGRAMS = {
    "batch norm inference": f"""main {{{BATCH}
      y = f32[5,3,7] batch-norm-inference(x, scale, other, other, variance), {NORM} }}""",
    "batch norm training": f"""main {{{BATCH}
      y = (f32[5,3,7], f32[3], f32[3]) batch-norm-training(x, scale, other), {NORM} }}""",
    "batch norm grad": f"""main {{{BATCH}
      slope = f32[5,3,7] parameter(3)
      y = (f32[5,3,7], f32[3], f32[3]) batch-norm-grad(x, scale, other, variance, slope), {NORM}
    }}""",
    "ragged rows": f"""main {{ {RAGGED}
      x = f32[6,4] parameter(0)
      w = f32[3,4,5] parameter(1)
      y = f32[6,5] ragged-dot(x, w, sizes), lhs_contracting_dims={{1}}, rhs_contracting_dims={{1}},
        lhs_ragged_dims={{0}}, rhs_group_dims={{0}} }}""",
    "ragged sums": f"""main {{ {RAGGED}
      x = f32[4,6] parameter(0)
      w = f32[6,5] parameter(1)
      y = f32[3,4,5] ragged-dot(x, w, sizes), lhs_contracting_dims={{1}},
        rhs_contracting_dims={{0}}, lhs_ragged_dims={{1}} }}""",
    "ragged rows with sizes for each of a batch": """main {
      sizes = s32[2,3] constant({{1,2,3}, {4,0,1}})
      x = f32[6,2,4] parameter(0)
      w = f32[2,3,4,5] parameter(1)
      y = f32[2,6,5] ragged-dot(x, w, sizes), lhs_batch_dims={1}, rhs_batch_dims={0},
        lhs_contracting_dims={2}, rhs_contracting_dims={2}, lhs_ragged_dims={0}, rhs_group_dims={1}
    }""",
    "scan": """
    step {
      row = f32[90] parameter(0)
      carry = f32[90] parameter(1)
      next = f32[90] subtract(row, carry)
      head = f32[2] slice(carry), slice={[0:2]}
      ROOT out = (f32[2], f32[90]) tuple(head, next)
    }
    main {
      x = f32[90,11] parameter(0)
      first = f32[90] parameter(1)
      y = (f32[2,11], f32[90]) scan(x, first), dimensions={1}, num_carries=1, is_reverse=true,
        to_apply=step
    }""",
    "map": """
    f {
      a = f32[] parameter(0)
      b = f32[] parameter(1)
      ROOT c = pred[] compare(a, b), direction=LT
    }
    main {
      x = f32[9,11] parameter(0)
      y = f32[9,11] parameter(1)
      z = pred[9,11] map(x, y), dimensions={0,1}, to_apply=f
    }""",
    "map of a function that is not elementwise": """
    f {
      i = s32[] parameter(0)
      table = f32[4] constant({1, 2, 4, 8})
      one = f32[1] dynamic-slice(table, i), dynamic_slice_sizes={1}
      ROOT found = f32[] reshape(one)
    }
    main {
      x = s32[9,11] parameter(0)
      y = f32[9,11] map(x), dimensions={0,1}, to_apply=f
    }""",
    "bitcast": """main {
      x = f32[2,3,20]{0,2,1} parameter(0)
      y = s32[8,15]{0,1} bitcast(x) }""",
    "one device": """
    add {
      a = f32[] parameter(0)
      b = f32[] parameter(1)
      ROOT c = f32[] add(a, b)
    }
    main {
      x = f32[4] parameter(0)
      sum = f32[4] all-reduce(x), replica_groups={{0}}, to_apply=add
      sent = f32[4] collective-permute(x), source_target_pairs={}
      id = u32[] replica-id()
      size = s32[] get-dimension-size(x), dimensions={0}
      all = (f32[4], f32[4], u32[], s32[]) tuple(sum, sent, id, size)
    }""",
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_expansion_matches_the_interpreter(name):
    assert_matches_interpreter(format_module(parse(PROGRAMS[name])))


def test_bitcast_reads_memory_under_another_layout():
    hlo = "main { x = s32[2,3]{0,1} parameter(0) y = s32[6]{0} bitcast(x) }"
    (got,) = insitu.compile(hlo)(np.arange(6, dtype=np.int32).reshape(2, 3))
    assert got.tolist() == [0, 3, 1, 4, 2, 5]


def test_stochastic_convert_rounds_away_when_the_bits_are_below_the_fraction():
    hlo = """main {
      x = f32[6] parameter(0)
      bits = u32[6] parameter(1)
      y = s8[6] stochastic-convert(x, bits) }"""
    x = np.array([1.25, 1.25, -1.25, 3, 1e9, np.nan], np.float32)
    bits = np.array([2**30 - 1, 2**30, 0, 0, 0, 0], np.uint32)
    for got in (insitu.compile(hlo)(x, bits), interpret(parse(hlo), x, bits)):
        assert got[0].tolist() == [2, 1, -2, 3, 127, 0]


@pytest.mark.parametrize("groups", ["{{0,1}}", "[1,2]<=[2]", "mesh['x'=2] {'x'}"])
def test_a_program_for_two_devices_does_not_run_alone(groups):
    executable = insitu.compile(PROGRAMS["one device"].replace("{{0}}", groups))
    with pytest.raises(insitu.Error, match="for 2 devices, but 1 rank runs it"):
        executable(np.zeros(4, np.float32))


@pytest.mark.parametrize("algorithm, words", [("three_fry", 2), ("philox", 2), ("philox", 3)])
@pytest.mark.parametrize("shape", ["u32[]", "u8[3,5]", "s32[3,6,7]", "u64[101]"])
def test_random_bits(algorithm, words, shape):
    hlo = f"""main {{
      state = u64[{words}] parameter(0)
      y = (u64[{words}], {shape}) rng-bit-generator(state), algorithm=rng_{algorithm} }}"""
    (state,) = random_arguments(hlo)
    state[1] = 2**64 - 3  # The counter carries.
    assert_matches_interpreter(hlo, state)


def draws(dtype, distribution, first, second):
    executable = insitu.compile(f"""main {{
      a = {dtype}[] constant({first})
      b = {dtype}[] constant({second})
      y = {dtype}[20000] rng(a, b), distribution=rng_{distribution} }}""")
    (once,), (again,) = executable(), executable()
    assert (once != again).mean() > 0.5
    return once.astype(np.float64)


@pytest.mark.parametrize("dtype", ["s8", "s64", "bf16", "f32", "f64"])
def test_uniform_draws_fill_a_half_open_range(dtype):
    x = draws(dtype, "uniform", -3, 5)
    assert x.min() >= -3 and x.max() < 5
    np.testing.assert_allclose(np.histogram(x, range(-3, 6))[0], 2500, rtol=0.1)


def test_normal_draws():
    x = draws("f32", "normal", 3, 2)
    np.testing.assert_allclose([x.mean(), x.std(), (x > 5).mean()], [3, 2, 0.1587], rtol=0.05)
