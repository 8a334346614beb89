"""Inputs on which bare moving averages fail, with the default options."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import compjax
from compjax._tracking.packing import pack
from tests.helpers import (
    X,
    assert_close,
    normal,
    one_over_k,
    rate_of,
    repeat,
    replay,
    split,
    squared_gap,
    train,
    values,
)


def plain_mean(w, x):
    return compjax.mean(w * x)


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.slow
def test_a_deep_networks_first_gradients_do_not_explode(size):
    def loss(weights, batch):
        def layer(h, w):
            return jax.nn.relu(compjax.standardize(h @ w, 0)), None

        output, _ = jax.lax.scan(layer, batch, weights)
        return jnp.mean((output - batch) ** 2)

    def norms(**options):
        weights, batches = normal(0, 12, 32, 32) / 4, normal(1, 1000, size, 32)
        _, grads, _ = replay(loss, weights, batches, **options)
        return np.linalg.norm(grads.reshape(1000, -1), axis=1)

    default = norms()
    assert default[:200].max() < 3 * default[200:].max()
    assert default[200:].max() < 3 * norms(warmup_steps=200)[500:].max()
    assert norms(warmup_steps=0).max() > 10 * default.max()


@pytest.mark.parametrize(
    ("size", "options", "silent"),
    [
        (1, {}, 63),
        (24, {}, 2),
        (64, {}, 0),
        (1, {"warmup_steps": 5}, 5),
        (2, {"rate": 0.1}, 31),
        (2, {"rate": one_over_k}, 31),
        (2, {"rate": 1}, 0),
    ],
)
def test_the_warm_up_lasts_for_64_values(size, options, silent):
    def loss(w, x):
        return sum(compjax.moments(w * x))

    _, grads, _ = replay(loss, 1.0, normal(0, 70, size), **options)
    assert np.flatnonzero(grads)[0] == silent


@pytest.mark.parametrize(("real", "silent"), [(1, 63), (16, 3), (64, 0), (0, 0)])
def test_padding_does_not_shorten_the_warm_up(real, silent):
    def loss(w, x):
        return w + compjax.moments(w * x, where=jnp.arange(64) < real)[1]

    assert np.flatnonzero(replay(loss, 1.0, normal(0, 70, 64))[1])[0] == silent


@pytest.mark.parametrize("marker", [compjax.mean, compjax.logmeanexp])
def test_every_kind_waits_and_leaves_its_adjoint_alone(marker):
    def loss(w, x):
        return jnp.mean(jnp.sin(x * marker(w * x)))

    _, grads, state = replay(loss, 1.0, normal(0, 15, 4))
    assert not (grads.any() or state.started or state.estimates[0].tracker.adjoint[0])
    assert replay(loss, 1.0, normal(1, 1, 4), state)[1].all()


def test_a_mean_that_the_gradient_does_not_need_is_not_waited_for():
    def loss(w, x):
        return 2 * compjax.mean(w * x), compjax.mean(x) ** 2

    assert_close(replay(loss, 1.0, split(X, 1), has_aux=True)[1], 2 * X)


def skewness(w, x):
    centred = x + w * x**2 - compjax.mean(x + w * x**2)
    return compjax.mean((centred / jnp.sqrt(compjax.mean(centred**2))) ** 3)


SINGULAR_AT_ZERO = {
    "sqrt": lambda w, x: jnp.sqrt(compjax.mean((w * x - compjax.mean(w * x)) ** 2)),
    "log": lambda w, x: jnp.log(compjax.mean(w * x * (x > 2))),
    "ratio": lambda w, x: jnp.mean(w * x / compjax.mean(w * w * x * (x > 5))),
    "ratio in a statistic": skewness,
}


@pytest.mark.parametrize("name", SINGULAR_AT_ZERO)
def test_estimates_that_start_at_zero_recover(name):
    loss = SINGULAR_AT_ZERO[name]
    _, grads, _ = replay(loss, 0.5, repeat(split(X, 1), 10_000))
    assert np.isfinite(grads).all()
    assert_close(grads[-4:].mean(), jax.grad(loss)(0.5, X), rtol=0.05)


def test_a_huge_adjoint_at_zero_is_forgotten():
    def loss(w, x):
        return jnp.mean(x / (compjax.mean(w * x * (x > 5)) + 1e-8))

    _, grads, _ = replay(loss, 1.0, repeat(split(X, 1), 500))
    assert_close(grads[-4:].mean(), jax.grad(loss)(1.0, X), rtol=0.05)


def test_a_statistic_that_is_never_finite_is_not_waited_for():
    def loss(w, x):
        return compjax.mean(jnp.sqrt(-w * x)) ** 2

    losses, grads, state = replay(loss, 1.0, jnp.ones((120, 1)))
    assert np.isnan(losses).all()
    assert (state.skipped, np.isnan(grads).all()) == (120, True)


def test_a_root_of_zero_is_withheld_for_a_bounded_number_of_steps():
    def loss(w, x):
        return jnp.sqrt(compjax.mean(w * x))

    _, grads, state = replay(loss, 1.0, jnp.zeros((10_002, 64)))
    assert (state.withheld, np.isnan(grads).sum()) == (10_000, 2)


def test_after_the_start_a_non_finite_gradient_is_passed_on():
    def loss(w, x):
        return jnp.mean(compjax.mean(w * x) / (x - 3))

    _, grads, state = replay(loss, 1.0, split(X, 1), warmup_steps=0, rate=one_over_k)
    assert np.isfinite(grads).tolist() == [True, True, False, True]
    assert_close(values(state), [3])


def group_loss(w, batch):
    x, member = batch
    return compjax.mean(w * x, where=member) ** 2


def test_a_rare_group_is_averaged_over_its_own_observations():
    steps = 400_000
    x, member = (
        3 + normal(0, steps, 1),
        np.random.default_rng(1).random((steps, 1)) < 1e-3,
    )
    _, grads, state = replay(group_loss, 1.0, (x, member))
    assert rate_of(state) < 0.1
    assert_close(values(state), [3], atol=0.3)
    assert_close(grads[steps // 2 :].mean(), 18, rtol=0.2)


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (group_loss, 20),
        (lambda w, b: jnp.sqrt(compjax.moments(w * b[0], where=b[1])[1]) + w, 2),
    ],
)
def test_a_group_that_is_first_seen_late(loss, expected):
    x = jnp.sqrt(10.0) + normal(0, 8000, 1)
    _, grads, _ = replay(loss, 1.0, (x, jnp.arange(8000)[:, None] >= 5000))
    assert np.abs(grads).max() < 100
    assert_close(grads[6000:].mean(), expected, rtol=0.1)


@pytest.mark.parametrize("scale", [1e-20, 1e20])
def test_the_tuner_is_free_of_scale(scale):
    x = 1 + normal(0, 2000, 1)
    _, _, expected = replay(plain_mean, 1.0, x)
    _, _, state = replay(plain_mean, 1.0, scale * x)
    assert_close(rate_of(state), rate_of(expected), rtol=1e-2)
    assert_close(values(state)[0] / scale, values(expected)[0], rtol=1e-3)


def test_one_outlier_is_soon_forgotten():
    x = normal(0, 8000, 1).at[5000].set(1e6)
    losses, _, _ = replay(plain_mean, 1.0, x)
    assert losses[5000] > 100
    assert np.abs(losses[5500:]).max() < np.abs(x[5500:]).max()
    assert np.abs(losses[7000:]).max() < 1


def test_a_logmeanexp_that_one_row_decides_needs_a_fixed_rate():
    def loss(w, x):
        return compjax.logmeanexp(w * x / 0.01)

    x = normal(0, 100)
    rows = np.random.default_rng(1).integers(100, size=(20_000, 1))
    plain, default, fixed = (
        abs(np.median(replay(loss, 1.0, x[rows], rate=rate)[0][10_000:]) - loss(1, x))
        for rate in (1, "auto", 1e-3)
    )
    assert fixed < 1
    assert default < plain / 5


@pytest.mark.parametrize(
    "loss",
    [
        squared_gap,
        jax.jit(squared_gap),
        lambda w, x: 0.5 * (2 * squared_gap(w, x) + jnp.mean(jnp.sin(x))),
    ],
)
def test_a_cotangent_free_of_the_batch_is_not_averaged(loss):
    _, grads, _ = replay(loss, 1.0, split(X, 1), warmup_steps=0, rate=one_over_k)
    assert_close(grads, 2 * (np.cumsum(X) / np.arange(1, 5) - 6) * X)


def test_a_first_row_that_normalises_to_zero_is_survived_with_no_wait():
    def loss(w, x):
        return jnp.linalg.norm(compjax.standardize(w * x, 0)[:, None], axis=1).mean()

    _, grads, state = replay(loss, 1.0, split(X, 1), warmup_steps=0)
    assert np.isfinite(grads).all()
    assert state.withheld == 1


def test_counters_pass_the_float32_limit_and_never_wrap():
    _, _, state = replay(squared_gap, 1.0, split(X, 1))
    shared = state.shared

    def aged(steps):
        age, (key, estimate) = (
            jnp.float32(min(steps, 2**24)),
            *state.estimates.by_key.items(),
        )
        tracker = estimate.tracker._replace(
            counts=estimate.tracker.counts._replace(age=age)
        )
        old = state._replace(
            estimates=state.estimates.with_trackers({key: tracker}),
            packed=pack(shared._replace(tuner=shared.tuner._replace(age=age))),
            counters=state.counters.at[0].set(steps),
        )
        return replay(squared_gap, 1.0, repeat(split(X + 1, 1), 10_000), old)[2]

    assert aged(30_000_000).steps == 30_040_000
    last = aged(2**31 - 2)
    assert last.steps == 2**31 - 1
    assert_close(values(last), [4], atol=0.1)


def test_skewed_batches_in_random_order():
    batches = jnp.array([[0.0, 2.0], [10.0, 12.0]])[
        np.random.default_rng(0).integers(2, size=20_000)
    ]

    def loss(w, x):
        return (jnp.sqrt(compjax.moments(w * x)[1]) - 1) ** 2

    adam = optax.adam(optax.cosine_decay_schedule(1e-3, len(batches)))
    tx = optax.chain(compjax.compositional_grad(loss, X), adam)
    assert_close(train(tx, 1.0, batches)[0], 26**-0.5, rtol=0.02)
