import functools
import gc
import pickle
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_same

import insitu
from insitu.frontend import lowering, modules

X = np.linspace(-1, 1, 12, dtype=np.float32)


@pytest.fixture
def compiled(monkeypatch):
    """What insitu has compiled during the test."""
    made = []
    monkeypatch.setattr(lowering, "LISTENERS", [made.append])
    return made


def smooth(x, rate=0.5):
    total, steps = lax.scan(lambda c, v: (c * rate + jnp.sin(v), c), jnp.float32(0), x)
    return total + steps.sum()


def assert_like(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, want)
    assert_same(jax.tree.leaves(got), jax.tree.leaves(want))


def test_pytrees_keywords_scalars_and_weak_types():
    def fn(tree, *, shift, unused):
        return {"sum": tree["a"] * tree["b"][0] + shift, "weak": shift * 2, "none": None}, tree["a"]

    given = {"a": X, "b": (3, None)}
    want = jax.jit(fn)(given, shift=1.5, unused=X)
    assert_like(insitu.jit(fn)(given, shift=1.5, unused=X), want)
    assert want[0]["weak"].weak_type


def test_decorators_and_static_arguments(compiled):
    @insitu.jit(static_argnames="times")
    def repeat(x, times):
        """Its own words."""
        return jnp.tile(x, times)

    @functools.partial(insitu.jit, static_argnums=0)
    def apply(name, x):
        return getattr(jnp, name)(x)

    assert [repeat(X, 2).size, repeat(X, times=3).size, repeat(X, 2).size] == [24, 36, 24]
    np.testing.assert_array_equal(apply("abs", X), abs(X))
    assert [each.name for each in compiled] == ["repeat", "repeat", "apply"]
    assert (repeat.__name__, repeat.__doc__) == ("repeat", "Its own words.")


def test_methods_partials_and_callable_objects():
    class Model:
        scale = 3.0

        @insitu.jit(static_argnums=0)
        def scaled(self, x):
            return x * self.scale

        def __call__(self, x):
            return x + self.scale

    model = Model()
    assert_same([model.scaled(X), Model.scaled(model, X)], [X * 3, X * 3])
    assert_same([insitu.jit(model)(X), insitu.jit(model.__call__)(X)], [X + 3, X + 3])
    assert_like(insitu.jit(functools.partial(smooth, rate=0.1))(X), smooth(X, 0.1))


def test_a_donated_argument_is_updated_where_it_is():
    write = insitu.jit(lambda cache, at: cache.at[at].set(1.0), donate_argnums=0)
    cache = jnp.zeros(4096) + 0
    address = cache.unsafe_buffer_pointer()
    assert insitu.explain(write, cache, 3).copies == []
    result = write(cache, 3)
    assert cache.is_deleted() and result.unsafe_buffer_pointer() == address
    assert (result[3], result.sum()) == (1, 1)


def test_an_argument_that_is_not_donated_is_left_alone():
    def write(cache, at):
        return cache.at[at].set(1.0)

    cache = jnp.zeros(4096)
    assert insitu.jit(write)(cache, 3).sum() == 1 and cache.sum() == 0
    assert insitu.jit(lambda c: jax.jit(write, donate_argnums=0)(c, 3) + c)(cache).sum() == 1
    assert jax.jit(lambda c: insitu.jit(write, donate_argnums=0)(c, 3) + c)(cache).sum() == 1


def test_typed_keys():
    def draw(key):
        key, used = jax.random.split(key)
        return key, jax.random.bits(used, (3,))

    (key, bits), (want_key, want) = (jit(draw)(jax.random.key(7)) for jit in (insitu.jit, jax.jit))
    assert key.dtype == want_key.dtype
    assert_same([jax.random.key_data(key), bits], [jax.random.key_data(want_key), want])


def test_x64_follows_the_setting():
    third = insitu.jit(lambda x: x / 3)
    with jax.enable_x64():
        assert third(np.float64(1)) == 1 / 3
    assert third(np.float64(1)).dtype == np.float32


@pytest.mark.parametrize("dtype", ["bool", "bfloat16", "complex64", "int4", "uint4"])
def test_element_types_cross_the_boundary(dtype):
    x = jnp.asarray(np.array([1, 0, 7, -3, 2]).astype(jnp.dtype(dtype)))
    np.testing.assert_array_equal(insitu.jit(lambda x: x[::-1])(x), np.asarray(x)[::-1])


@pytest.mark.parametrize("name", ["float6_e2m3fn", "float6_e3m2fn", "float8_e5m3fnu"])
def test_the_newest_float_types_cross_the_boundary(name):
    wide = np.array([0, 1, 0.3, 2.6, 7], np.float32)
    try:
        x = wide.astype(getattr(jnp, name))
        jnp.asarray(x)
    except (AttributeError, jax.errors.JaxRuntimeError):  # jax 0.10 names types that XLA lacks.
        pytest.skip(f"this JAX has no {name}")
    fn = lambda x, wide: (x[::-1], x.astype(wide.dtype), wide.astype(x.dtype))  # noqa: E731
    for got, want in zip(insitu.jit(fn)(jnp.asarray(x), wide), fn(x, wide), strict=True):
        assert (got.dtype, np.asarray(got).tobytes()) == (want.dtype, want.tobytes())


def test_results_that_are_empty_constant_or_arguments():
    fn = lambda x, empty: (x, x, empty + 1, 2.0)  # noqa: E731
    assert_like(insitu.jit(fn)(X, X[:0]), jax.jit(fn)(X, X[:0]))
    assert insitu.jit(lambda x: None)(X) is None


@pytest.mark.parametrize("place", [np.asarray, jnp.asarray])
@pytest.mark.parametrize("nest", [lambda fn: fn, jax.jit])
def test_a_large_closed_over_array_is_not_printed(place, nest, monkeypatch):
    table, texts, parse = place(np.arange(1e5, dtype=np.float32)), [], modules.parse
    monkeypatch.setattr(modules, "parse", lambda text: texts.append(text) or parse(text))
    look_up = nest(lambda at: jnp.asarray(table)[at])
    assert (
        insitu.jit(lambda at: lax.fori_loop(0, 2, lambda _, x: x + look_up(at), 0.0))(777) == 1554
    )
    with insitu.enabled():
        assert jax.jit(lambda at: look_up(at) + 1)(777) == 778
    assert max(map(len, texts)) < 50_000


def test_disable_jit_runs_python(compiled):
    with jax.disable_jit():
        assert insitu.jit(lambda x: 1 if x > 0 else 2)(3.0) == 1
    assert not compiled


def test_it_nests_in_jit_scan_and_itself(compiled):
    inner = insitu.jit(smooth)
    assert_like(jax.jit(lambda x: inner(x) * 2)(X), smooth(X) * 2)
    rows = np.stack([X, -X])
    assert_like(lax.scan(lambda c, x: (c + inner(x), None), 0.0, rows)[0], smooth(X) + smooth(-X))
    compiled.clear()
    assert_like(jax.jit(lambda x: inner(x) + inner(-x))(X), smooth(X) + smooth(-X))
    assert len(compiled) == 1
    compiled.clear()
    assert_like(insitu.jit(lambda x: inner(x) + inner(-x))(X), smooth(X) + smooth(-X))
    assert len(compiled) == 1


TRANSFORMATIONS = {
    "grad": lambda fn: jax.grad(fn),
    "jvp": lambda fn: lambda x: jax.jvp(fn, (x,), (x,)),
    "vmap": lambda fn: lambda x: jax.vmap(fn)(x.reshape(3, 4)),
    "hessian": lambda fn: lambda x: jax.hessian(fn)(x[:3]),
    "checkpoint": lambda fn: jax.grad(jax.checkpoint(fn)),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_a_transformed_function_runs_on_insitu(name, compiled):
    transform = TRANSFORMATIONS[name]
    ours = transform(insitu.jit(lambda x: smooth(x)))
    assert_like(ours(X), jax.jit(transform(smooth))(X))
    assert compiled
    text = jax.jit(ours).lower(X).as_text()
    assert "insitu_run" in text and "while" not in text


def test_gradient_with_respect_to_a_closed_over_tracer():
    def loss(jit, rate):
        return jit(lambda x: smooth(x, rate))(X)

    assert_like(jax.grad(loss, 1)(insitu.jit, 0.3), jax.grad(loss, 1)(jax.jit, 0.3))


def test_a_mutable_array_is_updated():
    counter = jax.new_ref(jnp.zeros(100))

    @insitu.jit
    def count(at):
        counter[at] += 1

    count(3), count(3)
    assert counter[...][3] == 2


def test_jitting_a_function_again_does_not_compile_again(compiled):
    def fn(x):
        return x * 2

    for _ in range(3):
        insitu.jit(fn)(X)
    assert len(compiled) == 1


def test_a_method_of_one_object_compiles_once(compiled):
    class Model:
        def __init__(self, scale):
            self.scale = scale

        def apply(self, x):
            return x * self.scale

    one, other = Model(2), Model(3)
    fns = [insitu.jit(model.apply) for model in (one, one, other)]
    assert [fn(1) for fn in fns] == [2, 2, 3] and len(compiled) == 2


def test_an_executable_is_freed_with_its_function(compiled):
    fn = insitu.jit(lambda x: x * 3)
    fn(X), fn(X)
    executable = weakref.ref(compiled.pop().executable)
    gc.collect()
    assert executable()
    del fn
    for _ in range(3):
        gc.collect()
    assert not executable()


def test_an_executable_outlives_the_caches_that_made_it():
    run = insitu.jit(lambda x: x * 5).lower(X).compile()
    jax.clear_caches()
    gc.collect()
    assert_same([run(X)], [X * 5])


def test_a_compiled_function_takes_jax_s_fast_path(monkeypatch):
    run = insitu.jit(lambda x: x * 5).lower(X).compile()
    run(X)
    monkeypatch.setattr(jax.stages.Compiled, "call", None)
    assert_same([run(X)], [X * 5])


def test_stages_and_pickling():
    fn = insitu.jit(smooth)
    assert fn.eval_shape(X).shape == ()
    assert_like(pickle.loads(pickle.dumps(fn))(X), smooth(X))
    assert "insitu_run" not in jax.export.export(jax.jit(fn))(X).mlir_module()


def test_copies_error_refuses_only_a_loop_that_copies():
    def step(keep, i, state):
        x, total = state
        new = x.at[i].set(x[i] + 1)
        return new, total + (jnp.sort(x + new)[i] if keep else new[i])

    def loop(x, keep):
        return lax.fori_loop(0, 50, functools.partial(step, keep), (x, 0.0))

    strict = insitu.jit(loop, copies="error", static_argnums=1)
    assert strict(jnp.zeros(1000), False)[1] == 50
    with pytest.raises(insitu.Error, match=r"test_jit.py:\d+"):
        strict(jnp.zeros(1000), True)
    assert any(copy.in_loop for copy in insitu.explain(strict, jnp.zeros(1000), True).copies)


def test_any_name_stays_text():
    name = 'a"b\\ }\n@x = <é>; /* insitu[strict](x)'

    def fn(given):
        with jax.named_scope(name):
            return given[name].at[0].set(1)

    fn.__name__ = name
    assert insitu.jit(fn)({name: np.zeros(200)}).sum() == 1
    assert "<é>" not in insitu.explain(fn, {name: np.zeros(200)}).html()


def test_bad_options():
    with pytest.raises(insitu.Error, match="copies must be"):
        insitu.jit(smooth, copies="never")
    with pytest.raises(TypeError, match="callable"):
        insitu.jit(3)


def test_profile_names_the_line_and_counts_the_calls():
    def fn(x):
        return lax.fori_loop(0, 7, lambda _, x: jnp.sort(x)[::-1] * 2, x)

    profile = insitu.profile(fn, np.arange(500.0, dtype=np.float32))
    (sort,) = (step for step in profile.steps if "sort" in step.name)
    assert sort.calls == 7 and sort.seconds > 0 and "test_jit.py" in sort.source
    assert sort.name in str(profile)


def test_profile_repeats_a_function_that_donates_and_gives_totals_by_kind():
    x = jnp.ones((64, 64))
    profile = insitu.profile(insitu.jit(lambda x: jnp.sort(x @ x), donate_argnums=0), x)
    kinds = {total.kind: total for total in profile.kinds}
    assert (kinds["dot"].calls, kinds["dot"].flops) == (1, 2 * 64**3) and not x.is_deleted()
    assert kinds["routine"].bytes == 2 * x.nbytes
    assert sum(total.seconds for total in profile.kinds) == pytest.approx(profile.seconds)
    assert "GFLOP/s" in str(profile) and "GB/s" in str(profile)


def test_profile_runs_a_function_with_effects_once():
    seen = []
    insitu.profile(lambda x: jax.debug.callback(seen.append, x), 1.0)
    assert len(seen) == 1
