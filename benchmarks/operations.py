"""Operations that insitu spells out in others, and narrow and complex types, beside XLA.

python -m benchmarks.operations [NAME...]
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import insitu
from benchmarks.rivals import finished
from insitu.cli.timing import best_times


def pooling_gradient(size, stride, padding):
    def pooled(x):
        return (lax.reduce_window(x, -np.inf, lax.max, size, stride, padding) ** 2).sum()

    return jax.grad(pooled)


def layer_norm(x):
    centred = x - x.mean(-1, keepdims=True)
    return centred * lax.rsqrt((centred * centred).mean(-1, keepdims=True) + 1e-3) * x + x


def mandelbrot(c):
    return lax.fori_loop(0, 30, lambda _, z: jnp.where(abs(z) < 2, z * z + c, z), c)


def quantum_circuit(state):
    gate = jnp.array([[0.6, 0.8j], [0.8j, 0.6]], state.dtype) * state.ravel()[0]
    for qubit in range(state.ndim):
        state = jnp.moveaxis(jnp.tensordot(gate, state, (1, qubit)), 0, qubit)
    return state


def split_step(wave):
    def step(_, wave):
        kicked = wave * jnp.exp(1e-3j * abs(wave) ** 2)
        return jnp.fft.ifft(jnp.fft.fft(kicked) * jnp.exp(1e-6j * jnp.arange(wave.size) ** 2))

    return lax.fori_loop(0, 100, step, wave)


def linear_recurrence(z):
    def compose(first, second):
        return first[0] * second[0], first[1] * second[0] + second[1]

    return lax.associative_scan(compose, (z / 4, z))[1]


def philox(x):
    return jax.random.uniform(jax.random.key(x[0].astype(int), impl="rbg"), (2**20,))


# name: function, dimensions, type
CASES = {
    "cumsum": (jnp.cumsum, (2**20,), "float32"),
    "cumsum_rows": (lambda x: jnp.cumsum(x, 1), (8192, 64), "float32"),
    "cumsum_columns": (lambda x: jnp.cumsum(x, 0), (1024, 1024), "float32"),
    "cummax": (lax.cummax, (2**20,), "float32"),
    "cumlogsumexp": (lax.cumlogsumexp, (2**18,), "float32"),
    "pool_2x2_gradient": (
        pooling_gradient((1, 2, 2, 1), (1, 2, 2, 1), "VALID"),
        (32, 32, 32, 32),
        "float32",
    ),
    "pool_3x3_gradient": (
        pooling_gradient((1, 3, 3, 1), (1, 2, 2, 1), "SAME"),
        (32, 32, 32, 32),
        "float32",
    ),
    "pool_planes_gradient": (
        pooling_gradient((1, 1, 2, 2), (1, 1, 2, 2), "VALID"),
        (32, 32, 32, 32),
        "float32",
    ),
    "box_filter": (
        lambda x: lax.reduce_window(x, 0.0, lax.add, (9, 9), (1, 1), "SAME"),
        (512, 512),
        "float32",
    ),
    "roll_by_an_argument": (lambda x: jnp.roll(x, x[0].astype(int) + 3), (2**20,), "float32"),
    "bf16_layer_norm": (layer_norm, (1024, 1024), "bfloat16"),
    "f16_layer_norm": (layer_norm, (1024, 1024), "float16"),
    "bf16_gelu": (jax.nn.gelu, (2**20,), "bfloat16"),
    "bf16_product": (lambda x: x @ x, (512, 512), "bfloat16"),
    "complex_polynomial": (lambda z: (z * z + 1) * z, (2**18,), "complex64"),
    "complex_exp": (jnp.exp, (2**18,), "complex128"),
    "complex_quotient": (lambda z: z / (z + 1), (2**18,), "complex64"),
    "complex_product": (lambda z: z @ z, (256, 256), "complex64"),
    "complex_matvec": (lambda z: z @ z[0], (1024, 1024), "complex64"),
    "quantum_circuit": (quantum_circuit, (2,) * 16, "complex64"),
    "split_step": (split_step, (1024,), "complex128"),
    "linear_recurrence": (linear_recurrence, (1024, 256), "complex64"),
    "mandelbrot": (mandelbrot, (256, 256), "complex64"),
    "philox": (philox, (1,), "float32"),
    "digamma": (lambda x: lax.digamma(abs(x) + 2), (2**18,), "float32"),
}


def compare(name):
    fn, dims, dtype = CASES[name]
    real, imaginary = np.random.default_rng(0).standard_normal((2, *dims))
    x = jnp.asarray(real + 1j * imaginary if "complex" in dtype else real, dtype)
    runs = [finished(jit(lambda x: fn(x)), [x]) for jit in (jax.jit, insitu.jit)]
    want, got = (np.asarray(run(), complex) for run in runs)
    assert np.abs(got - want).mean() < 0.01 * np.abs(want).mean()
    theirs, ours = best_times(*runs)
    print(f"{name:22} {ours * 1e3:8.3f} ms  XLA {theirs * 1e3:8.3f} ms  {theirs / ours:5.1f}x")


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    for name in sys.argv[1:] or CASES:
        compare(name)
