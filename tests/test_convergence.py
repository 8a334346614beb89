"""Lemma 1 and Corollary 3 of Lian and Liu (2019), on a problem with a known answer.

With a, b, c independent, normal and of mean 1, the levels are
e1 = E[a x], e2 = E[b (e1 + sin(a e1) / 2)] and the loss E[(c e2 - 1)^2] / 2.
The second and third levels use the same example as the first, so a plain mini-batch
gradient is biased. Gaussian integrals give every expectation in closed form.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import compjax
from tests.helpers import X, squared_gap, stepper, values

pytestmark = pytest.mark.slow

SEEDS, STEPS, SPREAD = 64, 30_000, 0.5

loss = compjax.compose(
    [
        lambda x, _, noise: noise[:, 0] * x,
        lambda x, e1, noise: noise[:, 1] * (e1 + jnp.sin(noise[:, 0] * e1) / 2),
        lambda x, e2, noise: jnp.mean((noise[:, 2] * e2 - 1) ** 2) / 2,
    ]
)


def second_level(x):
    return x + jnp.sin(x) * jnp.exp(-((SPREAD * x) ** 2) / 2) / 2


def objective(x):
    e2 = second_level(x)
    return ((1 + SPREAD**2) * e2**2 - 2 * e2 + 1) / 2


@pytest.fixture(scope="module", params=[(4 / 5, 8 / 15), (0.9, 0.6)], ids=str)
def run(request):
    """The exponents, then by step the mean squared tracking error and gradient."""
    gamma, a = request.param
    tx = compjax.mcsgd(
        loss, jnp.ones((1, 3)), 1.0, step_exponent=gamma, rate_exponent=a
    )

    def step(carry, noise):
        x = carry[0]
        carry, _ = stepper(tx)(carry, noise)
        e1, e2 = values(carry[1])
        error = (e1 - x) ** 2 + (e2 - second_level(x)) ** 2
        return carry, (error, jax.grad(objective)(x) ** 2)

    def one_seed(key):
        noise = 1 + SPREAD * jax.random.normal(key, (STEPS, 1, 3))
        return jax.lax.scan(step, (2.0, tx.init(2.0)), noise)[1]

    errors, squares = jax.jit(jax.vmap(one_seed))(
        jax.random.split(jax.random.key(0), SEEDS)
    )
    return gamma, a, np.mean(errors, 0), np.mean(squares, 0)


def slope(curve):
    """The exponent of a power law fitted from step 100 on, in log-spaced bins."""
    edges = np.geomspace(100, STEPS, 12).astype(int)
    means = [part.mean() for part in np.split(curve, edges)[1:-1]]
    return np.polyfit(np.log(edges[:-1] * edges[1:]) / 2, np.log(means), 1)[0]


def test_the_closed_form_is_the_objective():
    noise = 1 + SPREAD * jax.random.normal(jax.random.key(0), (1_000_000, 3))
    np.testing.assert_allclose(loss(2.0, noise), objective(2.0), rtol=1e-2)


def test_the_tracking_error_falls_as_lemma_1_says(run):
    gamma, a, errors, _ = run
    epsilon = 0.02  # The lemma's own: its bound holds for every epsilon above 0.
    assert slope(errors) <= max(2 * a - 2 * gamma, -a) + epsilon


def test_the_gradient_falls_as_corollary_3_says(run):
    gamma, _, _, squares = run
    assert slope(np.cumsum(squares) / np.arange(1, STEPS + 1)) <= gamma - 1
    # A running mean falls for a while even towards a biased point. This would not.
    assert slope(squares) <= gamma - 1
    assert squares[-1] < 1e-3


@pytest.mark.parametrize(
    ("gamma", "a"),
    [(0.8, 0.5), (0.8, 0.4), (0.8, 0.6), (0.7, 0.55), (1.1, 0.6), (0.8, np.nan)],
)
def test_exponents_outside_the_proven_range_are_refused(gamma, a):
    with pytest.raises(ValueError, match="proven only for"):
        compjax.mcsgd(squared_gap, X, 0.1, step_exponent=gamma, rate_exponent=a)
