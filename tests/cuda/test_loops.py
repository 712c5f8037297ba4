"""Modest loops are one kernel. Larger ones are conditional nodes, or unrolled."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from on_device import check, commands_of, floats, integers

from insitu.cuda import blocks, recorder
from insitu.cuda import commands as c


@pytest.fixture
def in_graph(monkeypatch):
    """No loop or branch is small enough for one block."""
    monkeypatch.setattr(blocks, "NODE_WORK", -1)


def recurrence(w, xs):
    def step(h, x):
        h = jnp.tanh(w @ h + x)
        return h / jnp.abs(h).sum(), h[3]

    return lax.scan(step, xs[0], xs)


def wave(old, new, steps):
    def step(_, levels):
        return levels[1], jnp.roll(levels[1], 1) + jnp.roll(levels[1], -1) - levels[0]

    return lax.fori_loop(0, steps, step, (old, new))


def nested(x, steps):
    def inner(n, x):
        return lax.switch(n - 1, [lambda x: x[::-1], lambda x: x + x.max(), lambda x: x], x)

    return lax.fori_loop(0, steps, lambda n, x: lax.fori_loop(0, n, inner, x) + 1, x)


def test_loop_of_modest_kernels_is_one_kernel(device):
    executable = check(device, recurrence, floats(90, 90), floats(9, 90))
    assert [type(each) for each in commands_of(executable)] == [c.Launch]


@pytest.mark.parametrize("steps", [0, 1, 2, 3])
@pytest.mark.parametrize("node_work", [-1, blocks.NODE_WORK])
def test_rotating_buffers_come_home(device, monkeypatch, node_work, steps):
    monkeypatch.setattr(blocks, "NODE_WORK", node_work)
    check(device, wave, integers(9, 101), integers(8, 101), np.int32(steps))


def test_buffers_that_shared_memory_cannot_hold_stay_where_they_are(device, monkeypatch):
    monkeypatch.setattr(blocks, "MAX_SHARED_BYTES", blocks.REDUCTION_BYTES + 500)
    executable = check(device, wave, integers(9, 101), integers(8, 101), np.int32(3))
    assert 0 < max(each.shared_bytes for each in commands_of(executable, c.Launch)) <= 500


def test_kernel_may_ask_for_more_than_the_default_shared_memory(device):
    def fn(x, steps):
        return lax.fori_loop(0, steps, lambda n, x: x.at[x[n] % 99].add(n), x)

    executable = check(device, fn, integers(99, 13_000), np.int32(5))
    assert max(each.shared_bytes for each in commands_of(executable, c.Launch)) > 48 * 1024


def test_nested_control_flow_in_one_block(device):
    executable = check(device, nested, integers(9, 130), np.int32(6))
    assert not commands_of(executable, c.Nested)


def test_nested_control_flow_as_conditional_nodes(device, in_graph):
    executable = check(device, nested, integers(9, 130), np.int32(6))
    assert [type(each) for each in commands_of(executable, c.Nested)] == [
        c.While,
        c.While,
        c.Switch,
    ]


@pytest.mark.parametrize("taken", [True, False])
def test_branch_on_a_predicate(device, in_graph, taken):
    def fn(x, test):
        return lax.cond(test, lambda: x * 2, lambda: x[::-1] + 1)

    assert commands_of(check(device, fn, floats(100), np.bool_(taken)), c.Switch)


@pytest.mark.parametrize("index", [-5, 0, 1, 2, 9])
def test_index_out_of_range_takes_the_last_branch(device, in_graph, index):
    hlo = """
    HloModule m
    same { ROOT x = s32[100] parameter(0) }
    negated { x = s32[100] parameter(0)  ROOT y = s32[100] negate(x) }
    squared { x = s32[100] parameter(0)  ROOT y = s32[100] multiply(x, x) }
    ENTRY main {
      n = s32[] parameter(0)
      x = s32[100] parameter(1)
      ROOT y = s32[100] conditional(n, x, x, x), branch_computations={same, negated, squared}
    }"""
    assert commands_of(check(device, hlo, np.int32(index), integers(9, 100)), c.Switch)


@pytest.mark.parametrize(("limit", "kind"), [(1024, c.Repeat), (8, c.While)])
def test_counted_loop_is_unrolled_while_it_is_short(device, in_graph, monkeypatch, limit, kind):
    monkeypatch.setattr(recorder, "MAX_UNROLLED_STEPS", limit)
    executable = check(device, recurrence, floats(90, 90), floats(9, 90))
    assert [type(each) for each in commands_of(executable, c.Nested)] == [kind]


def forward_algorithm(transitions, emissions):
    def step(alpha, emission):
        alpha = jax.nn.logsumexp(alpha[:, None] + transitions, axis=0) + emission
        return alpha - alpha.max(), alpha

    return lax.scan(step, emissions[0], emissions)


def gravity(x, steps):
    def step(n, x):
        gap = x[None] - x[:, None]
        pull = (((gap**2).sum(-1) + 1) ** -1.5)[..., None] * gap
        return lax.cond(n % 2 == 0, lambda: x + pull.sum(1), lambda: jnp.sin(x) * x[n % 5])

    return lax.fori_loop(0, steps, step, x)


@pytest.mark.parametrize(
    ("fn", "arguments"),
    [
        (forward_algorithm, (floats(7, 7), floats(15, 7))),
        (gravity, (floats(5, 3, dtype=np.float64), np.int32(4))),
    ],
)
def test_small_arrays_are_spread_over_a_warp(device, fn, arguments):
    ptx = check(device, fn, *arguments).commands.recording.ptx
    assert "shfl.sync.idx" in ptx
    assert ptx.count("ex2.approx") < 10  # One thread would need one for each of 49 elements.


def test_array_outside_the_inner_loop_does_not_claim_a_warp(device):
    def fn(table, row):
        table = table.at[0].set(row * 2)
        return lax.fori_loop(1, 30, lambda n, t: t.at[n, 0].set(t[n - 1, 0] + 1), table)

    assert "on a warp" not in str(check(device, fn, integers(9, 30, 9), integers(9, 9)).commands)


def test_scalar_loop_needs_no_shuffles(device):
    def fn(xs):
        return lax.scan(lambda a, x: (jnp.cos(a) + x, a), xs[0], xs)

    assert "shfl" not in check(device, fn, floats(200)).commands.recording.ptx


def test_writes_that_are_taken_out_of_a_loop_keep_their_order(device):
    def fn(x, places):
        def write(k, y):
            return y.at[places[k]].set(k.astype(y.dtype))

        return lax.fori_loop(0, 2, lambda _, x: jnp.minimum(x, lax.fori_loop(0, 1100, write, x)), x)

    executable = check(device, fn, floats(65536), integers(20, 1100))
    assert not executable.report.whole_array_work
