"""No rule has units, and data counts while padding does not."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import compjax
from tests.helpers import (
    X,
    assert_close,
    normal,
    one_over_k,
    replay,
    settle,
    squared_gap,
)

W = jnp.array([1.0, -0.5])


def loss(w, batch):
    x, real = batch
    z = compjax.standardize(w * x, 0, where=real[:, None], epsilon=0.1)
    tail = compjax.logmeanexp(z[:, 0] * x[:, 1], where=real)
    link = compjax.covariance(z[:, 0], jnp.sin(z[:, 1]), where=real).matrix
    return compjax.mean((z[:, 0] * tail + link - x[:, 1]) ** 2, where=real)


STREAM = 1 + normal(0, 60, 4, 2), jnp.arange(4) <= np.arange(60)[:, None] * 7 % 4


@jax.jit
def rescaled(factor, offset):
    return replay(lambda w, batch: factor * loss(w, batch) + offset, W, STREAM)[1]


@given(power=st.integers(-40, 40), offset=st.floats(-1e6, 1e6))
def test_a_factor_scales_every_gradient_and_a_constant_changes_none(power, offset):
    expected = rescaled(1.0, 0.0)
    assert expected.any()
    assert_close(rescaled(2.0**power, offset) / 2.0**power, expected)


def z_loss(w, x, outer=jnp.mean):
    return outer((compjax.standardize(x @ w, 0) - x[:, 0]) ** 2)


SCALED = {
    "product": lambda w, x, s: s * z_loss(w, x) + 1,
    "quotient": lambda w, x, s: z_loss(w, x) / (1 / s),
    "jit and cast": jax.jit(lambda w, x, s: z_loss(w, x) * s.astype("bfloat16")),
    "each term": lambda w, x, s: s * z_loss(w, x) + 0.0 * s * w.sum(),
    "each row": lambda w, x, s: z_loss(w, x, lambda rows: compjax.mean(s * rows)),
    "derived": lambda w, x, s: jnp.sqrt(s**2) * z_loss(w, x),
}


@pytest.mark.parametrize("way", SCALED)
def test_adjoints_do_not_remember_a_loss_scale(way):
    scales = 2 ** np.float32(np.random.default_rng(0).integers(16, size=60))
    _, grads, _ = replay(lambda w, b: SCALED[way](w, *b), W, (STREAM[0], scales))
    assert_close(grads / scales[:, None], replay(z_loss, W, STREAM[0])[1], atol=1e-4)


def test_a_row_of_data_is_not_taken_for_a_scale():
    def weighted(w, batch):
        return batch[1].sum() * compjax.mean(w * batch[0])

    rows = np.tile(X, 500)[:, None]
    _, grads, _ = replay(weighted, 1.0, (rows, rows), rate=one_over_k)
    assert_close(grads[-4:].mean(), 9, rtol=1e-2)


@settings(max_examples=5)
@given(seed=st.integers(0, 1000))
def test_padding_changes_nothing(seed):
    rng, (x, real) = np.random.default_rng(seed), STREAM
    x = np.concatenate([x, 5 * rng.normal(size=(60, 3, 2))], 1, dtype="float32")
    order = rng.permutation(7)
    padded = x[:, order], np.pad(real, [(0, 0), (0, 3)])[:, order]
    assert_close(run(padded), run(STREAM), rtol=2e-3, atol=2e-3)


@jax.jit
def run(batches):
    return replay(loss, W, batches)[:2]


@jax.jit
def settled(batches):
    return settle(loss, W, batches, 3000)[1]


@settings(max_examples=10)
@given(cuts=st.lists(st.integers(0, 12), min_size=3, max_size=3))
def test_the_average_gradient_is_the_same_however_rows_are_grouped(cuts):
    x, rows = 1 + normal(1, 12, 2), np.arange(12)
    edges = np.array([0, *sorted(cuts), 12])[:, None]
    batches = jnp.stack([x] * 4), (edges[:-1] <= rows) & (rows < edges[1:])
    expected = jax.grad(loss)(W, (x, rows >= 0))
    assert_close(settled(batches), expected, atol=0.02 * np.linalg.norm(expected))


def stepwise(loss, batches, **options):
    estimator = compjax.gradient_estimator(loss, **options)
    state, step = estimator.init(1.0, batches[0]), jax.jit(estimator.value_and_grad)
    for batch in batches:
        _, grads, state = step(1.0, batch, state)
        yield grads


def test_a_short_batch_counts_by_its_rows():
    grads = list(stepwise(squared_gap, [X[:3], X[3:]] * 500))
    assert_close(np.mean(grads[-100:]), -18, rtol=0.01)


def test_clips_padded_to_the_longest_in_their_batch():
    def frames(w, batch):
        return (compjax.mean(w * batch[0], where=batch[1]) - 6) ** 2

    short, long = (
        (np.float32([[1], [2]]), True),
        (np.full((2, 8), 4.0), np.arange(8) < 7),
    )
    grads = list(stepwise(frames, [short, short, long] * 400))
    mean = (2 * 3 + 14 * 4) / 18
    assert_close(np.mean(grads[-300:]), 2 * (mean - 6) * mean, rtol=0.02)


@pytest.mark.parametrize("rate", ["auto", 1e-3])
@pytest.mark.parametrize("sizes", [(2, 64), (64, 2)])
def test_a_lasting_change_of_batch_size_keeps_the_gradients_size(sizes, rate):
    batches = [np.full(size, 3.0) for size in np.repeat(sizes, 200)]
    assert_close(np.array(list(stepwise(squared_gap, batches, rate=rate))[64:]), -18)


def test_that_holds_after_a_while_when_the_counts_are_noisy():
    def masked(w, real):
        return compjax.mean(w * jnp.ones(256), where=real) ** 2

    counts = np.random.default_rng(0).integers(4, 9, 1000) * np.repeat([1, 32], 500)
    _, grads, _ = replay(masked, 1.0, np.arange(256) < counts[:, None], rate=1e-3)
    assert_close(grads[550:].mean(), 2, rtol=0.1)


@pytest.mark.parametrize("leaf", [3, jnp.arange(2), True])
def test_a_parameter_with_no_gradient_is_refused_with_a_remedy(leaf):
    head = functools.partial(compjax.compositional_grad, example_batch=X)
    with pytest.raises(TypeError, match=r"params\['n'\].*eqx.is_inexact_array"):
        head(lambda p, x: squared_gap(p["w"], x)).init({"w": 1.0, "n": leaf})
