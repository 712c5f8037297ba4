"""A script that checks programs for four CPU devices of one process."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax_programs import PROGRAMS
from support import assert_same

import insitu

X = np.arange(24, dtype=np.float32).reshape(8, 3)
MESH = Mesh(np.reshape(jax.devices(), (2, 2)), ("x", "y"))
ALL = P(("x", "y"))
ROWS = NamedSharding(MESH, ALL)


def mapped(body):
    return jax.shard_map(body, mesh=MESH, in_specs=ALL, out_specs=ALL, check_vma=False)


def results_and_shardings_are_xla_s():
    for build in PROGRAMS.values():
        fn, shapes = build(MESH)
        given = [np.random.default_rng(0).random(shape, np.float32) for shape in shapes]
        want, got = (jax.tree.leaves(jit(fn)(*given)) for jit in (jax.jit, insitu.jit))
        assert_same(got, want, 1e-4)
        assert [x.sharding for x in got] == [x.sharding for x in want]


def each_device_computes_its_shard_and_a_callback_of_the_whole_runs_once():
    shards, totals = [], []

    def body(x):
        jax.debug.callback(lambda x: shards.append(x.tolist()), x)
        return x

    def step(x):
        io_callback(lambda total: totals.append(float(total)), None, x.sum(), ordered=True)
        return mapped(body)(x) + 1

    result = insitu.jit(step)(jax.device_put(X, ROWS))
    jax.effects_barrier()
    assert sorted(shards) == X.reshape(4, 2, 3).tolist() and totals == [X.sum()]
    assert result.sharding.is_equivalent_to(ROWS, 2) and np.array_equal(result, X + 1)


def a_donated_shard_is_updated_where_it_is():
    def addresses(x):
        return [shard.data.unsafe_buffer_pointer() for shard in x.addressable_shards]

    write = insitu.jit(lambda x: x.at[:, 1].set(7), donate_argnums=0)
    x = jax.device_put(np.zeros((8, 999), np.float32), ROWS) + 0
    before = addresses(x)
    copies, result = insitu.explain(write, x).copies, write(x)
    assert result.sum() == 56
    if jax.__version_info__ < (0, 12):
        assert x.sum() == 0
    else:
        assert not copies and x.is_deleted() and addresses(result) == before


def everything_runs_on_insitu_while_enabled():
    with insitu.enabled() as run:
        centred = jax.pmap(lambda x: x - lax.pmean(x, "i"), "i")(X[:4])
        doubled = jax.device_put(X, ROWS) * 2
        keys = jax.pmap(jax.random.split)(jax.random.split(jax.random.key(0), 4))
    assert run.compiled >= 3 and not run.left_to_xla
    assert_same([centred, doubled], [X[:4] - X[:4].mean(0), 2 * X])
    assert len(centred.devices()) == 4 and doubled.sharding == ROWS and keys.shape == (4, 2)


def insitu_jit_may_be_inside():
    inner = insitu.jit(lambda x: x + lax.psum(x, "x") + lax.axis_index("y"))
    want = jax.jit(mapped(inner.__wrapped__))(X)
    assert_same([jax.jit(mapped(inner))(X)], [want])
    slope = jax.grad(lambda x: insitu.jit(lambda x: jnp.sum(x * x))(x))(jax.device_put(X, ROWS))
    assert_same([slope], [2 * X])


def one_device_s_failure_stops_them_all_and_the_next_call_works():
    def check(x):
        if x[0, 0] == -1:
            raise LookupError("this shard is bad")
        return np.asarray(x)

    checked = insitu.jit(mapped(lambda x: lax.psum(jax.pure_callback(check, x, x), ("x", "y"))))
    want = np.tile(X.reshape(4, 2, 3).sum(0), (4, 1))
    for row in (0, 6):
        with pytest.raises(Exception, match="this shard is bad"):
            jax.block_until_ready(checked(jnp.asarray(X).at[row, 0].set(-1)))
        assert_same([checked(X)], [want])


def threads_may_call_at_once():
    total = insitu.jit(lambda x: x.sum(), in_shardings=ROWS)
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda n: float(total(X + n)), range(200)))
    assert found == [(X + n).sum() for n in range(200)]


results_and_shardings_are_xla_s()
each_device_computes_its_shard_and_a_callback_of_the_whole_runs_once()
a_donated_shard_is_updated_where_it_is()
everything_runs_on_insitu_while_enabled()
insitu_jit_may_be_inside()
one_device_s_failure_stops_them_all_and_the_next_call_works()
threads_may_call_at_once()
