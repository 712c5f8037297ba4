"""How work on large arrays is grouped into kernels."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from support import assert_matches_jax, hlo_of, plan_of

X = np.random.default_rng(0).standard_normal((24, 100), np.float32)


def kernels(fn, *arguments):
    """The opcodes in each kernel of a program that gives the right result."""
    module = assert_matches_jax(fn, *arguments).program.module
    instructions = (inst for c in module.computations for inst in c.instructions)
    fusions = (inst for inst in instructions if inst.opcode == "fusion")
    return [[step.opcode for step in fusion.called[0].instructions] for fusion in fusions]


def test_a_chain_is_one_kernel():
    assert len(kernels(lambda x: jnp.tanh(x[1:] * 2 + x[0]).sum(1), X)) == 1


def test_a_costly_value_is_not_computed_for_each_of_its_copies():
    found = kernels(lambda x: jnp.exp(x[0]) * x, X)
    assert [opcodes.count("exponential") for opcodes in found] == [1, 0]


def test_results_that_share_work_share_a_kernel():
    def fn(x):
        shared = jnp.exp(x)
        return shared, shared + 1, (shared > 1).reshape(-1)

    assert len(kernels(fn, X)) == 1


def test_a_ladder_of_shared_values_is_one_kernel():
    def fn(a, b):
        for _ in range(30):
            a, b = a + b, a ^ (b << 3)
        return a, b

    assert len(kernels(fn, X.view(np.uint32), X[::-1].view(np.uint32))) == 1


def test_a_value_that_is_read_elsewhere_first_is_finished_first():
    def fn(x):
        shared = jnp.exp(x)
        return shared, shared[::-1] + shared

    assert len(kernels(fn, X)) == 2


def test_kernels_do_not_merge_around_a_third():
    def fn(x):
        shared = jnp.exp(x)
        return shared + jnp.sort(shared, 0), shared * 2

    assert all("add" not in opcodes for opcodes in kernels(fn, X) if "exponential" in opcodes)


def test_sums_are_taken_in_the_loop_that_stores_their_terms():
    def fn(x):
        terms = jnp.exp(x)
        return terms, terms.sum(1), (x * x).max(1)

    assert len(kernels(fn, X)) == 1


def test_sums_over_other_axes_stay_apart():
    assert len(kernels(lambda x: (x.sum(0), x.sum(1)), X)) == 2


def test_a_scan_writes_its_state_and_outputs_in_one_kernel():
    def fn(xs):
        def step(state, x):
            state = jnp.tanh(state + x)
            return state, (state, state * x)

        return lax.scan(step, xs[0], xs)

    (step,) = (opcodes for opcodes in kernels(fn, X) if "tanh" in opcodes)
    assert step.count("dynamic-update-slice") == 2


def test_results_that_replace_each_others_operands_are_right():
    def fn(a, b):
        return lax.fori_loop(0, 20, lambda _, s: (jnp.sin(s[0] + s[1]), s[0] / 2 - s[1]), (a, b))

    assert_matches_jax(fn, X, X[::-1], tolerance=1e-4)


def test_a_read_of_the_old_array_is_not_merged_past_its_update():
    def fn(x):
        def step(i, state):
            x, row = state
            new = jnp.cos(row)
            return x.at[i].set(new), new + x[23 - i]

        return lax.fori_loop(0, 24, step, (x, x[0]))

    assert_matches_jax(fn, X)


def test_a_generator_of_many_keys_stores_nothing_between_its_rounds():
    def fn(seed):
        return jax.random.key_data(jax.random.split(jax.random.wrap_key_data(seed), 5000))

    executable = assert_matches_jax(fn, np.array([3, 4], np.uint32))
    assert executable.report.temp_bytes < 2 * 5000 * 8


def test_indices_that_several_gathers_share_are_not_stored():
    def fn(x):
        i, j = (jnp.abs(x) * 9).astype(int), (jnp.abs(x[::-1]) * 30).astype(int)
        return x[i, j] + x[i + 1, j] - x[i, j + 1]

    assert len(kernels(fn, X)) == 1


def test_kernels_that_share_an_input_do_not_all_run_before_their_readers():
    def counts(x, many):
        bins = (jnp.abs(jnp.sin(x * n) * 99).astype(int) for n in range(1, many + 1))
        return [jnp.sort(each)[:99] for each in bins]

    x = np.zeros(2**18, np.float32)
    few, many = (plan_of(hlo_of(lambda x, n=n: counts(x, n), x)) for n in (2, 16))
    assert any(len(getattr(thunk, "results", ())) == 2 for thunk in few.thunks)
    assert many.arena.size < 6 * x.nbytes
