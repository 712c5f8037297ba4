"""More programs with a small state and many steps."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.programs.core import key_data, mlp, mlp_params, normal, weights, workload


@workload("loops", rtol=1e-7, atol=1e-9, x64=True)
def garch_likelihood(scale):
    """The gradient of a GARCH(1, 1) log-likelihood."""
    returns = 0.01 * np.random.default_rng(30).standard_normal(20_000 * scale)

    def loss(theta, returns):
        def step(variance, r):
            term = jnp.log(variance) + r**2 / variance
            return theta[0] + theta[1] * r**2 + theta[2] * variance, term

        return 0.5 * lax.scan(step, returns.var(), returns)[1].sum()

    return jax.value_and_grad(loss), (np.array([1e-6, 0.08, 0.9]), returns)


@workload("loops", atol=1e-4)
def biquad_cascade(scale):
    """Three second-order filter sections in series, with a soft clip on the way out."""
    sections = np.tile(np.float32([0.2, 0.4, 0.2, -0.6, 0.25]), (3, 1))

    def fn(sections, signal):
        def step(delays, x):
            following = []
            for (b0, b1, b2, a1, a2), (z1, z2) in zip(sections, delays, strict=True):
                y = b0 * x + z1
                following.append(jnp.stack([b1 * x - a1 * y + z2, b2 * x - a2 * y]))
                x = y
            return jnp.stack(following), jnp.tanh(x)

        return lax.scan(step, jnp.zeros((3, 2)), signal)

    return fn, (sections, normal(np.random.default_rng(31), 40_000 * scale))


@workload("loops", rtol=1e-6, atol=1e-8, x64=True)
def heston_path(scale):
    """One path of a stochastic-volatility model, with a key for each step."""
    steps, dt = 10_000 * scale, 1e-4

    def fn(seed, p):
        def step(carry, key):
            price, variance = carry
            z = jax.random.normal(key, (2,))
            noise = p[3] * z[0] + jnp.sqrt(1 - p[3] ** 2) * z[1]
            spread = jnp.sqrt(jnp.maximum(variance, 0) * dt)
            price *= jnp.exp(-0.5 * variance * dt + spread * z[0])
            return (price, variance + p[0] * (p[1] - variance) * dt + p[2] * spread * noise), price

        return lax.scan(
            step, (100.0, p[1]), jax.random.split(jax.random.wrap_key_data(seed), steps)
        )

    return fn, (key_data(32), np.array([2.0, 0.04, 0.3, -0.7]))


@workload("loops", rtol=1e-7, atol=1e-9, x64=True)
def metropolis_chain(scale):
    """Random-walk Metropolis on a banana-shaped density."""

    def log_density(x):
        return -0.5 * x[0] ** 2 - 2 * (x[1] - 0.3 * x[0] ** 2) ** 2

    def fn(seed, start):
        def step(carry, _):
            key, x, level = carry
            key, move, accept = jax.random.split(key, 3)
            proposal = x + 0.8 * jax.random.normal(move, (2,))
            proposed = log_density(proposal)
            keep = jnp.log(jax.random.uniform(accept)) < proposed - level
            x, level = jnp.where(keep, proposal, x), jnp.where(keep, proposed, level)
            return (key, x, level), x

        carry = jax.random.wrap_key_data(seed), start, log_density(start)
        return lax.scan(step, carry, length=5_000 * scale)[1]

    return fn, (key_data(33), np.zeros(2))


@workload("loops", atol=1e-4)
def gru_sequence(scale):
    """A small GRU over one long sequence, with a linear read-out."""
    rng = np.random.default_rng(34)

    def fn(wx, wh, out, xs):
        def step(h, x):
            xr, xz, xn = jnp.split(x @ wx, 3)
            hr, hz, hn = jnp.split(h @ wh, 3)
            r, z = jax.nn.sigmoid(xr + hr), jax.nn.sigmoid(xz + hz)
            h = (1 - z) * jnp.tanh(xn + r * hn) + z * h
            return h, h @ out

        return lax.scan(step, jnp.zeros(16), xs)

    shapes = (8, 48), (16, 48), (16, 2)
    return fn, (*(weights(rng, *shape) for shape in shapes), normal(rng, 5_000 * scale, 8))


@workload("loops", rtol=1e-5, atol=1e-6)
def viterbi_decode(scale):
    """The most likely path of a 12-state HMM, with its traceback."""
    rng = np.random.default_rng(35)

    def fn(transitions, scores):
        def forward(best, score):
            paths = best[:, None] + transitions
            return paths.max(0) + score, paths.argmax(0)

        best, pointers = lax.scan(forward, scores[0], scores[1:])
        _, path = lax.scan(lambda s, row: (row[s], s), best.argmax(), pointers, reverse=True)
        return best, path

    return fn, (np.round(8 * normal(rng, 12, 12)), np.round(8 * normal(rng, 5_000 * scale, 12)))


@workload("loops", rtol=1e-6, atol=1e-8, x64=True)
def hodgkin_huxley(scale):
    """A neuron under a varying current, by Euler steps."""

    def fn(state, current):
        def step(state, drive):
            v, m, h, n = state
            rise_m = 0.1 * (v + 40) / (1 - jnp.exp(-(v + 40) / 10))
            rise_n = 0.01 * (v + 55) / (1 - jnp.exp(-(v + 55) / 10))
            dm = rise_m * (1 - m) - 4 * jnp.exp(-(v + 65) / 18) * m
            dh = 0.07 * jnp.exp(-(v + 65) / 20) * (1 - h) - h / (1 + jnp.exp(-(v + 35) / 10))
            dn = rise_n * (1 - n) - 0.125 * jnp.exp(-(v + 65) / 80) * n
            dv = drive - 120 * m**3 * h * (v - 50) - 36 * n**4 * (v + 77) - 0.3 * (v + 54.4)
            return state + 0.01 * jnp.array([dv, dm, dh, dn]), v

        return lax.scan(step, state, current)

    return fn, (np.array([-65, 0.05, 0.6, 0.32]), 10 + np.sin(np.arange(15_000 * scale) / 900))


@workload("loops", rtol=1e-8, atol=1e-10, x64=True)
def kepler_newton(scale):
    """Kepler's equation by Newton's method, each solve started from the last."""

    def fn(e, anomalies):
        def solve(guess, mean):
            def refine(carry):
                x, _ = carry
                change = (x - e * jnp.sin(x) - mean) / (1 - e * jnp.cos(x))
                return x - change, change

            x, _ = lax.while_loop(lambda c: jnp.abs(c[1]) > 1e-12, refine, (guess, 1.0))
            return x, jnp.array([jnp.cos(x) - e, jnp.sqrt(1 - e**2) * jnp.sin(x)])

        return lax.scan(solve, 0.0, anomalies)[1]

    return fn, (np.array(0.6), np.linspace(0, 60 * scale, 6_000 * scale))


@workload("loops", rtol=1e-7, atol=1e-9, x64=True)
def riccati_control(scale):
    """A time-varying LQR: the backward Riccati recursion, then the rollout."""
    rng = np.random.default_rng(36)
    a = np.eye(4) + 0.05 * rng.standard_normal((2_000 * scale, 4, 4))

    def fn(a, b, x):
        def backward(p, a):
            gain = jnp.linalg.solve(jnp.eye(2) + b.T @ p @ b, b.T @ p @ a)
            p = jnp.eye(4) + a.T @ p @ (a - b @ gain)
            return (p + p.T) / 2, gain

        _, gains = lax.scan(backward, jnp.eye(4), a, reverse=True)
        return lax.scan(lambda x, s: ((s[0] - b @ s[1]) @ x + 0.01, x), x, (a, gains))

    return fn, (a, rng.standard_normal((4, 2)), np.ones(4))


@workload("loops", atol=1e-3, rtol=1e-3)
def pendulum_batch(scale):
    """A neural policy steers 16 damped pendulums, under vmap."""
    rng = np.random.default_rng(37)

    def rollout(params, state):
        def step(state, _):
            angle, spin = state
            torque = mlp(params, jnp.array([jnp.cos(angle), jnp.sin(angle), spin]))[0]
            spin = jnp.clip(spin + 0.05 * (torque - 10 * jnp.sin(angle) - spin), -8, 8)
            return jnp.array([angle + 0.05 * spin, spin]), angle**2 + 0.1 * spin**2

        return lax.scan(step, state, length=1_000 * scale)[1].mean()

    return jax.vmap(rollout, (None, 0)), (mlp_params(rng, 3, 16, 1), normal(rng, 16, 2))


@workload("loops", rtol=1e-7, atol=1e-9, x64=True)
def oscillator_network(scale):
    """Twenty Kuramoto oscillators, and their order parameter."""
    rng = np.random.default_rng(38)

    def fn(phase, rate):
        def step(phase, _):
            phase += 0.01 * (rate + 2 * jnp.sin(phase[None] - phase[:, None]).mean(1))
            return phase, jnp.hypot(jnp.cos(phase).mean(), jnp.sin(phase).mean())

        return lax.scan(step, phase, length=1_000 * scale)

    return fn, (rng.uniform(0, 6, 20), 0.3 * rng.standard_normal(20))


@workload("loops", atol=1e-4)
def leaky_neurons(scale):
    """A ring of 200 rate neurons that diffuse to their neighbours."""
    rng = np.random.default_rng(39)

    def fn(v, drive):
        def step(v, drive):
            spread = jnp.roll(v, 1) + jnp.roll(v, -1) - 2 * v
            v += 0.1 * (spread - v + jax.nn.softplus(drive - v.mean()))
            return v, v.max()

        return lax.scan(step, v, drive)

    return fn, (normal(rng, 200), normal(rng, 3_000 * scale, 200))


@workload("loops", rtol=1e-3, atol=1e-4)
def rnn_gradient(scale):
    """Backpropagation through time for a plain RNN."""
    rng = np.random.default_rng(40)

    def loss(params, xs, ys):
        def step(h, data):
            h = jnp.tanh(params["h"] @ h + params["x"] @ data[0] + params["b"])
            return h, (params["out"] @ h - data[1]) ** 2

        return lax.scan(step, jnp.zeros(24), (xs, ys))[1].mean()

    params = {"h": 0.7 * weights(rng, 24, 24), "x": weights(rng, 24, 4)}
    params |= {"b": normal(rng, 24, std=0.1), "out": normal(rng, 24, std=0.2)}
    return jax.value_and_grad(loss), (
        params,
        normal(rng, 3_000 * scale, 4),
        normal(rng, 3_000 * scale),
    )


@workload("loops", rtol=0, atol=0)
def rolling_hash(scale):
    """A table-driven CRC, and a xorshift generator beside it."""
    rng = np.random.default_rng(41)

    def fn(table, data):
        def step(carry, byte):
            crc, x = carry
            x ^= x << 13
            x ^= x >> 17
            x ^= x << 5
            return (table[(crc ^ byte) & 255] ^ (crc >> 8), x), x % 7 == 0

        return lax.scan(step, (jnp.uint32(0), jnp.uint32(1)), data)

    table = rng.integers(0, 2**32, 256, dtype=np.uint32)
    return fn, (table, rng.integers(0, 256, 100_000 * scale, dtype=np.uint8))


@workload("loops")
def small_q_table(scale):
    """Q-learning on 16 states, from recorded moves, some of which are padding."""
    rng, steps = np.random.default_rng(42), 20_000 * scale

    def fn(states, actions, rewards):
        def learn(q, move):
            here, there, action, reward = move
            learnt = q.at[here, action].add(0.1 * (reward + 0.9 * q[there].max() - q[here, action]))
            return jnp.where(reward > -1, learnt, q), None

        return lax.scan(learn, jnp.zeros((16, 4)), (states[:-1], states[1:], actions, rewards))[0]

    states, actions = (rng.integers(0, n, steps + 1, np.int32) for n in (16, 4))
    return fn, (states, actions[1:], normal(rng, steps))


@workload("loops", rtol=0, atol=0)
def cellular_automaton(scale):
    """Each cell looks its neighbourhood up in a rule of eight bits."""
    rng = np.random.default_rng(43)

    def fn(rule, cells):
        def step(cells, _):
            return rule[4 * jnp.roll(cells, 1) + 2 * cells + jnp.roll(cells, -1)], cells

        return lax.scan(step, cells, length=2_000 * scale)

    return fn, (np.array([0, 1, 1, 1, 0, 1, 1, 0], bool), rng.random(256) < 0.5)
