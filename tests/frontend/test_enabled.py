import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from children import in_child
from jax import lax
from jax.experimental.buffer_callback import buffer_callback
from support import assert_same

import insitu
from insitu.frontend import lowering, stubs

X = np.linspace(-1, 1, 13, dtype=np.float32)


def unsupported(x):
    def fill(_, out, given):
        np.asarray(out)[...] = np.asarray(given) + 1

    return buffer_callback(fill, jax.ShapeDtypeStruct(x.shape, x.dtype))(x)


def test_it_takes_over_earlier_functions_and_eager_operations():
    jax.clear_caches()
    earlier = jax.jit(lambda x: jnp.cumsum(x) * 2)
    want = earlier(X)
    calls = [lambda: earlier(X), lambda: jnp.cumsum(2 * X), lambda: jax.pmap(earlier)(X[None])]
    with insitu.enabled() as run:
        for call in (*calls, lambda: insitu.jit(earlier)(X)):
            before = run.compiled
            assert_same([np.ravel(call())], [want])
            assert run.compiled > before
        total = run.compiled
    earlier(X[:5])
    assert (run.compiled, run.left_to_xla) == (total, [])


def test_blocks_may_end_in_any_order():
    first, second = insitu.enabled(), insitu.enabled()
    runs = first.__enter__(), second.__enter__()
    for block in (first, second):
        block.__exit__(None, None, None)
        jax.jit(lambda x: x * 2)(X)
    assert [run.compiled for run in runs] == [0, 1]


def test_a_loop_outside_any_jit_is_not_traced_to_insitu_s_own_lines(monkeypatch):
    def step(_, x):
        return x.at[0].set(1) + x[::-1]

    monkeypatch.setattr(lowering, "LISTENERS", [(made := []).append])
    with insitu.enabled():
        lax.fori_loop(0, 20, step, jnp.zeros(500))
    page = made[-1].executable.report.html()
    assert "test_enabled.py" in page and "scripts.py" not in page


def test_it_keeps_donation_constants_keys_and_effects(capsys):
    table = np.arange(10_000.0, dtype=np.float32)

    @functools.partial(jax.jit, donate_argnums=0)
    def step(x, key):
        jax.debug.print("{}", x[1], ordered=True)
        return x + table, key, x[:3].astype("int4")

    x = jnp.ones(10_000) + 0
    address = x.unsafe_buffer_pointer()
    with insitu.enabled() as run:
        y, _, narrow = step(x, jax.random.key(0))
    jax.effects_barrier()
    assert x.is_deleted() and y.unsafe_buffer_pointer() == address and not run.left_to_xla
    assert (y[5], narrow.tolist(), capsys.readouterr().out) == (6, [1, 1, 1], "1.0\n")


def test_what_insitu_cannot_compile_stays_on_xla_and_one_line_says_so(capsys):
    with insitu.enabled() as run:
        assert_same([jax.jit(unsupported)(X)], [X + 1])
    ((name, reason),) = run.left_to_xla
    assert name == "unsupported" and "callback" in reason
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("insitu: 1 of ") and "stayed on XLA: unsupported (" in line


@pytest.mark.parametrize("around", [lambda f: f, lambda f: jax.jit(lambda x: -f(x))])
def test_insitu_jit_still_refuses(around):
    with insitu.enabled(), pytest.raises(insitu.Error, match="callback"):
        around(insitu.jit(unsupported))(X)


def test_an_insitu_jit_becomes_part_of_its_caller():
    inner = insitu.jit(lambda x, at: x.at[at].add(1))
    loop = jax.jit(lambda x: lax.fori_loop(0, 3, lambda at, x: inner(x, at), x))
    with insitu.enabled() as run:
        assert "insitu_run" not in loop.lower(X).as_text()
        assert_same([loop(X)], [X + (np.arange(13) < 3)])
    assert run.compiled == 1


def test_lowering_is_as_it_is_outside():
    def loss(weights):
        return (weights * weights).sum()

    with insitu.enabled():
        lowered = jax.jit(loss).trace(X).lower(lowering_platforms=("tpu",))
    assert 'loc("weights")' in lowered.as_text(debug_info=True) and "multiply" in lowered.as_text()


def test_functions_with_one_signature_share_a_stub_but_not_their_code(monkeypatch):
    with insitu.enabled() as run:
        double = jax.jit(lambda x: x * 2)
        double(X)
        monkeypatch.setattr(stubs, "Thread", None)
        assert_same([jax.jit(lambda x: x * 3)(X), double(X)], [X * 3, X * 2])
    assert (run.compiled, run.left_to_xla) == (2, [])


def test_a_jax_that_lacks_something_gives_the_versions_that_work():
    said = in_child("""
        from jax._src import compiler
        del compiler.compile_or_get_cached
        try:
            insitu.jit(abs)
        except insitu.Error as error:
            print(error)""")
    assert "works with jax 0.10 to 0.12" in " ".join(said)
