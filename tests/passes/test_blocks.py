"""Loops whose independent work is done for a block of steps at once."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_matches_jax, hlo_of

from insitu.cpu.native import host_target
from insitu.hlo import parse, verify
from insitu.passes.blocks import run_steps_in_blocks
from insitu.passes.flatten import flatten
from insitu.passes.simplify import simplify


def normal(*shape):
    return np.random.default_rng(len(shape)).standard_normal(shape, np.float32)


def blocked(fn, *arguments):
    module = parse(hlo_of(fn, *arguments))
    for run in (flatten, simplify, simplify):
        run(module)
    run_steps_in_blocks(module, host_target())
    verify(module)
    return [inst for c in module.computations for inst in c.instructions]


def serial_opcodes(fn, *arguments):
    """What the innermost loops still do in every step."""
    bodies = [inst.attrs["body"] for inst in blocked(fn, *arguments) if inst.opcode == "loop"]
    contents = [{inst.opcode for inst in body.instructions} for body in bodies]
    return set().union(*(opcodes for opcodes in contents if "loop" not in opcodes))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("steps", [96, 97, 512, 1009])
def test_forcing_and_outputs_leave_the_recurrence(steps, reverse):
    def fn(xs):
        def step(y, x):
            y = 0.5 * y + jnp.cos(x) * jnp.sin(3 * x[0])
            return y, jnp.exp(jnp.tanh(y[0] * y[1]))

        return lax.scan(step, jnp.zeros(2), xs, reverse=reverse)

    assert not {"cosine", "sine", "tanh", "exponential"} & serial_opcodes(fn, normal(steps, 2))
    assert_matches_jax(fn, normal(steps, 2))


@pytest.mark.parametrize(("stride", "is_serial"), [(1, False), (-1, False), (2, True)])
def test_outputs_are_written_by_the_block(stride, is_serial):
    def fn(xs, out):
        def step(n, state):
            y, out = state
            y = 0.5 * y + xs[n]
            row = jnp.exp(jnp.sin(y))[:, None]
            return y, lax.dynamic_update_slice(out, row, (1, (stride < 0) * 700 + stride * n))

        return lax.fori_loop(0, len(xs), step, (jnp.zeros(2), out))

    arguments = normal(301, 2), normal(4, 800)
    assert_matches_jax(fn, *arguments)
    updates = (x for x in blocked(fn, *arguments) if x.opcode == "dynamic-update-slice")
    (rows,) = (x.operands[1].shape.dims[1] for x in updates if x.shape.dims == (4, 800))
    assert (rows == 1) == is_serial


def test_work_that_feeds_back_stays():
    def fn(xs):
        return lax.scan(lambda y, x: (jnp.cos(y + x) / 2, y), 0.0, xs)

    assert "cosine" in serial_opcodes(fn, normal(500))
    assert_matches_jax(fn, normal(500))


def test_random_numbers_follow_from_a_carried_key():
    def fn(seed):
        def step(carry, _):
            key, x = carry
            key, draw = jax.random.split(key)
            return (key, 0.9 * x + jax.random.normal(draw, (3,))), x

        (key, x), xs = lax.scan(step, (jax.random.wrap_key_data(seed), jnp.zeros(3)), length=301)
        return jax.random.key_data(key), x, xs

    seed = np.array([1, 2], np.uint32)
    assert not {"log", "log-plus-one", "sqrt"} & serial_opcodes(fn, seed)
    assert_matches_jax(fn, seed)


@pytest.mark.parametrize("steps", [64, 101])
@pytest.mark.parametrize("batch", [(), (3,)])
def test_gradient_of_a_recurrent_weight_counts_each_step_once(steps, batch):
    def loss(w, u, xs):
        def step(h, x):
            h = jnp.tanh(h @ w + x @ u)
            return h, (h**2).sum()

        return lax.scan(step, jnp.zeros((*batch, 12)), xs)[1].sum()

    arguments = normal(12, 12) / 5, normal(10, 12) / 3, normal(steps, *batch, 10)
    assert_matches_jax(jax.grad(loss, (0, 1)), *arguments, tolerance=1e-4)


def test_a_running_sum_keeps_its_order():
    """The small terms are lost one by one, and would not be if they were added up first."""

    def fn(xs):
        return lax.scan(lambda total, x: (total + jnp.exp(jnp.sin(x)), None), 2.0**26, xs)[0]

    assert "sine" not in serial_opcodes(fn, normal(999))
    assert_matches_jax(fn, normal(999), tolerance=0)


def test_lookups_out_of_range_are_clamped():
    def fn(table, places):
        def step(y, place):
            row = lax.dynamic_slice(table, (place, place // 2), (1, 2))[0]
            return y / 2 + jnp.sin(row) * jnp.cos(table[place + jnp.arange(2), 0]), y

        return lax.scan(step, jnp.zeros(2), places)

    places = np.random.default_rng(0).integers(-70, 70, 333, dtype=np.int32)
    assert "sine" not in serial_opcodes(fn, normal(50, 4), places)
    assert_matches_jax(fn, normal(50, 4), places)


def test_counters_end_with_their_last_values():
    def fn(start):
        def step(i, state):
            count, y = state
            return count + 3, y / 2 + jnp.sin(i + jnp.cos(count * 1.0))

        return lax.fori_loop(5, 400, step, (start, 0.0))

    assert "sine" not in serial_opcodes(fn, np.uint8(250))
    assert_matches_jax(fn, np.uint8(250))


def test_an_output_sees_a_large_array_as_it_was_in_its_step():
    def fn(table, places):
        def step(table, place):
            table = table.at[place].add(1.0)
            return table, jnp.exp(jnp.sin(table[place + 1]))

        return lax.scan(step, table, places)

    assert_matches_jax(fn, normal(9000), np.arange(500, dtype=np.int32) % 7)
