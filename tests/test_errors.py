"""Bad input gets an error that names the cause and the remedy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import compjax
from tests.helpers import X, squared_gap


@pytest.fixture
def tx():
    return compjax.compositional_grad(squared_gap, X)


def test_no_batch(tx):
    with pytest.raises(ValueError, match=r"needs `batch=`.*gradient_estimator"):
        tx.update(None, tx.init(1.0), 1.0)


def test_no_params(tx):
    with pytest.raises(ValueError, match="needs `params`"):
        tx.update(None, tx.init(1.0), batch=X)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda tx: tx,
        lambda tx: optax.chain(optax.clip(1), tx),
        lambda tx: optax.MultiSteps(tx, 2),
    ],
)
def test_incoming_gradients(tx, wrap):
    tx, w = wrap(tx), jnp.ones(())
    with pytest.raises(ValueError, match=r"put it first.*chain\(compositional_grad"):
        tx.update(w, tx.init(w), w, batch=X)


@pytest.mark.parametrize(
    "loss",
    [
        lambda w, x: w * x,
        lambda w, x: (w, x),
        lambda w, x: x.argmax(),
        lambda w, x: None,
    ],
)
def test_a_loss_that_is_not_a_real_scalar(loss):
    with pytest.raises(TypeError, match=r"scalar.*has_aux=True"):
        compjax.compositional_grad(loss, X).init(1.0)


def test_has_aux_without_aux():
    with pytest.raises(TypeError, match=r"must return \(loss, aux\)"):
        compjax.compositional_grad(squared_gap, X, has_aux=True).init(1.0)


@pytest.mark.parametrize(
    "rate", [0, -0.1, 1.5, np.nan, "fast", [0.1], jnp.array(2.0), X]
)
def test_a_rate_out_of_range(rate):
    for call in (
        lambda: compjax.compositional_grad(squared_gap, X, rate=rate),
        lambda: compjax.gradient_estimator(squared_gap, adjoint_rate=rate),
        lambda: compjax.mean(X, rate=rate),
    ):
        with pytest.raises(ValueError, match=r"rate must be a number in \(0, 1\]"):
            call()


@pytest.mark.parametrize(
    "other",
    [
        lambda w, x: w * x.sum(),
        lambda w, x: compjax.mean(w * x) * compjax.mean(x),
        lambda w, x: compjax.logmeanexp(w * x),
        lambda w, x: compjax.mean(w * x, name="other"),
        lambda w, x: compjax.mean(w * x, where=x > 1),
    ],
)
def test_a_state_from_another_loss(tx, other):
    state = compjax.compositional_grad(other, X).init(1.0)
    with pytest.raises(ValueError, match=r"another loss.*Call `init`"):
        tx.update(None, state, 1.0, batch=X)


def test_a_statistic_that_changed_shape():
    def loss(w, x):
        return compjax.mean(w * x, axis=0, name="rows").sum()

    tx = compjax.compositional_grad(loss, jnp.ones((4, 2)))
    with pytest.raises(ValueError, match=r"'rows' at test_errors.py:\d+.*batch axis"):
        tx.update(None, tx.init(1.0), 1.0, batch=jnp.ones((2, 3)))


def test_repeated_names():
    marked = jax.jit(lambda x: compjax.mean(x, name="twice"))
    with pytest.raises(ValueError, match="'twice' is repeated"):
        compjax.compositional_grad(lambda w, x: marked(x) * marked(w * x), X).init(1.0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: compjax.mean(X, where=X / 6), "must be boolean"),
        (lambda: compjax.mean(jnp.ones((4, 3)), where=X > 1), r"where\[:, None\]"),
        (lambda: compjax.mean(X, axis=1), "out of bounds"),
        (lambda: compjax.mean(X, name=1), "must be a string"),
        (lambda: compjax.moments(X, epsilon=-1), "0 or more"),
        (lambda: compjax.logmeanexp(1j * X), "real values"),
        (lambda: compjax.track(X, -1), "number of rows"),
        (lambda: compjax.compose([]), "one or more functions"),
        (lambda: jax.jit(lambda a: compjax.mean(X, rate=a))(0.1), "cannot be a traced"),
        (lambda: compjax.gradient_estimator(X), "must be a function"),
        (lambda: compjax.gradient_estimator(squared_gap, warmup_steps=-1), "0 or more"),
        (lambda: compjax.gradient_estimator(squared_gap, warmup_steps=0.5), "whole"),
        (lambda: compjax.find_state(optax.adam(1).init(1.0)), "no CompositionalState"),
        (lambda: compjax.mcsgd(squared_gap, X, lambda k: 1), "its own schedule"),
        (
            lambda: compjax.gradient_estimator(
                lambda w, x: compjax.mean(x, 0).sum()
            ).init(1.0, jnp.ones((3, 0))),
            "nothing to track",
        ),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
