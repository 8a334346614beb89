"""The self-tuning rate on ordered streams, large batches and rare denominators."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import compjax
from tests.helpers import (
    X,
    assert_close,
    normal,
    rate_of,
    replay,
    squared_gap,
    stepper,
    train,
    values,
)


def with_adam(loss, batches, learning_rate):
    adam = optax.adam(optax.cosine_decay_schedule(learning_rate, len(batches)))
    return optax.chain(compjax.compositional_grad(loss, batches[0]), adam)


@pytest.mark.parametrize("shape", [(), (40, 50)])
def test_the_rate_follows_the_parameters_and_not_the_data(shape):
    estimator = compjax.gradient_estimator(lambda w, x: compjax.mean(jnp.mean(w) + x))
    noise, ramp = normal(0, 5000, 1), jnp.arange(5000.0)[:, None] / 10

    @jax.jit
    def run(shifts, batches):
        def step(state, inputs):
            w = jnp.full(shape, inputs[0][0])
            return estimator.value_and_grad(w, inputs[1], state)[2], None

        start = estimator.init(jnp.zeros(shape), noise[0])
        return jax.lax.scan(step, start, (shifts, batches))[0]

    moved, ordered = run(ramp, noise), run(0 * ramp, noise + ramp)
    assert rate_of(moved) > 0.1
    assert_close(values(moved), [500], atol=2)
    assert_close(values(ordered), [250], rtol=0.05)


@pytest.mark.parametrize("run", [100, 1000])
def test_an_ordered_stream_reaches_the_full_data_optimum(run):
    rows = jnp.tile(jnp.repeat(X, run), 40_000 // run) + normal(0, 160_000) / 10
    batches = rows.reshape(-1, 4)

    def loss(w, x):  # Within one run the variance is 0.01, and w would go to 10.
        return (jnp.sqrt(compjax.moments(w * x)[1]) - 1) ** 2

    w, _ = train(with_adam(loss, batches, 1e-4), 1.0, batches)
    assert_close(w, 1 / rows.std(), rtol=0.03)


def test_the_parameters_do_not_swing_at_a_constant_learning_rate():
    tx = optax.chain(compjax.compositional_grad(squared_gap, X), optax.sgd(3e-4))

    def errors(rows):
        def step(carry, row):
            return stepper(tx)(carry, row)[0], jnp.abs(carry[0] - 2)

        return jax.lax.scan(step, (1.0, tx.init(1.0)), rows)[1]

    rows = np.random.default_rng(0).choice(X, (8, 30_000, 1))
    assert jax.jit(jax.vmap(errors))(rows)[:, 4000:].mean() < 0.08


def ratio_of_means(w, x):
    return compjax.mean(jnp.exp(w * x)) / compjax.mean(1 + x**2) - w


@pytest.mark.parametrize("skewed", [False, True])
def test_large_batches_use_their_own_statistics_unless_they_are_skewed(skewed):
    batches = normal(0, 200, 512) / 10 + (2 * normal(1, 200, 1) if skewed else 0)
    head = compjax.compositional_grad(ratio_of_means, batches[0])
    w, state = train(optax.chain(head, optax.adam(1e-3)), 0.5, batches)
    if skewed:
        assert rate_of(state) < 0.5
    else:
        adam = optax.adam(1e-3)

        def step(carry, x):
            updates, state = adam.update(
                jax.grad(ratio_of_means)(carry[0], x), carry[1]
            )
            return (carry[0] + updates, state), None

        assert_close(
            w, jax.lax.scan(step, (0.5, adam.init(0.5)), batches)[0][0], rtol=1e-4
        )


@pytest.mark.parametrize(
    ("epsilon", "start", "size"), [(1e-8, 0.0, 4), (1e-8, 1.0, 64), (1e-5, 1.0, 512)]
)
def test_a_rare_denominator_with_an_epsilon_converges(epsilon, start, size):
    rows = 20_000 * size
    rare = (np.arange(rows) % 1000 == 700).astype(np.float32)
    batches = jnp.stack([1 + normal(0, rows) / 10, rare], 1).reshape(-1, size, 2)

    def loss(w, batch):
        ratio = compjax.mean(w * batch[:, 0]) / (compjax.mean(batch[:, 1]) + epsilon)
        return w**2 - ratio / 250

    w, state = train(with_adam(loss, batches, 1e-3), start, batches)
    assert_close(w, 1 / 500 / (1e-3 + epsilon), rtol=0.03)
    assert state[0].withheld == 700 // size


def test_an_absent_class_with_an_epsilon_withholds_nothing():
    def recall(w, labels):
        hits = compjax.mean(jax.nn.sigmoid(w) * labels, 0)
        return jnp.sum(hits / (compjax.mean(labels, 0) + 1e-8))

    _, grads, state = replay(
        recall, jnp.zeros(2), jnp.tile(jnp.array([1.0, 0]), (5, 1, 1))
    )
    assert_close(grads, np.tile([0.25, 0], (5, 1)))
    assert state.withheld == 0


def test_a_rare_denominator_that_depends_on_the_parameters_is_waited_for():
    def loss(w, b):
        return compjax.mean(w + b) / (compjax.mean(w * b) + 1e-8)

    _, grads, state = replay(loss, 1.0, jnp.eye(8)[5][:, None])
    assert state.withheld == 5
    assert np.abs(grads).max() < 100


@pytest.mark.parametrize(
    "loss",
    [
        lambda w, x: (compjax.mean(w * x) - 1e7) ** 2,
        lambda w, x: compjax.losses.sharpe(w * x, epsilon=1e-12),
    ],
)
def test_a_steep_loss_at_parameters_of_zero_is_not_waited_for(loss):
    _, grads, _ = replay(loss, 0.0, jnp.ones((1, 64)))
    assert_close(grads[0], jax.grad(loss)(0.0, jnp.ones(64)))


@pytest.mark.parametrize("absent", ["variance", "class"])
def test_something_that_never_shows_does_not_hold_up_a_large_loss(absent):
    def loss(w, x):
        if absent == "variance":
            inputs = compjax.standardize(jnp.stack([x, jnp.ones_like(x)], 1), 0)
            return jnp.mean((inputs @ (w + jnp.ones(2)) - 1000 * (x + 2)) ** 2)
        member = jnp.stack([jnp.ones_like(x), jnp.zeros_like(x)], 1)
        errors = compjax.mean(member * (w - 1000) ** 2, 0)
        return jnp.sum(errors / (compjax.mean(member, 0) + 1e-8))

    _, grads, state = replay(loss, 0.0, normal(0, 5, 64))
    assert state.withheld == 0
    assert (np.abs(grads) > 100).all()


def test_outliers_that_recur_count_as_data():
    x = normal(0, 30_000, 1) / 1000 + (jnp.arange(30_000)[:, None] % 500 == 499)
    _, _, state = replay(lambda w, x: compjax.moments(w * x)[1], 1.0, x)
    assert_close(values(state), [(x.mean(), x.var())], rtol=0.1)


def test_a_calibrated_estimate_is_no_outlier():
    batches = 100 + normal(0, 500, 1)
    _, _, state = replay(squared_gap, 1.0, batches)
    state = compjax.calibrate(squared_gap, 2.0, state, [batches[:, 0]])
    _, _, state = replay(squared_gap, 2.0, batches[:25] + 1, state)
    assert_close(values(state), [2 * batches.mean()], atol=0.7)


def test_a_review_sees_through_a_mutable_array():
    def loss(w, x):
        array = jax.new_ref(jnp.zeros_like(x))
        array[...] = w * x
        return compjax.mean(array[...])

    _, _, state = replay(loss, 1.0, jnp.repeat(X, 500)[:, None] + normal(0, 2000, 1))
    assert_close(values(state), [3], atol=0.3)


def test_reviews_need_no_implicit_promotion_and_make_no_nan():
    def loss(w, x):
        return compjax.mean(w * x, where=x > 1) ** 2

    estimator, w = compjax.gradient_estimator(loss), jnp.ones(())
    state = estimator.init(w, X)
    with jax.numpy_dtype_promotion("strict"), jax.debug_nans():
        value, _, _ = estimator.value_and_grad(w, jnp.asarray(X), state)
    assert_close(value, loss(w, X))


def test_both_modes_differentiate_through_reviews_alike():
    def last(learning_rate):
        head = compjax.compositional_grad(squared_gap, X)
        tx = optax.chain(head, optax.sgd(learning_rate))
        return train(tx, jnp.ones(()), 3 + normal(0, 40, 2))[0]

    forward = jax.jacfwd(last)(1e-3)
    assert forward > 0
    assert_close(forward, jax.grad(last)(1e-3), rtol=1e-3)
