"""Random JAX programs, so that the HLO has the patterns that `grad`, `vmap` and `scan` leave.

A program maps a state of three arrays to the next. Its floats round, but every step is continuous
and keeps them near 1, so they can be compared with a tolerance.
"""

from functools import partial
from random import Random
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax


class State(NamedTuple):
    table: jax.Array  # [rows, width]
    vector: jax.Array  # [width]
    total: jax.Array  # []


class Context(NamedTuple):
    """What a step may read, but not change."""

    weights: jax.Array  # [width, width]
    inputs: jax.Array  # [rows, width]
    keys: jax.Array  # [rows], of indices, some out of range
    time: jax.Array
    counts: jax.Array | None  # [rows], of steps. A gradient needs loops of known length instead.


def _index(rng, c):
    rows = len(c.keys)
    choices = [c.time, c.time, c.time - 1, c.time % rows, rows - 1 - c.time, c.keys[c.time]]
    return rng.choice([*choices, 0, rng.randrange(rows)])


def _row(rng, s, c):
    """A vector, with or without dependence on the state."""
    match rng.randrange(12):
        case 0 | 1:
            return s.table[_index(rng, c)]
        case 2:
            return c.inputs[_index(rng, c)] @ c.weights
        case 3:
            return jnp.sin(c.inputs[_index(rng, c)] + 0.1 * c.time)
        case 4:
            return jnp.tanh(s.vector @ c.weights + _row(rng, s, c))
        case 5:
            return jax.nn.sigmoid(c.weights @ s.vector) * _row(rng, s, c)
        case 6:
            return 0.5 * (jnp.roll(s.vector, 1) - _row(rng, s, c))
        case 7:
            return s.table[c.keys[:3]].mean(0)
        case 8:
            visible = jnp.arange(len(s.table)) <= c.time
            return jax.nn.softmax(s.table @ s.vector, where=visible) @ c.inputs
        case 9:
            return jax.random.uniform(jax.random.fold_in(jax.random.key(1), c.time), s.vector.shape)
        case 10:
            return jnp.cumsum(_row(rng, s, c)) / len(s.vector) + jnp.tanh(s.total)
    return s.vector


def _new_table(rng, s, c):
    table, at, row = s.table, _index(rng, c), _row(rng, s, c)
    match rng.randrange(12):
        case 0 | 1:
            return table.at[at].set(row)
        case 2:
            return table.at[at].add(0.2 * row)
        case 3:
            return table.at[at, c.keys[c.time] % len(row)].multiply(jnp.cos(row[0]))
        case 4:
            return table.at[c.keys[:3]].add(0.1 * row)
        case 5:
            return jnp.where(c.keys[c.time] % 2 == 0, table.at[at].set(row), table)
        case 6:
            return table + 0.1 * jnp.outer(jax.nn.one_hot(at, len(table)), row)
        case 7:
            return table.at[at].set(table[c.time]).at[c.time].set(table[at])
        case 8:
            return lax.dynamic_update_slice_in_dim(table, 0.9 * table[-2:], at, 0)
        case 9:
            return table.at[1:-1].set(0.5 * (table[2:] + table[:-2]))
        case 10:
            centred = table - table.mean(1, keepdims=True)
            return centred * lax.rsqrt((centred**2).mean(1, keepdims=True) + 1)
    return jnp.tanh(table @ c.weights + row)


def _steps(seed, depth, s, c):
    """JAX may trace a function twice, so each begins from a seed of its own."""
    rng = Random(seed)
    for _ in range(rng.randint(1, 3)):
        roll = rng.random()
        if roll < 0.3 and depth < 2:
            s = _control(rng, depth + 1, s, c)
        elif roll < 0.65:
            s = s._replace(table=_new_table(rng, s, c))
        else:
            vector = _row(rng, s, c)
            s = State(s.table, vector, s.total + jnp.mean(vector * _row(rng, s, c)) / 8)
    return s


def _control(rng, depth, s, c):
    body, other = (partial(_steps, rng.random(), depth) for _ in range(2))
    body = jax.checkpoint(body) if rng.random() < 0.15 else body
    trips = len(c.keys) if depth == 0 and rng.random() < 0.7 else rng.choice([2, 3, 5])
    output_seed = rng.random()

    def scanned(s, given):
        now = c._replace(time=given[0])
        return body(s._replace(vector=0.5 * (s.vector + given[1])), now), _row(
            Random(output_seed), s, now
        )

    match rng.randrange(3 if depth == 0 else 5):
        case 0:
            trips = c.counts[c.time] if depth and c.counts is not None else trips
            return lax.fori_loop(0, trips, lambda t, s: body(s, c._replace(time=t)), s)
        case 1 | 2:
            rows = (c.inputs if rng.random() < 0.7 else s.table)[:trips]
            options = {"reverse": rng.random() < 0.25, "unroll": rng.choice([1, 1, 1, 2])}
            s, outputs = lax.scan(scanned, s, (jnp.arange(len(rows)), rows), **options)
            return s._replace(table=0.5 * s.table.at[: len(rows)].add(outputs))
        case 3:
            return lax.cond(c.keys[c.time] % 3 == 0, body, lambda s, _: s, s, c)
    return lax.switch(c.keys[c.time] % 3, [body, other, lambda s, _: s], s, c)


def traced_program(seed):
    rng = Random(seed)
    rows, width = rng.choice([5, 8, 12, 33, 40, 70]), rng.choice([1, 2, 3, 4, 8, 13, 16, 32, 90])
    body_seed = rng.random()

    def run(table, vector, weights, inputs, keys):
        s = State(jnp.sin(table), jnp.cos(vector), jnp.float32(0))
        counts = None if is_differentiated else keys % 4
        c = Context(jnp.sin(weights) / width, inputs / 8, keys * 2, jnp.int32(1), counts)
        return _control(Random(body_seed), 0, s, c)

    def loss(*arguments):
        s = run(*arguments)
        return s.total + jnp.sum(s.vector**2) + jnp.sum(jnp.sin(s.table))

    def derivative(*arguments):
        return jax.jvp(lambda *xs: run(*xs, arguments[-1]), arguments[:-1], arguments[:-1])

    gradient = jax.value_and_grad(loss, sorted(rng.sample(range(4), rng.randint(1, 4))))
    function = rng.choice([run, run, gradient, gradient, gradient, derivative])
    is_differentiated = function is gradient
    shapes = [(rows, width), (width,), (width, width), (rows, width), (rows,)]
    if rng.random() < 0.45:
        axes = [0, rng.choice([0, None]), None, rng.choice([0, None]), rng.choice([0, None])]
        function, batch = jax.vmap(function, axes), rng.choice([2, 3, 8])
        if is_differentiated and rng.random() < 0.5:
            function = jax.value_and_grad(lambda *xs: jax.vmap(loss, axes)(*xs).sum(), (0, 2))
        shapes = [(batch,) * (axis == 0) + dims for axis, dims in zip(axes, shapes, strict=True)]
    types = map(jax.ShapeDtypeStruct, shapes, [jnp.float32] * 4 + [jnp.int32])
    return jax.jit(function, keep_unused=True).lower(*types).as_text("hlo")
