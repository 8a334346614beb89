"""Small neural problems on which tracking could do harm.

Each scores a model on all the data, or against a closed form. Lower is better, and 0
cannot be beaten. The defaults were chosen on `TUNING`, and not on `HELD_OUT`.
"""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import random

import compjax
from benchmarks import datasets
from compjax import losses

STEPS = 4000
CHECKS = tuple(range(100, STEPS + 1, 100))
"""The steps after which a model can be scored."""


def decaying(learning_rate):
    return optax.adam(optax.cosine_decay_schedule(learning_rate, STEPS))


class Problem(NamedTuple):
    """A training run.

    Attributes:
        init: ``init(key)`` gives the parameters.
        sample: ``sample(key, step, size, memory)`` gives a batch.
        loss: ``loss(params, batch)``. For a game it is a pair, as are the parameters,
            and each player's batch is ``(opponent, batch)``.
        score: ``score(params, step)``.
        scored: The `CHECKS` whose scores are averaged.
        remember: ``remember(key, params)`` gives the ``memory``, at every check.
    """

    init: Callable
    sample: Callable
    loss: Callable | tuple[Callable, Callable]
    score: Callable
    scored: tuple[int, ...] = CHECKS[-1:]
    optimiser: Callable = decaying
    sizes: tuple[int, int] = (8, 64)
    learning_rates: tuple[float, ...] = (1e-3, 3e-3, 1e-2, 3e-2)
    remember: Callable = lambda key, params: None


LAST_QUARTER = CHECKS[-len(CHECKS) // 4 :]


def perceptron(*widths):
    def init(key):
        keys = random.split(key, len(widths) - 1)
        return [
            (random.normal(k, shape) / shape[0] ** 0.5, jnp.zeros(shape[1]))
            for k, shape in zip(keys, itertools.pairwise(widths), strict=True)
        ]

    return init


def forward(layers, x):
    for w, b in layers[:-1]:
        x = jnp.tanh(x @ w + b)
    return x @ layers[-1][0] + layers[-1][1]


def normalised(layers, x, where=None):
    for w, b in layers[:-1]:
        z = compjax.standardize(x @ w, tuple(range(x.ndim - 1)), where=where)
        x = jax.nn.leaky_relu(z + b, 0.2)
    return (x @ layers[-1][0] + layers[-1][1])[..., 0]


def normal(seed, *shape):
    return random.normal(random.key(seed), shape)


def rows_of(*data):
    def sample(key, step, size, memory):
        rows = random.randint(key, (size,), 0, len(data[0]))
        return tuple(x[rows] for x in data)

    return sample


def stationary(init, loss, *data, **settings):
    def score(params, step):
        return loss(params, data)

    return Problem(init, rows_of(*data), loss, score, **settings)


@functools.cache
def thumbnails():
    """2,048 Fashion-MNIST images at 7 x 7 pixels, centred, and their labels."""
    images, labels = (x[:2048] for x in datasets.fashion_mnist("t10k"))
    x = images.reshape(-1, 7, 4, 7, 4).mean((2, 4)).reshape(-1, 49)
    return jnp.asarray(x - x.mean(0)), jnp.asarray(labels)


def two_views(objective, noise):
    x, _ = thumbnails()
    views = (x + noise * normal(seed, *x.shape) for seed in (1, 2))

    def loss(layers, batch):
        return objective(*(forward(layers, view) for view in batch))

    return stationary(perceptron(49, 32, 8), loss, *views)


def barlow_twins():
    """Two noisy views of each image."""
    return two_views(losses.barlow_twins, 0.05)


def vicreg():
    """The same with more noise, and VICReg."""
    return two_views(losses.vicreg, 0.1)


def _game(critic, critic_loss, generator_loss):
    """A generator that shifts and scales noise, to match a normal distribution."""
    centre, spread = jnp.array([2.0, -1.0]), jnp.array([0.5, 1.0])

    def sample(key, step, size, memory):
        real, noise = random.normal(key, (2, size, 2))
        return centre + spread * real, noise

    def players(loss, swap):
        def own_loss(own, batch):
            opponent, (real, noise) = batch
            layers, (shift, scale) = (opponent, own) if swap else (own, opponent)
            return loss(layers, real, shift + scale * noise)

        return own_loss

    def squared_wasserstein(params, step):
        shift, scale = params[1]
        return jnp.sum((shift - centre) ** 2 + (abs(scale) - spread) ** 2)

    return Problem(
        lambda key: (critic(key), (jnp.zeros(2), jnp.full(2, 0.7))),
        sample,
        (players(critic_loss, False), players(generator_loss, True)),
        squared_wasserstein,
        LAST_QUARTER,
        functools.partial(optax.adam, b1=0.5),
        learning_rates=(3e-4, 1e-3, 3e-3, 1e-2),
    )


def feature_matching_gan():
    """A relativistic critic, whose mean features the generator matches."""

    def critic_loss(layers, real, fake):
        real, fake = forward(layers, real), forward(layers, fake)
        return jnp.mean(
            jax.nn.softplus(compjax.mean(fake) - real)
            + jax.nn.softplus(fake - compjax.mean(real))
        )

    def generator_loss(layers, *batches):
        w, b = layers[0]
        real, fake = (compjax.mean(jnp.tanh(x @ w + b), 0) for x in batches)
        return jnp.sum((real - fake) ** 2)

    return _game(perceptron(2, 16, 1), critic_loss, generator_loss)


def normalised_gan():
    """A critic with a normalised layer, which sees real and fake rows apart."""

    def critic(layers, x):
        w, b = layers[0]
        return normalised(layers[1:], jax.nn.leaky_relu(x @ w + b, 0.2))

    def critic_loss(layers, real, fake):
        real, fake = critic(layers, real), critic(layers, fake)
        return jnp.mean(jax.nn.softplus(-real) + jax.nn.softplus(fake))

    def generator_loss(layers, real, fake):
        return jnp.mean(jax.nn.softplus(-critic(layers, fake)))

    return _game(perceptron(2, 16, 16, 1), critic_loss, generator_loss)


def _regression():
    x = normal(1, 1024, 4)
    return x, jnp.tanh(x @ normal(2, 4)) + 0.1 * normal(3, 1024)


def _squared_error(layers, batch):
    return jnp.mean((normalised(layers, batch[0]) - batch[1]) ** 2)


def new_domain():
    """The inputs shrink tenfold and shift. Scored for 500 steps from then on."""
    x, y = _regression()

    def domain(x, step):
        return jnp.where(step >= STEPS - 500, x / 10 + 0.3, x)

    def sample(key, step, size, memory):
        inputs, targets = rows_of(x, y)(key, step, size, memory)
        return domain(inputs, step), targets

    return Problem(
        perceptron(4, 16, 16, 1),
        sample,
        _squared_error,
        lambda layers, step: _squared_error(layers, (domain(x, step), y)),
        CHECKS[-5:],
        optax.adam,
        learning_rates=(3e-4, 1e-3, 3e-3, 1e-2),
    )


def outliers():
    """Three rows are 1,000 times too large. Scored 100 steps after each."""
    x, y = _regression()

    def sample(key, step, size, memory):
        inputs, targets = rows_of(x + 1, y)(key, step, size, memory)
        corrupt = (step % 1000 == 900) & (step > 1000)
        return inputs.at[0].multiply(jnp.where(corrupt, 1000, 1)), targets

    return new_domain()._replace(
        sample=sample,
        score=lambda layers, step: _squared_error(layers, (x + 1, y)),
        scored=(2000, 3000, 4000),
    )


def rollouts():
    """A contextual bandit, with standardised advantages. Scored by its regret.

    Every 100 steps the policy plays 512 rounds, which are the data until the next.
    """
    teacher, states = perceptron(4, 8, 2)(random.key(1)), normal(2, 1024, 4)

    def play(key, layers):
        s, noise = jnp.split(random.normal(key, (512, 6)), [4], 1)
        actions = forward(layers, s) + 0.3 * noise
        rewards = -jnp.sum((actions - 3 * forward(teacher, s)) ** 2, 1)
        return s, actions, -jnp.sum(noise**2, 1) / 2, rewards

    def clipped_surrogate(layers, batch):
        s, actions, old, rewards = batch
        new = -jnp.sum(((actions - forward(layers, s)) / 0.3) ** 2, 1) / 2
        ratio, gain = jnp.exp(new - old), compjax.standardize(rewards, 0)
        return -jnp.mean(jnp.minimum(ratio * gain, jnp.clip(ratio, 0.8, 1.2) * gain))

    def regret(layers, step):
        return jnp.mean((forward(layers, states) - 3 * forward(teacher, states)) ** 2)

    return Problem(
        perceptron(4, 16, 2),
        lambda key, step, size, rounds: rows_of(*rounds)(key, step, size, None),
        clipped_surrogate,
        regret,
        learning_rates=(3e-4, 1e-3, 3e-3, 1e-2),
        remember=play,
    )


def annealed_risk():
    """Tilted risk with skewed noise, as the temperature falls from 10 to 1."""
    x, y = _regression()
    y += 3 * random.uniform(random.key(4), y.shape) ** 3

    def loss(layers, batch):
        x, y, temperature = batch
        return losses.tilted((forward(layers, x)[:, 0] - y) ** 2, temperature)

    def sample(key, step, size, memory):
        return *rows_of(x, y)(key, step, size, memory), 10 ** (1 - step / STEPS)

    return Problem(
        perceptron(4, 16, 1),
        sample,
        loss,
        lambda layers, step: loss(layers, (x, y, 1.0)),
        sizes=(4, 64),
    )


def length_buckets():
    """Clips of 2 frames or of 16, which differ, and a batch holds one length."""
    x = normal(1, 2, 256, 16, 4) + jnp.array([1.0, 0.0])[:, None, None, None]
    y = jnp.tanh(x @ normal(2, 4)) + 0.1 * normal(3, 2, 256, 16)
    real = jnp.arange(16) < jnp.array([2, 16])[:, None, None]
    data = x, y, jnp.broadcast_to(real, y.shape)

    def loss(layers, batch):
        x, y, real = batch
        errors = normalised(layers, x, real[..., None]) - y
        return compjax.mean(errors**2, where=real)

    def sample(key, step, size, memory):
        key, other = random.split(key)
        bucket = random.randint(other, (), 0, 2)
        return rows_of(*(x[bucket] for x in data))(key, step, size, memory)

    return Problem(
        perceptron(4, 16, 16, 1),
        sample,
        loss,
        lambda layers, step: loss(layers, data),
        sizes=(2, 16),
    )


def lagrangian():
    """A parity constraint, whose multiplier climbs. Scored by the gap's size."""
    x, labels = thumbnails()
    data = x, labels < 5, x.mean(1) > 0

    def gap(layers, x, bright):
        score = jax.nn.sigmoid(forward(layers, x)[:, 0])
        return compjax.mean(score, where=bright) - compjax.mean(score, where=~bright)

    def loss(params, batch):
        (layers, multiplier), (x, y, bright) = params, batch
        fit = optax.sigmoid_binary_cross_entropy(forward(layers, x)[:, 0], y).mean()
        ascending = 2 * jax.lax.stop_gradient(multiplier) - multiplier
        return fit + ascending * gap(layers, x, bright)

    return Problem(
        lambda key: (perceptron(49, 16, 1)(key), jnp.zeros(())),
        rows_of(*data),
        loss,
        lambda params, step: abs(gap(params[0], x, data[2])),
        LAST_QUARTER,
        optax.adam,
        (16, 128),
        (3e-4, 1e-3, 3e-3, 1e-2),
    )


def mutual_information():
    """MINE on normal variables that share 2.04 nats. Scored by what it misses."""

    def sample(key, step, size, memory):
        x, noise, other = random.normal(key, (3, size, 4))
        return jnp.hstack([x, 0.8 * x + 0.6 * noise]), jnp.hstack([x, other])

    def loss(layers, batch):
        return losses.mine(*(forward(layers, pairs)[:, 0] for pairs in batch))

    test = sample(random.key(1), 0, 20_000, None)
    return Problem(
        perceptron(8, 32, 1),
        sample,
        loss,
        lambda layers, step: loss(layers, test) - 4 * jnp.log(0.6),
    )


def drifting_dice():
    """Dice, for a rare class that changes in mid-run from sandals to shirts."""
    x, labels = thumbnails()

    def loss(layers, batch):
        return losses.dice(jax.nn.sigmoid(forward(layers, batch[0])[:, 0]), batch[1])

    def targets(labels, step):
        return (labels == 6) | (labels == 5) & (step < STEPS // 2)

    def sample(key, step, size, memory):
        inputs, classes = rows_of(x, labels)(key, step, size, memory)
        return inputs, targets(classes, step)

    return Problem(
        perceptron(49, 32, 1),
        sample,
        loss,
        lambda layers, step: loss(layers, (x, targets(labels, step))),
    )


def mixture_of_experts():
    """Four experts with a balance loss, and batches from one of four domains."""
    x = normal(1, 4, 256, 4) + 2 * jnp.eye(4)[:, None]
    y = jnp.sin(jnp.einsum("dni,di->dn", x, normal(2, 4, 4) / 2))

    def loss(params, batch):
        (router, experts), (x, y) = params, batch
        gates = jax.nn.softmax(forward(router, x))
        errors = jnp.mean(jnp.sum(gates * (forward(experts, x) - y[:, None]) ** 2, 1))
        return errors + 0.1 * (losses.load_balance(gates) - 1)

    def init(key):
        keys = random.split(key)
        return perceptron(4, 4)(keys[0]), perceptron(4, 16, 4)(keys[1])

    def sample(key, step, size, memory):
        key, other = random.split(key)
        domain = random.randint(other, (), 0, 4)
        return rows_of(x[domain], y[domain])(key, step, size, memory)

    whole = x.reshape(-1, 4), y.ravel()
    return Problem(init, sample, loss, lambda params, step: loss(params, whole))


def deep_classifier():
    """Six normalised layers, with momentum at a constant learning rate."""
    x, labels = thumbnails()

    def loss(layers, batch):
        logits = normalised(layers, batch[0])
        return optax.sigmoid_binary_cross_entropy(logits, batch[1]).mean()

    return stationary(
        perceptron(49, *[16] * 6, 1),
        loss,
        x,
        labels % 2,
        scored=LAST_QUARTER,
        optimiser=functools.partial(optax.sgd, momentum=0.9),
        sizes=(4, 64),
    )


TUNING = (
    barlow_twins,
    feature_matching_gan,
    normalised_gan,
    new_domain,
    outliers,
    rollouts,
    annealed_risk,
    length_buckets,
    lagrangian,
)
HELD_OUT = (
    vicreg,
    mutual_information,
    drifting_dice,
    mixture_of_experts,
    deep_classifier,
)
