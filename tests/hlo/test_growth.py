"""Short texts in which each line doubles something are refused, or else stay small."""

import numpy as np
import pytest
from support import assert_matches_interpreter, plan_of

from insitu import Error
from insitu.hlo import parse


def lines(count, first, step):
    """In `step`, @ is the value on the line before."""
    steps = (f"t{n + 1} = {step.replace('@', f't{n}')}" for n in range(count))
    return "\n".join([f"main {{ t0 = {first}", *steps, "}"])


def nest(depth, parameters, innermost, step):
    bodies = [innermost, *(step.replace("INNER", f"f{n}") for n in range(depth))]
    return "\n".join(f"f{n} {{ {parameters} {body} }}" for n, body in enumerate(bodies))


def size_of(hlo):
    return sum(len(each.instructions) for each in plan_of(hlo).module.computations)


@pytest.mark.parametrize("first", ["f32[] parameter(0)", "tuple()"])
@pytest.mark.parametrize("count", [15, 40])
def test_tuples_that_double_are_refused(first, count):
    with pytest.raises(Error, match=r"%t1\d .* for each character of its text"):
        parse(lines(count, first, "tuple(@, @)"))


def test_a_few_doublings_run():
    assert_matches_interpreter(lines(5, "f32[] parameter(0)", "tuple(@, @)"))


def test_inferred_tuples_nest_no_deeper_than_stated_ones():
    parse(lines(64, "f32[] parameter(0)", "tuple(@)"))
    with pytest.raises(Error, match="nested more than 64 deep"):
        parse(lines(65, "f32[] parameter(0)", "tuple(@)"))


@pytest.mark.parametrize(
    "step",
    [
        "y = pred[] call(x), to_apply=INNER z = pred[] call(y), to_apply=INNER",
        "y = pred[] while(x), condition=INNER, body=INNER",
        "y = pred[] conditional(x, x, x), true_computation=INNER, false_computation=INNER",
    ],
)
def test_calls_loops_and_branches_that_double_are_refused(step):
    parse(nest(8, "x = pred[] parameter(0)", "y = not(x)", step))
    with pytest.raises(Error, match="for each character of its text"):
        parse(nest(18, "x = pred[] parameter(0)", "y = not(x)", step))


def test_nested_loops_that_only_move_data_are_not_all_unrolled():
    state = "(s32[], f32[200])"
    test = f"""test {{
      x = {state} parameter(0) n = s32[] constant(8) p = compare(x#0, n), direction=LT }}"""
    count = f"x = {state} parameter(0) one = s32[] constant(1) n = add(x#0, one)"
    shuffle = """
      a = f32[10,20] reshape(x#1) b = transpose(a), dimensions={1,0} c = f32[200] reshape(b)
      r = tuple(n, c)"""
    loop = f"""
      zero = s32[] constant(0) first = tuple(zero, x#1)
      last = {state} while(first), condition=test, body=INNER r = tuple(n, last#1)"""
    assert size_of(test + nest(8, count, shuffle, loop)) < 5000


@pytest.mark.parametrize("length", [7, 30])
def test_nested_reductions_are_not_all_unrolled(length):
    pair = "a = s32[] parameter(0) b = s32[] parameter(1)"
    step = (
        f"v = s32[{length}] broadcast(a) c = s32[] reduce(v, b), dimensions={{0}}, to_apply=INNER"
    )
    assert size_of(nest(11, pair, "c = subtract(a, b)", step)) < 2000


def test_an_array_that_is_joined_to_itself_is_not_computed_once_for_each_copy():
    hlo = lines(20, "s8[1] parameter(0)", "concatenate(@, @), dimensions={0}")
    for computation in plan_of(hlo).module.computations[:-1]:
        assert sum(inst.opcode == "concatenate" for inst in computation.instructions) <= 3
    assert_matches_interpreter(hlo, np.array([7], np.int8))
