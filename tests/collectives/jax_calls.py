"""Ways to call a sharded function. Each check runs on two ranks, with a mesh of axes x and y."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import insitu
from insitu.distributed import Shard, rank

X = np.arange(12, dtype=np.float32).reshape(4, 3)


def rows(mesh):
    return NamedSharding(mesh, P("x"))


def own_rows(mesh):
    return Shard(X[2 * rank() : 2 * rank() + 2].copy(), rows(mesh))


def swapping(mesh):
    def body(x):
        return lax.ppermute(x * x, "x", [(0, 1), (1, 0)])

    return jax.shard_map(body, mesh=mesh, in_specs=P("x"), out_specs=P("x"))


def shards_in_and_out(mesh):
    mine, inner, seen = own_rows(mesh), insitu.jit(lambda x: x * 2), []

    @insitu.jit(static_argnames="how", donate_argnums=0)
    def update(x, shift, key, *, how):
        seen.append(how)
        return {"x": inner(x) + shift, "total": getattr(x, how)(), "key": jax.random.split(key)[0]}

    for _ in range(2):
        result = update(mine, 1, jax.random.key(0), how="sum")
        mine = result["x"]
    assert seen == ["sum"]
    assert (mine.shape, float(result["total"])) == ((4, 3), (2 * X + 1).sum())
    assert result["key"] == jax.random.split(jax.random.key(0))[0]
    assert np.array_equal(mine.gather(), 4 * X + 3)
    assert inner(np.float32(2)) == 4  # A function for one device runs as it always does.
    with pytest.raises(insitu.Error, match="only a part"):
        np.asarray(mine)


def a_donated_numpy_array_is_unchanged(mesh):
    given = X.copy()
    result = insitu.jit(jnp.negative, in_shardings=rows(mesh), donate_argnums=0)(given)
    assert np.array_equal(result.gather(), -X)
    assert np.array_equal(given, X)


def closed_over_arrays_and_references(mesh):
    large = jax.device_put(np.tile(X, 1000), rows(mesh))
    given, hidden = (jax.new_ref(jax.device_put(X, rows(mesh))) for _ in range(2))

    def update(ref):
        ref[...] += 1
        hidden[...] *= 2
        return (large * ref[...][:, :1]).sum()

    assert insitu.jit(update)(given) == 1000 * (X * (X[:, :1] + 1)).sum()
    assert np.array_equal(given[...], X + 1)
    assert np.array_equal(hidden[...], 2 * X)


def callbacks_that_run_on_one_rank(mesh):
    def call_out(x):
        return io_callback(np.square, x, x, ordered=True) + 1, jax.pure_callback(np.flip, x, x)

    squares, flipped = insitu.jit(call_out, in_shardings=rows(mesh))(X)
    assert np.array_equal(squares, X * X + 1)
    assert np.array_equal(flipped, np.flip(X))


def transformations_outside(mesh):
    swap, swapped = insitu.jit(swapping(mesh)), np.roll(X * X, 2, 0)
    slope = jax.grad(insitu.jit(lambda w, x: swap(w * x).sum()))
    for _ in range(2):
        assert slope(1.0, own_rows(mesh)) == 2 * swapped.sum()
    assert np.array_equal(jax.vmap(swap)(np.stack([X, 2 * X]))[1], 4 * swapped)
    assert np.array_equal(jax.jvp(swap, (X,), (X,))[1], 2 * swapped)
    result = jax.jit(lambda x: swap(x) + 1)(X)
    assert result.sharding.is_equivalent_to(rows(mesh), 2)
    assert np.array_equal(result, swapped + 1)
    assert np.array_equal(swap.lower(X).compile()(X), swapped)


def plain_jit_while_enabled(mesh):
    """The callback shows where the work is done: XLA would call it for both devices."""
    seen = []

    def body(x):
        jax.debug.callback(lambda corner: seen.append(float(corner)), x[0, 0])
        return lax.psum(x, "x")

    with insitu.enabled():
        total = jax.jit(jax.shard_map(body, mesh=mesh, in_specs=P("x"), out_specs=P()))(X)
    assert np.array_equal(total, X[:2] + X[2:])
    assert seen == [X[2 * rank(), 0]]


CHECKS = {
    check.__name__: check
    for check in (
        shards_in_and_out,
        a_donated_numpy_array_is_unchanged,
        closed_over_arrays_and_references,
        callbacks_that_run_on_one_rank,
        transformations_outside,
        plain_jit_while_enabled,
    )
}
