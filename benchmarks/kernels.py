"""Memory bandwidth, and the use of threads: python -m benchmarks.kernels

Bandwidth counts the bytes that an operation must read and write. Its peer is the fastest copy,
which is NumPy's on as many threads. Both write to memory that is mapped already.
"""

import os
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import jax
import jax.numpy as jnp
import numpy as np

import insitu
from insitu.cli.timing import best_times

SIDE = 6144  # 151 MB an array, far more than the caches hold
# Each function, and how many arrays' worth it moves.
STREAMS = {
    "`2 * x + 1`": (lambda x: 2 * x + 1, 2),
    "`tanh(x)`": (jnp.tanh, 2),
    "`x.sum()`": (jnp.sum, 1),
    "`x.sum(0)`": (lambda x: x.sum(0), 1),
    "`x.max(1)`": (lambda x: x.max(1), 1),
    "`x.T`": (jnp.transpose, 2),
}
THREADED = {"`tanh(x)`, 1024²": jnp.tanh, "`x @ x`, 1024³": lambda x: x @ x}


def bandwidths():
    x = np.random.default_rng(0).random((SIDE, SIDE), np.float32)
    threads, target = len(os.sched_getaffinity(0)), np.empty_like(x)
    print("| Operation | GB/s | Copy GB/s | Ratio |\n|---|--:|--:|--:|")
    with ThreadPoolExecutor(threads) as pool:

        def copy():
            list(pool.map(np.copyto, np.array_split(target, threads), np.array_split(x, threads)))

        for name, (fn, arrays) in STREAMS.items():
            ours, theirs = best_times(into_donated_result(fn, x), copy)
            rate, peak = arrays * x.nbytes / ours / 1e9, 2 * x.nbytes / theirs / 1e9
            print(f"| {name} | {rate:.1f} | {peak:.1f} | {rate / peak:.2f} |")


def into_donated_result(fn, x):
    result = np.array(fn(x))
    donating = jax.jit(lambda _, x: fn(x), donate_argnums=0, keep_unused=True)
    executable = insitu.compile(donating.lower(result, x).as_text("hlo"))
    return lambda: executable(result, x)


def threaded_times(threads):
    os.environ["INSITU_THREADS"] = str(threads)
    x = np.random.default_rng(0).random((1024, 1024), np.float32)
    return best_times(*(into_donated_result(fn, x) for fn in THREADED.values()))


def threads():
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        times = list(pool.map(threaded_times, (1, 2)))
    print("\n| Operation | One thread, ms | Two threads, ms | Ratio |\n|---|--:|--:|--:|")
    for name, one, two in zip(THREADED, *times, strict=True):
        print(f"| {name} | {1e3 * one:.2f} | {1e3 * two:.2f} | {one / two:.2f} |")


if __name__ == "__main__":
    bandwidths()
    threads()
