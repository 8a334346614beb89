"""The estimator's gradient, against `jax.grad` on the full data and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import compjax
from tests.helpers import (
    STANDARD_X,
    X,
    assert_close,
    assert_settles,
    normal,
    one_over_k,
    pick,
    replay,
    settle,
    split,
    values,
)

LEVELS = {
    "mean": lambda h, where: h * jnp.cos(compjax.mean(h, 0, where=where)),
    "logmeanexp": lambda h, where: h - compjax.logmeanexp(h, 0, where=where),
    "moments": lambda h, where: (
        h + jnp.prod(jnp.stack(compjax.moments(h, where=where)))
    ),
    "standardize": lambda h, where: compjax.standardize(h, 0, where=where, epsilon=0.1),
    "track": lambda h, where: h + h @ compjax.track(h.T @ h / len(h), len(h)),
}
levels = st.tuples(st.sampled_from(sorted(LEVELS)), st.booleans())


def nested_problem(nesting, seed):
    """A network with one marker per layer, which a mask may restrict."""
    masks = np.random.default_rng(seed).permuted(
        np.tile(np.arange(12) < 7, (4, 1)), axis=1
    )
    data = {"x": normal(seed, 12, 2), "y": normal(seed + 1, 12, 2), "masks": masks.T}
    params = [
        {"w": jnp.eye(2) + normal(seed + i, 2, 2) / 3, "b": (normal(i, 2) / 3,)}
        for i in range(len(nesting))
    ]

    def loss(params, batch):
        h = batch["x"]
        for i, ((level, masked), layer) in enumerate(zip(nesting, params, strict=True)):
            h = jnp.tanh(h @ layer["w"] + layer["b"][0])
            h = LEVELS[level](h, batch["masks"][:, i, None] if masked else None)
        return jnp.mean((h - batch["y"]) ** 2)

    return loss, params, data


@settings(max_examples=5)
@given(nesting=st.lists(levels, min_size=1, max_size=4), seed=st.integers(0, 1000))
def test_at_rate_one_the_gradient_is_jax_grad(nesting, seed):
    loss, params, data = nested_problem([(level, False) for level, _ in nesting], seed)
    batches = split(data, 4)
    expected = jax.jit(jax.vmap(jax.value_and_grad(loss), (None, 0)))(params, batches)
    assert_close(replay(loss, params, batches, rate=1)[:2], expected, atol=1e-5)


@pytest.mark.parametrize("depth", [1, 2, 3, 4])
@settings(max_examples=3)
@given(data=st.data(), seed=st.integers(0, 1000), size=st.sampled_from([1, 2, 3, 6]))
def test_the_settled_gradient_is_the_full_data_gradient(depth, data, seed, size):
    nesting = data.draw(st.lists(levels, min_size=depth, max_size=depth))
    assert_settles(*nested_problem(nesting, seed), size, passes=10_000)


@pytest.mark.parametrize("masked", [False, True])
def test_every_kind_of_marker_settles_from_single_rows(masked):
    nesting = [
        (level, masked) for level in ("standardize", "logmeanexp", "mean", "track")
    ]
    assert_settles(*nested_problem(nesting, 0), 1, passes=10_000)


def problem_p(params, batch):
    x, bump, target, where = batch
    w1, w2, b = params
    z = compjax.standardize(w1 * x + w2 * bump + b, 0, where=where, epsilon=0)
    return compjax.mean((z - target) ** 2, where=where)


P_DATA = X, np.float32([0, 1, 0, 0]), np.float32([0, 0, 1, 1])
P_PADDED = (
    *(np.insert(x, 4, [9, 9]).reshape(2, 3) for x in P_DATA),
    np.arange(6).reshape(2, 3) < 4,
)


@pytest.mark.parametrize(
    "batches", [*(split((*P_DATA, None), size) for size in (4, 2, 1)), P_PADDED]
)
def test_any_split_gives_the_same_gradient(batches):
    loss, grads, _ = settle(problem_p, jnp.array([1.0, 0, 0]), batches, passes=10_000)
    assert_close(loss, 0.698216, atol=1e-3)
    assert_close(grads, np.array([0, 0.076360, 0]), atol=1e-3)


def test_without_adjoint_tracking_a_bias_remains():
    batches = split((*P_DATA, None), 1)
    _, grads, _ = settle(problem_p, jnp.array([1.0, 0, 0]), batches, adjoint_rate=1)
    z, target, bump = STANDARD_X, P_DATA[2], P_DATA[1]
    # Each row's cotangent then flows only into that row's own share of the moments.
    expected = np.mean(-2 * (z - target) * z**2 * bump) / X.std()
    assert_close(grads[1], expected, atol=1e-3)
    assert abs(expected - 0.076360) > 0.03


def variance(w, x):
    return compjax.moments(w * x, epsilon=0)[1]


def test_skewed_batches_count_the_variance_between_them():
    _, _, state = settle(variance, 1.0, jnp.array([[0.0, 2.0], [10.0, 12.0]]), passes=5)
    assert_close(values(state), [(6, 26)])


@pytest.mark.parametrize("size", [4, 1])
def test_a_large_offset_does_not_cancel_the_variance(size):
    batches = split(10_000 + jnp.arange(4.0), size)
    assert_close(settle(variance, 1.0, batches, passes=1)[0], 1.25)


@pytest.mark.parametrize("pad", [0, 1e30, np.nan])
def test_a_pad_gets_no_gradient(pad):
    def loss(x, where):
        return sum(compjax.moments(x, where=where))

    masks = jnp.array([[1, 0, 0, 0], [0, 1, 1, 0]], bool)
    _, grads, state = settle(loss, jnp.array([1, 2, 3, pad], float), masks)
    assert_close(values(state), [(2, 2 / 3)], atol=1e-3)
    assert_close(grads[:3], np.array([-1 / 3, 1 / 3, 1]), atol=1e-3)
    assert grads[3] == 0


@pytest.mark.parametrize("rate", [1, 0.1, "auto"])
@pytest.mark.parametrize("marker", [compjax.mean, compjax.logmeanexp, compjax.moments])
def test_a_wholly_masked_batch_changes_no_estimate(marker, rate):
    def loss(w, where):
        return sum(jax.tree.leaves(marker(w * X - 200, where=where))) ** 2

    losses, grads, state = replay(
        loss, 1.0, np.array([X < 0, X > 0, X < 0]), rate=rate, warmup_steps=0
    )
    assert_close(values(state), [marker(X - 200)])
    assert losses[1] == losses[2]
    assert grads[0] == grads[2] == state.skipped == state.withheld == 0
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(state))


def test_the_reported_loss_is_the_objective():
    scores = jnp.log(jnp.array([1.0, 9.0]))
    loss, grads, _ = settle(
        lambda s, row: compjax.logmeanexp(s[row]), scores, jnp.array([[0], [1]])
    )
    assert_close((loss, grads), (np.log(5), np.array([0.1, 0.9])), atol=1e-3)


def test_a_score_far_above_the_estimate_gives_a_finite_update():
    losses, grads, _ = replay(
        lambda w, x: compjax.logmeanexp(w * x),
        1.0,
        jnp.array([[0.0], [100.0]]),
        warmup_steps=0,
    )
    assert_close((losses[1], grads[1]), (100 - np.log(2), 200))


def test_a_mean_that_passes_through_zero_keeps_its_adjoint():
    def loss(w, batch):
        x, y = batch
        return jnp.mean((y - y * compjax.mean(w + x)) ** 2)

    assert_settles(loss, 0.0, (np.float32([1, -1]), np.float32([1, 3])), 1)


@pytest.mark.parametrize("marker", ["mean", "track"])
def test_the_gradient_keeps_its_size_when_the_batch_size_changes(marker):
    def loss(w, batch):
        x, where = batch
        if marker == "mean":
            return compjax.mean(w * x, where=where) ** 2
        return compjax.track((w * x * where).sum() / where.sum(), where.sum()) ** 2

    small = jnp.ones((50, 2)), jnp.tile(jnp.array([True, False]), (50, 1))
    large = jax.tree.map(lambda x: jnp.tile(x, (1, 32)), small)
    _, _, state = replay(loss, 1.0, small)
    assert_close(replay(loss, 1.0, large, state)[1], np.full(50, 2))


def test_batches_of_unequal_size_are_weighted_by_count():
    state = None
    for batch in (X[:3], X[3:]):
        _, _, state = replay(variance, 1.0, batch[None], state, rate=one_over_k)
    assert_close(values(state), [(3, 3.5)])


def test_a_marker_can_have_its_own_rate():
    def loss(w, x):
        return sum(compjax.mean(w * x, rate=rate) for rate in (1, None, one_over_k))

    _, _, state = replay(loss, 1.0, split(X, 1), rate=0.5)
    assert_close(values(state), [6, 4.125, 3])


def test_a_complex_statistic_settles():
    def loss(w, x):
        return jnp.abs(compjax.mean(jnp.exp(1j * w * x))) ** 2

    assert_settles(loss, 0.3, X, 1)


def test_aux_sees_the_estimates():
    def loss(w, x):
        mean = compjax.mean(w * x)
        return mean**2, {"mean": mean, "rows": len(x)}

    (_, aux), _, _ = replay(loss, 1.0, split(X, 2), has_aux=True)
    assert_close(pick(aux, 1), {"mean": 3, "rows": 2})
