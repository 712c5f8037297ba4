"""Loop bodies that should do no work the size of their buffer, and near misses that have to."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_matches_interpreter, hlo_of, plan_of

import insitu
from insitu.analysis.access import outputs_of, visited_dims
from insitu.analysis.loops import usual_bodies
from insitu.analysis.registers import is_view
from insitu.hlo import Kind, kind_of

ROWS, WIDTH, STEPS = 512, 4, 10
rng = np.random.default_rng(0)
TABLE = rng.standard_normal((ROWS, WIDTH)).astype(np.float32)
ROW_VALUES = rng.standard_normal((STEPS, WIDTH)).astype(np.float32)
# Repeated, neighbouring, negative and out of range.
INDICES = np.array([3, 4, 3, -1, 0, ROWS - 1, ROWS + 5, 7, -ROWS - 9, 5], np.int32)


def in_loops(computation, inside=False):
    for inst in computation.instructions:
        if inside:
            yield inst
        for callee in usual_bodies(inst) if inst.opcode in ("loop", "case") else ():
            yield from in_loops(callee, inside or inst.opcode == "loop")


def elements_visited(inst):
    if inst.opcode == "fusion":
        body = inst.called[0]
        folds = [x for x in body.instructions if kind_of(x) is Kind.REDUCTION]
        return max(map(elements_visited, outputs_of(body.root) + folds))
    if kind_of(inst) in (Kind.STRUCTURE, Kind.CONTROL) or is_view(inst):
        return 0
    if kind_of(inst) is Kind.REDUCTION:
        return max(operand.shape.size for operand in inst.operands)
    return np.prod(visited_dims(inst))


def largest_step(program):
    return max(map(elements_visited, in_loops(program.module.entry)))


def scanned(step):
    """`step(table, index, row)` returns the next table, and perhaps an output beside it."""

    def body(table, x):
        result = step(table, *x)
        return result if isinstance(result, tuple) else (result, None)

    return lambda table, indices, rows: lax.scan(body, table, (indices, rows))


def compiled(fn, *arguments):
    arguments = arguments or (TABLE, INDICES, ROW_VALUES)
    return assert_matches_interpreter(hlo_of(fn, *arguments), *arguments, tolerance=1e-4)


def batched(fn):
    def every(table, indices, rows):
        return jax.vmap(fn)(*(jnp.stack([x, x[::-1]]) for x in (table, indices, rows)))

    return every


def gradient(fn):
    def loss(table, indices, rows):
        return sum((x**2).sum() for x in jax.tree.leaves(fn(table, indices, rows)))

    return jax.grad(loss, (0, 2))


def hot(i):
    return (jnp.arange(ROWS) == i)[:, None]


def near(i):
    return i + jnp.array([0, 2, 0])


def recur(x, i, u):
    return x.at[i].set(jnp.tanh(u * x[i - 1]))


def swap(x, i, j):
    return x.at[i].set(x[j]).at[j].set(x[i])


def bubble(x, i):
    def up(carry):
        return swap(carry[0], carry[1], carry[1] // 2), carry[1] // 2

    return lax.while_loop(lambda carry: carry[1] > 0, up, (x, i))[0]


def proposal(x, i, u):
    new = x.at[i].add(u)
    return jnp.where(new[i - 1].sum() + new[i].sum() > x[i].sum(), new, x)


def proposal_in_a_branch(x, i, u):
    new = x.at[i].add(u)
    return lax.cond(new[i].sum() > 0, lambda: new, lambda: x)


def proposal_scored_by_a_loop(x, i, u):
    new = x.at[i].add(u)
    return jnp.where(lax.fori_loop(0, 12, lambda k, e: e + new[i + k, 0], 0.0) > 0, new, x)


def late_read(x, i, u):
    new = x.at[near(i)].set(u)
    return new, x[i + new[i].argmax()]


def old_row_in_a_later_branch(x, i, u):
    new = cond(x, i, u)
    return lax.cond(u[1] > 0, lambda: new.at[i + 1].set(x[i]), lambda: new)


def one_half(x, i, u):
    halves = x.reshape(2, -1, WIDTH)
    return halves.at[i % 3].set(bubble(halves[i % 3].at[i].add(u), i)).reshape(x.shape)


def each_half(x, i, u):
    def layer(u, half):
        return u + half[i], recur(half, i, u)

    return lax.scan(layer, u, x.reshape(2, -1, WIDTH))[1].reshape(x.shape)


def restacked(x, i, u):
    return jnp.concatenate([recur(x[:256], i, u), x[256:].at[i].add(u)])


def switched(x, i, u):
    branches = [lambda: x.at[i].set(u), lambda: swap(x, i, i + 1), lambda: x.at[near(i)].max(u)]
    return lax.switch(i % 4, [*branches, lambda: x])


def cond(x, i, u):
    return lax.cond(u[0] > 0, lambda: recur(x, i, u), lambda: x)


def gathered(x, i, u):
    return x.at[near(i)].set(jnp.tanh(x[near(i) - 1] * u))


def read_in_a_branch(x, i, u):
    return x, lax.cond(u[0] > 0, lambda: x[i] * u, lambda: u)


def read_in_a_loop(x, i, u):
    return x, lax.fori_loop(0, 9, lambda k, h: jnp.tanh(h + x[i + k]), u)


def masked_recur(x, i, u):
    return jnp.where(hot(i), jnp.tanh(u * x[i - 1]), x)


def sparse_gradient(x, i, u):
    return jax.grad(lambda x: (x[near(i)] ** 2 * u).sum())(x)


IN_PLACE = {
    "where": lambda x, i, u: jnp.where(u[0] > 0, swap(x, i, i + 1), x),
    "where, by element": lambda x, i, u: jnp.where(u > 0, x, x.at[near(i)].add(u)),
    "where, both sides": lambda x, i, u: jnp.where(u > 0, x.at[i].set(u), x.at[near(i)].set(1)),
    "where, through a reshape": lambda x, i, u: jnp.where(
        u[0] > 0, x.ravel().at[i].set(u[1]).reshape(x.shape), x
    ),
    "where, around a loop": lambda x, i, u: jnp.where(u[0] > 0, bubble(x, i), x),
    "mask of a row": lambda x, i, u: jnp.where(hot(i), 0.5 * x + u, x),
    "mask of the rest": lambda x, i, u: jnp.where((i != jnp.arange(ROWS))[:, None], x, u),
    "mask of an element": lambda x, i, u: jnp.where(hot(i) & (jnp.arange(WIDTH) == i % 3), u, x),
    "mask of a range": lambda x, i, u: jnp.where(
        ((i <= jnp.arange(ROWS)) & (i + 3 > jnp.arange(ROWS)))[:, None], u, x
    ),
    "one-hot blend": lambda x, i, u: (
        x * (1 - jax.nn.one_hot(i, ROWS)[:, None]) + jax.nn.one_hot(i, ROWS)[:, None] * u
    ),
    "update of zeros": lambda x, i, u: x + jnp.zeros_like(x).at[i].set(u),
    "pad": lambda x, i, u: x - jnp.pad(u[None], ((5, ROWS - 6), (0, 0))),
    "scaled scatter": lambda x, i, u: x - u[0] * sparse_gradient(x, i, u),
    "power": lambda x, i, u: x.at[near(i)].power(1 + 0 * u),
    "maximum": lambda x, i, u: jnp.maximum(x, jnp.full_like(x, -np.inf).at[near(i)].max(u)),
    "new boundary": lambda x, i, u: jnp.concatenate([u[None], x[1:-1], x[:1] + u]),
    "transposed": lambda x, i, u: x.T.at[:, i].add(u).T,
    **{step.__name__: step for step in (proposal, proposal_in_a_branch, proposal_scored_by_a_loop)},
    "old row in a later branch": old_row_in_a_later_branch,
    **{step.__name__: step for step in (late_read, one_half, each_half, restacked, switched)},
}


def assert_in_place(executable):
    assert largest_step(executable.program) < ROWS
    assert not [copy for copy in executable.report.copies if copy.in_loop]


@pytest.mark.parametrize("name", IN_PLACE)
def test_a_step_does_only_the_work_of_its_slices(name):
    assert_in_place(compiled(scanned(IN_PLACE[name])))


@pytest.mark.parametrize("step", [cond, switched, masked_recur, proposal, each_half])
def test_so_does_a_step_under_vmap(step):
    assert_in_place(compiled(batched(scanned(step))))


def sweep(x, i, u, trips=9):
    def step(k, x):
        return recur(x, i + k // 2, u).at[near(i + k)].add(u)

    return lax.fori_loop(0, trips, step, x.at[i].set(u))


def maybe_sweep(x, i, u):
    return lax.cond(u[0] > 0, lambda: sweep(x, i, u), lambda: x)


def bubble_each(x, i, u):
    return lax.fori_loop(0, i % 3, lambda k, x: bubble(x.at[i].add(u), i + k), x)


AROUND_LOOPS = {
    "counted": maybe_sweep,
    "unknown length": lambda x, i, u: lax.cond(u[0] > 0, lambda: bubble(x, i), lambda: x),
    "both sides": lambda x, i, u: lax.cond(u[0] > 0, lambda: bubble(x, i), lambda: sweep(x, i, u)),
    "switch": lambda x, i, u: lax.switch(
        i % 3, [lambda: bubble(x, i), lambda: x.at[i].set(u), lambda: sweep(x, i, u, i % 4)]
    ),
    "while": bubble_each,
    "three deep": lambda x, i, u: lax.cond(u[1] > 0, lambda: bubble_each(x, i, u), lambda: x),
}


@pytest.mark.parametrize("name", AROUND_LOOPS)
def test_so_does_a_loop_that_only_some_members_of_a_batch_run(name):
    assert_in_place(compiled(batched(scanned(AROUND_LOOPS[name]))))


def test_so_does_the_gradient_of_such_a_batch():
    steps = np.tile(INDICES, 5), np.tile(ROW_VALUES, (5, 1))
    assert_in_place(compiled(gradient(batched(scanned(maybe_sweep))), TABLE, *steps))


def test_so_does_a_short_counted_loop_whose_dropped_version_is_read():
    def step(x, i, u):
        new = sweep(x, i, u)
        return jnp.where(u[0] > 0, new, x), new[i + 1]

    assert_in_place(compiled(batched(scanned(step))))


@pytest.mark.parametrize("leak", [lambda new: new[:, 1, 0], lambda new: new[::-1, 1, 0]])
def test_a_longer_one_runs_for_all_members_if_that_shows(leak):
    def step(x, given):
        i, u = given
        new, chosen = jax.vmap(bubble, (0, 0))(x, jnp.stack([i, i + 9])), u[:2] > 0
        return jnp.where(chosen[:, None, None], new, x), jnp.where(~chosen, leak(new), 0)

    program = compiled(lambda x, *given: lax.scan(step, jnp.stack([x, -x]), given))
    assert any(copy.in_loop for copy in program.report.copies)


def test_a_search_ends_for_members_that_skip_the_write_it_looks_for():
    def mark_and_find(x, i):
        x = bubble(x, i).at[20, 0].set(99.0)
        return x, lax.while_loop(lambda k: x[k % 32, 0] != 99, lambda k: k + 1, i % 5)

    def step(x, i, u):
        return lax.cond(u[0] > 0, lambda: mark_and_find(x, i), lambda: (x, i))

    assert_in_place(compiled(batched(scanned(step))))


def test_so_does_a_batched_while():
    assert_in_place(compiled(batched(scanned(lambda x, i, u: bubble(x.at[i].set(u), i)))))


@pytest.mark.parametrize(
    "step", [recur, gathered, cond, masked_recur, read_in_a_branch, read_in_a_loop]
)
def test_so_does_a_gradient(step):
    assert_in_place(compiled(gradient(scanned(step))))


@pytest.mark.parametrize("step", [recur, gathered, cond])
def test_so_does_a_gradient_under_vmap(step):
    assert_in_place(compiled(gradient(batched(scanned(step)))))


def both_kept(x, i, u):
    new = jnp.where(hot(i), u, x)
    return new, jnp.abs(new - x).max()


def reads_the_other_half(x, i, u):
    halves = x.reshape(2, -1, WIDTH)

    def step(_, k):
        return None, halves[k].at[i].set(halves[1 - k, i])

    return lax.scan(step, None, jnp.arange(2))[1].reshape(x.shape)


NEAR_MISSES = {
    "where, of another array": lambda x, i, u: jnp.where(u > 0, (2 * x).at[i].set(u), x),
    "mask of all before": lambda x, i, u: jnp.where((i > jnp.arange(ROWS))[:, None], u, x),
    "mask of either": lambda x, i, u: jnp.where(hot(i) | (u > 1), u, x),
    "mask that keeps one": lambda x, i, u: jnp.where(hot(i), x, u),
    "update of ones": lambda x, i, u: x + jnp.ones_like(x).at[i].set(u),
    "pad with ones": lambda x, i, u: x + lax.pad(u[None], 1.0, [(5, ROWS - 6, 0), (0, 0, 0)]),
    "dense factor": lambda x, i, u: x - x[::-1] * sparse_gradient(x, i, u),
    "subtracted from": lambda x, i, u: jnp.zeros_like(x).at[i].set(u) - x,
    "put back elsewhere": lambda x, i, u: x.at[256:].set(x[:256].at[i].add(u)),
    "other transpose": lambda x, i, u: (
        x.reshape(8, 16, 16).transpose(1, 2, 0).at[i].add(1).transpose(0, 2, 1).reshape(x.shape)
    ),
    **{step.__name__: step for step in (both_kept, reads_the_other_half)},
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_keeps_its_meaning(name):
    assert largest_step(compiled(scanned(NEAR_MISSES[name])).program) >= ROWS


def test_a_masked_write_does_not_become_a_copy():
    assert not any(copy.in_loop for copy in compiled(scanned(both_kept)).report.copies)


@pytest.mark.parametrize(("name", "spoils"), [("one-hot blend", False), ("scaled scatter", True)])
def test_an_infinite_factor_spoils_the_whole_array_unless_it_meets_a_mask(name, spoils):
    rows = ROW_VALUES.copy()
    rows[-1, 0] = np.inf
    hlo = hlo_of(scanned(IN_PLACE[name]), TABLE, INDICES, rows)
    (result,) = insitu.compile(hlo)(TABLE, INDICES, rows)
    assert np.isnan(result[100, 0]) == spoils


def test_a_reset_costs_nothing_until_it_happens():
    fn = scanned(lambda x, i, u: jnp.where(i == 7, 0, recur(x, i, u)))
    body = next(x for x in compiled(fn).program.module.entry.instructions if x.opcode == "loop")
    assert max(map(elements_visited, body.attrs["body"].instructions)) <= WIDTH


def first_outputs(fn, *arguments):
    entry = compiled(fn, *arguments).program.module.entry
    loop = next(inst for inst in entry.instructions if inst.opcode == "loop")
    return [x.opcode for x in loop.operands[: len(loop.shape.elements)] if x.shape.size > 80]


@pytest.mark.parametrize("reverse", [False, True])
def test_scan_outputs_are_not_filled_first(reverse):
    def fn(xs):
        return lax.scan(lambda h, x: (h * x, h), xs[0], xs, reverse=reverse)[1]

    assert first_outputs(fn, TABLE[:30]) == ["undefined"]


@pytest.mark.parametrize("steps, stride", [(29, 1), (30, 2)])
def test_an_array_with_rows_left_unwritten_is_filled(steps, stride):
    def fn(xs):
        return lax.fori_loop(
            0, steps, lambda t, ys: ys.at[stride * t].set(xs[t]), jnp.ones((30, 4))
        )

    assert first_outputs(fn, TABLE[:30]) == ["fusion"]


def test_a_batched_scan_needs_no_transposed_inputs_or_outputs():
    def fn(xs):
        return lax.scan(lambda h, x: (h * x, h), xs[0], xs)[1]

    assert compiled(jax.vmap(fn), TABLE.reshape(8, 8, 32)).program.arena.size < TABLE.nbytes / 2


def test_a_gradient_keeps_no_row_that_follows_from_another():
    def loss(w, xs):
        def step(h, x):
            y = jnp.tanh(h + w)
            return y * (1 - y) * x + y * y, None

        return lax.scan(step, w, xs)[0].sum()

    xs = rng.standard_normal((256, 32)).astype(np.float32)
    program = compiled(jax.grad(loss), xs[0], xs).program
    stacks = [buffer for buffer in program.arena.lifetimes if buffer.size >= xs.nbytes]
    assert len(stacks) == 1


@pytest.mark.parametrize("reverse", [False, True])
def test_a_gradient_keeps_nothing_that_follows_from_the_inputs_and_the_count(reverse):
    def loss(w, xs):
        def step(carry, x):
            h, count = carry
            return (h * (x * count / 900) + w, count + 3), h.sum()

        return lax.scan(step, (w, 5), xs, reverse=reverse)[1].sum()

    xs = rng.standard_normal((256, 32)).astype(np.float32)
    program = compiled(jax.grad(loss), xs[0], xs).program
    assert all(buffer.size < xs.nbytes for buffer in program.arena.lifetimes)


@pytest.mark.parametrize("blocks", [1, 16])
def test_a_gradient_keeps_the_weights_that_its_body_makes_only_once(blocks):
    def loss(w, xs):
        def step(h, x):
            return jnp.tanh(h @ (jnp.exp(w) / 99) + x), None

        def block(h, xs):
            return lax.scan(step, h, xs)

        return lax.scan(block, xs[0], xs.reshape(blocks, -1, 32))[0].sum()

    xs = rng.standard_normal((256, 32)).astype(np.float32)
    program = compiled(jax.grad(loss), xs[:32], xs).program
    assert max(buffer.size for buffer in program.arena.lifetimes) <= xs.nbytes


def test_a_gradient_keeps_no_multiple_of_an_array_from_outside():
    def loss(w, scales):
        def step(h, scale):
            return jnp.tanh(h @ (gains * scale) + 1), None

        gains = jnp.exp(w) / 99
        return lax.scan(step, w[0], scales)[0].sum()

    xs = rng.standard_normal((256, 32)).astype(np.float32)
    program = compiled(jax.grad(loss), xs[:32], xs[:, 0]).program
    assert max(buffer.size for buffer in program.arena.lifetimes) <= xs.nbytes


@pytest.mark.parametrize(("steps", "is_filled"), [(50, True), (49, False)])
def test_a_stack_of_one_row_is_a_broadcast_if_the_loop_fills_it(steps, is_filled):
    def fn(stack, row):
        def step(n, stack):
            return lax.dynamic_update_slice(stack, jnp.sin(row)[:, None], (0, n))

        return lax.fori_loop(0, steps, step, stack)

    stack = rng.standard_normal((100, 50)).astype(np.float32)
    entry = compiled(fn, stack, stack[:, 0]).program.module.entry
    assert any(inst.opcode == "loop" for inst in entry.instructions) != is_filled


def test_a_stencil_is_one_pass_that_rotates_pointers():
    def fn(u):
        return lax.fori_loop(0, 11, lambda _, u: u.at[1:-1].set((u[2:] + u[:-2]) / 2), u)

    program = compiled(fn, TABLE).program
    assert [x.attrs["kind"] for x in in_loops(program.module.entry) if x.opcode == "fusion"] == [
        "kLoop"
    ]
    assert len(program.assignment.rotations) == 1


def test_an_update_that_overlaps_what_it_reads_sets_one_window_aside():
    def step(x, i, _):
        around = [lax.dynamic_slice_in_dim(x, i + n, 64) for n in range(3)]
        return lax.dynamic_update_slice_in_dim(x, around[0] - around[1] * around[2], i + 1, 0)

    assert compiled(scanned(step)).program.arena.size < 2 * 64 * WIDTH * 4


@pytest.mark.parametrize("step", [recur, late_read, IN_PLACE["mask of a row"]])
def test_a_donated_array_costs_nothing_by_its_size(step):
    hlo = hlo_of(step, TABLE, INDICES[0], ROW_VALUES[0], donate_argnums=0)
    assert_matches_interpreter(hlo, TABLE, INDICES[0], ROW_VALUES[0])
    assert max(map(elements_visited, plan_of(hlo).module.entry.instructions)) <= 64


def fusion_kinds(program):
    return [x.attrs["kind"] for x in in_loops(program.module.entry) if x.opcode == "fusion"]


def rows_through(routine, shift):
    def fn(xs, ys):
        def step(t, ys):
            source = xs if shift is None else ys
            return lax.dynamic_update_index_in_dim(ys, routine(source[t + (shift or 0)]), t, 0)

        return lax.fori_loop(0, 9, step, ys)

    return compiled(fn, TABLE.reshape(8, -1), -TABLE.reshape(8, -1)).program


@pytest.mark.parametrize("routine", [jnp.sort, jnp.cumsum])
def test_a_routine_reads_and_writes_rows_where_they_are(routine):
    assert fusion_kinds(rows_through(routine, None)) == ["kCustom"]


@pytest.mark.parametrize("shift", [0, 1])
def test_a_routine_does_not_write_into_the_array_that_it_reads(shift):
    assert fusion_kinds(rows_through(jnp.sort, shift)) == ["kCustom", "kUpdate"]


def test_a_fourier_transform_reads_rows_where_they_are():
    def fn(re, im):
        return lax.map(lambda z: jnp.abs(jnp.fft.fft(lax.complex(*z))).max(), (re, im))

    rows = np.tile(TABLE.reshape(2, -1), (5, 1))
    assert fusion_kinds(compiled(fn, rows, -rows[::-1]).program)[0] == "kCustom"


def test_a_routine_gets_a_copy_of_a_column():
    def fn(x):
        return lax.fori_loop(0, 9, lambda t, total: total + jnp.sort(x[:, t])[5], 0.0)

    assert "kCustom" not in fusion_kinds(compiled(fn, TABLE).program)
