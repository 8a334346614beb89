"""The calls other than a jitted step, each raced against its plain counterpart.

Each takes a key of `steps.SIZES`, and returns what `timing.race` does.
"""

import contextlib
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import compjax
from benchmarks import scaling, steps
from benchmarks.timing import Stepper, race

# The passes that the method needs for a two-level loss: of its value, of its gradient.
NEEDED = {
    "evaluate": (2, 0),
    "exact_value_and_grad": (2, 2),
    "calibrate": (2, 0),
    "diagnose": (4, 2 + 1 + 1 + 33),
}


def passes(name, size):
    """Against the `NEEDED` passes of the jitted mini-batch loss, over 64 batches."""
    features, hidden, rows = steps.SIZES[size]
    weights = scaling.initial(steps.KEY, (features, hidden, 1))
    batches = list(jax.random.normal(steps.KEY, (64, rows, features)))
    loss, (values, gradients) = scaling.loss, NEEDED[name]
    plain = [jax.jit(loss)] * values + [jax.jit(jax.grad(loss))] * gradients
    state = compjax.gradient_estimator(loss).init(weights, batches[0])
    arguments = (weights, state) if name == "calibrate" else (weights,)
    ours = functools.partial(getattr(compjax, name), loss, *arguments, batches)

    def needed():
        for function in plain:
            jax.block_until_ready([function(weights, x) for x in batches])

    with contextlib.redirect_stdout(None):  # diagnose prints its verdict.
        return race(needed, ours, rounds=9 if gradients < 9 else 3)


def _network(size):
    """A loss with 6 normalised layers, or 60, with its arguments and an estimator."""

    def loss(weights, x):
        for k, w in enumerate(weights):
            x = jax.nn.relu(compjax.standardize(x @ w, 0, name=f"layer {k}"))
        return jnp.mean(x**2)

    weights = scaling.initial(steps.KEY, [96] * {"small": 7, "large": 61}[size])
    x = jax.random.normal(steps.KEY, (64, 96))
    return loss, (weights, x), compjax.gradient_estimator(loss)


def init(size):
    """Against tracing the loss, and Adam's `init`."""
    loss, args, estimator = _network(size)

    def plain():
        jax.eval_shape(lambda: loss(*args))
        return optax.adam(1e-3).init(args[0])

    return race(plain, lambda: estimator.init(*args))


def restore(size):
    """A checkpoint with Adam's state, against copying its arrays to the device."""
    _, args, estimator = _network(size)
    like = estimator.init(*args), optax.adam(1e-3).init(args[0])
    saved = jax.device_get(like)
    return race(
        lambda: jax.tree.map(jnp.array, saved), lambda: compjax.restore(saved, like)
    )


def summary(size):
    """Against printing the state."""
    _, args, estimator = _network(size)
    state = estimator.init(*args)
    return race(lambda: repr(state), lambda: compjax.summary(state))


def with_estimates(size):
    """Jitted, against the function itself."""
    loss, args, estimator = _network(size)
    state, plain = estimator.init(*args), jax.jit(loss)
    ours = jax.jit(lambda state, *args: compjax.with_estimates(loss, state)(*args))
    return race(lambda: plain(*args), lambda: ours(state, *args), least=21)


def surrogate(size):
    """Its jitted gradient, against the loss's."""
    loss, args, estimator = _network(size)
    state = jax.jit(estimator.value_and_grad)(*args, estimator.init(*args))[2]
    plain = jax.jit(jax.grad(loss))
    ours = jax.jit(lambda state, *args: jax.grad(compjax.surrogate(loss, state))(*args))
    return race(lambda: plain(*args), lambda: ours(state, *args), least=21)


def adopt(size):
    """Against one pass of inference, over 64 batches. Both compile."""
    depth, rows = {"small": (6, 2), "large": (20, 2048)}[size]
    layers = [(nn.Dense(96), nn.BatchNorm(True), nn.relu) for _ in range(depth)]
    model = nn.Sequential(sum(layers, ()))
    batches = list(jax.random.normal(steps.KEY, (64, rows, 96)))
    variables = jax.jit(model.init)(steps.KEY, batches[0])

    def plain():
        forward = jax.jit(lambda variables, x: model.apply(variables, x))
        return [forward(variables, x) for x in batches]

    ours = functools.partial(compjax.linen.adopt, model.apply, variables, batches)
    return race(plain, ours, rounds=3)


def without_jit(size):
    *pair, batch = steps.on_perceptron(steps.HEADS["sharpe"], size)
    return race(*(Stepper(*side, batch) for side in pair), least=21)


def sweep(size):
    """16 runs, against the same vmapped by hand with `jax.grad`. Both compile."""
    features, hidden, rows = steps.SIZES[size]
    data, length = jax.random.normal(steps.KEY, (4096, features)), 100_000 // rows // 4

    def initial(key):
        return scaling.initial(key, (features, hidden, 1))

    def sample(key, data):
        return jax.random.choice(key, data, (rows,))

    def plain():
        def run(key, data):
            def step(k, carry):
                batch = sample(jax.random.fold_in(key, k), data)
                return steps.descend(
                    carry[0], jax.grad(scaling.loss)(carry[0], batch), carry[1]
                )

            weights = initial(key)
            return jax.lax.fori_loop(
                0, length, step, (weights, steps.SGD.init(weights))
            )

        return jax.jit(jax.vmap(run, (0, None)))(jax.random.split(steps.KEY, 16), data)

    def optimizer():
        return optax.chain(compjax.compositional_grad(scaling.loss, data), steps.SGD)

    options = {"steps": length, "seeds": 16, "progress": False}
    return race(
        plain,
        lambda: compjax.sweep(optimizer, initial, sample, data, **options).params,
        rounds=1,
    )


CALLS = {
    **{f"`{name}`": functools.partial(passes, name) for name in NEEDED},
    **{f"`{f.__name__}`": f for f in (init, restore, summary, with_estimates, sweep)},
    **{f"`{f.__name__}`": f for f in (surrogate, adopt)},
    "A step without `jit`": without_jit,
}
