"""More programs as real libraries emit them."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.programs.core import key_data, mlp, mlp_params, normal, workload


@workload("libraries", rtol=1e-4, atol=1e-8, x64=True)
def diffrax_stiff(scale):
    """Robertson's kinetics with an implicit solver."""
    import diffrax

    def field(t, y, k):
        slow, middle, fast = k[0] * y[0], k[1] * y[1] * y[2], k[2] * y[1] ** 2
        return jnp.stack([middle - slow, slow - middle - fast, fast])

    def fn(y0, k):
        control = diffrax.PIDController(rtol=1e-10, atol=1e-12)
        term, solver = diffrax.ODETerm(field), diffrax.Kvaerno5()
        return diffrax.diffeqsolve(
            term, solver, 0.0, 1e3**scale, 1e-4, y0, k, stepsize_controller=control, throw=False
        ).ys

    return fn, (np.array([1.0, 0, 0]), np.array([0.04, 1e4, 3e7]))


@workload("libraries", rtol=1e-3, atol=1e-3)
def diffrax_sde(scale):
    """An Ornstein-Uhlenbeck path from a virtual Brownian tree."""
    import diffrax

    def fn(seed, y0):
        end = 5.0 * scale
        noise = diffrax.VirtualBrownianTree(0, end, 1e-3, (3,), jax.random.wrap_key_data(seed))
        drift = diffrax.ODETerm(lambda t, y, _: -y)
        diffusion = diffrax.ControlTerm(lambda t, y, _: 0.3 * jnp.eye(3), noise)
        terms = diffrax.MultiTerm(drift, diffusion)
        return diffrax.diffeqsolve(terms, diffrax.Euler(), 0, end, 2**-6, y0, throw=False).ys

    return fn, (key_data(70), np.ones(3, np.float32))


@workload("libraries", rtol=1e-3, atol=1e-3)
def numpyro_guide(scale):
    """Variational inference for a logistic regression."""
    import numpyro
    import numpyro.distributions as dist
    from numpyro.infer import SVI, Trace_ELBO, autoguide

    rng = np.random.default_rng(71)
    x = normal(rng, 200, 6)
    y = (x @ normal(rng, 6) + normal(rng, 200) > 0).astype(np.float32)

    def model(x, y):
        w = numpyro.sample("w", dist.Normal().expand([6]).to_event(1))
        numpyro.sample("y", dist.Bernoulli(logits=x @ w), obs=y)

    def fn(seed, x, y):
        svi = SVI(model, autoguide.AutoNormal(model), numpyro.optim.Adam(0.01), Trace_ELBO())
        state = svi.init(jax.random.wrap_key_data(seed), x, y)
        return lax.scan(lambda s, _: svi.update(s, x, y), state, length=1_000 * scale)[1]

    return fn, (key_data(71), x, y)


@workload("libraries", rtol=1e-4, atol=1e-6, x64=True)
def optax_lbfgs(scale):
    """L-BFGS with a line search, on a chained quartic."""
    import optax

    def loss(x):
        return ((x[1:] - x[:-1] ** 2) ** 2).sum() + 0.1 * ((1 - x) ** 2).sum()

    def fn(x):
        solver, evaluate = optax.lbfgs(), optax.value_and_grad_from_state(loss)

        def minimise(_, x):
            def step(_, carry):
                x, state = carry
                value, grad = evaluate(x, state=state)
                move, state = solver.update(grad, state, x, value=value, grad=grad, value_fn=loss)
                return x + move, state

            return lax.fori_loop(0, 25, step, (0.5 * x, solver.init(x)))[0]

        return lax.fori_loop(0, 20 * scale, minimise, x)

    return fn, (np.linspace(0.5, 1.5, 20),)


@workload("libraries", rtol=1e-5, atol=1e-7, x64=True)
def odeint_gradient(scale):
    """The adjoint gradient of a predator-prey fit through JAX's own Dormand-Prince solver."""
    from jax.experimental.ode import odeint

    def field(y, t, p):
        return jnp.array([p[0] * y[0] - p[1] * y[0] * y[1], p[2] * y[0] * y[1] - p[3] * y[1]])

    def loss(p, y0):
        return (odeint(field, y0, jnp.linspace(0, 50 * scale, 100 * scale), p) ** 2).mean()

    return jax.value_and_grad(loss), (np.array([1.1, 0.4, 0.1, 0.4]), np.array([10.0, 5.0]))


@workload("libraries", rtol=1e-3, atol=1e-4)
def physics_informed(scale):
    """Adam on a network whose loss holds its own second derivative."""
    import optax

    optimiser = optax.adam(1e-3)

    def loss(params, x):
        def u(x):
            return mlp(params, x[None])[0]

        return ((jax.vmap(jax.grad(jax.grad(u)))(x) + jnp.sin(x)) ** 2).mean() + u(x[0]) ** 2

    def fn(params, x):
        def step(carry, _):
            params, state = carry
            value, grads = jax.value_and_grad(loss)(params, x)
            updates, state = optimiser.update(grads, state)
            return (optax.apply_updates(params, updates), state), value

        return lax.scan(step, (params, optimiser.init(params)), length=100 * scale)[1]

    params = mlp_params(np.random.default_rng(72), 1, 20, 20, 1)
    return fn, (params, np.linspace(0, 3, 48, dtype=np.float32))
