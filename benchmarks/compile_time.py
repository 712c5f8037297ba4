"""Compile time as a program grows: python -m benchmarks.compile_time"""

import os

import jax
import jax.numpy as jnp

import insitu
from insitu.cli.timing import timed


def small_arrays(steps):
    def step(x, t):
        for n in range(steps):
            x = jnp.roll(x, 1) * (1 + n / 1000) + jnp.maximum(x, t)
        return x, x[0]

    return lambda x, ts: jax.lax.scan(step, x, ts), (jnp.ones(6), jnp.ones(100))


def kernels(steps):
    def fn(x):
        for n in range(steps):
            x = (x - x.mean(n % 2, keepdims=True)) * (1 + n / 1000)
        return x

    return fn, (jnp.ones((64, 64)),)


def updates(steps):
    def step(x, i):
        for n in range(steps):
            x = x.at[i + n].add(x[i + 2 * n])
        return x, None

    return lambda x, places: jax.lax.scan(step, x, places), (jnp.ones(9999), jnp.arange(100))


def compile_times(program, steps):
    fn, arguments = program(steps)
    lowered = jax.jit(fn).lower(*arguments)
    text = lowered.as_text("hlo")
    return text.count(" = "), timed(insitu.compile, text)[0], timed(lowered.compile)[0]


if __name__ == "__main__":
    os.environ["INSITU_CACHE"] = "off"
    compile_times(kernels, 1)
    print("| Program | Instructions | insitu s | Growth | XLA s |\n|---|--:|--:|--:|--:|")
    for program in (small_arrays, kernels, updates):
        small, large = (compile_times(program, steps) for steps in (30, 300))
        sizes, ours, theirs = zip(small, large, strict=True)
        print(
            f"| {program.__name__.replace('_', ' ')} | {sizes[0]:,} → {sizes[1]:,}"
            f" | {ours[0]:.2f} → {ours[1]:.2f} | {ours[1] / ours[0]:.1f}"
            f" | {theirs[0]:.2f} → {theirs[1]:.2f} |",
            flush=True,
        )
