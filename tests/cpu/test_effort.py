"""What LLVM is given to compile, and at which level."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_matches_jax

import insitu
from fuzz.hostile import fenced
from insitu.cpu import native


@pytest.fixture
def parts(monkeypatch):
    """Each text, and whether it was left unoptimised."""
    assert_matches_jax(jnp.negative, ones(3))  # The code that all programs share is not counted.
    seen, prepared = [], native.prepared

    def note(text, target, is_quick=False):
        seen.append((text, is_quick))
        return prepared(text, target, is_quick)

    monkeypatch.setattr(native, "prepared", note)
    return seen


def ones(*dims):
    return np.ones(dims, np.float32)


def levels_of(parts, opcode):
    return {is_quick for text, is_quick in parts if f" {opcode} " in text}


@pytest.mark.parametrize(("size", "is_quick"), [(5, True), (203, True), (100_003, False)])
def test_only_a_little_work_is_left_unoptimised(parts, size, is_quick):
    assert_matches_jax(lambda x, y: x / y, ones(size), ones(size))
    assert levels_of(parts, "fdiv") == {is_quick}


@pytest.mark.parametrize(("beside", "is_quick"), [(101, False), (1_000_001, True)])
def test_in_a_loop_that_depends_on_the_rest_of_the_step(parts, beside, is_quick):
    def loop(x, y):
        return lax.fori_loop(0, 9, lambda _, s: (1 / s[0], jnp.maximum(-s[1], 2) + 1), (x, y))

    assert_matches_jax(loop, ones(99), ones(beside))
    assert levels_of(parts, "fdiv") == {is_quick}


def test_functions_that_programs_share_are_compiled_no_more(parts):
    def optimised_lines(scale):
        parts.clear()
        assert_matches_jax(lambda a, x: (a @ a, x * scale), ones(77, 77), ones(3))
        return sum(text.count("\n") for text, is_quick in parts if not is_quick)

    first, _, third = map(optimised_lines, (2, 3, 4))
    assert third < first / 4


def test_long_straight_code_is_cut_for_the_schedulers(parts):
    def step(_, xs):
        return [x * 0.5 + y.sum() for x, y in zip(xs, xs[::-1], strict=True)]

    assert_matches_jax(lambda *xs: lax.fori_loop(0, 9, step, list(xs)), *[ones(4)] * 80)
    assert any("annotation" in text for text, _ in parts)


def test_unoptimised_code_reads_no_further_than_a_scalar():
    given = np.array([2.0]), np.array([1.0])
    hlo = """ENTRY main {
      x = f64[1] parameter(0)
      y = f64[1] parameter(1)
      zero = f64[1] constant({0})
      test = pred[1] compare(y, zero), direction=GT
      ROOT chosen = f64[1] select(test, x, zero)
    }"""
    assert insitu.compile(hlo)(*map(fenced, given)) == (2.0,)
