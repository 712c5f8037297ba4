"""Loops that change a small part of a large buffer at each step, written as their users would.

`scale` grows the buffer and the step count together, so the necessary work is linear in it, and
any work the size of the buffer makes a program quadratic.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from benchmarks.programs.core import (
    Program,
    Tree,
    kv_cache_decode,
    layer_norm,
    normal,
    weights,
    workload,
)

exact = workload("inplace", rtol=0, atol=0)
rounded = workload("inplace", rtol=1e-3, atol=1e-4)


def integers(seed: int, limit: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(seed).integers(0, limit, shape, dtype=np.int32)


def normals(seed: int, *shape: int, std: float = 1.0) -> np.ndarray:
    return normal(np.random.default_rng(seed), *shape, std=std)


def uniforms(seed: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(seed).random(shape, np.float32)


# Data structures


@exact
def breadth_first_search(scale: int) -> Program:
    """Hop counts in a graph of fixed degree, with a queue."""
    nodes = 2_048 * scale

    def fn(neighbours: Array) -> Tree:
        def visit(carry: Tree) -> Tree:
            queue, depth, head, tail = carry
            node = queue[head]

            def edge(k: Array, carry: Tree) -> Tree:
                queue, depth, tail = carry
                other = neighbours[node, k]
                return lax.cond(
                    depth[other] < 0,
                    lambda: (
                        queue.at[tail].set(other),
                        depth.at[other].set(depth[node] + 1),
                        tail + 1,
                    ),
                    lambda: (queue, depth, tail),
                )

            queue, depth, tail = lax.fori_loop(0, 4, edge, (queue, depth, tail))
            return queue, depth, head + 1, tail

        start = jnp.zeros(nodes, jnp.int32), jnp.full(nodes, -1).at[0].set(0), 0, 1
        return lax.while_loop(lambda c: c[2] < c[3], visit, start)[:2]

    return fn, (integers(30, nodes, nodes, 4),)


@exact
def shortest_paths(scale: int) -> Program:
    """Label-correcting shortest paths, relaxing all of a node's edges at once."""
    nodes = 1_024 * scale

    def fn(neighbours: Array, lengths: Array) -> Array:
        def relax(carry: Tree) -> Tree:
            queue, distance, head, tail = carry
            node = queue[head % nodes]
            others, offers = neighbours[node], distance[node] + lengths[node]
            better = offers < distance[others]
            slots = jnp.where(better, (tail + jnp.cumsum(better) - 1) % nodes, nodes)
            queue = queue.at[slots].set(others, mode="drop")
            return queue, distance.at[others].min(offers), head + 1, tail + better.sum()

        start = jnp.zeros(nodes, jnp.int32), jnp.full(nodes, 10**8).at[0].set(0), 0, 1
        return lax.while_loop(lambda c: (c[2] < c[3]) & (c[2] < 2 * nodes), relax, start)[1]

    return fn, (integers(31, nodes, nodes, 4), 1 + integers(32, 9, nodes, 4))


@exact
def stack_machine(scale: int) -> Program:
    """An interpreter that switches on each opcode, with a stack and a memory."""
    size = 2_048 * scale

    def fn(opcodes: Array, arguments: Array) -> Tree:
        operations = [
            lambda s, m, top, x: (s.at[top].set(x), m, top + 1),
            lambda s, m, top, x: (s.at[top - 2].add(s[top - 1]), m, top - 1),
            lambda s, m, top, x: (
                s.at[top - 1].set(s[top - 2]).at[top - 2].set(s[top - 1]),
                m,
                top,
            ),
            lambda s, m, top, x: (s, m.at[x].set(s[top - 1]), top),
            lambda s, m, top, x: (s.at[top].set(m[x]), m, top + 1),
        ]

        def step(state: Tree, x: Tree) -> Tree:
            return lax.switch(x[0], operations, *state, x[1]), state[0][state[2] - 1]

        empty = jnp.zeros(size, jnp.int32)
        return lax.scan(step, (empty, empty, 64), (opcodes, arguments))

    return fn, (integers(33, 5, size), integers(34, size, size))


@exact
def batched_stack_machines(scale: int) -> Program:
    """`stack_machine` under `vmap`, which runs every branch and selects."""
    fn, _ = stack_machine(scale)
    size = 2_048 * scale
    return jax.vmap(fn), (integers(35, 5, 4, size), integers(36, size, 4, size))


def _count_keys(keys: Array) -> Tree:
    slots = 2 * len(keys)

    def insert(table: Tree, key: Array) -> Tree:
        def taken(slot: Array) -> Array:
            return (table["key"][slot] != key) & (table["key"][slot] >= 0)

        slot = lax.while_loop(taken, lambda slot: (slot + 1) % slots, key * 31 % slots)
        new = {"key": table["key"].at[slot].set(key), "count": table["count"].at[slot].add(1)}
        return new, table["count"][slot]

    empty = {"key": jnp.full(slots, -1), "count": jnp.zeros(slots, jnp.int32)}
    return lax.scan(insert, empty, keys)


@exact
def hash_table(scale: int) -> Program:
    """Counts keys by linear probing, and reports each one's count before it was inserted."""
    return _count_keys, (integers(37, 10**6, 4_096 * scale),)


@exact
def batched_hash_tables(scale: int) -> Program:
    """`hash_table` under `vmap`."""
    return jax.vmap(_count_keys), (integers(38, 10**6, 4, 1_024 * scale),)


def _insertion_sort(values: Array) -> Array:
    def insert(i: Array, values: Array) -> Array:
        def shift(carry: Tree) -> Tree:
            values, j = carry
            return values.at[j].set(values[j - 1]), j - 1

        item = values[i]
        values, j = lax.while_loop(
            lambda c: (c[1] > 0) & (c[0][c[1] - 1] > item), shift, (values, i)
        )
        return values.at[j].set(item)

    return lax.fori_loop(1, len(values), insert, values)


@exact
def insertion_sort(scale: int) -> Program:
    """Sorts time stamps that arrive slightly out of order."""
    count = 4_096 * scale
    return _insertion_sort, (np.arange(count, dtype=np.int32) + integers(39, 16, count),)


@exact
def batched_insertion_sorts(scale: int) -> Program:
    """`insertion_sort` under `vmap`, so that the inner loop's predicate is batched."""
    count = 1_024 * scale
    return jax.vmap(_insertion_sort), (
        np.arange(count, dtype=np.int32) + integers(40, 8, 4, count),
    )


@exact
def shuffle_rows(scale: int) -> Program:
    """A Fisher-Yates shuffle that swaps two rows by fancy indexing."""
    rows = 1_024 * scale

    def fn(table: Array, picks: Array) -> Array:
        def swap(i: Array, table: Array) -> Array:
            pair = jnp.array([i, picks[i] % (i + 1)])
            return table.at[pair].set(table[pair[::-1]])

        return lax.fori_loop(0, rows, swap, table)

    return fn, (normals(41, rows, 96), integers(42, 10**6, rows))


@rounded
def sum_tree(scale: int) -> Program:
    """Prioritised replay: sets a leaf, repairs the sums above it, and samples by descent."""
    leaves = 1 << (1_024 * scale - 1).bit_length()

    def fn(places: Array, priorities: Array, draws: Array) -> Tree:
        def step(tree: Array, x: Tree) -> Tree:
            def repair(carry: Tree) -> Tree:
                tree, node = carry
                return tree.at[node].set(tree[2 * node] + tree[2 * node + 1]), node // 2

            def descend(carry: Tree) -> Tree:
                node, left = carry
                right = left >= tree[2 * node]
                return 2 * node + right, left - right * tree[2 * node]

            leaf = leaves + x[0]
            tree, _ = lax.while_loop(
                lambda c: c[1] > 0, repair, (tree.at[leaf].set(x[1]), leaf // 2)
            )
            return tree, lax.while_loop(lambda c: c[0] < leaves, descend, (1, x[2] % tree[1]))[0]

        return lax.scan(step, jnp.zeros(2 * leaves, jnp.int32), (places, priorities, draws))

    steps = 1_024 * scale
    return fn, (integers(43, leaves, steps), 1 + integers(44, 9, steps), integers(45, 10**6, steps))


@rounded
def particle_list(scale: int) -> Program:
    """Spawns particles into a pytree of buffers, selecting between whole states."""
    capacity = 1_024 * scale

    def fn(births: Tree, spawn: Array) -> Tree:
        def step(carry: Tree, x: Tree) -> Tree:
            (particles, count), (born, wanted) = carry, x
            grown = jax.tree.map(lambda all, one: all.at[count].set(one), particles, born)
            particles = jax.tree.map(lambda a, b: jnp.where(wanted, a, b), grown, particles)
            return (particles, count + wanted), particles["mass"][count // 2]

        return lax.scan(step, (jax.tree.map(jnp.zeros_like, births), 0), (births, spawn))

    births = {
        "position": normals(46, capacity, 3),
        "velocity": normals(47, capacity, 3),
        "mass": uniforms(48, capacity),
    }
    return fn, (births, uniforms(49, capacity) < 0.7)


@rounded
def batched_ring_buffers(scale: int) -> Program:
    """Each environment keeps a ring of its valid observations: a `cond` under `vmap`."""
    capacity, steps = 512 * scale, 1_024 * scale

    def one(rows: Array, valid: Array) -> Tree:
        def step(carry: Tree, x: Tree) -> Tree:
            ring, head = carry
            evicted = ring[head].sum()
            carry = lax.cond(
                x[1], lambda: (ring.at[head].set(x[0]), (head + 1) % capacity), lambda: carry
            )
            return carry, evicted

        return lax.scan(step, (jnp.zeros((capacity, 16)), 0), (rows, valid))

    return jax.vmap(one), (normals(50, 8, steps, 16), uniforms(51, 8, steps) < 0.8)


@rounded
def tree_search(scale: int) -> Program:
    """Monte Carlo tree search: descends by visit counts, expands a node, and backs up its value."""
    nodes, actions, deepest = 512 * scale, 4, 6

    def fn(rewards: Array) -> Tree:
        def simulate(new: Array, tree: Tree) -> Tree:
            def choose(node: Array) -> Array:
                return jnp.argmin(tree["edge_visits"][node])

            def descend(carry: Tree) -> Tree:
                node, depth = carry
                return tree["children"][node, choose(node)], depth + 1

            def can_descend(carry: Tree) -> Array:
                return (tree["children"][carry[0], choose(carry[0])] >= 0) & (carry[1] < deepest)

            def back_up(carry: Tree) -> Tree:
                tree, node = carry
                parent, action = tree["parent"][node], tree["action"][node]
                return {
                    **tree,
                    "value": tree["value"].at[parent].add(rewards[new]),
                    "edge_visits": tree["edge_visits"].at[parent, action].add(1),
                }, parent

            leaf, _ = lax.while_loop(can_descend, descend, (0, 0))
            action = choose(leaf)
            grown = {
                **tree,
                "children": tree["children"].at[leaf, action].set(new),
                "parent": tree["parent"].at[new].set(leaf),
                "action": tree["action"].at[new].set(action),
            }
            return lax.while_loop(lambda c: c[1] > 0, back_up, (grown, new))[0]

        tree = {
            "children": jnp.full((nodes, actions), -1),
            "edge_visits": jnp.zeros((nodes, actions), jnp.int32),
            "parent": jnp.zeros(nodes, jnp.int32),
            "action": jnp.zeros(nodes, jnp.int32),
            "value": jnp.zeros(nodes),
        }
        return lax.fori_loop(1, nodes, simulate, tree)

    return fn, (normals(52, nodes),)


@rounded
def batched_tree_searches(scale: int) -> Program:
    """`tree_search` under `vmap`."""
    fn, _ = tree_search(scale)
    return jax.vmap(fn), (normals(53, 4, 512 * scale),)


def _push(heap: Array, count: Array, value: Array) -> Tree:
    def rise(carry: Tree) -> Tree:
        heap, node = carry
        parent = (node - 1) // 2
        return heap.at[node].set(heap[parent]).at[parent].set(heap[node]), parent

    def is_low(carry: Tree) -> Array:
        heap, node = carry
        return (node > 0) & (heap[node] < heap[(node - 1) // 2])

    return lax.while_loop(is_low, rise, (heap.at[count].set(value), count))[0], count + 1


@exact
def batched_heap_pushes(scale: int) -> Program:
    """Each member of a batch pushes on some steps: a `cond` around a loop, under `vmap`."""
    size = 1_023 * scale

    def fn(values: Array) -> Tree:
        def step(state: Tree, value: Array) -> Tree:
            return lax.cond(value % 4 > 0, lambda: _push(*state, value), lambda: state), None

        return lax.scan(step, (jnp.zeros_like(values), 0), values)[0]

    return jax.vmap(fn), (integers(90, 10**6, 4, size),)


@exact
def conditional_heap_pushes(scale: int) -> Program:
    """Pushes onto a heap, and then chooses between the old heap and the new."""
    size = 2_047 * scale

    def fn(values: Array, wanted: Array) -> Tree:
        def step(state: Tree, x: Tree) -> Tree:
            pushed = _push(*state, x[0])
            return jax.tree.map(lambda a, b: jnp.where(x[1], a, b), pushed, state), state[0][0]

        return lax.scan(step, (jnp.zeros(size, jnp.int32), 0), (values, wanted))

    return fn, (integers(103, 10**6, size), uniforms(104, size) < 0.8)


# Tables and lattices


@exact
def scored_proposals(scale: int) -> Program:
    """Anneals a chain: each proposal is a whole new array, scored only where it differs."""
    length = 2_048 * scale

    def energy(heights: Array, i: Array) -> Array:
        return (jnp.diff(lax.dynamic_slice_in_dim(heights, i - 2, 5)) ** 2).sum()

    def fn(heights: Array, places: Array, moves: Array) -> Tree:
        def step(heights: Array, x: Tree) -> Tree:
            proposal = heights.at[x[0]].add(x[1])
            accept = energy(proposal, x[0]) <= energy(heights, x[0])
            return lax.cond(accept, lambda: proposal, lambda: heights), accept

        return lax.scan(step, heights, (places, moves))

    places = 2 + integers(105, length - 4, length)
    return fn, (integers(106, 20, length), places, integers(107, 7, length) - 3)


@rounded
def q_learning(scale: int) -> Program:
    """Tabular Q-learning, which logs how much each step changed the table."""
    states, steps = 1_024 * scale, 4_096 * scale

    def fn(moves: Array, rewards: Array, actions: Array) -> Tree:
        def step(carry: Tree, action: Array) -> Tree:
            q, state = carry
            following = moves[state, action]
            target = rewards[following] + 0.9 * q[following].max()
            new = q.at[state, action].add(0.1 * (target - q[state, action]))
            return (new, following), jnp.abs(new[state] - q[state]).sum()

        return lax.scan(step, (jnp.zeros((states, 4)), 0), actions)

    return fn, (integers(54, states, states, 4), normals(55, states), integers(56, 4, steps))


@exact
def ising_flips(scale: int) -> Program:
    """Metropolis flips of single spins, accepted by choosing between whole lattices."""
    rows, columns, steps = 64 * scale, 64, 4_096 * scale

    def fn(spins: Array, ys: Array, xs: Array, thresholds: Array) -> Array:
        def step(spins: Array, x: Tree) -> Tree:
            i, j, threshold = x
            around = spins[i - 1, j] + spins[(i + 1) % rows, j]
            around += spins[i, j - 1] + spins[i, (j + 1) % columns]
            accept = 2 * spins[i, j] * around < threshold
            return jnp.where(accept, spins.at[i, j].multiply(-1), spins), None

        return lax.scan(step, spins, (ys, xs, thresholds))[0]

    spins = 2 * integers(57, 2, rows, columns) - 1
    return fn, (
        spins,
        integers(58, rows, steps),
        integers(59, columns, steps),
        integers(60, 6, steps),
    )


@rounded
def masked_writes(scale: int) -> Program:
    """A bandit's tables, changed with `where` on an index and with one-hot vectors."""
    arms = 2_048 * scale

    def fn(pulls: Array, rewards: Array) -> Tree:
        def step(carry: Tree, x: Tree) -> Tree:
            counts, latest, features = carry
            arm, reward = x
            chosen = jnp.arange(arms) == arm
            counts += jax.nn.one_hot(arm, arms, dtype=jnp.int32)
            latest = jnp.where(chosen, reward.sum(), latest)
            features = jnp.where(chosen[:, None], 0.5 * features + reward, features)
            return (counts, latest, features), counts[arm]

        empty = jnp.zeros(arms, jnp.int32), jnp.zeros(arms), jnp.zeros((arms, 4))
        return lax.scan(step, empty, (pulls, rewards))

    return fn, (integers(61, arms, arms), normals(62, arms, 4))


@exact
def streaming_histogram(scale: int) -> Program:
    """Adds the counts of one small batch after another."""
    bins = 4_096 * scale

    def fn(batches: Array) -> Array:
        def step(counts: Array, batch: Array) -> Tree:
            return counts + jnp.bincount(batch, length=bins), None

        return lax.scan(step, jnp.zeros(bins, jnp.int32), batches)[0]

    return fn, (integers(63, bins, 1_024 * scale, 16),)


@exact
def knapsack_table(scale: int) -> Program:
    """A dynamic programme by rows, which keeps the table for the traceback."""
    items, capacity = 512 * scale, 256

    def fn(sizes: Array, values: Array) -> Array:
        def fill(i: Array, table: Array) -> Array:
            room = jnp.arange(capacity) - sizes[i]
            taken = jnp.where(room >= 0, table[i, room] + values[i], 0)
            return table.at[i + 1].set(jnp.maximum(table[i], taken))

        return lax.fori_loop(0, items, fill, jnp.zeros((items + 1, capacity), jnp.int32))

    return fn, (1 + integers(64, 40, items), integers(65, 100, items))


@rounded
def gauss_seidel_rows(scale: int) -> Program:
    """Relaxes a grid a row at a time, and measures each row's change afterwards."""
    rows = 512 * scale

    def fn(grid: Array) -> Tree:
        def relax(grid: Array, i: Array) -> Tree:
            row = grid[i]
            mean = (grid[i - 1, 1:-1] + grid[i + 1, 1:-1] + row[:-2] + row[2:]) / 4
            new = grid.at[i, 1:-1].set(mean)
            return new, ((new[i] - grid[i]) ** 2).sum()

        return lax.scan(relax, grid, jnp.arange(1, rows - 1))

    return fn, (normals(66, rows, 256),)


@rounded
def banded_elimination(scale: int) -> Program:
    """Gaussian elimination of a banded matrix: a block is taken, changed and put back."""
    rows, band = 1_024 * scale, 12

    def fn(matrix: Array) -> Array:
        def eliminate(k: Array, matrix: Array) -> Array:
            block = lax.dynamic_slice_in_dim(matrix, k, band)
            factors = block[1:, 0] / (band + jnp.abs(block[0, 0]))
            block = block.at[1:, 1:].add(-factors[:, None] * block[0, 1:]).at[1:, 0].set(factors)
            return lax.dynamic_update_slice_in_dim(matrix, block, k, 0)

        return lax.fori_loop(0, rows - band, eliminate, matrix)

    return fn, (normals(67, rows, 2 * band),)


@exact
def nested_tables(scale: int) -> Program:
    """A helper that changes one table is applied to one of several: `x.at[k].set(f(x[k]))`."""
    size = 2_048 * scale

    def record(table: Array, slot: Array) -> Array:
        table = table.at[slot].add(1)
        return lax.cond(table[slot] > 1, lambda: table.at[0].add(table[slot]), lambda: table)

    def fn(kinds: Array, slots: Array) -> Array:
        def step(tables: Array, x: Tree) -> Tree:
            return tables.at[x[0]].set(record(tables[x[0]], x[1])), None

        return lax.scan(step, jnp.zeros((3, size), jnp.int32), (kinds, slots))[0]

    return fn, (integers(68, 3, size), integers(69, size, size))


@rounded
def flat_grid_deposit(scale: int) -> Program:
    """Deposits charge through a flattened view of a grid, and samples the grid itself."""
    rows, steps = 64 * scale, 2_048 * scale

    def fn(cells: Array, charges: Array) -> Tree:
        def step(grid: Array, x: Tree) -> Tree:
            corners = x[0] + jnp.array([0, 1, 64, 65])
            new = grid.ravel().at[corners].add(x[1]).reshape(grid.shape)
            return new, new[x[0] // 64, x[0] % 64] - grid[x[0] // 64, 0]

        return lax.scan(step, jnp.zeros((rows, 64)), (cells, charges))

    return fn, (integers(70, 64 * rows - 66, steps), normals(71, steps, 4))


# Decoding


@rounded
def beam_search(scale: int) -> Program:
    """Keeps the best four continuations, and stores tokens and back pointers by column."""
    steps, beams, words = 512 * scale, 4, 16

    def fn(transitions: Array, evidence: Array) -> Tree:
        def step(t: Array, carry: Tree) -> Tree:
            scores, tokens, parents = carry
            offers = scores[:, None] + transitions[tokens[:, t - 1]] + evidence[t]
            scores, best = lax.top_k(offers.ravel(), beams)
            return scores, tokens.at[:, t].set(best % words), parents.at[:, t].set(best // words)

        empty = jnp.zeros((beams, steps), jnp.int32)
        return lax.fori_loop(1, steps, step, (jnp.zeros(beams, jnp.int32), empty, empty))

    return fn, (integers(72, 100, words, words), integers(73, 100, steps, words))


def _attend(h: Array, w: Array, cache: Tree, at: Array) -> Tree:
    q, k, v = layer_norm(h) @ w[:3]
    keys, values = cache[0].at[at].set(k), cache[1].at[at].set(v)
    near_k, near_v = (lax.dynamic_slice_in_dim(x, at - 7, 8) for x in (keys, values))
    return h + jax.nn.softmax(near_k @ q / 4) @ near_v @ w[3], (keys, values)


def _decoder_arguments(*batch: int, steps: int) -> Tree:
    cache = tuple(normals(74 + n, 3, *batch, 16 + steps, 16) for n in range(2))
    return weights(np.random.default_rng(76), 3, 4, 16, 16), cache, normals(77, steps, *batch, 16)


@rounded
def ragged_cache_decode(scale: int) -> Program:
    """Decodes a batch whose sequences are at different places, scanning over the layers' caches."""
    steps = 128 * scale

    def fn(params: Array, cache: Tree, tokens: Array) -> Tree:
        def decode(carry: Tree, token: Array) -> Tree:
            def layer(h: Array, x: Tree) -> Tree:
                return jax.vmap(_attend, (0, None, 0, 0))(h, *x, at)

            cache, at = carry
            h, cache = lax.scan(layer, token, (params, cache))
            return (cache, at + 1), h

        return lax.scan(decode, (cache, 8 + jnp.arange(4)), tokens)

    return fn, _decoder_arguments(4, steps=steps)


@rounded
def stacked_cache_decode(scale: int) -> Program:
    """Decodes with a Python loop over the layers, which stacks their new caches."""
    steps = 256 * scale

    def fn(params: Array, cache: Tree, tokens: Array) -> Tree:
        def decode(cache: Tree, x: Tree) -> Tree:
            (at, h), layers = x, []
            for n, w in enumerate(params):
                h, new = _attend(h, w, (cache[0][n], cache[1][n]), at)
                layers.append(new)
            return jax.tree.map(lambda *parts: jnp.stack(parts), *layers), h

        return lax.scan(decode, cache, (8 + jnp.arange(steps), tokens))

    return fn, _decoder_arguments(steps=steps)


@rounded
def batched_cache_decode(scale: int) -> Program:
    """`kv_cache_decode` under `vmap`, which transposes the caches around the inner scan."""
    fn, (params, cache, tokens) = kv_cache_decode(scale)
    caches = tuple(np.stack([x, -x]) for x in cache)
    return jax.vmap(fn, (None, 0, 0)), (params, caches, np.stack([tokens, -tokens]))


# Gradients


def _recurrence(w: Array, h: Array) -> Array:
    def step(t: Array, h: Array) -> Array:
        return h.at[t].set(jnp.tanh(w * h[t - 1] + 0.1))

    return (lax.fori_loop(1, len(h), step, h) ** 2).mean()


@rounded
def recurrence_gradient(scale: int) -> Program:
    """The gradient of a loop that writes each row from the one before."""
    return jax.grad(_recurrence, (0, 1)), (normals(78, 16), normals(79, 1_024 * scale, 16))


@rounded
def batched_recurrence_gradient(scale: int) -> Program:
    """`recurrence_gradient` under `vmap`."""
    fn = jax.vmap(jax.grad(_recurrence, (0, 1)))
    return fn, (normals(80, 4, 16), normals(81, 4, 512 * scale, 16))


def _tree_loss(w: Array, states: Array, children: Array) -> Array:
    def step(states: Array, x: Tree) -> Tree:
        node, below = x
        return states.at[node].set(jnp.tanh(states[below].ravel() @ w)), None

    nodes = jnp.arange(len(states))
    return (lax.scan(step, states, (nodes, children))[0] ** 2).mean()


@rounded
def gather_gradient(scale: int) -> Program:
    """The gradient of a recursive network, in which each node gathers two others."""
    nodes = 1_024 * scale
    arguments = normals(82, 16, 8, std=0.2), normals(83, nodes, 8), integers(84, nodes, nodes, 2)
    return jax.grad(_tree_loss, (0, 1)), arguments


@rounded
def batched_gather_gradient(scale: int) -> Program:
    """`gather_gradient` for several trees, with shared weights."""
    nodes = 256 * scale

    def loss(w: Array, states: Array, children: Array) -> Array:
        return jax.vmap(_tree_loss, (None, 0, 0))(w, states, children).sum()

    children = integers(85, nodes, 4, nodes, 2)
    return jax.grad(loss, (0, 1)), (normals(86, 16, 8, std=0.2), normals(87, 4, nodes, 8), children)


@rounded
def memory_gradient(scale: int) -> Program:
    """The gradient of a network that reads and overwrites a few distinct slots of a memory."""
    slots = 512 * scale

    def loss(w: Array, memory: Array, places: Array) -> Array:
        def step(memory: Array, place: Array) -> Tree:
            touched = (place + jnp.array([0, 3, 7])) % slots
            read = memory[touched]
            return memory.at[touched].set(jnp.tanh(read @ w + read.mean(0))), read.sum()

        memory, reads = lax.scan(step, memory, places)
        return (memory**2).mean() + reads.mean()

    arguments = normals(88, 8, 8, std=0.2), normals(89, slots, 8), integers(90, slots, slots)
    return jax.grad(loss, (0, 1)), arguments


@rounded
def embedding_gradient(scale: int) -> Program:
    """The gradient of a table from which a recurrent network looks up one row a step."""
    words = 1_024 * scale

    def loss(table: Array, w: Array, text: Array) -> Array:
        def step(h: Array, word: Array) -> Tree:
            h = jnp.tanh(h @ w + table[word] + 0.1 * table[0])
            return h, h[0]

        return (lax.scan(step, jnp.zeros(8), text)[1] ** 2).mean()

    arguments = normals(91, words, 8), normals(92, 8, 8, std=0.2), integers(93, words, words)
    return jax.grad(loss, (0, 1)), arguments


@rounded
def delay_line_gradient(scale: int) -> Program:
    """The gradient of a filter that feeds back a window of its own output, on some steps."""
    length = 1_024 * scale

    def loss(taps: Array, signal: Array, gates: Array) -> Array:
        def step(signal: Array, x: Tree) -> Tree:
            t, gate = x

            def feed_back(signal: Array) -> Array:
                echo = jnp.tanh(lax.dynamic_slice_in_dim(signal, t, 8) * taps)
                return lax.dynamic_update_slice_in_dim(signal, echo, t + 4, 0)

            return lax.cond(gate, feed_back, lambda signal: signal, signal), None

        return (lax.scan(step, signal, (jnp.arange(length - 12), gates))[0] ** 2).sum()

    arguments = normals(94, 8), normals(95, length), uniforms(96, length - 12) < 0.7
    return jax.grad(loss, (0, 1)), arguments


@rounded
def table_gradient(scale: int) -> Program:
    """The gradient of soft dynamic time warping, which fills a table cell by cell."""
    rows, columns = 128 * scale, 16

    def loss(x: Array, y: Array) -> Array:
        def fill_row(i: Array, table: Array) -> Array:
            def fill(j: Array, table: Array) -> Array:
                before = jnp.stack([table[i - 1, j], table[i, j - 1], table[i - 1, j - 1]])
                cost = 0.01 * (x[i] - y[j]) ** 2 + 1 - jax.nn.logsumexp(-before)
                return table.at[i, j].set(cost)

            return lax.fori_loop(1, columns, fill, table)

        return lax.fori_loop(1, rows, fill_row, jnp.zeros((rows, columns)))[:, -1].mean()

    return jax.grad(loss, (0, 1)), (normals(97, rows), normals(98, columns))


@rounded
def sparse_descent(scale: int) -> Program:
    """Matrix factorisation by SGD, which subtracts each step's mostly zero gradient."""
    users = 1_024 * scale

    def fn(params: Tree, pairs: Array, ratings: Array) -> Tree:
        def loss(params: Tree, pair: Array, rating: Array) -> Array:
            guess = (params[0][pair[:, 0]] * params[1][pair[:, 1]]).sum(-1)
            return ((guess - rating) ** 2).mean()

        def step(params: Tree, x: Tree) -> Tree:
            value, grads = jax.value_and_grad(loss)(params, *x)
            return jax.tree.map(lambda p, g: p - 0.05 * g, params, grads), value

        return lax.scan(step, params, (pairs, ratings))

    params = normals(99, users, 8, std=0.3), normals(100, users, 8, std=0.3)
    return fn, (params, integers(101, users, users // 2, 4, 2), normals(102, users // 2, 4))
