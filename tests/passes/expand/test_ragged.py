import jax
import numpy as np
import pytest
from support import assert_matches_interpreter, assert_same, plan_of, random_arguments

import insitu

FORMS = {
    "rows": """x = T[37,24] parameter(0)
      w = T[5,24,40] parameter(1)
      ROOT y = T[37,40] ragged-dot(x, w, sizes), lhs_contracting_dims={1}, rhs_contracting_dims={1},
        lhs_ragged_dims={0}, rhs_group_dims={0}""",
    "batched rows": """x = T[24,2,37] parameter(0)
      w = T[2,40,24,5] parameter(1)
      ROOT y = T[2,37,40] ragged-dot(x, w, sizes), lhs_batch_dims={1}, rhs_batch_dims={0},
        lhs_contracting_dims={0}, rhs_contracting_dims={2}, lhs_ragged_dims={2},
        rhs_group_dims={3}""",
    "sums": """x = T[24,37] parameter(0)
      w = T[37,40] parameter(1)
      ROOT y = T[5,24,40] ragged-dot(x, w, sizes), lhs_contracting_dims={1},
        rhs_contracting_dims={0}, lhs_ragged_dims={1}""",
}
SIZES = [[8, 8, 8, 8, 5], [0, 30, 0, 1, 6], [0, 0, 0, 0, 0], [3, 9, 0, 2, 0], [20, 0, 30, 9, 1]]


def program(form, dtype="f32"):
    return f"ENTRY main {{ sizes = s32[5] parameter(2)\n{FORMS[form].replace('T[', dtype + '[')} }}"


@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_groups_of_any_size(form, sizes):
    hlo = program(form)
    assert_matches_interpreter(hlo, *random_arguments(hlo)[:2], np.int32(sizes))


@pytest.mark.parametrize("form", FORMS)
def test_no_operand_is_repeated_for_each_group(form):
    computations = plan_of(program(form)).module.computations
    dots = [x for each in computations for x in each.instructions if x.opcode == "dot"]
    assert dots and all(5 not in x.shape.dims for dot in dots for x in dot.operands)


def test_negative_sizes_end():
    hlo = program("rows")
    (y,) = insitu.compile(hlo)(*random_arguments(hlo)[:2], np.int32([9, -20, 5, 2**31 - 1, -4]))
    assert np.isfinite(y).all()


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", None), ("bfloat16", 0.02)])
def test_jax_gives_its_ragged_products_whole(dtype, tolerance):
    def fn(x, w, sizes):
        y, pull = jax.vjp(lambda x, w: jax.lax.ragged_dot(x, w, sizes), x, w)
        return y, *pull(y)

    x, w, _ = random_arguments(program("rows"))
    arguments = x.astype(dtype), w.astype(dtype), np.int32(SIZES[1])
    assert_same(insitu.jit(fn)(*arguments), jax.jit(fn)(*arguments), tolerance)
    w[0] = np.inf  # An empty group's weights are not read.
    y = insitu.jit(jax.lax.ragged_dot)(x, w, arguments[2])
    assert np.isfinite(y).all()


def test_jax_spells_out_a_batch_of_them():
    x, w, _ = random_arguments(program("rows"))
    arguments = np.stack([x, -x]), np.stack([w, w]), np.int32(SIZES[:2])
    fn = jax.vmap(jax.lax.ragged_dot)
    assert_same([insitu.jit(fn)(*arguments)], [jax.jit(fn)(*arguments)])
