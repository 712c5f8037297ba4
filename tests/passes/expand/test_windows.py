import numpy as np
import pytest
from support import assert_matches_interpreter, plan_of

FUNCTIONS = """
ge {
  a = f32[] parameter(0)
  b = f32[] parameter(1)
  ROOT c = pred[] compare(a, b), direction=GE
}
add {
  a = f32[] parameter(0)
  b = f32[] parameter(1)
  ROOT c = f32[] add(a, b)
}
"""


def pooling_gradient(dims, pooled, window):
    return f"""{FUNCTIONS}
    ENTRY main {{
      x = f32[{dims}] parameter(0)
      slope = f32[{pooled}] parameter(1)
      start = f32[] constant(0.5)
      ROOT y = f32[{dims}] select-and-scatter(x, slope, start), window={{{window}}},
        select=ge, scatter=add
    }}"""


def pooling(pooled, window, start=0):
    return f"""{FUNCTIONS}
    ENTRY main {{
      x = f32[20,21] parameter(0)
      start = f32[] constant({start})
      ROOT y = f32[{pooled}] reduce-window(x, start), window={{{window}}}, to_apply=add
    }}"""


def count(opcode, hlo):
    computations = plan_of(hlo).module.computations
    return sum(inst.opcode == opcode for each in computations for inst in each.instructions)


@pytest.mark.parametrize(
    "dims, pooled, window",
    [
        ("7,9,11", "3,4,11", "size=2x2x1 stride=2x2x1"),
        ("7,9,11", "4,5,11", "size=3x3x1 stride=2x2x1 pad=1_1x1_1x0_0"),
        ("9,11", "3,10", "size=2x2 stride=3x1"),
        ("9,11", "6,5", "size=2x3 stride=2x2 pad=3_0x0_0"),
        ("9,30", "5,26", "size=5x5"),
        ("9,11", "7,11", "size=2x1 rhs_dilate=2x1"),
        ("2,3", "0,3", "size=3x1"),
    ],
)
def test_pooling_gradient_with_ties_and_nan(dims, pooled, window):
    rng = np.random.default_rng(0)
    x, slope = (
        rng.integers(0, 4, [*map(int, d.split(","))]).astype(np.float32) for d in (dims, pooled)
    )
    x.flat[::7] = np.nan
    assert_matches_interpreter(pooling_gradient(dims, pooled, window), x, slope)


def test_pooling_gradient_over_channels_needs_no_scatter():
    assert not count("scatter", pooling_gradient("8,8,16", "4,4,16", "size=2x2x1 stride=2x2x1"))


@pytest.mark.parametrize(
    "pooled, window, start, passes",
    [
        ("20,21", "size=7x7 pad=3_3x3_3", 0, 2),
        ("20,21", "size=7x7 pad=3_3x3_3", 1, 1),
        ("2,3", "size=7x7 stride=7x7", 0, 1),
        ("19,20", "size=2x2", 0, 1),
    ],
)
def test_large_overlapping_windows_take_an_axis_at_a_time(pooled, window, start, passes):
    hlo = pooling(pooled, window, start)
    assert count("reduce-window", hlo) == passes
    assert_matches_interpreter(hlo)


def rolling(opcode, start, dims, window):
    return f"""combine {{
      a = f32[] parameter(0)
      b = f32[] parameter(1)
      ROOT c = f32[] {opcode}(a, b)
    }}
    ENTRY main {{
      x = f32[{dims}] parameter(0)
      start = f32[] constant({start})
      ROOT y = reduce-window(x, start), window={{{window}}}, to_apply=combine
    }}"""


@pytest.mark.parametrize(("opcode", "start"), [("add", 0), ("maximum", "-inf"), ("add", 1)])
@pytest.mark.parametrize(
    ("dims", "window"),
    [
        ("900", "size=401 pad=200_200"),
        ("700", "size=97 stride=3 pad=-5_120"),
        ("500,3", "size=59x1 rhs_dilate=2x1 pad=7_0x0_0"),
        ("2,300", "size=1x64 pad=0_0x63_0"),
        ("90", "size=131 pad=150_150"),
    ],
)
def test_long_windows_share_short_ones(opcode, start, dims, window):
    hlo = rolling(opcode, start, dims, window)
    assert (count("reduce-window", hlo) > 1) == (start != 1)
    x = np.random.default_rng(0).standard_normal([*map(int, dims.split(","))], np.float32)
    x.flat[[11, -9]] = np.inf, np.nan
    assert_matches_interpreter(hlo, x)
