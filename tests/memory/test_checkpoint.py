"""Under `jax.checkpoint`, a layer's work is done again when its gradient is due, and not before."""

import jax
import jax.numpy as jnp
import pytest
from support import hlo_of, plan_of

ROWS, WIDTH, LAYERS = 1024, 64, 12


def normalised(x):
    return (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)


@pytest.mark.parametrize("before", [lambda x: x, normalised])
def test_scratch_holds_each_layers_input_and_the_inside_of_one(before):
    @jax.checkpoint
    def layer(x, up, down):
        return x + jax.nn.gelu(before(x) @ up) @ down

    def loss(weights, x):
        for pair in weights:
            x = layer(x, *pair)
        return (x**2).mean()

    up, down, x = map(jnp.zeros, [(WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH), (ROWS, WIDTH)])
    program = plan_of(hlo_of(jax.grad(loss), [(up, down)] * LAYERS, x))
    assert program.arena.size <= (LAYERS + 4 * 4) * x.nbytes
