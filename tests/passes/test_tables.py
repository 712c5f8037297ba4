"""Small arrays that loops index: which move into memory, and that this adds no copy."""

import re
from random import Random

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_matches_interpreter, hlo_of

from insitu.hlo import format_module

STEPS = 40
TABLE = np.arange(24, dtype=np.int32).reshape(6, 4) * 7 % 11
PLACES = np.random.default_rng(0).integers(-8, 9, (STEPS, 3), np.int32)


def tables_in_memory(executable):
    def count(loop):
        return sum(x.dims == (4, *TABLE.shape) for x in loop.shape.elements)

    instructions = (x for c in executable.program.module.computations for x in c.instructions)
    return max((count(x) for x in instructions if x.opcode == "loop"), default=0)


def run(step, steps=STEPS):
    def loop(a, b):
        return lax.fori_loop(0, steps, lambda t, s: step(*s, *jnp.asarray(PLACES)[t]), (a, b))

    executable = assert_matches_interpreter(hlo_of(loop, TABLE, TABLE), TABLE, TABLE[::-1])
    assert not any(copy.in_loop for copy in executable.report.copies)
    assert not re.search(r"\[4,6,4\]\S* select\(", format_module(executable.program.module))
    return tables_in_memory(executable)


def crossed(a, b, i, j, k):
    new_a, new_b = a.at[i, 0].set(k), b.at[j, 0].set(k)
    return new_a.at[k, 1].set(a[new_b[k, 0], 0]), new_b.at[k, 1].set(b[new_a[k, 0], 0])


def tried(a, b, i, j, k):
    found = lax.cond(k > 0, lambda: a.at[i].add(a[k]).at[:, k].add(1)[j, i] % 5, lambda: k)
    return a.at[j, i].add(found), b


def nested(a, b, i, j, k):
    a = lax.fori_loop(0, abs(k), lambda n, a: a.at[i + n, j].add(b[n, 0]), a)
    return a, lax.cond(a[i, 0] > 5, lambda: b.at[j].set(a[k]), lambda: b)


@pytest.mark.parametrize(
    ("step", "in_memory"),
    [
        (lambda a, b, i, j, k: (a.at[i, j].add(a[k].max() % 5), b), 1),
        (lambda a, b, i, j, k: (a.at[i].set(a[j]).at[j].set(a[i]), b.at[:, k].min(a[:, 0])), 2),
        (lambda a, b, i, j, k: (lax.dynamic_update_slice(a, b[:2, 1:] + k, (i, j)), b), 1),
        (lambda a, b, *at: (a.at[jnp.stack(at), 1].add(a[2, jnp.stack(at)] % 3), b), 1),
        (nested, 2),
        (lambda a, b, i, j, k: (jnp.where(k > 0, a.at[i].set(a[j]).at[j].set(a[i]), a), b), 1),
        (lambda a, b, i, j, k: (jnp.where(b > k, a.at[i].set(a[j]), a), b), 0),
        (lambda a, b, i, j, k: (a.at[1, 2].add(a[i, j] % 3), b), 0),
        (lambda a, b, i, j, k: (a.at[i, j].add(a.sum() % 3), b), 0),
        (lambda a, b, i, j, k: (b.at[i, j].set(k), a), 0),
        (lambda a, b, i, j, k: ((c := a.at[i].set(k)).at[j].add(a[c[j, 0]] % 3), b), 0),
        (crossed, 0),
        (tried, 0),
    ],
)
def test_only_a_table_that_is_updated_in_place_at_moving_places_is_in_memory(step, in_memory):
    assert run(step) == in_memory


def test_a_short_loop_keeps_its_registers():
    assert run(lambda a, b, i, j, k: (a.at[i, j].add(a[k, 0]), b), steps=12) == 0


@pytest.mark.parametrize("from_zeros", [False, True])
def test_tables_that_an_outer_loop_starts_afresh_are_not_copied(from_zeros):
    def step(state, at):
        a, b = state
        return (a.at[at[0], at[1]].add(b[at[2], 0] + 1), b.at[at[1]].max(a[at[0]] % 9)), None

    def plays(table, places):
        start = jnp.zeros_like(table) if from_zeros else table
        return lax.map(lambda n: lax.scan(step, (start, start), places + n)[0], jnp.arange(20))

    executable = assert_matches_interpreter(hlo_of(plays, TABLE, PLACES), TABLE, PLACES)
    assert not executable.report.copies
    assert tables_in_memory(executable) == 2


def random_step(seed):
    def block(rng, tables, numbers, depth):
        tables, numbers, versions = list(tables), list(numbers), list(tables)
        for _ in range(rng.randint(2, 5)):
            n, (i, j, k) = rng.randrange(2), rng.choices(numbers, k=3)
            place = rng.choice(
                [(i, j), (i, j), i, (slice(1, 3), j), (jnp.stack([i, k]), j), (2, 1)]
            )
            choice, inner = rng.random(), rng.random()
            if choice < 0.35:
                numbers.append(rng.choice([*tables, *tables, *versions])[place].sum() % 7 - 1)
            elif choice < 0.5:
                sides = [tables[n], tables[n].at[place].add(k)]
                sides[1] = sides[1].at[j, i].set(i) if inner < 0.4 else sides[1]
                tables[n] = jnp.where(rng.choice(numbers) > 2, *rng.sample(sides, 2))
            elif choice < 0.8 or depth == 2:
                tables[n] = getattr(tables[n].at[place], rng.choice(["set", "add", "max"]))(k)
                versions.append(tables[n])
            else:

                def body(t, state, inner=inner):
                    return block(Random(inner), state, [*numbers, t], depth + 1)

                if choice < 0.9:
                    tables = lax.cond(i > j, body, lambda _, state: state, k, tables)
                else:
                    tables = lax.fori_loop(0, rng.choice([3, i % 3]), body, tables)
        return tables

    return lambda a, b, *numbers: tuple(block(Random(seed), (a, b), numbers, 0))


def test_random_steps_are_right_and_copy_nothing():
    assert sum(run(random_step(seed)) > 0 for seed in range(20)) >= 10
