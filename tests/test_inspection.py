"""`with_estimates`, `summary` and `find_state`."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import compjax
from tests.helpers import STANDARD_X, X, assert_close, one_over_k, split, train


def predict(w, x, *, cube=False):
    z = compjax.standardize(w * x, 0, epsilon=0, name="input")
    return z**3 if cube else z


def loss(w, x):
    return compjax.mean(predict(w, x) ** 3)


@pytest.fixture(scope="module")
def state():
    head = compjax.compositional_grad(loss, X, rate=one_over_k)
    batches = jnp.array([[1.0, 2.0], [np.inf, 0.0], [3.0, 6.0]])
    return train(optax.chain(head, optax.set_to_zero()), 1.0, batches)[1]


def test_a_prediction_does_not_depend_on_its_batch(state):
    frozen = compjax.with_estimates(predict, state)
    assert_close(frozen(1.0, X[:1]), STANDARD_X[:1])
    assert_close(frozen(1.0, X[:1], cube=True), STANDARD_X[:1] ** 3)
    assert_close(
        jax.jit(jax.vmap(frozen, (None, 0)))(1.0, split(X, 1))[:, 0], STANDARD_X
    )
    assert_close(jax.grad(lambda w: frozen(w, X[3:])[0])(1.0), 6 / X.std())


def test_estimates_reach_scanned_layers():
    def model(x):
        def layer(h, _):
            return 2 * h - compjax.mean(h**2, name="layers"), None

        return jax.lax.scan(layer, x, length=3)[0]

    estimator = compjax.gradient_estimator(lambda w, x: model(w * x).sum())
    state = estimator.value_and_grad(1.0, X, estimator.init(1.0, X))[2]
    assert_close(compjax.with_estimates(model, state)(X[:1]), model(X)[:1])


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (compjax.mean, "has no name"),
        (lambda x: compjax.moments(x, name="typo"), r"not in the state.*\['input'\]"),
        (lambda x: predict(1, predict(1, x)), "is repeated"),
        (lambda x: predict(1, jnp.outer(x, x)), r"shape \(4,\).*shape \(\)"),
        (lambda x: compjax.mean(x, name="input"), "same kind"),
    ],
)
def test_with_estimates_refuses_a_marker_it_cannot_match(state, fn, message):
    with pytest.raises(ValueError, match=message):
        compjax.with_estimates(fn, state)(X)


def test_summary(state):
    header, named, unnamed, steps = compjax.summary(state).splitlines()
    assert header.split() == ["marker", "kind", "shape", "estimate", "rate"]
    assert named.split() == [
        "input",
        "moments",
        "()",
        "3,",
        "variance",
        "3.5",
        "0.3333",
    ]
    assert re.match(r"test_inspection.py:\d+ +mean", unnamed)
    assert steps.startswith("steps: 3 in all, 1 skipped")


def test_summary_refuses_many_runs(state):
    with pytest.raises(ValueError, match="pick a lane"):
        compjax.summary(jax.tree.map(lambda x: x[None], state))


def test_find_state(state):
    assert compjax.find_state({"deep": [state]}) is state[0]
    assert compjax.find_state(state[0]) is state[0]
    assert [e.name for e in state[0].estimates] == ["input", None]
    with pytest.raises(ValueError, match="There are 2"):
        compjax.find_state((state, state))


def test_the_estimator_returns_the_sort_of_state_it_was_given(state):
    estimator = compjax.gradient_estimator(loss, rate=1)
    _, _, new = estimator.value_and_grad(1.0, 2 * X, state)
    assert jax.tree.structure(new) == jax.tree.structure(state)
    assert new[0].estimates[0].value[0] == 6


def test_each_row_of_a_summary_can_be_told_apart():
    def twice(w, x):
        return compjax.mean(w * x) * compjax.mean(x)

    levels = [lambda w, _, x: w * x, lambda w, e, x: e * x, lambda w, e, x: e**2]
    for loss in (twice, compjax.compose(levels)):
        table = compjax.summary(compjax.gradient_estimator(loss).init(1.0, X))
        assert re.findall(r"mean#\d", table) == ["mean#0", "mean#1"]
