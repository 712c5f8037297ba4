"""Loop steps `step(table, row number, row)` that change a few rows, as users spell them."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.nn import one_hot

WIDTH = 8
zeros = jnp.zeros_like


def n(x):
    return jnp.arange(len(x))[:, None]


def masked(mask):
    return lambda x, i, u: jnp.where(mask(n(x), i), u, x)


def gradient(x, i, u, reads=1):
    return jax.grad(lambda x: sum((x[i + 3 * k] ** 2 * u).sum() for k in range(reads)))(x)


def inner_loop(x, i, u):
    return lax.fori_loop(0, 20, lambda k, x: x.at[i + k].add(u), x)


def open_loop(x, i, u):
    return lax.fori_loop(0, i & 7, lambda k, x: x.at[i + k].add(u), x)


def rows_and_elements(x, i, u):
    return lax.fori_loop(0, 9, lambda k, x: x.at[i + k].set(u).at[i + 1, k % WIDTH].set(k), x)


def branch(x, i, u):
    return lax.cond(u[0] > 0, lambda x: x.at[i].add(u), lambda x: x, x)


def padded(step):
    return lambda x, i, u: step(jnp.pad(x, ((1, 1), (0, 0))), i, u)[1:-1]


def rolled(step):
    return lambda x, i, u: jnp.roll(step(jnp.roll(x, 5, 0), i, u), -5, 0)


def guarded_updates(x, i, u):
    for k in range(60):
        x = jnp.where(u[k % WIDTH] > 0, x.at[i + k].add(u), x)
    return x


def read_old_afterwards(x, i, u):
    new = inner_loop(x, i, u)
    return new.at[i].set(x[new[i].argmax() + i])


def scaled_in_a_loop(x, i, u):
    """An infinite factor would spoil every row, so the loop has a fallback."""
    return lax.fori_loop(0, 20, lambda k, x: x + u[0] * zeros(x).at[i + k].set(u), x)


def any_of(count):
    return masked(lambda n, i: sum(n == i + 7 * k for k in range(count)) > 0)


def ints(step):
    return lambda x, i, u: step(x.view(jnp.int32), i, u).view(jnp.float32)


SPARSE = {
    "mask: n == i": masked(lambda n, i: n == i),
    "mask: n - i == 0": masked(lambda n, i: n - i == 0),
    "mask: n + 1 == i": masked(lambda n, i: n + 1 == i),
    "mask: n // 2 == i": masked(lambda n, i: n // 2 == i),
    "mask: reversed n": masked(lambda n, i: n[::-1] == i),
    "mask: not unequal": masked(lambda n, i: ~(n != i)),
    "mask: set in zeros": masked(lambda n, i: jnp.zeros(n.shape, bool).at[i].set(True)),
    "mask: any of 13": any_of(13),
    "range: i <= n < i + 8": masked(lambda n, i: (i <= n) & (n < i + 8)),
    "range: block i of 8": masked(lambda n, i: (8 * i <= n) & (n < 8 * (i + 1))),
    "range: abs(n - i) < 4": masked(lambda n, i: abs(n - i) < 4),
    "range: 0 <= n - i < 8": masked(lambda n, i: (n - i >= 0) & (n - i < 8)),
    "range: with a flag": masked(lambda n, i: (i <= n) & (i % 3 > 0) & (n < i + 8)),
    "range: outside": lambda x, i, u: jnp.where((n(x) < i) | (n(x) >= i + 8), x, u),
    "one-hot: product": lambda x, i, u: x + one_hot(i, len(x))[:, None] * u,
    "one-hot: outer": lambda x, i, u: x + jnp.outer(one_hot(i, len(x)), u),
    "one-hot: einsum": lambda x, i, u: x + jnp.einsum("n,w->nw", one_hot(i, len(x)), u),
    "one-hot: two rows": lambda x, i, u: (
        x + one_hot(i + jnp.arange(2), len(x)).T @ jnp.stack([u, -u])
    ),
    "read: masked sum": lambda x, i, u: x.at[i].set(jnp.where(n(x) == i - 1, x, 0).sum(0) * u),
    "read: one-hot of integers": ints(
        lambda k, i, u: k.at[i].set(one_hot(i - 1, len(k), dtype=k.dtype) @ k)
    ),
    "term: gradient": lambda x, i, u: x - 0.1 * gradient(x, i, u),
    "term: gradient of 14 reads": lambda x, i, u: x - 0.01 * gradient(x, i, u, 14),
    "term: clipped gradient": lambda x, i, u: x - jnp.clip(gradient(x, i, u), -1, 1),
    "term: normalised gradient": lambda x, i, u: (
        x - (g := gradient(x, i, u)) / (1 + jnp.linalg.norm(g))
    ),
    "term: concatenated": lambda x, i, u: (
        x + jnp.concatenate([zeros(x[:5]), u[None], zeros(x[6:])])
    ),
    "term: transposed": lambda x, i, u: x + zeros(x.T).at[:, i].set(u).T,
    "term: flipped": lambda x, i, u: x + zeros(x).at[i].set(u)[::-1],
    "term: sliced": lambda x, i, u: x + jnp.zeros((len(x) + 1, WIDTH)).at[i].set(u)[1:],
    "view: transposed": lambda x, i, u: x.T.at[:, i].add(u).T,
    "view: reshaped and transposed": lambda x, i, u: (
        x.reshape(2, -1, WIDTH).swapaxes(0, 1).at[i, 0].add(u).swapaxes(0, 1).reshape(x.shape)
    ),
    "view: column-major": lambda x, i, u: x.T.ravel().at[i].add(u[0]).reshape(WIDTH, -1).T,
    "view: flipped": lambda x, i, u: x[::-1].at[i].add(u)[::-1],
    "view: padded": lambda x, i, u: jnp.pad(x, ((1, 1), (0, 0))).at[i].add(u)[1:-1],
    "view: with a spare row": lambda x, i, u: jnp.concatenate([x, u[None]]).at[i].add(u)[:-1],
    "view: even rows": lambda x, i, u: x.at[::2].set(x[::2].at[i].add(u)),
    "view: a column": lambda x, i, u: x.at[:, 1].set(x[:, 1].at[i].add(u[0])),
    "view: rolled": lambda x, i, u: jnp.roll(jnp.roll(x, 5, 0).at[i].add(u), -5, 0),
    "view: as integers": ints(lambda k, i, u: k.at[i].add(1)),
    "guard: a loop": lambda x, i, u: jnp.where(u[0] > 0, inner_loop(x, i, u), x),
    "guard: a loop, by column": lambda x, i, u: jnp.where(u > 0, inner_loop(x, i, u), x),
    "guard: a blend of integers": ints(lambda k, i, u: k + (u[0] > 0) * (k.at[i].add(1) - k)),
    "guard: maximum": lambda x, i, u: jnp.maximum(x, x.at[i].set(u)),
    "guard: where greater": lambda x, i, u: jnp.where((y := x.at[i].set(u)) > x, y, x),
    "guard: stacked and indexed": lambda x, i, u: jnp.stack([x, x.at[i].set(u)])[i % 2],
    "queue: roll and write": lambda x, i, u: jnp.roll(x, 1, 0).at[0].set(u + 0.5 * x[i]),
    "queue: shift and append": lambda x, i, u: jnp.concatenate([x[1:], (u + 0.5 * x[i])[None]]),
    "queue: prepend": lambda x, i, u: jnp.concatenate([u[None] + x[-1], x[:-1]]),
    "queue: two at a time": lambda x, i, u: jnp.concatenate([x[2:], jnp.stack([u, x[i]])]),
    "queue: by any amount": lambda x, i, u: jnp.roll(x, i, 0).at[0].set(u),
    "queue: guarded": lambda x, i, u: jnp.where(u[0] > 0, jnp.roll(x, 1, 0).at[0].set(u), x),
    "queue: in a branch": lambda x, i, u: lax.cond(
        u[0] > 0, lambda: jnp.roll(x, 1, 0).at[0].set(u), lambda: x
    ),
    "mask: jnp.select": lambda x, i, u: jnp.select([n(x) == i, n(x) == i + 2], [u, -u], x),
    "mask: wraps around": masked(lambda n, i: (n - i) % len(n) < 3),
    "mask: a list": masked(lambda n, i: jnp.isin(n, i + jnp.arange(5))),
    "term: a hat": lambda x, i, u: x + jnp.maximum(0, 3 - abs(n(x) - i)) * u,
    "term: segments": lambda x, i, u: (
        x + jax.ops.segment_sum(jnp.stack([u, u]), jnp.stack([i, i // 2]), len(x))
    ),
    "view: around a loop": lambda x, i, u: inner_loop(x[::-1], i, u)[::-1],
    "view: quarters": lambda x, i, u: jnp.concatenate([p.at[i].add(u) for p in jnp.split(x, 4)]),
    "view: padded around a loop": padded(inner_loop),
    "view: padded around a branch": padded(branch),
    "view: rolled around a loop": rolled(inner_loop),
    "view: rolled around a branch": rolled(branch),
    "view: as integers around a loop": ints(lambda k, i, u: inner_loop(k, i, 2**16)),
    "view: around a loop of unknown length": lambda x, i, u: open_loop(x[::-1], i, u)[::-1],
    "view: around a fallback": rolled(scaled_in_a_loop),
    "guard: a loop of unknown length": lambda x, i, u: jnp.where(u[0] > 0, open_loop(x, i, u), x),
    "guard: 60 in turn": guarded_updates,
    "mask: a float counter": masked(lambda n, i: n.astype(jnp.float32) == i),
    "mask: a sign": masked(lambda n, i: jnp.sign(n - i) == 0),
    "term: a loop on zeros": lambda x, i, u: x + inner_loop(zeros(x), i, u),
    "queue: by a gather": lambda x, i, u: x[(n(x)[:, 0] + 1) % len(x)].at[-1].set(u),
    "read: 40 of a map": lambda x, i, u: x.at[i].set(sum(jnp.tanh(x)[i + k] for k in range(40))),
    "read: the old array after a loop": read_old_afterwards,
    "read: the old array inside a loop": lambda x, i, u: lax.fori_loop(
        0, 20, lambda k, y: y.at[i + k].set(x[i + k - 1] / 2 + u), x
    ),
    "read: a sum under masks that overlap": lambda x, i, u: x.at[i].set(
        jnp.where((n(x) == i) | (n(x) == 3) | (n(x) // 2 == i), x, 0).sum(0) / 4
    ),
    "view: rolled around rows and elements": rolled(rows_and_elements),
    "read: of a product": lambda x, i, u: x.at[i].set((x @ jnp.outer(u, u))[i + 1] / 99),
}

# Each is just past a rule, and changes or reads many rows.
DENSE = {
    "mask: all before": masked(lambda n, i: n <= i),
    "mask: every other": masked(lambda n, i: (n - i) % 2 == 0),
    "term: of zero is not zero": lambda x, i, u: x + jnp.cos(zeros(x).at[i].set(u)),
    "term: counts that their loop reads": ints(
        lambda k, i, u: (
            k + lax.fori_loop(0, i & 7, lambda j, z: z.at[i + j].add(z[i] // 4 + 2**16), zeros(k))
        )
    ),
    "view: not put back": lambda x, i, u: x.reshape(2, -1, WIDTH).swapaxes(0, 1).reshape(x.shape),
    "view: through a longer array": lambda x, i, u: jnp.insert(x, 0, u, 0)[:-1],
    "read: row by row": lambda x, i, u: x.at[i].set(
        lax.fori_loop(0, len(x), lambda k, total: total / 2 + x[k], u)
    ),
    "write: half, row by row": lambda x, i, u: lax.fori_loop(
        0, len(x) // 2, lambda k, x: x.at[k].add(u), x
    ),
    "read: a sum": lambda x, i, u: x.at[i].set(x.mean(0)),
    "queue: read whole": lambda x, i, u: jnp.roll(x, 1, 0).at[0].set((x * n(x)).mean(0) / len(x)),
}
