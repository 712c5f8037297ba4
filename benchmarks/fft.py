"""The time of Fourier transforms inside a loop, and of compiling them, beside XLA's.

python -m benchmarks.fft [KIND:SHAPE...]      as in rfft2:128x128 or fft:1024:f64
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np

import insitu
from insitu.cli.timing import best_times, timed

CASES = [
    *(f"fft:{2**n}" for n in (6, 8, 10, 12, 14, 16, 18, 20)),
    *("fft:1024:f64", "fft:65536:f64", "fft:1000", "fft:1009", "fft:100003", "fft:256x256"),
    *("rfft:1024", "rfft:1048576", "rfft:512x400", "rfft2:128x128", "fft2:1024x1024"),
    "rfftn:64x64x64",
]


def program(kind, dims, dtype):
    """There and back, many times. Gives the function, its argument, and how many transforms."""
    forward, backward = getattr(jnp.fft, kind), getattr(jnp.fft, f"i{kind}")
    trips = max(2**18 // int(np.prod(dims)), 2)
    x = np.random.default_rng(0).standard_normal(dims).astype(dtype)
    x = x if kind.startswith("r") else x + 1j * x[::-1]
    return lambda x: jax.lax.fori_loop(0, trips, lambda _, v: backward(forward(v)), x), x, 2 * trips


def compare(case):
    kind, shape, *double = case.split(":")
    dims = tuple(map(int, shape.split("x")))
    fn, x, count = program(kind, dims, np.float64 if double else np.float32)
    lowered = jax.jit(fn).lower(x)
    their_compile, theirs = timed(lowered.compile)
    our_compile, ours = timed(insitu.compile, lowered.as_text("hlo"))
    np.testing.assert_allclose(ours(x)[0], x, atol=0.02)
    times = best_times(lambda: theirs(x).block_until_ready(), lambda: ours(x))
    their_time, our_time = np.array(times) / count * 1e6
    print(
        f"{case:16} {our_time:9.2f} us  XLA {their_time:9.2f} us  {their_time / our_time:5.1f}x"
        f"   compile {our_compile * 1e3:4.0f} ms  XLA {their_compile * 1e3:4.0f} ms",
        flush=True,
    )


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    for case in sys.argv[1:] or CASES:
        compare(case)
