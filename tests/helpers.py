"""Drivers and small problems that the tests share."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax

import compjax

X = np.array([1.0, 2.0, 3.0, 6.0], np.float32)
STANDARD_X = np.array([-1.069045, -0.534522, 0.0, 1.603567])

assert_close = functools.partial(chex.assert_trees_all_close, rtol=1e-5, atol=1e-6)


def one_over_k(step):
    """The rate that makes each estimate the plain average of all that it saw."""
    return 1 / (step + 1.0)


def squared_gap(w, x):
    """On X its optimum is 2, while SGD on single rows goes to 1.44."""
    return (compjax.mean(w * x) - 6) ** 2


def split(data, size):
    """Stacks consecutive batches of the given size along a new leading axis."""
    return jax.tree.map(lambda x: jnp.reshape(x, (-1, size, *x.shape[1:])), data)


def pick(tree, index):
    return jax.tree.map(lambda x: x[index], tree)


def values(state):
    return [estimate.value for estimate in compjax.find_state(state).estimates]


def rate_of(state):
    """The rate of the first marker."""
    return float(compjax.summary(state).splitlines()[1].split()[-1])


def _replayer(loss, params, batches, state=None, **options):
    """A scan over batches at fixed parameters, and its first state."""
    estimator = compjax.gradient_estimator(loss, **options)

    def step(state, batch):
        value, grads, state = estimator.value_and_grad(params, batch, state)
        return state, (value, grads)

    if state is None:
        state = estimator.init(params, pick(batches, 0))
    return functools.partial(jax.lax.scan, step), state


def replay(loss, params, batches, state=None, **options):
    """Each step's value and gradient at fixed parameters, and the last state."""
    scan, state = _replayer(loss, params, batches, state, **options)
    state, (losses, grads) = jax.jit(scan)(state, batches)
    return losses, grads, state


def repeat(batches, passes):
    return jax.tree.map(
        lambda x: jnp.concatenate([x])[np.tile(range(len(x)), passes)], batches
    )


def settle(loss, params, batches, passes=4000, rate=one_over_k, **options):
    """After many passes: the last value, the last pass's gradient, and the state."""
    scan, state = _replayer(loss, params, batches, rate=rate, **options)

    @jax.jit
    def run(state, batches):
        start = state, optax.tree.zeros_like(jax.eval_shape(scan, state, batches)[1])
        return jax.lax.fori_loop(0, passes, lambda _, x: scan(x[0], batches), start)

    state, (losses, grads) = run(state, batches)
    return pick(losses, -1), jax.tree.map(lambda g: g.mean(0), grads), state


def assert_settles(loss, params, data, size, tolerance=1e-2, **options):
    """Checks the settled gradient against `jax.grad` on the full data."""
    _, grads, state = settle(loss, params, split(data, size), **options)
    expected = jax.jit(jax.grad(loss))(params, data)
    scale = float(optax.tree.norm(expected))
    assert scale > 1e-3, "the test needs a gradient that is not 0"
    assert_close(grads, expected, rtol=0, atol=tolerance * scale)
    return state


def stepper(tx, **extra):
    """One optimiser step, in the form that `scan` takes."""

    def step(carry, batch):
        params, state = carry
        updates, state = tx.update(None, state, params, batch=batch, **extra)
        return (optax.apply_updates(params, updates), state), None

    return step


def train(tx, params, batches, **extra):
    """The parameters and the state after one step on each batch."""
    run = jax.jit(functools.partial(jax.lax.scan, stepper(tx, **extra)))
    return run((params, tx.init(params)), batches)[0]


def normal(seed, *shape):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape), jnp.float32)


def cpu_mesh(size, name="data", kind=jax.sharding.AxisType.Auto):
    devices = jax.devices("cpu")[:size]
    return jax.make_mesh((size,), (name,), axis_types=(kind,), devices=devices)
