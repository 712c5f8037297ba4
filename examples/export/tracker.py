"""An extended Kalman filter that tracks a target from a radar's range and bearing.

insitu export examples/export/tracker.py:track --output build
cc -O2 examples/export/main.c -Ibuild build/track.o -lm -o build/tracker
build/tracker
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

ACCELERATION = 0.5  # the standard deviation of what the model leaves out, in m/s²
SENSOR_NOISE = np.diag([2.0, 0.005]) ** 2  # in metres and in radians


class Belief(NamedTuple):
    mean: jax.Array  # x, y, and their rates
    covariance: jax.Array


def sense(state):
    x, y = state[:2]
    return jnp.stack([jnp.hypot(x, y), jnp.arctan2(y, x)])


def update(belief, reading, seconds):
    motion = jnp.eye(4) + seconds * jnp.eye(4, k=2)
    push = ACCELERATION * jnp.concatenate([seconds**2 / 2 * jnp.eye(2), seconds * jnp.eye(2)])
    mean = motion @ belief.mean
    covariance = motion @ belief.covariance @ motion.T + push @ push.T

    slope = jax.jacfwd(sense)(mean)
    surprise = reading - sense(mean)
    surprise = surprise.at[1].set((surprise[1] + jnp.pi) % (2 * jnp.pi) - jnp.pi)
    spread = slope @ covariance @ slope.T + SENSOR_NOISE
    gain = jnp.linalg.solve(spread, slope @ covariance).T
    kept = jnp.eye(4) - gain @ slope
    return Belief(mean + gain @ surprise, kept @ covariance @ kept.T + gain @ SENSOR_NOISE @ gain.T)


def track():
    """The function to export, and arguments of the right shapes."""
    belief = Belief(jnp.zeros(4), jnp.eye(4))
    return jax.jit(update, donate_argnames="belief"), (belief, jnp.zeros(2), 0.1)
