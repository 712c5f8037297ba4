"""The report names the right lines of the user's Python, for each kind of conflict."""

import pickle
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import insitu
from insitu.frontend import lowering

EXAMPLE = Path(__file__).parents[2] / "examples" / "unavoidable_copy.py"
X = np.linspace(-1, 2, 1000, dtype=np.float32)

OLD_AND_NEW = """ENTRY main {
  x = f32[1000] parameter(0)
  row = f32[8] parameter(1)
  at = s32[] parameter(2)
  old = f32[1000] exponential(x)
  new = f32[1000] dynamic-update-slice(old, row, at)
  mirrored = f32[1000] reverse(new), dimensions={0}
  ROOT both = f32[] dot(old, mirrored), lhs_contracting_dims={0}, rhs_contracting_dims={0}
}"""


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(EXAMPLE))


def only_loop_copy(fn, *arguments):
    (copy,) = [copy for copy in insitu.explain(fn, *arguments).copies if copy.in_loop]
    return copy


def test_example_names_the_right_three_lines(example):
    (copy,) = insitu.explain(example["prune"], X).copies
    lines = [line.strip() for line in EXAMPLE.read_text().splitlines()]
    expected = [
        "weights = jnp.tanh(features)",
        "after = before.at[jnp.argmax(before)].set(0.0)",
        "return after, overlap + jnp.dot(after[::-1], before)",
    ]
    assert [line.code for line in copy.lines] == expected
    assert [line.source for line in copy.lines] == [
        f"{EXAMPLE}:{lines.index(code) + 1}" for code in expected
    ]
    assert (copy.bytes, copy.in_loop, copy.frequency.count) == (4000, True, 100)
    assert copy.source == copy.overwritten.source
    assert all(part in str(copy) for part in [*expected, "4,000 bytes", "100 times"])


def test_example_is_rewritten_without_a_copy_or_a_change(example):
    assert insitu.explain(example["prune_in_place"], X).copies == []
    got = insitu.jit(example["prune_in_place"], copies="error")(X)
    for ours, theirs in zip(got, jax.jit(example["prune"])(X), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-6)


def test_copies_error_raises_the_explanation(example):
    with pytest.raises(insitu.Error) as raised:
        insitu.jit(example["prune"], copies="error")(X)
    assert str(only_loop_copy(example["prune"], X)) in str(raised.value)


def test_a_closed_over_array_is_no_argument():
    table = jnp.arange(100_000.0)

    def write(row, buffer):
        jax.debug.print("{}", row, ordered=True)
        return table.at[:4].set(row), buffer.at[:4].set(row)

    of_table, of_buffer = insitu.explain(write, X[:4], X).copies
    assert of_table.made.event == "passed in as a closed-over array"
    assert of_table.advice == "pass it as a donated argument"
    assert of_buffer.reason.startswith("argument 1 (buffer) is not donated")
    donating = insitu.jit(write, donate_argnums=1)
    assert insitu.explain(donating, X[:4], X).copies == [of_table]


def poke_each(at, unused, state, *rest, extra):
    return [x.at[at].set(1.0) for x in (state["w"], rest[1], extra)]


def test_arguments_have_the_numbers_that_donate_argnums_takes():
    arguments = 3, (X, X), {"b": X, "w": X}, X, X[:900]
    report = insitu.explain(insitu.jit(poke_each, static_argnums=0), *arguments, extra=X[:800])
    assert [copy.made.event.removeprefix("passed in as ") for copy in report.copies] == [
        *["argument 2 (state['w'])", "argument 4 (rest[1])", "argument extra"]
    ]


def test_an_argument_whose_name_jax_has_dropped_is_not_taken_for_closed_over():
    count = jax.new_ref(jnp.zeros(1))

    def poke(x):
        count[0] += 1
        return x.at[3].set(1.0)

    (copy,) = insitu.explain(poke, X).copies
    assert "is not donated" in copy.reason


def test_arguments_keep_their_names_when_insitu_is_enabled(monkeypatch):
    monkeypatch.setattr(lowering, "LISTENERS", [(made := []).append])
    with insitu.enabled():
        jax.jit(lambda scale, state: state["w"].at[3].set(scale))(2.0, {"b": X, "w": X})
    (copy,) = made[-1].executable.report.copies
    assert copy.reason.startswith("argument state['w'] is not donated")


def test_copy_outside_a_loop_is_explained_but_not_refused():
    def poke(x):
        return x.at[3].set(1.0)

    (copy,) = insitu.explain(poke, X).copies
    assert (copy.in_loop, copy.frequency.count) == (False, 1)
    assert "argument 0" in copy.made.event
    assert copy.overwritten.code == "return x.at[3].set(1.0)"
    assert "donate" in copy.advice
    assert insitu.jit(poke, copies="error")(X)[3] == 1


def test_loop_that_starts_from_an_argument_names_the_update_inside():
    def fill(x):
        def step(i, x):
            return x.at[x[i].astype(int) + i].add(1.0)

        return lax.fori_loop(0, 50, step, x)

    (copy,) = insitu.explain(fill, X).copies
    assert not copy.in_loop
    assert copy.overwritten.code == "return x.at[x[i].astype(int) + i].add(1.0)"


def test_array_from_outside_the_loop_is_needed_by_the_next_iteration():
    def probe(x, steps):
        base = jnp.sin(x)

        def step(i, total):
            trial = base.at[i].set(total)
            return jnp.dot(trial, trial[::-1])

        return lax.fori_loop(0, steps, step, 0.0)

    copy = only_loop_copy(probe, X, 5)
    assert copy.made.code == "base = jnp.sin(x)"
    assert copy.overwritten.code == "trial = base.at[i].set(total)"
    assert "next iteration" in copy.read.event
    assert copy.frequency.count is None


def test_copy_in_a_branch_names_the_read_after_the_branch():
    def sometimes(x):
        def mark(x, i):
            return x.at[jnp.argmin(x) + i].set(2.0)

        def step(i, state):
            old, total = state
            new = lax.cond(total > 0, mark, lambda x, _: jnp.cos(x), old, i)
            return new, total + jnp.dot(new[::-1], old)

        def rounds(_, state):
            return lax.fori_loop(0, 30, step, state)

        return lax.fori_loop(0, 20, rounds, (jnp.sin(x), 1.0))

    copy = only_loop_copy(sometimes, X)
    assert copy.made.code == "return lax.fori_loop(0, 20, rounds, (jnp.sin(x), 1.0))"
    assert copy.overwritten.code == "return x.at[jnp.argmin(x) + i].set(2.0)"
    assert copy.read.code == "return new, total + jnp.dot(new[::-1], old)"
    assert "at most 600 times" in copy.headline


def test_array_that_starts_two_parts_of_a_loop():
    def pair(x):
        start = jnp.sort(x)
        return lax.fori_loop(0, 50, lambda _, ab: (ab[0] + ab[1], ab[1] / 2), (start, start))

    (copy,) = insitu.explain(pair, X).copies
    assert copy.made.code == "start = jnp.sort(x)"
    assert "two parts of a loop's state" in copy.reason


def test_array_returned_twice():
    hlo = """ENTRY main {
      x = f32[1000] parameter(0)
      y = f32[1000] exponential(x)
      ROOT twice = (f32[1000], f32[1000]) tuple(y, y)
    }"""
    (copy,) = insitu.compile(hlo).report.copies
    assert "two places" in copy.reason


def test_hlo_without_metadata_is_explained_by_its_own_lines():
    (copy,) = insitu.compile(OLD_AND_NEW).report.copies
    assert copy.source is None
    assert [line.place for line in copy.lines] == ["<hlo>:5", "<hlo>:6", "<hlo>:8"]
    assert copy.overwritten.code.startswith("new = f32[1000] dynamic-update-slice")


def test_only_python_files_are_quoted(tmp_path):
    (tmp_path / "notes.txt").write_text("private\n")
    metadata = f', metadata={{source_file="{tmp_path}/notes.txt" source_line=1}}'
    report = insitu.compile(OLD_AND_NEW.replace("row, at)", "row, at)" + metadata)).report
    assert report.copies[0].source == f"{tmp_path}/notes.txt:1"
    assert "private" not in str(report)


def test_report_survives_pickling():
    report = insitu.compile(OLD_AND_NEW).report
    assert pickle.loads(pickle.dumps(report)) == report


def test_whole_array_work_beside_a_slice_update_is_flagged():
    def running_maximum(x):
        def step(i, x):
            peak = jnp.max(x)
            return x.at[i].set(peak + 1)

        return lax.fori_loop(0, 500, step, x)

    (work,) = insitu.explain(running_maximum, X).whole_array_work
    assert work.visited.code == "peak = jnp.max(x)"
    assert work.updated.code == "return x.at[i].set(peak + 1)"
    assert (work.bytes, work.frequency.count) == (4000, 500)


def test_a_buffer_that_shifts_at_every_step_is_flagged():
    def delay(x):
        def step(i, x):
            shifted = x[::-1]
            return shifted.at[i].set(1.0)

        return lax.fori_loop(0, 500, step, x)

    (work,) = insitu.explain(delay, X).whole_array_work
    assert (work.visited.event, work.visited.code) == ("all of it moved", "shifted = x[::-1]")


def test_a_constant_that_each_step_starts_from_is_not_blamed_on_donation():
    def restart(x):
        def step(i, total):
            return total + sweep(jnp.asarray(np.arange(300.0)), total[i])[7]

        return lax.fori_loop(0, 500, step, x)

    (copy,) = (copy for copy in insitu.explain(restart, X).copies if copy.in_loop)
    assert copy.reason.startswith("every iteration starts from the same array")


def sweep(x, peak):
    return lax.fori_loop(0, x.size, lambda j, y: y.at[j].add(y[j - 1] / peak), x)


@pytest.mark.parametrize(
    ("step", "operation"),
    [
        (lambda i, x: (2 * x).at[i].set(0.5), "multiply"),
        (lambda i, x: jnp.where(jnp.arange(len(x)) > i, x, 0), "select"),
        (lambda i, x: x.at[i].set(jnp.sort(x)[i]), "sort"),
        (lambda i, x: x.at[i].set(jnp.roll(x, 1).sum()), "reduce"),
        (lambda i, x: sweep(x, x[i]), "loop"),
    ],
)
def test_strict_refuses_work_the_size_of_the_state_and_names_it(step, operation):
    def fn(x):
        return lax.fori_loop(0, 500, step, x)

    with pytest.raises(insitu.Error, match=f"this {operation}"):
        insitu.jit(fn, copies="strict")(X)
    insitu.jit(fn, copies="error")(X)


@pytest.mark.parametrize(
    "step",
    [
        lambda i, x: x.at[i].set(x[i - 1] + 1),
        lambda i, x: lax.dynamic_update_slice(x, 2 * lax.dynamic_slice(x, [i + 1], [100]), [i]),
        lambda i, x: jnp.roll(x, 1).at[0].set(x[i]),
    ],
    ids=["reads an element", "reads a slice", "is a ring"],
)
def test_work_the_size_of_a_slice_is_not_flagged(step):
    insitu.jit(lambda x: lax.fori_loop(0, 500, step, x), copies="strict")(X)
    assert insitu.explain(lambda x: lax.fori_loop(0, 500, step, x), X).whole_array_work == []


def test_the_wide_outputs_of_a_short_scan_are_not_flagged():
    def fn(rows):
        return lax.scan(lambda x, row: (x + row, (jnp.sin(x), x * row)), rows[0], rows)

    assert insitu.explain(fn, np.ones((10, 180), np.float32)).whole_array_work == []


def test_a_long_loop_that_runs_in_blocks_is_judged_by_its_own_steps():
    def fn(table, places):
        def step(x, i):
            return x.at[i].set(x[i - 1] + jnp.sin(i)), None

        return lax.scan(step, table, places)[0]

    report = insitu.explain(fn, jnp.ones(512), jnp.arange(4096) % 512)
    assert report.whole_array_work == []


def test_report_says_what_fills_the_scratch():
    def gram(x):
        pairs = jnp.tanh(x[:, None] * x)
        return (pairs @ pairs @ pairs[0]).sum()

    line = f"test_explanations.py:{gram.__code__.co_firstlineno + 1}"
    report = insitu.explain(gram, X)
    assert "4,000,000 bytes  f32[1000,1000] at " in (text := str(report))
    assert f"{line}\n" in text
    assert f"f32[1000,1000] {line}" in report.html()
    assert "fullest" not in str(insitu.explain(gram, X[:100]))


def test_the_user_s_line_comes_before_the_library_s(tmp_path):
    path = tmp_path / "site-packages" / "tables" / "steps.py"
    path.parent.mkdir(parents=True)
    path.write_text("def bump(x, i):\n    return x.at[i].add(1)\n")
    bump = runpy.run_path(str(path))["bump"]

    def fn(x):
        return bump(x, 3)  # the user's

    (copy,) = insitu.explain(fn, X).copies
    assert copy.source.startswith(__file__) and "the user's" in copy.overwritten.code
    assert ", in tables/steps.py:2\n" in str(copy) and str(tmp_path) not in str(copy)
    assert ", in tables/steps.py:2\n" in str(insitu.profile(fn, X))
