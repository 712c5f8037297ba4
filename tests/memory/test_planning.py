"""Which copies are left, and how much scratch memory a program takes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_matches_interpreter, hlo_of, plan_of

from insitu.cpu.backend import CpuBackend
from insitu.memory.buffers import Space
from insitu.memory.ordering import Conflict
from insitu.runtime.thunks import CopyThunk, walk

rng = np.random.default_rng(0)
X, Y = rng.standard_normal((2, 64, 64)).astype(np.float32)
AT, SIZE = np.int32(3), X.nbytes


def planned(fn, *arguments, donate=(), backend=None):
    hlo = hlo_of(fn, *arguments, donate_argnums=donate)
    return assert_matches_interpreter(hlo, *arguments, tolerance=1e-4, backend=backend).program


def conflicts(program):
    copies = (thunk for thunk in walk(program.thunks) if isinstance(thunk, CopyThunk))
    return [program.causes[copy.instruction].conflict for copy in copies]


def test_a_donated_array_is_updated_where_it_is_after_an_old_row_is_read():
    program = planned(lambda x, i: (x.at[i].set(1), 2 * x[i + 1]), X, AT, donate=0)
    assert (conflicts(program), program.arena.size) == ([], 0)


def test_an_argument_that_is_not_donated_is_copied():
    assert conflicts(planned(lambda x, i: x.at[i].set(1), X, AT)) == [Conflict.NOT_OWNED]


def test_a_condition_that_reduces_the_state_copies_none_of_it():
    def settle(x, y):
        return lax.while_loop(lambda x: (x > y + 1).any(), lambda x: x - 1, 2 * x)

    assert conflicts(planned(settle, X[0].repeat(4), Y[0].repeat(4))) == []


def test_a_strided_update_sets_aside_only_its_new_elements():
    def relax(_, x):
        return x.at[1:-1:2, 1:-1:2].set(x[:-2:2, 1:-1:2] + x[2::2, 1:-1:2] + x[1:-1:2, 2::2])

    program = planned(lambda x: lax.fori_loop(0, 9, relax, x), X, donate=0)
    assert conflicts(program) == []
    assert program.arena.size < SIZE // 2


def test_a_whole_read_of_the_old_value_goes_first_if_it_can():
    assert conflicts(planned(lambda x, i: (x.at[i].set(1), x @ x), X, AT, donate=0)) == []


def test_a_whole_read_that_needs_the_new_value_forces_a_copy():
    def fn(x, i):
        new = x.at[i].set(1)
        return new, new @ x

    assert conflicts(planned(fn, X, AT, donate=0)) == [Conflict.READ_LATER]


def test_one_array_as_two_elements_of_the_state_is_copied_once():
    def fn(x):
        return lax.fori_loop(0, 9, lambda i, s: (s[0].at[i].set(1), s[1].at[i].set(2)), (x, x))

    assert conflicts(planned(fn, X, donate=0)) == [Conflict.USED_TWICE]


@pytest.mark.parametrize("steps", [9, 10])
def test_a_swap_rotates_pointers_and_brings_the_results_home(steps):
    def fn(x, y):
        return lax.fori_loop(0, steps, lambda i, s: (s[1], s[0].at[i].add(s[1][i])), (x, y))

    program = planned(fn, X, Y, donate=(0, 1))
    assert conflicts(program) == []
    assert program.arena.size < SIZE


def test_only_the_branch_that_writes_copies_an_array_that_is_still_needed():
    def fn(x, i):
        new = lax.cond(i > 0, lambda: x.at[i].set(1).sum(0), lambda: x[0])
        return new @ x

    (case,) = (thunk for thunk in planned(fn, X, AT, donate=0).thunks if thunk.sequences)
    assert [any(isinstance(t, CopyThunk) for t in branch) for branch in case.sequences] == [
        False,
        True,
    ]


def spread(x):
    """A temporary of the array's size that cannot be fused away, and then a row."""
    return jnp.cumsum(x, 1)[::-1].max(0)


def test_branches_share_space():
    def fn(x, y, i):
        return lax.cond(i > 0, lambda: spread(x), lambda: spread(y))

    assert SIZE <= planned(fn, X, Y, AT).arena.size < 2 * SIZE


def test_the_schedule_consumes_one_temporary_before_it_makes_the_next():
    def fn(x):
        sums = [jnp.cumsum(x[n:], 0) for n in range(4)]
        return [total.max(0) for total in sums]

    assert planned(fn, X).arena.size < 2 * SIZE


def test_a_temporary_lives_in_a_result_that_is_written_later():
    program = planned(lambda x, y: y * spread(x), X, Y)
    lodgers = {b for thunk in program.thunks for b, _ in thunk.buffer_uses()}
    assert program.arena.size < SIZE
    assert len([buffer for buffer in lodgers if buffer.space is Space.RESULT]) > 1


def test_but_not_in_a_donated_one():
    assert planned(lambda x, y: y * spread(x), X, Y, donate=1).arena.size >= SIZE


class NeverShares(CpuBackend):
    def can_share_buffer(self, inst, operand, result):
        return False


def test_the_back_end_says_whether_a_result_may_replace_its_operand():
    def fn(x):
        return spread(jnp.exp(x))

    assert planned(fn, X).arena.size < 2 * SIZE <= planned(fn, X, backend=NeverShares()).arena.size


def test_thousands_of_chained_updates_stay_in_place():
    lines = [f"x{n + 1} = f32[4096] dynamic-update-slice(x{n}, u, i{n % 7})" for n in range(1200)]
    indices = [f"i{n} = s32[] parameter({n + 2})" for n in range(7)]
    program = plan_of(f"""
    HloModule m, input_output_alias={{ {{}}: (0, {{}}, may-alias) }}
    ENTRY main {{
      x0 = f32[4096] parameter(0)
      u = f32[2] parameter(1)
      {chr(10).join(indices + lines)}
    }}""")
    assert (conflicts(program), program.arena.size) == ([], 0)


def test_a_checkpoint_trades_work_for_memory():
    def arena(wrap):
        def loss(w, x):
            for _ in range(6):
                x = wrap(lambda x, w: jnp.tanh(jnp.tanh(x @ w) @ w.T))(x, w)
            return x.sum()

        return planned(jax.grad(loss), X.reshape(8, -1) / 24, Y.reshape(-1, 8)[:64]).arena.size

    assert arena(jax.checkpoint) < 0.6 * arena(lambda f: f)
