"""Sorting and linear algebra beside XLA: python -m benchmarks.routines [CASE ...]"""

import argparse
from functools import partial

import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np
from jax import lax

import insitu
from benchmarks.rivals import finished
from insitu.cli.timing import best_times

STEPS = 100


def normal(*dims, dtype="float32"):
    return jnp.array(np.random.default_rng(dims).standard_normal(dims), dtype)


def definite(*dims):
    x = normal(*dims, dims[-1], dtype="float64")
    return x @ x.mT / dims[-1] + jnp.eye(dims[-1])


def in_a_loop(fn):
    """Each step's result changes the next step's operand."""
    return lambda a: lax.fori_loop(0, STEPS, lambda _, x: a + 1e-3 * fn(x), a)


def solve_positive(a):
    return jsl.cho_solve(jsl.cho_factor(a, lower=True), a[..., :1])


def solve(a):
    return jnp.linalg.solve(a, a[..., :1])


def solve_tridiagonal(b):
    return lax.linalg.tridiagonal_solve(b[..., 0], 9 + b[..., 0], b[..., 0], b)


def orthogonalise(a):
    return jnp.linalg.qr(a)[0]


CASES = {
    "sort-1M": (jnp.sort, partial(normal, 10**6)),
    "argsort-f64-100k": (jnp.argsort, partial(normal, 10**5, dtype="float64")),
    "sort-rows-1000": (jnp.sort, partial(normal, 100, 1000)),
    "sort-rows-200": (jnp.sort, partial(normal, 500, 200)),
    "argsort-rows-32": (jnp.argsort, partial(normal, 3000, 32)),
    "sort-rows-5": (jnp.sort, partial(normal, 20_000, 5)),
    "sort-loop-6": (in_a_loop(jnp.sort), partial(normal, 6)),
    "top-10-of-50k": (partial(lax.top_k, k=10), partial(normal, 16, 50_000)),
    "top-2-of-16": (partial(lax.top_k, k=2), partial(normal, 10_000, 16)),
    "first-5-of-argsort": (lambda x: jnp.argsort(x)[:, :5], partial(normal, 100, 2000)),
    **{
        f"cholesky-loop-{n}": (in_a_loop(solve_positive), partial(definite, n)) for n in (4, 12, 64)
    },
    **{f"solve-loop-{n}": (in_a_loop(solve), partial(definite, n)) for n in (3, 8, 12, 64)},
    "inverse-loop-6": (in_a_loop(jnp.linalg.inv), partial(definite, 6)),
    "inverse-loop-32": (in_a_loop(jnp.linalg.inv), partial(definite, 32)),
    "qr-loop-4": (in_a_loop(orthogonalise), partial(definite, 4)),
    "cholesky-batch-4": (solve_positive, partial(definite, 2000, 4)),
    "solve-batch-4": (solve, partial(definite, 2000, 4)),
    "eigh-batch-3": (jnp.linalg.eigh, partial(definite, 1000, 3)),
    "tridiagonal-loop-200": (in_a_loop(solve_tridiagonal), partial(normal, 200, 1)),
    "tridiagonal-batch-128": (solve_tridiagonal, partial(normal, 256, 128, 1)),
    "cholesky-500": (solve_positive, partial(definite, 500)),
    "inverse-200": (jnp.linalg.inv, partial(definite, 200)),
    "svd-100": (jnp.linalg.svd, partial(definite, 100)),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), metavar="CASE")
    jax.config.update("jax_enable_x64", True)
    print(f"{'microseconds':<24}{'insitu':>10}{'XLA':>10}{'ratio':>8}")
    for name in parser.parse_args().cases:
        fn, x = CASES[name][0], CASES[name][1]()
        ours, theirs = best_times(*(finished(jit(fn), [x]) for jit in (insitu.jit, jax.jit)))
        print(f"{name:<24}{ours * 1e6:10.0f}{theirs * 1e6:10.0f}{theirs / ours:8.2f}", flush=True)


if __name__ == "__main__":
    main()
