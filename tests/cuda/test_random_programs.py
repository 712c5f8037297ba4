"""Random programs match the interpreter, whichever way their work is shared out."""

from random import Random

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from on_device import AssemblingBackend, check, integers

from fuzz.trial import check_program, exact_program
from insitu.cuda import blocks, fusions, kernels, placement, recorder, reductions, sorting
from insitu.cuda.libraries import dots

# Small programs reach the paths of large ones if the thresholds are low.
THRESHOLDS = [
    (blocks, "NODE_WORK", [-1, 3000, blocks.NODE_WORK]),
    (recorder, "MIN_DRIVER_COPY_BYTES", [1, recorder.MIN_DRIVER_COPY_BYTES]),
    (recorder, "MAX_UNROLLED_STEPS", [0, recorder.MAX_UNROLLED_STEPS]),
    (reductions, "MIN_TERMS_PER_THREAD", [1, reductions.MIN_TERMS_PER_THREAD]),
    (reductions, "MIN_PARTS", [2]),
    (fusions, "MANY_ELEMENTS", [1, fusions.MANY_ELEMENTS]),
    (fusions, "MIN_TILED_ELEMENTS", [1]),
    (fusions, "MIN_TILED_SIDE", [2]),
    (sorting, "MAX_ONE_PASS", [3, sorting.MAX_ONE_PASS]),
    (sorting, "FIRST_RUN", [3]),
    (dots, "MIN_MULTIPLY_ADDS", [0, dots.MIN_MULTIPLY_ADDS]),
    (dots, "MIN_MULTIPLY_ADDS_EACH", [0]),
    (placement, "MIN_SWITCHED_BYTES", [1, placement.MIN_SWITCHED_BYTES]),
    (kernels, "MAX_PARAMETERS", [3, kernels.MAX_PARAMETERS]),
]


@pytest.fixture
def seed(request, monkeypatch):
    rng = Random(request.param)
    for module, name, values in THRESHOLDS:
        monkeypatch.setattr(module, name, rng.choice(values))
    return request.param


@pytest.mark.parametrize("seed", range(16), indirect=True)
def test_random_program(device, seed):
    check_program(*exact_program(seed), seed, lambda _: AssemblingBackend(device))


def on_rows(rng):
    """Reductions and the work on their rows, among steps that must end such a chain."""
    dims = rng.choice([(96, 32), (128, 128), (2, 48, 20), (256, 6), (4, 700)])
    steps = [
        lambda x, y: x - x.max(-1, keepdims=True),
        lambda x, y: x * y.sum(-1, keepdims=True) + y,
        lambda x, y: (x ^ y).sum(-1, keepdims=True) + x.min(-1, keepdims=True) * x,
        lambda x, y: x + y.reshape(-1, 2).max(-1).repeat(2).reshape(dims),
        lambda x, y: x + y.sum(-1, keepdims=True)[::-1],
        lambda x, y: x - y.sum(0) + jnp.roll(y, 1, -2),
    ]
    chosen = [(rng.choice(steps), rng.randrange(n + 1)) for n in range(rng.randint(2, 5))]

    def fn(*arrays):
        for step, other in chosen:
            arrays += (step(arrays[-1], arrays[other]),)
        return arrays[-1], arrays[other]

    return fn, [integers(99, *dims)]


def on_slices(rng):
    """A loop of products that read and write slices, whose starts may need clamping."""
    height, width, trips = rng.choice([9, 12]), rng.choice([10, 12]), rng.randint(9, 12)
    starts = [
        lambda n: n,
        lambda n: 3 * n - 5,
        lambda n: 20 - 2 * n,
        lambda n: n * n % 7,
        lambda _: 4,
    ]
    first, second, third = (rng.choice(starts) for _ in range(3))
    reads_own_output = rng.random() < 0.3

    def fn(xs, ws):
        def step(n, ys):
            x = lax.dynamic_slice_in_dim(ys % 3 if reads_own_output else xs, first(n), height)
            y = x @ lax.dynamic_index_in_dim(ws, second(n), keepdims=False)
            return lax.dynamic_update_slice_in_dim(ys, y, third(n), 0)

        return lax.fori_loop(0, trips, step, xs)

    return fn, [integers(3, *dims, dtype=np.float32) for dims in [(30, width), (8, width, width)]]


@pytest.mark.parametrize("make", [on_rows, on_slices])
@pytest.mark.parametrize("seed", range(6), indirect=True)
def test_what_random_programs_seldom_reach(device, monkeypatch, seed, make):
    monkeypatch.setattr(blocks, "NODE_WORK", -1)
    monkeypatch.setattr(dots, "MIN_MULTIPLY_ADDS", 0)
    fn, arguments = make(Random(seed))
    check(device, fn, *arguments, tolerance=0)
