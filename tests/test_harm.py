"""The defaults on moving data, ordered streams and rare denominators."""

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
    one_over_k,
    pick,
    rate_of,
    replay,
    squared_gap,
    stepper,
    train,
    values,
)

pytestmark = pytest.mark.slow


def with_adam(loss, batches, learning_rate, eps=1e-8, **options):
    schedule = optax.cosine_decay_schedule(learning_rate, len(batches))
    head = compjax.compositional_grad(loss, batches[0], **options)
    return optax.chain(head, optax.adam(schedule, eps=eps))


def test_the_estimate_follows_the_parameters_and_the_data_alike():
    estimator = compjax.gradient_estimator(lambda w, x: compjax.mean(w + x) ** 2)
    noise, ramp = normal(0, 5000, 1), jnp.arange(5000.0)[:, None] / 10

    @jax.jit
    def run(shifts, batches):
        def step(state, inputs):
            return estimator.value_and_grad(inputs[0][0], inputs[1], state)[2], None

        return jax.lax.scan(step, estimator.init(0.0, noise[0]), (shifts, batches))[0]

    for state in (run(ramp, noise), run(0 * ramp, noise + ramp)):
        assert rate_of(state) > 0.1
        assert_close(values(state), [500], atol=2)


@pytest.mark.parametrize("event", ["new domain", "corrupt rows"])
def test_a_variance_is_right_again_within_100_steps(event):
    x, steps = np.array(normal(0, 4000, 8)), np.array([1900, 2900, 3900])
    if event == "new domain":
        x[3900:] /= 10
    else:
        x[steps, 0] = 1000
    losses, _, _ = replay(lambda w, x: compjax.moments(w * x)[1], 1.0, x)
    assert_close(losses[-10:].mean(), x[-50:].var(), rtol=0.4)


def test_each_rollout_is_standardised_as_if_whole():
    def advantages(w, rewards):
        z = compjax.standardize(rewards, 0)
        return jnp.mean(w * z), z

    scales = np.repeat(0.3 ** np.arange(5), 400)[:, None]
    rewards = 100 * scales * (3 + normal(0, 2000, 16))
    (_, z), _, _ = replay(advantages, 1.0, rewards, has_aux=True)
    z = z.reshape(5, 400, 16)[:, 100:]
    assert_close((z.mean((1, 2)), z.std((1, 2))), (0, 1), atol=0.1)


def final_losses(loss, batches, optimiser, start, score):
    """The mean score over the last quarter, for the plain gradient and for ours."""

    def run(rate):
        head = compjax.compositional_grad(loss, pick(batches, 0), rate=rate)
        tx = optax.chain(head, optimiser)

        def step(carry, batch):
            return stepper(tx)(carry, batch)[0], score(carry[0])

        scores = jax.lax.scan(step, (start, tx.init(start)), batches)[1]
        return scores[-len(scores) // 4 :].mean()

    return run(1.0), run("auto")


@pytest.mark.parametrize("size", [1, 16])
@pytest.mark.parametrize("optimiser", [optax.sgd(1e-3, 0.9), optax.adam(1e-2)])
def test_momentum_and_adam_at_a_constant_learning_rate(optimiser, size):
    batches = 3 + normal(0, 8000, size)
    plain, ours = final_losses(
        squared_gap, batches, optimiser, jnp.ones(()), lambda w: (3 * w - 6) ** 2
    )
    assert ours < 5 * plain


def test_an_annealed_temperature():
    def loss(w, batch):
        return compjax.losses.tilted((w - batch[0]) ** 2, batch[1])

    x = jnp.minimum(normal(0, 4000, 4) ** 2, 6)
    cooling = np.geomspace(100, 10, 4000, dtype="float32")
    adam = optax.adam(optax.cosine_decay_schedule(1e-2, 4000))
    plain, ours = final_losses(
        loss, (x, cooling), adam, jnp.zeros(()), lambda w: loss(w, (x[:500], 10.0))
    )
    assert ours < plain


def test_a_multiplier_sees_each_batchs_own_gap_while_the_loss_shows_the_estimate():
    def lagrangian(multiplier, x):
        return multiplier * (compjax.mean(x) - compjax.mean(x**2))

    x = normal(0, 50, 2)
    losses, grads, _ = replay(lagrangian, 2.0, x, rate=one_over_k)
    assert_close(grads, (x - x**2).mean(1), atol=1e-5)
    assert_close(losses[-1], 2 * (x - x**2).mean(), atol=1e-5)


def test_frozen_weights_in_the_batch_are_as_if_closed_over():
    def loss(w, batch):
        x, frozen = batch
        return jnp.mean((compjax.standardize(w * x @ frozen, 0) - x) ** 2)

    x, frozen = normal(0, 200, 1, 8), normal(1, 8, 8)
    expected = replay(lambda w, x: loss(w, (x, frozen)), 1.0, x)
    found = replay(loss, 1.0, (x, jnp.stack([frozen] * 200)))
    assert_close(found[:2], expected[:2], rtol=1e-3, atol=1e-4)


def test_barlow_twins_on_a_perceptron():
    def loss(layers, views):
        a, b = (jnp.tanh(x @ layers[0]) @ layers[1] for x in views)
        return compjax.losses.barlow_twins(a, b)

    views = normal(0, 512, 16) + normal(1, 2, 512, 16) / 20
    rows = np.random.default_rng(0).integers(512, size=(2000, 8))
    start = normal(2, 16, 32) / 4, normal(3, 32, 8) / 6
    adam = optax.adam(optax.cosine_decay_schedule(1e-2, 2000))
    plain, ours = final_losses(
        loss, views[:, rows].swapaxes(0, 1), adam, start, lambda p: loss(p, views)
    )
    assert ours < 5 * plain


@pytest.mark.parametrize("name", ["feature_matching_gan", "normalised_gan"])
def test_no_generator_collapses(name):
    from benchmarks import harm, neural

    problem = getattr(neural, name)()._replace(score=lambda params, _: params[1][1])
    run = jax.vmap(lambda seed: harm.train(problem, 8, {}, 1e-3, seed)[1][-1])
    assert np.linalg.norm(jax.jit(run)(jnp.arange(8)), axis=1).min() > 0.3


@pytest.mark.parametrize("run", [25, 250])
def test_an_ordered_stream_reaches_the_optimum_at_the_rate_that_diagnose_names(run):
    rows = jnp.tile(jnp.repeat(X, 4 * run), 40_000 // run) + normal(0, 640_000) / 10
    batches = rows.reshape(-1, 4)

    def loss(w, x):  # Within one run the variance is 0.01, and w would go to 10.
        return (jnp.sqrt(compjax.moments(w * x)[1]) - 1) ** 2

    found = compjax.diagnose(loss, 1.0, batches[:5000], steps=0)
    assert_close(found.rate, 1 / min(40 * run, 5000), rtol=0.1)
    assert f"pass rate=1/{round(1 / found.rate)} " in found.verdict
    w, _ = train(with_adam(loss, batches, 3e-5, rate=found.rate), 1.0, batches)
    assert_close(w, 1 / rows.std(), rtol=0.03)


def test_shuffled_batches_are_not_said_to_be_in_order():
    def loss(w, x):
        return compjax.losses.barlow_twins(jnp.tanh(x @ w), x**2 @ w)

    for seed, length in enumerate([8, 32, 300]):
        found = compjax.diagnose(
            loss, normal(9, 4, 4), normal(seed, length, 64, 4), steps=0
        )
        assert found.rate is None
        assert "huffle" not in found.verdict


def test_the_parameters_do_not_swing_at_a_constant_learning_rate():
    tx = optax.chain(compjax.compositional_grad(squared_gap, X), optax.sgd(3e-4))

    def errors(rows):
        def step(carry, row):
            return stepper(tx)(carry, row)[0], jnp.abs(carry[0] - 2)

        return jax.lax.scan(step, (1.0, tx.init(1.0)), rows)[1]

    rows = np.random.default_rng(0).choice(X, (8, 30_000, 1))
    assert jax.jit(jax.vmap(errors))(rows)[:, 4000:].mean() < 0.08


@pytest.mark.parametrize(
    ("epsilon", "start", "size", "unit"),
    [
        (1e-8, 0.0, 4, 1),
        (1e-8, 0.0, 4, 1e-4),
        (1e-8, 1.0, 64, 1e-4),
        (1e-5, 1.0, 512, 1),
    ],
)
def test_a_rare_denominator_with_an_epsilon_converges(epsilon, start, size, unit):
    rows = 20_000 * size
    rare = (np.arange(rows) % 1000 == 700).astype(np.float32)
    batches = jnp.stack([1 + normal(0, rows) / 10, rare], 1).reshape(-1, size, 2)

    def loss(w, batch):
        ratio = compjax.mean(w * batch[:, 0]) / (compjax.mean(batch[:, 1]) + epsilon)
        return unit * (w**2 - ratio / 250)

    w, _ = train(with_adam(loss, batches, 1e-3, 1e-8 * unit), start, batches)
    assert_close(w, 1 / 500 / (1e-3 + epsilon), rtol=0.03)


@pytest.mark.parametrize(("scale", "epsilon"), [(1, 1e-8), (2**15, 1e-8), (1, 0)])
def test_an_absent_class_withholds_nothing(scale, epsilon):
    def recall(w, labels):
        hits = compjax.mean(jax.nn.sigmoid(w) * labels, 0)
        return scale * jnp.sum(hits / (compjax.mean(labels, 0) + epsilon))

    _, grads, state = replay(
        recall, jnp.zeros(2), jnp.tile(jnp.array([1.0, 0]), (5, 64, 1))
    )
    assert_close(grads / scale, np.tile([0.25, 0], (5, 1)))
    assert state.withheld == 0


@pytest.mark.parametrize("inverse", [lambda x: 1 / x, lambda x: x**-1, jax.lax.rsqrt])
def test_a_rare_denominator_that_depends_on_the_parameters_gives_no_spike(inverse):
    def loss(w, b):
        return compjax.mean(w + b) * inverse(compjax.mean(w * b) + 1e-8)

    _, grads, _ = replay(loss, 1.0, jnp.eye(80)[75][:, None])
    assert 0 < np.abs(grads[:75]).max() < 100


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


@pytest.mark.parametrize("steps", [0, 500])
def test_a_calibration_counts(steps):
    batches = 100 + normal(0, 500, 1)
    state = compjax.gradient_estimator(squared_gap).init(1.0, X)
    if steps:
        state = replay(squared_gap, 1.0, batches)[2]
    state = compjax.calibrate(squared_gap, 2.0, state, batches)
    _, grads, state = replay(squared_gap, 2.0, batches[:5] + 3, state)
    assert grads.all()
    assert_close(values(state), [2 * batches.mean()], atol=0.7)


def test_a_marker_may_read_a_mutable_array():
    def loss(w, x):
        array = jax.new_ref(jnp.zeros_like(x))
        array[...] = w * x
        return compjax.mean(array[...])

    _, _, state = replay(loss, 1.0, 3 + normal(0, 2000, 1))
    assert_close(values(state), [3], atol=0.3)


def test_a_step_needs_no_implicit_promotion_and_makes_no_nan():
    def loss(w, x):
        return compjax.mean(w * x, where=x > 1) ** 2

    estimator, w = compjax.gradient_estimator(loss), jnp.ones(())
    state = estimator.init(w, X)
    with jax.numpy_dtype_promotion("strict"), jax.debug_nans():
        value, _, _ = estimator.value_and_grad(w, jnp.asarray(X), state)
    assert_close(value, loss(w, X))


def test_both_modes_differentiate_through_a_run_alike():
    def last(learning_rate):
        head = compjax.compositional_grad(squared_gap, X)
        tx = optax.chain(head, optax.sgd(learning_rate))
        return train(tx, jnp.ones(()), 3 + normal(0, 40, 2))[0]

    forward = jax.jacfwd(last)(1e-3)
    assert forward > 0
    assert_close(forward, jax.grad(last)(1e-3), rtol=1e-3)
